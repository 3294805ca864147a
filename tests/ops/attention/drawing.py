"""Draws a call of attention at random: its options, its layout, its arrays and its Config."""

from dataclasses import replace

import numpy as np

from gpukit.dtypes import dtype_named
from gpukit.ops.attention.kernels.spec import Tiles
from gpukit.runtime.jobs import Job
from gpukit.runtime.settings import checked
from tests.ops.cases import pick
from tests.ops.running import job_for, scattered, with_sms

ARCHES = {"wgmma": ["sm_90"], "decode": ["sm_80"], "fused": ["sm_75", "sm_80", "sm_90"]}
LENGTHS = (0, 1, 7, 16, 33, 64, 65, 130, 200, 300)


def _chance(rng, share):
    return rng.random() < share


def draw_options(rng):
    options = {"return_lse": True, "scale": pick(rng, None, None, 0.3, -0.2)}
    options |= pick(rng, {}, {"causal": True}, {"causal": True}, {"causal": True, "causal_align": "top-left"})
    options |= {"window": pick(rng, 1, 5, 40, 100)} if _chance(rng, 0.3) else {}
    return options | ({"softcap": pick(rng, 0.5, 30.0)} if _chance(rng, 0.25) else {})


def _broadcast(rng, shape):
    return [extent if _chance(rng, 0.6) else 1 for extent in shape[:-1]] + [shape[-1]]


def _side_inputs(rng, scores_shape, dtype, is_packed):
    batch, heads, _, keys = scores_shape
    arrays = {}
    if _chance(rng, 0.25):
        arrays["alibi"] = rng.random(pick(rng, (heads,), (batch, heads)), np.float32) / 8
    if _chance(rng, 0.25):
        arrays["sinks"] = (3 * rng.standard_normal(heads)).astype(pick(rng, np.float32, dtype))
    if _chance(rng, 0.3) and not is_packed:
        bias = rng.standard_normal(_broadcast(rng, scores_shape))
        arrays["bias"] = np.where(bias < -1.5, -np.inf, bias).astype(pick(rng, dtype, dtype, np.float32, np.float64))
    if _chance(rng, 0.15) and not is_packed:
        arrays["mask"] = rng.random(_broadcast(rng, scores_shape)) < 0.7
    elif _chance(rng, 0.2) and not is_packed:
        first, end = np.sort(rng.integers(0, keys + 1, (2, batch, 1, 1, 1)), axis=0)
        arrays["mask"] = (first <= np.arange(keys)) & (np.arange(keys) < end)
    return arrays


