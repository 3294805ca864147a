"""A convolution over a few channels would load single elements. So both sources are first given channels of zeros.

The copies have their channels last, so this also serves an image that is stored as NCHW.
"""

import math
from dataclasses import dataclass, replace

from gpukit.layouts import Layout
from gpukit.ops.contract.heuristics.config import ContractionTask
from gpukit.plan import AddressOf
from gpukit.sizes import round_up
from gpukit.targets import BANK_BYTES, VECTOR_BYTES


@dataclass(frozen=True)
class ChannelPadding:
    sources: dict[str, Layout]  # each as it lies, with its axes in the order of its copy, and so the channels last
    channels: int
    width: int  # the channels become a multiple of this
    task: ContractionTask  # that reads the copies

    @classmethod
    def of(cls, task: ContractionTask, least_bytes: int = BANK_BYTES) -> "ChannelPadding | None":
        """None unless the left source is gathered in smaller pieces than this. By default, too small for cp.async."""
        nest = task.nest
        loops = task.contraction.loops
        left, right = nest.sources
        if (
            not (left.gathers and nest.depth)
            or task.addresses
            or not all(task.layouts[name].count for name in loops.indices)
        ):
            return None
        uses = {
            axis: [[index for index in indices if axis in index.axes] for indices in loops.indices.values()]
            for axis in nest.depth
        }
        alone = [axis for axis, by_source in uses.items() if all(len(own) == 1 and own[0].alone for own in by_source)]
        if not alone or left.dtype.size != right.dtype.size:
            return None
        axis = alone[-1]
        channels = loops.extents[axis]
        size = left.dtype.size
        if channels != nest.extents[axis] or math.gcd(left.widest(axis), channels) * size >= least_bytes:
            return None

        width = (VECTOR_BYTES // 2 if channels * size <= VECTOR_BYTES // 2 else VECTOR_BYTES) // size
        padded = round_up(channels, width)
        sources = {}
        layouts = dict(task.layouts)
        for name, indices in loops.indices.items():
            # The left keeps its order, and the right becomes K-major.
            is_later = [index.alone == axis or (name == nest.right and index.alone in nest.depth) for index in indices]
            order = sorted(range(len(indices)), key=lambda at: (is_later[at], indices[at].alone == axis))
            sources[name] = task.layouts[name].permuted(order)
            copy = Layout.dense(sources[name].dtype, (*sources[name].shape[:-1], padded))
            layouts[name] = copy.permuted([order.index(at) for at in range(len(order))])
        shapes = {name: layouts[name].shape for name in sources}
        contraction = replace(
            task.contraction, loops=replace(loops, extents={**loops.extents, axis: padded}, shapes=shapes)
        )
        addresses = {name: AddressOf(f"repacked_{name}") for name in sources}
        return cls(sources, channels, width, ContractionTask.of(contraction, layouts, task.target, addresses))
