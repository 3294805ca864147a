"""Turns a contraction and its Config into launches."""

from collections.abc import Mapping
from dataclasses import replace

from gpukit.dtypes import I32
from gpukit.layouts import Layout, Layouts
from gpukit.ops.contract import direct, hopper, tiled
from gpukit.ops.contract.config import ContractConfig, team_count
from gpukit.ops.contract.contraction import Contraction
from gpukit.ops.contract.lowering import RESULTS, Lowering
from gpukit.ops.contract.nest import Nest, Strided
from gpukit.ops.contract.tensor_cores import mma_obstacle, wgmma_obstacle
from gpukit.ops.problem import require
from gpukit.plan import AddressOf, Launch, Plan
from gpukit.sizes import ceil_div, larger, smaller
from gpukit.targets import VECTOR_BYTES, WARP, Target
from gpukit.tiles.indexing import index_bits
from gpukit.tiles.wgmma import Outlet, panel_map

_MANY_SPLITS = 64  # from here on a warp merges each result, and not a thread

Addresses = dict[str, AddressOf]


def plan_contraction(
    contraction: Contraction,
    layouts: Layouts,
    target: Target,
    config: ContractConfig,
    buffers: Mapping[str, AddressOf] | None = None,
) -> Plan:
    """`buffers` says where the operands are, if not under their own names."""
    if layouts["y"].count == 0:
        return Plan()
    nest = Nest.of(contraction, layouts)
    largest = larger(nest.reach(), nest.count(nest.outputs) * config.splits)
    require(index_bits(largest) <= config.index_bits, "32-bit indices")
    require("indices" not in layouts or nest.count(nest.depth) < 2**31, "fewer than 2^31 terms, to number them")
    work, addresses = Lowering(contraction, nest, target, config), dict(buffers or {})
    return _in_parts(work, addresses) if config.splits > 1 else Plan((_LAUNCHES[config.variant](work, addresses),))


def _in_parts(work: Lowering, addresses: Addresses) -> Plan:
    """Each part of the depth writes a dense result of its own, in the working type. A second kernel merges them."""
    nest, splits, working = work.nest, work.config.splits, work.contraction.working
    dense = Layout.dense(working, [nest.extents[axis] for axis in nest.outputs])
    strides = dict(zip(nest.outputs, dense.strides, strict=True))
    types = {name: dtype for name, dtype in zip(RESULTS, (working, I32), strict=True) if name in nest.operands}
    operands = {name: nest.operands[name] for name in (nest.left, nest.right)}
    operands |= {name: Strided(dtype, VECTOR_BYTES, strides, frozenset(strides)) for name, dtype in types.items()}
    parts = replace(work, contraction=replace(work.contraction, alpha=None), nest=replace(nest, operands=operands))
    summing = _LAUNCHES[work.config.variant](parts, addresses | {name: AddressOf(f"partial_{name}") for name in types})

    lanes = WARP if splits >= _MANY_SPLITS else 1
    spec = replace(work.spec({}), name=f"{work.contraction.name}_merge", split=False)
    arguments = {**work.arguments(), **addresses, "splits": splits}
    merging = direct.merge(spec, lanes).launch(ceil_div(dense.count, direct.THREADS // lanes), arguments)
    scratch = {f"partial_{name}": splits * dense.count * dtype.size for name, dtype in types.items()}
    return Plan((summing, merging), scratch)


def _direct(work: Lowering, addresses: Addresses) -> Launch:
    nest, block, splits = work.nest, work.config.block, work.config.splits
    depth = tuple(nest.extents[axis] for axis in nest.depth)
    require({*block.order} == {*nest.outputs} and block.rolled in ("", *nest.depth), "the same axes")
    require(block.filter is not None or bool(depth), "a depth to loop over")
    require(block.filter is None or (block.filter == depth and splits == 1), "the same filter, summed whole")
    require((block.filter is None and len(depth) == 1) or not depth or depth[-1] % block.run == 0, "whole runs")
    widths = {block.column: block.columns} | dict.fromkeys(nest.depth[-1:], block.run)
    built, teams = direct.direct(work.spec(widths, block.step, separate=block.column), block), team_count(nest, block)
    arguments = work.arguments(block.spans) | work.splitting(teams, block.step) | addresses | {"teams": teams * splits}
    return built.launch(ceil_div(teams * splits, direct.THREADS // block.lanes), arguments)


def _tiled(work: Lowering, addresses: Addresses) -> Launch:
    nest, tile, is_mma = work.nest, work.config.tile, work.config.variant == "mma"
    require(not (is_mma and mma_obstacle(work.contraction, nest, work.target)), "work that the tensor cores take")
    widths = dict.fromkeys(nest.rows[-1:] + nest.columns[-1:] + nest.depth[-1:], VECTOR_BYTES)
    built = (tiled.tensor if is_mma else tiled.tiled)(work.spec(widths, tile.depth), tile)
    tiles, banding = work.banding()
    arguments = work.arguments() | work.splitting(tiles, tile.depth) | banding | addresses
    return built.launch(tiles * work.config.splits, arguments)


def _wgmma(work: Lowering, addresses: Addresses) -> Launch:
    require(work.config.splits == 1 and work.config.index_bits == 32, "one part, and 32-bit indices")
    require(not (need := wgmma_obstacle(work.contraction, work.nest, work.target)), need or "")
    work = replace(work, nest=work.nest.as_matrices())
    nest, tile, cluster = work.nest, work.config.tile, work.config.cluster
    built = hopper.specialised(work.spec(dict.fromkeys(nest.rows + nest.columns + nest.depth, 2)), tile, cluster)
    tiles, banding = work.banding()
    arguments = work.arguments() | banding | addresses | {"tiles": tiles}
    # Each tensor's side of a tile, and how many blocks share the work of moving it.
    for name, side, blocks in ((nest.left, tile.rows, 1), (nest.right, tile.columns, cluster), ("y", Outlet.BOX[0], 1)):
        (axes, layout), address = nest.matrix(name), addresses.get(name, AddressOf(name))
        require(address.offset == 0, "operands that start their buffers")
        box_rows = tile.depth if axes[-2] in nest.depth else side
        arguments[name] = panel_map(address.buffer, layout, box_rows // blocks)
    return built.launch(smaller(tiles, larger(work.target.gpu.sms // cluster, 1)) * cluster, arguments)


_LAUNCHES = {"naive": _direct, "direct": _direct, "tiled": _tiled, "mma": _tiled, "wgmma": _wgmma}
