"""The backward pass on mma.sync, after FlashAttention-2 (Dao, 2023).

A block owns a tile of K and V, keeps their gradients in registers, and streams Q and dO past them. It computes the
transposes of S and dP, so that P and dS are the left operands of dV and dK as they lie in registers. Only dS passes
through shared memory, for dQ, which is added to global memory atomically.

With the sides swapped, the same kernel makes dQ alone, with no atomics.
"""

from functools import cache

from gpukit.dtypes import F32, I32
from gpukit.ops.attention_backward.kernels.gradients import StepTerms, TileGradients
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile, StreamStep, StreamWalk
from gpukit.ops.attention_backward.kernels.results import DqSlice, fragments, store_gradients, write_rows
from gpukit.ops.attention_backward.kernels.row_terms import padded_row, row_term
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, select
from gpukit.targets import VECTOR_BYTES, WARP
from gpukit.tiles.cp_async import CpAsyncPipeline, DeferredStore, load_tile, store_all
from gpukit.tiles.mma import mma
from gpukit.tiles.reg import MMA_M, RegTile
from gpukit.tiles.smem import SmemTile, Swizzle


@cache
def backward_sm80(spec: BackwardSpec) -> Built:
    k = Kernel(spec.name, spec.target, spec.warps * WARP, spec.doc, registers=255)
    tile = OwnedTile(k, spec, spec.owns_keys, spec.rows)
    walk = StreamWalk(tile)
    operands = _CopiedOperands(tile)

    k.phase("Fetch the block's own tiles, and the first steps")
    operands.load_owned()
    pipeline = operands.pipeline(walk)
    s_left, dp_left = (operands.warp_rows(name) for name in spec.owned)
    sums = {name: RegTile.zeros(k, (MMA_M, spec.columns(name))) for name in spec.kept_gradients}
    gradients = TileGradients(tile, k.warp)
    cursor = walk.cursor()

    with pipeline.steps(walk.count) as (_, stage):
        step = cursor.next()
        s_right, dp_right = (operands.tiles[name].stage(stage) for name in spec.streamed)
        terms = operands.terms(stage)
        k.phase("S = Q K^T")
        p = RegTile.undefined(k, (MMA_M, spec.step))
        mma(p, s_left, s_right.T, accumulate=False)
        gradients.weigh(p, step, terms)
        if "dv" in sums:
            k.phase("dV += P^T dO")
            mma(sums["dv"], p.to(spec.dtype), dp_right, accumulate=True)
        if spec.needs_ds:
            k.phase("dP = dO V^T")
            dp = RegTile.undefined(k, p.shape)
            mma(dp, dp_left, dp_right.T, accumulate=False)
            gradients.differentiate(dp, p, step, terms)
            ds = RegTile.operand_a(k, spec.dtype, dp.shape)
            ds.set(dp.to(spec.dtype))
            k.phase("dK += dS^T Q" if spec.owns_keys else "dQ += dS K")
            mma(sums[f"d{spec.owned[0]}"], ds, s_right, accumulate=True)
        if spec.adds_dq:
            _add_dq(tile, step, ds, operands.tiles["k"])

    pipeline.drain()
    store_gradients(tile, k.warp, sums, operands.tiles)
    return k.finish()


def _add_dq(tile: OwnedTile, step: StreamStep, ds: RegTile, keys: SmemTile) -> None:
    """dQ sums over all the block's keys, so the warps first exchange their dS."""
    k = tile.k
    spec = tile.spec
    k.phase("dQ += dS K, in global memory")
    ds_tile = SmemTile.allocate(k, "ds_tile", spec.dtype, (spec.rows, spec.step), Swizzle.ROWS)
    write_rows(ds_tile, k.warp * MMA_M, ds)
    k.barrier()
    own = DqSlice(tile, k.warp)
    dq = RegTile.undefined(k, own.shape)
    left = ds_tile.T.slice_rows(own.first_row, MMA_M)
    mma(dq, left, keys.slice_columns(own.first_column, own.shape[1]), accumulate=False)
    sums = own.sums(step) + k.lane
    for number, value in enumerate(value for fragment in fragments(dq) for value in fragment):
        (sums + number * WARP).atomic_add(value)


class _CopiedOperands:
    """Q, K, V, dO and the row terms, on their way to shared memory by cp.async."""

    def __init__(self, tile: OwnedTile) -> None:
        self.k = k = tile.k
        self.spec = spec = tile.spec
        self._tile = tile

        def allocate(name: str, rows: int, stages: int) -> SmemTile:
            return SmemTile.allocate(k, f"{name}_tiles", spec.dtype, (rows, spec.columns(name)), Swizzle.ROWS, stages)

        self.tiles = {name: allocate(name, spec.rows, 1) for name in spec.owned}
        self.tiles |= {name: allocate(name, spec.step, spec.stages) for name in spec.streamed}
        self._terms = {name: k.shared(f"{name}_steps", F32, spec.stages * spec.step) for name in spec.streamed_terms}

    def _input(self, name: str) -> Pointer:
        return self.k.input(name, self.spec.dtype, "[batch, head, row, dim]", self.spec.width)

    def warp_rows(self, name: str) -> SmemTile:
        return self.tiles[name].slice_rows(self.k.warp * MMA_M, MMA_M).slice_columns(0, self.spec.depth(name))

    def terms(self, stage: Value | int) -> StepTerms:
        return {name: stages + stage * self.spec.step for name, stages in self._terms.items()}

    def load_owned(self) -> None:
        """Keys that no query sees become zeros, since a weight of zero would not hide a NaN."""
        tile = self._tile
        skipped = None
        end = tile.in_use
        if self.spec.owns_keys:
            first, end = tile.keys_in_use
            skipped = first - tile.first_row if self.spec.limits.window else None
        for name in self.spec.loaded:
            rows = tile.rows_of(name, self._input(name), tile.own_head, tile.first_row)
            load_tile(self.tiles[name], rows, end - tile.first_row, skipped)

    def pipeline(self, walk: StreamWalk) -> CpAsyncPipeline:
        k = self.k
        spec = self.spec
        tile = self._tile
        cursor = walk.cursor()
        width = VECTOR_BYTES // F32.size

        def load(number: Value, stage: Value | int) -> DeferredStore:
            step = cursor.next()
            exists = number < walk.count
            head = step.head if spec.owns_keys else tile.kv_head
            for name in spec.streamed:
                rows = tile.rows_of(name, self._input(name), head, step.first_row)
                load_tile(self.tiles[name].stage(stage), rows, select(exists, walk.stop - step.first_row, 0))
            own = k.thread * width
            for name, target in self.terms(stage).items():
                source = row_term(k, name, spec.dtype) + padded_row(k, spec, tile.sequence, head, step.first_row + own)
                (target + own).copy_async(source, width, where=exists & (own < spec.step))
            return store_all([])

        return CpAsyncPipeline(k, spec.stages, k.constant(0, I32), 1, load, is_async=True)
