"""dQ on wgmma. It sums over all a block's keys, so the warpgroups exchange their dS through shared memory.

Each step multiplies the dS of the step before. So no warpgroup waits for another to finish the same step, and one's
exponentials overlap another's products. A warp stages its part of dQ in shared memory, and adds it to global memory
with one bulk reduction.
"""

from gpukit.dtypes import F32, I32, U64
from gpukit.ops.attention_backward.kernels.gradients import StepPart
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile, StreamStep
from gpukit.ops.attention_backward.kernels.results import FRAGMENT, DqSlice, fragments, write_rows
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.ptx import hopper
from gpukit.ptx.builder import Kernel
from gpukit.ptx.hopper import MBarrier
from gpukit.ptx.tensor_cores import wgmma_wait
from gpukit.ptx.values import Value, assign, select
from gpukit.ptx.vectors import Vector
from gpukit.targets import WARP
from gpukit.tiles.mma import WGMMA_M, mma
from gpukit.tiles.reg import MMA_M, RegTile
from gpukit.tiles.roles import Roles
from gpukit.tiles.smem import SmemTile, Swizzle


class DqPipeline:
    """Three buffers take turns to hold dS. A phase of the barrier ends when every warp has written its rows of one.

    By then every warp has also finished reading the buffer that is written next, so one barrier is enough.
    """

    @staticmethod
    def barrier(k: Kernel, spec: BackwardSpec) -> MBarrier | None:
        """Sets it up, if the pass makes dQ. A barrier of the whole block must follow."""
        if not spec.adds_dq:
            return None
        written = MBarrier(k.shared("ds_written", U64, 1))
        with k.when(k.thread == 0):
            written.initialise(spec.warps)
        return written

    def __init__(self, tile: OwnedTile, keys: SmemTile, roles: Roles, written: MBarrier) -> None:
        self.k = k = tile.k
        spec = tile.spec
        self._warp = roles.warp
        self._written = written
        self._slice = DqSlice(tile, roles.warp)
        self._keys = keys.slice_columns(self._slice.first_column, spec.dq_slice_columns)
        self._ds = SmemTile.allocate(k, "ds_tiles", spec.dtype, (spec.rows, spec.step), Swizzle.PANELS, spec.ds_stages)
        self._dq = RegTile.undefined(k, self._slice.shape)
        self._count = MMA_M * spec.dq_slice_columns
        self._staged = k.shared("dq_staged", F32, spec.warps * self._count) + roles.warp * self._count
        self._parity = k.var(0, I32)
        self._newest = k.var(0, I32)  # of the buffers
        self._complete = k.var(0, I32)
        self._step = [k.var(0, I32) for _ in StreamStep._fields]  # whose dS is complete

        k.phase("The first step multiplies zeros, so that the loop needs no branch round a product")
        self._write(RegTile.zeros(k, (MMA_M, spec.step)).to(spec.dtype), 0)
        self._publish()

    def _write(self, ds: RegTile, first_column: int) -> None:
        write_rows(self._ds.stage(self._newest.snapshot()), self._warp * MMA_M, ds, first_column)

    def _publish(self) -> None:
        k = self.k
        hopper.fence_proxy_async(k)
        k.warp_barrier()
        self._written.arrive(where=k.lane == 0)

    def _wait_for_writers(self) -> None:
        self._written.wait(self._parity)
        self._parity ^= 1
        self._complete.set(self._newest)

    def share(self, part: StepPart) -> None:
        assert part.ds
        if part.first == 0:
            self.k.phase("Wait for the last step's dS, and share this one's")
            self._wait_for_writers()
            self._newest.set(select(self._newest == self._ds.stages - 1, 0, self._newest + 1))
        self._write(part.ds, part.first)
        if part.is_last:
            self._publish()

    def start(self) -> None:
        self.k.phase("Start the last step's dQ = dS K")
        first_row = self._slice.first_row // WGMMA_M * WGMMA_M
        ds = self._ds.stage(self._complete.snapshot()).T.slice_rows(first_row, WGMMA_M)
        mma(self._dq, ds, self._keys, accumulate=False)

    def finish(self, pending: int, is_real: Value) -> None:
        """`pending` products have been started since dQ's."""
        k = self.k
        k.phase("Add dQ to global memory")
        hopper.bulk_wait_read(k, pending=0)
        k.warp_barrier()
        wgmma_wait(k, pending)
        for number, fragment in enumerate(fragments(self._dq)):
            (self._staged + k.lane * FRAGMENT + number * FRAGMENT * WARP).store(Vector.pack(fragment, F32))
        hopper.fence_proxy_async(k)
        k.warp_barrier()
        with k.when(is_real), k.when(hopper.elect(k)):
            hopper.bulk_add(self._slice.sums(StreamStep(*self._step)), self._staged, self._count)

    def remember(self, step: StreamStep) -> None:
        """Its dQ is the next to be made."""
        assign(self._step, step)

    def drain(self, is_real: Value) -> None:
        self._wait_for_writers()
        self.start()
        self.finish(0, is_real)
