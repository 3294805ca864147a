"""What a call asks for, whichever side its arrays are on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpukit.backends.base import Buffers
from gpukit.backends.choice import chosen_target
from gpukit.backends.driver import DeviceInfo
from gpukit.dtypes import DType
from gpukit.errors import InputError
from gpukit.harness.operands import given_buffers
from gpukit.harness.tuning import planned
from gpukit.layouts import Layout, Layouts
from gpukit.ops import OPS
from gpukit.ops.problem import Arrays
from gpukit.plan import Plan

OUT = "out"


@dataclass(frozen=True)
class Task:
    plan: Plan
    check: Callable[[Arrays], Buffers]  # of some or all of the caller's arrays; keyed by the plan's names for them
    names: Mapping[str, str]  # the plan's name for each of the caller's arrays
    fresh: Layouts  # the outputs that are still to be allocated, all dense
    results: tuple[str, ...]


class Work(Protocol):
    def __hash__(self) -> int:
        """With the arrays' layouts, it is the key of a prepared call."""

    def task(self, arrays: Arrays, device: DeviceInfo | None) -> Task:
        """The arrays may be placeholders."""


class OpWork(NamedTuple):
    op: str
    options: tuple[tuple[str, Any], ...]
    variant: str | None
    arch: str | None

    def task(self, arrays: Arrays, device: DeviceInfo | None) -> Task:
        op = OPS[self.op]
        if absent := [name for name in op.inputs if name not in arrays]:
            raise InputError(f"{absent[0]} must be an array, not None")
        options = {name: _dtype_name(value) if name == "out_dtype" else value for name, value in self.options}
        problem = op.create(options, {name: array for name, array in arrays.items() if name != OUT})
        results = tuple(name for name, operand in problem.operands().items() if operand.role != "input")
        names = {name: results[0] if name == OUT else name for name in arrays}

        def check(own: Arrays) -> Buffers:
            return given_buffers(problem, {names[name]: own[name] for name in own}, {names.get(OUT, OUT): OUT})

        given = {name: Layout.of(buffer.array) for name, buffer in check(arrays).items()}
        fresh = {name: layout for name, layout in problem.layouts().items() if name not in given}
        target = chosen_target(None if self.arch is None else str(self.arch), device)
        variant = None if self.variant is None else str(self.variant)
        job = planned(problem, target, variant, problem.layouts() | given, device.name if device else None)
        return Task(job.plan, check, names, fresh, results)


def hashable(value: Any) -> Any:
    """An option as a Problem reads it."""
    if isinstance(value, Mapping):
        return ",".join(f"{axis}={extent}" for axis, extent in value.items())
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value if value is None else str(value)


def _dtype_name(value: Any) -> Any:
    """A type may be given as NumPy, CuPy or PyTorch spell it."""
    if value is None or isinstance(value, DType):
        return value
    return value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")
