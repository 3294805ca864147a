"""The functions that contract: matmul, contract, einsum and conv2d."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

from gpukit.api.annotations import Activation, ArrayT, Backend, Boundary, Precision
from gpukit.errors import InputError
from gpukit.library.einsum import EINSUM, OPERAND_NAMES
from gpukit.library.routing import call_op
from gpukit.library.work import frozen

_NO_BETA = float("0")  # an object of its own, which tells the default from a caller's 0.0


def matmul(
    a: ArrayT,
    b: ArrayT,
    *,
    c: Any = None,
    alpha: float = 1.0,
    beta: float = _NO_BETA,
    trans_a: bool = False,
    trans_b: bool = False,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    activation: Activation | None = None,
    out_dtype: Any = None,
    precision: Precision = "full",
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT:
    """`activation(alpha * a @ b + beta * c + bias)`, with batches that broadcast as in `numpy.matmul`.

    c is needed when beta is not 0, and never read otherwise. `out` may be c itself. `bias` is a vector along the
    result's last axis. f16 and bf16 accumulate in f32, and f32 uses the tensor cores only with `precision="tf32"`.

    `scale_a` and `scale_b` are f32 arrays that multiply a and b, as for fp8 and int8. Their shapes say what shares a
    scale: everything, a row of a or a column of b, or a block of 1 x 128 or 128 x 128.
    """
    if c is not None and beta is _NO_BETA:
        warnings.warn("c is not read, since beta defaults to 0; pass beta=1 to add it", stacklevel=2)
    arrays = {"a": a, "b": b, "c": c, "bias": bias, "scale_a": scale_a, "scale_b": scale_b, "out": out}
    options = {
        "alpha": alpha,
        "beta": beta,
        "trans_a": trans_a,
        "trans_b": trans_b,
        "activation": activation,
        "out_dtype": out_dtype,
        "precision": precision,
    }
    results: list[ArrayT] = call_op("matmul", arrays, options, backend, variant, arch)
    return results[0]


@overload
def contract(
    spec: str,
    a: ArrayT,
    b: ArrayT,
    *,
    c: Any = None,
    sizes: Mapping[str, int] | None = None,
    semiring: str = "sum-prod",
    boundary: Boundary = "skip",
    accumulate: bool = False,
    return_indices: Literal[False] = False,
    out_dtype: Any = None,
    precision: Precision = "full",
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT: ...
@overload
def contract(
    spec: str,
    a: ArrayT,
    b: ArrayT,
    *,
    c: Any = None,
    sizes: Mapping[str, int] | None = None,
    semiring: str = "sum-prod",
    boundary: Boundary = "skip",
    accumulate: bool = False,
    return_indices: Literal[True],
    out_dtype: Any = None,
    precision: Precision = "full",
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> tuple[ArrayT, ArrayT]: ...
@overload
def contract(
    spec: str,
    a: ArrayT,
    b: ArrayT,
    *,
    c: Any = None,
    sizes: Mapping[str, int] | None = None,
    semiring: str = "sum-prod",
    boundary: Boundary = "skip",
    accumulate: bool = False,
    return_indices: bool,
    out_dtype: Any = None,
    precision: Precision = "full",
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
def contract(
    spec: str,
    a: ArrayT,
    b: ArrayT,
    *,
    c: Any = None,
    sizes: Mapping[str, int] | None = None,
    semiring: str = "sum-prod",
    boundary: Boundary = "skip",
    accumulate: bool = False,
    return_indices: bool = False,
    out_dtype: Any = None,
    precision: Precision = "full",
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """A contraction of a and b under any semiring, from an einsum or from such as `y[i] = a[i+r] * b[r]`.

    `sizes` has the axes that no shape gives. c, if given, is merged in by the semiring's addition, and `out` may be c
    itself; `accumulate` with no c merges into `out`. With `return_indices`, the result is a pair: the values and the
    position of each winning term.
    """
    if accumulate and c is None:
        if out is None:
            raise InputError("accumulate needs c or out")
        c = out
    arrays = {"a": a, "b": b, "c": c, "out": out}
    options = {
        "spec": spec,
        "sizes": frozen(sizes) if type(sizes) is dict else sizes,
        "semiring": semiring,
        "boundary": boundary,
        "return_indices": return_indices,
        "out_dtype": out_dtype,
        "precision": precision,
    }
    results: list[ArrayT] = call_op("contract", arrays, options, backend, variant, arch)
    return (results[0], results[1]) if len(results) > 1 else results[0]


def einsum(
    spec: str,
    *operands: ArrayT,
    semiring: str = "sum-prod",
    out_dtype: Any = None,
    precision: Precision = "full",
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT:
    """`numpy.einsum` of one operand or many, under any semiring. The result is always a copy, and never a view.

    Operands are contracted two at a time, in an order chosen from their shapes. Results on the way are rounded to a
    type that holds every operand's and the result's, so `out_dtype="f32"` keeps those of 16-bit operands in f32.
    """
    if not isinstance(spec, str):
        raise InputError(f"einsum's spec comes first, and must be a string, not {type(spec).__name__}")
    arrays: dict[str, Any] = dict(zip(OPERAND_NAMES, operands, strict=False))  # the request refuses too many
    arrays["out"] = out
    options = {
        "spec": spec,
        "operands": len(operands),
        "semiring": semiring,
        "out_dtype": out_dtype,
        "precision": precision,
    }
    results: list[ArrayT] = call_op(EINSUM, arrays, options, backend, variant, arch)
    return results[0]


def conv2d(
    x: ArrayT,
    w: ArrayT,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Literal["same", "valid"] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    semiring: str = "sum-prod",
    bias: Any = None,
    activation: Activation | None = None,
    out_dtype: Any = None,
    precision: Precision = "full",
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT:
    """Convolution with no flip: x is [N, H, W, C], w is [R, S, C / groups, K], and the result is [N, P, Q, K].

    `stride`, `padding` and `dilation` are one number, or one each for H and W. `padding` may also be "same", or
    (left, right, top, bottom) as in `torch.nn.functional.pad`. `bias` has K elements, and comes before `activation`.
    """
    arrays = {"x": x, "w": w, "bias": bias, "out": out}
    options = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "semiring": semiring,
        "activation": activation,
        "out_dtype": out_dtype,
        "precision": precision,
    }
    results: list[ArrayT] = call_op("conv2d", arrays, options, backend, variant, arch)
    return results[0]
