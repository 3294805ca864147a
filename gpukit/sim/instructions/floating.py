"""Floating-point arithmetic

Approximate instructions return a value within a few ulps of the exact one, and not the bits that a GPU
gives. A NaN result is some NaN.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.batch import Step
from gpukit.sim.engine.registers import NUMPY
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.sim.units import rounding

HALVES = "f16 f16x2 bf16 bf16x2"
_MODES = " ".join(rounding.MODES)
_Function = Callable[..., Array]


class _FloatOperation(NamedTuple):
    """The ways to compute one operation. Which is used depends on the type and the rounding mode."""

    arity: int
    nearest: _Function  # in the operands' own type, rounded to nearest
    in_f64: _Function  # for narrower types, such that one more rounding gives the right answer
    residual: Callable[..., Fraction]  # of an f64 result and the operands; it has the sign of the result's error


_ARITHMETIC = {
    "add": _FloatOperation(2, np.add, rounding.sum_to_odd, lambda r, a, b: a + b - r),
    "sub": _FloatOperation(2, np.subtract, lambda a, b: rounding.sum_to_odd(a, -b), lambda r, a, b: a - b - r),
    "mul": _FloatOperation(2, np.multiply, np.multiply, lambda r, a, b: a * b - r),
    "div": _FloatOperation(2, np.divide, np.divide, lambda r, a, b: a / b - r),
    "rcp": _FloatOperation(1, np.reciprocal, np.reciprocal, lambda r, a: 1 / a - r),
    "sqrt": _FloatOperation(1, np.sqrt, np.sqrt, lambda r, a: a - r * r),
    "fma": _FloatOperation(
        3,
        lambda a, b, c: (rounding.fma32 if a.itemsize == 4 else rounding.fma64)(a, b, c),
        lambda a, b, c: rounding.sum_to_odd(a * b, c),
        lambda r, a, b, c: a * b + c - r,
    ),
}
_APPROXIMATE: dict[str, _Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a.astype(np.float64)),
}
_CLASSES: dict[str, _Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & (rounding.flush(a) == a),  # the ISA counts zero as normal
    "subnormal": lambda a: np.isfinite(a) & (rounding.flush(a) != a),
}
_RESULT_MODIFIERS = {"ftz": rounding.flush, "sat": rounding.saturate, "relu": rounding.rectify}


def _fast_quotient(a: Array, b: Array) -> Array:
    """`div.approx` multiplies by a reciprocal, which is zero for the largest divisors."""
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(np.float32(0), b), a / b)


def _on_upper_word(function: _Function) -> _Function:
    """The `.approx.ftz.f64` instructions read and write only the upper 32 bits."""

    def upper(values: Array) -> Array:
        return (values.view(np.uint64) & 0xFFFF_FFFF_0000_0000).view(np.float64)

    return lambda *operands: upper(function(*map(upper, operands)))


def _with_modifiers(ins: Decoder, function: _Function, arity: int) -> Step:
    """The step of `function`, with the instruction's `.ftz`, `.sat` and `.relu` around it."""
    afterwards = [change for name, change in _RESULT_MODIFIERS.items() if ins.has(name)]
    flushes = ins.has("ftz")

    def modified(*operands: Array) -> Array:
        result = function(*(map(rounding.flush, operands) if flushes else operands))
        for change in afterwards:
            result = change(result)
        return result

    return ins.elementwise(modified if afterwards else function, arity)


