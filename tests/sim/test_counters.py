"""Counters, on accesses whose answers can be worked out on paper."""

from collections import Counter

import numpy as np
import pytest

from tests.sim.kit import run

VECTORS = {1: "u8 h0", 2: "u16 h0", 4: "u32 r0", 8: "v2.u32 {r0, r1}", 16: "v4.u32 {r0, r1, r2, r3}"}
LANE = np.arange(32)


def counted(body, buffers=None, **keywords):
    """The counts of the line marked `// counted`, and all the counters."""
    result = run(body, buffers, count=True, sanitize=False, **keywords)
    assert result.kinds == []
    ops, counters = result.simulation.program.ops, result.simulation.counters
    line = result.line("counted")
    return sum((c for pc, c in counters.by_pc.items() if ops[pc].instruction.line == line), Counter()), counters


def at_offsets(instruction, offsets, grid=1):
    """d0 and r8 address `x` and `tile` at each thread's offset. A negative offset leaves the thread out."""
    body = f"""ld.global.s32 r9, [own_offsets]; setp.ge.s32 p0, r9, 0;
        mad.wide.s32 d0, r9, 1, x; mov.u32 r8, tile; add.u32 r8, r8, r9;
        @p0 {instruction} // counted
        cp.async.wait_all;"""
    x = np.zeros(4096 + 16, "u1")
    buffers = {"offsets": np.tile(np.array(offsets, "i4"), grid), "x": x[-x.ctypes.data % 16 :]}
    return counted(body, buffers, grid=grid, block=len(offsets))


def access(direction, space, size):
    suffix, registers = VECTORS[size].split(" ", 1)
    place = "[d0]" if space == "global" else "[r8]"
    return (
        f"ld.{space}.{suffix} {registers}, {place};"
        if direction == "load"
        else (f"st.{space}.{suffix} {place}, {registers};")
    )


