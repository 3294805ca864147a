"""The attention function."""

from typing import Any, Literal, overload

from gpukit.api.annotations import Alignment, ArrayT, Backend
from gpukit.library.routing import call_op


@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
    causal_align: Alignment = "bottom-right",
    window: int | None = None,
    kv_len: Any = None,
    return_lse: Literal[False] = False,
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
    causal_align: Alignment = "bottom-right",
    window: int | None = None,
    kv_len: Any = None,
    return_lse: Literal[True],
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
    causal_align: Alignment = "bottom-right",
    window: int | None = None,
    kv_len: Any = None,
    return_lse: bool,
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
    causal_align: Alignment = "bottom-right",
    window: int | None = None,
    kv_len: Any = None,
    return_lse: bool = False,
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """`softmax(scale * q k^T) v`. All are [batch, heads, seq, dim], and k's and v's heads divide q's.

    `scale` defaults to 1/sqrt(dim). `mask` broadcasts to [batch, heads, seq, seq_kv], and is true where a key takes
    part. `kv_len` is the number of keys in use: an integer, or a list or array with one for each sequence. With
    `causal`, query i sees key j when j <= i + keys - queries, and `window` keeps the newest of those. A query that
    sees nothing gives zeros. With `return_lse`, the result is a pair: the output and each query's log-sum-exp.
    """
    arrays = {"q": q, "k": k, "v": v, "mask": mask, "kv_len": kv_len, "out": out}
    options = {
        "scale": scale,
        "causal": causal,
        "causal_align": causal_align,
        "window": window,
        "return_lse": return_lse,
    }
    results: list[ArrayT] = call_op("attention", arrays, options, backend, variant, arch)
    return (results[0], results[1]) if len(results) > 1 else results[0]
