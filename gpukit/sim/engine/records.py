"""The barriers, copies and wgmma operations that events describe. Observers read these and never change them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.program import WgmmaFragment
from gpukit.sim.engine.regions import Region
from gpukit.sim.engine.threads import WARPGROUP_WARPS, Threads
from gpukit.targets import VECTOR_BYTES

MBARRIER_BYTES = 8


class TrialResult(NamedTuple):
    """What an instruction would give."""

    written: list[Array]  # for each slot in its `writes`
    stored: Array | None  # an item for each thread that stores one


class RegisterView(Protocol):
    """The registers of a batch."""

    @property
    def registers(self) -> Sequence[Array]:
        """By slot, as they are now."""

    def run(self, pc: int, threads: Threads, changed: Mapping[int, Array], loaded: Array | None = None) -> TrialResult:
        """Try an instruction with some registers `changed`. It must only compute, or be a plain load or store.

        A load gets its items from `loaded`, which has one for each thread of the batch.
        """


class BarrierState:
    """One of the 16 named barriers, in every block of the batch."""

    def __init__(self, blocks: int, warps: int) -> None:
        self.expected = np.zeros(blocks, np.int64)  # the thread count, in warps; 0 for the whole block
        self.arrivals = np.zeros((blocks, warps), np.int32)  # of each warp, in this phase
        self.pc = 0  # of the last instruction to reach it


class MbarrierState:
    """The mbarrier object at one shared address, in every block of the batch. Each array is by block."""

    def __init__(self, region: Region, offset: int, blocks: int) -> None:
        self.region = region
        self.offset = offset
        self.valid = np.zeros(blocks, bool)  # from mbarrier.init until mbarrier.inval
        self.phase = np.zeros(blocks, np.int64)  # counted from 0
        self.expected = np.zeros(blocks, np.int64)  # arrivals in each phase
        self.pending = np.zeros(blocks, np.int64)  # arrivals that this phase still needs
        self.tx_count = np.zeros(blocks, np.int64)  # bytes that this phase still needs

    def __str__(self) -> str:
        return f"the mbarrier at {self.region.name}+{self.offset}"


@dataclass(frozen=True)
class SharedChunks:
    """The shared memory of one instruction's bulk copies, in chunks of 16 bytes. It is alike in every block."""

    region: Region
    chunks: Array  # the index of each within one copy of the region
    blocks: Array  # for each copy, the block whose memory it uses

    @cached_property
    def index(self) -> Array:
        """[copy, chunk]: the items of `region.items(16)`."""
        index: Array = self.blocks[:, None] * (self.region.pitch // VECTOR_BYTES) + self.chunks
        return index


class GlobalChunks(NamedTuple):
    """The global memory of one instruction's bulk copies, in chunks of 16 bytes."""

    addresses: Array  # [copy, chunk]
    inside: Array  # [copy, chunk]: how many of its bytes lie inside the tensor
    element_bytes: int


@dataclass(frozen=True, eq=False)
class MbarrierCopies:
    """One instruction's copies to shared memory, which complete on one mbarrier. Each array has a row for each."""

    pc: int
    threads: Array  # that issued them; a multicast has a row for each block that it goes to
    blocks: Array  # where they go
    size: int  # bytes of each
    operations: Array  # of the writes
    source_operations: Array | None  # of the reads, if the source is shared memory too
    in_flight: Array  # cleared as rows complete


class WgmmaShape(NamedTuple):
    """What the opcode and the immediate operands of a wgmma.mma_async say."""

    n: int
    d_type: str
    a_type: str
    b_type: str
    a_k_major: bool
    b_k_major: bool
    negates: bool  # imm-scale-a times imm-scale-b is -1
    saturates: bool


class WgmmaOperand(NamedTuple):
    """A or B of a wgmma, in chunks of 16 bytes, with a row for each warpgroup."""

    region: Region | None  # None if it is in registers
    chunks: Array  # items of `region.items(16)`, or with no region the values themselves


@dataclass
class WgmmaOperation:
    """One wgmma.mma_async in flight. Each array has a row for each warpgroup that issued it."""

    pc: int
    shape: WgmmaShape
    fragments: tuple[WgmmaFragment, ...]  # the accumulator, then A if it is in registers
    warpgroups: Array  # the number of the first warp of each
    groups: Array  # its wgmma-group: how many the warpgroup had committed before
    operations: Array
    scale_d: Array
    a: WgmmaOperand
    b: WgmmaOperand

    @cached_property
    def warp_set(self) -> int:
        """An integer with a bit for each of its warps."""
        warpgroup_bits = (1 << WARPGROUP_WARPS) - 1
        return sum(warpgroup_bits << first for first in self.warpgroups.tolist())
