"""`gpukit.attention` in plain PyTorch, for tests to compare results and gradients with."""

import itertools

import torch


def attention(q, k, v, *, cu_seqlens_q=None, cu_seqlens_kv=None, return_lse=False, out=None, **options):
    if cu_seqlens_q is None:
        o, lse = _batched(q, k, v, **options)
    else:
        parts = []
        for queries, keys in zip(*map(_slices, (cu_seqlens_q, cu_seqlens_kv)), strict=True):
            own = [rows.transpose(0, 1)[None] for rows in (q[queries], k[keys], v[keys])]
            parts.append([result[0].transpose(0, 1) for result in _batched(*own, **options)])
        o, lse = map(torch.cat, zip(*parts, strict=True))
    o = o if out is None else out.copy_(o)
    return (o, lse) if return_lse else o


def _slices(offsets):
    return [slice(*ends) for ends in itertools.pairwise(torch.as_tensor(offsets).tolist())]


def _batched(
    q,
    k,
    v,
    *,
    scale=None,
    softcap=None,
    bias=None,
    alibi=None,
    sinks=None,
    mask=None,
    causal=False,
    causal_align="bottom-right",
    window=None,
    kv_len=None,
):
    _, heads, queries, dim = q.shape
    k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    used = torch.as_tensor(k.shape[2] if kv_len is None else kv_len, device=q.device).view(-1, 1, 1, 1)
    keys = torch.arange(k.shape[2], device=q.device)
    shift = used - queries if causal_align == "bottom-right" else 0
    age = torch.arange(queries, device=q.device)[:, None] + shift - keys

    scores = q @ k.mT * (dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if alibi is not None:
        scores = scores - alibi[..., None, None] * age.abs()
    visible = (keys < used) & (scores > -torch.inf)
    for rule in (mask, age >= 0 if causal else None, age.abs() < window if window else None):
        visible = visible if rule is None else visible & rule

    hidden = torch.finfo(scores.dtype).min  # with -inf, a row that sees nothing would have NaN for its gradient
    logits = scores.where(visible, hidden)
    if sinks is not None:
        logits = torch.cat([logits, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = logits.softmax(-1)[..., : k.shape[2]] * visible
    return weights @ v, logits.logsumexp(-1).where((logits > hidden).any(-1), -torch.inf)
