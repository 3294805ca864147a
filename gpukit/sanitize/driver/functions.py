"""A loaded module, and one of its kernels."""

import functools
import math
from dataclasses import dataclass, field

from gpukit.dtypes import U8
from gpukit.errors import GpukitError
from gpukit.launchfile.mangling import plain_name
from gpukit.plan import Entry, Parameter
from gpukit.ptx import ir
from gpukit.sanitize.driver.images import Image
from gpukit.sanitize.driver.status import NotSimulated
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.regions import RESERVED_SHARED
from gpukit.sim.engine.symbols import PlacedVariable
from gpukit.sim.instructions.register_pool import registers_at_entry
from gpukit.sim.linker.loading import LoadedModule
from gpukit.sizes import round_up
from gpukit.targets import MAX_BLOCK_THREADS, STATIC_SHARED_BYTES

# Of CUfunction_attribute.
MAX_DYNAMIC_SHARED = 8
NON_PORTABLE_CLUSTERS = 14

_USUAL_REGISTERS = 32  # only a kernel with setmaxnreg has a count that its PTX decides


@dataclass(eq=False)
class DriverModule:
    image: Image
    parsed: ir.Module
    loaded: LoadedModule
    functions: dict[str, int] = field(default_factory=dict)  # the handles given out so far, by name


class DriverFunction:
    def __init__(self, module: DriverModule, name: str) -> None:
        self.module = module
        self.declaration = module.parsed.entries[name]
        parameters = tuple(Parameter(each.name, U8, count=each.size) for each in self.declaration.parameters)
        cubin = module.image.cubin
        self.entry = Entry(name, module.image.ptx, parameters, origins=cubin.origins if cubin else {})
        self.attributes: dict[int, int] = {}  # that the program has set

    @functools.cached_property
    def program(self) -> Program:
        """It is linked when first needed, so that only the kernels that a program uses can fail the run."""
        try:
            return self.module.loaded.link(self.entry.name)
        except GpukitError as error:
            raise NotSimulated(f"kernel {plain_name(self.entry.name)}: {error}") from None

    @functools.cached_property
    def registers(self) -> int:
        return registers_at_entry(self.program) or _USUAL_REGISTERS

    @property
    def max_threads(self) -> int:
        directives = self.declaration.directives
        return math.prod(directives.get("reqntid") or directives.get("maxntid") or (MAX_BLOCK_THREADS,))

    @functools.cached_property
    def static_bytes(self) -> dict[str, int]:
        """Of each state space. A module's variables count only if this kernel names them."""
        named = {each for op in self.program.ops for each in (op.base, *op.addresses_taken)}
        variables = [each for each in named if isinstance(each, PlacedVariable) and each.name != RESERVED_SHARED]
        spaces = ("shared", "const", "local")
        return {space: sum(each.size or 0 for each in variables if each.space == space) for space in spaces}

    @property
    def dynamic_shared_limit(self) -> int:
        return self.attributes.get(MAX_DYNAMIC_SHARED, STATIC_SHARED_BYTES - self.static_bytes["shared"])

    @functools.cached_property
    def parameter_offsets(self) -> list[int]:
        """Where each lies when they are packed into one buffer."""
        offsets = []
        end = 0
        for parameter in self.declaration.parameters:
            offsets.append(round_up(end, parameter.align or parameter.element_bytes))
            end = offsets[-1] + parameter.size
        return offsets
