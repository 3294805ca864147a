"""The rows of x or y that lie in one tile of the transpose, as a thread loads or stores them in vectors."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gpukit.dtypes import I32
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of
from gpukit.ptx.vectors import Vector
from gpukit.sizes import next_power_of_two
from gpukit.tiles.indexing import TilePosition, clamp_to_tile, scaled
from gpukit.tiles.ragged import DeferredVector, before_boundary, past_boundary, realign_across_lanes, rounded_down

# Gives the place in shared memory of an element, from its column, row and layer.
ElementSlot = Callable[[Value, Value, Value], Pointer]


@dataclass(frozen=True)
class Coordinate:
    """A coordinate in a tile, as the sum of a thread's own part and a constant step that costs no instruction."""

    own: Value
    step: int

    def __mul__(self, factor: int) -> "Coordinate":
        return Coordinate(self.own * factor, self.step * factor)

    def __add__(self, other: "Coordinate | int") -> "Coordinate":
        if isinstance(other, int):
            return Coordinate(self.own, self.step + other)
        return Coordinate(self.own + other.own, self.step + other.step)

    @property
    def value(self) -> Value:
        return self.own + self.step

    def is_below(self, limit: Value) -> Value:
        return limit - self.own > self.step


def cover(k: Kernel, *extents: int) -> Iterator[list[Coordinate]]:
    """A thread's places in a grid of powers of two, whose fastest axis comes first."""
    below = [math.prod(extents[:axis]) for axis in range(len(extents))]
    for first in range(0, math.prod(extents), k.threads):
        yield [
            Coordinate(k.thread // b % extent, first // b % extent) for b, extent in zip(below, extents, strict=True)
        ]


class _Cursor:
    """A thread's way through a tile. Each address is the last one plus a step, and the steps repeat."""

    def __init__(self, corner: Pointer, strides: Sequence[Value | int]) -> None:
        self._pointer = corner
        self._strides = strides
        self._steps = list[int]()

    def move(self, *to: Coordinate) -> Pointer:
        steps = self._steps or [0] * len(to)
        for at, before, stride in zip(to, steps, self._strides, strict=False):
            self._pointer += scaled(at.step - before, stride)
            self._pointer += 0 if self._steps else scaled(at.own, stride)
        self._steps = [at.step for at in to]
        return self._pointer


class Rows:
    """Rows of whole, aligned vectors. A place is a column, a row and a layer, along `axes` in that order."""

    def __init__(
        self, place: TilePosition, name: str, start: Pointer, axes: Sequence[int], tile: Sequence[int], width: int
    ) -> None:
        self.k = place.axes.k
        self.place = place
        self.start = start
        self.axes = axes
        self.width = width
        self.all_strides = place.axes.strides[name]
        self.strides = [self.all_strides[axis] for axis in axes]
        self.extents = [tile[axis] for axis in axes]
        self.valid = [clamp_to_tile(place.remaining(axis), tile[axis]) for axis in axes]
        self.corner = start + place.offset(name)
        self.cursor = _Cursor(self.corner, self.strides)

    def _has_row(self, row: Coordinate, layer: Coordinate) -> Condition:
        return all_of(*(at.is_below(valid) for at, valid in zip((row, layer), self.valid[1:], strict=False)))

    def _has_row_of_square(self, row: Coordinate, layer: Coordinate) -> Condition:
        """Unless the other side is ragged, a square's rows all exist if its first does, and share one test."""
        if self.extents[1] == self.place.axes.tiling.tile[self.axes[1]]:
            row = Coordinate(row.own, row.step - row.step % self.width)
        return self._has_row(row, layer)

    def load(self, column: Coordinate, row: Coordinate, layer: Coordinate) -> DeferredVector:
        exists = all_of(column.is_below(self.valid[0]), self._has_row_of_square(row, layer))
        vector = self.cursor.move(column, row, layer).load_vector(self.width, exists, None)
        return lambda: vector

    def store(self, vector: Vector, column: Coordinate, row: Coordinate, layer: Coordinate) -> None:
        exists = all_of(column.is_below(self.valid[0]), self._has_row(row, layer))
        self.cursor.move(column, row, layer).store(vector, exists)

    def load_ends(self, slot: ElementSlot) -> None:
        """Brings into shared memory what `load` could not. Aligned rows leave nothing."""

    def store_ends(self, slot: ElementSlot) -> None:
        """Likewise for `store`."""


class RaggedSource(Rows):
    """A load takes the aligned vector that holds its first element, which may reach a little outside the row.

    Rows lie in rising order, at least a vector apart. So only the first and the last could reach outside x itself.
    """

    def _end(self) -> Pointer:
        """Just past x's last element."""
        end = self.start + 1
        for extent, stride in zip(self.place.axes.extents, self.all_strides, strict=True):
            end += scaled(extent - 1, stride)
        return end

    def load(self, column: Coordinate, row: Coordinate, layer: Coordinate) -> DeferredVector:
        wanted = self.cursor.move(column, row, layer)
        shift = past_boundary(wanted)
        aligned = rounded_down(wanted)
        in_x = aligned.base < rounded_down(self._end()).base
        if not (column.step or row.step or layer.step):
            in_x &= aligned.base >= self.start.base
        exists = all_of(column.is_below(self.valid[0] + shift), self._has_row_of_square(row, layer), in_x)
        vector = aligned.load_vector(self.width, exists, None)
        return lambda: realign_across_lanes(vector, shift)

    def load_ends(self, slot: ElementSlot) -> None:
        """x's first and last vectors may be partial ones. The tiles that hold them load their elements one by one."""
        k = self.k
        zero = k.constant(0, I32)
        k.phase("Load the two ends of x")
        with k.when(k.block == 0):
            self._load_elements(slot, k.thread, zero, zero)

        reach = dict(zip(self.axes, self.extents, strict=True))
        reach[self.axes[0]] += self.width
        is_near_end = all_of(*(self.place.remaining(axis) <= reach.get(axis, 1) for axis in self.place.starts))
        with k.when(is_near_end):
            columns, rows, *layers = (self.place.remaining(axis).to(I32) for axis in self.axes)
            self._load_elements(slot, columns - self.width + k.thread, rows - 1, layers[0] - 1 if layers else zero)

    def _load_elements(self, slot: ElementSlot, column: Value, row: Value, layer: Value) -> None:
        k = self.k
        pointer = self.corner
        for at, stride in zip((column, row, layer), self.strides, strict=False):
            pointer += scaled(at, stride)
        exists = (k.thread < self.width) & (column >= 0) & (column < self.extents[0])
        element = pointer.load_vector(1, exists)
        k.barrier()  # another thread has put undefined bits in its place
        slot(column, row, layer).store(element, exists)


class RaggedTarget(Rows):
    """A tile stores the aligned vectors that start among its columns. The heads and tails of rows are left over."""

    def store(self, vector: Vector, column: Coordinate, row: Coordinate, layer: Coordinate) -> None:
        wanted = self.cursor.move(column, row, layer)
        shift = before_boundary(wanted)
        # The last column at which a whole vector could start, in this tile and in the row.
        starts = clamp_to_tile(self.place.remaining(self.axes[0]) - (self.width - 1), self.extents[0])
        exists = all_of(column.is_below(starts - shift), self._has_row(row, layer))
        rounded_down(wanted + (self.width - 1)).store(realign_across_lanes(vector, shift), exists)

    def store_ends(self, slot: ElementSlot) -> None:
        k = self.k
        axis = self.axes[0]
        k.phase("Store the heads and tails of y's rows")
        with k.when(self.place.starts[axis] == 0):
            self._store_elements(slot, k.constant(0, I32), lambda at, past: past > at)
        with k.when(self.place.remaining(axis) < self.extents[0] + self.width):
            first = self.place.remaining(axis).to(I32) - self.width
            self._store_elements(slot, first, lambda at, past: past < at)

    def _store_elements(self, slot: ElementSlot, first: Value, is_left_over: Callable[[Value, Value], Value]) -> None:
        """Of `width` columns from `first`, those that no vector has covered.

        `is_left_over` gets an element's number among them, and how far past a boundary it lies.
        """
        k = self.k
        grid = [self.width, *map(next_power_of_two, self.extents[1:]), 1][:3]
        cursor = _Cursor(self.corner + first, self.strides)
        takes_part = k.thread < math.prod(grid) if math.prod(grid) < k.threads else None
        for at, row, layer in cover(k, *grid):
            pointer = cursor.move(at, row, layer)
            column = first + at.value
            in_tile = all_of(takes_part, column >= 0, column < self.extents[0], self._has_row(row, layer))
            exists = all_of(in_tile, is_left_over(at.value, past_boundary(pointer)))
            pointer.store(slot(column, row.value, layer.value).load_vector(1, exists), exists)
