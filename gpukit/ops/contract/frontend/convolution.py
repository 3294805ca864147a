"""conv2d's contraction with its groups joined again, and none of its axes dropped or merged."""

from dataclasses import replace

from gpukit.layouts import Layout, Layouts
from gpukit.ops.contract.frontend.contraction import Contraction
from gpukit.ops.contract.frontend.index import Index
from gpukit.ops.contract.frontend.loop_nest import LoopNest, StridedOperand
from gpukit.sizes import fixed


def with_groups_joined(layout: Layout) -> Layout:
    """Undoes the split of the last axis."""
    *outer, groups, inner = layout.shape
    stride = layout.strides[-1] if inner > 1 else layout.strides[-2]
    return replace(layout, shape=(*outer, groups * inner), strides=(*layout.strides[:-2], stride))


def convolution_nest(contraction: Contraction, layouts: Layouts) -> LoopNest:
    """y[n,p,q,k], summed over r, s and c. In the `layouts`, the groups are joined."""
    loops = contraction.loops
    extents = {axis: loops.extents[axis] for axis in "npqkrsc"} | {"k": layouts["y"].shape[-1]}
    group = Index.of("k") // fixed(loops.extents["k"])
    channel = group * fixed(extents["c"]) + Index.of("c") if loops.extents["g"] > 1 else Index.of("c")
    indices = {"x": (*loops.indices["x"][:3], channel), "w": tuple(map(Index.of, "rsck"))}
    operands = {
        name: StridedOperand.of(layout, indices.get(name, tuple(map(Index.of, "npqk"))), extents, contraction.boundary)
        for name, layout in layouts.items()
    }
    return LoopNest(extents, operands, "x", "w", (), tuple("npq"), ("k",), tuple("rsc"))
