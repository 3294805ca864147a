"""The launches that several variants share: the row terms with dsinks, and sums in scratch."""

import math
from dataclasses import replace

from gpukit.dtypes import F32, U64
from gpukit.layouts import Axis, Layout, merge_axes, shared_axes
from gpukit.ops.attention.composition import BufferView
from gpukit.ops.attention.lowering import head_tiles
from gpukit.ops.attention_backward.config import BackwardTask
from gpukit.ops.attention_backward.kernels import sums
from gpukit.ops.attention_backward.kernels.row_terms import PREPARE_WARPS, prepare
from gpukit.ops.attention_backward.kernels.spec import TERMS, BackwardSpec
from gpukit.ops.attention_backward.lowering import by_query_tiles
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.sizes import ceil_div, larger, round_up
from gpukit.targets import VECTOR_BYTES, WARP, Target
from gpukit.tiles.indexing import Divisor


def operand(task: BackwardTask, name: str) -> BufferView:
    return BufferView(AddressOf(name), task.layouts[name])


def plan_row_terms(task: BackwardTask, spec: BackwardSpec) -> Plan:
    """With them come dsinks, and dq's sums as zeros."""
    working = task.dtype.accumulator
    tiles = head_tiles(task, task.seq, spec.tile_queries)
    rows = task.heads * tiles * spec.tile_queries
    scratch = dict.fromkeys(TERMS, rows * working.size)
    if spec.adds_dq:
        scratch["dq_sums"] = rows * spec.columns("k") * F32.size
    width = min(task.layouts[name].vector_width() for name in ("do", "o"))
    has_dsinks = "dsinks" in task.layouts
    built = prepare(spec, width, "dlse" in task.layouts, has_dsinks)
    plan = Plan(scratch=scratch) + by_query_tiles(built, task, spec)
    if not has_dsinks:
        return plan
    cleared, parts = zeroed(task.target, "sink_parts", Layout.dense(working, (task.heads, tiles * PREPARE_WARPS)))
    dsinks = task.layouts["dsinks"]
    along_parts = replace(dsinks, shape=parts.layout.shape, strides=(*dsinks.strides, 0))
    return cleared + plan + plan_sum("sum_dsinks", task.target, parts, BufferView(AddressOf("dsinks"), along_parts))


def zeroed(target: Target, name: str, layout: Layout) -> tuple[Plan, BufferView]:
    """A plan that fills a dense scratch buffer with zeros, and its view."""
    vectors = ceil_div(layout.count * layout.dtype.size, VECTOR_BYTES)
    launch = sums.clear(target).launch(
        ceil_div(vectors, sums.THREADS), {"scratch": AddressOf(name), "vectors": vectors}
    )
    return Plan((launch,), {name: vectors * VECTOR_BYTES}), BufferView(AddressOf(name), layout)


def dbias_sums(task: BackwardTask, tile: tuple[int, int] = (1, 1)) -> tuple[Plan, BufferView, Plan]:
    """A plan that clears the sums, their view as the scores, and a plan that rounds them to dbias.

    Their queries and keys are padded to whole tiles.
    """
    dbias = _without_repeats(task.layouts["dbias"])
    shape = [
        extent if extent == 1 else round_up(extent, own) for extent, own in zip(dbias.shape, (1, 1, *tile), strict=True)
    ]
    padded = Layout.dense(task.dtype.accumulator, shape)
    cleared, whole = zeroed(task.target, "dbias_sums", padded)
    strides = tuple(0 if extent == 1 else stride for extent, stride in zip(shape, padded.strides, strict=True))
    terms = replace(whole, layout=replace(padded, shape=dbias.shape))
    rounded = plan_sum("round_dbias", task.target, terms, BufferView(AddressOf("dbias"), dbias))
    return cleared, replace(whole, layout=replace(padded, shape=task.layouts["dbias"].shape, strides=strides)), rounded


def _without_repeats(layout: Layout) -> Layout:
    """Each broadcast axis gets an extent of 1."""
    shape = tuple(extent if stride else 1 for extent, stride in zip(layout.shape, layout.strides, strict=True))
    return replace(layout, shape=shape)


def plan_zeros(task: BackwardTask, name: str) -> Plan:
    """Fills an output with the sum of no terms."""
    result = _without_repeats(task.layouts[name])
    layout = replace(result, shape=(*result.shape, 0), strides=(*result.strides, 0))
    cleared, nothing = zeroed(task.target, "no_terms", Layout.dense(task.dtype.accumulator, (1,)))
    terms = replace(nothing, layout=nothing.layout.broadcast(layout.shape))
    return cleared + plan_sum(f"zero_{name}", task.target, terms, BufferView(AddressOf(name), layout))


def plan_sum(
    name: str, target: Target, terms: BufferView, result: BufferView, factor: float = 1.0, accumulates: bool = False
) -> Plan:
    """Both views have one shape. The terms are summed along each axis at which the result's stride is 0."""
    axes = shared_axes(terms.layout, result.layout)
    kept = [axis for axis in axes if axis.strides[1] != 0]
    summed = merge_axes([axis for axis in axes if axis.strides[1] == 0])
    width = VECTOR_BYTES // max(terms.layout.dtype.size, result.layout.dtype.size)
    if terms.layout.allows_vectors(width) and result.layout.allows_vectors(width):
        kept[-1] = Axis(kept[-1].extent // width, (width, width))
    else:
        width = 1
    kept = merge_axes(kept)
    results = math.prod(axis.extent for axis in kept)
    if results == 0:
        return Plan()

    lanes = WARP if summed and summed[-1].strides[0] == 1 else 1
    types = terms.layout.dtype, result.layout.dtype
    built = sums.sum_terms(sums.SumSpec(name, target, *types, len(kept), len(summed), width, lanes, accumulates))
    arguments: dict[str, Argument] = {"x": terms.address, "y": result.address, "factor": factor, "results": results}
    arguments["terms"] = math.prod(axis.extent for axis in summed)
    for group, own in {"kept": kept, "summed": summed}.items():
        for number, axis in enumerate(own):
            arguments |= Divisor.arguments(f"{group}{number}", larger(axis.extent, 1), U64)
            arguments |= {f"{side}_{group}{number}_stride": s for side, s in zip("xy", axis.strides, strict=True)}
    return Plan((built.launch(ceil_div(results, sums.THREADS // lanes), arguments),))
