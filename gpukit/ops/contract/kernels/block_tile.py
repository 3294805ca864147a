"""A block's tile of the output, and the multistage pipeline that brings its operands into shared memory."""

import itertools
from dataclasses import dataclass

from gpukit.dtypes import U8, DType
from gpukit.ops.contract.kernels.base import ContractionKernel, Position, SplitK
from gpukit.ops.contract.kernels.operand_view import Loaded, OperandView
from gpukit.ops.contract.kernels.spec import OperandSpec, Steps, Tile
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of, select
from gpukit.ptx.vectors import Vector
from gpukit.targets import BANK_BYTES, VECTOR_BYTES, WARP, Feature
from gpukit.tiles.cp_async import CpAsyncPipeline, DeferredStore, store_all
from gpukit.tiles.fragments import columns_together
from gpukit.tiles.indexing import clamp_to_tile
from gpukit.tiles.smem import SmemTile, Swizzle

GRID = "batch * ceil(row tiles / band) * band * column tiles, for each part of the depth"


@dataclass(frozen=True)
class TileOrigin:
    """Which part of the problem a block has."""

    batch: Position
    first_row: Value
    first_column: Value
    split: SplitK


@dataclass(frozen=True)
class _HeldPiece:
    """A piece of an operand that passes through registers on its way to shared memory."""

    slot: Pointer
    view: OperandView
    steps: list[Steps]
    loads: list[Loaded]


