"""What a library call asks for, and the plan that it gets. Host arrays and device arrays share both."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpukit.backends.base import Buffers
from gpukit.backends.choice import chosen_target
from gpukit.backends.driver import DeviceInfo
from gpukit.dtypes import DType
from gpukit.errors import InputError, unknown
from gpukit.layouts import Layout, Layouts
from gpukit.ops import OPS
from gpukit.ops.options import Extents
from gpukit.ops.problem import AnyProblem, Arrays
from gpukit.plan import Buffer, Dim3, Plan
from gpukit.ptx.builder import Built
from gpukit.runtime.jobs import Job
from gpukit.runtime.operands import check_output, given_buffers
from gpukit.runtime.tuning_store import planned
from gpukit.targets import Target

OUT = "out"  # the functions' name for an op's main output
Grid = int | Sequence[int]  # of a user's kernel: its blocks along x, and perhaps along y and z


@dataclass(frozen=True)
class PlannedCall:
    """A call's plan, and how the caller's arrays and the results map to its buffers."""

    plan: Plan
    check: Callable[[Arrays], Buffers]  # checks some or all of the caller's arrays, and returns them as buffers
    names: Mapping[str, str]  # the plan's name for each of the caller's arrays
    new_outputs: Layouts  # the outputs that are still to be allocated, all dense
    results: tuple[str, ...]  # the buffers that the call returns
    jobs: tuple[Job, ...] = ()  # the ops that the plan runs; a user's own kernel has none


class CallRequest(Protocol):
    """All of a call but its arrays."""

    @property
    def host_counts(self) -> str | None:
        """The input, if any, that may stay on the host when the other arrays are on a GPU."""

    def __hash__(self) -> int:
        """A request is part of the key of a prepared call."""

    def plan(self, arrays: Arrays, device: DeviceInfo | None) -> PlannedCall:
        """Checks the arrays, which may be placeholders, and plans the call for them."""


class OpRequest(NamedTuple):
    """A call of one of gpukit's ops."""

    op: str
    names: tuple[str, ...]  # of the options
    values: tuple[Any, ...]
    variant: str | None
    arch: str | None

    @property
    def host_counts(self) -> str | None:
        return OPS[self.op].host_counts

    def plan(self, arrays: Arrays, device: DeviceInfo | None) -> PlannedCall:
        op = OPS[self.op]
        for name in op.inputs:
            if name not in arrays:
                raise InputError(f"{name} must be an array, not None")
        options = {name: thawed(value) for name, value in zip(self.names, self.values, strict=True)}
        for name in op.required_options:
            if options.get(name) is None:
                raise InputError(f"{name} must have a value, not None")
        problem = op.create(options, {name: array for name, array in arrays.items() if name != OUT})
        results = tuple(name for name, operand in problem.operands().items() if operand.role != "input")
        names = {name: results[0] if name == OUT else name for name in arrays}

        def check(own: Arrays) -> Buffers:
            return given_buffers(problem, {names[name]: own[name] for name in own}, {names.get(OUT, OUT): OUT})

        given = {name: Layout.of(buffer.array) for name, buffer in check(arrays).items()}
        new_outputs = {name: layout for name, layout in problem.layouts().items() if name not in given}
        job = self.job(problem, problem.layouts() | given, device)
        return PlannedCall(job.plan, check, names, new_outputs, results, (job,))

    def target(self, device: DeviceInfo | None) -> Target:
        return chosen_target(None if self.arch is None else str(self.arch), device)

    def job(self, problem: AnyProblem, layouts: Layouts, device: DeviceInfo | None) -> Job:
        """The problem, planned with this request's target and variant."""
        variant = None if self.variant is None else str(self.variant)
        return planned(problem, self.target(device), variant, layouts, device.name if device else None)


class PointerParameter(NamedTuple):
    """What a user's kernel declares of one of its arrays."""

    dtype: DType
    writable: bool


class KernelRequest(NamedTuple):
    """One launch of a user's own kernel."""

    built: Built
    grid: Dim3
    pointers: tuple[tuple[str, PointerParameter], ...]  # by name
    numbers: tuple[tuple[str, float, float], ...]  # name, value and sign, since -0.0 equals 0.0 in a key

    @classmethod
    def of(
        cls, built: Built, blocks: Grid, pointers: Mapping[str, PointerParameter], numbers: Mapping[str, Any]
    ) -> "KernelRequest":
        extents = blocks if isinstance(blocks, tuple | list) else (blocks,)
        if not 1 <= len(extents) <= 3 or not all(isinstance(extent, int | np.integer) for extent in extents):
            raise InputError(f"a grid is one whole number of blocks, or a tuple of up to three, not {blocks!r}")
        x, y, z = (*map(int, extents), 1, 1)[:3]
        known = [parameter.name for parameter in built.entry.parameters]
        for name, value in numbers.items():
            if name not in known:
                raise unknown("argument", name, known)
            if not isinstance(value, int | float | np.integer | np.floating):
                raise InputError(f"{name} must be a number, not {type(value).__name__}")
        signed = tuple((name, value, math.copysign(1, value)) for name, value in numbers.items())
        return cls(built, (x, y, z), tuple(pointers.items()), signed)

    @property
    def host_counts(self) -> None:
        return None

    def plan(self, arrays: Arrays, device: DeviceInfo | None) -> PlannedCall:
        entry = self.built.entry
        pointers = dict(self.pointers)
        numbers = {name: value for name, value, _sign in self.numbers}
        absent = [parameter.name for parameter in entry.parameters if parameter.name not in {*arrays, *numbers}]
        if absent:
            raise InputError(f"kernel {entry.name} has no argument for {', '.join(absent)}")

        def check(own: Arrays) -> Buffers:
            buffers = {name: Buffer(array, pointers[name].writable) for name, array in own.items()}
            for name, array in own.items():
                dtype = Layout.of(array).dtype
                if dtype is not pointers[name].dtype:
                    raise InputError(f"{name} is {dtype}, and the kernel declares it as {pointers[name].dtype}")
                if not array.flags.c_contiguous:
                    raise InputError(f"{name} must be contiguous and row-major, since the kernel gets only its address")
                if buffers[name].writable:
                    check_output(name, buffers)
            return buffers

        check(arrays)
        plan = Plan((self.built.launch(self.grid, numbers),))
        return PlannedCall(plan, check, names={name: name for name in arrays}, new_outputs={}, results=())


class FrozenMapping(tuple[tuple[Any, Any], ...]):
    """A mapping's items, which can be hashed."""

    __slots__ = ()


def frozen(value: Any) -> tuple[Any, ...]:
    """An option that is a list, an array or a mapping, as a tuple that can be part of a prepared call's key."""
    if hasattr(value, "items"):
        return FrozenMapping([(key, item if type(item) is int else _exact(item)) for key, item in value.items()])
    # A matrix keeps its rows, to be refused: flattened, numpy.pad's pairs would pass for a padding in another order.
    items = value if isinstance(value, list) else np.atleast_1d(np.squeeze(value)).tolist()
    return tuple([item if type(item) is int else _exact(item) for item in items])


def _exact(item: object) -> int | str:
    """Anything but an integer is kept as its text. As keys, 1.0 and True would equal 1, and they are no sizes."""
    return int(item) if isinstance(item, np.integer) else str(item)


def thawed(value: Any) -> Any:
    """An option of a request, as a Problem checks it."""
    return Extents(value) if isinstance(value, FrozenMapping) else value
