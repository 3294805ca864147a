"""Attention's options as FlexAttention's `mask_mod` and `score_mod`. The other peers build their masks from these.

Each takes a score's entry of the batch, head, query and key. Those may be tensors that broadcast.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpukit.bench.peers.libraries import Tensors
from gpukit.ops.attention.problem import Attention


class _Place(NamedTuple):
    """Where a score lies in its own sequence."""

    entry: Any
    query: Any
    key: Any
    length: Any  # of the keys in use
    diagonal: Any  # the key that lines up with the query, from the bottom right


def _locator(torch: Any, problem: Attention, tensors: Tensors) -> Callable[[Any, Any, Any], _Place]:
    seq, keys = (tensors[name].shape[2] for name in "qk")
    lengths = tensors["kv_len"].expand(problem.batch).contiguous() if "kv_len" in tensors else None

    def in_batch(entry: Any, query: Any, key: Any) -> _Place:
        length = keys if lengths is None else lengths[entry]
        return _Place(entry, query, key, length, query + length - seq)

    if not problem.packed:
        return in_batch
    query_offsets = tensors["cu_seqlens_q"]
    key_offsets = tensors["cu_seqlens_kv"]
    entries = torch.repeat_interleave(query_offsets.diff())
    used = key_offsets.diff() if lengths is None else torch.minimum(key_offsets.diff(), lengths)

    def in_pack(_: Any, query: Any, key: Any) -> _Place:
        entry = entries[query]
        diagonal = query + used[entry] - query_offsets[entry + 1]
        return _Place(entry, query - query_offsets[entry], key - key_offsets[entry], used[entry], diagonal)

    return in_pack


def mask_mod(torch: Any, problem: Attention, tensors: Tensors) -> Callable[[Any, Any, Any, Any], Any]:
    """Says whether a query sees a key."""
    locate = _locator(torch, problem, tensors)
    packed = problem.packed
    causal = problem.causal
    top_left = problem.causal_align == "top-left"
    window = problem.window
    shape = problem.batch, 1, tensors["q"].shape[2], tensors["k"].shape[2]  # one mask for all heads
    mask = tensors["mask"].expand(shape) if "mask" in tensors else None

    def sees(entry: Any, head: Any, query: Any, key: Any) -> Any:
        place = locate(entry, query, key)
        distance = (place.query if top_left else place.diagonal) - place.key
        visible = place.key < place.length
        if packed:
            visible = visible & (place.key >= 0)
        if causal:
            visible = visible & (distance >= 0)
        if window:
            visible = visible & (distance.abs() < window)
        return visible if mask is None else visible & mask[entry, 0, query, key]

    return sees


def score_mod(torch: Any, problem: Attention, tensors: Tensors) -> Callable[[Any, Any, Any, Any, Any], Any]:
    """Caps a scaled score, and adds the bias and ALiBi."""
    locate = _locator(torch, problem, tensors)
    softcap = problem.softcap
    shape = problem.batch, problem.heads, tensors["q"].shape[2], tensors["k"].shape[2]
    bias = tensors["bias"].expand(shape) if "bias" in tensors else None
    slopes = tensors["alibi"].expand(shape[:2]) if "alibi" in tensors else None

    def modified(score: Any, entry: Any, head: Any, query: Any, key: Any) -> Any:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        if bias is not None:
            score = score + bias[entry, head, query, key]
        if slopes is not None:
            place = locate(entry, query, key)
            score = score - slopes[place.entry, head] * (place.diagonal - place.key).abs()
        return score

    return modified
