"""y = softmax(scale * x) over the visible columns of each row. A row with none gives zeros."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpukit.dtypes import F32, F64, FLOATS, Array, DType
from gpukit.errors import InputError, UnsupportedError
from gpukit.layouts import Layout, Layouts
from gpukit.ops.knobs import Knobs
from gpukit.ops.masks import ALIGNMENT, MASK, check_mask, made_up_mask
from gpukit.ops.options import DTYPE, FLAG, REAL, SIZE, option
from gpukit.ops.problem import SINGLE_ELEMENTS, Arrays, Operand, Problem, Shapes, check_rank, check_scalar
from gpukit.ops.reference import Checksums, FreeAxis, Reference, ReferenceSpace
from gpukit.ops.softmax.heuristics import SoftmaxConfig, SoftmaxTask, softmax_candidates
from gpukit.ops.softmax.knobs import softmax_knobs
from gpukit.ops.softmax.planner import VARIANTS
from gpukit.ops.softmax.reference import row_sums, softmax_reference
from gpukit.pieces import Box, Pieces, in_parallel
from gpukit.plan import Plan
from gpukit.targets import BANK_BYTES, Target

_SCORES_AT_ONCE = 2**20
_WIDE_ROW_BYTES = 32 * 1024  # one block takes about as long over these as a launch does


@dataclass(frozen=True)
class Softmax(Problem[SoftmaxConfig]):
    """Softmax of each row, with a scale, a mask and a causal limit."""

    op = "softmax"
    variants = VARIANTS.names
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
        check_rank("x", shape, 1)
        return {"rows": math.prod(shape[:-1]), "cols": shape[-1], "input_shape": shape}

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.input_shape or (self.rows, self.cols)

    @property
    def _queries(self) -> int:
        """The rows along which a causal limit moves."""
        return self._shape[-2] if len(self._shape) > 1 else 1

    def view(self, name: str, array: Array) -> Array:
        return check_mask(array, self._shape) if name == "mask" else super().view(name, array)

    def operands(self) -> dict[str, Operand]:
        return {
            "x": Operand(Layout.dense(self.dtype, self._shape)),
            **made_up_mask(self.mask, self._shape, self._shape),
            "y": Operand(Layout.dense(self.out_dtype or self.dtype, self._shape), "output"),
        }

    def read_shares(self) -> dict[str, float]:
        if not (self.causal and self.rows and self.cols):
            return {}
        queries = self._queries
        steps = min(queries, self.cols)  # the rows of the triangle, each a column longer than the last
        beside = (queries - steps) * self.cols if self.causal_align == "top-left" else (self.cols - steps) * steps
        return dict.fromkeys(("x", "mask"), (steps * (steps + 1) // 2 + beside) / (queries * self.cols))

    def task(self, layouts: Layouts, target: Target) -> SoftmaxTask:
        return SoftmaxTask(layouts, target, self.scale, self.causal_align if self.causal else None)

    def configure(self, layouts: Layouts, target: Target, variant: str | None) -> SoftmaxConfig:
        return VARIANTS.configure(self.task(layouts, target), variant)

    def candidates(self, layouts: Layouts, target: Target) -> Iterator[SoftmaxConfig]:
        return softmax_candidates(self.task(layouts, target), self.configure(layouts, target, None))

    def knobs(self, layouts: Layouts, target: Target, config: SoftmaxConfig) -> Knobs:
        return softmax_knobs(self.task(layouts, target), config)

    def slow_path(self, layouts: Layouts, target: Target, config: SoftmaxConfig) -> str | None:
        share = config.share
        held = (share.stashed or share.vectors) * share.team * share.width + share.most_in_ends
        widest = min(self._queries, self.cols) if self.causal_align == "top-left" else self.cols
        is_narrow = share.width == 1 and not share.flat and self.dtype.size < BANK_BYTES
        is_wide = self.cols * self.dtype.size >= _WIDE_ROW_BYTES * share.blocks
        reasons = {
            "each row is read three times, by one thread": config.variant == "naive",
            SINGLE_ELEMENTS: is_narrow,
            "each row is split over many blocks, and read by each of two launches": config.variant == "split",
            "its few wide rows leave most SMs idle": is_wide and 2 * self.rows * share.blocks < target.gpu.sms,
            "part of a row is read twice, since its blocks' shared memory cannot hold it": held < widest,
            "f64 has no instruction for the exponential, so each one is a polynomial": self.dtype is F64,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def plan(self, layouts: Layouts, target: Target, config: SoftmaxConfig) -> Plan:
        return VARIANTS.plan(self.task(layouts, target), config)

    def reference_space(self) -> ReferenceSpace:
        return ReferenceSpace(self._shape[:-1], 4 * self.cols)

    def _visible(self, inputs: Arrays, box: Box) -> Array:
        visible: Array = np.broadcast_to(inputs.get("mask", True), self._shape)[box] != 0
        if self.causal:
            rows = self._shape[-2] if box else 1
            row = np.arange(box[-1].start, box[-1].stop)[:, None] if box else 0
            visible &= np.arange(self.cols) <= row + (0 if self.causal_align == "top-left" else self.cols - rows)
        return visible

    def reference(self, inputs: Arrays, box: Box) -> dict[str, Reference]:
        visible = self._visible(inputs, box)
        return {"y": softmax_reference(inputs["x"][box], visible, self.scale, self.dtype.accumulator)}

    def checksums(self, inputs: Arrays, rng: "np.random.Generator") -> Checksums:
        """Each row sums to 1."""
        expected = np.empty((*self._shape[:-1], 1))

        def fill(box: Box) -> None:
            expected[box] = row_sums(inputs["x"][box], self._visible(inputs, box), self.scale)

        list(in_parallel(fill, Pieces(self._shape[:-1], _SCORES_AT_ONCE // self.cols)))
        return Checksums(len(self._shape) - 1, np.ones(self.cols), self.cols, expected)

    def free_axes(self) -> list[FreeAxis]:
        last = -2 if self.causal else -1
        return [dict.fromkeys(("x", "mask", "y"), axis) for axis in range(-len(self._shape), last)]

    def smaller(self) -> Iterator[Self]:
        yield from self._with_each_halved("rows")
        yield from self._with_each_halved("cols")
