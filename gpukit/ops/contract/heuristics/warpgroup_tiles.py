"""Picks the tile of the wgmma kernel, its schedule and its cluster, and how to split its last wave."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gpukit.ops.contract.frontend.contraction import SCALE_BLOCK, scale_name
from gpukit.ops.contract.frontend.loop_nest import LoopNest
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask, promotes, tile_count
from gpukit.ops.contract.heuristics.operand_paths import WgmmaPaths
from gpukit.ops.contract.kernels.spec import Tile
from gpukit.sizes import ceil_div
from gpukit.tiles.smem import panel_columns

# Largest first. A step is one panel deep, which is 64 elements of 16 bits.
WARPGROUP_TILES = (
    Tile(128, 256, 64, 4, 64, 256),
    Tile(128, 192, 64, 4, 64, 192),
    Tile(128, 128, 64, 6, 64, 128),
    Tile(64, 256, 64, 5, 64, 256),
    Tile(64, 192, 64, 6, 64, 192),
    Tile(64, 128, 64, 8, 64, 128),
    Tile(128, 64, 64, 8, 64, 64),
    Tile(64, 64, 64, 8, 64, 64),
)
PING_PONG_TILES = (
    Tile(128, 192, 64, 4, 128, 192),
    Tile(128, 128, 64, 4, 128, 128),
)
MOST_SPLITS = 16  # one thread adds up all the parts of a result
_FEWEST_STEPS = 4  # in a part
# In the units of `_step_cost`, of which about 44 make a cycle.
_FETCH_COST = 32  # of one row of a tile. It is why a large tile is worth some idle SMs
_MERGE_LAUNCH_COST = 260_000
_PARTIAL_SUM_COST = 11  # for an SM to store one, and to read it again
_RESULT_COST = 2  # to store one of 16 bits. A wider one takes about three times as long
_LANE_STORE_COST = 2  # more, without the TMA
_ADDEND_COST = 6
_ACTIVATION_COST = 6  # of one that has an exponential
_PANEL_ROW_COST = 3.4  # for the whole GPU to move 128 bytes to or from memory
_L2_ROW_COST = 1.15  # the same, from L2 to an SM or to a cluster
_EXPOSED_SHARE = 0.1  # of the SM's work or the memory's, whichever is shorter, that the other does not hide
_LEAST_GAIN = 1.05  # that is worth split-K's second kernel
_PING_PONG_COST = 1.02  # so that the plainer schedule wins a tie


def _step_cost(tile: Tile) -> int:
    return tile.rows * tile.columns + _FETCH_COST * (tile.rows + tile.columns)


def most_columns(nest: LoopNest) -> int:
    """Promotion takes a second accumulator, and a warp's columns must share their block of scales."""
    scale = nest.block_scale(nest.right)
    if scale and not scale.gathered_axes.isdisjoint(nest.columns):
        return SCALE_BLOCK
    return 192 if promotes(nest) else 256


def ping_pong_obstacle(paths: WgmmaPaths, tile: Tile) -> str | None:
    """One warpgroup's registers must hold the whole tile. Promotion would need it twice."""
    if promotes(paths.nest):
        return "ping_pong=false, for fp8 or for scales that change along k"
    most = 128 * (128 if paths.gathers_left else 192)
    if tile.rows > 128 or tile.rows * tile.columns > most:
        return f"at most 128 rows and {most} results in a tile, for ping_pong"
    return None


