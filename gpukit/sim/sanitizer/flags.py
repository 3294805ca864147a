"""Synchronisation through memory: flags, counters and locks.

An access is ordered before another by a chain of five: a releasing fence, a strong write of a flag, a strong read of
that flag, an acquiring fence, and any barriers between them. A release or an acquire is such a fence and access in one.

Flags share a few channels by their addresses. Two flags on one channel count as one, which can only hide a race.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.regions import Access, Region
from gpukit.sim.engine.threads import Threads
from gpukit.sim.sanitizer.clocks import FLAGS, STRONG, THREAD_MASK, TIME_SHIFT, VectorClocks, join_into

_CHANNELS = 13  # a prime, so that flags at any power of two apart differ
_REGION_STEP = 5  # channels between the first words of two regions
# A clock's extra entries hold, for each channel, the stamp of the latest strong read of it that happens before.
_SEEN = slice(-2 * _CHANNELS, -_CHANNELS)
_ACQUIRED = slice(-_CHANNELS, None)  # the same, if an acquire beyond the block has followed


class Flags(Observer):
    def __init__(self, clocks: VectorClocks, has_fences: bool) -> None:
        self.clocks = clocks
        self.geometry = clocks.geometry
        self.has_fences = has_fences
        # The parts of a clock with the times up to which a releasing fence follows: of any scope, and beyond the block.
        self.fenced_in_block = clocks.add_part() if has_fences else 0
        self.fenced_in_grid = clocks.add_part() if has_fences else 0
        clocks.extras = 2 * _CHANNELS
        clocks.on_split.append(self._widen)
        self.first_channels: dict[Region, int] = {}
        # By channel: the time up to which its writes have released each column's accesses.
        self.released_in_block: dict[int, Array] = {}  # for each block of the batch
        self.released_in_grid: dict[int, Array] = {}  # for each cluster of the grid
        self.relayed = np.zeros((_CHANNELS, _CHANNELS), np.int64)  # by channel: what its writers had seen of the others

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        self.first_block = first_block
        self.released_in_block = {}
        self.has_released = False

    def _widen(self, entries: Array) -> None:
        for tables in (self.released_in_block, self.released_in_grid):
            tables.update({channel: table[:, entries[: self.clocks.columns]] for channel, table in tables.items()})

    def on_fence(self, threads: Threads, scope: str, acquires: bool, releases: bool) -> None:
        clocks = self.clocks
        rows, blocks, _ = clocks.select(threads.bits)
        if acquires:
            self._acquire(rows, blocks, beyond_block=scope != "cta")
        if releases:
            self.has_released = True
            clocks.mark_fenced(rows, self.fenced_in_block)
            if scope != "cta":
                clocks.mark_fenced(rows, self.fenced_in_grid)

    def _acquire(self, rows: Array, blocks: Array, beyond_block: bool) -> None:
        """What the groups' own cluster has released enters their clocks. `orders` looks up the other clusters."""
        known = self.clocks.known
        seen = known[rows, _SEEN]
        sources = [(self.released_in_block, blocks)]
        if beyond_block:
            known[rows, _ACQUIRED] = seen
            sources.append((self.released_in_grid, self._clusters(blocks)))
        ordered = self.clocks.part(0)
        for tables, places in sources:
            for channel, table in tables.items():
                before_read = np.minimum(table[places], seen[:, channel, None] >> TIME_SHIFT)
                known[rows, ordered] = np.maximum(known[rows, ordered], before_read)

    def on_load(self, accesses: Sequence[Access]) -> None:
        if accesses[0].strong:
            for access in accesses:
                self._read(access)

    def on_store(self, accesses: Sequence[Access], values: Array) -> None:
        if accesses[0].strong and self.has_released:
            for access in accesses:
                self._write(access)

    def on_atomic(self, accesses: Sequence[Access], returns: bool) -> None:
        for access in accesses:
            if self.has_released:
                self._write(access)
            if returns:
                self._read(access)

    def _write(self, access: Access) -> None:
        clocks = self.clocks
        clocks.select_threads(access.threads)
        grid_clusters = math.prod(self.geometry.clusters)
        leaves_block = access.region.space == "global" or self.geometry.cluster_blocks > 1
        for channel, rows in self._rows_by_channel(access):
            released = clocks.released(rows)
            blocks = rows // clocks.groups.count
            targets = [(self.released_in_block, clocks.blocks, blocks, self.fenced_in_block)]
            if leaves_block:
                targets.append((self.released_in_grid, grid_clusters, self._clusters(blocks), self.fenced_in_grid))
            for tables, size, places, part in targets:
                # Lanes that fenced side by side, and have split since, know nothing of each other's fences.
                fenced = np.minimum(released[:, clocks.part(part)], released[:, clocks.part(0)])
                if channel not in tables:
                    tables[channel] = np.zeros((size, clocks.columns), np.int32)
                join_into(tables[channel], places, fenced)
            self.relayed[channel] = np.maximum(self.relayed[channel], released[:, _SEEN].max(axis=0))

    def _read(self, access: Access) -> None:
        clocks = self.clocks
        if self.has_fences:  # or else nothing can be acquired, and the lanes need not be told apart
            clocks.select_threads(access.threads)
        seen = clocks.known[:, _SEEN]
        if self.relayed.any():
            for channel, rows in self._rows_by_channel(access):
                seen[rows] = np.maximum(seen[rows], self.relayed[channel])
        stamps = access.threads + (clocks.now << TIME_SHIFT)
        seen[clocks.row_of[access.threads], self._channels(access)] = stamps

    def _channels(self, access: Access) -> Array:
        region = access.region
        first = self.first_channels.setdefault(region, len(self.first_channels) * _REGION_STEP)
        offsets = access.offsets % region.pitch if region.pitch else access.offsets
        channels: Array = (first + (offsets >> 2)) % _CHANNELS
        return channels

    def _rows_by_channel(self, access: Access) -> Iterator[tuple[int, Array]]:
        uses = np.zeros((_CHANNELS, len(self.clocks.known)), bool)
        uses[self._channels(access), self.clocks.row_of[access.threads]] = True
        for channel in np.flatnonzero(uses.any(axis=1)).tolist():
            yield channel, np.flatnonzero(uses[channel])

    def _clusters(self, blocks: Array) -> Array:
        clusters: Array = (self.first_block + blocks) // self.geometry.cluster_blocks
        return clusters

    def orders(self, stamps: Array, access: Access, by_warp: bool = False, needs_acquire: bool = True) -> Array:
        """Whether a flag orders each stamp before the thread of `access` in the same place, which acts now."""
        clocks = self.clocks
        rows = clocks.row_of[access.threads]
        known = clocks.table(by_warp)
        # A strong read needs no fence to follow the strong accesses to its own address, as when a counter is reset.
        own_read = known[:, _SEEN][rows, self._channels(access)]
        ordered: Array = (stamps & STRONG != 0) & (stamps & ~FLAGS <= own_read)

        reads = known[:, _ACQUIRED if needs_acquire else _SEEN]
        times = stamps >> TIME_SHIFT
        columns = clocks.column_of[stamps & THREAD_MASK]
        clusters = clocks.grid_clusters(stamps)
        sources = [(self.released_in_grid, clusters, np.True_)]
        if not needs_acquire:
            blocks = rows // clocks.groups.count
            sources.append((self.released_in_block, blocks, clusters == self._clusters(blocks)))
        for tables, places, applies in sources:
            for channel, table in tables.items():
                released = (clocks.by_warp(table) if by_warp else table)[places, columns]
                ordered |= applies & (times <= np.minimum(released, reads[rows, channel] >> TIME_SHIFT))
        return ordered
