"""The general permute with 16-byte accesses, for axes that are too short or too odd to be made of vectors.

Several short axes still make one long run in memory. A box's runs go between global and shared memory in aligned
vectors, which take no notice of where rows end. Elements then move one by one, from x's stage to y's.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from gpukit.dtypes import I32, I64, U32
from gpukit.ops.permute.kernels import THREADS, CopySpec
from gpukit.ops.permute.runs import Runs, arrange
from gpukit.ops.permute.walk import X, Y
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of, select
from gpukit.sizes import ceil_div
from gpukit.tiles.indexing import TilePosition, scaled
from gpukit.tiles.ragged import before_boundary, past_boundary

_MOVES_AT_ONCE = 8


class _RunPiece(NamedTuple):
    """A vector or an element of a run."""

    pointer: Pointer
    slot: Pointer  # in the stage
    exists: Condition
    has_slot: Condition  # it may have one, though it lies past the operand's edge


class _Stage:
    """One side's runs, in its operand and in shared memory. Positions in a run count from its lowest address."""

    def __init__(self, place: TilePosition, name: str, operand: Pointer, runs: Runs, padding: int) -> None:
        self.k = k = place.axes.k
        self.place = place
        self.runs = runs
        self.operand_strides = place.axes.strides[name]
        self.strides, size = runs.stage_layout(padding)
        self.first_run = operand + place.offset(name) + -runs.origin
        self.first_slot = k.shared(f"{name}_stage", operand.dtype, size) + past_boundary(self.first_run)
        # At the operand's edge, a run lacks one of its ends.
        last = runs.inner[-1]
        missing = (runs.box[last] - place.valid(last)) * abs(runs.strides[last])
        self.start = missing if runs.strides[last] < 0 else k.constant(0, I32)
        self.stop = self.start + runs.length - missing

    def _share(self, per_run: int) -> Iterator[tuple[_RunPiece, Value]]:
        """Deals out so many pieces of each run. Gives the start of each one's run, and its number there."""
        k = self.k
        runs = self.runs
        total = runs.count * per_run
        for first in range(0, total, k.threads):
            has_slot = exists = k.thread < total - first if first + k.threads > total else None
            pointer = self.first_run
            slot = self.first_slot
            number, *coordinates = _unravel(k.thread + first, per_run, *(runs.box[axis] for axis in runs.outer))
            for axis, at in zip(runs.outer, coordinates, strict=True):
                pointer += scaled(at, self.operand_strides[axis])
                slot += at * self.strides[axis]
                exists = all_of(exists, at < self.place.valid(axis))
            yield _RunPiece(pointer, slot, exists, has_slot), number

    def vectors(self, overhang: Value | int = 0) -> Iterator[_RunPiece]:
        """This thread's aligned vectors. Those exist that lie within their run, or overhang it by at most so much."""
        width = self.runs.width
        for run, number in self._share(self.runs.vectors):
            at = number * width - past_boundary(run.slot)
            exists = all_of(run.exists, at >= self.start - overhang, at <= self.stop + overhang - width)
            yield _RunPiece(run.pointer + at, run.slot + at, exists, run.has_slot)

    def ends(self) -> Iterator[_RunPiece]:
        """This thread's elements of the runs' heads and tails, which no vector within a run covers."""
        width = self.runs.width
        for run, number in self._share(2 * width):
            head = before_boundary(run.slot + self.start)
            tail = past_boundary(run.slot + self.stop)
            is_head = number < head
            at = select(is_head, self.start + number, self.stop - tail + number - head)
            # A very short run may lie within one vector. Its head then has all of it.
            is_once = is_head | (at >= self.start + head)
            yield _RunPiece(run.pointer + at, run.slot + at, all_of(run.exists, is_once, at < self.stop), run.has_slot)


def _unravel(number: Value, *extents: int) -> list[Value]:
    """The coordinates in a grid whose fastest axis comes first. The last takes all that is left."""
    rest = number.to(U32)
    coordinates = []
    for extent in extents[:-1]:
        quotient = rest // extent
        coordinates.append(rest - quotient * extent)
        rest = quotient
    return [each.to(I32) for each in (*coordinates, rest)]


@cache
def staged(spec: CopySpec, sides: tuple[Runs, Runs]) -> Built:
    how = f"through a box of {' x '.join(map(str, spec.tiling.tile))}, staged on both sides"
    width = sides[X].width
    loads = ceil_div(sides[X].count * sides[X].vectors, THREADS)
    k, x, y, axes = spec.begin(THREADS, how, registers=max(64, 32 + 5 * loads))
    threads, paddings = arrange(sides, spec.element_bytes)
    place = axes.locate(k.block)
    source = _Stage(place, "x", x, sides[X], paddings[X])
    target = _Stage(place, "y", y, sides[Y], paddings[Y])

    k.phase("Load x's runs. Vectors overhang them, unless that could reach outside x")
    lowest = k.parameter("lowest_inner", I64, "the least offset of a box that is a vector clear of x's two ends")
    highest = k.parameter("highest_inner", I64, "the greatest")
    is_outer = (place.offset("x") < lowest) | (place.offset("x") > highest)
    pieces = list(source.vectors(overhang=select(is_outer, 0, k.constant(width - 1, I32))))
    vectors = [piece.pointer.load_vector(width, piece.exists, None) for piece in pieces]
    for piece, vector in zip(pieces, vectors, strict=True):
        piece.slot.store(vector, piece.has_slot)
    with k.when(is_outer):
        k.barrier()  # other threads have put undefined bits where the heads and tails go
        _copy(1, ((piece.pointer, piece.slot, piece.exists) for piece in source.ends()))
    k.barrier()

    k.phase("Move each element to y's stage")
    _move_box(k, threads, source, target)
    k.barrier()

    k.phase("Store y's runs, and then their heads and tails")
    _copy(width, ((piece.slot, piece.pointer, piece.exists) for piece in target.vectors()))
    _copy(1, ((piece.slot, piece.pointer, piece.exists) for piece in target.ends()))
    return k.finish()


def _copy(count: int, moves: Iterator[tuple[Pointer, Pointer, Condition]]) -> None:
    """Each move is of `count` elements, from one place to another, under a guard. A few are in flight at once."""
    while batch := list(itertools.islice(moves, _MOVES_AT_ONCE)):
        loaded = [source.load_vector(count, exists) for source, _, exists in batch]
        for (_, target, exists), vector in zip(batch, loaded, strict=True):
            target.store(vector, exists)


def _move_box(k: Kernel, threads: dict[int, int], source: _Stage, target: _Stage) -> None:
    """The threads lie along the axes, and repeat at constant steps. What lies past x's edge is moved too."""
    box = source.runs.box
    own = dict(zip(threads, _unravel(k.thread, *threads.values()), strict=True))
    corners = {stage: stage.first_slot + stage.runs.origin for stage in (source, target)}
    for stage, axis in itertools.product(corners, own):
        corners[stage] += own[axis] * stage.strides[axis]

    def slot(stage: _Stage, step: dict[int, int]) -> Pointer:
        return corners[stage] + sum(at * stage.strides[axis] for axis, at in step.items())

    def in_box(step: dict[int, int]) -> Condition:
        return all_of(*(own[axis] < box[axis] - at for axis, at in step.items() if at + threads[axis] > box[axis]))

    along = (range(0, box[axis], count) for axis, count in threads.items())
    steps = (dict(zip(threads, step, strict=True)) for step in itertools.product(*along))
    with k.when(k.thread < math.prod(threads.values())):
        _copy(1, ((slot(source, step), slot(target, step), in_box(step)) for step in steps))