@dataclass(frozen=True)
class _Chooser:
    task: ContractionTask
    paths: WgmmaPaths

    @classmethod
    def of(cls, task: ContractionTask) -> "_Chooser":
        return cls(task, WgmmaPaths.of(task))

    def ranked(self) -> list[ContractConfig]:
        """A Config for each tile of each schedule, the one with which the busiest SM ends soonest first."""
        nest = self.paths.nest
        depth = panel_columns(nest.sources[0].dtype)
        tiles = [(tile, False) for tile in WARPGROUP_TILES if tile.columns <= most_columns(nest)]
        tiles += [(tile, True) for tile in PING_PONG_TILES if self._fits_a_warpgroup(tile)]
        unsplit = (ContractConfig("wgmma", replace(tile, depth=depth), ping_pong=turns) for tile, turns in tiles)
        return sorted((self._split(config) for config in unsplit), key=self._time)

    def most_splits(self, tile: Tile) -> int:
        nest = self.paths.nest
        return min(MOST_SPLITS, max(nest.count(nest.depth) // (tile.depth * _FEWEST_STEPS), 1))

    def _fits_a_warpgroup(self, tile: Tile) -> bool:
        """Beside the widest tile's sums, there are no registers for scales, or for c and the lanes' own stores."""
        operands = self.paths.nest.operands
        has_scales = any(scale_name(name) in operands for name in (self.paths.nest.left, self.paths.nest.right))
        is_crowded = has_scales or ("c" in operands and "y" not in self.paths.by_tma)
        return not ping_pong_obstacle(self.paths, tile) and not (is_crowded and tile.columns > 128)

    def _split(self, config: ContractConfig) -> ContractConfig:
        counts = range(1, self.most_splits(config.tile) + 1)
        return min((self._clustered(replace(config, splits=splits)) for splits in counts), key=self._time)

    def _clustered(self, config: ContractConfig) -> ContractConfig:
        """Blocks pair up if they fill the chip, and few are left over."""
        nest = self.paths.nest
        down = ceil_div(nest.count(nest.rows), config.tile.rows)
        fills = 2 * tile_count(nest, config.tile) * config.splits > self.task.target.gpu.sms
        return replace(config, cluster=2 if (down % 2 == 0 or down > 32) and fills else 1)

    @cached_property
    def _result_cost(self) -> float:
        """What the epilogue of one result costs an SM."""
        operands = self.paths.nest.operands
        cost = _RESULT_COST * (1 if operands["y"].dtype.size <= 2 else 3)
        cost += _LANE_STORE_COST * ("y" not in self.paths.by_tma)
        cost += _ADDEND_COST * ("c" in operands)
        return cost + _ACTIVATION_COST * (self.task.contraction.epilogue.activation not in (None, "relu"))

    def _rows_loaded(self, config: ContractConfig) -> float:
        """By a block in one step. The blocks of a cluster share the columns."""
        nest = self.paths.nest
        rows = min(config.tile.rows, nest.count(nest.rows))
        columns = min(config.tile.columns, nest.count(nest.columns))
        return rows + columns / config.cluster

    def _time(self, config: ContractConfig) -> float:
        """A model of the busiest SM's time. More SMs gain little once the memory is the limit."""
        nest = self.paths.nest
        tile = config.tile
        sms = self.task.target.gpu.sms
        steps = ceil_div(nest.count(nest.depth), tile.depth)
        area = min(tile.rows, nest.count(nest.rows)) * tile.columns
        tiles = tile_count(nest, replace(tile, rows=tile.rows * config.cluster)) * config.cluster  # with the spare ones
        full_waves, rest = divmod(tiles - 1, sms)
        rounds = ceil_div((rest + 1) * config.splits, sms)
        products = (full_waves * steps + rounds * ceil_div(steps, config.splits)) * _step_cost(tile)
        loads = tiles * steps * self._rows_loaded(config) * _L2_ROW_COST
        mainloops = max(products, loads)
        epilogue = area * self._result_cost
        epilogues = (full_waves + 1) * epilogue
        if config.ping_pong:  # one warpgroup takes twice as long over an epilogue, and the last one is not hidden
            work = max(mainloops + 2 * epilogue, mainloops / 2 + epilogues + epilogue)
        else:
            work = mainloops + epilogues

        left, right = (nest.count(nest.batch + side) * steps for side in (nest.rows, nest.columns))
        if self.paths.gathers_left:  # overlapping windows find each other's elements in L2
            left = min(left, ceil_div(self.task.layouts[nest.left].count, tile.depth))
        written = nest.count(nest.outputs) / panel_columns(nest.operands["y"].dtype)
        memory = (left + right + written) * _PANEL_ROW_COST
        time = max(work, memory) + _EXPOSED_SHARE * min(work, memory)
        if config.splits > 1:
            time = (time + _MERGE_LAUNCH_COST + rounds * area * _PARTIAL_SUM_COST) * _LEAST_GAIN
        return time * (_PING_PONG_COST if config.ping_pong else 1)


def configure_wgmma(task: ContractionTask) -> ContractConfig:
    return _Chooser.of(task).ranked()[0]


def wgmma_candidates(task: ContractionTask) -> Iterator[ContractConfig]:
    chooser = _Chooser.of(task)
    for config in chooser.ranked():
        yield from (replace(config, cluster=size) for size in (1, 2))
        tiles = tile_count(chooser.paths.nest, config.tile)
        filling = min(task.target.gpu.sms // tiles, chooser.most_splits(config.tile))
        yield from (replace(config, splits=splits) for splits in {1, max(filling, 1)} - {config.splits})
