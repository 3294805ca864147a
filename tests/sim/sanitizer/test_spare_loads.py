"""Two warps load the same 32 words, and only the first warp stores, as in a Triton block with spare threads."""

import numpy as np
import pytest

from tests.sim.kit import ORDERS, run

BODY = """
    mad.wide.u32 d0, lane, 4, x; ld.global.u32 r0, [d0+{offset}]; add.u32 r1, r0, 1;
    and.b32 r2, tid, 32; setp.eq.b32 p0, r2, 0; setp.lt.u32 p1, bid, 1; and.pred p2, p0, p1;
    {more}
    @p2 st.global.u32 [d0], r1;
"""


def in_place(more="", offset=0, **options):
    buffers = {"x": np.arange(33, dtype="u4"), "y": np.zeros(64, "u4")}
    return run(BODY.format(offset=offset, more=more), buffers, block=64, **options)


@pytest.mark.parametrize("order", ORDERS)
def test_a_load_that_its_thread_drops_is_no_race(order):
    result = in_place(order=order)
    assert result.kinds == [] and result["x"][:32].tolist() == [*range(1, 33)]


def test_a_shuffle_keeps_the_value_in_its_warp():
    shuffle = "shfl.sync.bfly.b32 r1, r1, 1, 31, -1;"
    assert in_place(shuffle, directives=".reqntid 64").kinds == []


@pytest.mark.parametrize(
    "use",
    [
        "st.global.u32 [own_y], r1;",
        "@!p2 st.global.u32 [own_y], r1;",
        "setp.eq.u32 p3, r1, 5; @p3 nanosleep.u32 1;",
        "setp.eq.u32 p3, r1, 99; @p3 st.global.u32 [own_y], tid;",
        "setp.eq.u32 p3, tid, 40; shfl.sync.bfly.b32 r3, r1, 1, 31, -1; @p3 st.global.u32 [own_y], r3;",
        "setp.eq.u32 p2, bid, 0;",
    ],
)
def test_it_races_once_the_spare_thread_can_use_it(use):
    assert "race" in in_place(use, directives=".reqntid 64").kinds


def test_spare_threads_hide_no_race_between_the_others():
    assert in_place(offset=4).has("race", "two lanes of one warp")
