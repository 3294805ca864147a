"""Waits that never end, and their twins that do."""

import numpy as np
import pytest

from tests.sim.kit import ORDERS, output, per_thread, run, run_clean

SHUFFLE = "shfl.sync.bfly.b32 r0, tid, 1, 31, {};"
MEETINGS = {
    "barrier": "bar.sync 0;",
    "barrier with a vote": "bar.red.popc.u32 r0, 0, p0;",
    "warp barrier": "bar.warp.sync -1;",
    "shuffle": SHUFFLE.format(-1),
    "vote": "vote.sync.ballot.b32 r0, p0, -1;",
}
STORE = "st.global.u32 [own_x], tid;"


@pytest.mark.parametrize("meeting", MEETINGS.values(), ids=MEETINGS)
class TestMembersThatDoNotCome:
    @pytest.mark.parametrize(
        "skip", ["@p0 bra after; {}", "@!p0 {}", "@p0 bra other; {} bra after; other: neg.s32 r1, 1;"]
    )
    def test_going_round_it_is_a_finding(self, meeting, skip):
        body = f"setp.ge.u32 p0, gid, {{}};\n{skip.format(meeting)} // meet\n after: {STORE} // after"
        run_clean(body.format(64), {"x": output(128)}, grid=2, block=64)
        result = run(body.format(80), {"x": output(128)}, grid=2, block=64)
        assert result.finding.kind == "deadlock"
        assert [(site.action, site.block, site.thread, site.line) for site in result.finding.sites] == [
            ("wait", (1, 0, 0), (0, 0, 0), result.line("meet")),
            ("skip", (1, 0, 0), (16, 0, 0), result.line("after")),
        ]

    @pytest.mark.parametrize("leave", ["@p0 ret;", "@p0 bra end;", "@p0 bra apart;"])
    def test_leaving_the_kernel_is_not(self, meeting, leave):
        body = f"setp.ge.u32 p0, tid, 16; {leave} {meeting} {STORE} bra end; apart: {STORE} end:"
        assert run_clean(body, {"x": output(64)}, block=64)["x"][15] == 15

    def test_pairing_with_the_next_one_is_a_finding(self, meeting):
        assert run(f"setp.lt.u32 p0, tid, 16; @p0 {meeting}\n {meeting}").kinds == ["deadlock"]

    def test_a_loop_must_run_as_often_in_every_member(self, meeting):
        body = f"""mov.u32 r1, tid; mov.pred p0, 1;
            again: {meeting} add.u32 r1, r1, 32; setp.lt.u32 p0, r1, {{}}; @p0 bra again; {STORE}"""
        run_clean(body.format(96), {"x": output(32)})
        assert run(body.format(80), {"x": output(32)}).kinds == ["deadlock"]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("meeting", ["shuffle", "vote", "warp barrier"])
def test_a_lane_that_comes_late_has_skipped_nothing(meeting, order):
    body = f"""setp.eq.u32 p0, tid, 0; @p0 st.shared.u32 [tile], 0; bar.sync 0;
        setp.eq.u32 p1, warp, 1; @p1 bra signal; @!p0 bra meet;
        poll: ld.volatile.shared.u32 r1, [tile]; setp.eq.u32 p2, r1, 0; @p2 bra poll;
        meet: {MEETINGS[meeting]} {STORE} ret;
        signal: st.volatile.shared.u32 [tile], 1;"""
    run_clean(body, {"x": output(64)}, block=64, order=order)


def test_whole_warps_may_skip_a_collective_but_not_a_barrier():
    body = f"setp.eq.u32 p0, warp, 0; @p0 {{}} {STORE}"
    run_clean(body.format(MEETINGS["shuffle"]), {"x": output(64)}, block=64)
    run_clean(body.format("bar.sync 1, 32;"), {"x": output(64)}, block=64)
    assert run(body.format("bar.sync 0;"), {"x": output(64)}, block=64).kinds == ["deadlock"]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("low", "stuck", "freed"),
    [
        ("barrier.sync 0;", "barrier.sync 1;", "barrier.sync 0;"),
        ("bar.warp.sync -1;", "barrier.sync 0;", "bar.warp.sync -1;"),
        (SHUFFLE.format(-1), "barrier.sync 0;", SHUFFLE.format(-1)),
        (SHUFFLE.format(-1), "shfl.sync.down.b32 r0, tid, 1, 31, -1;", SHUFFLE.format(-1)),
    ],
)
def test_two_halves_of_a_warp_wait_for_each_other(low, stuck, freed, order):
    body = f"setp.ge.u32 p0, lane, 16; @p0 bra high;\n {low} // low\n ret; high: {{}} // high"
    run_clean(body.format(freed), block=64, order=order)
    result = run(body.format(stuck), block=64, order=order)
    assert (result.finding.kind, result.simulation.finished) == ("deadlock", False)
    assert [(site.thread[0], site.line) for site in result.finding.sites] == [
        (0, result.line("low")),
        (16, result.line("high")),
    ]


def test_a_shuffle_waits_only_for_its_mask():
    body = "mov.u32 r0, 99; setp.lt.u32 p0, lane, 16; @p0 " + SHUFFLE.format("0xFFFF") + " bar.sync 0;"
    assert per_thread(body) == [lane ^ 1 for lane in range(16)] + [99] * 16


def test_a_barrier_that_counts_more_threads_than_come():
    run_clean("bar.sync 1, 64;", block=64)
    assert run("bar.sync 1, 96;", block=64).kinds == ["deadlock"]


def test_a_matrix_instruction_needs_a_whole_warp():
    body = "movmatrix.sync.aligned.m8n8.trans.b16 r0, tid;"
    run_clean(body, block=64)
    assert run(body, block=48).finding.sites[0].thread == (32, 0, 0)


COUNT_TO = "mov.u32 r0, 0; again: add.u32 r0, r0, 1; setp.ne.u32 p0, r0, {}; @p0 bra again;"


@pytest.mark.parametrize("order", ORDERS)
def test_the_step_limit_can_be_raised(order):
    result = run(COUNT_TO.format(500), block=64, max_steps=1000, order=order)
    assert (result.finding.kind, result.simulation.finished) == ("deadlock", False)
    assert "1000 steps" in result.finding.message
    assert per_thread(COUNT_TO.format(500), block=64, max_steps=2000, order=order) == [500] * 64


def test_the_step_limit_does_not_grow_with_the_grid():
    assert per_thread(COUNT_TO.format(20), grid=30, max_steps=100, batch_threads=32) == [20] * 960


@pytest.mark.parametrize(
    "loop", ["bra again;", "ld.volatile.global.u32 r0, [x]; setp.eq.u32 p0, r0, 0; @p0 bra again;"]
)
def test_a_loop_that_changes_nothing_is_found_long_before_the_limit(loop):
    result = run(f"again: {loop} // loop", {"x": np.zeros(1, "u4")}, max_steps=20_000)
    assert "no longer change" in result.finding.message
    assert result.finding.sites[0].line == result.line("loop")


@pytest.mark.parametrize(
    "advance", ["red.global.add.u32 [x], 1;", "ld.global.u32 r0, [x]; add.u32 r0, r0, 1; st.global.u32 [x], r0;"]
)
def test_a_loop_whose_only_progress_is_in_memory_ends(advance):
    body = f"again: {advance} ld.global.u32 r0, [x]; setp.lt.u32 p0, r0, 700; mov.u32 r0, 0; @p0 bra again;"
    assert run_clean(body, {"x": np.zeros(1, "u4")}, block=1)["x"] == [700]
