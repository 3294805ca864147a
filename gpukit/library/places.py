"""The CUDA contexts in which other libraries keep their arrays."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass

from gpukit.backends import driver
from gpukit.backends.context import import_pycuda
from gpukit.backends.loading import Loader, primary_loader


@dataclass(frozen=True, eq=False)
class Place:
    context: int
    loader: Loader


@functools.cache
def primary_place(ordinal: int) -> Place:
    """Where PyTorch, CuPy and all other users of the CUDA runtime work. It takes no pycuda."""
    device = driver.probe(ordinal)
    return Place(driver.retain_primary(ordinal), primary_loader(device))


@functools.cache
def pycuda_places() -> Callable[[], Place]:
    """A function that gives pycuda's current context. pycuda's own memo forgets one that has been destroyed."""

    def current() -> Place:
        return Place(import_pycuda().Context.get_current().handle, Loader(driver.probe(driver.current_ordinal())))

    memoized: Callable[[], Place] = importlib.import_module("pycuda.tools").context_dependent_memoize(current)
    return memoized
