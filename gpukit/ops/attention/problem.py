"""o = softmax(scale * q k^T) v over the keys that each query sees."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpukit.dtypes import I32, Array
from gpukit.errors import InputError
from gpukit.layouts import Layout, Layouts, Placeholder
from gpukit.ops.attention.common import AttentionProblem, check_integer, integers
from gpukit.ops.attention.config import AttentionConfig
from gpukit.ops.attention.heuristics import attention_candidates, slow_path
from gpukit.ops.attention.knobs import attention_knobs
from gpukit.ops.attention.planner import VARIANTS
from gpukit.ops.attention.reference import attention_reference
from gpukit.ops.attention.reference_inputs import head_inputs, unpacked
from gpukit.ops.knobs import Knobs
from gpukit.ops.options import FLAG, SIZE, option
from gpukit.ops.problem import Arrays, Operand, Shapes, check_rank
from gpukit.ops.reference import FreeAxis, Reference, ReferenceSpace
from gpukit.pieces import Box
from gpukit.plan import Plan
from gpukit.sizes import ceil_div
from gpukit.targets import Target

_Parts = Iterator[tuple[Box, Reference, Reference]]  # each with its o and its lse

_REFERENCE_QUERIES = 256  # that the reference takes together
_REFERENCE_VALUES = 2**16  # in one of its arrays, up to which it takes several sequences together
_MANY_KEYS = 8192
_KEY_OFFSET = 6.0
_LARGEST_KEY_OFFSET = 64.0  # beside which bf16 still tells the keys apart
_SHARE_OF_CAP = 0.25  # that an offset gives to a typical score


@dataclass(frozen=True)
class Attention(AttentionProblem[AttentionConfig]):
    """Attention: o = softmax(scale * q k^T) v."""

    op = "attention"
    variants = VARIANTS.names
    inputs = ("q", "k", "v")
    side_inputs = (*AttentionProblem.side_inputs, "page_table")

    page_size: int | None = option(None, SIZE, "Keep k and v in pages of N keys, shuffled where no file gives a table.")
    pages: int | None = option(None, SIZE, "In the pool.  [default: enough for every sequence]")
    return_lse: bool = option(False, FLAG, "Also give each query's log-sum-exp, as the output lse.")

    def __post_init__(self) -> None:
        if self.pages is not None and self.page_size is None:
            raise InputError("pages needs page_size")
        if self.page_size == 0 or (self.pages == 0 and self.batch * self.keys):
            raise InputError(f"the pool has {self.pages} pages of {self.page_size} keys, and needs at least one key")
        super().__post_init__()

    @property
    def packs_keys(self) -> bool:
        return self.packed and not self.page_size

    @property
    def keys_shape(self) -> tuple[int, ...]:
        if not self.page_size:
            return super().keys_shape
        return self.pages or self.batch * ceil_div(self.keys, self.page_size), self.key_heads, self.page_size

    @classmethod
    def _check_layout(cls, present: set[str], shapes: Shapes) -> None:
        if "cu_seqlens_kv" in present and present & {"page_table", "page_size"}:
            raise InputError("cu_seqlens_kv cannot go with pages; give each sequence's length in kv_len")
        if "page_table" in present:
            check_rank("page_table (batch, pages)", shapes["page_table"], 2, 2)
            if "kv_len" not in present:
                raise InputError("page_table needs kv_len, the number of keys that each sequence has")
            if present.isdisjoint({"k", "v", "page_size"}):
                raise InputError("page_table needs k and v, or page_size")
        super()._check_layout(present, shapes)

    @classmethod
    def settled_by(cls, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
        if "page_table" not in shapes and "page_size" not in given:
            return super().settled_by(shapes, given)
        pools = {name: shapes[name] for name in "kv" if name in shapes}
        settled = super().settled_by(shapes, given)
        if pools:  # their first and third axes are not the batch and the keys
            by_queries = super().settled_by({name: shapes[name] for name in shapes.keys() - pools}, given)
            pages, _, page_size, _ = next(iter(pools.values()))
            settled = {name: size for name, size in settled.items() if name not in ("batch", "seq_kv")}
            settled |= by_queries | {"pages": pages, "page_size": page_size}
        if "page_table" in shapes:
            batch, columns = shapes["page_table"]
            settled = {"batch": batch, "seq_kv": columns * {**given, **settled}["page_size"]} | settled
        return settled

    @classmethod
    def create(cls, given: Mapping[str, Any], arrays: Arrays) -> Self:
        problem = super().create(given, arrays)
        if "page_table" in arrays:
            lengths = problem.view("kv_len", arrays.get("kv_len", np.array(problem.kv_len)))
            problem._check_pages(problem.view("page_table", arrays["page_table"]), lengths)
        return problem

    def _check_pages(self, table: Array, lengths: Array) -> None:
        """Past a sequence's length, its row may hold anything."""
        if isinstance(table, Placeholder) or isinstance(lengths, Placeholder):  # the kernels clamp what they read
            return
        pages, _, page_size = self.keys_shape
        in_use = np.arange(table.shape[1]) * page_size < lengths.reshape(-1, 1)
        for entry, column in np.argwhere(in_use & ((table < 0) | (table >= pages))):
            raise InputError(f"page_table[{entry}, {column}] is {table[entry, column]}, and the pool has {pages} pages")

    def view(self, name: str, array: Array) -> Array:
        if name != "page_table":
            return super().view(name, array)
        check_integer(name, array)
        if len(array) != self.batch:
            raise InputError(f"page_table has shape {list(array.shape)}, and needs a row for each of {self.batch}")
        return array

    def operands(self) -> dict[str, Operand]:
        operands = self.input_operands()
        if self.page_size:
            shape = self.batch, ceil_div(self.keys, self.page_size)
            table = Layout.dense(I32, shape)
            operands["page_table"] = Operand(
                table, make=lambda rng: np.resize(rng.permutation(self.keys_shape[0]), shape)
            )
            operands.setdefault("kv_len", integers((self.keys,)))
        operands["o"] = Operand(Layout.dense(self.dtype, (*self.queries_shape, self.v_dim)), "output")
        if self.return_lse:
            operands["lse"] = Operand(Layout.dense(self.dtype.accumulator, self.queries_shape), "output")
        return operands

    def configure(self, layouts: Layouts, target: Target, variant: str | None) -> AttentionConfig:
        return VARIANTS.configure(self.task(layouts, target), variant)

    def candidates(self, layouts: Layouts, target: Target) -> Iterator[AttentionConfig]:
        return attention_candidates(self.task(layouts, target), self.configure(layouts, target, None))

    def knobs(self, layouts: Layouts, target: Target, config: AttentionConfig) -> Knobs:
        return attention_knobs(self.task(layouts, target), config)

    def plan(self, layouts: Layouts, target: Target, config: AttentionConfig) -> Plan:
        if layouts["o"].count == 0 or self.batch == 0:
            return Plan()
        return VARIANTS.plan(self.task(layouts, target), config)

    def slow_path(self, layouts: Layouts, target: Target, config: AttentionConfig) -> str | None:
        return slow_path(self.task(layouts, target), config)

    def uses_tensor_cores(self, config: AttentionConfig) -> bool:
        if steps := config.steps:
            return steps.scores.on_tensor_cores or steps.output.on_tensor_cores
        return config.variant not in ("unfused", "simt")

    def flops(self) -> int:
        return 2 * (self.head_dim + self.v_dim) * self.visible_scores()

    def reference_space(self) -> ReferenceSpace:
        """Queries that go together share the reading of K and V. Short sequences go together to save calls."""
        keys = ceil_div(self.visible_scores(), max(self.heads * self.seq, 1)) if self.packed else self.keys
        dim = max(self.head_dim, self.v_dim)
        queries = max(min(self.seq // (max(self.batch, 1) if self.packed else 1), _REFERENCE_QUERIES), 1)
        heads = max(min(self.group, _REFERENCE_QUERIES // queries), 1)
        batches = max(_REFERENCE_VALUES // (max(keys, dim) * max(heads * queries, dim)), 1)
        cost = 4 * keys + dim + 2 * keys * dim // (heads * queries)
        least = (queries, heads) if self.packed else (batches, heads, queries)
        return ReferenceSpace(self.queries_shape, cost, least=least)

    def reference(self, inputs: Arrays, box: Box) -> dict[str, Reference]:
        has_only_unfused = self.dtype.size > 2 and not (self.packed or self.page_size)
        return self._reference(inputs, box, normalises_last=not has_only_unfused)

    def _reference(self, inputs: Arrays, box: Box, normalises_last: bool) -> dict[str, Reference]:
        shape = tuple(part.stop - part.start for part in box)
        o = Reference(*(np.empty((*shape, self.v_dim), kind) for kind in (float, float, float, bool, float)))
        lse = Reference(np.empty(shape), np.empty(shape), unspecified=np.empty(shape, bool))
        parts = self._packed_parts(inputs, box) if self.packed else self._batched_parts(inputs, box, normalises_last)
        for own, own_o, own_lse in parts:
            place = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(own, box, strict=True))
            o.assign(place, own_o)
            lse.assign(place, own_lse)
        return {"o": o, "lse": lse} if self.return_lse else {"o": o}

    def _batched_parts(self, inputs: Arrays, box: Box, normalises_last: bool) -> _Parts:
        """In boxes of query heads that share a key head."""
        most_batches, most_heads, most_queries = self.reference_space().least
        heads = [run for group in _runs(box[1], self.group) for run in _runs(group, most_heads)]
        for own in itertools.product(_runs(box[0], most_batches), heads, _runs(box[2], most_queries)):
            yield own, *attention_reference(head_inputs(self, inputs, own), self.dtype, normalises_last)

    def _packed_parts(self, inputs: Arrays, box: Box) -> _Parts:
        """Each sequence is a batch of its own."""
        rows, heads = box
        offsets = inputs["cu_seqlens_q"].astype(np.int64)
        for entry in np.flatnonzero(np.maximum(offsets[:-1], rows.start) < np.minimum(offsets[1:], rows.stop)):
            first, end = offsets[entry : entry + 2].tolist()
            own = slice(max(first, rows.start), min(end, rows.stop))
            problem, own_inputs = unpacked(replace(self, return_lse=True), inputs, int(entry))
            own_box = slice(0, 1), heads, slice(own.start - first, own.stop - first)
            results = problem._reference(own_inputs, own_box, normalises_last=True)
            o, lse = (result.map(lambda array: array[0].swapaxes(0, 1)) for result in results.values())
            yield (own, heads), o, lse

    def probe_offsets(self) -> dict[str, float]:
        """A common offset in K gives each part of a score a large value that all keys share. That shows two faults.

        Among very many keys, part of Q K^T could be lost for a few, and move the result less than rounding does.
        And a cap far above the scores could be left out.
        """
        spread = abs(self.score_scale) * math.sqrt(self.head_dim)  # of the scores of standard normal inputs
        if self.softcap and spread and (offset := self.softcap / spread * _SHARE_OF_CAP) > 1:
            return {"k": min(offset, _LARGEST_KEY_OFFSET)}
        return {"k": _KEY_OFFSET} if self.dtype.size == 2 and self.keys > _MANY_KEYS and not self.softcap else {}

    def free_axes(self) -> list[FreeAxis]:
        """Under a limit equal queries have different results, but the reference still shares their work."""
        results = ("o", "lse")
        heads = dict.fromkeys(("q", "k", "v", *results), 1) | {"mask": -3, "bias": -3, "alibi": -1, "sinks": -1}
        batch = dict.fromkeys(("q", "k", "v", *results), 0) | {"mask": -4, "bias": -4, "alibi": -2, "kv_len": -1}
        has_limits = self.causal or self.window is not None
        queries = dict.fromkeys(("q",) if has_limits else ("q", *results), 2) | {"mask": -2, "bias": -2}
        if self.packed:  # equal queries may belong to different sequences
            queries = {"q": 0}
        has_free_batch = not (self.packed or self.page_size)
        has_free_queries = not (self.alibi or (self.bias and has_limits))
        return [*[batch] * has_free_batch, heads, *[queries] * has_free_queries]

    def _with_sequences(self, batch: int, seq: int, keys: int) -> Self:
        return replace(super()._with_sequences(batch, seq, keys), pages=None)


def _runs(whole: slice, length: int) -> list[slice]:
    """`whole`, cut at each multiple of `length`."""
    starts = range(whole.start // length * length, whole.stop, length) if whole.stop > whole.start else ()
    return [slice(max(start, whole.start), min(start + length, whole.stop)) for start in starts]
