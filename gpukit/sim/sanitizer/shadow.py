"""The shadow memory of one region, which finds its races and its reads of unwritten memory.

Each cell remembers the stamp of its last write, and enough of its reads and atomics to stand for them all.
"""

from dataclasses import dataclass

import numpy as np

from gpukit.dtypes import Array
from gpukit.findings import Severity
from gpukit.sim.engine.regions import Access, Region
from gpukit.sim.sanitizer.clocks import (
    BLOCK_SCOPE,
    IN_FLIGHT,
    ORDERED,
    OTHER_BLOCK,
    SAME_BLOCK,
    SAME_WARP,
    STRONG,
    THREAD_MASK,
    VOLATILE,
    VectorClocks,
)
from gpukit.sim.sanitizer.flags import Flags
from gpukit.sim.sanitizer.history import AccessHistory, ShadowCells
from gpukit.sim.sanitizer.undefined_values import UndefinedValues, Unwritten
from gpukit.targets import VECTOR_BYTES, WARP

_RELATIONS = {SAME_WARP: "two lanes of one warp", SAME_BLOCK: "two warps of one block", OTHER_BLOCK: "two blocks"}
ONLY_BY_WARP = "ordered only if a warp stays converged: one lane synchronises for others, with no __syncwarp"
_NO_ACQUIRE = "ordered only by a flag that is read with no acquire or fence of that scope after it"
_SCOPE = "where one has only the scope of its block"
_VOLATILE = "ordered only if the warp stays converged: volatile does not take the place of __syncwarp"


@dataclass(frozen=True)
class _Pairs:
    """Accesses of one instruction, each with an earlier one that it may race with. Each array has a row for each."""

    access: Access
    positions: Array  # among the threads of the instruction
    later: Array  # stamps
    earlier: Array
    distance: Array

    def where(self, mask: Array) -> "_Pairs | None":
        columns = self.positions, self.later, self.earlier, self.distance
        return _Pairs(self.access.part(mask), *(column[mask] for column in columns)) if mask.any() else None


