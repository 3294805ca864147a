"""Finds the registers that a kernel may read before it has written them, as in `float sum; sum += x;`."""

import functools
from collections.abc import Sequence

from gpukit.sim.engine.program import Op, Program


@functools.lru_cache(maxsize=16)
def unwritten_registers(program: Program) -> dict[int, int]:
    """By slot, the pc of such a read. Whether a thread takes the path to it is seen only when the kernel runs.

    A guarded write counts as a write. So does a wgmma of its accumulator, since scale-d may say to ignore it.
    """
    ops = program.ops
    starts = sorted({0, *(pc for op in ops for pc in op.jumps), *(pc + 1 for pc, op in enumerate(ops) if op.form.flow)})
    ends = dict(zip(starts, [*starts[1:], len(ops)], strict=True))
    blocks = {start: _RegisterUse(ops, start, end) for start, end in ends.items() if start < end}
    carried = {slot for block in blocks.values() for slot in block.first_reads}
    carried -= {register.slot for register in program.specials.values()}
    carried -= {slot for op in ops for fragment in op.fragments if fragment.is_accumulator for slot in fragment.slots}

    found: dict[int, int] = {}
    unwritten = {start: set[int]() for start in blocks}  # on some path to each basic block
    pending = [(0, carried)]
    while pending:
        start, slots = pending.pop()
        if start in blocks and (new := slots - unwritten[start]):
            block = blocks[start]
            unwritten[start] |= new
            found = {slot: block.first_reads[slot] for slot in new & block.first_reads.keys()} | found
            pending += [(successor, new - block.written) for successor in block.successors]
    return found


class _RegisterUse:
    """What one basic block reads and writes."""

    def __init__(self, ops: Sequence[Op], start: int, end: int) -> None:
        self.written: set[int] = set()
        self.first_reads: dict[int, int] = {}  # by slot, the pc of a read that comes before its writes here
        for pc in range(start, end):
            for slot in ops[pc].reads:
                if slot not in self.written:
                    self.first_reads.setdefault(slot, pc)
            self.written.update(ops[pc].writes)
        last = ops[end - 1]
        falls_through = last.guard or not last.is_branch_or_exit
        self.successors = [*last.jumps, end] if falls_through else last.jumps
