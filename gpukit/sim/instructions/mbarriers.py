"""Mbarriers

Arrival counts, transaction counts and phases, within one block. `cp.async.mbarrier.arrive` lands its
thread's copies at once.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gpukit.dtypes import Array
from gpukit.ptx import ir
from gpukit.sim.decode import Decoder, Step, form
from gpukit.sim.instructions.async_copy import land_all
from gpukit.sim.regions import Region
from gpukit.sim.threads import Threads

if TYPE_CHECKING:
    from gpukit.sim.batch import Batch

_WHERE = "shared shared::cta cta cluster relaxed"
# A failed try_wait sleeps, so that no spin starves a producer. Only when nothing else can run does it
# return false, for the sake of loops that give up; this many such returns in a row is a deadlock.
_PATIENCE = 200


class _Mbarrier:
    """The object at one shared address, in every block of the batch."""

    def __init__(self, batch: "Batch") -> None:
        self.batch = batch
        self.valid = np.zeros(batch.blocks, bool)
        self.expected, self.pending, self.bytes, self.phase = np.zeros((4, batch.blocks), np.int64)
        self.gathered, self.released = np.zeros((2, batch.blocks, batch.geometry.warps + 1), np.int64)

    def total(self, threads: Threads, values: Array) -> Array:
        blocks = threads.index // self.batch.geometry.padded
        return np.bincount(blocks, threads.pick(values), self.batch.blocks).astype(np.int64)

    def release(self, threads: Threads) -> None:
        np.maximum(self.gathered, self.batch.clocks.release(self.batch.warps_of(threads)), out=self.gathered)

    def advance(self) -> None:
        """Threads that arrive in one step may complete several phases."""
        if (done := self.valid & (self.pending <= 0) & (self.bytes == 0) & (self.expected > 0)).any():
            phases = done * (1 + -self.pending // np.maximum(self.expected, 1))
            self.phase += phases
            self.pending += phases * self.expected
            self.released[done] = self.gathered[done]
            self.batch.state(_Mbarriers).wake()


class _Mbarriers:
    def __init__(self, batch: "Batch") -> None:
        self.batch = batch
        self.objects: dict[tuple[Region, int], _Mbarrier] = {}
        self.sleepers = np.zeros(batch.size, bool)
        self.impatient = np.zeros(batch.size, bool)
        self.stalls = 0
        batch.scheduler.on_stall.append(self.give_up)

    def at(
        self, space: str, addresses: Array, threads: Threads, fresh: bool = False
    ) -> Iterator[tuple[_Mbarrier, Threads]]:
        batch = self.batch
        for address in np.unique(threads.pick(addresses)):
            users = threads.where(addresses == address)
            [access] = batch.memory.locate(batch, space, np.array([address]), 8, users.index[:1], "write")
            key = access.region, access.low
            mbarrier = self.objects.get(key) or self.objects.setdefault(key, _Mbarrier(batch))
            if not fresh and (early := users.where(~mbarrier.valid.repeat(batch.geometry.padded))).count:
                batch.fault("uninitialized", "use of an mbarrier that has not been initialised", "wait", early.index)
            yield mbarrier, users

    def wake(self) -> None:
        self.stalls = 0
        self._retry()

    def give_up(self) -> None:
        if self.sleepers.any() and self.stalls < _PATIENCE:
            self.stalls += not self.batch.scheduler.yielded
            self.impatient |= self.sleepers
            self._retry()

    def _retry(self) -> None:
        scheduler = self.batch.scheduler
        for _, threads in scheduler.wake(scheduler.waiting, self.sleepers, advance=0):
            self.sleepers = self.sleepers & ~threads.mask


@form("mbarrier.init mbarrier.inval", "b64", "shared shared::cta")
def initialize(ins: Decoder) -> Step:
    starts = ins.name == "mbarrier.init"
    place, *count = ins.operands(1 + starts)
    (space, address), read_count = (
        ins.address(place, ins.space()),
        ins.source(count[0] if starts else 0, "u32"),
    )

    def step(batch: "Batch", threads: Threads) -> None:
        for mbarrier, users in batch.state(_Mbarriers).at(space, address(batch.registers), threads, fresh=True):
            blocks = users.index // batch.geometry.padded
            mbarrier.expected[blocks] = mbarrier.pending[blocks] = users.pick(read_count(batch.registers))
            mbarrier.valid[blocks], mbarrier.bytes[blocks], mbarrier.phase[blocks] = starts, 0, 0

    return step


@form("mbarrier.arrive mbarrier.arrive_drop", "b64", f"{_WHERE} release expect_tx noComplete")
def arrive(ins: Decoder) -> Step:
    target, place, *amount = ins.operands(2 + ins.has("expect_tx"), 3)
    space, address = ins.address(place, ins.space())
    arrivals: ir.Operand = amount[0] if amount and not ins.has("expect_tx") else 1
    read_arrivals, read_bytes = (
        ins.source(arrivals, "u32"),
        ins.source(amount[0] if ins.has("expect_tx") else 0, "u32"),
    )
    write = ins.dest(target, "b64")
    ins.syncs_part_of_block = True

    def step(batch: "Batch", threads: Threads) -> None:
        for mbarrier, users in batch.state(_Mbarriers).at(space, address(batch.registers), threads):
            count, phase = mbarrier.total(users, read_arrivals(batch.registers)), mbarrier.phase.copy()
            mbarrier.bytes += mbarrier.total(users, read_bytes(batch.registers))
            mbarrier.pending -= count
            mbarrier.expected -= count * ins.name.endswith("drop")
            if not ins.has("relaxed"):
                mbarrier.release(users)
            mbarrier.advance()
            write(batch.registers, phase.repeat(batch.geometry.padded), users)

    return step


@form("cp.async.mbarrier.arrive", "b64", "noinc shared shared::cta")
def arrive_after_copies(ins: Decoder) -> Step:
    space, address = ins.address(ins.operands(1)[0], ins.space())
    read_arrivals = ins.source(int(ins.has("noinc")), "u32")  # otherwise it adds an arrival, then makes it
    ins.syncs_part_of_block = True

    def step(batch: "Batch", threads: Threads) -> None:
        land_all(batch, threads)
        for mbarrier, users in batch.state(_Mbarriers).at(space, address(batch.registers), threads):
            mbarrier.pending -= mbarrier.total(users, read_arrivals(batch.registers))
            mbarrier.release(users)
            mbarrier.advance()

    return step


@form("mbarrier.expect_tx mbarrier.complete_tx", "b64", _WHERE)
def transact(ins: Decoder) -> Step:
    place, amount = ins.operands(2)
    (space, address), read_bytes = ins.address(place, ins.space()), ins.source(amount, "u32")
    sign = 1 if ins.name == "mbarrier.expect_tx" else -1

    def step(batch: "Batch", threads: Threads) -> None:
        for mbarrier, users in batch.state(_Mbarriers).at(space, address(batch.registers), threads):
            mbarrier.bytes += sign * mbarrier.total(users, read_bytes(batch.registers))
            mbarrier.advance()

    return step


@form("mbarrier.try_wait mbarrier.test_wait", "b64", f"{_WHERE} acquire parity", flow=True)
def wait(ins: Decoder) -> Step:
    target, place, phase = ins.operands(3, 4)[:3]
    space, address = ins.address(place, ins.space())
    read_phase, write = ins.source(phase, "u32" if ins.has("parity") else "u64"), ins.dest(target, "pred")

    def step(batch: "Batch", threads: Threads) -> None:
        state, scheduler = batch.state(_Mbarriers), batch.scheduler
        parity = read_phase(batch.registers).astype(np.int64) & 1
        for mbarrier, users in state.at(space, address(batch.registers), threads):
            complete = (mbarrier.phase & 1).repeat(batch.geometry.padded) != parity
            if not ins.has("relaxed"):
                batch.clocks.acquire(batch.warps_of(users.where(complete)), mbarrier.released)
            going = users.where(complete | state.impatient)
            if going.count:
                write(batch.registers, complete, going)
                scheduler.resume(batch.pc + 1, going.mask)
                scheduler.polled |= bool(going.where(~complete).count)
            if going is not users:
                state.sleepers = state.sleepers | users.mask & ~going.mask
                scheduler.wait(users.mask & ~going.mask)
            state.impatient &= ~users.mask

    return step
