import sys

import pytest

from gpukit.ops import OPS
from tests.cli.calling import fine, widest, without_ptxas


def test_it_lists_the_ops_and_ptxas(ptxas):
    report, text = fine("info --json").json, fine("info").out
    assert {name: op["variants"] for name, op in report["ops"].items()} == {n: [*op.variants] for n, op in OPS.items()}
    assert report["ptxas"] in text and all(name in text for name in OPS)
    assert widest(text) <= 80


def test_without_ptxas_it_gives_the_fix():
    with without_ptxas():
        assert fine("info --json").json["ptxas"] is None
        assert ".[ptxas]" in fine("info").out


def summary():
    report = fine("info --json").json
    return report["gpu"], report["backend"], report["arch"]


@pytest.mark.standin(devices=0)
def test_no_gpu():
    assert summary() == (None, "sim", "sm_80")
    assert "sees no GPU" in fine("info").out


@pytest.mark.standin(sm=90)
def test_a_gpu():
    assert summary() == ("Stand-in GPU", "cuda", "sm_90")
    assert "Stand-in GPU, sm_90, 1 GiB" in fine("info").out


@pytest.mark.standin(sm=89)
def test_a_gpu_without_pycuda_still_sets_the_target():
    sys.modules["pycuda"] = None
    assert summary() == ("Stand-in GPU", None, "sm_89")
    assert "pycuda is not installed" in fine("info").out
    assert ".target sm_89" in fine("emit-ptx ger").out


@pytest.mark.standin(sm=70)
def test_a_gpu_that_is_too_old():
    assert summary() == ("Stand-in GPU", None, "sm_80")
