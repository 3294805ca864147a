"""Copies between global and shared memory by the block's own threads, and the multistage pipeline built on them.

From sm_80 on the copies are cp.async. Before that, and for operands that must be converted, they pass through
registers. The pipeline is that of CUTLASS's `MmaMultistage`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpukit.dtypes import I32
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of, select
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
        return GmemRows(self.start + scaled(row, self.stride), self.stride, self.columns)


class _Copy(NamedTuple):
    """One vector of a thread's share of a tile."""

    smem: Pointer
    gmem: Pointer
    in_tile: Condition
    in_matrix: Condition


def _copies(
    member: Value, members: int, tile: SmemTile, matrix: GmemRows, valid_rows: Value, skipped_rows: Value | None = None
) -> Iterator[_Copy]:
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
        source = matrix.start + scaled(row, matrix.stride) + column * vectors.width
        for down in range(0, rows, rows_at_once):
            in_tile = row < rows - down if down + rows_at_once > rows else None
            for across in runs:
                columns_left = matrix.columns // vectors.width - across
                in_matrix = all_of(row + down < valid_rows, column < columns_left if columns_left < lanes else None)
                if skipped_rows is not None:
                    in_matrix = all_of(in_matrix, row + down >= skipped_rows)
                shared = vectors.at(row + first_row, column, down, across)
                yield _Copy(shared, source + across * vectors.width, in_tile, in_matrix)
            source += scaled(rows_at_once, matrix.stride)


def store_all(stores: Sequence[DeferredStore]) -> DeferredStore:
    def store() -> None:
        for each in stores:
            each()

    return store


def load_tile(tile: SmemTile, matrix: GmemRows, valid_rows: Value, skipped_rows: Value | None = None) -> DeferredStore:
    """The block starts copying the top of the matrix into the tile. Rows that are skipped or not valid become zero."""
    k = tile.k
    width = tile.vectors.width
    stores: list[DeferredStore] = []
    for copy in _copies(k.thread, k.threads, tile, matrix, valid_rows, skipped_rows):
        if k.target.has(Feature.CP_ASYNC):
            zero = None if copy.in_matrix is None else ~copy.in_matrix
            copy.smem.copy_async(copy.gmem, width, zero, where=copy.in_tile)
        else:
            vector = copy.gmem.load_vector(width, all_of(copy.in_tile, copy.in_matrix))
            stores.append(partial(copy.smem.store, vector, copy.in_tile))
    return store_all(stores)


def store_warp_tile(tile: SmemTile, matrix: GmemRows, valid_rows: Value) -> None:
    """One warp copies the tile to the top of the matrix."""
    for copy in _copies(tile.k.lane, WARP, tile, matrix, valid_rows):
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
