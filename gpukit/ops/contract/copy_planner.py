"""Plans the copies that give a contraction's sources a layout that the tensor cores can load quickly."""

from dataclasses import replace

from gpukit.layouts import Layout, merge_axes, shared_axes
from gpukit.ops.contract.frontend.repacking import Repacking
from gpukit.ops.contract.heuristics.channel_padding import ChannelPadding
from gpukit.ops.contract.heuristics.config import ContractionTask
from gpukit.ops.contract.kernels import pad
from gpukit.ops.permute.planner import plan_copy
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.sizes import ceil_div
from gpukit.targets import Target
from gpukit.tiles.indexing import Tiling, index_bits


def plan_repacking(task: ContractionTask, names: tuple[str, ...]) -> tuple[Plan, ContractionTask]:
    """The copies of these sources, and the task that reads them."""
    plan = Plan()
    for name in names:
        repacking = Repacking.of(task.nest, name)
        buffer = f"repacked_{name}"
        copy = plan_copy(f"repack_{name}", repacking.source, repacking.packed, task.target, (name, buffer))
        plan += copy + Plan(scratch={buffer: repacking.packed.span_bytes})
        task = replace(task, nest=repacking.nest, addresses={**task.addresses, name: AddressOf(buffer)})
    return plan, task


def plan_padding(padding: ChannelPadding) -> Plan:
    plan = Plan()
    target = padding.task.target
    for name, source in padding.sources.items():
        buffer = padding.task.addresses[name].buffer
        if source.shape[-1] % padding.width:
            plan += _plan_pad(f"pad_{name}", source, padding.width, target, (name, buffer))
        else:
            plan += plan_copy(
                f"repack_{name}", source, Layout.dense(source.dtype, source.shape), target, (name, buffer)
            )
        plan += Plan(scratch={buffer: padding.task.layouts[name].span_bytes})
    return plan


def _plan_pad(name: str, source: Layout, width: int, target: Target, buffers: tuple[str, str]) -> Plan:
    *outer, channels = shared_axes(source)
    axes = [*merge_axes(outer), channels]
    tiling = Tiling.of(("x",), axes, (*[1] * (len(axes) - 1), width))
    tiles = tiling.count(axes)
    tiling = replace(tiling, index_bits=index_bits(tiles))
    x, y = map(AddressOf, buffers)
    arguments: dict[str, Argument] = {"x": x, "y": y, "tiles": tiles, **tiling.arguments(axes)}
    most = pad.THREADS * pad.MOST_ELEMENTS // width
    block_vectors = most if tiles >= 2 * target.gpu.sms * most else pad.THREADS  # so that a filter fills the chip too
    built = pad.pad(name, target, source.dtype.size, tiling, block_vectors)
    return Plan((built.launch(ceil_div(tiles, block_vectors), arguments),))
