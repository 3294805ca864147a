"""Finds global memory that a kernel writes, and then hands to a bulk copy with no proxy fence between.

The copy engine reads both its data and its tensor map by paths of its own, which ordinary fences do not reach.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpukit.dtypes import Array
from gpukit.findings import Severity
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog
from gpukit.sim.engine.regions import Access
from gpukit.sim.engine.threads import Threads
from gpukit.sim.sanitizer.clocks import IN_FLIGHT, TIME_SHIFT
from gpukit.sim.sanitizer.memory_check import Shadows


class GlobalProxyCheck(Observer):
    def __init__(self, shadows: Shadows, log: FindingLog) -> None:
        self.shadows = shadows
        self.clocks = shadows.clocks
        self.log = log
        self.last_fence = 0  # the time of any thread's last fence.proxy.async that covers global memory

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        self.map_fences: dict[tuple[int, int], int] = {}  # the time of the last, by block and the map's address

    def on_proxy_fence(self, threads: Threads, space: str) -> None:
        if not space.startswith("shared"):
            self.last_fence = self.clocks.now

    def on_copy_source_read(self, accesses: Sequence[Access]) -> None:
        ops = self.log.program.ops
        for access in accesses:
            if ops[access.pc].uses_async_proxy and (written := self._last_writes(access)) is not None:
                for time in np.unique(written[written >> TIME_SHIFT > self.last_fence] >> TIME_SHIFT).tolist():
                    if not ops[self.clocks.pcs[time]].uses_async_proxy:
                        message = "a bulk copy reads global memory with no fence.proxy.async after the ordinary write"
                        self._report(access, np.where(written >> TIME_SHIFT == time, written, 0), message, "warning")

    def on_tensor_map_fence(self, threads: Threads, addresses: Array) -> None:
        blocks = threads.index // self.clocks.geometry.padded_threads
        self.map_fences |= dict.fromkeys(zip(blocks.tolist(), addresses.tolist(), strict=True), self.clocks.now)

    def on_tensor_map_read(self, whole_map: Access, threads: Threads) -> None:
        written = self._last_writes(whole_map)
        if written is None:
            return
        stamp = int(written.max())
        address = whole_map.region.base + whole_map.low
        for thread in threads.index.tolist():
            if self.map_fences.get((thread // self.clocks.geometry.padded_threads, address), 0) < stamp >> TIME_SHIFT:
                message = "use of a changed tensor map with no acquiring fence.proxy.tensormap in this block since"
                self._report(replace(whole_map, threads=np.array([thread])), np.array([stamp]), message, "error")

    def _last_writes(self, access: Access) -> Array | None:
        """For each thread, the stamp of this launch's latest write to its bytes. None if there is none at all."""
        shadow = self.shadows.get(access.region)
        if shadow is None or shadow.writes is None:
            return None
        latest: Array = shadow.last_writes(access).max(axis=1) & ~IN_FLIGHT
        return latest

    def _report(self, access: Access, written: Array, message: str, severity: Severity) -> None:
        first = int(np.argmax(written))
        write = self.clocks.witness("write", int(written[first]))
        read = self.log.witness("read", access.threads[first], access.pc)
        count = len(np.unique(access.threads[written != 0]))
        self.log.add("race", message, [write, read], count, access.region.name, access.offset_of(first), None, severity)
