"""Fused attention on mma.sync, after FlashAttention-2 (Dao, 2023). A block owns a tile of queries, and streams K and V
past it. Decoding is the same kernel, with heads packed and keys split: see `work.py`.
"""

from contextlib import nullcontext
from functools import cache, partial

from gpukit.dtypes import I32, U32
from gpukit.ops.attention.kernels.bias import BiasTiles
from gpukit.ops.attention.kernels.pages import PageWalk
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ops.attention.kernels.results import store_work
from gpukit.ops.attention.kernels.scores import ScoreModifier
from gpukit.ops.attention.kernels.spec import AttentionSpec, Split
from gpukit.ops.attention.kernels.work import WorkTile, each_work
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.values import Value
from gpukit.ptx.vectors import Vector
from gpukit.targets import WARP, Feature
from gpukit.tiles.cp_async import (
    CpAsyncPipeline,
    DeferredStore,
    load_tile,
    load_warp_tile,
    rows_between,
    store_all,
    store_warp_tile,
)
from gpukit.tiles.mma import hoist_operand_a, load_operand_a, mma
from gpukit.tiles.online_softmax import OnlineSoftmax, RowSum
from gpukit.tiles.reg import QUAD, RegTile, accumulator_first_column
from gpukit.tiles.smem import SmemTile, Swizzle

_MOST_Q_REGISTERS = 32


@cache
def attention_sm80(spec: AttentionSpec) -> Built:
    k = _kernel(spec)
    operands = _StagedOperands(k, spec)
    with each_work(k, spec, nullcontext(k.block), k.warp) as work:
        out, sums = _mainloop(work, operands)
        store_work(work, out, sums, partial(_store_output, work.tile, operands.q_smem))
    return k.finish()


def _mainloop(work: WorkTile, operands: "_StagedOperands") -> tuple[RegTile, list[RowSum]]:
    """Returns the warp's output over the work's keys, not yet normalised, and the sums of its rows."""
    tile = work.tile
    k = tile.k
    spec = tile.spec
    warp_rows = spec.tiles.warp_rows

    k.phase("Fetch Q, and the first tiles of K and V")
    operands.load_q(tile)
    pipeline = operands.kv_pipeline(work)
    q = operands.warp_q(pipeline)
    out = RegTile.zeros(k, (warp_rows, spec.v_columns))
    modifier = ScoreModifier(tile, work.start, operands.bias)
    softmax = OnlineSoftmax(k, warp_rows, modifier.softmax_scale)

    with (
        pipeline.steps(work.stop) as (key, stage),
        modifier.prefetching(key + spec.tiles.keys),
        k.when(modifier.sees_any(key)),
    ):
        k.phase("S = Q K^T")
        scores = RegTile.undefined(k, (warp_rows, spec.tiles.keys))
        mma(scores, q, operands.k_smem.stage(stage).T, accumulate=False)
        modifier.apply(scores, key, stage)
        k.phase("P = softmax(S), then O += P V")
        p = softmax.update(scores, out)
        mma(out, p.to(spec.dtype), operands.v_smem.stage(stage), accumulate=True)

    k.phase("Normalise and store")
    pipeline.drain()
    return out, softmax.finish()


