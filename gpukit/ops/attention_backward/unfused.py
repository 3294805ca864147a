"""Plans the backward pass as five contractions and a kernel between them, a chunk of queries at a time.

It takes any float type and head dim, and repeats bit for bit. dk, dv and dbias are summed over the chunks in scratch.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpukit.errors import UnsupportedError
from gpukit.layouts import Layout
from gpukit.ops.attention.composition import (
    CHUNK_SCORES,
    BufferView,
    by_rows,
    chunk_arguments,
    chunks,
    kept_keys,
    plan_kept_keys,
    product,
)
from gpukit.ops.attention_backward.config import BackwardConfig, BackwardTask, UnfusedProducts
from gpukit.ops.attention_backward.kernels.unfused import score_gradients
from gpukit.ops.attention_backward.lowering import common_arguments, passes
from gpukit.ops.attention_backward.steps import dbias_sums, operand, plan_row_terms, plan_sum, zeroed
from gpukit.ops.contract import planner as contraction_planner
from gpukit.ops.contract.heuristics.config import ContractionTask
from gpukit.plan import AddressOf, Plan

_UNFUSED = BackwardConfig("unfused", separate_dq=True, chunk_scores=CHUNK_SCORES)


def _sums(task: BackwardTask, name: str) -> BufferView:
    return BufferView(AddressOf(f"{name}_sums"), Layout.dense(task.dtype.accumulator, task.layouts[name].shape))


class _BackwardChunk:
    """The kernels that take some of the queries to their dq, and to their terms of the other gradients."""

    def __init__(self, task: BackwardTask, corner: Sequence[int], shape: Sequence[int]) -> None:
        self.task = task
        self.corner = corner
        self.shape = shape
        types = dict.fromkeys(("scores", "dp"), task.dtype.accumulator) | dict.fromkeys(("p", "ds"), task.dtype)
        self.scratch = {name: BufferView.scratch(name, dtype, (*shape, task.seq_kv)) for name, dtype in types.items()}
        scores, dp, p, ds = self.scratch.values()
        q, do, dq = (self._of_queries(operand(task, name)) for name in ("q", "do", "dq"))
        k, v = (kept_keys(task, name).part(corner[:2], shape[:2]) for name in "kv")
        dk, dv = (_sums(task, name).part(corner[:2], shape[:2]) for name in ("dk", "dv"))
        formulas = {
            "scores": ("bhgid,bhjd->bhgij", 1.0, {"a": q, "b": k, "y": scores}),
            "dp": ("bhgid,bhjd->bhgij", 1.0, {"a": do, "b": v, "y": dp}),
            "dq": ("bhgij,bhjd->bhgid", task.scale, {"a": ds, "b": k, "y": dq}),
            "dk": ("bhgij,bhgid->bhjd", 1.0, {"a": ds, "b": q, "c": dk, "y": dk}),
            "dv": ("bhgij,bhgid->bhjd", 1.0, {"a": p, "b": do, "c": dv, "y": dv}),
        }
        self.products = {name: product(f"attention_{name}", *own, task.target) for name, own in formulas.items()}

    def _of_queries(self, whole: BufferView) -> BufferView:
        return replace(whole, layout=whole.layout.split(1, self.task.kv_heads)).part(self.corner, self.shape)

    def configure(self) -> UnfusedProducts:
        return UnfusedProducts(*map(contraction_planner.VARIANTS.configure, self.products.values()))

    def plan(self, configs: UnfusedProducts, dbias: BufferView | None) -> Plan:
        task = self.task
        scores, dp, *gradients = (
            contraction_planner.VARIANTS.plan(own, getattr(configs, name)) for name, own in self.products.items()
        )
        spec = passes(task, _UNFUSED)[0]
        terms = self.scratch["scores"]
        arguments = common_arguments(task, spec) | chunk_arguments(task, self.corner, terms)
        between = by_rows(score_gradients(spec), task, terms, 4, arguments)
        if dbias:
            between += plan_sum("add_dbias", task.target, terms, self._of_queries(dbias), accumulates=True)
        return Plan.joined([*(view.allocation() for view in self.scratch.values()), scores, dp, between, *gradients])


def product_tasks(task: BackwardTask, chunk_scores: int) -> dict[str, ContractionTask]:
    """What each product is asked to do for the first chunk."""
    return _BackwardChunk(task, *next(chunks(task, chunk_scores))).products


def configure_unfused(task: BackwardTask) -> BackwardConfig:
    if task.is_empty:
        return _UNFUSED
    return replace(_UNFUSED, products=_BackwardChunk(task, *next(chunks(task, CHUNK_SCORES))).configure())


def plan_unfused(task: BackwardTask, config: BackwardConfig) -> Plan:
    before = [plan_row_terms(task, passes(task, _UNFUSED)[0]), plan_kept_keys(task, "k"), plan_kept_keys(task, "v")]
    after = []
    for name, factor in {"dk": task.scale, "dv": 1.0}.items():
        cleared, sums = zeroed(task.target, f"{name}_sums", _sums(task, name).layout)
        before.append(cleared)
        after.append(plan_sum(f"round_{name}", task.target, sums, operand(task, name), factor))
    dbias = None
    if task.has_dbias:
        cleared, dbias, rounded = dbias_sums(task)
        before.append(cleared)
        after.append(rounded)

    first, *others = (_BackwardChunk(task, *own) for own in chunks(task, config.chunk_scores))
    configs = config.products or first.configure()
    plans = [first.plan(configs, dbias)]
    for chunk in others:
        try:
            plans.append(chunk.plan(configs, dbias))
        except UnsupportedError:  # it is smaller, or starts at an address that those kernels cannot take
            plans.append(chunk.plan(chunk.configure(), dbias))
    return Plan.joined([*before, *plans, *after])
