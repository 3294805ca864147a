"""Picks attention's variant and tiles."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpukit.errors import UnsupportedError
from gpukit.layouts import Layouts
from gpukit.ops.attention.unfused import Steps
from gpukit.ops.attention.work import Tiles
from gpukit.ops.problem import Config
from gpukit.sizes import ceil_div, next_power_of_two
from gpukit.targets import Target
from gpukit.tiles.mma import MMA_M

VARIANTS = ("unfused", "fused", "decode", "wgmma")
MAX_FUSED_DIM = 256

# Best first. A warp of 32 rows uses each fragment of K and V twice, but has registers only up to dim 128.
_TALL = (Tiles(4, 32, 64), Tiles(4, 32, 48))
_FLAT = (Tiles(8, 16, 64), Tiles(8, 16, 48), Tiles(8, 16, 32), Tiles(4, 16, 32), Tiles(4, 16, 16))
_SHORT = (Tiles(4, 16, 64), Tiles(4, 16, 32), Tiles(4, 16, 16))
_RESIDENT_WARPS = 8  # two for each tensor core, so that one multiplies while the other does its softmax
# By head dim. A longer step costs less for each key, but wastes more at a causal edge or a ragged end.
_WGMMA = {
    64: (Tiles(12, 16, 128), Tiles(8, 16, 128), Tiles(4, 16, 128)),
    128: (Tiles(8, 16, 176), Tiles(8, 16, 128), Tiles(4, 16, 128)),
    256: (Tiles(8, 16, 64), Tiles(4, 16, 64)),
}
_WGMMA_HELD = {4: 208, 8: 200, 12: 128}  # by warps, the registers that O, the scores and P may take
_HELD_PER_WARP = 1024  # elements of a step's K, and as many of V: 32 registers to a thread
_COPIED_PER_WARP = 4096  # likewise: 32 asynchronous copies to a thread
_FEW_QUERIES = 16
_LEAST_SPLIT_KEYS = 128
_MOST_SPLITS = 256


@dataclass(frozen=True)
class AttentionConfig(Config):
    tiles: Tiles = _SHORT[0]
    splits: int = 1  # of the keys, when decoding
    balanced: bool = False  # for wgmma: whether blocks draw their tiles from a counter
    steps: Steps | None = None  # for the unfused variant


def obstacle(variant: str, layouts: Layouts, target: Target) -> str | None:
    """What the variant needs and these operands, or the target, lack."""
    q, dim = layouts["q"], layouts["q"].shape[3]
    needs = {
        "f16 or bf16": q.dtype.size == 2,
        f"a head dim that is a multiple of 8 up to {MAX_FUSED_DIM}": dim % 8 == 0 and dim <= MAX_FUSED_DIM,
    }
    if variant == "decode":
        needs["sm_80 or later"] = target.sm >= 80
    if variant == "wgmma":
        needs |= {
            "sm_90": target.sm == 90,
            "a head dim of 64, 128 or 256": dim in _WGMMA,
            "no mask": "mask" not in layouts,
            "at least one key": layouts["k"].shape[2] > 0,
        }
    return None if variant == "unfused" else next((need for need, met in needs.items() if not met), None)


def choose_variant(layouts: Layouts, target: Target, variant: str | None) -> str:
    if variant and (need := obstacle(variant, layouts, target)):
        raise UnsupportedError(f"the {variant} variant needs {need}")
    seq, seq_kv = layouts["q"].shape[2], layouts["k"].shape[2]
    wanted = ["decode"] * (seq <= _FEW_QUERIES and seq_kv >= 4 * _FEW_QUERIES) + ["wgmma"] * (seq > _FEW_QUERIES)
    return variant or next(name for name in (*wanted, "fused", "unfused") if not obstacle(name, layouts, target))


def _resident_blocks(tiles: Tiles, dim: int, target: Target) -> int:
    return min(target.sm_shared_bytes // (tiles.shared_bytes(dim) + target.reserved_shared_bytes), target.sm_blocks)


def _fused(layouts: Layouts, target: Target) -> AttentionConfig:
    *_, seq, dim = layouts["q"].shape
    crowded = dim > 128 or "mask" in layouts or target.sm < 80
    tall = () if crowded else _TALL if dim <= 96 else _TALL[1:] if dim != 120 else ()  # the others spill
    choices: tuple[Tiles, ...] = _SHORT if seq <= _SHORT[0].queries else tall + _FLAT
    if target.sm < 80:  # registers hold the next step's K and V
        choices = tuple(tiles for tiles in choices if tiles.keys * dim <= _HELD_PER_WARP * tiles.warps)
    best = max(choices, key=lambda tiles: min(_resident_blocks(tiles, dim, target) * tiles.warps, _RESIDENT_WARPS))
    return AttentionConfig("fused", best)


def _decoding(layouts: Layouts, target: Target) -> AttentionConfig:
    """Memory sets the pace, so blocks are small and many. The fewest splits that fill whole waves are best."""
    (batch, heads, seq, dim), (_, kv_heads, seq_kv, _) = layouts["q"].shape, layouts["k"].shape
    rows = heads // max(kv_heads, 1) * seq
    warps = min(4, next_power_of_two(ceil_div(rows, MMA_M)))
    steps = [keys for keys in (64, 32, 16) if keys * dim <= _COPIED_PER_WARP * warps]
    choices = [Tiles(warps, MMA_M, keys, stages) for keys in steps for stages in (3, 2)]
    tiles = max(choices, key=lambda tiles: min(_resident_blocks(tiles, dim, target) * warps, 4))
    blocks = max(batch * kv_heads * ceil_div(rows, tiles.queries), 1)
    wave = target.gpu.sms * min(_resident_blocks(tiles, dim, target), _RESIDENT_WARPS // warps)
    counts = range(1, max(1, min(seq_kv // _LEAST_SPLIT_KEYS, _MOST_SPLITS)) + 1)
    splits = max(counts, key=lambda count: min(blocks * count / (ceil_div(blocks * count, wave) * wave), 0.9))
    return AttentionConfig("decode", tiles, splits)


def _specialised(layouts: Layouts, target: Target, causal: bool) -> AttentionConfig:
    (batch, heads, seq, dim), seq_kv = layouts["q"].shape, layouts["k"].shape[2]

    def cost(tiles: Tiles) -> float:
        """A model of the busiest SM's time. More warpgroups hide more of one another's softmax."""
        keys = seq_kv - min(seq, seq_kv) / 2 + (tiles.queries + tiles.keys % 64 * 2) / 2 if causal else seq_kv
        waves = batch * heads * ceil_div(seq, tiles.queries) / target.gpu.sms
        steps = keys / tiles.keys if causal else ceil_div(seq_kv, tiles.keys)
        # Estimated overheads: a tile's is that of one step, and a step's that of 32 queries and 16 keys.
        step = (tiles.queries + 32) * (tiles.keys + 16)
        return (max(waves, 1) if causal else math.ceil(waves)) * (steps + 1) * step

    tiles = min(_WGMMA[dim], key=cost)
    queued = batch * heads * ceil_div(seq, tiles.queries) > target.gpu.sms
    return AttentionConfig("wgmma", tiles, balanced=queued and (causal or "kv_len" in layouts))


def configure_fused(layouts: Layouts, target: Target, variant: str, causal: bool) -> AttentionConfig:
    if variant == "wgmma":
        return _specialised(layouts, target, causal)
    return _decoding(layouts, target) if variant == "decode" else _fused(layouts, target)


def attention_candidates(default: AttentionConfig, dim: int) -> Iterator[AttentionConfig]:
    tiles = default.tiles
    if default.variant == "decode":
        splits = sorted({max(default.splits // 2, 1), default.splits, 2 * default.splits})
        for keys, stages, count in itertools.product((32, 64), (2, 3, 4), splits):
            yield AttentionConfig("decode", Tiles(tiles.warps, MMA_M, keys, stages), count)
    elif default.variant == "wgmma":
        yield replace(default, balanced=not default.balanced)
        for warps, keys, stages in itertools.product(_WGMMA_HELD, (64, 96, 128, 160, 176, 192), (2, 3)):
            if (2 * dim + 3 * keys) // 4 <= _WGMMA_HELD[warps]:
                yield replace(default, tiles=Tiles(warps, MMA_M, keys, stages))
    elif default.variant == "fused":
        for warps, rows, keys in itertools.product((4, 8), (16, 32), (32, 48, 64, 96, 128)):
            yield AttentionConfig("fused", Tiles(warps, rows, keys))
