"""Happens-before, by a vector clock for each warp.

Time is the number of memory accesses simulated so far. An access is remembered as a stamp, one
integer that holds its time and its thread, so later stamps are larger and 0 means "never".
"""

import bisect

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.report import Witness
from gpukit.sim.threads import Geometry
from gpukit.targets import WARP

THREAD_MASK = (1 << 20) - 1
STRONG = 1 << 20
TIME_SHIFT = 21
IN_FLIGHT = 1 << 62  # later than any time, so ordered before nothing


class Clocks:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.pcs = [0]  # the instruction at each time
        self.batch_times: list[int] = []
        self.batch_blocks: list[int] = []
        # For each fenced warp of the grid, the time up to which other blocks may see its accesses.
        self.published: dict[int, int] = {}
        self.start_batch(0, 0)

    @property
    def now(self) -> int:
        return len(self.pcs) - 1

    def _stamp_after(self, time: int) -> int:
        return (time + 1 << TIME_SHIFT) - 1

    def start_batch(self, first_block: int, blocks: int) -> None:
        warps = self.geometry.warps
        self.batch_times.append(self.now)
        self.batch_blocks.append(first_block)
        # known[b, w, v]: all that warp v did up to this time happens before what warp w does next.
        # One more column holds the stamp of the last strong read that w has made or has synchronised with.
        self.known = np.zeros((blocks, warps, warps + 1), np.int64)
        self.published_in_block = np.zeros((blocks, warps), np.int64)
        self.fenced = np.zeros((2, blocks, warps), np.int64)  # within and beyond the block, but not yet published
        self.block_horizons = np.full(blocks, self.now)
        self.batch_floor = self.horizon = self._stamp_after(self.now)  # stamps up to `horizon` race with nothing

    def stamps(self, pc: int, threads: Array, strong: bool) -> Array:
        self.pcs.append(pc)
        return threads + (self.now << TIME_SHIFT | STRONG * strong)

    def release(self, warps: Array) -> Array:
        """What these warps ([block, warp]) have done or know of, as one vector per block."""
        vector: Array = np.where(warps[:, :, None], self.known, 0).max(axis=1)
        vector[:, :-1][warps] = self.now
        return vector

    def acquire(self, warps: Array, vector: Array) -> None:
        np.maximum(self.known, np.where(warps[:, :, None], vector[:, None, :], 0), out=self.known)

    def sync_blocks(self, blocks: Array, running: Array) -> None:
        """Every thread of these blocks has met at a barrier."""
        self.known[blocks, :, :-1] = self.now
        self.known[blocks, :, -1] = self.known[blocks, :, -1].max(axis=1, keepdims=True)
        self.block_horizons[blocks] = self.now
        self.horizon = self._stamp_after(int(self.block_horizons[running].min()))

    def sync_lanes(self, warps: Array) -> None:
        block, warp = np.nonzero(warps)
        self.known[block, warp, warp] = self.now

    def fence(self, warps: Array, beyond_block: bool) -> None:
        scopes = self.fenced[: 1 + beyond_block]
        np.maximum(scopes, self.release(warps)[:, :-1], out=scopes)

    def signal(self, threads: Array) -> None:
        """A strong write publishes what its block has fenced."""
        if not self.fenced.any():
            return
        blocks = np.unique(threads // self.geometry.padded)
        (near, far), self.fenced[:, blocks] = self.fenced[:, blocks], 0
        self.published_in_block[blocks] = np.maximum(self.published_in_block[blocks], near)
        warps = (self.batch_blocks[-1] + blocks)[:, None] * self.geometry.warps + np.arange(self.geometry.warps)
        for warp, time in zip(warps[far > 0].tolist(), far[far > 0].tolist(), strict=True):
            self.published[warp] = max(time, self.published.get(warp, 0))

    def observe(self, threads: Array) -> None:
        """A strong read sees every earlier strong access and all that is published: its address is not tracked."""
        last_reads = self.known.reshape(-1, self.geometry.warps + 1)[:, -1]
        last_reads[threads // WARP] = threads + (self.now << TIME_SHIFT | STRONG)

    def distance(self, stamps: Array, threads: Array) -> Array:
        """0 where a stamp happens before its thread's present. Otherwise how far apart the two threads
        are: 1 in one warp, 2 in one block, 3 in different blocks."""
        warps = self.geometry.warps
        time, other = stamps >> TIME_SHIFT, stamps & THREAD_MASK
        warp, other_warp = threads // WARP, other // WARP
        in_batch = stamps > self.batch_floor
        in_block = in_batch & (warp // warps == other_warp // warps)
        known = self.known.reshape(-1, warps + 1)
        ordered = (stamps == 0) | in_block & (
            (time <= known[warp, other_warp % warps]) | ((other == threads) & (stamps < IN_FLIGHT))
        )
        last_read = known[warp, -1]
        ordered |= (stamps & STRONG != 0) & (stamps <= last_read)
        if (observed := ~ordered & (last_read >> TIME_SHIFT > time)).any():
            ordered |= observed & in_block & (time <= self.published_in_block[warp // warps, other_warp % warps])
            far = np.flatnonzero(observed & ~in_block)
            batches = np.searchsorted(self.batch_times, time[far]) - 1
            writers, inverse = np.unique(
                np.take(self.batch_blocks, batches) * warps + other_warp[far], return_inverse=True
            )
            ordered[far] = time[far] <= np.array([self.published.get(w, 0) for w in writers.tolist()], int)[inverse]
        return np.where(ordered, 0, np.where(in_block, 1 + (warp != other_warp), 3))

    def witness(self, action: str, stamp: int) -> Witness:
        time = (stamp & ~IN_FLIGHT) >> TIME_SHIFT
        batch = bisect.bisect_left(self.batch_times, time) - 1
        return Witness(action, self.batch_blocks[batch], stamp & THREAD_MASK, self.pcs[time])
