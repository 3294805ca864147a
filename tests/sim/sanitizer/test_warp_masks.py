"""The member masks of warp instructions, and the lanes that a shuffle reads."""

import pytest

from tests.sim.kit import USE, check_twins, run, twins, without

COLLECTIVES = [
    "shfl.sync.idx.b32 r0, tid, 3, 31, r1;",
    "vote.sync.ballot.b32 r0, p0, r1;",
    "match.any.sync.b32 r0, tid, r1;",
    "redux.sync.add.u32 r0, tid, r1;",
    "bar.warp.sync r1;",
]
DOWN = "shfl.sync.down.b32 r1, tid, 4, 31, 0xff;"
LOW = "setp.lt.u32 p0, lane, 8;"


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_lane_must_be_in_its_own_mask(collective):
    right, wrong = without(f"{LOW} mov.u32 r1, 0xff; @p0 {collective}", "@p0")
    check_twins(run, right, wrong, "trap warning", "member mask leaves it out")
    assert run(wrong).finding.count == 24


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_members_must_agree_on_their_mask(collective):
    right, wrong = without(f"{LOW} selp.b32 r1, 0xff, 0xffffff00, p0; {collective}", "0xffffff00", "-1")
    check_twins(run, right, wrong, "trap warning", "different masks")


@twins(
    source_has_exited=(
        *without(f"{LOW} @!p0 ret; shfl.sync.idx.b32 r0, tid, 7, 31, -1; {USE}", "tid, 7", "tid, 8"),
        "uninitialized",
        "a lane that has exited",
    ),
    source_is_elsewhere=(
        *without(f"{LOW} mov.u32 r0, 0; @p0 shfl.sync.bfly.b32 r0, tid, 4, 31, 0xff; {USE}", "tid, 4", "tid, 8"),
        "uninitialized",
        "is elsewhere",
    ),
    source_is_in_another_team=(
        *without(
            f"{LOW} selp.b32 r1, 0xff, 0xffffff00, p0; shfl.sync.bfly.b32 r0, tid, 4, 31, r1; {USE}", "tid, 4", "tid, 8"
        ),
        "uninitialized warning",
        "outside the member mask",
    ),
    value_is_dropped=(
        *without(
            f"{LOW} @!p0 ret; {DOWN} setp.lt.u32 p1, lane, 4; selp.b32 r0, r1, 0, p1; {USE}",
            "lane, 4",
            "lane, 5",
        ),
        "uninitialized",
        "a lane that has exited",
    ),
)
def test_shuffle_sources(right, wrong, kind, words):
    check_twins(run, right, wrong, kind, words)
