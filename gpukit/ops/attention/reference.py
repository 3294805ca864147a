"""Attention in plain NumPy, with bounds on what the kernels' rounding can do to it."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from gpukit.dtypes import Array, DType
from gpukit.ops.attention.reference_inputs import HeadInputs, Scoring, Visibility
from gpukit.ops.reference import Reference
from gpukit.ops.rounding import DEVIATIONS, largest_finite, likely_error, tensor_core_group, tile_share, worst_roundoffs

_VALUES_AT_ONCE = 2**19
_LARGEST_WEIGHT = 2.0**8  # the fused kernels let a row's maximum rise this far before they rescale
_F16_GAIN = 2.0**14  # the unfused variant's normalised weights are this much larger as they are rounded
_TANH_APPROX = 2.0**-11  # the most that tanh.approx errs, by the PTX ISA, relative to its result
_TANH_ROUNDOFFS = 32  # likewise for the tanh of f32 and f64
_MOST_TERM_ERROR = 300.0  # so that a bias such as -1e38 keeps its error finite, and a weight of zero can cancel it


@dataclass(frozen=True)
class _Sums:
    """Sums over some keys, for each query. A key's weight is exp(score - largest)."""

    largest: Array
    total: Array  # of the weights
    total_excess: Array  # the most that errors in the scores can add to it
    output: Array  # of weight * v
    magnitude: Array  # of weight * |v|
    excess: Array  # the most that errors in the scores can add to that
    total_squares: Array  # of weight^2
    squares: Array  # of (weight * v)^2
    count: Array  # of the visible keys
    score_magnitude: Array  # the largest sum of |scale * q * k| over the head dim
    largest_capped: Array  # the largest |score| that a cap gave
    largest_value: Array  # the largest finite |v| in each column

    def of_queries(self, chosen: Array) -> "_Sums":
        return _Sums(**{name: array[:, chosen] for name, array in vars(self).items()})

    def merged(self, other: "_Sums") -> "_Sums":
        largest = np.maximum(self.largest, other.largest)
        own, theirs = (np.exp(sums.largest - _or_zero(largest)) for sums in (self, other))
        powers = dict.fromkeys(("total", "total_excess", "output", "magnitude", "excess"), 1)
        powers |= dict.fromkeys(("total_squares", "squares"), 2)
        return _Sums(
            largest,
            **{name: getattr(self, name) * own**n + getattr(other, name) * theirs**n for name, n in powers.items()},
            count=self.count + other.count,
            score_magnitude=np.maximum(self.score_magnitude, other.score_magnitude),
            largest_capped=np.maximum(self.largest_capped, other.largest_capped),
            largest_value=np.maximum(self.largest_value, other.largest_value),
        )


def _or_zero(largest: Array) -> Array:
    """With nothing in a row, -inf less -inf would be NaN."""
    return np.where(largest == -np.inf, 0, largest)


def _finite(array: Array) -> Array:
    return array if np.isfinite(array).all() else np.nan_to_num(array, nan=0, posinf=0, neginf=0)


def scores_and_errors(
    q: Array, k: Array, keys: Array, scoring: Scoring, dtype: DType
) -> tuple[Array, Array, Array, Array]:
    """The scores of these keys, and the most that each can be off. `k` is [sequence, dim, key].

    Also each one's sum of |scale * q * k|, and its size after a cap, which is 0 where there is none.
    """
    roundoff = dtype.accumulator.roundoff
    scores = scoring.scale * (q @ k)
    magnitudes = abs(scoring.scale) * (_finite(np.abs(q)) @ _finite(np.abs(k)))
    errors = score_roundoffs(q.shape[2], dtype) * magnitudes + 64 * roundoff
    capped = np.zeros((1, 1, 1))
    if scoring.softcap:
        scores = scoring.softcap * np.tanh(scores / scoring.softcap)
        capped = _finite(np.abs(scores))
        errors += tanh_error(dtype) * capped
    for term in scoring.terms(keys):
        scores = scores + term
        errors += np.minimum(6 * roundoff * _finite(np.abs(term)), _MOST_TERM_ERROR)
    return scores, errors, magnitudes, capped


def tanh_error(dtype: DType) -> float:
    return _TANH_ROUNDOFFS * dtype.accumulator.roundoff + (_TANH_APPROX if dtype.size == 2 else 0)


