"""`gpukit run`: one op, verified."""

import functools
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import click
from rich.text import Text

from gpukit.analysis.estimate.model import estimate_job
from gpukit.backends.base import Backend
from gpukit.backends.choice import choose_backend, chosen_target
from gpukit.backends.simulator import OWN_KERNELS
from gpukit.bench.estimates import attempt, model_figures
from gpukit.bench.results import ModelFigures
from gpukit.cli import BIT_EXACT_HELP, reports
from gpukit.cli.op_commands import ARCH, BACKEND, JSON, SEED, OpGroup, Request
from gpukit.cli.output import notice, out, print_findings, print_json
from gpukit.cli.progress import progress
from gpukit.errors import InputError, unknown
from gpukit.files.disk import check_writable
from gpukit.ops.options import settings_text
from gpukit.ops.problem import AnyProblem
from gpukit.runtime.input_files import InputFiles
from gpukit.runtime.jobs import Job, assembly_fields
from gpukit.runtime.operands import expected_layouts
from gpukit.runtime.simulation_time import long_wait, simulated_seconds
from gpukit.runtime.tuning_store import planned
from gpukit.verify.running import Run, check_fits, run_job

_QUICKER = (
    "For a quick answer, give smaller sizes, or put `inspect` in place of `run` to sanitize and count the same PTX "
    "at a reduced size. `gpukit bench` also verifies it there."
)


def _run(
    request: Request,
    inputs: Sequence[str],
    outputs: Sequence[str],
    arch: str | None,
    backend_name: str,
    seed: int,
    no_verify: bool,
    bit_exact: bool,
    as_json: bool,
) -> None:
    """Run an op, and verify its result against a float64 reference.

    Inputs that no file gives are made up from the seed. With no GPU, the same PTX runs on the simulator,
    which also looks for races and bad accesses, and the time is estimated.
    """
    op = request.op
    only_input = op.inputs[0] if len(op.inputs) == 1 else None
    paths = _named_paths("--in", inputs, op.inputs + op.side_inputs, only_input)
    files = InputFiles.read(op, paths, request.options)
    problem = op.create(request.options, files.arrays)
    destinations = _destinations(problem, outputs)
    backend = choose_backend(backend_name, replace(OWN_KERNELS, bit_exact=bit_exact))
    device = backend.device
    target = chosen_target(arch, device)
    layouts = expected_layouts(problem, files.arrays)
    if request.settings is None:
        outline = Job.unplanned(problem, target, request.variant, layouts)
    else:  # planned now, so that a bad setting is refused before any notice
        outline = planned(problem, target, request.variant, layouts, None, request.settings)
    check_fits(outline, backend)
    _warn_about_inputs(request, problem, files)
    if not device and (wait := long_wait(outline)):
        notice(f"This will take the simulator {wait}. {_QUICKER}")

    with progress(op.op, 0 if device else simulated_seconds(outline)) as on_progress:
        gpu_name = device.name if device else None
        job = planned(problem, target, request.variant, layouts, gpu_name, request.settings)
        result = run_job(job, backend, files.arrays, seed, not no_verify, on_progress)
    if result.verdict.verified is not False:
        for name, path in destinations.items():
            files.save(name, result.operands.outputs[name], path)
    elif destinations:
        notice("The result is wrong, so no file was written.")
    time_us = _time(job, result, backend)
    model = None if device else _model(job, result, files)

    if as_json:
        fields = {"backend": backend.name, **reports.verdict_fields(result.verdict), "time_us": time_us}
        fields["slow_path"] = job.slow_path
        fields["model"] = asdict(model) if model else None
        print_json({**reports.job_fields(job), **fields, **assembly_fields(job.assemblies())})
    else:
        _print(job, result, backend, time_us, model)
    if result.verdict.verified is False:
        raise SystemExit(1)


def _warn_about_inputs(request: Request, problem: AnyProblem, files: InputFiles) -> None:
    absent = [name for name in problem.inputs if files.arrays and name not in files.arrays]
    if random := [name for name in absent if name not in problem.derived_inputs]:
        notice(f"No file gives {' or '.join(random)}, so random numbers stand in.")
    if derived := [name for name in absent if name in problem.derived_inputs]:
        notice(f"No file gives {' or '.join(derived)}, so NumPy works that out from the other inputs.")
    for advice in problem.flag_advice(request.options, files.arrays):
        notice(advice)
    for path, dtype in files.overflowed:
        outcome = "infinite" if dtype.has_infinity else "NaN"
        notice(f"{path} holds values too large for {dtype}, which became {outcome}.")


