"""Plans attention as separate kernels: transpose K, contract, mask and softmax, contract.

It shows what fusion buys, and takes any float type and head dim. The scores are made a chunk of queries at a time.
"""

from collections.abc import Iterator, Sequence

from gpukit.dtypes import F16
from gpukit.errors import UnsupportedError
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
from gpukit.ops.attention.config import AttentionConfig, AttentionTask, UnfusedSteps
from gpukit.ops.attention.kernels.unfused import finish_scores
from gpukit.ops.attention.lowering import spec_of
from gpukit.ops.contract import planner as contraction_planner
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask
from gpukit.ops.permute import planner as copy_planner
from gpukit.ops.permute.heuristics import CopyTask
from gpukit.ops.softmax import planner as softmax_planner
from gpukit.ops.softmax.heuristics import SoftmaxConfig, SoftmaxTask
from gpukit.plan import AddressOf, Plan

_F16_GAIN = 2.0**14  # on the probabilities, which in a long row would be subnormal


class _Chunk:
    """The kernels that take some of the queries to their outputs."""

    def __init__(self, task: AttentionTask, corner: Sequence[int], shape: Sequence[int]) -> None:
        self.task = task
        self.corner = corner
        _, kv_heads, keys, _ = task.layouts["k"].shape
        self._modifies = task.softcap is not None or not task.layouts.keys().isdisjoint({"bias", "alibi", "sinks"})
        own = {
            name: BufferView(AddressOf(name), layout.split(1, kv_heads)).part(corner, shape)
            for name, layout in task.layouts.items()
            if name in ("q", "o", "lse") or (name == "mask" and not self._modifies)
        }
        q = own.pop("q")
        o = own.pop("o")
        k_t = _transposed_keys(task).part(corner[:2], shape[:2])
        v = kept_keys(task, "v").part(corner[:2], shape[:2])
        columns = keys + ("sinks" in task.layouts)  # a sink is one more score, which has no row of V
        self.scores = BufferView.scratch("scores", task.dtype.accumulator, (*shape, columns))
        self.weights = BufferView.scratch("weights", task.dtype, (*shape, columns))
        of_keys = (0,) * 5, (*shape, keys)
        gain = _F16_GAIN if task.dtype is F16 else 1.0

        views = {"a": q, "b": k_t, "y": self.scores.part(*of_keys)}
        scale = 1.0 if self._modifies else task.scale
        self.q_k = product("attention_scores", "bhgid,bhdj->bhgij", scale, views, task.target)
        views = {"x": self.scores, "y": self.weights, **own}
        layouts = {role: view.layout for role, view in views.items()}
        addresses = {role: view.address for role, view in views.items()}
        self.softmax = SoftmaxTask(layouts, task.target, addresses=addresses, gain=gain)
        views = {"a": self.weights.part(*of_keys), "b": v, "y": o}
        self.p_v = product("attention_output", "bhgij,bhjd->bhgid", 1 / gain, views, task.target)

    def configure(self) -> tuple[ContractConfig, SoftmaxConfig, ContractConfig]:
        softmax = softmax_planner.VARIANTS.configure(self.softmax)
        scores, output = map(contraction_planner.VARIANTS.configure, (self.q_k, self.p_v))
        return scores, softmax, output

    def plan(self, scores: ContractConfig, softmax: SoftmaxConfig, output: ContractConfig) -> Plan:
        return (
            self.scores.allocation()
            + self.weights.allocation()
            + contraction_planner.VARIANTS.plan(self.q_k, scores)
            + self._finish_scores()
            + softmax_planner.VARIANTS.plan(self.softmax, softmax)
            + contraction_planner.VARIANTS.plan(self.p_v, output)
        )

    def _finish_scores(self) -> Plan:
        task = self.task
        if not (self._modifies or task.limits.causal or task.may_have_unused_keys):
            return Plan()
        built = finish_scores(spec_of(task, AttentionConfig("unfused")), self._modifies)
        return by_rows(built, task, self.scores, 4, chunk_arguments(task, self.corner, self.scores))


def _chunks(task: AttentionTask, most_scores: int) -> Iterator[_Chunk]:
    return (_Chunk(task, corner, shape) for corner, shape in chunks(task, most_scores))


def _transposed_keys(task: AttentionTask) -> BufferView:
    return BufferView.scratch("k_t", task.dtype, task.layouts["k"].permuted((0, 1, 3, 2)).shape)


def _transposition(task: AttentionTask) -> CopyTask:
    by_column = task.layouts["k"].permuted((0, 1, 3, 2))
    return CopyTask("transpose_k", by_column, _transposed_keys(task).layout, task.target, ("k", "k_t"))


def step_tasks(
    task: AttentionTask, chunk_scores: int
) -> tuple[CopyTask, ContractionTask, SoftmaxTask, ContractionTask]:
    """What each step is asked to do for the first chunk."""
    first = next(_chunks(task, chunk_scores))
    return _transposition(task), first.q_k, first.softmax, first.p_v


def unfused_obstacle(task: AttentionTask) -> str | None:
    return "sequences that are neither packed nor paged" if task.is_packed or task.is_paged else None


def configure_unfused(task: AttentionTask, chunk_scores: int = CHUNK_SCORES) -> AttentionConfig:
    if task.layouts["o"].count == 0:
        return AttentionConfig("unfused")
    transpose = copy_planner.VARIANTS.configure(_transposition(task))
    first = next(_chunks(task, chunk_scores))
    return AttentionConfig("unfused", steps=UnfusedSteps(chunk_scores, transpose, *first.configure()))


def plan_unfused(task: AttentionTask, config: AttentionConfig) -> Plan:
    steps = config.steps or configure_unfused(task).steps
    assert steps
    plans = [_transposed_keys(task).allocation(), copy_planner.VARIANTS.plan(_transposition(task), steps.transpose)]
    plans.append(plan_kept_keys(task, "v"))
    first, *others = _chunks(task, steps.chunk_scores)
    plans.append(first.plan(steps.scores, steps.softmax, steps.output))
    for chunk in others:
        try:
            plans.append(chunk.plan(steps.scores, steps.softmax, steps.output))
        except UnsupportedError:  # it is smaller, or starts at an address that those kernels cannot take
            plans.append(chunk.plan(*chunk.configure()))
    return Plan.joined(plans)
