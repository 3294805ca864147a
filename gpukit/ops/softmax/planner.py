"""Turns a softmax into a launch, and holds the table of its variants."""

from collections.abc import Callable
from dataclasses import replace

from gpukit.dtypes import UNSIGNED
from gpukit.layouts import Axis, Layout, Layouts, merge_axes, shared_axes
from gpukit.ops.problem import require
from gpukit.ops.softmax import heuristics, kernels
from gpukit.ops.softmax.heuristics import SMALL_BLOCK, SoftmaxConfig, SoftmaxTask
from gpukit.ops.softmax.row import Share, SoftmaxSpec
from gpukit.ops.variants import Variant, VariantTable
from gpukit.plan import Argument, Plan
from gpukit.ptx.builder import Built
from gpukit.sizes import ceil_div, larger
from gpukit.targets import WARP
from gpukit.tiles.indexing import Tiling, index_bits

_LEAST_THREADS = {"naive": SMALL_BLOCK, "on-chip": SMALL_BLOCK}


def _sure_vectors(share: Share, cols: int) -> int:
    """How many of the vectors that a thread holds exist in every row, and so need no guard."""
    require(cols // share.width <= share.team * share.vectors, "rows that fit its registers")
    if share.team < WARP or share.rows > 1:  # such a team cannot simply leave if it has no row
        return 0
    outside = 3 * share.width - 2 if share.realigned else (share.width - 1) * share.ragged  # at most, of the columns
    least = (cols - outside) // share.width
    return next((n for n in (share.vectors, share.vectors - 1) if least >= n * share.team), 0)


def _walked(operands: Layouts, causal: bool, lse: Layout | None) -> dict[str, Layout]:
    """The layouts in which each row has an offset. A causal row's number is found as an offset too, in `query`."""
    x = operands["x"]
    walked = dict(operands)
    if causal:
        walked["query"] = replace(x, strides=tuple(int(axis == x.rank - 2) for axis in range(x.rank)))
    if lse:
        walked["lse"] = replace(x, strides=(*lse.strides, 0))
    return walked


def _kernels(config: SoftmaxConfig) -> list[Callable[[SoftmaxSpec], Built]]:
    """Those that are launched, in order."""
    share = config.share
    by_variant = {
        "naive": [kernels.naive],
        "on-chip": [kernels.flat if share.flat else kernels.on_chip],
        "cluster": [kernels.online if share.stashed else kernels.on_chip],
        "online": [kernels.online],
        "split": [kernels.split_first_pass, kernels.split_second_pass],
    }
    return list(by_variant[config.variant])


def _plan(task: SoftmaxTask, config: SoftmaxConfig) -> Plan:
    layouts = task.layouts
    causal = task.causal
    x = layouts["x"]
    y = layouts["y"]
    share = config.share
    if layouts.get("lse", x).count == 0:
        return Plan()
    operands = {"x": x, "y": y} | ({"mask": layouts["mask"].broadcast(x.shape)} if "mask" in layouts else {})
    require(heuristics.can_access(x, y, share), f"aligned vectors of {share.width} elements")
    require(not share.flat or heuristics.is_one_run(layouts), "a dense y, and only small gaps between x's rows")
    launched = _kernels(config)
    cols = x.shape[-1]
    queries = x.shape[-2] if x.rank > 1 else 1
    walked = _walked(operands, causal is not None, layouts.get("lse"))
    axes = merge_axes(shared_axes(*walked.values())[:-1]) or [Axis(1, (0,) * len(walked))]
    tiling = Tiling.of(tuple(walked), axes, (1,) * len(axes), config.index_bits)
    rows = tiling.count(axes)
    require(index_bits(larger(rows, cols)) <= config.index_bits, "fewer than 2^31 rows and columns")

    mask = operands.get("mask")
    spec = SoftmaxSpec(
        task.target,
        dtypes=(x.dtype, y.dtype, UNSIGNED[mask.dtype.size] if mask else None),
        contiguous=frozenset(name for name, layout in operands.items() if layout.strides[-1] == 1),
        mask_vectors=mask is not None and heuristics.has_mask_vectors(mask, x, y, share),
        causal=causal is not None,
        tiling=tiling,
        share=share,
        threads=max(share.team // share.blocks, _LEAST_THREADS.get(config.variant, 0)),
        scaled=task.scale != 1,
        sure=_sure_vectors(share, cols) if launched[0] in (kernels.on_chip, kernels.flat) else 0,
        ragged_run=share.flat and not heuristics.is_aligned_run(layouts),
        staged_mask=share.flat and mask is not None and heuristics.is_dense(mask),
        gain=task.gain,
        cache_hint=config.cache_hint,
    )
    arguments: dict[str, Argument] = {
        **task.addresses,
        "rows": rows,
        "cols": cols,
        "pitch": larger(axes[-1].strides[0], cols),  # a single row has no stride
        "scale": task.scale,
        "diagonal": 0 if causal == "top-left" else cols - queries,
        **{f"{name}_column_stride": layout.strides[-1] for name, layout in operands.items()},
        **tiling.arguments(axes),
    }
    blocks = ceil_div(rows, spec.rows_per_block) * share.blocks * share.splits
    scratch = {"parts": blocks * 2 * x.dtype.accumulator.size} if config.variant == "split" else {}
    return Plan(tuple(kernel(spec).launch(blocks, arguments) for kernel in launched), scratch)


VARIANTS = VariantTable[SoftmaxTask, SoftmaxConfig](
    {
        "naive": Variant(heuristics.configure_naive, _plan),
        "on-chip": Variant(heuristics.configure_on_chip, _plan),
        "cluster": Variant(heuristics.configure_cluster, _plan, heuristics.cluster_obstacle),
        "online": Variant(heuristics.configure_online, _plan),
        "split": Variant(heuristics.configure_split, _plan),
    },
    heuristics.preferred_variants,
)
