"""The estimate that `gpukit inspect` leads with, as text and as JSON."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from gpukit.analysis.estimate.result import Estimate, LaunchEstimate
from gpukit.bench.estimates import Attempt, model_figures
from gpukit.cli.output import abridged, print_indented, print_source
from gpukit.cli.reports import duration
from gpukit.cli.side_by_side import Cells, print_side_by_side
from gpukit.launchfile.mangling import plain_name
from gpukit.targets import Gpu

_LINES_SHOWN = 3
_IDLE = 0.005  # a unit that is less busy than this in every column gets no row


def model_fields(gpu: Gpu, floor_us: float | None, found: Attempt) -> dict[str, Any]:
    estimate = found if isinstance(found, Estimate) else Estimate([])
    return {
        **asdict(model_figures(gpu, floor_us, found)),
        "shares": estimate.shares,
        "lines": list(map(asdict, estimate.lines)),
        "launches": list(map(_launch_fields, estimate.launches)),
    }


def _launch_fields(launch: LaunchEstimate) -> dict[str, Any]:
    return {"estimate_us" if name == "us" else name: value for name, value in asdict(launch).items()}


def print_estimates(gpu: Gpu, attempts: Mapping[str, Attempt]) -> None:
    """`attempts` are by the name of their column."""
    estimates = {name: found for name, found in attempts.items() if isinstance(found, Estimate)}
    if estimates:
        print_indented(f"\nEstimate for the full size on {gpu.name} (a model, not a measurement)", 0)
        units = [unit for each in estimates.values() for unit, share in each.shares.items() if share >= _IDLE]
        sections = [
            [_overall_cells(each) for each in estimates.values()],
            [_unit_cells(each, units) for each in estimates.values()],
        ]
        print_side_by_side(list(estimates), sections)
    for name, estimate in estimates.items():
        prefix = f"{name}: " if len(attempts) > 1 else ""
        _print_kernels(estimate, prefix)
        _print_lines(estimate, prefix)
    names_by_reason = defaultdict(list)
    for name, found in attempts.items():
        if isinstance(found, str):
            names_by_reason[found].append(name)
    for reason, names in names_by_reason.items():
        which = f" for {', '.join(names)}" if len(names) < len(attempts) else ""
        print_indented(f"No estimate{which}: {reason}", 0)


def _overall_cells(estimate: Estimate) -> Cells:
    cells = {"estimated time": duration(estimate.us), "  limited by": estimate.limit}
    if longest := max(estimate.launches, key=lambda launch: launch.us, default=None):
        cells["waves of blocks"] = f"{longest.waves:,.2f}" if longest.waves >= 0.01 else "< 0.01"
        cells["busiest SM / mean"] = f"{longest.imbalance:.2f}"
    return cells


def _unit_cells(estimate: Estimate, units: list[str]) -> Cells:
    return {f"{unit} busy": f"{share:.0%}" for unit, share in estimate.shares.items() if unit in units}


def _print_kernels(estimate: Estimate, prefix: str) -> None:
    """Each kernel's part of the time, where there are several."""
    by_kernel = defaultdict[str, list[LaunchEstimate]](list)
    for launch in estimate.launches:
        by_kernel[launch.kernel].append(launch)
    if len(by_kernel) < 2:
        return
    print_indented(f"\n{prefix}estimate by kernel", 0)
    for kernel, launches in by_kernel.items():
        count = f" in {len(launches):,} launches" if len(launches) > 1 else ""
        total = duration(sum(launch.us for launch in launches))
        longest = max(launches, key=lambda launch: launch.us)
        print_indented(f"{plain_name(kernel)}: {total}{count}, limited by {longest.limit}", 2)


def _print_lines(estimate: Estimate, prefix: str) -> None:
    if estimate.lines:
        what = f"the load on {estimate.limit}" if estimate.limit in estimate.shares else "the time that warps wait"
        print_indented(f"\n{prefix}most to blame for {what}", 0)
    has_several = len({launch.kernel for launch in estimate.launches}) > 1
    for line in estimate.lines[:_LINES_SHOWN]:
        where = f" of {plain_name(line.kernel)}" if has_several else ""
        print_indented(f"{line.share:.0%} at PTX line {line.line}{where}: {abridged(line.instruction)}", 2)
        if line.source:
            print_source(line.source, 4)
