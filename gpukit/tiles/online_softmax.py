"""The online softmax of FlashAttention (Dao, 2023), over tiles of scores that arrive in turn.

The output is rescaled only when a maximum has risen far, as in FlashAttention-4's conditional rescaling.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from gpukit.dtypes import F32
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Value, Var, exp2, fma, maximum, select
from gpukit.ptx.warp import vote
from gpukit.tiles.exponential import LOG2_E, log_of_sum
from gpukit.tiles.reduce import Team, fold
from gpukit.tiles.reg import QUAD, PerRow, RegTile
from gpukit.tiles.softmax import exp_difference, normaliser, or_zero, rescale

# A row's recorded maximum may trail its true one by this many powers of two. The weights then reach 2^8, which f16
# holds.
_SLACK = 8.0
# An offset is the maximum times the factor, rounded. Below this, that rounding moves an exponent by under 2^-8.
_LARGEST_OFFSET = 2.0**16


@dataclass(frozen=True)
class RowSum:
    """A finished row. Its maximum and its sum stay apart, since a huge maximum would swallow the sum's logarithm."""

    normaliser: Value  # of its row of the output
    max: Value  # of the scaled scores
    sum: Value  # of e^(scaled score - max)

    @property
    def log_sum_exp(self) -> Value:
        return self.max + log_of_sum(self.sum)

    def with_sink(self, logit: Value) -> "RowSum":
        """The row with one more score, which has no value to add to the output."""
        largest = maximum(self.max, logit)
        own = rescale(self.sum, self.max, largest)
        (sink,) = exp_difference([logit], largest)
        total = own + sink
        return RowSum(self.normaliser * (own * normaliser(total)), largest, total)


class OnlineSoftmax:
    """Turns score s into the weight 2^(s * factor - offset), where a row's offset follows its maximum.

    That is one multiply-add and one exponential for each score. A row whose offset is too large to be rounded safely
    takes the rescaling branch at every step, where its maximum is subtracted from its scores first.
    """

    def __init__(self, k: Kernel, rows: int, scale: Value) -> None:
        """For a warp's `rows` queries. `scale` multiplies the scores, and is positive."""
        self.k = k
        self.quad = Team(k, QUAD)
        self.scale = scale
        self.factor = scale * LOG2_E
        self.row_max = [k.var(-math.inf, F32) for _ in range(rows // 8)]  # of the scores as they come, with no factor
        self.row_sum = [k.var(0, F32) for _ in range(rows // 8)]  # of this thread's weights alone, until the end

    def update(self, scores: RegTile, out: RegTile | None = None) -> RegTile:
        """Takes in a tile of scores, and returns their weights P.

        The output so far must be rescaled before P V is added to it. Give it as `out`, or, if a product into it is
        still running, call `rescale` once that has finished.
        """
        k = self.k
        peaks = list(scores.thread_row_max())
        offsets = [k.var(largest * self.factor) for largest in self.row_max]
        rises = [fma(peak, self.factor, -offset) > _SLACK for peak, offset in zip(peaks, offsets, strict=True)]
        reasons = [*rises, *map(_is_large, offsets)]
        self._needs_rescale = vote(functools.reduce(operator.or_, reasons), "any")  # a chain of ors is free in SASS
        self._corrections = [k.var(1.0, F32) for _ in peaks]
        with k.when(self._needs_rescale):
            self._raise_maxima(scores, peaks, offsets)
            if out:
                out *= self._corrections
        negated = [-offset for offset in offsets]
        weights = scores.map(lambda score, shift: exp2(fma(score, self.factor, shift)), negated)
        for total, own in zip(self.row_sum, weights.thread_row_sum(), strict=True):
            total += own
        return weights

    def _raise_maxima(self, scores: RegTile, peaks: PerRow, offsets: Sequence[Var]) -> None:
        shifts = []
        for row, (largest, offset) in enumerate(zip(self.row_max, offsets, strict=True)):
            raised = self.quad.max([peaks[row]], running=largest)
            finite = or_zero(raised)
            new_offset = finite * self.factor
            is_large = _is_large(new_offset)
            fall = select(is_large | _is_large(offset), (largest - finite) * self.factor, offset - new_offset)
            self._corrections[row].set(exp2(fall))
            self.row_sum[row] *= self._corrections[row]
            largest.set(raised)
            offset.set(select(is_large, 0.0, new_offset))
            shifts.append(select(is_large, finite, 0.0))
        any_is_large = vote(fold(operator.or_, [shift != 0 for shift in shifts]), "any")
        with self.k.when(any_is_large):
            scores -= shifts

    def rescale(self, out: RegTile) -> None:
        """Brings the output into step with the last `update`."""
        with self.k.when(self._needs_rescale):
            out *= self._corrections

    def finish(self) -> list[RowSum]:
        rows = []
        for largest, own_sum in zip(self.row_max, self.row_sum, strict=True):
            total = self.quad.sum([own_sum])
            offset = largest * self.factor
            rounding = select(_is_large(offset), 0.0, fma(largest, self.factor, -offset))
            rows.append(RowSum(normaliser(total), largest * self.scale, total * exp2(-rounding)))
        return rows


def _is_large(offset: Value) -> Value:
    return abs(offset) >= _LARGEST_OFFSET
