"""What the tracer records in place of running an access or a barrier. Each probe is decoded like an instruction."""

from collections.abc import Callable, Iterator

import numpy as np

from gpukit.dtypes import Array
from gpukit.ptx import ir
from gpukit.sim.counters import first_occurrences, shared_traffic, sorted_by_lanes
from gpukit.sim.engine.batch import Batch
from gpukit.sim.engine.distributed_shared import BLOCK_WINDOW
from gpukit.sim.engine.regions import GENERIC_WINDOWS, WINDOW_BYTES
from gpukit.sim.engine.registers import Reader
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.async_copy import source_size
from gpukit.sim.instructions.decode import Decoder
from gpukit.sim.instructions.load_store import access_bytes
from gpukit.sim.tracing.slicing import MBARRIER_WAITS
from gpukit.sim.tracing.traces import MemoryRequest, SyncEvent, SyncKind
from gpukit.sim.units.tensor_map_encoding import decode
from gpukit.sizes import ceil_div
from gpukit.targets import BANK_BYTES, BANKS, SECTOR_BYTES, VECTOR_BYTES, WARP
from gpukit.tensor_maps import MAP_BYTES

Record = MemoryRequest | tuple[int, SyncEvent]  # an event comes with the number of its warp, in the first block
Probe = Callable[[Batch, Threads], Iterator[Record]]  # it is given the threads that the guard lets through

