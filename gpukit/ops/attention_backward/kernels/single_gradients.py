"""The weights and gradients of one query's scores, one at a time, for the variants that hold no tiles of them."""

from typing import NamedTuple

from gpukit.ops.attention.kernels.sequences import SequenceInfo
from gpukit.ops.attention.kernels.single_scores import SingleScores
from gpukit.ops.attention_backward.kernels.row_terms import padded_row, row_term
from gpukit.ops.attention_backward.kernels.spec import TERMS, BackwardSpec
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Value
from gpukit.tiles.exponential import exp_nonpositive


class ScoreGradient(NamedTuple):
    p: Value
    ds: Value  # of the scaled product, before any cap
    dbias: Value  # of the finished score


class SingleGradients:
    def __init__(self, k: Kernel, spec: BackwardSpec, sequence: SequenceInfo, head: Value, position: Value) -> None:
        self._scores = SingleScores(k, spec, sequence, head, position)
        row = padded_row(k, spec, sequence, head, position)
        self._lse, self._delta = (row_term(k, name, spec.dtype)[row] for name in TERMS)

    def of(self, product: Value, dp: Value, key: Value) -> ScoreGradient:
        """For a key inside the band. `product` is q . k, and `dp` is do . v."""
        p = exp_nonpositive(self._scores.of(product, key) - self._lse)
        dbias = p * (dp - self._delta)
        derivative = self._scores.score_mod.cap_derivative(product)
        return ScoreGradient(p, dbias if derivative is None else dbias * derivative, dbias)
