"""Plans attention as separate kernels: transpose K, contract, mask and softmax, contract.

It shows what fusion buys, and takes any float type and head dim. The scores are made a chunk of queries at a time.
Queries are seen as [batch, key head, head in its group, row].
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpukit.dtypes import F16, UNSIGNED, DType
from gpukit.errors import TooLargeError, UnsupportedError
from gpukit.layouts import Layout
from gpukit.ops.attention.config import AttentionConfig, AttentionTask, UnfusedSteps
from gpukit.ops.attention.kernels.unfused import blank_values, finish_scores
from gpukit.ops.attention.lowering import operand_arguments, spec_of
from gpukit.ops.contract import planner as contraction_planner
from gpukit.ops.contract.frontend.contraction import Contraction, Epilogue, bind
from gpukit.ops.contract.frontend.parser import parse_spec
from gpukit.ops.contract.frontend.semirings import SUM_PROD
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask
from gpukit.ops.permute import planner as copy_planner
from gpukit.ops.permute.heuristics import CopyTask
from gpukit.ops.softmax import planner as softmax_planner
from gpukit.ops.softmax.heuristics import SoftmaxConfig, SoftmaxTask
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.ptx.builder import Built
from gpukit.sizes import ceil_div, fixed, round_up
from gpukit.targets import Target
from gpukit.tiles.indexing import Divisor

CHUNK_SCORES = 2**26
_MOST_CHUNKS = 2**15  # each is planned apart, in a few milliseconds
_F16_GAIN = 2.0**14  # on the probabilities, which in a long row would be subnormal


@dataclass(frozen=True)
class _BufferView:
    """An array somewhere in an operand or a scratch buffer."""

    address: AddressOf
    layout: Layout

    @classmethod
    def scratch(cls, name: str, dtype: DType, shape: Sequence[int]) -> "_BufferView":
        """A whole scratch buffer, whose rows start on vectors."""
        padded = Layout.dense(dtype, (*shape[:-1], round_up(shape[-1], 8)))
        return cls(AddressOf(name), replace(padded, shape=tuple(shape)))

    def allocation(self) -> Plan:
        size = self.layout.shape[0] * self.layout.strides[0] * self.layout.dtype.size
        return Plan(scratch={self.address.buffer: size})

    def part(self, corner: Sequence[int], shape: Sequence[int]) -> "_BufferView":
        """A box along its first axes."""
        whole = self.layout
        offset = sum(at * stride for at, stride in zip(corner, whole.strides, strict=False)) * whole.dtype.size
        layout = replace(whole, shape=(*shape, *whole.shape[len(shape) :]), align=math.gcd(whole.align, offset))
        return _BufferView(replace(self.address, offset=offset), layout)


def _product(name: str, spec: str, alpha: float, views: dict[str, _BufferView], target: Target) -> ContractionTask:
    """y = alpha * a b, where `views` has a, b and y."""
    layouts = {role: view.layout for role, view in views.items()}
    loops = bind(parse_spec(spec), {"a": layouts["a"].shape, "b": layouts["b"].shape}, {})
    working = layouts["a"].dtype.accumulator
    contraction = Contraction(name, loops, SUM_PROD, working, epilogue=Epilogue(scaled=True), alpha=alpha)
    return ContractionTask.of(contraction, layouts, target, {role: view.address for role, view in views.items()})


class _Chunk:
    """The kernels that take some of the queries to their outputs."""

    def __init__(self, task: AttentionTask, corner: Sequence[int], shape: Sequence[int]) -> None:
        self.task = task
        self.corner = corner
        _, kv_heads, keys, _ = task.layouts["k"].shape
        self._modifies = task.softcap is not None or not task.layouts.keys().isdisjoint({"bias", "alibi", "sinks"})
        own = {
            name: _BufferView(AddressOf(name), layout.split(1, kv_heads)).part(corner, shape)
            for name, layout in task.layouts.items()
            if name in ("q", "o", "lse") or (name == "mask" and not self._modifies)
        }
        q = own.pop("q")
        o = own.pop("o")
        k_t = _transposed_keys(task).part(corner[:2], shape[:2])
        v = _values(task).part(corner[:2], shape[:2])
        columns = keys + ("sinks" in task.layouts)  # a sink is one more score, which has no row of V
        self.scores = _BufferView.scratch("scores", task.dtype.accumulator, (*shape, columns))
        self.weights = _BufferView.scratch("weights", task.dtype, (*shape, columns))
        of_keys = (0,) * 5, (*shape, keys)
        gain = _F16_GAIN if task.dtype is F16 else 1.0

        views = {"a": q, "b": k_t, "y": self.scores.part(*of_keys)}
        scale = 1.0 if self._modifies else task.scale
        self.q_k = _product("attention_scores", "bhgid,bhdj->bhgij", scale, views, task.target)
        views = {"x": self.scores, "y": self.weights, **own}
        layouts = {role: view.layout for role, view in views.items()}
        addresses = {role: view.address for role, view in views.items()}
        self.softmax = SoftmaxTask(layouts, task.target, addresses=addresses, gain=gain)
        views = {"a": self.weights.part(*of_keys), "b": v, "y": o}
        self.p_v = _product("attention_output", "bhgij,bhjd->bhgid", 1 / gain, views, task.target)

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
        batch, kv_head, within_group, query = self.corner
        corner = {"first_batch": batch, "first_head": kv_head * task.group + within_group, "first_query": query}
        return _by_rows(built, task, self.scores, 4, corner | Divisor.arguments("queries", self.scores.layout.shape[3]))


def _by_rows(built: Built, task: AttentionTask, view: _BufferView, axes: int, arguments: dict[str, int]) -> Plan:
    """A launch with a block for each position along the view's first axes, of which the first is the batch."""
    layout = view.layout
    if layout.count == 0:
        return Plan()
    rows = layout.shape[:axes]
    own: dict[str, Argument] = {
        "x": view.address,
        "x_row_stride": layout.strides[axes - 1],
        **Divisor.arguments("rows_per_batch", math.prod(rows[1:])),
    }
    return Plan((built.launch(math.prod(rows), operand_arguments(task) | own | arguments),))


