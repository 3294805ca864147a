"""The functions that only move or scale each element: transposes, GER and softmax."""

from collections.abc import Sequence
from typing import Any, Literal

from gpukit.api.annotations import Alignment, ArrayT, Backend
from gpukit.library.routing import call_op


def transpose(
    x: ArrayT,
    *,
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT:
    """A copy of x with its last two axes swapped, bit for bit."""
    op = "batched-transpose" if getattr(x, "ndim", 2) > 2 else "transpose"
    results: list[ArrayT] = call_op(op, {"x": x, "out": out}, {}, backend, variant, arch)
    return results[0]


def permute(
    x: ArrayT,
    axes: Sequence[int],
    *,
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT:
    """A copy of `numpy.transpose(x, axes)`, bit for bit."""
    results: list[ArrayT] = call_op("permute", {"x": x, "out": out}, {"axes": axes}, backend, variant, arch)
    return results[0]


def ger(
    alpha: float,
    x: Any,
    y: Any,
    a: ArrayT,
    *,
    m: int | None = None,
    n: int | None = None,
    incx: int = 1,
    incy: int = 1,
    lda: int | None = None,
    order: Literal["row", "col"] = "row",
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT:
    """`a += alpha * outer(x, y)`, in place. Returns a.

    The options are those of BLAS: m and n select a's leading block, the increments step through x and y, and
    `lda` and `order` lay out an a of one axis.
    """
    options = {"alpha": alpha, "m": m, "n": n, "incx": incx, "incy": incy, "lda": lda, "order": order}
    results: list[ArrayT] = call_op("ger", {"a": a, "x": x, "y": y}, options, backend, variant, arch)
    return results[0]


def softmax(
    x: ArrayT,
    *,
    scale: float = 1.0,
    mask: Any = None,
    causal: bool = False,
    causal_align: Alignment = "bottom-right",
    out_dtype: Any = None,
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT:
    """`softmax(scale * x)` along the last axis.

    `mask` is bool or integer, broadcasts, and is true where a value takes part. With `causal`, row i of the last two
    axes sees column j when j <= i + cols - rows. A row with nothing left gives zeros.
    """
    options = {"scale": scale, "causal": causal, "causal_align": causal_align, "out_dtype": out_dtype}
    results: list[ArrayT] = call_op("softmax", {"x": x, "mask": mask, "out": out}, options, backend, variant, arch)
    return results[0]
