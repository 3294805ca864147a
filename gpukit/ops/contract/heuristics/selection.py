"""Picks a contraction's variant, and lists what tuning may try in its place."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gpukit.dtypes import FP8S
from gpukit.errors import UnsupportedError
from gpukit.ops.contract.frontend.semirings import SUM_PROD
from gpukit.ops.contract.heuristics.block_tiles import TileChooser, configure_mma
from gpukit.ops.contract.heuristics.config import (
    ContractConfig,
    ContractionTask,
    splits_to_fill,
    team_count,
    tile_count,
)
from gpukit.ops.contract.heuristics.halo_tiles import halo_candidates, halo_obstacle, ranked_tiles
from gpukit.ops.contract.heuristics.obstacles import mma_obstacle, simt_obstacle, wgmma_obstacle
from gpukit.ops.contract.heuristics.operand_paths import WgmmaPaths, repacked_for_mma
from gpukit.ops.contract.heuristics.register_blocks import RegisterBlockChooser, configure_direct
from gpukit.ops.contract.heuristics.skinny_tiles import FULL, SkinnyChooser, is_skinny
from gpukit.ops.contract.heuristics.warpgroup_tiles import (
    MOST_SPLITS,
    WARPGROUP_TILES,
    configure_wgmma,
    wgmma_candidates,
)
from gpukit.ops.contract.kernels import direct
from gpukit.ops.contract.kernels.spec import IN_CLUSTER, RegisterBlock
from gpukit.sizes import ceil_div
from gpukit.tiles.reg import MMA_N


class _Smallest(NamedTuple):
    side: int  # the output matrix's narrower one
    area: int
    depth: int


# The smallest problems for which shared memory pays.
_SMALLEST = {"tiled": _Smallest(8, 512, 8), "mma": _Smallest(2, 128, 8)}
_MOSTLY_IDLE = 0.4  # of the SMs
_HALO_TERMS = 2**22  # a smaller problem takes little longer than its launch, and the other kernels compile sooner
_HALO_SIDE = 4  # pixels. A smaller result would leave most of a tile empty
_HALO_REUSE = 3  # reads of each pixel, that repay a patch
_HALO_PLAIN_DEPTH = 128  # beyond which a convolution whose windows do not overlap is a good matrix product
_FEW = 32  # channels or filters in a group: too few to fill an implicit GEMM's tiles
_CONFIGURE = {"direct": configure_direct, "mma": configure_mma, "wgmma": configure_wgmma}  # halo's rivals


def preferred_variants(task: ContractionTask) -> list[str]:
    return ["halo"] if not halo_obstacle(task) and _halo_pays(task) else _general_variants(task)


def _halo_pays(task: ContractionTask) -> bool:
    nest = task.nest
    extents = task.contraction.loops.extents
    if nest.products < _HALO_TERMS or min(extents["p"], extents["q"]) < _HALO_SIDE:
        return False
    if not nest.operands["x"].gathers and nest.count(nest.depth) > _HALO_PLAIN_DEPTH:
        return False
    ranked = ranked_tiles(task)
    halo = ranked[0]
    own = halo.filter
    if own.group_filters > _FEW:
        has_narrow_warps = all(each.tile.own_filters == MMA_N for each in ranked)  # which reuse no fragment
        y = nest.operands["y"]
        has_narrow_stores = y.distance("k") == y.widest("k") == 1  # which an implicit GEMM stages in shared memory
        if has_narrow_warps or has_narrow_stores:
            return False
    if own.is_flat and own.group_channels < _FEW:  # which an implicit GEMM could not load in vectors
        return True
    if own.group_filters > 2 * _FEW and not wgmma_obstacle(task):
        return False
    is_thin = own.group_channels > 1 and min(own.group_channels, own.group_filters) <= _FEW
    return halo.reuse >= (1 if is_thin else _HALO_REUSE)


def _general_variants(task: ContractionTask) -> list[str]:
    """Those that take any contraction."""
    nest = task.nest
    need = mma_obstacle(task)
    if need and nest.has_block_scales:
        raise UnsupportedError(f"scales that change along k are applied on the tensor cores, which need {need}")
    variant = "tiled" if need else "mma"
    rows, columns, depth = map(nest.count, (nest.rows, nest.columns, nest.depth))
    smallest = _SMALLEST[variant]
    if min(rows, columns) < smallest.side or rows * columns < smallest.area or depth < smallest.depth:
        return ["mma"] if not need and _is_vector_for_clusters(task) else ["direct", variant]
    if need and _is_small_stem(task):
        return ["direct", variant]
    return [variant] if wgmma_obstacle(task) or _wastes_wgmma(task) or _is_better_skinny(task) else ["wgmma"]


def _is_small_stem(task: ContractionTask) -> bool:
    """Whether it has a few channels, and a filter that direct unrolls. A tile would find each term by divisions."""
    nest = task.nest
    if not nest.has_few_channels or nest.products < _HALO_TERMS or task.contraction.semiring is not SUM_PROD:
        return False
    block = configure_direct(task).block
    return block.filter is not None and block.column in nest.columns


def _is_better_skinny(task: ContractionTask) -> bool:
    """Whether mma's narrow tiles fill the GPU where wgmma's would leave SMs idle, or need a second kernel."""
    if not is_skinny(task) or task.nest.sources[0].dtype in FP8S:  # which Hopper's mma.sync widens to f16
        return False
    filled = tile_count(task.nest, configure_wgmma(task).tile) / task.target.gpu.sms
    return filled < _MOSTLY_IDLE or (filled < FULL and SkinnyChooser(task).reaches_the_floor())


def _is_vector_for_clusters(task: ContractionTask) -> bool:
    """Whether direct would leave SMs idle, or need a second kernel, where a cluster could split the depth."""
    if not is_skinny(task) or task.nest.sources[0].dtype in FP8S:
        return False
    config = configure_direct(task)
    filled = team_count(task.nest, config.block) * config.block.lanes / direct.THREADS / task.target.gpu.sms
    return (filled < FULL or config.splits > 1) and configure_mma(task).split_k == IN_CLUSTER


def _wastes_wgmma(task: ContractionTask) -> bool:
    """Only mma has narrow tiles, packs several short axes into its columns, and splits a sum hundreds of ways."""
    paths = WgmmaPaths.of(task)
    nest = task.nest
    sms = task.target.gpu.sms
    tile = WARPGROUP_TILES[-1]
    groups = nest.rows, nest.columns
    packed_groups = groups[paths.gathers_left :]
    has_short_axes = any(len(group) > 1 and nest.extents[group[-1]] < tile.rows for group in packed_groups)
    is_many_tiny = nest.count(nest.batch) > sms and max(map(nest.count, groups)) <= tile.rows // 2
    is_narrow_gather = paths.gathers_left and nest.count(nest.columns) <= tile.columns // 2
    is_mostly_depth = splits_to_fill(nest, tile_count(nest, tile), sms, shortest=1024) > MOST_SPLITS
    is_wasted = has_short_axes or is_many_tiny or is_narrow_gather or is_mostly_depth
    return is_wasted or not paths.copies_pay(nest)


def contraction_candidates(task: ContractionTask, default: ContractConfig) -> Iterator[ContractConfig]:
    if default.variant == "halo" or (task.nest.products >= _HALO_TERMS and not halo_obstacle(task)):
        yield from halo_candidates(task)
    if default.variant == "halo":
        yield _CONFIGURE[_general_variants(task)[0]](task)
        return
    if default.variant == "wgmma":
        yield from wgmma_candidates(task)
        yield configure_mma(task)
        return
    if default.variant == "mma" and repacked_for_mma(task) is not task.nest:
        chooser = TileChooser(task, "mma", repack=not default.repack)
        yield chooser.configure(chooser.best())
    if default.variant == "mma" and not wgmma_obstacle(task):
        yield configure_wgmma(task)
    if default.variant == "mma" and is_skinny(task):
        yield from SkinnyChooser(task).ranked()
        if not task.nest.rows and not simt_obstacle(task):
            yield configure_direct(task)
        return
    if default.variant == "direct":
        yield from _other_blocks(RegisterBlockChooser(task), default.block)
    else:
        yield from _other_tiles(TileChooser(task, default.variant, default.repack), default)
    if default.variant == "tiled" and "indices" in task.nest.operands:
        yield replace(default, rescan=not default.rescan)
    if default.splits > 1:
        yield from (replace(default, splits=splits) for splits in (default.splits // 2, 2 * default.splits))


def _other_blocks(chooser: RegisterBlockChooser, block: RegisterBlock) -> Iterator[ContractConfig]:
    heights = (ceil_div(block.rows, 2), block.rows, 2 * block.rows) if block.row else (1,)
    unrolls = (1, 2, 4, 8) if block.filter is None else (1,)
    for rows, unroll in itertools.product(heights, unrolls):
        yield chooser.configure(replace(block, rows=rows, unroll=unroll))


def _other_tiles(chooser: TileChooser, default: ContractConfig) -> Iterator[ContractConfig]:
    """The tiles within a factor of two of the default's area, and the default's at other depths and stages."""
    own = default.tile
    for tile in chooser.fitting():
        if 0.5 <= tile.rows * tile.columns / (own.rows * own.columns) <= 2:
            yield replace(chooser.configure(tile), rescan=default.rescan)
    for depth, stages in itertools.product((own.depth, 2 * own.depth), (2, 3, 4)):
        yield replace(chooser.configure(replace(own, depth=depth, stages=stages)), rescan=default.rescan)
