"""y = softmax(scale * x) over the visible columns of each row. A row with none gives zeros."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpukit.dtypes import F32, FLOATS, Array, DType
from gpukit.errors import InputError, UnsupportedError
from gpukit.layouts import Layout, Layouts
from gpukit.ops.masks import ALIGNMENT, MASK, check_mask, made_up_mask, reference_softmax
from gpukit.ops.options import DTYPE, FLAG, REAL, SIZE, option
from gpukit.ops.problem import Arrays, Index, Operand, Problem, Reference, Shapes, check_rank, check_scalar
from gpukit.ops.softmax.planner import plan_softmax
from gpukit.ops.softmax.sharing import VARIANTS, SoftmaxConfig, configure_softmax, softmax_candidates
from gpukit.plan import Plan
from gpukit.targets import Target


@dataclass(frozen=True)
class Softmax(Problem[SoftmaxConfig]):
    """Softmax of each row, with a scale, a mask and a causal limit."""

    op = "softmax"
    variants = VARIANTS
    dtypes = FLOATS
    inputs = ("x",)
    side_inputs = ("mask",)

    dtype: DType = option(F32, DTYPE, "f16, bf16, f32 or f64.")
    out_dtype: DType | None = option(None, DTYPE, "The result's type.  [default: --dtype]")
    rows: int = option(128, SIZE, "Rows.")
    cols: int = option(512, SIZE, "Columns, along which each softmax is taken.")
    scale: float = option(1.0, REAL, "Multiplies x first.")
    causal: bool = option(False, FLAG, "Row i sees column j when j <= i + cols - rows.")
    causal_align: str = option("bottom-right", ALIGNMENT, "With top-left, when j <= i.")
    mask: str = option("none", MASK, "Make up a mask, where no file gives one.")
    input_shape: tuple[int, ...] | None = None  # of any rank

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scalar("scale", self.scale, self.dtype)
        if self.out_dtype not in (None, *FLOATS):
            raise UnsupportedError(f"softmax gives {', '.join(map(str, FLOATS))}, not {self.out_dtype}")
        if self.causal_align != "bottom-right" and not self.causal:
            raise InputError("causal_align needs causal")

    @classmethod
    def settled_by(cls, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
        if (shape := shapes.get("x")) is None:
            return {}
        check_rank("x", shape, 1, 8)
        return {"rows": math.prod(shape[:-1]), "cols": shape[-1], "input_shape": shape}

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.input_shape or (self.rows, self.cols)

    def view(self, name: str, array: Array) -> Array:
        return check_mask(array, self._shape) if name == "mask" else super().view(name, array)

    def operands(self) -> dict[str, Operand]:
        return {
            "x": Operand(Layout.dense(self.dtype, self._shape)),
            **made_up_mask(self.mask, self._shape, self._shape),
            "y": Operand(Layout.dense(self.out_dtype or self.dtype, self._shape), "output"),
        }

    def configure(self, layouts: Layouts, target: Target, variant: str | None) -> SoftmaxConfig:
        return configure_softmax(layouts, target, variant)

    def candidates(self, layouts: Layouts, target: Target) -> Iterator[SoftmaxConfig]:
        return softmax_candidates(layouts, target)

    def plan(self, layouts: Layouts, target: Target, config: SoftmaxConfig) -> Plan:
        return plan_softmax(layouts, self.scale, self.causal_align if self.causal else None, target, config)

    def reference_space(self) -> tuple[tuple[int, ...], int]:
        return self._shape[:-1], 4 * self.cols

    def reference(self, inputs: Arrays, index: Index) -> dict[str, Reference]:
        visible = np.broadcast_to(inputs.get("mask", True), self._shape)[index] != 0
        if self.causal:
            rows = self._shape[-2] if index else 1
            last = np.arange(rows)[index[-1], None] if index else 0
            visible &= np.arange(self.cols) <= last + (0 if self.causal_align == "top-left" else self.cols - rows)
        scores = inputs["x"][index].astype(np.float64) * self.scale
        values, largest, _ = reference_softmax(scores, visible)

        # In roundoffs: each exponent's error, which the sum averages, and then the sum's own.
        scaling = 0 if abs(math.frexp(self.scale)[0]) in (0, 0.5) else 2  # a power of two is exact
        exponents = np.where(values > 0, scaling * np.abs(scores) + 2.5 * (largest - scores), 0)
        roundoffs = exponents + (values * exponents).sum(axis=-1, keepdims=True) + 48 + self.cols / 1024
        working = self.dtype.accumulator
        return {"y": Reference(values, values * np.expm1(working.roundoff * roundoffs) + 2 * working.smallest_normal)}

    def smaller(self) -> Iterator[Self]:
        yield from self._with_each_halved("rows")
        yield from self._with_each_halved("cols")
