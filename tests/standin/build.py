"""Builds gpukit's libcuda with the stand-in as its driver, and gives the environment in which programs find it."""

import os
import shutil
from pathlib import Path

from gpukit.sanitize.native.build import LIBCUDA, build_libcuda, toolkit_headers

HERE = Path(__file__).parent


def build(folder, nvcc, ptxas):
    """Returns the variables that put the library, its headers and the recording ptxas first on their paths."""
    headers = toolkit_headers(nvcc)
    build_libcuda(folder, headers, "tests.standin.driver", [HERE / "idle.c"])
    shutil.copy(HERE / "ptxas.sh", folder / "ptxas")
    (folder / "sources").mkdir()

    first = {"PATH": folder, "LD_LIBRARY_PATH": folder, "LIBRARY_PATH": folder, "CPATH": headers}
    return {
        **{name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in first.items()},
        "STANDIN_LIBRARY": str(folder / LIBCUDA),
        "STANDIN_PTXAS": str(ptxas),
        "STANDIN_SOURCES": str(folder / "sources"),
        "GPUKIT_CACHE_DIR": str(folder / "cache"),  # a cubin from any other cache has no PTX on file
    }
