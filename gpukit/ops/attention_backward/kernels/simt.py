"""The backward pass on the ordinary cores, for packed sequences that the fused kernels cannot take.

One kernel gives each warp a query, for dq, and another gives it a key, for dk and dv. Its lanes share the head dim.
"""

from collections.abc import Sequence
from functools import cache

from gpukit.ops.attention.kernels.simt import load_row, own_elements
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile
from gpukit.ops.attention_backward.kernels.single_gradients import SingleGradients
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.values import Value, assign, fma, select
from gpukit.targets import WARP
from gpukit.tiles.reduce import Team


@cache
def backward_simt(spec: BackwardSpec) -> Built:
    k = Kernel(spec.name, spec.target, spec.warps * WARP, spec.doc)
    working = spec.dtype.accumulator
    tile = OwnedTile(k, spec, spec.owns_keys, spec.rows)
    own = tile.first_row + k.warp
    k.exit(own >= tile.stored)

    def load(names: Sequence[str], head: Value, row: Value) -> dict[str, list[Value]]:
        starts = {name: tile.rows_of(name, k.input(name, spec.dtype), head, row).start for name in names}
        return {name: load_row(k, name, start, spec.dim_of(name), working) for name, start in starts.items()}

    def dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
        return Team(k, WARP).sum([a * b for a, b in zip(left, right, strict=True)])

    owned = load(spec.owned, tile.own_head, own)
    sums = {name: [k.var(0, working) for _ in range(0, spec.dim_of(name), WARP)] for name in spec.gradients}
    start, stop = tile.band.keys_of(own, own)
    with (
        k.loop(tile.first_query_head, tile.first_query_head + tile.query_heads) as head,
        k.loop(start, select(own < tile.in_use, stop, 0)) as other,
    ):
        query, key = (other, own) if spec.owns_keys else (own, other)
        rows = owned | load(spec.streamed, head if spec.owns_keys else tile.kv_head, other)
        gradients = SingleGradients(k, spec, tile.sequence, head, query)
        p, ds, _ = gradients.of(dot(rows["q"], rows["k"]), dot(rows["do"], rows["v"]), key)
        terms = {"dq": (ds, rows["k"]), "dk": (ds, rows["q"]), "dv": (p, rows["do"])}
        for name, totals in sums.items():
            factor, row = terms[name]
            assign(totals, [fma(factor, value, total) for value, total in zip(row, totals, strict=True)])

    for name, totals in sums.items():
        result = tile.rows_of(name, k.output(name, spec.dtype), tile.head, own).start
        for (element, exists), total in zip(own_elements(k, name, result, spec.dim_of(name)), totals, strict=True):
            scaled = total if name == "dv" else total * k.parameter("dq_dk_scale", working)
            element.store(scaled.to(spec.dtype), exists)
    return k.finish()