def _kernel(spec: AttentionSpec) -> Kernel:
    """Unasked, ptxas spills to fit a small kernel in 128 registers, so this asks for what the tiles need."""
    tiles = spec.tiles
    out_q_and_scores = tiles.warp_rows * (spec.v_columns + spec.padded(spec.dim) // 2 + tiles.keys) // WARP
    registers = out_q_and_scores + (96 if spec.has_more_to_hold else 64)
    grid = "any" if spec.split is Split.STREAM_K else "all_tiles"
    return Kernel("attention", spec.target, tiles.warps * WARP, spec.doc, grid, registers if registers <= 200 else 0)


class _StagedOperands:
    """Q, K, V and the bias, on their way from global memory to shared memory."""

    def __init__(self, k: Kernel, spec: AttentionSpec) -> None:
        self.k = k
        self.spec = spec
        tiles = spec.tiles
        self._pointers = {name: k.input(name, spec.dtype, "[batch, head, row, dim]", spec.width) for name in "qkv"}

        def allocate(name: str, rows: int, dim: int, stages: int = 1) -> SmemTile:
            return SmemTile.allocate(k, name, spec.dtype, (rows, spec.padded(dim)), Swizzle.ROWS, stages)

        self.q_smem = allocate("q_tile", tiles.queries, spec.dim)
        self.k_smem = allocate("k_tiles", tiles.keys, spec.dim, tiles.stages)
        self.v_smem = allocate("v_tiles", tiles.keys, spec.v_dim, tiles.stages)
        self.bias = BiasTiles.of(k, spec)
        self._warp_q = self.q_smem.slice_rows(k.warp * tiles.warp_rows, tiles.warp_rows)

    def load_q(self, tile: QueryTile) -> None:
        rows = tile.warp_rows_of("q", self._pointers["q"], self.spec.dim)
        store = load_warp_tile(self._warp_q, rows, rows_between(None, tile.rows - tile.warp_row))
        store()

    def kv_pipeline(self, work: WorkTile) -> CpAsyncPipeline:
        """Starts loading the first steps."""
        k = self.k
        spec = self.spec
        tile = work.tile
        operands = {"k": (self.k_smem, spec.dim), "v": (self.v_smem, spec.v_dim)}
        # The first step may start early, to be aligned. A weight of zero would not hide a NaN in V before the window.
        oldest = tile.band.start(k.constant(0, I32)) if spec.key_alignment > 1 else None
        table = spec.sequences.page_table
        pages = table and PageWalk(tile, table, work.start, k.warp, spec.tiles.warps)
        matrices = {
            name: tile.sequence.keys.of_head(k, name, self._pointers[name], tile.kv_head, dim)
            for name, (_, dim) in operands.items()
        }

        def load(key: Value, stage: Value | int) -> DeferredStore:
            first = oldest if isinstance(stage, int) and stage == 0 else None
            step = pages and pages.next()
            stores = [self.bias.load(tile, key, work.stop, stage)] if self.bias else []
            for name, (smem, dim) in operands.items():
                if step:
                    stores.append(step.load(name, self._pointers[name], dim, smem.stage(stage), first, work.stop))
                else:
                    skipped = None if first is None else first - key
                    stores.append(load_tile(smem.stage(stage), matrices[name].from_row(key), work.stop - key, skipped))
            return store_all(stores)

        return CpAsyncPipeline(k, spec.tiles.stages, work.start, spec.tiles.keys, load, k.target.has(Feature.CP_ASYNC))

    def warp_q(self, pipeline: CpAsyncPipeline) -> RegTile | SmemTile:
        """This warp's rows of Q: in registers if they are few and have many keys to meet, and else where they are."""
        q = self._warp_q
        hoist_operand_a(q)
        registers = q.shape[0] * q.shape[1] * q.dtype.size // (U32.size * WARP)
        if registers > _MOST_Q_REGISTERS or self.spec.packs_heads:
            return q
        pipeline.drain()
        return load_operand_a(q)


def _store_output(tile: QueryTile, q_smem: SmemTile, out: RegTile) -> None:
    """O passes through the warp's own rows of Q's tile, so that global memory gets whole vectors."""
    k = tile.k
    spec = tile.spec
    rows, columns = spec.tiles.warp_rows, q_smem.shape[1]
    o = tile.warp_rows_of("o", k.output("o", spec.dtype, "shaped as q", spec.width), spec.v_dim)
    for first in range(0, spec.v_dim, columns):  # more than once only if V is wider than Q
        own = out.slice_columns(first, columns)
        for index, row in enumerate(own.rows):
            for group in range(len(row) // 2):
                vector = q_smem.vectors.at(k.warp * rows + k.lane // QUAD, 0, 8 * index, group)
                (vector + accumulator_first_column(k)).store(Vector.pack(row[2 * group : 2 * group + 2], spec.dtype))
        k.warp_barrier()
        part = o.from_column(first, min(columns, spec.v_dim - first))
        store_warp_tile(q_smem.slice_rows(k.warp * rows, rows), part, tile.rows - tile.warp_row)
        if first + columns < spec.v_dim or spec.split is Split.STREAM_K:  # the rows are written again
            k.warp_barrier()
