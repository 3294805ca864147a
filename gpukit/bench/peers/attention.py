"""Each back end of PyTorch's attention, its packed attention, and FlexAttention.

Masks are built, and pages gathered, before the timing starts.
"""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpukit.bench.peers.attention_mods import mask_mod, score_mod
from gpukit.bench.peers.libraries import TORCH, Peer, PeerCall, Tensors, compiled
from gpukit.errors import UnsupportedError
from gpukit.ops.attention.problem import Attention

_BACK_ENDS = {
    "flash": "FLASH_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "math": "MATH",
}
_ALIGN_EITHER_WAY = ("flash", "efficient")  # the others would build a bottom-right mask in every call
_NO_KERNEL = ("No available kernel", "No viable backend")  # PyTorch's words on a GPU, and on a CPU


def _mask_arguments(torch: Any, problem: Attention, tensors: Tensors, back_end: str) -> dict[str, Any]:
    """The arguments of scaled_dot_product_attention that hide keys, or add to scores.

    A mask tensor is the last resort, since the fastest back ends take none.
    """
    q = tensors["q"]
    batch, heads, seq, _ = q.shape
    keys = tensors["k"].shape[2]
    arrays = tensors.keys() & {"mask", "bias", "alibi", "kv_len"}
    if not (problem.causal or problem.window) and arrays in ({"mask"}, {"bias"}):
        return {"attn_mask": tensors[arrays.pop()]}
    if not (arrays or problem.window):
        if not problem.causal or (seq == 1 and problem.causal_align != "top-left"):
            return {}
        if seq == keys or problem.causal_align == "top-left":
            return {"is_causal": True}
        if seq < keys and back_end in _ALIGN_EITHER_WAY:
            return {"attn_mask": importlib.import_module("torch.nn.attention.bias").causal_lower_right(seq, keys)}
    entry, head, query, key = (torch.arange(count, device=q.device) for count in (batch, heads, seq, keys))
    place = entry[:, None, None, None], head[:, None, None], query[:, None], key
    visible = mask_mod(torch, problem, tensors)(*place)
    if not (problem.bias or problem.alibi):
        return {"attn_mask": visible}
    added = score_mod(torch, problem, tensors)(0, *place)
    return {"attn_mask": torch.where(visible, added, -torch.inf).to(q.dtype)}


def _gathered(problem: Attention, tensors: Tensors) -> Tensors:
    """The tensors, with each sequence's pages copied together. No peer is charged for the copy."""
    if not problem.page_size:
        return tensors
    if problem.packed:
        raise UnsupportedError("packed queries on pages are not compared")
    pages = {name: tensors[name][tensors["page_table"]] for name in "kv"}
    return {**tensors, **{name: own.transpose(1, 2).flatten(2, 3)[:, :, : problem.keys] for name, own in pages.items()}}


def _trimmed(problem: Attention, tensors: Tensors) -> Tensors:
    """The tensors, cut to the keys in use and without kv_len if the whole batch has one length."""
    lengths = set(problem.kv_len or [problem.keys])
    if len(lengths) != 1 or 0 in lengths:
        return tensors
    used = lengths.pop()
    key_axes = {"k": 2, "v": 2, "mask": 3, "bias": 3}
    kept = {name: tensor for name, tensor in tensors.items() if name != "kv_len"}
    return kept | {name: kept[name].narrow(axis, 0, used) for name, axis in key_axes.items() if name in kept}


def _batched(problem: Attention, tensors: Tensors) -> Tensors:
    """The tensors, with q, k and v as [batch, heads, seq, dim]. Packed sequences become one long one."""
    tensors = _gathered(problem, tensors)
    if problem.packed:
        return {**tensors, **{name: tensors[name].transpose(0, 1)[None] for name in "qkv"}}
    return _trimmed(problem, tensors)


def _decline(function: str, lacks: dict[str, Any]) -> None:
    for feature in filter(lacks.get, lacks):
        raise UnsupportedError(f"{function} has no {feature}")


