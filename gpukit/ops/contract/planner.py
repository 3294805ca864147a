"""Turns a contraction and its Config into launches."""

from collections.abc import Mapping
from dataclasses import replace

from gpukit.dtypes import I32
from gpukit.layouts import Layout, Layouts
from gpukit.ops.contract import direct, hopper, tiled
from gpukit.ops.contract.contraction import Contraction
from gpukit.ops.contract.frame import GatherSpec, NestSpec, OperandSpec, Steps
from gpukit.ops.contract.nest import Nest, Strided
from gpukit.ops.contract.tiling import ContractConfig, team_count, tensor_type, wgmma_obstacle
from gpukit.ops.problem import require
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.sizes import ceil_div, larger, round_up, smaller
from gpukit.targets import VECTOR_BYTES, WARP, Target
from gpukit.tiles.indexing import Divisor, index_bits, index_type
from gpukit.tiles.wgmma import Outlet, panel_map

_RESULTS = ("y", "indices")
_BAND = 8
_MANY_SPLITS = 64  # from here on a warp merges each result, and not a thread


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
    require(
        index_bits(larger(nest.reach(), nest.count(nest.outputs) * config.splits)) <= config.index_bits,
        "32-bit indices",
    )
    require("indices" not in layouts or nest.count(nest.depth) < 2**31, "fewer than 2^31 terms, to number them")
    arguments: dict[str, Argument] = {"alpha": contraction.alpha or 0.0, "beta": contraction.beta, **(buffers or {})}
    require(config.splits == 1 or config.block.filter is None, "an unrolled filter to be summed whole")
    if config.variant == "wgmma":
        return _specialised(contraction, nest, target, config, arguments)
    if config.splits == 1:
        return _summing(contraction, nest, target, config, arguments)

    # Each part of the depth writes a dense result of its own, in the working type.
    dense = Layout.dense(contraction.working, [nest.extents[axis] for axis in nest.outputs])
    strides, bounded = dict(zip(nest.outputs, dense.strides, strict=True)), frozenset(nest.outputs)
    partials = {
        name: Strided(dtype, VECTOR_BYTES, strides, bounded)
        for name, dtype in zip(_RESULTS, (contraction.working, I32), strict=True)
        if name in layouts
    }
    parts = replace(nest, operands={name: nest.operands[name] for name in (nest.left, nest.right)} | partials)
    into_scratch = arguments | {name: AddressOf(f"partial_{name}") for name in partials}
    summing = _summing(replace(contraction, alpha=None), parts, target, config, into_scratch)
    spec = _spec(contraction, nest, target, replace(config, splits=1), {})
    lanes = WARP if config.splits >= _MANY_SPLITS else 1
    merging = direct.merge(replace(spec, name=f"{spec.name}_merge"), lanes).launch(
        ceil_div(dense.count, direct.THREADS // lanes),
        arguments | _arguments(nest, config, {}) | {"splits": config.splits},
    )
    scratch = {f"partial_{name}": config.splits * dense.count * own.dtype.size for name, own in partials.items()}
    return summing + Plan((merging,), scratch)


def _summing(
    contraction: Contraction, nest: Nest, target: Target, config: ContractConfig, arguments: dict[str, Argument]
) -> Plan:
    deep, index = nest.depth[-1:], index_type(config.index_bits)
    if config.variant in ("naive", "direct"):
        block, tiles = config.block, team_count(nest, config.block)
        extents = tuple(nest.extents[axis] for axis in nest.depth)
        require({*block.order} == {*nest.outputs} and block.filter in (None, extents), "the same axes and filter")
        require(
            block.filter is not None or len(extents) == 1 or (bool(extents) and extents[-1] % block.run == 0),
            "whole runs",
        )
        widths = {block.column: block.columns} | dict.fromkeys(deep, block.run)
        spec = _spec(contraction, nest, target, config, widths, separate=block.column)
        step = block.step
        built = direct.direct(_stepping(spec, nest, step), block)
        arguments = arguments | _arguments(nest, config, block.spans) | {"teams": tiles * config.splits}
        blocks = ceil_div(tiles * config.splits, direct.THREADS // block.lanes)
    else:
        tile = config.tile
        require(config.variant != "mma" or bool(tensor_type(contraction, nest, target)), "types that tensor cores take")
        widths = dict.fromkeys(nest.rows[-1:] + nest.columns[-1:] + deep, VECTOR_BYTES)
        spec = _spec(contraction, nest, target, config, widths)
        step = tile.depth
        built = (tiled.tensor if config.variant == "mma" else tiled.tiled)(_stepping(spec, nest, step), tile)
        tiles, banding = _banding(nest, config)
        arguments = arguments | _arguments(nest, config, {}) | banding
        blocks = tiles * config.splits
    arguments |= Divisor.arguments("split_tiles", tiles, index)
    arguments["split_depth"] = round_up(ceil_div(nest.count(nest.depth), config.splits), step)
    return Plan((built.launch(blocks, arguments),))


def _banding(nest: Nest, config: ContractConfig) -> tuple[int, dict[str, int]]:
    """How many tiles there are, spare ones included, and the arguments that order them."""
    down = ceil_div(nest.count(nest.rows), config.tile.rows * config.cluster)
    across, bands = ceil_div(nest.count(nest.columns), config.tile.columns), ceil_div(down, _BAND)
    arguments: dict[str, int] = {}
    for name, value in {"band": (band := ceil_div(down, bands)), "bands": bands, "column_tiles": across}.items():
        arguments |= Divisor.arguments(name, value, index_type(config.index_bits))
    return nest.count(nest.batch) * bands * band * across, arguments


def _specialised(
    contraction: Contraction, nest: Nest, target: Target, config: ContractConfig, arguments: dict[str, Argument]
) -> Plan:
    require(not (need := wgmma_obstacle(contraction, nest, target)), need or "")
    require(config.splits == 1 and config.index_bits == 32, "one part, and 32-bit indices")
    nest, tile, cluster = nest.as_matrices(), config.tile, config.cluster
    (column,), (deep,) = nest.columns, nest.depth
    spec = _spec(contraction, nest, target, config, {nest.rows[0]: 2, column: 2, deep: 2})
    tiles, banding = _banding(nest, config)
    arguments = arguments | _arguments(nest, config, {}) | banding | {"tiles": tiles}
    heights = {nest.left: tile.rows, nest.right: tile.columns, "y": Outlet.BOX[0]}
    for name, height in heights.items():
        axes, layout = nest.matrix(name)
        rows = (height if name == "y" or axes[-1] == deep else tile.depth) // (cluster if name == nest.right else 1)
        where = arguments.get(name, AddressOf(name))
        assert isinstance(where, AddressOf)
        require(where.offset == 0, "operands that start their buffers")
        arguments[name] = panel_map(where.buffer, layout, rows)
    blocks = smaller(tiles, target.gpu.sms // cluster) * cluster
    return Plan((hopper.specialised(spec, tile, cluster).launch(blocks, arguments),))


def _stepping(spec: NestSpec, nest: Nest, step: int) -> NestSpec:
    return replace(spec, steps_stay_in_line=len(nest.depth) > 1 and nest.extents[nest.depth[-1]] % step == 0)


def _spec(
    contraction: Contraction, nest: Nest, target: Target, config: ContractConfig, widths: Steps, separate: str = ""
) -> NestSpec:
    """`widths` has the axes along which the kernel takes neighbours together, and how many. Each is the
    fastest of a flat group, but for the `separate` one."""

    def operand(name: str, along: str | None) -> OperandSpec:
        own = nest.operands[name]
        width = min(own.widest(along), widths[along]) if along else 1
        groups = (nest.rows, nest.columns, nest.depth)
        is_flat = along != separate and any(along in group and len(group) > 1 for group in groups)
        while along and is_flat and nest.extents[along] % width:  # a vector must not straddle two of its lines
            width //= 2
        if name in _RESULTS and config.splits > 1:
            while nest.count(nest.outputs) % width:
                width //= 2
        axes = tuple(axis for axis in nest.extents if axis in own.strides)
        return OperandSpec(
            name,
            own.dtype,
            axes,
            tuple(axis for axis in axes if own.strides[axis] == 1),
            own.bounded_by,
            own.origin is not None,
            tuple(GatherSpec(gather.index, gather.clamps, gather.is_folded) for gather in own.gathers),
            along,
            width,
            has_tail=along is not None and nest.extents[along] % width != 0,
        )

    def source(name: str) -> OperandSpec:
        own = nest.operands[name]
        return operand(name, min(filter(own.uses, widths), key=own.distance, default=None))

    column = next(filter(widths.__contains__, [separate] if separate else nest.columns[-1:]), None)
    return NestSpec(
        contraction.name,
        target,
        contraction.semiring,
        contraction.working,
        config.index_bits,
        *(nest.batch, nest.rows, nest.columns, nest.depth),
        source(nest.left),
        source(nest.right),
        results=tuple(operand(name, column) for name in _RESULTS if name in nest.operands),
        addend=operand("c", column) if "c" in nest.operands else None,
        scaled=contraction.alpha is not None,
        split=config.splits > 1,
    )


def _arguments(nest: Nest, config: ContractConfig, tiles: Steps) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {
        name: nest.count(getattr(nest, name)) for name in ("rows", "columns", "depth", "outputs")
    }
    for axis, extent in nest.extents.items():
        count = larger(ceil_div(extent, tiles[axis]) if axis in tiles else extent, 1)
        arguments |= {
            f"extent_{axis}": extent,
            **Divisor.arguments(f"count_{axis}", count, index_type(config.index_bits)),
        }
    for name, operand in nest.operands.items():
        arguments |= {f"{name}_stride_{axis}": stride for axis, stride in operand.strides.items()}
        arguments[f"{name}_origin"] = operand.origin or 0
        for dimension, gather in enumerate(operand.gathers):
            arguments |= {f"{name}_size{dimension}": gather.extent, f"{name}_step{dimension}": gather.stride}
    return arguments
