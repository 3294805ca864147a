"""What contract, matmul and conv2d share: each only says which contraction it is."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from gpukit.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, FP8S, I8, I16, I32, U8, Array, DType, dtype_of
from gpukit.errors import InputError, UnsupportedError
from gpukit.layouts import Layout, Layouts
from gpukit.ops.contract.frontend.contraction import ADDENDS, Contraction, Loops, Shape
from gpukit.ops.contract.frontend.index import Index
from gpukit.ops.contract.frontend.semirings import SEMIRINGS, SUM_PROD, Semiring
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask
from gpukit.ops.contract.heuristics.selection import contraction_candidates
from gpukit.ops.contract.heuristics.slow_paths import contraction_slow_path
from gpukit.ops.contract.knobs import contraction_knobs
from gpukit.ops.contract.lowering import RESULTS
from gpukit.ops.contract.planner import VARIANTS
from gpukit.ops.contract.problems.made_up import distribution
from gpukit.ops.contract.reference import reference, sums_of_products
from gpukit.ops.knobs import Knobs
from gpukit.ops.options import DTYPE, choice, option
from gpukit.ops.problem import Arrays, Operand, Problem, check_broadcasts
from gpukit.ops.reference import Checksums, FreeAxis, Reference, ReferenceSpace, segment_sums
from gpukit.pieces import Box
from gpukit.plan import Plan
from gpukit.sizes import ceil_div
from gpukit.targets import Feature, Gpu, Target

SEMIRING = choice("semiring", *SEMIRINGS)
_CHECKSUM_SEGMENT = 256  # results to a checksum: fewer are sharper, and more are cheaper


def common_type(*dtypes: DType) -> DType:
    """The narrowest type that holds them all: a float if any is one, and else i32."""
    floats = {BF16 if dtype in FP8S else dtype for dtype in dtypes if dtype.is_float}
    if floats and (F64 in floats or I32 in dtypes):
        return F64
    return I32 if not floats else F32 if len(floats) > 1 or I16 in dtypes else floats.pop()


def result_type(semiring: Semiring, *dtypes: DType) -> DType:
    """The result's type for operands of these, unless `out_dtype` is given."""
    return dtypes[0] if semiring.is_logical and len(set(dtypes)) == 1 else common_type(*dtypes)


