"""Write a kernel of your own, then run, sanitize and inspect it. docs/tutorial.md shows how.

    k = Kernel("double", threads=256)
    x, y, n = k.input("x", F32), k.output("y", F32), k.parameter("n", I32)
    i = k.block * 256 + k.thread
    with k.when(i < n):
        y[i] = x[i] * 2
    k.run(4, x=numbers, y=doubled, n=1000)

This is the part of gpukit's own builder that will stay as it is.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gpukit.analysis.inspection import efficiency, inspect_plan
from gpukit.backends.base import Buffers
from gpukit.backends.choice import own_target
from gpukit.backends.simulator import Simulator
from gpukit.dtypes import BF16, E4M3, E5M2, F16, F32, F64, I32, I64, U8, U32, DType
from gpukit.errors import BuildError
from gpukit.library import host
from gpukit.library.calls import call
from gpukit.library.work import KernelRequest, PointerParameter
from gpukit.plan import Plan
from gpukit.ptx import builder
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, Var, exp2, fma, maximum, minimum, select
from gpukit.ptx.warp import shuffle
from gpukit.sim.launch import Options

__all__ = [
    "BF16",
    "E4M3",
    "E5M2",
    "F16",
    "F32",
    "F64",
    "I32",
    "I64",
    "U8",
    "U32",
    "Counts",
    "Finding",
    "Kernel",
    "exp2",
    "fma",
    "maximum",
    "minimum",
    "select",
    "shuffle",
]


@dataclass(frozen=True)
class Finding:
    """A fault that `Kernel.sanitize` found."""

    kind: str  # race, uninitialized, out-of-bounds, misaligned, deadlock or trap
    message: str
    lines: tuple[str, ...]  # file:line of each access involved
    severity: str = "error"  # or "warning", for what breaks a rule but is known to work on today's GPUs


@dataclass(frozen=True)
class Counts:
    """What `Kernel.inspect` counted on the simulator. The figures are exact, and are those of `gpukit inspect`."""

    global_efficiency: float
    bank_conflicts: int
    warp_instructions: int
    registers: int | None  # these two need ptxas
    spill_bytes: int | None
    hotspots: tuple[str, ...]  # for people: each line that wastes something


class Kernel:
    """A kernel that is being built.

    Python runs once, while the kernel is built. `when` and `loop` are the control flow that the GPU runs.
    """

    def __init__(self, name: str, threads: int, *, arch: str | None = None) -> None:
        """Blocks and grids have one dimension. `arch` defaults to the GPU's, else sm_80."""
        name = _checked_name(name)
        target = own_target(str(arch) if arch else None)
        self._k = builder.Kernel(name, target, _checked_count("threads", threads))
        self._pointers: dict[str, PointerParameter] = {}
        self._finished: builder.Built | None = None
        self._finished_length = -1  # the number of statements in `_finished`

    @property
    def thread(self) -> Value:
        """This thread's number in its block."""
        return self._k.thread

    @property
    def block(self) -> Value:
        """This block's number in the grid."""
        return self._k.block

    @property
    def blocks(self) -> Value:
        """The number of blocks in the grid."""
        return self._k.blocks

    def input(self, name: str, dtype: DType) -> Pointer:
        """An array that the kernel only reads. Index it by element, as if it were flat."""
        pointer = self._k.input(self._new_argument(name), _checked_dtype(dtype))
        self._pointers[name] = PointerParameter(dtype, writable=False)
        return pointer

    def output(self, name: str, dtype: DType) -> Pointer:
        """An array that it may read and write."""
        pointer = self._k.output(self._new_argument(name), _checked_dtype(dtype))
        self._pointers[name] = PointerParameter(dtype, writable=True)
        return pointer

    def parameter(self, name: str, dtype: DType) -> Value:
        """A number that each launch gives."""
        return self._k.parameter(self._new_argument(name), _checked_dtype(dtype))

    def shared(self, name: str, dtype: DType, count: int) -> Pointer:
        """An array of `count` elements in each block's shared memory."""
        return self._k.shared(_checked_name(name), _checked_dtype(dtype), _checked_count("count", count))

    def var(self, initial: Value | float, dtype: DType | None = None) -> Var:
        """A value that a loop or a branch may change, with `+=` and the like, or with `.set`."""
        return self._k.var(initial, _checked_dtype(dtype) if dtype else None)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        """Only the threads in which `condition` holds run the `with` block."""
        return self._k.when(condition)

    def otherwise(self) -> AbstractContextManager[None]:
        """The `else` of the `when` just before it."""
        return self._k.otherwise()

    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> AbstractContextManager[Value]:
        """Like `range`, with a positive step."""
        return self._k.loop(start, stop, step)

    def barrier(self) -> None:
        """Wait for the whole block, and see its writes."""
        self._k.barrier()

    @property
    def ptx(self) -> str:
        return self._built().entry.ptx

    def run(self, blocks: int, /, *, backend: Literal["auto", "cuda", "sim"] = "auto", **arguments: Any) -> None:
        """Launch the kernel. Arguments go by name. Arrays are contiguous, of any kind that gpukit's functions take."""
        request, arrays = self._request(blocks, arguments)
        call(request, arrays, backend)

    def sanitize(self, blocks: int, /, **arguments: Any) -> list[Finding]:
        """Run on the simulator, with host arrays. A sound kernel gives an empty list."""
        return [
            Finding(
                found.kind, found.message, tuple(site.source for site in found.sites if site.source), found.severity
            )
            for found in Simulator().run(*self._on_host(blocks, arguments)).findings
        ]

    def inspect(self, blocks: int, /, **arguments: Any) -> Counts:
        """Run on the simulator, with host arrays, and count."""
        plan, buffers = self._on_host(blocks, arguments)
        inspection = inspect_plan(plan, buffers, self._k.target, Options(sanitize=False))
        host.check_finished(inspection.finished, inspection.findings)
        assembly = inspection.resources[0].assembly
        return Counts(
            efficiency(inspection.totals),
            inspection.totals["conflicts"],
            inspection.totals["warp_instructions"],
            assembly.registers if assembly else None,
            assembly.spill_bytes if assembly else None,
            tuple(f"{spot.source}: {spot.amount} {spot.kind}" for spot in inspection.hotspots),
        )

    def _new_argument(self, name: str) -> str:
        """The builder itself lets a parameter be declared again. In a user's kernel that is a mistake."""
        if _checked_name(name) == "backend":
            raise BuildError("'backend' is an option of k.run, so no argument can have that name")
        self._k.check_free(name)
        return name

    def _built(self) -> builder.Built:
        """The finished kernel. It stays one object until code is added, so a repeated launch is prepared only once."""
        if len(self._k.code.scopes) > 1:
            raise BuildError(f"kernel {self._k.name} is still inside a k.when or a k.loop")
        length = len(self._k.code.prologue) + len(self._k.code.body)
        if self._finished is None or length != self._finished_length:
            self._finished = self._k.finish()
            self._finished_length = length
        return self._finished

    def _request(self, blocks: int, arguments: dict[str, Any]) -> tuple[KernelRequest, dict[str, Any]]:
        """Splits the arguments into a request, which holds the numbers, and the arrays."""
        arrays = {name: arguments.pop(name, None) for name in self._pointers}
        given = {name: array for name, array in arrays.items() if array is not None}
        return KernelRequest.of(self._built(), blocks, self._pointers, arguments), given

    def _on_host(self, blocks: int, arguments: dict[str, Any]) -> tuple[Plan, Buffers]:
        request, arrays = self._request(blocks, arguments)
        planned, buffers = host.prepare(request, arrays, None)
        return planned.plan, buffers


def _checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise BuildError(f"a name is a string, not {name!r}")
    return name


def _checked_count(what: str, number: int) -> int:
    if not isinstance(number, int | np.integer) or number < 1:
        raise BuildError(f"{what} must be one whole number of at least 1, known in Python, not {number!r}")
    return int(number)


def _checked_dtype(dtype: DType) -> DType:
    if not isinstance(dtype, DType):
        raise BuildError(f"a type is such as gpukit.kernel.F32, not {dtype!r}")
    return dtype
