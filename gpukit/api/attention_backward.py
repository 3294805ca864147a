"""The function for attention's backward pass."""

from typing import Any

from gpukit.api.annotations import Alignment, ArrayT, Backend
from gpukit.library.routing import call_op


def attention_backward(
    do: ArrayT,
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    o: ArrayT,
    lse: ArrayT,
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
    dlse: Any = None,
    deterministic: bool = False,
    return_dbias: bool = False,
    return_dsinks: bool = False,
    backend: Backend = "auto",
    variant: str | None = None,
    arch: str | None = None,
) -> tuple[ArrayT, ...]:
    """The gradients `(dq, dk, dv)` of `attention`, and then dbias and dsinks if they are asked for.

    `o` and `lse` are what `attention` returned for the same inputs and options. `do` and `dlse` are their gradients.
    Each result has its input's shape and type, except that dsinks has an element for every head. With `deterministic`,
    the results repeat bit for bit.
    """
    arrays = {"do": do, "q": q, "k": k, "v": v, "o": o, "lse": lse, "dlse": dlse}
    arrays |= {"mask": mask, "bias": bias, "alibi": alibi, "sinks": sinks}
    arrays |= {"kv_len": kv_len, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_kv": cu_seqlens_kv}
    options = {
        "scale": scale,
        "softcap": softcap,
        "causal": causal,
        "causal_align": causal_align,
        "window": window,
        "deterministic": deterministic,
        "return_dbias": return_dbias,
        "return_dsinks": return_dsinks,
    }
    return tuple(call_op("attention-backward", arrays, options, backend, variant, arch))
