"""Fixtures for every test: NVIDIA's tools, and a compile cache that is not the user's."""

import os
import shutil
from pathlib import Path

import pytest

from gpukit.backends.ptxas import find_ptxas


def require(found, reason):
    """CI has every tool, so a skip there would hide tests that had stopped running."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return found


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUKIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def ptxas():
    """The path of the ptxas that gpukit uses."""
    return require(find_ptxas(), 'ptxas was not found; install a CUDA toolkit, or pip install ".[ptxas]"')


@pytest.fixture(scope="session")
def nvcc():
    return Path(require(shutil.which("nvcc"), "nvcc is not on PATH; install a CUDA toolkit"))
