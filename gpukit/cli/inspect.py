"""`gpukit inspect`: what a kernel asks of the hardware, with no GPU."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click

from gpukit.cli import reports
from gpukit.cli.op_commands import ARCH, JSON, OpGroup, Request, own_target
from gpukit.cli.output import finding_fields, notice, out, print_findings, print_indented, print_json, progress
from gpukit.errors import UnsupportedError
from gpukit.harness.inspection import COUNTED_WORK, Counts, Inspection, efficiency, inspect_job, inspect_plan, target_of
from gpukit.harness.jobs import Job
from gpukit.harness.launch_files import launch_path, read_launch_file
from gpukit.ops import OPS
from gpukit.sim.launch import DEFAULT_MAX_STEPS, Options
from gpukit.targets import TARGETS, Gpu, gpu_named, target_named

_HOTSPOTS_SHOWN = 3


@dataclass(frozen=True)
class _Column:
    name: str
    inspection: Inspection
    floor_us: float
    heading: dict[str, Any]
    reduced_to: dict[str, Any] = field(default_factory=dict)


def _inspect_op(request: Request, arch: str | None, gpu_name: str | None, as_json: bool) -> None:
    """Show a kernel's registers, occupancy, memory traffic, bank conflicts and divergence.

    Give an op, or a launch file in its place. The counts are the simulator's, and exact.
    --variant all lays an op's variants side by side.
    """
    gpu = gpu_named(gpu_name) if gpu_name else None
    target = next((t for t in TARGETS.values() if t.gpu is gpu and not arch), None) or own_target(arch)
    gpu, problem, every = gpu or target.gpu, request.problem(), (request.variant or "").lower() == "all"
    default, jobs = Job.of(problem, target, None if every else request.variant), []
    for variant in request.op.variants if every else ():
        try:
            jobs.append(Job.of(problem, target, variant))
        except UnsupportedError as error:
            notice(f"Left out {variant}: {error}")
    columns, floor_us = [], gpu.floor_us(default.moved_bytes, problem.flops(), problem.dtype)
    for job in jobs or [default]:
        counted = job.reduced(COUNTED_WORK)
        with progress(job.config.variant) as on_progress:
            inspection = inspect_job(counted, on_progress)
        columns.append(
            _Column(job.config.variant, inspection, floor_us, reports.job_fields(job), counted.changes_from(job))
        )
    main = next(column for column in columns if column.name == default.config.variant)
    _report(f"{reports.title(default)}, for {target.name}", main, columns if every else [], gpu, as_json)


def _inspect_file(path: Path, arch: str | None, gpu_name: str | None, max_steps: int, as_json: bool) -> None:
    gpu, launch = gpu_named(gpu_name) if gpu_name else None, read_launch_file(path)
    target = target_named(arch) if arch else target_of(launch.plan, gpu)
    with progress(path.name) as on_progress:
        inspection = inspect_plan(launch.plan, launch.buffers, target, Options(max_steps=max_steps), on_progress)
    gpu = gpu or target.gpu
    # With no op to say what is needed, each buffer is taken to cross the bus at most once each way.
    touched = inspection.by_buffer.items()
    moved = sum(
        min(c["bytes"], launch.buffers[name].array.nbytes) for (name, _), c in touched if name in launch.buffers
    )
    heading = {"file": str(path), "arch": target.name, "variant": None}
    _report(
        f"{path}, for {target.name}", _Column("", inspection, gpu.memory_floor_us(moved), heading), [], gpu, as_json
    )


def _report(title: str, main: _Column, variants: Sequence[_Column], gpu: Gpu, as_json: bool) -> None:
    columns = variants or [main]
    if as_json:
        print_json(
            _fields(main, gpu) | ({"variants": [_fields(column, gpu) for column in variants]} if variants else {})
        )
    else:
        print_indented(title, 0)
        out.print(_table(columns))
        print_indented(
            f"Roofline floor on {gpu.name}: {reports.duration(main.floor_us)} (a model, not a measurement)", 0
        )
        for column in columns:
            _print_details(column, f"{column.name}: " if variants else "")
    if any(column.inspection.findings for column in columns):
        raise SystemExit(1)


def _traffic(counts: Counts) -> dict[str, Any]:
    per_request = counts["sectors"] / counts["requests"] if counts["requests"] else 0.0
    return {**{name: counts[name] for name in ("requests", "sectors", "bytes")}, "sectors_per_request": per_request}


def _fields(column: _Column, gpu: Gpu) -> dict[str, Any]:
    inspection, totals = column.inspection, column.inspection.totals
    assemblies = [kernel.assembly for kernel in inspection.resources if kernel.assembly]
    kernels = [
        {"kernel": kernel.kernel, "threads": kernel.threads, "shared_bytes": kernel.shared_bytes}
        | reports.assembly_fields([kernel.assembly] if kernel.assembly else None)
        | {"local_bytes": kernel.assembly and kernel.assembly.local_bytes, "occupancy": asdict(kernel.occupancy)}
        for kernel in inspection.resources
    ]
    return {
        **column.heading,
        "reduced_to": column.reduced_to,
        **reports.assembly_fields(assemblies or None),
        "kernels": kernels,
        "warp_instructions": totals["warp_instructions"],
        "instruction_classes": dict(inspection.by_class.most_common()),
        "global_efficiency": efficiency(totals),
        **_traffic(totals),
        "buffers": [
            {"buffer": name, "access": access, "efficiency": efficiency(counts), **_traffic(counts)}
            for (name, access), counts in inspection.by_buffer.items()
        ],
        "shared_wavefronts": totals["wavefronts"],
        "bank_conflicts": totals["conflicts"],
        "divergent_branches": totals["divergent_branches"],
        "hotspots": list(map(asdict, inspection.hotspots)),
        "model": {"gpu": gpu.name, "floor_us": column.floor_us},
        "findings": list(map(finding_fields, inspection.findings)),
    }


def _table(columns: Sequence[_Column]) -> Any:
    table = reports.table("", *(column.name for column in columns))
    inspections = [column.inspection for column in columns]

    def row(name: str, cell: Callable[[Any], object], *, per_kernel: bool = False, last: bool = False) -> None:
        cells = ([cell(kernel) for kernel in each.resources] if per_kernel else [cell(each)] for each in inspections)
        texts = (" / ".join(f"{v:,}" if isinstance(v, int) else str(v) for v in values) for values in cells)
        table.add_row(name, *texts, end_section=last)

    for name, figure in (("registers", "registers"), ("spill bytes", "spill_bytes"), ("local bytes", "local_bytes")):
        row(name, lambda kernel: getattr(kernel.assembly, figure, "no ptxas"), per_kernel=True)  # noqa: B023
    row("shared bytes", lambda kernel: kernel.shared_bytes, per_kernel=True)
    row("threads per block", lambda kernel: kernel.threads, per_kernel=True)
    row("occupancy", lambda k: f"{'' if k.assembly else '<= '}{k.occupancy.share:.0%}", per_kernel=True)
    row("  limited by", lambda kernel: kernel.occupancy.limit, per_kernel=True, last=True)
    row("warp instructions", lambda each: each.totals["warp_instructions"])
    for name, _ in sum((each.by_class for each in inspections), Counts()).most_common():
        row(f"  {name}", lambda each: each.by_class[name])  # noqa: B023
    row("divergent branches", lambda each: each.totals["divergent_branches"], last=True)
    row("global efficiency", lambda each: f"{efficiency(each.totals):.3f}")
    for key in dict.fromkeys(key for each in inspections for key in each.by_buffer):
        row(f"  {key[1]} {key[0]}", lambda each: f"{efficiency(each.by_buffer.get(key, Counts())):.3f}")  # noqa: B023
    row("sectors per request", lambda each: f"{_traffic(each.totals)['sectors_per_request']:.1f}")
    row("shared wavefronts", lambda each: each.totals["wavefronts"])
    row("bank conflicts", lambda each: each.totals["conflicts"])
    return table


def _print_details(column: _Column, prefix: str) -> None:
    inspection = column.inspection
    if column.reduced_to:
        print_indented(f"{prefix}counted with the same PTX at {reports.settings_text(column.reduced_to)}", 0)
    for warning in (text for kernel in inspection.resources if kernel.assembly for text in kernel.assembly.warnings):
        print_indented(f"{prefix}ptxas warns: {warning}", 0)
    for kind in dict.fromkeys(spot.kind for spot in inspection.hotspots):
        print_indented(f"\n{prefix}most {kind}", 0)
        for spot in [spot for spot in inspection.hotspots if spot.kind == kind][:_HOTSPOTS_SHOWN]:
            print_indented(f"{spot.amount:,} at PTX line {spot.line}: {spot.instruction}", 2)
            if spot.source:
                print_indented(f"from {spot.source}", 4)
    if not inspection.finished:
        print_indented(f"{prefix}a fault stopped the kernel, so the counts are partial", 0)
    print_findings(inspection.findings)


_GPU = click.Option(["--gpu", "gpu_name"], metavar="NAME", help=f"{', '.join(t.gpu.name for t in TARGETS.values())}.")
_STEPS = click.Option(
    ["--max-steps"], type=click.IntRange(min=1), metavar="N", default=DEFAULT_MAX_STEPS, help="As for check."
)


class _OpOrFile(OpGroup):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        path = Path(args[0])
        if args[0] in OPS or not (path.suffix or len(path.parts) > 1 or path.exists()):
            return super().resolve_command(ctx, args)
        command = click.Command(
            args[0],
            callback=lambda **values: _inspect_file(launch_path(path), **values),
            params=[ARCH, _GPU, _STEPS, JSON],
        )
        return args[0], command, args[1:]


inspect = _OpOrFile("inspect", _inspect_op, [ARCH, _GPU, JSON])
