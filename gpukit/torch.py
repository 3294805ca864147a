"""PyTorch's own attention function, on gpukit's kernels. Importing this also registers `torch.ops.gpukit`."""

import math
from typing import Any

import torch
from torch import Tensor

import gpukit.library.pytorch.dispatch  # noqa: F401 - an exported program needs the ops before any function is called
from gpukit.api.attention import attention
from gpukit.errors import InputError, UnsupportedError
from gpukit.library.pytorch.autocast import autocast
from gpukit.ops.problem import check_broadcasts

__all__ = ["scaled_dot_product_attention"]

_ALIGNMENTS = {"UPPER_LEFT": "top-left", "LOWER_RIGHT": "bottom-right"}  # by torch.nn.attention.bias.CausalVariant


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, without dropout.

    The operands are [..., seq, dim], and their leading axes broadcast. With `enable_gqa`, key's and value's heads, on
    axis -3, need only divide query's. A bool mask is true where a key takes part, and a float one is added.
    With `is_causal`, query i sees key j when j <= i.
    """
    if dropout_p:
        raise UnsupportedError(f"dropout_p is {dropout_p}, and gpukit's attention has no dropout; pass 0")
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        kinds = ", ".join(type(each).__name__ for each in (query, key, value))
        raise InputError(f"query, key and value must be tensors, not {kinds}")
    options: dict[str, Any] = {"causal": True, "causal_align": "top-left"} if is_causal else {}
    if attn_mask is not None:
        options |= _mask_options(attn_mask, is_causal)
    query, key, value = autocast(query, key, value)
    if query.is_nested or key.is_nested or value.is_nested:
        return _jagged(query, key, value, enable_gqa, scale=scale, **options)
    if _needs_no_broadcasting(query.shape, key.shape, value.shape, enable_gqa):
        return attention(query, key, value, scale=scale, **options)
    return _broadcast(query, key, value, enable_gqa, scale=scale, **options)


def _mask_options(mask: Tensor, is_causal: bool) -> dict[str, Any]:
    if not isinstance(mask, Tensor):
        raise InputError(f"attn_mask must be a tensor, not {type(mask).__name__}")
    if hasattr(mask, "variant"):  # a CausalBias, which has no elements
        if is_causal:
            raise InputError("attn_mask is a CausalBias, which cannot go with is_causal")
        return {"causal": True, "causal_align": _ALIGNMENTS[mask.variant.name]}
    if mask.dtype is torch.bool:
        return {"mask": mask}
    if not mask.is_floating_point():
        raise InputError(f"attn_mask is {mask.dtype}, and must be bool, or a float type to be added")
    return {"bias": mask}


def _needs_no_broadcasting(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    return len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, **options: Any) -> Tensor:
    """Axis -3 stands for the heads, and those before it are merged into the batch."""
    shapes = [list(each.shape) for each in (query, key, value)]
    ranks = [len(shape) for shape in shapes]
    if min(ranks) < 2:
        raise InputError(f"query, key and value need at least 2 axes, and have shapes {shapes}")
    query, key, value = (_with_rank(each, max(*ranks, 4)) for each in (query, key, value))
    if enable_gqa:
        key, value = _with_common_heads(key, value)
    leading = _common_shape([each.shape[: -3 if enable_gqa else -2] for each in (query, key, value)])
    if leading is None:
        advice = "" if enable_gqa else "; grouped heads need enable_gqa=True"
        raise InputError(f"query, key and value have shapes {shapes}, whose leading axes do not broadcast{advice}")
    *batch, heads = (*leading, query.shape[-3]) if enable_gqa else leading
    kv_heads = max(key.shape[-3], value.shape[-3]) if heads else 0  # one that all share is a group, and is read once

    def batched(tensor: Tensor, own_heads: int) -> Tensor:
        return tensor.expand(*batch, own_heads, -1, -1).flatten(0, -4)

    for name in ("mask", "bias"):
        if name in options:
            check_broadcasts("attn_mask", options[name].shape, (*batch, heads, query.shape[-2], key.shape[-2]))
            mask = _with_rank(options[name], query.ndim)
            options[name] = mask.flatten(0, -4) if mask.shape[:-3].numel() == 1 else batched(mask, -1)
    o = attention(batched(query, heads), batched(key, kv_heads), batched(value, kv_heads), **options)
    return o.view((*batch, *o.shape[1:])[-max(ranks) :])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)]


def _common_shape(shapes: list[torch.Size]) -> list[int] | None:
    """What shapes of one rank broadcast to, if they do."""
    common = []
    for extents in zip(*shapes, strict=True):
        wide = [extent for extent in extents if extent != 1] or [1]
        if any(extent != wide[0] for extent in wide):
            return None
        common.append(wide[0])
    return common


def _with_common_heads(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch lets the two have groups of different sizes."""
    if key.shape[-3] == value.shape[-3] or min(key.shape[-3], value.shape[-3]) <= 1:
        return key, value
    heads = math.lcm(key.shape[-3], value.shape[-3])
    return key.repeat_interleave(heads // key.shape[-3], -3), value.repeat_interleave(heads // value.shape[-3], -3)


def _jagged(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, **options: Any) -> Tensor:
    """A jagged tensor holds a packed batch, and its offsets."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        is_jagged = tensor.layout is torch.jagged and tensor.ndim == 4 and tensor._ragged_idx == 2
        if not is_jagged or tensor.lengths() is not None:
            raise InputError(f"with nested tensors, {name} must be [batch, heads, jagged seq, dim], with no holes")
    if key.shape[2] != value.shape[2]:
        raise InputError("key and value must be nested with the same tensor of offsets")
    if "mask" in options or "bias" in options:
        raise InputError("attn_mask cannot go with nested tensors")
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise InputError(f"query has {query.shape[1]} heads and key has {key.shape[1]}, which needs enable_gqa=True")
    q, k, v = (each.transpose(1, 2).values() for each in (query, key, value))
    o = attention(q, k, v, cu_seqlens_q=query.offsets(), cu_seqlens_kv=key.offsets(), **options)
    return torch.nested.nested_tensor_from_jagged(o, query.offsets()).transpose(1, 2)