@dataclass(frozen=True)
class Contracting(Problem[ContractConfig]):
    """A subclass gives its `loops`, and gets everything else from here."""

    variants = tuple(name for name in VARIANTS.names if name != "halo")  # which only conv2d has
    dtypes: ClassVar[tuple[DType, ...]] = (*FLOATS, I32, I16, I8, U8, BOOL)
    overwritable_inputs = ("c",)  # an element of c is read only by the thread that then writes its result

    dtype: DType = option(F32, DTYPE, "f16, bf16, f32, f64, i32, i16, i8, u8 or bool; for matmul also e4m3 or e5m2.")
    b_dtype: DType | None = option(None, DTYPE, "The second operand's type.  [default: --dtype]")
    out_dtype: DType | None = option(
        None, DTYPE, "The result's type.  [default: the operands'; i32 for integers; bf16 for fp8 or scaled integers]"
    )
    precision: str = option("full", choice("precision", "full", "tf32"), "tf32 lets f32 use the tensor cores.")

    def __post_init__(self) -> None:
        super().__post_init__()
        semiring = self._semiring
        _, second, out = self._types
        self._check_dtype(second)
        if (self.dtype in FP8S) != (second in FP8S):
            raise UnsupportedError(f"the operands are {self.dtype} and {second}, and fp8 multiplies only fp8")
        numbers = FLOATS if self._is_scaled or common_type(*self._types[:2]).is_float else (*FLOATS, I32)
        results = self.dtypes if semiring.is_logical else numbers
        if out not in results or (semiring.integer_zero is None and not out.is_float):
            hint = "a float type" if semiring.integer_zero is None else ", ".join(map(str, results))
            raise UnsupportedError(f"this {semiring.name} result cannot be {out}; make out_dtype {hint}")
        self.contraction()

    @property
    def _semiring(self) -> Semiring:
        return SUM_PROD

    @property
    def _is_scaled(self) -> bool:
        """Whether f32 factors multiply an operand."""
        return False

    @property
    def _types(self) -> tuple[DType, DType, DType]:
        """The types of the two operands and of the result."""
        a = self.dtype
        b = self.b_dtype or self.dtype
        usual = result_type(self._semiring, a, b)
        return a, b, self.out_dtype or (BF16 if self._is_scaled and not usual.is_float else usual)

    @classmethod
    def input_dtype(cls, name: str, given: Mapping[str, Any]) -> DType | None:
        own: DType | None = given.get(
            "out_dtype" if name in ADDENDS else "b_dtype" if name == cls.inputs[1] else "dtype"
        )
        shared: DType | None = given.get("dtype")
        return own or (shared if name not in ADDENDS or shared in FLOATS else None)

    @classmethod
    def settled_types(cls, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        settled = super().settled_types(arrays, given)
        second = cls.inputs[1]
        if second in arrays and dtype_of(arrays[second]) is not given.get("dtype", settled["dtype"]):
            return {"b_dtype": dtype_of(arrays[second])} | (settled if cls.inputs[0] in arrays else {})
        return settled

    @abstractmethod
    def loops(self) -> Loops: ...

    def contraction(self) -> Contraction:
        semiring = self._semiring
        common = common_type(*self._types)
        working = I32 if semiring.is_logical or not common.is_float else common.accumulator
        tf32 = self.precision == "tf32" and self._types[:2] == (F32, F32)
        return Contraction(self.op, self.loops(), semiring, working, tf32=tf32)

    def operands(self) -> dict[str, Operand]:
        loops = self.loops()
        *sources, out = self._types
        operands = {
            name: self._source(name, dtype, loops.shapes[name])
            for name, dtype in zip(self.inputs, sources, strict=True)
        }
        return operands | {"y": Operand(Layout.dense(out, loops.output_shape), "output")}

    def _source(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Operand:
        def draw(rng: "np.random.Generator", count: int) -> Array | None:
            return distribution(self.contraction(), self._types[:2], name, dtype, rng, count)

        return Operand(Layout.dense(dtype, shape), draw=draw)

    def view(self, name: str, array: Array) -> Array:
        if name != "c":
            return super().view(name, array)
        self._check_addend_type(name, array)
        check_broadcasts("c", array.shape, self.loops().output_shape)
        return array

    def _check_addend_type(self, name: str, array: Array) -> None:
        working = self.contraction().working
        would_truncate = dtype_of(array).is_float and working is I32 and not self._semiring.is_logical
        if dtype_of(array) not in self.dtypes or would_truncate:
            raise InputError(f"{name} is {dtype_of(array)}, which cannot be merged into a result of {self._types[2]}")

    def _broadcast_shapes(self) -> dict[str, Shape]:
        """Of the operands that may lack some of their axes."""
        return dict.fromkeys(ADDENDS, self.loops().output_shape)

    def engine_layouts(self, layouts: Layouts) -> dict[str, Layout]:
        """The operands, with one dimension for each of their indices."""
        shapes = self._broadcast_shapes()
        return {name: layout.broadcast(shapes[name]) if name in shapes else layout for name, layout in layouts.items()}

    def task(self, layouts: Layouts, target: Target) -> ContractionTask:
        return ContractionTask.of(self.contraction(), self.engine_layouts(layouts), target)

    def configure(self, layouts: Layouts, target: Target, variant: str | None) -> ContractConfig:
        return VARIANTS.configure(self.task(layouts, target), variant)

    def candidates(self, layouts: Layouts, target: Target) -> Iterator[ContractConfig]:
        task = self.task(layouts, target)
        return contraction_candidates(task, VARIANTS.configure(task))

    def knobs(self, layouts: Layouts, target: Target, config: ContractConfig) -> Knobs:
        return contraction_knobs(self.task(layouts, target), config)

    def plan(self, layouts: Layouts, target: Target, config: ContractConfig) -> Plan:
        task = self.task(layouts, target)
        if task.is_empty:
            return Plan()
        self._check_result_type(target)
        return VARIANTS.plan(task, config)

    def _check_result_type(self, target: Target) -> None:
        """Any GPU can read bf16, but not round to it. The user may not have asked for it."""
        *sources, out = self._types
        if out is not BF16 or target.has(Feature.BF16) or sources[0] in FP8S:  # fp8 needs a later GPU still
            return
        is_default = self.out_dtype is None and BF16 not in sources
        result = "scaled integers give a bf16 result by default, which" if is_default else "a bf16 result"
        raise UnsupportedError(
            f"{result} needs {Feature.BF16.targets}, and the target is {target.name}; make out_dtype f16 or f32"
        )

    def slow_path(self, layouts: Layouts, target: Target, config: ContractConfig) -> str | None:
        return contraction_slow_path(self.task(layouts, target), config)

    def uses_tensor_cores(self, config: ContractConfig) -> bool:
        return config.on_tensor_cores

    def reference_space(self) -> ReferenceSpace:
        loops = self.loops()
        terms = math.prod(loops.extents[axis] for axis in loops.contracted)
        products = math.prod(loops.output_shape) * terms
        reuse = min(products // max(math.prod(shape), 1) for shape in loops.shapes.values())
        uses_blas = self._semiring is SUM_PROD and self.contraction().working.is_float
        cost = 4 + terms // (max(min(reuse, 32), 1) if uses_blas else 1)
        return ReferenceSpace(loops.output_shape, cost, square=True)

    def engine_inputs(self, inputs: Arrays) -> dict[str, Array]:
        """The inputs that take part, with one dimension for each of their indices."""
        shapes = self._broadcast_shapes()
        return {name: np.broadcast_to(own, shapes[name]) if name in shapes else own for name, own in inputs.items()}

    def _with_scale_applied(self, source: str, inputs: dict[str, Array]) -> dict[str, Array]:
        """The engine's inputs, in which this source has been multiplied by any scale."""
        return inputs

    def reference(self, inputs: Arrays, box: Box) -> dict[str, Reference]:
        references = reference(self.contraction(), self.engine_inputs(inputs), box, self._types[2])
        return {name: references[name] for name, operand in self.operands().items() if operand.role == "output"}

    def _free_axes(self) -> dict[str, FreeAxis]:
        """By name, the output's axes that each operand either lacks or has alone in one dimension."""
        loops = self.loops()
        scales = self.contraction().scales.items()
        free = dict[str, FreeAxis]()
        for position, axis in enumerate(loops.output):
            uses = [(name, at, i) for name, own in loops.indices.items() for at, i in enumerate(own) if axis in i.axes]
            dims = {name: at for name, at, index in uses if index.alone}
            if len(dims) == len(uses):
                # A scale's dimension is counted from the last, since it may lack leading axes.
                dims |= {name: own.index(Index.of(axis)) - len(own) for name, own in scales if Index.of(axis) in own}
                free[axis] = (
                    dims | dict.fromkeys(ADDENDS, position - len(loops.output)) | dict.fromkeys(RESULTS, position)
                )
        return free

    def free_axes(self) -> list[FreeAxis]:
        """Slices along an axis cannot be repeated if blocks of them share a scale."""
        scales = self.contraction().scales.values()
        in_blocks = {axis for indices in scales for index in indices if index.floors for axis in index.axes}
        return [dims for axis, dims in self._free_axes().items() if axis not in in_blocks]

    def checksums(self, inputs: Arrays, rng: "np.random.Generator") -> Checksums | None:
        """Freivalds' check: (A B) r = A (B r), for random signs r. It folds the operand that has the most rows."""
        contraction = self.contraction()
        loops = self.loops()

        def rows(name: str) -> int:
            axes = {axis for index in loops.indices[name] for axis in index.axes}
            return math.prod(loops.extents[axis] for axis in axes.intersection(loops.output))

        choices = [
            (rows(name), loops.extents[axis], axis, name)
            for axis, dims in self._free_axes().items()
            for name, other in (self.inputs, self.inputs[::-1])
            if name in dims and other not in dims and loops.extents[axis] > 1
        ]
        if self._semiring is not SUM_PROD or contraction.epilogue.activation or not choices:
            return None
        _, extent, axis, name = max(choices)
        weights = rng.choice(np.array([-1, 1], np.float64 if contraction.working.is_float else np.int64), extent)
        dims = {name: [index.alone for index in loops.indices[name]].index(axis)}
        dims |= dict.fromkeys(ADDENDS, loops.output.index(axis))
        folded = {
            each: segment_sums(array, dims[each], weights, _CHECKSUM_SEGMENT) if each in dims else array
            for each, array in self._with_scale_applied(name, self.engine_inputs(inputs)).items()
        }
        extents = {**loops.extents, axis: ceil_div(extent, _CHECKSUM_SEGMENT)}
        expected = sums_of_products(replace(contraction, loops=replace(loops, extents=extents)), folded)
        return Checksums(self._free_axes()[axis]["y"], weights, _CHECKSUM_SEGMENT, expected)

    def flops(self) -> int:
        """Two for each term. A contraction that hardly reuses its operands is measured in bytes."""
        terms = math.prod(self.loops().extents.values())
        return 2 * terms if terms >= 8 * sum(layout.count for layout in self.layouts().values()) else 0

    def floor_us(self, layouts: Layouts, gpu: Gpu) -> float:
        """A data sheet counts a fused multiply-add as two FLOPs, and its tensor cores' rate is for 16 bits."""
        a, b, _ = self._types
        contraction = self.contraction()
        dtype = contraction.working.accumulator
        flops = self.flops()
        if self._semiring is not SUM_PROD:  # a term is two instructions, which some GPUs run side by side
            flops *= 2 if dtype is F64 else 2 // gpu.issues_per_fma
        elif dtype is F32 and (contraction.tf32 or max(a.size, b.size) <= 2):
            dtype = F16
            is_i8 = a.size == b.size == 1 and not a.is_float
            flops = flops // gpu.i8_speedup if is_i8 else flops * max(a.size, b.size) // 2
        return gpu.floor_us(self.moved_bytes(layouts), flops, dtype)
