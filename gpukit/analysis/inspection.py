"""What a plan asks of the hardware: ptxas's figures for each kernel, and the simulator's exact counts."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpukit.analysis.in_flight import warp_bytes_in_flight
from gpukit.analysis.occupancy import Occupancy, occupancy
from gpukit.backends.base import Buffers, Progress, no_progress
from gpukit.backends.ptxas import Assembly, assemble, declared_target, find_ptxas
from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.findings import Finding
from gpukit.plan import Launch, Plan
from gpukit.ptx.printer import print_instruction
from gpukit.runtime.jobs import Job
from gpukit.sim.launch import Options, Simulation
from gpukit.targets import SECTOR_BYTES, TARGETS, Gpu, Target
from gpukit.verify.made_up import Operands
from gpukit.verify.running import check_fits

COUNTED_WORK = 2**24  # a larger problem is reduced first: see `Job.reduced`
Counts = Counter[str]

_ACCESSES = ("ld", "st", "atom", "red", "cp")
# Instructions whose class is not that of their family, by a word of the opcode.
_CLASS_BY_WORD = {"mma_async": "tensor core", "mapa": "move and convert", "getctarank": "move and convert"}
# The class of each of the simulator's families of instructions. Memory accesses have classes of their own.
_CLASS_BY_FAMILY = {
    **dict.fromkeys(("integer", "logic", "comparison"), "integer and logic"),
    **dict.fromkeys(("moves", "conversion", "load_store", "tensor_maps"), "move and convert"),
    **dict.fromkeys(("barriers", "mbarriers", "async_copy", "bulk_copy", "clusters", "warpgroup"), "barrier and wait"),
    **dict.fromkeys(("control", "register_pool", "system_calls"), "control"),
    "floating": "floating point",
    **dict.fromkeys(("matrix", "wmma"), "tensor core"),
    "warp": "shuffle and vote",
}


@dataclass(frozen=True)
class Resources:
    """What one launch takes of an SM."""

    kernel: str
    threads: int
    shared_bytes: int  # static and dynamic
    assembly: Assembly | None
    occupancy: Occupancy
    bytes_in_flight: int | None  # of loads from global memory, for each SM; not known for bulk copies


@dataclass(frozen=True)
class Hotspot:
    """How much of one kind of waste one source line causes, with the instruction that causes the most."""

    kind: str
    amount: int
    kernel: str
    line: int  # in the PTX
    instruction: str
    source: str | None


@dataclass(frozen=True)
class Inspection:
    """The resources and counts of all of a plan's launches."""

    resources: list[Resources]
    totals: Counts
    by_class: Counts  # warp instructions
    by_buffer: dict[tuple[str, str], Counts]  # by name and direction
    hotspots: list[Hotspot]
    findings: list[Finding]
    finished: bool


def efficiency(counts: Counts) -> float:
    """Distinct bytes asked for, over the bytes in the sectors touched. With no access, nothing is wasted."""
    return counts["bytes"] / (SECTOR_BYTES * counts["sectors"]) if counts["sectors"] else 1.0


def least_moved_bytes(inspection: Inspection, buffers: Buffers) -> int:
    """The bytes for a launch file's roofline. Each buffer is taken to cross the bus at most once each way."""
    touched = ((name, counts) for (name, _), counts in inspection.by_buffer.items() if name in buffers)
    return sum(min(counts["bytes"], buffers[name].array.nbytes) for name, counts in touched)


def inspect_job(job: Job, progress: Progress = no_progress) -> Inspection:
    check_fits(job, Simulator())
    return inspect_plan(job.plan, Operands.of(job.problem, {}).buffers, job.target, OWN_KERNELS, progress)


