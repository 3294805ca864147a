"""An unwritten value is a finding where it is used, and none where it is only copied or dropped."""

import numpy as np
import pytest

from gpukit.backends.simulator import Simulator
from gpukit.plan import AddressOf, Launch, Plan
from tests.sim.kit import USE, check_twins, kernel, output, run, run_clean, twins, without

FILL, GET = "st.shared.u32 [own_tile], 4;", "ld.shared.u32 r1, [own_tile];"
HALF = f"st.shared.u16 [own_tile], 4; {GET}"  # the high half of r1 is undefined
UNWRITTEN = "nothing has written"


def launch(body, **options):
    return run(body, {"x": np.zeros(32, "u4"), "y": output(32)}, **options)


USES = {
    "decides whether an instruction runs": "setp.eq.u32 p0, r1, 4; @p0 bra end; end:",
    "is used in an address": "and.b32 r2, r1, 4; cvt.u64.u32 d0, r2; add.u64 d0, d0, x; ld.global.u32 r0, [d0];",
    "is stored to global memory": "st.global.u32 [own_y], r1;",
    "is given to red": "red.global.add.u32 [x], r1;",
    "is read by an atomic": "st.shared.u32 [own_tile+128], r1; red.shared.add.u32 [own_tile+128], 1;",
}


@pytest.mark.parametrize("words", USES)
def test_each_kind_of_use(words):
    check_twins(launch, *without(FILL + GET + USES[words], FILL), "uninitialized", words)


