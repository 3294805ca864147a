"""Turns a contraction and its Config into launches, and holds the table of its variants."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpukit.dtypes import I32
from gpukit.layouts import Layout
from gpukit.ops.contract.copy_planner import plan_padding, plan_repacking
from gpukit.ops.contract.frontend.contraction import SCALE_BLOCK, Epilogue, scale_name
from gpukit.ops.contract.frontend.loop_nest import LoopNest, StridedOperand
from gpukit.ops.contract.halo_planner import plan_halo
from gpukit.ops.contract.heuristics import selection
from gpukit.ops.contract.heuristics.block_tiles import configure_mma, configure_tiled
from gpukit.ops.contract.heuristics.channel_padding import ChannelPadding
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask, promotes, team_count
from gpukit.ops.contract.heuristics.halo_tiles import configure_halo, halo_obstacle
from gpukit.ops.contract.heuristics.obstacles import mma_obstacle, simt_obstacle, wgmma_obstacle
from gpukit.ops.contract.heuristics.operand_paths import WgmmaPaths, slow_for_mma
from gpukit.ops.contract.heuristics.register_blocks import configure_direct, configure_naive
from gpukit.ops.contract.heuristics.split_modes import mma_wave, split_mode_obstacle
from gpukit.ops.contract.heuristics.warpgroup_tiles import configure_wgmma
from gpukit.ops.contract.kernels import direct, split_k
from gpukit.ops.contract.kernels.simt import gemm_simt
from gpukit.ops.contract.kernels.sm80 import gemm_sm80
from gpukit.ops.contract.kernels.spec import ALL_TILES, IN_CLUSTER, NestSpec, Tile
from gpukit.ops.contract.last_wave import deal_tiles
from gpukit.ops.contract.lowering import RESULTS, Lowering
from gpukit.ops.contract.sm90_planner import plan_sm90
from gpukit.ops.problem import require
from gpukit.ops.variants import Variant, VariantTable
from gpukit.plan import AddressOf, Launch, Plan
from gpukit.ptx.builder import Built
from gpukit.sizes import ceil_div, larger
from gpukit.targets import VECTOR_BYTES, WARP
from gpukit.tiles.indexing import index_bits

_MANY_SPLITS = 64  # from here on a warp adds up each result, and not a thread

Addresses = dict[str, AddressOf]
Launcher = Callable[[Lowering, Addresses], Launch]


def _plan(launcher: Launcher, task: ContractionTask, config: ContractConfig) -> Plan:
    nest = task.nest
    if task.is_empty:
        return Plan()
    largest = larger(nest.reach(), nest.count(nest.outputs) * config.splits)
    require(index_bits(largest) <= config.index_bits, "32-bit indices")
    require("indices" not in nest.operands or nest.count(nest.depth) < 2**31, "fewer than 2^31 terms, to number them")
    lowering = Lowering(task.contraction, nest, task.target, config)
    if config.splits > 1:
        return _plan_split_k(launcher, lowering, dict(task.addresses))
    return Plan((launcher(lowering, dict(task.addresses)),))


def _plan_split_k(launcher: Launcher, lowering: Lowering, addresses: Addresses) -> Plan:
    """Each split writes dense partial sums of its own, with no epilogue. A second kernel adds them, and applies it."""
    nest = lowering.nest
    contraction = lowering.contraction
    splits = lowering.config.splits
    dense = Layout.dense(contraction.working, [nest.extents[axis] for axis in nest.outputs])
    strides = dict(zip(nest.outputs, dense.strides, strict=True))
    all_types = zip(RESULTS, (contraction.working, I32), strict=True)
    types = {name: dtype for name, dtype in all_types if name in nest.operands}
    sources = nest.left, nest.right
    summed = (*sources, *(scale_name(name) for name in sources if nest.block_scale(name)))
    operands = {name: nest.operands[name] for name in summed}
    for name, dtype in types.items():
        operands[name] = StridedOperand(dtype, VECTOR_BYTES, strides, frozenset(strides))
    partial_sums = replace(
        lowering, contraction=replace(contraction, epilogue=Epilogue()), nest=replace(nest, operands=operands)
    )
    summing = launcher(partial_sums, addresses | {name: AddressOf(f"partial_{name}") for name in types})

    lanes = WARP if splits >= _MANY_SPLITS else 1
    spec = replace(lowering.spec({}), name=f"{contraction.name}_merge", split_k=None)
    arguments = {**lowering.arguments(), **addresses, "splits": splits}
    blocks = ceil_div(dense.count, split_k.REDUCING_THREADS // lanes)
    reducing = split_k.split_k_reduce(spec, lanes).launch(blocks, arguments)
    scratch = {f"partial_{name}": splits * dense.count * dtype.size for name, dtype in types.items()}
    return Plan((summing, reducing), scratch)


def _launch_direct(lowering: Lowering, addresses: Addresses) -> Launch:
    nest = lowering.nest
    block = lowering.config.block
    splits = lowering.config.splits
    depth = tuple(nest.extents[axis] for axis in nest.depth)
    require({*block.order} == {*nest.outputs} and block.rolled in ("", *nest.depth), "the same axes")
    require(block.filter is not None or bool(depth), "a depth to loop over")
    require(block.filter is None or (block.filter == depth and splits == 1), "the same filter, summed whole")
    require((block.filter is None and len(depth) == 1) or not depth or depth[-1] % block.run == 0, "whole runs")
    widths = {block.column: block.columns} | dict.fromkeys(nest.depth[-1:], block.run)
    built = direct.direct(lowering.spec(widths, block.step, separate=block.column), block)
    teams = team_count(nest, block)
    arguments = lowering.arguments(block.spans) | lowering.split_k_arguments(teams, block.step) | addresses
    arguments["teams"] = teams * splits
    return built.launch(ceil_div(teams * splits, direct.THREADS // block.lanes), arguments)


def _tiled_spec(lowering: Lowering) -> NestSpec:
    nest = lowering.nest
    widths = dict.fromkeys(nest.rows[-1:] + nest.columns[-1:] + nest.depth[-1:], VECTOR_BYTES)
    return lowering.spec(widths, lowering.config.tile.depth)


def _launch_tiles(build: Callable[[NestSpec, Tile], Built], lowering: Lowering, addresses: Addresses) -> Launch:
    """A block for each tile of each split."""
    tile = lowering.config.tile
    built = build(_tiled_spec(lowering), tile)
    tiles, order = lowering.grouped_order()
    arguments = lowering.arguments() | lowering.split_k_arguments(tiles, tile.depth) | order | addresses
    return built.launch(tiles * lowering.config.splits, arguments)


def _plan_tiled(task: ContractionTask, config: ContractConfig) -> Plan:
    require(not config.rescan or "indices" in task.nest.operands, "return_indices, for rescan")
    return _plan(partial(_launch_tiles, partial(gemm_simt, rescan=config.rescan)), task, config)


def _plan_mma(task: ContractionTask, config: ContractConfig) -> Plan:
    _require_one_block_of_scales(task.nest, config.tile)
    copies = Plan()
    if config.repack:
        padding = ChannelPadding.of(task)
        copies, task = (plan_padding(padding), padding.task) if padding else plan_repacking(task, slow_for_mma(task))
    if config.split_k in (None, ALL_TILES) or task.is_empty:
        return copies + _plan(partial(_launch_tiles, gemm_sm80), task, config)
    return copies + _plan_split_tiles(task, config)


def _plan_split_tiles(task: ContractionTask, config: ContractConfig) -> Plan:
    """The modes of split-K in which the parts are dense tiles."""
    need = split_mode_obstacle(task.nest, task.target, config)
    require(not need, str(need))
    lowering = Lowering(task.contraction, task.nest, task.target, config)
    if config.split_k == IN_CLUSTER:
        return Plan((_launch_tiles(partial(gemm_sm80, cluster=config.splits), lowering, dict(task.addresses)),))
    spec = _tiled_spec(lowering)
    dealt = deal_tiles(lowering, spec, mma_wave(task.nest, task.target, config.tile), {**task.addresses})
    return Plan((gemm_sm80(spec, config.tile).launch(dealt.count, dealt.arguments),)) + dealt.merge


def _plan_wgmma(task: ContractionTask, config: ContractConfig) -> Plan:
    if task.is_empty:
        return Plan()
    require(config.index_bits == 32, "32-bit indices")
    _require_one_block_of_scales(task.nest, config.tile)
    paths = WgmmaPaths.of(task)
    padding = paths.padding
    copies, task = (plan_padding(padding), padding.task) if padding else plan_repacking(task, paths.repacked)
    return copies + plan_sm90(Lowering(task.contraction, paths.nest, task.target, config), paths, task.addresses)


def _require_one_block_of_scales(nest: LoopNest, tile: Tile) -> None:
    require(not promotes(nest) or SCALE_BLOCK % tile.depth == 0, f"a depth that divides {SCALE_BLOCK}, for promotion")


VARIANTS = VariantTable[ContractionTask, ContractConfig](
    {
        "naive": Variant(configure_naive, partial(_plan, _launch_direct), simt_obstacle),
        "direct": Variant(configure_direct, partial(_plan, _launch_direct), simt_obstacle),
        "tiled": Variant(configure_tiled, _plan_tiled, simt_obstacle),
        "mma": Variant(configure_mma, _plan_mma, mma_obstacle),
        "wgmma": Variant(configure_wgmma, _plan_wgmma, wgmma_obstacle),
        "halo": Variant(configure_halo, plan_halo, halo_obstacle),
    },
    selection.preferred_variants,
)
