"""Plans the staged permute: its box, the box's contiguous runs in x and in y, and their places in shared memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpukit.ops.permute.box import wavefronts
from gpukit.ops.permute.kernels import THREADS
from gpukit.ops.permute.walk import Walk, X, Y
from gpukit.sizes import ceil_div, fixed, next_power_of_two, round_up
from gpukit.targets import BANK_BYTES, BANKS, VECTOR_BYTES

_PADDINGS = range(BANKS * BANK_BYTES // VECTOR_BYTES)  # in vectors. More would only repeat the banks
_MANY_BOXES = 8  # along an axis. With fewer, the last one's empty part would matter


@dataclass(frozen=True)
class Runs:
    """One side's part of a box. A run is a stretch of memory, and in x it may have small gaps."""

    box: tuple[int, ...]
    width: int  # elements in a vector
    inner: tuple[int, ...]  # the axes within a run, fastest first. The box holds all but the last of them whole
    outer: tuple[int, ...]  # those from run to run
    strides: tuple[int, ...]  # for an outer axis, only its remainder by a vector

    @classmethod
    def of(cls, walk: Walk, side: int, box: Sequence[int]) -> "Runs":
        width = VECTOR_BYTES // walk.element_bytes
        order = [axis for axis in walk.order(side) if box[axis] > 1]
        strides = [0] * len(box)
        inner = []
        length = 1
        for axis in order:
            stride = walk.axes[axis].strides[side]
            widest_gap = min(length, width - 1) if side == X else 0
            if not length <= abs(stride) <= length + widest_gap:
                break
            inner.append(axis)
            strides[axis] = fixed(stride)
            length += abs(strides[axis]) * (box[axis] - 1)
            if walk.axes[axis].extent != box[axis]:
                break
        outer = order[len(inner) :]
        for axis in outer:
            strides[axis] = fixed(walk.axes[axis].strides[side] % width)
        return cls(tuple(box), width, tuple(inner), tuple(outer), tuple(strides))

    @property
    def count(self) -> int:
        return math.prod(self.box[axis] for axis in self.outer)

    @property
    def length(self) -> int:
        return 1 + sum(abs(self.strides[axis]) * (self.box[axis] - 1) for axis in self.inner)

    @property
    def origin(self) -> int:
        """How far into its run the box's first element lies. It is 0 unless an axis is reversed."""
        return sum(max(-self.strides[axis], 0) * (self.box[axis] - 1) for axis in self.inner)

    @property
    def vectors(self) -> int:
        """How many aligned vectors a run can touch."""
        return ceil_div(self.length + self.width - 1, self.width)

    def stage_layout(self, padding: int = 0) -> tuple[list[int], int]:
        """The strides in shared memory, and the size. Each run is as far past a boundary there as in its operand."""
        strides = list(self.strides)
        size = (self.vectors + padding) * self.width
        for axis in self.outer:
            strides[axis] += size
            size = round_up(strides[axis] * self.box[axis], self.width)
        return strides, size + self.width


def choose_staged_box(walk: Walk, most_elements: int) -> tuple[int, ...]:
    """The box's extents. It doubles y's run and x's in turn, for as long as the box can hold them."""
    lengths = [1, 1]

    def box_for(lengths: Sequence[int]) -> tuple[int, ...]:
        box = [1] * len(walk.axes)
        for side, length in zip((X, Y), lengths, strict=True):
            for axis in walk.order(side):
                box[axis] = max(box[axis], _even_part(walk.axes[axis].extent, next_power_of_two(length)))
                length = length // box[axis] if box[axis] == walk.axes[axis].extent else 1
        return tuple(box)

    for side in (Y, X) * most_elements.bit_length():
        longer = [length * 2 if own == side else length for own, length in enumerate(lengths)]
        if math.prod(box_for(longer)) <= most_elements:
            lengths = longer
    return box_for(lengths)


def _even_part(extent: int, about: int) -> int:
    """A box's extent along an axis. If only a few boxes lie along it, they share it evenly."""
    boxes = max(round(extent / about), 1)
    return about if boxes >= _MANY_BOXES or about == 1 else ceil_div(extent, boxes)


def inner_corners(walk: Walk, box: Sequence[int]) -> dict[str, int]:
    """The range of offsets in x at which a box is more than a vector from both of x's ends."""
    width = VECTOR_BYTES // walk.element_bytes
    spare = [(axis.extent - extent) * axis.strides[X] for axis, extent in zip(walk.axes, box, strict=True)]
    is_reversed = [axis.strides[X] < 0 for axis in walk.axes]
    backwards = sum(itertools.compress(spare, is_reversed))
    return {"lowest_inner": backwards + width, "highest_inner": sum(spare) - backwards - width}


def _thread_boxes(box: Sequence[int], sides: Sequence[Runs]) -> Iterator[dict[int, int]]:
    """Ways to lay the threads along the axes, fastest first. A warp may be a line, or a patch of both sides' runs."""
    orders = [runs.inner + runs.outer for runs in sides]
    for own, other in (orders, orders[::-1]):
        mixed = tuple(dict.fromkeys(own[:1] + other))
        for order, most in itertools.product(dict.fromkeys((own, mixed)), (THREADS, 32, 16, 8, 4, 1)):
            threads: dict[int, int] = {}
            for axis in order:
                room = THREADS // math.prod(threads.values()) if threads else most
                threads[axis] = ceil_div(box[axis], ceil_div(box[axis], room))
            yield threads


def arrange(sides: Sequence[Runs], element_bytes: int) -> tuple[dict[int, int], list[int]]:
    """The threads along each axis, and each side's padding, that move a box between its stages in fewest wavefronts."""
    box = sides[X].box
    choices = []
    for threads in map(dict, dict.fromkeys(tuple(each.items()) for each in _thread_boxes(box, sides))):
        steps = math.prod(ceil_div(box[axis], count) for axis, count in threads.items())
        costs, paddings = zip(*(_best_padding(runs, threads, element_bytes) for runs in sides), strict=True)
        # A step is counted too, so that the warps share the work.
        choices.append((steps * (sum(costs) + 1), threads, list(paddings)))
    _, threads, best = min(choices, key=lambda choice: choice[0])
    return threads, best


def _best_padding(runs: Runs, threads: dict[int, int], element_bytes: int) -> tuple[int, int]:
    """The fewest wavefronts for one access by the block, and the padding that gives them."""
    matters = any(threads[axis] > 1 for axis in runs.outer)
    paddings = _PADDINGS[: 1 + matters * runs.vectors // 2]
    return min((wavefronts(threads, runs.stage_layout(padding)[0], element_bytes), padding) for padding in paddings)
