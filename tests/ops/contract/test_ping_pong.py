"""The wgmma kernel's ping-pong schedule: its results, where it is chosen, and that it hides the epilogue."""

from dataclasses import replace

import pytest

from gpukit.analysis.estimate.model import estimate_job
from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.errors import UnsupportedError
from gpukit.runtime.settings import parse_settings, with_settings
from tests.ops.running import check, job_for, with_sms

H100 = {"arch": "sm_90", "dtype": "f16"}
GPT2_MLP = {"m": 8192, "n": 3072, "k": 768, "trans_b": True, "bias": True, "activation": "gelu-tanh"}


def in_turns(op, options, settings, sms=1):
    job = with_sms(job_for(op, variant="wgmma", **H100 | options), sms)
    return with_settings(job, parse_settings(type(job.problem), ["ping_pong=true", settings]))


@pytest.mark.parametrize(
    ("op", "options", "settings", "sms", "order"),
    [
        # Two accumulators to a warp, and an odd number of tiles.
        ("matmul", {"m": 264, "n": 136, "k": 136, "bias": True}, "rows=128 columns=192 stages=4", 1, "last-warp"),
        # Parts of unequal length, in pairs of blocks, with rows that the TMA cannot store.
        ("matmul", {"m": 136, "n": 131, "k": 328, "beta": 1.0}, "rows=64 columns=64 cluster=2 splits=4", 8, None),
        # Spare tiles between the batches take no turn.
        ("matmul", {"batch": 2, "m": 520, "n": 16, "k": 16}, "rows=64 columns=64 stages=2", 1, "first-warp"),
        ("conv2d", {"shape": (3, 9, 9, 16), "filter": (3, 3, 40)}, "rows=64 columns=64 stages=2", 1, None),
    ],
    ids=str,
)
def test_the_warpgroups_take_tiles_in_turn(op, options, settings, sms, order):
    simulator = order and Simulator(replace(OWN_KERNELS, order=order))
    check(in_turns(op, options, f"cluster=1 splits=1 {settings}", sms), on=simulator)


@pytest.mark.parametrize(
    ("options", "settings", "need"),
    [
        ({}, "rows=128 columns=256 stages=4", "at most 128 rows and 24576 results"),
        ({}, "rows=192 columns=64 stages=4", "at most 128 rows"),
        ({"dtype": "e4m3", "trans_b": True}, "rows=64", "ping_pong=false, for fp8"),
    ],
)
def test_what_a_warpgroup_cannot_hold_is_refused(options, settings, need):
    with pytest.raises(UnsupportedError, match=need):
        in_turns("matmul", {"m": 256, "n": 256, "k": 256} | options, settings)


@pytest.mark.parametrize(
    ("options", "is_chosen"),
    [
        (GPT2_MLP, True),
        ({"m": 8192, "n": 6144, "k": 1024, "beta": 1.0}, True),
        ({"m": 8192, "n": 6144, "k": 4096}, False),
        (GPT2_MLP | {"m": 128}, False),  # no block has a second tile
    ],
    ids=str,
)
def test_it_is_chosen_where_the_epilogue_is_long_and_tuning_tries_both(options, is_chosen):
    job = job_for("matmul", **H100, **options)
    assert job.config.ping_pong == is_chosen
    assert {config.ping_pong for config in job.problem.candidates(job.layouts, job.target)} == {False, True}


def test_a_tile_that_is_too_large_for_it_needs_no_other_setting():
    job = job_for("matmul", **H100, **GPT2_MLP)
    assert [with_settings(job, {"columns": columns}).config.ping_pong for columns in ("128", "256")] == [True, False]


@pytest.mark.usefixtures("nvdisasm")
def test_a_gelu_is_hidden_under_the_next_tile():
    turns = job_for("matmul", **H100, **GPT2_MLP)
    together = with_settings(turns, {"ping_pong": "false"})
    assert estimate_job(together).shares["tensor"] < 0.65 < 0.75 < estimate_job(turns).shares["tensor"]
