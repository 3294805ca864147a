"""The fused attention kernel. A block owns a tile of queries, and streams K and V past it."""

import operator
from dataclasses import dataclass
from functools import cache

from gpukit.dtypes import F32, I32, I64, DType
from gpukit.ops.attention.visibility import Band, Limits, MaskRows, MaskSpec, kept
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, assign, maximum, minimum, select
from gpukit.ptx.warp import vote
from gpukit.sizes import round_up
from gpukit.targets import WARP, Target
from gpukit.tiles.exponential import LOG2_E
from gpukit.tiles.indexing import Divisor, scaled
from gpukit.tiles.mma import (
    MMA_K,
    QUAD,
    Accumulator,
    as_a_fragments,
    fragments,
    held,
)
from gpukit.tiles.online import OnlineSoftmax
from gpukit.tiles.pipeline import Landing, Ring, Rows, fetch_tile, land_all, write_warp_rows
from gpukit.tiles.rows import fold, scale_and_mask, write_scaled
from gpukit.tiles.swizzle import SwizzledTile

WIDTH = 8  # elements per access
_STAGES = 2
_MOST_Q_REGISTERS = 32


@dataclass(frozen=True)
class Tiles:
    warps: int
    warp_rows: int
    keys: int

    @property
    def queries(self) -> int:
        return self.warps * self.warp_rows

    def shared_bytes(self, dim: int) -> int:
        return (self.queries + 2 * _STAGES * self.keys) * round_up(dim, MMA_K) * 2


@dataclass(frozen=True)
class AttentionSpec:
    target: Target
    dtype: DType
    dim: int
    tiles: Tiles
    limits: Limits
    mask: MaskSpec | None
    kv_len: DType | None
    lse: bool
    positive_scale: bool  # which keeps the order of the scores, and so can wait until the exponential


