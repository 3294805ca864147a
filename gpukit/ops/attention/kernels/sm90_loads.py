"""The producer of attention on wgmma.

It loads by TMA where it can. Pages, and the queries of packed heads, are rows with addresses of their own. Those the
whole producer warpgroup gathers by cp.async.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from gpukit.dtypes import I32
from gpukit.ops.attention.kernels.pages import PageWalk
from gpukit.ops.attention.kernels.spec import AttentionSpec
from gpukit.ops.attention.kernels.work import WorkTile
from gpukit.ptx.builder import Kernel
from gpukit.ptx.hopper import TmaDescriptor, fence_proxy_async
from gpukit.ptx.values import Condition, Value, Var
from gpukit.targets import WARP, WARPGROUP
from gpukit.tiles.cp_async import load_warp_tile, rows_between
from gpukit.tiles.pipeline import Pipeline
from gpukit.tiles.roles import ProducerWork, Roles
from gpukit.tiles.smem import SmemTile, Swizzle
from gpukit.tiles.tma import TmaLoad, TmaPipeline

_AXES = "[batch, head, row, dim]"
_PRODUCER_WARPS = WARPGROUP // WARP


class GatherPipeline:
    """As a `TmaPipeline`, for stages that the producer warpgroup fills by cp.async."""

    def __init__(self, k: Kernel, name: str, spec: AttentionSpec, shape: tuple[int, int], stages: int) -> None:
        self.k = k
        self.pointer = k.input(name, spec.dtype, _AXES, spec.width)
        self.barriers = Pipeline(k, name, stages, copying_threads=WARPGROUP)
        self._tiles = SmemTile.allocate(k, f"{name}_tiles", spec.dtype, shape, Swizzle.PANELS, stages)

    @contextmanager
    def producer_fill(self, roles: Roles) -> Iterator[SmemTile]:
        """Waits for an empty stage. It is full once the copies that are started inside have landed."""
        stage = self.barriers.producer_acquire()
        yield self._tiles.stage(stage)
        self.barriers.producer_commit_copies(stage)
        with roles.tma_thread():
            self.barriers.producer_commit(stage)

    def consumer_wait(self, advance: bool = True) -> SmemTile:
        stage = self.barriers.consumer_wait(advance)
        fence_proxy_async(self.k)  # cp.async writes as an ordinary store does, and wgmma reads as the TMA does
        return self._tiles.stage(stage)

    def consumer_release(self, tile: SmemTile, where: Condition = None) -> None:
        assert isinstance(tile.stage_index, Value)
        self.barriers.consumer_release(tile.stage_index, where)


OperandPipeline = TmaPipeline | GatherPipeline


@dataclass(frozen=True)
class Steps:
    """The steps of one piece of work. There is always at least one.

    They go backwards from the last key, so nothing past kv_len is read. The last step may start before the first key,
    even below key 0. Those keys are masked.
    """

    work: WorkTile

    @property
    def keys(self) -> int:
        return self.work.tile.spec.tiles.keys

    @property
    def first(self) -> Value:
        """A step is known by its first key."""
        return self.work.stop - self.keys

    def is_last(self, key: Value) -> Value:
        return key <= self.work.start

    @contextmanager
    def after(self, key: Var) -> Iterator[Value]:
        """A loop over the steps that follow the one at `key`, which it leaves at the last."""
        with self.work.tile.k.repeat(lambda: key > self.work.start):
            key -= self.keys
            yield key.snapshot()


def producer_work(spec: AttentionSpec) -> ProducerWork:
    """Even with the TMA alone, it works out each tile's keys."""
    return "rows" if spec.has_busy_producer else "indices"


