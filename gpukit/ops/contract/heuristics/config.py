"""What a contraction's planner is given: the task, and the Config that the heuristics or the tuner chose."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpukit.dtypes import FP8S
from gpukit.layouts import Layouts
from gpukit.ops.contract.frontend.contraction import Contraction
from gpukit.ops.contract.frontend.loop_nest import LoopNest
from gpukit.ops.contract.kernels.halo_spec import HaloTile
from gpukit.ops.contract.kernels.spec import ALL_TILES, LAST_WAVE, RegisterBlock, Tile
from gpukit.ops.problem import Config
from gpukit.plan import AddressOf
from gpukit.sizes import ceil_div
from gpukit.targets import Target

_MOST_SPLITS = 8192


@dataclass(frozen=True)
class ContractionTask:
    contraction: Contraction
    layouts: Layouts
    nest: LoopNest
    target: Target
    addresses: Mapping[str, AddressOf]  # of the operands that are not in buffers of their own names
    is_empty: bool  # whether there is no result to compute

    @classmethod
    def of(
        cls, contraction: Contraction, layouts: Layouts, target: Target, addresses: Mapping[str, AddressOf] = {}
    ) -> "ContractionTask":
        is_empty = layouts["y"].count == 0
        return cls(contraction, layouts, LoopNest.of(contraction, layouts), target, addresses, is_empty)


@dataclass(frozen=True)
class ContractConfig(Config):
    tile: Tile = field(default_factory=lambda: Tile(32, 32, 16, 3, 4, 4))  # for the variants that use shared memory
    block: RegisterBlock = field(default_factory=RegisterBlock)  # for the others
    splits: int = 1  # of the depth: split-K. On wgmma, only the last wave's tiles are split
    cluster: int = 1  # blocks that share their columns, for wgmma
    index_bits: int = 32
    repack: bool = False  # for mma: whether a source that is slow to load is copied first
    ping_pong: bool = False  # for wgmma: whether each consumer warpgroup takes whole tiles, in turn
    rescan: bool = False  # for tiled: whether winning indices are found in two passes
    halo: HaloTile = field(default_factory=HaloTile)  # for the variant of that name
    split_mode: str = ALL_TILES  # for mma

    @property
    def split_k(self) -> str | None:
        """Split-K's mode, if there is a split."""
        if self.splits == 1:
            return None
        return LAST_WAVE if self.variant == "wgmma" else self.split_mode

    @property
    def on_tensor_cores(self) -> bool:
        return self.variant in ("mma", "wgmma", "halo")


def promotes(nest: LoopNest) -> bool:
    """Whether the tensor cores start from zero at each step, and the ordinary cores add the steps up."""
    return nest.sources[0].dtype in FP8S or nest.has_block_scales


def tile_count(nest: LoopNest, tile: Tile) -> int:
    down = ceil_div(nest.count(nest.rows), tile.rows)
    across = ceil_div(nest.count(nest.columns), tile.columns)
    return nest.count(nest.batch) * down * across


def team_count(nest: LoopNest, block: RegisterBlock) -> int:
    return math.prod(ceil_div(nest.extents[axis], block.spans.get(axis, 1)) for axis in nest.outputs)


def splits_to_fill(nest: LoopNest, workers: int, room: int, shortest: int) -> int:
    """Split-K's count. A long depth is split when the output has work for fewer `workers` than there is `room` for."""
    return max(1, min(room // max(workers, 1), nest.count(nest.depth) // shortest, _MOST_SPLITS))
