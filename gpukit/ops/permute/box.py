"""The general permute: a box over any number of axes, read in x's order and written in y's.

It assumes no alignment, and keeps both sides coalesced when no single axis is long.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from gpukit.dtypes import I32, U32
from gpukit.ops.permute.kernels import THREADS, CopySpec
from gpukit.ops.permute.walk import Walk
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, all_of
from gpukit.sizes import ceil_div, next_power_of_two
from gpukit.targets import BANK_BYTES, BANKS
from gpukit.tiles.indexing import Place, scaled
from gpukit.tiles.swizzle import lanes_per_phase

_NARROW = 64  # a box takes the exact extent of an axis up to this long, and else a power of two


def choose_box(walk: Walk, most_elements: int) -> tuple[int, ...]:
    """Double x's run and y's in turn, for as long as the box holds them."""
    orders, runs = (walk.x_order, range(walk.last, -1, -1)), [1, 1]

    def box_for(runs: Sequence[int]) -> tuple[int, ...]:
        box = [1] * len(walk.axes)
        for order, run in zip(orders, runs, strict=True):
            for axis in order:
                extent = max(walk.axes[axis].extent, 1)
                whole = extent if extent <= _NARROW else next_power_of_two(extent)
                box[axis] = max(box[axis], min(whole, next_power_of_two(run)))
                run = ceil_div(run, box[axis])
        return tuple(box)

    for side in (1, 0) * most_elements.bit_length():
        longer = [run * 2 if own == side else run for own, run in enumerate(runs)]
        if math.prod(box_for(longer)) <= most_elements:
            runs = longer
    return box_for(runs)


def _thread_box(box: Sequence[int], order: Sequence[int]) -> dict[int, int]:
    """How many threads lie along each axis, fastest first. Each then repeats at constant steps."""
    counts, left = {}, THREADS
    for axis in order:
        counts[axis] = box[axis] if box[axis] <= left else 1 << left.bit_length() - 1
        left = left // box[axis] if box[axis] <= left else 1
    return counts


def _wavefronts(threads: dict[int, int], strides: Sequence[int], element_bytes: int) -> int:
    """What one access by the whole block costs in shared memory."""
    numbers = np.arange(math.prod(threads.values()))
    coordinates = np.unravel_index(numbers, list(threads.values()), order="F")
    offsets = np.array([strides[axis] for axis in threads]) @ np.array(coordinates)
    lanes = lanes_per_phase(element_bytes)
    words = offsets * element_bytes // max(element_bytes, BANK_BYTES)
    phases, distinct = np.divmod(np.unique(numbers // lanes << 32 | words), 1 << 32)
    per_bank = np.bincount(phases * lanes + distinct % lanes, minlength=(phases[-1] + 1) * lanes)
    return int(per_bank.reshape(-1, lanes).max(axis=1).sum())


def _padded_strides(box: Sequence[int], orders: Sequence[Sequence[int]], element_bytes: int) -> list[int]:
    """The layout in shared memory with the fewest bank conflicts: either side's order, with one axis padded."""
    thread_boxes, volume = [_thread_box(box, order) for order in orders], math.prod(box)
    fewest = sum(ceil_div(math.prod(threads.values()), lanes_per_phase(element_bytes)) for threads in thread_boxes)
    best, best_cost = [], math.inf
    for padding, order in itertools.product(range(BANKS * BANK_BYTES // element_bytes), orders):
        for padded in [axis for axis in order if box[axis] > 1][1:] or order[:1]:
            strides, size = [0] * len(box), 1
            for axis in order:
                strides[axis] = size + padding * (axis == padded)
                size = strides[axis] * box[axis]
            if size > volume * 3 // 2:
                continue
            if (cost := sum(_wavefronts(threads, strides, element_bytes) for threads in thread_boxes)) < best_cost:
                best, best_cost = strides, cost
            if best_cost == fewest:
                return best
    return best


def _elements(
    k: Kernel, place: Place, order: Sequence[int], operand: str, start: Pointer, tile: Pointer, strides: Sequence[int]
) -> Iterator[tuple[Pointer, Pointer, Condition]]:
    """A thread's share of the box: each element's place in the operand and in the tile, and whether it exists."""
    box, own_strides = place.axes.tiling.tile, place.axes.strides[operand]
    threads = _thread_box(box, order)
    start, rest, room = start + place.offset(operand), k.thread.to(U32), {}
    for axis in (axis for axis in order if box[axis] > 1):
        coordinate, rest = (rest % threads[axis]).to(I32), rest // threads[axis]
        start, tile = start + scaled(coordinate, own_strides[axis]), tile + coordinate * strides[axis]
        room[axis] = place.valid(axis) - coordinate
    active = k.thread < math.prod(threads.values()) if math.prod(threads.values()) < THREADS else None
    slowest_first = list(room)[::-1]
    for steps in itertools.product(*(range(0, box[axis], threads[axis]) for axis in slowest_first)):
        element, slot, exists = start, tile, active
        for axis, step in sorted(zip(slowest_first, steps, strict=True), key=lambda at: threads[at[0]] < box[at[0]]):
            element, slot = element + scaled(step, own_strides[axis]), slot + step * strides[axis]
            exists = all_of(exists, room[axis] > step)
        yield element, slot, exists


@cache
def packed(spec: CopySpec) -> Built:
    box, y_order = spec.tiling.tile, range(len(spec.x_order) - 1, -1, -1)
    k, x, y, axes = spec.begin(THREADS, f"through a box of {' x '.join(map(str, box))}")
    strides = _padded_strides(box, (spec.x_order, y_order), spec.element_bytes)
    tile = k.shared("tile", spec.dtype, max(stride * extent for stride, extent in zip(strides, box, strict=True)))
    place = axes.locate(k.block)

    k.phase("Load the box in x's order")
    share = _elements(k, place, spec.x_order, "x", x, tile, strides)
    for slot, element, exists in [(slot, source.load_vector(1, exists), exists) for source, slot, exists in share]:
        slot.store(element, exists)
    k.barrier()

    k.phase("Store it in y's order")
    for target, slot, exists in _elements(k, place, y_order, "y", y, tile, strides):
        target.store(slot.load_vector(1, exists), exists)
    return k.finish()