@pytest.mark.parametrize("direction", ["load", "store"])
@pytest.mark.parametrize(
    ("size", "offsets", "requests", "distinct_bytes", "sectors"),
    [
        pytest.param(4, 4 * LANE, 1, 128, 4, id="consecutive"),
        pytest.param(4, 4 * (LANE * 7 % 32), 1, 128, 4, id="permuted"),
        pytest.param(4, 4 * LANE + 4, 1, 128, 5, id="shifted by a word"),
        pytest.param(4, 8 * LANE, 1, 128, 8, id="every other word"),
        pytest.param(4, 128 * LANE, 1, 128, 32, id="down a column"),
        pytest.param(4, 0 * LANE, 1, 4, 1, id="broadcast"),
        pytest.param(4, 4 * (LANE // 2), 1, 64, 2, id="in pairs"),
        pytest.param(1, LANE, 1, 32, 1, id="bytes"),
        pytest.param(2, 2 * LANE + 30, 1, 64, 3, id="halves across an edge"),
        pytest.param(8, 8 * LANE, 1, 256, 8, id="8 bytes"),
        pytest.param(16, 16 * LANE, 1, 512, 16, id="16 bytes"),
        pytest.param(16, 32 * LANE, 1, 512, 32, id="half of each sector"),
        pytest.param(4, np.where(LANE < 9, 4 * LANE, -1), 1, 36, 2, id="a tail"),
        pytest.param(4, np.tile(4 * LANE, 2), 2, 256, 8, id="two warps share nothing"),
        pytest.param(4, [*[-1] * 32, 0, 4], 1, 8, 1, id="an idle warp asks nothing"),
    ],
)
def test_global_traffic(direction, size, offsets, requests, distinct_bytes, sectors):
    counts, counters = at_offsets(access(direction, "global", size), offsets)
    expected = {"requests": requests, "bytes": distinct_bytes, "sectors": sectors}
    assert {name: counts[name] for name in expected} == expected
    assert counters.by_buffer["x", direction] == {**expected, f"bytes_by_{size}": distinct_bytes}


@pytest.mark.parametrize("direction", ["load", "store"])
@pytest.mark.parametrize(
    ("size", "offsets", "wavefronts", "conflicts"),
    [
        pytest.param(4, 4 * LANE, 1, 0, id="consecutive"),
        pytest.param(4, 8 * LANE, 2, 1, id="stride 2"),
        pytest.param(4, 12 * LANE, 1, 0, id="stride 3"),
        pytest.param(4, 128 * LANE, 32, 31, id="down a column"),
        pytest.param(4, 132 * LANE[:31], 1, 0, id="down a padded column"),
        pytest.param(4, 0 * LANE, 1, 0, id="broadcast"),
        pytest.param(4, 128 * (LANE % 3), 3, 2, id="three words of one bank"),
        pytest.param(4, [*4 * LANE[:31], 128], 2, 1, id="one stray lane"),
        pytest.param(4, np.where(LANE < 5, 128 * LANE, -1), 5, 4, id="only active lanes"),
        pytest.param(1, LANE, 1, 0, id="bytes share a word"),
        pytest.param(2, 64 * LANE, 16, 15, id="halves down a column"),
        pytest.param(8, 8 * LANE, 2, 0, id="8 bytes"),
        pytest.param(8, 16 * LANE, 4, 2, id="8 bytes, stride 2"),
        pytest.param(8, 8 * (LANE // 2) + 128 * (LANE % 2), 4, 2, id="8 bytes, halves interleaved"),
        pytest.param(16, 16 * LANE, 4, 0, id="16 bytes"),
        pytest.param(16, 32 * LANE, 8, 4, id="16 bytes, stride 2"),
        pytest.param(16, 128 * LANE, 32, 28, id="16 bytes down a column"),
        pytest.param(16, 128 * LANE + 16 * (LANE % 8), 4, 0, id="16 bytes down a swizzled column"),
        pytest.param(16, np.where(LANE < 8, 16 * LANE, -1), 1, 0, id="16 bytes, one quarter"),
    ],
)
def test_shared_traffic(direction, size, offsets, wavefronts, conflicts):
    counts, _ = at_offsets(access(direction, "shared", size), offsets, grid=3)
    assert (counts["wavefronts"], counts["conflicts"], counts["sectors"]) == (3 * wavefronts, 3 * conflicts, 0)


@pytest.mark.parametrize("tiles", [1, 2, 4])
@pytest.mark.parametrize(("pitch", "per_tile"), [(16, 1), (32, 2), (64, 4), (128, 8), (80, 1)])
def test_ldmatrix_takes_a_phase_for_each_tile(tiles, pitch, per_tile):
    registers = ", ".join(f"r{at}" for at in range(tiles))
    counts, _ = at_offsets(f"ldmatrix.sync.aligned.m8n8.x{tiles}.shared.b16 {{{registers}}}, [r8];", pitch * LANE)
    assert (counts["wavefronts"], counts["conflicts"]) == (tiles * per_tile, tiles * (per_tile - 1))


@pytest.mark.parametrize(
    ("operands", "pitch", "expected"),
    [
        ("16", 16, (1, 512, 16, 4, 0)),
        ("16", 32, (1, 512, 32, 8, 4)),
        ("4", 4, (1, 128, 4, 1, 0)),
        ("16, 6", 16, (1, 512, 16, 4, 0)),
        ("16, 0", 16, (0, 0, 0, 4, 0)),
    ],
)
def test_a_copy_counts_on_both_sides(operands, pitch, expected):
    counts, _ = at_offsets(f"cp.async.ca.shared.global [r8], [d0], {operands};", pitch * LANE)
    assert tuple(counts[name] for name in ("requests", "bytes", "sectors", "wavefronts", "conflicts")) == expected


def test_sectors_follow_the_address_not_the_offset():
    x = np.zeros(40, "u4")
    counts, _ = counted("ld.global.u32 r0, [own_x]; // counted", {"x": x[-x.ctypes.data % 16 // 4 + 1 :]})
    assert counts["sectors"] == 5


def test_buffers_and_directions_are_counted_apart():
    body = """setp.lt.u32 p0, lane, 8; selp.b64 d0, own_x, own_y, p0;
        ld.u32 r0, [d0]; // counted
        red.global.add.u32 [y], r0;"""
    _, counters = counted(body, {"x": np.zeros(32, "u4"), "y": np.zeros(32, "u4")})
    found = {key: counts["bytes"] for key, counts in counters.by_buffer.items()}
    assert found == {("x", "load"): 32, ("y", "load"): 96, ("y", "atomic"): 4}


@pytest.mark.parametrize(("limit", "split", "warps"), [(0, 0, 0), (32, 0, 1), (40, 1, 2), (70, 1, 3), (80, 0, 3)])
def test_divergence(limit, split, warps):
    lines = [f"setp.ge.u32 p0, tid, {limit};", "@p0 bra join;", "neg.s32 r0, tid;", "join: neg.s32 r1, tid;"]

    def on_line(at):
        marked = "\n".join(line + " // counted" * (n == at) for n, line in enumerate(lines))
        counts, _ = counted(marked, grid=2, block=80, batch_threads=96)
        return [counts[name] / 2 for name in ("warp_instructions", "thread_instructions", "split_warps")]

    assert [on_line(at) for at in (1, 2, 3)] == [[3, 80, split], [warps, limit, 0], [3, 80, 0]]


def test_a_warp_loops_as_long_as_its_slowest_lane():
    body = "mov.u32 r0, 0; again:\n add.u32 r0, r0, 1; // counted\n setp.le.u32 p0, r0, lane; @p0 bra again;"
    counts, _ = counted(body)
    assert (counts["warp_instructions"], counts["thread_instructions"]) == (32, sum(range(1, 33)))


def test_thread_instructions_are_counted_with_or_without_counters():
    plain, counting = (run("neg.s32 r0, tid;", grid=3, block=40, count=count).simulation for count in (False, True))
    assert plain.counters is None
    assert plain.thread_instructions == 120 * (len(plain.program.ops) - 1)  # the linker adds a last `ret`
    assert plain.thread_instructions == sum(
        counts["thread_instructions"] for counts in counting.counters.by_pc.values()
    )
