"""Atomics

Threads that share an address take their turns in thread order.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.decode import NUMPY, Decoder, Step, form, halfwise
from gpukit.sim.instructions.load_store import SCOPES, publish
from gpukit.sim.rounding import flush
from gpukit.sim.threads import Threads

if TYPE_CHECKING:
    from gpukit.sim.batch import Batch

_OPERATIONS: dict[str, Callable[..., Any]] = {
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
_COMMON = f"global shared shared::cta relaxed acquire release acq_rel {SCOPES} L2::cache_hint"


def _apply(operation: Callable[..., Array], cells: Array, index: Array, operands: list[Array]) -> Array:
    """Update `cells`, and return what each thread found. Round n takes the nth thread of every address."""
    order = np.argsort(index, kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    ends = np.append(starts[1:], len(order))
    found = np.empty(len(index), cells.dtype)
    if isinstance(operation, np.ufunc) and len(starts) < (ends - starts).max():
        for start, end in zip(starts, ends, strict=True):  # few hot addresses: scan each instead
            turn, cell = order[start:end], index[order[start]]
            running = operation.accumulate(np.append(cells[cell], operands[0][turn]), dtype=cells.dtype)
            found[turn], cells[cell] = running[:-1], running[-1]
        return found
    while len(starts):
        turn = order[starts]
        found[turn] = cells[index[turn]]
        cells[index[turn]] = operation(found[turn], *(operand[turn] for operand in operands))
        more = starts + 1 < ends
        starts, ends = starts[more] + 1, ends[more]
    return found


@form("atom red", "f32 f64 f16 bf16 f16x2 bf16x2", f"{_COMMON} add noftz")
@form("atom red", "b16 b32 b64 u32 u64 s32 s64", " ".join([_COMMON, *_OPERATIONS]))
def atomic(ins: Decoder) -> Step:
    name, dtype = ins.choice(_OPERATIONS), NUMPY[ins.type]
    operation = halfwise(np.add, NUMPY[ins.type[:-2]]) if ins.type.endswith("x2") else _OPERATIONS[name]
    arity, returns = 2 if name == "cas" else 1, ins.name == "atom"
    operands = ins.operands(returns + 1 + arity + ins.has("L2::cache_hint"))
    space, address = ins.address(operands[returns], ins.space())
    readers = [ins.source(operand, ins.type) for operand in operands[returns + 1 :][:arity]]
    write = ins.dest(operands[0] if returns else "_", ins.type)
    ins.stores = space, dtype.itemsize

    def step(batch: "Batch", threads: Threads) -> None:
        if ins.has("release") or ins.has("acq_rel"):
            publish(ins, batch, threads)
        addresses, *values = (threads.pick(read(batch.registers)) for read in (address, *readers))
        found = np.empty(threads.count, dtype)
        for access in batch.memory.locate(batch, space, addresses, dtype.itemsize, threads.index, "atomic", True):
            batch.memory.note_atomic(batch, access)
            cells, chosen = (
                access.region.items(access.size).view(dtype),
                [value[access.chosen] for value in values],
            )
            if ins.type == "f32" and access.region.space == "global":  # the ISA has these flush subnormals
                cells[access.index], chosen = flush(cells[access.index]), [flush(chosen[0])]
            found[access.chosen] = _apply(operation, cells, access.index, chosen)
        # These are how locks and flags are polled; adding zero is a common way to read one.
        batch.scheduler.polled |= returns and (name in ("cas", "exch") or not values[0].any())
        write(batch.registers, threads.spread(found), threads)

    return step
