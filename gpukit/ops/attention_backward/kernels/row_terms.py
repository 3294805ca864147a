"""The two numbers that the backward pass needs for each query: its log-sum-exp, and D = rowsum(dO * O) - dLSE.

They lie in scratch, by head. Each sequence is padded to whole tiles, so that a step can copy its own with no bounds.
A query that is padding, or that saw no key, gets a log-sum-exp of +inf. All its weights are then zero.
"""

import math
from functools import cache

from gpukit.dtypes import F32, I64, U32, U64, DType
from gpukit.ops.attention.kernels.parameters import size, stride
from gpukit.ops.attention.kernels.score_mod import sink_of
from gpukit.ops.attention.kernels.sequences import SequenceInfo, first_packed_tile
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile
from gpukit.ops.attention_backward.kernels.spec import TERMS, BackwardSpec
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, fma, select
from gpukit.ptx.vectors import Vector
from gpukit.targets import VECTOR_BYTES, WARP
from gpukit.tiles.exponential import LOG2_E, exp_nonpositive
from gpukit.tiles.reduce import Team

PREPARE_WARPS = 4
_ROW_LANES = 8


def padded_row(k: Kernel, spec: BackwardSpec, sequence: SequenceInfo, head: Value, position: Value) -> Value:
    """Where a query lies among the row terms, and among the rows of dq's sums."""
    if spec.sequences.cu_seqlens_q:
        first_tile = first_packed_tile(sequence.batch, sequence.queries.first, spec.tile_queries)
    else:
        first_tile = sequence.batch * size(k, "sequence_tiles")
    tile = head.to(I64) * size(k, "head_tiles").to(I64) + first_tile.to(I64)
    return tile * spec.tile_queries + position.to(I64)


def row_term(k: Kernel, name: str, dtype: DType) -> Pointer:
    return k.input(name, dtype.accumulator, "[head, padded query]", VECTOR_BYTES // dtype.accumulator.size)


@cache
def prepare(spec: BackwardSpec, width: int, has_dlse: bool, has_dsinks: bool) -> Built:
    """A block takes a tile of queries, and reads dO and O `width` elements at a time. It also clears dq's sums."""
    k = Kernel("attention_row_terms", spec.target, PREPARE_WARPS * WARP, "Makes each query's D, and copies its lse.")
    working = spec.dtype.accumulator
    tile = OwnedTile(k, spec, owns_keys=False, rows=spec.tile_queries)
    first = padded_row(k, spec, tile.sequence, tile.head, tile.first_row)
    team = Team(k, _ROW_LANES)
    rows = [team.number + down for down in range(0, spec.tile_queries, k.threads // team.size)]
    positions = [tile.first_row + row for row in rows]

    def per_query(name: str, fill: float) -> list[Value]:
        starts = [tile.rows_of(name, k.input(name, working), tile.head, position).start for position in positions]
        return [start.load(position < tile.in_use, fill) for start, position in zip(starts, positions, strict=True)]

    lses = [select(lse == -math.inf, math.inf, lse) for lse in per_query("lse", math.inf)]
    deltas = _row_products(tile, team, positions, width)
    if has_dlse:
        deltas = [delta - dlse for delta, dlse in zip(deltas, per_query("dlse", 0), strict=True)]
    for row, lse, delta in zip(rows, lses, deltas, strict=True):
        for name, term in zip(TERMS, (lse * LOG2_E if spec.lse_in_base_2 else lse, delta), strict=True):
            (k.output(name, working, "[head, padded query]") + first + row).store(term, where=team.member == 0)

    if has_dsinks:
        k.phase("A sink is a key with no value, so each query gives it -P D")
        assert spec.scores.sinks
        sink = sink_of(k, spec.scores.sinks, tile.head, working)
        terms = [exp_nonpositive(sink - lse) * -delta for lse, delta in zip(lses, deltas, strict=True)]
        part = Team(k, WARP).sum([select(team.member == 0, term, 0.0) for term in terms])
        place = (first.to(U64) // spec.tile_queries).to(I64) * PREPARE_WARPS + k.warp.to(I64)
        (k.output("sink_parts", working, "[head, tile, warp]") + place).store(part, where=k.lane == 0)
    if spec.adds_dq:
        k.phase("Clear dq's sums")
        zeros = Vector(F32, 4, (k.constant(0, U32),) * 4)
        sums = k.output("dq_sums", F32, vector=zeros.count) + first * spec.columns("k")
        with k.loop(k.thread * zeros.count, spec.tile_queries * spec.columns("k"), k.threads * zeros.count) as at:
            sums[at] = zeros
    return k.finish()


def _row_products(tile: OwnedTile, team: Team, positions: list[Value], width: int) -> list[Value]:
    """rowsum(dO * O) for each of the team's queries."""
    k = tile.k
    spec = tile.spec
    working = spec.dtype.accumulator
    totals = [k.var(0, working) for _ in positions]

    def load(name: str, position: Value, column: Value) -> list[Value]:
        row = tile.rows_of(name, k.input(name, spec.dtype, vector=width), tile.head, position).start
        element = row + (column if width > 1 else column.to(I64) * stride(k, name, "column"))
        return element.load_vector(width, position < tile.in_use).to(working)

    with k.loop(team.member * width, spec.v_dim, team.size * width) as column:
        pairs = [zip(load("do", position, column), load("o", position, column), strict=True) for position in positions]
        for total, own in zip(totals, pairs, strict=True):
            for do, o in own:
                total.set(fma(do, o, total))
    return [team.sum([total.snapshot()]) for total in totals]
