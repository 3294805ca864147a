"""Flattens a kernel's scopes and calls into one list of instructions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpukit.ptx import ir
from gpukit.ptx.parser import ptx_error
from gpukit.sim.engine.symbols import BranchTarget, PlacedVariable, SymbolTable
from gpukit.sim.instructions.decode import unsupported
from gpukit.sim.linker.calls import CALL_OPCODES, CallGraph, callee_operands, is_indirect, passed_operands
from gpukit.sim.linker.variables import VariableAllocator

# Names that inlining adds. They have a dot, so that they clash with none of the kernel's.
_RETURN = "return."
_DIFFERS = "differs."
_RESULT = "result."
# The functions that the driver supplies: whether each has a result, and how many of its arguments are used.
_SYSTEM_CALLS = {"vprintf": (True, 2), "__assertfail": (False, 1)}


class ScopedInstruction(NamedTuple):
    instruction: ir.Instruction
    scope: SymbolTable  # in which its operands are looked up


class Inliner:
    def __init__(self, calls: CallGraph, allocator: VariableAllocator, module_scope: SymbolTable, path: str) -> None:
        self.calls = calls
        self.allocator = allocator
        self.module_scope = module_scope
        self.path = path
        self.code: list[ScopedInstruction] = []
        self.labelled: set[int] = set()  # the pcs that have a label

    def emit(self, instruction: ir.Instruction, scope: SymbolTable) -> None:
        self.code.append(ScopedInstruction(instruction, scope))

    def flatten(self, body: Sequence[ir.Statement], scope: SymbolTable, call: ir.Instruction | None = None) -> None:
        """Add a body to `code`. `call` is the call that it is inlined for, if any."""
        for statement in body:
            # Code from another file, such as a CUDA header, is put down to the line that called it.
            if call and isinstance(statement, ir.Instruction) and _is_from_another_file(statement, call):
                statement = replace(statement, origin=call.origin)
            match statement:
                case ir.Instruction(opcode) if opcode in CALL_OPCODES:
                    self._call(statement, scope)
                case ir.Instruction("ret" | "ret.uni") if call:
                    self.emit(replace(statement, opcode="bra", operands=(_RETURN,)), scope)
                case ir.Instruction():
                    self.emit(statement, scope)
                case ir.Variable(space="param"):  # a call's argument or result, private to each thread
                    self.allocator.declare(replace(statement, space="local"), scope)
                case ir.Variable():
                    self.allocator.declare(statement, scope)
                case ir.Label(name, targets):
                    self._label(name, scope, targets)
                case ir.NestedBlock(inner):
                    self.flatten(inner, scope.inner(), call)

    def _label(self, name: str, scope: SymbolTable, table: tuple[str, ...] = ()) -> None:
        scope.symbols[name] = BranchTarget(len(self.code), table)
        self.labelled.add(len(self.code))

    def _call(self, call: ir.Instruction, scope: SymbolTable) -> None:
        """A guard becomes a branch past the body. A pointer is compared with each function that it may be."""
        site = scope.inner()

        def emit(opcode: str, *operands: ir.Operand, guard: str | ir.Not | None = None) -> None:
            self.emit(replace(call, opcode=opcode, operands=operands, guard=guard), site)

        if call.guard:
            opposite = call.guard.name if isinstance(call.guard, ir.Not) else ir.Not(call.guard)
            emit("bra", _RETURN, guard=opposite)
        if is_indirect(call):
            pointer = callee_operands(call)[0]
            site.add_register(_DIFFERS, 1)
            for name in self.calls.callees(call):
                emit("setp.ne.u64", _DIFFERS, pointer, name)
                emit("bra", f"after.{name}", guard=_DIFFERS)
                self._inline(name, call, scope)
                emit("bra", _RETURN)
                self._label(f"after.{name}", site)
            emit("trap")
        else:
            [name] = self.calls.callees(call)
            self._inline(name, call, scope)
        if call.guard or is_indirect(call):
            self._label(_RETURN, site)

    def _system_call(self, name: str, call: ir.Instruction, site: SymbolTable) -> None:
        """It becomes one instruction, whose operands are registers. Each argument that it uses is a pointer."""

        def emit(opcode: str, *operands: ir.Operand) -> None:
            self.emit(replace(call, opcode=opcode, operands=operands, guard=None), site)

        has_result, used = _SYSTEM_CALLS[name]
        passed = [ir.Address(operand) for operand in passed_operands(call) if isinstance(operand, str)]
        if len(passed) < has_result + used:
            raise ptx_error(self.path, call.line, f"'{name}' takes more arguments and results")
        pointers = [f"argument.{number}." for number in range(used)]
        for pointer, parameter in zip(pointers, passed[has_result:], strict=False):
            site.add_register(pointer, 64)
            emit("ld.param.u64", pointer, parameter)
        if has_result:
            site.add_register(_RESULT, 32)
            emit(f"call.{name}", _RESULT, *pointers)
            emit("st.param.b32", passed[0], _RESULT)
        else:
            emit(f"call.{name}", *pointers)

    def _inline(self, name: str, call: ir.Instruction, scope: SymbolTable) -> None:
        if name in _SYSTEM_CALLS:
            self._system_call(name, call, scope.inner())
            return
        callee = self.calls.functions.get(name)
        if callee is None:
            raise unsupported(self.path, call.line, f"calls to '{name}', which is no function defined in this module")
        passed = passed_operands(call)
        formals = callee.results + callee.parameters
        if len(passed) != len(formals):
            raise ptx_error(self.path, call.line, f"'{name}' takes {len(formals)} arguments and results")
        inside = self.module_scope.inner()
        for formal, actual in zip(formals, passed, strict=True):
            symbol = scope.find(actual) if isinstance(actual, str) else None
            if not isinstance(symbol, PlacedVariable):
                raise unsupported(self.path, call.line, "arguments that are not .param variables")
            inside.symbols[formal.name] = symbol
        self.flatten(callee.body or (), inside, call)
        self._label(_RETURN, inside)


def _is_from_another_file(instruction: ir.Instruction, call: ir.Instruction) -> bool:
    return call.origin is not None and _file(instruction.origin or "") != _file(call.origin)


def _file(origin: str) -> str:
    """The file of a `file:line`."""
    return origin.rpartition(":")[0]
