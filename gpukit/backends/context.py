"""A GPU's primary context, which PyTorch and CuPy share, with its memory and events. All use of pycuda is here."""

import ctypes
import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpukit.backends import driver
from gpukit.dtypes import Array
from gpukit.errors import MissingError, TooLargeError

SIMULATOR_HINT = '--backend sim (in Python, backend="sim")'
_INSTALL = 'run pip install ".[cuda]" in a gpukit checkout (with no CUDA toolkit, see docs/gpu.md)'


def import_pycuda() -> Any:
    """Only once the probe has found a GPU."""
    try:
        return importlib.import_module("pycuda.driver")
    except ImportError as error:
        state = "is not installed" if error.name in ("pycuda", "pycuda.driver") else f"does not load ({error})"
        raise MissingError(f"there is a GPU, but pycuda {state}; {_INSTALL}, or use {SIMULATOR_HINT}") from error


def _never_collect(handle: Any) -> Any:
    """Keep pycuda's destructor from running, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    return handle


class Context:
    """All methods are for use inside `current()`, and work on the default stream."""

    def __init__(self, ordinal: int) -> None:
        self._cuda = import_pycuda()
        with self._plain_errors():
            self._cuda.init()
            # Its destructor would detach a context that other libraries are still using.
            self._context = _never_collect(self._cuda.Device(ordinal).retain_primary_context())

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except self._cuda.Error as error:
            raise driver.error_from_text(str(error)) from error

    @contextmanager
    def current(self) -> Iterator[None]:
        """pycuda aborts a thread that ends with a context pushed, so it is never left that way."""
        with self._plain_errors():
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()

    def free_bytes(self) -> int:
        return int(self._cuda.mem_get_info()[0])

    @contextmanager
    def allocate(self, size: int, purpose: str) -> Iterator[int]:
        """The address of `size` bytes, on a 256-byte boundary."""
        try:
            memory = self._cuda.mem_alloc(max(int(size), 1))
        except (self._cuda.MemoryError, OverflowError) as error:
            needed, free = size / 2**20, self.free_bytes() / 2**20
            raise TooLargeError(f"{purpose} needs {needed:,.1f} MiB, and the GPU has {free:,.1f} MiB free") from error
        try:
            yield int(memory)
        finally:
            if driver.has_faulted():
                _never_collect(memory)  # the driver now frees nothing, and pycuda would print a warning about it
            else:
                memory.free()

    def upload(self, address: int, data: Array) -> None:
        if data.size:
            self._cuda.memcpy_htod(address, data)

    def download(self, data: Array, address: int) -> None:
        if data.size:
            self._cuda.memcpy_dtoh(data, address)

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            self._cuda.memset_d8_async(address, byte, int(size))

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self._cuda.memcpy_dtod_async(destination, source, int(size))

    @functools.cached_property
    def events(self) -> tuple[Any, Any]:
        """A start and an end, for timing."""
        return _never_collect(self._cuda.Event()), _never_collect(self._cuda.Event())

    @functools.cached_property
    def mapped_word(self) -> tuple[Array, int]:
        """One u64 of pinned host memory, at first zero, and the address at which the GPU sees it."""
        flags = self._cuda.host_alloc_flags.DEVICEMAP
        word = _never_collect(self._cuda.pagelocked_zeros(1, np.uint64, mem_flags=flags))
        return word, int(word.base.get_device_pointer())


@functools.cache
def primary_context(ordinal: int) -> Context:
    return Context(ordinal)