class _Work:
    """The parameters, and this block's part of the problem."""

    def __init__(self, k: Kernel, spec: AttentionSpec) -> None:
        self.k, self.spec = k, spec
        q, keys, values = (k.input(name, spec.dtype, "[batch, head, row, dim]", WIDTH) for name in "qkv")
        self.o = k.output("o", spec.dtype, "shaped as q", WIDTH)
        batches, self.seq, seq_kv = (k.parameter(name, I32) for name in ("batch", "seq", "seq_kv"))
        self.scale = k.parameter("scale", F32, "above 0" if spec.positive_scale else "")
        heads, group = Divisor(k, "heads", "query heads"), Divisor(k, "group", "query heads per key head")
        tiles = Divisor(k, "tiles", f"ceil(seq / {spec.tiles.queries})")

        if spec.limits.causal:  # later queries have more to do, so each section of heads starts with those
            section = Divisor(k, "section", "heads that run together: any number from 1")
            rest, within = section.divide(k.block)
            number, tile = tiles.divide(rest)
            flat_head, tile = number * section.value.to(I32) + within, tiles.value.to(I32) - 1 - tile
        else:
            flat_head, tile = tiles.divide(k.block)
        self.batch, self.head = heads.divide(flat_head)
        k.exit(self.batch >= batches)
        kv_head, self.first_query = group.divide(self.head)[0], tile * spec.tiles.queries
        self.q = self.rows("q", q, self.head).below(self.first_query)
        self.keys, self.values = self.rows("k", keys, kv_head), self.rows("v", values, kv_head)

        length = seq_kv
        if spec.kv_len:
            given = k.input("kv_len", spec.kv_len, "keys in use")[scaled(self.batch, self._stride("kv_len", "batch"))]
            length = minimum(maximum(given.to(I64), 0), seq_kv.to(I64)).to(I32)
        diagonal = k.constant(0, I32) if spec.limits.top_left else length - self.seq
        window = k.parameter("window", I32) if spec.limits.window else None
        self.band, self.seq_kv = Band(length, diagonal if spec.limits.causal else None, window), seq_kv

        self.warp_row = k.warp * spec.tiles.warp_rows
        rows = range(spec.tiles.warp_rows // 8)
        self.queries = [self.first_query + self.warp_row + Accumulator.row_of(k, row) for row in rows]

    def _stride(self, name: str, axis: str) -> Value:
        return self.k.parameter(f"{name}_{axis}_stride", I64, "in elements")

    def rows(self, name: str, pointer: Pointer, head: Value) -> Rows:
        offset = self.batch.to(I64) * self._stride(name, "batch") + head.to(I64) * self._stride(name, "head")
        return Rows(pointer + offset, self._stride(name, "row"), self.spec.dim)

    def mask_rows(self, mask: MaskSpec) -> MaskRows:
        rows = self.rows("mask", self.k.input("mask", mask.dtype, "nonzero takes part", mask.width), self.head)
        own = [(rows.below(query).start, select(query < self.seq, self.seq_kv, 0)) for query in self.queries]
        return MaskRows(self.k, mask.width, 1 if mask.contiguous else self._stride("mask", "column"), own)


@cache
def fused(spec: AttentionSpec) -> Built:
    tiles, depth = spec.tiles, round_up(spec.dim, MMA_K)  # the padding is zeros
    doc = f"o = softmax(scale * q k^T) v for head dim {spec.dim}, in tiles of {tiles.queries} x {tiles.keys}."
    grid = f"{'ceil(batch * heads / section) * section' if spec.limits.causal else 'batch * heads'} * tiles"
    # Unasked, ptxas spills to fit a small kernel in 128 registers. This is O, Q, the scores and room to work.
    registers = tiles.warp_rows * (depth * 3 // 2 + tiles.keys) // WARP + (96 if spec.mask else 64)
    k = Kernel("attention", spec.target, tiles.warps * WARP, doc, grid, registers if registers <= 192 else 0)
    work = _Work(k, spec)
    q_tile, k_tiles, v_tiles = (
        SwizzledTile(k.shared(name, spec.dtype, rows * depth), WIDTH, depth // WIDTH)
        for name, rows in (
            ("q_tile", tiles.queries),
            ("k_tiles", _STAGES * tiles.keys),
            ("v_tiles", _STAGES * tiles.keys),
        )
    )
    band, queries_left = work.band, work.seq - work.first_query
    oldest = band.start(work.first_query)
    start = k.constant(0, I32) if oldest is None else maximum(oldest, 0) // WIDTH * WIDTH
    stop = band.end(work.first_query + minimum(queries_left, tiles.queries) - 1)

    def at_stage(ring_tiles: SwizzledTile, stage: Value | int) -> SwizzledTile:
        return ring_tiles.shifted(stage * tiles.keys * depth)

    def fetch(key: Value, stage: Value | int) -> Landing:
        pairs = (at_stage(k_tiles, stage), work.keys), (at_stage(v_tiles, stage), work.values)
        return land_all([fetch_tile(k, tile, matrix.below(key), tiles.keys, stop - key) for tile, matrix in pairs])

    k.phase("Fetch Q, and the first tiles of K and V")
    fetch_tile(k, q_tile, work.q, tiles.queries, queries_left)()
    ring = Ring(k, _STAGES, start, tiles.keys, fetch, copies=k.target.sm >= 80)
    q = fragments(k, q_tile, work.warp_row, is_left=True)
    if tiles.warp_rows * depth // (2 * WARP) <= _MOST_Q_REGISTERS:
        ring.drain()
        q = held(q, tiles.warp_rows, depth)
    out = Accumulator.zeros(k, tiles.warp_rows, depth)
    softmax = OnlineSoftmax(k, out, work.scale * LOG2_E if spec.positive_scale else k.constant(LOG2_E, F32))
    mask = spec.mask and work.mask_rows(spec.mask)
    allowed = [[k.var(word) for word in row] for row in mask.start_reading(start, tiles.keys)()] if mask else []
    first = work.first_query + work.warp_row
    warp_queries = first, first + (tiles.warp_rows - 1)

    with ring.until(stop) as (key, stage):
        upcoming = mask and mask.start_reading(key + tiles.keys, tiles.keys)
        needed, cut = (
            (first < work.seq) & band.touches(*warp_queries, key, tiles.keys),
            band.cuts(*warp_queries, key, tiles.keys),
        )
        if words := [word for row in allowed for word in row]:
            needed &= vote(fold(operator.or_, words) != 0, "any")
            cut |= vote(~fold(operator.and_, words) != 0, "any")
        with k.when(needed):
            k.phase("Scores: Q K^T")
            keys = fragments(k, at_stage(k_tiles, stage), 0, is_left=False)
            scores = Accumulator.product(k, q, keys, tiles.warp_rows, tiles.keys, depth)
            if not spec.positive_scale:
                scores.scale([work.scale] * len(scores.rows))
            with k.when(cut):
                k.phase("Hide what the limits and the mask leave out")
                for number, (row, query) in enumerate(zip(scores.rows, work.queries, strict=True)):
                    visible = band.words(k, query, key, tiles.keys)
                    visible = [*map(operator.and_, visible, allowed[number])] if mask else visible
                    assign(row, scale_and_mask(row, None, kept(k, visible, len(row))))
            k.phase("Online softmax, then O += P V")
            weights = as_a_fragments(softmax.weigh(scores), spec.dtype)
            out.add_product(
                weights, fragments(k, at_stage(v_tiles, stage), 0, is_left=False, is_k_major=False), tiles.keys
            )
        if upcoming:
            assign(words, [word for row in upcoming() for word in row])

    k.phase("Normalise, and store whole vectors by way of Q's tile")
    ring.drain()
    factors, log_sums = softmax.finish()
    for number, (row, factor) in enumerate(zip(out.rows, factors, strict=True)):
        for pair in range(depth // WIDTH):
            slot = q_tile.at(work.warp_row + k.lane // QUAD, 0, 8 * number, pair) + Accumulator.first_column(k)
            write_scaled(slot, row[2 * pair :][:2], factor)
    k.warp_barrier()
    o = work.rows("o", work.o, work.head).below(first)  # only now, so that it holds no registers in the loop
    write_warp_rows(k, q_tile, work.warp_row, o, tiles.warp_rows, work.seq - first)
    if spec.lse:
        lse = work.rows("lse", k.output("lse", F32, "[batch, head, row]"), work.head).below(first)
        for number, log_sum in enumerate(log_sums):
            row = Accumulator.row_of(k, number)
            lse.below(row).start.store(log_sum, (row < work.seq - first) & (k.lane % QUAD == 0))
    return k.finish()
