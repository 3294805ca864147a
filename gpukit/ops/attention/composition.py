"""What the unfused forward and backward passes share: chunks of queries, views of buffers, and products of those.

Queries are seen as [batch, key head, head in its group, row].
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpukit.dtypes import UNSIGNED, DType
from gpukit.errors import TooLargeError
from gpukit.layouts import Layout
from gpukit.ops.attention.config import AttentionTask
from gpukit.ops.attention.kernels.unfused import blank_values
from gpukit.ops.attention.lowering import operand_arguments
from gpukit.ops.contract.frontend.contraction import Contraction, Epilogue, bind
from gpukit.ops.contract.frontend.parser import parse_spec
from gpukit.ops.contract.frontend.semirings import SUM_PROD
from gpukit.ops.contract.heuristics.config import ContractionTask
from gpukit.ops.permute import planner as copy_planner
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.ptx.builder import Built
from gpukit.sizes import ceil_div, fixed, round_up
from gpukit.targets import Target
from gpukit.tiles.indexing import Divisor

CHUNK_SCORES = 2**26
_MOST_CHUNKS = 2**15  # each is planned apart, in a few milliseconds


@dataclass(frozen=True)
class BufferView:
    """An array somewhere in an operand or a scratch buffer."""

    address: AddressOf
    layout: Layout

    @classmethod
    def scratch(cls, name: str, dtype: DType, shape: Sequence[int]) -> "BufferView":
        """A whole scratch buffer, whose rows start on vectors."""
        padded = Layout.dense(dtype, (*shape[:-1], round_up(shape[-1], 8)))
        return cls(AddressOf(name), replace(padded, shape=tuple(shape)))

    def allocation(self) -> Plan:
        size = self.layout.shape[0] * self.layout.strides[0] * self.layout.dtype.size
        return Plan(scratch={self.address.buffer: size})

    def part(self, corner: Sequence[int], shape: Sequence[int]) -> "BufferView":
        """A box along its first axes."""
        whole = self.layout
        offset = sum(at * stride for at, stride in zip(corner, whole.strides, strict=False)) * whole.dtype.size
        layout = replace(whole, shape=(*shape, *whole.shape[len(shape) :]), align=math.gcd(whole.align, offset))
        return BufferView(replace(self.address, offset=offset), layout)


def product(name: str, spec: str, alpha: float, views: dict[str, BufferView], target: Target) -> ContractionTask:
    """y = alpha * a b, where `views` has a, b and y. If it has c too, that is added."""
    layouts = {role: view.layout for role, view in views.items()}
    loops = bind(parse_spec(spec), {"a": layouts["a"].shape, "b": layouts["b"].shape}, {})
    working = layouts["a"].dtype.accumulator
    contraction = Contraction(name, loops, SUM_PROD, working, epilogue=Epilogue(scaled=True), alpha=alpha)
    return ContractionTask.of(contraction, layouts, target, {role: view.address for role, view in views.items()})


def by_rows(built: Built, task: AttentionTask, view: BufferView, axes: int, arguments: Mapping[str, Argument]) -> Plan:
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
    return Plan((built.launch(math.prod(rows), operand_arguments(task) | own | dict(arguments)),))


def chunks(task: AttentionTask, most_scores: int) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """Each chunk's corner and shape. It has whole axes from the last one on, and then part of the next."""
    _, kv_heads, keys, _ = task.layouts["k"].shape
    shape = task.layouts["q"].split(1, kv_heads).shape[:4]
    scores = max(keys, 1)
    if math.prod(shape) * scores <= most_scores:
        yield (0,) * 4, shape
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
        yield corner, [min(step, end - at) for at, step, end in zip(corner, steps, shape, strict=True)]


def chunk_arguments(task: AttentionTask, corner: Sequence[int], scores: BufferView) -> dict[str, int]:
    """With which a block of `by_rows` finds its query."""
    batch, kv_head, within_group, query = corner
    firsts = {"first_batch": batch, "first_head": kv_head * task.group + within_group, "first_query": query}
    return firsts | Divisor.arguments("queries", scores.layout.shape[3])


def kept_keys(task: AttentionTask, name: str) -> BufferView:
    """K or V. Where no query sees some keys, a copy with zeros for those: a weight of zero would not hide a NaN."""
    given = task.layouts[name]
    if task.may_have_unused_keys:
        return BufferView(AddressOf(f"{name}_kept"), Layout.dense(given.dtype, given.shape))
    return BufferView(AddressOf(name), given)


def plan_kept_keys(task: AttentionTask, name: str) -> Plan:
    if not task.may_have_unused_keys:
        return Plan()
    given = task.layouts[name]
    kept = kept_keys(task, name)
    copy = copy_planner.plan_copy(f"copy_{name}", given, kept.layout, task.target, buffers=(name, kept.address.buffer))
    built = blank_values(task.target, UNSIGNED[task.dtype.size], task.limits, task.sequences)
    return kept.allocation() + copy + by_rows(built, task, kept, 2, {"first_batch": 0, "width": given.shape[3]})
