"""The weights P and the gradient dS of a block of scores, in plain NumPy, with the errors that they may have."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukit.dtypes import UNSIGNED, Array
from gpukit.ops.attention.common import AttentionProblem
from gpukit.ops.attention.reference import score_roundoffs, scores_and_errors, tanh_error
from gpukit.ops.attention.reference_inputs import HeadInputs, head_inputs, unpacked
from gpukit.ops.problem import Arrays
from gpukit.ops.rounding import largest_finite

_ROWS_AT_ONCE = 256
_SCORES_AT_ONCE = 2**16
_MOST_KEYS = 1024
_PER_QUERY = ("do", "o", "lse", "dlse")


class Inexact(NamedTuple):
    """Exact values, and how far a kernel's may lie from them."""

    values: Array
    worst: Array
    deviation: Array  # with random inputs


@dataclass(frozen=True)
class ScoreBlock:
    """Some queries of a key head's group, one head after another, by some keys. Hidden scores give zeros."""

    queries: Array  # their positions
    keys: slice
    q: Array  # [row, dim]
    do: Array
    k: Array  # [key, dim]
    visible: Array  # [row, key], as are the rest
    p: Inexact
    ds: Inexact  # of the scaled products, before any cap
    dbias: Inexact  # of the finished scores


def row_deltas(inputs: Arrays, index: Any) -> tuple[Array, Array]:
    """D = rowsum(dO * O) - dLSE for some queries, and the sum of its terms' magnitudes."""
    products = inputs["do"][index].astype(np.float64) * inputs["o"][index].astype(np.float64)
    dlse = inputs["dlse"][index].astype(np.float64) if "dlse" in inputs else 0
    return products.sum(axis=-1) - dlse, np.abs(products).sum(axis=-1) + np.abs(dlse)


