"""Fused attention on wgmma, after FlashAttention-3 (Shah et al., 2024).

The kernel is persistent and warp-specialised. A producer loads Q, K and V: see `sm90_loads.py`. Each consumer warpgroup
owns 64 queries. Two things keep the tensor cores busy while a softmax runs:

- Intra-warpgroup pipelining: a step starts its own Q K^T and the previous step's P V together, and does its softmax
  while that P V is still running.
- Ping-pong scheduling: the warpgroups take turns to start their products.
"""

from functools import cache, partial

from gpukit.dtypes import I32
from gpukit.ops.attention.kernels.bias import BiasTiles
from gpukit.ops.attention.kernels.parameters import size
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ops.attention.kernels.results import store_work
from gpukit.ops.attention.kernels.scores import ScoreModifier
from gpukit.ops.attention.kernels.sm90_loads import OperandLoads, OperandPipeline, Steps, producer_work
from gpukit.ops.attention.kernels.spec import AttentionSpec, Split
from gpukit.ops.attention.kernels.work import WorkTile, each_work
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.hopper import fence_proxy_async
from gpukit.ptx.tensor_cores import mma_k, wgmma_wait
from gpukit.ptx.values import Value, maximum, minimum
from gpukit.sizes import round_up
from gpukit.targets import WARP, WARPGROUP
from gpukit.tiles.cp_async import store_warp_tile
from gpukit.tiles.mma import WGMMA_M, hoist_operand_a, mma
from gpukit.tiles.online_softmax import OnlineSoftmax
from gpukit.tiles.reg import MMA_M, RegTile
from gpukit.tiles.roles import PingPong, Roles
from gpukit.tiles.scheduler import TileScheduler
from gpukit.tiles.smem import SmemTile
from gpukit.tiles.tma import PanelBuffers, TmaStore, zero_rows


@cache
def attention_sm90(spec: AttentionSpec, store_buffers: int, scheduler_type: type[TileScheduler]) -> Built:
    threads = WARPGROUP + spec.tiles.warps * WARP
    k = Kernel("attention", spec.target, threads, spec.doc, grid="min(all_tiles, SMs)", registers=255)
    operands = OperandLoads(k, spec)
    output = _Output(k, spec, store_buffers)
    bias = BiasTiles.of(k, spec)
    scheduler = scheduler_type(k, size(k, "all_tiles"))
    barriers = [*operands.barriers, *scheduler.pipelines]
    roles = Roles(k, barriers, [*operands.descriptors, *output.descriptors], producer_work(spec))

    k.phase("Producer")
    numbers = scheduler.tiles(is_producer=True, warpgroup=roles if operands.needs_warps else None)
    with operands.producer(roles), each_work(k, spec, numbers, roles.warp, operands.needs_warps) as work:
        operands.load(work, roles)

    with roles.consumer():
        ping_pong = PingPong(roles)
        with ping_pong.running(), each_work(k, spec, scheduler.tiles(), roles.warp) as work:
            out, softmax = _mainloop(work, operands, bias, ping_pong)
            k.phase("Epilogue: normalise and store")
            store_work(work, out, softmax.finish(), partial(output.store, work.tile))
    return k.finish()


def _mainloop(
    work: WorkTile, operands: OperandLoads, bias: BiasTiles | None, ping_pong: PingPong
) -> tuple[RegTile, OnlineSoftmax]:
    """A consumer's part. Returns the warp's output, not yet normalised, and the softmax that has its sums."""
    k = work.tile.k
    spec = work.tile.spec
    steps = Steps(work)
    queries, keys, values = operands.queries, operands.keys, operands.values
    depth = round_up(spec.dim, mma_k(spec.dtype))  # the rest of the last panel is zeros
    scores = RegTile.undefined(k, (MMA_M, steps.keys))
    out = RegTile.zeros(k, (MMA_M, spec.v_columns))
    p = RegTile.operand_a(k, spec.dtype, scores.shape)
    modifier = _StepScores(work, bias)
    softmax = OnlineSoftmax(k, MMA_M, modifier.softmax_scale)
    q_tile = queries.consumer_wait()
    q = q_tile.slice_rows(ping_pong.roles.warpgroup * WGMMA_M, WGMMA_M).slice_columns(0, depth)
    hoist_operand_a(q)  # Q's descriptors are the same in every step

    k.phase("Prologue: the first step's S = Q K^T and P = softmax(S)")
    with modifier.prefetching(steps.first - steps.keys):
        k_tile = keys.consumer_wait()
        mma(scores, q, k_tile.slice_columns(0, depth).T, accumulate=False)
        wgmma_wait(k, pending=0)
        keys.consumer_release(k_tile)
        queries.consumer_release(q_tile, where=steps.is_last(steps.first))
        modifier.apply_step(scores, steps.first)
        p.set(softmax.update(scores).to(spec.dtype))
    _zero_values_after_last_key(work, values, ping_pong.roles)

    current = k.var(steps.first)
    with steps.after(current) as key, modifier.prefetching(key - steps.keys):
        k.phase("Start this step's S = Q K^T, and the previous step's O += P V")
        k_tile = keys.consumer_wait()
        v_tile = values.consumer_wait()
        with ping_pong.turn():
            mma(scores, q, k_tile.slice_columns(0, depth).T, accumulate=False)
            mma(out, p, v_tile, accumulate=True)

        k.phase("softmax(S), while P V is still running")
        wgmma_wait(k, pending=1)
        keys.consumer_release(k_tile)
        queries.consumer_release(q_tile, where=steps.is_last(key))  # early, so the next Q has time to come
        modifier.apply_step(scores, key)
        weights = softmax.update(scores)
        _keep_exponentials_before_wait(keys, k_tile, softmax)

        k.phase("Finish P V, rescale O, and keep the new P")
        wgmma_wait(k, pending=0)
        values.consumer_release(v_tile)
        softmax.rescale(out)
        p.set(weights.to(spec.dtype))

    k.phase("The last step's O += P V")
    v_tile = values.consumer_wait()
    _zero_values_before_first_key(work, current.snapshot(), v_tile, ping_pong.roles)
    mma(out, p, v_tile, accumulate=True)
    wgmma_wait(k, pending=0)
    values.consumer_release(v_tile)
    return out, softmax


