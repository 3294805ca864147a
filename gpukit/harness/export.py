"""A job for use elsewhere: its launches as formulas of the sizes, or as a bundle for `gpukit check`."""

import inspect
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpukit.backends.simulator import Simulator
from gpukit.harness.bundles import write_bundle
from gpukit.harness.jobs import Job
from gpukit.harness.memory import check_room, host_room
from gpukit.harness.operands import Operands
from gpukit.harness.running import check_fits
from gpukit.harness.verify import Verifier, tolerance
from gpukit.ops.options import SIZE, SIZES
from gpukit.plan import AddressOf, Argument, Launch, Parameter
from gpukit.ptx.printer import join_modules
from gpukit.sizes import FUNCTIONS, Size, formula_of

_REFERENCE_BYTES = 32  # of float64 temporaries, for each unit of a reference's cost


def describe(job: Job) -> dict[str, Any]:
    """Plans again with traced sizes, so that the formulas are the planner's own arithmetic."""
    conditions: dict[str, None] = {}
    sizes: dict[str, int] = {}

    def traced(name: str, value: int) -> Size:
        sizes[name] = value
        conditions[f"{name} >= 1"] = None
        return Size(value, name, conditions)

    changes: dict[str, Any] = {}
    for name, option in job.problem.options().items():
        if option.kind is SIZE and (value := getattr(job.problem, name)) is not None:
            changes[name] = traced(name, value)
        elif option.kind is SIZES:
            changes[name] = tuple(traced(f"{name}{at}", size) for at, size in enumerate(getattr(job.problem, name)))
    problem = replace(job.problem, **changes)
    operands = problem.operands()
    plan = problem.plan(problem.layouts(), job.target, job.config)
    fields = {
        "sizes": sizes,
        "buffers": {
            name: {
                "role": operand.role,
                "dtype": operand.layout.dtype.name,
                "shape": [_formula(extent) for extent in operand.layout.shape],
                "strides": [_formula(stride) for stride in operand.layout.strides],
            }
            for name, operand in operands.items()
        },
        "scratch": {name: {"bytes": int(size), "formula": _formula(size)} for name, size in plan.scratch.items()},
        "launches": [_launch(launch) for launch in plan.launches],
        "preconditions": list(conditions),
    }
    used = set(re.findall(r"(\w+)\(", str([fields["preconditions"], fields["scratch"], *_formulas(fields)])))
    used |= {"ceil_log2"} if "multiplier" in used else set()
    return {**fields, "functions": {_signature(name): FUNCTIONS[name].__doc__ for name in FUNCTIONS if name in used}}


def _formulas(fields: dict[str, Any]) -> list[Any]:
    return [(launch["grid_formula"], [p.get("formula") for p in launch["parameters"]]) for launch in fields["launches"]]


def _signature(name: str) -> str:
    return f"{name}({', '.join(inspect.signature(FUNCTIONS[name]).parameters)})"


def _formula(value: int) -> str:
    formula = formula_of(value)
    return formula[1:-1] if formula.startswith("(") else formula


def _launch(launch: Launch) -> dict[str, Any]:
    return {
        "kernel": launch.entry.name,
        "grid": [int(extent) for extent in launch.grid],
        "grid_formula": [_formula(extent) for extent in launch.grid],
        "block": list(launch.block),
        "shared_bytes": launch.shared_bytes,
        "parameters": [_parameter(*pair) for pair in zip(launch.entry.parameters, launch.arguments, strict=True)],
        "ptx": launch.entry.ptx,
    }


def _parameter(parameter: Parameter, argument: Argument) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": parameter.name, "type": parameter.dtype.name, "doc": parameter.doc}
    if isinstance(argument, AddressOf):
        return {**fields, "type": "pointer", "buffer": argument.buffer, "align": parameter.align}
    if isinstance(argument, int):
        return {**fields, "value": int(argument), "formula": _formula(argument)}
    return {**fields, "value": argument}


def bundle(job: Job, folder: Path, seed: int) -> Path:
    """The expected outputs are the reference's, with its bounds, and owe nothing to the kernel."""
    check_fits(job, Simulator())
    shape, cost = job.problem.reference_space()
    whole = tuple(slice(0, extent) for extent in shape)
    check_room(math.prod(shape) * cost * _REFERENCE_BYTES, host_room(), "the reference, in this machine's memory,")
    operands = Operands.of(job.problem, {}, seed)
    references = Verifier(job.problem, operands).references(whole)
    expected = {name: tolerance(reference, operands.outputs[name]) for name, reference in references.items()}
    return write_bundle(folder, job.plan, operands.buffers, expected)


def module(job: Job) -> str:
    """All of a job's kernels as one PTX module."""
    return join_modules(list(dict.fromkeys(job.ptx)))
