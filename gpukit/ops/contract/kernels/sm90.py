"""A matrix product on wgmma: the persistent, warp-specialised GEMM of CUTLASS 3, in both its schedules.

One producer thread loads tiles of A and B by TMA into a pipeline of stages. The blocks of a cluster share their tile of
B by multicast. In the cooperative schedule, each consumer warpgroup multiplies 64 rows of every tile, and stores them.
In ping-pong, two take whole tiles in turn, so that one's epilogue runs under the other's main loop.

Where the TMA cannot describe A, as in a convolution, the whole producer warpgroup gathers it by cp.async. That is the
implicit GEMM. With split-K, the last wave's tiles are cut along the depth, as in the hybrid form of Stream-K (Osama et
al., 2023), and a second kernel adds the parts.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache

from gpukit.dtypes import I32
from gpukit.ops.contract.kernels.base import ContractionKernel
from gpukit.ops.contract.kernels.block_tile import OperandLoader
from gpukit.ops.contract.kernels.promotion import Promotion
from gpukit.ops.contract.kernels.sm90_results import WarpResults
from gpukit.ops.contract.kernels.sm90_work import Work, each_work
from gpukit.ops.contract.kernels.spec import NestSpec, OperandSpec, Tile
from gpukit.ptx.builder import Built
from gpukit.ptx.hopper import MBarrier, fence_proxy_async
from gpukit.ptx.tensor_cores import OPERAND_TYPES, wgmma_wait
from gpukit.ptx.values import Value
from gpukit.targets import WARP, WARPGROUP
from gpukit.tiles.mma import WGMMA_M, mma
from gpukit.tiles.pipeline import Pipeline
from gpukit.tiles.reg import MMA_M, RegTile
from gpukit.tiles.roles import PingPong, Roles
from gpukit.tiles.smem import SmemTile, Swizzle
from gpukit.tiles.tma import TmaLoad

_WARPS = WARPGROUP // WARP  # of a warpgroup
_PING_PONG_CONSUMERS = 2


@cache
def gemm_sm90(spec: NestSpec, tile: Tile, cluster: int, by_tma: tuple[str, ...], ping_pong: bool) -> Built:
    """`by_tma` names the operands that have tensor maps."""
    consumers = _PING_PONG_CONSUMERS if ping_pong else tile.rows // WGMMA_M
    how = f"on wgmma, in tiles of {tile.rows} x {tile.columns} x {tile.depth}"
    grid = f"min(tiles, SMs / {cluster}) * {cluster}"
    kernel = ContractionKernel(spec, (1 + consumers) * WARPGROUP, how, grid, registers=255, cluster=cluster)
    k = kernel.k
    kernel.total("depth")  # parameters are declared in the order of first use, and exports have this one first
    operands = _OperandStages(kernel, tile, spec.left.name not in by_tma, readers=1 if ping_pong else consumers)
    results = WarpResults(kernel, tile, consumers * _WARPS, by_tma="y" in by_tma)
    descriptors = [operand.tma.descriptor for operand in operands.by_tma] + results.descriptors
    roles = Roles(k, [operands.pipeline], descriptors, "gathers" if operands.gathers_a else "loads")

    k.phase("Producer")
    (_gathering_producer if operands.gathers_a else _producer)(operands, roles)

    with roles.consumer():
        (_ping_pong_consumer if ping_pong else _cooperative_consumer)(operands, results, roles)
    return k.finish()


def _producer(operands: "_OperandStages", roles: Roles) -> None:
    with roles.producer(), each_work(operands.kernel, operands.tile) as work, operands.steps(work) as depth:
        stage = operands.pipeline.producer_acquire()
        operands.load_by_tma(stage, work, depth)


def _gathering_producer(operands: "_OperandStages", roles: Roles) -> None:
    kernel = operands.kernel
    with roles.producer_warpgroup():
        with each_work(kernel, operands.tile) as work:
            loader = OperandLoader(kernel, work.origin, kernel.spec.left, "rows", operands.a_stages, WARPGROUP)
            loader.hoist_addresses()
            with operands.steps(work) as depth:
                stage = operands.pipeline.producer_acquire()
                with roles.tma_thread():
                    operands.load_by_tma(stage, work, depth)
                loader.load(depth, stage, guarded=True)
                operands.pipeline.producer_commit_copies(stage)
        kernel.k.cp_async_commit()
        kernel.k.cp_async_wait()  # a thread must outlive its copies


def _cooperative_consumer(operands: "_OperandStages", results: WarpResults, roles: Roles) -> None:
    first_row = roles.warpgroup * WGMMA_M
    warp_row = roles.warp * MMA_M
    with each_work(operands.kernel, operands.tile) as work:
        results.prefetch_addend(work, [warp_row])
        if operands.kernel.spec.promotes:
            accs = [_promoting_mainloop(operands, work, first_row, warp_row)]
        else:
            accs = _mainloop(operands, work, [first_row])
        results.store(accs, work, roles.warp, [warp_row])


def _ping_pong_consumer(operands: "_OperandStages", results: WarpResults, roles: Roles) -> None:
    k = roles.k
    first_rows = range(0, operands.tile.rows, WGMMA_M)
    warp_rows = [roles.warp % _WARPS * MMA_M + first for first in first_rows]
    turns = PingPong(roles)
    owner = k.var(0, I32)
    with each_work(operands.kernel, operands.tile) as work:
        with k.when(owner == roles.warpgroup):
            results.prefetch_addend(work, warp_rows)
            accs = _mainloop(operands, work, first_rows, once_started=turns.hand_over)
            results.store(accs, work, roles.warp, warp_rows)
        with k.otherwise():
            k.phase("The other warpgroup's tile")
            operands.pipeline.consumer_skip(work.steps(operands.tile))
            turns.wait()
        owner ^= 1


def _mainloop(
    operands: "_OperandStages",
    work: Work,
    first_rows: Sequence[Value | int],
    once_started: Callable[[], None] = lambda: None,
) -> list[RegTile]:
    """An accumulator for the 64 rows from each of `first_rows`. `once_started` follows the last product's start."""
    k = operands.kernel.k
    pipeline = operands.pipeline
    start = work.origin.split.start
    k.phase("Main loop: each step starts its products, and then waits for those of the step before")
    accs = [operands.accumulator() for _ in first_rows]
    previous_stage = k.var(0, I32)
    with operands.steps(work) as depth:
        stage = operands.consumer_wait()
        for acc, first_row in zip(accs, first_rows, strict=True):
            mma(acc, *operands.tiles(stage, first_row), accumulate=depth > start)
        wgmma_wait(k, pending=len(accs))
        pipeline.consumer_release(previous_stage, where=depth > start)
        previous_stage.set(stage)
    once_started()
    wgmma_wait(k, pending=0)
    pipeline.consumer_release(previous_stage)
    return accs


