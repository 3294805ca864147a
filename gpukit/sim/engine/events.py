"""Everything that happens in a launch, as the methods of `Observer`.

The engine and the instructions call these methods, and know nothing of who listens. An observer, such as the
counters or a check of the sanitizer, overrides the events that it needs. It changes nothing that it is given.

- A launch runs as a series of batches of blocks. Threads, warps and blocks are numbered within their batch.
- An event covers all the threads that run an instruction together, in any block of the batch. They come as
  `Threads`, or as an array of their numbers.
- Every event of an instruction follows its `on_issue`. Events that end a wait may also come when other threads
  exit, or when nothing else can run.
- Each asynchronous operation that uses shared memory gets a number, from 1 in each batch. The event that
  completes it gives the same number, in `operations`.
- A fault ends the events at once, with no `on_batch_end`.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

from gpukit.dtypes import Array
from gpukit.sim.engine.program import Program, WgmmaFragment
from gpukit.sim.engine.records import (
    BarrierState,
    GlobalChunks,
    MbarrierCopies,
    MbarrierState,
    RegisterView,
    SharedChunks,
    WgmmaOperation,
)
from gpukit.sim.engine.regions import Access, Region
from gpukit.sim.engine.threads import Geometry, Threads

Direction = Literal["load", "store", "atomic"]


class Observer:
    # Launches, batches and instructions.

    def on_launch(self, program: Program, geometry: Geometry) -> None:
        """A launch begins. A pc in any later event is an index into `program.ops`."""

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        """These blocks of the grid start. All earlier ones have exited."""

    def on_registers(self, view: RegisterView) -> None:
        """The batch's registers are in place. `view` shows them until it ends."""

    def on_issue(self, pc: int, threads: Threads, active: Threads) -> None:
        """`threads` issue an instruction. Its guard lets `active` execute it."""

    def on_exit(self, threads: Threads, live_lanes: Array) -> None:
        """`threads` have exited. `live_lanes` has a mask for each warp, of the lanes that are left."""

    def on_batch_end(self) -> None:
        """Every thread of the batch has exited."""

    # Memory accesses. An instruction has one `Access` for each buffer or variable that it touches.

    def on_load(self, accesses: Sequence[Access]) -> None:
        """An ld or ldmatrix reads memory."""

    def on_store(self, accesses: Sequence[Access], values: Array) -> None:
        """An st or stmatrix is about to write `values`. Memory still holds the old ones."""

    def on_atomic(self, accesses: Sequence[Access], returns: bool) -> None:
        """An atom, which `returns` the old value, or a red is about to update memory."""

    def on_remote_access(self, pc: int, action: str, threads: Array, blocks: Array) -> None:
        """`threads` reach into the shared memory of other `blocks`. The access or arrival has its own event next."""

    # Fences.

    def on_fence(self, threads: Threads, scope: str, acquires: bool, releases: bool) -> None:
        """A fence or membar, or the release before an access, or the acquire after one. Its scope is a PTX name."""

    def on_proxy_fence(self, threads: Threads, space: str) -> None:
        """A fence.proxy.async for one state space, or with "generic" for all."""

    def on_tensor_map_fence(self, threads: Threads, addresses: Array) -> None:
        """An acquiring fence.proxy.tensormap. Each of `threads` gives the address of a map."""

    def on_mbarrier_init_fence(self, threads: Threads) -> None:
        """A fence.mbarrier_init."""

    # Warp collectives. `members` is the register that holds each thread's member mask.

    def on_member_masks(self, pc: int, threads: Threads, members: Array) -> None:
        """`threads` run a shfl, vote, match, redux or elect, or reach a bar.warp.sync."""

    def on_shuffle(
        self, pc: int, threads: Threads, together: Threads, members: Array, source_lanes: Callable[[], Array]
    ) -> None:
        """`threads` run a shfl. `together` adds those that join it from other instructions.

        `source_lanes()` gives the lane that each reads, as [warp, lane] or as one row for all warps.
        """

    # Barriers within a block.

    def on_warp_barrier(self, threads: Threads, members: Array) -> None:
        """`threads` pass a bar.warp.sync. `members` is the register that holds their member masks."""

    def on_block_barrier(self, threads: Threads) -> None:
        """Whole blocks pass a bar.sync together, with no wait. Any other bar has the three events below."""

    def on_barrier_reach(self, barrier: BarrierState, threads: Threads) -> None:
        """`threads` reach a named barrier, and have set its thread count."""

    def on_barrier_arrive(self, barrier: BarrierState, warps: Array) -> None:
        """All live lanes of these [block, warp] have reached it, so each of the warps counts as one arrival."""

    def on_barrier_complete(self, barrier: BarrierState, blocks: Array, woken: Array) -> None:
        """The barrier completes in a mask of `blocks`. `woken` is a mask of the threads that waited for that."""

    # The cluster barrier.

    def on_cluster_arrive(self, threads: Threads, relaxed: bool) -> None:
        """A barrier.cluster.arrive."""

    def on_cluster_complete(self, clusters: Array) -> None:
        """Every thread has arrived or exited, in a mask of `clusters`."""

    def on_cluster_wait(self, threads: Threads) -> None:
        """`threads` pass a barrier.cluster.wait."""

    # Mbarriers. `blocks` gives, for each of `threads`, the block that holds the mbarrier.

    def on_mbarrier_init(self, pc: int, mbarrier: MbarrierState, threads: Array, blocks: Array) -> None:
        """An mbarrier.init."""

    def on_mbarrier_use(self, pc: int, mbarrier: MbarrierState, threads: Array, blocks: Array) -> None:
        """An arrival, a wait, a copy or a change of the tx-count is about to use the mbarrier."""

    def on_mbarrier_arrive(
        self, pc: int, mbarrier: MbarrierState, threads: Array, blocks: Array, relaxed: bool
    ) -> None:
        """An arrive-on operation has lowered the pending count."""

    def on_mbarrier_complete_tx(self, mbarrier: MbarrierState, copies: MbarrierCopies, rows: Array) -> None:
        """These rows of `copies` have written their data, and lowered the tx-count."""

    def on_mbarrier_phase_complete(self, mbarrier: MbarrierState, blocks: Array) -> None:
        """A phase has completed in a mask of `blocks`."""

    def on_mbarrier_wait(self, mbarrier: MbarrierState, threads: Threads, relaxed: bool) -> None:
        """A try_wait or test_wait returns true."""

    # Asynchronous copies: global memory.

    def on_cp_async_request(self, accesses: Sequence[Access]) -> None:
        """A cp.async asks for its source. Each thread asks for the whole copy size, even if it keeps less."""

    def on_bulk_request(self, pc: int, region: Region, direction: Direction, chunks: GlobalChunks) -> None:
        """Bulk copies ask to load or store these chunks, or reductions to update them."""

    def on_tensor_map_read(self, whole_map: Access, threads: Threads) -> None:
        """The tensor copies of `threads` use one map. The access has an item for every 16 bytes of it."""

    def on_copy_source_read(self, accesses: Sequence[Access]) -> None:
        """A cp.async or a bulk copy reads exactly these bytes. One request may have several such reads."""

    def on_bulk_store_start(self, target: Access) -> None:
        """A bulk copy starts to write exactly these bytes. `on_write_complete` follows."""

    def on_bulk_reduction_start(self, target: Access) -> None:
        """A bulk reduction starts to update exactly these bytes, each element atomically."""

    def on_bulk_reduction_complete(self, target: Access) -> None:
        """Its updates are in place."""

    # Asynchronous copies: shared memory.

    def on_cp_async_start(self, target: Access, values: Array) -> None:
        """A cp.async starts to write. `on_write_complete` follows."""

    def on_cp_async_abandon(self, target: Access) -> None:
        """The batch is over, and no wait has covered this cp.async."""

    def on_write_complete(self, target: Access) -> None:
        """The data of a cp.async, or of a bulk copy to global memory, is in place."""

    def on_st_async_start(self, mbarrier: MbarrierState, copies: MbarrierCopies, target: Access, values: Array) -> None:
        """An st.async starts to write. `on_mbarrier_complete_tx` follows."""

    def on_bulk_write_start(self, mbarrier: MbarrierState, copies: MbarrierCopies, target: SharedChunks) -> None:
        """Bulk copies start to write shared memory. `on_mbarrier_complete_tx` follows."""

    def on_bulk_read_start(
        self, pc: int, operations: Array, threads: Array, source: SharedChunks, used: Array | None
    ) -> None:
        """Bulk copies start to read shared memory. If some chunks may fall outside a tensor, `used` masks the rest."""

    def on_bulk_read_complete(self, operations: Array, threads: Array) -> None:
        """A cp.async.bulk.wait_group has seen these reads complete, each in the thread that started it."""

    # wgmma.

    def on_wgmma_fence(self, threads: Threads) -> None:
        """A wgmma.fence."""

    def on_wgmma_issue(self, pc: int, threads: Threads, fragments: Sequence[WgmmaFragment]) -> None:
        """Whole warpgroups hand these registers to a wgmma.mma_async."""

    def on_wgmma_start(self, wgmma: WgmmaOperation) -> None:
        """It has found its operands, and may read them at any time until it completes."""

    def on_wgmma_complete(self, complete: Sequence[WgmmaOperation], pending: Sequence[WgmmaOperation]) -> None:
        """A wgmma.wait_group has completed some operations. `pending` are all those of the batch that are left."""


EVENTS = frozenset(name for name in vars(Observer) if name.startswith("on_"))


def combine(observers: Sequence[Observer]) -> Observer:
    """One observer that passes each event to all of `observers`, in their order.

    Events are on the hot path, so each goes straight to the methods that override it. Give an event's
    arguments by position.
    """
    by_event: defaultdict[str, list[Callable[..., None]]] = defaultdict(list)
    for observer in observers:
        kind: type = type(observer)
        for event in _overridden_events(kind):
            by_event[event].append(getattr(observer, event))
    combined = Observer()
    for event, handlers in by_event.items():
        setattr(combined, event, handlers[0] if len(handlers) == 1 else _call_all(handlers))
    return combined


@functools.cache
def _overridden_events(kind: type) -> list[str]:
    """A method named like an event that does not exist would never be called, so it is an error."""
    names = [name for name in dir(kind) if name.startswith("on_")]
    if unknown := set(names) - EVENTS:
        raise TypeError(f"{kind.__name__} handles events that do not exist: {', '.join(sorted(unknown))}")
    return [name for name in names if getattr(kind, name) is not getattr(Observer, name)]


def _call_all(handlers: Sequence[Callable[..., None]]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        for handler in handlers:
            handler(*arguments)

    return call
