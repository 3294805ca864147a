"""`gpukit bench`: the cases of a config."""

from pathlib import Path
from typing import Any

import click

from gpukit.backends.choice import choose_backend
from gpukit.cli import reports
from gpukit.cli.op_commands import ARCH, BACKEND, JSON, SEED
from gpukit.cli.output import out, print_findings, print_json, progress
from gpukit.harness.bench import Result, bench_case
from gpukit.harness.configs import read_config, select_cases
from gpukit.harness.running import OWN_KERNELS
from gpukit.targets import target_named


@click.command(params=[ARCH, BACKEND, SEED, JSON])
@click.argument("config", metavar="CONFIG.yaml", type=click.Path(path_type=Path, readable=False))
@click.option("--case", "names", multiple=True, metavar="NAME", help="Run only this case; may be repeated.")
@click.option("--dtype", metavar="TYPE", help="Replaces the config's.")
@click.option("--variant", metavar="NAME", help="Replaces the config's.")
def bench(
    config: Path, names: tuple[str, ...], arch: str | None, backend_name: str, seed: int, as_json: bool, **given: Any
) -> None:
    """Verify and time the cases of a config."""
    cases = select_cases(read_config(config, {key: text for key, text in given.items() if text}), names)
    backend = choose_backend(backend_name, OWN_KERNELS)
    target = target_named(arch) if arch else backend.target
    results: list[Result] = []
    with progress(config.name) as on_progress:
        for case in cases:
            results.append(bench_case(case, backend, target, seed))
            on_progress(len(results) / len(cases))
    if as_json:
        rows = [
            {"name": r.case.name, "backend": backend.name, "time_us": r.time_us, "skipped": r.skipped}
            | (reports.job_fields(r.job) if r.job else {})
            | reports.verdict_fields(r.verdict)
            for r in results
        ]
        print_json({"results": rows})
    else:
        table = reports.table("case", "variant", "result", "checked at", "floor (model)", left=4)
        for r in results:
            if r.job:
                floor = target.gpu.floor_us(r.job.moved_bytes, r.job.problem.flops(), r.job.problem.dtype)
                outcome = "ok" if r.verdict.verified else "WRONG"
                size = reports.settings_text(r.reduced_to) or "full size"
                table.add_row(r.case.label, r.job.config.variant, outcome, size, reports.duration(floor))
            else:
                table.add_row(r.case.label, "", "skipped", r.skipped)
        out.print(table)
        print_findings(finding for r in results for finding in r.verdict.findings)
    if any(r.verdict.verified is False for r in results):
        raise SystemExit(1)
