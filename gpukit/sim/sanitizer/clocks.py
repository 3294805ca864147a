"""The happens-before order: a vector clock for each group of lanes, with an entry for each group of its cluster.

Time advances by one for each access that the sanitizer records. An access is remembered as a stamp: one integer
that holds its time and its thread. So later stamps are larger, and 0 means "never".

A group's number in the batch is its row, and its number in its cluster is its column. `rows` are ascending.
A question asked `by_warp` counts what one lane synchronises for all 32, as GPUs do while a warp stays converged.
"""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.finding_log import Witness
from gpukit.sim.engine.threads import Geometry, lane_bits
from gpukit.sim.sanitizer.lane_groups import LaneGroups
from gpukit.targets import WARP

# The fields of a stamp.
THREAD_MASK = (1 << 24) - 1
STRONG = 1 << 24
VOLATILE = 1 << 25  # a volatile access to data, and not the polling of a flag
BLOCK_SCOPE = 1 << 26  # an atomic with .cta
FLAGS = STRONG | VOLATILE | BLOCK_SCOPE
TIME_SHIFT = 27
IN_FLIGHT = 1 << 62  # later than any time, so it happens before nothing

# What `distance` gives.
ORDERED = 0
SAME_WARP = 1
SAME_BLOCK = 2
OTHER_BLOCK = 3

_MAX_ENTRIES = 2**21  # in all the clocks of a batch. Groups split no further, which can only hide a race
_MAX_SELECTIONS = 512


def _last_stamp_at(time: int) -> int:
    return (time + 1 << TIME_SHIFT) - 1


class Selection(NamedTuple):
    """Some groups of the batch."""

    rows: Array
    blocks: Array  # of each row
    columns: Array


def join_into(table: Array, targets: Array, clocks: Array) -> None:
    """Join each of `clocks` into its row of `table`. It is `np.maximum.at`, which is slow for whole rows."""
    if len(targets) > 1 and not (targets[1:] > targets[:-1]).all():
        order = targets.argsort(kind="stable")
        targets = targets[order]
        starts = _run_starts(targets)
        clocks = np.maximum.reduceat(clocks[order], starts)
        targets = targets[starts]
    table[targets] = np.maximum(table[targets], clocks)


def _run_starts(values: Array) -> Array:
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start.nonzero()[0]


