"""Turns attention's options and layouts into the plain arrays that a reference works on."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from gpukit.dtypes import Array
from gpukit.ops.attention.common import LONGEST, OFFSETS, AttentionProblem
from gpukit.ops.problem import Arrays

_ProblemT = TypeVar("_ProblemT", bound=AttentionProblem[Any])


@dataclass(frozen=True)
class Visibility:
    """A query sees the keys from `first` up to `stop`, less those that its row of the mask hides."""

    first: Array  # [sequence, query, 1]
    stop: Array
    mask: Array | None = None  # [sequence, query, key], or one row for all of a sequence's queries

    def of(self, keys: Array) -> Array:
        """[sequence, query, key]: whether each of these keys is seen."""
        visible: Array = (self.first <= keys) & (keys < self.stop)
        return visible if self.mask is None else visible & (self.mask[..., keys] != 0)


@dataclass(frozen=True)
class Scoring:
    """How a product of a query and a key becomes a score."""

    scale: float
    softcap: float | None
    bias: Array | None  # shaped as a mask
    slopes: Array | None  # [sequence, query, 1], as are the rest
    diagonal: Array  # the key from which ALiBi counts a query's distances
    sinks: Array | None

    @property
    def has_terms(self) -> bool:
        return self.bias is not None or self.slopes is not None

    def terms(self, keys: Array) -> list[Array]:
        """What is added to the capped scores of these keys."""
        terms = [] if self.bias is None else [self.bias[..., keys].astype(np.float64)]
        return terms if self.slopes is None else [*terms, -self.slopes * np.abs(self.diagonal - keys)]


@dataclass(frozen=True)
class HeadInputs:
    """One key head of a few sequences. The queries of its query heads follow one another."""

    q: Array  # [sequence, query, dim]
    k: Array  # [sequence, key, dim]
    v: Array
    scoring: Scoring
    visibility: Visibility
    in_use: Visibility  # the keys that the limits leave to any query of a sequence


def head_inputs(problem: AttentionProblem[Any], inputs: Arrays, box: tuple[slice, slice, slice | Array]) -> HeadInputs:
    """For a box of [batch, heads, seq] whose heads share a key head. Its queries may be listed. Nothing is packed."""
    batches, heads, queries = box
    q = inputs["q"][box]
    sequences, box_heads, box_queries, dim = q.shape
    rows = box_heads * box_queries
    positions = np.tile(np.r_[queries], box_heads)[:, None]
    lengths = np.broadcast_to(inputs.get("kv_len", problem.keys), problem.batch)[batches, None, None].astype(np.int64)

    def per_score(name: str) -> Array | None:
        if name not in inputs:
            return None
        own = np.broadcast_to(inputs[name], problem.scores_shape)[box]
        return own.reshape(sequences, rows, problem.keys) if any(own.strides[1:3]) else own[:, 0, :1]

    def per_head(name: str) -> Array | None:
        if name not in inputs:
            return None
        own = np.broadcast_to(inputs[name], problem.scores_shape[:2])[batches, heads]
        return own.astype(np.float64).repeat(box_queries, axis=1)[..., None]

    def keys_of(name: str) -> Array:
        head = inputs[name][:, heads.start // problem.group]
        if "page_table" not in inputs:
            return head[batches]
        pages = head.take(inputs["page_table"][batches].astype(np.int64), axis=0, mode="clip")
        return pages.reshape(sequences, -1, head.shape[-1])

    mask = per_score("mask")
    if (bias := per_score("bias")) is not None:
        mask = (bias != -np.inf) & (True if mask is None else mask != 0)
    diagonal = positions + lengths - problem.seq
    scoring = Scoring(problem.score_scale, problem.softcap, bias, per_head("alibi"), diagonal, per_head("sinks"))
    visibility = replace(_limits(problem, lengths, positions), mask=mask)
    ends = _limits(problem, lengths, np.array([[0], [problem.seq - 1]]))
    in_use = Visibility(ends.first[:, :1], ends.stop[:, 1:])
    return HeadInputs(q.reshape(sequences, rows, dim), keys_of("k"), keys_of("v"), scoring, visibility, in_use)


def _limits(problem: AttentionProblem[Any], lengths: Array, positions: Array) -> Visibility:
    diagonal = positions + (0 * lengths if problem.causal_align == "top-left" else lengths - problem.seq)
    window = min(problem.window or 2 * LONGEST, 2 * LONGEST)
    first = diagonal + 1 - window
    stop = diagonal + (1 if problem.causal else window)
    return Visibility(np.clip(first, 0, lengths), np.clip(stop, 0, lengths))


def unpacked(problem: _ProblemT, inputs: Arrays, entry: int) -> tuple[_ProblemT, Arrays]:
    """One sequence of a packed problem, as a batch of one, with views of its q, k, v and side inputs."""
    own = {name: array for name, array in inputs.items() if name not in OFFSETS}
    for offsets, names in (("cu_seqlens_q", "q"), ("cu_seqlens_kv", "kv")):
        if offsets in inputs:
            rows = slice(*inputs[offsets][entry : entry + 2].tolist())
            own |= {name: inputs[name][rows].swapaxes(0, 1)[None] for name in names}
    keys = own["k"].shape[2] if problem.packs_keys else problem.keys
    if "kv_len" in inputs:
        own["kv_len"] = np.array(min(int(np.broadcast_to(inputs["kv_len"], problem.batch)[entry]), keys))
    if "alibi" in inputs:
        own["alibi"] = np.broadcast_to(inputs["alibi"], problem.scores_shape[:2])[entry]
    if "page_table" in inputs:
        own["page_table"] = inputs["page_table"][entry : entry + 1]
    dropped: dict[str, Any] = dict.fromkeys(("kv_len", *OFFSETS))
    return replace(problem, packed=False, batch=1, seq=own["q"].shape[2], seq_kv=keys, **dropped), own
