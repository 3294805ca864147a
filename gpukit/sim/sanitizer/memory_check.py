"""Finds races and reads of unwritten memory, by passing each access to the shadows of its region."""

from collections.abc import Sequence

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.records import MbarrierCopies, MbarrierState, SharedChunks, WgmmaOperand, WgmmaOperation
from gpukit.sim.engine.regions import MODULE_GLOBALS, WINDOW_BYTES, Access, AddressSpace, Region
from gpukit.sim.engine.threads import WARPGROUP_WARPS
from gpukit.sim.sanitizer.async_operations import AsyncOperations
from gpukit.sim.sanitizer.async_shadow import BULK_READER, AsyncShadow
from gpukit.sim.sanitizer.clocks import BLOCK_SCOPE, STRONG, VOLATILE, VectorClocks
from gpukit.sim.sanitizer.flags import Flags
from gpukit.sim.sanitizer.shadow import Shadow
from gpukit.sim.sanitizer.spare_loads import without_spare_threads
from gpukit.sim.sanitizer.static_analysis import analyse
from gpukit.sim.sanitizer.undefined_values import UndefinedValues
from gpukit.targets import WARP

_PER_WARP_BYTES = 2**18  # the largest buffer whose readers are remembered for each warp apart


class Shadows(dict[Region, Shadow]):
    """The shadow of each region, made at its first use: a launch touches few of a program's allocations."""

    def __init__(
        self,
        program: Program,
        buffers: AddressSpace,
        arguments: Sequence[bytes],
        clocks: VectorClocks,
        flags: Flags | None,
        undefined: UndefinedValues,
    ) -> None:
        self.facts = analyse(program)
        self.written = _written_buffers(program, buffers, arguments)
        self.clocks = clocks
        self.flags = flags
        self.undefined = undefined

    def __missing__(self, region: Region) -> Shadow:
        is_shared = region.space == "shared"
        # If only part of a block synchronises, a writer may be ordered after some of the readers and not others.
        per_warp = self.facts.syncs_part_of_block and (is_shared or region.size <= _PER_WARP_BYTES)
        readers_per_cell = self.clocks.geometry.warps if per_warp else 1
        narrowest_store = self.facts.narrowest_store[region.space]
        is_module_variable = region.base >= MODULE_GLOBALS  # a kernel can write one without being passed it
        is_input = not (is_shared or is_module_variable or self.written is None or region in self.written)
        self[region] = Shadow(
            region, self.clocks, self.flags, self.undefined, narrowest_store, readers_per_cell, is_input
        )
        return self[region]

    def of(self, region: Region) -> Shadow | None:
        """Only writable global and shared memory has a shadow."""
        return self[region] if region.writable and region.space in ("global", "shared") else None


def _written_buffers(program: Program, buffers: AddressSpace, arguments: Sequence[bytes]) -> set[Region | None] | None:
    """The buffers that a store of this launch can reach, or None if it may reach any."""
    written_parameters = analyse(program).written_parameters
    if written_parameters is None:
        return None
    written = set()
    for parameter, data in zip(program.parameters, arguments, strict=True):
        if parameter in written_parameters:
            words = (int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data) - 7, 8))
            written |= {buffers.nearest(word) for word in words if word >= WINDOW_BYTES}  # a smaller one is no pointer
    return written


