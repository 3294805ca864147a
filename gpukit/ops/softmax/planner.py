"""Shares a row among threads: part of a warp for a narrow one, a block for a wide one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpukit.dtypes import F64, UNSIGNED
from gpukit.layouts import Axis, Layout, Layouts, merge_axes, shared_axes, vector_widths
from gpukit.ops.problem import Config, require
from gpukit.ops.softmax import kernels
from gpukit.ops.softmax.row import Share, SoftmaxSpec
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.sizes import ceil_div, larger, next_power_of_two
from gpukit.targets import MAX_BLOCK_THREADS, WARP, Target
from gpukit.tiles.indexing import Tiling, index_bits

VARIANTS = ("naive", "on-chip", "cluster", "online")

_BLOCK_THREADS = 128
_LINE_BYTES = 128  # a team should cover at least this at once
_RAGGED_VECTORS = 16  # a shorter ragged row would be mostly its two ends
_MOST_ROWS = 8
_CLUSTER_FROM = 512  # threads; a larger block would have an SM to itself
_LARGEST_CLUSTER = 8  # that every GPU can schedule
_RESERVED_SHARED_BYTES = 1024  # for the exchange between warps


@dataclass(frozen=True)
class SoftmaxConfig(Config):
    share: Share
    index_bits: int = 32


def _in_step(layout: Layout, x: Layout, width: int) -> bool:
    """Whether the operand's rows are contiguous, and meet vector boundaries at the same columns as x's."""
    steps = zip(layout.shape[:-1], layout.strides, x.strides, strict=False)
    return (
        layout.strides[-1] == 1
        and layout.align % (width * layout.dtype.size) == 0
        and all(extent == 1 or (own - wanted) % width == 0 for extent, own, wanted in steps)
    )


def _has_vectors(layout: Layout, x: Layout, share: Share) -> bool:
    """A type wider than x's takes several accesses for each of x's."""
    width = min(share.width, vector_widths(layout.dtype.size)[0])
    return _in_step(layout, x, width) if share.ragged else layout.allows_vectors(width)


def _access(x: Layout, y: Layout) -> Share:
    """The widest vectors. Rows that start anywhere still get them, with their two ends done apart."""
    widths = vector_widths(max(x.dtype.size, y.dtype.size))  # two stores for a vector would each fill half a sector
    choices = [Share(width, ragged) for width in widths for ragged in (False, True)]
    return next(
        share
        for share in choices
        if not share.ragged or x.shape[-1] >= _RAGGED_VECTORS * share.width
        if _has_vectors(x, x, share) and _has_vectors(y, x, share)
    )


def _spread(share: Share, vectors: int, held: int, plain: bool) -> Share | None:
    """Over blocks of which an SM holds two or more, so that one loads while another stores, if that is enough."""
    for most_threads in (256, 512) if plain else (512, 1024):
        team = max(next_power_of_two(ceil_div(vectors, held * 2 if plain else held)), 4 * WARP)
        if (blocks := max(team // most_threads, 2)) <= _LARGEST_CLUSTER:
            return replace(share, team=team, vectors=ceil_div(vectors, team), blocks=blocks)
    return None


def configure_softmax(layouts: Layouts, target: Target, variant: str | None) -> SoftmaxConfig:
    x, y = layouts["x"], layouts["y"]
    bits = index_bits(max(x.count // max(x.shape[-1], 1), x.shape[-1]))
    if variant == "naive":
        return SoftmaxConfig("naive", Share(), bits)
    share = _access(x, y)
    vectors, vector_bytes = max(x.shape[-1] // share.width, 1), share.width * x.dtype.size
    # What fits in 64 registers, so that a block of 1024 threads does not spill.
    masked_ends = share.ragged and "mask" in layouts
    held = max(1, (16 if x.dtype is F64 or share.width == 1 else 24 if masked_ends else 32) // share.width)
    ends = 2 * share.width * share.ragged
    narrowest = max(min(next_power_of_two(vectors), _LINE_BYTES // vector_bytes, WARP), ends)
    team = max(narrowest, next_power_of_two(ceil_div(vectors, held)))
    plain = "mask" not in layouts and held * share.width == 32  # with no mask, a thread can hold twice as much
    if variant == "cluster" or (variant is None and target.sm in (90, 100) and team > _CLUSTER_FROM):
        target.require(90, "the cluster variant")
        if (spread := _spread(share, vectors, held, plain)) or variant:
            require(spread is not None, "narrower rows; use the online variant")
            return SoftmaxConfig("cluster", spread or share, bits)
    if variant == "on-chip" or (variant is None and team <= MAX_BLOCK_THREADS):
        most = MAX_BLOCK_THREADS * held * share.width
        require(team <= MAX_BLOCK_THREADS, f"rows of at most {most} columns; use the online variant")
        team //= 2 if plain and team > 2 * WARP else 1
        own = ceil_div(vectors, team)
        rows = min(held // own, _MOST_ROWS) if team <= WARP else 1
        return SoftmaxConfig("on-chip", replace(share, team=team, vectors=own, rows=rows), bits)

    two_fit = vectors * vector_bytes <= target.sm_shared_bytes // 2 - 12 * 1024
    team = max(WARP, min(next_power_of_two(ceil_div(vectors, held)), 512 if two_fit else MAX_BLOCK_THREADS))
    room = (target.block_shared_bytes - _RESERVED_SHARED_BYTES) // (team * vector_bytes)
    share = replace(
        share,
        team=team,
        vectors=held if x.dtype.size == 2 else max(1, held // 2),
        stashed=min(ceil_div(vectors, team), room),
    )
    return SoftmaxConfig("online", share, bits)


def softmax_candidates(layouts: Layouts, target: Target) -> Iterator[SoftmaxConfig]:
    """Other sizes of team, in each variant."""
    default, online = (configure_softmax(layouts, target, variant) for variant in (None, "online"))
    share = default.share
    vectors = max(layouts["x"].shape[-1] // share.width, 1)
    for team in (1 << power for power in range(11) if 1 << power >= 2 * share.width * share.ragged):
        own = ceil_div(vectors, team)
        for rows in (1, 2, 4, 8) if team <= WARP else (1,):
            if 16 <= own * rows * share.width <= 64 and team < 2 * vectors:
                yield replace(default, variant="on-chip", share=Share(share.width, share.ragged, team, own, rows))
        for blocks in (2, 4, 8) if target.sm >= 90 and team >= 128 else ():
            if 16 <= (spread := ceil_div(vectors, team * blocks)) * share.width <= 64:
                yield replace(
                    default, variant="cluster", share=Share(share.width, share.ragged, team * blocks, spread, 1, blocks)
                )
        if team >= 256 and own >= 4:
            room = online.share.stashed * online.share.team // team
            for stashed in (room, room // 2):
                yield replace(online, share=replace(online.share, team=team, stashed=max(1, min(own, stashed))))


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
    require(_has_vectors(x, x, share) and _has_vectors(y, x, share), f"aligned vectors of {share.width} elements")
    cols, queries = x.shape[-1], x.shape[-2] if x.rank > 1 else 1
    sure = 0
    if config.variant in ("on-chip", "cluster"):
        require(cols // share.width <= share.team * share.vectors, "rows that fit its registers")
        if share.team >= WARP and share.rows == 1:  # such a team can simply leave if it has no row
            least = (cols - (share.width - 1) * share.ragged) // share.width
            sure = next((n for n in (share.vectors, share.vectors - 1) if least >= n * share.team), 0)

    walked = dict(operands)
    if causal:  # a row's number along the second-last axis is one more offset to work out
        walked["query"] = replace(x, strides=tuple(int(axis == x.rank - 2) for axis in range(x.rank)))
    if lse := layouts.get("lse"):
        walked["lse"] = replace(x, strides=(*lse.strides, 0))
    axes = merge_axes(shared_axes(*walked.values())[:-1]) or [Axis(1, (0,) * len(walked))]
    tiling = Tiling.of(tuple(walked), axes, (1,) * len(axes), config.index_bits)
    rows = tiling.count(axes)
    require(index_bits(larger(rows, cols)) <= config.index_bits, "fewer than 2^31 rows and columns")

    mask = operands.get("mask")
    spec = SoftmaxSpec(
        target,
        dtypes=(x.dtype, y.dtype, UNSIGNED[mask.dtype.size] if mask else None),
        contiguous=frozenset(name for name, layout in operands.items() if layout.strides[-1] == 1),
        mask_vectors=mask is not None and _has_vectors(mask, x, share),
        causal=causal is not None,
        tiling=tiling,
        share=share,
        threads=max(share.team // share.blocks, _BLOCK_THREADS if config.variant in ("naive", "on-chip") else 0),
        scaled=scale != 1,
        sure=sure,
        gain=gain,
    )
    built = {"naive": kernels.naive, "online": kernels.online}.get(config.variant, kernels.on_chip)(spec)
    arguments: dict[str, Argument] = {
        **(buffers or {}),
        "rows": rows,
        "cols": cols,
        "scale": scale,
        "diagonal": 0 if causal == "top-left" else cols - queries,
        **{f"{name}_column_stride": layout.strides[-1] for name, layout in operands.items()},
        **tiling.arguments(axes),
    }
    return Plan((built.launch(ceil_div(rows, spec.rows_per_block) * share.blocks, arguments),))
