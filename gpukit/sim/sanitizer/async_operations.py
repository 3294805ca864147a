"""Which threads know that each asynchronous operation on shared memory is complete.

An operation happens before the threads that have waited for it, and before whatever those happen before.
One that may still be in flight when its block exits is a race.
"""

from collections.abc import Sequence

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog, Witness
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.records import MbarrierCopies, MbarrierState, SharedChunks, WgmmaOperation
from gpukit.sim.engine.regions import Access
from gpukit.sim.engine.threads import WARPGROUP_WARPS
from gpukit.sim.sanitizer.clocks import VectorClocks
from gpukit.targets import WARP

_NEVER = np.iinfo(np.int32).max
_FIRST_ROWS = 64  # the tables double as they fill
# The columns of `facts`.
_PC, _THREAD, _BLOCK, _WRITES = range(4)


class AsyncOperations(Observer):
    """Its tables have a row for each operation of the batch, by number. Row 0 is unused."""

    def __init__(self, program: Program, clocks: VectorClocks, log: FindingLog) -> None:
        self.program = program
        self.clocks = clocks
        self.log = log
        self.geometry = clocks.geometry
        clocks.on_split.append(self._widen)

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        self.rows = 1
        self.facts = np.zeros((_FIRST_ROWS, 4), np.int32)
        self.wait_times = np.full((_FIRST_ROWS, self.clocks.columns), _NEVER, np.int32)  # each column's first

    def _widen(self, entries: Array) -> None:
        self.wait_times = self.wait_times.take(entries[: self.clocks.columns], axis=1)

    def on_st_async_start(self, mbarrier: MbarrierState, copies: MbarrierCopies, target: Access, values: Array) -> None:
        self._start(copies.operations, copies.pc, copies.threads, copies.blocks, writes=True)

    def on_bulk_write_start(self, mbarrier: MbarrierState, copies: MbarrierCopies, target: SharedChunks) -> None:
        self._start(copies.operations, copies.pc, copies.threads, copies.blocks, writes=True)

    def on_bulk_read_start(
        self, pc: int, operations: Array, threads: Array, source: SharedChunks, used: Array | None
    ) -> None:
        self._start(operations, pc, threads, source.blocks, writes=False)

    def on_wgmma_start(self, wgmma: WgmmaOperation) -> None:
        blocks = wgmma.warpgroups // self.geometry.warps
        self._start(wgmma.operations, wgmma.pc, wgmma.warpgroups * WARP, blocks, writes=False)

    def _start(self, operations: Array, pc: int, threads: Array, blocks: Array, writes: bool) -> None:
        """`operations` are consecutive numbers. Each uses the shared memory of one of `blocks`."""
        first = int(operations[0])
        self.rows = first + len(operations)
        if self.rows > len(self.facts):
            padding = (0, self.rows), (0, 0)
            self.facts = np.pad(self.facts, padding)
            self.wait_times = np.pad(self.wait_times, padding, constant_values=_NEVER)
        facts = self.facts[first : self.rows].T
        facts[_PC] = pc
        facts[_THREAD] = threads
        facts[_BLOCK] = blocks
        facts[_WRITES] = writes

    def on_bulk_read_complete(self, operations: Array, threads: Array) -> None:
        self.clocks.select_threads(threads)
        self.waited(operations, self.clocks.column_of[threads])

    def on_wgmma_complete(self, complete: Sequence[WgmmaOperation], pending: Sequence[WgmmaOperation]) -> None:
        # Kernels free a stage with one arrival for a whole warpgroup, so each warp's wait covers the reads of all four.
        groups = self.clocks.groups
        operations = np.concatenate([wgmma.operations for wgmma in complete])
        blocks, firsts = np.divmod(np.concatenate([wgmma.warpgroups for wgmma in complete]), self.geometry.warps)
        which, members = np.nonzero(firsts[:, None] // WARPGROUP_WARPS == groups.warps // WARPGROUP_WARPS)
        self.waited(operations[which], blocks[which] * groups.count % self.clocks.columns + members)

    def waited(self, operations: Array, columns: Array) -> None:
        """The group in each of `columns` has waited for its one of `operations`."""
        self.wait_times[operations, columns] = np.minimum(self.wait_times[operations, columns], self.clocks.tick())

    def happen_before(self, operations: Array, threads: Array, by_warp: bool = False) -> Array:
        """Whether each operation happens before what its thread does now."""
        clocks = self.clocks
        ordered: Array = self.wait_times[operations, clocks.column_of[threads]] != _NEVER
        others = (~ordered).nonzero()[0]  # have not waited themselves, but may be ordered after a group that has
        if len(others):
            known = clocks.table(by_warp)[clocks.row_of[threads[others]], : clocks.columns]
            ordered[others] = (self.wait_times[operations[others]] <= known).any(axis=1)
        return ordered

    def name(self, operation: int) -> str:
        """What a message calls it."""
        op = self.program.ops[self.facts[operation, _PC]]
        return "a wgmma" if op.fragments else "an asynchronous copy"

    def witness(self, operation: int) -> Witness:
        facts = self.facts[operation].tolist()
        return self.log.witness("write" if facts[_WRITES] else "read", facts[_THREAD], facts[_PC])

    def on_cp_async_abandon(self, target: Access) -> None:
        witness = self.log.witness("write", target.threads[0], target.pc)
        message = "an asynchronous copy is still in flight when its block exits"
        self.log.add("race", message, [witness], len(target.threads), target.region.name, target.offset_of(0))

    def on_batch_end(self) -> None:
        if self.rows == 1:
            return
        operations = np.arange(1, self.rows)
        known_at_exit = self.clocks.at_exit()[self.facts[operations, _BLOCK]]
        late = operations[~(self.wait_times[operations] <= known_at_exit).any(axis=1)]
        _, firsts, counts = np.unique(self.facts[late, _PC], return_index=True, return_counts=True)
        for operation, count in zip(late[firsts].tolist(), counts.tolist(), strict=True):
            message = f"{self.name(operation)} may still be in flight when the block whose memory it uses exits"
            self.log.add("race", message, [self.witness(operation)], count)
