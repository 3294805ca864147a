"""The general permute: a box over any number of axes, read in x's order and written in y's.

This is the "packed" algorithm of cuTT (Hynninen and Lyakh, 2017). It assumes no alignment, and
keeps both sides coalesced when no single axis is long.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from gpukit.dtypes import I32, U32
from gpukit.ops.permute.kernels import THREADS, CopySpec
from gpukit.ops.permute.walk import Walk, X, Y
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of
from gpukit.sizes import ceil_div, next_power_of_two, round_up
from gpukit.targets import BANK_BYTES, BANKS, WARP
from gpukit.tiles.indexing import TilePosition, scaled
from gpukit.tiles.swizzle import lanes_per_phase

_FEW_CHANNELS = 4
_NARROW = 64  # a box takes the exact extent of an axis up to this long, and else a power of two


def choose_box(walk: Walk, most_elements: int) -> tuple[int, ...]:
    """The box's extents. It doubles x's contiguous run and y's in turn, for as long as the box can hold them."""
    orders = (walk.order(X), walk.order(Y))
    runs = [1, 1]

    def box_for(runs: Sequence[int]) -> tuple[int, ...]:
        box = [1] * len(walk.axes)
        for order, run in zip(orders, runs, strict=True):
            for axis in order:
                extent = max(walk.axes[axis].extent, 1)
                whole = extent if extent <= _NARROW else next_power_of_two(extent)
                box[axis] = max(box[axis], whole if whole < 2 * next_power_of_two(run) else next_power_of_two(run))
                run = ceil_div(run, box[axis])
        return tuple(box)

    for side in (1, 0) * most_elements.bit_length():
        longer = [run * 2 if own == side else run for own, run in enumerate(runs)]
        if math.prod(box_for(longer)) <= most_elements:
            runs = longer
    return box_for(runs)


def _thread_box(box: Sequence[int], order: Sequence[int]) -> dict[int, int]:
    """How many threads lie along each axis, fastest first. Each then repeats at constant steps."""
    counts = {}
    left = THREADS
    for axis in order:
        counts[axis] = box[axis] if box[axis] <= left else 1 << left.bit_length() - 1
        left = left // box[axis] if box[axis] <= left else 1
    return counts


def _per_word(element_bytes: int) -> int:
    return ceil_div(BANK_BYTES, element_bytes)


