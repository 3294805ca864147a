"""`gpukit inspect`: how long a kernel should take, and what it asks of the hardware, with no GPU."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click

from gpukit.analysis.estimate.model import estimate_plan
from gpukit.analysis.inspection import COUNTED_WORK, inspect_job, inspect_plan, least_moved_bytes, target_of
from gpukit.backends.choice import own_target
from gpukit.bench.estimates import Estimator, attempt, process_count
from gpukit.cli import PATH, reports
from gpukit.cli.estimate_report import print_estimates
from gpukit.cli.inspect_report import Column, column_fields, print_columns
from gpukit.cli.op_commands import ARCH, JSON, OpGroup, Request
from gpukit.cli.output import notice, print_indented, print_json
from gpukit.cli.progress import progress
from gpukit.errors import InputError, TooLargeError, UnsupportedError
from gpukit.launchfile.reader import LaunchFile, read_launch_file
from gpukit.ops import OPS
from gpukit.plan import Plan
from gpukit.runtime.jobs import Job, reduced_together
from gpukit.runtime.settings import settings_of
from gpukit.runtime.tuning_store import local_gpu_name, planned
from gpukit.sim.launch import DEFAULT_MAX_STEPS, Options
from gpukit.targets import TARGETS, Gpu, Target, gpu_named, target_named

_TARGET_OF = {target.gpu: target for target in TARGETS.values()}


def _inspect_op(request: Request, arch: str | None, gpu_name: str | None, estimate_only: bool, as_json: bool) -> None:
    """Estimate a kernel's time and its limit, and count its registers, memory traffic, bank conflicts and divergence.

    Give an op, or launch files in its place. The counts are the simulator's, and exact.
    --variant all lays an op's variants side by side.
    """
    gpu = gpu_named(gpu_name) if gpu_name else None
    target = _TARGET_OF[gpu] if gpu and not arch else own_target(arch)
    wants_all = (request.variant or "").lower() == "all"
    if wants_all and request.settings is not None:
        raise InputError("--set is for one variant; name one in place of all")
    variant = None if wants_all else request.variant
    job = planned(request.problem(), target, variant, None, local_gpu_name(), request.settings)
    jobs = list(_variants(job, estimate_only)) if wants_all else [job]
    reduced = [] if estimate_only else reduced_together(jobs, COUNTED_WORK)
    columns = _estimated(jobs, gpu or target.gpu)
    _lead(f"{reports.title(job)}, for {target.name}", columns, as_json)
    for number, counted in enumerate(reduced):
        with progress(counted.config.variant) as on_progress:
            inspection = inspect_job(counted, on_progress)
        columns[number] = replace(columns[number], inspection=inspection, reduced_to=counted.changes_from(jobs[number]))
    _finish(columns, columns[jobs.index(job)], "variants" if wants_all else None, as_json)


def _variants(default: Job, estimate_only: bool) -> Iterator[Job]:
    """A job for each variant that takes the problem, and that can be counted if it is to be."""
    for variant in default.problem.variants:
        if variant == default.config.variant:
            yield default
            continue
        try:
            job = planned(default.problem, default.target, variant, None, local_gpu_name())
            if not estimate_only:
                job.reduced(COUNTED_WORK)
        except (UnsupportedError, TooLargeError) as error:
            notice(f"Left out {variant}: {error}")
        else:
            yield job


def _estimated(jobs: Sequence[Job], gpu: Gpu) -> list[Column]:
    """A column for each job, with its estimate and its floor at full size, and no counts yet."""
    columns = []
    with Estimator(process_count(len(jobs) > 1)) as estimator, progress("estimating") as on_progress:
        futures = [estimator.submit(job, gpu) for job in jobs]
        for job, future in zip(jobs, futures, strict=True):
            floor_us = job.problem.floor_us(job.layouts, gpu)
            heading = {**reports.job_fields(job), "config": settings_of(job), "slow_path": job.slow_path}
            columns.append(Column(job.config.variant, heading, gpu, future.result(), floor_us))
            on_progress(len(columns) / len(jobs))
    return columns


def _inspect_files(
    first: Path,
    others: Sequence[Path],
    arch: str | None,
    gpu_name: str | None,
    max_steps: int,
    estimate_only: bool,
    as_json: bool,
) -> None:
    """Estimate the time of a launch file's kernels, and count their registers, memory traffic and bank conflicts.

    Several files are laid side by side, on one GPU.
    """
    gpu = gpu_named(gpu_name) if gpu_name else None
    files = [read_launch_file(path) for path in (first, *others)]
    target = target_named(arch) if arch else target_of(Plan.joined([file.plan for file in files]), gpu)
    gpu = gpu or target.gpu
    columns = []
    with progress("estimating") as on_progress:
        for name, file in zip(_short_names([file.path for file in files]), files, strict=True):
            heading = {"file": str(file.path), "arch": target.name, "variant": None}
            found = attempt(functools.partial(estimate_plan, file.plan, file.buffers, gpu))
            columns.append(Column(name, heading, gpu, found))
            on_progress(len(columns) / len(files))
    _lead(f"{', '.join(str(file.path) for file in files)}, for {target.name}", columns, as_json)
    if not estimate_only:
        columns = [_counted(*pair, target, max_steps) for pair in zip(columns, files, strict=True)]
    _finish(columns, columns[0], "files" if others else None, as_json)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The shortest kind of name that tells the files apart. A single file needs none."""
    kinds = (
        [""] * len(paths),
        [path.stem for path in paths],
        [path.resolve().parent.name for path in paths],
        [str(path) for path in paths],
    )
    for names in kinds:
        if len(set(names)) == len(paths):
            return names
    raise InputError("a launch file is named twice")


