"""Turns fused attention into launches: its arguments, and the order in which blocks take its tiles."""

from dataclasses import replace

from gpukit.dtypes import F32, I32, UNSIGNED
from gpukit.layouts import Layout, Layouts
from gpukit.ops.attention import merge
from gpukit.ops.attention.hopper import specialised
from gpukit.ops.attention.kernel import fused
from gpukit.ops.attention.tiling import AttentionConfig
from gpukit.ops.attention.visibility import Limits, MaskSpec
from gpukit.ops.attention.work import WIDTH, AttentionSpec
from gpukit.ops.permute.planner import configure_copy, plan_copy
from gpukit.ops.problem import require
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.sizes import ceil_div, fixed, larger, smaller
from gpukit.targets import Target
from gpukit.tiles.indexing import Divisor
from gpukit.tiles.schedule import COUNTER, FirstFree, RoundRobin, reset_counter
from gpukit.tiles.wgmma import PANEL, Outlet, panel_map

_AXES = ("batch", "head", "row", "column")
_BARRIER_BYTES = 1024


def _is_usable(name: str, layout: Layout, variant: str, group: int) -> bool:
    (_, _, rows, _), (*outer, _) = layout.shape, layout.strides
    if variant == "decode" and name == "q" and rows != 1 and group != 1 and outer[1] != rows * outer[2]:
        return False  # a group's heads must be one run of rows
    forwards = all(stride > 0 or extent == 1 for stride, extent in zip(outer, layout.shape, strict=False))
    return layout.count == 0 or (layout.allows_vectors(WIDTH) and (variant != "wgmma" or forwards))


def _stage(name: str, layout: Layout, target: Target) -> tuple[Layout, Plan]:
    """An operand that the kernel cannot address goes through a dense copy."""
    dense, scratch = Layout.dense(layout.dtype, layout.shape), f"{name}_staged"
    x, y, buffers = (dense, layout, (scratch, name)) if name == "o" else (layout, dense, (name, scratch))
    copy = plan_copy(f"stage_{name}", x, y, target, configure_copy(x, y, None), buffers)
    return dense, Plan(scratch={scratch: dense.stored_bytes}) + copy


def _heads_per_section(k: Layout, all_heads: int, group: int, target: Target) -> int:
    """Causal tiles run longest first, within sections of heads whose K and V stay in L2."""
    head_bytes = larger(2 * k.shape[2] * k.shape[3] * k.dtype.size, 1)
    most = larger(target.gpu.l2_bytes // 2 // head_bytes, 1) * group
    return ceil_div(all_heads, ceil_div(all_heads, most))


def _divisors(**values: int) -> dict[str, int]:
    return {key: part for name, value in values.items() for key, part in Divisor.arguments(name, value).items()}


def plan_fused(
    layouts: Layouts, scale: float, limits: Limits, window: int, target: Target, config: AttentionConfig
) -> Plan:
    (batch, heads, seq, dim), (_, kv_heads, seq_kv, _) = layouts["q"].shape, layouts["k"].shape
    layouts, buffers, group = dict(layouts), {name: name for name in "qkvo"}, heads // kv_heads
    before = after = Plan()
    for name in "qkvo":
        if not _is_usable(name, layouts[name], config.variant, group):
            layouts[name], copy = _stage(name, layouts[name], target)
            before, after = (before, copy) if name == "o" else (before + copy, after)
            buffers[name] = f"{name}_staged"

    mask = None
    if "mask" in layouts:
        layouts["mask"] = own = layouts["mask"].broadcast((batch, heads, seq, seq_kv))
        mask = MaskSpec(UNSIGNED[own.dtype.size], min(own.vector_width(), 8), own.strides[3] == 1)
    if "kv_len" in layouts:
        layouts["kv_len"] = layouts["kv_len"].broadcast([batch])
    lengths = layouts["kv_len"].dtype if "kv_len" in layouts else None
    spec = AttentionSpec(
        target, layouts["q"].dtype, fixed(dim), config.tiles, limits, mask, lengths, "lse" in layouts, scale > 0
    )

    tiles = ceil_div(seq, config.tiles.queries)
    section = _heads_per_section(layouts["k"], batch * heads, group, target) if limits.causal else 1
    all_tiles = ceil_div(batch * heads, section) * section * tiles
    arguments: dict[str, Argument] = {
        **{name: AddressOf(buffer) for name, buffer in buffers.items()},
        **{
            f"{name}_{axis}_stride": s
            for name, own in layouts.items()
            for axis, s in zip(_AXES, own.strides, strict=False)
        },
        **{"batch": batch, "seq": seq, "seq_kv": seq_kv, "scale": scale, "window": window, "all_tiles": all_tiles},
        **_divisors(heads=heads, group=group, tiles=tiles, section=section),
    }
    if config.variant == "decode":
        return before + _decoding(spec, layouts, config.splits, arguments) + after
    if config.variant == "fused":
        return before + Plan((fused(spec).launch(all_tiles, arguments),)) + after

    heights = {"q": config.tiles.queries, "k": config.tiles.keys, "v": config.tiles.keys, "o": Outlet.BOX[0]}
    arguments |= {name: panel_map(buffers[name], layouts[name], rows) for name, rows in heights.items()}
    room = target.block_shared_bytes - _BARRIER_BYTES - config.tiles.shared_bytes(spec.dim)
    outlets = 2 if room >= 2 * config.tiles.queries * PANEL * spec.dtype.size and spec.dim > PANEL else 1
    if config.balanced:
        before += Plan((reset_counter(target).launch(1, {}),), {COUNTER: I32.size})
    built = specialised(spec, outlets, FirstFree if config.balanced else RoundRobin)
    return before + Plan((built.launch(smaller(all_tiles, target.gpu.sms), arguments),)) + after


def _decoding(spec: AttentionSpec, layouts: Layouts, splits: int, arguments: dict[str, Argument]) -> Plan:
    (batch, heads, seq, _), (_, head_stride, row_stride, _) = layouts["q"].shape, layouts["q"].strides
    kv_heads, all_rows, pieces = layouts["k"].shape[1], batch * heads * seq, spec.dim // merge.COLUMNS
    require(all_rows * pieces < 2**31 - merge.THREADS, "fewer queries, to decode")
    rows = heads // kv_heads * seq
    tiles = ceil_div(rows, spec.tiles.queries)
    arguments = arguments | {
        "q_head_stride": heads // kv_heads * head_stride,
        "q_row_stride": head_stride if seq == 1 else row_stride,
        "rows": rows,
        "all_rows": all_rows,
        **_divisors(heads=kv_heads, query_heads=heads, queries=seq, tiles=tiles, splits=splits),
    }
    parts = fused(replace(spec, decoding=True, lse=False)).launch(batch * kv_heads * tiles * splits, arguments)
    joining = merge.merge(spec.target, spec.dtype, spec.dim, spec.lse)
    scratch = {"parts": all_rows * splits * spec.dim * F32.size, "part_lse": all_rows * splits * F32.size}
    return Plan((parts, joining.launch(ceil_div(all_rows * pieces, merge.THREADS // merge.TEAM), arguments)), scratch)