def inspect_plan(
    plan: Plan, buffers: Buffers, target: Target, options: Options, progress: Progress = no_progress
) -> Inspection:
    outcome = Simulator(replace(options, count=True)).run(plan, buffers, progress)
    totals = Counts()
    by_class = Counts()
    by_buffer: defaultdict[tuple[str, str], Counts] = defaultdict(Counts)
    for simulation in outcome.simulations:
        assert simulation.counters
        for pc, counts in simulation.counters.by_pc.items():
            totals.update({**counts, "divergent_branches": _wastes(simulation, pc, counts)["divergent branches"]})
            by_class[_class_of(simulation, pc, counts)] += counts["warp_instructions"]
        for key, counts in simulation.counters.by_buffer.items():
            by_buffer[key].update(counts)
    resources = [_resources(*pair, target) for pair in zip(plan.launches, outcome.simulations, strict=False)]
    hotspots = sorted(_hotspots(outcome.simulations), key=lambda spot: (spot.kind, -spot.amount))
    return Inspection(resources, totals, by_class, dict(by_buffer), hotspots, outcome.findings, outcome.finished)


def _resources(launch: Launch, simulation: Simulation, target: Target) -> Resources:
    assembly = assemble(launch.entry, target) if find_ptxas() else None
    threads = math.prod(launch.block)
    declared = sum(variable.size or 0 for variable in simulation.program.variables if variable.space == "shared")
    shared = launch.shared_bytes + (assembly.shared_bytes if assembly else declared)
    resident = occupancy(target, threads, assembly.registers if assembly else None, shared)
    per_warp = warp_bytes_in_flight(simulation)
    in_flight = None if per_warp is None else round(per_warp * resident.warps)
    return Resources(launch.entry.name, threads, shared, assembly, resident, in_flight)


def _class_of(simulation: Simulation, pc: int, counts: Counts) -> str:
    op = simulation.program.ops[pc]
    words = op.instruction.opcode.replace("::", ".").split(".")
    if counts["requests"] or (words[0] in _ACCESSES and "global" in words):
        return "global memory"
    if counts["wavefronts"] or (words[0] in _ACCESSES and "shared" in words):
        return "shared memory"
    for word in words:
        if word in _CLASS_BY_WORD:
            return _CLASS_BY_WORD[word]
    return _CLASS_BY_FAMILY.get(op.form.family, op.form.family)


def _wastes(simulation: Simulation, pc: int, counts: Counts) -> dict[str, int]:
    """How much of each kind of waste one instruction causes."""
    is_branch = simulation.program.ops[pc].form.family == "control"
    return {
        "wasted sectors": counts["sectors"] - math.ceil(counts["bytes"] / SECTOR_BYTES),
        "bank conflicts": counts["conflicts"],
        "divergent branches": counts["split_warps"] if is_branch else 0,
    }


def _hotspots(simulations: Sequence[Simulation]) -> Iterator[Hotspot]:
    lines: defaultdict[object, list[Hotspot]] = defaultdict(list)
    for simulation in simulations:
        assert simulation.counters
        for pc, counts in simulation.counters.by_pc.items():
            entry = simulation.entry
            instruction = simulation.program.ops[pc].instruction
            source = entry.origins.get(instruction.line, instruction.origin)
            for kind, amount in _wastes(simulation, pc, counts).items():
                if amount > 0:
                    spot = Hotspot(kind, amount, entry.name, instruction.line, print_instruction(instruction), source)
                    lines[kind, entry.name, source or instruction.line].append(spot)
    for spots in lines.values():
        worst = max(spots, key=lambda spot: spot.amount)
        yield replace(worst, amount=sum(spot.amount for spot in spots))


def target_of(plan: Plan, gpu: Gpu | None) -> Target:
    """The GPU's target if that can load all of the plan's PTX, and else the oldest target that can."""
    declared = max((declared_target(launch.entry.ptx)[0] for launch in plan.launches), default=0)
    targets = list(TARGETS.values())
    able = [target for target in targets if target.sm >= declared]
    if not able:  # the PTX is for a later GPU than any that gpukit knows
        return targets[-1]
    return next((target for target in able if target.gpu is gpu), able[0])
