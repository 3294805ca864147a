"""A block's work: which tiles of queries it takes, and which of each one's keys.

An even split cuts every tile's keys into the same number of parts, as in Flash-Decoding. Where lengths differ, the
steps of all the tiles are laid in a line, and each block takes an equal piece of it. That is Stream-K (Osama et al.,
2023), as LeanAttention (Sanovar et al., 2024) uses it. Either way, `combine.py` merges a tile's parts.
"""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from gpukit.dtypes import I32, U32
from gpukit.ops.attention.kernels.masking import without_padding
from gpukit.ops.attention.kernels.parameters import size
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ops.attention.kernels.spec import AttentionSpec, Split
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Condition, Value, maximum, minimum, select
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import shuffle
from gpukit.sizes import ceil_log2
from gpukit.targets import WARP
from gpukit.tiles.indexing import Divisor
from gpukit.tiles.reduce import reduce_lanes

SPLIT_TILES = "split_tiles"  # for each block of Stream-K: the tile that it starts and does not finish, and its parts
START_STEPS = 1  # what starting a tile costs. So even a tile with no keys has a place in the line


@dataclass(frozen=True)
class WorkTile:
    """A tile, and the keys from `start` up to `stop`. There may be none."""

    tile: QueryTile
    start: Value
    stop: Value
    slot: Value | None = None  # where its part goes, if the keys are split
    is_whole: Value | None = None  # under Stream-K, whether this is the tile's only part


def each_work(
    k: Kernel, spec: AttentionSpec, numbers: AbstractContextManager[Value], warp: Value, is_warp: bool = True
) -> AbstractContextManager[WorkTile]:
    """A loop over this block's work. `numbers` gives its tiles, or their splits. Stream-K has no use for them.

    Without `is_warp` it is run by one thread, which can do neither Stream-K nor the search of a padding mask.
    """
    return _stream_k(k, spec, warp) if spec.split is Split.STREAM_K else _numbered(k, spec, numbers, warp, is_warp)


@contextmanager
def _numbered(
    k: Kernel, spec: AttentionSpec, numbers: AbstractContextManager[Value], warp: Value, is_warp: bool
) -> Iterator[WorkTile]:
    with numbers as slot:
        splits = Divisor(k, "splits", "parts of the keys") if spec.split is Split.EVEN else None
        number, part = splits.divide(slot) if splits else (slot, slot)
        tile = QueryTile(k, spec, number, warp, uniform=is_warp and spec.on_wgmma)
        with k.when(tile.exists):
            keys = tile.keys
            if spec.mask and spec.has_padding_mask:
                keys = without_padding(tile, spec.mask, *keys)
            keys = _aligned(spec, *keys)
            if splits:
                steps, _ = splits.divide(_steps(spec, *keys) + splits.value.to(I32) - 1)
                yield WorkTile(tile, *_part(spec, *keys, part * steps, (part + 1) * steps), slot)
            else:
                yield WorkTile(tile, *keys)


