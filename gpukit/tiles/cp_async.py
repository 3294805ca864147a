"""Copies between global and shared memory by the block's own threads, and the multistage pipeline built on them.

From sm_80 on the copies are cp.async. Before that, and for operands that must be converted, they pass through
registers. The pipeline is that of CUTLASS's `MmaMultistage`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpukit.dtypes import I32
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of, select
from gpukit.ptx.warp import shuffle
from gpukit.targets import WARP, Feature
from gpukit.tiles.indexing import scaled
from gpukit.tiles.smem import SmemTile

# Stores what a load brought into registers. It is called as late as it can be, so that the load has time to arrive.
DeferredStore = Callable[[], None]
# Starts loading the tiles at a position into a stage.
Producer = Callable[[Value, Value | int], DeferredStore]


@dataclass(frozen=True)
class GmemRows:
    """A matrix in global memory whose rows are aligned, contiguous vectors."""

    start: Pointer
    stride: Value
    columns: int  # elements

    def from_row(self, row: Value) -> "GmemRows":
        return replace(self, start=self.start + scaled(row, self.stride))

    def from_column(self, column: Value | int, columns: int) -> "GmemRows":
        return replace(self, start=self.start + column, columns=columns)

    def walk(self, row: Value, column: Value, step: int) -> Iterator[Pointer]:
        """The element at this row and column, and then those below it, `step` rows apart."""
        element = self.start + scaled(row, self.stride) + column
        while True:
            yield element
            element += scaled(step, self.stride)


@dataclass(frozen=True)
class GatheredRows:
    """Such a matrix for one warp, with each row at an address of its own. Lane l knows rows l, l + 32 and so on."""

    starts: Sequence[Pointer]
    columns: int

    def from_column(self, column: Value | int, columns: int) -> "GatheredRows":
        return GatheredRows([start + column for start in self.starts], columns)

    def walk(self, row: Value, column: Value, step: int) -> Iterator[Pointer]:
        """`row` is below `step`, which divides 32."""
        for start, down in itertools.product(self.starts, range(0, WARP, step)):
            yield replace(start, base=shuffle(start.base, "idx", row + down)) + column


Rows = GmemRows | GatheredRows
# Whether the vector at a row and column of a tile is to be read.
Exists = Callable[[Value, Value], Condition]


class _Copy(NamedTuple):
    """One vector of a thread's share of a tile."""

    smem: Pointer
    gmem: Pointer
    in_tile: Condition
    in_matrix: Condition


def _copies(member: Value, members: int, tile: SmemTile, matrix: Rows, exists: Exists) -> Iterator[_Copy]:
    """The share of one of `members` threads. Neighbouring threads take runs of 128 bytes where a row has them."""
    vectors = tile.vectors
    first_row = tile.origin[0]
    rows = tile.shape[0]
    in_whole_runs = vectors.columns // vectors.period * vectors.period
    whole_runs = range(0, in_whole_runs, vectors.period)
    rest = range(in_whole_runs, vectors.columns, math.gcd(vectors.columns, vectors.period))
    for runs in filter(None, (whole_runs, rest)):
        lanes = runs.step
        row = member // lanes
        column = member % lanes
        rows_at_once = members // lanes
        sources = matrix.walk(row, column * vectors.width, rows_at_once)
        for down, source in zip(range(0, rows, rows_at_once), sources, strict=False):
            in_tile = row < rows - down if down + rows_at_once > rows else None
            for across in runs:
                columns_left = matrix.columns // vectors.width - across
                in_row = column < columns_left if columns_left < lanes else None
                in_matrix = all_of(exists(row + down, (column + across) * vectors.width), in_row)
                shared = vectors.at(row + first_row, column, down, across)
                yield _Copy(shared, source + across * vectors.width, in_tile, in_matrix)


def store_all(stores: Sequence[DeferredStore]) -> DeferredStore:
    def store() -> None:
        for each in stores:
            each()

    return store


def rows_between(first: Value | None, end: Value) -> Exists:
    return lambda row, _: all_of(row < end, None if first is None else row >= first)


