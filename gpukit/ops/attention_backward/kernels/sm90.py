"""The backward pass on wgmma, after FlashAttention-3 (Shah et al., 2024).

The products are those of `sm80.py`. A producer thread loads the tiles by TMA, and each consumer warpgroup owns 64 rows.
Each warp stages its part of dQ in shared memory, and adds it to global memory with one bulk reduction.
"""

from functools import cache

from gpukit.dtypes import F32, I32
from gpukit.ops.attention_backward.kernels.gradients import StepTerms, TileGradients
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile, StreamStep, StreamWalk
from gpukit.ops.attention_backward.kernels.results import FRAGMENT, DqSlice, fragments, store_gradients, write_rows
from gpukit.ops.attention_backward.kernels.row_terms import padded_row, row_term
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.ptx import hopper
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.hopper import MBarrier
from gpukit.ptx.tensor_cores import wgmma_wait
from gpukit.ptx.values import Value, maximum, minimum
from gpukit.ptx.vectors import Vector
from gpukit.targets import WARP, WARPGROUP
from gpukit.tiles.mma import WGMMA_M, mma
from gpukit.tiles.pipeline import Pipeline
from gpukit.tiles.reg import MMA_M, RegTile
from gpukit.tiles.roles import Roles
from gpukit.tiles.smem import SmemTile, Swizzle
from gpukit.tiles.tma import TmaLoad, zero_rows


@cache
def backward_sm90(spec: BackwardSpec) -> Built:
    k = Kernel(spec.name, spec.target, WARPGROUP + spec.warps * WARP, spec.doc, registers=255)
    tile = OwnedTile(k, spec, spec.owns_keys, spec.rows)
    walk = StreamWalk(tile)
    operands = _TmaOperands(tile, walk)
    roles = Roles(k, [operands.owned, operands.steps], [load.descriptor for load in operands.loads.values()])

    k.phase("Producer")
    with roles.producer():
        operands.load()
    with roles.consumer():
        sums = _mainloop(tile, walk, operands, roles)
        roles.consumer_barrier()  # the other warps may still be reading this one's rows
        store_gradients(tile, roles.warp, sums, operands.tiles)
    return k.finish()


def _mainloop(tile: OwnedTile, walk: StreamWalk, operands: "_TmaOperands", roles: Roles) -> dict[str, RegTile]:
    """A consumer's part. Returns the warp's rows of the gradients that the block owns."""
    k = tile.k
    spec = tile.spec
    sums = {name: RegTile.zeros(k, (MMA_M, spec.columns(name))) for name in spec.kept_gradients}
    gradients = TileGradients(tile, roles.warp)
    dq = _DqAdder(tile, operands.tiles["k"], roles) if spec.adds_dq else None
    owned = operands.wait_for_owned(roles)
    cursor = walk.cursor()

    with k.loop(0, walk.count) as number:
        step = cursor.next()
        stage = operands.wait_for_step(step, roles)
        streamed = [operands.tiles[name].stage(stage) for name in spec.streamed]
        p, ds = _weights_and_gradients(gradients, owned, streamed, step, operands.terms(stage))
        if dq:
            dq.share(ds, number)
        if "dv" in sums:
            k.phase("Start dV += P^T dO")
            mma(sums["dv"], p, streamed[1], accumulate=True)
        if spec.needs_ds:
            k.phase("Start dK += dS^T Q" if spec.owns_keys else "Start dQ += dS K")
            mma(sums[f"d{spec.owned[0]}"], ds, streamed[0], accumulate=True)
        if dq:
            dq.start(number)
        wgmma_wait(k, pending=int(spec.adds_dq))
        operands.steps.consumer_release(stage)
        if dq:
            dq.finish(step)
    return sums


def _weights_and_gradients(
    gradients: TileGradients, owned: list[SmemTile], streamed: list[SmemTile], step: StreamStep, terms: StepTerms
) -> tuple[RegTile, RegTile]:
    """P and dS, as left operands. The exponentials run while dP is still in flight."""
    k = gradients.k
    spec = gradients.spec
    k.phase("Start S = Q K^T and dP = dO V^T")
    s, dp = (RegTile.undefined(k, (MMA_M, spec.step)) for _ in range(2))
    for product, left, right in zip((s, dp) if spec.needs_ds else (s,), owned, streamed, strict=False):
        mma(product, left, right.slice_columns(0, left.shape[1]).T, accumulate=False)
    overlaps = spec.needs_ds and not spec.scores.softcap  # there are no registers to hold a cap's derivatives
    wgmma_wait(k, pending=int(overlaps))
    gradients.weigh(s, step, terms)
    if overlaps:
        wgmma_wait(k, pending=0)

    p, ds = (RegTile.operand_a(k, spec.dtype, s.shape) for _ in range(2))
    if spec.needs_ds:
        gradients.differentiate(dp, s, step, terms)
        ds.set(dp.to(spec.dtype))
    if "dv" in spec.gradients:
        p.set(s.to(spec.dtype))
    return p, ds


