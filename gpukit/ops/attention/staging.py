"""An operand that a fused kernel cannot address goes through a copy that it can."""

import math
from collections.abc import Callable
from dataclasses import replace

from gpukit.dtypes import F32, F64
from gpukit.layouts import Layout
from gpukit.ops.attention.config import AttentionConfig, AttentionTask
from gpukit.ops.attention.kernels.bias import align_bias
from gpukit.ops.attention.lowering import divisors, operand_arguments
from gpukit.ops.permute.planner import plan_copy
from gpukit.plan import Plan
from gpukit.sizes import round_up
from gpukit.targets import VECTOR_BYTES

Buffers = dict[str, str]  # where the kernel finds each of q, k, v, o and any bias
FusedPlanner = Callable[[AttentionTask, AttentionConfig, Buffers], Plan]

_STAGED = ("q", "k", "v", "bias", "o")


def has_vector_rows(layout: Layout) -> bool:
    return layout.count == 0 or layout.allows_vectors(VECTOR_BYTES // layout.dtype.size)


def staged_operands(task: AttentionTask, variant: str) -> list[str]:
    return [name for name in _STAGED if name in task.layouts and not is_addressable(task, name, variant)]


def is_addressable(task: AttentionTask, name: str, variant: str) -> bool:
    layout = task.layouts[name]
    if name == "bias":
        return has_vector_rows(layout) and layout.dtype is not F64
    if variant != "wgmma" or layout.count == 0 or (task.is_paged and name in "kv"):
        return has_vector_rows(layout)
    outer_axes = zip(layout.strides[:-1], layout.shape[:-1], strict=True)
    runs_forwards = all(stride > 0 or extent == 1 for stride, extent in outer_axes)  # as a tensor map must
    return has_vector_rows(layout) and runs_forwards


def with_staging(planner: FusedPlanner) -> Callable[[AttentionTask, AttentionConfig], Plan]:
    def plan(task: AttentionTask, config: AttentionConfig) -> Plan:
        buffers = {name: name for name in _STAGED if name in task.layouts}
        layouts = dict(task.layouts)
        copies = {}
        for name in staged_operands(task, config.variant):
            buffers[name] = f"{name}_staged"
            layouts[name], copies[name] = _aligned_bias(task) if name == "bias" else dense_copy(task, name, name == "o")
        copy_back = copies.pop("o", Plan())
        return Plan.joined([*copies.values(), planner(replace(task, layouts=layouts), config, buffers), copy_back])

    return plan


def dense_copy(task: AttentionTask, name: str, is_output: bool) -> tuple[Layout, Plan]:
    given = task.layouts[name]
    dense = Layout.dense(given.dtype, given.shape)
    scratch = f"{name}_staged"
    if is_output:
        copy = plan_copy(f"stage_{name}", dense, given, task.target, buffers=(scratch, name))
    else:
        copy = plan_copy(f"stage_{name}", given, dense, task.target, buffers=(name, scratch))
    return dense, Plan(scratch={scratch: dense.stored_bytes}) + copy


def _aligned_bias(task: AttentionTask) -> tuple[Layout, Plan]:
    """An axis along which the bias is broadcast is copied once."""
    given = task.layouts["bias"]
    dtype = F32 if given.dtype is F64 else given.dtype
    outer = [extent if stride else 1 for extent, stride in zip(given.shape[:3], given.strides, strict=False)]
    padded_keys = round_up(task.seq_kv, VECTOR_BYTES // dtype.size)
    dense = Layout.dense(dtype, (*outer, padded_keys))
    arguments = {"padded_keys": padded_keys, **divisors(bias_heads=outer[1], bias_rows=outer[2])}
    launch = align_bias(task.target, given.dtype, dtype).launch(math.prod(outer), operand_arguments(task) | arguments)
    staged = dense.broadcast((*given.shape[:3], padded_keys))
    return staged, Plan((launch,), {"bias_staged": max(dense.stored_bytes, VECTOR_BYTES)})
