"""The choices that a contraction is planned with."""

import math
from dataclasses import dataclass, field

from gpukit.ops.contract.block_tile import Tile
from gpukit.ops.contract.direct import Block
from gpukit.ops.contract.nest import Nest
from gpukit.ops.problem import Config
from gpukit.sizes import ceil_div

VARIANTS = ("naive", "direct", "tiled", "mma", "wgmma")
_MOST_SPLITS = 8192


@dataclass(frozen=True)
class ContractConfig(Config):
    tile: Tile = field(default_factory=lambda: Tile(32, 32, 16, 3, 4, 4))  # for the variants that use shared memory
    block: Block = field(default_factory=Block)  # for the others
    splits: int = 1  # parts of the depth, which a second kernel merges
    cluster: int = 1  # blocks that share their columns, for wgmma
    index_bits: int = 32


def tile_count(nest: Nest, tile: Tile) -> int:
    down, across = ceil_div(nest.count(nest.rows), tile.rows), ceil_div(nest.count(nest.columns), tile.columns)
    return nest.count(nest.batch) * down * across


def team_count(nest: Nest, block: Block) -> int:
    return math.prod(ceil_div(nest.extents[axis], block.spans.get(axis, 1)) for axis in nest.outputs)


def splits_to_fill(nest: Nest, workers: int, room: int, shortest: int) -> int:
    """A long depth is split when the output has work for fewer `workers` than the chip has `room` for."""
    return max(1, min(room // max(workers, 1), nest.count(nest.depth) // shortest, _MOST_SPLITS))