class VectorClocks:
    """A clock has one or more parts, each with a time for every column, and then some extra entries.

    Part 0 has the time up to which that group's accesses happen before the owner's next. The checks add the other
    parts and entries before the launch. Whatever synchronises passes them all on.
    """

    def __init__(self, geometry: Geometry, splits_warps: bool) -> None:
        self.geometry = geometry
        self.splits_warps = splits_warps
        self.groups = LaneGroups(geometry)
        self.parts = 1
        self.extras = 0
        self.proxy_part = 0  # if it is not 0: the time up to which a proxy fence also lies between the two
        self.columns = geometry.cluster_warps
        # Whoever keeps clocks adds a function here. It is given the old place of each entry of a clock, after a split.
        self.on_split: list[Callable[[Array], None]] = []
        self.pcs = [0]  # the instruction at each time
        self.batch_times: list[int] = []  # when each batch started
        self.batch_first_blocks: list[int] = []
        self.most_blocks = 0  # in a batch

    def add_part(self) -> int:
        self.parts += 1
        return self.parts - 1

    def part(self, number: int) -> slice:
        return slice(number * self.columns, (number + 1) * self.columns)

    def new_clocks(self, count: int) -> Array:
        """The extra entries hold stamps, which need 64 bits."""
        return np.zeros((count, self.parts * self.columns + self.extras), np.int64 if self.extras else np.int32)

    def start_batch(self, first_block: int, blocks: int) -> None:
        self.blocks = blocks
        self.batch_times.append(self.now)
        self.batch_first_blocks.append(first_block)
        self.running = np.ones((blocks, self.geometry.warps), bool)  # warps that have not exited
        self._selections: dict[bytes, Selection] = {}
        if blocks > self.most_blocks:
            self.most_blocks = blocks
            self._number_threads()

        rows = blocks * self.groups.count
        self.known = self.new_clocks(rows)  # each group's clock
        self.released_at_fence = self.new_clocks(rows)  # all that a relaxed arrival releases
        self.seen_relaxed = self.new_clocks(rows)  # by relaxed waits; the next fence acquires it

        self.batch_floor = _last_stamp_at(self.now)  # stamps up to this are from earlier batches
        self.ordered_stamp = self.tick() << TIME_SHIFT  # stands for a write of this batch that races with nothing
        self.last_block_barriers = np.full(blocks, self.now)
        self.shared_floor = _last_stamp_at(self.now)  # in shared memory, stamps up to this race with nothing

    # Time.

    @property
    def now(self) -> int:
        return len(self.pcs) - 1

    def tick(self, pc: int = 0) -> int:
        """Advance the time, and return it. A time that no finding can name needs no pc."""
        self.pcs.append(pc)
        return len(self.pcs) - 1

    def stamps(self, pc: int, threads: Array, flags: int = 0) -> Array:
        """A new stamp for each thread."""
        return threads + (self.tick(pc) << TIME_SHIFT | flags)

    def witness(self, action: str, stamp: int) -> Witness:
        """The thread and the instruction that made a stamp."""
        time = (stamp & ~IN_FLIGHT) >> TIME_SHIFT
        batch = bisect.bisect_left(self.batch_times, time) - 1
        return Witness(action, self.batch_first_blocks[batch], stamp & THREAD_MASK, self.pcs[time])

    # Groups.

    def select(self, bits: Array) -> Selection:
        """The groups of these lanes, once they have been split from all others. `bits` has a mask for each warp.

        A split replaces every array of clocks, so select first, and only then look at any.
        """
        key = bits.tobytes()
        if key not in self._selections:
            self._split(bits)
            if len(self._selections) >= _MAX_SELECTIONS:
                self._selections = {}
            rows = np.flatnonzero(self.groups.hits(bits))
            self._selections[key] = Selection(rows, rows // self.groups.count, rows % self.columns)
        return self._selections[key]

    def select_threads(self, threads: Array) -> Selection:
        mask = np.zeros(self.blocks * self.geometry.padded_threads, bool)
        mask[threads] = True
        return self.select(lane_bits(mask))

    def select_warps(self, warps: Array) -> Selection:
        """Whole warps, with their lanes that have exited. `warps` is a mask."""
        return self.select(warps.ravel() * np.uint32(0xFFFF_FFFF))

    def _split(self, bits: Array) -> None:
        ranks = self.geometry.cluster_blocks
        limit = math.isqrt(_MAX_ENTRIES // (self.most_blocks * ranks * self.parts)) if self.splits_warps else 0
        count = self.groups.count
        parents = self.groups.split(bits, limit)
        if parents is None:
            return
        rows = (np.arange(self.blocks)[:, None] * count + parents).ravel()
        columns = (np.arange(self.parts * ranks)[:, None] * count + parents).ravel()
        entries = np.append(columns, self.parts * self.columns + np.arange(self.extras))
        self.columns = ranks * self.groups.count
        self.known = self.known[rows].take(entries, axis=1)
        self.released_at_fence = self.released_at_fence[rows].take(entries, axis=1)
        self.seen_relaxed = self.seen_relaxed[rows].take(entries, axis=1)
        self._selections = {}
        self._number_threads()
        for widen in self.on_split:
            widen(entries)

    def _number_threads(self) -> None:
        first_rows = np.arange(self.most_blocks) * self.groups.count
        self.row_of = (first_rows[:, None] + self.groups.of_thread).ravel()
        self.column_of = self.row_of % self.columns

    def by_warp(self, clocks: Array) -> Array:
        """The same clocks, or parts of them, where each group's time is the latest of any in its warp."""
        groups = self.groups
        if groups.count == groups.block_warps:
            return clocks
        times = min(clocks.shape[1], self.parts * self.columns)
        latest = groups.max_by_warp(clocks[:, :times].reshape(len(clocks), -1, groups.count), axis=2)
        return np.hstack([latest[:, :, groups.warps].reshape(len(clocks), -1), clocks[:, times:]])

    def table(self, by_warp: bool) -> Array:
        """The clock of each row."""
        groups = self.groups
        if not by_warp or groups.count == groups.block_warps:
            return self.known
        of_warps = groups.max_by_warp(self.known.reshape(self.blocks, groups.count, -1), axis=1)
        of_warps = self.by_warp(of_warps.reshape(self.blocks * groups.block_warps, -1))
        return of_warps.reshape(self.blocks, groups.block_warps, -1)[:, groups.warps].reshape(self.known.shape)

    # Synchronisation.

    def released(self, rows: Array, relaxed: bool = False) -> Array:
        """For each of these groups, a clock of all that it has done or knows of. If `relaxed`, up to its last fence."""
        if relaxed:
            return self.released_at_fence.take(rows, axis=0)
        clocks = self.known.take(rows, axis=0)
        clocks[np.arange(len(rows)), rows % self.columns] = self.now
        return clocks

    def acquire(self, rows: Array, clocks: Array, relaxed: bool = False) -> None:
        """Join a clock into that of each of these groups. If `relaxed`, that waits for their next fence."""
        known = self.seen_relaxed if relaxed else self.known
        known[rows] = np.maximum(known.take(rows, axis=0), clocks)

    def sync_blocks(self, blocks: Array) -> None:
        """Every thread of a mask of blocks has met at a barrier."""
        count = self.groups.count
        known = self.known.reshape(self.blocks, count, -1)
        numbers = blocks.nonzero()[0]
        met = known[numbers].max(axis=1)
        own_columns = (numbers * count % self.columns)[:, None] + np.arange(count)
        met[np.arange(len(met))[:, None], own_columns] = self.now
        known[numbers] = met[:, None]
        if self.geometry.cluster_blocks == 1:  # or else other blocks may yet touch its shared memory
            self.last_block_barriers[blocks] = self.now
            running_blocks = self.running.any(axis=1) | blocks
            self.shared_floor = _last_stamp_at(int(self.last_block_barriers[running_blocks].min()))

    def sync_lanes(self, bits: Array) -> None:
        """The lanes in each warp's mask have met."""
        rows, blocks, columns = self.select(bits)
        groups = self.groups
        if groups.count == groups.block_warps:
            self.known[rows, columns] = self.now
            return
        warps = blocks * groups.block_warps + groups.warps[rows % groups.count]
        met = self.new_clocks(len(bits))
        join_into(met, warps, self.released(rows))
        self.known[rows] = met[warps]

    def fence_release(self, rows: Array) -> None:
        self.released_at_fence[rows] = self.released(rows)

    def fence_acquire(self, rows: Array) -> None:
        self.acquire(rows, self.seen_relaxed[rows])

    def mark_fenced(self, rows: Array, part: int) -> None:
        """Note in a part of their clocks that all that these groups have done or know of is behind a fence."""
        self.known[rows, self.part(part)] = self.released(rows)[:, : self.columns]

    # Questions. Most pair an earlier stamp with the thread that acts now.

    def at_exit(self) -> Array:
        """[block, column], at the end of a batch: what happens before the block's last warp exits, by warp."""
        count = self.groups.count
        released = self.released(np.arange(self.blocks * count))[:, : self.columns]
        return self.by_warp(released.reshape(self.blocks, count, -1).max(axis=1))

    def has_proxy_fence(self, stamps: Array, threads: Array, by_warp: bool = False) -> Array:
        """Whether a proxy fence lies between the two. The stamps must be of the threads' own cluster."""
        entries = self.proxy_part * self.columns + self.column_of[stamps & THREAD_MASK]
        fenced: Array = self.table(by_warp)[self.row_of[threads], entries]
        return stamps >> TIME_SHIFT <= fenced

    def distance(self, stamps: Array, threads: Array, by_warp: bool = False) -> Array:
        """ORDERED where the stamp happens before. Otherwise it says how far apart the two threads are."""
        other = stamps & THREAD_MASK
        rows = self.row_of[threads]
        other_rows = self.row_of[other]
        in_batch = stamps > self.batch_floor
        in_cluster = in_batch & (rows // self.columns == other_rows // self.columns)
        by_clock = stamps >> TIME_SHIFT <= self.table(by_warp)[rows, self.column_of[other]]
        by_program_order = (other == threads) & (stamps < IN_FLIGHT)
        ordered = (stamps == 0) | in_cluster & (by_clock | by_program_order)
        if ordered.all():
            return np.zeros(ordered.shape, np.int8)
        in_block = in_batch & (rows // self.groups.count == other_rows // self.groups.count)
        within_block = np.where(threads // WARP == other // WARP, SAME_WARP, SAME_BLOCK)
        return np.where(ordered, ORDERED, np.where(in_block, within_block, OTHER_BLOCK))

    def distance_between(self, stamps: Array, later: Array) -> Array:
        """`distance` from each stamp to the thread that made the `later` one.

        If that thread ran in an earlier batch, its clocks are gone, and the answer is OTHER_BLOCK.
        """
        in_batch = later > self.batch_floor
        threads = np.where(in_batch, later & THREAD_MASK, 0)
        return np.where(in_batch | (stamps == 0), self.distance(stamps, threads), OTHER_BLOCK)

    def grid_clusters(self, stamps: Array) -> Array:
        """The number in the grid of the cluster that made each stamp, in any batch."""
        batches = np.searchsorted(self.batch_times, (stamps & ~IN_FLIGHT) >> TIME_SHIFT) - 1
        blocks = np.take(self.batch_first_blocks, batches) + (stamps & THREAD_MASK) // self.geometry.padded_threads
        clusters: Array = blocks // self.geometry.cluster_blocks
        return clusters