def load_tile(tile: SmemTile, matrix: GmemRows, valid_rows: Value, skipped_rows: Value | None = None) -> DeferredStore:
    """The block starts copying the top of the matrix into the tile. Rows that are skipped or not valid become zero."""
    return load_block_tile(tile, matrix, rows_between(skipped_rows, valid_rows))


def load_block_tile(tile: SmemTile, matrix: GmemRows, exists: Exists) -> DeferredStore:
    """The same, where any vector may be left out."""
    return _load(tile.k.thread, tile.k.threads, tile, matrix, exists)


def load_warp_tile(tile: SmemTile, matrix: Rows, exists: Exists) -> DeferredStore:
    """The same by one warp."""
    return _load(tile.k.lane, WARP, tile, matrix, exists)


def _load(member: Value, members: int, tile: SmemTile, matrix: Rows, exists: Exists) -> DeferredStore:
    k = tile.k
    width = tile.vectors.width
    stores: list[DeferredStore] = []
    for copy in _copies(member, members, tile, matrix, exists):
        if k.target.has(Feature.CP_ASYNC):
            zero = None if copy.in_matrix is None else ~copy.in_matrix
            copy.smem.copy_async(copy.gmem, width, zero, where=copy.in_tile)
        else:
            vector = copy.gmem.load_vector(width, all_of(copy.in_tile, copy.in_matrix))
            stores.append(partial(copy.smem.store, vector, copy.in_tile))
    return store_all(stores)


def store_warp_tile(tile: SmemTile, matrix: Rows, valid_rows: Value) -> None:
    """One warp copies the tile to the top of the matrix."""
    for copy in _copies(tile.k.lane, WARP, tile, matrix, rows_between(None, valid_rows)):
        vector = copy.smem.load_vector(tile.vectors.width, copy.in_tile)
        copy.gmem.store(vector, all_of(copy.in_tile, copy.in_matrix))


class CpAsyncPipeline:
    """Steps through a range while the tiles of the next `stages - 1` steps are on their way.

    Every thread is both producer and consumer. The producer is also called past the end of the range, where it must
    read nothing. `is_async` says whether it uses cp.async at all.
    """

    def __init__(
        self, k: Kernel, stages: int, start: Value, step: Value | int, producer: Producer, is_async: bool
    ) -> None:
        self.k = k
        self.stages = stages
        self.step = step
        self.producer = producer
        self.is_async = is_async
        for stage in range(stages - 1):
            store = self._producer_commit(producer, start + stage * step, stage)
            store()
        self._position = k.var(start)
        self._read_stage = k.var(0, I32)
        self._write_stage = k.var(stages - 1, I32)

    def _producer_commit(self, producer: Producer, position: Value, stage: Value | int) -> DeferredStore:
        store = producer(position, stage)
        if self.is_async:
            self.k.cp_async_commit()
        return store

    def _consumer_wait(self, pending: int) -> None:
        """The barrier shows every thread's copies to all, and frees the stage that the last step read."""
        if self.is_async:
            self.k.cp_async_wait(pending)
        self.k.barrier()

    @contextmanager
    def steps(self, stop: Value, producer: Producer | None = None) -> Iterator[tuple[Value, Value]]:
        """The main loop. Yields each position, and the stage that holds its tiles. A second call goes on from there."""
        ahead = self.stages - 1
        with self.k.loop(self._position, stop, self.step) as position:
            self._consumer_wait(ahead - 1)
            upcoming = position + ahead * self.step
            store = self._producer_commit(producer or self.producer, upcoming, self._write_stage.snapshot())
            yield position, self._read_stage.snapshot()
            store()
            self._write_stage.set(self._read_stage)
            self._read_stage.set(select(self._read_stage == ahead, 0, self._read_stage + 1))
            self._position.set(position + self.step)

    def drain(self) -> None:
        """Waits until no copy is in flight and no warp is reading, so that shared memory can be used again."""
        self._consumer_wait(0)
