"""Deletes each barrier and wait in turn. One whose loss goes unnoticed is needless, or else untested."""

import ast
import functools
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.verify.running import run_job
from tests.ops.cases import KERNELS, ONLY_TARGET
from tests.ops.running import with_sms

ROOT = Path(__file__).parents[2]
OPCODES = ("bar", "fence", "membar", r"mbarrier\.(?:arrive|\w+_wait)", r"\S+\.(?:commit_group|wait_|fence)")
SYNCHRONISES = re.compile(rf" +(?:@\S+ )?((?:{'|'.join(OPCODES)})[^ ;]*)")


@functools.cache
def _functions(path):
    nodes = ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8")))
    return [node for node in nodes if isinstance(node, ast.FunctionDef)]


def emitter(origin):
    """The kernel's function that emitted a line, and then any in tiles/ that it called to do so."""
    names = []
    for place in origin.split(" in "):
        path, _, line = place.rpartition(":")
        around = [each for each in _functions(path) if each.lineno <= int(line) <= each.end_lineno]
        names.append(max(around, key=lambda each: each.lineno).name)
    return " > ".join(names)


def mutants(job):
    """Each instruction's opcode and the function that emitted it, and the job without it."""
    launches = job.plan.launches
    for number, launch in enumerate(launches):
        lines = launch.entry.ptx.split("\n")
        for at, line in enumerate(lines):
            if found := SYNCHRONISES.match(line):
                entry = replace(launch.entry, ptx="\n".join([*lines[:at], "", *lines[at + 1 :]]))
                changed = (*launches[:number], replace(launch, entry=entry), *launches[number + 1 :])
                mutant = replace(job, plan=replace(job.plan, launches=changed))
                yield found[1], emitter(launch.entry.origins[at + 1]), mutant


def is_caught(job):
    return bool(run_job(job, Simulator(OWN_KERNELS)).verdict.findings)


def on_one_sm(case):
    """A persistent kernel then takes every tile in one block, and so wraps its outer loop."""
    job = case.job(arch=case.options.get("arch") or ONLY_TARGET.get(case.options.get("variant"), "sm_80"))
    return with_sms(job, 1)


@pytest.mark.parametrize("case", [case for case in KERNELS if not case.notes.get("borrowed")], ids=str)
def test_each_deletion_is_caught_or_has_a_reason(case):
    job, spare = on_one_sm(case), case.notes.get("spare", {})
    assert not is_caught(job)
    deletions = list(mutants(job))
    assert deletions or ".shared" not in "".join(job.ptx)
    unnoticed = [(opcode, function) for opcode, function, mutant in deletions if not is_caught(mutant)]
    assert Counter(unnoticed) == {key: why[0] if isinstance(why, tuple) else 1 for key, why in spare.items()}
