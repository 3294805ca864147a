"""Attention on the ordinary cores, for layouts that the other variants cannot take. A warp has one query.

Its lanes share the head dim, and take the keys one at a time, with an online softmax. Operands may have any strides.
"""

from functools import cache

from gpukit.dtypes import I64, DType
from gpukit.ops.attention.kernels.pages import PageTable
from gpukit.ops.attention.kernels.parameters import stride
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ops.attention.kernels.results import finish_row
from gpukit.ops.attention.kernels.single_scores import SingleScores
from gpukit.ops.attention.kernels.spec import AttentionSpec
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, assign, fma
from gpukit.targets import WARP
from gpukit.tiles.online_softmax import RowSum
from gpukit.tiles.reduce import Team
from gpukit.tiles.softmax import RunningSum, exp_difference, normaliser


@cache
def attention_simt(spec: AttentionSpec) -> Built:
    k = Kernel("attention", spec.target, spec.tiles.warps * WARP, spec.doc)
    working = spec.dtype.accumulator
    tile = QueryTile(k, spec, k.block, k.warp)
    if tile.exists is not None:
        k.exit(~tile.exists)
    row = tile.warp_row
    k.exit(row >= tile.rows)
    scores = SingleScores(k, spec, tile.sequence, tile.head, row)
    q = load_row(k, "q", tile.row_of("q", k.input("q", spec.dtype), row), spec.dim, working)

    running = RunningSum(k, working)
    out = [k.var(0, working) for _ in range(0, spec.v_dim, WARP)]
    with k.loop(*tile.band.keys_of(row, row)) as key:
        k_row, v_row = _rows_of_key(tile, key)
        products = [own * other for own, other in zip(q, load_row(k, "k", k_row, spec.dim, working), strict=True)]
        score = scores.of(Team(k, WARP).sum(products), key)
        earlier_max = running.max.snapshot()
        running.add([score])
        correction, weight = exp_difference([earlier_max, score], running.max.snapshot())
        values = load_row(k, "v", v_row, spec.v_dim, working)
        assign(out, [fma(value, weight, so_far * correction) for value, so_far in zip(values, out, strict=True)])

    total = finish_row(tile, row, RowSum(normaliser(running.sum), running.max, running.sum), stores=k.lane == 0)
    o = tile.row_of("o", k.output("o", spec.dtype), row)
    for (element, exists), value in zip(own_elements(k, "o", o, spec.v_dim), out, strict=True):
        element.store((value * total.normaliser).to(spec.dtype), exists)
    return k.finish()


def _rows_of_key(tile: QueryTile, key: Value) -> list[Pointer]:
    """Of K and of V."""
    k = tile.k
    operands = {name: k.input(name, tile.spec.dtype) for name in "kv"}
    if dtype := tile.spec.sequences.page_table:
        table = PageTable(tile, dtype)
        page = table.page_of(key)
        return [table.row_of(name, pool, key, page) for name, pool in operands.items()]
    return [
        tile.sequence.keys.of_head(k, name, own, tile.kv_head).from_row(key).start for name, own in operands.items()
    ]


def own_elements(k: Kernel, operand: str, row: Pointer, dim: int) -> list[tuple[Pointer, Condition]]:
    """This lane's elements of a row, and whether each exists."""
    step = stride(k, operand, "column")
    first = row + k.lane.to(I64) * step
    return [(first + step * at, k.lane < dim - at if at + WARP > dim else None) for at in range(0, dim, WARP)]


def load_row(k: Kernel, operand: str, row: Pointer, dim: int, working: DType) -> list[Value]:
    return [element.load(exists).to(working) for element, exists in own_elements(k, operand, row, dim)]
