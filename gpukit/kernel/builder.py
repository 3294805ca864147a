"""The public `Kernel`: it checks what users give it, and passes that on to gpukit's own builder."""

import operator
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

from gpukit.analysis.estimate.model import estimate_plan
from gpukit.analysis.inspection import efficiency, inspect_plan
from gpukit.backends.base import Buffers
from gpukit.backends.choice import own_target
from gpukit.backends.simulator import Simulator
from gpukit.dtypes import BOOL, DType
from gpukit.errors import BuildError, InputError, NoEstimateError
from gpukit.kernel import tiles
from gpukit.kernel.checks import (
    check_own,
    check_whole_warps,
    checked,
    checked_choice,
    checked_count,
    checked_dtype,
    checked_name,
)
from gpukit.kernel.results import Counts, Estimate, Finding
from gpukit.library import host
from gpukit.library.calls import call
from gpukit.library.work import Grid, KernelRequest, PointerParameter
from gpukit.plan import Plan
from gpukit.ptx import builder
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, Var, maximum, minimum
from gpukit.sim.launch import Options
from gpukit.targets import WARP, Feature
from gpukit.tiles.reduce import Combine, reduce_block, reduce_lanes

Reduction = Literal["add", "min", "max"]
_REDUCTIONS: dict[str, Combine] = {"add": operator.add, "min": minimum, "max": maximum}


class GridAxes(NamedTuple):
    """A value for each axis of the grid."""

    x: Value
    y: Value
    z: Value


