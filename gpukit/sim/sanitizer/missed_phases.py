"""Finds a wait on an mbarrier that the next phase does not wait for.

A wait can tell only the last phase from the present one. If the next phase may end while a slow warp has yet to look,
that warp misses its phase, and may wait for ever. So each wait must happen before some arrival of the next phase.
"""

from collections.abc import Sequence

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.program import WgmmaFragment
from gpukit.sim.engine.records import MbarrierState
from gpukit.sim.engine.threads import WARPGROUP_WARPS, Threads
from gpukit.sim.sanitizer.mbarriers import MbarrierCheck
from gpukit.targets import WARP


class MissedPhaseCheck(Observer):
    def __init__(self, mbarriers: MbarrierCheck) -> None:
        self.mbarriers = mbarriers
        self.clocks = mbarriers.clocks
        self.log = mbarriers.log
        self.geometry = self.clocks.geometry

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        self.waits: dict[MbarrierState, Array] = {}  # [block, warp]: the time of its last wait in this phase, or 0
        self.wgmma_times = np.zeros(blocks * self.geometry.warps, np.int64)  # of each warp's last
        self.pc = 0

    def on_mbarrier_init(self, pc: int, mbarrier: MbarrierState, threads: Array, blocks: Array) -> None:
        if mbarrier not in self.waits:
            self.waits[mbarrier] = np.zeros((len(mbarrier.valid), self.geometry.warps), np.int64)
        self.waits[mbarrier][blocks] = 0

    def on_mbarrier_use(self, pc: int, mbarrier: MbarrierState, threads: Array, blocks: Array) -> None:
        self.pc = pc

    def on_mbarrier_wait(self, mbarrier: MbarrierState, threads: Threads, relaxed: bool) -> None:
        self.waits[mbarrier].ravel()[threads.bits != 0] = self.clocks.tick(self.pc)

    def on_wgmma_issue(self, pc: int, threads: Threads, fragments: Sequence[WgmmaFragment]) -> None:
        self.wgmma_times[threads.bits != 0] = self.clocks.now

    def on_mbarrier_phase_complete(self, mbarrier: MbarrierState, blocks: Array) -> None:
        numbers = blocks.nonzero()[0]
        waits = self.waits[mbarrier][numbers]
        self.waits[mbarrier][numbers] = 0
        clocks = self.clocks
        arrived = self.mbarriers.histories[mbarrier].arrived[numbers, : clocks.columns]
        ranks = self.geometry.cluster_blocks
        known = arrived.reshape(len(numbers), ranks, -1)[np.arange(len(numbers)), numbers % ranks]  # [block, group]
        if (waits <= known[:, : self.geometry.warps]).all():
            return
        known = clocks.groups.max_by_warp(known, axis=1)
        # The four warps of a warpgroup meet at a wgmma, so after that any of them answers for all.
        firsts = np.arange(0, self.geometry.warps, WARPGROUP_WARPS)
        of_warpgroup = np.maximum.reduceat(known, firsts, axis=1).repeat(WARPGROUP_WARPS, axis=1)[:, : known.shape[1]]
        has_met = waits <= self.wgmma_times.reshape(-1, self.geometry.warps)[numbers]
        rows, warps = np.nonzero(waits > np.where(has_met, of_warpgroup, known))
        if len(rows):
            thread = int(numbers[rows[0]] * self.geometry.warps + warps[0]) * WARP
            witness = self.log.witness("wait", thread, clocks.pcs[waits[rows[0], warps[0]]])
            message = "a slow warp may miss a phase of an mbarrier: nothing orders its wait before the end of the next"
            self.log.add(
                "race", message, [witness], len(rows), mbarrier.region.name, mbarrier.offset, severity="warning"
            )