LINE_BYTES = BANKS * BANK_BYTES
# How L1 serves global memory, from the strided loads of RRZE-HPC/gpu-benches.
_TAGS_PER_CYCLE = 4
_L1_BANK_BYTES = 8
_PAST_L1 = ("cg", "cv", "volatile", "relaxed", "acquire")
_SPACES = {window // WINDOW_BYTES: space for space, window in GENERIC_WINDOWS.items()}


def _addresses(ins: Decoder) -> list[ir.Address]:
    return [operand for operand in ins.instruction.operands if isinstance(operand, ir.Address)]


def _buffer_at(batch: Batch, address: int) -> str:
    region = batch.memory.spaces["global"].nearest(address)
    return region.name if region else ""


def _shared_request(batch: Batch, threads: Array, addresses: Array, size: int) -> MemoryRequest:
    return MemoryRequest(batch.pc, shared_traffic(threads, addresses % BLOCK_WINDOW, size)["wavefronts"])


def _global_request(
    batch: Batch, threads: Array, addresses: Array, size: int, is_store: bool, in_l1: bool
) -> MemoryRequest:
    table = sorted_by_lanes(threads, addresses, WARP)
    lines = first_occurrences(table // LINE_BYTES).sum(axis=1)
    word_bytes = max(size, _L1_BANK_BYTES)
    banks = LINE_BYTES // word_bytes
    words = table // word_bytes
    numbered_banks = np.arange(len(table))[:, None] * banks + words % banks
    by_bank = np.bincount(numbered_banks[first_occurrences(words)], minlength=len(table) * banks)
    wavefronts = np.maximum(-(-lines // _TAGS_PER_CYCLE), by_bank.reshape(-1, banks).max(axis=1))
    sectors = int(first_occurrences(table // SECTOR_BYTES).sum())
    request = MemoryRequest(batch.pc, int(wavefronts.sum()), _buffer_at(batch, int(addresses[0])), is_store, sectors)
    if in_l1:
        blocks = threads // batch.geometry.padded_threads
        keys = np.sort(addresses // SECTOR_BYTES * batch.blocks + blocks)
        request.cached = keys[np.diff(keys, prepend=-1) != 0]
    return request


def _access(ins: Decoder) -> Probe | None:
    """A load, a store or an atomic."""
    space, read_address = ins.address(_addresses(ins)[0], ins.space())
    if space in ("param", "const", "local"):  # what these cost does not depend on their addresses
        return None
    size = access_bytes(ins)
    is_load = ins.name in ("ld", "ldu")
    in_l1 = is_load and not any(map(ins.has, _PAST_L1))

    def probe(batch: Batch, threads: Threads) -> Iterator[Record]:
        addresses = threads.pick(read_address(batch.registers))
        actual = _SPACES.get(int(addresses[0]) // WINDOW_BYTES, "global") if space == "generic" else space
        if actual == "global":
            yield _global_request(batch, threads.index, addresses, size, not is_load, in_l1)
        else:
            yield _shared_request(batch, threads.index, addresses, size)

    return probe


def _matrices(ins: Decoder) -> Probe:
    _, read_address = ins.address(_addresses(ins)[0], ins.space())
    rows = 8 * int(ins.choice(("x1", "x2", "x4"))[1:])

    def probe(batch: Batch, threads: Threads) -> Iterator[Record]:
        lanes = threads.index[threads.index % WARP < rows]
        yield _shared_request(batch, lanes, batch.full(read_address(batch.registers))[lanes], VECTOR_BYTES)

    return probe


def _cp_async(ins: Decoder) -> Probe:
    operands = ins.instruction.operands
    target, source, copy_size, *optional = operands[:-1] if ins.has("L2::cache_hint") else operands
    size = ins.constant(copy_size)
    _, read_target = ins.address(target, "shared")
    _, read_source = ins.address(source, "global")
    read_size = source_size(ins, optional, size)

    def probe(batch: Batch, threads: Threads) -> Iterator[Record]:
        registers = batch.registers
        writing = _shared_request(batch, threads.index, threads.pick(read_target(registers)), size)
        readers = threads.where(read_size(registers) > 0)
        if not readers.count:
            yield writing
            return
        addresses = readers.pick(read_source(registers))
        reading = _global_request(batch, readers.index, addresses, size, is_store=False, in_l1=not ins.has("cg"))
        reading.wavefronts = max(reading.wavefronts, writing.wavefronts)
        yield reading

    return probe


def _first_lanes(batch: Batch, threads: Threads) -> Iterator[tuple[int, int, int]]:
    """For each warp of the first block that has some of `threads`: its number, its first thread, and how many."""
    for warp, lanes in enumerate(threads.bits[: batch.geometry.warps].tolist()):
        if lanes:
            yield warp, warp * WARP + (lanes & -lanes).bit_length() - 1, lanes.bit_count()


def _of_thread(batch: Batch, read: Reader, thread: int) -> int:
    values = read(batch.registers)
    return int(values[thread if len(values) > 1 else 0])


def _bulk_copy(ins: Decoder) -> Probe:
    """Boxes are not clipped at a tensor's edge."""
    spaces = [word.partition("::")[0] for word in ins.modifiers if word.startswith(("global", "shared"))]
    is_store = spaces[0] == "global"
    target, source, *mbarrier = _addresses(ins)
    outer = target if is_store else source
    map_space, read_outer = ins.address(ir.Address(outer.base, outer.offset), "generic")
    read_size = None if outer.coordinates else ins.source(ins.instruction.operands[2], "u32")
    read_mbarrier = ins.address(mbarrier[0], "shared")[1] if mbarrier else None
    multicasts = ins.has("multicast::cluster")
    read_mask = ins.source(ins.instruction.operands[3 if outer.coordinates else 4] if multicasts else 1, "u16")

    def address_and_size(batch: Batch, thread: int) -> tuple[int, int]:
        address = _of_thread(batch, read_outer, thread)
        if read_size:
            return address, _of_thread(batch, read_size, thread)
        [access] = batch.memory.locate(batch.pc, map_space, np.array([address]), 1, np.array([thread]), "read")
        tensor_map = decode(access.region.data[access.low :][:MAP_BYTES].tobytes())
        if tensor_map is None:
            batch.fault("trap", f"a copy through {access.region.name}, which is no tensor map", "copy", access.threads)
        return tensor_map.address, tensor_map.box_bytes

    def probe(batch: Batch, threads: Threads) -> Iterator[Record]:
        address, size = address_and_size(batch, int(threads.index[0]))
        if "global" in spaces:
            sectors = threads.count * size / SECTOR_BYTES
            yield MemoryRequest(batch.pc, 0, _buffer_at(batch, address), is_store, sectors)
        if read_mbarrier is None:
            return
        # The first block gets the multicasts of all its peers whose masks name it.
        in_cluster = threads.index[threads.index < batch.geometry.cluster_warps * WARP]
        senders = int((batch.full(read_mask(batch.registers))[in_cluster] & 1).sum())
        own = list(_first_lanes(batch, threads))
        for warp, thread, lanes in own:
            copies = max(senders // len(own), 1) if multicasts else lanes
            barrier = _of_thread(batch, read_mbarrier, thread) % BLOCK_WINDOW
            yield warp, SyncEvent("copy", ins.instruction.line, barrier, size=size * copies)

    return probe


def _mbarrier_events(
    ins: Decoder, kind: SyncKind, count: ir.Operand = 0, size: ir.Operand = 0, which: int = 0
) -> Probe:
    """Blocks of a cluster are taken to be alike. So what a block sends to its peers, it gets from them."""
    _, read_address = ins.address(_addresses(ins)[which], ins.space())
    read_count = ins.source(count, "u32")
    read_size = ins.source(size, "u32")

    def probe(batch: Batch, threads: Threads) -> Iterator[Record]:
        for warp, first, lanes in _first_lanes(batch, threads):
            # Lanes may set up different mbarriers. Otherwise they use the same one.
            senders = threads.index[threads.index // WARP == warp].tolist() if kind == "init" else [first]
            times = lanes if kind == "arrive" else 1
            for thread in senders:
                barrier = _of_thread(batch, read_address, thread) % BLOCK_WINDOW
                amounts = (times * _of_thread(batch, read, thread) for read in (read_count, read_size))
                yield warp, SyncEvent(kind, ins.instruction.line, barrier, *amounts)

    return probe


def _mbarrier_arrive(ins: Decoder) -> Probe:
    _, _, *amount = ins.instruction.operands
    if ins.has("expect_tx"):
        return _mbarrier_events(ins, "arrive", count=1, size=amount[0])
    return _mbarrier_events(ins, "arrive", count=amount[0] if amount else 1)


def _mbarrier_wait(ins: Decoder) -> Probe:
    return _mbarrier_events(ins, "wait", count=ins.instruction.operands[2] if ins.has("parity") else 0)


def _st_async(ins: Decoder) -> Probe:
    delivery = _mbarrier_events(ins, "copy", size=access_bytes(ins), which=1)

    def probe(batch: Batch, threads: Threads) -> Iterator[Record]:
        for (warp, _, lanes), record in zip(_first_lanes(batch, threads), delivery(batch, threads), strict=True):
            assert isinstance(record, tuple)
            yield warp, record[1]._replace(size=record[1].size * lanes)

    return probe


def _named_barrier(ins: Decoder) -> Probe:
    operands = ins.instruction.operands
    number, *count = operands[1:-1] if ins.has("red") else operands
    read_number = ins.source(number, "u32")
    read_count = ins.source(count[0] if count else 0, "u32")
    kind: SyncKind = "bar.arrive" if ins.has("arrive") else "bar.sync"

    def probe(batch: Batch, threads: Threads) -> Iterator[Record]:
        for warp, thread, _ in _first_lanes(batch, threads):
            warps = ceil_div(_of_thread(batch, read_count, thread), WARP)
            yield warp, SyncEvent(kind, ins.instruction.line, _of_thread(batch, read_number, thread), warps)

    return probe


def _cluster_barrier(ins: Decoder) -> Probe:
    event = SyncEvent("cluster.wait" if ins.name.endswith("wait") else "cluster.arrive", ins.instruction.line)
    return lambda batch, threads: ((warp, event) for warp, _, _ in _first_lanes(batch, threads))


# By the name of the instruction.
PROBES: dict[str, Callable[[Decoder], Probe | None]] = {
    **dict.fromkeys(("ld", "ldu", "st", "atom", "red"), _access),
    **dict.fromkeys(("ldmatrix", "stmatrix"), _matrices),
    "cp.async": _cp_async,
    **dict.fromkeys(("cp.async.bulk", "cp.async.bulk.tensor"), _bulk_copy),
    **dict.fromkeys(("cp.reduce.async.bulk", "cp.reduce.async.bulk.tensor"), _bulk_copy),
    "st.async": _st_async,
    "mbarrier.init": lambda ins: _mbarrier_events(ins, "init", count=ins.instruction.operands[1]),
    **dict.fromkeys(("mbarrier.arrive", "mbarrier.arrive_drop"), _mbarrier_arrive),
    "cp.async.mbarrier.arrive": lambda ins: _mbarrier_events(ins, "arrive", count=int(ins.has("noinc"))),
    "mbarrier.expect_tx": lambda ins: _mbarrier_events(ins, "arrive", size=ins.instruction.operands[1]),
    **dict.fromkeys(MBARRIER_WAITS, _mbarrier_wait),
    **dict.fromkeys(("bar", "barrier"), _named_barrier),
    **dict.fromkeys(("barrier.cluster.arrive", "barrier.cluster.wait"), _cluster_barrier),
}
