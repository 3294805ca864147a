"""Runs a kernel's slice on some blocks of its grid, a basic block at a time, and skips the middle of long loops.

No thread ever waits. All advance in the order of the control-flow graph, which brings them to each barrier together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gpukit.dtypes import Array
from gpukit.errors import NoEstimateError
from gpukit.plan import Entry
from gpukit.sim.engine.batch import Batch, LaunchState, Step
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import Fault, FindingLog
from gpukit.sim.engine.memory import allocate_spaces
from gpukit.sim.engine.regions import Region
from gpukit.sim.engine.registers import RegisterFile
from gpukit.sim.engine.threads import Geometry, Threads
from gpukit.sim.launch_checks import check_launch, cluster_shape
from gpukit.sim.linker.linking import link
from gpukit.sim.tracing.induction import InductionVariables
from gpukit.sim.tracing.probes import PROBES, Probe
from gpukit.sim.tracing.slicing import MBARRIER_WAITS, Slicer, slicer_of
from gpukit.sim.tracing.stand_ins import TraceMemory, WorkCounter, sliced_steps
from gpukit.sim.tracing.traces import MemoryRequest, PathItem, SampleEnd, SampleStart, SkippedRequests, Trace
from gpukit.sizes import ceil_div
from gpukit.targets import WARP

# Iterations that settle a loop down, and that are then taken as its sample.
_OUTER_SAMPLE = 2
_INNER_SAMPLE = 4
_SHORT_LOOP_SAMPLE = 16  # ptxas unrolls a short loop up to this many times
_SHORT_LOOP = 48  # instructions
_LAST_ITERATIONS = 2  # these are run too, since they often differ
# A producer and its consumers must skip the same stages, however their loops were unrolled or peeled. So a loop that
# waits on mbarriers has a sample of this many waits, and skips whole samples.
_PIPELINE_WAITS = 8
_UNSURE_ITERATIONS = 128  # that a loop must last before it is skipped, if it may end early
_MAX_ITERATIONS = 5000  # of a loop that cannot be skipped
_GLOBAL = ("ld.global", "st.global")
_STRONG = (".volatile", ".acquire", ".relaxed")


@dataclass(frozen=True)
class TracedLaunch:
    """A launch, ready to be traced. A buffer may have no data."""

    entry: Entry
    slicer: Slicer
    geometry: Geometry
    arguments: Sequence[bytes]
    buffers: Sequence[Region]

    @classmethod
    def of(cls, entry: Entry, geometry: Geometry, arguments: Sequence[bytes], buffers: list[Region]) -> "TracedLaunch":
        program = link(entry.ptx, entry.name, entry.path)
        if untraced := next((op for op in program.ops if op.form.family in ("wmma", "tensor_maps")), None):
            raise NoEstimateError(f"kernel {entry.name} uses {untraced.instruction.opcode}, which is not modelled")
        geometry = replace(geometry, cluster=cluster_shape(program, geometry))
        check_launch(program, geometry, arguments)
        return cls(entry, slicer_of(program), geometry, arguments, buffers)

    def trace(self, clusters: Array, in_detail: bool) -> Trace:
        """Of the blocks of these clusters. Without detail it has no paths and no requests, and is much quicker."""
        program = self.slicer.program
        geometry = self.geometry
        size = geometry.cluster_blocks
        numbers = (clusters[:, None] * size + np.arange(size)).ravel()
        spaces = allocate_spaces(program, geometry, len(numbers), self.arguments, self.buffers, {})
        log = FindingLog(self.entry, program, geometry)
        memory = TraceMemory(program, geometry, spaces, log, Observer())
        memory.start_batch(len(numbers), fill=0)
        batch = Batch(LaunchState(program, geometry, memory, log, Observer(), "lockstep", 0, False), numbers)
        try:
            with np.errstate(all="ignore"):
                return _Tracer(self.slicer, batch, WorkCounter(numbers), in_detail).run()
        except Fault:
            raise NoEstimateError(f"kernel {self.entry.name} faults: {log.findings[0].message}") from None
        finally:
            batch.close()


@dataclass
class _RunningLoop:
    """One loop, since it was entered."""

    sample: int  # iterations
    stride: int = 1  # it skips a multiple of this many
    iterations: int = 0
    visits_before_sample: Array | None = None
    first_request: int = 0  # of the sample
    previous: RegisterFile = field(default_factory=list)  # at the start of the iteration before


class _Tracer:
    def __init__(self, slicer: Slicer, batch: Batch, counter: WorkCounter, in_detail: bool) -> None:
        self.slicer = slicer
        self.graph = slicer.graph
        self.batch = batch
        self.counter = counter
        self.warps = batch.geometry.warps
        # Guarded accesses are counted in rows after the basic blocks', so that skipped iterations multiply both alike.
        guarded = [pc for pc, op in enumerate(slicer.ops) if op.guard and op.instruction.opcode.startswith(_GLOBAL)]
        self.access_rows = {pc: row for row, pc in enumerate(guarded, len(slicer.blocks))}
        self.trace = Trace(np.zeros((len(slicer.blocks) + len(guarded), batch.blocks, self.warps)))
        self.trace.paths = [[] for _ in range(self.warps if in_detail else 0)]

        probes, wanted = _decode_probes(slicer) if in_detail else ({}, [])
        self.kept = slicer.slice([*wanted, *(slot for pc in guarded for slot in slicer.guard_slots(pc))])
        steps = sliced_steps(slicer, self.kept, counter)
        needed = {*probes, *steps, *guarded}
        self.code: list[list[tuple[int, Probe | None, Step | None]]] = [
            [(pc, probes.get(pc), steps.get(pc)) for pc in block.pcs if pc in needed] for block in slicer.blocks
        ]

        # Threads on a back edge wait until the rest of the loop's body has run.
        self.keys = self.graph.order()
        self.back_keys = {header: (*self.keys[header][:-1], len(self.keys)) for header in self.graph.bodies}
        self.waiting: dict[tuple[int, ...], tuple[int, Array]] = {}  # by key: a basic block, and a mask of threads
        self.running: dict[int, _RunningLoop] = {}
        self.last_present: dict[int, Array] = {}  # by loop: the first block's warps that last skipped part of it
        self.induction: dict[int, InductionVariables] = {}

    def run(self) -> Trace:
        scheduler = self.batch.scheduler
        self.waiting[self.keys[0]] = 0, scheduler.live
        group = Threads(scheduler.live, scheduler.live_count)
        while self.waiting:
            key = min(self.waiting)
            block, mask = self.waiting.pop(key)
            if mask is not group.mask or scheduler.live_count != group.live_count:
                group = Threads(mask, scheduler.live_count)
            if key != self.back_keys.get(block):
                self.running.pop(block, None)
            elif self._polls(block):
                self._send(block, self._way_out(block), mask)
                continue
            else:
                self._next_iteration(block, group)
            self._visit(block, group)
        counts = self.trace.visits
        accesses = {pc: counts[row].sum(axis=1) for pc, row in self.access_rows.items()}
        draws = float(self.counter.draws.mean())
        return replace(self.trace, visits=counts[: len(self.slicer.blocks)], accesses=accesses, draws=draws)

    def _visit(self, block: int, group: Threads) -> None:
        batch = self.batch
        present = group.bits != 0
        self.trace.visits[block] += present.reshape(-1, self.warps)
        self._record(present, block)
        for pc, probe, step in self.code[block]:
            batch.pc = pc
            guard = self.slicer.ops[pc].guard
            active = group.where(guard(batch.registers)) if guard else group
            if pc in self.access_rows and active.count:
                self.trace.visits[self.access_rows[pc]] += active.mask.reshape(-1, self.warps, WARP).sum(axis=2)
            if probe and active.count:
                for record in probe(batch, active):
                    if isinstance(record, MemoryRequest):
                        self.trace.requests.append(record)
                    else:
                        self.trace.paths[record[0]].append(record[1])
            if step and active.count:
                step(batch, active)
        self._branch(block, group)

    def _record(self, present: Array, item: PathItem) -> None:
        for path, is_present in zip(self.trace.paths, present[: self.warps].tolist(), strict=False):
            if is_present:
                path.append(item)

    def _branch(self, block: int, group: Threads) -> None:
        batch = self.batch
        scheduler = batch.scheduler
        batch.pc = pc = self.slicer.blocks[block].pcs[-1]
        op = self.slicer.ops[pc]
        if not op.is_branch_or_exit:
            self._send(block, block + 1, group.mask)
            return
        taking = group.where(op.guard(batch.registers)) if op.guard else group
        if taking.count:
            scheduler.ready.clear()
            self.slicer.program.steps[pc](batch, taking)
            for target, mask in scheduler.ready.items():
                self._send(block, self.slicer.block_of[target], mask)
        if taking.count < group.count:
            self._send(block, block + 1, group.mask & ~taking.mask if taking.count else group.mask)

    def _send(self, source: int, target: int, mask: Array) -> None:
        is_back_edge = source in self.graph.latches.get(target, ())
        key = self.back_keys[target] if is_back_edge else self.keys[target]
        if key in self.waiting:
            mask = mask | self.waiting[key][1]
        self.waiting[key] = target, mask

    def _pcs_of(self, loop: int) -> list[int]:
        """Without those of its inner loops."""
        own = (block for block in self.graph.bodies[loop] if self.graph.loops_around[block][-1] == loop)
        return [pc for block in own for pc in self.slicer.blocks[block].pcs]

    def _polls(self, loop: int) -> bool:
        """Whether it does little but wait for another block to write memory. That is taken to have happened."""
        if loop in self.running:
            return False
        pcs = self._pcs_of(loop)
        opcodes = [self.slicer.ops[pc].instruction.opcode for pc in pcs if pc in self.kept]
        is_strong = any(word in opcode for opcode in opcodes for word in (*_STRONG, ".cas", ".exch"))
        return is_strong and len(pcs) <= _SHORT_LOOP and self._way_out(loop) != loop

    def _way_out(self, loop: int) -> int:
        body = self.graph.bodies[loop]
        return min((to for block in body for to in self.graph.successors[block] if to not in body), default=loop)

    def _plan_sample(self, loop: int) -> _RunningLoop:
        body = self.graph.bodies[loop]
        if any(inner in body for inner in self.running):
            return _RunningLoop(_OUTER_SAMPLE)
        names = [self.slicer.names[pc] for block in body for pc in self.slicer.blocks[block].pcs]
        if waits := sum(name in MBARRIER_WAITS for name in names):
            sample = ceil_div(_PIPELINE_WAITS, waits)
            return _RunningLoop(sample, stride=sample)
        return _RunningLoop(_SHORT_LOOP_SAMPLE if len(names) <= _SHORT_LOOP else _INNER_SAMPLE)

    def _next_iteration(self, loop: int, group: Threads) -> None:
        if loop not in self.running:
            self.running[loop] = self._plan_sample(loop)
        state = self.running[loop]
        state.iterations += 1
        if state.iterations > _MAX_ITERATIONS:
            name = self.slicer.program.function.name
            raise NoEstimateError(f"kernel {name} has a long loop whose length cannot be worked out in advance")
        place = state.iterations % (2 * state.sample)
        if place == state.sample:
            state.visits_before_sample = self.trace.visits.copy()
            state.first_request = len(self.trace.requests)
            self._record(group.bits != 0, SampleStart(loop))
        elif place == 0:
            self._skip_ahead(loop, state, group)
        state.previous = list(self.batch.registers)

    def _skip_ahead(self, loop: int, state: _RunningLoop, group: Threads) -> None:
        """All the threads of a block skip the same number of iterations, so that they still meet at barriers."""
        batch = self.batch
        trace = self.trace
        if loop not in self.induction:
            self.induction[loop] = InductionVariables(self.slicer, loop, self.kept)
        induction = self.induction[loop]
        if induction.may_end_early and state.iterations < _UNSURE_ITERATIONS:
            return
        left = batch.full(induction.iterations_left(state.previous, batch.registers))
        members = group.mask.reshape(batch.blocks, -1)
        fewest = left.reshape(batch.blocks, -1).min(axis=1, where=members, initial=left.max())
        skipped = np.maximum(fewest - _LAST_ITERATIONS, 0) * members.any(axis=1)  # by block
        skipped -= skipped % state.stride
        if not skipped.any():
            return
        induction.advance(state.previous, batch.registers, (skipped[:, None] * members).ravel())

        repeats = skipped / state.sample
        present = group.bits != 0
        sampled = (trace.visits - state.visits_before_sample) * present.reshape(-1, self.warps)
        trace.visits += sampled * repeats[:, None]
        self._record(present, SampleEnd(loop, float(repeats[0]) * self._turns(loop, present[: self.warps])))
        if len(trace.requests) > state.first_request:
            trace.requests.append(SkippedRequests(state.first_request, float(repeats[members.any(axis=1)].mean())))

    def _turns(self, loop: int, present: Array) -> int:
        """2 if other warps ran the loop last time, as in ping-pong. These warps then waited for what those skipped."""
        previous = self.last_present.get(loop, present)
        self.last_present[loop] = present
        return 2 if previous.any() and not (previous & present).any() else 1


def _decode_probes(slicer: Slicer) -> tuple[dict[int, Probe], list[int]]:
    """The probes by pc, and the slots that they read."""
    probes = {}
    slots: list[int] = []
    for pc, name in enumerate(slicer.names):
        if name in PROBES:
            ins = slicer.decoder(pc)
            if probe := PROBES[name](ins):
                probes[pc] = probe
                slots += [*ins.op.reads, *slicer.guard_slots(pc)]
    return probes, slots
