"""What named barriers order, and the mistakes in how warps meet at them."""

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog
from gpukit.sim.engine.records import BarrierState
from gpukit.sim.engine.threads import Threads, lane_bits
from gpukit.sim.sanitizer.clocks import VectorClocks, join_into
from gpukit.targets import WARP

_CROWDED = "more threads may be at a barrier than its count, so which of them meet is left to chance"


class _BarrierHistory:
    def __init__(self, barrier: BarrierState, clocks: VectorClocks) -> None:
        blocks, warps = barrier.arrivals.shape
        self.expected = np.zeros(blocks, np.int64)  # the count that earlier arrivals gave
        self.released = clocks.new_clocks(blocks)  # by the arrivals of this phase
        self.arrival_times = np.zeros((blocks, warps), np.int64)  # in this phase
        self.last_arrival_times = np.zeros((blocks, warps), np.int64)  # in the last, if that had a count
        self.aligned: dict[int, Array] = {}  # by pc: the threads that have come to a __syncthreads in this phase


class BarrierCheck(Observer):
    def __init__(self, clocks: VectorClocks, log: FindingLog) -> None:
        self.clocks = clocks
        self.log = log
        self.histories: dict[BarrierState, _BarrierHistory] = {}
        clocks.on_split.append(self._widen)

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        self.histories = {}

    def _widen(self, entries: Array) -> None:
        for history in self.histories.values():
            history.released = history.released[:, entries]

    def on_barrier_reach(self, barrier: BarrierState, threads: Threads) -> None:
        if barrier not in self.histories:
            self.histories[barrier] = _BarrierHistory(barrier, self.clocks)
        history = self.histories[barrier]
        before = np.where(barrier.arrivals.any(axis=1), history.expected, 0)
        differs = (before != barrier.expected) & (before > 0) & (barrier.expected > 0)
        if differs.any():
            self._report(barrier, "warps meet at one barrier with different thread counts", differs)
        history.expected = barrier.expected.copy()
        if self.log.program.ops[barrier.pc].barrier_members == "block":
            self._check_aligned(history, barrier.pc, threads.mask.reshape(len(before), -1))

    def _check_aligned(self, history: _BarrierHistory, pc: int, here: Array) -> None:
        """An aligned barrier for the whole block must be one instruction for all. `here` is a [block, thread] mask."""
        program = self.log.program
        for other_pc, there in history.aligned.items():
            both: Array = np.any(here, axis=1) & np.any(there, axis=1)
            is_same = program.ops[other_pc].instruction.line == program.ops[pc].instruction.line  # inlining copies it
            if both.any() and not is_same and not program.is_beyond(pc, other_pc):  # the engine reports a skip
                places = (there, other_pc), (here, pc)
                witnesses = [self.log.witness("wait", int(np.argmax(mask & both[:, None])), at) for mask, at in places]
                message = "threads of one block meet at different barrier instructions, where all must run the same one"
                self.log.add("deadlock", message, witnesses, int(both.sum()), severity="warning")
        history.aligned[pc] = history.aligned.get(pc, False) | here

    def on_barrier_arrive(self, barrier: BarrierState, warps: Array) -> None:
        clocks = self.clocks
        rows, blocks, _ = clocks.select_warps(warps)
        history = self.histories[barrier]
        history.arrival_times[warps] = clocks.tick()
        if self._early_blocks(history, warps, by_warp=False).any():
            early = self._early_blocks(history, warps, by_warp=True)
            if early.any():
                self._report(barrier, _CROWDED, early)
        join_into(history.released, blocks, clocks.released(rows))

    def _early_blocks(self, history: _BarrierHistory, warps: Array, by_warp: bool) -> Array:
        """A warp that is not ordered after every arrival of the last phase might have taken the place of one."""
        clocks = self.clocks
        blocks, numbers = warps.nonzero()
        first_rows = blocks * clocks.groups.count
        others = np.arange(warps.shape[1])
        known = clocks.table(by_warp)[(first_rows + numbers)[:, None], (first_rows % clocks.columns)[:, None] + others]
        unordered = (known < history.last_arrival_times[blocks]) & (others != numbers[:, None])
        early = np.zeros(len(warps), bool)
        early[blocks[unordered.any(axis=1)]] = True
        return early

    def on_barrier_complete(self, barrier: BarrierState, blocks: Array, woken: Array) -> None:
        clocks = self.clocks
        history = self.histories[barrier]
        has_count = barrier.expected > 0
        crowded = has_count & (barrier.arrivals.sum(axis=1) > barrier.expected)
        if crowded.any():
            self._report(barrier, _CROWDED, crowded)

        waited = (lane_bits(woken) != 0).reshape(barrier.arrivals.shape)
        waiters = clocks.select_warps(waited)
        clocks.acquire(waiters.rows, history.released[waiters.blocks])
        all_met = blocks & ~has_count & (waited == clocks.running).all(axis=1)
        if all_met.any():
            clocks.sync_blocks(all_met)

        history.last_arrival_times[blocks] = np.where(has_count[:, None], history.arrival_times, 0)[blocks]
        history.arrival_times[blocks] = 0
        history.released[blocks] = 0
        for threads in history.aligned.values():
            threads[blocks] = False
        history.aligned = {pc: threads for pc, threads in history.aligned.items() if threads.any()}

    def _report(self, barrier: BarrierState, message: str, blocks: Array) -> None:
        first_warp = int(np.argmax((barrier.arrivals > 0) & blocks[:, None]))
        witness = self.log.witness("arrive", first_warp * WARP, barrier.pc)
        self.log.add("race", message, [witness], int(blocks.sum()))
