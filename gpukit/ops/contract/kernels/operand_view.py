"""An operand in global memory, read at a run-time position plus constant steps."""

import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpukit.dtypes import I64, UNSIGNED
from gpukit.ops.contract.frontend.contraction import SKIP
from gpukit.ops.contract.kernels.base import ContractionKernel, Position
from gpukit.ops.contract.kernels.spec import OperandSpec, Steps
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of, maximum, minimum, select
from gpukit.ptx.vectors import Vector
from gpukit.sizes import is_power_of_two
from gpukit.tiles.indexing import divided, scaled
from gpukit.tiles.reduce import fold


def _floor_divide(numerator: Value | int, divisor: int) -> Value | int:
    if isinstance(numerator, int) or is_power_of_two(divisor):
        return numerator // divisor
    sign = numerator >> numerator.dtype.bits - 1  # below zero, floor(n / d) is ~(~n / d)
    return divided(numerator ^ sign, divisor)[0] ^ sign


class Loaded(NamedTuple):
    """An element whose load has been issued."""

    vector: Vector
    at: int  # where in the vector it is
    exists: Condition


class OperandView:
    """An operand, seen from one position.

    Reads that come to the same vector are made once. So each is hoisted over every axis that it does not depend on,
    and neighbouring taps of a filter share theirs.
    """

    def __init__(
        self,
        kernel: ContractionKernel,
        operand: OperandSpec,
        positions: Sequence[Position],
        guarded: bool = True,
        run: int | None = None,
    ) -> None:
        """Unless it is `guarded`, every element must exist. `run` limits the width of a vector."""
        self.kernel = kernel
        self.operand = operand
        self.guarded = guarded
        self.width = 1 if guarded and operand.has_tail else min(operand.width, run or operand.width)
        self.coordinates = {axis: value for each in positions for axis, value in each.coordinates.items()}
        self._limits = [each for each in positions if each.room is not None and self._must_stay_within(each)]
        self.start = kernel.pointer(operand)
        if operand.has_origin:
            self.start += kernel.parameter(f"{operand.name}_origin", "the offset at which every axis is 0", I64)
        for position in positions:  # each one's offset is summed apart, so that the views that share it share the work
            coordinates = {axis: at for axis, at in position.coordinates.items() if axis in operand.axes}
            offsets = [at.to(I64) * kernel.stride(operand, axis) for axis, at in coordinates.items()]
            if offsets:
                self.start += fold(operator.add, offsets)
        self._loaded: dict[Hashable, tuple[Vector, Condition]] = {}
        self._unpacked: dict[Vector, list[Value]] = {}

    def _must_stay_within(self, position: Position) -> bool:
        """Whether passing the end of this group of axes matters.

        A row past the end may read anything that is in bounds, but a term past the end of the depth must vanish. A
        result is always guarded: even where it has no rows, only the threads of the first row may write it.
        """
        if position.is_depth or self.operand in self.kernel.spec.results:
            return True
        return not self.operand.bounded_by.isdisjoint(position.coordinates)

    def _size(self, dimension: int) -> Value:
        return self.kernel.parameter(f"{self.operand.name}_size{dimension}", "of a dimension that is gathered")

    def _as_value(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.kernel.k.constant(number, self.kernel.index)

    def address(self, steps: Steps) -> tuple[Pointer, Condition]:
        """Where an element is, and whether it exists."""
        kernel = self.kernel
        operand = self.operand
        pointer = self.start
        for axis in reversed(operand.axes):
            pointer += scaled(steps.get(axis, 0), kernel.stride(operand, axis))
        limits = self._limits if self.guarded else []
        conditions = [each.room > steps.get(each.fastest, 0) for each in limits if each.room is not None]
        points = {axis: (value, value) for axis, value in self.coordinates.items()}
        for dimension, gather in enumerate(operand.gathers):
            if not self.guarded and gather.is_folded:
                continue
            unrolled = [axis for axis in gather.index.axes if axis not in points]
            index = self._as_value(gather.index.at(steps, unrolled).extreme(points, True, _floor_divide))
            if self.guarded and gather.boundary != SKIP:
                index = self._moved_inside(index, dimension, gather.boundary)
            elif self.guarded:  # as unsigned, a negative index is too large
                unsigned = UNSIGNED[index.dtype.size]
                conditions.append(index.to(unsigned) < self._size(dimension).to(unsigned))
            if not gather.is_folded:
                pointer += scaled(index, kernel.parameter(f"{operand.name}_step{dimension}", "in elements", I64))
        return pointer, all_of(*conditions)

    def _moved_inside(self, index: Value, dimension: int, boundary: str) -> Value:
        """The index of the element that the boundary puts at `index`."""
        if boundary == "clamp":
            return minimum(maximum(index, 0), self._size(dimension) - 1)
        period = self.kernel.divisor(f"{self.operand.name}_period{dimension}", "after which the padding repeats")
        length = period.value.to(index.dtype)
        sign = index >> index.dtype.bits - 1  # below zero, n mod d is d + ~(~n mod d)
        _, remainder = period.divide(index ^ sign)
        wrapped = (remainder ^ sign) + (length & sign)
        return minimum(wrapped, length - wrapped) if boundary == "reflect" else wrapped

    def is_inside(self, spans: Steps) -> Condition:
        """Whether all reads exist, up to `spans` from here and over the whole depth. The corners decide."""
        ranges: dict[str, tuple[Value | int, Value | int]] = {
            axis: (value, value + (spans.get(axis, 1) - 1)) for axis, value in self.coordinates.items()
        }
        conditions = [each.room >= spans.get(each.fastest, 1) for each in self._limits if each.room is not None]
        for dimension, gather in enumerate(self.operand.gathers):
            ranges |= {axis: (0, self.kernel.extent(axis) - 1) for axis in gather.index.axes if axis not in ranges}
            lowest = self._as_value(gather.index.extreme(ranges, False, _floor_divide))
            highest = self._as_value(gather.index.extreme(ranges, True, _floor_divide))
            conditions += [lowest >= 0, highest < self._size(dimension)]
        return all_of(*conditions)

    def load(self, steps: Steps) -> Loaded:
        """Issues the load of the vector that holds this element, unless that is done already."""
        along = self.operand.along or ""
        within = steps.get(along, 0) % self.width
        first = {axis: step - within if axis == self.operand.along else step for axis, step in steps.items()}
        key = self._identity(first)
        if key not in self._loaded:
            pointer, exists = self.address(first)
            self._loaded[key] = pointer.load_vector(self.width, exists, fill=0), exists
        vector, exists = self._loaded[key]
        return Loaded(vector, within, exists)

    def _identity(self, steps: Steps) -> Hashable:
        """Equal for two reads that have the same address and the same guard."""
        axes = set(self.operand.bounded_by)
        if self.guarded:
            axes |= {position.fastest for position in self._limits}
        along_axes = tuple(steps.get(axis, 0) for axis in sorted(axes))
        return along_axes, tuple(gather.index.at(steps) for gather in self.operand.gathers)

    def element(self, steps: Steps) -> Value:
        """An element, ready to be multiplied. One that does not exist is given a value that drops its term."""
        loaded = self.load(steps)
        sums = self.kernel.sums
        value = sums.prepare(self._elements(loaded.vector)[loaded.at])
        if loaded.exists is None or sums.zero == 0:  # a guarded load gives zeros
            return value
        return select(loaded.exists, value, sums.absent)

    def _elements(self, vector: Vector) -> list[Value]:
        if vector not in self._unpacked:
            self._unpacked[vector] = vector.to(vector.dtype.accumulator if vector.dtype.is_float else vector.dtype)
        return self._unpacked[vector]
