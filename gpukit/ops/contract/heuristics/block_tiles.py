"""Picks the tile of the variants `tiled` and `mma`."""

import math
from dataclasses import dataclass, replace

from gpukit.dtypes import F32, DType
from gpukit.ops.contract.frontend.loop_nest import Group, LoopNest, StridedOperand
from gpukit.ops.contract.frontend.semirings import SUM_PROD
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask, promotes, splits_to_fill, tile_count
from gpukit.ops.contract.heuristics.operand_paths import is_narrow, repacked_for_mma, repacking_pays_for_mma
from gpukit.ops.contract.heuristics.skinny_tiles import SkinnyChooser, is_skinny, shared_traffic
from gpukit.ops.contract.heuristics.split_modes import busiest_sm, is_plain, two_fit_an_sm
from gpukit.ops.contract.kernels.spec import LAST_WAVE, Tile
from gpukit.sizes import ceil_div
from gpukit.targets import BANK_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Feature
from gpukit.tiles.indexing import index_bits

# Largest first: rows, columns, depth, stages, and a thread's, warp's or warpgroup's rows and columns.
_THREAD_TILES = (
    Tile(128, 128, 16, 3, 8, 8),
    Tile(128, 64, 16, 3, 8, 4),
    Tile(64, 128, 16, 3, 4, 8),
    Tile(64, 64, 16, 3, 4, 4),
    Tile(128, 32, 16, 3, 4, 4),
    Tile(32, 128, 16, 3, 4, 4),
    Tile(16, 128, 16, 3, 4, 4),
    Tile(32, 32, 16, 3, 4, 4),
)
_WARP_TILES = (
    Tile(128, 256, 64, 3, 64, 64),
    Tile(128, 128, 64, 2, 64, 64),
    Tile(128, 128, 32, 3, 64, 64),
    Tile(128, 128, 64, 3, 64, 32),
    Tile(128, 64, 64, 3, 64, 32),
    Tile(128, 64, 32, 4, 64, 32),
    Tile(128, 64, 64, 3, 32, 32),
    Tile(64, 128, 32, 4, 32, 64),
    Tile(64, 64, 64, 3, 32, 32),
    Tile(64, 64, 64, 3, 16, 32),
    Tile(128, 32, 64, 3, 32, 32),
    Tile(128, 16, 64, 3, 32, 16),
    Tile(16, 128, 64, 3, 16, 32),
    Tile(32, 32, 64, 3, 16, 16),
)
# These take nearly all of a thread's registers. Each replaces a smaller tile only where ptxas is known to fit it.
_TALL_WARP_TILE = Tile(256, 64, 32, 4, 64, 64)
_TALL_THREAD_TILE = Tile(128, 128, 16, 3, 16, 8)
_TALL_TILES_PER_SM = 4
# What one element costs in shared memory, in multiplications. It is why a large tile is worth some idle SMs.
_FETCH_COST = 16
_READ_ISSUES = 4  # that an SM could make while a warp reads a word for each lane from shared memory
_EXPOSED_SHARE = 0.2  # of the tensor cores' time or the shared memory's, whichever is shorter
_RESULT_COST = {"tiled": 8, "mma": 128}  # to stage one and store it, in multiplications
# What split-K's partial sums cost to store and merge, as so much more depth for each part.
_MERGE_DEPTH = {"tiled": 64, "mma": 384}
_MERGE_LAUNCH_COST = 3_900_000  # in the units of `_step_cost`, for one term
_MOST_LAST_WAVE_SPLITS = 8
_FEW_WAVES = 4
_MOST_EVEN_SPLITS = 4
_LEAST_EVEN_DEPTH = 256  # of a part
_LEAST_GAIN = 1.05  # that is worth a second kernel and its scratch
# A block's warps all stop at its barriers. The tensor cores then idle, unless another block shares the SM.
_LONE_BLOCK_COST = 1.3
_RESCAN_DEPTH = 256
_FEWEST_STEPS = 8  # in one part of a split depth
_REGISTERS = 216  # of 255, leaving some for what the estimate misses


def configure_tiled(task: ContractionTask) -> ContractConfig:
    chooser = TileChooser(task, "tiled")
    tile = chooser.best()
    is_sgemm = task.contraction.semiring is SUM_PROD and all(source.dtype is F32 for source in task.nest.sources)
    # Hopper's shared memory is no faster than Ampere's, and has twice the multipliers to feed.
    if is_sgemm and task.contraction.working is F32 and task.target.sm == 90 and tile == _THREAD_TILES[0]:
        tile = _TALL_THREAD_TILE if chooser.has_work_for(_TALL_THREAD_TILE) else tile
    config = chooser.configure(tile)
    return replace(config, rescan=_rescan_pays(task, config.splits))


def _rescan_pays(task: ContractionTask, splits: int) -> bool:
    """It reads a few terms again for each result, which a long sum repays if their addresses are cheap. In f64
    it would run out of registers."""
    nest = task.nest
    is_plain = len(nest.depth) == 1 and not any(source.gathers for source in nest.sources)
    is_long = nest.count(nest.depth) >= _RESCAN_DEPTH * splits
    return "indices" in nest.operands and task.contraction.working.size == 4 and is_plain and is_long


