"""What each mode of split-K needs on mma.sync, and how many of its blocks make a wave."""

import math

from gpukit.ops.contract.frontend.loop_nest import LoopNest
from gpukit.ops.contract.heuristics.config import ContractConfig, tile_count
from gpukit.ops.contract.kernels.spec import ALL_TILES, IN_CLUSTER, Tile
from gpukit.sizes import ceil_div
from gpukit.targets import Feature, Target
from gpukit.tiles.indexing import index_bits

CLUSTER_SPLITS = (2, 4, 8)
_LEAST_TILE = 512  # results: a vector for each thread of a block that merges them
_MOST_PAIRED_WARPS = 4  # two blocks of more would not have registers enough


def is_plain(nest: LoopNest) -> bool:
    """Whether it is a product of matrices, which every mode can split."""
    is_gathered = any(source.gathers for source in nest.sources)
    has_single_axes = len(nest.rows) <= len(nest.columns) == len(nest.depth) == 1
    return has_single_axes and not is_gathered and index_bits(nest.reach()) == 32


def split_mode_obstacle(nest: LoopNest, target: Target, config: ContractConfig) -> str | None:
    mode = config.split_k
    if mode in (None, ALL_TILES):
        return None
    needs = {
        "one axis of columns": len(nest.columns) == 1,
        "32-bit indices": config.index_bits == index_bits(nest.reach()) == 32,
        f"a tile of at least {_LEAST_TILE} results": config.tile.rows * config.tile.columns >= _LEAST_TILE,
        Feature.CLUSTER.targets: mode != IN_CLUSTER or target.has(Feature.CLUSTER),
        "splits of 2, 4 or 8": mode != IN_CLUSTER or config.splits in CLUSTER_SPLITS,
    }
    return next((f"{need}, for split_mode={mode}" for need, is_met in needs.items() if not is_met), None)


def two_fit_an_sm(nest: LoopNest, target: Target, tile: Tile) -> bool:
    left, right = nest.sources
    has_shared = target.blocks_with_shared(tile.pipeline_bytes(left.dtype, right.dtype)) >= 2
    return has_shared and math.prod(tile.owners) <= _MOST_PAIRED_WARPS


def mma_wave(nest: LoopNest, target: Target, tile: Tile) -> int:
    return max(target.gpu.sms, 1) * (2 if two_fit_an_sm(nest, target, tile) else 1)


def busiest_sm(nest: LoopNest, target: Target, tile: Tile, splits: int) -> tuple[int, int]:
    """How many whole tiles it takes, and then how many parts of the last wave's."""
    sms = max(target.gpu.sms, 1)
    last = last_wave(nest, target, tile)
    return (tile_count(nest, tile) - last) // sms, ceil_div(last * splits, sms)


def last_wave(nest: LoopNest, target: Target, tile: Tile) -> int:
    """How many tiles it has."""
    return (tile_count(nest, tile) - 1) % mma_wave(nest, target, tile) + 1
