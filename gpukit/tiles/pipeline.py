"""Moving tiles between global and swizzled shared memory, and a ring of stages to hide the latency."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpukit.dtypes import I32
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of, select
from gpukit.sizes import ceil_div
from gpukit.tiles.indexing import scaled
from gpukit.tiles.swizzle import SwizzledTile


@dataclass(frozen=True)
class Rows:
    """A matrix in global memory whose rows are aligned, contiguous vectors."""

    start: Pointer
    stride: Value
    columns: int  # elements

    def below(self, rows: Value) -> "Rows":
        return Rows(self.start + scaled(rows, self.stride), self.stride, self.columns)


def _vectors(
    member: Value, members: int, tile: SwizzledTile, first: Value | int, matrix: Rows, rows: int, valid_rows: Value
) -> Iterator[tuple[Pointer, Pointer, Condition, Condition]]:
    """A member's share of `rows` rows: each vector's place in the tile and in the matrix, whether it
    is in the tile at all, and whether it exists in the matrix."""
    lanes = math.gcd(tile.columns, tile.period)
    row, column, step = member // lanes, member % lanes, members // lanes
    source = matrix.start + scaled(row, matrix.stride) + column * tile.width
    for down in range(0, ceil_div(rows, step) * step, step):
        in_tile = row < rows - down if down + step > rows else None
        for across in range(0, tile.columns, lanes):
            spare = (across + lanes) * tile.width > matrix.columns
            exists = all_of(row + down < valid_rows, column < matrix.columns // tile.width - across if spare else None)
            place = tile.at(row + first, column, down, across)
            yield place, source + across * tile.width, in_tile, exists
        source += scaled(step, matrix.stride)


def fetch_tile(k: Kernel, tile: SwizzledTile, matrix: Rows, rows: int, valid_rows: Value) -> None:
    """The block starts copying `rows` rows. What lies outside the matrix is not read, and becomes zero."""
    for place, source, in_tile, exists in _vectors(k.thread, k.threads, tile, 0, matrix, rows, valid_rows):
        place.copy_async(source, tile.width, zero=None if exists is None else ~exists, where=in_tile)


def write_warp_rows(k: Kernel, tile: SwizzledTile, first: Value, matrix: Rows, rows: int, valid_rows: Value) -> None:
    """A warp copies `rows` rows of the tile, from `first` on, to the top of the matrix."""
    for place, target, in_tile, exists in _vectors(k.lane, 32, tile, first, matrix, rows, valid_rows):
        target.store(place.load_vector(tile.width, in_tile), all_of(in_tile, exists))


class Ring:
    """Steps through a range with the next `stages - 1` steps' tiles on their way.

    `fetch(position, stage)` starts the copies for one step. It is also called past the end of the
    range, where it must read nothing.
    """

    def __init__(
        self, k: Kernel, stages: int, start: Value, step: int, fetch: Callable[[Value, Value | int], None]
    ) -> None:
        self.k, self.stages, self.start, self.step, self.fetch = k, stages, start, step, fetch
        for stage in range(stages - 1):
            fetch(start + stage * step, stage)
            k.commit_copies()

    @contextmanager
    def until(self, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Yields each position, and the stage that holds its tiles."""
        k, last = self.k, self.stages - 1
        stage, free = k.var(0, I32), k.var(last, I32)
        with k.loop(self.start, stop, self.step) as position:
            k.wait_for_copies(pending=last - 1)
            k.barrier()  # this step's tiles are whole, and every warp has finished with the last step's
            self.fetch(position + last * self.step, free.snapshot())
            k.commit_copies()
            yield position, stage.snapshot()
            free.set(stage)
            stage.set(select(stage == last, 0, stage + 1))

    def drain(self) -> None:
        """After this, no copy is in flight and no warp is reading, so shared memory can be used again."""
        self.k.wait_for_copies()
        self.k.barrier()
