"""A problem's arrays: the user's where there are any, and else made up from a seed."""

import zlib
from dataclasses import dataclass

import numpy as np

from gpukit.dtypes import Array, DType
from gpukit.errors import InputError
from gpukit.harness.memory import GUARD_BYTES, allocate
from gpukit.layouts import Layout
from gpukit.ops.problem import AnyProblem, Arrays, Operand
from gpukit.plan import Buffer

_PERIOD = 1_048_573  # a long input repeats after this many elements: a prime, so that no stride lines up with it
_OVERLAP_WORK = 2**16


@dataclass(frozen=True)
class Operands:
    buffers: dict[str, Buffer]

    @classmethod
    def of(cls, problem: AnyProblem, given: Arrays, seed: int = 0) -> "Operands":
        """`given` may hold outputs too. Those and in-place operands are written where they are."""
        operands, buffers = problem.operands(), {}
        for name in dict.fromkeys([*operands, *given]):
            role = operands[name].role if name in operands else "input"
            array = problem.view(name, given[name]) if name in given else _made_up(name, operands[name], seed)
            buffers[name] = Buffer(array, role != "input", role != "output", 0 if name in given else GUARD_BYTES)
        for name in given:
            if buffers[name].writable:
                _check_apart(name, buffers)
        return cls(buffers)

    @property
    def layouts(self) -> dict[str, Layout]:
        return {name: Layout.of(buffer.array) for name, buffer in self.buffers.items()}

    @property
    def outputs(self) -> dict[str, Array]:
        return {name: buffer.array for name, buffer in self.buffers.items() if buffer.writable}


def expected_layouts(problem: AnyProblem, given: Arrays) -> dict[str, Layout]:
    """What `Operands.of` will make, without allocating it."""
    return problem.layouts() | {name: Layout.of(problem.view(name, array)) for name, array in given.items()}


def _check_apart(name: str, buffers: dict[str, Buffer]) -> None:
    output = buffers[name].array
    if not output.flags.writeable:
        raise InputError(f"{name} is read-only")
    if Layout.of(output).may_repeat:
        raise InputError(f"{name} is written, so its elements must not overlap one another")
    for other, buffer in buffers.items():
        try:
            overlaps = other != name and np.shares_memory(output, buffer.array, max_work=_OVERLAP_WORK)  # type: ignore
        except np.exceptions.TooHardError:
            overlaps = True
        if overlaps:
            raise InputError(f"{name} is written, and overlaps {other}; give it memory of its own")


def _made_up(name: str, operand: Operand, seed: int) -> Array:
    array, layout = allocate(operand.layout), operand.layout
    if operand.role != "output":
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if operand.make:
            array[...] = operand.make(generator)
        else:
            values = _random(generator, layout.dtype, min(layout.count, _PERIOD))
            array[...] = np.resize(values, layout.count).reshape(layout.shape)
    return array


def _random(generator: "np.random.Generator", dtype: DType, count: int) -> Array:
    if dtype.is_float:
        return generator.standard_normal(count, dtype.accumulator.numpy).astype(dtype.numpy)
    if dtype.kind == "complex":
        return generator.standard_normal(2 * count, np.float32).view(dtype.numpy)
    return generator.integers(0, 2 if dtype.kind == "bool" else 256, count * dtype.size, np.uint8).view(dtype.numpy)
