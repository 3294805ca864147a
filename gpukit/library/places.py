"""The CUDA contexts in which other libraries keep their arrays."""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpukit.backends import driver
from gpukit.backends.context import import_pycuda, primary_context
from gpukit.backends.loading import Loader, primary_loader
from gpukit.errors import InputError


@dataclass(frozen=True, eq=False)
class Place:
    context: int
    loader: Loader

    @functools.cached_property
    def switch(self) -> driver.Switch:
        return driver.Switch(self.context)


@functools.cache
def primary_place(ordinal: int) -> Place:
    """Where PyTorch, CuPy and all other users of the CUDA runtime work. It takes no pycuda."""
    device = driver.probe(ordinal)
    return Place(driver.retain_primary(ordinal), primary_loader(device))


@functools.cache
def pycuda_places() -> Callable[[], Place | None]:
    """A function that gives pycuda's current context, if any. pycuda's own memo forgets one that has been destroyed."""
    cuda = import_pycuda()

    def current() -> Place | None:
        if (context := cuda.Context.get_current()) is None:
            return None
        return Place(context.handle, Loader(driver.probe(driver.current_ordinal())))

    memoized: Callable[[], Place | None] = importlib.import_module("pycuda.tools").context_dependent_memoize(current)
    return memoized


@contextmanager
def place_owning(address: int) -> Iterator[Place]:
    """Makes this memory's context pycuda's current one, since pycuda allocates only in one that it has pushed."""
    place = pycuda_places()()
    ordinal, owner = driver.owner_of(address) if address else (0, 0)
    if place is not None and place.context == owner:
        yield place
        return
    if owner not in (0, primary_place(ordinal).context):
        raise InputError("the arrays belong to a CUDA context that is not current on this thread; push it first")
    with primary_context(ordinal).current():
        yield primary_place(ordinal)
