"""Deletes each barrier and wait in turn. One whose loss goes unnoticed is needless, or else untested."""

import re
from dataclasses import replace

import pytest

from gpukit.backends.simulator import Simulator
from gpukit.harness.running import OWN_KERNELS, run_job
from tests.ops.cases import KERNELS

OPCODES = ("bar", "fence", "membar", r"mbarrier\.(?:arrive|\w+_wait)", r"\S+\.(?:commit_group|wait_|fence)")
SYNCHRONISES = re.compile(rf" +(?:@\S+ )?((?:{'|'.join(OPCODES)})[^ ;]*)")


def mutants(job):
    """Each instruction's opcode and phase, and the job without it."""
    launches = job.plan.launches
    for number, launch in enumerate(launches):
        lines, phase = launch.entry.ptx.split("\n"), ""
        for at, line in enumerate(lines):
            phase = line.removeprefix("    // ") if line.startswith("    // ") else phase
            if found := SYNCHRONISES.match(line):
                entry = replace(launch.entry, ptx="\n".join([*lines[:at], "", *lines[at + 1 :]]))
                changed = (*launches[:number], replace(launch, entry=entry), *launches[number + 1 :])
                yield found[1], phase, replace(job, plan=replace(job.plan, launches=changed))


def is_caught(job):
    orders = ("lockstep", "first-warp", "last-warp")
    return any(run_job(job, Simulator(replace(OWN_KERNELS, order=order))).verdict.findings for order in orders)


@pytest.mark.parametrize("case", KERNELS, ids=str)
def test_each_deletion_is_caught_or_has_a_reason(case):
    job, spare = case.job(arch=case.options.get("arch", "sm_80")), case.notes.get("spare", {})
    deletions = list(mutants(job))
    assert deletions or ".shared" not in "".join(job.ptx)
    unnoticed = [
        (opcode, next((start for _, start in spare if phase.startswith(start)), phase))
        for opcode, phase, mutant in deletions
        if not is_caught(mutant)
    ]
    assert sorted(unnoticed) == sorted(spare)
