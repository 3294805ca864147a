"""Mbarrier objects: their phases, the copies that complete on them, and the threads that wait on them."""

from collections.abc import Callable, Iterator

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.batch import Batch
from gpukit.sim.engine.records import MBARRIER_BYTES, MbarrierCopies, MbarrierState
from gpukit.sim.engine.regions import Region
from gpukit.sim.engine.threads import Threads

MAX_COUNT = 2**20 - 1  # of arrivals, and of bytes
# A try_wait that would fail suspends its thread, so that no spin loop starves a producer. It times out and returns
# false only when nothing else can run, for the sake of loops that give up. This many in a row is a deadlock.
_MAX_TIMEOUTS = 200


class MbarrierObject(MbarrierState):
    """The operations on one mbarrier. `blocks` gives, for each of `threads`, the block that holds it."""

    def __init__(self, batch: Batch, region: Region, offset: int) -> None:
        super().__init__(region, offset, batch.blocks)
        self.batch = batch
        self.waiters = np.zeros(batch.size, bool)  # the threads that are suspended on it
        # The copies in flight, oldest first. Each has a function that writes the data of some of its rows.
        self.copies: dict[MbarrierCopies, Callable[[Array], None]] = {}

    def initialize(self, threads: Array, blocks: Array, counts: Array) -> None:
        batch = self.batch
        wrong = threads[(counts < 1) | (counts > MAX_COUNT)]
        if len(wrong):
            batch.fault("trap", f"an mbarrier counts 1 to {MAX_COUNT} arrivals", "write", wrong)
        self.valid[blocks] = True
        self.phase[blocks] = 0
        self.expected[blocks] = counts
        self.pending[blocks] = counts
        self.tx_count[blocks] = 0
        batch.observer.on_mbarrier_init(batch.pc, self, threads, blocks)

    def check_use(self, threads: Array, blocks: Array) -> None:
        """Call this before any other use. It faults if the mbarrier has not been initialised."""
        batch = self.batch
        early = threads[~self.valid[blocks]]
        if len(early):
            batch.fault("uninitialized", "use of an mbarrier that has not been initialised", "wait", early)
        batch.observer.on_mbarrier_use(batch.pc, self, threads, blocks)

    def expect_tx(self, threads: Array, blocks: Array, amounts: Array) -> None:
        self.tx_count += self._sum_by_block(blocks, amounts)
        wrong = threads[np.abs(self.tx_count[blocks]) > MAX_COUNT]
        if len(wrong):
            self.batch.fault("trap", f"an mbarrier counts at most {MAX_COUNT} bytes", "arrive", wrong)

    def arrive(self, threads: Array, blocks: Array, counts: Array, relaxed: bool = False) -> None:
        self.pending -= self._sum_by_block(blocks, counts)
        self.batch.observer.on_mbarrier_arrive(self.batch.pc, self, threads, blocks, relaxed)

    def drop(self, blocks: Array, counts: Array) -> None:
        """Later phases expect this many fewer arrivals."""
        self.expected -= self._sum_by_block(blocks, counts)

    def _sum_by_block(self, blocks: Array, amounts: Array) -> Array:
        return np.bincount(blocks, np.broadcast_to(amounts, len(blocks)), self.batch.blocks).astype(np.int64)

    def complete_phases(self) -> Array:
        """Complete the phase wherever it needs no more arrivals or bytes. Returns a mask of those blocks."""
        batch = self.batch
        done: Array = self.valid & (self.pending <= 0) & (self.tx_count == 0) & (self.expected > 0)
        if not done.any():
            return done
        surplus_arrivals = -self.pending  # they count towards later phases, and may complete those too
        phases = done * (1 + surplus_arrivals // np.maximum(self.expected, 1))
        self.phase += phases
        self.pending += phases * self.expected
        batch.observer.on_mbarrier_phase_complete(self, done)
        batch.state(Mbarriers).timeouts = 0
        self.wake(done.repeat(batch.geometry.padded_threads))
        return done

    def suspend(self, mask: Array) -> None:
        self.waiters = self.waiters | mask
        self.batch.scheduler.wait(self.batch.pc, mask)

    def wake(self, among: Array) -> None:
        """The waiters in this mask try their wait again."""
        woken = self.waiters & among
        if woken.any():
            for threads in self.batch.scheduler.wake(woken, retry=True).values():
                self.waiters = self.waiters & ~threads.mask

    def complete_copies(self) -> None:
        """In blocks where a waiter lacks only bytes, complete the oldest copies until the phase is complete."""
        batch = self.batch
        wanted = self.waiters.reshape(batch.blocks, -1).any(axis=1) & (self.pending <= 0)
        for copies, write in self.copies.items():
            rows = np.flatnonzero(copies.in_flight & wanted[copies.blocks])
            if len(rows):
                write(rows)
                batch.memory.changes += 1
                copies.in_flight[rows] = False
                self.tx_count -= np.bincount(copies.blocks[rows], minlength=batch.blocks) * copies.size
                batch.observer.on_mbarrier_complete_tx(self, copies, rows)
                wanted &= ~self.complete_phases()
        self.copies = {copies: write for copies, write in self.copies.items() if copies.in_flight.any()}


class Mbarriers:
    """All the mbarriers of a batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.objects: dict[tuple[Region, int], MbarrierObject] = {}
        self.timed_out = np.zeros(batch.size, bool)  # threads whose next wait returns at once
        self.timeouts = 0  # since any phase completed
        batch.scheduler.on_stall.append(self._complete_copies)
        batch.scheduler.last_resorts.append(self._time_out)
        batch.scheduler.explanations.append(self._explain)

    def find(self, space: str, address: int, threads: Array) -> tuple[MbarrierObject, Array]:
        """The mbarrier at an address, and the block in which each thread finds it."""
        batch = self.batch
        region, offset, blocks = batch.memory.locate_shared(
            batch.pc, space, address, MBARRIER_BYTES, MBARRIER_BYTES, threads, "write"
        )
        if (region, offset) not in self.objects:
            self.objects[region, offset] = MbarrierObject(batch, region, offset)
        return self.objects[region, offset], blocks

    def at(
        self, space: str, addresses: Array, threads: Threads, must_be_valid: bool = True
    ) -> Iterator[tuple[MbarrierObject, Threads, Array]]:
        """Yields each mbarrier that a register names, the threads that name it, and the block where each finds it."""
        for address, users in threads.group_by(addresses):
            mbarrier, blocks = self.find(space, address, users.index)
            if must_be_valid:
                mbarrier.check_use(users.index, blocks)
            yield mbarrier, users, blocks

    def check_not_overwritten(self, region: Region, start: int, size: int, threads: Array, blocks: Array) -> None:
        """Fault if a copy to these bytes would cover a valid mbarrier."""
        for mbarrier in self.objects.values():
            if mbarrier.region is region and start <= mbarrier.offset < start + size:
                culprits = threads[mbarrier.valid[blocks]]
                if len(culprits):
                    self.batch.fault("out-of-bounds", f"a copy overwrites {mbarrier}", "write", culprits)

    def _complete_copies(self) -> None:
        for mbarrier in self.objects.values():
            if mbarrier.copies and mbarrier.waiters.any():
                mbarrier.complete_copies()

    def _time_out(self) -> None:
        awaited = [mbarrier for mbarrier in self.objects.values() if mbarrier.waiters.any()]
        if awaited and self.timeouts < _MAX_TIMEOUTS:
            if not self.batch.scheduler.polling:  # or else a polling loop may yet complete the phase
                self.timeouts += 1
            for mbarrier in awaited:
                self.timed_out |= mbarrier.waiters
                mbarrier.wake(mbarrier.waiters)

    def _explain(self) -> Iterator[str]:
        for mbarrier in self.objects.values():
            if mbarrier.waiters.any():
                block = int(np.argmax(mbarrier.waiters)) // self.batch.geometry.padded_threads
                if mbarrier.pending[block] > 0:
                    lack = f"lacks {mbarrier.pending[block]} of {mbarrier.expected[block]} arrivals"
                elif mbarrier.tx_count[block] > 0:
                    lack = f"lacks {mbarrier.tx_count[block]} bytes"
                else:
                    lack = f"got {-mbarrier.tx_count[block]} bytes more than it expected"
                yield f"phase {mbarrier.phase[block]} of {mbarrier} {lack}"
