"""What a user may set in a contraction's Config."""

import math
from collections.abc import Callable

from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask
from gpukit.ops.contract.heuristics.halo_tiles import filter_spec, tile_needs
from gpukit.ops.contract.heuristics.operand_paths import WgmmaPaths
from gpukit.ops.contract.heuristics.split_modes import split_mode_obstacle
from gpukit.ops.contract.heuristics.warpgroup_tiles import ping_pong_obstacle
from gpukit.ops.contract.kernels.halo_spec import HaloSpec
from gpukit.ops.contract.kernels.spec import ALL_TILES, SPLIT_MODES, Tile
from gpukit.ops.knobs import INDEX_BITS, SWITCH, Knob, Knobs, powers_of_two
from gpukit.ptx.tensor_cores import mma_k
from gpukit.targets import MAX_BLOCK_THREADS, VECTOR_BYTES, WARP
from gpukit.tiles.smem import panel_columns

# Limits on what is unrolled. Beyond them a kernel could only spill, and would take minutes to build.
_MOST_TERMS = 8192  # that a thread adds in one step
_MOST_DIRECT_TERMS = 2048
_MOST_FETCHED = 256  # elements that a thread brings to shared memory in one step
_MOST_WARP_RESULTS = 8192
_LEAST_SPLIT_DEPTH = 16

_STAGES = Knob("tile.stages", range(2, 13))


def contraction_knobs(task: ContractionTask, config: ContractConfig) -> Knobs:
    return _BY_VARIANT[config.variant](task, config)