class _DqAdder:
    """dQ sums over all the block's keys, so the warpgroups exchange their dS. Two buffers take turns to hold it."""

    def __init__(self, tile: OwnedTile, keys: SmemTile, roles: Roles) -> None:
        self.k = k = tile.k
        spec = tile.spec
        self._roles = roles
        self._slice = DqSlice(tile, roles.warp)
        self._keys = keys.slice_columns(self._slice.first_column, spec.dq_slice_columns)
        self._ds = SmemTile.allocate(k, "ds_tiles", spec.dtype, (spec.rows, spec.step), Swizzle.PANELS, spec.ds_stages)
        self._dq = RegTile.undefined(k, self._slice.shape)
        self._count = MMA_M * spec.dq_slice_columns
        self._staged = k.shared("dq_staged", F32, spec.warps * self._count) + roles.warp * self._count

    def _buffer(self, number: Value) -> SmemTile:
        return self._ds.stage(number % self._ds.stages)

    def share(self, ds: RegTile, number: Value) -> None:
        write_rows(self._buffer(number), self._roles.warp * MMA_M, ds)
        hopper.fence_proxy_async(self.k)

    def start(self, number: Value) -> None:
        self.k.phase("Start dQ = dS K, once every warp has shared its dS")
        self._roles.consumer_barrier()
        ds = self._buffer(number).T.slice_rows(self._slice.first_row // WGMMA_M * WGMMA_M, WGMMA_M)
        mma(self._dq, ds, self._keys, accumulate=False)

    def finish(self, step: StreamStep) -> None:
        k = self.k
        k.phase("Add dQ to global memory")
        hopper.bulk_wait_read(k, pending=0)
        k.warp_barrier()
        wgmma_wait(k, pending=0)
        for number, fragment in enumerate(fragments(self._dq)):
            (self._staged + k.lane * FRAGMENT + number * FRAGMENT * WARP).store(Vector.pack(fragment, F32))
        hopper.fence_proxy_async(k)
        k.warp_barrier()
        with k.when(hopper.elect(k)):
            hopper.bulk_add(self._slice.sums(step), self._staged, self._count)


class _TmaOperands:
    """Two pipelines: one for the block's own tiles, which are loaded once, and one for the steps."""

    def __init__(self, tile: OwnedTile, walk: StreamWalk) -> None:
        self.k = k = tile.k
        self.spec = spec = tile.spec
        self._tile = tile
        self._walk = walk
        self.owned = Pipeline(k, "owned", 1)
        self.steps = Pipeline(k, "steps", spec.stages)

        def allocate(name: str, rows: int, stages: int) -> TmaLoad:
            return TmaLoad(k, name, spec.dtype, (rows, spec.columns(name)), stages, "[batch, head, row, dim]")

        self.loads = {name: allocate(name, spec.rows, 1) for name in spec.owned}
        self.loads |= {name: allocate(name, spec.step, spec.stages) for name in spec.streamed}
        self.tiles = {name: load.tile for name, load in self.loads.items()}
        self._terms = {name: k.shared(f"{name}_steps", F32, spec.stages * spec.step) for name in spec.streamed_terms}

    def terms(self, stage: Value) -> StepTerms:
        return {name: stages + stage * self.spec.step for name, stages in self._terms.items()}

    def load(self) -> None:
        """The producer's part."""
        k = self.k
        spec = self.spec
        tile = self._tile
        self._fill(self.owned, k.constant(0, I32), spec.loaded, tile.own_head, tile.first_row)
        cursor = self._walk.cursor()
        with k.loop(0, self._walk.count):
            step = cursor.next()
            stage = self.steps.producer_acquire()
            head = step.head if spec.owns_keys else tile.kv_head
            term_bytes = len(self._terms) * spec.step * F32.size
            full = self._fill(self.steps, stage, spec.streamed, head, step.first_row, term_bytes)
            for name, target in self.terms(stage).items():
                source = row_term(k, name, spec.dtype) + padded_row(k, spec, tile.sequence, head, step.first_row)
                hopper.bulk_load(target, source, spec.step, full)

    def _fill(
        self, pipeline: Pipeline, stage: Value, names: tuple[str, ...], head: Value, row: Value, more_bytes: int = 0
    ) -> MBarrier:
        full = pipeline.producer_expect(stage, sum(self.tiles[name].stage_bytes for name in names) + more_bytes)
        for name in names:
            rows = self._tile.range_of(name)
            self.loads[name].issue(stage, [rows.entry, head, row + rows.first, row * 0], full)
        return full

    def wait_for_owned(self, roles: Roles) -> list[SmemTile]:
        """Returns the warpgroup's rows, as the left operands of S and dP."""
        spec = self.spec
        tile = self._tile
        self.owned.consumer_wait()
        if spec.owns_keys and spec.may_have_unused_keys:
            first, end = (key - tile.first_row for key in tile.keys_in_use)
            self._zero_outside([self.tiles[name] for name in spec.loaded], first, end, roles)
        own = {name: self.tiles[name].slice_rows(roles.warpgroup * WGMMA_M, WGMMA_M) for name in spec.owned}
        return [rows.slice_columns(0, spec.depth(name)) for name, rows in own.items()]

    def wait_for_step(self, step: StreamStep, roles: Roles) -> Value:
        """Returns its stage."""
        spec = self.spec
        stage = self.steps.consumer_wait()
        if spec.sequences.cu_seqlens_q if spec.owns_keys else spec.may_have_unused_keys:
            end = self._tile.sequence.queries.count if spec.owns_keys else self._tile.keys_in_use[1]
            tiles = [self.tiles[name].stage(stage) for name in spec.streamed]
            self._zero_outside(tiles, None, end - step.first_row, roles)
        return stage

    def _zero_outside(self, tiles: list[SmemTile], first: Value | None, end: Value, roles: Roles) -> None:
        """A box may reach unused keys, or the next sequence. A weight of zero would not hide a NaN there."""
        k = self.k
        rows = k.constant(tiles[0].shape[0], I32)
        with k.when(end < rows if first is None else (first > 0) | (end < rows)):
            k.phase("Zero the rows that are not in use")
            end = maximum(end, 0)
            unused = [(end, rows)] if first is None else [(end, rows), (rows * 0, minimum(minimum(first, end), rows))]
            for tile in tiles:
                for start, stop in unused:
                    zero_rows(tile, minimum(start, rows), stop, k.thread - WARPGROUP, roles.consumers * WARPGROUP)
            hopper.fence_proxy_async(k)
            roles.consumer_barrier()