def configure_mma(task: ContractionTask) -> ContractConfig:
    if is_skinny(task):
        return SkinnyChooser(task).ranked()[0]
    chooser = TileChooser(task, "mma", repack=repacking_pays_for_mma(task))
    tile = chooser.best()
    is_convolution = chooser.nest.sources[0].gathers and chooser.stored[0].size == chooser.stored[1].size == 2
    if is_convolution and task.target.sm == 80 and chooser.has_work_for(_TALL_WARP_TILE):
        tile = min(tile, _TALL_WARP_TILE, key=chooser.time)
    return chooser.configure(tile)


@dataclass(frozen=True)
class _Fetch:
    """How an operand is read on its way to shared memory."""

    operand: StridedOperand
    width: int  # elements at once
    address_registers: int  # for each such piece

    @classmethod
    def of(cls, nest: LoopNest, operand: StridedOperand, group: Group) -> "_Fetch":
        along = min(group[-1:] + nest.depth[-1:], key=operand.distance, default="")
        is_flat = len(group if along in group else nest.depth) > 1  # a vector may not straddle two of its lines
        width = math.gcd(operand.widest(along), nest.extents[along]) if is_flat else operand.widest(along)
        if len(group) <= 1 and len(nest.depth) <= 1:
            return cls(operand, width, 1)
        return cls(operand, width, 2 + (len(operand.gathers) if along in nest.depth else 0))

    def registers(self, elements: int, stored: DType, copies: bool) -> int:
        """The registers for loading a thread's `elements`: their addresses, and any that cp.async cannot move."""
        width = min(self.width, VECTOR_BYTES // stored.size)
        size = width * self.operand.dtype.size
        is_copied = copies and self.operand.dtype is stored and size >= BANK_BYTES
        return ceil_div(elements, width) * (self.address_registers + (0 if is_copied else 1 + ceil_div(size, 4)))


class TileChooser:
    def __init__(self, task: ContractionTask, variant: str, repack: bool = False) -> None:
        self.contraction = contraction = task.contraction
        self.repack = repack
        self.nest = nest = repacked_for_mma(task) if repack else task.nest
        self.target = task.target
        self.variant = variant
        left, right = nest.sources
        self.fetches = _Fetch.of(nest, left, nest.rows), _Fetch.of(nest, right, nest.columns)
        self.stored = (left.dtype, right.dtype) if variant == "mma" else (contraction.working,) * 2
        self.has_narrow_loads = is_narrow(nest, nest.left) or is_narrow(nest, nest.right)
        self.promotes = variant == "mma" and promotes(nest)

    def best(self) -> Tile:
        return min(self.fitting(), key=self.time)

    def configure(self, tile: Tile) -> ContractConfig:
        bits = index_bits(self.nest.reach())
        config = ContractConfig(self.variant, tile, splits=self._splits(tile), index_bits=bits, repack=self.repack)
        if config.splits == 1 and (splits := self._last_wave_splits(tile)) > 1:
            return replace(config, splits=splits, split_mode=LAST_WAVE)
        return config

    def has_work_for(self, tile: Tile) -> bool:
        """Whether the problem has a few waves of this tile, and none of the things that cost registers."""
        nest = self.nest
        has_vectors = all(fetch.width * fetch.operand.dtype.size == VECTOR_BYTES for fetch in self.fetches)
        is_plain = has_vectors and len(nest.columns) == 1 and index_bits(nest.reach()) == 32
        return is_plain and tile_count(nest, tile) >= _TALL_TILES_PER_SM * self.target.gpu.sms

    def fitting(self) -> list[Tile]:
        """The tiles that fit the shared memory. If any fits the registers too, only those."""
        tiles = _WARP_TILES if self.variant == "mma" else _THREAD_TILES
        staged = (self._staged(replace(tile, depth=self._depth(tile))) for tile in tiles)
        fitting = [tile for tile in staged if tile.stages >= 2]
        budget = max(_REGISTERS, min(map(self._registers, fitting)))
        return [tile for tile in fitting if self._registers(tile) <= budget]

    def _depth(self, tile: Tile) -> int:
        """The tile's depth. A step should read whole sectors, and several if its rows may start inside one."""
        sizes = [fetch.operand.dtype.size for fetch in self.fetches]
        aligned = all(fetch.width * size == VECTOR_BYTES for fetch, size in zip(self.fetches, sizes, strict=True))
        if self.variant == "mma":
            return tile.depth * 2 // max(sizes) if aligned else 16 if max(sizes) == 8 else 32
        if (
            self.nest.has_few_channels and not aligned
        ):  # each term has an address of its own, and a deep step would hold them all
            return 8
        depth = max(tile.depth if aligned else 32, SECTOR_BYTES // min(sizes))
        return depth // 2 if min(sizes) == 8 else depth

    def _staged(self, tile: Tile) -> Tile:
        room = self.target.block_shared_bytes // replace(tile, stages=1).pipeline_bytes(*self.stored)
        return replace(tile, stages=min(room, tile.stages if self.target.has(Feature.CP_ASYNC) else 2))

    def _registers(self, tile: Tile) -> int:
        """About how many a thread needs."""
        semiring = self.contraction.semiring
        threads = math.prod(tile.owners)
        cells = tile.own_rows * tile.own_columns
        sides = tile.own_rows + tile.own_columns
        if self.variant == "mma":
            threads = threads * WARP
            words = 2 if self.promotes or self.contraction.working.size == 8 else 1  # for each result
            widening = 24 if self.stored[0].size != self.stored[1].size else 0
            own = cells // WARP * words + sides // 2 + widening
        else:
            values = 1 if semiring.plus else 4  # the logarithm's pair also needs room for its exponentials
            own = cells * (values * self.contraction.working.size // 4 + ("indices" in self.nest.operands)) + 6 * sides
        copies = self.target.has(Feature.CP_ASYNC) and semiring is SUM_PROD
        return own + sum(
            fetch.registers(ceil_div(size * tile.depth, threads), stored, copies)
            for fetch, size, stored in zip(self.fetches, (tile.rows, tile.columns), self.stored, strict=True)
        )

    def _splits(self, tile: Tile) -> int:
        is_small = tile.rows * tile.columns <= 64 * 64
        is_paired = self._two_fit_an_sm(tile) if self.variant == "mma" else is_small
        # Narrow loads pass through registers, with only one step in flight. So a small tile wants more blocks.
        is_starved = self.has_narrow_loads and self.variant == "mma" and is_small
        blocks = self.target.gpu.sms * (5 if is_starved else 2 if is_paired else 1)
        tiles = tile_count(self.nest, tile)
        splits = splits_to_fill(self.nest, tiles, blocks, _FEWEST_STEPS * tile.depth)
        if self.variant == "tiled" and splits == 1 and tiles < _FEW_WAVES * self.target.gpu.sms:
            return self._splits_to_even_out(tiles)
        return splits

    def _splits_to_even_out(self, tiles: int) -> int:
        """The ordinary cores are slow enough that splitting every tile can repay a ragged last wave."""
        depth = self.nest.count(self.nest.depth)

        def busiest_depth(splits: int) -> float:
            part = depth if splits == 1 else (depth / splits + _MERGE_DEPTH["tiled"]) * _LEAST_GAIN
            return ceil_div(tiles * splits, self.target.gpu.sms) * part

        counts = [splits for splits in range(2, _MOST_EVEN_SPLITS + 1) if depth >= splits * _LEAST_EVEN_DEPTH]
        return min([1, *counts], key=busiest_depth)

    def _two_fit_an_sm(self, tile: Tile) -> bool:
        return two_fit_an_sm(self.nest, self.target, tile)

    def _last_wave_splits(self, tile: Tile) -> int:
        has_waves = 0 < self.target.gpu.sms < tile_count(self.nest, tile)
        if not (self.variant == "mma" and is_plain(self.nest) and has_waves):
            return 1
        return min(range(1, _MOST_LAST_WAVE_SPLITS + 1), key=lambda splits: self._busiest_depth(tile, splits))

    def _busiest_depth(self, tile: Tile, splits: int) -> float:
        """The depth that the busiest SM sums, with this split of the last wave, and with what a merge costs."""
        depth = self.nest.count(self.nest.depth)
        whole, parts = busiest_sm(self.nest, self.target, tile, splits)
        summing = (whole + parts / splits) * depth
        merging = parts * _MERGE_DEPTH["mma"] + _MERGE_LAUNCH_COST / self._step_cost(tile)
        return summing if splits == 1 else (summing + merging) * _LEAST_GAIN

    def _step_cost(self, tile: Tile) -> float:
        """Of one term of all the tile's sums. Where each owner has few results, shared memory is the limit."""
        products = tile.rows * tile.columns
        if self.variant == "mma":
            shared = _FETCH_COST * shared_traffic(tile, 1, 1)
            return max(products, shared) + _EXPOSED_SHARE * min(products, shared)
        issues = self.target.gpu.issues_per_fma if self.contraction.semiring is SUM_PROD else 2  # for a term
        shared = _READ_ISSUES * math.prod(tile.owners) * (tile.own_rows + tile.own_columns) / issues
        return max(products, shared) + _FETCH_COST * (tile.rows + tile.columns)

    def time(self, tile: Tile) -> float:
        """A model of the busiest SM's time, in no particular unit."""
        splits = self._splits(tile)
        sm_blocks = ceil_div(tile_count(self.nest, tile) * splits, self.target.gpu.sms)
        depth = self.nest.count(self.nest.depth) / splits + (_MERGE_DEPTH[self.variant] if splits > 1 else 0)
        is_alone = self.variant == "mma" and not (self._two_fit_an_sm(tile) and sm_blocks > 1)
        last_wave_splits = self._last_wave_splits(tile)
        busiest = self._busiest_depth(tile, last_wave_splits) if last_wave_splits > 1 else sm_blocks * depth
        epilogues = sm_blocks * tile.rows * tile.columns * _RESULT_COST[self.variant]
        return (busiest * self._step_cost(tile) + epilogues) * (_LONE_BLOCK_COST if is_alone else 1)
