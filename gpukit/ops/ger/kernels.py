"""Kernels for BLAS's rank-one update, GER. It is bound by memory, so `tiled` keeps many loads of A in flight.

"Rows" here are A's contiguous runs, whichever way it is stored.
"""

import itertools
from collections.abc import Mapping
from functools import cache

from gpukit.dtypes import I32, I64, U32
from gpukit.ops.ger.operands import THREADS, GerKernel, GerSpec, updated
from gpukit.ptx.builder import Built
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, select
from gpukit.ptx.vectors import Vector
from gpukit.tiles.indexing import Divisor, scaled
from gpukit.tiles.ragged import before_boundary, realign, run_pieces


class _TileKernel(GerKernel):
    """A block takes a tile of A. `own_lefts` and `row_start` are at this thread's first row."""

    def __init__(self, spec: GerSpec) -> None:
        tile = spec.tile
        height, length = spec.extent_names
        super().__init__(spec, f"ceil({height} / {tile.rows}) * tiles_across")
        k = self.k
        starts = f"({length} - {tile.width - 1})" if spec.ragged else length
        tile_row, tile_column = Divisor(k, "tiles_across", f"ceil({starts} / {tile.columns})").divide(k.block)
        first_row = tile_row.to(I64) * tile.rows
        row = k.thread // tile.lanes
        self.lane = k.thread % tile.lanes
        self.first_column = tile_column.to(I64) * tile.columns
        self.row_start = self.a + (first_row + row.to(I64)) * self.lda
        self.own_lefts = self.lefts.in_tile(first_row, tile.rows).skip(row)
        self.tile_rights = self.rights.in_tile(self.first_column, tile.columns + tile.width)

    def cell(self, column: Value) -> Pointer:
        """In this thread's first row, and this column of the tile."""
        return self.row_start + scaled(self.first_column + column.to(I64), self.inca)


@cache
def naive(spec: GerSpec) -> Built:
    """One thread per element."""
    kernel = _TileKernel(spec)
    lefts = kernel.own_lefts
    rights = kernel.tile_rights.skip(kernel.lane)
    with kernel.k.when((lefts.room > 0) & (rights.room > 0)):
        cell = kernel.cell(kernel.lane)
        cell.store(updated(cell.load_vector(1), lefts.load(0), rights.load(0)))
    return kernel.k.finish()


@cache
def tiled(spec: GerSpec) -> Built:
    """A thread keeps its slice of the fast vector in registers, and has several rows in flight.

    Ragged rows are aligned vectors between a head and a tail. A thread's rows lie a multiple of `width` apart, so their
    heads are equally long, and one slice of the fast vector serves them all.
    """
    kernel = _TileKernel(spec)
    k = kernel.k
    tile = spec.tile
    downs = range(0, tile.rows, THREADS // tile.lanes)
    acrosses = range(0, tile.columns, tile.lanes * tile.width)
    head = before_boundary(kernel.row_start) if spec.ragged else None
    column = kernel.lane * tile.width + (0 if head is None else head)
    columns_left = kernel.tile_rights.room - column

    k.phase("Load all of this thread's part of A, and its factors")
    cells = []
    for down, across in itertools.product(downs, acrosses):
        cell = kernel.cell(column) + scaled(down, kernel.lda) + scaled(across, kernel.inca)
        exists = (kernel.own_lefts.room > down) & (columns_left >= across + tile.width)
        cells.append((down, across, cell, exists, cell.load_vector(tile.width, exists)))
    lefts = {down: kernel.own_lefts.load(down) for down in downs}
    rights = _own_rights(kernel, acrosses, head)

    k.phase("Update and store")
    for down, across, cell, exists, old in cells:
        cell.store(updated(old, lefts[down] * tile.width, rights[across]), exists)
    if head is not None:
        k.phase("The first tile of a row also takes its head and its tail")
        with k.when(kernel.first_column == 0):
            _update_ends(kernel, lefts, head)
    return k.finish()


def _own_rights(kernel: _TileKernel, acrosses: range, head: Value | None) -> dict[int, list[Value]]:
    """This thread's slices of the fast vector. If they are not aligned vectors, they pass through shared memory."""
    tile = kernel.spec.tile
    rights = kernel.tile_rights
    first = kernel.lane * tile.width
    if kernel.spec.aligned_factors:
        return {across: rights.skip(first).load(across, tile.width) for across in acrosses}
    staged = rights.staged("rights", tile.columns + tile.width) + first
    kernel.k.barrier()

    def vector(at: int) -> Vector:
        own = (staged + at).load_vector(tile.width)
        return own if head is None else realign(own, (staged + at + tile.width).load_vector(tile.width), head)

    return {across: rights.values(vector(across)) for across in acrosses}


def _update_ends(kernel: _TileKernel, lefts: Mapping[int, list[Value]], head: Value) -> None:
    """An element to each lane: first the head's, and then the tail's."""
    length = kernel.rights.room
    count = head + (length.to(I32) - head) % kernel.spec.tile.width
    column = kernel.lane.to(I64) + select(kernel.lane < head, 0, length - count.to(I64))
    right = kernel.rights.skip(column).load(0)
    cells = []
    for down, left in lefts.items():
        cell = kernel.row_start + column + scaled(down, kernel.lda)
        exists = (kernel.own_lefts.room > down) & (kernel.lane < count)
        cells.append((left, cell, exists, cell.load_vector(1, exists)))
    for left, cell, exists, old in cells:
        cell.store(updated(old, left, right), exists)


@cache
def flat(spec: GerSpec, length: int) -> Built:
    """For short rows with no gaps between them. A is taken as one run, so a vector may hold parts of several rows.

    The factors wait in shared memory, where each element looks up its own.
    """
    width = spec.tile.width
    rows = spec.tile.flat_rows(length)
    kernel = GerKernel(spec, f"ceil({spec.extent_names[0]} / {rows})")
    k = kernel.k
    first_row = k.block.to(I64) * rows
    lefts = kernel.lefts.in_tile(first_row, rows)
    start = kernel.a + first_row * length

    k.phase("Load this block's rows in vectors, any elements that are left over, and the factors")
    head = before_boundary(start) if spec.ragged else None
    cells = run_pieces(k, lefts.room * length, rows * length, width, head)
    olds = [(start + first).load_vector(size, exists) for first, size, exists in cells]
    staged_lefts = lefts.staged("lefts", rows)
    staged_rights = kernel.rights.in_tile(k.constant(0, I64), length).staged("rights", length)
    k.barrier()

    k.phase("Update and store")
    for (first, size, exists), old in zip(cells, olds, strict=True):
        with k.when(exists):
            places = [(first + at).to(U32) for at in range(size)]
            left = [lefts.values((staged_lefts + place // length).load_vector(1))[0] for place in places]
            right = [kernel.rights.values((staged_rights + place % length).load_vector(1))[0] for place in places]
            (start + first).store(updated(old, left, right))
    return k.finish()