class OperandLoader:
    """Loads one operand's tiles. In shared memory they are contiguous along the same axis as in global memory."""

    def __init__(
        self,
        kernel: ContractionKernel,
        origin: TileOrigin,
        operand: OperandSpec,
        group: str,
        smem: SmemTile,
        threads: int = 0,
    ) -> None:
        """`group` is "rows" or "columns", whichever the operand has. The block's first `threads` load, or else all."""
        self.kernel = kernel
        self.origin = origin
        self.operand = operand
        self.smem = smem
        self.is_k_major = kernel.spec.is_k_major(operand)
        k = kernel.k
        lines, length = smem.shape

        # A thread copies pieces of `width` elements. A warp's pieces lie side by side, along a stored line.
        self.width = min(operand.width, VECTOR_BYTES // smem.dtype.size)
        lanes = min(length // self.width, WARP)
        lines_at_once = (threads or k.threads) // lanes
        self._line = k.thread // lanes
        self._column = k.thread % lanes * self.width
        self._takes_part = None
        if lines_at_once > lines:  # the spare threads store nothing, but they load, and must stay inside the tile
            self._takes_part = self._line < lines
            self._line %= lines
        down = range(0, lines, lines_at_once)
        across = range(0, length, lanes * self.width)

        # Of those two directions, one is the depth and the other is the operand's rows or columns.
        self._own_depth = self._column if self.is_k_major else self._line
        self._depth_offsets = across if self.is_k_major else down
        own_mn = self._line if self.is_k_major else self._column
        self._mn_offsets = down if self.is_k_major else across
        first = origin.first_row if group == "rows" else origin.first_column
        self._mn_places = kernel.along(group, first, own_mn, self._mn_offsets)

    def tile(self, stage: Value | int) -> SmemTile:
        """A stage, as [rows or columns, depth]."""
        stored = self.smem.stage(stage)
        return stored if self.is_k_major else stored.T

    def is_inside(self) -> Condition:
        """Whether this thread's reads exist at every depth."""
        checks = []
        for position, steps in self._mn_places:
            span = steps.get(position.fastest, 0) + (1 if self.is_k_major else self.width)
            view = OperandView(self.kernel, self.operand, [self.origin.batch, position])
            checks.append(view.is_inside({position.fastest: span}))
        return all_of(*checks)

    def hoist_addresses(self) -> None:
        """Works out here where each line starts, for `load` to reuse. ptxas would redo it at each step of a loop."""
        self.kernel.locate(self.kernel.spec.depth, self.origin.split.start)  # exports have its parameters first
        for position, _ in self._mn_places:
            OperandView(self.kernel, self.operand, [self.origin.batch, position])

    def uses_cp_async(self, guarded: bool) -> bool:
        """cp.async cannot convert an element, and fills only with zeros."""
        spec = self.kernel.spec
        sums = self.kernel.sums
        stored = self.smem.dtype
        is_unchanged = self.operand.dtype is stored and (stored is not spec.working or not sums.alters(stored))
        can_fill = not guarded or sums.zero == 0
        is_wide_enough = self.width * stored.size >= BANK_BYTES
        return spec.target.has(Feature.CP_ASYNC) and is_unchanged and can_fill and is_wide_enough

    def load(self, depth: Value, stage: Value | int, guarded: bool) -> DeferredStore:
        """Starts loading the tile that begins at this depth."""
        vectors = self.smem.stage(stage).vectors
        depth_places = self.kernel.along("depth", depth, self._own_depth, self._depth_offsets, self.origin.split.stop)
        along_depth = zip(self._depth_offsets, depth_places, strict=True)
        along_mn = zip(self._mn_offsets, self._mn_places, strict=True)
        held = []
        for (depth_offset, depth_place), (mn_offset, mn_place) in itertools.product(along_depth, along_mn):
            depth_position, depth_steps = depth_place
            mn_position, mn_steps = mn_place
            positions = [self.origin.batch, mn_position, depth_position]
            view = OperandView(self.kernel, self.operand, positions, guarded, run=self.width)
            steps = {**mn_steps, **depth_steps}
            offsets = (mn_offset, depth_offset) if self.is_k_major else (depth_offset, mn_offset)
            slot = vectors.element(self._line, self._column, *offsets)
            if self.uses_cp_async(guarded):
                self._copy(slot, view, steps, depth_position if self.is_k_major else mn_position)
            else:
                axis = self.operand.along or ""
                each: list[Steps] = [{**steps, axis: steps.get(axis, 0) + at} for at in range(self.width)]
                held.append(_HeldPiece(slot, view, each, [view.load(own) for own in each]))
        return lambda: self._store(held, guarded)

    def _copy(self, slot: Pointer, view: OperandView, steps: Steps, along: Position) -> None:
        source, exists = view.address(steps)
        if exists is None or along.room is None or not self.operand.has_tail:
            slot.copy_async(source, self.width, None if exists is None else ~exists, self._takes_part)
        else:  # the operand may end inside this piece
            remaining = clamp_to_tile(along.room - steps.get(along.fastest, 0), self.width)
            slot.copy_async_partly(source, self.width, select(exists, remaining, 0), self._takes_part)

    def _store(self, pieces: list[_HeldPiece], guarded: bool) -> None:
        in_working_type = self.smem.dtype is self.kernel.spec.working
        must_prepare = in_working_type and (guarded or self.kernel.sums.alters(self.operand.dtype))
        for piece in pieces:
            if must_prepare:
                vector = Vector.pack([piece.view.element(steps) for steps in piece.steps], self.smem.dtype)
            else:
                vector = Vector.gather([(loaded.vector, loaded.at) for loaded in piece.loads])
            piece.slot.store(vector, self._takes_part)


class BlockTile:
    """Finds the block's tile, and lays out its shared memory. A block whose tile lies past the end exits."""

    def __init__(
        self, kernel: ContractionKernel, tile: Tile, stored: tuple[DType, DType], is_mma: bool, epilogue_bytes: int
    ) -> None:
        """`stored` has each operand's type in shared memory. The epilogue reuses `epilogue_bytes` of that memory."""
        self.kernel = kernel
        self.tile = tile
        k = kernel.k
        spec = kernel.spec
        number, split = kernel.split_k(k.block.to(kernel.index))
        corner = kernel.grouped_tile(number, tile.rows, tile.columns, spares_last=split.part is not None)
        self.origin = TileOrigin(*corner, split)
        k.exit(self.origin.first_row >= kernel.total("rows"))
        self.memory = k.shared("tiles", U8, max(tile.pipeline_bytes(*stored), epilogue_bytes))

        def loader(operand: OperandSpec, group: str, size: int, start: Pointer) -> OperandLoader:
            is_k_major = spec.is_k_major(operand)
            shape = (size, tile.depth) if is_k_major else (tile.depth, size)
            together = columns_together(start.dtype, is_k_major) if is_mma else int(is_k_major)
            return OperandLoader(kernel, self.origin, operand, group, SmemTile(k, start, shape, Swizzle.ROWS, together))

        a_start = self.memory.cast(stored[0])
        b_start = (a_start + tile.stages * tile.rows * tile.depth).cast(stored[1])
        self.a = loader(spec.left, "rows", tile.rows, a_start)
        self.b = loader(spec.right, "columns", tile.columns, b_start)

    def load(self, depth: Value, stage: Value | int, guarded: bool = True) -> DeferredStore:
        return store_all([self.a.load(depth, stage, guarded), self.b.load(depth, stage, guarded)])

    def pipeline(self, has_unguarded_steps: bool) -> CpAsyncPipeline:
        """Starts loading the first steps' tiles."""
        guarded = not has_unguarded_steps
        is_async = self.a.uses_cp_async(guarded) or self.b.uses_cp_async(guarded)
        start = self.origin.split.start
        return CpAsyncPipeline(self.kernel.k, self.tile.stages, start, self.tile.depth, self.load, is_async)
