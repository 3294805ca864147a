"""A linked kernel as data: its instructions in a flat list, and what each of them reads, writes and waits for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpukit.ptx import ir
from gpukit.sim.engine.registers import Reader
from gpukit.sim.engine.symbols import PlacedVariable, Register, Symbol


@dataclass(frozen=True, eq=False)
class Form:
    """One row of the instruction table: some instructions, and the types and modifiers that they may have."""

    names: tuple[str, ...]
    family: str  # the module of `instructions/` that defines it
    types: tuple[str, ...]
    type_count: int  # how many types an opcode has: 2 in cvt.f32.f16
    options: tuple[str, ...]
    flow: bool  # the instruction itself tells the scheduler where its threads go next


class WgmmaFragment(NamedTuple):
    """The registers of a wgmma's accumulator, or of its A operand."""

    slots: tuple[int, ...]
    is_accumulator: bool


class MemoryWrite(NamedTuple):
    """Where an instruction writes memory, and how much at a time."""

    space: str
    size: int  # bytes


@dataclass(slots=True)
class Op:
    """One instruction, and what decoding has found out about it."""

    instruction: ir.Instruction
    form: Form
    bits: int  # the width of the last type in its opcode, or 0 if it has none
    guard: Reader | None = None
    jumps: list[int] = field(default_factory=list)  # the pcs that it may branch to

    # Registers.
    reads: list[int] = field(default_factory=list)  # slots
    writes: list[int] = field(default_factory=list)
    dead: tuple[Register, ...] = ()  # temporaries that nothing reads after this
    fragments: tuple[WgmmaFragment, ...] = ()  # that a wgmma holds until a later wait

    # Memory.
    base: Symbol | None = None  # of the address that it accesses
    addresses_taken: tuple[PlacedVariable, ...] = ()
    stores: MemoryWrite | None = None
    reads_strongly: bool = False  # it is an atom, or a volatile, relaxed or acquiring load
    is_fence: bool = False  # or it releases or acquires
    uses_async_proxy: bool = False  # it is a bulk copy or a wgmma instruction
    maps_address: bool = False  # it is a mapa

    # Threads that must come together.
    members: Reader | None = None  # the lanes that the engine gathers before it issues a warp collective
    needs_warpgroup: bool = False  # it gathers all four warps of a warpgroup instead
    barrier_members: Reader | Literal["block"] | None = None  # the same for a barrier, which gathers them itself
    syncs_part_of_block: bool = False  # it is a barrier with a thread count, or it arrives at an mbarrier

    def has(self, modifier: str) -> bool:
        return modifier in self.instruction.opcode.split(".")

    @property
    def is_branch_or_exit(self) -> bool:
        return self.form.flow and self.form.family == "control"


@dataclass(frozen=True, eq=False)
class Program:
    """One kernel, with its calls inlined. A pc is an index into `ops`."""

    module: ir.Module
    function: ir.Function
    ops: Sequence[Op]
    registers: Sequence[Register]  # by slot
    specials: dict[str, Register]  # the special registers that it reads
    variables: Sequence[PlacedVariable]  # the kernel's parameters come first
    maps_addresses: bool  # it has a mapa, so a shared address may be another block's
    shared_window: int  # where a block's own shared addresses start
    _reachable: dict[int, bytearray] = field(default_factory=dict, repr=False, init=False)

    @property
    def parameters(self) -> Sequence[PlacedVariable]:
        return self.variables[: len(self.function.parameters)]

    def is_beyond(self, pc: int, other: int) -> bool:
        """Whether control can go from `other` to `pc`, but never back."""
        return bool(self._reachable_from(other)[pc] and not self._reachable_from(pc)[other])

    def _reachable_from(self, start: int) -> bytearray:
        """For each pc, whether control can get there from `start`."""
        if start not in self._reachable:
            seen = bytearray(len(self.ops))
            stack = [start]
            while stack:
                pc = stack.pop()
                if not seen[pc]:
                    seen[pc] = True
                    op = self.ops[pc]
                    stack += op.jumps
                    if op.guard or not op.is_branch_or_exit:
                        stack.append(pc + 1)
            self._reachable[start] = seen
        return self._reachable[start]
