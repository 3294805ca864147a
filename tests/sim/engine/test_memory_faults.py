"""Bounds, alignment and unwritten memory. Each fault has a twin that differs only in being right."""

import numpy as np
import pytest

from gpukit.backends.simulator import Simulator
from gpukit.plan import AddressOf, Buffer, Launch, Plan
from tests.sim.kit import USE, kernel, output, per_thread, run, run_clean

DECLARED = ".const .align 4 .b8 fixed[16]; .global .align 4 .b8 kept[16]; .extern .shared .align 16 .b8 dynamic[];"
# An access at a given offset, what it is called, and the name and size of what it touches.
ACCESSES = {
    "global load": ("ld.global.u32 r0, [x+{}];", "read", "x", 64),
    "global store": ("st.global.u32 [x+{}], 1;", "write", "x", 64),
    "global atomic": ("red.global.add.u32 [x+{}], 1;", "atomic", "x", 64),
    "generic load": ("ld.u32 r0, [x+{}];", "read", "x", 64),
    "shared store": ("st.shared.u32 [tile+{}], 1;", "write", "tile", 4096),
    "generic shared store": ("cvta.shared.u64 d0, tile; st.u32 [d0+{}], 1;", "write", "tile", 4096),
    "dynamic shared store": ("st.shared.u32 [dynamic+{}], 1;", "write", "dynamic", 40),
    "local store": (".local .align 4 .b8 mine[12]; st.local.u32 [mine+{}], 1;", "write", "mine", 12),
    "constant load": ("ld.const.u32 r0, [fixed+{}];", "read", "fixed", 16),
    "module array": ("st.global.u32 [kept+{}], 1;", "write", "kept", 16),
    "parameter": ("ld.param.u32 r0, [x_param+{}];", "read", "x_param", 8),
    "copy source": ("cp.async.ca.shared.global [own_tile], [x+{}], 4; cp.async.wait_all;", "read", "x", 64),
    "copy target": ("cp.async.ca.shared.global [tile+{}], [x], 4; cp.async.wait_all;", "write", "tile", 4096),
}


def access_at(name, offset, **options):
    body = ACCESSES[name][0].format(offset)
    return run(body, {"x": np.zeros(16, "u4")}, block=1, shared=40, before=DECLARED, **options)


@pytest.mark.parametrize("name", ACCESSES)
def test_the_first_and_last_words_are_in_bounds(name):
    assert access_at(name, 0).kinds == access_at(name, ACCESSES[name][3] - 4).kinds == []


@pytest.mark.parametrize("name", ACCESSES)
@pytest.mark.parametrize("where", ["before", "after", "crooked"])
def test_bounds_and_alignment_hold_even_with_the_sanitizer_off(name, where):
    _, action, buffer, size = ACCESSES[name]
    offset = {"before": -4, "after": size, "crooked": 2}[where]
    result = access_at(name, offset, sanitize=False)
    assert result.finding.kind == ("misaligned" if where == "crooked" else "out-of-bounds")
    assert (result.finding.buffer, result.finding.offset, result.finding.sites[0].action) == (buffer, offset, action)
    assert not result.simulation.finished


def test_a_fault_names_its_first_thread_and_counts_the_rest():
    body = """
        mov.u32 r0, %tid.y; mov.u32 r1, %ctaid.y; mad.lo.u32 r0, r0, 8, tid; mad.lo.u32 r1, r1, 2, bid;
        mad.lo.u32 r0, r1, 24, r0; mad.wide.u32 d0, r0, 4, x;
        st.global.u32 [d0], r0; // stray
    """
    result = run(body, {"x": output(4 * 24 - 5)}, grid=(2, 2), block=(8, 3), batch_threads=64)
    finding, [site] = result.finding, result.finding.sites
    assert (finding.kernel, finding.buffer, finding.offset, finding.count) == ("probe", "x", 4 * 91, 5)
    assert (site.block, site.thread) == ((1, 1, 0), (3, 2, 0))
    assert (site.line, site.instruction, site.source) == (result.line("stray"), "st.global.u32 [d0], r0;", None)


def test_a_vector_that_only_starts_inside_is_out_of_bounds():
    body = "ld.global.v4.u32 {r0, r1, r2, r3}, [x+16];"
    assert run(body, {"x": np.zeros(8, "u4")}).kinds == []
    assert run(body, {"x": np.zeros(7, "u4")}).kinds == ["out-of-bounds"]


def test_only_active_lanes_are_checked():
    body = "setp.lt.u32 p0, tid, {}; @p0 st.global.u32 [own_x], 1;"
    assert run(body.format(10), {"x": output(10)}).kinds == []
    assert run(body.format(11), {"x": output(10)}).finding.sites[0].thread == (10, 0, 0)


def test_a_null_pointer_belongs_to_no_buffer():
    finding = run("mov.u64 d0, 0; ld.global.u32 r0, [d0+8];", {"x": output(1)}).finding
    assert (finding.kind, finding.buffer) == ("out-of-bounds", None)
    assert "0x8" in finding.message


def test_an_overrun_does_not_land_in_the_next_block_or_variable():
    body = ".shared .align 4 .b8 next[16]; setp.eq.u32 p0, gid, 0; @p0 st.shared.u32 [tile+4100], 1;"
    assert run(body, grid=2).finding.buffer == "tile"


