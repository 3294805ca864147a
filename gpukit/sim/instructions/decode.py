"""The instruction table, and the `Decoder` that helps to turn one instruction into a step.

A decode function, registered with `@form`, runs once for each instruction when a kernel is linked. It checks the
operands, notes in `ins.op` what the instruction does, and returns the `Step` that executes it.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpukit.dtypes import Array
from gpukit.errors import GpukitError, UnsupportedError
from gpukit.ptx import ir
from gpukit.ptx.parser import ptx_error
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.program import Form, Op
from gpukit.sim.engine.registers import NUMPY, RAW, SPECIAL_REGISTERS, UNDEFINED, Reader, RegisterFile, Writer
from gpukit.sim.engine.symbols import BranchTarget, PlacedVariable, Register, Symbol, SymbolTable
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.packed import halfwise

DecodeFunction = Callable[["Decoder"], Step]

FORMS: dict[str, list[Form]] = {}  # by the name of an instruction
_DECODE_FUNCTIONS: dict[Form, DecodeFunction] = {}
_UNSUPPORTED_SPECIAL_REGISTERS = (
    *("%clock", "%globaltimer", "%smid", "%nsmid", "%nwarpid", "%gridid", "%envreg", "%pm"),
    *("%is_explicit_cluster", "%reserved_smem", "%total_smem", "%aggr_smem", "%current_graph"),
)
_MAX_PENDING_GROUPS = 2**30  # more than a launch can commit, and small enough for int32


def form(
    names: str, types: str = "", options: str = "", *, type_count: int = 1, flow: bool = False
) -> Callable[[DecodeFunction], DecodeFunction]:
    """Register a decode function for these instructions, with any of these types and modifiers. See `Form`."""

    def register(decode: DecodeFunction) -> DecodeFunction:
        row = Form(
            names=tuple(names.split()),
            family=decode.__module__.rpartition(".")[2],
            types=tuple(types.split()),
            type_count=type_count if types else 0,
            options=tuple(options.split()),
            flow=flow,
        )
        _DECODE_FUNCTIONS[row] = decode
        for name in row.names:
            FORMS.setdefault(name, []).append(row)
        return decode

    return register


def unsupported(path: str, line: int, what: str) -> GpukitError:
    return ptx_error(path, line, f"the simulator does not support {what}", UnsupportedError)


class _Opcode(NamedTuple):
    name: str
    types: tuple[str, ...]
    modifiers: tuple[str, ...]
    form: Form | None  # the first that allows them


@functools.lru_cache(maxsize=4096)
def _match(opcode: str) -> _Opcode:
    """The longest name that has a row for the other words. Words may come in any order, as in vote.ballot.sync."""
    first, *rest = opcode.split(".")
    names = [name.split(".") for name in FORMS if name.partition(".")[0] == first]
    for name in sorted(names, key=lambda name: (name[1:] != rest[: len(name) - 1], -len(name))):
        words = list(rest)
        if not set(name[1:]) <= set(words):
            continue
        for word in name[1:]:
            words.remove(word)
        types = tuple(word for word in words if word in ir.TYPE_BITS)
        modifiers = tuple(word for word in words if word not in ir.TYPE_BITS)
        options = {re.sub(r"^m64n\d+", "m64nN", word) for word in modifiers}  # wgmma has too many shapes to list
        for row in FORMS[".".join(name)]:
            if len(types) == row.type_count and set(types) <= set(row.types) and options <= set(row.options):
                return _Opcode(".".join(name), types, modifiers, row)
    return _Opcode("", (), (), None)


@functools.lru_cache(maxsize=4096)
def _constant_bits(value: int, type_name: str) -> Array:
    return np.array([value % 2**64], np.uint64).astype(RAW[ir.TYPE_BITS[type_name]]).view(NUMPY[type_name])


def _slot_reader(slot: int, dtype: np.dtype[Any]) -> Reader:
    def read(registers: RegisterFile) -> Array:
        value = registers[slot]
        return value if value.dtype is dtype else value.view(dtype)

    return read


def _slot_writer(slot: int, bits: int) -> Writer:
    def write(registers: RegisterFile, value: Array, threads: Threads) -> None:
        if threads.everyone or registers[slot] is UNDEFINED[bits]:
            registers[slot] = value
        else:
            registers[slot] = np.where(threads.mask, value.view(RAW[bits]), registers[slot].view(RAW[bits]))

    return write


class Decoder:
    """One instruction, split into its name, types and modifiers, and matched with its form."""

    def __init__(self, instruction: ir.Instruction, scope: SymbolTable, path: str) -> None:
        self.instruction = instruction
        self.scope = scope
        self.path = path
        self.name, self.types, self.modifiers, row = _match(instruction.opcode)
        if row is None:
            self.refuse()
        self.bits = ir.TYPE_BITS[self.type] if self.types else 0
        self.op = Op(instruction, row, self.bits)

    def decode(self) -> Step:
        """Fill in `op`, and return the step that executes it."""
        if self.instruction.guard is not None:
            self.op.guard = self.source(self.instruction.guard, "pred")
        return _DECODE_FUNCTIONS[self.op.form](self)

    def refuse(self, what: str = "") -> NoReturn:
        """The PTX may be valid, but the simulator lacks it."""
        raise unsupported(self.path, self.instruction.line, what or f"instruction '{self.instruction.opcode[:120]}'")

    def fail(self, cause: str) -> NoReturn:
        """The PTX is not valid."""
        raise ptx_error(self.path, self.instruction.line, f"{self.instruction.opcode}: {cause}")

    # The opcode.

    @property
    def type(self) -> str:
        """The last type in the opcode. `bits` is its width."""
        return self.types[-1]

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def choice(self, among: Iterable[str], default: str | None = None) -> str:
        """The one of these modifiers that the instruction has. With no default, it must have one."""
        chosen = next((word for word in among if word in self.modifiers), default)
        return self.fail(f"needs one of .{' .'.join(among)}") if chosen is None else chosen

    def space(self) -> str:
        """The state space that the modifiers name."""
        if self.has("shared::cluster"):
            return "shared::cluster"
        named = (word.partition("::")[0] for word in self.modifiers)
        return next((word for word in named if word in ("global", "shared", "local", "const", "param")), "generic")

    # The operands.

    def operands(self, least: int, most: int = 0) -> tuple[ir.Operand, ...]:
        """The operands, which must number `least`, or up to `most`."""
        operands = self.instruction.operands
        if not least <= len(operands) <= max(least, most):
            self.fail(f"takes {least}{f' to {most}' if most > least else ''} operands, not {len(operands)}")
        return operands

    def items(self, operand: ir.Operand, count: int) -> tuple[ir.Operand, ...]:
        """The `count` elements of a vector operand. A single one needs no braces."""
        items = operand.items if isinstance(operand, ir.Braces) else (operand,)
        return items if len(items) == count else self.fail(f"expected a vector of {count}, not {len(items)}")

    def constant(self, operand: ir.Operand) -> int:
        return operand if isinstance(operand, int) else self.fail("expected an integer constant")

    def pending_groups(self) -> int:
        """The operand of a wait_group: how many of the latest groups it leaves pending."""
        [operand] = self.operands(1)
        return min(max(self.constant(operand), 0), _MAX_PENDING_GROUPS)

    def symbol(self, name: str) -> Symbol:
        if (symbol := self.scope.find(name)) is None:
            if name.startswith(_UNSUPPORTED_SPECIAL_REGISTERS):
                self.refuse(f"the special register {name}")
            self.fail(f"'{name}' is not declared")
        return symbol

    def label(self, operand: ir.Operand) -> BranchTarget:
        symbol = self.symbol(operand) if isinstance(operand, str) else None
        return symbol if isinstance(symbol, BranchTarget) else self.fail("expected a label")

    def jump(self, operand: ir.Operand) -> int:
        """The pc of a label that the instruction may branch to."""
        pc = self.label(operand).pc
        self.op.jumps.append(pc)
        return pc

    def _register(self, name: str, type_name: str) -> Register:
        register = self.symbol(name)
        bits = ir.TYPE_BITS[type_name]
        if not isinstance(register, Register):
            self.fail(f"'{name}' is not a register")
        if register.bits < bits or (register.bits == 1) != (bits == 1):
            self.fail(f"register {name} cannot hold a .{type_name}")
        return register

    def source(self, operand: ir.Operand, type_name: str) -> Reader:
        """The reader of a register or a constant, as this type. A wider register gives its low bits."""
        dtype = NUMPY[type_name]
        if isinstance(operand, ir.Not) and type_name == "pred":
            plain = self.source(operand.name, "pred")
            return lambda registers: ~plain(registers)
        if isinstance(operand, ir.Braces):
            return self.source(self.items(operand, 1)[0], type_name)
        if not isinstance(operand, str) or isinstance(self.symbol(operand), PlacedVariable):
            literal = self._literal(operand, type_name)
            return lambda registers: literal
        slot, bits = self._register(operand, type_name)
        self.op.reads.append(slot)
        if bits > ir.TYPE_BITS[type_name]:
            wide = RAW[bits]
            narrow = RAW[ir.TYPE_BITS[type_name]]
            return lambda registers: registers[slot].view(wide).astype(narrow).view(dtype)
        return _slot_reader(slot, dtype)

    def sources(self, operands: Sequence[ir.Operand], type_names: Sequence[str]) -> list[Reader]:
        return [self.source(operand, name) for operand, name in zip(operands, type_names, strict=True)]

    def source_slots(self, operands: Sequence[ir.Operand], bits: int) -> tuple[int, ...] | None:
        """The slots of a fragment that a step reads as it is stored. None unless all are registers of this width."""
        before = len(self.op.reads)
        for operand in operands:
            self.source(operand, f"b{bits}")
        slots = tuple(self.op.reads[before:])
        if len(slots) != len(operands) or any(self.scope.registers[slot].bits != bits for slot in slots):
            return None
        return slots

    def _literal(self, operand: ir.Operand, type_name: str) -> Array:
        dtype = NUMPY[type_name]
        is_float = type_name in ("f16", "bf16", "f32", "f64")
        match operand:
            case str():
                return self._literal(ir.Displaced(operand, 0), type_name)
            case ir.Displaced(name, offset):
                variable = self.symbol(name)
                if isinstance(variable, PlacedVariable):
                    self.op.addresses_taken += (variable,)
                    return self._literal(variable.address + offset, type_name)
            case ir.FloatBits(value, width) if is_float and width != ir.TYPE_BITS[type_name]:
                return np.array([value], RAW[width]).view(f"f{width // 8}").astype(dtype)
            case ir.FloatBits(value, _):
                return _constant_bits(value, type_name)
            case int() | float() if is_float:
                return np.array([float(operand)]).astype(dtype)
            case int():
                return _constant_bits(operand, type_name)
        self.fail(f"expected a register or a .{type_name} constant")

    def dest(self, operand: ir.Operand, type_name: str) -> Writer:
        """The writer of a register. In a wider one, a signed value is sign-extended and any other zero-extended."""
        if isinstance(operand, ir.Braces):
            return self.dest(self.items(operand, 1)[0], type_name)
        if operand == "_":
            return lambda registers, value, threads: None
        if not isinstance(operand, str) or operand in SPECIAL_REGISTERS:
            self.fail("expected a register as the destination")
        slot, bits = self._register(operand, type_name)
        self.op.writes.append(slot)
        write = _slot_writer(slot, bits)
        if bits == ir.TYPE_BITS[type_name]:
            return write
        wide = RAW[bits]
        narrow = NUMPY[type_name] if type_name[0] == "s" else RAW[ir.TYPE_BITS[type_name]]
        return lambda registers, value, threads: write(registers, value.view(narrow).astype(wide), threads)

    def dest_pair(self, operand: ir.Operand, type_name: str) -> tuple[Writer, Writer]:
        """The writers of `d|p`, where the predicate is optional."""
        if isinstance(operand, ir.Pair):
            return self.dest(operand.first, type_name), self.dest(operand.second, "pred")
        return self.dest(operand, type_name), self.dest("_", "pred")

    def address(self, operand: ir.Operand, space: str) -> tuple[str, Reader]:
        """The state space of `[address]`, and its reader, which gives int64. A variable brings its own space."""
        if not isinstance(operand, ir.Address) or operand.coordinates:
            self.fail("expected an address in brackets")
        base = self.symbol(operand.base) if operand.base else None
        self.op.base = base
        if isinstance(base, Register) and operand.base:
            type_name = "s64" if base.bits == 64 else "u32"
            read = self.source(operand.base, type_name)
            if not operand.offset:
                return space, lambda registers: read(registers).astype(np.int64, copy=False)
            offset = self._literal(operand.offset, type_name)
            return space, lambda registers: (read(registers) + offset).astype(np.int64, copy=False)
        if isinstance(base, BranchTarget):
            self.fail("a label is no address")
        if isinstance(base, PlacedVariable):
            self.op.addresses_taken += (base,)
            return base.space, self.source(base.address + operand.offset, "s64")
        return space, self.source(operand.offset, "s64")

    def gather_warp(self) -> None:
        """Make the engine gather all the lanes of a warp before it issues this, as `.sync.aligned` asks."""
        self.op.members = self.source(-1, "u32")

    # Whole steps.

    def compute(self, function: Callable[..., Array], result_type: str, source_types: Sequence[str]) -> Step:
        """The step of an instruction whose first operand is a pure function of the others."""
        target, *sources = self.operands(1 + len(source_types))
        readers = self.sources(sources, source_types)
        write = self.dest(target, result_type)

        if len(readers) == 2:  # most instructions, so spare them the list
            left, right = readers

            def binary_step(batch: Batch, threads: Threads) -> None:
                registers = batch.registers
                write(registers, function(left(registers), right(registers)), threads)

            return binary_step

        def step(batch: Batch, threads: Threads) -> None:
            registers = batch.registers
            write(registers, function(*[read(registers) for read in readers]), threads)

        return step

    def elementwise(self, function: Callable[..., Array], arity: int) -> Step:
        """`compute`, where every operand has the instruction's type. A packed type goes half by half."""
        if self.type.endswith("x2"):
            function = halfwise(function, NUMPY[self.type.removesuffix("x2")])
        return self.compute(function, self.type, [self.type] * arity)
