"""Picks the kernel and the tile for a copy between two strided views."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gpukit.layouts import Layout, vector_widths
from gpukit.ops.permute import box, kernels
from gpukit.ops.permute.kernels import THREADS, CopySpec
from gpukit.ops.permute.walk import Walk, X, Y
from gpukit.ops.problem import Config, require
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.ptx.builder import Built
from gpukit.sizes import ceil_div, next_power_of_two
from gpukit.targets import BANK_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Target
from gpukit.tiles.indexing import Tiling, index_bits

VARIANTS = ("naive", "copy", "tiled", "packed")

_SHORTEST_RUN_BYTES = 64  # two sectors; shorter runs are gathered through shared memory
_TILE_BYTES = 16 * 1024
_SMALLEST_TILE_BYTES = 4 * 1024
_MOST_CHANNELS = 16  # a vector of each must fit in a thread's registers
_COPIES_PER_THREAD = {1: 32, 2: 16, 4: 16, 8: 8, 16: 4}  # by element size, to keep the memory bus busy


@dataclass(frozen=True)
class CopyConfig(Config):
    tile: tuple[int, ...]  # along each axis that is left after merging, y's slowest first
    widen: int = 1  # elements that move as one
    vector: int = 1  # of those, per access
    runs: int = 1  # for `copy`: tiles per team of lanes
    index_bits: int = 32


def configure_copy(x: Layout, y: Layout, variant: str | None) -> CopyConfig:
    return _configured(Walk.between(x, y), _CONFIGURE[variant] if variant else _fastest)


def copy_candidates(x: Layout, y: Layout) -> Iterator[CopyConfig]:
    for configure in (_copy, _tiled, _packed):
        for scale in (0.5, 1, 2):
            yield _configured(Walk.between(x, y), functools.partial(configure, scale=scale))


def _configured(walk: Walk, configure: Callable[[Walk], CopyConfig]) -> CopyConfig:
    widen = 1 if configure is _naive else walk.widest()
    config = configure(walk := walk.widened(widen))
    return replace(config, widen=widen, index_bits=index_bits(_tiling(walk, config).count(walk.axes)))


def plan_copy(
    name: str, x: Layout, y: Layout, target: Target, config: CopyConfig, buffers: tuple[str, str] = ("x", "y")
) -> Plan:
    if x.count == 0:
        return Plan()
    walk = Walk.between(x, y)
    require(walk.can_widen(config.widen), f"aligned runs of {config.widen} elements")
    walk = walk.widened(config.widen)
    require(len(config.tile) == len(walk.axes), f"{len(config.tile)} axes that do not merge")
    tiling = _tiling(walk, config)
    tiles = tiling.count(walk.axes)
    require(index_bits(tiles) <= config.index_bits, "fewer than 2^31 tiles")
    spec = CopySpec(name, target, walk.element_bytes, tiling, walk.x_order, config.vector)
    built, tiles_per_block = _build(walk, config, spec)
    pointers = {"x": AddressOf(buffers[X]), "y": AddressOf(buffers[Y])}
    arguments: dict[str, Argument] = {**pointers, **tiling.arguments(walk.axes), "tiles": tiles}
    return Plan((built.launch(ceil_div(tiles, tiles_per_block), arguments),))


def _build(walk: Walk, config: CopyConfig, spec: CopySpec) -> tuple[Built, int]:
    if config.variant == "naive":
        return kernels.naive(spec), THREADS
    if config.variant == "copy":
        return kernels.copy(spec, config.runs), THREADS // min(config.tile[-1], WARP) * config.runs
    if config.variant == "tiled":
        require(walk.x_order[0] != walk.last, "different fastest axes in x and y; use the copy or packed variant")
        require(_transposes_vectors(walk, config.vector), f"aligned vectors of {config.vector} elements")
        return kernels.tiled(spec), 1
    if config.vector == 1:
        return box.packed(spec), 1
    side = X if config.tile[-1] > _MOST_CHANNELS else Y
    channels = _fast_axes(walk, side)[0]
    require(_interleaves(walk, side) and walk.axes[channels].extent == config.tile[channels], "the same channels")
    return kernels.interleave(spec, side), 1


def _tiling(walk: Walk, config: CopyConfig) -> Tiling:
    return Tiling.of(("x", "y"), walk.axes, config.tile, config.index_bits)


def _fastest(walk: Walk) -> CopyConfig:
    size = walk.element_bytes
    if walk.x_order[0] == walk.last:
        long_runs = len(walk.axes) == 1 or walk.axes[-1].extent * size >= _SHORTEST_RUN_BYTES
        return _copy(walk) if long_runs else _packed(walk)
    packed, tiled = _packed(walk), _tiled(walk)
    wide = (tiled.vector > 1 and tiled.vector * size >= BANK_BYTES) or size == VECTOR_BYTES
    return tiled if wide and packed.vector == 1 and math.prod(tiled.tile) * size >= _SMALLEST_TILE_BYTES else packed


def _naive(walk: Walk) -> CopyConfig:
    return CopyConfig("naive", (1,) * len(walk.axes))


def _copy(walk: Walk, scale: float = 1) -> CopyConfig:
    per_thread = int(scale * _COPIES_PER_THREAD[walk.element_bytes])
    run = min(next_power_of_two(walk.axes[-1].extent), WARP * per_thread)
    if (
        walk.element_bytes == 1 and 5 * walk.axes[-1].extent < 4 * run
    ):  # its empty part would leave too little in flight
        per_thread *= 2
    return CopyConfig("copy", (1,) * walk.last + (run,), runs=min(per_thread // ceil_div(run, WARP), 8))


def _tile_along(walk: Walk, extents: dict[int, int]) -> tuple[int, ...]:
    return tuple(extents.get(axis, 1) for axis in range(len(walk.axes)))


def _fast_axes(walk: Walk, side: int) -> tuple[int, int]:
    """That side's fastest axis, and the other's."""
    return (walk.x_order[0], walk.last) if side == X else (walk.last, walk.x_order[0])


def _transposes_vectors(walk: Walk, width: int) -> bool:
    return walk.has_vectors(X, walk.x_order[0], width) and walk.has_vectors(Y, walk.last, width)


def _tiled(walk: Walk, scale: float = 1) -> CopyConfig:
    """As square as the extents allow. Where one axis is short, the tile grows along the other,
    and where both are, along a third."""
    size, (along_x, along_y) = walk.element_bytes, _fast_axes(walk, X)
    vector = next(width for width in vector_widths(size) if _transposes_vectors(walk, width))
    area = int(scale * min(_TILE_BYTES // size, 16 * THREADS * vector))
    most_x, most_y = (max(next_power_of_two(walk.axes[axis].extent), vector) for axis in (along_x, along_y))
    tile_y = min(most_y, area // min(most_x, next_power_of_two(math.isqrt(area))))
    extents = {along_x: min(most_x, area // tile_y), along_y: tile_y}
    others = [axis for axis in range(walk.last) if axis != along_x]
    if others and min(extents.values()) * size >= SECTOR_BYTES:
        stacked = max(others, key=lambda axis: walk.axes[axis].extent)
        extents[stacked] = min(next_power_of_two(walk.axes[stacked].extent), area // math.prod(extents.values()))
    return CopyConfig("tiled", _tile_along(walk, extents), vector=vector)


def _interleaves(walk: Walk, side: int) -> bool:
    """Whether `side` holds pixels of a few channels, and the other side a plane for each, all in whole vectors."""
    (channels, pixels), width = _fast_axes(walk, side), VECTOR_BYTES // walk.element_bytes
    return (
        width > 1
        and channels != pixels
        and walk.axes[channels].extent <= _MOST_CHANNELS
        and walk.has_vectors(side, channels, width, joined=pixels)
        and walk.has_vectors(1 - side, pixels, width)
    )


def _packed(walk: Walk, scale: float = 1) -> CopyConfig:
    width = VECTOR_BYTES // walk.element_bytes
    for side in (X, Y):
        channels, pixels = _fast_axes(walk, side)
        if _interleaves(walk, side) and walk.axes[pixels].extent >= WARP * width:
            threads = min(int(scale * 128), next_power_of_two(walk.axes[pixels].extent // width))
            tile = _tile_along(walk, {channels: walk.axes[channels].extent, pixels: threads * width})
            return CopyConfig("packed", tile, vector=width)
    return CopyConfig("packed", box.choose_box(walk, int(scale * THREADS * _COPIES_PER_THREAD[walk.element_bytes])))


_CONFIGURE: dict[str, Callable[[Walk], CopyConfig]] = {
    "naive": _naive,
    "copy": _copy,
    "tiled": _tiled,
    "packed": _packed,
}
