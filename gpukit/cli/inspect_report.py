"""Formats the figures of `gpukit inspect`, as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import Any

from gpukit.analysis.inspection import Counts, Inspection, Resources, efficiency
from gpukit.bench.estimates import Attempt
from gpukit.cli import reports
from gpukit.cli.estimate_report import model_fields
from gpukit.cli.output import abridged, finding_fields, print_findings, print_indented, print_source
from gpukit.cli.side_by_side import Cells, print_side_by_side
from gpukit.ops.options import settings_text
from gpukit.runtime.jobs import assembly_fields
from gpukit.targets import Gpu

_HOTSPOTS_SHOWN = 3


@dataclass(frozen=True)
class Column:
    """One column of the tables: a variant of an op, or a launch file."""

    name: str
    heading: dict[str, Any]  # the JSON fields that say what was inspected
    gpu: Gpu
    estimate: Attempt
    floor_us: float | None = None
    inspection: Inspection | None = None  # once it has been counted
    reduced_to: dict[str, Any] = field(default_factory=dict)  # the sizes that were changed for counting


def column_fields(column: Column) -> dict[str, Any]:
    fields = {**column.heading, "model": model_fields(column.gpu, column.floor_us, column.estimate)}
    if column.inspection:
        fields |= {"reduced_to": column.reduced_to, **_count_fields(column.inspection)}
    return fields


def _count_fields(inspection: Inspection) -> dict[str, Any]:
    totals = inspection.totals
    assemblies = [kernel.assembly for kernel in inspection.resources if kernel.assembly]
    return {
        **assembly_fields(assemblies or None),
        "kernels": list(map(_kernel_fields, inspection.resources)),
        "warp_instructions": totals["warp_instructions"],
        "instruction_classes": dict(inspection.by_class.most_common()),
        "global_efficiency": efficiency(totals),
        **_traffic_fields(totals),
        "buffers": [
            {"buffer": name, "access": access, "efficiency": efficiency(counts), **_traffic_fields(counts)}
            for (name, access), counts in inspection.by_buffer.items()
        ],
        "shared_wavefronts": totals["wavefronts"],
        "bank_conflicts": totals["conflicts"],
        "divergent_branches": totals["divergent_branches"],
        "hotspots": list(map(asdict, inspection.hotspots)),
        "findings": list(map(finding_fields, inspection.findings)),
    }


def _kernel_fields(kernel: Resources) -> dict[str, Any]:
    return {
        "kernel": kernel.kernel,
        "threads": kernel.threads,
        "shared_bytes": kernel.shared_bytes,
        **assembly_fields([kernel.assembly] if kernel.assembly else None),
        "local_bytes": kernel.assembly.local_bytes if kernel.assembly else None,
        "occupancy": asdict(kernel.occupancy),
        "bytes_in_flight": kernel.bytes_in_flight,
    }


def _traffic_fields(counts: Counts) -> dict[str, Any]:
    return {
        "requests": counts["requests"],
        "sectors": counts["sectors"],
        "bytes": counts["bytes"],
        "sectors_per_request": _sectors_per_request(counts),
    }


def _sectors_per_request(counts: Counts) -> float:
    return counts["sectors"] / max(counts["requests"], 1)


def print_columns(columns: Sequence[Column]) -> None:
    """All that follows the estimates."""
    inspections = {column.name: column.inspection for column in columns if column.inspection}
    if inspections:
        reduced_to = columns[0].reduced_to  # the same in every column
        size = f", counted with the same PTX at {settings_text(reduced_to)}" if reduced_to else ""
        print_indented(f"\nResources and traffic{size}", 0)
        print_side_by_side(list(inspections), _sections(list(inspections.values())))
    _print_floors(columns)
    for column in columns:
        prefix = f"{column.name}: " if len(columns) > 1 else ""
        if config := column.heading.get("config"):
            print_indented(f"\n{prefix}fields that --set can change", 0)
            print_indented(settings_text(config), 2)
        if column.inspection:
            _print_details(column.inspection, prefix)


def _print_floors(columns: Sequence[Column]) -> None:
    floors = {column.name: reports.duration(column.floor_us) for column in columns if column.floor_us is not None}
    distinct = set(floors.values())
    if distinct:
        text = distinct.pop() if len(distinct) == 1 else ", ".join(f"{name} {us}" for name, us in floors.items())
        print_indented(f"\nRoofline floor on {columns[0].gpu.name}: {text} (a model, not a measurement)", 0)


def _sections(inspections: Sequence[Inspection]) -> list[Sequence[Cells]]:
    by_class = sum((each.by_class for each in inspections), Counts())
    classes = [name for name, _ in by_class.most_common()]
    accesses = list(dict.fromkeys(key for each in inspections for key in each.by_buffer))
    named = any(len(each.resources) > 1 for each in inspections)
    kernels_by_column = [[_kernel_cells(kernel, named) for kernel in each.resources] for each in inspections]
    # A section holds the cells of every column. There is one for each launch, and a column may have too few.
    return [
        *zip_longest(*kernels_by_column, fillvalue={}),
        [_instruction_cells(each, classes) for each in inspections],
        [_memory_cells(each, accesses) for each in inspections],
    ]


def _kernel_cells(kernel: Resources, named: bool) -> Cells:
    assembly = kernel.assembly
    at_most = "" if assembly else "<= "  # with no count of registers, occupancy is an upper bound
    loads = kernel.bytes_in_flight
    return {
        **({"kernel": kernel.kernel} if named else {}),
        "registers": f"{assembly.registers}" if assembly else "no ptxas",
        "spill bytes": f"{assembly.spill_bytes:,}" if assembly else "no ptxas",
        "local bytes": f"{assembly.local_bytes:,}" if assembly else "no ptxas",
        "shared bytes": f"{kernel.shared_bytes:,}",
        "threads per block": f"{kernel.threads:,}",
        "occupancy": f"{at_most}{kernel.occupancy.share:.0%}",
        "  limited by": kernel.occupancy.limit,
        "loads in flight per SM": "by TMA" if loads is None else f"{at_most}{loads / 1024:.3g} KB",
    }


def _instruction_cells(inspection: Inspection, classes: Sequence[str]) -> Cells:
    return {
        "warp instructions": f"{inspection.totals['warp_instructions']:,}",
        **{f"  {name}": f"{inspection.by_class[name]:,}" for name in classes},
        "divergent branches": f"{inspection.totals['divergent_branches']:,}",
    }


def _memory_cells(inspection: Inspection, accesses: Sequence[tuple[str, str]]) -> Cells:
    own = {key: f"{efficiency(counts):.3f}" for key, counts in inspection.by_buffer.items()}
    return {
        "global efficiency": f"{efficiency(inspection.totals):.3f}",
        **{f"  {access} {name}": own.get((name, access), "") for name, access in accesses},
        "sectors per request": f"{_sectors_per_request(inspection.totals):.1f}",
        "shared wavefronts": f"{inspection.totals['wavefronts']:,}",
        "bank conflicts": f"{inspection.totals['conflicts']:,}",
    }


def _print_details(inspection: Inspection, prefix: str) -> None:
    assemblies = [kernel.assembly for kernel in inspection.resources if kernel.assembly]
    for assembly in assemblies:
        for warning in assembly.warnings:
            print_indented(f"{prefix}ptxas warns: {warning}", 0)
    for kind in dict.fromkeys(spot.kind for spot in inspection.hotspots):
        print_indented(f"\n{prefix}most {kind}", 0)
        of_kind = [spot for spot in inspection.hotspots if spot.kind == kind]
        for spot in of_kind[:_HOTSPOTS_SHOWN]:
            where = f" of {spot.kernel}" if len(inspection.resources) > 1 else ""
            print_indented(f"{spot.amount:,} at PTX line {spot.line}{where}: {abridged(spot.instruction)}", 2)
            if spot.source:
                print_source(spot.source, 4)
    if not inspection.finished:
        print_indented(f"{prefix}a fault stopped the kernel, so the counts are partial, and any estimate is void", 0)
    print_findings(inspection.findings)