def wavefronts(threads: dict[int, int], strides: Sequence[int], element_bytes: int) -> int:
    """What one access by the whole block costs in shared memory, summed over the places in a word that it may start."""
    numbers = np.arange(math.prod(threads.values()))
    coordinates = np.unravel_index(numbers, list(threads.values()), order="F")
    offsets = np.array([strides[axis] for axis in threads]) @ np.array(coordinates)
    lanes = lanes_per_phase(element_bytes)
    starts = np.arange(_per_word(element_bytes))[:, None]
    words = (offsets - offsets.min() + starts) // len(starts)
    phases, distinct = np.divmod(np.unique((numbers + starts * THREADS) // lanes << 32 | words), 1 << 32)
    per_bank = np.bincount(phases * lanes + distinct % lanes, minlength=(phases[-1] + 1) * lanes)
    return int(per_bank.reshape(-1, lanes).max(axis=1).sum())


def _padded_strides(box: Sequence[int], orders: Sequence[Sequence[int]], element_bytes: int) -> list[int]:
    """The layout in shared memory with the fewest bank conflicts: either side's order, with one axis padded."""
    thread_boxes = [_thread_box(box, order) for order in orders]
    volume = math.prod(box)
    fewest = sum(ceil_div(math.prod(threads.values()), lanes_per_phase(element_bytes)) for threads in thread_boxes)
    best = []
    best_cost = math.inf
    for padding, order in itertools.product(range(BANKS * BANK_BYTES // element_bytes), orders):
        for padded in [axis for axis in order if box[axis] > 1][1:] or order[:1]:
            strides = [0] * len(box)
            size = 1
            for axis in order:
                strides[axis] = size + padding * (axis == padded)
                size = strides[axis] * box[axis]
            if size > volume * 3 // 2:
                continue
            if (cost := sum(wavefronts(threads, strides, element_bytes) for threads in thread_boxes)) < best_cost:
                best = strides
                best_cost = cost
            if best_cost == fewest * _per_word(element_bytes):
                return best
    return best


@dataclass(frozen=True)
class _OperandWalk:
    """x or y, and the tile, as a thread walks them in that operand's order."""

    start: Pointer
    strides: Sequence[Value | int]
    tile: Pointer
    tile_strides: Sequence[int]
    order: Sequence[int]

    def elements(self, k: Kernel, place: TilePosition, whole: bool) -> list[tuple[Pointer, Pointer, Condition]]:
        """Each one's place in the operand and in the tile, and whether it exists."""
        box = place.axes.tiling.tile
        threads = _thread_box(box, self.order)
        start = self.start
        tile = self.tile
        rest = k.thread.to(U32)
        room = {}
        for axis in (axis for axis in self.order if box[axis] > 1):
            at = (rest % threads[axis]).to(I32)
            rest = rest // threads[axis]
            start = start + scaled(at, self.strides[axis])
            tile = tile + at * self.tile_strides[axis]
            room[axis] = (box[axis] if whole else place.valid(axis)) - at
        active = k.thread < math.prod(threads.values()) if math.prod(threads.values()) < k.threads else None
        places = [(start, tile, active)]
        for axis in sorted(room, key=lambda axis: (threads[axis] < box[axis], -self.order.index(axis))):
            count = threads[axis]
            earlier = places
            places = []
            for element, slot, exists in earlier:
                for step in range(0, box[axis], count):
                    inside = None if whole and step + count <= box[axis] else room[axis] > step
                    places.append((element, slot + step * self.tile_strides[axis], all_of(exists, inside)))
                    element += scaled(count, self.strides[axis])
        return places


@cache
def packed(spec: CopySpec) -> Built:
    box = spec.tiling.tile
    y_order = range(len(spec.x_order) - 1, -1, -1)
    loads = math.prod(ceil_div(box[axis], count) for axis, count in _thread_box(box, spec.x_order).items())
    sides = [extent for extent in box if extent > 1]
    walked = 1 if len(sides) == 2 and min(sides) <= _FEW_CHANNELS else len(sides)  # each takes addresses and guards
    registers = loads * ceil_div(spec.element_bytes, 4) + 8 * walked
    threads = round_up(max(math.prod(_thread_box(box, order).values()) for order in (spec.x_order, y_order)), WARP)
    k, x, y, axes = spec.begin(threads, f"through a box of {' x '.join(map(str, box))}", registers=max(registers, 40))
    strides = _padded_strides(box, (spec.x_order, y_order), spec.element_bytes)
    tile = k.shared("tile", spec.dtype, max(stride * extent for stride, extent in zip(strides, box, strict=True)))
    place = axes.locate(k.block)
    source = _OperandWalk(x + place.offset("x"), axes.strides["x"], tile, strides, spec.x_order)
    target = _OperandWalk(y + place.offset("y"), axes.strides["y"], tile, strides, y_order)

    def move(whole: bool) -> None:
        k.phase(f"Load {'a whole box' if whole else 'a box at an edge'} in x's order")
        share = source.elements(k, place, whole)
        for slot, value, exists in [(slot, at.load_vector(1, exists), exists) for at, slot, exists in share]:
            slot.store(value, exists)
        k.barrier()
        k.phase("Store it in y's order")
        for element, slot, exists in target.elements(k, place, whole):
            element.store(slot.load_vector(1, exists), exists)

    # With single elements, the guards would be most of the work.
    with k.when(all_of(*(place.valid(axis) == extent for axis, extent in enumerate(box)))):
        move(whole=True)
        k.exit()
    move(whole=False)
    return k.finish()
