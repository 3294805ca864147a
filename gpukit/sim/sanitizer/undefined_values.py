"""Follows unwritten values through registers and memory, and reports them where they are used.

Like Valgrind's Memcheck, it keeps a mask of the undefined bits of each value. A use is an address, a branch or guard,
an atomic or asynchronous operation, or a store to global memory. A struct's padding may be stored there too.
All of this costs next to nothing until something undefined has been read.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog
from gpukit.sim.engine.program import Op, Program
from gpukit.sim.engine.records import RegisterView
from gpukit.sim.engine.regions import ITEMS, Access, Region
from gpukit.sim.engine.symbols import Register
from gpukit.sim.engine.threads import Threads
from gpukit.sim.sanitizer.propagation import Propagation, all_bits, is_byte_vector, padding_flags, rule_of, spread
from gpukit.sim.sanitizer.undefined_memory import (
    IN_A_GUARD,
    NEEDS_FIELD,
    NOT_PADDING,
    Origins,
    Source,
    UndefinedBytes,
    bytes_of,
    either,
)
from gpukit.sim.sanitizer.unwritten_registers import unwritten_registers
from gpukit.targets import WARP

_UNWRITTEN_REGISTER = "read of a register that nothing has written"


class Unwritten(NamedTuple):
    """The part of an access that nothing has written."""

    threads: Array  # a mask of those that may have some
    at: Callable[[Array], Array]  # says which of some places in the region's data are unwritten


class _Undefined(NamedTuple):
    """The undefined part of a register, or of the items that an instruction moves. Each has a row for each thread."""

    bits: Array
    origins: Array


class UndefinedValues(Observer):
    def __init__(self, program: Program, log: FindingLog) -> None:
        self.program = program
        self.log = log
        self.origins = Origins(log)
        self.memory: dict[Region, UndefinedBytes] = {}  # only where there may be any

    def on_batch_start(self, first_block: int, blocks: int) -> None:
        self.size = blocks * self.log.geometry.padded_threads
        self.registers: dict[int, _Undefined] = {}  # by slot, and only where there are any
        self.memory = {region: table for region, table in self.memory.items() if region.space == "global"}
        self.loading: _Undefined | None = None  # by the instruction that is running
        self.storing: _Undefined | None = None
        if not self.memory:
            self.origins.clear()
        everyone = np.arange(self.size)
        for slot, pc in unwritten_registers(self.program).items():
            # Thrust compares the unset keys of a tile's tail, branches on that, and then drops what it found.
            origins = self.origins.add(Source(_UNWRITTEN_REGISTER, "error", pc, everyone, guard_severity="warning"))
            bits = all_bits(self.program.registers[slot].bits).repeat(self.size)
            self.registers[slot] = _Undefined(bits, origins | NEEDS_FIELD)

    def on_registers(self, view: RegisterView) -> None:
        self.view = view

    # Registers.

    def on_issue(self, pc: int, threads: Threads, active: Threads) -> None:
        self.active = active
        if self.registers:
            op = self.program.ops[pc]
            slots = self.registers.keys()
            if not (slots.isdisjoint(op.reads) and slots.isdisjoint(op.writes)):
                self._follow(pc, op, threads, active)

    def _follow(self, pc: int, op: Op, threads: Threads, active: Threads) -> None:
        reads = op.reads
        if op.guard:
            self._use(pc, reads[0], threads, IN_A_GUARD)
            reads = reads[1:]
        if active.count:
            if isinstance(op.base, Register):
                self._use(pc, op.base.slot, active, "is used in an address")
            self._execute(pc, op, [slot for slot in reads if slot in self.registers], active)
        for slot, _ in op.dead:
            self._clear(slot, threads)

    def _execute(self, pc: int, op: Op, slots: Sequence[int], active: Threads) -> None:
        rule = rule_of(op)
        if rule in (Propagation.USES, Propagation.LOADS):
            for slot in slots:
                self._use(pc, slot, active, f"is given to {op.instruction.opcode.partition('.')[0]}")
            slots = []
        inputs = {slot: self.registers[slot] for slot in slots}
        for slot in op.writes:
            self._clear(slot, active)
        if not inputs:
            return
        origins = functools.reduce(either, (each.origins for each in inputs.values())) * active.mask
        if not origins.any():
            return
        if rule is Propagation.STORES:
            cleared, filled = (self.view.run(pc, active, values).stored for values in self._extremes(inputs))
            assert cleared is not None and filled is not None
            bits = (cleared.view(np.uint8) ^ filled.view(np.uint8)).reshape(len(cleared), -1)
            self.storing = _Undefined(bits, _across_lanes(origins))
            return
        if rule.needs_trial:
            cleared_results, filled_results = (self.view.run(pc, active, values) for values in self._extremes(inputs))
            masks = list(map(_difference, cleared_results.written, filled_results.written))
            origins = _across_lanes(origins)
        else:
            masks = [functools.reduce(np.bitwise_or, (each.bits.astype(np.uint64) for each in inputs.values()))]
            masks *= len(op.writes)
        if rule is not Propagation.MOVES_BITS:
            origins = origins | NOT_PADDING
        for slot, bits in zip(op.writes, masks, strict=True):
            self._mark(slot, active, spread(rule, op, bits, self.program.registers[slot].bits), origins)

    def _extremes(self, inputs: Mapping[int, _Undefined]) -> list[dict[int, Array]]:
        """The registers with all their undefined bits clear, and with all set."""
        values = {slot: (self.view.registers[slot].view(each.bits.dtype), each.bits) for slot, each in inputs.items()}
        cleared = {slot: value & ~bits for slot, (value, bits) in values.items()}
        return [cleared, {slot: value | bits for slot, (value, bits) in values.items()}]

    def _mark(self, slot: int, threads: Threads, bits: Array, origins: Array) -> None:
        chosen = threads.mask & (bits != 0)
        if chosen.any():
            old = self.registers.get(slot, (np.zeros(1, bits.dtype), 0))
            self.registers[slot] = _Undefined(np.where(chosen, bits, old[0]), np.where(chosen, origins, old[1]))

    def _clear(self, slot: int, threads: Threads) -> None:
        if (old := self.registers.pop(slot, None)) and not threads.everyone:
            bits = old.bits * ~threads.mask
            if bits.any():
                self.registers[slot] = _Undefined(bits, old.origins * ~threads.mask)

    def _use(self, pc: int, slot: int, threads: Threads, use: str) -> None:
        """Report it once: from here on the value counts as defined."""
        if undefined := self.registers.get(slot):
            users = np.flatnonzero(threads.mask & (undefined.bits != 0))
            self.origins.report(undefined.origins[users], users, pc, use)
            self._clear(slot, threads)

    def give(self, source: Source, slot: int) -> None:
        """The instruction leaves a register wholly undefined in the source's threads."""
        origins = np.zeros(self.size, np.int64)
        origins[source.threads] = self.origins.add(source) | NOT_PADDING
        width = self.program.registers[slot].bits
        self._mark(
            slot, self.active, spread(Propagation.COMPUTES, self.program.ops[source.pc], origins, width), origins
        )

    # Memory. The shadows call `read` and `overwrite` before the events of the same access come here.

    def read(self, whole: Access, unwritten: Unwritten | None = None) -> None:
        """`unwritten` may be None if all of the access has been written."""
        table = self.memory.get(whole.region)
        if unwritten is None and (table is None or not table.has_any(whole)):
            return

        def bits_at(places: Array) -> Array:
            copied = table.bits.data[places] if table else np.zeros(places.shape, np.uint8)
            return copied | unwritten.at(places) * np.uint8(0xFF) if unwritten else copied

        access = whole.part(unwritten.threads) if unwritten and not table else whole
        bits = bits_at(bytes_of(access))
        chosen: Array = np.any(bits, axis=1)
        if not chosen.any():  # an earlier launch wrote it
            return
        access = access.part(chosen)
        bits = bits[chosen]
        origins = np.zeros(len(bits), np.int64)
        if table:
            places = bytes_of(access)
            origins = functools.reduce(either, (table.origins[places] * (table.bits.data[places] != 0)).T)
        if (is_new := origins == 0).any():
            new = access.part(is_new)
            what = f"read of {access.region.space} memory that nothing has written"
            origins[is_new] = self.origins.add(Source(what, "error", access.pc, new.threads, new))

        op = self.program.ops[access.pc]
        if rule_of(op) is not Propagation.LOADS:
            use = "" if is_new.all() else "is read by an atomic or asynchronous operation"
            self.origins.report(origins, access.threads, access.pc, use)
            return
        self._load(op, access, bits, origins | padding_flags(op, access, bits_at, len(bits) == len(whole.threads)))

    def _load(self, op: Op, access: Access, bits: Array, origins: Array) -> None:
        size = op.stores.size if op.stores else access.size  # a cp.async may read its source byte by byte
        if self.loading is None:
            self.loading = _Undefined(np.zeros((self.size, size), np.uint8), np.zeros(self.size, np.int64))
        columns = (access.region.base + bytes_of(access)) % size
        self.loading.bits[access.threads[:, None], columns] = bits
        self.loading.origins[access.threads] = origins

    def overwrite(self, access: Access) -> None:
        if table := self.memory.get(access.region):
            table.clear(access)

    def _table(self, region: Region) -> UndefinedBytes:
        if region not in self.memory:
            self.memory[region] = UndefinedBytes(region, 0xFF if region.space == "local" else 0)
        return self.memory[region]

    def on_load(self, accesses: Sequence[Access]) -> None:
        for access in accesses:
            if access.region.space == "local":  # it has no shadow
                self._table(access.region)
                self.read(access)
        if self.loading is None:
            return
        pc = accesses[0].pc
        op = self.program.ops[pc]
        items = self.loading.bits.view(ITEMS[accesses[0].size]).ravel()
        origins = self.loading.origins
        self.loading = None
        if len(op.writes) == 1 and self.program.registers[op.writes[0]].bits == 8 * items.itemsize == op.bits:
            masks = [items]
        else:  # the items are widened, or shared out among registers or lanes
            cleared, filled = (self.view.run(pc, self.active, {}, loaded) for loaded in (np.zeros_like(items), items))
            masks = list(map(_difference, cleared.written, filled.written))
            origins = _across_lanes(origins)
        for slot, bits in zip(op.writes, masks, strict=True):
            if self.program.registers[slot] not in op.dead:
                self._mark(slot, self.active, bits, origins)

    def on_store(self, accesses: Sequence[Access], values: Array) -> None:
        for access in accesses:
            if access.region.space == "local":
                self._table(access.region).clear(access)
            if self.storing:
                self._store(access, self.storing.bits[access.positions], self.storing.origins[access.threads])
        self.storing = None

    def on_cp_async_start(self, target: Access, values: Array) -> None:
        if self.loading:
            self._store(target, self.loading.bits[target.threads], self.loading.origins[target.threads])
            self.loading.origins[target.threads] = 0
            if not self.loading.origins.any():  # or else another variable takes the rest
                self.loading = None

    def _store(self, access: Access, bits: Array, origins: Array) -> None:
        kept: Array = np.any(bits, axis=1)
        if access.region.space == "global":
            is_result = origins & NOT_PADDING != 0
            if not is_byte_vector(self.program.ops[access.pc]):
                is_result |= (origins & NEEDS_FIELD != 0) & bits.all(axis=1)
            used = kept & is_result
            self.origins.report(origins[used], access.threads[used], access.pc, "is stored to global memory")
            kept &= ~used
        if kept.any():
            self._table(access.region).mark(access.part(kept), bits[kept], origins[kept])


def _difference(first: Array, second: Array) -> Array:
    raw = bool if first.dtype == bool else f"u{first.itemsize}"
    difference: Array = first.view(raw) ^ second.view(raw)
    return difference


def _across_lanes(origins: Array) -> Array:
    """A lane with no origin of its own may have its value from another lane of its warp."""
    by_warp = origins.reshape(-1, WARP)
    return np.where(by_warp != 0, by_warp, by_warp.max(axis=1, keepdims=True)).ravel()
