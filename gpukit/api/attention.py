"""The attention function."""

from typing import Any, Literal, TypedDict, Unpack, overload

from gpukit.api.annotations import Alignment, ArrayT, Backend
from gpukit.library.routing import call_op


class _Keywords(TypedDict, total=False):
    """Those that have no bearing on the result's type."""

    scale: float | None
    softcap: float | None
    bias: Any
    alibi: Any
    sinks: Any
    mask: Any
    causal: bool
    causal_align: Alignment
    window: int | None
    kv_len: Any
    cu_seqlens_q: Any
    cu_seqlens_kv: Any
    page_table: Any
    backend: Backend
    variant: str | None
    arch: str | None


@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    return_lse: Literal[False] = False,
    out: ArrayT | None = None,
    **keywords: Unpack[_Keywords],
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    return_lse: Literal[True],
    out: ArrayT | None = None,
    **keywords: Unpack[_Keywords],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    q: ArrayT, k: ArrayT, v: ArrayT, *, return_lse: bool, out: ArrayT | None = None, **keywords: Unpack[_Keywords]
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Any = None,
    alibi: Any = None,
    sinks: Any = None,
    mask: Any = None,
    causal: bool = False,
    causal_align: Alignment = "bottom-right",
    window: int | None = None,
    kv_len: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_kv: Any = None,
    page_table: Any = None,
    return_lse: bool = False,
    out: ArrayT | None = None,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """`softmax(scale * q k^T) v`. All are [batch, heads, seq, dim]. k's heads divide q's, and v may have its own dim.

    The scores are scaled, by 1/sqrt(dim) unless `scale` is given, and then pass through these in turn:

        softcap   `softcap * tanh(score / softcap)`
        bias      a float array that broadcasts to [batch, heads, seq, seq_kv], and is added
        alibi     a slope for each head, or [batch, heads]; slope times the key's distance from the query is subtracted
        mask      broadcasts as the bias does, and is true where a key takes part
        sinks     a logit for each head, which joins the softmax's denominator only

    `kv_len` is the number of keys in use: an integer, or a list or array with one for each sequence. Query i stands at
    key i + keys - queries. `causal` hides the keys after that one, and `window` those that are `window` or more away.
    A query that sees nothing gives zeros. With `return_lse`, the result is a pair: the output and each query's
    log-sum-exp.

    With `cu_seqlens_q` and `cu_seqlens_kv`, which hold 0 and then each sequence's end, the operands are packed as
    [total, heads, dim]. With `page_table` [batch, pages] and `kv_len`, k and v are pools of
    [pages, kv_heads, page_size, dim], and q may be packed or not.
    """
    arrays = {
        "q": q,
        "k": k,
        "v": v,
        "mask": mask,
        "kv_len": kv_len,
        "bias": bias,
        "alibi": alibi,
        "sinks": sinks,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_kv": cu_seqlens_kv,
        "page_table": page_table,
        "out": out,
    }
    options = {
        "scale": scale,
        "softcap": softcap,
        "causal": causal,
        "causal_align": causal_align,
        "window": window,
        "return_lse": return_lse,
    }
    results: list[ArrayT] = call_op("attention", arrays, options, backend, variant, arch)
    return (results[0], results[1]) if len(results) > 1 else results[0]
