"""Turns a contraction on wgmma into launches: a persistent block for each SM, and the merge of any split tiles."""

from collections.abc import Mapping
from dataclasses import replace

from gpukit.dtypes import F32
from gpukit.ops.contract.heuristics.operand_paths import WgmmaPaths
from gpukit.ops.contract.heuristics.warpgroup_tiles import most_columns, ping_pong_obstacle
from gpukit.ops.contract.kernels.sm90 import gemm_sm90
from gpukit.ops.contract.last_wave import deal_tiles
from gpukit.ops.contract.lowering import Arguments, Lowering
from gpukit.ops.problem import require
from gpukit.plan import AddressOf, Plan
from gpukit.sizes import larger, smaller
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
    clusters = larger(lowering.target.gpu.sms // cluster, 1)
    dealt = deal_tiles(lowering, spec, clusters, {**addresses})
    built = gemm_sm90(spec, tile, cluster, paths.by_tma, config.ping_pong)
    arguments = dealt.arguments | {"tiles": dealt.count} | _tensor_maps(lowering, paths, addresses)
    return Plan((built.launch(smaller(dealt.count, clusters) * cluster, arguments),)) + dealt.merge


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
