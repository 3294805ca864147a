"""Picks the tile and the split of a skinny product on mma.sync, such as a decoding step's.

Its time is that of reading the larger operand once, if every SM takes part. So its tiles are narrow and deep.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpukit.dtypes import F32
from gpukit.ops.contract.frontend.contraction import SCALE_BLOCK
from gpukit.ops.contract.frontend.loop_nest import LoopNest
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask, promotes, splits_to_fill, tile_count
from gpukit.ops.contract.heuristics.operand_paths import has_vectors
from gpukit.ops.contract.heuristics.split_modes import CLUSTER_SPLITS, busiest_sm, is_plain, last_wave, mma_wave
from gpukit.ops.contract.kernels.spec import IN_CLUSTER, LAST_WAVE, Tile
from gpukit.ops.contract.kernels.split_k import ClusterMerge
from gpukit.sizes import ceil_div, round_up
from gpukit.targets import Feature

# For few rows of 16-bit elements. Few columns take their transposes.
_TILES = (
    Tile(16, 128, 64, 4, 16, 32),
    Tile(16, 64, 128, 4, 16, 16),
    Tile(16, 32, 128, 4, 16, 16),
    Tile(32, 128, 64, 4, 32, 32),
    Tile(32, 64, 64, 4, 32, 16),
    Tile(32, 32, 128, 4, 32, 16),
    Tile(64, 128, 64, 3, 32, 64),
    Tile(64, 64, 64, 4, 32, 32),
    Tile(128, 128, 64, 2, 64, 64),
    Tile(128, 64, 64, 3, 64, 32),
)
_LARGEST = Tile(128, 128, 64, 2, 64, 64)
_MOST_SIDE = 128  # or half of that, where the warps also widen an operand
_LEAST_DEPTH = 512
_LEAST_PART = 256  # of the depth
_MOST_SPLITS = 16
_CLUSTER_BLOCKS = 1.5  # for each SM, which holds two
FULL = 0.9  # of the SMs

# A model of the time, in cycles.
_GHZ = 1.7
_SHARED_BYTES = 128  # that shared memory moves in a cycle
_COPY_COST = 1.7  # of a byte that cp.async writes, over one that ldmatrix reads
_LEAST_BYTE_CYCLES = 2  # for each byte of the depth, since a warp's products wait for each other
_MERGE_LAUNCH_CYCLES = 3500
_PART_CYCLES = 100  # for each part that a thread adds
_PARTIAL_SUM_CYCLES = 0.25  # for an SM to store one, and to read it again
_LONE_BLOCK_COST = {2: 1.8, 3: 1.35, 4: 1.25}  # by its stages: no other block works while it waits
_WIDENING_COST = 1.9  # of 8-bit integers to 16-bit floats
_IDLE_COST = 1.1  # where the GPU is not FULL
_EXPOSED_SHARE = 0.05  # of the SM's time or the memory's, whichever is shorter


def shared_traffic(tile: Tile, left: int, right: int) -> float:
    """What one term of a tile's sums costs in shared memory, as so many bytes read. The operands have these sizes."""
    copied = tile.rows * left + tile.columns * right
    read = math.prod(tile.owners) * (tile.own_rows + tile.own_columns) * max(left, right)
    return _COPY_COST * copied + read


def _widens(nest: LoopNest) -> bool:
    left, right = nest.sources
    return left.dtype.size != right.dtype.size


def _loads_vectors(nest: LoopNest, name: str) -> bool:
    size = nest.operands[name].dtype.size
    return size <= 2 and (has_vectors(nest, name, True) or (size == 2 and has_vectors(nest, name, False)))


def is_skinny(task: ContractionTask) -> bool:
    """Whether it has a short side, and too few tiles to fill the GPU many times. Very long sums split further."""
    nest = task.nest
    sms = task.target.gpu.sms
    if not is_plain(nest) or not task.target.has(Feature.CP_ASYNC):
        return False
    small_tiles = tile_count(nest, replace(_LARGEST, rows=64, columns=64))
    return (
        _loads_vectors(nest, nest.left)
        and _loads_vectors(nest, nest.right)
        and min(nest.count(nest.rows), nest.count(nest.columns)) <= _MOST_SIDE // (2 if _widens(nest) else 1)
        and nest.count(nest.depth) >= _LEAST_DEPTH
        and tile_count(nest, _LARGEST) <= 4 * sms
        and splits_to_fill(nest, small_tiles, sms, shortest=1024) <= _MOST_SPLITS
    )


