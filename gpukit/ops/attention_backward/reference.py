"""Attention's gradients in plain NumPy, with bounds on what the kernels' rounding can do to them.

They are a function of the o and lse that are given, whether or not those are the forward pass's own.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukit.dtypes import BF16, Array, DType
from gpukit.ops.attention.common import AttentionProblem
from gpukit.ops.attention.reference import score_roundoffs
from gpukit.ops.attention_backward.reference_blocks import Inexact, KeyHead, row_deltas
from gpukit.ops.problem import Arrays
from gpukit.ops.reference import Reference
from gpukit.ops.rounding import DEVIATIONS, largest_finite, likely_error, tensor_core_group, tile_share, worst_roundoffs
from gpukit.pieces import Box


class _GradientSums:
    """For each element of a result, sums over its terms so far."""

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.dtype = dtype
        self.total, self.worst, self.variance, self.squares = np.zeros((4, *shape))
        self.count = np.zeros(shape, int)
        self.unspecified = np.zeros(shape, bool)

    def add_product(self, place: Any, left: Inexact, visible: Array, right: Array, most_terms: int) -> None:
        """Adds left @ right, where the kernels round `left` to the dtype first, in which it may be subnormal."""
        dtype = self.dtype
        shape = self.total[place].shape
        reach = np.abs(left.values) + left.worst
        overflows = ~(reach < largest_finite(dtype.accumulator if dtype is BF16 else dtype))  # they share a range
        values, error, deviation, reach = (np.where(overflows, 0, each) for each in (*left, reach))
        rounding = dtype.roundoff * np.maximum(reach, dtype.smallest_normal * visible)
        summing = worst_roundoffs(most_terms + 4, dtype.accumulator, tensor_core_group(dtype)) * (reach + rounding)
        right_squares = np.square(right)
        self.total[place] += (values @ right).reshape(shape)
        self.worst[place] += ((error + rounding + summing) @ np.abs(right)).reshape(shape)
        self.variance[place] += ((np.square(deviation) + np.square(rounding) / 3) @ right_squares).reshape(shape)
        self.squares[place] += (np.square(values) @ right_squares).reshape(shape)
        self.count[place] += visible.sum(axis=1).reshape(*shape[:-1], 1)
        self.unspecified[place] |= overflows.any(axis=1).reshape(*shape[:-1], 1)

    def add_terms(self, place: Any, terms: Inexact, axes: tuple[int, ...], most_terms: int) -> None:
        """Adds the terms up along these axes. Neighbours may share their errors, so those are taken at their worst."""
        overflows = ~(np.abs(terms.values) + terms.worst < largest_finite(self.dtype.accumulator))
        values, error, _ = (np.where(overflows, 0, each) for each in terms)
        summing = worst_roundoffs(most_terms, self.dtype.accumulator, 0) * (np.abs(values) + error)
        self.total[place] += values.sum(axes, keepdims=True)
        self.worst[place] += (error + summing).sum(axes, keepdims=True)
        self.variance[place] = np.square(np.sqrt(self.variance[place]) + error.sum(axes, keepdims=True) / DEVIATIONS)
        self.squares[place] += np.square(values).sum(axes, keepdims=True)
        self.count[place] += (error > 0).sum(axes, keepdims=True)
        self.unspecified[place] |= overflows.any(axes, keepdims=True)

    def reference(self, scale: float, on_tensor_cores: bool) -> Reference:
        working = self.dtype.accumulator
        terms = int(self.count.max(initial=1))
        norm = np.sqrt(self.squares)
        group = tensor_core_group(self.dtype) if on_tensor_cores else 0
        likely = DEVIATIONS * np.sqrt(self.variance) + likely_error(terms + 4, self.total, norm, working, group)
        underflow = 2 * self.count * working.smallest_normal * max(abs(scale), 1)
        worst, likely = (abs(scale) * error + underflow for error in (self.worst, likely))
        overflows = ~(norm * np.sqrt(self.count) * max(abs(scale), 1) + self.worst < largest_finite(working))
        lost = abs(scale) * tile_share(terms, norm)
        return Reference(scale * self.total, worst, likely, self.unspecified | overflows, lost)


def _extents(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def _within(inner: slice, outer: slice) -> slice | None:
    """Where a run lies in `outer`, if it does. None crosses its ends."""
    return (
        slice(inner.start - outer.start, inner.stop - outer.start) if outer.start <= inner.start < outer.stop else None
    )


def _sequences(
    problem: AttentionProblem[Any], inputs: Arrays, queries: Box, keys: Box
) -> Iterator[tuple[int, int, slice, slice, int, int]]:
    """Each sequence that has rows in the boxes: its number, its place along their first axis, its own rows among
    their queries and their keys, and where in the boxes those start."""
    if not problem.packed:
        for place, entry in enumerate(range(queries[0].start, queries[0].stop)):
            yield entry, place, queries[2], keys[2], 0, 0
        return
    for entry in range(problem.batch):
        own = []
        starts = []
        for offsets, rows in ((inputs["cu_seqlens_q"], queries[2]), (inputs["cu_seqlens_kv"], keys[2])):
            first, stop = offsets[entry : entry + 2].tolist()
            own.append(slice(*(min(max(end, first), stop) - first for end in (rows.start, rows.stop))))
            starts.append(max(first - rows.start, 0))
        if any(_extents(tuple(own))):
            yield entry, 0, own[0], own[1], starts[0], starts[1]


def qkv_references(problem: AttentionProblem[Any], inputs: Arrays, queries: Box, keys: Box) -> dict[str, Reference]:
    """dq in one box of [batch, heads, rows], and dk and dv in another. Packed rows are one entry of the batch."""
    dq = _GradientSums((*_extents(queries), problem.head_dim), problem.dtype)
    dk = _GradientSums((*_extents(keys), problem.head_dim), problem.dtype)
    dv = _GradientSums((*_extents(keys), problem.v_dim), problem.dtype)
    group = problem.group
    sequences = _sequences(problem, inputs, queries, keys)
    for sequence, (at, number) in itertools.product(sequences, enumerate(range(keys[1].start, keys[1].stop))):
        entry, place, own_queries, own_keys, first_query, first_key = sequence
        head = KeyHead.of(problem, inputs, entry, number)
        query_count, key_count = _extents((own_queries, own_keys))
        dq_place = slice(place, place + 1), slice(at * group, (at + 1) * group)
        if head.is_out_of_range():
            dq.unspecified[*dq_place, first_query : first_query + query_count] = True
            for sums in (dk, dv):
                sums.unspecified[place, at, first_key : first_key + key_count] = True
            continue
        for block in head.blocks(own_queries, own_keys, every_query=True):
            if own_queries.start <= block.queries[0] < own_queries.stop:
                positions = block.queries - own_queries.start + first_query
                dq.add_product((*dq_place, positions), block.ds, block.visible, block.k, head.problem.keys)
            if rows := _within(block.keys, own_keys):
                rows = slice(first_key + rows.start, first_key + rows.stop)
                for sums, left, right in ((dk, block.ds, block.q), (dv, block.p, block.do)):
                    transposed = Inexact(*(each.T for each in left))
                    sums.add_product((place, at, rows), transposed, block.visible.T, right, group * head.problem.seq)
    scale = problem.score_scale
    return {"dq": dq.reference(scale, True), "dk": dk.reference(scale, True), "dv": dv.reference(1, True)}


def dbias_reference(problem: AttentionProblem[Any], inputs: Arrays, box: Box, summed: tuple[int, ...]) -> Reference:
    """In a box of [batch, heads, queries, keys], with all the keys. It has one position along the `summed` axes."""
    dbias = _GradientSums(_extents(box), problem.dtype)
    whole = [slice(0, problem.scores_shape[axis]) if axis in summed else box[axis] for axis in range(4)]
    batches, heads, queries, keys = whole
    terms = int(np.prod([problem.scores_shape[axis] for axis in summed]))
    group = max(problem.group, 1)
    key_heads = range(heads.start // group, heads.stop // group) if dbias.total.size else ()

    def place(*index: Any) -> tuple[Any, ...]:
        return tuple(slice(0, 1) if axis in summed else own for axis, own in enumerate(index))

    for entry, number in itertools.product(range(batches.start, batches.stop), key_heads):
        head = KeyHead(problem, inputs, entry, number)
        of_head = _within(slice(entry, entry + 1), batches), _within(head.heads, heads)
        for block in head.blocks(queries, keys, every_query=False):
            shaped = Inexact(*(each.reshape(1, group, len(block.queries), -1) for each in block.dbias))
            dbias.add_terms(place(*of_head, block.queries - queries.start, block.keys), shaped, summed, terms)
        if head.is_out_of_range():
            dbias.unspecified[place(*of_head)] = True
    return dbias.reference(1, False)


def dsinks_reference(problem: AttentionProblem[Any], inputs: Arrays, heads: slice) -> Reference:
    """A sink is a key with no value, so its dP is 0."""
    dsinks = _GradientSums(_extents((heads,)), problem.dtype)
    working = problem.dtype.accumulator
    sinks = np.broadcast_to(inputs["sinks"], problem.heads).astype(np.float64)
    for place, head in enumerate(range(heads.start, heads.stop)):
        index = np.s_[:, head]
        lse = inputs["lse"][index].astype(np.float64).ravel()
        delta, magnitude = (each.ravel() for each in row_deltas(inputs, index))
        weights = np.where(lse == -np.inf, 0, np.exp(sinks[head] - lse))
        exponent_error = working.roundoff * (6 * (abs(sinks[head]) + np.abs(lse)) + 64)
        weight_error = np.where(weights > 0, weights * np.expm1(exponent_error), 0) + working.smallest_normal
        delta_error = score_roundoffs(problem.v_dim, working) * magnitude
        error = weight_error * (np.abs(delta) + delta_error) + weights * delta_error
        dsinks.add_terms(slice(place, place + 1), Inexact(-weights * delta, error, error), (0,), len(lse))
    return dsinks.reference(1, False)