def _named_paths(flag: str, values: Sequence[str], names: Sequence[str], default: str | None) -> dict[str, Path]:
    """The paths given to --in or --out, by operand. One with no NAME= is for the operand `default`."""
    paths: dict[str, Path] = {}
    for value in values:
        name, path = _split(flag, value, names)
        name = name or default
        if name is None:
            raise InputError(f"{flag} {value} must say which input it is, as in {flag} NAME={value}")
        if not path:
            raise InputError(f"{flag} '{value}' names no file")
        if name in paths:
            raise InputError(f"{flag} names {name} twice")
        paths[name] = Path(os.path.expanduser(path))  # the shell leaves ~ alone after =
    return paths


def _split(flag: str, value: str, names: Sequence[str]) -> tuple[str | None, str]:
    """The operand's name, if there is one, and the path. A file's own name may hold `=`, as in lr=0.1.npy."""
    name, equals, path = value.partition("=")
    name = name.lower().replace("-", "_")
    if not equals or not name.isidentifier():
        return None, value
    if flag == "--in" and os.path.exists(value) and not (name in names and os.path.exists(path)):
        return None, value
    if flag == "--out" and name not in names:  # a wrong guess here could overwrite a file
        raise InputError(f"{unknown('output', name, names)} (for a file called {value}, write ./{value})")
    return name, path


def _destinations(problem: AnyProblem, values: Sequence[str]) -> dict[str, Path]:
    """The file for each output that is to be saved, checked before any work is done."""
    names = [name for name, operand in problem.operands().items() if operand.role != "input"]
    paths = _named_paths("--out", values, names, names[0])
    for path in paths.values():
        check_writable(path)
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InputError("--out names one file for two outputs")
    return paths


def _time(job: Job, result: Run, backend: Backend) -> float | None:
    if not job.plan.launches or result.verdict.verified is False:
        return None
    return backend.time_us(job.plan, result.operands.buffers)


def _model(job: Job, result: Run, files: InputFiles) -> ModelFigures | None:
    """The user's own mask and lengths go into the estimate, since they decide how much work there is."""
    if not job.plan.launches or result.verdict.verified is False:
        return None
    own = {name: result.operands.buffers[name] for name in job.problem.side_inputs if name in files.arrays}
    with progress("estimating"):
        found = attempt(functools.partial(estimate_job, job, None, own))
    return model_figures(job.target.gpu, job.problem.floor_us(job.layouts, job.target.gpu), found)


def _model_text(job: Job, model: ModelFigures) -> str:
    if model.estimate_us:
        figures = f"{reports.duration(model.estimate_us)}, {reports.rate(job, model.estimate_us)}"
        return f"{figures} on {model.gpu}, limited by {model.limit}"
    floor = reports.duration(model.floor_us or 0)
    return f"none: {model.no_estimate}\nthe roofline floor on {model.gpu} is {floor}"


def _print(job: Job, result: Run, backend: Backend, time_us: float | None, model: ModelFigures | None) -> None:
    rows: dict[str, str | Text] = {"op": reports.title(job), "variant": f"{job.config.variant}, for {job.target.name}"}
    if job.set:
        rows["set"] = settings_text(job.set)
    if assemblies := job.assemblies():
        figures = assembly_fields(assemblies)
        usage = f"{figures['registers']} registers, {figures['spill_bytes']} bytes spilled"
        rows["ptxas"] = "\n".join([usage, *figures["ptxas_warnings"]])
    rows |= {"ran on": backend.description, "result": reports.verdict_text(result.verdict)}
    if time_us:
        rows["time"] = f"{reports.duration(time_us)}, {reports.rate(job, time_us)}"
    if model:
        rows["estimate"] = _model_text(job, model)
    if reason := job.slow_path:
        rows["slow path"] = reason
    out.print(reports.facts(rows))
    print_findings(result.verdict.findings)


run = OpGroup(
    "run",
    _run,
    [
        click.Option(["--in", "inputs"], multiple=True, metavar="NAME=FILE.npy", help="Sets sizes and dtype too."),
        click.Option(["--out", "outputs"], multiple=True, metavar="[NAME=]FILE.npy", help="Save an output."),
        ARCH,
        BACKEND,
        SEED,
        click.Option(["--no-verify"], is_flag=True, help="Skip the comparison with the reference."),
        click.Option(["--bit-exact"], is_flag=True, help=BIT_EXACT_HELP),
        JSON,
    ],
)
