"""The main loop: issues the instructions of one batch until its threads have exited, or can go no further."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.collective import Collective, run_together
from gpukit.sim.engine.finding_log import Fault
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.registers import UNDEFINED
from gpukit.sim.engine.skips import check_skips
from gpukit.sim.engine.symbols import SymbolTable
from gpukit.sim.engine.threads import Threads
from gpukit.sim.engine.trials import Trials
from gpukit.sim.engine.watchdog import Watchdog


@dataclass(frozen=True, eq=False)
class LinkedProgram(Program):
    """A program that can run."""

    steps: Sequence[Step]  # by pc
    scopes: Sequence[SymbolTable]  # by pc, for those who decode an instruction again


def run_batch(batch: Batch, steps: Sequence[Step]) -> int:
    """Returns the instructions issued, summed over threads. A batch can run only once."""
    batch.log.first_block = batch.first_block
    batch.memory.start_batch(batch.blocks)
    batch.observer.on_batch_start(batch.first_block, batch.blocks)
    batch.observer.on_registers(Trials(batch, steps))
    try:
        interpreter = _Interpreter(batch, steps)
        interpreter.run()
        for finish in batch.at_end:
            finish()
        batch.observer.on_batch_end()
        return interpreter.thread_instructions
    finally:
        batch.close()


class _Interpreter:
    def __init__(self, batch: Batch, steps: Sequence[Step]) -> None:
        self.batch = batch
        self.scheduler = batch.scheduler
        self.ops = batch.program.ops
        self.steps = steps
        self.lockstep = batch.launch.order == "lockstep"
        # In the other orders each warp issues its own instructions.
        self.max_steps = batch.launch.max_steps * (1 if self.lockstep else batch.geometry.warps)
        self.watchdog = Watchdog()
        self.thread_instructions = 0

    def run(self) -> None:
        batch = self.batch
        scheduler = self.scheduler
        group = Threads(scheduler.live, scheduler.live_count)
        while scheduler.live_count:
            if not scheduler.ready:
                self._unstall()
            pc, mask = scheduler.take_next()
            # If the same group runs again, it keeps the indices and lane masks that it has computed.
            if mask is not group.mask or scheduler.live_count != group.live_count:
                group = Threads(mask, scheduler.live_count)
            if batch.steps >= self.watchdog.due or batch.steps > self.max_steps:
                self._check_progress(pc, group)
            # A group may end a wait by pairing with the wrong barrier, so note who waited before it ran.
            waited = dict(scheduler.waiting)
            self._run_group(pc, group)
            if waited or scheduler.gathering:
                check_skips(batch, scheduler.gathering | waited, mask, pc, batch.pc)

    def _run_group(self, pc: int, group: Threads) -> None:
        """Issue instructions from `pc` until the group branches, waits or meets another."""
        batch = self.batch
        scheduler = self.scheduler
        registers = batch.registers
        on_issue = batch.observer.on_issue
        while True:
            batch.pc = pc
            op = self.ops[pc]
            active = group if op.guard is None else group.where(op.guard(registers))
            if op.members is not None and (scheduler.gathering or not active.everyone):
                group, active = self._gather(pc, group, active)
                if not group.count:
                    return
            batch.steps += 1
            self.thread_instructions += group.count
            on_issue(pc, group, active)
            if active.count:
                self.steps[pc](batch, active)
            if op.form.flow:  # the step has placed the active threads, and the others fall through
                if active.count < group.count:
                    scheduler.resume(pc + 1, group.mask & ~active.mask if active.count else group.mask)
                return
            # Threads that are held in the middle of a basic block still need their temporaries.
            if self.lockstep and not scheduler.gathering:
                for slot, bits in op.dead:
                    registers[slot] = UNDEFINED[bits]
            pc += 1
            if pc in scheduler.ready:
                scheduler.resume(pc, group.mask)
                return

    def _gather(self, pc: int, group: Threads, active: Threads) -> tuple[Threads, Threads]:
        """At a warp collective, hold the threads whose members are missing, and take in those that waited here.
        Returns the group and its active threads after that."""
        gathering = self.scheduler.gathering
        arrived = active.mask | gathering.pop(pc) if pc in gathering else active.mask
        complete = self._complete_at(pc, arrived)
        if complete is active.mask:
            return group, active
        incomplete = arrived & ~complete
        if incomplete.any():
            gathering[pc] = incomplete
        live_count = self.scheduler.live_count
        return Threads(group.mask & ~arrived | complete, live_count), Threads(complete, live_count)

    def _complete_at(self, pc: int, arrived: Array) -> Array:
        """Those of `arrived` that can execute the warp collective at `pc`."""
        op = self.ops[pc]
        assert op.members
        if op.needs_warpgroup:
            return self.scheduler.with_whole_warpgroup(arrived)
        return self.scheduler.with_all_members(arrived, op.members(self.batch.registers))

    def _unstall(self) -> None:
        """No thread is ready. Make some ready, or else report a deadlock."""
        scheduler = self.scheduler
        for pc, held in list(scheduler.gathering.items()):  # the missing members may have exited since
            if self._complete_at(pc, held).any():
                scheduler.resume(pc, scheduler.gathering.pop(pc))
        for wake in (self._meet_across_instructions, *scheduler.on_stall, *scheduler.last_resorts):
            if not scheduler.ready:
                wake()
        if not scheduler.ready:
            scheduler.ready.update(scheduler.polling)
            scheduler.polling.clear()
        if not scheduler.ready:
            self._deadlock()

    def _meet_across_instructions(self) -> None:
        """Lanes on the two sides of a branch may exchange values, if their instructions have the same opcode."""
        batch = self.batch
        scheduler = self.scheduler
        by_opcode: defaultdict[str, dict[int, Collective]] = defaultdict(dict)
        for pc in scheduler.gathering:
            step = self.steps[pc]
            if isinstance(step, Collective):
                by_opcode[self.ops[pc].instruction.opcode][pc] = step
        for collectives in by_opcode.values():
            masks = [scheduler.gathering[pc] for pc in collectives]
            members = np.select(masks, [each.members(batch.registers) for each in collectives.values()])
            complete = scheduler.with_all_members(np.logical_or.reduce(masks), members)
            parts = scheduler.release_gathered(complete)
            for pc, threads in parts.items():
                self.thread_instructions += threads.count
                batch.observer.on_issue(pc, threads, threads)
            if parts:
                everyone = Threads(complete, scheduler.live_count)
                run_together(batch, everyone, [(pc, collectives[pc], threads) for pc, threads in parts.items()])

    def _check_progress(self, pc: int, group: Threads) -> None:
        """Fault if the batch is past its limit of steps, or is in a loop that changes nothing."""
        batch = self.batch
        scheduler = self.scheduler
        all_groups = {pc: group.mask}, scheduler.ready, scheduler.polling, scheduler.gathering, scheduler.waiting
        summary = batch.memory.changes, *map(tuple, all_groups)
        masks = [mask for groups in all_groups for mask in groups.values()]
        if batch.steps > self.max_steps:
            message = f"still running after {batch.launch.max_steps} steps; if that is expected, raise --max-steps"
        elif self.watchdog.has_seen(batch.steps, summary, [scheduler.live, *masks, *batch.registers]):
            message = "a loop never ends: its registers and memory no longer change"
        else:
            return
        batch.log.fault(pc, "deadlock", message, "loop", group.index)

    def _deadlock(self) -> NoReturn:
        """Every live thread waits. The finding shows each place where those of the first such block do."""
        scheduler = self.scheduler
        log = self.batch.log
        stuck = {**scheduler.waiting, **scheduler.gathering}
        first_thread = min(int(np.argmax(mask)) for mask in stuck.values())
        per_block = self.batch.geometry.padded_threads
        in_block = np.arange(self.batch.size) // per_block == first_thread // per_block
        witnesses = [
            log.witness("wait", int(np.argmax(mask & in_block)), pc)
            for pc, mask in sorted(stuck.items())
            if (mask & in_block).any()
        ]
        if scheduler.gathering:
            what = "a warp collective that not all its members reach"
        else:
            what = "a barrier that never completes"
        reasons = [reason for explain in scheduler.explanations for reason in explain()]
        message = "; ".join([f"threads wait for ever at {what}", *reasons])
        log.add("deadlock", message, witnesses, scheduler.live_count, fatal=True)
        raise Fault