@form("fma", HALVES, "rn ftz sat relu")
@form("add sub mul", HALVES, "rn ftz sat")
@form("div rcp sqrt", "f32 f64", f"{_MODES} approx full ftz")
@form("add sub mul fma mad", "f32 f64", f"{_MODES} ftz sat")
def arithmetic(ins: Decoder) -> Step:
    name = "fma" if ins.name == "mad" else ins.name
    arity, nearest, in_f64, residual = _ARITHMETIC[name]
    mode = ins.choice(rounding.MODES, "rn")
    dtype = NUMPY[ins.type.removesuffix("x2")]

    def directed(*operands: Array) -> Array:
        if dtype.itemsize == 8:
            return rounding.direct64(nearest(*operands), operands, residual, mode)
        return rounding.narrow(in_f64(*(operand.astype(np.float64) for operand in operands)), dtype, mode)

    def downward_sum(first: Array, *others: Array) -> Array:
        """With `.rm`, a sum of exactly zero is -0 unless both terms are +0.
        Negating the terms, rounding to nearest and negating again gives that sign."""
        result = directed(first, *others)
        mirrored = -nearest(-first, *others[:-1], -others[-1])
        return np.where((result == 0) & (mirrored == 0), mirrored, result)

    if ins.has("approx") and name == "div":
        return _with_modifiers(ins, _fast_quotient, 2)
    if ins.has("approx") and ins.type == "f64":
        return _with_modifiers(ins, _on_upper_word(nearest), arity)
    if mode == "rm" and name in ("add", "sub", "fma"):
        return _with_modifiers(ins, downward_sum, arity)
    return _with_modifiers(ins, nearest if mode == "rn" and dtype.itemsize > 2 else directed, arity)


@form("rsqrt", "f32 f64", "approx ftz")
@form("ex2 tanh", HALVES, "approx ftz")
@form("ex2 lg2 sin cos tanh", "f32", "approx ftz")
def approximate(ins: Decoder) -> Step:
    function = _APPROXIMATE[ins.name]
    if ins.type == "f64" and ins.has("ftz"):
        function = _on_upper_word(function)

    def evaluate(a: Array) -> Array:
        wide = a.astype(np.float32) if a.itemsize == 2 else a
        return function(wide).astype(a.dtype, copy=False)

    return _with_modifiers(ins, evaluate, 1)


@form("abs neg", f"f32 f64 {HALVES}", "ftz")
def sign(ins: Decoder) -> Step:
    return _with_modifiers(ins, np.abs if ins.name == "abs" else np.negative, 1)


@form("copysign", "f32 f64")
def copy_sign(ins: Decoder) -> Step:
    return ins.elementwise(lambda sign_from, magnitude: np.copysign(magnitude, sign_from), 2)


def min_or_max(a: Array, b: Array, largest: bool, keep_nan: bool = False) -> Array:
    """PTX's min and max: +0 is above -0, and a number is chosen over a NaN, unless `keep_nan`."""
    result: Array = (np.maximum if largest else np.minimum)(a, b)
    if np.isnan(result).any():
        result = result if keep_nan else (np.fmax if largest else np.fmin)(a, b)
        result = np.where(np.isnan(result), rounding.canonical_nan(a.dtype), result)
    if (result == 0).any():
        raw = f"u{a.itemsize}"
        signed = (np.bitwise_and if largest else np.bitwise_or)(a.view(raw), b.view(raw))
        result = np.where(a == b, signed.view(a.dtype), result)
    return result


@form("min max", f"f32 f64 {HALVES}", "ftz NaN xorsign abs")
def minimum_maximum(ins: Decoder) -> Step:
    pairwise = functools.partial(min_or_max, largest=ins.name == "max", keep_nan=ins.has("NaN"))
    magnitudes = ins.has("abs")
    xor_sign = ins.has("xorsign")

    def choose(*operands: Array) -> Array:
        result = functools.reduce(pairwise, map(np.abs, operands) if magnitudes else operands)
        if xor_sign:
            return np.where((np.signbit(operands[0]) ^ np.signbit(operands[1])) & ~np.isnan(result), -result, result)
        return result

    return _with_modifiers(ins, choose, len(ins.operands(3, 4)) - 1)


@form("testp", "f32 f64", " ".join(_CLASSES))
def classify(ins: Decoder) -> Step:
    return ins.compute(_CLASSES[ins.choice(_CLASSES)], "pred", [ins.type])
