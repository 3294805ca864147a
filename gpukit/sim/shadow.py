"""Finds races and reads of unwritten memory in one region.

Each cell remembers its last write, its last read, and a rival: the farthest other reader that the
last one is not ordered with. Reads wait in a log and are entered only when a write follows them.
"""

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.clocks import IN_FLIGHT, STRONG, THREAD_MASK, Clocks
from gpukit.sim.regions import Access, Region
from gpukit.sim.report import Report
from gpukit.sizes import ceil_div
from gpukit.targets import VECTOR_BYTES, WARP

_LOG_ACCESSES = 256
_LOG_THREADS = 1 << 21
_RELATIONS = {1: "two lanes of one warp", 2: "two warps of one block", 3: "two blocks"}


class Shadow:
    def __init__(self, region: Region, cell_bytes: int, clocks: Clocks, report: Report, reader_groups: int) -> None:
        """No write is narrower than a cell. Readers are remembered apart for each of `reader_groups`
        warps, which only kernels that synchronise part of a block need."""
        self.region, self.cell_bytes, self.clocks, self.report = region, cell_bytes, clocks, report
        self.is_shared = region.space == "shared"
        self.lead = region.base % VECTOR_BYTES
        self.cells = ceil_div(self.lead + len(region.data), VECTOR_BYTES) * (VECTOR_BYTES // cell_bytes)
        self.groups = reader_groups
        self.writes: Array | None = None
        self.reads: Array | None = None  # [last or rival, cell * group]
        self.newest_read = 0  # in `reads`
        self.log: list[tuple[Access, Array]] = []
        self.logged_threads = 0

    @property
    def floor(self) -> int:
        return self.clocks.horizon if self.is_shared else 0

    def _rows(self, table: Array, access: Access, groups: int = 1) -> tuple[Array, Array]:
        """The table with a row for each aligned access of this size, and the rows that `access` touches."""
        size = max(access.size, self.cell_bytes)
        offsets = access.offsets + self.lead if self.lead else access.offsets
        return table.reshape(-1, size // self.cell_bytes * groups), offsets >> (size.bit_length() - 1)

    def read(self, access: Access, stamps: Array) -> None:
        if self.writes is not None or self.region.defined is not True:
            rows, index = self._rows(self._writes(), access)
            written = rows.take(index, axis=0)
            if self.region.defined is not True:
                self._check_defined(access, stamps, written)
            self._check_order(access, stamps, written, "write", "read")
        if self.log and self.log[-1][1][0] <= self.floor:
            self.log, self.logged_threads = [], 0
        self.log.append((access, stamps))
        self.logged_threads += len(stamps)
        if len(self.log) > _LOG_ACCESSES or self.logged_threads > _LOG_THREADS:
            self._enter_reads(0, self.region.size)

    def write(self, access: Access, stamps: Array, values: Array | None, in_flight: bool = False) -> None:
        """Call before the data changes. Unordered stores of one value are harmless, and are let through."""
        rows, index = self._rows(self._writes(), access)
        written = rows.take(index, axis=0)
        if written.max() > self.floor:
            if values is not None and not in_flight:
                same = self.region.items(access.size)[access.index] == values
                written = np.where(same[:, None] & (written < IN_FLIGHT), 0, written)
            self._check_order(access, stamps, written, "write", "write")
        self._enter_reads(access.low, access.high)
        if self.reads is not None and self.newest_read > self.floor:
            for table in self.reads:
                readers, _ = self._rows(table, access, self.groups)
                self._check_order(access, stamps, readers.take(index, axis=0), "read", "write")
        marks = stamps | IN_FLIGHT if in_flight else stamps
        rows[index] = marks[:, None]
        winners = rows[:, 0][index]
        if values is not None and (winners != marks).any():  # several threads of this instruction share a cell
            differs = values != values[np.searchsorted(access.threads, winners & THREAD_MASK)]
            self._check_order(access, stamps, np.where(differs, winners & ~IN_FLIGHT, 0)[:, None], "write", "write")

    def land(self, access: Access, stamps: Array) -> None:
        """An asynchronous write, checked when it was issued, is now complete."""
        rows, index = self._rows(self._writes(), access)
        rows[index] = stamps[:, None]

    def defined_bytes(self) -> Array | bool:
        """What a later launch may read."""
        if self.writes is None or self.region.defined is True:
            return self.region.defined
        written = (self.writes != 0).repeat(self.cell_bytes)[self.lead :][: self.region.size]
        return True if written.all() else written | self.region.defined

    def _writes(self) -> Array:
        if self.writes is None:
            self.writes = np.zeros(self.cells, np.int64)
        return self.writes

    def _enter_reads(self, low: int, high: int) -> None:
        """Move the logged reads that overlap this range into the tables."""
        recent = [(access, stamps) for access, stamps in self.log if stamps[0] > self.floor]
        self.log = []
        for access, stamps in recent:
            if access.low < high and low < access.high:
                self._enter(access, stamps)
            else:
                self.log.append((access, stamps))
        self.logged_threads = sum(len(stamps) for _, stamps in self.log)

    def _enter(self, access: Access, stamps: Array) -> None:
        if self.reads is None:
            self.reads = np.zeros((2, self.cells * self.groups), np.int64)
        last, rival = self.reads
        rows, index = self._rows(last, access)
        width = rows.shape[1]
        cells, stamps = (index[:, None] * width + np.arange(width)).ravel(), stamps.repeat(width)
        if self.groups > 1:
            cells = cells * self.groups + (stamps & THREAD_MASK) // WARP % self.groups
        before = last[cells]
        last[cells] = np.maximum(before, stamps)  # the log is not entered strictly in order
        newest = last[cells]
        self.newest_read = max(self.newest_read, int(stamps[0]))
        for others in (before, stamps):
            at = np.flatnonzero((others > self.floor) & (others != newest))
            if len(at):
                self._challenge(rival, cells[at], others[at], newest[at])

    def _challenge(self, rival: Array, cells: Array, others: Array, newest: Array) -> None:
        threads = newest & THREAD_MASK
        holder = rival[cells]
        distance = self.clocks.distance(others, threads)
        held = self.clocks.distance(np.where(holder > self.floor, holder, 0), threads)
        # A read that is ordered only by now may still race with a third thread, so it fills a free place.
        wins = (distance >= held) & (
            (others & THREAD_MASK != threads) | (others & STRONG == 0) & (newest & STRONG != 0)
        )
        for level in range(4):  # nearest first: of several for one cell, the last assigned stays
            chosen = wins & (distance == level)
            rival[cells[chosen]] = others[chosen]

    def _check_defined(self, access: Access, stamps: Array, written: Array) -> None:
        since = self.clocks.batch_floor if self.is_shared else 0
        if written.min() > since:
            return
        missing = written <= since
        if not isinstance(defined := self.region.defined, bool):
            earlier = defined[access.offsets[:, None] + np.arange(access.size)]
            missing &= ~earlier.reshape(*missing.shape, -1).all(axis=2)
        if len(readers := np.flatnonzero(missing.any(axis=1))):
            first = int(readers[0])
            message = f"read of {self.region.space} memory that nothing has written"
            witness = self.clocks.witness("read", int(stamps[first]))
            self.report.add(
                "uninitialized", message, [witness], len(readers), self.region.name, access.offset_of(first)
            )

    def _check_order(self, access: Access, stamps: Array, earlier: Array, first: str, second: str) -> None:
        """Report the stamps in `earlier`, a row for each thread, that do not happen before `access`."""
        if earlier.max() <= self.floor:
            return
        suspect = earlier > self.floor
        suspect[:, 1:] &= earlier[:, 1:] != earlier[:, :-1]
        if access.strong:
            suspect &= earlier & STRONG == 0
        position = np.nonzero(suspect)[0]
        others = earlier[suspect]
        distance = self.clocks.distance(others, access.threads[position])
        racing = np.flatnonzero(distance)
        if not len(racing):
            return
        worst = racing[np.argmax(distance[racing])]
        other, at = int(others[worst]), int(position[worst])
        if other >= IN_FLIGHT:
            message = f"{second} of shared memory while an asynchronous copy into it is in flight"
        else:
            relation = _RELATIONS[int(distance[worst])]
            message = f"{first} and {second} of {self.region.space} memory by {relation}, with nothing ordering them"
        witnesses = self.clocks.witness(first, other), self.clocks.witness(second, int(stamps[at]))
        count = len(np.unique(position[racing]))
        self.report.add("race", message, witnesses, count, self.region.name, access.offset_of(at))
