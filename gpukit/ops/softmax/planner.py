"""Turns a softmax, and its share of each row, into a launch."""

from collections.abc import Mapping
from dataclasses import replace

from gpukit.dtypes import UNSIGNED
from gpukit.layouts import Axis, Layout, Layouts, merge_axes, shared_axes
from gpukit.ops.problem import require
from gpukit.ops.softmax import kernels
from gpukit.ops.softmax.row import Share, SoftmaxSpec
from gpukit.ops.softmax.sharing import SoftmaxConfig, has_vectors
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.sizes import ceil_div, larger
from gpukit.targets import WARP, Target
from gpukit.tiles.indexing import Tiling, index_bits

_KERNELS = {"naive": kernels.naive, "on-chip": kernels.on_chip, "cluster": kernels.on_chip, "online": kernels.online}
_LEAST_THREADS = {"naive": 128, "on-chip": 128}  # where small teams share a block


def _sure_vectors(share: Share, cols: int) -> int:
    """How many of those that a thread holds in registers exist in every row, and so need no guard."""
    require(cols // share.width <= share.team * share.vectors, "rows that fit its registers")
    if share.team < WARP or share.rows > 1:  # such a team cannot simply leave if it has no row
        return 0
    least = (cols - (share.width - 1) * share.ragged) // share.width
    return next((n for n in (share.vectors, share.vectors - 1) if least >= n * share.team), 0)


def _walked(operands: Layouts, causal: bool, lse: Layout | None) -> dict[str, Layout]:
    """Everything that a row has an offset in. Its number along the second-last axis is one such."""
    x, walked = operands["x"], dict(operands)
    if causal:
        walked["query"] = replace(x, strides=tuple(int(axis == x.rank - 2) for axis in range(x.rank)))
    if lse:
        walked["lse"] = replace(x, strides=(*lse.strides, 0))
    return walked


def plan_softmax(
    layouts: Layouts,
    scale: float,
    causal: str | None,
    target: Target,
    config: SoftmaxConfig,
    buffers: Mapping[str, AddressOf] | None = None,
    gain: float = 1.0,
) -> Plan:
    """`layouts` may have an `lse` too, with one element for each row."""
    x, y, share = layouts["x"], layouts["y"], config.share
    if layouts.get("lse", x).count == 0:
        return Plan()
    operands = {"x": x, "y": y} | ({"mask": layouts["mask"].broadcast(x.shape)} if "mask" in layouts else {})
    require(has_vectors(x, x, share) and has_vectors(y, x, share), f"aligned vectors of {share.width} elements")
    cols, queries = x.shape[-1], x.shape[-2] if x.rank > 1 else 1
    kernel, walked = _KERNELS[config.variant], _walked(operands, causal is not None, layouts.get("lse"))
    axes = merge_axes(shared_axes(*walked.values())[:-1]) or [Axis(1, (0,) * len(walked))]
    tiling = Tiling.of(tuple(walked), axes, (1,) * len(axes), config.index_bits)
    rows = tiling.count(axes)
    require(index_bits(larger(rows, cols)) <= config.index_bits, "fewer than 2^31 rows and columns")

    mask = operands.get("mask")
    spec = SoftmaxSpec(
        target,
        dtypes=(x.dtype, y.dtype, UNSIGNED[mask.dtype.size] if mask else None),
        contiguous=frozenset(name for name, layout in operands.items() if layout.strides[-1] == 1),
        mask_vectors=mask is not None and has_vectors(mask, x, share),
        causal=causal is not None,
        tiling=tiling,
        share=share,
        threads=max(share.team // share.blocks, _LEAST_THREADS.get(config.variant, 0)),
        scaled=scale != 1,
        sure=_sure_vectors(share, cols) if kernel is kernels.on_chip else 0,
        gain=gain,
    )
    arguments: dict[str, Argument] = {
        **(buffers or {}),
        "rows": rows,
        "cols": cols,
        "scale": scale,
        "diagonal": 0 if causal == "top-left" else cols - queries,
        **{f"{name}_column_stride": layout.strides[-1] for name, layout in operands.items()},
        **tiling.arguments(axes),
    }
    return Plan((kernel(spec).launch(ceil_div(rows, spec.rows_per_block) * share.blocks, arguments),))