def test_a_read_only_operand_cannot_be_written():
    x = np.zeros(32, "u4")
    assert "read-only" in run("st.global.u32 [own_x], 1;", {"x": Buffer(x, writable=False)}).finding.message
    assert not x.any()


@pytest.mark.parametrize("skip", range(5))
def test_alignment_follows_the_host_array(skip):
    x = np.arange(12, dtype="u4")[skip:]
    kinds = run("ld.global.v4.u32 {r0, r1, r2, r3}, [x];", {"x": x}).kinds
    assert kinds == ([] if x.ctypes.data % 16 == 0 else ["misaligned"])
    result = run_clean(
        f"ld.global.v4.u32 {{r0, r1, r2, r3}}, [x+{-x.ctypes.data % 16}]; st.global.u32 [own_y], r3;",
        {"x": x, "y": output(32)},
    )
    assert result["y"][0] == x[-x.ctypes.data % 16 // 4 + 3]


def test_offsets_in_a_reversed_view_count_from_its_first_element():
    x = np.zeros(8, "u4")[::-1]
    assert run("ld.global.u32 r0, [x+-28];", {"x": x}).kinds == []
    assert run("ld.global.u32 r0, [x+4];", {"x": x}).finding.offset == 4


@pytest.mark.parametrize(("space", "own", "name"), [("shared", "own_tile", "tile"), ("global", "own_x", "x")])
def test_a_read_of_unwritten_memory(space, own, name):
    body = f"setp.lt.u32 p0, tid, {{}}; @p0 st.{space}.u32 [{own}], 1;\n ld.{space}.u32 r0, [{own}]; // read"
    body += f"\n{USE} // use"
    assert run(body.format(32), {"x": output(32)}).kinds == []
    assert run(body.format(29), {"x": output(32)}, sanitize=False).kinds == []
    result = run(body.format(29), {"x": output(32)})
    finding = result.finding
    assert (finding.kind, finding.buffer, finding.offset, finding.count) == ("uninitialized", name, 4 * 29, 3)
    assert [(site.action, site.thread, site.line) for site in finding.sites] == [
        (action, (29, 0, 0), result.line(action)) for action in ("read", "use")
    ]
    assert result.simulation.finished


@pytest.mark.parametrize("place", ["shared.{} [tile+{}]", "global.{} [x+{}]"])
@pytest.mark.parametrize("written", [3, 4])
def test_one_unwritten_byte_spoils_a_word(place, written):
    stores = "".join(f"st.{place.format('u8', byte)}, 1;" for byte in range(written))
    load = "ld." + place.format("u32 r0,", 0) + ";"
    assert run(stores + load + USE, {"x": output(4)}, block=1).kinds == ["uninitialized"] * (written < 4)


def test_an_atomic_reads_what_it_updates():
    assert run("red.global.add.u32 [x], 1;", {"x": np.zeros(1, "u4")}).kinds == []
    assert run("red.global.add.u32 [x], 1;", {"x": output(1)}).kinds == ["uninitialized"]


@pytest.mark.parametrize("batch_threads", [32, 64])
def test_a_block_does_not_inherit_shared_memory(batch_threads):
    body = "setp.eq.u32 p0, bid, 0; @p0 st.shared.u32 [own_tile], 1; ld.shared.u32 r0, [own_tile];" + USE
    finding = run(body, grid=2, batch_threads=batch_threads).finding
    assert (finding.kind, finding.sites[0].block, finding.count) == ("uninitialized", (1, 0, 0), 32)


@pytest.mark.parametrize(("halves", "kinds"), [((0, 2), []), ((0,), ["uninitialized"]), ((2, 2), ["uninitialized"])])
def test_scratch_is_defined_by_what_earlier_launches_wrote(halves, kinds):
    bodies = [f"st.global.u16 [own_x+{half}], 1;" for half in halves] + ["ld.global.u32 r0, [own_x];" + USE]
    launches = (Launch(kernel(body, {"x": output(32)}), (1, 1, 1), (32, 1, 1), (AddressOf("x"),)) for body in bodies)
    outcome = Simulator().run(Plan(tuple(launches), {"x": 128}), {})
    assert [finding.kind for finding in outcome.findings] == kinds


def test_a_fault_stops_the_plan():
    buffers = {"x": Buffer(np.zeros(32, "u4"))}
    entries = (kernel(body, buffers) for body in ("trap;", "st.global.u32 [own_x], 1;"))
    outcome = Simulator().run(
        Plan(tuple(Launch(e, (1, 1, 1), (32, 1, 1), (AddressOf("x"),)) for e in entries)), buffers
    )
    assert ([finding.kind for finding in outcome.findings], outcome.finished) == (["trap"], False)
    assert not buffers["x"].array.any()


@pytest.mark.parametrize(
    "body",
    [
        "",
        ".local .u32 mine; ld.local.u32 r0, [mine];",
        "st.shared.u32 [own_tile], 0; setp.eq.u32 p0, tid, 0; @p0 ld.shared.u32 r0, [own_tile];",
    ],
    ids=["register", "local", "masked load"],
)
def test_what_was_never_set_reads_as_nan(body):
    assert np.isnan(np.array(per_thread(body, sanitize=False), "u4").view("f4")[1:]).all()