def _counted(column: Column, file: LaunchFile, target: Target, max_steps: int) -> Column:
    """A launch file's floor comes from its counts, since nothing else says which bytes it moves."""
    with progress(column.name or file.path.name) as on_progress:
        inspection = inspect_plan(file.plan, file.buffers, target, Options(max_steps=max_steps), on_progress)
    floor_us = column.gpu.memory_floor_us(least_moved_bytes(inspection, file.buffers))
    return replace(column, inspection=inspection, floor_us=floor_us)


def _lead(title: str, columns: Sequence[Column], as_json: bool) -> None:
    """The estimates are printed before anything is counted, since counting a large launch file can take long."""
    if not as_json:
        print_indented(title, 0)
        print_estimates(columns[0].gpu, {column.name: column.estimate for column in columns})
        for column in columns:
            if reason := column.heading.get("slow_path"):
                print_indented(f"\nSlow path{f' of {column.name}' if len(columns) > 1 else ''}: {reason}", 0)


def _finish(columns: Sequence[Column], main: Column, list_key: str | None, as_json: bool) -> None:
    """In JSON the top level is `main`, and `list_key` holds every column."""
    if as_json:
        every = {list_key: list(map(column_fields, columns))} if list_key else {}
        print_json(column_fields(main) | every)
    else:
        print_columns(columns)
    findings = [finding for column in columns if column.inspection for finding in column.inspection.findings]
    if any(finding.severity == "error" for finding in findings):
        raise SystemExit(1)


_GPU = click.Option(
    ["--gpu", "gpu_name"],
    metavar="NAME",
    help=f"For the estimate, and the target unless --arch is given: {', '.join(gpu.name for gpu in _TARGET_OF)}.",
)
_STEPS = click.Option(
    ["--max-steps"], type=click.IntRange(min=1), metavar="N", default=DEFAULT_MAX_STEPS, help="As for check."
)
_ESTIMATE_ONLY = click.Option(["--estimate-only"], is_flag=True, help="Skip the counts, which run every block.")
_OTHERS = click.Argument(["others"], metavar="[LAUNCH.yaml]...", nargs=-1, type=PATH)


class _OpOrFile(OpGroup):
    """Also takes launch files where an op's name would be."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, *options = args
        looks_like_a_path = Path(name).suffix or os.sep in name or os.path.exists(name)
        if name in OPS or not looks_like_a_path:
            return super().resolve_command(ctx, args)
        callback = functools.partial(_inspect_files, Path(name))
        parameters = [_OTHERS, ARCH, _GPU, _STEPS, _ESTIMATE_ONLY, JSON]
        return name, click.Command(name, callback=callback, params=parameters, help=_inspect_files.__doc__), options


inspect = _OpOrFile("inspect", _inspect_op, [ARCH, _GPU, _ESTIMATE_ONLY, JSON])
