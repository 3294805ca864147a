"""The Tensor Memory Accelerator: bulk copies in flight.

A copy to shared memory completes on an mbarrier. One to global memory, or a reduction, does so in a bulk async-group.
Each array here has a row for each copy, and `threads` gives the thread that issued it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.batch import Batch
from gpukit.sim.engine.events import Direction
from gpukit.sim.engine.records import GlobalChunks, MbarrierCopies, SharedChunks
from gpukit.sim.engine.regions import ITEMS, Access
from gpukit.sim.engine.threads import Threads
from gpukit.sim.units.mbarrier import MbarrierObject, Mbarriers
from gpukit.targets import VECTOR_BYTES

# Combines 16-byte chunks into the target's, in place of overwriting them.
Reduction = Callable[[Access, Array], None]


class _Items(NamedTuple):
    """Some of the bytes that copies move, as items of one size."""

    size: int
    positions: Array | slice  # of each item in the data of all the copies
    rows: Array  # the copy that each belongs to
    addresses: Array


def _items_inside(chunks: GlobalChunks) -> Iterator[_Items]:
    """The bytes inside the tensor: first the whole chunks, then the elements of those that its edge cuts."""
    count, width = chunks.addresses.shape
    addresses = chunks.addresses.ravel()
    inside = chunks.inside.ravel()
    if inside.min() == VECTOR_BYTES:
        yield _Items(VECTOR_BYTES, slice(None), np.arange(count).repeat(width), addresses)
        return
    whole = np.flatnonzero(inside == VECTOR_BYTES)
    if len(whole):
        yield _Items(VECTOR_BYTES, whole, whole // width, addresses[whole])
    cut = np.flatnonzero(inside % VECTOR_BYTES)
    if len(cut):
        size = chunks.element_bytes
        which, element = np.nonzero(np.arange(0, VECTOR_BYTES, size) < inside[cut, None])
        chunk = cut[which]
        positions = chunk * (VECTOR_BYTES // size) + element
        yield _Items(size, positions, chunk // width, addresses[chunk] + element * size)


def _request(batch: Batch, direction: Direction, chunks: GlobalChunks) -> None:
    """Copies that lie wholly outside their tensor ask nothing of global memory."""
    touched = chunks.inside.ravel() > 0
    first = touched.argmax()
    if touched[first]:
        region = batch.memory.spaces["global"].nearest(int(chunks.addresses.flat[first]))
        assert region
        batch.observer.on_bulk_request(batch.pc, region, direction, chunks)


def read_global(batch: Batch, source: GlobalChunks, threads: Array) -> Array:
    """The data as [copy, chunk], with zeros outside the tensor."""
    data = np.zeros(source.addresses.size, ITEMS[VECTOR_BYTES])
    for size, positions, rows, addresses in _items_inside(source):
        values, _ = batch.memory.read_copy_source(batch.pc, addresses, size, threads[rows])
        data.view(ITEMS[size])[positions] = values
    _request(batch, "load", source)
    return data.reshape(source.addresses.shape)


def start_shared_read(batch: Batch, source: SharedChunks, threads: Array, used: Array | None = None) -> Array:
    """Returns the numbers of the operations. Chunks that are not `used` go nowhere."""
    operations = batch.new_operations(len(threads))
    batch.observer.on_bulk_read_start(batch.pc, operations, threads, source, used)
    return operations


def start_shared_write(
    batch: Batch,
    target: SharedChunks,
    mbarrier: MbarrierObject,
    threads: Array,
    data_of: Callable[[Array], Array],
    source_operations: Array | None = None,
) -> None:
    """`data_of(rows)` is called when those rows complete. Their `source_operations` complete with them."""
    size = len(target.chunks) * VECTOR_BYTES
    start = int(target.chunks.min()) * VECTOR_BYTES
    mbarrier.check_use(threads, target.blocks)
    batch.state(Mbarriers).check_not_overwritten(target.region, start, size, threads, target.blocks)

    def write(rows: Array) -> None:
        target.region.items(VECTOR_BYTES)[target.index[rows]] = data_of(rows)

    operations = batch.new_operations(len(threads))
    in_flight = np.ones(len(threads), bool)
    copies = MbarrierCopies(batch.pc, threads, target.blocks, size, operations, source_operations, in_flight)
    mbarrier.copies[copies] = write
    batch.observer.on_bulk_write_start(mbarrier, copies, target)


class _GlobalWrite(NamedTuple):
    """One part of what a bulk store writes. Each array has an entry for each item."""

    target: Access
    rows: Array
    positions: Array


@dataclass
class _BulkStore:
    """One instruction's copies to global memory."""

    source: SharedChunks
    threads: Array
    groups: Array  # its bulk async-group: how many the thread had committed before
    operations: Array
    writes: list[_GlobalWrite]
    data: Array  # [copy, chunk], once it has been read
    reduction: Reduction | None
    is_read: Array = field(init=False)
    is_written: Array = field(init=False)

    def __post_init__(self) -> None:
        self.is_read = np.zeros(len(self.threads), bool)
        self.is_written = np.zeros(len(self.threads), bool)


