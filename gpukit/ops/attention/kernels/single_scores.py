"""The scores of one query, one at a time, for the variants that hold no tiles of them."""

import math

from gpukit.dtypes import I64, DType
from gpukit.ops.attention.kernels.parameters import stride
from gpukit.ops.attention.kernels.score_mod import ScoreMod
from gpukit.ops.attention.kernels.sequences import SequenceInfo
from gpukit.ops.attention.kernels.spec import TaskSpec
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, select


class SingleScores:
    def __init__(self, k: Kernel, spec: TaskSpec, sequence: SequenceInfo, head: Value, position: Value) -> None:
        self.k = k
        self.score_mod = ScoreMod(k, spec.scores, spec.dtype)
        self._slope = self.score_mod.slope(sequence.batch, head)
        self._diagonal = position + sequence.diagonal

        def own_row(name: str, dtype: DType) -> Pointer:
            return sequence.queries.of_head(k, name, k.input(name, dtype), head).from_row(position).start

        self._bias = spec.scores.bias and own_row("bias", spec.scores.bias)
        self._mask = spec.mask and own_row("mask", spec.mask.dtype)

    def of(self, product: Value, key: Value) -> Value:
        """The whole score of a key inside the band, from its product with the query."""

        def element(name: str, row: Pointer) -> Pointer:
            return row + key.to(I64) * stride(self.k, name, "column")

        working = product.dtype
        bias = element("bias", self._bias).load().to(working) if self._bias else None
        distance = None if self._slope is None else (self._diagonal - key).to(working)
        score = self.score_mod(product, bias, self._slope, distance) * self.score_mod.softmax_scale
        if self._mask:
            (takes_part,) = element("mask", self._mask).load_vector(1).nonzero()
            score = select(takes_part, score, -math.inf)
        return score