class Shadow:
    """In each method, `stamps` has a stamp for each thread of `access`."""

    def __init__(
        self,
        region: Region,
        clocks: VectorClocks,
        flags: Flags | None,
        undefined: UndefinedValues,
        narrowest_store: int,
        readers_per_cell: int,
        is_input: bool,
    ) -> None:
        """`narrowest_store` is the kernel's smallest write, in bytes, and so the smallest cell that is needed.

        Nothing writes an input, so its reads cannot race, and are not kept.
        """
        self.region = region
        self.clocks = clocks
        self.flags = flags
        self.undefined = undefined
        self.log = undefined.log
        self.narrowest_store = narrowest_store
        self.is_input = is_input
        self.is_shared = region.space == "shared"
        self.cells = ShadowCells(region)
        self.writes: Array | None = None  # by cell; made at first need
        self.histories = {action: AccessHistory(self.cells, clocks, readers_per_cell) for action in ("read", "atomic")}
        self.has_block_atomics = False
        self.reductions: Array | None = None  # for each 16 bytes: how many are in flight, and the latest one's stamp

    @property
    def floor(self) -> int:
        """Stamps up to this race with nothing."""
        return self.clocks.shared_floor if self.is_shared else 0

    @property
    def stale(self) -> int:
        """Writes with stamps up to this are gone: each batch has new shared memory."""
        return self.clocks.batch_floor if self.is_shared else 0

    def read_or_atomic(self, access: Access, stamps: Array, action: str) -> None:
        """Check and record either. Each races with writes and with the other, but not with its own kind."""
        self._split_cells_for(access.size)
        if self.writes is not None or self.region.defined is not True:
            self.check_last_writes(access, stamps, action)
        self._check_history(access, stamps, "atomic" if action == "read" else "read", action)
        self._check_reductions(access, stamps, action)
        if not self.is_input or self.writes is not None or action == "atomic":
            self.histories[action].add(access, stamps, self.floor)
        if action == "atomic" and not self.is_shared:
            self._check_scopes(access, stamps)

    def _check_scopes(self, access: Access, stamps: Array) -> None:
        """Two blocks' atomics race if either has the scope of a block. Those of this instruction count too."""
        has_block_scope = bool(stamps[0] & BLOCK_SCOPE)
        self.has_block_atomics |= has_block_scope
        if self.has_block_atomics:
            for earlier in self.histories["atomic"].earlier_stamps(access, self.floor):
                suspect = (earlier != 0) & (has_block_scope | (earlier & BLOCK_SCOPE != 0))
                if pairs := self._unordered(access, stamps, earlier, suspect):
                    self._report(pairs.where(pairs.distance == OTHER_BLOCK), "atomic", "atomic", _SCOPE, "warning")

    def last_writes(self, access: Access) -> Array:
        """The stamps of the last writes of its cells, with a row for each thread."""
        rows, index = self._write_rows(access)
        written: Array = rows.take(index, axis=0)
        return written

    def check_last_writes(self, access: Access, stamps: Array, action: str) -> Array:
        """Check a read against the last writes of its cells, and return their stamps."""
        written = self.last_writes(access)
        if self.region.defined is True or written.min() > self.stale:
            self.undefined.read(access)
        else:
            self.undefined.read(access, Unwritten(written.min(axis=1) <= self.stale, self._unwritten))
        self._check_order(access, stamps, written, "write", action)
        return written

    def write(self, access: Access, stamps: Array, values: Array, in_flight: bool = False) -> None:
        """Check and record a write, before the data changes. Unordered stores of one value are let through."""
        self._split_cells_for(access.size)
        rows, index = self._write_rows(access)
        written = rows.take(index, axis=0)
        if written.max() > self.floor:
            if not in_flight:
                same = self.region.items(access.size)[access.index] == values
                written = np.where(same[:, None] & (written < IN_FLIGHT), 0, written)
            self._check_order(access, stamps, written, "write", "write")
        for earlier in self.histories:
            self._check_history(access, stamps, earlier, "write")
        self._check_reductions(access, stamps, "write")
        self.undefined.overwrite(access)
        marks = stamps | IN_FLIGHT if in_flight else stamps
        rows[index] = marks[:, None]
        winners = rows[:, 0][index]
        if (winners != marks).any():  # several threads of this instruction share a cell
            # That is a race only where they write different values.
            winning_values = values[np.searchsorted(access.threads, winners & THREAD_MASK)]
            differs = values != winning_values
            self._check_order(access, stamps, np.where(differs, winners & ~IN_FLIGHT, 0)[:, None], "write", "write")

    def complete_write(self, access: Access, stamps: Array) -> None:
        """Record that a write is no longer in flight. It was checked when it started."""
        rows, index = self._write_rows(access)
        rows[index] = stamps[:, None]

    def start_reduction(self, access: Access, stamps: Array) -> None:
        """A bulk reduction is an atomic that may happen at any time until it completes. Many may be in flight."""
        self.read_or_atomic(access, stamps, "atomic")
        if self.reductions is None:
            self.reductions = np.zeros((2, self.cells.count * self.cells.size // VECTOR_BYTES), np.int64)
        counts, latest = self.reductions
        np.add.at(counts, self._vectors(access), 1)
        latest[self._vectors(access)] = stamps | IN_FLIGHT

    def complete_reduction(self, access: Access, stamps: Array) -> None:
        assert self.reductions is not None
        np.subtract.at(self.reductions[0], self._vectors(access), 1)
        self.histories["atomic"].add(access, stamps, self.floor)

    def _vectors(self, access: Access) -> Array:
        return np.asarray((access.offsets + self.cells.lead) // VECTOR_BYTES)

    def _check_reductions(self, access: Access, stamps: Array, action: str) -> None:
        if self.reductions is not None and not access.strong:
            counts, latest = self.reductions[:, self._vectors(access)]
            self._check_order(access, stamps, np.where(counts > 0, latest, 0)[:, None], "atomic", action)

    def bulk_write(self, access: Access, stamps: Array) -> None:
        """Check a bulk copy's write, and record only that the cells are defined. An `AsyncShadow` keeps its order."""
        rows, index = self._write_rows(access)
        self._check_order(access, stamps, rows.take(index, axis=0), "write", "write")
        for earlier in self.histories:
            self._check_history(access, stamps, earlier, "write")
        rows[index] = self.clocks.ordered_stamp
        self.undefined.overwrite(access)

    def defined_bytes(self) -> Array | bool:
        """Whether a later launch may read the region, or each of its bytes."""
        defined = self.region.defined
        if self.writes is not None and defined is not True:
            written = (self.writes != 0).repeat(self.cells.size)[self.cells.lead :][: self.region.size]
            defined = True if written.all() else written | defined
        if copies := self.undefined.memory.get(self.region):
            defined = (copies.bits.data != 0xFF) & defined
        return defined

    def _split_cells_for(self, size: int) -> None:
        """Cells split only when an access needs it: most kernels have narrow stores that they seldom run."""
        parts = self.cells.size // max(size, self.narrowest_store)
        if parts > 1:
            self.cells.split(parts)
            if self.writes is not None:
                self.writes = self.writes.repeat(parts)
            for history in self.histories.values():
                history.split_cells(parts)

    def _write_rows(self, access: Access) -> tuple[Array, Array]:
        if self.writes is None:
            self.writes = np.zeros(self.cells.count, np.int64)
        return self.cells.rows(self.writes, access)

    def _check_history(self, access: Access, stamps: Array, earlier_action: str, action: str) -> None:
        for earlier in self.histories[earlier_action].earlier_stamps(access, self.floor):
            self._check_order(access, stamps, earlier, earlier_action, action)

    def _unwritten(self, places: Array) -> Array:
        """Whether nothing has written each of these bytes."""
        assert self.writes is not None
        missing: Array = self.writes[(places + self.cells.lead) // self.cells.size] <= self.stale
        defined = self.region.defined
        return missing if isinstance(defined, bool) else missing & ~defined[places]

    def _check_order(self, access: Access, stamps: Array, earlier: Array, earlier_action: str, action: str) -> None:
        """Report the stamps in `earlier`, a row for each thread, that do not happen before `access`."""
        if earlier.max() <= self.floor:
            return
        suspect = earlier > self.floor
        if earlier.shape[1] > 1:  # one wide access leaves its stamp in several cells
            suspect[:, 1:] &= earlier[:, 1:] != earlier[:, :-1]
        # The usual earlier access is the thread's own, which needs no clock.
        from_other_thread = earlier & (IN_FLIGHT | THREAD_MASK) != access.threads[:, None]
        suspect &= from_other_thread | (earlier <= self.clocks.batch_floor)
        if access.strong:
            if stamps[0] & VOLATILE and earlier_action != action:  # lanes that pass data to each other
                in_warp = (earlier & THREAD_MASK) // WARP == access.threads[:, None] // WARP
                lanes = suspect & in_warp & (earlier & VOLATILE != 0) & (earlier > self.clocks.batch_floor)
                self._report(
                    self._unordered(access, stamps, earlier, lanes), earlier_action, action, _VOLATILE, "warning"
                )
            suspect &= earlier & STRONG == 0
        if pairs := self._unordered(access, stamps, earlier, suspect):
            self._judge(pairs, earlier_action, action)

    def _unordered(self, access: Access, stamps: Array, earlier: Array, suspect: Array) -> _Pairs | None:
        """Those of the `suspect` stamps that do not happen before their thread's access."""
        positions, _ = suspect.nonzero()
        if not len(positions):
            return None
        others = earlier[suspect]
        distance = self.clocks.distance(others, access.threads[positions])
        if not distance.any():
            return None
        pairs = _Pairs(access.part(positions), positions, stamps[positions], others, distance).where(distance > 0)
        return pairs.where(~self.flags.orders(pairs.earlier, pairs.access)) if pairs and self.flags else pairs

    def _judge(self, pairs: _Pairs, earlier_action: str, action: str) -> None:
        """A race is an error, unless the order that it lacks is one that today's GPUs give anyway."""
        by_warp = self.clocks.distance(pairs.earlier, pairs.access.threads, by_warp=True) == ORDERED
        by_read = np.zeros_like(by_warp)
        if self.flags:
            by_warp |= self.flags.orders(pairs.earlier, pairs.access, by_warp=True)
            by_read = self.flags.orders(pairs.earlier, pairs.access, by_warp=True, needs_acquire=False) & ~by_warp
        self._report(pairs.where(~by_warp & ~by_read), earlier_action, action, "with nothing ordering them", "error")
        self._report(pairs.where(by_warp), earlier_action, action, ONLY_BY_WARP, "warning")
        self._report(pairs.where(by_read), earlier_action, action, _NO_ACQUIRE, "warning")

    def _report(self, pairs: _Pairs | None, earlier_action: str, action: str, cause: str, severity: Severity) -> None:
        if pairs is None:
            return
        farthest = int(np.argmax(pairs.distance))
        other = int(pairs.earlier[farthest])
        space = self.region.space
        if other >= IN_FLIGHT:
            message = f"{action} of {space} memory while an asynchronous copy into it is in flight"
        else:
            relation = _RELATIONS[int(pairs.distance[farthest])]
            message = f"{earlier_action} and {action} of {space} memory by {relation}, {cause}"
        witnesses = self.clocks.witness(earlier_action, other), self.clocks.witness(action, int(pairs.later[farthest]))
        count = len(np.unique(pairs.positions))
        offset = pairs.access.offset_of(farthest)
        self.log.add("race", message, witnesses, count, self.region.name, offset, severity=severity)