# Each takes r1 to r0.
ROUTES = {
    "arithmetic": "add.f32 r2, r1, 0f3F800000; cvt.rzi.u32.f32 r0, r2;",
    "a select": "setp.lt.u32 p0, tid, 3; selp.b32 r0, r1, 0, p0;",
    "the condition of a select": "setp.lt.u32 p0, r1, 3; selp.b32 r0, 1, 0, p0;",
    "a shuffle": "shfl.sync.bfly.b32 r0, r1, 1, 31, -1;",
    "a vote": "setp.eq.u32 p0, r1, 3; vote.sync.ballot.b32 r0, p0, -1;",
    "shared memory": "st.shared.u32 [own_tile+128], r1; ld.shared.u32 r0, [own_tile+128];",
    "local memory": ".local .u32 kept; st.local.u32 [kept], r1; ld.local.u32 r0, [kept];",
    "a product": "mov.b32 r2, 0; mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {r0, r3}, {r1}, {lane}, {r2, r2};",
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_value_is_followed_and_blamed_on_its_load(route):
    assert launch(FILL + GET + route + USE).kinds == []
    assert launch(GET + route).kinds == []
    result = launch(f"{GET} // load\n {route}\n {USE} // use")
    assert [site.line for site in result.finding.sites] == [result.line("load"), result.line("use")]


@pytest.mark.parametrize(
    ("keeps_low", "keeps_high"),
    [
        ("and.b32 r0, r1, 0xffff;", "and.b32 r0, r1, 0x1ffff;"),
        ("or.b32 r0, r1, 0xffff0000;", "or.b32 r0, r1, 0xfffe0000;"),
        ("shl.b32 r0, r1, 16;", "shl.b32 r0, r1, 15;"),
        ("prmt.b32 r0, r1, 0, 0x1010;", "prmt.b32 r0, r1, 0, 0x1210;"),
        ("mov.b32 {h0, h1}, r1; cvt.u32.u16 r0, h0;", "mov.b32 {h0, h1}, r1; cvt.u32.u16 r0, h1;"),
        ("add.u32 r2, r1, 1; and.b32 r0, r2, 255;", "add.u32 r2, r1, 1; shr.u32 r0, r2, 31;"),
        ("add.f16x2 r2, r1, r1; shl.b32 r0, r2, 16;", "add.f32 r2, r1, r1; shl.b32 r0, r2, 16;"),
    ],
)
def test_only_the_bits_that_are_kept_count(keeps_low, keeps_high):
    check_twins(launch, HALF + keeps_low + USE, HALF + keeps_high + USE, "uninitialized", UNWRITTEN)


FIRST_HALF = f"setp.lt.u32 p0, tid, 16; @p0 {FILL} {GET}"
COPY = "cp.async.ca.shared.global [own_tile], [own_{}], 4; cp.async.wait_all; ld.shared.u32 r0, [own_tile];"
# Each thread has 16 bytes. It writes the first 8, and some threads write 4 more. Then each copies a word out.
STRUCTS = """mad.lo.u32 r2, tid, 12, own_tile; st.shared.u64 [r2], 1;
    setp.lt.u32 p0, tid, {}; @p0 st.shared.u32 [r2+8], 1; ld.shared{}; st.global.u32 [own_y], r1;"""
PUT = "st.global.u32 [own_y], r0;"
SKIP = "setp.lt.u32 p0, tid, {}; @!p0 bra after; mov.u32 r0, 1; after:"


@twins(
    other_lanes_drop_it=(
        *without(f"{FIRST_HALF} selp.b32 r0, r1, 0, p0; {USE}", "r1, 0", "0, r1"),
        "uninitialized",
        UNWRITTEN,
    ),
    other_lanes_replace_it=(
        *without(f"{FIRST_HALF} @!p0 mov.u32 r1, 0; mov.u32 r0, r1; {USE}", "@!p0", "@p0"),
        "uninitialized",
        UNWRITTEN,
    ),
    a_shuffle_takes_one_lane=(
        *without(f"{FIRST_HALF} shfl.sync.idx.b32 r0, r1, 15, 31, -1; {USE}", "r1, 15", "r1, 16"),
        "uninitialized",
        UNWRITTEN,
    ),
    a_copy_is_overwritten=(
        *without(f"ld.global.u32 r1, [own_y]; st.shared.u32 [own_tile], r1; {FILL} {GET} mov.u32 r0, r1; {USE}", FILL),
        "uninitialized",
        "global memory that nothing has written",
    ),
    through_cp_async=(COPY.format("x") + USE, COPY.format("y") + USE, "uninitialized", "global memory"),
    an_unset_register_is_stored=(SKIP.format(32) + PUT, SKIP.format(31) + PUT, "uninitialized", "a register"),
    an_unset_register_guards=(SKIP.format(32) + USE, SKIP.format(31) + USE, "uninitialized warning", "a register"),
    a_word_of_padding_in_every_struct=(
        STRUCTS.format(32, ".u32 r1, [r2+12]"),
        STRUCTS.format(31, ".u32 r1, [r2+8]"),
        "uninitialized",
        "is stored to global memory",
    ),
    padding_in_a_vector_of_floats=(
        STRUCTS.format(32, ".v2.f32 {r0, r1}, [r2+8]"),
        STRUCTS.format(32, ".f32 r1, [r2+12]"),
        "uninitialized",
        "is stored to global memory",
    ),
    padding_is_no_result=(
        f"{HALF} st.global.u32 [own_y], r1;",
        f"{HALF} add.u32 r1, r1, 1; st.global.u32 [own_y], r1;",
        "uninitialized",
        "is stored to global memory",
    ),
)
def test_findings(right, wrong, kind, words):
    check_twins(launch, right, wrong, kind, words)


def test_an_unwritten_register_is_seen_in_every_batch():
    finding = launch(SKIP.format(31) + USE, grid=3, batch_threads=32).finding
    assert (finding.count, finding.sites[1].thread) == (3, (31, 0, 0))
    run_clean(SKIP.format(31) + USE, sanitize=False)


@pytest.mark.parametrize(("offset", "kinds"), [(0, []), (2, ["uninitialized"])])
def test_padding_stays_undefined_for_later_launches(offset, kinds):
    bodies = f"{HALF} st.global.u32 [own_x], r1;", f"ld.global.u16 r0, [own_x+{offset}]; {USE}"
    launches = (Launch(kernel(body, {"x": output(32)}), (1, 1, 1), (32, 1, 1), (AddressOf("x"),)) for body in bodies)
    outcome = Simulator().run(Plan(tuple(launches), {"x": 128}), {})
    assert [finding.kind for finding in outcome.findings] == kinds
