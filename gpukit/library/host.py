"""A call on arrays in host memory. It copies them to the GPU and back, or else runs on the simulator."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukit.backends.base import Backend, Buffers
from gpukit.backends.choice import backend_named, choose_backend
from gpukit.backends.driver import DeviceInfo
from gpukit.backends.simulator import OWN_KERNELS
from gpukit.dtypes import Array
from gpukit.errors import DeviceError, InputError, SimulatorWarning
from gpukit.findings import Finding
from gpukit.layouts import Layout, address_of
from gpukit.library.adapters import adapter_for
from gpukit.library.work import CallRequest, KernelRequest, PlannedCall
from gpukit.ops.problem import Arrays
from gpukit.plan import Buffer, Plan
from gpukit.runtime.memory import allocate, check_room, host_room
from gpukit.runtime.operands import check_output
from gpukit.runtime.simulation_time import long_wait, simulated_seconds

_NO_SANITIZER = replace(OWN_KERNELS, sanitize=False)
_LIBRARIES = ("gpukit", "torch")  # whose frames lie between the user's line and a warning
_has_warned = False


def prepare(request: CallRequest, given: Mapping[str, Any], device: DeviceInfo | None) -> tuple[PlannedCall, Buffers]:
    """The planned call, and its buffers as NumPy views of the caller's own memory."""
    return _prepare(request, given, _views(given), device)


def _views(given: Mapping[str, Any]) -> dict[str, Array]:
    return {name: adapter_for(array).on_host(name, array) for name, array in given.items()}


def _prepare(
    request: CallRequest, given: Mapping[str, Any], arrays: Arrays, device: DeviceInfo | None
) -> tuple[PlannedCall, Buffers]:
    """As `prepare`, where `arrays` holds a NumPy view or copy of each of `given`."""
    planned = request.plan(arrays, device)
    buffers = planned.check(arrays)
    for name, array in given.items():
        if buffers[planned.names[name]].writable:
            if not hasattr(array, "__dlpack__"):  # NumPy has copied it, and the result would be lost in the copy
                raise InputError(f"{name} is written, so it must be an array, not {type(array).__name__}")
            adapter_for(array).mark_written(array)
    return planned, buffers


def check_finished(finished: bool, findings: Sequence[Finding]) -> None:
    """Raises the fault that stopped a run, which is its last finding."""
    if not finished:
        raise DeviceError(f"kernel {findings[-1].kernel}: {findings[-1].message}")


def call(request: CallRequest, given: Mapping[str, Any], backend_name: str) -> list[Any]:
    """Runs the call, waits for it, and returns its results."""
    backend = choose_backend(backend_name, _NO_SANITIZER)
    views = _views(given)
    copies = {}
    if not isinstance(request, KernelRequest):
        copies = {name: _aligned_copy(view) for name, view in views.items() if _is_swapped_or_unaligned(view)}
    planned, buffers = _prepare(request, given, views | copies, backend.device)
    written = [name for name in given if buffers[planned.names[name]].writable]
    if copies:  # they would hide an overlap of the caller's own arrays
        originals = {name: Buffer(view) for name, view in views.items()}
        for name in written:
            check_output(name, originals, planned.jobs[-1].problem.overwritable_inputs)

    new_bytes = sum(layout.span_bytes for layout in planned.new_outputs.values())
    if backend.device is None:  # the simulator's scratch is in host memory too
        new_bytes += sum(planned.plan.scratch.values())
    check_room(new_bytes, host_room(), "this machine's memory")
    if backend.device is None and backend_named(backend_name) == "auto":
        _warn_that_there_is_no_gpu(planned)
    outputs = {name: np.empty(layout.shape, layout.dtype.numpy) for name, layout in planned.new_outputs.items()}
    output_buffers = {name: Buffer(array, defined=False) for name, array in outputs.items()}
    _run(backend, planned.plan, {**buffers, **output_buffers})
    for name in copies.keys() & written:
        views[name][...] = copies[name]

    # A result is the caller's own array if they gave one, and else a new array of the first one's library.
    adapter = adapter_for(next(iter(given.values()), None))
    callers = {planned.names[name]: array for name, array in given.items()}
    return [callers[name] if name in callers else adapter.from_host(outputs[name]) for name in planned.results]


def _warn_that_there_is_no_gpu(planned: PlannedCall) -> None:
    """Warns at the first call, and at any that will take the simulator long."""
    global _has_warned
    wait = long_wait(max(planned.jobs, key=simulated_seconds)) if planned.jobs else None
    if wait or not _has_warned:
        speed = f"will take {wait} over this call" if wait else "is slow"
        message = f'there is no GPU, so gpukit runs on its simulator, which {speed}; backend="sim" asks for it quietly'
        warnings.warn(message, SimulatorWarning, _users_stack_level())
        _has_warned = True


def _users_stack_level() -> int:
    """The `stacklevel` at which this function's caller names the user's line."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _line in traceback.walk_stack(sys._getframe(1))
    )
    return 1 + len(list(itertools.takewhile(_LIBRARIES.__contains__, packages)))


def _is_swapped_or_unaligned(array: Array) -> bool:
    """Whether a GPU cannot load its elements as they lie. Arrays from files and fields of records are often so."""
    if not array.itemsize:
        return False
    return not array.dtype.isnative or any(step % array.itemsize for step in (address_of(array), *array.strides))


def _aligned_copy(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="))


def _run(backend: Backend, plan: Plan, buffers: Buffers) -> None:
    """Runs the plan, and writes no byte of the caller's memory but the elements of its writable buffers."""
    staged = {}
    if backend.overwrites_gaps:  # another thread may be writing them, so a view with gaps goes through a copy
        for name, buffer in buffers.items():
            if buffer.writable and _has_gaps(buffer.array):
                copy = allocate(Layout.of(buffer.array))
                copy[...] = buffer.array
                staged[name] = replace(buffer, array=copy)
    outcome = backend.run(plan, {**buffers, **staged})
    check_finished(outcome.finished, outcome.findings)
    for name, buffer in staged.items():
        buffers[name].array[...] = buffer.array


def _has_gaps(array: Array) -> bool:
    layout = Layout.of(array)
    return layout.span_bytes > layout.stored_bytes
