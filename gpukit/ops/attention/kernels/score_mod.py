"""What happens to one score before the masks, in every variant: the scale, the cap, and then the bias and ALiBi."""

import math

from gpukit.dtypes import I64, DType
from gpukit.ops.attention.kernels.parameters import stride
from gpukit.ops.attention.kernels.spec import ScoreSpec
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Value, fma, select, tanh_approx
from gpukit.tiles.exponential import tanh


class ScoreMod:
    """FlexAttention's `score_mod`, for operands of `dtype`. It emits nothing for what is not in use.

    A softmax multiplies by a positive number for free. So where the last step is such a product, it is left out, and
    the number is `softmax_scale`.
    """

    def __init__(self, k: Kernel, spec: ScoreSpec, dtype: DType) -> None:
        self.k = k
        self.spec = spec
        self.working = dtype.accumulator
        self._tanh = tanh_approx if dtype.size == 2 else tanh  # it errs about as much as rounding to f16 does
        if spec.softcap:
            self._inner_scale = k.parameter("scale_over_softcap", self.working)
            self._scale = k.parameter("softcap", self.working, "above 0")
        else:
            self._scale = k.parameter("scale", self.working, "above 0" if spec.positive_scale else "")
        self._leaves_scale = (spec.softcap or spec.positive_scale) and not (spec.bias or spec.alibi)

    @property
    def changes_scores(self) -> bool:
        return self.spec.softcap or not self._leaves_scale

    @property
    def softmax_scale(self) -> Value:
        return self._scale if self._leaves_scale else self.k.constant(1.0, self.working)

    def __call__(self, product: Value, bias: Value | None, slope: Value | None, distance: Value | None) -> Value:
        """`distance` is from the query to the key, as a float of either sign."""
        score = self._tanh(product * self._inner_scale) if self.spec.softcap else product
        if bias is not None:  # -inf hides a key as a mask does, even if its score is NaN
            score = select(bias == -math.inf, -math.inf, fma(score, self._scale, bias))
        elif not self._leaves_scale:
            score = score * self._scale
        return score if slope is None or distance is None else fma(abs(distance), -slope, score)

    def cap_derivative(self, product: Value) -> Value | None:
        """How much the capped score moves with the scaled product. The builder shares the tanh with `__call__`."""
        if not self.spec.softcap:
            return None
        capped = self._tanh(product * self._inner_scale)
        return fma(capped, -capped, 1.0)

    def slope(self, batch: Value, head: Value) -> Value | None:
        if not self.spec.alibi:
            return None
        k = self.k
        offset = batch.to(I64) * stride(k, "alibi", "batch") + head.to(I64) * stride(k, "alibi", "head")
        return k.input("alibi", self.spec.alibi, "a slope for each head")[offset].to(self.working)


def sink_of(k: Kernel, dtype: DType, head: Value, working: DType) -> Value:
    return k.input("sinks", dtype, "a logit for each head")[head.to(I64) * k.parameter("sinks_stride", I64)].to(working)
