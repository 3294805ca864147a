"""Turns a contraction on wgmma into launches: a persistent block for each SM, and the merge of any split tiles."""

from collections.abc import Mapping
from dataclasses import replace

from gpukit.dtypes import F32
from gpukit.ops.contract.heuristics.operand_paths import WgmmaPaths
from gpukit.ops.contract.heuristics.warpgroup_tiles import most_columns, ping_pong_obstacle
from gpukit.ops.contract.kernels.sm90 import gemm_sm90
from gpukit.ops.contract.kernels.split_k import TILE_RESULTS, merge_tiles
from gpukit.ops.contract.lowering import Arguments, Lowering
from gpukit.ops.problem import require
from gpukit.plan import AddressOf, Plan
from gpukit.sizes import ceil_div, larger, smaller
from gpukit.targets import VECTOR_BYTES
from gpukit.tiles.smem import panel_columns
from gpukit.tiles.tma import TmaStore, panel_map


def plan_sm90(lowering: Lowering, paths: WgmmaPaths, addresses: Mapping[str, AddressOf]) -> Plan:
    nest = lowering.nest
    config = lowering.config
    tile = config.tile
    cluster = config.cluster
    panel = panel_columns(nest.sources[0].dtype)
    require(tile.depth % panel == 0, f"a depth that is a multiple of {panel}")
    require(tile.columns <= most_columns(nest), f"at most {most_columns(nest)} columns")
    if paths.gathers_left:
        require(tile.depth == panel and tile.rows <= 128, f"a depth of {panel} and at most 128 rows, to gather")
    if config.ping_pong:
        need = ping_pong_obstacle(paths, tile)
        require(not need, str(need))

    widths = {nest.rows[-1]: 2, nest.columns[-1]: 2, nest.depth[-1]: VECTOR_BYTES}
    spec = lowering.spec(widths, tile.depth)
    tiles, order = _without_last_spares(lowering)
    clusters = larger(lowering.target.gpu.sms // cluster, 1)
    arguments = lowering.arguments() | order
    arguments |= {"tiles": tiles, **addresses}
    merge = Plan()
    if config.splits > 1:
        whole_tiles = (tiles - 1) // clusters * clusters
        split_tiles = tiles - whole_tiles
        splits = ceil_div(nest.count(nest.depth), lowering.split_depth(tile.depth))  # so that no part is empty
        tiles = whole_tiles + split_tiles * splits
        arguments |= lowering.split_k_arguments(split_tiles, tile.depth)
        arguments |= {"whole_tiles": whole_tiles, "splits": splits, "tiles": tiles}
        area = cluster * tile.rows * tile.columns
        built = merge_tiles(replace(spec, name=f"{spec.name}_merge"), tile, cluster)
        scratch = {"partial_y": split_tiles * splits * area * spec.working.size}
        merge = Plan((built.launch(split_tiles * (area // TILE_RESULTS), arguments),), scratch)

    built = gemm_sm90(spec, tile, cluster, paths.by_tma, config.ping_pong)
    maps = _tensor_maps(lowering, paths, addresses)
    return Plan((built.launch(smaller(tiles, clusters) * cluster, arguments | maps),)) + merge


def _without_last_spares(lowering: Lowering) -> tuple[int, Arguments]:
    """The grouped order. Its spare tiles end each batch, so the last batch's need not be dealt out, or split."""
    nest = lowering.nest
    tile = lowering.config.tile
    tiles, order = lowering.grouped_order()
    down = ceil_div(nest.count(nest.rows), tile.rows * lowering.config.cluster)
    across = ceil_div(nest.count(nest.columns), tile.columns)
    return tiles - tiles // nest.count(nest.batch) + down * across, order


def _tensor_maps(lowering: Lowering, paths: WgmmaPaths, addresses: Mapping[str, AddressOf]) -> Arguments:
    nest = lowering.nest
    tile = lowering.config.tile
    # Each tensor's side of a tile, and how many blocks share the work of moving it.
    sides = {nest.left: (tile.rows, 1), nest.right: (tile.columns, lowering.config.cluster), "y": (TmaStore.ROWS, 1)}
    maps: Arguments = {}
    for name in paths.by_tma:
        side, blocks = sides[name]
        matrix = nest.matrix(name)
        assert matrix
        axes, layout = matrix
        box_rows = tile.depth if axes[-2] in nest.depth else side
        tensor_map = panel_map(addresses.get(name, AddressOf(name)).buffer, layout, box_rows // blocks)
        maps[name] = replace(tensor_map, tf32=name != "y" and layout.dtype is F32)  # wgmma itself would truncate
    return maps
