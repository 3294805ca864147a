"""Barriers

A barrier is identified by its number, so warps may meet at different instructions. It counts whole warps, and does
not wait for threads that have exited.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukit.dtypes import Array
from gpukit.ptx import ir
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.records import BarrierState
from gpukit.sim.engine.registers import Reader, Writer
from gpukit.sim.engine.threads import Threads, lane_bits
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.targets import WARP

_BARRIERS = 16
# The result of bar.red, from the number of true votes and the number of all votes.
BAR_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "popc": lambda true_votes, votes: true_votes.astype(np.uint32),
    "and": lambda true_votes, votes: true_votes == votes,
    "or": lambda true_votes, votes: true_votes > 0,
}


class _BarRed(NamedTuple):
    """The operands of a bar.red that other barrier instructions lack."""

    vote: Reader
    reduce: Callable[[Array, Array], Array]
    write: Writer


class _CtaBarrier(BarrierState):
    """The operations on one named barrier."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch.blocks, batch.geometry.warps)
        self.batch = batch
        self.early_lanes = np.zeros(batch.size, bool)  # threads that are here before the rest of their warp
        self.waiters = np.zeros(batch.size, bool)
        self.votes = np.zeros(batch.size, bool)
        self.reductions: dict[int, _BarRed] = {}  # by pc
        batch.scheduler.on_stall.append(self.update)  # the threads that it lacks may have exited

    def vote(self, threads: Threads, reduction: _BarRed) -> None:
        np.copyto(self.votes, reduction.vote(self.batch.registers), where=threads.mask)
        self.reductions[self.batch.pc] = reduction

    def reach(self, threads: Threads, thread_count: Array, waits: bool) -> None:
        batch = self.batch
        counts = threads.pick(thread_count)
        if (thread_count % WARP).any():
            wrong = threads.index[counts % WARP != 0]
            if len(wrong):
                batch.fault("trap", f"a barrier's thread count must be a multiple of {WARP}", "wait", wrong)
        self.pc = batch.pc
        self.expected[threads.index // batch.geometry.padded_threads] = counts // WARP
        self.early_lanes |= threads.mask
        batch.observer.on_barrier_reach(self, threads)
        if waits:
            self.waiters |= threads.mask
            batch.scheduler.wait(batch.pc, threads.mask)
        else:
            batch.scheduler.resume(batch.pc + 1, threads.mask)
        self.update()

    def update(self) -> None:
        """Count the warps whose live lanes are all here, and complete the barrier in blocks that have enough."""
        live = self.batch.scheduler.live_lanes
        here = lane_bits(self.early_lanes)
        whole = (here != 0) & (live & ~here == 0)
        if whole.any():
            self.early_lanes &= ~whole.repeat(WARP)
            warps = whole.reshape(self.arrivals.shape)
            self.arrivals += warps
            self.batch.observer.on_barrier_arrive(self, warps)

        counts = self.arrivals.sum(axis=1)
        running = (live != 0).reshape(self.arrivals.shape)
        has_everyone = (self.arrivals >= running).all(axis=1)
        done = (counts > 0) & np.where(self.expected > 0, counts >= self.expected, has_everyone)
        if done.any():
            self._complete(done)

    def _complete(self, blocks: Array) -> None:
        batch = self.batch
        arrived = (self.arrivals > 0) & blocks[:, None]
        woken = self.waiters & arrived.ravel().repeat(WARP)
        batch.observer.on_barrier_complete(self, blocks, woken)
        for pc, threads in batch.scheduler.wake(woken).items():
            if reduction := self.reductions.get(pc):
                true_votes = (self.votes & woken).reshape(batch.blocks, -1).sum(axis=1)
                votes = woken.reshape(batch.blocks, -1).sum(axis=1)
                results = reduction.reduce(true_votes, votes).repeat(batch.geometry.padded_threads)
                reduction.write(batch.registers, results, threads)
        self.waiters &= ~woken
        self.arrivals[blocks] = 0


class _CtaBarriers(dict[int, _CtaBarrier]):
    """The named barriers of a batch, by number. Each is made at first use."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __missing__(self, number: int) -> _CtaBarrier:
        self[number] = _CtaBarrier(self.batch)
        return self[number]


@form("bar barrier", "u32 pred", "cta aligned red popc and or", flow=True)
@form("bar barrier", "", "cta aligned sync arrive", flow=True)
def block_barrier(ins: Decoder) -> Step:
    mode = ins.choice(("red",) if ins.types else ("sync", "arrive"))
    if mode == "red":
        result, number, *rest, vote = ins.operands(3, 4)
    else:
        number, *rest = ins.operands(2 if mode == "arrive" else 1, 2)
    has_count = bool(rest)
    count: ir.Operand = rest[0] if has_count else 0
    read_number = ins.source(number, "u32")
    read_count = ins.source(count, "u32")
    reduction = None
    if mode == "red":
        read_vote = ins.source(vote, "pred")
        reduce = BAR_REDUCTIONS[ins.choice(("popc",) if ins.type == "u32" else ("and", "or"))]
        reduction = _BarRed(read_vote, reduce, ins.dest(result, ins.type))
    if isinstance(number, int) and not 0 <= number < _BARRIERS:
        ins.fail(f"a block has barriers 0 to {_BARRIERS - 1}")
    if has_count and isinstance(count, int) and (count <= 0 or count % WARP):
        ins.fail(f"the thread count must be a positive multiple of {WARP}")
    ins.op.syncs_part_of_block = has_count
    if not has_count and (ins.name == "bar" or ins.has("aligned")):
        ins.op.barrier_members = "block"
    is_syncthreads = mode == "sync" and not has_count

    def step(batch: Batch, threads: Threads) -> None:
        numbers = read_number(batch.registers)
        if is_syncthreads and len(numbers) == 1 and _are_whole_blocks(batch, threads):  # the common case
            batch.observer.on_block_barrier(threads)
            batch.scheduler.resume(batch.pc + 1, threads.mask)
            return
        for number, users in threads.group_by(numbers):
            if number >= _BARRIERS:
                batch.fault("out-of-bounds", f"barrier {number} of {_BARRIERS}", "wait", users.index)
            barrier = batch.state(_CtaBarriers)[number]
            if reduction:
                barrier.vote(threads, reduction)
            barrier.reach(users, read_count(batch.registers), waits=mode != "arrive")

    return step


def _are_whole_blocks(batch: Batch, threads: Threads) -> bool:
    """Whether each block that has one of `threads` has no other live thread."""
    if threads.everyone:
        return True
    here = threads.bits.reshape(batch.blocks, -1)
    live = batch.scheduler.live_lanes.reshape(batch.blocks, -1)
    present = here.any(axis=1)
    return bool((here[present] == live[present]).all())


class _WarpBarrier:
    """The threads that wait at a bar.warp.sync. Its members may arrive at different instructions."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.arrived = np.zeros(batch.size, bool)
        self.members = np.zeros(batch.size, np.uint32)
        batch.scheduler.on_stall.append(self.update)  # the threads that it lacks may have exited

    def arrive(self, threads: Threads, members: Array) -> None:
        self.arrived = self.arrived | threads.mask
        np.copyto(self.members, members, where=threads.mask)
        self.batch.scheduler.wait(self.batch.pc, threads.mask)
        self.update()

    def update(self) -> None:
        """Wake the threads whose members are all here."""
        scheduler = self.batch.scheduler
        passing = scheduler.with_all_members(self.arrived, self.members)
        self.arrived = self.arrived & ~passing
        for threads in scheduler.wake(passing).values():
            self.batch.observer.on_warp_barrier(threads, self.members)


@form("bar.warp.sync", flow=True)
def warp_barrier(ins: Decoder) -> Step:
    [member_mask] = ins.operands(1)
    read_members = ins.source(member_mask, "u32")
    ins.op.barrier_members = read_members

    def step(batch: Batch, threads: Threads) -> None:
        members = read_members(batch.registers)
        batch.observer.on_member_masks(batch.pc, threads, members)
        if threads.everyone:
            batch.observer.on_warp_barrier(threads, members)
            batch.scheduler.resume(batch.pc + 1, threads.mask)
        else:
            batch.state(_WarpBarrier).arrive(threads, members)

    return step
