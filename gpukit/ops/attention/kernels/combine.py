"""Merges the parts of each tile whose keys were split. A part counts by its share of the sum of exponentials."""

import math
from functools import cache

from gpukit.dtypes import F32, I32, U32
from gpukit.ops.attention.kernels.parameters import size
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ops.attention.kernels.results import PART_SUMS_DOC, PARTS_DOC, finish_row, part_row
from gpukit.ops.attention.kernels.spec import AttentionSpec, Split
from gpukit.ops.attention.kernels.work import SPLIT_TILES, stream_k_slot
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.values import Value, assign, fma, select
from gpukit.sizes import ceil_div
from gpukit.tiles.indexing import Divisor
from gpukit.tiles.online_softmax import RowSum
from gpukit.tiles.softmax import RunningSum, normaliser, rescale, write_scaled

THREADS = 128
COLUMNS = 4  # of one row, for each thread
_PARTS_AT_ONCE = 8  # whose loads are in flight together


def tile_blocks(spec: AttentionSpec, slot_rows: int) -> int:
    """How many blocks merge one tile."""
    return ceil_div(slot_rows * (spec.v_dim // COLUMNS), THREADS)


@cache
def combine(spec: AttentionSpec) -> Built:
    """`spec` is that of the kernel that made the parts."""
    k = Kernel("attention_merge", spec.target, THREADS, "Weighs each part by its sum of exponentials.", registers=80)
    threads_per_row = spec.v_dim // COLUMNS
    split_tile, block = Divisor(k, "tile_blocks", f"ceil(slot_rows * {threads_per_row} / {THREADS})").divide(k.block)
    number, parts = _parts_of(k, spec, split_tile)
    place = (block * THREADS + k.thread).to(U32)
    row_in_tile = (place // threads_per_row).to(I32)
    column = (place % threads_per_row).to(I32) * COLUMNS
    k.exit((parts == 0) | (row_in_tile >= size(k, "slot_rows")))
    tile = QueryTile(k, spec, number, k.warp)
    row = tile.first_row + row_in_tile
    k.exit(row >= tile.rows)

    k.phase("Add the parts, as an online softmax adds keys")
    running = RunningSum(k, F32)
    out = [k.var(0, F32) for _ in range(COLUMNS)]
    with k.loop(0, parts, _PARTS_AT_ONCE, at_least_once=True) as first:
        loaded = [
            _load_part(k, spec, _slot(k, spec, split_tile, first + at), row_in_tile, column, first + at < parts)
            for at in range(_PARTS_AT_ONCE)
        ]
        maxima, sums, values = zip(*loaded, strict=True)
        earlier_max = running.max.snapshot()
        running.add(maxima, sums)
        assign(out, [rescale(so_far, earlier_max, running.max.snapshot()) for so_far in out])
        for part_max, part_sum, own in zip(maxima, sums, values, strict=True):
            share = rescale(part_sum, part_max, running.max.snapshot())
            assign(out, [fma(value, share, so_far) for value, so_far in zip(own, out, strict=True)])

    total = finish_row(tile, row, RowSum(normaliser(running.sum), running.max, running.sum), stores=column == 0)
    o = tile.row_of("o", k.output("o", spec.dtype, "shaped as q", COLUMNS), row)
    write_scaled(o + column, out, total.normaliser)
    return k.finish()


def _parts_of(k: Kernel, spec: AttentionSpec, split_tile: Value) -> tuple[Value, Value]:
    """The tile's number, and how many parts it has. Stream-K splits at most one for each block."""
    if spec.split is Split.EVEN:
        return split_tile, size(k, "splits")
    number, parts = (k.input(SPLIT_TILES, I32, "[block, 2]", 2) + split_tile * 2).load_vector(2).to(I32)
    return number, parts


def _slot(k: Kernel, spec: AttentionSpec, split_tile: Value, part: Value) -> Value:
    if spec.split is Split.EVEN:
        return split_tile * size(k, "splits") + part
    return stream_k_slot(split_tile + part, is_first=part == 0)


def _load_part(
    k: Kernel, spec: AttentionSpec, slot: Value, row_in_tile: Value, column: Value, exists: Value
) -> tuple[Value, Value, list[Value]]:
    """A row's maximum and sum, and this thread's columns of its output."""
    place = part_row(k, slot, row_in_tile)
    part_max, part_sum = (k.input("part_sums", F32, PART_SUMS_DOC, 2) + place * 2).load_vector(2, exists).to(F32)
    values = (k.input("parts", F32, PARTS_DOC, COLUMNS) + place * spec.v_dim + column).load_vector(COLUMNS, exists)
    return select(exists, part_max, -math.inf), part_sum, values.to(F32)
