"""Register reallocation

A block's pool holds only what its warps have given back. The count at entry is the kernel's `.maxnreg`,
or else the most that `.reqntid` or `.maxntid` allows with `.minnctapersm`, but no more than its largest `setmaxnreg`.
Without those directives the instruction does nothing, as the ISA allows.
"""

import math
from collections.abc import Iterator

import numpy as np

from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.threads import WARPGROUP, WARPGROUP_WARPS, Threads
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.sizes import round_up
from gpukit.targets import SM_REGISTERS, WARP

_COUNTS = range(24, 257, 8)  # that setmaxnreg takes


def registers_at_entry(program: Program) -> int:
    """The registers that each thread starts with. It is 0 if ptxas could not tell, or the kernel has no setmaxnreg."""
    asked = [op.instruction.operands[0] for op in program.ops if "setmaxnreg" in op.form.names]
    most = max((count for count in asked if isinstance(count, int)), default=0)
    directives = program.function.directives
    if limit := directives.get("maxnreg"):
        return min(round_up(limit[0], _COUNTS.step), most)
    threads = directives.get("reqntid") or directives.get("maxntid")
    blocks = directives.get("minnctapersm")
    if not threads or not blocks:
        return 0
    resident = round_up(round_up(math.prod(threads), WARP) * blocks[0], WARPGROUP)  # warps go to four partitions
    return min(SM_REGISTERS // max(resident, 1) // _COUNTS.step * _COUNTS.step, most)


class _RegisterPool:
    """The pool of every block of the batch. Each array is [block, warp], and counts registers for each thread."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.at_entry = registers_at_entry(batch.program)
        shape = batch.blocks, batch.geometry.warps
        self.held = np.full(shape, self.at_entry)
        self.wanted = np.zeros(shape, np.int64)  # by the warps that wait; 0 for the others
        self.history = np.zeros(shape, np.int64)  # a hash of the counts that each warp has asked for
        self.pcs = np.zeros(shape, np.int64)  # of its last request
        batch.scheduler.explanations.append(self._explain)
        batch.at_end.append(self._check_warpgroups)

    def request(self, threads: Threads, count: int, grows: bool) -> None:
        batch = self.batch
        warps = batch.geometry.warps_of(threads)
        if not self.at_entry:
            batch.scheduler.resume(batch.pc + 1, threads.mask)
            return
        wrong = warps & (self.held > count if grows else self.held < count)
        if wrong.any():
            message = f"setmaxnreg.{'inc' if grows else 'dec'} to {count} registers, from {self.held[wrong][0]}"
            batch.fault("trap", message, "setmaxnreg", threads.where(wrong.ravel().repeat(WARP)).index)
        self.history[warps] = self.history[warps] * 1009 + count
        self.pcs[warps] = batch.pc
        self.wanted[warps] = count
        batch.scheduler.wait(batch.pc, threads.mask)
        self._grant()

    def _grant(self) -> None:
        """Wake the warps that give registers back, and then as many as the pool can serve, in order."""
        extra = np.where(self.wanted > 0, self.wanted - self.held, 0)
        free = (self.at_entry - self.held - np.minimum(extra, 0)).sum(axis=1, keepdims=True)
        granted = (self.wanted > 0) & ((extra <= 0) | (np.maximum(extra, 0).cumsum(axis=1) <= free))
        self.held[granted] = self.wanted[granted]
        self.wanted[granted] = 0
        self.batch.scheduler.wake(granted.ravel().repeat(WARP))

    def _explain(self) -> Iterator[str]:
        stuck_blocks = np.flatnonzero(self.wanted.any(axis=1))
        if len(stuck_blocks):
            block = stuck_blocks[0]
            total = WARP * np.maximum(self.wanted[block], self.held[block]).sum()
            owned = self.at_entry * self.batch.geometry.padded_threads
            yield f"setmaxnreg asks for {total} registers in all, and the block has {owned}"

    def _check_warpgroups(self) -> None:
        """On a GPU, a setmaxnreg that only part of a warpgroup runs may hang."""
        geometry = self.batch.geometry
        log = self.batch.log
        first_warps = np.arange(geometry.warps) // WARPGROUP_WARPS * WARPGROUP_WARPS
        differs = self.history != self.history[:, first_warps]
        in_short_warpgroup = (self.history != 0) & (first_warps + WARPGROUP_WARPS > geometry.warps)
        wrong = differs | in_short_warpgroup
        if wrong.any():
            block, warp = np.argwhere(wrong)[0].tolist()
            if not self.history[block, warp]:  # show a warp that ran one
                warp = int(first_warps[warp])
            witness = log.witness("setmaxnreg", block * geometry.padded_threads + warp * WARP, self.pcs[block, warp])
            message = "the four warps of a warpgroup do not all run the same setmaxnreg"
            log.add("deadlock", message, [witness], int(wrong.sum()) * WARP)


@form("setmaxnreg", "u32", "inc dec sync aligned", flow=True)
def set_max_registers(ins: Decoder) -> Step:
    [operand] = ins.operands(1)
    count = ins.constant(operand)
    grows = ins.choice(("inc", "dec")) == "inc"
    if count not in _COUNTS:
        ins.fail(f"the count is a multiple of {_COUNTS.step} from {_COUNTS[0]} to {_COUNTS[-1]}")
    ins.gather_warp()
    return lambda batch, threads: batch.state(_RegisterPool).request(threads, count, grows)