class MemoryCheck(Observer):
    def __init__(self, program: Program, shadows: Shadows, clocks: VectorClocks, operations: AsyncOperations) -> None:
        self.program = program
        self.shadows = shadows
        self.clocks = clocks
        self.operations = operations
        self.uses_async_proxy = analyse(program).uses_async_proxy
        self.strong_flags = dict.fromkeys(analyse(program).volatile_data, STRONG | VOLATILE)  # by pc
        self.strong_flags |= dict.fromkeys(analyse(program).block_atomics, STRONG | BLOCK_SCOPE)
        self.async_shadows: dict[Region, AsyncShadow] = {}
        self.st_async_writes: dict[MbarrierCopies, tuple[Access, Array]] = {}  # in flight, with their stamps

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        self.async_shadows = {}
        self.st_async_writes = {}

    def _async_shadow(self, region: Region) -> AsyncShadow:
        if region not in self.async_shadows:
            self.async_shadows[region] = AsyncShadow(self.shadows[region], self.operations)
        return self.async_shadows[region]

    # Ordinary accesses.

    def on_load(self, accesses: Sequence[Access]) -> None:
        for access in accesses:
            if used := without_spare_threads(access, self.program, self.clocks.geometry):
                self._read_or_atomic(used, "read")

    def on_store(self, accesses: Sequence[Access], values: Array) -> None:
        for access in accesses:
            self._write(access, values[access.positions])

    def on_atomic(self, accesses: Sequence[Access], returns: bool) -> None:
        for access in accesses:
            self._read_or_atomic(access, "atomic")

    def _stamps(self, access: Access) -> Array:
        flags = self.strong_flags.get(access.pc, STRONG) if access.strong else 0
        return self.clocks.stamps(access.pc, access.threads, flags)

    def _read_or_atomic(self, access: Access, action: str) -> None:
        if shadow := self.shadows.of(access.region):
            stamps = self._stamps(access)
            shadow.read_or_atomic(access, stamps, action)
            if self.uses_async_proxy and shadow.is_shared:
                self._async_shadow(access.region).ordinary(access, stamps, action)

    def _write(self, access: Access, values: Array, in_flight: bool = False) -> None:
        if shadow := self.shadows.of(access.region):
            stamps = self._stamps(access)
            shadow.write(access, stamps, values, in_flight)
            if self.uses_async_proxy and shadow.is_shared:
                self._async_shadow(access.region).ordinary(access, stamps, "write", in_flight)

    # Copies that are checked as ordinary accesses. A write races with everything while it is in flight.

    def on_copy_source_read(self, accesses: Sequence[Access]) -> None:
        for access in accesses:
            self._read_or_atomic(access, "read")

    def on_cp_async_start(self, target: Access, values: Array) -> None:
        self._write(target, values, in_flight=True)

    def on_bulk_store_start(self, target: Access) -> None:
        # Its data is not known yet, so each thread counts as writing a different value.
        self._write(target, target.threads, in_flight=True)

    def on_write_complete(self, target: Access) -> None:
        self.shadows[target.region].complete_write(target, self.clocks.stamps(target.pc, target.threads))

    def on_bulk_reduction_start(self, target: Access) -> None:
        self.shadows[target.region].start_reduction(target, self.clocks.stamps(target.pc, target.threads, STRONG))

    def on_bulk_reduction_complete(self, target: Access) -> None:
        stamps = self.clocks.stamps(target.pc, target.threads, STRONG)
        self.shadows[target.region].complete_reduction(target, stamps)

    def on_st_async_start(self, mbarrier: MbarrierState, copies: MbarrierCopies, target: Access, values: Array) -> None:
        self._write(target, values, in_flight=True)
        # The mbarrier releases the thread's clock as it is now, so the write is stamped now too.
        self.st_async_writes[copies] = target, self.clocks.stamps(target.pc, target.threads)

    def on_mbarrier_complete_tx(self, mbarrier: MbarrierState, copies: MbarrierCopies, rows: Array) -> None:
        if copies in self.st_async_writes:
            target, stamps = self.st_async_writes[copies]
            self.shadows[target.region].complete_write(target.part(rows), stamps[rows])
            if not copies.in_flight.any():
                del self.st_async_writes[copies]

    # Shared memory through the async proxy.

    def on_bulk_write_start(self, mbarrier: MbarrierState, copies: MbarrierCopies, target: SharedChunks) -> None:
        self._async_shadow(target.region).write(copies.pc, copies.operations, target.index, copies.threads)

    def on_bulk_read_start(
        self, pc: int, operations: Array, threads: Array, source: SharedChunks, used: Array | None
    ) -> None:
        shadow = self._async_shadow(source.region)
        if used is None or used.all():
            shadow.read(pc, operations, source.index, threads, BULK_READER)
        elif used.any():  # the other chunks go nowhere, so nothing need have written them
            rows, _ = np.nonzero(used)
            shadow.read(pc, operations[rows], source.index[used][:, None], threads[rows], BULK_READER)

    def on_wgmma_start(self, wgmma: WgmmaOperation) -> None:
        # Each warp reads only its own 16 rows of A, but all of B.
        self._read_operand(wgmma, wgmma.a, parts=WARPGROUP_WARPS)
        self._read_operand(wgmma, wgmma.b, parts=1)

    def _read_operand(self, wgmma: WgmmaOperation, operand: WgmmaOperand, parts: int) -> None:
        """The operand is cut into equal `parts`, which the four warps share out."""
        if operand.region is None:
            return
        threads = ((wgmma.warpgroups[:, None] + np.arange(parts)) * WARP).ravel()
        readers = (wgmma.warpgroups % self.clocks.geometry.warps // WARPGROUP_WARPS).repeat(parts)
        operations = wgmma.operations.repeat(parts)
        chunks = operand.chunks.reshape(len(threads), -1)
        shadow = self._async_shadow(operand.region)
        shadow.read(wgmma.pc, operations, chunks, threads, readers, WARPGROUP_WARPS // parts)
