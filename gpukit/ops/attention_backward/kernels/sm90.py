"""The backward pass on wgmma, after FlashAttention-3 (Shah et al., 2024).

The products are those of `sm80.py`. A producer thread loads the tiles by TMA, and each consumer warpgroup owns 64 rows.
`sm90_dq.py` has dQ's way to global memory.
"""

from functools import cache

from gpukit.dtypes import F32, I32
from gpukit.ops.attention_backward.kernels.gradients import Owned, StepTerms, TileGradients
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile, StreamStep, StreamWalk
from gpukit.ops.attention_backward.kernels.results import store_gradients
from gpukit.ops.attention_backward.kernels.row_terms import padded_row, row_term
from gpukit.ops.attention_backward.kernels.sm90_dq import DqPipeline
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.ptx import hopper
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.hopper import MBarrier
from gpukit.ptx.tensor_cores import wgmma_wait
from gpukit.ptx.values import Value, maximum, minimum
from gpukit.targets import WARP, WARPGROUP
from gpukit.tiles.mma import WGMMA_M, load_operand_a, mma
from gpukit.tiles.pipeline import Pipeline
from gpukit.tiles.reg import MMA_M, RegTile
from gpukit.tiles.roles import ProducerWork, Roles
from gpukit.tiles.smem import SmemTile
from gpukit.tiles.tma import TmaLoad, zero_rows

_FEW_SUMS = 160  # with which a consumer has registers to spare
_FEW_COLUMNS = 128  # more take so many boxes that the producer would spill


@cache
def backward_sm90(spec: BackwardSpec) -> Built:
    k = Kernel(spec.name, spec.target, WARPGROUP + spec.warps * WARP, spec.doc, registers=255)
    tile = OwnedTile(k, spec, spec.owns_keys, spec.rows)
    walk = StreamWalk(tile)
    operands = _TmaOperands(tile, walk)
    ds_shared = DqPipeline.barrier(k, spec)
    descriptors = [load.descriptor for load in operands.loads.values()]
    roles = Roles(k, [operands.owned, operands.steps], descriptors, _producer_work(spec))

    k.phase("Producer")
    with roles.producer():
        operands.load()
    with roles.consumer():
        dq = DqPipeline(tile, operands.tiles["k"], roles, ds_shared) if ds_shared else None
        sums = _mainloop(tile, walk, operands, roles, dq)
        roles.consumer_barrier()  # the other warps may still be reading this one's rows
        store_gradients(tile, roles.warp, sums, operands.tiles)
    return k.finish()


def _producer_work(spec: BackwardSpec) -> ProducerWork:
    """The producer gives up most registers where the consumers are short of them, and its own loop is simple."""
    is_simple = max(spec.dim, spec.v_dim) <= _FEW_COLUMNS and not spec.sequences.cu_seqlens_q
    return "loads" if is_simple and spec.sums > _FEW_SUMS else "indices"


def _mainloop(
    tile: OwnedTile, walk: StreamWalk, operands: "_TmaOperands", roles: Roles, dq: DqPipeline | None
) -> dict[str, RegTile]:
    """A consumer's part. Returns the warp's rows of the gradients that the block owns."""
    k = tile.k
    spec = tile.spec
    sums = {name: RegTile.zeros(k, (MMA_M, spec.columns(name))) for name in spec.kept_gradients}
    gradients = TileGradients(tile, roles.warp)
    owned = operands.wait_for_owned(roles)
    cursor = walk.cursor()

    with k.loop(0, walk.count) as number:
        step = cursor.next()
        stage = operands.wait_for_step(step, roles)
        streamed = [operands.tiles[name].stage(stage) for name in spec.streamed]
        for part in gradients.of_step(step, owned, streamed, operands.terms(stage)):
            if dq:
                dq.share(part)
            if part.p:
                k.phase("Start dV += P^T dO")
                mma(sums["dv"], part.p, part.streamed[1], accumulate=True)
            if dq and part.is_last:
                dq.start()
            if part.ds:
                k.phase("Start dK += dS^T Q" if spec.owns_keys else "Start dQ += dS K")
                mma(sums[f"d{spec.owned[0]}"], part.ds, part.streamed[0], accumulate=True)
            if dq and part.is_last:
                dq.finish(pending=1, is_real=number > 0)
                dq.remember(step)
            elif spec.streamed_terms and part.is_last:  # one lane will release them to the TMA. `finish` does this too
                hopper.fence_proxy_async(k)
                k.warp_barrier()
            wgmma_wait(k, pending=0)
        operands.steps.consumer_release(stage)
    if dq:
        dq.drain(is_real=walk.count > 0)
    return sums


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

    def wait_for_owned(self, roles: Roles) -> Owned:
        """Returns the left operands of S and dP."""
        spec = self.spec
        tile = self._tile
        self.owned.consumer_wait()
        if spec.owns_keys and spec.may_have_unused_keys:
            first, end = (key - tile.first_row for key in tile.keys_in_use)
            self._zero_outside([self.tiles[name] for name in spec.loaded], first, end, roles)
        own = [self.tiles[name].slice_columns(0, spec.depth(name)) for name in spec.loaded]
        if spec.holds_owned:
            return [load_operand_a(rows.slice_rows(roles.warp * MMA_M, MMA_M)) for rows in own]
        return [rows.slice_rows(roles.warpgroup * WGMMA_M, WGMMA_M) for rows in own]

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
