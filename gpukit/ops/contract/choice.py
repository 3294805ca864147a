"""Picks a contraction's variant, and lists what tuning may try in its place."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from gpukit.errors import UnsupportedError
from gpukit.ops.contract.config import ContractConfig, splits_to_fill, tile_count
from gpukit.ops.contract.contraction import Contraction
from gpukit.ops.contract.direct import Block
from gpukit.ops.contract.direct_sizing import Blocker
from gpukit.ops.contract.nest import Nest
from gpukit.ops.contract.tensor_cores import mma_obstacle, wgmma_obstacle
from gpukit.ops.contract.tile_sizing import WARPGROUP_TILES, Tiler, configure_wgmma
from gpukit.sizes import ceil_div
from gpukit.targets import Target
from gpukit.tiles.indexing import index_bits

_OBSTACLES = {"mma": mma_obstacle, "wgmma": wgmma_obstacle}
# Where shared memory starts to pay: the output matrix's narrower side and its area, and the depth.
_SMALLEST = {"tiled": (8, 512, 8), "mma": (2, 128, 8)}


def configure_contraction(contraction: Contraction, nest: Nest, target: Target, variant: str | None) -> ContractConfig:
    variant = variant or _fastest_variant(contraction, nest, target)
    if variant in _OBSTACLES and (need := _OBSTACLES[variant](contraction, nest, target)):
        raise UnsupportedError(f"the {variant} variant needs {need}")
    match variant:
        case "naive":
            block = Block(nest.outputs, filter=None if nest.depth else ())
            return ContractConfig(variant, block=block, index_bits=index_bits(nest.reach()))
        case "direct":
            blocker = Blocker(contraction, nest, target)
            return blocker.configure(blocker.best())
        case "wgmma":
            return configure_wgmma(nest, target)
    tiler = Tiler(contraction, nest, target, variant)
    return tiler.configure(tiler.best())


def _fastest_variant(contraction: Contraction, nest: Nest, target: Target) -> str:
    variant = "tiled" if mma_obstacle(contraction, nest, target) else "mma"
    rows, columns, depth = map(nest.count, (nest.rows, nest.columns, nest.depth))
    side, area, terms = _SMALLEST[variant]
    if min(rows, columns) < side or rows * columns < area or depth < terms:
        return "direct"
    return variant if wgmma_obstacle(contraction, nest, target) or _wastes_wgmma(nest, target) else "wgmma"


def _wastes_wgmma(nest: Nest, target: Target) -> bool:
    """Only mma packs several short axes into one tile, has tiles for tiny matrices, and splits a long depth."""
    tile, groups = WARPGROUP_TILES[-1], (nest.rows, nest.columns)
    has_short_axes = any(len(group) > 1 and nest.extents[group[-1]] < tile.rows for group in groups)
    is_many_tiny = nest.count(nest.batch) > target.gpu.sms and max(map(nest.count, groups)) <= tile.rows // 2
    is_mostly_depth = splits_to_fill(nest, tile_count(nest, tile), target.gpu.sms, shortest=1024) >= 4
    return has_short_axes or is_many_tiny or is_mostly_depth


def contraction_candidates(contraction: Contraction, nest: Nest, target: Target) -> Iterator[ContractConfig]:
    default = configure_contraction(contraction, nest, target, None)
    if default.variant == "wgmma":
        yield from (replace(default, tile=tile, cluster=size) for tile in WARPGROUP_TILES for size in (1, 2))
        yield configure_contraction(contraction, nest, target, "mma")
        return
    if default.variant == "direct":
        yield from _other_blocks(Blocker(contraction, nest, target), default.block)
    else:
        yield from _other_tiles(Tiler(contraction, nest, target, default.variant), default)
    if default.splits > 1:
        yield from (replace(default, splits=splits) for splits in (default.splits // 2, 2 * default.splits))


def _other_blocks(blocker: Blocker, block: Block) -> Iterator[ContractConfig]:
    heights = (ceil_div(block.rows, 2), block.rows, 2 * block.rows) if block.row else (1,)
    for rows, unroll in itertools.product(heights, (1, 2, 4, 8) if block.filter is None else (1,)):
        yield blocker.configure(replace(block, rows=rows, unroll=unroll))


def _other_tiles(tiler: Tiler, default: ContractConfig) -> Iterator[ContractConfig]:
    """Those within a factor of two of the default's area, and the default's at other depths and stages."""
    own = default.tile
    for tile in tiler.fitting():
        if 0.5 <= tile.rows * tile.columns / (own.rows * own.columns) <= 2:
            yield tiler.configure(tile)
    for depth, stages in itertools.product((own.depth, 2 * own.depth), (2, 3, 4)):
        yield tiler.configure(replace(own, depth=depth, stages=stages))