def _sums(q: Array, head: HeadInputs, run: slice, visibility: Visibility, dtype: DType) -> _Sums:
    keys = np.arange(run.start, run.stop)
    visible = visibility.of(keys)
    k = head.k[:, run].astype(np.float64).swapaxes(1, 2)
    v = _finite(head.v[:, run].astype(np.float64))
    scores, score_errors, magnitudes, capped = scores_and_errors(q, k, keys, head.scoring, dtype)
    scores = np.where(visible, scores, -np.inf)
    largest = scores.max(axis=2, keepdims=True, initial=-np.inf)
    exponents = scores - _or_zero(largest)
    weights = np.exp(exponents)

    excess = np.exp(exponents + score_errors) - weights
    sizes = np.abs(v)
    squares = np.square(weights)
    magnitude, excess_magnitude = np.split(np.concatenate([weights, excess], axis=1) @ sizes, 2, axis=1)
    return _Sums(
        largest,
        total=weights.sum(axis=2, keepdims=True),
        total_excess=excess.sum(axis=2, keepdims=True),
        output=weights @ v,
        magnitude=magnitude,
        excess=excess_magnitude,
        total_squares=squares.sum(axis=2, keepdims=True),
        squares=squares @ np.square(v),
        count=np.broadcast_to(visible, scores.shape).sum(axis=2, keepdims=True),
        score_magnitude=magnitudes.max(axis=2, keepdims=True, initial=0, where=visible),
        largest_capped=np.broadcast_to(capped, scores.shape).max(axis=2, keepdims=True, initial=0, where=visible),
        largest_value=np.broadcast_to(sizes.max(axis=1, keepdims=True, initial=0), magnitude.shape),
    )


def _sink_sums(sinks: Array, dtype: DType) -> _Sums:
    """A sink is a key with no value."""
    zeros = _Sums(**{field.name: np.zeros_like(sinks) for field in fields(_Sums)})
    weight = np.exp(sinks - _or_zero(sinks))
    error = np.minimum(dtype.accumulator.roundoff * (6 * _finite(np.abs(sinks)) + 64), _MOST_TERM_ERROR)
    return replace(zeros, largest=sinks, total=weight, total_excess=np.expm1(error), total_squares=weight)


def score_roundoffs(dim: int, dtype: DType) -> float:
    """The most that a score can be off, relative to the sum of its terms' magnitudes."""
    return worst_roundoffs(dim + 12, dtype.accumulator, tensor_core_group(dtype))


def _distinct_queries(*features: Array) -> tuple[Array, Array]:
    """The first query of each kind, and each query's kind. Every feature is [sequence, query, anything]."""
    queries = features[0].shape[1]
    rows = np.hstack([each.swapaxes(0, 1).reshape(queries, -1).view(np.uint8) for each in features])
    _, first, kinds = np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_index=True, return_inverse=True)
    return first, kinds


