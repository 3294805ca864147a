"""Softmax over tiles of scores that arrive in turn, for a product that is summed as they do."""

import math
import operator

from gpukit.dtypes import F32
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Value, fma, log2, maximum
from gpukit.ptx.warp import vote
from gpukit.tiles.mma import QUAD, Accumulator
from gpukit.tiles.rows import Team, exp2_difference, fold, normaliser

# A row's reference may trail its maximum by this many powers of two, so that `out` is seldom rescaled.
# The weights then reach 2^8, which f16 holds.
_SLACK = 8.0


class OnlineSoftmax:
    """Weighs score s by 2^(s * factor - reference), and keeps `out` in step with each row's reference."""

    def __init__(self, k: Kernel, out: Accumulator, factor: Value) -> None:
        self.k, self.out, self.factor, self.quad = k, out, factor, Team(k, QUAD)
        self.references = [k.var(-math.inf, F32) for _ in out.rows]
        self.sums = [k.var(0, F32) for _ in out.rows]  # of this thread's weights alone, until the end

    def weigh(self, scores: Accumulator, rescale: bool = True) -> list[list[Value]]:
        """While a product into `out` is in flight, put off `rescale` until it has landed."""
        peaks = [fold(maximum, row) for row in scores.rows]
        # Each row's largest exponent, just as it would be worked out: `reference + _SLACK` could round up.
        exponents = [fma(peak, self.factor, -r) for peak, r in zip(peaks, self.references, strict=True)]
        self.has_risen = vote(fold(operator.or_, [exponent > _SLACK for exponent in exponents]), "any")
        self._corrections = [self.k.var(1.0, F32) for _ in peaks]
        with self.k.when(self.has_risen):
            for number, reference in enumerate(self.references):
                raised = self.quad.max([peaks[number] * self.factor], running=reference)
                self._corrections[number].set(exp2_difference([reference], 1.0, raised)[0])
                self.sums[number] *= self._corrections[number]
                reference.set(raised)
            if rescale:
                self.rescale()
        weights = [exp2_difference(row, self.factor, r) for row, r in zip(scores.rows, self.references, strict=True)]
        for total, row in zip(self.sums, weights, strict=True):
            total += fold(operator.add, row)
        return weights

    def rescale(self) -> None:
        """Needed only if a reference `has_risen`."""
        self.out.scale(self._corrections)

    def finish(self) -> tuple[list[Value], list[Value]]:
        """For each row, what normalises `out`, and the natural log of the sum of exponentials."""
        sums = [self.quad.sum([total]) for total in self.sums]
        logs = [(reference + log2(total)) * math.log(2) for reference, total in zip(self.references, sums, strict=True)]
        return [normaliser(total) for total in sums], logs
