"""After this is imported, a Hugging Face model takes `attn_implementation="gpukit"`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from gpukit.api.attention import attention
from gpukit.errors import UnsupportedError
from gpukit.library.pytorch.autocast import autocast
from gpukit.library.pytorch.lazy_mask import LazyMask, lazy_mask

__all__: list[str] = []


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What `AttentionInterface` calls. It takes [batch, heads, seq, dim], and gives [batch, seq, heads, dim].

    `s_aux` has a sink for each head, and `sinks` one for each query. The window is in the mask, as for eager attention.
    """
    _check_supported(dropout, attention_mask, others)
    query, key, value = autocast(query, key, value)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if attention_mask is None:
        options |= _unmasked(getattr(module, "is_causal", False) if is_causal is None else is_causal, query)
    elif isinstance(attention_mask, LazyMask):
        options |= attention_mask.options(may_pack=position_bias is None and sinks is None)
    else:
        options["bias" if attention_mask.is_floating_point() else "mask"] = attention_mask
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias

    if "cu_seqlens_q" in options:
        q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
        return attention(q, k, v, **options).unflatten(0, (query.shape[0], -1)), None
    if query.shape[0] != key.shape[0]:  # learned queries, which the batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    if sinks is not None:
        o, lse = attention(query, key, value, return_lse=True, **options)
        o = (o * torch.sigmoid(lse[..., None] - sinks)).to(o.dtype)  # the share of the weight that the sink leaves
    elif torch.is_grad_enabled() or query.shape[2] == 1:
        o = attention(query, key, value, **options)
    else:  # written in the order that the model wants, which saves a copy
        batch, heads, queries, _ = query.shape
        o = query.new_empty(batch, queries, heads, value.shape[-1]).transpose(1, 2)
        attention(query, key, value, out=o, **options)
    return o.transpose(1, 2).contiguous(), None


def _check_supported(dropout: float, mask: LazyMask | Tensor | None, others: dict[str, Any]) -> None:
    if dropout:
        remedy = "set it to 0 in the model's config, or call model.eval()"
        raise UnsupportedError(f"the attention dropout is {dropout}, and gpukit's attention has no dropout; {remedy}")
    if others.get("output_attentions"):
        raise UnsupportedError('output_attentions needs attn_implementation="eager", since gpukit stores no weights')
    if others.get("block_indices") is not None:
        raise UnsupportedError("this model chooses its keys by block_indices, which gpukit's attention does not take")


def _unmasked(is_causal: bool, query: Tensor) -> dict[str, Any]:
    """What no mask means to transformers' other implementations: a single query sees every key."""
    return {"causal": True, "causal_align": "top-left"} if is_causal and query.shape[2] > 1 else {}


AttentionInterface.register("gpukit", _attend)
AttentionMaskInterface.register("gpukit", lazy_mask)
