"""The shape of a launch, and sets of its threads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from gpukit.dtypes import Array
from gpukit.plan import Dim3
from gpukit.sizes import ceil_div
from gpukit.targets import WARP

LANES = np.arange(WARP, dtype=np.uint32)
WARPGROUP_WARPS = 4
WARPGROUP = WARPGROUP_WARPS * WARP
_Index = TypeVar("_Index", int, Array)


@dataclass(frozen=True)
class Geometry:
    """The shape of a launch.

    Blocks are numbered one cluster after another, and each is padded to whole warps. Threads and warps
    are numbered through a batch: the blocks that are simulated together.
    """

    grid: Dim3
    block: Dim3
    dynamic_shared_bytes: int = 0
    cluster: Dim3 = (1, 1, 1)
    explicit_cluster: bool = False  # the launch gives the cluster's shape, and need not leave it to the kernel
    cooperative: bool = False  # all blocks run at once, so they can wait for each other

    @cached_property
    def warps(self) -> int:
        """The number of warps in a block."""
        return ceil_div(math.prod(self.block), WARP)

    @cached_property
    def padded_threads(self) -> int:
        """The number of threads in a block, rounded up to whole warps."""
        return self.warps * WARP

    @cached_property
    def cluster_blocks(self) -> int:
        return math.prod(self.cluster)

    @cached_property
    def cluster_warps(self) -> int:
        return self.cluster_blocks * self.warps

    @cached_property
    def clusters(self) -> Dim3:
        """The shape of the grid, in clusters."""
        x, y, z = (blocks // each for blocks, each in zip(self.grid, self.cluster, strict=True))
        return x, y, z

    def block_index(self, block: _Index, axis: int) -> _Index | int:
        """`%ctaid` along one axis, for a block's number in the grid."""
        first = coordinate(block // self.cluster_blocks, self.clusters, axis) * self.cluster[axis]
        return first + coordinate(block, self.cluster, axis)

    def coordinates(self, first_block: int, thread: int) -> tuple[Dim3, Dim3]:
        """`%ctaid` and `%tid` of a thread of the batch that starts at `first_block`."""
        block, thread = divmod(thread, self.padded_threads)
        x, y, z = (self.block_index(first_block + block, axis) for axis in range(3))
        i, j, k = (coordinate(thread, self.block, axis) for axis in range(3))
        return (x, y, z), (i, j, k)

    def warps_of(self, threads: "Threads") -> Array:
        """A [block, warp] mask of the warps that have one of `threads`."""
        warps: Array = (threads.bits != 0).reshape(-1, self.warps)
        return warps


def coordinate(flat: _Index, extents: Dim3, axis: int) -> _Index | int:
    """One coordinate of a flat index, where x varies fastest. It is a plain 0 along an axis of extent 1."""
    return flat // math.prod(extents[:axis]) % extents[axis] if extents[axis] > 1 else 0


def lane_bits(mask: Array) -> Array:
    """A mask of threads as one 32-bit word for each warp, with a bit for each lane."""
    return np.packbits(mask, bitorder="little").view(np.uint32)


class Threads:
    """A set of the threads of a batch. It never changes, so each of its other forms is computed once."""

    def __init__(self, mask: Array, live_count: int) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.live_count = live_count  # threads of the batch that have not exited
        self.everyone = self.count == live_count  # then a write to a register need not keep any old value

    @cached_property
    def index(self) -> Array:
        """Their numbers in the batch, ascending."""
        return np.flatnonzero(self.mask)

    @cached_property
    def bits(self) -> Array:
        """A lane mask for each warp of the batch."""
        return lane_bits(self.mask)

    @cached_property
    def warp_set(self) -> int:
        """An integer with a bit for each warp that has one of them."""
        return int.from_bytes(np.packbits(self.bits != 0, bitorder="little").tobytes(), "little")

    @cached_property
    def _nobody(self) -> "Threads":
        return Threads(np.zeros_like(self.mask), self.live_count)

    def where(self, condition: Array) -> "Threads":
        """Those for which a predicate is true. If that is all of them, the result is this very object."""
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
        """The inverse of `pick`. Other threads get all ones, so that a skipped load never passes for a zero."""
        if self.count == len(self.mask):
            return values
        full = np.full(len(self.mask) * values.itemsize, 0xFF, np.uint8).view(values.dtype)
        full[self.index] = values
        return full

    def group_by(self, values: Array) -> Iterator[tuple[int, "Threads"]]:
        """Yields each value that these threads have in a register, and the threads that have it."""
        own = values if len(values) == 1 else self.pick(values)
        if len(own) == 1 or (own == own[0]).all():
            yield int(own[0]), self
        else:
            for value in np.unique(own).tolist():
                yield value, self.where(values == value)
