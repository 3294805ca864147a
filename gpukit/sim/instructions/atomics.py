"""Atomics

Threads that share an address take their turns in thread order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.program import MemoryWrite
from gpukit.sim.engine.regions import Access
from gpukit.sim.engine.registers import NUMPY, RAW
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.sim.instructions.load_store import SCOPES, fence_step, vector_length
from gpukit.sim.instructions.packed import halfwise
from gpukit.sim.units.rounding import flush

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
_COMMON = f"global shared shared::cta shared::cluster relaxed acquire release acq_rel {SCOPES} L2::cache_hint"


def flushing_add(old: Array, value: Array) -> Array:
    """An atomic f32 add flushes subnormals in global memory, though not in shared memory."""
    return flush(flush(old) + flush(value))


def _may_be_subnormal(*terms: Array) -> bool:
    """Whether any sum of these terms could be subnormal.
    Terms of 2^-103 and more are multiples of the smallest normal f32, and so are their sums."""
    return any(((term != 0) & (np.abs(term) < 2.0**-103)).any() for term in terms)


def apply_in_turn(operation: Callable[..., Array], cells: Array, index: Array, operands: list[Array]) -> Array:
    """Update `cells[index]` for one thread after another, and return the old value that each found."""
    order = np.argsort(index, kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    ends = np.append(starts[1:], len(order))
    found = np.empty(len(index), cells.dtype)
    if isinstance(operation, np.ufunc) and len(starts) < (ends - starts).max():
        for start, end in zip(starts, ends, strict=True):  # few hot addresses: scan each instead
            turn = order[start:end]
            cell = index[order[start]]
            running = operation.accumulate(np.append(cells[cell], operands[0][turn]), dtype=cells.dtype)
            found[turn] = running[:-1]
            cells[cell] = running[-1]
        return found
    while len(starts):  # round n takes the nth thread of every address
        turn = order[starts]
        found[turn] = cells[index[turn]]
        cells[index[turn]] = operation(found[turn], *(operand[turn] for operand in operands))
        more = starts + 1 < ends
        starts = starts[more] + 1
        ends = ends[more]
    return found


@form("atom red", "f32 f16 bf16 f16x2 bf16x2", f"{_COMMON} add noftz v2 v4 v8")
@form("atom red", "f64", f"{_COMMON} add")
@form("atom red", "b16 b32 b64 u32 u64 s32 s64", " ".join([_COMMON, *OPERATIONS]))
def atomic(ins: Decoder) -> Step:
    name = ins.choice(OPERATIONS)
    dtype = NUMPY[ins.type]
    raw = RAW[ins.bits]
    length = vector_length(ins)
    size = length * dtype.itemsize
    operation = halfwise(np.add, NUMPY[ins.type.removesuffix("x2")]) if ins.type.endswith("x2") else OPERATIONS[name]

    # The operands are the result if it is an atom, the address, one or two values, and perhaps a cache policy.
    returns = ins.name == "atom"
    result_count = 1 if returns else 0
    value_count = 2 if name == "cas" else 1
    policy_count = 1 if ins.has("L2::cache_hint") else 0
    operands = ins.operands(result_count + 1 + value_count + policy_count)
    address, *sources = operands[result_count : len(operands) - policy_count]
    space, read_address = ins.address(address, ins.space())
    vectors = [[ins.source(item, ins.type) for item in ins.items(source, length)] for source in sources]
    targets = ins.items(operands[0], length) if returns and operands[0] != "_" else ()
    writers = [ins.dest(item, ins.type) for item in targets]
    release = fence_step(ins, acquires=False, releases=True) if ins.has("release") or ins.has("acq_rel") else None
    acquire = fence_step(ins, acquires=True, releases=False) if ins.has("acquire") or ins.has("acq_rel") else None
    ins.op.reads_strongly = returns
    ins.op.stores = MemoryWrite(space, size)

    def update(batch: Batch, access: Access, values: list[Array]) -> Array:
        """Returns the old values, with a row for each thread."""
        cells = access.region.items(size).view(dtype)
        index = (access.index[:, None] * length + np.arange(length)).ravel()
        before = cells[index]
        flushes = ins.type == "f32" and access.region.space == "global" and _may_be_subnormal(before, values[0])
        found = apply_in_turn(flushing_add if flushes else operation, cells, index, values)
        unchanged = cells[index].view(raw) == before.view(raw)
        if not unchanged.all():
            batch.memory.changes += 1
        if returns and (name in ("cas", "exch") or unchanged.any()):  # this is how locks and flags are polled
            batch.scheduler.has_polled = True
        return found.reshape(-1, length)

    def step(batch: Batch, threads: Threads) -> None:
        if release:
            release(batch, threads)
        addresses = threads.pick(read_address(batch.registers))
        values = [np.stack([threads.pick(read(batch.registers)) for read in readers], axis=1) for readers in vectors]
        accesses = batch.memory.locate(batch.pc, space, addresses, size, threads.index, "atomic", strong=True)
        batch.observer.on_atomic(accesses, returns)
        found = np.empty((threads.count, length), dtype)
        for access in accesses:
            found[access.positions] = update(batch, access, [value[access.positions].ravel() for value in values])
        for write, column in zip(writers, np.ascontiguousarray(found.T), strict=False):
            write(batch.registers, threads.spread(column), threads)
        if acquire:
            acquire(batch, threads)

    return step
