"""Advances the vector clocks at the events that order accesses and have no rule of their own to check."""

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.threads import Threads
from gpukit.sim.sanitizer.clocks import VectorClocks
from gpukit.targets import WARP


class Ordering(Observer):
    def __init__(self, clocks: VectorClocks, uses_async_proxy: bool) -> None:
        self.clocks = clocks
        self.geometry = clocks.geometry
        if uses_async_proxy:
            clocks.proxy_part = clocks.add_part()

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        self.clocks.start_batch(first_block, blocks)

    def on_exit(self, threads: Threads, live_lanes: Array) -> None:
        self.clocks.running = (live_lanes != 0).reshape(-1, self.geometry.warps)

    def on_fence(self, threads: Threads, scope: str, acquires: bool, releases: bool) -> None:
        rows = self.clocks.select(threads.bits).rows
        if acquires:
            self.clocks.fence_acquire(rows)
        if releases:
            self.clocks.fence_release(rows)

    def on_proxy_fence(self, threads: Threads, space: str) -> None:
        if space != "global" and self.clocks.proxy_part:
            self.clocks.mark_fenced(self.clocks.select(threads.bits).rows, self.clocks.proxy_part)

    def on_warp_barrier(self, threads: Threads, members: Array) -> None:
        """One warp may hold several teams, each with its own mask. Each round takes one team of every warp."""
        left = threads.bits
        first_threads = np.arange(len(left)) * WARP
        while left.any():
            first_lanes = left & -left
            masks = members if len(members) == 1 else members[first_threads + np.bitwise_count(first_lanes - 1) % WARP]
            teams = (masks | first_lanes) * (left != 0)
            self.clocks.sync_lanes(teams)
            left = left & ~teams

    def on_block_barrier(self, threads: Threads) -> None:
        blocks: Array = np.any(threads.bits.reshape(-1, self.geometry.warps), axis=1)
        self.clocks.sync_blocks(blocks)
