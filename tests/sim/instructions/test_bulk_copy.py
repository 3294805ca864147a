"""Tensor and bulk copies: where their bytes go, when, and what they must not meet on the way."""

from dataclasses import replace

import numpy as np
import pytest

from gpukit.backends.simulator import Simulator
from gpukit.dtypes import U16, UNSIGNED
from gpukit.errors import InputError, UnsupportedError
from gpukit.layouts import Layout
from gpukit.plan import Buffer, Launch, Plan
from gpukit.tensor_maps import TensorMap
from tests.sim.kit import check_twins, kernel, output, run, run_clean, twins, wait_for, without

START = """.shared .align 1024 .b8 box[4096]; .shared .align 8 .b64 gate; setp.eq.u32 p7, tid, 0;
    mov.u32 r4, 0; mov.u32 r5, 0; mov.u32 r6, 0; mov.u32 r7, 0;
    mov.u32 r2, box; mad.lo.u32 r2, tid, 16, r2; @p7 mbarrier.init.shared.b64 [gate], 1; bar.sync 0;\n"""
COUNTED = "mbarrier::complete_tx::bytes"
COMMIT, READ, WRITTEN = "cp.async.bulk.commit_group;", "cp.async.bulk.wait_group.read 0;", "cp.async.bulk.wait_group 0;"
PROXY, FOUR = "fence.proxy.async.shared::cta;", "{r4,r5,r6,r7}"


def expect(size):
    return f"@p7 mbarrier.arrive.expect_tx.shared.b64 _, [gate], {size};"


def coordinates(corner):
    return f"[map, {{{', '.join(map(str, corner[::-1]))}}}]"


def load(corner=(0, 0), place="box"):
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.{COUNTED}"
    return f"@p7 {opcode} [{place}], {coordinates(corner)}, [gate];"


def store(corner=(0, 0), place="box"):
    return f"@p7 cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group {coordinates(corner)}, [{place}];"


def map_of(x, box, swizzle=0):
    return {"map": TensorMap("x", UNSIGNED[x.itemsize], x.shape, Layout.of(x).strides, box, swizzle)}