@dataclass(frozen=True)
class SkinnyChooser:
    task: ContractionTask

    def ranked(self) -> list[ContractConfig]:
        """Each tile with its best split, fastest first."""
        return sorted((min(self._configs(tile), key=self._time) for tile in self._tiles()), key=self._time)

    def reaches_the_floor(self) -> bool:
        """Whether the best is one kernel, which waits only for memory."""
        best = self.ranked()[0]
        return best.split_k != LAST_WAVE and self._sm_cycles(best) <= self._memory_cycles()

    def _tiles(self) -> Iterator[Tile]:
        nest = self.task.nest
        left, right = nest.sources
        rows, columns = nest.count(nest.rows), nest.count(nest.columns)
        for tile in _TILES:
            if min(rows, columns) > 2 * tile.rows:  # the larger operand would be read from L2 too often
                continue
            if columns < rows:
                tile = Tile(tile.columns, tile.rows, tile.depth, tile.stages, tile.own_columns, tile.own_rows)
            depth = tile.depth * 2 // max(left.dtype.size, right.dtype.size)
            tile = replace(tile, depth=min(depth, SCALE_BLOCK) if promotes(nest) else depth)
            has_registers = tile.own_rows * tile.own_columns < 64 * 64 or not (promotes(nest) or _widens(nest))
            if has_registers and tile.pipeline_bytes(left.dtype, right.dtype) <= self.task.target.block_shared_bytes:
                yield tile

    def _configs(self, tile: Tile) -> Iterator[ContractConfig]:
        """The parts must all run at once. A cluster must fit one group of SMs, so clusters leave some room."""
        target = self.task.target
        nest = self.task.nest
        tiles = tile_count(nest, tile)
        left, right = nest.sources
        shared = tile.pipeline_bytes(left.dtype, right.dtype) + ClusterMerge.shared_bytes(tile, F32)
        has_clusters = target.has(Feature.CLUSTER) and target.blocks_with_shared(shared) >= 2
        yield ContractConfig("mma", tile)
        most = splits_to_fill(nest, last_wave(nest, target, tile), mma_wave(nest, target, tile), _LEAST_PART)
        for splits in range(2, min(most, _MOST_SPLITS) + 1):
            fits = has_clusters and splits in CLUSTER_SPLITS and tiles * splits <= _CLUSTER_BLOCKS * target.gpu.sms
            yield ContractConfig("mma", tile, splits=splits, split_mode=IN_CLUSTER if fits else LAST_WAVE)

    def _memory_cycles(self) -> float:
        nest = self.task.nest
        left, right = nest.sources
        line = nest.count(nest.rows) * left.dtype.size + nest.count(nest.columns) * right.dtype.size
        return nest.count(nest.batch) * line * nest.count(nest.depth) * _GHZ / self.task.target.gpu.gb_per_s

    def _sm_cycles(self, config: ContractConfig) -> float:
        """Of the busiest SM's main loops. Shared memory limits tiles this small, and not the tensor cores."""
        nest = self.task.nest
        tile = config.tile
        left, right = (source.dtype.size for source in nest.sources)
        term = shared_traffic(tile, left, right) / _SHARED_BYTES
        whole, parts = busiest_sm(nest, self.task.target, tile, config.splits)
        depth = nest.count(nest.depth)
        part = round_up(ceil_div(depth, config.splits), tile.depth)
        busy = term * (whole * depth + parts * part * (_LONE_BLOCK_COST[tile.stages] if parts == 1 else 1))
        waiting = _LEAST_BYTE_CYCLES * max(left, right) * (depth if whole else part)
        return max(busy, waiting) * (_WIDENING_COST if _widens(nest) else 1)

    def _time(self, config: ContractConfig) -> float:
        tile = config.tile
        shorter, longer = sorted((self._sm_cycles(config), self._memory_cycles()))
        time = longer + _EXPOSED_SHARE * shorter + config.splits * _PART_CYCLES
        if config.split_k == LAST_WAVE:
            _, parts = busiest_sm(self.task.nest, self.task.target, tile, config.splits)
            time += _MERGE_LAUNCH_CYCLES + parts * tile.rows * tile.columns * _PARTIAL_SUM_CYCLES
        is_full = tile_count(self.task.nest, tile) * config.splits >= FULL * self.task.target.gpu.sms
        return time if is_full else time * _IDLE_COST