def _chunks(task: AttentionTask, most_scores: int) -> Iterator[_Chunk]:
    """A chunk has whole axes from the last one on, and then part of the next. It has at least one query."""
    _, kv_heads, keys, _ = task.layouts["k"].shape
    shape = task.layouts["q"].split(1, kv_heads).shape[:4]
    scores = max(keys, 1)
    if math.prod(shape) * scores <= most_scores:
        yield _Chunk(task, (0,) * 4, shape)
        return
    steps: list[int] = []
    for extent in map(fixed, reversed(shape)):
        steps.insert(0, max(1, min(extent, most_scores // fixed(scores))))
        scores *= steps[0]
    count = math.prod(ceil_div(int(extent), step) for extent, step in zip(shape, steps, strict=True))
    if count > _MOST_CHUNKS:
        raise TooLargeError(
            f"unfused attention would take {count:,} chunks of scores, above the limit of {_MOST_CHUNKS:,}; "
            "give smaller sizes, or use a fused variant in f16 or bf16"
        )
    for corner in itertools.product(*map(range, (0,) * 4, shape, steps)):
        yield _Chunk(task, corner, [min(step, end - at) for at, step, end in zip(corner, steps, shape, strict=True)])


def _transposed_keys(task: AttentionTask) -> _BufferView:
    return _BufferView.scratch("k_t", task.dtype, task.layouts["k"].permuted((0, 1, 3, 2)).shape)


def _transposition(task: AttentionTask) -> CopyTask:
    by_column = task.layouts["k"].permuted((0, 1, 3, 2))
    return CopyTask("transpose_k", by_column, _transposed_keys(task).layout, task.target, ("k", "k_t"))


def _values(task: AttentionTask) -> _BufferView:
    """Where no query sees some keys, a copy of V with zeros for those: a weight of zero would not hide a NaN."""
    v = task.layouts["v"]
    if task.may_have_unused_keys:
        return _BufferView(AddressOf("v_kept"), Layout.dense(v.dtype, v.shape))
    return _BufferView(AddressOf("v"), v)


def _copy_values(task: AttentionTask) -> Plan:
    kept = _values(task)
    copy = copy_planner.plan_copy("copy_v", task.layouts["v"], kept.layout, task.target, buffers=("v", "v_kept"))
    built = blank_values(task.target, UNSIGNED[task.dtype.size], task.limits, task.sequences)
    return kept.allocation() + copy + _by_rows(built, task, kept, 2, {"first_batch": 0, "width": task.v_dim})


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
    if task.may_have_unused_keys:
        plans.append(_copy_values(task))
    first, *others = _chunks(task, steps.chunk_scores)
    plans.append(first.plan(steps.scores, steps.softmax, steps.output))
    for chunk in others:
        try:
            plans.append(chunk.plan(steps.scores, steps.softmax, steps.output))
        except UnsupportedError:  # it is smaller, or starts at an address that those kernels cannot take
            plans.append(chunk.plan(*chunk.configure()))
    return Plan.joined(plans)
