"""What the tracer runs in place of instructions that need the rest of the grid, or data that it does not compute."""

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpukit.dtypes import Array
from gpukit.ptx import ir
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.memory import Memory
from gpukit.sim.engine.regions import ITEMS, Access
from gpukit.sim.engine.registers import NUMPY, Writer
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.barriers import BAR_REDUCTIONS
from gpukit.sim.instructions.decode import Decoder
from gpukit.sim.tracing.slicing import MBARRIER_WAITS, Slicer

Loop = tuple[int, ...]  # its header, or nothing outside all loops
_ONES = {1: np.array([False]), **{bits: np.ones(1, NUMPY[f"f{bits}"]) for bits in (16, 32, 64)}}


class TraceMemory(Memory):
    """Global memory is never written. A buffer with no data reads as zeros, so it takes no room."""

    loop: Loop = ()  # the outermost one around the access
    passes_on = False  # set for a store that a loop may read which the tracer comes to later

    @cached_property
    def _passed_on(self) -> deque[tuple[Loop, Access, Array]]:
        return deque()

    def load(self, pc: int, space: str, addresses: Array, size: int, threads: Array, strong: bool = False) -> Array:
        values = np.zeros(len(threads), ITEMS[size])
        for access in self.locate(pc, space, addresses, size, threads, "read"):
            if access.region.space == "shared" and self._passed_on:
                self._receive(access)
            if len(access.region.data):
                values[access.positions] = access.region.items(size)[access.index]
        return values

    def store(self, pc: int, space: str, addresses: Array, values: Array, threads: Array, strong: bool = False) -> None:
        for access in self.locate(pc, space, addresses, values.itemsize, threads, "write"):
            if access.region.space == "shared" and self.passes_on:
                self._passed_on.append((self.loop, access, values))
            if access.region.space != "global":
                self._write(access, values)

    def _receive(self, load: Access) -> None:
        """Repeats the oldest store that was passed on, if this load is another loop's and reads it."""
        loop, store, values = self._passed_on[0]
        if loop != self.loop and np.isin(store.index * store.size, load.index * load.size).any():
            self._write(store, values)
            self._passed_on.popleft()

    def _write(self, access: Access, values: Array) -> None:
        access.region.items(access.size)[access.index] = values[access.positions]


class WorkCounter:
    """A counter in global memory that blocks add to. All the grid's blocks are taken to do so in turn."""

    def __init__(self, numbers: Array) -> None:
        self.numbers = numbers
        self.draws = np.zeros(len(numbers), np.int64)  # by block

    def stand_in(self, ins: Decoder) -> Step:
        """Of an atom. Any but an integer add finds zero, as the one who gets a lock does."""
        result, _, amount, *_ = ins.instruction.operands
        if not ins.has("add") or ins.type[0] not in "su" or isinstance(result, ir.Braces):
            writers = [ins.dest(item, ins.type) for item in getattr(result, "items", [result])]
            return _writing(writers, np.zeros(1, NUMPY[ins.type]))
        read_amount = ins.source(amount, ins.type)
        write = ins.dest(result, ins.type)

        def step(batch: Batch, threads: Threads) -> None:
            turns = self.draws * math.prod(batch.geometry.grid) + self.numbers
            found = turns.repeat(batch.geometry.padded_threads) * read_amount(batch.registers).astype(np.int64)
            write(batch.registers, found.astype(NUMPY[ins.type]), threads)
            self.draws += batch.geometry.warps_of(threads).any(axis=1)

        return step


def _nothing(batch: Batch, threads: Threads) -> None:
    pass


def _writing(writers: Sequence[Writer], value: Array) -> Step:
    def step(batch: Batch, threads: Threads) -> None:
        for write in writers:
            write(batch.registers, value, threads)

    return step


def _ordinary_data(slicer: Slicer, pc: int) -> Step:
    registers = [slicer.program.registers[slot] for slot in slicer.ops[pc].writes]

    def step(batch: Batch, threads: Threads) -> None:
        for slot, bits in registers:
            batch.registers[slot] = _ONES[bits]

    return step


def _barrier_vote(ins: Decoder) -> Step:
    result, *_, vote = ins.instruction.operands
    read_vote = ins.source(vote, "pred")
    write = ins.dest(result, ins.type)
    reduce = BAR_REDUCTIONS[ins.choice(BAR_REDUCTIONS)]

    def step(batch: Batch, threads: Threads) -> None:
        voters = threads.mask.reshape(batch.blocks, -1)
        true_votes = (threads.mask & read_vote(batch.registers)).reshape(batch.blocks, -1)
        results = reduce(true_votes.sum(axis=1), voters.sum(axis=1))
        write(batch.registers, results.repeat(batch.geometry.padded_threads), threads)

    return step


def _in_loop(step: Step, loop: Loop, passes_on: bool) -> Step:
    def placed_step(batch: Batch, threads: Threads) -> None:
        assert isinstance(batch.memory, TraceMemory)
        batch.memory.loop = loop
        batch.memory.passes_on = passes_on
        step(batch, threads)

    return placed_step


def sliced_steps(slicer: Slicer, kept: set[int], counter: WorkCounter) -> dict[int, Step]:
    """The step that the tracer runs for each pc of a slice."""

    def outermost_loop(pc: int) -> Loop:
        return slicer.graph.loops_around[slicer.block_of[pc]][:1]

    reading_loops = {outermost_loop(pc) for pc in kept if slicer.names[pc] == "ld" and slicer.space(pc) == "shared"}
    pipelines = {outermost_loop(pc) for pc, name in enumerate(slicer.names) if name in MBARRIER_WAITS}

    def is_producer(loop: Loop) -> bool:
        """Only other loops read shared memory. Or they do too, and this one is part of a pipeline."""
        has_consumers = bool(loop and reading_loops - {loop}) and () not in reading_loops
        return has_consumers and (loop not in reading_loops or loop in pipelines)

    def step_of(pc: int) -> Step:
        name = slicer.names[pc]
        family = slicer.ops[pc].form.family
        if pc in slicer.on_data:
            return _ordinary_data(slicer, pc)
        if name in MBARRIER_WAITS:
            ins = slicer.decoder(pc)
            return _writing([ins.dest(ins.instruction.operands[0], "pred")], np.array([True]))
        if family == "barriers":
            return _barrier_vote(slicer.decoder(pc))
        if family == "atomics" and slicer.space(pc) != "shared":
            return counter.stand_in(slicer.decoder(pc)) if name == "atom" else _nothing
        if family == "mbarriers":
            return _nothing
        # A producer's loop is traced whole before its consumer's. So each value that it passes on must wait its turn.
        loop = outermost_loop(pc)
        if name in ("ld", "st"):
            return _in_loop(slicer.program.steps[pc], loop, is_producer(loop))
        return slicer.program.steps[pc]

    return {pc: step_of(pc) for pc in kept}