@contextmanager
def _refusals(torch: Any) -> Iterator[None]:
    """Turns a back end's refusal into an UnsupportedError. `math` stores every score, so it may run out of memory."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        raise UnsupportedError("this back end needs more memory than the GPU has free") from error
    except RuntimeError as error:
        if str(error).startswith(_NO_KERNEL):
            raise UnsupportedError("this back end has no kernel for the case") from error
        raise


def _sdpa(torch: Any, problem: Attention, tensors: Tensors, back_end: str) -> PeerCall:
    lacks = {"log-sum-exp": problem.return_lse, "cap": problem.softcap, "sinks": problem.sinks}
    _decline("scaled_dot_product_attention", lacks | {"packed sequences": problem.packed})
    attention = importlib.import_module("torch.nn.attention")
    tensors = _batched(problem, tensors)
    q, k, v = (tensors[name] for name in "qkv")
    chosen = getattr(attention.SDPBackend, _BACK_ENDS[back_end])
    with _refusals(torch):
        options = _mask_arguments(torch, problem, tensors, back_end) | {"scale": problem.scale}

    def work() -> Tensors:
        with _refusals(torch), attention.sdpa_kernel(chosen):
            o = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options
            )
        return {"o": o}

    return work


def _varlen(torch: Any, problem: Attention, tensors: Tensors) -> PeerCall:
    """FlashAttention on packed sequences."""
    if not problem.packs_keys or problem.dtype.size != 2 or problem.v_dim != problem.head_dim:
        raise UnsupportedError("varlen_attn takes packed f16 or bf16 sequences of one head dim")
    others = {name: getattr(problem, name) for name in ("return_lse", "softcap", "alibi", "sinks", "kv_len")}
    _decline("varlen_attn", others | {"top-left alignment": problem.causal_align == "top-left"})
    attend = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    offsets = tensors["cu_seqlens_q"], tensors["cu_seqlens_kv"]
    arguments = *(tensors[name] for name in "qkv"), *offsets, *(int(own.diff().max()) for own in offsets)
    reach = (problem.window or 0) - 1  # keys on one side of the diagonal, or -1 for all
    options = {"window_size": (reach, 0 if problem.causal else reach), "enable_gqa": problem.group > 1}
    return lambda: {"o": attend(*arguments, scale=problem.scale, **options)}


def flex(torch: Any, problem: Attention, tensors: Tensors) -> PeerCall:
    module = importlib.import_module("torch.nn.attention.flex_attention")
    tensors = _batched(problem, tensors)
    q, k, v = (tensors[name] for name in "qkv")
    sinks = tensors["sinks"][:, None] if problem.sinks else None
    names = ["o", *["lse"] * problem.return_lse]
    with_lse = problem.return_lse or problem.sinks
    options = {"scale": problem.scale, "enable_gqa": q.shape[1] != k.shape[1], "return_lse": with_lse}
    if problem.softcap or problem.bias or problem.alibi:
        options["score_mod"] = score_mod(torch, problem, tensors)
    differs_by_entry = "mask" in tensors or "kv_len" in tensors
    if differs_by_entry or problem.causal or problem.window or problem.packed:
        batch = q.shape[0] if differs_by_entry else None
        sizes = (batch, None, q.shape[2], k.shape[2])  # None for the heads, which share the mask
        options["block_mask"] = module.create_block_mask(mask_mod(torch, problem, tensors), *sizes, device=q.device)
    attend = module.flex_attention
    packed = problem.packed

    def work() -> Tensors:
        result = attend(q, k, v, **options)
        o, lse = result if with_lse else (result, None)
        if sinks is not None:
            o = (o * torch.sigmoid(lse - sinks)[..., None]).to(o.dtype)
            lse = torch.logaddexp(lse, sinks)
        results = {"o": o, "lse": lse}
        return {name: results[name][0].transpose(0, 1) if packed else results[name] for name in names}

    return work


PEERS = (
    *(Peer(name, TORCH, functools.partial(_sdpa, back_end=name), "torch") for name in _BACK_ENDS),
    Peer("varlen", TORCH, _varlen, "torch"),
    Peer("flex", TORCH, compiled(flex), "compile"),
)