def _split_k(task: ContractionTask, config: ContractConfig) -> Knobs:
    most = max(task.nest.count(task.nest.depth) // _LEAST_SPLIT_DEPTH, 1)
    return Knobs.of(
        Knob("splits", range(1, 2**14 + 1)),
        Knob("index_bits", INDEX_BITS),
        needs={f"splits from 1 to {most}, for this depth": config.splits <= most},
    )


def _block_needs(tile: Tile, threads: int) -> dict[str, bool]:
    fetched = (tile.rows + tile.columns) * tile.depth
    return {
        "own_rows and own_columns no larger than rows and columns": threads > 0,
        f"at most {MAX_BLOCK_THREADS} threads, and so larger own_rows or own_columns": threads <= MAX_BLOCK_THREADS,
        f"a thread to fetch at most {_MOST_FETCHED} elements in a step": fetched <= _MOST_FETCHED * threads,
    }


def _tiled(task: ContractionTask, config: ContractConfig) -> Knobs:
    tile = config.tile
    down, across = tile.owners
    vector = VECTOR_BYTES // task.contraction.working.size
    terms = tile.own_rows * tile.own_columns * tile.depth
    own = Knobs.of(
        Knob("tile.rows", powers_of_two(16, 256)),
        Knob("tile.columns", powers_of_two(16, 256)),
        Knob("tile.depth", powers_of_two(8, 128)),
        _STAGES,
        Knob("tile.own_rows", powers_of_two(vector, 16)),
        Knob("tile.own_columns", powers_of_two(vector, 16)),
        *([Knob("rescan", SWITCH)] if "indices" in task.nest.operands else []),
        needs={
            "rows / own_rows of at least 4, and columns / own_columns of at least 8": down >= 4 and across >= 8,
            **_block_needs(tile, down * across),
            f"own_rows x own_columns x depth to be at most {_MOST_TERMS}": terms <= _MOST_TERMS,
        },
    )
    return own | _split_k(task, config)


def _mma(task: ContractionTask, config: ContractConfig) -> Knobs:
    tile = config.tile
    results = tile.own_rows * tile.own_columns
    is_mode_refused = split_mode_obstacle(task.nest, task.target, config)
    own = Knobs.of(
        Knob("tile.rows", powers_of_two(16, 256)),
        Knob("tile.columns", powers_of_two(16, 256)),
        Knob("tile.depth", powers_of_two(min(mma_k(source.dtype) for source in task.nest.sources), 256)),
        _STAGES,
        Knob("tile.own_rows", powers_of_two(16, 128)),
        Knob("tile.own_columns", powers_of_two(16, 128)),
        Knob("repack", SWITCH),
        Knob("split_mode", SPLIT_MODES, implied=ALL_TILES if is_mode_refused else None),
        needs={
            **_block_needs(tile, math.prod(tile.owners) * WARP),
            f"own_rows x own_columns to be at most {_MOST_WARP_RESULTS}": results <= _MOST_WARP_RESULTS,
        },
    )
    return own | _split_k(task, config)


def _wgmma(task: ContractionTask, config: ContractConfig) -> Knobs:
    tile = config.tile
    panel = panel_columns(task.nest.sources[0].dtype)
    must_cooperate = ping_pong_obstacle(WgmmaPaths.of(task), tile)
    return Knobs.of(
        Knob("tile.rows", (64, 128, 192)),
        Knob("tile.columns", (64, 128, 192, 256)),
        Knob("tile.depth", (panel, 2 * panel)),
        _STAGES,
        Knob("cluster", (1, 2, 4)),
        Knob("splits", range(1, 65)),
        Knob("ping_pong", SWITCH, implied=False if must_cooperate else None),
        needs={"at most 192 columns for 192 rows, to fit the registers": tile.rows < 192 or tile.columns <= 192},
    )


def _halo(task: ContractionTask, config: ContractConfig) -> Knobs:
    return Knobs.of(
        Knob("halo.height", range(2, 33, 2)),
        Knob("halo.width", range(8, 65, 8)),
        Knob("halo.filters", range(8, 257, 8)),
        Knob("halo.own_filters", powers_of_two(8, 32)),
        Knob("halo.stages", range(2, 9)),
        needs=tile_needs(HaloSpec(filter_spec(task), config.halo)),
    )


def _direct(task: ContractionTask, config: ContractConfig) -> Knobs:
    nest = task.nest
    block = config.block
    depth = tuple(nest.extents[axis] for axis in nest.depth)
    is_unrolled = block.filter is not None
    terms = block.rows * block.columns * block.step // block.lanes
    rollable = nest.depth[:1] if "indices" in nest.operands else nest.depth  # indices need the terms in order
    sizes = Knobs.of(
        Knob("block.rows", range(1, 33)),
        Knob("block.columns", powers_of_two(1, 16)),
        Knob("block.lanes", powers_of_two(1, WARP)),
        Knob("block.run", powers_of_two(1, 16)),
        Knob("block.unroll", range(1, 17)),
        needs={
            f"a thread to add at most {_MOST_DIRECT_TERMS} terms in a step": (
                terms <= _MOST_DIRECT_TERMS * nest.extents.get(block.rolled, 1)
            ),
            "lanes=1 and unroll=1 with a filter": not is_unrolled or block.lanes == block.unroll == 1,
        },
    )
    axes = Knobs.of(
        Knob("block.row", ("", *nest.outputs)),
        Knob("block.column", nest.outputs or ("",)),
        Knob("block.order", nest.outputs or ((),), len(nest.outputs)),
        Knob("block.filter", (None, depth) if depth else ((),)),
        Knob("block.rolled", ("", *rollable)),
        needs={
            "a row, for rows above 1": bool(block.row) or block.rows == 1,
            "a column, for columns above 1": bool(block.column) or block.columns == 1,
            "row and column to differ": not block.row or block.row != block.column,
            "each axis once in order": len(set(block.order)) == len(block.order),
            "a filter, for an axis to be rolled": is_unrolled or not block.rolled,
            "run=1 where the filter's last axis is rolled": (block.rolled,) != nest.depth[-1:] or block.run == 1,
        },
    )
    return sizes | axes | _split_k(task, config)


_BY_VARIANT: dict[str, Callable[[ContractionTask, ContractConfig], Knobs]] = {
    "naive": _split_k,
    "direct": _direct,
    "tiled": _tiled,
    "mma": _mma,
    "wgmma": _wgmma,
    "halo": _halo,
}
