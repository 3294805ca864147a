"""The gradients of attention's inputs, from the gradient of its output and from the forward pass's results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from gpukit.dtypes import F32, Array, DType, dtype_of
from gpukit.errors import InputError
from gpukit.layouts import Layout, Layouts
from gpukit.ops.attention.common import AttentionProblem
from gpukit.ops.attention.problem import Attention
from gpukit.ops.attention_backward.config import BackwardConfig, BackwardTask
from gpukit.ops.attention_backward.heuristics import backward_candidates, slow_path
from gpukit.ops.attention_backward.knobs import backward_knobs
from gpukit.ops.attention_backward.lowering import FUSED
from gpukit.ops.attention_backward.made_up import forward_results
from gpukit.ops.attention_backward.planner import VARIANTS, plan_backward
from gpukit.ops.attention_backward.reference import dbias_reference, dsinks_reference, qkv_references
from gpukit.ops.knobs import Knobs
from gpukit.ops.options import FLAG, option
from gpukit.ops.problem import Arrays, Operand, Shapes
from gpukit.ops.reference import FreeAxis, Reference, ReferenceSpace
from gpukit.pieces import Box
from gpukit.plan import Plan
from gpukit.sizes import ceil_div
from gpukit.targets import Target

_SCORE_COST = 8  # in the units of `ReferenceSpace.cost`. A piece visits a score for its query, or for its key
_REFERENCE_ROWS = 256  # that the reference takes together
_BY_QUERY = ("do", "q", "o", "lse", "dlse", "dq")
_BY_KEY = ("k", "v", "dk", "dv")


@dataclass(frozen=True)
class AttentionBackward(AttentionProblem[BackwardConfig]):
    """Attention's backward pass: dq, dk and dv from do."""

    op = "attention-backward"
    variants = VARIANTS.names
    inputs = ("do", "q", "k", "v", "o", "lse")
    side_inputs = (*AttentionProblem.side_inputs, "dlse")
    derived_inputs = ("o", "lse")

    dlse: bool = option(False, FLAG, "Make up a gradient of the log-sum-exp too, where no file gives one.")
    deterministic: bool = option(False, FLAG, "Repeat bit for bit, which is slower.")
    return_dbias: bool = option(False, FLAG, "Also give the gradient of the bias, as the output dbias.")
    return_dsinks: bool = option(False, FLAG, "Also give the gradient of each head's sink, as the output dsinks.")
    # A gradient has the shape and type of its input. These are a given bias's and given sinks'.
    bias_spans: tuple[bool, ...] = (False, True, True, True)  # for each of its axes, whether it is not broadcast
    bias_dtype: DType | None = None
    sinks_dtype: DType = F32

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("bias", "sinks"):
            if getattr(self, f"return_d{name}") and not getattr(self, name):
                raise InputError(f"return_d{name} needs {name}")

    @classmethod
    def input_dtype(cls, name: str, given: Mapping[str, Any]) -> DType | None:
        dtype: DType | None = given.get("dtype")
        return dtype and dtype.accumulator if name in ("lse", "dlse") else super().input_dtype(name, given)

    @classmethod
    def settled_types(cls, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        typed = [arrays[name] for name in ("q", "k", "v", "o", "do") if name in arrays]
        settled = {f"{name}_dtype": dtype_of(arrays[name]) for name in ("bias", "sinks") if name in arrays}
        return settled | ({"dtype": dtype_of(typed[0])} if typed else {})

    @classmethod
    def settled_by(cls, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
        settled = super().settled_by(shapes, given)
        if "bias" in shapes:
            settled["bias_spans"] = tuple(extent != 1 for extent in shapes["bias"])
        return settled | ({"dlse": True} if "dlse" in shapes else {})

    @property
    def forward(self) -> Attention:
        """The problem that gives o."""
        return Attention(**{field.name: getattr(self, field.name) for field in fields(AttentionProblem)})

    @property
    def _summed_axes(self) -> tuple[int, ...]:
        """Those of the scores that the bias is broadcast along."""
        spans = (False,) * (4 - len(self.bias_spans)) + self.bias_spans
        return tuple(axis for axis in range(4) if not spans[axis])

    def operands(self) -> dict[str, Operand]:
        inputs = self.input_operands()
        per_query = Operand(Layout.dense(self.dtype.accumulator, self.queries_shape))
        like_o = Operand(Layout.dense(self.dtype, (*self.queries_shape, self.v_dim)))
        if self.bias:
            shape = [1 if axis in self._summed_axes else self.scores_shape[axis] for axis in range(4)]
            inputs["bias"] = Operand(Layout.dense(self.bias_dtype or self.dtype, shape[4 - len(self.bias_spans) :]))
        do = replace(like_o, factors=self._do_factors) if self.causal else like_o
        operands = {"do": do, **inputs, "o": like_o, "lse": per_query} | ({"dlse": per_query} if self.dlse else {})
        for name in ("q", "k", "v", *["bias"] * self.return_dbias):
            operands[f"d{name}"] = Operand(inputs[name].layout, "output")
        if self.return_dsinks:
            operands["dsinks"] = Operand(Layout.dense(self.sinks_dtype, [self.heads]), "output")
        return operands

    def _do_factors(self) -> Array:
        """A made-up do grows with the keys that its query sees, in powers of two.

        Otherwise the first queries, whose weights are large, would hide the others' terms in dk and dv.
        """
        seen = [np.zeros(0)]
        for queries, keys in self._lengths():
            start, end = (np.clip(np.arange(queries) + reach, 0, keys) for reach in self._reach(queries, keys))
            seen.append(np.maximum(end - start, 1))
        counts = np.concatenate(seen)
        factors: Array = np.exp2(np.ceil(np.log2(counts / counts.max(initial=1))))
        return factors.reshape((-1, 1, 1) if self.packed else (len(seen) - 1, 1, self.seq, 1))

    def derive(self, inputs: Arrays, is_random: bool) -> Arrays:
        return forward_results(self, inputs, may_estimate=is_random)

    def task(self, layouts: Layouts, target: Target) -> BackwardTask:
        dbias = {"dbias": layouts["dbias"].broadcast(self.scores_shape)} if self.return_dbias else {}
        return BackwardTask(**vars(super().task({**layouts, **dbias}, target)), deterministic=self.deterministic)

    def configure(self, layouts: Layouts, target: Target, variant: str | None) -> BackwardConfig:
        return VARIANTS.configure(self.task(layouts, target), variant)

    def candidates(self, layouts: Layouts, target: Target) -> Iterator[BackwardConfig]:
        return backward_candidates(self.task(layouts, target), self.configure(layouts, target, None))

    def knobs(self, layouts: Layouts, target: Target, config: BackwardConfig) -> Knobs:
        return backward_knobs(self.task(layouts, target), config)

    def plan(self, layouts: Layouts, target: Target, config: BackwardConfig) -> Plan:
        return plan_backward(self.task(layouts, target), config)

    def slow_path(self, layouts: Layouts, target: Target, config: BackwardConfig) -> str | None:
        return slow_path(self.task(layouts, target), config)

    def uses_tensor_cores(self, config: BackwardConfig) -> bool:
        return config.products.scores.on_tensor_cores if config.products else config.variant in FUSED

    def flops(self) -> int:
        """Five products, as FlashAttention counts them. A pass that is repeated counts once."""
        return 2 * (3 * self.head_dim + 2 * self.v_dim) * self.visible_scores()

    @property
    def _rows(self) -> int:
        return max(self.seq, self.keys, 1)

    def reference_space(self) -> ReferenceSpace:
        """A position is a row of a key head. The shorter of the queries and the keys is spread over the rows."""
        batch = 1 if self.packed else max(self.batch, 1)
        heads = max(self.key_heads, 1)
        scores = ceil_div(self.visible_scores(), batch * heads * self._rows)
        cost = 2 * _SCORE_COST * scores + self.head_dim + self.v_dim
        if self.packed:
            return ReferenceSpace((self._rows, self.key_heads), cost, least=(_REFERENCE_ROWS, 1))
        return ReferenceSpace((self.batch, self.key_heads, self._rows), cost, least=(_REFERENCE_ROWS,))

    def _by_head(self, name: str, box: Box) -> Box:
        """The part of dq, dk or dv that goes with a box, as [batch, heads, rows]. Packed rows are one entry."""
        batch, heads, rows = (slice(0, 1), box[1], box[0]) if self.packed else box
        count, group = (self.seq, self.group) if name == "dq" else (self.keys, 1)
        rows = slice(rows.start * count // self._rows, rows.stop * count // self._rows)
        return batch, slice(heads.start * group, heads.stop * group), rows

    def _dbias_box(self, box: Box) -> Box:
        """As the scores. A sum over several boxes goes with the first of them, and the others get no keys."""
        whole = (*self._by_head("dq", box), slice(0, self.keys))
        is_first = all(box[axis].start == 0 for axis in self._summed_axes if axis < 3)
        own = [slice(0, 1) if axis in self._summed_axes else whole[axis] for axis in range(4)]
        return (*own[:3], own[3] if is_first or not self.bias_spans else slice(0, 0))

    def output_box(self, name: str, box: Box) -> Box:
        if name == "dbias":
            return self._dbias_box(box)[4 - len(self.bias_spans) :]
        batch, heads, rows = self._by_head("dq" if name == "dsinks" else name, box)
        if name == "dsinks":
            is_first = all(box[axis].start == 0 for axis in range(len(box)) if axis != 1)
            return (heads if is_first else slice(0, 0),)
        return (rows, heads) if self.packed else (batch, heads, rows)

    def reference(self, inputs: Arrays, box: Box) -> dict[str, Reference]:
        references = qkv_references(self, inputs, self._by_head("dq", box), self._by_head("dk", box))
        if self.packed:
            references = {name: own.map(lambda array: array[0].swapaxes(0, 1)) for name, own in references.items()}
        if self.return_dbias:
            dbias = dbias_reference(self, inputs, self._dbias_box(box), self._summed_axes)
            references["dbias"] = dbias.map(lambda array: array.reshape(array.shape[4 - len(self.bias_spans) :]))
        if self.return_dsinks:
            references["dsinks"] = dsinks_reference(self, inputs, *self.output_box("dsinks", box))
        return references

    def probe_offsets(self) -> dict[str, float]:
        """Only a cap needs one. A part of Q K^T that is lost for a few keys shows in their own gradients."""
        return self.forward.probe_offsets() if self.softcap else {}

    def free_axes(self) -> list[FreeAxis]:
        heads = dict.fromkeys(_BY_QUERY + _BY_KEY, 1) | dict.fromkeys(("mask", "bias", "dbias"), -3)
        batch = dict.fromkeys(_BY_QUERY + _BY_KEY, 0) | dict.fromkeys(("mask", "bias", "dbias"), -4)
        heads |= dict.fromkeys(("alibi", "sinks", "dsinks"), -1)
        return [heads] if self.packed else [batch | {"alibi": -2, "kv_len": -1}, heads]

    def sparse_axis(self) -> FreeAxis:
        """A query with no gradient gives nothing to any other."""
        return dict.fromkeys(("do", "dlse"), 0 if self.packed else 2)
