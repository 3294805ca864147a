"""e^x for x <= 0, which is all that a softmax needs, the logarithm that undoes it, and tanh."""

import math

from gpukit.dtypes import F32, F64, I64
from gpukit.ptx.values import Value, exp2, fma, log2, reciprocal, select

LOG2_E = math.log2(math.e)
# ln 2 in two parts. The first ends in zeros, so its product with the exponent is exact.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = 1.9082149292705877e-10
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_LOWEST = -708.0  # below this the result is subnormal, and becomes 0
_DEGREE = 13  # 0.35^14 / 14! is below 2^-57
_TANH_SERIES_BELOW = 0.25
_TANH_LEVELS = {F32: 4, F64: 7}  # of the continued fraction, for the type's precision below that


def exp_nonpositive(x: Value, factor: Value | None = None) -> Value:
    """e^(x * factor), for a positive factor. NaN stays NaN, and -inf gives 0."""
    if x.dtype is F32:
        return exp2(x * (LOG2_E if factor is None else factor * LOG2_E))
    x = x if factor is None else x * factor
    shifted = fma(x, LOG2_E, _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x))
    series = fma(rest, 1 / math.factorial(_DEGREE), 1 / math.factorial(_DEGREE - 1))
    for power in reversed(range(_DEGREE - 1)):
        series = fma(series, rest, 1 / math.factorial(power))
    scale = (shifted.bitcast(I64) + 1023 << 52).bitcast(F64)
    return select(x < _LOWEST, 0.0, series * scale)


def log_of_sum(total: Value) -> Value:
    """The natural logarithm of a sum of such exponentials, which is 0 or at least 1."""
    estimate = (log2(total.to(F32)) * math.log(2)).to(total.dtype)
    if total.dtype is F32:
        return estimate
    rest = fma(total, exp_nonpositive(-estimate), -1.0)  # below 2^-18, so three terms of log(1 + rest) are enough
    return select(total == 0, estimate, fma(rest, fma(rest, fma(rest, 1 / 3, -0.5), 1.0), estimate))


def tanh(x: Value) -> Value:
    """To a few roundoffs. Near 0 the exponentials would cancel, so Lambert's continued fraction is used there."""
    falling = exp_nonpositive(abs(x) * -2.0)
    far = (1.0 - falling) * reciprocal(1.0 + falling)
    *odd_numbers, last = range(1, 2 * _TANH_LEVELS[x.dtype], 2)
    denominator = fma(x * x, 1 / last, float(odd_numbers.pop()))
    for odd in reversed(odd_numbers):
        denominator = fma(x * x, reciprocal(denominator), float(odd))
    return select(abs(x) < _TANH_SERIES_BELOW, x * reciprocal(denominator), select(x < 0, -far, far))