def _aligned(spec: AttentionSpec, start: Value, stop: Value) -> tuple[Value, Value]:
    """Widens the range at the end from which the steps are counted."""
    unit = spec.key_alignment
    return (start, (stop + (unit - 1)) // unit * unit) if spec.on_wgmma else (start // unit * unit, stop)


def _steps(spec: AttentionSpec, start: Value, stop: Value) -> Value:
    return (maximum(stop - start + (spec.tiles.keys - 1), 0).to(U32) // spec.tiles.keys).to(I32)


def _part(spec: AttentionSpec, start: Value, stop: Value, first_step: Value, end_step: Value) -> tuple[Value, Value]:
    """The keys of some steps of a range."""
    done = first_step * spec.tiles.keys
    reached = end_step * spec.tiles.keys
    if spec.on_wgmma:
        return maximum(stop - reached, start), stop - done
    return start + done, minimum(start + reached, stop)


@contextmanager
def _stream_k(k: Kernel, spec: AttentionSpec, warp: Value) -> Iterator[WorkTile]:
    k.phase("Find this block's piece of the line")
    head_cost = _sum_over_warp(_own_costs(k, spec))  # 0 if the offsets leave no queries
    total = head_cost * size(k, "all_heads")
    share = maximum(_quotient(total + k.blocks - 1, k.blocks), size(k, "least_steps"))
    begin = minimum(k.block * share, total)
    end = minimum(begin + share, total)
    head = _quotient(begin, maximum(head_cost, 1))
    tiles_before, cost_before = _tiles_within(k, spec, begin - head * head_cost)

    number = k.var(head * _head_tiles(k) + tiles_before)
    tile_begin = k.var(head * head_cost + cost_before)
    split_tile = k.var(0, I32)
    parts = k.var(0, I32)
    with k.repeat(lambda: maximum(tile_begin, begin) < end):
        tile = QueryTile(k, spec, number.snapshot(), warp, uniform=spec.on_wgmma)
        tile_end = tile_begin + _cost(tile)
        is_first = tile_begin >= begin
        is_last = tile_end <= end
        with k.when(is_first & ~is_last):
            split_tile.set(number)
            parts.set(_quotient(tile_end - 1, share) - k.block + 1)
        with k.when(tile.exists):
            first_step, end_step = (maximum(place - tile_begin - START_STEPS, 0) for place in (begin, end))
            past_the_last = tile_end - tile_begin
            if spec.on_wgmma:  # it takes a step even for an empty part, and that must not be another part's
                first_step = select(first_step < end_step, first_step, past_the_last)
            keys = _part(spec, *_aligned(spec, *tile.keys), first_step, minimum(end_step, past_the_last))
            yield WorkTile(tile, *keys, stream_k_slot(k.block, is_first), is_whole=is_first & is_last)
        tile_begin.set(tile_end)
        number += 1
    record = k.output(SPLIT_TILES, I32, "[block, 2]", 2) + k.block * 2
    record.store(Vector.pack([split_tile, parts], I32), where=k.thread == k.threads - 1)


def stream_k_slot(block: Value, is_first: Value) -> Value:
    """A block stores at most two parts: one that continues a tile, and the first of another."""
    return 2 * block + is_first.to(I32)


def _head_tiles(k: Kernel) -> Value:
    return size(k, "head_tiles")


def _cost(tile: QueryTile) -> Value:
    cost = _steps(tile.spec, *_aligned(tile.spec, *tile.keys)) + START_STEPS
    return _where(tile.exists, cost)


@contextmanager
def _each_cost(k: Kernel, spec: AttentionSpec) -> Iterator[Value]:
    """A loop over one head's tiles, with one for each lane. Every head's cost the same."""
    with k.loop(0, _head_tiles(k), WARP) as first:
        number = first + k.lane
        tile = QueryTile(k, spec, minimum(number, _head_tiles(k) - 1), k.warp)
        yield _where(number < _head_tiles(k), _cost(tile))


def _own_costs(k: Kernel, spec: AttentionSpec) -> Value:
    own = k.var(0, I32)
    with _each_cost(k, spec) as cost:
        own += cost
    return own


def _tiles_within(k: Kernel, spec: AttentionSpec, place: Value) -> tuple[Value, Value]:
    """How many of a head's tiles end at or before this place in its line, and their cost."""
    tiles, costs, reached = (k.var(0, I32) for _ in range(3))
    with _each_cost(k, spec) as cost:
        tile_end = reached + _running_sum(k, cost)
        tiles += (tile_end <= place).to(I32)
        costs += _where(tile_end <= place, cost)
        reached.set(shuffle(tile_end, "idx", WARP - 1))
    return _sum_over_warp(tiles), _sum_over_warp(costs)


def _running_sum(k: Kernel, value: Value) -> Value:
    """Over this lane and those below it."""
    for level in range(ceil_log2(WARP)):
        value = value + _where(k.lane >= 1 << level, shuffle(value, "up", 1 << level))
    return value


def _sum_over_warp(value: Value) -> Value:
    """The last shuffle tells ptxas that it is uniform."""
    return shuffle(reduce_lanes(operator.add, value.snapshot(), WARP), "idx", 0)


def _quotient(numerator: Value, denominator: Value) -> Value:
    return (numerator.to(U32) // denominator.to(U32)).to(I32)


def _where(condition: Condition, value: Value) -> Value:
    return value if condition is None else select(condition, value, 0)