def _largest_magnitude(array: Array) -> float:
    """NaN if there is one. Without their signs, floats are in the order of their bits, which are quick to compare."""
    bits = UNSIGNED[array.itemsize].numpy
    return float(np.array((array.view(bits) & np.iinfo(bits).max // 2).max(initial=0), bits).view(array.dtype))


def _runs(whole: slice, length: int, cuts: Sequence[int]) -> Iterator[slice]:
    """`whole` in runs of up to `length`, none of which crosses a cut."""
    edges = sorted({whole.start, whole.stop, *(cut for cut in cuts if whole.start < cut < whole.stop)})
    for first, stop in itertools.pairwise(edges if whole.start < whole.stop else ()):
        yield from (slice(at, min(at + length, stop)) for at in range(first, stop, length))


@dataclass(frozen=True)
class KeyHead:
    """One key head of one sequence of a problem that is not packed, with its group of query heads."""

    problem: AttentionProblem[Any]
    inputs: Arrays
    entry: int
    number: int

    @classmethod
    def of(cls, problem: AttentionProblem[Any], inputs: Arrays, entry: int, number: int) -> "KeyHead":
        if not problem.packed:
            return cls(problem, inputs, entry, number)
        rows = slice(*inputs["cu_seqlens_q"][entry : entry + 2].tolist())
        own = {name: inputs[name][rows].swapaxes(0, 1)[None] for name in _PER_QUERY if name in inputs}
        alone, others = unpacked(problem, inputs, entry)
        return cls(alone, {**others, **own}, 0, number)

    @property
    def heads(self) -> slice:
        return slice(self.number * self.problem.group, (self.number + 1) * self.problem.group)

    def query_runs(self, queries: Array) -> Iterator[tuple[Array, HeadInputs]]:
        """These positions, a few at a time."""
        group = self.problem.group
        length = max(_ROWS_AT_ONCE // max(group, 1), 1)
        for at in range(0, len(queries) if group else 0, length):
            run = queries[at : at + length]
            yield run, head_inputs(self.problem, self.inputs, (slice(self.entry, self.entry + 1), self.heads, run))

    def _queries_with_gradients(self) -> Array:
        """The positions at which some head's dO or dLSE is not zero. The others give nothing to any gradient."""
        index = self.entry, self.heads
        do = self.inputs["do"][index]
        has_any = do.view(UNSIGNED[do.itemsize].numpy).any(axis=(0, 2))
        return np.flatnonzero(has_any | self.inputs["dlse"][index].any(axis=0) if "dlse" in self.inputs else has_any)

    def is_out_of_range(self) -> bool:
        """Whether a NaN, an infinity or an overflow could reach any gradient, since zero times those is NaN."""
        problem = self.problem
        first_run = next(self.query_runs(np.arange(min(problem.seq, 1))), None)
        if first_run is None:
            return False
        in_use = first_run[1].in_use
        by_key = self.entry, self.number, slice(in_use.first.item(), in_use.stop.item())
        by_query = self.entry, self.heads

        def largest(name: str) -> float:
            own = self.inputs[name][by_key if name in "kv" else by_query] if name in self.inputs else np.zeros(1)
            return _largest_magnitude(own)

        scores = largest("q") * largest("k") * problem.head_dim * max(2 * abs(problem.score_scale), 1)
        gradients = largest("do") * (largest("v") + largest("o")) * problem.v_dim + largest("dlse")
        has_nan_lse = bool(np.isnan(self.inputs["lse"][by_query]).any())
        return has_nan_lse or not scores + gradients < largest_finite(problem.dtype.accumulator)

    def blocks(self, queries: slice, keys: slice, every_query: bool) -> Iterator[ScoreBlock]:
        """The visible scores of these queries. With `every_query`, also the others' scores of these keys."""
        positions = self._queries_with_gradients()
        before, inside, after = np.split(positions, np.searchsorted(positions, [queries.start, queries.stop]))
        every_key = slice(0, self.problem.keys)
        parts = [(inside, every_key), *([(before, keys), (after, keys)] if every_query else [])]
        for own, wanted in parts:
            for run, head in self.query_runs(own):
                first = max(int(head.visibility.first.min()), wanted.start)
                stop = min(int(head.visibility.stop.max()), wanted.stop)
                length = max(_SCORES_AT_ONCE // head.q.shape[1], 1)
                for own_keys in _runs(slice(first, stop), min(length, _MOST_KEYS), (keys.start, keys.stop)):
                    yield self._block(head, run, own_keys)

    def _block(self, head: HeadInputs, queries: Array, keys: slice) -> ScoreBlock:
        dtype = self.problem.dtype
        roundoff = dtype.accumulator.roundoff
        softcap = head.scoring.softcap
        index = slice(self.entry, self.entry + 1), self.heads, queries
        q, k, v = (array.astype(np.float64) for array in (head.q[0], head.k[0, keys], head.v[0, keys]))
        do = self.inputs["do"][index].astype(np.float64).reshape(len(q), -1)
        lse = self.inputs["lse"][index].astype(np.float64).reshape(-1, 1)
        delta, delta_magnitude = (each.reshape(-1, 1) for each in row_deltas(self.inputs, index))
        positions = np.arange(keys.start, keys.stop)
        parts = scores_and_errors(q[None], k.T[None], positions, head.scoring, dtype)
        scores, score_error, score_magnitude, capped = (part[0] for part in parts)

        has_keys = lse != -np.inf
        visible = head.visibility.of(positions)[0] & has_keys
        lse = np.where(has_keys, lse, 0)
        exponents = np.where(visible, scores - lse, -np.inf)
        p = np.exp(exponents)
        difference = do @ v.T - delta
        difference_magnitude = np.outer(np.linalg.norm(do, axis=1), np.linalg.norm(v, axis=1)) + delta_magnitude
        tanh_squared = np.square(capped / softcap) if softcap else 0
        dbias = p * difference
        ds = dbias * (1 - tanh_squared)

        def errors(in_exponent: Array, in_difference: Array) -> tuple[Array, Array, Array]:
            """Of p, ds and dbias."""
            in_p = np.exp(exponents + in_exponent) - p + dtype.accumulator.smallest_normal * visible
            in_dbias = in_p * (np.abs(difference) + in_difference) + p * in_difference + 4 * roundoff * np.abs(dbias)
            if not softcap:
                return in_p, in_dbias, in_dbias
            in_slope = 2.1 * tanh_error(dtype) * tanh_squared + in_exponent / softcap + 2 * roundoff
            return in_p, in_dbias * (1 - tanh_squared + in_slope) + np.abs(dbias) * in_slope, in_dbias

        # With random values, the errors within a dot product grow only as the root of its length.
        dim = q.shape[1]
        v_dim = v.shape[1]
        exponent_error = np.where(visible, score_error + 6 * roundoff * np.abs(np.nan_to_num(lse, posinf=0)), 0)
        in_product = np.where(visible, score_magnitude, 0)
        elsewhere = exponent_error - score_roundoffs(dim, dtype) * in_product
        exponent_deviation = roundoff * (math.sqrt(dim) + 4) * in_product + np.abs(elsewhere) / math.sqrt(3)
        worst = errors(exponent_error, score_roundoffs(v_dim, dtype) * difference_magnitude)
        deviations = errors(exponent_deviation, roundoff * (math.sqrt(v_dim) + 4) * difference_magnitude)
        return ScoreBlock(queries, keys, q, do, k, visible, *map(Inexact, (p, ds, dbias), worst, deviations))
