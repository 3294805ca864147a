"""Declares registers, and gives each variable an address in its state space."""

from gpukit.ptx import ir
from gpukit.ptx.parser import ptx_error
from gpukit.sim.engine.regions import FUNCTIONS, GENERIC_WINDOWS
from gpukit.sim.engine.registers import RAW
from gpukit.sim.engine.symbols import PlacedVariable, SymbolTable
from gpukit.sim.instructions.decode import Decoder, unsupported
from gpukit.sizes import round_up
from gpukit.targets import VECTOR_BYTES

MAX_VARIABLE_BYTES = {
    "shared": 227 * 2**10,
    "local": 512 * 2**10,
    "const": 64 * 2**10,
    "param": 2**15,
    "global": 2**30,
}
# A module's shared variables may belong to different kernels, so together they get the room of this many.
_KERNELS_IN_A_MODULE = 64
# Variables start at multiples of this and lie at least half of it apart, so that an overrun of one misses the next.
# Dynamic shared memory with no static variable before it has this alignment on a GPU too, and compilers rely on it.
_SPACING = 1024


class VariableAllocator:
    def __init__(
        self,
        module_scope: SymbolTable,
        path: str,
        globals_base: int,
        shared_window: int = 0,
        least_alignment: bool = False,
    ) -> None:
        """With `least_alignment`, shared variables get no more alignment than they declare."""
        self.module_scope = module_scope
        self.path = path
        self.least_alignment = least_alignment
        self.variables: list[PlacedVariable] = []
        self._declared_bytes = dict.fromkeys(MAX_VARIABLE_BYTES, 0)
        self._ends = {"shared": shared_window, "local": 0, "const": 0, "param": 0, "global": globals_base}

    def declare(self, variable: ir.Variable, scope: SymbolTable) -> None:
        """Add a name to `scope`. Unsized shared arrays are left for `place_dynamic_shared`."""
        if variable.space == "reg":
            self._declare_register(variable, scope)
        elif not _is_dynamic_shared(variable):
            self._check_size(variable)
            address = self._allocate(variable.space, variable.size, variable.align or 1)
            initial = self._initial_bytes(variable)
            align = variable.align or variable.element_bytes
            placed = PlacedVariable(variable.name, variable.space, address, variable.size, initial, align)
            scope.symbols[variable.name] = placed
            self.variables.append(placed)

    def declare_module(self, module: ir.Module) -> None:
        """Add its functions and its variables to the module's scope."""
        for number, function in enumerate(module.functions):
            pointer = FUNCTIONS + 16 * number
            self.module_scope.symbols[function.name] = PlacedVariable(function.name, "global", pointer, 0)
        for variable in module.variables:
            self.declare(variable, self.module_scope)

    def place_dynamic_shared(self, module: ir.Module) -> None:
        """Every unsized shared array of the module names the same memory, which follows the static variables."""
        unsized = list(filter(_is_dynamic_shared, module.variables))
        if unsized:
            align = max(variable.align or 1 for variable in unsized) if self._declared_bytes["shared"] else _SPACING
            placed = PlacedVariable(unsized[0].name, "shared", self._allocate("shared", 0, align), None)
            self.variables.append(placed)
            self.module_scope.symbols.update({variable.name: placed for variable in unsized})

    def _declare_register(self, variable: ir.Variable, scope: SymbolTable) -> None:
        bits = ir.TYPE_BITS[variable.type]
        if bits not in RAW or variable.count != 1:
            raise unsupported(self.path, variable.line, "vector and 128-bit registers")
        if variable.numbered is None:
            scope.add_register(variable.name, bits)
        else:
            scope.numbered[variable.name] = variable.numbered, bits

    def _check_size(self, variable: ir.Variable) -> None:
        self._declared_bytes[variable.space] += variable.size
        limit = MAX_VARIABLE_BYTES[variable.space]
        module_limit = limit * _KERNELS_IN_A_MODULE if variable.space == "shared" else limit
        if variable.size > limit or self._declared_bytes[variable.space] > module_limit:
            cause = f"{variable.name} takes {variable.space} memory over the limit of {limit} bytes"
            raise ptx_error(self.path, variable.line, cause)

    def _allocate(self, space: str, size: int, align: int) -> int:
        address = round_up(self._ends[space] + _SPACING // 2, _SPACING)
        if self.least_alignment and space == "shared":
            address += round_up(align, VECTOR_BYTES) % _SPACING
        self._ends[space] = address + size
        return address

    def _initial_bytes(self, variable: ir.Variable) -> bytes:
        if len(variable.initial) * variable.element_bytes > variable.size:
            raise ptx_error(self.path, variable.line, f"{variable.name} has more initial values than elements")
        if not variable.initial:
            return b""
        # An initial value is read as the operand of a mov would be.
        decoder = Decoder(ir.Instruction(f"mov.{variable.type}", line=variable.line), self.module_scope, self.path)

        def pack(value: ir.Operand) -> bytes:
            if isinstance(value, ir.Displaced):
                named = decoder.symbol(value.name)
                if isinstance(named, PlacedVariable):
                    value = named.address + value.offset + GENERIC_WINDOWS.get(named.space, 0)
            if isinstance(value, str | ir.Not | ir.Braces):
                value = ir.Displaced(str(value), 0)  # only a variable's address is a constant
            read = decoder.source(value, variable.type)
            return read([]).tobytes()

        return b"".join(map(pack, variable.initial))


def _is_dynamic_shared(variable: ir.Variable) -> bool:
    return variable.space == "shared" and variable.count is None
