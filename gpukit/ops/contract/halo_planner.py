"""Turns a convolution on the halo kernel into launches: any copy of the image, and as many blocks as the GPU holds."""

from dataclasses import replace

from gpukit.ops.contract.frontend.convolution import convolution_nest, with_groups_joined
from gpukit.ops.contract.heuristics import halo_tiles
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask
from gpukit.ops.contract.kernels.halo import conv_halo
from gpukit.ops.contract.kernels.halo_spec import VECTOR, HaloSpec
from gpukit.ops.contract.lowering import Arguments, Lowering
from gpukit.ops.permute.planner import plan_copy
from gpukit.ops.problem import require
from gpukit.plan import AddressOf, Plan
from gpukit.sizes import larger, smaller
from gpukit.tiles.indexing import Divisor
from gpukit.tiles.reg import QUAD


def plan_halo(task: ContractionTask, config: ContractConfig) -> Plan:
    require(config.index_bits == 32, "32-bit indices")
    target = task.target
    tile = config.halo
    layouts = {name: with_groups_joined(layout) for name, layout in task.layouts.items()}
    x, is_copy = halo_tiles.image_as_read(task)
    _, height, width, channels = x.shape
    filter = halo_tiles.filter_spec(task)
    halo = HaloSpec(filter, tile, has_tail=(width * channels if filter.is_flat else channels) % VECTOR != 0)
    for need, is_met in halo_tiles.tile_needs(halo).items():
        require(is_met, need)

    lowering = Lowering(task.contraction, convolution_nest(task.contraction, layouts | {"x": x}), target, config)
    spec = lowering.spec({"k": tile.own_filters // QUAD}, separate="k")
    built = conv_halo(replace(spec, left=replace(spec.left, width=VECTOR)), halo)
    tiles, filter_tiles = halo_tiles.tile_counts(task, tile)
    room = target.gpu.sms * halo_tiles.resident_blocks(halo, target)
    pixel_blocks = smaller(larger(room // filter_tiles, 1), tiles)
    arguments: Arguments = {
        "tiles": tiles,
        "pixel_blocks": pixel_blocks,
        "height": height,
        "width": width,
        "channels": channels,
    }
    arguments |= dict(zip(("image_stride", "row_stride", "pixel_stride"), x.strides, strict=False))
    arguments |= Divisor.arguments("filter_tiles", filter_tiles)
    arguments |= lowering.arguments({"p": tile.height, "q": tile.width})

    copy = Plan()
    if is_copy:
        arguments["x"] = AddressOf("repacked_x")
        copy = plan_copy("repack_x", layouts["x"], x, target, ("x", "repacked_x"))
        copy += Plan(scratch={"repacked_x": x.span_bytes})
    return copy + Plan((built.launch(pixel_blocks * filter_tiles, arguments),))
