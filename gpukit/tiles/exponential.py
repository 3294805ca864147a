"""e^x, the logarithm and tanh. A softmax needs only parts of the first two, and gets shorter code for those."""

import math

from gpukit.dtypes import F32, F64, I32, I64
from gpukit.ptx.values import Value, constant, exp2, fma, log2, reciprocal, select

LOG2_E = math.log2(math.e)
# ln 2 in two parts. The first ends in zeros, so its product with the exponent is exact.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = 1.9082149292705877e-10
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_LOWEST = -708.0  # below this the result is subnormal, and becomes 0
_DEGREE = 13  # 0.35^14 / 14! is below 2^-57
_TANH_SERIES_BELOW = 0.25
_TANH_LEVELS = {F32: 4, F64: 7}  # of the continued fraction, for the type's precision below that
_LN2_F32 = 0.693147182464599609375  # the nearest f32
_ATANH_TERMS = {F32: 5, F64: 11}  # of its series, for the type's precision up to 0.172
_FRACTION_BITS = {F32: 23, F64: 52}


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


def exp(x: Value) -> Value:
    """To a few roundoffs, for any x. In f32, results below 2^-126 become 0."""
    if x.dtype is F64:  # the square overflows and underflows where it should, and the root's series holds up to 709
        root = exp_nonpositive(select(x > 1000.0, 1000.0, x) * 0.5)
        return root * root
    power = x * LOG2_E
    rest = fma(power, _LN2_F32 - math.log(2), fma(power, -_LN2_F32, x))  # what rounding the power lost
    return exp2(power) * select(abs(x) < 128.0, 1.0 + rest, 1.0)


def log(x: Value) -> Value:
    """To a few roundoffs, for any x. lg2 bounds only its absolute error, which is too much near 1.

    With x = m 2^e and m between sqrt(1/2) and sqrt(2), it is e ln 2 + 2 atanh((m - 1) / (m + 1)).
    """
    dtype = x.dtype
    integer = I32 if dtype is F32 else I64
    fraction_bits = _FRACTION_BITS[dtype]
    is_subnormal = x < dtype.smallest_normal
    bits = select(is_subnormal, x * 2.0**fraction_bits, x).bitcast(integer)
    shift = bits - constant(x.code, math.sqrt(0.5), dtype).bitcast(integer) >> fraction_bits
    m = (bits - (shift << fraction_bits)).bitcast(dtype)
    exponent = select(is_subnormal, shift - fraction_bits, shift).to(dtype)

    ratio = (m - 1.0) * reciprocal(m + 1.0)
    series = constant(x.code, 2 / (2 * _ATANH_TERMS[dtype] - 1), dtype)
    for term in reversed(range(_ATANH_TERMS[dtype] - 1)):
        series = fma(series, ratio * ratio, 2 / (2 * term + 1))
    result = fma(exponent, math.log(2), ratio * series)
    special = select(x < 0, math.nan, select(x == 0, -math.inf, x))
    return select((x > 0) & (x < math.inf), result, special)


def tanh(x: Value) -> Value:
    """To a few roundoffs. Near 0 the exponentials would cancel, so Lambert's continued fraction is used there."""
    falling = exp_nonpositive(abs(x) * -2.0)
    far = (1.0 - falling) * reciprocal(1.0 + falling)
    *odd_numbers, last = range(1, 2 * _TANH_LEVELS[x.dtype], 2)
    denominator = fma(x * x, 1 / last, float(odd_numbers.pop()))
    for odd in reversed(odd_numbers):
        denominator = fma(x * x, reciprocal(denominator), float(odd))
    return select(abs(x) < _TANH_SERIES_BELOW, x * reciprocal(denominator), select(x < 0, -far, far))