class BulkStores:
    """The copies and reductions to global memory of a batch.

    Each reads shared memory at the first wait that covers it. It writes at a wait without `.read`, or at the end.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.unread: list[_BulkStore] = []
        self.unwritten: list[_BulkStore] = []
        self.committed = np.zeros(batch.size, np.int64)  # groups, by thread
        batch.at_end.append(self._complete_all)

    def start(self, source: SharedChunks, target: GlobalChunks, threads: Array, reduction: Reduction | None) -> None:
        batch = self.batch
        is_atomic = reduction is not None
        action = "atomic" if is_atomic else "write"
        on_start = batch.observer.on_bulk_reduction_start if is_atomic else batch.observer.on_bulk_store_start
        operations = start_shared_read(batch, source, threads, used=target.inside > 0)
        writes = []
        for size, positions, rows, addresses in _items_inside(target):
            if isinstance(positions, slice):
                positions = np.arange(len(rows))
            for access in batch.memory.locate(batch.pc, "global", addresses, size, threads[rows], action, is_atomic):
                on_start(access)
                writes.append(_GlobalWrite(access, rows[access.positions], positions[access.positions]))
        _request(batch, "atomic" if is_atomic else "store", target)
        data = np.empty(target.addresses.shape, ITEMS[VECTOR_BYTES])
        store = _BulkStore(source, threads, self.committed[threads], operations, writes, data, reduction)
        self.unread.append(store)
        self.unwritten.append(store)

    def commit(self, threads: Threads) -> None:
        self.committed += threads.mask

    def wait(self, threads: Threads, pending_groups: int, only_reads: bool) -> None:
        complete_groups = np.where(threads.mask, self.committed - pending_groups, 0)
        for store in self.unread:
            rows = ~store.is_read & (store.groups < complete_groups[store.threads])
            if rows.any():
                self._read(store, rows)
                self.batch.observer.on_bulk_read_complete(store.operations[rows], store.threads[rows])
        self.unread = [store for store in self.unread if not store.is_read.all()]
        if not only_reads:
            for store in self.unwritten:
                self._write(store, ~store.is_written & (store.groups < complete_groups[store.threads]))
            self.unwritten = [store for store in self.unwritten if not store.is_written.all()]

    def _read(self, store: _BulkStore, rows: Array) -> None:
        store.data[rows] = store.source.region.items(VECTOR_BYTES)[store.source.index[rows]]
        store.is_read |= rows

    def _write(self, store: _BulkStore, rows: Array) -> None:
        for write in store.writes:
            chosen = rows[write.rows]
            if chosen.any():
                values = store.data.ravel().view(ITEMS[write.target.size])[write.positions[chosen]]
                self._complete(write.target.part(chosen), values, store.reduction)
        store.is_written |= rows

    def _complete(self, target: Access, values: Array, reduction: Reduction | None) -> None:
        if reduction is None:
            self.batch.memory.complete_write(target, values)
            return
        reduction(target, values)
        self.batch.memory.changes += 1
        self.batch.observer.on_bulk_reduction_complete(target)

    def _complete_all(self) -> None:
        for store in self.unwritten:
            self._read(store, ~store.is_read)
            self._write(store, ~store.is_written)
