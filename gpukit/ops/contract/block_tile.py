"""A block's tile of the output: its operands' way into shared memory, and its results' way out."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpukit.dtypes import I32, U8, DType
from gpukit.ops.contract.access import View, commit
from gpukit.ops.contract.frame import Frame, OperandSpec, Place
from gpukit.ops.contract.semirings import State
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of
from gpukit.ptx.vectors import Vector
from gpukit.sizes import ceil_div
from gpukit.targets import BANK_BYTES, VECTOR_BYTES, WARP
from gpukit.tiles.pipeline import Landing, Ring, land_all
from gpukit.tiles.swizzle import SwizzledTile

GRID = "batch * ceil(row tiles / band) * band * column tiles, for each part of the depth"


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    stages: int
    own_rows: int  # a thread's, or on the tensor cores a warp's
    own_columns: int

    @property
    def owners(self) -> tuple[int, int]:
        return self.rows // self.own_rows, self.columns // self.own_columns

    def ring_bytes(self, stored: DType) -> int:
        return self.stages * (self.rows + self.columns) * self.depth * stored.size


class Panel:
    """One operand's tiles. They lie in shared memory along the same axis as in global memory."""

    def __init__(
        self, block: "BlockTile", operand: OperandSpec, group: str, first: Value, size: int, start: Pointer
    ) -> None:
        frame, depth = block.frame, block.tile.depth
        self.block, self.operand, self.size = block, operand, size
        self.is_k_major = operand.along in frame.spec.depth
        lines, length = (size, depth) if self.is_k_major else (depth, size)
        vector = VECTOR_BYTES // start.dtype.size
        self._tile = SwizzledTile(start, vector, length // vector, 1 if self.is_k_major else block.columns_together)

        # A thread copies pieces of `width` elements. A warp's lie side by side.
        self.width = min(operand.width, vector)
        lanes = min(length // self.width, WARP)
        self._line, self._column = frame.k.thread // lanes, frame.k.thread % lanes * self.width
        self._takes_part = self._line < lines if frame.k.threads // lanes > lines else None
        down, across = range(0, lines, frame.k.threads // lanes), range(0, length, lanes * self.width)
        wide, self._deep = ((self._line, down), (self._column, across))[:: 1 if self.is_k_major else -1]
        self._wide = list(zip(wide[1], frame.along(group, first, wide[0], wide[1]), strict=True))

    def stage(self, number: Value | int) -> SwizzledTile:
        return self._tile.shifted(number * (self.size * self.block.tile.depth))

    def is_inside(self) -> Condition:
        """Whether this thread's reads exist at every depth."""
        checks = []
        for _, (place, steps) in self._wide:
            span = steps.get(place.fastest, 0) + (1 if self.is_k_major else self.width)
            view = View(self.block.frame, self.operand, [self.block.batch, place])
            checks.append(view.is_inside({place.fastest: span}))
        return all_of(*checks)

    def is_copied(self, guarded: bool) -> bool:
        """Whether it can go straight to shared memory, unchanged but for zeros."""
        operand, stored, frame = self.operand, self._tile.start.dtype, self.block.frame
        unchanged = operand.dtype is stored and (stored is not frame.spec.working or not frame.sums.alters(stored))
        fills = not guarded or (frame.sums.zero == 0 and not operand.has_tail)
        return frame.spec.target.sm >= 80 and unchanged and fills and self.width * stored.size >= BANK_BYTES

    def fetch(self, position: Value, stage: Value | int, guarded: bool) -> Landing:
        frame, tile, (own, distances) = self.block.frame, self.stage(stage), self._deep
        deeps = zip(distances, frame.along("depth", position, own, distances, self.block.part.stop), strict=True)
        held = []
        for (deep, (depth, depth_steps)), (wide, (place, steps)) in itertools.product(deeps, self._wide):
            view = View(frame, self.operand, [self.block.batch, place, depth], guarded, run=self.width)
            steps = {**steps, **depth_steps}
            down, across = (wide, deep) if self.is_k_major else (deep, wide)
            slot = tile.element(self._line, self._column, down, across)
            if self.is_copied(guarded):
                source, exists = view.access(steps)
                slot.copy_async(source, self.width, None if exists is None else ~exists, self._takes_part)
                continue
            axis = self.operand.along or ""
            reads = [{**steps, axis: steps.get(axis, 0) + at} for at in range(self.width)]
            held.append((slot, view, reads, [view.request(read)[:2] for read in reads]))

        def land() -> None:
            for slot, view, reads, raw in held:
                if slot.dtype is frame.spec.working and (guarded or frame.sums.alters(self.operand.dtype)):
                    slot.store(Vector.pack([*map(view.element, reads)], slot.dtype), self._takes_part)
                else:
                    slot.store(Vector.gather(raw), self._takes_part)

        return land


def banded_tile(frame: Frame, number: Value, rows: int, columns: int) -> tuple[Place, Value, Value]:
    """A tile's batch, first row and first column. Tiles go in bands of rows, so that those running together
    share operands in L2. The last band may have some that lie past the end."""
    band = frame.divisor("band", "row tiles that run together: any number from 1")
    number, within = band.divide(number)
    number, column = frame.divisor("column_tiles", f"ceil(columns / {columns})").divide(number)
    batch, bands = frame.divisor("bands", "ceil(row tiles / band)").divide(number)
    row = bands * band.value.to(frame.index) + within
    return Place(frame.locate(frame.spec.batch, batch)), row * rows, column * columns


class BlockTile:
    def __init__(self, frame: Frame, tile: Tile, stored: DType, columns_together: int, row_owners: int) -> None:
        k, spec = frame.k, frame.spec
        self.frame, self.tile, self.columns_together, self.row_owners = frame, tile, columns_together, row_owners
        number, self.part = frame.part_of_depth(k.block.to(frame.index))
        self.batch, self.first_row, self.first_column = banded_tile(frame, number, tile.rows, tile.columns)
        k.exit(self.first_row >= frame.total("rows"))

        self._result_types = (spec.working, I32)[: len(spec.results)]
        staging = 2 * row_owners * tile.columns * sum(dtype.size for dtype in self._result_types)
        self._memory = k.shared("tiles", U8, max(tile.ring_bytes(stored), staging))
        left = self._memory.cast(stored)
        self.left = Panel(self, spec.left, "rows", self.first_row, tile.rows, left)
        right = left + tile.stages * tile.rows * tile.depth
        self.right = Panel(self, spec.right, "columns", self.first_column, tile.columns, right)

    def fetch(self, position: Value, stage: Value | int, guarded: bool = True) -> Landing:
        return land_all([panel.fetch(position, stage, guarded) for panel in (self.left, self.right)])

    def ring(self, has_unguarded_steps: bool) -> Ring:
        copies = self.left.is_copied(not has_unguarded_steps) or self.right.is_copied(not has_unguarded_steps)
        return Ring(self.frame.k, self.tile.stages, self.part.start, self.tile.depth, self.fetch, copies)

    def commit(
        self,
        rows: Sequence[Sequence[State]],
        owner: Value,
        row_of: Callable[[Value, int], Value],
        first_column: Value,
        distances: Sequence[int],
        lanes_in_row: int,
    ) -> None:
        """Results pass through shared memory, one row of each owner at a time, so that warps write whole runs.
        A thread's results are runs that start at `distances` from its first column. The ring must be drained."""
        frame, k, tile, run = self.frame, self.frame.k, self.tile, len(rows[0]) // len(distances)
        buffers, start = [], self._memory
        for dtype in self._result_types:
            vector = VECTOR_BYTES // dtype.size
            columns_together = ceil_div(lanes_in_row * run, vector)
            buffers.append(SwizzledTile(start.cast(dtype), vector, tile.columns // vector, columns_together))
            start += 2 * self.row_owners * tile.columns * dtype.size
        y = frame.spec.results[0]
        width = min(1 if y.has_tail else y.width, *(buffer.width for buffer in buffers))
        lanes = min(tile.columns // width, WARP)
        line, column, across = k.thread // lanes, k.thread % lanes * width, range(0, tile.columns, lanes * width)
        columns = frame.along("columns", self.first_column, column, across)

        for number, results in enumerate(rows):
            turn = [buffer.shifted(number % 2 * self.row_owners * tile.columns) for buffer in buffers]
            for buffer, values in zip(turn, zip(*results, strict=True), strict=True):
                for at, distance in enumerate(distances):
                    vector_of_run = Vector.pack(values[at * run :][:run], buffer.start.dtype)
                    buffer.element(owner, first_column, 0, distance).store(vector_of_run)
            k.barrier()  # the two buffers take turns, so the one before last has been read too
            with k.when(line < self.row_owners if k.threads // lanes > self.row_owners else None):
                for down in range(0, self.row_owners, k.threads // lanes):
                    ((row, _),) = frame.along("rows", self.first_row, row_of(line + down, number), [0])
                    for distance, (place, steps) in zip(across, columns, strict=True):
                        slots = [buffer.element(line, column, down, distance) for buffer in turn]
                        states = [*zip(*(slot.load_vector(width).to(slot.dtype) for slot in slots), strict=True)]
                        commit(frame, self.part.split, [self.batch, row, place], steps, place.fastest, states)
