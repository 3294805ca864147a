"""Says which convolutions the halo kernel takes, and picks its tile."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from gpukit.dtypes import BF16, F16, F32
from gpukit.layouts import Layout
from gpukit.ops.contract.frontend.convolution import with_groups_joined
from gpukit.ops.contract.frontend.semirings import SUM_PROD
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask
from gpukit.ops.contract.kernels.halo_spec import BANDS, VECTOR, WARP_WIDTH, FilterSpec, HaloSpec, HaloTile, Window
from gpukit.sizes import ceil_div, fixed, larger, round_up
from gpukit.targets import SECTOR_BYTES, SM_REGISTERS, VECTOR_BYTES, WARP, Feature, Target
from gpukit.tiles.indexing import index_bits
from gpukit.tiles.reg import MMA_N

_MOST_MMAS = 1024  # of a warp for one tile, which are all unrolled
_MOST_WARPS = 8
_CANDIDATES = 6
_SCHEDULERS = 4
# For ranking tiles. They are rough, and in an A100's cycles.
_MMA_CYCLES = 2
_L2_BYTES = 36  # that an SM gets in a cycle, when all are reading
_COPIED_BYTES = 64  # that cp.async writes to shared memory in a cycle
_FIRST_PATCH_BYTES = 12  # in a cycle, while there is nothing else to do
_TILE_CYCLES = 40  # for a warp to find its tile and start the next copy
_WEIGHT_CYCLES = 12  # for a warp to gather one register of weights
_EXPOSED_SHARE = 0.25  # of each unit's work, that the busiest unit's does not hide


def filter_spec(task: ContractionTask) -> FilterSpec:
    loops = task.contraction.loops
    extents = loops.extents
    _, down, across, *_ = loops.indices["x"]
    windows = (
        Window(fixed(extents[tap]), dict(index.terms)[position], dict(index.terms)[tap], fixed(-index.constant))
        for index, position, tap in ((down, "p", "r"), (across, "q", "s"))
    )
    group = fixed(extents["c"]), fixed(extents["k"])
    strides = tuple(map(fixed, with_groups_joined(task.layouts["w"]).strides))
    return FilterSpec(next(windows), next(windows), *group, extents["g"] > 1, strides)


def image_as_read(task: ContractionTask) -> tuple[Layout, bool]:
    """The image's layout, and whether that is a copy's. The patch is loaded by whole, aligned vectors."""
    x = with_groups_joined(task.layouts["x"])
    _, height, width, channels = x.shape
    is_flat = filter_spec(task).is_flat
    pixel = channels if is_flat else round_up(channels, VECTOR)
    needed = {3: 1, 2: pixel} if is_flat else {3: 1}
    fits = (
        x.shape[axis] == 1 or (stride == needed[axis] if axis in needed else stride % VECTOR == 0)
        for axis, stride in enumerate(x.strides)
    )
    if x.align % VECTOR_BYTES == 0 and all(fits):
        return x, False
    row = round_up(width * pixel, VECTOR)
    return Layout(x.dtype, x.shape, (height * row, row, pixel, 1)), True


def halo_obstacle(task: ContractionTask) -> str | None:
    contraction = task.contraction
    if contraction.name != "conv2d":
        return "a conv2d"
    x, w = (task.layouts[name] for name in ("x", "w"))
    if x.dtype not in (F16, BF16) or w.dtype is not x.dtype:
        return "f16 or bf16 in both operands"
    if not task.target.has(Feature.CP_ASYNC):
        return Feature.CP_ASYNC.targets
    if contraction.semiring is not SUM_PROD or contraction.working is not F32:
        return "a sum of products, into at most f32"
    if not (x.count and w.count):
        return "an image and a filter that are not empty"
    if index_bits(larger(task.nest.reach(), 2 * larger(x.shape[1], math.prod(x.shape[2:])))) > 32:
        return "fewer than 2^31 results, and fewer than 2^30 rows of the image and elements in each"
    own = filter_spec(task)
    if own.is_grouped and (own.bundle_channels % VECTOR or own.bundle_filters % MMA_N):
        return "groups that fill vectors of 8 channels and of 8 filters, alone or together"
    if own.is_flat and own.across.taps > 1 and own.across.dilation > 1:
        return "no dilation along W, unless the channels are a multiple of 8"
    return None if any(_fitting(task)) else "a filter that fits the registers, and a patch that fits shared memory"


def tile_needs(halo: HaloSpec) -> dict[str, bool]:
    """Each completes "this configuration needs"."""
    own = halo.filter
    tile = halo.tile
    bundle = own.bundle_filters
    is_aligned = all(bundle % filters == 0 or filters % bundle == 0 for filters in (tile.filters, tile.own_filters))
    is_one_or_two = own.bundles(tile.own_filters) == 1 or tile.own_filters == 2 * MMA_N
    return {
        "filters to be a multiple of own_filters": tile.filters % tile.own_filters == 0,
        f"at most {_MOST_WARPS} warps": tile.warps <= _MOST_WARPS,
        f"filters and own_filters that divide {bundle}, or are multiples of it": not own.is_grouped or is_aligned,
        f"own_filters of at most {max(bundle, 2 * MMA_N)}": is_one_or_two,
        "fewer own_filters, for their weights to fit the registers": halo.registers <= halo.register_limit,
        f"at most {_MOST_MMAS} products to a warp, and so less height": _mmas(halo) <= _MOST_MMAS,
    }


def _mmas(halo: HaloSpec) -> float:
    """Of a warp, for one tile. One that is half as deep counts as a half."""
    own = halo.filter
    return halo.tile.band_height * own.down.taps * own.row_vectors / 2 * halo.tile.own_filters / MMA_N


def resident_blocks(halo: HaloSpec, target: Target) -> int:
    """On one SM."""
    warps = SM_REGISTERS // _SCHEDULERS // (halo.register_limit * WARP) * _SCHEDULERS
    return min(warps // halo.tile.warps, target.blocks_with_shared(halo.shared_bytes), target.sm_blocks)


def tile_counts(task: ContractionTask, tile: HaloTile) -> tuple[int, int]:
    """How many tiles the pixels make, and how many the filters do."""
    extents = task.contraction.loops.extents
    pixel_tiles = extents["n"] * ceil_div(extents["p"], tile.height) * ceil_div(extents["q"], tile.width)
    return pixel_tiles, ceil_div(extents["g"] * extents["k"], tile.filters)


def _fitting(task: ContractionTask) -> Iterator[HaloSpec]:
    own = filter_spec(task)
    heights = range(BANDS, 8 * BANDS + 1, BANDS)
    for own_filters, height, across, warps in itertools.product((8, 16, 32), heights, (1, 2, 4), (1, 2, 3, 4)):
        halo = HaloSpec(own, HaloTile(height, across * WARP_WIDTH, warps * own_filters, own_filters))
        if all(tile_needs(halo).values()) and halo.shared_bytes <= task.target.block_shared_bytes:
            yield halo


def _cycles(task: ContractionTask, halo: HaloSpec) -> float:
    """A model of the busiest SM's time."""
    own = halo.filter
    tile = halo.tile
    sms = task.target.gpu.sms
    resident = resident_blocks(halo, task.target)
    pixel_tiles, filter_tiles = tile_counts(task, tile)
    pixel_blocks = max(min(sms * resident // filter_tiles, pixel_tiles), 1)
    blocks = ceil_div(pixel_blocks * filter_tiles, sms)
    rounds = ceil_div(pixel_tiles, pixel_blocks)

    read = halo.patch_height * halo.plane_vectors * max(halo.planes * VECTOR_BYTES, SECTOR_BYTES * (not own.is_flat))
    written = tile.height * tile.width * tile.filters // tile.own_filters * max(2 * tile.own_filters, SECTOR_BYTES)
    fragments = own.down.reach(tile.band_height) * own.row_vectors * own.bundles(tile.own_filters)
    tensor = _MMA_CYCLES * _mmas(halo) * tile.warps
    shared = (BANDS * fragments + WARP_WIDTH * tile.height) * tile.warps + read / _COPIED_BYTES
    l2 = (read + 2 * written) / _L2_BYTES  # a write costs twice a read
    units = tensor, shared, l2
    each_tile = max(units) + _EXPOSED_SHARE * sum(units) + _TILE_CYCLES * tile.warps
    weights = _WEIGHT_CYCLES * halo.weight_registers * tile.warps

    # Few warps leave latency exposed, and the scheduler that has most of them ends last.
    warps = min(blocks, resident) * tile.warps
    slowdown = (1 + 2 / warps) * round_up(warps, _SCHEDULERS) / warps
    return blocks * (rounds * each_tile + weights) * slowdown + read / _FIRST_PATCH_BYTES


def ranked_tiles(task: ContractionTask) -> list[HaloSpec]:
    """All that fit, fastest first."""
    return sorted(_fitting(task), key=lambda halo: _cycles(task, halo))


def configure_halo(task: ContractionTask) -> ContractConfig:
    return ContractConfig("halo", halo=ranked_tiles(task)[0].tile)


def halo_candidates(task: ContractionTask) -> Iterator[ContractConfig]:
    """The first few tiles, and the first with a third stage."""
    tiles = [halo.tile for halo in ranked_tiles(task)[:_CANDIDATES]]
    return (ContractConfig("halo", halo=tile) for tile in (*tiles, replace(tiles[0], stages=3)))
