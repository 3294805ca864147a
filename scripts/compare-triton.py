#!/usr/bin/env python3
"""Counts gpukit's default kernels beside Triton's on the simulator, with no GPU.

    python scripts/compare-triton.py [--write | OP...]

It needs Triton 3.6 installed beside gpukit, which does not depend on it. Each Triton configuration goes to
stderr as it is counted, and the table to stdout. --write also puts the table in docs/performance.md.
"""

import argparse
import os
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # so that ptxas names PTX lines, and not Python's

import sass_counts  # noqa: E402
import triton_kernels  # noqa: E402

from gpukit.backends.simulator import OWN_KERNELS, Simulator  # noqa: E402
from gpukit.dtypes import BF16, F16, F32  # noqa: E402
from gpukit.ops import OPS  # noqa: E402
from gpukit.runtime.jobs import Job  # noqa: E402
from gpukit.targets import DEFAULT_TARGET, WARP  # noqa: E402
from gpukit.verify.running import run_job  # noqa: E402

MANUAL = ROOT / "docs" / "performance.md"
TABLE = re.compile(r"(?<=<!-- compare-triton: begin -->\n).*(?=<!-- compare-triton: end -->)", re.DOTALL)
CASES: list[tuple[str, dict[str, Any]]] = [
    ("transpose", {"dtype": F32, "rows": 512, "cols": 512}),
    ("transpose", {"dtype": F16, "rows": 512, "cols": 512}),
    ("transpose", {"dtype": F32, "rows": 1023, "cols": 517}),
    ("transpose", {"dtype": F16, "rows": 1023, "cols": 517}),
    ("softmax", {"dtype": F32, "rows": 1024, "cols": 128}),
    ("softmax", {"dtype": F16, "rows": 128, "cols": 1024}),
    ("softmax", {"dtype": F16, "rows": 128, "cols": 781}),
    ("softmax", {"dtype": F32, "rows": 32, "cols": 4096}),
    ("softmax", {"dtype": BF16, "rows": 8, "cols": 32000}),
    ("attention", {"dtype": F16, "seq": 1024, "head_dim": 64}),
    ("attention", {"dtype": F16, "seq": 1024, "head_dim": 128}),
    ("attention", {"dtype": BF16, "seq": 1024, "head_dim": 128, "causal": True}),
]


class Counts(NamedTuple):
    sectors: int
    conflicts: int
    sass: float  # thread instructions for each element, as is the next
    ptx: float

    def cells(self) -> list[str]:
        return [f"{self.sectors:,}", f"{self.conflicts:,}", f"{self.sass:.2f}", f"{self.ptx:.2f}"]


def count(job: Job, listing: str) -> Counts:
    """Stops the script unless the kernel passes gpukit's own verification."""
    run = run_job(job, Simulator(replace(OWN_KERNELS, sanitize=False, count=True)))
    if not run.verdict.verified:
        sys.exit(f"the kernel is wrong: {run.verdict.findings[0].message}")
    [simulation] = run.outcome.simulations
    totals = sum(simulation.counters.by_pc.values(), Counter())
    executed = sass_counts.executed(listing, simulation)
    problem = job.problem
    if problem.op == "attention":  # an element is a score that is not hidden
        sass, elements = executed.in_loops, problem.flops() / (4 * problem.head_dim)
    else:  # the grid is the main loop
        sass, elements = executed.total, job.layouts["x"].count
    return Counts(
        totals["sectors"], totals["conflicts"], *(WARP * n / elements for n in (sass, totals["warp_instructions"]))
    )


def listing_of(job: Job) -> str:
    """One ptxas for both sides: Triton's, whose disassembler lies beside it."""
    return sass_counts.disassemble(job.ptx[0], job.target.name, triton_kernels.TOOLS)


def search(ours: Job) -> dict[str, Counts]:
    """Every configuration that fits the target and does not spill."""
    found = {}
    for candidate in triton_kernels.CANDIDATES[ours.problem.op](ours.problem):
        job = replace(ours, plan=candidate.plan(ours.problem.dtype, ours.target))
        if job.plan.launches[0].shared_bytes <= job.target.block_shared_bytes and " STL" not in (
            sass := listing_of(job)
        ):
            found[str(candidate)] = counts = count(job, sass)
            print(f"  {candidate!s:30}", *(f"{cell:>9}" for cell in counts.cells()), file=sys.stderr)
    return found


def row(op: str, options: dict[str, Any]) -> str:
    name = " ".join([op, *(f"{key}={value}" for key, value in options.items())]).replace("dtype=", "")
    print(name, file=sys.stderr)
    job = Job.of(OPS[op].create(options, {}), DEFAULT_TARGET)
    if op == "attention":  # so few heads would have their keys split, and Triton's kernel has one launch
        job = Job.of(job.problem, job.target, Job.of(replace(job.problem, batch=256), job.target).config)
    ours, theirs = count(job, listing_of(job)), search(job)
    best = Counts(*map(min, zip(*theirs.values(), strict=True)))
    behind = [round(own, 2) > round(other, 2) for own, other in zip(ours[:3], best[:3], strict=True)]
    cells = [f"{own} / {other}" for own, other in zip(ours.cells(), best.cells(), strict=True)]
    marked = [f"**{cell}**" if bold else cell for cell, bold in zip(cells, [*behind, False], strict=True)]
    return f"| {' | '.join([name, *marked, min(theirs, key=lambda each: theirs[each].sass)])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help=", ".join(triton_kernels.CANDIDATES))
    parser.add_argument("--write", action="store_true", help="rewrite the table in docs/performance.md")
    arguments = parser.parse_args()
    if set(arguments.ops) - triton_kernels.CANDIDATES.keys() or (arguments.write and arguments.ops):
        parser.error(f"give --write, or any of {', '.join(triton_kernels.CANDIDATES)}")
    lines = [
        f"gpukit / Triton {triton_kernels.VERSION}, for {DEFAULT_TARGET.name}. Bold marks where gpukit is behind.",
        "",
        "| case | sectors | bank conflicts | SASS per element | PTX per element | Triton's tile with least SASS |",
        "|---|--:|--:|--:|--:|---|",
        *(row(op, options) for op, options in CASES if op in (arguments.ops or OPS)),
    ]
    print(table := "\n".join(lines))
    if arguments.write:
        MANUAL.write_text(TABLE.sub(f"{table}\n", MANUAL.read_text()))


if __name__ == "__main__":
    main()
