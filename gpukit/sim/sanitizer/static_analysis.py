"""What the sanitizer learns from a kernel's code before it runs, so that it can keep less and check less."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass

from gpukit.sim.engine.program import Op, Program, WgmmaFragment
from gpukit.sim.engine.regions import RESERVED_SHARED
from gpukit.sim.engine.symbols import PlacedVariable, Register
from gpukit.targets import VECTOR_BYTES


@dataclass(frozen=True)
class ProgramFacts:
    narrowest_store: dict[str, int]  # bytes, in global and in shared memory
    syncs_part_of_block: bool  # by a barrier with a thread count, or an mbarrier
    uses_async_proxy: bool  # it has a bulk copy or a wgmma
    has_wgmma: bool
    has_strong_reads: bool  # so it may synchronise through memory
    has_fences: bool
    has_relaxed_barriers: bool  # they make threads wait for each other, which the clocks do not show
    volatile_data: frozenset[int]  # the pcs of volatile accesses, but for loads that may poll a flag
    block_atomics: frozenset[int]  # the pcs of those with .cta
    low_alignments: dict[int, int]  # by address: the shared variables that are not sure to have 16 bytes
    written_parameters: set[PlacedVariable] | None  # those that may point at what it writes; None if any may
    fragment_uses: dict[int, list[WgmmaFragment]]  # by pc


@functools.lru_cache(maxsize=16)
def analyse(program: Program) -> ProgramFacts:
    return ProgramFacts(
        narrowest_store={space: _narrowest_store(program, space) for space in ("global", "shared")},
        syncs_part_of_block=any(op.syncs_part_of_block for op in program.ops),
        uses_async_proxy=any(op.uses_async_proxy for op in program.ops),
        has_wgmma=any(op.fragments for op in program.ops),
        has_strong_reads=any(op.reads_strongly for op in program.ops),
        has_fences=any(op.is_fence for op in program.ops),
        has_relaxed_barriers=any(_is_relaxed_barrier(op.instruction.opcode) for op in program.ops),
        volatile_data=_volatile_data(program),
        block_atomics=frozenset(
            pc for pc, op in enumerate(program.ops) if op.form.family == "atomics" and op.has("cta")
        ),
        low_alignments=_low_alignments(program),
        written_parameters=_written_parameters(program),
        fragment_uses=_fragment_uses(program),
    )


def _narrowest_store(program: Program, space: str) -> int:
    stores = (op.stores for op in program.ops if op.stores)
    return min((store.size for store in stores if store.space.startswith((space, "generic"))), default=VECTOR_BYTES)


def _low_alignments(program: Program) -> dict[int, int]:
    """In whatever order the variables are packed, each starts at a multiple of all that divides the others' sizes."""
    if sum(variable.space == "shared" for variable in program.variables) < 2:
        return {}
    named = {symbol for op in program.ops for symbol in op.addresses_taken}
    static = [each for each in program.variables if each.space == "shared" and each.size and each in named]
    alignments = {}
    for variable in static:
        packed = math.gcd(VECTOR_BYTES, *(other.size or 0 for other in static if other is not variable))
        if max(packed, variable.align) < VECTOR_BYTES and variable.name != RESERVED_SHARED:
            alignments[variable.address] = max(packed, variable.align)
    return alignments


def _is_relaxed_barrier(opcode: str) -> bool:
    return ".relaxed" in opcode and opcode.startswith(("mbarrier.arrive", "mbarrier.t"))


def _volatile_data(program: Program) -> frozenset[int]:
    """A load may poll a flag if its value can decide a branch."""
    volatile = {pc: op for pc, op in enumerate(program.ops) if ".volatile" in op.instruction.opcode}
    if not volatile:
        return frozenset()
    writers = _writers(program)
    pending = [slot for op in program.ops if op.jumps for slot in op.reads]
    deciding = set(pending)
    while pending:
        sources = {slot for op in writers[pending.pop()] if op.base is None for slot in op.reads} - deciding
        deciding |= sources
        pending += sources
    return frozenset(pc for pc, op in volatile.items() if deciding.isdisjoint(op.writes))


def _writers(program: Program) -> defaultdict[int, list[Op]]:
    """The instructions that write each slot."""
    writers: defaultdict[int, list[Op]] = defaultdict(list)
    for op in program.ops:
        for slot in op.writes:
            writers[slot].append(op)
    return writers


def _written_parameters(program: Program) -> set[PlacedVariable] | None:
    """The parameters that feed the address of a global store, or None if such an address may come from memory.

    It follows each address back, through every instruction that writes one of its registers.
    """
    parameters = program.parameters
    writers = _writers(program)
    bases = [op.base for op in program.ops if op.stores and op.stores.space in ("global", "generic")]
    found = {parameter for parameter in parameters if parameter in bases}
    pending = [base.slot for base in bases if isinstance(base, Register)]
    seen = set(pending)
    while pending:
        for writer in writers[pending.pop()]:
            if writer.base is None:  # it is no load
                # A predicate decides which address is taken, but holds no part of one.
                sources = {slot for slot in writer.reads if program.registers[slot].bits > 1} - seen
                seen |= sources
                pending += sources
                found.update(variable for variable in writer.addresses_taken if variable in parameters)  # tensor maps
            elif isinstance(writer.base, PlacedVariable) and writer.base in parameters:
                found.add(writer.base)
            elif writer.bits == 64 or len(writer.writes) > 1:  # a narrower value is only an index
                return None
    return found


def _fragment_uses(program: Program) -> dict[int, list[WgmmaFragment]]:
    """For each instruction, the accumulators that it reads or writes, and the A fragments that it writes.
    A wgmma's own fragments do not count, since wgmma operations may chain on one accumulator."""
    fragments = list(dict.fromkeys(fragment for op in program.ops for fragment in op.fragments))
    if not fragments:
        return {}
    holders: defaultdict[int, list[int]] = defaultdict(list)  # by slot, as positions: a fragment is slow to hash
    for position, fragment in enumerate(fragments):
        for slot in fragment.slots:
            holders[slot].append(position)
    uses = {}
    for pc, op in enumerate(program.ops):
        read = [at for slot in op.reads for at in holders.get(slot, ()) if fragments[at].is_accumulator]
        written = [at for slot in op.writes for at in holders.get(slot, ())]
        used = [fragments[at] for at in dict.fromkeys(read + written) if fragments[at] not in op.fragments]
        if used:
            uses[pc] = used
    return uses
