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
from gpukit.ptx.warp import shuffle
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
    owned = [operands.warp_rows(name) for name in spec.owned]
    sums = {name: RegTile.zeros(k, (MMA_M, spec.columns(name))) for name in spec.kept_gradients}
    gradients = TileGradients(tile, k.warp)
    ds_shape = spec.rows, spec.step
    ds_tile = SmemTile.allocate(k, "ds_tile", spec.dtype, ds_shape, Swizzle.ROWS) if spec.adds_dq else None
    cursor = walk.cursor()

    with pipeline.steps(walk.count) as (_, stage):
        step = cursor.next()
        streamed = [operands.tiles[name].stage(stage) for name in spec.streamed]
        for part in gradients.of_step(step, owned, streamed, operands.terms(stage)):
            if part.ds and ds_tile:
                write_rows(ds_tile, _unhoisted_warp(k) * MMA_M, part.ds, part.first)
            if ds_tile and part.is_last:
                k.barrier()  # if products came before it, ptxas would load their operands early, and spill
            if part.p:
                k.phase("dV += P^T dO")
                mma(sums["dv"], part.p, part.streamed[1], accumulate=True)
            if part.ds:
                k.phase("dK += dS^T Q" if spec.owns_keys else "dQ += dS K")
                mma(sums[f"d{spec.owned[0]}"], part.ds, part.streamed[0], accumulate=True)
        if ds_tile:
            _add_dq(tile, step, ds_tile, operands.tiles["k"])

    pipeline.drain()
    store_gradients(tile, k.warp, sums, operands.tiles)
    return k.finish()


def _unhoisted_warp(k: Kernel) -> Value:
    """ptxas would hold dQ's addresses through the whole loop, and spill. It cannot hoist them past a shuffle."""
    return shuffle(k.warp, "idx", 0)


def _add_dq(tile: OwnedTile, step: StreamStep, ds_tile: SmemTile, keys: SmemTile) -> None:
    """dQ sums over all the block's keys, so it takes every warp's dS."""
    k = tile.k
    k.phase("dQ += dS K, in global memory")
    own = DqSlice(tile, _unhoisted_warp(k))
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
