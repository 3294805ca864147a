"""Memory as named regions, and one instruction's access to a region."""

import bisect
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpukit.dtypes import Array

# Where each state space appears among generic addresses. Global addresses are generic already.
WINDOW_BYTES = 1 << 32
GENERIC_WINDOWS = {
    space: (1 << 56) + number * WINDOW_BYTES for number, space in enumerate(("shared", "local", "const", "param"))
}
FUNCTIONS = 1 << 54  # the first address for function pointers, which have no memory behind them
MODULE_GLOBALS = 1 << 55  # the first address for a module's .global variables
MODULE_SPACING = 1 << 36  # from one loaded module's variables to the next one's
GRID_WORKSPACE = (1 << 56) - MODULE_SPACING  # the driver's memory for the grid barrier of a cooperative launch
# Cooperative groups keep their scratch in shared memory that the driver reserves, and set it up bit by bit.
RESERVED_SHARED = "%reserved_smem_offset_1"
# The dtype that moves one access as a single item, by the size of the access in bytes.
ITEMS: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {16: np.dtype("V16")}


@dataclass(eq=False)
class Region:
    """A buffer or a variable. A shared variable has a copy for each block, and a local one for each thread."""

    name: str
    space: str
    base: int  # the address of its first byte
    size: int  # of one copy
    data: Array  # the bytes of all its copies
    pitch: int = 0  # bytes from one copy to the next; 0 if there is only one
    origin: int = 0  # the byte that messages call offset 0
    writable: bool = True
    defined: Array | bool = True  # whether it, or each byte, held a value before this launch
    _views: dict[int, Array] = field(default_factory=dict, repr=False)

    def items(self, size: int) -> Array:
        """The data as aligned items of `size` bytes: an aligned offset `o` is item `o // size`."""
        if size not in self._views:
            aligned = self.data[-self.base % size :]
            self._views[size] = aligned[: len(aligned) // size * size].view(ITEMS[size])
        return self._views[size]


class AddressSpace:
    """The regions of one state space."""

    def __init__(self) -> None:
        self.regions: list[Region] = []  # sorted by address

    def add(self, region: Region) -> None:
        bisect.insort(self.regions, region, key=lambda region: region.base)

    def remove(self, region: Region) -> None:
        self.regions.remove(region)

    def nearest(self, address: int) -> Region | None:
        """The region that holds `address`, or else the one that it most likely missed."""
        after = bisect.bisect_right(self.regions, address, key=lambda region: region.base)
        if after:
            below = self.regions[after - 1]
            if address < below.base + below.size:
                return below
        return min(
            self.regions[max(after - 1, 0) : after + 1],
            key=lambda region: max(region.base - address, address - region.base - region.size + 1),
            default=None,
        )


@dataclass(slots=True)
class Access:
    """One instruction's access to one region. Its bounds and alignment have been checked."""

    pc: int
    region: Region
    size: int  # bytes for each thread
    threads: Array  # their numbers in the batch, ascending
    offsets: Array  # for each thread, bytes into the region's data
    low: int  # the first byte touched, within one copy of the region
    high: int  # the byte after the last
    positions: Array | slice  # of these threads, among all those of the instruction
    strong: bool = False  # atomic, volatile, relaxed, acquire or release

    @property
    def index(self) -> Array:
        """Each thread's item in `region.items(size)`."""
        return self.offsets >> (self.size.bit_length() - 1)

    def part(self, chosen: Array) -> "Access":
        """The access of only some of its threads."""
        return replace(self, threads=self.threads[chosen], offsets=self.offsets[chosen])

    def offset_of(self, position: int) -> int:
        """The offset that a message gives for the thread at `position`."""
        offset = int(self.offsets[position])
        if self.region.pitch:
            offset %= self.region.pitch
        return offset - self.region.origin
