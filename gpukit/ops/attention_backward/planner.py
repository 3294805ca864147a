"""Turns the backward pass into launches, and holds the table of its variants."""

from dataclasses import replace

from gpukit.dtypes import F32
from gpukit.layouts import Layout
from gpukit.ops.attention.composition import BufferView
from gpukit.ops.attention.heuristics import simt_obstacle
from gpukit.ops.attention.staging import dense_copy
from gpukit.ops.attention.unfused import unfused_obstacle
from gpukit.ops.attention_backward import heuristics
from gpukit.ops.attention_backward.config import BackwardConfig, BackwardTask
from gpukit.ops.attention_backward.kernels.results import round_dq
from gpukit.ops.attention_backward.kernels.simt import backward_simt
from gpukit.ops.attention_backward.kernels.sm80 import backward_sm80
from gpukit.ops.attention_backward.kernels.sm90 import backward_sm90
from gpukit.ops.attention_backward.lowering import by_owned_tiles, by_query_tiles, passes
from gpukit.ops.attention_backward.steps import dbias_sums, operand, plan_row_terms, plan_sum, plan_zeros
from gpukit.ops.attention_backward.unfused import configure_unfused, plan_unfused
from gpukit.ops.problem import require
from gpukit.ops.variants import Variant, VariantTable
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.tensor_maps import TensorMap
from gpukit.tiles.reg import MMA_M
from gpukit.tiles.tma import panel_map

_OUTPUTS = ("dq", "dk", "dv", "dbias", "dsinks")


def plan_backward(task: BackwardTask, config: BackwardConfig) -> Plan:
    if not task.is_empty:
        return VARIANTS.plan(task, config)
    # With no scores, every gradient is zero. Only a sink can still have weight, if there are queries.
    outputs = [name for name in _OUTPUTS if name in task.layouts]
    if "dsinks" in outputs and task.layouts["q"].count and task.batch:
        terms = plan_row_terms(task, passes(task, heuristics.configure_simt(task))[0])
        return Plan.joined([terms, *(plan_zeros(task, name) for name in outputs if name != "dsinks")])
    return Plan.joined([plan_zeros(task, name) for name in outputs])


def _plan_simt(task: BackwardTask, config: BackwardConfig) -> Plan:
    specs = passes(task, config)
    launches = [by_owned_tiles(backward_simt(spec), task, spec) for spec in specs]
    return Plan.joined([plan_row_terms(task, specs[0]), *launches])


def _plan_fused(task: BackwardTask, config: BackwardConfig) -> Plan:
    for need, is_met in heuristics.config_needs(task, config).items():
        require(is_met, need)
    specs = passes(task, config)
    before, views, after = _redirected(task, config)
    row_terms = plan_row_terms(task, specs[0])
    task = replace(task, layouts={**task.layouts, **{name: view.layout for name, view in views.items()}})
    addresses: dict[str, Argument] = {name: view.address for name, view in views.items()}

    launches = []
    for spec in specs:
        if spec.on_wgmma:
            box_rows = dict.fromkeys(spec.owned, spec.rows) | dict.fromkeys(spec.streamed, spec.step)
            maps = {name: _tensor_map(views[name], rows) for name, rows in box_rows.items()}
            launches.append(by_owned_tiles(backward_sm90(spec), task, spec, config.splits, addresses | maps))
        else:
            launches.append(by_owned_tiles(backward_sm80(spec), task, spec, config.splits, addresses))
        if spec.adds_dq:
            launches.append(by_query_tiles(round_dq(spec), task, spec, addresses))
    return Plan.joined([*before, row_terms, *launches, *after])


def _tensor_map(view: BufferView, rows: int) -> TensorMap:
    return panel_map(view.address.buffer, view.layout, rows)


def _redirected(task: BackwardTask, config: BackwardConfig) -> tuple[list[Plan], dict[str, BufferView], list[Plan]]:
    """Where the fused kernels find each operand, and what must run before and after them for that."""
    views = {name: operand(task, name) for name in heuristics.BY_VECTORS}
    before = list[Plan]()
    after = list[Plan]()
    for name in heuristics.staged_operands(task, config):
        layout, copy = dense_copy(task, name, is_output=name in _OUTPUTS)
        views[name] = BufferView(AddressOf(f"{name}_staged"), layout)
        (after if name in _OUTPUTS else before).append(copy)
    if config.splits > 1:
        for name, factor in {"dk": task.scale, "dv": 1.0}.items():
            prepared, views[name], summed = _parts(task, name, config.splits, factor)
            before.append(prepared)
            after.append(summed)
    if task.has_dbias:
        cleared, views["dbias"], rounded = dbias_sums(task, (config.query_step, config.warps * MMA_M))
        before.append(cleared)
        after.append(rounded)
    return before, views, after


def _parts(task: BackwardTask, name: str, splits: int, factor: float) -> tuple[Plan, BufferView, Plan]:
    """A plan that makes room for each split's part of dk or dv, their view, and a plan that sums them."""
    result = task.layouts[name]
    batch, kv_heads, keys, dim = result.shape
    parts = BufferView(AddressOf(f"{name}_parts"), Layout.dense(F32, (batch, kv_heads * splits, keys, dim)))
    by_split = replace(parts, layout=parts.layout.split(1, kv_heads))
    along_splits = replace(result, shape=by_split.layout.shape, strides=(*result.strides[:2], 0, *result.strides[2:]))
    summed = plan_sum(f"sum_{name}", task.target, by_split, BufferView(AddressOf(name), along_splits), factor)
    return parts.allocation(), parts, summed


VARIANTS = VariantTable[BackwardTask, BackwardConfig](
    {
        "unfused": Variant(configure_unfused, plan_unfused, unfused_obstacle),
        "simt": Variant(heuristics.configure_simt, _plan_simt, simt_obstacle),
        "fused": Variant(heuristics.configure_fused, _plan_fused, heuristics.fused_obstacle),
        "wgmma": Variant(heuristics.configure_wgmma, _plan_fused, heuristics.wgmma_obstacle),
    },
    heuristics.preferred_variants,
)
