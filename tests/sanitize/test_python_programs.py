"""`gpukit sanitize` on Python programs."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from tests.conftest import require
from tests.sanitize.kit import PROGRAMS, place, sources

TRITON = Path(__file__).parents[2] / ".triton"
CLIENTS_PYTHON = Path(__file__).parents[2] / ".clients/bin/python"


@pytest.fixture
def run_client(sanitize, monkeypatch):
    require(CLIENTS_PYTHON.exists(), "numba-cuda, cuda.core and tinygrad are not in .clients; see .ci/run")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return lambda name: sanitize("--", CLIENTS_PYTHON, PROGRAMS / name)


def test_pycuda(sanitize):
    require(importlib.util.find_spec("pycuda"), "pycuda is not installed; see docs/gpu.md")
    run = sanitize("--", sys.executable, PROGRAMS / "with_pycuda.py")
    [finding] = run.report["findings"]
    assert (run.status, run.out, finding["kind"], finding["offset"]) == (
        1,
        "[0.0, 3.0, 6.0, 9.0]\n",
        "out-of-bounds",
        32,
    )
    assert sources(finding)[0].endswith("kernel.cu:4")  # pycuda adds a line before the source


def test_numba(run_client):
    run = run_client("with_numba.py")
    [finding] = run.report["findings"]
    assert (run.status, run.out, finding["kind"]) == (1, "[63.0, 62.0]\n", "race")
    places = place("with_numba.py", "the write"), place("with_numba.py", "the read")
    assert [Path(each).name for each in sources(finding)] == [Path(each).name for each in places]


def test_a_cubin_from_cuda_core(run_client):
    run = run_client("with_cuda_core.py")
    [finding] = run.report["findings"]
    assert (run.status, run.out, finding["kind"], finding["offset"]) == (1, "[7, 7]\n", "out-of-bounds", 8)
    assert sources(finding)[0].endswith(":2")


def test_tinygrad_and_its_graphs(run_client, monkeypatch):
    monkeypatch.setenv("DEV", "CUDA:PTX")
    monkeypatch.setenv("CACHELEVEL", "0")
    run = run_client("with_tinygrad.py")
    assert (run.status, run.out, run.report["launches"]) == (0, "[64, 128, 192, 256]\n", 8)


def test_triton_under_pytest(sanitize, monkeypatch, tmp_path):
    require(importlib.util.find_spec("torch"), "torch is not installed")
    require(TRITON.exists(), "no Triton; pip install --no-deps --target .triton triton==3.6.0")
    monkeypatch.setenv("PYTHONPATH", str(TRITON), prepend=os.pathsep)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    run = sanitize("--", sys.executable, "-m", "pytest", "--noconftest", "-q", PROGRAMS / "with_triton.py")
    assert "5 passed" in run.out
    [finding] = run.report["findings"]
    assert (run.status, finding["kind"], finding["buffer"], finding["offset"]) == (1, "out-of-bounds", "result_ptr", 16)
    assert sources(finding) == [place("with_triton.py", "the access")]


def test_the_programs_own_sitecustomize_still_runs_and_nothing_else_is_imported(sanitize, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert sanitize("--", sys.executable, "-c", "import sys; print('gpukit' in sys.modules)").out == "mine\nFalse\n"