class _StepScores(ScoreModifier):
    """Each warp fetches its own rows of the bias, as soon as it has read the last step's."""

    def __init__(self, work: WorkTile, bias: BiasTiles | None) -> None:
        self._steps = Steps(work)
        super().__init__(work.tile, self._steps.first, bias)
        self._fetch_bias(self._steps.first)

    def _fetch_bias(self, key: Value) -> None:
        if self._bias:
            self._bias.load(self._tile, key, maximum(self._steps.work.stop, 0))
            self.k.cp_async_commit()

    def apply_step(self, scores: RegTile, key: Value) -> None:
        k = self.k
        if self._bias:
            k.cp_async_wait()
            k.warp_barrier()
        self.apply(scores, key)
        if self._bias:
            k.warp_barrier()
            with k.when(~self._steps.is_last(key)):
                self._fetch_bias(key - self._steps.keys)


class _Output:
    """O goes out through shared memory: by TMA where it can, and else by each warp's own stores."""

    def __init__(self, k: Kernel, spec: AttentionSpec, buffers: int) -> None:
        self.k = k
        self._store: TmaStore | PanelBuffers | None = None
        if spec.split is not Split.EVEN:
            kind = TmaStore if "o" in spec.by_tma else PanelBuffers
            self._store = kind(k, "o", spec.dtype, spec.tiles.warps, buffers)
        self.descriptors = [self._store.descriptor] if isinstance(self._store, TmaStore) else []

    def store(self, tile: QueryTile, out: RegTile) -> None:
        k = self.k
        spec = tile.spec
        assert self._store
        if isinstance(self._store, TmaStore):
            self._store.issue(tile.warp, out, [tile.sequence.batch, tile.head, tile.warp_row, k.constant(0, I32)])
            return
        o = tile.warp_rows_of("o", k.output("o", spec.dtype, "shaped as q", spec.width), spec.v_dim)
        for first, panel in self._store.staged(tile.warp, out, wait=lambda _: None):
            k.warp_barrier()
            store_warp_tile(panel, o.from_column(first, spec.v_dim - first), tile.rows - tile.warp_row)


def _keep_exponentials_before_wait(keys: OperandPipeline, k_tile: SmemTile, softmax: OnlineSoftmax) -> None:
    """Left alone, ptxas moves the wait for P V up above the exponentials, and the overlap is lost.

    It does not move that wait past an mbarrier arrival. So this is an arrival that depends on the sums of the
    exponentials, under a condition that is never true. tests/ops/test_sass.py checks the order.
    """
    softmax.k.phase("An arrival that never happens, to keep the exponentials before the wait")
    keys.consumer_release(k_tile, where=minimum(*softmax.row_sum) < 0)


def _zero_values_after_last_key(work: WorkTile, values: OperandPipeline, roles: Roles) -> None:
    """To be aligned, the first step may end past the keys in use. A weight of zero would not hide a NaN in V there."""
    tile = work.tile
    spec = tile.spec
    if spec.key_alignment > 1 and (spec.sequences.kv_len or spec.limits.top_left) and not spec.sequences.page_table:
        end = tile.band.end(tile.sequence.queries.count - 1)
        with tile.k.when(end < work.stop):
            rows = tile.k.constant(spec.tiles.keys, I32)
            _zero_values(values.consumer_wait(advance=False), maximum(rows - (work.stop - end), 0), rows, roles)


def _zero_values_before_first_key(work: WorkTile, first_key: Value, v_tile: SmemTile, roles: Roles) -> None:
    """Likewise, the last step may reach back past every query's window, or into the sequence before."""
    tile = work.tile
    sequences = tile.spec.sequences
    if (tile.spec.limits.window or sequences.cu_seqlens_kv) and not sequences.page_table:
        k = tile.k
        start, _ = tile.band.keys_of(k.constant(0, I32), k.constant(0, I32))  # of the sequence's first query
        first_row = tile.sequence.keys.first
        with k.when(maximum(first_key + first_row, 0) < start + first_row):  # below row 0, the TMA gives zeros
            _zero_values(v_tile, k.constant(0, I32), minimum(start - first_key, v_tile.shape[0]), roles)


def _zero_values(v_tile: SmemTile, first: Value, end: Value, roles: Roles) -> None:
    k = roles.k
    k.phase("Zero the rows of V that no query of the sequence sees")
    zero_rows(v_tile, first, end, k.thread - WARPGROUP, roles.consumers * WARPGROUP)
    fence_proxy_async(k)
    roles.consumer_barrier()
