"""The arrays that a problem runs on: the user's where there are any, and else made up from a seed."""

import itertools
import zlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gpukit.dtypes import Array, DType
from gpukit.layouts import Layout
from gpukit.ops.problem import AnyProblem, Arrays, Operand
from gpukit.plan import Buffer
from gpukit.runtime.memory import GUARD_BYTES, allocate
from gpukit.runtime.operands import given_buffers, operand_buffer

# A long input repeats after this many elements. They are primes, so that no stride lines up with one, and they
# differ from one operand to the next, so that no product repeats.
_PERIODS = (1_048_573, 1_048_571, 1_048_559)


@dataclass(frozen=True)
class Operands:
    """A buffer for each of a problem's operands."""

    buffers: dict[str, Buffer]
    seed: int = 0
    is_random: bool = True  # false if any of the op's main inputs is the user's

    @classmethod
    def of(
        cls,
        problem: AnyProblem,
        given: Arrays,
        seed: int = 0,
        layouts: Mapping[str, Layout] = {},
        offsets: Mapping[str, float] = {},
    ) -> "Operands":
        """`given` may hold outputs too. Those and in-place operands are written where they are.

        The other operands are made up, with the problem's own layouts unless `layouts` has others.
        `offsets` are added to them.
        """
        users = given_buffers(problem, given)
        buffers = {}
        for (name, operand), period in zip(problem.operands().items(), itertools.cycle(_PERIODS)):
            if name in users:
                buffers[name] = users[name]
            else:
                operand = replace(operand, layout=layouts.get(name, operand.layout))
                array = _made_up(name, operand, seed, period)
                if name in offsets:
                    array += array.dtype.type(offsets[name])
                buffers[name] = operand_buffer(array, operand, GUARD_BYTES)
        buffers |= users  # an optional input need not be among the problem's operands
        is_random = given.keys().isdisjoint(problem.inputs)
        if absent := [name for name in problem.derived_inputs if name not in users]:
            with np.errstate(all="ignore"):
                derived = problem.derive({name: buffer.array for name, buffer in buffers.items()}, is_random)
                for name in absent:
                    buffers[name].array[...] = derived[name]
        return cls(buffers, seed, is_random)

    @property
    def layouts(self) -> dict[str, Layout]:
        return {name: Layout.of(buffer.array) for name, buffer in self.buffers.items()}

    @property
    def outputs(self) -> dict[str, Array]:
        return {name: buffer.array for name, buffer in self.buffers.items() if buffer.writable}


def made_up_side_inputs(
    problem: AnyProblem, layouts: Mapping[str, Layout], without: Container[str]
) -> dict[str, Buffer]:
    """The side inputs, such as a mask, that `Operands.of` would make up from seed 0."""
    buffers = {}
    for (name, operand), period in zip(problem.operands().items(), itertools.cycle(_PERIODS)):
        if operand.make and name in problem.side_inputs and name not in without:
            operand = replace(operand, layout=layouts[name])
            buffers[name] = operand_buffer(_made_up(name, operand, 0, period), operand)
    return buffers


def _made_up(name: str, operand: Operand, seed: int, period: int) -> Array:
    """A new array for the operand. An input's values follow from the seed and its name; an output is left poisoned."""
    layout = operand.layout
    array = allocate(layout)
    if operand.role == "output":
        return array
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if operand.make:
        array[...] = operand.make(generator)
        return array
    count = min(layout.count, period)
    drawn = operand.draw(generator, count) if operand.draw else None
    values = _random(generator, layout.dtype, count) if drawn is None else drawn.astype(layout.dtype.numpy)
    array[...] = np.resize(values, layout.count).reshape(layout.shape)
    if operand.factors:
        array *= operand.factors().astype(array.dtype)
    return array


def _random(generator: "np.random.Generator", dtype: DType, count: int) -> Array:
    """Standard normal values of a float or complex type, and uniform ones of any other."""
    if dtype.is_float:
        return generator.standard_normal(count, dtype.accumulator.numpy).astype(dtype.numpy)
    if dtype.kind == "complex":
        return generator.standard_normal(2 * count, np.float32).view(dtype.numpy)
    byte_values = 2 if dtype.kind == "bool" else 256
    return generator.integers(0, byte_values, count * dtype.size, np.uint8).view(dtype.numpy)
