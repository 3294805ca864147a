"""Links one kernel: places its variables, inlines its calls, and decodes its instructions."""

import functools
import re

import numpy as np

import gpukit.sim.instructions  # noqa: F401  (fills the instruction table)
from gpukit.errors import UnsupportedError, unknown
from gpukit.ptx import ir
from gpukit.ptx.parser import parse_module, ptx_error
from gpukit.sim.engine.distributed_shared import BLOCK_WINDOW
from gpukit.sim.engine.interpreter import LinkedProgram
from gpukit.sim.engine.regions import MODULE_GLOBALS, RESERVED_SHARED
from gpukit.sim.engine.registers import SPECIAL_REGISTERS
from gpukit.sim.engine.symbols import PlacedVariable, SymbolTable
from gpukit.sim.instructions.decode import Decoder
from gpukit.sim.linker.calls import CallGraph
from gpukit.sim.linker.inlining import Inliner
from gpukit.sim.linker.liveness import mark_dead_registers
from gpukit.sim.linker.target_checks import check_target
from gpukit.sim.linker.variables import VariableAllocator

MAX_STATEMENTS = 500_000
_RESERVED_SHARED_BYTES = 1024
# Their swizzles depend on the shared address, so a kernel that declares too little alignment must go wrong.
_ALIGNMENT_MATTERS = re.compile(r"\b(wgmma\.mma_async|cp\.async\.bulk\.tensor)\.")


def link(
    ptx: str, entry: str, path: str = "", globals_base: int = MODULE_GLOBALS, in_clusters: bool = False
) -> LinkedProgram:
    """The kernel named `entry`, ready to run. `path` is for messages. `in_clusters` is for a launch that gives some."""
    with np.errstate(all="ignore"):  # a constant may overflow its type
        return _link(ptx, entry, path, globals_base, in_clusters)


def lasting_variables(module: ir.Module, path: str, globals_base: int) -> list[PlacedVariable]:
    """The module's .global and .const variables, which each of its kernels finds at the same addresses."""
    allocator = VariableAllocator(SymbolTable(None, []), path, globals_base)
    with np.errstate(all="ignore"):
        allocator.declare_module(module)
    return [variable for variable in allocator.variables if variable.space in ("global", "const")]


@functools.lru_cache(maxsize=16)
def _link(ptx: str, entry: str, path: str, globals_base: int, in_clusters: bool) -> LinkedProgram:
    module = parse_module(ptx, path)
    if entry not in module.entries:
        raise unknown("kernel", entry, module.entries)
    kernel = module.entries[entry]
    body = kernel.body or ()
    calls = CallGraph(module, path)
    if calls.measure(body).statements > MAX_STATEMENTS:
        cause = f"with its calls inlined, kernel {kernel.name} is over the limit of {MAX_STATEMENTS} statements"
        raise ptx_error(path, None, cause, UnsupportedError)

    module_scope = SymbolTable(None, [])
    kernel_scope = module_scope.inner()
    specials = {name: module_scope.add_register(name, 32) for name in SPECIAL_REGISTERS}
    shared_window = BLOCK_WINDOW if in_clusters or "reqnctapercluster" in kernel.directives else 0
    least_alignment = bool(_ALIGNMENT_MATTERS.search(ptx))
    allocator = VariableAllocator(module_scope, path, globals_base, shared_window, least_alignment)
    for parameter in kernel.parameters:
        if parameter.space != "param":
            raise ptx_error(path, parameter.line, "a kernel's parameters must be .param")
        allocator.declare(parameter, kernel_scope)
    allocator.declare_module(module)

    inliner = Inliner(calls, allocator, module_scope, path)
    inliner.flatten(body, kernel_scope)
    last_line = inliner.code[-1].instruction.line if inliner.code else 1
    inliner.emit(ir.Instruction("ret", line=last_line), kernel_scope)  # a kernel may end without one
    if any(RESERVED_SHARED in instruction.operands for instruction, _ in inliner.code):
        allocator.declare(ir.Variable("shared", "b8", RESERVED_SHARED, _RESERVED_SHARED_BYTES), module_scope)
    allocator.place_dynamic_shared(module)

    decoders = [Decoder(instruction, scope, path) for instruction, scope in inliner.code]
    check_target((decoder.instruction for decoder in decoders), module, path)
    steps = [decoder.decode() for decoder in decoders]
    ops = [decoder.op for decoder in decoders]
    mark_dead_registers(ops, inliner.labelled, module_scope.registers)
    read_slots = {slot for op in ops for slot in op.reads}
    return LinkedProgram(
        module,
        kernel,
        ops,
        registers=module_scope.registers,
        specials={name: register for name, register in specials.items() if register.slot in read_slots},
        variables=allocator.variables,
        maps_addresses=any(op.maps_address for op in ops),
        shared_window=shared_window,
        steps=steps,
        scopes=[scope for _, scope in inliner.code],
    )
