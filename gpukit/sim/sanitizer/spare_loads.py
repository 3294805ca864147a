"""Finds the threads that load a value only to drop it, so that their loads race with nothing.

When a Triton block has more threads than elements, several threads load each element, and a guard on `%tid.x` lets
just one of them store the result. Without this, every such kernel that works in place would seem to race.

A set of threads is an integer, with a bit for each value of `%tid.x`.
"""

import functools
import operator
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.program import Op, Program
from gpukit.sim.engine.regions import Access
from gpukit.sim.engine.threads import Geometry
from gpukit.sim.sanitizer.propagation import PURE_FAMILIES
from gpukit.targets import MAX_BLOCK_THREADS, WARP

_ALL = (1 << MAX_BLOCK_THREADS) - 1
_FIRST_WARP = (1 << WARP) - 1
_INDEX_ARITHMETIC = {
    "mov.u32": operator.pos,
    "and.b32": operator.and_,
    "or.b32": operator.or_,
    "shr.u32": operator.rshift,
    **{f"setp.{name}.{kind}32": getattr(operator, name) for name in ("eq", "ne", "lt") for kind in "bsu"},
}


def without_spare_threads(access: Access, program: Program, geometry: Geometry) -> Access | None:
    """The part of a load whose values may be used."""
    users = _users_of_loads(program).get(access.pc)
    if users is None:
        return access
    kept = users[access.threads % geometry.padded_threads % geometry.block[0]]
    if not kept.any():
        return None
    positions = np.flatnonzero(kept) if isinstance(access.positions, slice) else access.positions[kept]
    return replace(access.part(kept), positions=positions)


@functools.lru_cache(maxsize=16)
def _users_of_loads(program: Program) -> dict[int, Array]:
    """By pc, a mask over `%tid.x`, for each load that some threads use and others drop."""
    guards = _guards(program)
    if not guards:
        return {}
    users = _users(program, guards)
    loads = {}
    for pc, op in enumerate(program.ops):
        if op.form.family == "load_store" and not op.reads_strongly:
            threads = functools.reduce(operator.or_, (users[slot] for slot in op.writes), 0)
            if threads not in (0, _ALL):
                loads[pc] = np.array([threads >> index & 1 for index in range(MAX_BLOCK_THREADS)], bool)
    return loads


def _guards(program: Program) -> dict[int, int]:
    """By slot, the threads in which a predicate can be true, where `%tid.x` rules some out."""
    if "%tid.x" not in program.specials:
        return {}
    writes = Counter(slot for op in program.ops for slot in op.writes)
    values = {program.specials["%tid.x"].slot: np.arange(MAX_BLOCK_THREADS)}
    guards: dict[int, int] = {}
    for op in program.ops:
        if op.guard or len(op.writes) != 1 or writes[op.writes[0]] != 1:
            continue
        [slot] = op.writes
        opcode = op.instruction.opcode
        if opcode == "and.pred" and all(isinstance(each, str) for each in op.instruction.operands):
            guards[slot] = functools.reduce(operator.and_, (guards.get(each, _ALL) for each in op.reads), _ALL)
        elif opcode in _INDEX_ARITHMETIC and (operands := _known_operands(op, values)):
            values[slot] = _INDEX_ARITHMETIC[opcode](*operands)
            if opcode.startswith("setp"):
                guards[slot] = int.from_bytes(np.packbits(values[slot], bitorder="little").tobytes(), "little")
    return {slot: threads for slot, threads in guards.items() if threads != _ALL}


def _known_operands(op: Op, values: dict[int, Array]) -> list[Array] | None:
    """None unless each is a function of `%tid.x`, or a constant that reads the same signed and unsigned."""
    operands = op.instruction.operands[1:]
    constants = [each for each in operands if isinstance(each, int) and 0 <= each < 2**31]
    if len(constants) + len(op.reads) != len(operands) or not all(slot in values for slot in op.reads):
        return None
    slots = iter(op.reads)
    return [np.full(MAX_BLOCK_THREADS, each) if isinstance(each, int) else values[next(slots)] for each in operands]


def _users(program: Program, guards: dict[int, int]) -> defaultdict[int, int]:
    """By slot, the threads in which its value can reach anything but another register."""
    writers: defaultdict[int, list[Op]] = defaultdict(list)
    pending: list[tuple[int, int]] = []
    for op in program.ops:
        if (op.form.family in PURE_FAMILIES and not op.has("cc")) or _is_shuffle(op):  # a carry is in no register
            for slot in op.writes:
                writers[slot].append(op)
            continue
        threads = _ALL
        if op.form.family == "load_store" and op.stores and isinstance(op.instruction.guard, str):
            threads = guards.get(op.reads[0], _ALL)  # the guard is read first
            pending.append((op.reads[0], _ALL))
        pending += [(slot, threads) for slot in op.reads]

    users: defaultdict[int, int] = defaultdict(int)
    while pending:
        slot, threads = pending.pop()
        if threads & ~users[slot]:
            users[slot] |= threads
            for op in writers[slot]:
                reached = _whole_warps(threads, program) if _is_shuffle(op) else threads
                pending += [(source, reached) for source in op.reads]
    return users


def _is_shuffle(op: Op) -> bool:
    return op.instruction.opcode.startswith("shfl.")


def _whole_warps(threads: int, program: Program) -> int:
    """`%tid.x` tells a thread's warp only in a block of one axis."""
    shape = program.function.directives.get("reqntid")
    if not shape or max(shape[1:], default=1) > 1:
        return _ALL
    warps = (_FIRST_WARP << first for first in range(0, MAX_BLOCK_THREADS, WARP))
    return sum(warp for warp in warps if warp & threads)
