"""A call on arrays in host memory. It copies them to the GPU and back, or else runs on the simulator."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpukit.backends.base import Backend, Buffers
from gpukit.backends.choice import backend_named, choose_backend
from gpukit.backends.cuda import Cuda
from gpukit.dtypes import Array
from gpukit.errors import DeviceError, InputError, SimulatorWarning
from gpukit.harness.memory import allocate
from gpukit.harness.running import OWN_KERNELS
from gpukit.layouts import Layout
from gpukit.library.kinds import kind_of
from gpukit.library.work import Work
from gpukit.plan import Buffer, Plan

_QUICK = replace(OWN_KERNELS, sanitize=False)
_CALLER = 4  # frames from `call` up to the user's line
_has_warned = False


def host_arrays(given: Mapping[str, Any]) -> dict[str, Array]:
    """NumPy's views of the same memory."""
    return {name: kind_of(array).on_host(name, array) for name, array in given.items()}


def call(work: Work, given: Mapping[str, Any], backend_name: str) -> list[Any]:
    global _has_warned
    arrays, backend = host_arrays(given), choose_backend(backend_name, _QUICK)
    task = work.task(arrays, backend.device if isinstance(backend, Cuda) else None)
    buffers = dict(task.check(arrays))
    theirs = {task.names[name]: array for name, array in given.items()}
    _check_written_in_place(given, task.names, buffers)
    if backend.name == "sim" and backend_named(backend_name) == "auto" and not _has_warned:
        message = 'there is no GPU, so gpukit runs on its simulator, which is slow; backend="sim" asks for it quietly'
        warnings.warn(message, SimulatorWarning, _CALLER)
        _has_warned = True
    fresh = {name: np.empty(layout.shape, layout.dtype.numpy) for name, layout in task.fresh.items()}
    _run(backend, task.plan, buffers | {name: Buffer(array, defined=False) for name, array in fresh.items()})
    for name, array in theirs.items():
        if buffers[name].writable:
            kind_of(array).written(array)
    kind = kind_of(next(iter(given.values()), None))
    return [theirs[name] if name in theirs else kind.from_host(fresh[name]) for name in task.results]


def _check_written_in_place(given: Mapping[str, Any], names: Mapping[str, str], buffers: Buffers) -> None:
    """NumPy makes a copy of a list or a number, and the result would be lost in it."""
    for name, array in given.items():
        if buffers[names[name]].writable and not hasattr(array, "__dlpack__"):
            raise InputError(f"{name} is written, so it must be an array, not {type(array).__name__}")


def _run(backend: Backend, plan: Plan, buffers: Buffers) -> None:
    # A copy from the GPU also covers the gaps in a view, which another thread may be writing.
    staged = {
        name: replace(buffer, array=allocate(layout))
        for name, buffer in buffers.items()
        if isinstance(backend, Cuda)
        and buffer.writable
        and (layout := Layout.of(buffer.array)).span_bytes > layout.stored_bytes
    }
    for name, buffer in staged.items():
        buffer.array[...] = buffers[name].array
    outcome = backend.run(plan, {**buffers, **staged})
    if not outcome.finished:
        raise DeviceError(f"kernel {outcome.findings[-1].kernel}: {outcome.findings[-1].message}")
    for name, buffer in staged.items():
        buffers[name].array[...] = buffer.array
