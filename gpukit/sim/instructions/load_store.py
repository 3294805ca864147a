"""Loads, stores and fences

Cache hints are accepted and change nothing.
"""

from collections.abc import Callable

import numpy as np

from gpukit.dtypes import Array
from gpukit.ptx import ir
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.program import MemoryWrite
from gpukit.sim.engine.regions import ITEMS
from gpukit.sim.engine.registers import NUMPY, RAW
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.decode import Decoder, form

SCOPES = "cta cluster gpu sys"
PREFETCH_HINTS = "L2::cache_hint L2::64B L2::128B L2::256B"
_TYPES = "b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64"
_EVICTION = (
    "L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last L1::no_allocate "
    "L2::evict_normal L2::evict_first L2::evict_last"
)
_SPACES = "global shared shared::cta shared::cluster local param param::func"
_COMMON = f"{_SPACES} v2 v4 v8 weak volatile relaxed {SCOPES} {_EVICTION}"
_STRONG = ("volatile", "relaxed", "acquire", "release")
_POLICY_OPERANDS = {"fractional": (1, 2), "range": (4, 4), "cvt": (2, 2)}  # the fewest and the most


def vector_length(ins: Decoder) -> int:
    length = int(ins.choice(("v2", "v4", "v8"), "v1")[1:])
    return length if length * ins.bits // 8 in ITEMS else ins.refuse("accesses wider than 16 bytes")


def access_bytes(ins: Decoder) -> int:
    """The size of each thread's access."""
    return vector_length(ins) * ins.bits // 8


def scope_of(ins: Decoder) -> str:
    return ins.choice(SCOPES.split(), "gpu")


def fence_step(ins: Decoder, acquires: bool, releases: bool) -> Step:
    """A fence at the instruction's scope. Memory is always coherent here, so only observers care."""
    scope = scope_of(ins)
    ins.op.is_fence = True
    return lambda batch, threads: batch.observer.on_fence(threads, scope, acquires, releases)


@form("ld ldu", _TYPES, f"{_COMMON} const param::entry acquire nc ca cg cs lu cv {PREFETCH_HINTS}")
def load(ins: Decoder) -> Step:
    target, address = ins.operands(2, 3)[:2]
    length = vector_length(ins)
    dtype = NUMPY[ins.type]
    size = length * dtype.itemsize
    space, read_address = ins.address(address, ins.space())
    writers = [ins.dest(operand, ins.type) for operand in ins.items(target, length)]
    strong = any(map(ins.has, _STRONG))
    acquire = fence_step(ins, acquires=True, releases=False) if ins.has("acquire") else None
    ins.op.reads_strongly = strong

    def step(batch: Batch, threads: Threads) -> None:
        addresses = read_address(batch.registers)
        if len(addresses) == 1 and space in ("param", "const"):  # every thread gets the same value
            items = batch.memory.load(batch.pc, space, addresses, size, threads.index[:1])
        else:
            loaded = batch.memory.load(batch.pc, space, threads.pick(addresses), size, threads.index, strong)
            items = threads.spread(loaded)
        batch.scheduler.has_polled |= strong
        elements = np.ascontiguousarray(items.view(dtype).reshape(-1, length).T)
        for write, values in zip(writers, elements, strict=True):
            write(batch.registers, values, threads)
        if acquire:
            acquire(batch, threads)

    return step


def stored_items(ins: Decoder, source: ir.Operand) -> Callable[[Batch, Threads], Array]:
    """A function that reads a store's value or vector, as one item for each thread."""
    length = vector_length(ins)
    raw = RAW[ins.bits]
    readers = [ins.source(operand, ins.type) for operand in ins.items(source, length)]

    def read_items(batch: Batch, threads: Threads) -> Array:
        values = np.empty((threads.count, length), raw)
        for column, read in enumerate(readers):
            values[:, column] = threads.pick(read(batch.registers)).view(raw)
        return values.view(ITEMS[length * raw.itemsize]).ravel()

    return read_items


@form("st", _TYPES, f"{_COMMON} release wb cg cs wt L2::cache_hint")
def store(ins: Decoder) -> Step:
    address, source = ins.operands(2, 3)[:2]
    space, read_address = ins.address(address, ins.space())
    read_items = stored_items(ins, source)
    strong = any(map(ins.has, _STRONG))
    release = fence_step(ins, acquires=False, releases=True) if ins.has("release") else None
    ins.op.stores = MemoryWrite(space, access_bytes(ins))

    def step(batch: Batch, threads: Threads) -> None:
        if release:
            release(batch, threads)
        addresses = threads.pick(read_address(batch.registers))
        batch.memory.store(batch.pc, space, addresses, read_items(batch, threads), threads.index, strong)

    return step


@form("membar", "", "cta gl sys")
@form("fence", "", f"sc acq_rel acquire release {SCOPES} sync_restrict::shared::cta sync_restrict::shared::cluster")
def fence(ins: Decoder) -> Step:
    ins.operands(0)
    return fence_step(ins, acquires=not ins.has("release"), releases=not ins.has("acquire"))


@form("prefetch prefetchu", "", f"global local const param tensormap L1 L2 {_EVICTION}")
def prefetch(ins: Decoder) -> Step:
    [address] = ins.operands(1)
    ins.address(address, ins.space())
    return lambda batch, threads: None


@form("createpolicy", "b64", f"{' '.join(_POLICY_OPERANDS)} global L2 L2::evict_unchanged {_EVICTION}")
def create_policy(ins: Decoder) -> Step:
    """No cache is modelled, so every policy is the same."""
    target, *_ = ins.operands(*_POLICY_OPERANDS[ins.choice(_POLICY_OPERANDS)])
    write = ins.dest(target, "b64")
    return lambda batch, threads: write(batch.registers, np.zeros(1, np.uint64), threads)
