"""Names the reason where a contraction is known to run well below its floor."""

from collections.abc import Iterator

from gpukit.dtypes import F32
from gpukit.ops.contract.frontend.loop_nest import LoopNest
from gpukit.ops.contract.frontend.semirings import SUM_PROD
from gpukit.ops.contract.heuristics.channel_padding import ChannelPadding
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask, tile_count
from gpukit.ops.contract.heuristics.halo_tiles import image_as_read
from gpukit.ops.contract.heuristics.obstacles import mma_obstacle, wgmma_obstacle
from gpukit.ops.contract.heuristics.operand_paths import (
    WgmmaPaths,
    has_transposed_bytes,
    is_narrow,
    repacked_for_mma,
    slow_for_mma,
    uses,
)
from gpukit.ops.contract.kernels.spec import ALL_TILES, LAST_WAVE
from gpukit.targets import Feature

_TINY_TERMS = 2**21  # a smaller problem takes little longer than its launch
_LARGE_TERMS = 2**26  # and up to here, so does its arithmetic
_SMALL_ELEMENTS = 2**22  # in both sources, which take about as long to read as a launch does
_LEAST_SIDE = 64  # with fewer rows or columns, the memory limits the tensor cores
_HIDING_USES = 2048  # of each element, from which its copy takes under a quarter of the products' time
_LEAST_FILL = 0.7  # of the tiles
_SMALL_TILE = 64 * 64
_SHORT_DEPTH = 128
_COSTLY_TERMS = {
    "log": "each term takes an exponential",
    "max-min": "each term takes a minimum and a maximum, which both run at half rate",
}


def contraction_slow_path(task: ContractionTask, config: ContractConfig) -> str | None:
    if task.nest.products < _TINY_TERMS:
        return None
    if config.variant == "halo":
        _, is_copy = image_as_read(task)
        return "x is copied first, since its rows are not contiguous and aligned" if is_copy else None
    has_tiles = config.variant not in ("naive", "direct")
    finders = (_of_operands, _of_arithmetic, _of_tiles, _of_splits) if has_tiles else (_of_splits,)
    return next((reason for find in finders for reason in find(task, config)), None)


def _copied(task: ContractionTask, config: ContractConfig) -> tuple[str, ...]:
    """The sources whose copies take a good part of the time."""
    if config.variant == "wgmma":
        paths = WgmmaPaths.of(task)
        padding, repacked = paths.padding, paths.repacked
    elif config.repack:
        padding, repacked = ChannelPadding.of(task), slow_for_mma(task)
    else:
        return ()
    return (task.nest.left,) if padding else tuple(name for name in repacked if uses(task.nest, name) < _HIDING_USES)


def _of_operands(task: ContractionTask, config: ContractConfig) -> Iterator[str]:
    nest = repacked_for_mma(task) if config.repack else task.nest
    for name in (nest.left, nest.right):
        if config.variant != "wgmma" and is_narrow(nest, name):
            yield f"{name} is loaded one element at a time, since its rows are not contiguous and aligned"
        if config.variant == "mma" and has_transposed_bytes(nest, name):
            yield f"{name} is read a byte at a time, since it is not contiguous along the summed axis"
    for name in _copied(task, config):
        yield f"{name} is copied first, since the tensor cores want aligned rows along the summed axis"


def _has_much_reuse(nest: LoopNest) -> bool:
    return min(nest.count(nest.rows), nest.count(nest.columns)) >= _LEAST_SIDE


def _of_arithmetic(task: ContractionTask, config: ContractConfig) -> Iterator[str]:
    nest = task.nest
    semiring = task.contraction.semiring
    if nest.products < _LARGE_TERMS or not _has_much_reuse(nest):
        return
    if semiring.name in _COSTLY_TERMS:
        yield _COSTLY_TERMS[semiring.name]
    if "indices" in nest.operands:
        yield "winning indices take a comparison and a selection beside the sums"
    is_f32 = all(source.dtype is F32 for source in nest.sources)  # for which the tensor cores must be asked for
    if semiring is SUM_PROD and not is_f32 and (need := mma_obstacle(task)):
        yield f"it runs on the ordinary cores, since the tensor cores need {need}"
    if config.variant == "mma" and task.target.has(Feature.WGMMA) and task.contraction.working.size == 4:
        need = wgmma_obstacle(task)
        yield f"it runs on mma.sync, since wgmma needs {need}" if need else "it runs on mma.sync, and not on wgmma"


def _of_tiles(task: ContractionTask, config: ContractConfig) -> Iterator[str]:
    nest = task.nest
    area = config.tile.rows * config.tile.columns
    waits_for_memory = not (_has_much_reuse(nest) or nest.sources[0].gathers)
    if nest.products < _LARGE_TERMS or waits_for_memory:
        return
    fill = nest.count(nest.outputs) / (tile_count(nest, config.tile) * area)
    if fill < _LEAST_FILL:
        yield f"its results fill only {fill:.0%} of its tiles"
    if config.variant != "wgmma" and nest.count(nest.depth) <= _SHORT_DEPTH:
        yield "its sums are short, so the start and the end of each tile take much of the time"
    if area <= _SMALL_TILE:
        yield "it has too few rows or columns for large tiles, and small ones wait for their operands"


def _of_splits(task: ContractionTask, config: ContractConfig) -> Iterator[str]:
    nest = task.nest
    is_small = task.layouts[nest.left].count + task.layouts[nest.right].count <= _SMALL_ELEMENTS
    if is_small and config.split_k in (ALL_TILES, LAST_WAVE):
        yield "its results are too few to fill the GPU, so its sums are split, and a second launch adds the parts"
