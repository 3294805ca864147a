"""Picks the variant and the tile for a copy between two strided views."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from gpukit.layouts import Layout, vector_widths
from gpukit.ops.permute import box
from gpukit.ops.permute.kernels import THREADS
from gpukit.ops.permute.runs import Runs, choose_staged_box
from gpukit.ops.permute.walk import Walk, X, Y
from gpukit.ops.problem import Config
from gpukit.ptx.pointers import CACHE_HINTS
from gpukit.sizes import ceil_div, next_power_of_two
from gpukit.targets import BANK_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Target
from gpukit.tiles.indexing import Tiling, index_bits

_SHORTEST_RUN_BYTES = 64  # two sectors; shorter runs are gathered through shared memory
_TILE_BYTES = 16 * 1024
_STAGE_BYTES = 18 * 1024  # a little more, since a box's extents are rounded to share an axis evenly
_SMALLEST_TILE_BYTES = 4 * 1024
# Vectors along a tile's rows. Ragged ones lose a vector and part of a sector, so they are longer.
_ALIGNED_VECTORS = 8
_RAGGED_VECTORS = 16
# By element size, the shortest ragged rows that repay realigning. A copy's must be twice as long.
_SHORTEST_RAGGED_BYTES = {1: 128, 2: 128, 4: 256, 8: 512, 16: math.inf}
_LEAST_FILL = 0.65  # of ragged tiles, on average
_SCALES = (1, 0.5, 0.25, 0.125)  # of the tile that suits a large problem
MOST_CHANNELS = 16  # a vector of each must fit in a thread's registers
_COPIES_PER_THREAD = {1: 32, 2: 16, 4: 16, 8: 8, 16: 4}  # by element size, to keep the memory bus busy


@dataclass(frozen=True)
class CopyTask:
    """y = x, where the two have one shape and differ only in their strides."""

    name: str  # of the kernel
    x: Layout
    y: Layout
    target: Target
    buffers: tuple[str, str] = ("x", "y")

    @property
    def walk(self) -> Walk:
        return Walk.between(self.x, self.y)


@dataclass(frozen=True)
class CopyConfig(Config):
    tile: tuple[int, ...]  # along each axis that is left after merging, y's slowest first
    widen: int = 1  # elements that move as one
    vector: int = 1  # of those, per access
    runs: int = 1  # tiles for each team of lanes in `copy`, and for each block between planes and pixels
    index_bits: int = 32
    grid_order: str = "y"  # neighbouring blocks take tiles that are neighbours in this operand
    cache_hint: str = "none"
    staged: bool = False  # whether a box's runs pass through shared memory as vectors


_Chooser = Callable[[Walk, float], CopyConfig]  # gives a variant's tile, at a scale


def configure_naive(task: CopyTask) -> CopyConfig:
    return _configured(task, _naive, widen=1)


def configure_copy(task: CopyTask) -> CopyConfig:
    return _configured(task, _copy)


def configure_tiled(task: CopyTask) -> CopyConfig:
    return _configured(task, _tiled)


def configure_packed(task: CopyTask) -> CopyConfig:
    return _configured(task, _packed)


def copy_candidates(task: CopyTask) -> Iterator[CopyConfig]:
    """Each variant's tile at other sizes, and the default in the other grid order and with each cache hint."""
    default = _configured(task, _CHOOSERS[preferred_variants(task)[0]])
    for choose, scale in itertools.product(_CHOOSERS.values(), (0.25, 0.5, 1, 2)):
        yield _configured(task, choose, scales=[scale])
    if default.staged:
        yield _configured(task, _box)
    if len(default.tile) > 1:
        yield replace(default, grid_order="x")
    yield from (replace(default, cache_hint=hint) for hint in CACHE_HINTS)