def _paged(rng, sequences, page_size, columns):
    """Pools of K and V that hold NaN wherever no key lies, and a table that holds nonsense past each length."""
    order = rng.permutation(len(sequences) * columns + 1)[1:].reshape(len(sequences), columns)
    pools = [np.full((order.size + 1, own.shape[0], page_size, own.shape[2]), np.nan) for own in sequences[0]]
    for pages, operands in zip(order, sequences, strict=True):
        page, slot = np.divmod(np.arange(operands[0].shape[1]), page_size)
        for pool, operand in zip(pools, operands, strict=True):
            pool[pages[page], :, slot] = operand.swapaxes(0, 1)
        pages[-(-len(slot) // page_size) :] = pick(rng, -1, 10**6)
    return *pools, order.astype(pick(rng, np.int32, np.int64))


def _offsets(rng, lengths):
    return np.cumsum([0, *lengths]).astype(pick(rng, np.int32, np.int64))


def draw_arrays(rng, variant, dtype):
    batch, kv_heads, group = pick(rng, 1, 2, 3), pick(rng, 1, 2), pick(rng, 1, 1, 2, 3)
    heads = kv_heads * group
    dims = (8, 24, 64, 72, 128) if variant in ARCHES else (3, 8, 40)
    dim = pick(rng, *dims)
    v_dim = pick(rng, dim, dim, pick(rng, *dims))
    longest = len(LENGTHS) if variant in ARCHES else 6
    layouts = ("dense", "dense", "packed", "paged", "packed and paged")
    layout = pick(rng, *{"unfused": layouts[:2], "simt": layouts[2:]}.get(variant, layouts))
    queries = (
        rng.choice(LENGTHS[: longest - 2], batch) if "packed" in layout else [pick(rng, *LENGTHS[1 : longest - 2])]
    )
    lengths = rng.choice(LENGTHS[:longest], batch)
    keys = max(int(lengths.max()), 1)
    sequences = [[rng.standard_normal((kv_heads, length, own)) for own in (dim, v_dim)] for length in lengths]

    arrays = {"kv_len": lengths}
    if "paged" in layout:
        page_size = pick(rng, 1, 7, 16, 256)
        k, v, arrays["page_table"] = _paged(rng, sequences, page_size, -(-keys // page_size))
        keys = arrays["page_table"].shape[1] * page_size
    elif layout == "packed":
        k, v = (np.concatenate([own[at].swapaxes(0, 1) for own in [*sequences]]) for at in range(2))
        arrays = {"cu_seqlens_kv": _offsets(rng, lengths)}
    elif _chance(rng, 0.5):
        padded = [
            [np.pad(a, [(0, 0), (0, keys - a.shape[1]), (0, 0)], constant_values=np.nan) for a in own]
            for own in sequences
        ]
        k, v = map(np.stack, zip(*padded, strict=True))
    else:
        k, v = (rng.standard_normal((batch, kv_heads, keys, own)) for own in (dim, v_dim))
        arrays = {}
    if "packed" in layout:
        arrays["cu_seqlens_q"] = _offsets(rng, queries)
    q = rng.standard_normal((sum(queries), heads, dim) if "packed" in layout else (batch, heads, *queries, dim))
    arrays |= {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}
    arrays |= _side_inputs(rng, (batch, heads, queries[0], keys), dtype, "packed" in layout)
    may_move = set(arrays) - ({"k", "v"} if "paged" in layout and variant in ARCHES else set())
    moves = _chance(rng, 0.25)
    return {name: scattered(rng, own) if moves and name in may_move else own for name, own in arrays.items()}


def _changes(rng, variant, seq_kv, arch):
    if variant not in ARCHES:
        return {}
    changes = pick(rng, {}, {}, {"splits": min(pick(rng, 2, 3, 9), max(seq_kv // 16, 2))}, {"stream_k": True})
    changes = {"splits": 1, "stream_k": False, "packs_heads": variant != "decode" and _chance(rng, 0.5)} | changes
    if variant == "wgmma":
        changes["balanced"] = not changes["stream_k"] and _chance(rng, 0.5)
        return changes | {"tiles": Tiles(pick(rng, 4, 8), 16, pick(rng, 32, 48, 64))}
    tiles = Tiles(pick(rng, 1, 2, 4), pick(rng, 16, 32), pick(rng, 16, 48), pick(rng, 2, 3))
    return changes | {"tiles": replace(tiles, keys=16) if arch == "sm_75" else tiles}  # it has little shared memory


def draw_job(seed, variant):
    """A job, and its arrays. The GPU has few SMs, so that a persistent block takes several tiles."""
    rng = np.random.default_rng([seed, len(variant)])
    arch = pick(rng, *ARCHES.get(variant, ["sm_80"]))
    dtype = dtype_named(pick(rng, "f16", *["bf16"] * (arch != "sm_75"), *["f32", "f64"] * (variant not in ARCHES)))
    arrays = draw_arrays(rng, variant, dtype.numpy)
    while not arrays["k"].size or not arrays["q"].size:
        arrays = draw_arrays(rng, variant, dtype.numpy)
    job = job_for("attention", arrays, None, variant, arch, **draw_options(rng))
    job = with_sms(job, pick(rng, 1, 3, 5))
    config = replace(job.config, **_changes(rng, variant, job.problem.keys, arch))
    return checked(Job.unplanned(job.problem, job.target, config, job.layouts)), arrays
