"""Tiles on their way in and out through the tensor memory accelerator (TMA).

A corner is the coordinates of a tile's first element in its tensor, outermost first. What lies outside the tensor is
loaded as zeros, and is not stored.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gpukit.dtypes import U32, DType
from gpukit.layouts import Layout
from gpukit.ptx import hopper
from gpukit.ptx.builder import Kernel
from gpukit.ptx.hopper import MBarrier, TmaDescriptor
from gpukit.ptx.tensor_cores import mma_k
from gpukit.ptx.values import Condition, Value
from gpukit.ptx.vectors import Vector
from gpukit.sizes import ceil_div
from gpukit.targets import VECTOR_BYTES
from gpukit.tensor_maps import TensorMap
from gpukit.tiles.pipeline import Pipeline
from gpukit.tiles.reg import MMA_M, MMA_N, QUAD, RegTile, accumulator_first_column
from gpukit.tiles.smem import PANEL_BYTES, SmemTile, Swizzle, panel_columns


def panel_map(buffer: str, layout: Layout, rows: int, panel_bytes: int = PANEL_BYTES) -> TensorMap:
    """The tensor map for boxes of one panel. An axis of 1 may have any stride, so it gets one that the driver takes."""
    columns = panel_columns(layout.dtype, panel_bytes)
    outer_axes = zip(layout.shape[:-1], layout.strides[:-1], strict=True)
    outer = [columns if extent == 1 else stride for extent, stride in outer_axes]
    box = (*[1] * (layout.rank - 2), rows, columns)
    return TensorMap(buffer, layout.dtype, layout.shape, (*outer, layout.strides[-1]), box, panel_bytes)


class TmaLoad:
    """One operand's stages in shared memory, and the tensor map that fills them."""

    def __init__(
        self,
        k: Kernel,
        name: str,
        dtype: DType,
        shape: tuple[int, int],
        stages: int,
        doc: str = "",
        multicast: bool = False,
        panel_bytes: int = PANEL_BYTES,
    ) -> None:
        """With `multicast`, the cluster's blocks want the same tile, and each loads a part of its rows for all."""
        self.descriptor = TmaDescriptor(k, name, doc)
        self._rank = k.cluster_rank if multicast else 0
        self._blocks = k.cluster if multicast else 1
        self.tile = SmemTile.allocate(k, f"{name}_tiles", dtype, shape, Swizzle.PANELS, stages, panel_bytes)

    def issue(self, stage: Value, corner: Sequence[Value], full: MBarrier) -> None:
        """Starts loading a tile into `stage`, a panel at a time. The copies report their bytes to `full`."""
        *outer, row, column = corner
        rows, columns = self.tile.shape
        width = self.tile.panel_columns
        start = self.tile.stage(stage).start
        first = self._rank * (rows // self._blocks)
        for across in range(0, columns, width):
            panel = start + first * width + across * rows
            self.descriptor.load(panel, [*outer, row + first, column + across], full, self._blocks)


class TmaPipeline:
    """A pipeline that carries one operand, and so hands out tiles in place of stage numbers."""

    def __init__(self, k: Kernel, name: str, load: TmaLoad) -> None:
        self._load = load
        self.descriptor = load.descriptor
        self.barriers = Pipeline(k, name, load.tile.stages)

    def producer_load(self, outer: Sequence[Value], row: Value) -> None:
        """Waits for an empty stage, and starts loading whole rows into it."""
        stage = self.barriers.producer_acquire()
        full = self.barriers.producer_expect(stage, self._load.tile.stage_bytes)
        self._load.issue(stage, [*outer, row, row * 0], full)

    def consumer_wait(self, advance: bool = True) -> SmemTile:
        """Waits for the next tile, and returns it."""
        stage = self.barriers.consumer_wait(advance)
        return self._load.tile.stage(stage)

    def consumer_release(self, tile: SmemTile, where: Condition = None) -> None:
        assert isinstance(tile.stage_index, Value)
        self.barriers.consumer_release(tile.stage_index, where)


class PanelBuffers:
    """Each consumer warp's own buffers, which take turns to hold a panel of its 16 rows on their way out."""

    def __init__(self, k: Kernel, name: str, dtype: DType, warps: int, buffers: int) -> None:
        self.k = k
        self._buffers = buffers
        shape = MMA_M, panel_columns(dtype)
        self._panels = SmemTile.allocate(k, f"{name}_buffers", dtype, shape, Swizzle.PANELS, stages=warps * buffers)

    def staged(self, warp: Value, tile: RegTile, wait: Callable[[int], None]) -> Iterator[tuple[int, SmemTile]]:
        """Rounds and writes each panel, and yields its first column and its buffer. A warp barrier must follow.

        `wait(n)` returns when this thread may still be reading only the last n buffers.
        """
        k = self.k
        width = panel_columns(self._panels.dtype)
        panels = ceil_div(tile.shape[1], width)  # the last may be part full
        buffers = self._buffers if panels % self._buffers == 0 else 1  # so that the turns go on from tile to tile
        own = SmemTile(k, self._panels.stage(warp * self._buffers).start, self._panels.shape, Swizzle.PANELS)
        for panel in range(panels):
            buffer = own.stage(panel % buffers)
            stores = self._stores(tile, panel, buffer)
            wait(buffers - 1)
            k.warp_barrier()
            for store in stores:
                store()
            yield panel * width, buffer

    def _stores(self, tile: RegTile, panel: int, buffer: SmemTile) -> list[Callable[[], None]]:
        k = self.k
        dtype = buffer.dtype
        start = panel * panel_columns(dtype)
        width = min(panel_columns(dtype), tile.shape[1] - start)
        if dtype.size == 2:
            steps = range(width // mma_k(dtype))
            fragments = [tile.to(dtype).fragment(0, start // mma_k(dtype) + step) for step in steps]
            slots = [buffer.vectors.at(k.lane % 16, k.lane // 16, across=2 * step) for step in steps]
            return [partial(hopper.stmatrix, slot, fragment) for slot, fragment in zip(slots, fragments, strict=True)]
        stores: list[Callable[[], None]] = []
        for (half, row), across in itertools.product(enumerate(tile.rows), range(0, width, MMA_N)):
            first = (start + across) // QUAD
            slot = buffer.vectors.element(k.lane // QUAD, accumulator_first_column(k), 8 * half, across)
            stores.append(partial(slot.store, Vector.pack(row[first : first + 2], dtype)))
        return stores


class TmaStore:
    """Each consumer warp stores its 16 rows, a panel at a time."""

    ROWS = MMA_M

    def __init__(self, k: Kernel, name: str, dtype: DType, warps: int, buffers: int, doc: str = "") -> None:
        self.k = k
        self.descriptor = TmaDescriptor(k, name, doc)
        self._buffers = PanelBuffers(k, name, dtype, warps, buffers)

    def issue(self, warp: Value, tile: RegTile, corner: Sequence[Value]) -> None:
        """Rounds the tile to the tensor's type, and starts storing it."""
        k = self.k
        *outer, row, column = corner
        for across, buffer in self._buffers.staged(warp, tile, partial(hopper.bulk_wait_read, k)):
            hopper.fence_proxy_async(k)
            k.warp_barrier()
            with k.when(hopper.elect(k)):
                self.descriptor.store(buffer.start, [*outer, row, column + across])


def zero_rows(tile: SmemTile, first: Value, end: Value, member: Value, members: int) -> None:
    """`members` threads zero some rows of a tile of panels. The swizzle only moves elements within their row."""
    k = tile.k
    rows, columns = tile.shape
    width = VECTOR_BYTES // tile.dtype.size
    start = tile.start
    zeros = Vector(tile.dtype, width, (k.constant(0, U32),) * 4)
    row_elements = tile.panel_columns
    with k.loop(first * row_elements + member * width, end * row_elements, members * width) as at:
        for across in range(0, columns, row_elements):
            (start + at + across * rows).store(zeros)
