"""What the cluster barrier orders, and accesses to the shared memory of a block that may not be running."""

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog
from gpukit.sim.engine.threads import Threads
from gpukit.sim.sanitizer.clocks import TIME_SHIFT, Selection, VectorClocks, join_into
from gpukit.targets import WARP


class ClusterCheck(Observer):
    def __init__(self, clocks: VectorClocks, log: FindingLog) -> None:
        self.clocks = clocks
        self.log = log
        self.geometry = clocks.geometry
        clocks.on_split.append(self._widen)

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        clusters = blocks // self.geometry.cluster_blocks
        self.arrived = self.clocks.new_clocks(clusters)  # the clocks of all arrivals so far
        self.released = self.clocks.new_clocks(clusters)  # those up to the last complete phase
        self.has_waited = np.zeros(blocks, bool)  # then the other blocks of its cluster have started
        # [block, warp of its cluster]: the stamp of that warp's last access to the block's memory.
        self.remote_accesses = np.zeros((blocks, self.geometry.cluster_warps), np.int64)

    def _widen(self, entries: Array) -> None:
        self.arrived = self.arrived[:, entries]
        self.released = self.released[:, entries]

    def on_cluster_arrive(self, threads: Threads, relaxed: bool) -> None:
        self._arrive(self.clocks.select_warps(threads.bits != 0), relaxed)

    def on_cluster_complete(self, clusters: Array) -> None:
        exited = ~self.clocks.running.ravel() & clusters.repeat(self.geometry.cluster_warps)
        if exited.any():
            self._arrive(self.clocks.select_warps(exited), relaxed=False)
        self.released[clusters] = self.arrived[clusters]

    def _arrive(self, groups: Selection, relaxed: bool) -> None:
        clusters = groups.blocks // self.geometry.cluster_blocks
        join_into(self.arrived, clusters, self.clocks.released(groups.rows, relaxed))

    def on_cluster_wait(self, threads: Threads) -> None:
        rows, blocks, _ = self.clocks.select_warps(threads.bits != 0)
        self.clocks.acquire(rows, self.released[blocks // self.geometry.cluster_blocks])
        self.has_waited[blocks] = True

    def on_remote_access(self, pc: int, action: str, threads: Array, blocks: Array) -> None:
        early = threads[~self.has_waited[threads // self.geometry.padded_threads]]
        if len(early):
            message = f"{action} of the shared memory of a block that may not have started: no cluster barrier is past"
            self.log.add("race", message, [self.log.witness(action, early[0], pc)], len(early))
        columns = threads // WARP % self.geometry.cluster_warps
        self.remote_accesses[blocks, columns] = self.clocks.stamps(pc, threads)

    def on_batch_end(self) -> None:
        if not self.remote_accesses.any():
            return
        by_group = self.clocks.at_exit().reshape(-1, self.clocks.groups.count)
        known = by_group[:, : self.geometry.warps].reshape(self.remote_accesses.shape)
        late = self.remote_accesses[self.remote_accesses >> TIME_SHIFT > known]
        if len(late):
            message = "a block may exit while another block of its cluster still uses its shared memory"
            self.log.add("race", message, [self.clocks.witness("access", int(late[0]))], len(late))
