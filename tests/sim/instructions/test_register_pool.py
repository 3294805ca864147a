"""setmaxnreg: how the warpgroups of a block share out its registers."""

import functools

import pytest

from gpukit.errors import InputError
from tests.sim.kit import check_twins, per_thread, run, twins, without

ROLES = "setp.lt.u32 p0, tid, 128; shr.u32 r1, tid, 7;"


def split(producer, consumers):
    return f"{ROLES} @p0 setmaxnreg.dec.sync.aligned.u32 {producer}; @!p0 setmaxnreg.inc.sync.aligned.u32 {consumers};"


def moved(producer, consumers):
    return f"""{ROLES} @p0 bra give; setmaxnreg.inc.sync.aligned.u32 {consumers}; ret;
        give: setmaxnreg.dec.sync.aligned.u32 {producer};"""


@pytest.mark.parametrize(
    ("block", "directives", "producer", "consumers"),
    [
        (384, ".maxnreg 168", 24, 240),
        (384, ".reqntid 384 .minnctapersm 1", 40, 232),
        (512, ".maxntid 512, 1, 1 .minnctapersm 1", 32, 160),
        (256, ".reqntid 256 .minnctapersm 2", 24, 232),
    ],
)
def test_a_budget_that_just_fits_and_one_that_does_not(block, directives, producer, consumers):
    launch = functools.partial(run, grid=2, block=block, directives=directives)
    check_twins(launch, moved(producer, consumers), moved(producer + 8, consumers), "deadlock", "setmaxnreg asks for")


AGAIN = split(24, 184) + "bar.sync 0; @!p0 setmaxnreg.inc.sync.aligned.u32 200;"


@twins(
    growing_downwards=(*without(AGAIN, "200", "176"), "trap", "inc to 176 registers, from 184"),
    shrinking_upwards=(moved(168, 168), moved(176, 168), "trap", "dec to 176"),
    part_of_a_warpgroup=(*without(split(24, 168), "tid, 128", "tid, 96"), "deadlock", "four warps"),
)
def test_setmaxnreg(right, wrong, kind, words):
    check_twins(functools.partial(run, block=384, directives=".maxnreg 168"), right, wrong, kind, words)


@pytest.mark.parametrize("directives", [".maxnreg 248", ".maxntid 256 .minnctapersm 1"])
def test_a_kernel_starts_with_no_more_than_it_ever_asks_for(directives):
    assert run(moved(40, 232), block=256, directives=directives).kinds == []


@pytest.mark.parametrize("directives", ["", ".reqntid 384", ".maxntid 384"])
def test_it_does_nothing_where_the_count_at_entry_is_unknown(directives):
    assert per_thread(split(24, 240) + "mov.u32 r0, r1;", block=384, directives=directives)[::128] == [0, 1, 2]


def test_the_count_at_entry_must_fit():
    with pytest.raises(InputError, match="starts with 67584 registers"):
        run(moved(24, 240), block=384, directives=".maxnreg 176")
    with pytest.raises(InputError, match="multiple of 8"):
        run(moved(28, 240), block=384)