def _configured(task: CopyTask, choose: _Chooser, widen: int = 0, scales: Sequence[float] = _SCALES) -> CopyConfig:
    """The largest tile that fills the chip.

    Neighbours that stay neighbours are first joined into the widest elements, unless `widen` says otherwise.
    """
    widen = widen or task.walk.widest()
    walk = task.walk.widened(widen)
    for scale in scales:
        config = choose(walk, scale)
        tiles = tiling_of(walk, config).count(walk.axes)
        shared_bytes = math.prod(config.tile) * walk.element_bytes * (2 if config.staged else 1)
        fills_chip = not task.target.wants_more_blocks(tiles // tiles_per_block(config), task.x.count)
        if fills_chip and task.target.blocks_with_shared(shared_bytes) >= 2:
            break
    return replace(config, widen=widen, index_bits=index_bits(tiles))


def tiles_per_block(config: CopyConfig) -> int:
    if config.variant == "copy":
        return THREADS // min(config.tile[-1], WARP) * config.runs
    is_interleave = config.variant == "packed" and config.vector > 1
    return THREADS if config.variant == "naive" else config.runs if is_interleave else 1


def ragged_sides(walk: Walk, config: CopyConfig) -> tuple[bool, bool]:
    if config.variant == "tiled":
        return walk.ragged(config.vector)
    return (config.variant == "copy" and config.vector > 1,) * 2


def tiling_of(walk: Walk, config: CopyConfig) -> Tiling:
    """Along ragged rows, tiles overlap by a vector."""
    steps = list(config.tile)
    for axis in itertools.compress(walk.fast_axes(X), ragged_sides(walk, config)):
        steps[axis] = max(config.tile[axis] - config.vector, 1)
    tiling = Tiling.of(("x", "y"), walk.axes, steps, config.index_bits)
    return replace(tiling, order=walk.x_order[::-1]) if config.grid_order == "x" else tiling


def preferred_variants(task: CopyTask) -> list[str]:
    walk = task.walk.widened(task.walk.widest())
    size = walk.element_bytes
    if walk.x_order[0] == walk.last:
        has_long_runs = len(walk.axes) == 1 or walk.axes[-1].extent * size >= _SHORTEST_RUN_BYTES
        is_narrow = size < BANK_BYTES and _copy(walk).vector == 1
        return ["copy" if has_long_runs and not (is_narrow and _staged(walk)) else "packed"]
    tiled = _tiled(walk)
    has_wide_accesses = (tiled.vector > 1 and tiled.vector * size >= BANK_BYTES) or size == VECTOR_BYTES
    is_large_enough = math.prod(tiled.tile) * size >= _SMALLEST_TILE_BYTES
    has_few_channels = _packed(walk).vector > 1
    is_better_packed = has_few_channels or _box_fits_better(walk, tiled)
    return ["tiled" if has_wide_accesses and is_large_enough and not is_better_packed else "packed"]


def _box_fits_better(walk: Walk, tiled: CopyConfig) -> bool:
    """Whether ragged tiles would be largely empty, where a staged box holds the short rows whole, as one long run."""
    room = tiling_of(walk, tiled).count(walk.axes) * math.prod(tiled.tile)
    if not any(walk.ragged(VECTOR_BYTES // walk.element_bytes)) or walk.count >= _LEAST_FILL * room:
        return False
    staged = _staged(walk)
    return staged is not None and any(len(Runs.of(walk, side, staged.tile).inner) > 1 for side in (X, Y))


def _naive(walk: Walk, scale: float) -> CopyConfig:
    return CopyConfig("naive", (1,) * len(walk.axes))


def _copy(walk: Walk, scale: float = 1) -> CopyConfig:
    width = VECTOR_BYTES // walk.element_bytes
    is_long = walk.axes[-1].extent * walk.element_bytes >= 2 * _SHORTEST_RAGGED_BYTES[walk.element_bytes]
    if is_long and walk.can_copy_vectors(width):
        runs = 6 if walk.element_bytes == 1 and len(walk.axes) <= 3 else 4  # as many as the kernel's registers hold
        return CopyConfig("copy", (1,) * walk.last + (WARP * width,), vector=width, runs=math.ceil(scale * runs))
    per_thread = math.ceil(scale * _COPIES_PER_THREAD[walk.element_bytes])
    run = min(next_power_of_two(walk.axes[-1].extent), WARP * per_thread)
    is_partly_empty = 5 * walk.axes[-1].extent < 4 * run
    if walk.element_bytes == 1 and is_partly_empty:  # which would leave too little in flight
        per_thread *= 2
    return CopyConfig("copy", (1,) * walk.last + (run,), runs=min(per_thread // ceil_div(run, WARP), 8))


def _tile_along(walk: Walk, extents: dict[int, int]) -> tuple[int, ...]:
    return tuple(extents.get(axis, 1) for axis in range(len(walk.axes)))


def _transposed_vector(walk: Walk) -> int:
    """The widest that both sides have. Ragged rows are realigned if they are long enough to repay it."""
    widths = vector_widths(walk.element_bytes)
    widest = widths[0]
    ragged_axes = itertools.compress(walk.fast_axes(X), walk.ragged(widest))
    shortest = _SHORTEST_RAGGED_BYTES[walk.element_bytes] / walk.element_bytes
    are_long = all(walk.axes[axis].extent >= shortest for axis in ragged_axes)
    # Its lanes exchange vectors, so the tile needs a square for each lane of a warp.
    squares = math.prod(next_power_of_two(ceil_div(walk.axes[axis].extent, widest)) for axis in walk.fast_axes(X))
    if are_long and squares >= WARP and walk.can_transpose(widest):
        return widest
    return next(width for width in widths if not any(walk.ragged(width)))


def _tiled(walk: Walk, scale: float = 1) -> CopyConfig:
    """As square as the extents allow. Where one axis is short, the tile grows along the other,
    and where both are, along a third."""
    size = walk.element_bytes
    if walk.x_order[0] == walk.last:  # nothing is transposed, and the planner will say so
        return CopyConfig("tiled", _tile_along(walk, {}))
    vector = _transposed_vector(walk)
    is_ragged = dict(zip(walk.fast_axes(X), walk.ragged(vector), strict=True))
    area = min(_TILE_BYTES // size, 16 * THREADS * vector)
    if any(is_ragged.values()):
        runs = [vector * (_RAGGED_VECTORS if ragged else _ALIGNED_VECTORS) for ragged in is_ragged.values()]
        area = max(area, math.prod(runs))
    elif scale * area < WARP * vector**2 and vector > 8:  # smaller squares give a small problem more threads
        vector //= 2
    area = max(int(scale * area), WARP * vector**2)  # a square for each lane of a warp
    if all(is_ragged.values()):  # shorter runs would waste over a seventh of their sectors
        area = max(area, (_ALIGNED_VECTORS * vector) ** 2)

    def most(axis: int) -> int:
        extent = walk.axes[axis].extent
        if is_ragged[axis]:  # its lanes exchange vectors, and so must share a warp
            return min(next_power_of_two(extent + vector), WARP * vector)
        return max(next_power_of_two(extent), vector)

    longer, shorter = sorted(is_ragged, key=lambda axis: not is_ragged[axis])
    extents = {shorter: min(most(shorter), area // min(most(longer), 1 << area.bit_length() // 2))}
    extents[longer] = min(most(longer), area // extents[shorter])
    others = [axis for axis in range(walk.last) if axis not in extents]
    if others and min(extents.values()) * size >= SECTOR_BYTES:
        stacked = max(others, key=lambda axis: walk.axes[axis].extent)
        extents[stacked] = min(next_power_of_two(walk.axes[stacked].extent), area // math.prod(extents.values()))
    return CopyConfig("tiled", _tile_along(walk, extents), vector=vector)


def pixel_side(config: CopyConfig) -> int:
    """For the kernel between planes and pixels: the side whose fastest axis is the channels."""
    return X if config.tile[-1] > MOST_CHANNELS else Y


def fewest_pixels(width: int) -> int:
    """In a tile. They fill one phase of shared memory, and cannot be mistaken for channels."""
    return max(_ALIGNED_VECTORS * width, 2 * MOST_CHANNELS)


def interleaves(walk: Walk, side: int) -> bool:
    """Whether `side` holds pixels of a few channels, and the other side a plane for each, all in whole vectors."""
    channels, pixels = walk.fast_axes(side)
    width = VECTOR_BYTES // walk.element_bytes
    return (
        width > 1
        and channels != pixels
        and walk.axes[channels].extent <= MOST_CHANNELS
        and walk.has_vectors(side, channels, width, joined=pixels)
        and walk.has_vectors(1 - side, pixels, width)
    )


def _packed(walk: Walk, scale: float = 1) -> CopyConfig:
    width = VECTOR_BYTES // walk.element_bytes
    for side in (X, Y):
        channels, pixels = walk.fast_axes(side)
        vectors = walk.axes[pixels].extent // width
        if interleaves(walk, side) and vectors * width >= fewest_pixels(width):
            threads = max(int(scale * 128), WARP)
            lanes = min(threads, next_power_of_two(vectors))
            tile = _tile_along(walk, {channels: walk.axes[channels].extent, pixels: lanes * width})
            return CopyConfig("packed", tile, vector=width, runs=threads // lanes)
    return _staged(walk, scale) or _box(walk, scale)


def _box(walk: Walk, scale: float = 1) -> CopyConfig:
    return CopyConfig("packed", box.choose_box(walk, int(scale * THREADS * _COPIES_PER_THREAD[walk.element_bytes])))


def _staged(walk: Walk, scale: float = 1) -> CopyConfig | None:
    """None where the elements are wide enough as they are, or the runs too short to repay their heads and tails.

    A tiny array gains nothing either, and a plain box's PTX suits more sizes.
    """
    size = walk.element_bytes
    if size > BANK_BYTES or walk.count * size < _SMALLEST_TILE_BYTES:
        return None
    tile = choose_staged_box(walk, int(scale * _STAGE_BYTES / size))
    shortest = min(Runs.of(walk, side, tile).length for side in (X, Y))
    if shortest * size >= _SHORTEST_RUN_BYTES:
        return CopyConfig("packed", tile, staged=True)
    return _staged(walk, 2 * scale) if scale < 1 else None


_CHOOSERS: dict[str, _Chooser] = {"copy": _copy, "tiled": _tiled, "packed": _packed}
