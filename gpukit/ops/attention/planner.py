"""Picks attention's tiles, and the order in which blocks take them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from gpukit.dtypes import UNSIGNED
from gpukit.layouts import Layout, Layouts
from gpukit.ops.attention.kernel import WIDTH, AttentionSpec, Tiles, fused
from gpukit.ops.attention.visibility import Limits, MaskSpec
from gpukit.ops.permute.planner import configure_copy, plan_copy
from gpukit.ops.problem import Config, require
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.sizes import ceil_div, fixed, larger, smaller
from gpukit.targets import Target
from gpukit.tiles.indexing import Divisor

VARIANTS = ("fused",)

# Best first. A warp of 32 rows uses each fragment of K and V twice, but has registers only up to dim 128.
_TALL = (Tiles(4, 32, 64), Tiles(4, 32, 48))
_FLAT = (Tiles(8, 16, 64), Tiles(8, 16, 48), Tiles(8, 16, 32), Tiles(4, 16, 32))
_SHORT = (Tiles(4, 16, 64), Tiles(4, 16, 32))
_RESIDENT_WARPS = 8  # two for each tensor core, so that one multiplies while the other does its softmax
_LONGEST = 2**29  # positions and their differences are 32-bit


@dataclass(frozen=True)
class AttentionConfig(Config):
    tiles: Tiles


def configure_attention(layouts: Layouts, target: Target) -> AttentionConfig:
    target.require(80, "attention")
    *_, seq, dim = layouts["q"].shape
    tall = () if dim > 128 or "mask" in layouts else _TALL[1:] if dim > 112 else _TALL  # or it would spill
    candidates = _SHORT if seq <= _SHORT[0].queries else tall + _FLAT
    fitting = [tiles for tiles in candidates if tiles.shared_bytes(dim) <= target.block_shared_bytes]

    def resident_warps(tiles: Tiles) -> int:
        return target.sm_shared_bytes // (tiles.shared_bytes(dim) + target.reserved_shared_bytes) * tiles.warps

    return AttentionConfig("fused", max(fitting, key=lambda tiles: min(resident_warps(tiles), _RESIDENT_WARPS)))


def attention_candidates() -> Iterator[AttentionConfig]:
    for warps, rows, keys in itertools.product((4, 8), (16, 32), (32, 48, 64, 96, 128)):
        yield AttentionConfig("fused", Tiles(warps, rows, keys))


def _stage(name: str, layout: Layout, target: Target) -> tuple[Layout, Plan]:
    """An operand whose rows are not aligned vectors goes through a dense copy."""
    dense, scratch = Layout.dense(layout.dtype, layout.shape), f"{name}_staged"
    x, y, buffers = (dense, layout, (scratch, name)) if name == "o" else (layout, dense, (name, scratch))
    copy = plan_copy(f"stage_{name}", x, y, target, configure_copy(x, y, None), buffers)
    return dense, Plan(scratch={scratch: dense.stored_bytes}) + copy


def _heads_per_section(k: Layout, all_heads: int, group: int, target: Target) -> int:
    """Causal tiles run longest first, within sections of heads whose K and V stay in L2."""
    head_bytes = larger(2 * k.shape[2] * k.shape[3] * k.dtype.size, 1)
    most = larger(target.gpu.l2_bytes // 2 // head_bytes, 1) * group
    return ceil_div(all_heads, ceil_div(all_heads, most))


def plan_attention(
    layouts: Layouts, scale: float, limits: Limits, window: int, target: Target, config: AttentionConfig
) -> Plan:
    (batch, heads, seq, dim), (_, kv_heads, seq_kv, _) = layouts["q"].shape, layouts["k"].shape
    if layouts["o"].count == 0:
        return Plan()
    require(seq <= _LONGEST and seq_kv <= _LONGEST, "at most 2^29 queries and keys")
    layouts, arguments = dict(layouts), dict[str, Argument]()
    before = after = Plan()
    for name in "qkvo":
        if layouts[name].count and not layouts[name].allows_vectors(WIDTH):
            layouts[name], copy = _stage(name, layouts[name], target)
            before, after = (before, copy) if name == "o" else (before + copy, after)
            arguments[name] = AddressOf(f"{name}_staged")

    mask = None
    if "mask" in layouts:
        layouts["mask"] = own = layouts["mask"].broadcast((batch, heads, seq, seq_kv))
        mask = MaskSpec(UNSIGNED[own.dtype.size], min(own.vector_width(), 8), own.strides[3] == 1)
    if "kv_len" in layouts:
        layouts["kv_len"] = layouts["kv_len"].broadcast([batch])
    for name, layout in layouts.items():
        axes = ("batch", "head", "row", "column")
        arguments |= {f"{name}_{axis}_stride": stride for axis, stride in zip(axes, layout.strides, strict=False)}

    tiles, group = ceil_div(seq, config.tiles.queries), heads // kv_heads
    section = _heads_per_section(layouts["k"], batch * heads, group, target) if limits.causal else 1
    divisors = {"heads": heads, "group": group, "tiles": tiles, "section": section}
    for name, value in divisors.items():
        arguments |= Divisor.arguments(name, value)
    arguments |= {"batch": batch, "seq": seq, "seq_kv": seq_kv, "scale": scale, "window": smaller(window, 2 * _LONGEST)}

    lengths = layouts["kv_len"].dtype if "kv_len" in layouts else None
    spec = AttentionSpec(
        target, layouts["q"].dtype, fixed(dim), config.tiles, limits, mask, lengths, "lse" in layouts, scale > 0
    )
    return before + Plan((fused(spec).launch(ceil_div(batch * heads, section) * section * tiles, arguments),)) + after
