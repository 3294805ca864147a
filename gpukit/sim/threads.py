"""Which threads there are, and sets of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpukit.dtypes import Array
from gpukit.plan import Dim3
from gpukit.sizes import ceil_div
from gpukit.targets import WARP

LANES = np.arange(WARP, dtype=np.uint32)


@dataclass(frozen=True)
class Geometry:
    """A launch's shape. Threads are numbered through a batch of blocks, each padded to whole warps."""

    grid: Dim3
    block: Dim3
    dynamic_shared_bytes: int = 0

    @cached_property
    def warps(self) -> int:
        return ceil_div(math.prod(self.block), WARP)

    @cached_property
    def padded(self) -> int:
        return self.warps * WARP

    def coordinates(self, first_block: int, thread: int) -> tuple[Dim3, Dim3]:
        """The block and thread indices of a batch's thread."""
        block, thread = divmod(thread, self.padded)
        return _unflatten(first_block + block, self.grid), _unflatten(thread, self.block)


def _unflatten(index: int, extents: Dim3) -> Dim3:
    return index % extents[0], index // extents[0] % extents[1], index // (extents[0] * extents[1])


def lane_bits(mask: Array) -> Array:
    """One 32-bit word per warp, with a bit for each lane in `mask`."""
    return np.packbits(mask, bitorder="little").view(np.uint32)


class Threads:
    """The threads of a batch that execute one instruction together."""

    def __init__(self, mask: Array, live_count: int) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.live_count = live_count
        self.everyone = self.count == live_count  # so a write need keep no other thread's value

    @cached_property
    def index(self) -> Array:
        return np.flatnonzero(self.mask)

    @cached_property
    def bits(self) -> Array:
        return lane_bits(self.mask)

    @cached_property
    def _nobody(self) -> "Threads":
        return Threads(np.zeros_like(self.mask), self.live_count)

    def where(self, condition: Array) -> "Threads":
        if len(condition) == 1:
            return self if condition[0] else self._nobody
        subset = Threads(self.mask & condition, self.live_count)
        return self if subset.count == self.count else subset

    def pick(self, values: Array) -> Array:
        """These threads' entries of a register."""
        if len(values) == 1:
            return values.repeat(self.count)
        return values if self.count == len(values) else values[self.index]

    def spread(self, values: Array) -> Array:
        """The inverse of `pick`. The others get all ones, so that a masked load never passes for a zero."""
        if self.count == len(self.mask):
            return values
        full = np.full(len(self.mask) * values.itemsize, 0xFF, np.uint8).view(values.dtype)
        full[self.index] = values
        return full


# A special register's value from the geometry, and each thread's block number and number in its block.
Special = Callable[[Geometry, Array, Array], Array | int]


def _along(axis: int, name: str) -> dict[str, Special]:
    def coordinate(flat: Array, extents: Dim3) -> Array | int:
        return flat // math.prod(extents[:axis]) % extents[axis] if extents[axis] > 1 else 0

    return {
        f"%tid.{name}": lambda geometry, block, thread: coordinate(thread, geometry.block),
        f"%ctaid.{name}": lambda geometry, block, thread: coordinate(block, geometry.grid),
        f"%ntid.{name}": lambda geometry, block, thread: geometry.block[axis],
        f"%nctaid.{name}": lambda geometry, block, thread: geometry.grid[axis],
    }


SPECIAL_REGISTERS: dict[str, Special] = {
    **_along(0, "x"),
    **_along(1, "y"),
    **_along(2, "z"),
    "%laneid": lambda geometry, block, thread: thread % WARP,
    "%warpid": lambda geometry, block, thread: thread // WARP,
    "%lanemask_eq": lambda geometry, block, thread: 1 << thread % WARP,
    "%lanemask_lt": lambda geometry, block, thread: (1 << thread % WARP) - 1,
    "%lanemask_le": lambda geometry, block, thread: (2 << thread % WARP) - 1,
    "%lanemask_ge": lambda geometry, block, thread: -1 << thread % WARP,
    "%lanemask_gt": lambda geometry, block, thread: -2 << thread % WARP,
    "%dynamic_smem_size": lambda geometry, block, thread: geometry.dynamic_shared_bytes,
    "WARP_SZ": lambda geometry, block, thread: WARP,
}