def _partial_sums(head: HeadInputs, dtype: DType) -> Iterator[_Sums]:
    """Over runs of keys. Equal queries share the work on the keys that the limits leave to every query."""
    q = np.ascontiguousarray(head.q, np.float64)
    visibility = head.visibility

    def over(keys: range, queries: Array, seen: Visibility) -> _Sums:
        step = max(_VALUES_AT_ONCE // (len(queries) * max(queries.shape[1:])), 1)
        parts = []
        for at in range(keys.start, max(keys.stop, keys.start + 1), step):
            parts.append(_sums(queries, head, slice(at, min(at + step, keys.stop)), seen, dtype))
        return functools.reduce(_Sums.merged, parts)

    if head.scoring.sinks is not None:
        yield _sink_sums(head.scoring.sinks, dtype)
    start = int(visibility.first.min())
    end = int(visibility.stop.max())
    if head.scoring.has_terms:  # which differ between equal queries
        yield over(range(start, end), q, visibility)
        return

    shared_start = min(int(visibility.first.max()), end)
    shared = range(shared_start, max(int(visibility.stop.min()), shared_start))

    features: list[Array] = [q]
    mask = visibility.mask
    if mask is not None and mask.shape[1] > 1:
        features.append(np.packbits(mask[..., shared.start : shared.stop] != 0, axis=2))
    distinct, kinds = _distinct_queries(*features)
    if mask is not None and mask.shape[1] > 1:
        mask = mask[:, distinct]
    seen_by_all = replace(visibility, first=visibility.first[:, :1], stop=visibility.stop[:, :1], mask=mask)
    yield over(shared, q[:, distinct], seen_by_all).of_queries(kinds)
    for edge in filter(None, (range(start, shared.start), range(shared.stop, end))):
        yield over(edge, q, visibility)


def attention_reference(head: HeadInputs, dtype: DType, normalises_last: bool) -> tuple[Reference, Reference]:
    """The outputs and the log-sum-exps. A kernel that `normalises_last` may overflow in its sum of weighted values."""
    sums = functools.reduce(_Sums.merged, _partial_sums(head, dtype))
    working = dtype.accumulator
    group = tensor_core_group(dtype)
    keys = max(int(sums.count.max()), 1)
    dim = head.q.shape[2]
    total = np.where(sums.total == 0, 1, sums.total)
    output = sums.output / total
    magnitude = sums.magnitude / total

    # Each weight is rounded to the dtype, in which it may be subnormal, or flushed to zero.
    least_weight = dtype.roundoff * dtype.smallest_normal * np.maximum(total / _F16_GAIN, 1)
    underflow = (least_weight + 2 * working.smallest_normal) / total * sums.largest_value

    # The worst case. Once the scores' errors can outweigh the scores, all that is left is that o lies among the values.
    total_error = sums.total_excess / total + worst_roundoffs(keys, working, 0)
    is_resolved = total_error < 0.5
    worst = sums.excess / total + (dtype.roundoff + worst_roundoffs(keys, working, group)) * magnitude
    worst += underflow * sums.count + total_error * np.abs(output)
    worst = np.where(is_resolved, worst / (1 - total_error) * (1 + 4 * dtype.roundoff), 2.1 * sums.largest_value)
    worst += keys * working.smallest_normal

    # With random values, the weights' errors cancel as the terms do. The first three are standard deviations.
    scoring = working.roundoff * ((math.sqrt(dim) + 4) * sums.score_magnitude + 8)
    if head.scoring.has_terms or head.scoring.sinks is not None:  # the scores that count lie near the largest
        scoring += working.roundoff * 2 * (_finite(np.abs(sums.largest)) + 8)
    scoring = np.hypot(scoring, tanh_error(dtype) * sums.largest_capped / math.sqrt(3))
    weighing = np.hypot(scoring, dtype.roundoff / math.sqrt(3))
    norm = np.sqrt(sums.squares) / total
    total_norm = np.sqrt(sums.total_squares) / total
    deviation = weighing * norm + scoring * total_norm * np.abs(output) + underflow * np.sqrt(sums.count / 3)
    summing = likely_error(keys, 2 * output, norm, working, group)  # the sum of the weights errs too
    likely = np.where(is_resolved, DEVIATIONS * deviation + summing + keys * working.smallest_normal, worst)

    overflows = sums.score_magnitude * max(1, 1 / abs(head.scoring.scale or 1)) > largest_finite(working)
    unspecified = np.broadcast_to(overflows, output.shape)
    if normalises_last:
        unspecified = unspecified | (sums.magnitude * _LARGEST_WEIGHT > largest_finite(working))
    sees_nan, is_tainted = _nonfinite_values(head.v, head.visibility, head.in_use)
    # Keys that are lost take their weights with them, so what shows is how far their values lie from the mean.
    spread = np.sqrt(np.maximum(norm**2 - (output * total_norm) ** 2, 0))
    lost = np.where(sums.count > 1, tile_share(keys, spread), np.abs(output))
    o = Reference(np.where(sees_nan, np.nan, output), worst, likely, (unspecified | is_tainted) & ~sees_nan, lost)

    lse = sums.largest + np.log(sums.total)
    score_error = score_roundoffs(dim, dtype) * sums.score_magnitude + tanh_error(dtype) * sums.largest_capped
    lse_error = np.where(is_resolved, -np.log1p(-total_error), score_error + 1)
    lse_error += working.roundoff * (4 * np.abs(lse) + 32)
    return o, Reference(lse, lse_error, unspecified=overflows)


def _nonfinite_values(v: Array, visibility: Visibility, in_use: Visibility) -> tuple[Array, Array]:
    """Which outputs a NaN in V reaches, and which columns of V hold a NaN or an infinity at a key that is in use.

    The rest of such a column is unspecified, since a weight of zero times either is NaN.
    """
    start = int(in_use.first.min())
    end = int(in_use.stop.max())
    keys = start + np.flatnonzero(~np.isfinite(v[:, start:end]).all(axis=(0, 2)))

    def reached(by: Visibility, values: Array) -> Array:
        return np.asarray(by.of(keys).astype(np.float32) @ values.astype(np.float32) > 0)

    return reached(visibility, np.isnan(v[:, keys])), reached(in_use, ~np.isfinite(v[:, keys]))
