"""A sum of products on mma.sync: CUTLASS's multistage GEMM, and with gathered indices its implicit GEMM convolution.

cp.async brings tiles into swizzled shared memory, and each warp multiplies its part of them. Edges cost the main loop
nothing, since a copy that is out of bounds fills with zeros.
"""

import functools
from dataclasses import dataclass

from gpukit.dtypes import DType
from gpukit.ops.contract.kernels.base import ContractionKernel
from gpukit.ops.contract.kernels.block_tile import GRID, BlockTile
from gpukit.ops.contract.kernels.promotion import Promotion
from gpukit.ops.contract.kernels.spec import LAST_WAVE, NestSpec, Tile
from gpukit.ops.contract.kernels.split_k import ClusterMerge, store_part
from gpukit.ops.contract.kernels.staged_store import ResultLayout, staging_bytes, store_results
from gpukit.ptx.builder import Built
from gpukit.ptx.tensor_cores import OPERAND_TYPES, mma_k
from gpukit.ptx.values import Value
from gpukit.targets import WARP
from gpukit.tiles.cp_async import CpAsyncPipeline
from gpukit.tiles.mma import load_operand_a, load_operand_b, mma, multiplied_types
from gpukit.tiles.reg import MMA_N, QUAD, RegLayout, RegTile, accumulator_first_column
from gpukit.tiles.smem import SmemTile

_QUADS = WARP // QUAD  # each has rows of its own in an accumulator


@dataclass(frozen=True)
class _WarpTile:
    """A warp's part of its block's tile."""

    block: BlockTile
    row: Value
    column: Value

    @property
    def shape(self) -> tuple[int, int]:
        return self.block.tile.own_rows, self.block.tile.own_columns

    @property
    def types(self) -> tuple[DType, DType]:
        return multiplied_types(self.block.a.smem.dtype, self.block.b.smem.dtype)

    def operands(self, stage: Value) -> tuple[SmemTile, SmemTile]:
        a = self.block.a.tile(stage).slice_rows(self.row, self.shape[0])
        b = self.block.b.tile(stage).slice_rows(self.column, self.shape[1])
        return a, b.T


@functools.cache
def gemm_sm80(spec: NestSpec, tile: Tile, cluster: int = 1) -> Built:
    """The blocks of a `cluster` share a tile, and split its depth."""
    warps_down, warps_across = tile.owners
    how = f"on the tensor cores, in tiles of {tile.rows} x {tile.columns} x {tile.depth}"
    grid = "whole_tiles + split_tiles * the parts of the depth" if spec.split_k == LAST_WAVE else GRID
    kernel = ContractionKernel(spec, warps_down * warps_across * WARP, how, grid, registers=255, cluster=cluster)
    k = kernel.k
    stored = spec.left.dtype, spec.right.dtype
    block = BlockTile(kernel, tile, stored, True, staging_bytes(spec, tile, _QUADS * warps_down))
    merge = ClusterMerge(kernel, tile) if cluster > 1 else None
    warp = _WarpTile(block, k.warp // warps_across * tile.own_rows, k.warp % warps_across * tile.own_columns)

    k.phase("Fetch the first tiles")
    pipeline = block.pipeline(has_unguarded_steps=False)

    k.phase("Main loop")
    acc = _promoting_mainloop(warp, pipeline) if spec.promotes else _mainloop(warp, pipeline)

    k.phase("Epilogue")
    pipeline.drain()
    sums = acc.map(lambda value: value.to(spec.working))
    if merge:
        merge.send(sums, warp.row, warp.column)
        merge.store(block.origin)
    elif (part := block.origin.split.part) is None:
        _store_whole(warp, sums)
    else:
        with k.when(part < 0):
            _store_whole(warp, sums)
        with k.otherwise():
            store_part(kernel, tile, block.origin, sums, warp.row, warp.column)
    return k.finish()


def _store_whole(warp: _WarpTile, sums: RegTile) -> None:
    k = warp.block.kernel.k
    tile = warp.block.tile
    warps_down, warps_across = tile.owners

    def row_of(quad: Value, index: int) -> Value:
        return quad // _QUADS * tile.own_rows + quad % _QUADS + _QUADS * index

    layout = ResultLayout(
        owners=_QUADS * warps_down,
        owner=k.warp // warps_across * _QUADS + k.lane // QUAD,
        row_of=row_of,
        first_column=warp.column + accumulator_first_column(k),
        run_offsets=range(0, tile.own_columns, MMA_N),
        run=MMA_N // QUAD,
        lanes_in_row=QUAD,
    )
    store_results(warp.block, [(value,) for row in sums.rows for value in row], layout)


def _mainloop(warp: _WarpTile, pipeline: CpAsyncPipeline) -> RegTile:
    """A stage's last slice of K waits in registers. It keeps the tensor cores busy after the next barrier, while the
    copies are issued and the first fragments are loaded."""
    k = pipeline.k
    a_type, b_type = warp.types
    last = warp.block.tile.depth - mma_k(a_type)
    acc = RegTile.zeros(k, warp.shape, OPERAND_TYPES[a_type].sums)
    held_a = RegTile.zero_operand(k, a_type, RegLayout.OPERAND_A, warp.shape[0])
    held_b = RegTile.zero_operand(k, b_type, RegLayout.OPERAND_B, warp.shape[1])
    with pipeline.steps(warp.block.origin.split.stop) as (_, stage):
        a, b = warp.operands(stage)
        mma(acc, held_a, held_b, accumulate=True)
        mma(acc, a.slice_columns(0, last), b.slice_rows(0, last), accumulate=True)
        held_a.set(load_operand_a(a.slice_columns(last, mma_k(a_type)), a_type))
        held_b.set(load_operand_b(b.slice_rows(last, mma_k(a_type)), b_type))
    mma(acc, held_a, held_b, accumulate=True)
    return acc


def _promoting_mainloop(warp: _WarpTile, pipeline: CpAsyncPipeline) -> RegTile:
    k = pipeline.k
    kernel = warp.block.kernel
    origin = warp.block.origin
    acc = RegTile.zeros(k, warp.shape, kernel.spec.working)
    row = origin.first_row + warp.row.to(kernel.index)
    column = origin.first_column + warp.column.to(kernel.index)
    promotion = Promotion(kernel, acc, origin, row, column)
    sums = RegTile.undefined(k, warp.shape, OPERAND_TYPES[warp.types[0]].sums)
    with pipeline.steps(origin.split.stop) as (depth, stage), promotion.step(sums, depth + pipeline.step):
        mma(sums, *warp.operands(stage), accumulate=False)
    return acc