class OperandLoads:
    """The pipelines of Q, K and V."""

    def __init__(self, k: Kernel, spec: AttentionSpec) -> None:
        self.k = k
        self.spec = spec
        tiles = spec.tiles

        def pipeline(name: str, rows: int, columns: int, stages: int) -> OperandPipeline:
            shape = rows, columns
            if name in spec.by_tma:
                load = TmaLoad(k, name, spec.dtype, shape, stages, _AXES, panel_bytes=spec.panel_bytes(name))
                return TmaPipeline(k, name, load)
            return GatherPipeline(k, name, spec, shape, stages)

        self.queries = pipeline("q", tiles.queries, spec.padded(spec.dim), 1)
        self.keys = pipeline("k", tiles.keys, spec.padded(spec.dim), tiles.stages)
        self.values = pipeline("v", tiles.keys, spec.v_columns, tiles.stages)
        pipelines = self.queries, self.keys, self.values
        self.barriers = [each.barriers for each in pipelines]
        self.descriptors: list[TmaDescriptor] = [each.descriptor for each in pipelines if isinstance(each, TmaPipeline)]
        self.gathers = len(self.descriptors) < len(pipelines)
        self.needs_warps = spec.has_busy_producer or spec.has_padding_mask

    @contextmanager
    def producer(self, roles: Roles) -> Iterator[None]:
        """The producer's code. It is one thread's, unless it `needs_warps`."""
        with roles.producer_warpgroup(), nullcontext() if self.needs_warps else roles.tma_thread():
            yield
            if self.gathers:  # a thread must outlive its copies
                self.k.cp_async_commit()
                self.k.cp_async_wait()

    def load(self, work: WorkTile, roles: Roles) -> None:
        """V is used a step later than K, so it is loaded a step later, and K never waits for it."""
        k = self.k
        steps = Steps(work)
        load_keys = self._step_loader("k", self.keys, self.spec.dim, work, roles)
        load_values = self._step_loader("v", self.values, self.spec.v_dim, work, roles)
        load_keys(steps.first)
        self._load_queries(work, roles)
        current = k.var(steps.first)
        with steps.after(current) as key:
            load_keys(key)
            load_values(key + steps.keys)
        load_values(current.snapshot())

    def _tma_thread(self, roles: Roles) -> AbstractContextManager[None]:
        return roles.tma_thread() if self.needs_warps else nullcontext()

    def _load_queries(self, work: WorkTile, roles: Roles) -> None:
        tile = work.tile
        queries = tile.sequence.queries
        if isinstance(self.queries, TmaPipeline):
            with self._tma_thread(roles):
                self.queries.producer_load([queries.entry, tile.head], tile.first_row + queries.first)
            return
        count = self.spec.tiles.queries // _PRODUCER_WARPS
        first_row = tile.first_row + self.k.warp * count
        rows = tile.rows_of("q", self.queries.pointer, self.spec.dim, first_row, count)
        with self.queries.producer_fill(roles) as q_tile:
            own_rows = q_tile.slice_rows(self.k.warp * count, count)
            load_warp_tile(own_rows, rows, rows_between(None, tile.rows - first_row))

    def _step_loader(
        self, name: str, pipeline: OperandPipeline, dim: int, work: WorkTile, roles: Roles
    ) -> Callable[[Value], None]:
        """A function that loads K or V for each step in turn, given its first key."""
        tile = work.tile
        keys = tile.sequence.keys
        if isinstance(pipeline, TmaPipeline):

            def by_tma(first_key: Value) -> None:
                with self._tma_thread(roles):
                    pipeline.producer_load([keys.entry, tile.kv_head], first_key + keys.first)

            return by_tma

        table = self.spec.sequences.page_table
        assert table
        pages = PageWalk(tile, table, Steps(work).first, self.k.warp, _PRODUCER_WARPS)
        in_use = tile.band.keys_of(self.k.constant(0, I32), tile.sequence.queries.count - 1)

        def by_pages(first_key: Value) -> None:
            with pipeline.producer_fill(roles) as target:
                pages.next().load(name, pipeline.pointer, dim, target, *in_use)

        return by_pages
