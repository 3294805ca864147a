"""Warp collectives, barriers that vote, and special registers."""

import functools
import operator

import numpy as np
import pytest

from tests.sim.kit import ORDERS, output, per_thread, run_clean


def source_lane(mode, lane, b, width):
    """As CUDA describes it: a warp is cut into segments, and a lane that would leave its own keeps its value.
    Only a butterfly may read from an earlier segment."""
    first = lane // width * width
    other = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first + b % width}[mode]
    valid = (mode == "bfly" or other >= first) and other < first + width
    return other if valid else lane, valid


@pytest.mark.parametrize("width", [32, 8, 2])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
@pytest.mark.parametrize(("operand", "value"), [("1", lambda t: 1), ("41", lambda t: 9), ("r2", lambda t: t * 5 % 32)])
def test_shuffle(mode, width, operand, value):
    bounds = 32 - width << 8 | 31 * (mode != "up")
    body = f"mul.lo.u32 r2, tid, 5; shfl.sync.{mode}.b32 r0|p0, tid, {operand}, {bounds}, -1; @p0 add.u32 r0, r0, 100;"
    sources = (source_lane(mode, tid % 32, value(tid), width) for tid in range(64))
    assert per_thread(body, block=64) == [t // 32 * 32 + lane + 100 * valid for t, (lane, valid) in enumerate(sources)]


def test_a_lane_that_has_exited_gives_nan():
    got = per_thread("shfl.sync.down.b32 r0, tid, 1, 31, -1;", block=8, sanitize=False)
    assert got[:7] == list(range(1, 8))
    assert np.isnan(np.uint32(got[7]).view("f4"))


@pytest.mark.parametrize("order", ORDERS)
def test_lanes_exchange_across_the_two_sides_of_a_branch(order):
    body = """and.b32 r1, tid, 1; setp.eq.u32 p0, r1, 0; @p0 bra even;
        add.u32 r2, tid, 100; shfl.sync.bfly.b32 r3, r2, 1, 31, -1; neg.s32 r0, r3; bra done;
        even: add.u32 r4, tid, 200; shfl.sync.bfly.b32 r0, r4, 3, 31, -1; done:"""
    expected = [2**32 - (200 + (tid ^ 1)) if tid % 2 else 100 + (tid ^ 3) for tid in range(64)]
    assert per_thread(body, block=64, order=order) == expected


def mask_of(lanes):
    return sum(1 << lane for lane in lanes)


def reduction(function):
    return lambda own, values: functools.reduce(function, values.values())


AS_WORD = "selp.u32 r0, 1, 0, p1;"
# r1 is each lane's value, p0 whether it is negative, and r2 its member mask. A model sees its members' values.
COLLECTIVES = {
    "vote.sync.ballot.b32 r0, p0, r2;": lambda own, values: mask_of(lane for lane in values if values[lane] < 0),
    "vote.sync.ballot.b32 r0, !p0, r2;": lambda own, values: mask_of(lane for lane in values if values[lane] >= 0),
    f"vote.sync.all.pred p1, p0, r2; {AS_WORD}": lambda own, values: max(values.values()) < 0,
    f"vote.sync.any.pred p1, p0, r2; {AS_WORD}": lambda own, values: min(values.values()) < 0,
    f"vote.sync.uni.pred p1, p0, r2; {AS_WORD}": lambda own, values: len({v < 0 for v in values.values()}) == 1,
    "match.any.sync.b32 r0, r1, r2;": lambda own, values: mask_of(lane for lane in values if values[lane] == own),
    "match.all.sync.b32 r0, r1, r2;": lambda own, values: mask_of(values) * (set(values.values()) == {own}),
    f"mov.b64 d0, {{tid, r1}}; shr.u64 d0, d0, 8; match.all.sync.b64 r3|p1, d0, r2; {AS_WORD}": (
        lambda own, values: set(values.values()) == {own}
    ),
    "redux.sync.add.s32 r0, r1, r2;": reduction(operator.add),
    "redux.sync.min.s32 r0, r1, r2;": reduction(min),
    "redux.sync.max.u32 r0, r1, r2;": reduction(lambda a, b: max(a % 2**32, b % 2**32)),
    "redux.sync.and.b32 r0, r1, r2;": reduction(operator.and_),
    "redux.sync.or.b32 r0, r1, r2;": reduction(operator.or_),
    "redux.sync.xor.b32 r0, r1, r2;": reduction(operator.xor),
    "elect.sync r0|p1, r2;": lambda own, values: min(values),
}


@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize("instruction", COLLECTIVES)
def test_collective(instruction, width):
    x = np.array([*[-5] * 32, *np.arange(32) * 7 % 11 - 3, *np.arange(21) // 8], "i4")  # the last warp is not whole
    body = f"""ld.global.s32 r1, [own_x]; setp.lt.s32 p0, r1, 0;
        and.b32 r2, lane, {-width}; shl.b32 r2, {2**width - 1}, r2; {instruction} st.global.u32 [own_y], r0;"""
    expected = []
    for tid, own in enumerate(x.tolist()):
        members = {other % 32: int(x[other]) for other in range(len(x)) if other // width == tid // width}
        expected.append(COLLECTIVES[instruction](own, members) % 2**32)
    assert run_clean(body, {"x": x, "y": output(len(x))}, block=len(x))["y"].tolist() == expected


def test_one_lane_is_elected():
    assert per_thread(f"elect.sync _|p1, -1; {AS_WORD}", block=64) == ([1] + [0] * 31) * 2


def test_the_active_mask_follows_divergence_and_rejoining():
    body = "setp.lt.u32 p0, lane, 5; mov.u32 r1, 0; @p0 bra join; activemask.b32 r1; join: activemask.b32 r0;"
    assert per_thread(body + "sub.u32 r0, r0, r1;") == [2**32 - 1] * 5 + [31] * 27


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("bar.red.popc.u32 r0, 0, p0;", [0, 40, 70]),
        ("barrier.cta.red.popc.aligned.u32 r0, 3, 96, !p0;", [70, 30, 0]),
        (f"bar.red.and.pred p1, 0, p0; {AS_WORD}", [0, 0, 1]),
        (f"barrier.red.or.pred p1, 0, p0; {AS_WORD}", [0, 1, 1]),
    ],
)
def test_a_barrier_votes_within_each_block(instruction, expected, order):
    body = f"mul.lo.u32 r1, bid, 40; setp.lt.u32 p0, tid, r1; {instruction}"
    assert per_thread(body, grid=3, block=70, order=order) == np.repeat(expected, 70).tolist()


def test_special_registers():
    grid, block, names = (2, 3, 2), (5, 4, 2), ["tid", "ntid", "ctaid", "nctaid"]
    registers = [f"%{name}.{axis}" for name in names for axis in "xyz"] + ["%laneid", "%warpid", "%dynamic_smem_size"]
    masks = {"eq": operator.eq, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
    registers += [f"%lanemask_{name}" for name in masks]
    body = f"atom.global.add.u32 r1, [rows], 1; mad.wide.u32 d0, r1, {4 * len(registers)}, y;"
    body += "".join(f"mov.u32 r0, {name}; st.global.u32 [d0+{4 * at}], r0;" for at, name in enumerate(registers))
    buffers = {"rows": np.zeros(1, "u4"), "y": output((480, len(registers)))}
    got = run_clean(body, buffers, grid=grid, block=block, shared=24, batch_threads=320)["y"]
    expected = [
        [*thread[::-1], *block, *where[::-1], *grid, n % 32, n // 32, 24]
        + [mask_of(lane for lane in range(32) if test(lane, n % 32)) for test in masks.values()]
        for where in np.ndindex(grid[::-1])
        for n, thread in enumerate(np.ndindex(block[::-1]))
    ]
    assert sorted(got.tolist()) == sorted(expected)


def test_a_dependent_grid_has_nothing_to_wait_for():
    assert per_thread("griddepcontrol.wait; mov.u32 r0, 7; griddepcontrol.launch_dependents;")[0] == 7


def test_the_clock_advances():
    body = "mov.u64 d0, %clock64; again: nanosleep.u32 20; mov.u64 d1, %globaltimer; sub.u64 d1, d1, d0;"
    assert per_thread(body + "setp.lt.u64 p0, d1, 100; @p0 bra again; mov.u32 r0, %clock;")[0] > 100


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("vote.ballot.sync.b32", "p0, -1", 7),
        ("vote.b32.ballot.sync", "p0, -1", 7),
        ("shfl.idx.sync.b32", "lane, 5, 31, -1", 5),
        ("redux.max.sync.u32", "lane, -1", 31),
    ],
)
def test_modifiers_come_in_any_order(opcode, operands, expected):
    assert per_thread(f"setp.lt.u32 p0, lane, 3; {opcode} r0, {operands};") == [expected] * 32
