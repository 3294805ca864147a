"""What mbarriers order, and the races in their counts and their initialisation."""

from collections.abc import Sequence

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog, Witness
from gpukit.sim.engine.records import MBARRIER_BYTES, MbarrierCopies, MbarrierState, SharedChunks
from gpukit.sim.engine.regions import Access
from gpukit.sim.engine.threads import Threads
from gpukit.sim.sanitizer.async_operations import AsyncOperations
from gpukit.sim.sanitizer.clocks import ORDERED, THREAD_MASK, TIME_SHIFT, VectorClocks, join_into
from gpukit.targets import WARP


class _MbarrierHistory:
    def __init__(self, blocks: int, clocks: VectorClocks) -> None:
        self.arrived = clocks.new_clocks(blocks)  # the clocks of all arrivals and copies so far
        self.released = clocks.new_clocks(blocks)  # those up to the last complete phase
        self.unobserved = np.zeros(blocks, bool)  # no wait has seen the last phase complete
        self.in_flight: dict[MbarrierCopies, Array] = {}  # with the clock of each copy's thread when it started
        # The operations that completed in this phase or the last, with the block and the phase of each.
        self.completed = np.zeros((3, 0), np.int64)


class MbarrierCheck(Observer):
    """A wait that sees a phase complete is ordered after the arrivals and the copies of that phase."""

    def __init__(self, clocks: VectorClocks, operations: AsyncOperations, log: FindingLog) -> None:
        self.clocks = clocks
        self.operations = operations
        self.log = log
        self.geometry = clocks.geometry
        self.histories: dict[MbarrierState, _MbarrierHistory] = {}
        clocks.on_split.append(self._widen)

    def _widen(self, entries: Array) -> None:
        for history in self.histories.values():
            history.arrived = history.arrived[:, entries]
            history.released = history.released[:, entries]
            history.in_flight = {copies: clocks[:, entries] for copies, clocks in history.in_flight.items()}

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        self.histories = {}

    def on_mbarrier_init(self, pc: int, mbarrier: MbarrierState, threads: Array, blocks: Array) -> None:
        if mbarrier not in self.histories:
            self.histories[mbarrier] = _MbarrierHistory(len(mbarrier.valid), self.clocks)
        self.histories[mbarrier].unobserved[blocks] = False

    def on_mbarrier_arrive(
        self, pc: int, mbarrier: MbarrierState, threads: Array, blocks: Array, relaxed: bool
    ) -> None:
        history = self.histories[mbarrier]
        early = threads[(history.unobserved | (mbarrier.pending < 0))[blocks]]
        if len(early):
            message = "arrival at an mbarrier before any wait has seen its last phase end: is its count too low?"
            _report(self.log, mbarrier, message, [self.log.witness("arrive", early[0], pc)], len(early))
        # The threads give one address, so those of a group all arrive in the same block.
        rows = self.clocks.select_threads(threads).rows
        targets = np.empty(len(self.clocks.known), np.intp)
        targets[self.clocks.row_of[threads]] = blocks
        join_into(history.arrived, targets[rows], self.clocks.released(rows, relaxed))

    def on_st_async_start(self, mbarrier: MbarrierState, copies: MbarrierCopies, target: Access, values: Array) -> None:
        self._start(mbarrier, copies)

    def on_bulk_write_start(self, mbarrier: MbarrierState, copies: MbarrierCopies, target: SharedChunks) -> None:
        self._start(mbarrier, copies)

    def _start(self, mbarrier: MbarrierState, copies: MbarrierCopies) -> None:
        self.clocks.select_threads(copies.threads)
        self.histories[mbarrier].in_flight[copies] = self.clocks.released(self.clocks.row_of[copies.threads])

    def on_mbarrier_complete_tx(self, mbarrier: MbarrierState, copies: MbarrierCopies, rows: Array) -> None:
        history = self.histories[mbarrier]
        blocks = copies.blocks[rows]
        join_into(history.arrived, blocks, history.in_flight[copies][rows])
        for operations in (copies.operations, copies.source_operations):
            if operations is not None:
                history.completed = np.hstack([history.completed, [operations[rows], blocks, mbarrier.phase[blocks]]])
        if not copies.in_flight.any():
            del history.in_flight[copies]

    def on_mbarrier_phase_complete(self, mbarrier: MbarrierState, blocks: Array) -> None:
        history = self.histories[mbarrier]
        history.released[blocks] = history.arrived[blocks]
        history.unobserved |= blocks
        _, homes, phases = history.completed
        history.completed = history.completed[:, phases + 1 >= mbarrier.phase[homes]]
        for copies in history.in_flight:
            late = copies.threads[copies.in_flight & blocks[copies.blocks]]
            if len(late):
                message = (
                    "an mbarrier's phase ends while a copy that reports to it is in flight: too few bytes expected"
                )
                _report(self.log, mbarrier, message, [self.log.witness("write", late[0], copies.pc)], len(late))

    def on_mbarrier_wait(self, mbarrier: MbarrierState, threads: Threads, relaxed: bool) -> None:
        history = self.histories[mbarrier]
        rows, blocks, columns = self.clocks.select(threads.bits)
        self.clocks.acquire(rows, history.released.take(blocks, axis=0), relaxed)
        history.unobserved[blocks] = False
        operations, homes, phases = history.completed
        is_over = phases < mbarrier.phase[homes]
        if is_over.any():
            which, waiters = np.nonzero(homes[is_over, None] == blocks)
            self.operations.waited(operations[is_over][which], columns[waiters])


