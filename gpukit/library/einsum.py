"""A call of `einsum`: its checks and its types. All its steps are one Plan, so a warm call is as cheap as any."""

from typing import Any

from gpukit.backends.base import Buffers
from gpukit.backends.driver import DeviceInfo
from gpukit.dtypes import BOOL, DType, dtype_of
from gpukit.errors import InputError, UnsupportedError
from gpukit.layouts import Layout, Layouts
from gpukit.library.einsum_steps import EinsumSteps, LabelledBuffer
from gpukit.library.work import OUT, OpRequest, PlannedCall
from gpukit.ops.contract.frontend.contraction import Loops, bind
from gpukit.ops.contract.frontend.parser import parse_einsum
from gpukit.ops.contract.frontend.semirings import SEMIRINGS, SUM_PROD
from gpukit.ops.contract.problems.common import common_type, result_type
from gpukit.ops.contract.problems.einsum import Contract
from gpukit.ops.permute.problem import Permute
from gpukit.ops.problem import AnyProblem, Arrays
from gpukit.plan import Buffer
from gpukit.runtime.jobs import Job
from gpukit.runtime.operands import check_output

EINSUM = "einsum"
MAX_OPERANDS = 63  # as in NumPy
OPERAND_NAMES = tuple(f"operand {number}" for number in range(MAX_OPERANDS))


class EinsumRequest(OpRequest):
    """A call of `einsum`. Its options are its `spec`, the number of its `operands`, and some of `contract`'s."""

    __slots__ = ()

    @property
    def host_counts(self) -> None:
        return None

    def plan(self, arrays: Arrays, device: DeviceInfo | None) -> PlannedCall:
        given = dict(zip(self.names, self.values, strict=True))
        loops = _loops(given.pop("spec"), given.pop("operands"), arrays)
        options = _checked_options(given)
        out_dtype = options.pop("out_dtype", None)
        semiring = SEMIRINGS[options.setdefault("semiring", SUM_PROD.name)]
        dtypes = [_checked_type(name, dtype_of(arrays[name])) for name in loops.indices]
        result = Layout.dense(out_dtype or result_type(semiring, *dtypes), loops.output_shape)

        def check(own: Arrays) -> Buffers:
            buffers = {name: Buffer(array, writable=name == OUT, defined=name != OUT) for name, array in own.items()}
            if OUT in own:
                _check_fits(Layout.of(own[OUT]), result)
                check_output(OUT, buffers)
            return buffers

        def plan_job(problem: AnyProblem, layouts: Layouts) -> Job:
            return self.job(problem, layouts, device)

        layouts = {OUT: result} | {name: Layout.of(buffer.array) for name, buffer in check(arrays).items()}
        out = LabelledBuffer.of(OUT, loops.output, layouts[OUT])
        operands = [
            LabelledBuffer.of(name, [index.alone for index in indices], layouts[name])
            for name, indices in loops.indices.items()
        ]
        intermediate = BOOL if semiring.is_logical else common_type(*dtypes, result.dtype)
        steps = EinsumSteps(options, intermediate, self.target(device), plan_job)
        if semiring is SUM_PROD and self.variant is None and _only_moves(operands, out):
            (x,) = operands
            axes = tuple(map(x.axes.index, out.axes))
            steps.add(Permute(dtype=result.dtype, shape=x.layout.shape, axes=axes), {"x": x, "y": out})
        else:
            steps.contract_all(operands, out)
        new_outputs = {} if OUT in arrays else {OUT: result}
        return PlannedCall(steps.plan, check, {name: name for name in arrays}, new_outputs, (OUT,), tuple(steps.jobs))


def _loops(text: str, operands: int, arrays: Arrays) -> Loops:
    spec = parse_einsum(text)
    if len(spec.operands) != operands:
        raise InputError(f"the number of operands is {len(spec.operands)} in the spec, and {operands} here")
    if operands > MAX_OPERANDS:
        raise InputError(f"einsum has {operands} operands, above the limit of {MAX_OPERANDS}")
    names = OPERAND_NAMES[:operands]
    for name in names:
        if name not in arrays:
            raise InputError(f"{name} must be an array, not None")
    return bind(spec, {name: arrays[name].shape for name in names}, {})


def _checked_options(given: dict[str, Any]) -> dict[str, Any]:
    """Those that are set, as a Problem holds them."""
    return {name: Contract.options()[name].check(name, value) for name, value in given.items() if value is not None}


def _checked_type(name: str, dtype: DType) -> DType:
    if dtype not in Contract.dtypes:
        raise UnsupportedError(f"{name} is {dtype}; convert it to one of {', '.join(map(str, Contract.dtypes))}")
    return dtype


def _check_fits(out: Layout, result: Layout) -> None:
    if out.dtype is not result.dtype:
        raise InputError(
            f"out is {out.dtype}, and einsum needs {result.dtype} here; out_dtype chooses the result's type"
        )
    if out.shape != result.shape:
        raise InputError(f"out has shape {list(out.shape)}, and einsum needs {list(result.shape)} here")


def _only_moves(operands: list[LabelledBuffer], out: LabelledBuffer) -> bool:
    """Whether it only reorders one operand's axes, which `permute` does with whole vectors on both sides."""
    x, *others = operands
    is_same_type = x.layout.dtype is out.layout.dtype
    return not others and is_same_type and sorted(x.axes) == sorted(out.axes) and out.layout.count > 1
