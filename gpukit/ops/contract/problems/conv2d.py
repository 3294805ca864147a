"""2-D convolution as deep learning means it, with no flip: x is [N, H, W, C] and w is [R, S, C / groups, K]."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpukit.dtypes import Array
from gpukit.errors import InputError
from gpukit.layouts import Layout, Layouts
from gpukit.ops.contract.frontend.contraction import Loops
from gpukit.ops.contract.frontend.index import Index
from gpukit.ops.contract.frontend.semirings import SEMIRINGS, Semiring
from gpukit.ops.contract.planner import VARIANTS
from gpukit.ops.contract.problems.common import SEMIRING
from gpukit.ops.contract.problems.fused import FusedContracting
from gpukit.ops.contract.problems.padding import PADDING_OR_WORD, Padding, padding_sides
from gpukit.ops.options import SIZE, SIZES, as_text, option
from gpukit.ops.problem import Arrays, Operand, Shapes, check_rank, halved
from gpukit.ops.reference import Checksums, FreeAxis, Reference, ReferenceSpace
from gpukit.pieces import Box
from gpukit.sizes import fixed

_LENGTHS = {"shape": (4,), "filter": (3,), "stride": (1, 2), "padding": (1, 2, 4), "dilation": (1, 2)}
_LAYOUTS = (
    "x is read as [N, H, W, C] and w as [R, S, C / groups, K], so pass NCHW as x.permute(0, 2, 3, 1), "
    "and PyTorch's filters as w.permute(2, 3, 1, 0) (transpose, in NumPy)"
)


@dataclass(frozen=True)
class Conv2d(FusedContracting):
    """2-D convolution of NHWC images, under any semiring."""

    op = "conv2d"
    variants = VARIANTS.names
    inputs = ("x", "w")
    side_inputs = ("bias",)

    shape: tuple[int, ...] = option((1, 16, 16, 32), SIZES, "Of x: N,H,W,C.")
    filter: tuple[int, ...] = option((3, 3, 32), SIZES, "R,S,K: its height and width, and the output's channels.")
    stride: tuple[int, ...] = option((1,), SIZES, "One number, or one each for H and W.")
    padding: Padding = option((0,), PADDING_OR_WORD, "One number, H,W, or LEFT,RIGHT,TOP,BOTTOM. same keeps H and W.")
    dilation: tuple[int, ...] = option((1,), SIZES, "One number, or one each for H and W.")
    groups: int = option(1, SIZE, "Divides C and K. C groups make it depthwise.")
    semiring: str = option("sum-prod", SEMIRING, "max-plus gives dilation and max pooling.")

    def __post_init__(self) -> None:
        for name, lengths in _LENGTHS.items():
            if isinstance(value := getattr(self, name), str):
                continue
            if len(value) not in lengths:
                raise InputError(f"{name} is {as_text(value)}, and needs {' or '.join(map(str, lengths))} numbers")
            if name not in ("shape", "filter") and max(value) >= 2**24:
                raise InputError(f"{name} is {as_text(value)}, and must be below 2^24")
        if self.padding == "same" and max(self.stride) > 1:
            raise InputError("padding same needs a stride of 1, as in PyTorch; give it as left,right,top,bottom")
        if self.shape[3] % self.groups or self.filter[2] % self.groups:
            raise InputError(f"groups is {self.groups}, and must divide C = {self.shape[3]} and K = {self.filter[2]}")
        super().__post_init__()

    @property
    def _semiring(self) -> Semiring:
        return SEMIRINGS[self.semiring]

    @classmethod
    def settled_by(cls, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
        for name, described in {"x": "x (N, H, W, C)", "w": "w (R, S, C / groups, K)"}.items():
            if name in shapes:
                check_rank(described, shapes[name], 4, 4)
        if "x" in shapes and "w" in shapes:
            held = shapes["x"][3]
            taken = shapes["w"][2] * given.get("groups", 1)
            if held != taken:
                raise InputError(f"x has {held} channels, and w in its groups takes {taken}; {_LAYOUTS}")
        settled = super().settled_by(shapes, given)
        if "x" in shapes:
            settled["shape"] = shapes["x"]
        if w := shapes.get("w"):
            settled["filter"] = (*w[:2], w[3])
            if "shape" not in {**given, **settled}:
                settled["shape"] = (*cls.shape[:3], w[2] * given.get("groups", 1))
        return settled

    def _reach(self, dimension: int) -> int:
        """How far the filter spans along H (dimension 0) or W (1)."""
        return fixed(self.dilation[dimension % len(self.dilation)]) * (self.filter[dimension] - 1) + 1

    def sides(self, dimension: int) -> tuple[int, int]:
        """The padding before and after H (dimension 0) or W (1)."""
        return padding_sides(self.padding, dimension, self._reach(dimension))

    def _window(self, dimension: int, position: str, tap: str) -> tuple[Index, int]:
        """x's index along H or W, and the output's extent."""
        stride, dilation = (fixed(pair[dimension % len(pair)]) for pair in (self.stride, self.dilation))
        before, after = self.sides(dimension)
        padded = self.shape[1 + dimension] + (before + after)
        reach = self._reach(dimension)
        if reach > padded:
            axis = "HW"[dimension]
            raise InputError(f"the filter spans {reach} along {axis}, and the padded image only {padded}; {_LAYOUTS}")
        return Index.of(position) * stride + Index.of(tap) * dilation + -before, (padded - reach) // stride + 1

    def loops(self) -> Loops:
        """Channels are split by group here, and joined again in the operands."""
        n, height, width, channels = self.shape
        r, s, filters = self.filter
        g = self.groups
        down, p = self._window(0, "p", "r")
        across, q = self._window(1, "q", "s")
        extents = {"n": n, "p": p, "q": q, "g": g, "k": filters // g, "r": r, "s": s, "c": channels // g}
        indices = {"x": (Index.of("n"), down, across, Index.of("g"), Index.of("c")), "w": tuple(map(Index.of, "rscgk"))}
        shapes = {"x": (n, height, width, g, channels // g), "w": (r, s, channels // g, g, filters // g)}
        return Loops(extents, tuple("npqgk"), indices, shapes)

    def operands(self) -> dict[str, Operand]:
        joined = {
            name: (*own.layout.shape[:3], own.layout.shape[3] * own.layout.shape[4])
            for name, own in super().operands().items()
        }
        *sources, out = self._types
        operands = {
            name: self._source(name, dtype, joined[name]) for name, dtype in zip(self.inputs, sources, strict=True)
        }
        return self._with_bias(operands, Operand(Layout.dense(out, joined["y"]), "output"))

    def engine_layouts(self, layouts: Layouts) -> dict[str, Layout]:
        return super().engine_layouts({name: own.split(own.rank - 1, self.groups) for name, own in layouts.items()})

    def engine_inputs(self, inputs: Arrays) -> dict[str, Array]:
        loops = self.loops()
        shapes = {**loops.shapes, "bias": loops.output_shape[-2:]}
        return super().engine_inputs({name: inputs[name].reshape(shapes[name]) for name in shapes if name in inputs})

    def reference_space(self) -> ReferenceSpace:
        """A piece has all the channels of a grouped convolution."""
        space = super().reference_space()
        filters = self.filter[2]
        if self.groups == 1:
            return ReferenceSpace((*space.shape[:3], filters), space.cost)
        return ReferenceSpace(space.shape[:3], space.cost * filters)

    def reference(self, inputs: Arrays, box: Box) -> dict[str, Reference]:
        by_group = (*box[:3], slice(None), *box[3:]) if box else ()
        return {"y": super().reference(inputs, by_group)["y"].map(_with_groups_joined)}

    def _free_axes(self) -> dict[str, FreeAxis]:
        images: dict[str, FreeAxis] = {"n": {"x": 0, "y": 0}}
        return images | {"k": {"w": 3, "bias": 0, "y": 3}} if self.groups == 1 else images

    def checksums(self, inputs: Arrays, rng: "np.random.Generator") -> Checksums | None:
        checksums = super().checksums(inputs, rng)
        return checksums and replace(checksums, expected=_with_groups_joined(checksums.expected))

    def smaller(self) -> Iterator[Self]:
        n, height, width, channels = self.shape
        r, s, filters = self.filter
        options: list[dict[str, Any]] = [{"shape": (halved(n), height, width, channels)}]
        if min(height, width) >= max(32, 4 * max(r, s) * max(self.dilation)):
            options.append({"shape": (n, halved(height), halved(width), channels)})
        if self.groups == 1:
            options.append({"shape": (n, height, width, halved(channels))})
            options.insert(len(options) - (filters > channels), {"filter": (r, s, halved(filters))})
        elif self.groups % 2 == 0:
            shape = (n, height, width, channels // 2)
            options.append({"shape": shape, "filter": (r, s, filters // 2), "groups": self.groups // 2})
        return (problem for problem in (replace(self, **changes) for changes in options) if problem != self)


def _with_groups_joined(y: Array) -> Array:
    return y.reshape(*y.shape[:3], y.shape[3] * y.shape[4])