def _promoting_mainloop(operands: "_OperandStages", work: Work, first_row: Value, warp_row: Value) -> RegTile:
    k = operands.kernel.k
    pipeline = operands.pipeline
    origin = work.origin
    k.phase("Main loop: while one warpgroup adds up a step's sums, the other has the tensor cores")
    sums = operands.accumulator()
    acc = RegTile.zeros(k, sums.shape)
    promotion = Promotion(operands.kernel, acc, origin, origin.first_row + warp_row, origin.first_column)
    with operands.steps(work) as depth, promotion.step(sums, depth + operands.tile.depth):
        stage = operands.consumer_wait()
        mma(sums, *operands.tiles(stage, first_row), accumulate=False)
        wgmma_wait(k, pending=0)
        pipeline.consumer_release(stage)
    return acc


class _TmaOperand:
    """A or B. Its tiles are stored as they lie in global memory, K-major or not."""

    def __init__(self, kernel: ContractionKernel, spec: OperandSpec, tile: Tile) -> None:
        self._spec = spec
        self._is_a = spec is kernel.spec.left
        self._is_k_major = kernel.spec.is_k_major(spec)
        size = tile.rows if self._is_a else tile.columns
        shape = (size, tile.depth) if self._is_k_major else (tile.depth, size)
        self.tma = TmaLoad(kernel.k, spec.name, spec.dtype, shape, tile.stages, multicast=not self._is_a)

    def load(self, stage: Value, work: Work, depth: Value, full: MBarrier) -> None:
        first = work.origin.first_row if self._is_a else work.origin.first_column
        inner = [first, depth] if self._is_k_major else [depth, first]
        self.tma.issue(stage, [*work.batch_of(self._spec), *inner], full)

    @property
    def stages(self) -> SmemTile:
        """As [rows or columns, depth]."""
        return self.tma.tile if self._is_k_major else self.tma.tile.T


class _OperandStages:
    """The stages of A and B in shared memory, and their pipeline."""

    def __init__(self, kernel: ContractionKernel, tile: Tile, gathers_a: bool, readers: int) -> None:
        """`readers` warpgroups read each stage."""
        spec = kernel.spec
        self.kernel = kernel
        self.tile = tile
        self.gathers_a = gathers_a
        self.by_tma = [_TmaOperand(kernel, operand, tile) for operand in (spec.left, spec.right)[gathers_a:]]
        self.b_stages = self.by_tma[-1].stages
        if gathers_a:
            shape = tile.rows, tile.depth
            self.a_stages = SmemTile.allocate(kernel.k, "gathered", spec.left.dtype, shape, Swizzle.PANELS, tile.stages)
        else:
            self.a_stages = self.by_tma[0].stages
        self.pipeline = Pipeline(
            kernel.k, "stage", tile.stages, copying_threads=WARPGROUP * gathers_a, readers=readers * _WARPS
        )

    def steps(self, work: Work) -> AbstractContextManager[Value]:
        split = work.origin.split
        return self.kernel.k.loop(split.start, split.stop, self.tile.depth, at_least_once=True)

    def load_by_tma(self, stage: Value, work: Work, depth: Value) -> None:
        full = self.pipeline.producer_expect(stage, sum(operand.stages.stage_bytes for operand in self.by_tma))
        for operand in self.by_tma:
            operand.load(stage, work, depth, full)

    def consumer_wait(self) -> Value:
        stage = self.pipeline.consumer_wait()
        if self.gathers_a:  # cp.async writes as an ordinary store does, and wgmma reads as the TMA does
            fence_proxy_async(self.kernel.k)
        return stage

    def tiles(self, stage: Value, first_row: Value | int) -> tuple[SmemTile, SmemTile]:
        """A warpgroup's two operands."""
        return self.a_stages.stage(stage).slice_rows(first_row, WGMMA_M), self.b_stages.stage(stage).T

    def accumulator(self) -> RegTile:
        """The first product overwrites it. Left undefined, it makes ptxas 12.8 wait after every wgmma."""
        sums = OPERAND_TYPES[self.a_stages.dtype].sums
        return RegTile.zeros(self.kernel.k, (MMA_M, self.tile.columns), sums)