class Kernel:
    """A kernel that is being built.

    Python runs once, while the kernel is built. `when` and `loop` are the control flow that the GPU runs.
    """

    def __init__(self, name: str, threads: int, *, arch: str | None = None) -> None:
        """A block has one dimension. `arch` defaults to the GPU's, else sm_80."""
        name = checked_name(name)
        target = own_target(str(arch) if arch else None)
        self._k = builder.Kernel(name, target, checked_count("threads", threads))
        self._pointers: dict[str, PointerParameter] = {}
        self._has_grid_axes = False
        self._has_tiles = False
        self._finished: builder.Built | None = None
        self._finished_length = -1  # the number of statements in `_finished`

    @property
    def thread(self) -> Value:
        """This thread's number in its block."""
        return self._k.thread

    @property
    def block(self) -> Value:
        """This block's number in the grid, along x."""
        return self._k.block

    @property
    def blocks(self) -> Value:
        """The number of blocks in the grid, along x."""
        return self._k.blocks

    @property
    def block_idx(self) -> GridAxes:
        """This block's x, y and z in the grid, as CUDA's blockIdx."""
        self._has_grid_axes = True
        return GridAxes(*self._k.block_idx)

    @property
    def grid_dim(self) -> GridAxes:
        """The number of blocks along x, y and z, as CUDA's gridDim."""
        self._has_grid_axes = True
        return GridAxes(*self._k.grid_dim)

    def input(self, name: str, dtype: DType) -> Pointer:
        """An array that the kernel only reads. Index it by element, as if it were flat."""
        pointer = self._k.input(self._new_argument(name), checked_dtype(dtype))
        self._pointers[name] = PointerParameter(dtype, writable=False)
        return pointer

    def output(self, name: str, dtype: DType) -> Pointer:
        """An array that it may read and write."""
        pointer = self._k.output(self._new_argument(name), checked_dtype(dtype))
        self._pointers[name] = PointerParameter(dtype, writable=True)
        return pointer

    def parameter(self, name: str, dtype: DType) -> Value:
        """A number that each launch gives."""
        return self._k.parameter(self._new_argument(name), checked_dtype(dtype))

    def shared(self, name: str, dtype: DType, count: int) -> Pointer:
        """An array of `count` elements in each block's shared memory."""
        return self._k.shared(checked_name(name), checked_dtype(dtype), checked_count("count", count))

    def shared_tile(self, name: str, dtype: DType, shape: tiles.Shape, *, stages: int = 1) -> tiles.SharedTile:
        """A matrix in each block's shared memory, laid out for `mma`. With `stages`, that many of them."""
        tile = tiles.new_shared_tile(self._k, name, dtype, shape, stages)
        self._has_tiles = True
        return tile

    def accumulator(self, dtype: DType, shape: tiles.Shape) -> tiles.Accumulator:
        """A matrix of zeros in each warp's registers, which `mma` adds to."""
        return tiles.new_accumulator(self._k, dtype, shape)

    def var(self, initial: Value | float, dtype: DType | None = None) -> Var:
        """A value that a loop or a branch may change, with `+=` and the like, or with `.set`."""
        return self._k.var(initial, checked_dtype(dtype) if dtype else None)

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
        """Wait for the whole block, and see its writes and the tiles that it has loaded."""
        if self._has_tiles and self._k.target.has(Feature.CP_ASYNC):
            self._k.cp_async_commit()
            self._k.cp_async_wait()
        self._k.barrier()

    def warp_reduce(self, value: Value, operation: Reduction) -> Value:
        """The sum, the least or the greatest of a warp's values. Every lane must make the call, and gets the result."""
        return reduce_lanes(self._combine(value, operation), value, WARP)

    def block_reduce(self, value: Value, operation: Reduction) -> Value:
        """The same over the block's threads."""
        return reduce_block(self._k, self._combine(value, operation), value)

    @property
    def ptx(self) -> str:
        return self._built().entry.ptx

    def run(self, blocks: Grid, /, *, backend: Literal["auto", "cuda", "sim"] = "auto", **arguments: Any) -> None:
        """Launch the kernel. Arguments go by name. Arrays are contiguous, of any kind that gpukit's functions take."""
        request, arrays = self._request(blocks, arguments)
        call(request, arrays, backend)

    def sanitize(self, blocks: Grid, /, **arguments: Any) -> list[Finding]:
        """Run on the simulator, with host arrays. A sound kernel gives an empty list."""
        return [
            Finding(
                found.kind, found.message, tuple(site.source for site in found.sites if site.source), found.severity
            )
            for found in Simulator().run(*self._on_host(blocks, arguments)).findings
        ]

    def inspect(self, blocks: Grid, /, **arguments: Any) -> Counts:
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

    def estimate(self, blocks: Grid, /, **arguments: Any) -> Estimate:
        """Model a launch's time on the GPU of `arch`. It follows only a few blocks, so it takes full-size arrays."""
        gpu = self._k.target.gpu
        try:
            estimate = estimate_plan(*self._on_host(blocks, arguments), gpu)
        except NoEstimateError as error:
            raise NoEstimateError(f"no estimate of kernel {self._k.name}: {error}") from None
        hotspots = tuple(f"{line.source}: {line.share:.0%}" for line in estimate.lines if line.source)
        return Estimate(gpu.name, estimate.us, estimate.limit, hotspots)

    def _combine(self, value: Value, operation: str) -> Combine:
        """Checks the arguments of a reduction."""
        check_whole_warps(self._k, "a reduction")
        check_own(self._k, checked("what is reduced", value, Value))
        if value.dtype is BOOL or value.dtype.size < 4:
            raise BuildError(f"a reduction takes 32 or 64 bits, not {value.dtype}: convert it with .to() first")
        return _REDUCTIONS[checked_choice("a reduction", operation, _REDUCTIONS)]

    def _new_argument(self, name: str) -> str:
        """The builder itself lets a parameter be declared again. In a user's kernel that is a mistake."""
        if checked_name(name) == "backend":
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

    def _request(self, blocks: Grid, arguments: dict[str, Any]) -> tuple[KernelRequest, dict[str, Any]]:
        """Splits the arguments into a request, which holds the numbers, and the arrays."""
        arrays = {name: arguments.pop(name, None) for name in self._pointers}
        given = {name: array for name, array in arrays.items() if array is not None}
        request = KernelRequest.of(self._built(), blocks, self._pointers, arguments)
        if request.grid[1:] != (1, 1) and not self._has_grid_axes:  # its blocks would repeat each other's work
            raise InputError(
                f"kernel {self._k.name} never reads k.block_idx, so its grid is one whole number of blocks"
            )
        return request, given

    def _on_host(self, blocks: Grid, arguments: dict[str, Any]) -> tuple[Plan, Buffers]:
        request, arrays = self._request(blocks, arguments)
        planned, buffers = host.prepare(request, arrays, None)
        return planned.plan, buffers
