"""Turns a copy between two strided views into a launch, and holds the table of its variants."""

import math
from collections.abc import Callable
from functools import partial

from gpukit.layouts import Layout
from gpukit.ops.permute import box, heuristics, kernels
from gpukit.ops.permute.heuristics import CopyConfig, CopyTask
from gpukit.ops.permute.kernels import CopySpec
from gpukit.ops.permute.runs import Runs, inner_corners
from gpukit.ops.permute.staged import staged
from gpukit.ops.permute.tiled import tiled
from gpukit.ops.permute.walk import Walk, X, Y
from gpukit.ops.problem import require
from gpukit.ops.variants import Variant, VariantTable
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.ptx.builder import Built
from gpukit.sizes import ceil_div
from gpukit.targets import WARP, Target
from gpukit.tiles.indexing import index_bits

Build = Callable[[Walk, CopyConfig, CopySpec], Built]


def _plan(build: Build, task: CopyTask, config: CopyConfig) -> Plan:
    if task.x.count == 0:
        return Plan()
    walk = task.walk
    require(walk.can_widen(config.widen), f"aligned runs of {config.widen} elements")
    walk = walk.widened(config.widen)
    require(len(config.tile) == len(walk.axes), f"{len(config.tile)} axes that do not merge")
    tiling = heuristics.tiling_of(walk, config)
    tiles = tiling.count(walk.axes)
    require(index_bits(tiles) <= config.index_bits, "fewer than 2^31 tiles")
    ragged = heuristics.ragged_sides(walk, config)
    size = walk.element_bytes
    spec = CopySpec(task.name, task.target, size, tiling, walk.x_order, config.vector, ragged, config.cache_hint)
    built = build(walk, config, spec)
    pointers = {"x": AddressOf(task.buffers[X]), "y": AddressOf(task.buffers[Y])}
    arguments: dict[str, Argument] = {**pointers, **tiling.arguments(walk.axes), "tiles": tiles}
    if config.staged:
        arguments |= inner_corners(walk, config.tile)
    return Plan((built.launch(ceil_div(tiles, heuristics.tiles_per_block(config)), arguments),))


def _build_naive(walk: Walk, config: CopyConfig, spec: CopySpec) -> Built:
    return kernels.naive(spec)


def _build_copy(walk: Walk, config: CopyConfig, spec: CopySpec) -> Built:
    if config.vector == 1:
        return kernels.copy(spec, config.runs)
    require(walk.can_copy_vectors(config.vector), "contiguous rows of at least 4 vectors of 16 bytes")
    return kernels.ragged_copy(spec, config.runs)


def _build_tiled(walk: Walk, config: CopyConfig, spec: CopySpec) -> Built:
    require(walk.x_order[0] != walk.last, "different fastest axes in x and y; use the copy or packed variant")
    width = config.vector
    require(walk.can_transpose(width), f"aligned vectors of {width} elements")
    if any(spec.ragged):
        runs = [config.tile[axis] for axis, is_ragged in zip(walk.fast_axes(X), spec.ragged, strict=True) if is_ragged]
        require(all(2 * width <= run <= WARP * width for run in runs), f"2 to {WARP} vectors along ragged rows")
        require(math.prod(config.tile) >= WARP * width**2, f"a tile of {WARP * width**2} elements, for ragged rows")
    return tiled(spec, config.tile)


def _build_packed(walk: Walk, config: CopyConfig, spec: CopySpec) -> Built:
    if config.staged:
        sides = Runs.of(walk, X, config.tile), Runs.of(walk, Y, config.tile)
        require(all(runs.length >= runs.width > 1 for runs in sides), "runs of 16 bytes in x and y, to be staged")
        return staged(spec, sides)
    if config.vector == 1:
        return box.packed(spec)
    side = heuristics.pixel_side(config)
    channels, _ = walk.fast_axes(side)
    fits = heuristics.interleaves(walk, side) and walk.axes[channels].extent == config.tile[channels]
    require(fits, "the same channels")
    return kernels.interleave(spec, side, config.runs)


VARIANTS = VariantTable[CopyTask, CopyConfig](
    {
        "naive": Variant(heuristics.configure_naive, partial(_plan, _build_naive)),
        "copy": Variant(heuristics.configure_copy, partial(_plan, _build_copy)),
        "tiled": Variant(heuristics.configure_tiled, partial(_plan, _build_tiled)),
        "packed": Variant(heuristics.configure_packed, partial(_plan, _build_packed)),
    },
    heuristics.preferred_variants,
)


def plan_copy(name: str, x: Layout, y: Layout, target: Target, buffers: tuple[str, str]) -> Plan:
    """The default copy, for another op that needs an operand in another layout."""
    task = CopyTask(name, x, y, target, buffers)
    return VARIANTS.plan(task, VARIANTS.configure(task))