def swizzled(data, width):
    """In each line of 128 bytes, chunks trade places by the line's number. It is its own inverse."""
    chunks = data.view("u1").reshape(-1, 16)
    return chunks[[at ^ at // 8 % max(width // 16, 1) for at in range(len(chunks))]]


def tensor(shape, dtype):
    """Its rows are padded, and the padding is not zero."""
    whole = np.random.default_rng(0).integers(1, 255, (*shape[:-1], -(-shape[-1] // 16) * 16 + 16)).astype(dtype)
    return whole, whole[..., : shape[-1]]


BOXES = pytest.mark.parametrize(
    ("shape", "dtype", "box", "corner", "swizzle"),
    [
        ((100,), "u1", (64,), (48,), 0),
        ((20, 70), "u2", (16, 64), (9, 8), 128),
        ((20, 37), "u2", (32, 32), (0, 8), 64),
        ((3, 9, 7), "u4", (2, 8, 8), (2, 3, 0), 32),
        ((3, 2, 5, 3), "u8", (2, 2, 3, 6), (1, 0, 1, 0), 0),
        ((2, 3, 2, 4, 64), "u2", (2, 2, 1, 4, 64), (0, 1, 1, 0, 0), 128),
        ((4, 16), "u4", (4, 16), (4, 0), 64),
    ],
)


def window(x, box, corner):
    """The tensor in a field of zeros, and the box in that."""
    field = np.pad(x, [(side, side) for side in box])
    return field, field[tuple(slice(side + at, 2 * side + at) for side, at in zip(box, corner, strict=True))]


@BOXES
@pytest.mark.parametrize("back", [0, 1])
def test_a_load_is_dense_then_swizzled_with_zeros_outside(shape, dtype, box, corner, swizzle, back):
    x = tensor(shape, dtype)[1]
    corner = [at - back for at in corner[:-1]] + [corner[-1] - back * 16 // x.itemsize]
    expected = swizzled(np.ascontiguousarray(window(x, box, corner)[1]), swizzle)
    body = f"{START} {expect(expected.size)} {load(corner)} {wait_for('gate')} ld.shared.v4.u32 {FOUR}, [r2];"
    buffers = {"x": x, "y": output(expected.shape, "u1")}
    run_clean(f"{body} st.global.v4.u32 [own_y], {FOUR};", buffers, block=len(expected), maps=map_of(x, box, swizzle))
    np.testing.assert_array_equal(buffers["y"].array, expected)


@BOXES
def test_a_store_writes_only_inside_the_tensor_with_its_rows_rounded_up_to_16_bytes(shape, dtype, box, corner, swizzle):
    (whole, x), data = tensor(shape, dtype), np.random.default_rng(1).integers(0, 255, box).astype(dtype)
    written = -(-shape[-1] * x.itemsize // 16) * 16 // x.itemsize
    (field, part), expected = window(whole[..., :written], box, corner), whole.copy()
    part[...] = data
    expected[..., :written] = field[tuple(slice(side, -side) for side in box)]
    body = f"{START} ld.global.v4.u32 {FOUR}, [own_y]; st.shared.v4.u32 [r2], {FOUR}; {PROXY} bar.sync 0;"
    buffers, maps = {"x": whole, "y": swizzled(data, swizzle)}, map_of(x, box, swizzle)
    run_clean(f"{body} {store(corner)} {COMMIT} {READ}", buffers, block=data.nbytes // 16, maps=maps)
    np.testing.assert_array_equal(whole, expected)


def test_plain_runs_of_each_blocks_own_length_with_hints():
    x, y = np.arange(3 * 64, dtype="u4").reshape(3, 64), np.zeros((3, 64), "u4")
    body = f"""{START} mad.lo.u32 r1, bid, 32, 16; {expect("r1")} createpolicy.fractional.L2::evict_first.b64 d0, 1.0;
        cp.async.bulk.prefetch.L2.global [own_x], 16; prefetch.tensormap [map];
        cp.async.bulk.prefetch.tensor.2d.L2.global [map, {{0, 0}}];
        cp.async.bulk.shared::cta.global.{COUNTED}.L2::cache_hint [box], [own_x], r1, [gate], d0; {wait_for("gate")}
        cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [own_y], [box], r1, d0; {COMMIT} {READ}"""
    run_clean(body, {"x": x, "y": y}, grid=3, block=1, maps=map_of(x, (1, 4)))
    np.testing.assert_array_equal(y, np.where(np.arange(64) < [[4], [12], [20]], x, 0))


def launch(body, x=None, **options):
    x = np.ones((32, 64), "u2") if x is None else x
    return run(START + body, {"x": x}, **{"block": 64, "maps": map_of(x, (8, 64), 128), **options})


LOAD, PASS = f"{expect(1024)} {load()}", wait_for("gate")
GET, PUT = "ld.shared.u32 r0, [r2];", f"st.shared.v4.u32 [r2], {FOUR};"
STORE = f"{PUT} {PROXY} bar.sync 0; {store()} {COMMIT}"
SECOND = load((8, 0), "box+1024")
REFILL = f"{LOAD} {PASS} {GET} {PROXY} bar.sync 0; {LOAD} {wait_for('gate', 1)}"


@twins(
    read_before_the_wait=(f"{LOAD} {PASS} {GET}", f"{LOAD} bar.sync 0; {GET} {PASS}", "race", "still be writing"),
    wrong_parity=(*without(f"{LOAD} bar.sync 0; {PASS} {GET}", PASS, wait_for("gate", 1)), "race", "still be writing"),
    a_parity_of_2=(*without(f"{LOAD} {PASS}", PASS, wait_for("gate", 2)), "trap", "0 or 1"),
    one_thread_waits=(
        *without(f"{LOAD} @!p7 bra over; {PASS} over: bar.sync 0; {GET}", "bar.sync 0;", "bar.warp.sync -1;"),
        "race",
        "shared memory",
    ),
    refilled_while_read=(
        *without(REFILL, f"{GET} {PROXY} bar.sync 0;", f"bar.sync 0; {GET} {PROXY}"),
        "race",
        "shared memory",
    ),
    refilled_with_no_proxy_fence=(
        *without(REFILL, f"{GET} {PROXY}", GET),
        "race warning",
        "overwrites shared memory with no",
    ),
    loaded_over_a_store=(*without(f"{PUT} {PROXY} bar.sync 0; {LOAD} {PASS}", "bar.sync 0;"), "race", "shared memory"),
    two_loads_to_one_place=(
        *without(f"{expect(2048)} {load()} {SECOND} {PASS}", "box+1024", "box+896"),
        "race",
        "still be writing",
    ),
    every_lane_issues_it=(*without(f"{LOAD} {PASS}", "@p7 cp.async", "cp.async"), "race", "still be writing"),
    too_many_bytes=(*without(f"{LOAD} {PASS}", "1024", "1040"), "deadlock", "gate+0 lacks 16 bytes"),
    too_few_bytes=(*without(f"{LOAD} {PASS}", "1024", "1008"), "deadlock", "16 bytes more"),
    a_box_left_uncounted=(
        *without(f"{expect(2048)} {load()} {SECOND} {PASS}", "2048", "1024"),
        "race",
        "too few bytes",
    ),
    more_bytes_than_fit=(*without(f"{LOAD} {PASS}", "1024", "1048576"), "trap", "at most"),
    an_arrival_too_many=(*without(f"{LOAD} {PASS}", "@p7 mbarrier", "mbarrier"), "race", "count too low"),
    load_left_in_flight=(f"{LOAD} {PASS}", LOAD, "race", "exits"),
    crooked_tile=(*without(f"{LOAD} {PASS}", "[box]", "[box+64]"), "misaligned", "multiple of 128"),
    tile_aligned_by_luck=(*without(f"{LOAD} {PASS}", "[box]", "[tile]"), "misaligned", "multiple of 128"),
    crooked_corner=(*without(f"{LOAD} {PASS}", "{0, 0}", "{4, 0}"), "misaligned", "last axis"),
    past_the_variable=(*without(f"{LOAD} {PASS}", "[box]", "[box+3200]"), "out-of-bounds", "outside 4096"),
    over_an_mbarrier=(
        *without(f"@p7 mbarrier.init.shared.b64 [box+1024], 1; {LOAD} {PASS}", "box+1024", "box+1016"),
        "out-of-bounds",
        "overwrites the mbarrier",
    ),
    wrong_rank=(*without(f"{LOAD} {PASS}", load(), load((0,))), "trap", "has 2 axes"),
    no_map=(*without(f"{LOAD} {PASS}", "[map,", "[x,"), "trap", "no tensor map"),
    no_proxy_fence=(*without(f"{STORE} {READ}", PROXY), "race", "fence.proxy.async"),
    no_barrier_before_the_store=(*without(f"{STORE} {READ}", "bar.sync 0;"), "race", "shared memory"),
    nothing_to_store=(*without(f"{STORE} {READ}", PUT), "uninitialized", "nothing has written"),
    staging_reused_early=(
        f"{STORE} {READ} bar.sync 0; {PUT}",
        f"{STORE} bar.sync 0; {PUT} {READ}",
        "race",
        "still be reading",
    ),
    only_the_issuer_waits=(
        *without(f"{STORE} {READ} bar.warp.sync -1; setp.eq.u32 p0, tid, 1; @p0 {PUT}", "bar.warp.sync -1;"),
        "race",
        "still be reading",
    ),
    newest_group_is_pending=(
        *without(f"{STORE}  {COMMIT} cp.async.bulk.wait_group.read 1; bar.sync 0; {PUT} {READ}", f"  {COMMIT}"),
        "race",
        "still be reading",
    ),
    store_left_in_flight=(f"{STORE} {READ}", STORE, "race", "exits"),
    result_read_early=(
        *without(f"{STORE} {WRITTEN} bar.sync 0; ld.global.u32 r0, [x];", WRITTEN, READ),
        "race",
        "global memory while an asynchronous copy",
    ),
    loaded_from_an_unfenced_write=(
        *without(
            f"@p7 st.global.u32 [x], 7; fence.proxy.async.global; bar.sync 0; {LOAD} {PASS}",
            ".global;",
            ".shared::cta;",
        ),
        "race warning",
        "reads global memory with no fence.proxy.async",
    ),
    one_lane_fences_for_its_warp=(
        *without(
            f"{PUT} bar.warp.sync -1; setp.eq.u32 p0, lane, 0; @p0 {PROXY} bar.sync 0; {store()} {COMMIT} {READ}",
            "bar.warp.sync -1;",
        ),
        "race warning",
        "only if a warp stays converged",
    ),
    stored_over_a_read=(
        *without(
            f"ld.global.u32 r0, [x]; {STORE} {READ}",
            "ld.global.u32 r0, [x]; " + STORE,
            f"{STORE} ld.global.u32 r0, [x];",
        ),
        "race",
        "global memory",
    ),
    updated_in_place=(
        f"{LOAD} {PASS} st.global.u16 [x+2], 7;",
        f"{LOAD} st.global.u16 [x+2], 7; {PASS}",
        "race",
        "global memory",
    ),
    negative_corner=(*without(f"{STORE} {READ}", "{0, 0}", "{0, -1}"), "out-of-bounds", "negative"),
    ragged_run=(
        *without(
            f"{expect(32)} @p7 cp.async.bulk.shared::cta.global.{COUNTED} [box], [x], 32, [gate]; {PASS}", "32,", "24,"
        ),
        "misaligned",
        "24 bytes",
    ),
)
def test_findings(right, wrong, kind, words):
    check_twins(launch, right, wrong, kind, words)


def test_two_blocks_that_store_one_box_race():
    body = f"mul.lo.u32 r1, bid, 8; {PUT} {PROXY} bar.sync 0; {store(('r1', 0))} {COMMIT} {READ}"
    check_twins(
        lambda code, order: launch(code, grid=2, order=order), *without(body, "bid, 8", "bid, 7"), "race", "two blocks"
    )


def test_a_map_that_is_larger_than_its_buffer():
    maps = {"map": TensorMap("x", U16, (40, 64), (64, 1), (8, 64))}
    assert launch(f"{expect(1024)} {load((25, 0))} {PASS}", maps=maps).kinds == ["out-of-bounds"]


def test_a_load_of_an_output_that_nothing_has_written():
    x = output((8, 64), "u2")
    assert run(f"{START} {LOAD} {PASS}", {"x": x}, maps=map_of(x.array, (8, 64))).kinds == ["uninitialized"]


def test_a_launch_refuses_what_the_driver_would_and_what_is_unconfirmed():
    x = np.ones((8, 72), "u2")
    sound = map_of(x, (8, 64))["map"]
    with pytest.raises(InputError, match="starts 2 bytes past"):
        launch("", x[:, 1:], maps={"map": sound})
    with pytest.raises(InputError, match="1 to 256"):
        launch("", x, maps={"map": replace(sound, box=(257, 8))})
    with pytest.raises(UnsupportedError, match="narrower than its swizzle"):
        launch("", x, maps={"map": replace(sound, box=(8, 32), swizzle=128)})


def test_a_maps_parameter_must_be_aligned():
    x = np.ones((8, 64), "u2")
    entry = kernel("", {}, maps=["map"])
    entry = replace(entry, ptx=entry.ptx.replace(".align 64", ".align 8"))
    launch = Launch(entry, (1, 1, 1), (1, 1, 1), (map_of(x, (8, 64))["map"],))
    with pytest.raises(InputError, match="must declare its tensor map map_param"):
        Simulator().run(Plan((launch,)), {"x": Buffer(x)})


def test_counters_see_only_what_is_inside_the_tensor():
    whole, x = tensor((10, 35), "u2")
    body = f"{expect(1024)} {load((4, 0))} {PASS} {store((9, 8))} {COMMIT} {READ}"
    counts = launch(body, whole, maps=map_of(x, (8, 64)), count=True).simulation.counters.by_buffer
    assert counts["x", "load"] == {"requests": 1, "bytes": 6 * 70, "bytes_by_16": 6 * 70, "sectors": 6 * 3}
    assert counts["x", "store"] == {"requests": 1, "bytes": 64, "bytes_by_16": 64, "sectors": 3}
    assert launch(body, x).kinds == ["out-of-bounds"]  # with no padding after the last row for its last chunk


@pytest.mark.parametrize(("pitch", "conflicts"), [(16, 0), (128, 28)])
def test_counters_see_the_conflicts_of_stmatrix(pitch, conflicts):
    body = f"mov.u32 r1, box; mad.lo.u32 r1, tid, {pitch}, r1;"
    body += f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [r1], {FOUR};"
    by_pc = launch(body, block=32, count=True).simulation.counters.by_pc
    assert sum(counts["conflicts"] for counts in by_pc.values()) == conflicts