class _InitHistory:
    def __init__(self, blocks: int, cluster_warps: int) -> None:
        self.stamps = np.zeros(blocks, np.int64)  # of the mbarrier.init
        self.overwrites = np.zeros(blocks, np.int64)  # the stamp of an ordinary store to its bytes since, or 0
        self.checked = np.zeros((blocks, cluster_warps), bool)  # warps that have used it since


class MbarrierInitCheck(Observer):
    """An mbarrier.init must happen before every use, with no ordinary store to its bytes between.

    Besides the usual order, a fence.mbarrier_init and then any cluster barrier will do, even a relaxed one.
    """

    def __init__(self, clocks: VectorClocks, log: FindingLog) -> None:
        self.clocks = clocks
        self.log = log
        self.geometry = clocks.geometry

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        warps = self.geometry.warps
        self.histories: dict[MbarrierState, _InitHistory] = {}
        # The time of each warp's last fence.mbarrier_init: now, and when it last arrived at the cluster barrier.
        self.fenced = np.zeros((blocks, warps), np.int64)
        self.fenced_at_arrival = np.zeros((blocks, warps), np.int64)
        # The same for each warp of its cluster, as each warp has learnt it from that barrier.
        self.known_fenced = np.zeros((blocks, warps, self.geometry.cluster_warps), np.int64)

    def on_mbarrier_init_fence(self, threads: Threads) -> None:
        self.fenced[self.geometry.warps_of(threads)] = self.clocks.now

    def on_cluster_arrive(self, threads: Threads, relaxed: bool) -> None:
        np.copyto(self.fenced_at_arrival, self.fenced, where=self.geometry.warps_of(threads))

    def on_cluster_wait(self, threads: Threads) -> None:
        geometry = self.geometry
        by_block = self.fenced_at_arrival.reshape(-1, geometry.cluster_warps).repeat(geometry.cluster_blocks, axis=0)
        np.copyto(self.known_fenced, by_block[:, None], where=geometry.warps_of(threads)[:, :, None])

    def on_mbarrier_init(self, pc: int, mbarrier: MbarrierState, threads: Array, blocks: Array) -> None:
        if mbarrier not in self.histories:
            self.histories[mbarrier] = _InitHistory(len(mbarrier.valid), self.geometry.cluster_warps)
        history = self.histories[mbarrier]
        history.stamps[blocks] = self.clocks.stamps(pc, threads)
        history.overwrites[blocks] = 0
        history.checked[blocks] = False

    def on_store(self, accesses: Sequence[Access], values: Array) -> None:
        for access in accesses:
            self._note_overwrites(access)

    def on_cp_async_start(self, target: Access, values: Array) -> None:
        self._note_overwrites(target)

    def _note_overwrites(self, access: Access) -> None:
        """A kernel may reuse the bytes of an mbarrier that it is done with, so only a later use is a finding."""
        for mbarrier, history in self.histories.items():
            start = mbarrier.offset
            if mbarrier.region is access.region and access.low < start + MBARRIER_BYTES and start < access.high:
                blocks, offsets = np.divmod(access.offsets, access.region.pitch)
                hits = (offsets < start + MBARRIER_BYTES) & (start < offsets + access.size)
                history.overwrites[blocks[hits]] = self.clocks.stamps(access.pc, access.threads[hits])

    def on_mbarrier_use(self, pc: int, mbarrier: MbarrierState, threads: Array, blocks: Array) -> None:
        history = self.histories[mbarrier]
        if history.overwrites.any():
            self._check_overwrites(pc, mbarrier, threads, history.overwrites[blocks])
        columns = threads // WARP % self.geometry.cluster_warps
        is_first_use = ~history.checked[blocks, columns]
        if not is_first_use.any():
            return
        history.checked[blocks, columns] = True
        threads = threads[is_first_use]
        stamps = history.stamps[blocks[is_first_use]]
        early = np.flatnonzero(~self._follows(stamps, threads))
        if len(early):
            init = self.clocks.witness("write", int(stamps[early[0]]))
            use = self.log.witness("use", threads[early[0]], pc)
            message = "use of an mbarrier with nothing ordering its mbarrier.init first"
            _report(self.log, mbarrier, message, [init, use], len(early))

    def _check_overwrites(self, pc: int, mbarrier: MbarrierState, threads: Array, stamps: Array) -> None:
        late = np.flatnonzero(stamps)
        if len(late):
            store = self.clocks.witness("write", int(stamps[late[0]]))
            use = self.log.witness("use", threads[late[0]], pc)
            message = "use of an mbarrier that an ordinary store has overwritten"
            self.log.add(
                "uninitialized", message, [store, use], len(late), mbarrier.region.name, mbarrier.offset, store.pc
            )

    def _follows(self, stamps: Array, threads: Array) -> Array:
        """Whether each thread is ordered after the mbarrier.init with this stamp."""
        columns = self.geometry.cluster_warps
        fenced = self.known_fenced.reshape(-1, columns)[threads // WARP, (stamps & THREAD_MASK) // WARP % columns]
        follows: Array = (stamps >> TIME_SHIFT <= fenced) | (self.clocks.distance(stamps, threads) == ORDERED)
        if not follows.all():
            follows |= self.clocks.distance(stamps, threads, by_warp=True) == ORDERED
        return follows


def _report(log: FindingLog, mbarrier: MbarrierState, message: str, witnesses: Sequence[Witness], count: int) -> None:
    log.add("race", message, witnesses, count, mbarrier.region.name, mbarrier.offset)
