"""A contraction in plain NumPy, by gathering each operand over the grid of all the axes."""

import math
from typing import Any

import numpy as np

from gpukit.dtypes import I32, Array, DType
from gpukit.ops.contract.contraction import Contraction
from gpukit.ops.contract.index import Index
from gpukit.ops.contract.semirings import INTEGER_FINITE_LIMIT, INTEGER_INFINITY, SUM_PROD
from gpukit.ops.problem import Arrays, Reference

_TERMS_AT_ONCE = 2**22
_TF32_ROUNDOFF = 2.0**-11


def _values(index: Index, grid: dict[str, Array]) -> Any:
    linear = index.constant + sum(factor * grid[axis] for axis, factor in index.terms)
    return linear + sum(factor * (_values(top, grid) // divisor) for factor, top, divisor in index.floors)


def _numbers(contraction: Contraction, array: Array) -> Array:
    if contraction.semiring.is_logical:
        return np.asarray(array != 0, np.int64)
    if contraction.working.is_float:
        return np.asarray(array, np.float64)
    wide = np.asarray(array, np.int64)
    return np.clip(wide, -INTEGER_INFINITY, INTEGER_INFINITY) if contraction.semiring.has_stand_in else wide


def _gathered(contraction: Contraction, name: str, array: Array, grid: dict[str, Array]) -> Array:
    """With a dimension for every axis, of size 1 where the operand does not depend on it."""
    ones = np.zeros((1,) * len(grid), np.int64)
    wanted = [ones + _values(index, grid) for index in contraction.loops.indices[name]]
    zero = contraction.semiring.zero_of(contraction.working)
    if not array.size:
        return ones + zero
    nearest = [np.clip(at, 0, size - 1) for at, size in zip(wanted, array.shape, strict=True)]
    values = _numbers(contraction, array[tuple(nearest)]) + ones
    for at, inside in zip(wanted, nearest, strict=True):
        if not contraction.clamp and (at != inside).any():
            values = np.where(at == inside, values, zero)
    return values


def _products(a: Array, b: Array, shape: tuple[int, ...], outputs: int) -> Array:
    """The sum of products, by BLAS."""
    kept = [[axis for axis, size in enumerate(x.shape) if size != 1] for x in (a, b)]
    used = {*kept[0], *kept[1]}
    result = np.einsum(a.squeeze(), kept[0], b.squeeze(), kept[1], sorted(used & {*range(outputs)}), optimize=True)
    repeats = math.prod(size for axis, size in enumerate(shape) if axis >= outputs and axis not in used)
    return np.reshape(result * repeats, [size if axis in used else 1 for axis, size in enumerate(shape[:outputs])])


def reference(contraction: Contraction, inputs: Arrays, part: tuple[slice, ...], out: DType) -> dict[str, Reference]:
    """`part` cuts the output's leading axes. `inputs["c"]`, if any, has the output's shape."""
    loops, semiring, working = contraction.loops, contraction.semiring, contraction.working
    ranges = [np.arange(extent) for extent in loops.output_shape]
    ranges[: len(part)] = [axis[piece] for axis, piece in zip(ranges, part, strict=False)]
    shape, (first, *others) = tuple(map(len, ranges)), [loops.extents[axis] for axis in loops.contracted] or [1]
    total = _numbers(contraction, np.zeros(shape)) + semiring.zero_of(working)
    magnitude, winner, stride = np.zeros(shape), np.full(shape, -1), math.prod(others)
    if "c" in inputs:
        merged = _numbers(contraction, inputs["c"][part])
        merged = merged.astype(working.numpy) if semiring.beats else merged  # as each term is
        total = semiring.numpy_plus(total, merged if contraction.alpha is None else contraction.beta * merged)
        magnitude = np.abs(np.where(total == semiring.zero, 0, total))

    reuse = math.isqrt(math.prod(shape)) if semiring is SUM_PROD else 1  # which never holds all its terms
    step = max(1, _TERMS_AT_ONCE * reuse // max(math.prod(shape) * stride, 1))
    for start in range(0, first if stride else 0, step):
        all_ranges = [*ranges, np.arange(start, min(start + step, first)), *map(np.arange, others)]
        whole, names = tuple(map(len, all_ranges)), [*loops.output, *(loops.contracted or [""])]
        grid = dict(zip(names, np.ix_(*all_ranges), strict=True))
        a, b = (_gathered(contraction, name, inputs[name], grid) for name in loops.indices)
        if semiring is SUM_PROD:
            scale = 1 if contraction.alpha is None else contraction.alpha
            total = total + scale * _products(a, b, whole, len(shape))
            magnitude = magnitude + abs(scale) * _products(np.abs(a), np.abs(b), whole, len(shape))
            continue
        terms = np.broadcast_to(semiring.numpy_times(a, b), whole).reshape(*shape, -1)
        if semiring.beats:
            terms = terms.astype(working.numpy)  # where the kernel ties, so must this
        best = semiring.numpy_plus.reduce(terms, axis=-1)
        before, total = total, semiring.numpy_plus(total, best)
        if semiring.plus is None:  # +inf outweighs NaN
            total = np.where(np.isposinf(before) | np.isposinf(terms).any(axis=-1), np.inf, total)
        position = start * stride + np.argmax(terms == np.expand_dims(best, -1), axis=-1)
        winner = np.where(total != before, position, winner)
    return _finished(contraction, np.asarray(total), np.asarray(magnitude), winner, first * stride, out)


def _finished(
    contraction: Contraction, total: Array, magnitude: Array, winner: Array, terms: int, out: DType
) -> dict[str, Reference]:
    semiring, working = contraction.semiring, contraction.working
    if working.is_float and semiring is SUM_PROD:
        relative = (terms + 4) * working.roundoff * (2 if working.size == 8 else 1)  # in f64 the reference errs too
        relative += 2.001 * _TF32_ROUNDOFF * contraction.tf32
        return {"y": Reference(total, relative * magnitude + terms * working.smallest_normal)}
    if semiring.plus is None:
        spread = 4 * np.abs(total) + 4 * terms + 64  # each term's own rounding, and the sum's
        return {"y": Reference(total, working.roundoff * spread)}
    if working is I32 and semiring.has_stand_in:
        infinite = total * np.sign(semiring.zero) >= INTEGER_FINITE_LIMIT
        total, winner = np.where(infinite, semiring.zero_of(working), total), np.where(infinite, -1, winner)
    exact = np.asarray(total + 0).astype(working.numpy).astype(out.numpy)
    return {"y": Reference(exact), "indices": Reference(winner.astype(np.int32))}
