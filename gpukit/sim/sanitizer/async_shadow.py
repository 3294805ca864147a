"""The shadow memory of one shared variable for the async proxy: bulk copies and wgmma.

It finds their races with each other and with ordinary accesses, which use the generic proxy. They move whole
chunks of 16 bytes, so each chunk remembers the operations that last wrote and read it. The variable's own `Shadow`
is asked only about chunks that ordinary instructions have touched since.
"""

import numpy as np

from gpukit.dtypes import Array
from gpukit.findings import Severity
from gpukit.sim.engine.regions import Access
from gpukit.sim.engine.threads import WARPGROUP
from gpukit.sim.sanitizer.async_operations import AsyncOperations
from gpukit.sim.sanitizer.clocks import IN_FLIGHT, ORDERED
from gpukit.sim.sanitizer.shadow import ONLY_BY_WARP, Shadow
from gpukit.targets import VECTOR_BYTES, WARP

# The writer of a chunk is an operation's number, 0 for none, or one of these.
_ORDINARY_STORE = -1
_ORDINARY_COPY = -2  # compilers put no proxy fence after a cp.async, so it needs none here
_NEEDS_NO_FENCE = 1  # in place of the stamp of a cp.async
BULK_READER = -1  # the row of `readers` that is for bulk copies


class AsyncShadow:
    """It lasts for one batch. In each method, `chunks` has a row for each of `threads`."""

    def __init__(self, shadow: Shadow, operations: AsyncOperations) -> None:
        self.shadow = shadow
        self.operations = operations
        self.region = shadow.region
        self.clocks = shadow.clocks
        self.log = shadow.log
        count = len(self.region.data) // VECTOR_BYTES
        warpgroups = self.clocks.geometry.padded_threads // WARPGROUP
        self.writers = np.zeros(count, np.int32)
        self.readers = np.zeros((warpgroups + 1, count), np.int32)  # each warpgroup's last wgmma, and the last copy
        self.ordinary_accesses = np.zeros(count, np.int64)  # the stamp of the last, since a bulk copy wrote it

    def ordinary(self, access: Access, stamps: Array, action: str, in_flight: bool = False) -> None:
        """Check and record an access through the generic proxy."""
        chunks = (access.offsets // VECTOR_BYTES)[:, None]
        self._check_complete(access.pc, self.writers[chunks], chunks, access.threads, action)
        self.ordinary_accesses[chunks[:, 0]] = _NEEDS_NO_FENCE if in_flight else stamps
        if action != "read":
            self._check_readers(access.pc, chunks, access.threads, action)
            self.writers[chunks] = _ORDINARY_COPY if in_flight else _ORDINARY_STORE

    def read(
        self, pc: int, operations: Array, chunks: Array, threads: Array, reader: Array | int, warps: int = 1
    ) -> None:
        """Check and record asynchronous reads. Each row is read by `warps` warps, from its thread's warp on.
        `reader` is each warpgroup's number in its block, or BULK_READER."""
        writers = self.writers[chunks]
        first_lanes = threads[:, None] + WARP * np.arange(warps)
        self._check_complete(pc, writers, chunks, first_lanes, "read")
        if writers.min() <= 0:
            ordinary = writers <= 0
            access = self._as_access(pc, chunks, threads, ordinary)
            self._check_ordinary_writes(access, writers[ordinary] == _ORDINARY_STORE, warps)
        row_starts = np.reshape(reader, (-1, 1)) % len(self.readers) * len(self.writers)
        self.readers.ravel()[row_starts + chunks] = operations[:, None]

    def write(self, pc: int, operations: Array, chunks: Array, threads: Array) -> None:
        """Check and record the writes of bulk copies."""
        writers = self.writers[chunks]
        self._check_complete(pc, writers, chunks, threads, "write")
        self._check_readers(pc, chunks, threads, "write")
        ordinary = (writers <= 0) | (self.ordinary_accesses[chunks] != 0)
        if ordinary.any():
            access = self._as_access(pc, chunks, threads, ordinary)
            self.shadow.bulk_write(access, self.clocks.stamps(pc, access.threads))
            self._check_refill(access, self.ordinary_accesses[chunks[ordinary]])
            self.ordinary_accesses[chunks] = 0
        self.writers[chunks] = operations[:, None]
        winners = self.writers[chunks]  # several threads of this instruction may share a chunk
        self._check_complete(pc, np.where(winners == operations[:, None], 0, winners), chunks, threads, "write")

    def _as_access(self, pc: int, chunks: Array, threads: Array, chosen: Array) -> Access:
        """The chosen chunks in the form that a `Shadow` takes."""
        offsets = chunks[chosen] * VECTOR_BYTES
        thread_of_chunk = np.broadcast_to(threads[:, None], chunks.shape)[chosen]
        return Access(pc, self.region, VECTOR_BYTES, thread_of_chunk, offsets, 0, self.region.size, slice(None))

    def _check_ordinary_writes(self, access: Access, needs_fence: Array, warps: int) -> None:
        """Check, for each reading warp in turn, chunks that no bulk copy wrote last."""
        for _ in range(warps):
            written = self.shadow.check_last_writes(access, self.clocks.stamps(access.pc, access.threads), "read")
            if needs_fence.any():
                self._check_proxy_fence(access, np.where(needs_fence[:, None], written, 0))
            elif written.max() <= self.shadow.floor:
                return
            access.threads = access.threads + WARP

    def _check_proxy_fence(self, access: Access, written: Array) -> None:
        rows, stamps = self._unfenced(access, written)
        if len(rows):
            by_warp = self.clocks.has_proxy_fence(stamps, access.threads[rows], by_warp=True)
            message = "asynchronous read of shared memory with no fence.proxy.async after the ordinary write"
            self._report_unfenced(access, rows[~by_warp], stamps[~by_warp], ("write", "read"), message, "error")
            message = f"ordinary write and fence.proxy.async before an asynchronous read, {ONLY_BY_WARP}"
            self._report_unfenced(access, rows[by_warp], stamps[by_warp], ("write", "read"), message, "warning")

    def _check_refill(self, access: Access, earlier: Array) -> None:
        """Many kernels go without this fence, and nearly always get away with it."""
        rows, stamps = self._unfenced(access, earlier[:, None])
        message = "a bulk copy overwrites shared memory with no fence.proxy.async after an ordinary access to it"
        self._report_unfenced(access, rows, stamps, ("access", "write"), message, "warning")

    def _unfenced(self, access: Access, earlier: Array) -> tuple[Array, Array]:
        """The ordinary accesses in `earlier` that no proxy fence follows: their rows, and their stamps."""
        clocks = self.clocks
        is_ordinary = (earlier > clocks.ordered_stamp) & (earlier < IN_FLIGHT)
        unfenced = is_ordinary & ~clocks.has_proxy_fence(earlier, access.threads[:, None])
        rows, _ = unfenced.nonzero()
        stamps = earlier[unfenced]
        if not len(rows):
            return rows, stamps
        # Those that are not ordered at all have been reported already.
        ordered = clocks.distance(stamps, access.threads[rows], by_warp=True) == ORDERED
        return rows[ordered], stamps[ordered]

    def _report_unfenced(
        self, access: Access, rows: Array, stamps: Array, actions: tuple[str, str], message: str, severity: Severity
    ) -> None:
        if len(rows):
            row = int(rows[0])
            earlier = self.clocks.witness(actions[0], int(stamps[0]))
            witnesses = earlier, self.log.witness(actions[1], access.threads[row], access.pc)
            offset = access.offset_of(row)
            self.log.add("race", message, witnesses, len(rows), self.region.name, offset, severity=severity)

    def _check_readers(self, pc: int, chunks: Array, threads: Array, action: str) -> None:
        for readers in self.readers:
            self._check_complete(pc, readers[chunks], chunks, threads, action)

    def _check_complete(self, pc: int, earlier: Array, chunks: Array, threads: Array, action: str) -> None:
        """Report the operations in `earlier`, one for each chunk, that may still be in flight.
        `threads` may have several for each row."""
        if earlier.max() <= 0:
            return
        starts_run = earlier > 0
        starts_run[:, 1:] &= earlier[:, 1:] != earlier[:, :-1]
        rows, columns = np.divmod(np.flatnonzero(starts_run), earlier.shape[1])
        if len(rows) > 2 * len(earlier):  # the steps along k interleave in a tile, so runs are short
            kept = _without_most_repeats(earlier[rows, columns], rows)
            rows = rows[kept]
            columns = columns[kept]
        threads_per_row = threads.size // len(threads)
        operations = earlier[rows, columns].repeat(threads_per_row)
        threads = threads[rows].ravel()
        late = np.flatnonzero(~self.operations.happen_before(operations, threads))
        if not len(late):
            return

        by_warp = self.operations.happen_before(operations[late], threads[late], by_warp=True)
        severity: Severity = "warning" if by_warp.all() else "error"
        first = int(late[np.argmin(by_warp)])
        operation = int(operations[first])
        witness = self.operations.witness(operation)
        doing = "writing" if witness.action == "write" else "reading"
        message = f"{action} of shared memory that {self.operations.name(operation)} may still be {doing}"
        if severity == "warning":
            message += f"; they are {ONLY_BY_WARP}"
        chunk = int(chunks[rows[first // threads_per_row], columns[first // threads_per_row]])
        witnesses = witness, self.log.witness(action, threads[first], pc)
        offset = chunk * VECTOR_BYTES % self.region.pitch
        self.log.add("race", message, witnesses, len(late), self.region.name, offset, severity=severity)


def _without_most_repeats(operations: Array, rows: Array) -> Array:
    """A mask that keeps every distinct (operation, row) pair, and few of the repeats. A sort would cost far more."""
    places = np.arange(len(rows))
    last_place = np.empty(int(operations.max()) + 1, np.intp)
    last_place[operations] = places
    kept: Array = (last_place[operations] == places) | (rows[last_place[operations]] != rows)
    return kept
