"""Loads and stores: finds the region of each address, checks bounds and alignment, and moves the data."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from gpukit.dtypes import Array
from gpukit.findings import Kind
from gpukit.sim.engine.distributed_shared import FIRST_MAPPED_ADDRESS, mapped_rank, without_rank
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.regions import (
    GENERIC_WINDOWS,
    GRID_WORKSPACE,
    ITEMS,
    RESERVED_SHARED,
    WINDOW_BYTES,
    Access,
    AddressSpace,
    Region,
)
from gpukit.sim.engine.symbols import PlacedVariable
from gpukit.sim.engine.threads import Geometry
from gpukit.sizes import round_up
from gpukit.targets import VECTOR_BYTES

StateSpaces = dict[str, AddressSpace]
_WINDOW_SPACES = {window // WINDOW_BYTES: space for space, window in GENERIC_WINDOWS.items()}
_NEAR_MISS_BYTES = 2**38  # an address further than this from every region is blamed on none


def allocate_spaces(
    program: Program,
    geometry: Geometry,
    batch_blocks: int,
    arguments: Sequence[bytes],
    buffers: Sequence[Region],
    lasting: dict[PlacedVariable, Region],
) -> StateSpaces:
    """Every state space of a launch. The .global and .const variables outlive it, in `lasting`."""
    spaces = {space: AddressSpace() for space in ("global", *GENERIC_WINDOWS)}
    spaces["global"].regions += buffers
    if geometry.cooperative:
        workspace = PlacedVariable("the grid barrier", "global", GRID_WORKSPACE, VECTOR_BYTES)
        spaces["global"].add(_new_region(workspace, VECTOR_BYTES, b"", 0))
    copies = {"shared": batch_blocks, "local": batch_blocks * geometry.padded_threads}
    for position, variable in enumerate(program.variables):
        region = lasting.get(variable)
        if region is None:
            initial = arguments[position] if position < len(arguments) else variable.initial
            size = geometry.dynamic_shared_bytes if variable.size is None else variable.size
            region = _new_region(variable, size, initial, copies.get(variable.space, 0))
            if variable.space == "global":  # one that a function declares
                lasting[variable] = region
        elif variable.space == "const":
            region = Region(variable.name, "const", variable.address, region.size, region.data, writable=False)
        elif spaces["global"].nearest(region.base) is region:  # it is among the buffers
            continue
        spaces[variable.space].add(region)
    return spaces


def _new_region(variable: PlacedVariable, size: int, initial: bytes, copies: int) -> Region:
    """`copies` is 0 for a variable that the whole grid shares."""
    pitch = round_up(size, VECTOR_BYTES) if copies else 0
    data = np.zeros(pitch * copies if copies else size, np.uint8)
    data[: len(initial)] = np.frombuffer(initial, np.uint8)
    writable = variable.space not in ("const", "param")
    defined = variable.space != "shared" or variable.name == RESERVED_SHARED
    return Region(variable.name, variable.space, variable.address, size, data, pitch, 0, writable, defined)


class _Attempt(NamedTuple):
    """An access whose addresses have not been checked yet."""

    pc: int
    action: str  # "read", "write" or "atomic"
    size: int  # bytes for each thread

    def __str__(self) -> str:
        return f"{self.action} of {self.size} bytes"


class Memory:
    """The memory of one launch. `threads` are numbers in the batch, and `addresses` has an entry for each."""

    def __init__(
        self, program: Program, geometry: Geometry, spaces: StateSpaces, log: FindingLog, observer: Observer
    ) -> None:
        self.program = program
        self.geometry = geometry
        self.spaces = spaces
        self.log = log
        self.observer = observer
        self.changes = 0  # rises whenever memory may have changed, which tells the watchdog of progress
        self.touched: set[Region] = set()  # by any access so far
        self._batch_blocks = 0
        self._shared_starts: dict[Region, Array] = {}  # for every thread of a batch of that size

    def start_batch(self, blocks: int, fill: int = 0xFF) -> None:
        """Shared and local memory start as NaN patterns, or as any other byte."""
        if blocks != self._batch_blocks:
            self._batch_blocks = blocks
            self._shared_starts = {}
        for region in (*self.spaces["shared"].regions, *self.spaces["local"].regions):
            region.data.fill(fill)

    def load(self, pc: int, space: str, addresses: Array, size: int, threads: Array, strong: bool = False) -> Array:
        """An item of `size` bytes for each of `threads`."""
        accesses = self.locate(pc, space, addresses, size, threads, "read", strong)
        self.observer.on_load(accesses)
        return _gather(accesses, len(threads))

    def store(self, pc: int, space: str, addresses: Array, values: Array, threads: Array, strong: bool = False) -> None:
        accesses = self.locate(pc, space, addresses, values.itemsize, threads, "write", strong)
        self.observer.on_store(accesses, values)
        for access in accesses:
            access.region.items(access.size)[access.index] = values[access.positions]

    def read_copy_source(self, pc: int, addresses: Array, size: int, threads: Array) -> tuple[Array, list[Access]]:
        """A load from global memory for an asynchronous copy. Returns the items, and where they came from."""
        accesses = self.locate(pc, "global", addresses, size, threads, "read")
        self.observer.on_copy_source_read(accesses)
        return _gather(accesses, len(threads)), accesses

    def complete_write(self, target: Access, values: Array) -> None:
        """Put the data of an asynchronous copy in place."""
        self.changes += 1
        target.region.items(target.size)[target.index] = values
        self.observer.on_write_complete(target)

    def locate(
        self, pc: int, space: str, addresses: Array, size: int, threads: Array, action: str, strong: bool = False
    ) -> list[Access]:
        """An instruction's access to each region that it touches. It faults if out of bounds or misaligned."""
        if action == "write":
            self.changes += 1
        attempt = _Attempt(pc, action, size)
        space, addresses, owners = self._resolve_ranks(attempt, space, addresses, threads)
        accesses = self._split_by_region(attempt, space, addresses, threads)
        for access in accesses:
            access.strong = strong
            region = access.region
            self.touched.add(region)
            if owners is not None and region.space == "shared":
                access.offsets = access.offsets + owners[access.positions] * region.pitch
            elif region.pitch:
                access.offsets = access.offsets + self._copy_starts(region, access.threads)
        return accesses

    def locate_shared(
        self, pc: int, space: str, address: int, size: int, align: int, threads: Array, action: str
    ) -> tuple[Region, int, Array]:
        """`locate`, for one shared address that all of `threads` give.

        Returns the variable, the offset in it, and for each thread the block whose copy it means.
        """
        if action == "write":
            self.changes += 1
        attempt = _Attempt(pc, action, size)
        window = GENERIC_WINDOWS["shared"] if space == "generic" else 0
        owners = None
        if address - window >= FIRST_MAPPED_ADDRESS:
            _, [address], owners = self._resolve_ranks(attempt, space, np.array([address]), threads)
        address = int(address) - window
        region = self.spaces["shared"].nearest(address)
        if region is None or not 0 <= address - region.base <= region.size - size:
            self._out_of_bounds(attempt, "shared", region, np.full(len(threads), address), threads)
        offset = address - region.base
        if address % align:
            message = f"{attempt} at an address that is no multiple of {align}"
            self._fault(attempt, "misaligned", message, region, offset, threads)
        return region, offset, threads // self.geometry.padded_threads if owners is None else owners

    def _copy_starts(self, region: Region, threads: Array) -> Array:
        """Where each thread's copy of a shared or local variable starts in the region's data."""
        if region.space == "local":
            return threads * region.pitch
        if region not in self._shared_starts:
            by_block = np.arange(self._batch_blocks) * region.pitch
            self._shared_starts[region] = by_block.repeat(self.geometry.padded_threads)
        starts = self._shared_starts[region]
        return starts if len(threads) == len(starts) else starts[threads]

    def _resolve_ranks(
        self, attempt: _Attempt, space: str, addresses: Array, threads: Array
    ) -> tuple[str, Array, Array | None]:
        """Undo `mapa`. Returns the space without its `::cluster`, the addresses as their owners know them, and the
        block that owns each. The last is None if no address was mapped."""
        plain_space = space.removesuffix("::cluster")
        if not self.program.maps_addresses or plain_space not in ("shared", "generic"):
            return plain_space, addresses, None
        ranks = mapped_rank(addresses, space)
        highest = ranks.max()
        if highest < 0:
            return plain_space, addresses, None

        pc, action, _ = attempt
        cluster_blocks = self.geometry.cluster_blocks
        if highest >= cluster_blocks:
            message = f"{action} of the shared memory of rank {highest}, in a cluster of {cluster_blocks}"
            culprits = threads[np.broadcast_to(ranks, len(threads)) == highest]
            self.log.fault(pc, "out-of-bounds", message, action, culprits)
        blocks = threads // self.geometry.padded_threads
        owners = np.where(ranks < 0, blocks, blocks - blocks % cluster_blocks + ranks)
        remote = owners != blocks
        if remote.any():
            if space == "shared":
                message = f"{action} of another block's shared memory by an instruction that reaches only its own"
                self.log.fault(pc, "out-of-bounds", message, action, threads[remote])
            self.observer.on_remote_access(pc, action, threads[remote], owners[remote])
        own_addresses = without_rank(addresses) + self.program.shared_window
        return plain_space, np.where(ranks < 0, addresses, own_addresses), owners

    def _split_by_region(self, attempt: _Attempt, space: str, addresses: Array, threads: Array) -> list[Access]:
        """Takes one region at a time, from the lowest address. The offsets are within one copy of each."""
        size = attempt.size
        accesses: list[Access] = []
        positions: Array | slice = slice(None)  # of the threads that are left
        while True:
            low = int(addresses.min())
            high = int(addresses.max()) + size
            actual_space = _WINDOW_SPACES.get(low // WINDOW_BYTES, "global") if space == "generic" else space
            window = GENERIC_WINDOWS.get(actual_space, 0) if space == "generic" else 0
            region = self.spaces[actual_space].nearest(low - window)
            if region is None or not 0 <= low - window - region.base <= region.size - size:
                self._out_of_bounds(attempt, actual_space, region, addresses - window, threads)
            start = window + region.base
            if high <= start + region.size:
                last = Access(
                    attempt.pc, region, size, threads, addresses - start, low - start, high - start, positions
                )
                self._check(attempt, last)
                return [*accesses, last]

            if isinstance(positions, slice):
                positions = np.arange(len(threads))
            inside = addresses <= start + region.size - size
            [part] = self._split_by_region(attempt, space, addresses[inside], threads[inside])
            part.positions = positions[inside]
            accesses.append(part)
            addresses = addresses[~inside]
            threads = threads[~inside]
            positions = positions[~inside]

    def _check(self, attempt: _Attempt, access: Access) -> None:
        """Fault if an access is misaligned, or writes what is read-only."""
        region = access.region
        size = access.size
        offsets = access.offsets
        expected = -region.base % size  # the low bits of an aligned offset
        if size > 1 and (
            np.bitwise_or.reduce(offsets) & (size - 1) != expected
            or (expected and np.bitwise_and.reduce(offsets) & (size - 1) != expected)
        ):
            wrong = offsets % size != expected
            message = f"{attempt} at an address that is no multiple of {size}"
            self._fault(attempt, "misaligned", message, region, offsets[wrong][0], access.threads[wrong])
        if attempt.action != "read" and not region.writable:
            message = f"{attempt.action} of a read-only operand"
            self._fault(attempt, "out-of-bounds", message, region, offsets[0], access.threads)

    def _out_of_bounds(
        self, attempt: _Attempt, space: str, nearest: Region | None, addresses: Array, threads: Array
    ) -> NoReturn:
        lowest = int(addresses.min())
        if nearest is None or abs(lowest - nearest.base) > nearest.size + _NEAR_MISS_BYTES:
            message = f"{attempt} at {space} address {lowest % 2**64:#x}, where there is no memory"
            self.log.fault(attempt.pc, "out-of-bounds", message, attempt.action, threads[addresses == lowest])
        offsets = addresses - nearest.base
        outside = (offsets < 0) | (offsets > nearest.size - attempt.size)
        message = f"{attempt} outside {nearest.size} bytes of {space} memory"
        if space == "shared" and nearest.size == 0:
            message = (
                f"{attempt.action} of dynamic shared memory, and the launch gives none; "
                "set 'shared:' to its bytes, which for Triton are the kernel's metadata.shared"
            )
        self._fault(attempt, "out-of-bounds", message, nearest, offsets[outside][0], threads[outside])

    def _fault(
        self, attempt: _Attempt, kind: Kind, message: str, region: Region, offset: int, threads: Array
    ) -> NoReturn:
        self.log.fault(attempt.pc, kind, message, attempt.action, threads, region.name, int(offset) - region.origin)


def _gather(accesses: Sequence[Access], count: int) -> Array:
    """The items that `count` threads read, in the order of the threads."""
    first = accesses[0]
    if len(accesses) == 1:
        loaded: Array = first.region.items(first.size).take(first.index)
        return loaded
    values = np.empty(count, ITEMS[first.size])
    for access in accesses:
        values[access.positions] = access.region.items(access.size)[access.index]
    return values
