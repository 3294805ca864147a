"""The way out for a consumer warp's results, in the wgmma kernel."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from gpukit.dtypes import I32
from gpukit.ops.contract.kernels.base import ContractionKernel, Position
from gpukit.ops.contract.kernels.epilogue import declare_scalars, epilogue, scale
from gpukit.ops.contract.kernels.operand_view import OperandView
from gpukit.ops.contract.kernels.promotion import own_places
from gpukit.ops.contract.kernels.sm90_work import Work
from gpukit.ops.contract.kernels.spec import Tile
from gpukit.ops.contract.kernels.split_k import store_part
from gpukit.ptx.values import Value
from gpukit.ptx.vectors import WORD_BYTES
from gpukit.targets import WARP
from gpukit.tiles.reg import MMA_M, QUAD, RegTile
from gpukit.tiles.smem import SmemTile, panel_columns
from gpukit.tiles.tma import PanelBuffers, TmaStore

_BUFFERS = 2
_ACTIVATED_COLUMNS = 128
_ROOMY_COLUMNS = 256  # of all a warp's accumulators, which then take 128 registers


class WarpResults:
    """They pass through shared memory a panel at a time. The TMA stores them if it can, and else the warp does.

    A warp has 16 rows in each of its accumulators. `warp_rows` says where those start in the tile.
    """

    def __init__(self, kernel: ContractionKernel, tile: Tile, warps: int, by_tma: bool) -> None:
        self.kernel = kernel
        self.tile = tile
        (self.y,) = kernel.spec.results
        way_out = TmaStore if by_tma else PanelBuffers
        self._way_out = way_out(kernel.k, self.y.name, self.y.dtype, warps, _BUFFERS)
        self.descriptors = [self._way_out.descriptor] if isinstance(self._way_out, TmaStore) else []

    def prefetch_addend(self, work: Work, warp_rows: Sequence[Value]) -> None:
        """Asks for the warp's part of c before the main loop, so that the epilogue finds it in L2."""
        kernel = self.kernel
        c = kernel.spec.addend
        if c is None or c.along not in c.unit_axes:
            return
        declare_scalars(kernel)
        k = kernel.k
        line = panel_columns(c.dtype)
        rows = [kernel.along("rows", work.origin.first_row + first, k.lane % MMA_M, [0])[0] for first in warp_rows]
        offsets = range(0, self.tile.columns, line * WARP // MMA_M)
        columns = kernel.along("columns", work.origin.first_column, k.lane // MMA_M * line, offsets)
        for (row, _), (column, steps) in itertools.product(rows, columns):
            pointer, exists = OperandView(kernel, c, [work.origin.batch, row, column]).address(steps)
            pointer.prefetch(exists)

    def store(self, accs: Sequence[RegTile], work: Work, warp: Value, warp_rows: Sequence[Value]) -> None:
        k = self.kernel.k
        k.phase("Epilogue")
        part = work.origin.split.part
        width = self._slice_width(len(accs))
        for acc, warp_row in zip(accs, warp_rows, strict=True):
            sums = acc.map(lambda value: value.to(self.kernel.spec.working))
            with k.when(None if part is None else part < 0):
                self._store_whole(sums, work, warp, warp_row, width)
            if part is not None:
                with k.otherwise():
                    store_part(self.kernel, self.tile, work.origin, sums, warp_row)

    def _slice_width(self, accumulators: int) -> int:
        """Given the activations of a whole wide tile, ptxas starts more exponentials than it has registers for. So
        they go in slices, which a branch keeps apart. With few registers to spare, any epilogue goes by panels."""
        columns = self.tile.columns
        if accumulators * columns > _ROOMY_COLUMNS:
            return panel_columns(self.y.dtype)
        is_sliced = self.kernel.spec.epilogue.activation and columns % _ACTIVATED_COLUMNS == 0
        return _ACTIVATED_COLUMNS if is_sliced else columns

    def _store_whole(self, sums: RegTile, work: Work, warp: Value, warp_row: Value, width: int) -> None:
        kernel = self.kernel
        columns = self.tile.columns
        row = work.origin.first_row + warp_row
        scaled = [value for (value,) in scale(kernel, [(value,) for own in sums.rows for value in own])]
        sums = replace(sums, rows=[scaled[: columns // QUAD], scaled[columns // QUAD :]])
        declare_scalars(kernel)
        for first in range(0, columns, width):
            column = work.origin.first_column + first
            with kernel.k.when(column < kernel.total("columns")) if first else nullcontext():
                results = self._apply_epilogue(sums.slice_columns(first, width), work.origin.batch, row, column)
                if isinstance(self._way_out, TmaStore):
                    self._way_out.issue(warp, results, [*work.batch_of(self.y), row, column])
                else:
                    panels = self._way_out.staged(warp, results, wait=lambda _: None)
                    self._store_by_lanes(panels, work.origin.batch, row, column)

    def _apply_epilogue(self, sums: RegTile, batch: Position, row: Value, column: Value) -> RegTile:
        """A thread holds parts of rows r and r + 8. If they share a position, they go side by side and share loads."""
        kernel = self.kernel
        spec = kernel.spec
        if not (spec.addend or spec.bias or spec.scales):
            return sums.map(lambda value: epilogue(kernel, [(value,)], [], [{}])[0][0])
        rows, columns = own_places(kernel, sums, row, column)
        results = [list(own) for own in sums.rows]
        for position in dict.fromkeys(position for position, _ in rows):
            halves = [half for half, (own, _) in enumerate(rows) if own is position]
            cells = list(itertools.product(range(len(columns)), halves))
            steps = [{**columns[index][1], **rows[half][1]} for index, half in cells]
            states = [(results[half][index],) for index, half in cells]
            finished = epilogue(kernel, states, [batch, position, columns[0][0]], steps)
            for (index, half), (value,) in zip(cells, finished, strict=True):
                results[half][index] = value
        return replace(sums, rows=results)

    def _store_by_lanes(
        self, panels: Iterator[tuple[int, SmemTile]], batch: Position, row: Value, column: Value
    ) -> None:
        """For rows of any length and stride. Neighbouring lanes take neighbouring columns."""
        kernel = self.kernel
        k = kernel.k
        y = self.y
        zero = k.constant(0, I32)
        width = 1 if y.has_tail else min(y.width, WORD_BYTES // y.dtype.size)
        rows = kernel.along("rows", row, zero, range(MMA_M))
        [(own_column, _)] = kernel.along("columns", column, k.lane * width, [0])
        views = {position: OperandView(kernel, y, [batch, position, own_column]) for position, _ in rows}
        for first, buffer in panels:
            k.warp_barrier()
            for down, (position, steps) in enumerate(rows):
                for across in range(0, panel_columns(y.dtype), WARP * width):
                    piece = buffer.vectors.element(zero, k.lane * width, down, across).load_vector(width)
                    pointer, exists = views[position].address({**steps, own_column.fastest: first + across})
                    pointer.store(piece, exists)
