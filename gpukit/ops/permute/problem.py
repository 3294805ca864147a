"""y = x with its axes in another order, bit for bit."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from gpukit.dtypes import F32, DType
from gpukit.errors import InputError
from gpukit.layouts import MAX_AXES, Layout, Layouts
from gpukit.ops.knobs import Knobs
from gpukit.ops.options import AXES, DTYPE, SIZE, SIZES, as_text, option
from gpukit.ops.permute.heuristics import CopyConfig, CopyTask, copy_candidates
from gpukit.ops.permute.knobs import copy_knobs
from gpukit.ops.permute.planner import VARIANTS
from gpukit.ops.problem import SINGLE_ELEMENTS, Arrays, Operand, Problem, Shapes, check_rank, halved
from gpukit.ops.reference import Reference, ReferenceSpace
from gpukit.pieces import Box
from gpukit.plan import Plan
from gpukit.targets import BANK_BYTES, Target


@dataclass(frozen=True)
class _Rearrangement(Problem[CopyConfig]):
    variants = VARIANTS.names
    inputs = ("x",)

    dtype: DType = option(F32, DTYPE, "Any type of 1, 2, 4 or 8 bytes.")

    @abstractmethod
    def _shape_and_order(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """x's shape, and which of its axes each of y's is."""

    def operands(self) -> dict[str, Operand]:
        shape, order = self._shape_and_order()
        return {
            "x": Operand(Layout.dense(self.dtype, shape)),
            "y": Operand(Layout.dense(self.dtype, [shape[axis] for axis in order]), "output"),
        }

    def task(self, layouts: Layouts, target: Target) -> CopyTask:
        _, order = self._shape_and_order()
        return CopyTask(self.op.replace("-", "_"), layouts["x"].permuted(order), layouts["y"], target)

    def configure(self, layouts: Layouts, target: Target, variant: str | None) -> CopyConfig:
        return VARIANTS.configure(self.task(layouts, target), variant)

    def candidates(self, layouts: Layouts, target: Target) -> Iterator[CopyConfig]:
        return copy_candidates(self.task(layouts, target))

    def knobs(self, layouts: Layouts, target: Target, config: CopyConfig) -> Knobs:
        return copy_knobs(self.task(layouts, target), config)

    def slow_path(self, layouts: Layouts, target: Target, config: CopyConfig) -> str | None:
        is_narrow = not config.staged and self.dtype.size * config.widen * config.vector < BANK_BYTES
        return SINGLE_ELEMENTS if is_narrow else None

    def plan(self, layouts: Layouts, target: Target, config: CopyConfig) -> Plan:
        return VARIANTS.plan(self.task(layouts, target), config)

    def reference_space(self) -> ReferenceSpace:
        return ReferenceSpace(self.layouts()["y"].shape, 1, square=True)

    def reference(self, inputs: Arrays, box: Box) -> dict[str, Reference]:
        return {"y": Reference(inputs["x"].transpose(self._shape_and_order()[1])[box])}


def _last_two_swapped(*shape: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return shape, (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)


@dataclass(frozen=True)
class Transpose(_Rearrangement):
    """Swap the last two axes: y[j, i] = x[i, j]."""

    op = "transpose"

    rows: int = option(256, SIZE, "Rows of x.")
    cols: int = option(128, SIZE, "Columns of x.")
    leading: tuple[int, ...] | None = None  # an input's other axes

    @classmethod
    def settled_by(cls, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
        if (shape := shapes.get("x")) is None:
            return {}
        check_rank("x", shape, 2)
        batch = {"batch": math.prod(shape[:-2])} if "batch" in cls.options() else {}
        return {**batch, "rows": shape[-2], "cols": shape[-1], "leading": shape[:-2]}

    def _shape_and_order(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return _last_two_swapped(*self.leading or (), self.rows, self.cols)

    def smaller(self) -> Iterator[Self]:
        return self._with_each_halved("rows", "cols")


@dataclass(frozen=True)
class BatchedTranspose(Transpose):
    """Transpose each matrix of a batch: y[b, j, i] = x[b, i, j]."""

    op = "batched-transpose"

    batch: int = option(4, SIZE, "Matrices.")

    def _shape_and_order(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return _last_two_swapped(*(self.batch,) if self.leading is None else self.leading, self.rows, self.cols)

    def smaller(self) -> Iterator[Self]:
        yield from self._with_each_halved("batch")
        yield from super().smaller()


@dataclass(frozen=True)
class Permute(_Rearrangement):
    """Reorder any axes: y = numpy.transpose(x, axes)."""

    op = "permute"
    required_options = ("axes",)

    shape: tuple[int, ...] = option((64, 8, 128), SIZES, f"Of x, with up to {MAX_AXES} axes.")
    axes: tuple[int, ...] | None = option(None, AXES, "The axis of x for each of y.  [default: swap the first two]")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rank("x", self.shape, 0)
        rank = len(self.shape)
        if sorted(self._shape_and_order()[1]) != list(range(rank)):
            rule = f"name each of x's {rank} axes once, from 0 to {rank - 1}" if rank else "be empty, as x has no axes"
            raise InputError(f"axes {as_text(self.axes) or '()'} must {rule}")

    @classmethod
    def settled_by(cls, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"shape": shapes["x"]} if "x" in shapes else {}

    def _shape_and_order(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        rank = len(self.shape)
        default = (1, 0, *range(2, rank)) if rank > 1 else range(rank)
        axes = default if self.axes is None else self.axes
        return self.shape, tuple(axis + rank if axis < 0 else axis for axis in axes)

    def smaller(self) -> Iterator[Self]:
        shape = self.shape
        for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
            if halved(shape[axis]) < shape[axis]:
                yield replace(self, shape=(*shape[:axis], halved(shape[axis]), *shape[axis + 1 :]))
