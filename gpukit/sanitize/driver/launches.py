"""Launches: checks each as the driver would, runs it on the simulator, and puts its findings in the journal."""

import contextlib
import ctypes
import itertools
import math
import struct
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpukit.errors import InputError, UnsupportedError
from gpukit.findings import Finding
from gpukit.launchfile.mangling import plain_name
from gpukit.sanitize.driver.device import MAX_BLOCK
from gpukit.sanitize.driver.functions import NON_PORTABLE_CLUSTERS, DriverFunction
from gpukit.sanitize.driver.memory import MemoryCalls
from gpukit.sanitize.driver.modules import ModuleCalls
from gpukit.sanitize.driver.pointers import read_bytes, read_list, store
from gpukit.sanitize.driver.status import CudaStatus, InvalidCall, NotSimulated, demand
from gpukit.sanitize.journal import JournalEntry
from gpukit.sim.engine.threads import Geometry
from gpukit.sim.launch import Simulation, simulate
from gpukit.targets import MAX_BLOCK_THREADS, MAX_GRID, Feature

LAUNCH_US = 10.0  # on the made-up clock
DRIVER_CONFIG = struct.Struct("<3I3II4xQQI")  # CUlaunchConfig: grid, block, shared bytes, stream, and attributes
_ATTRIBUTE = struct.Struct("<I4x3I52x")  # CUlaunchAttribute: its kind, and the start of its value
_COOPERATIVE = 2
_CLUSTER_DIMENSION = 4
_BUFFER_POINTER = 1  # a key in `extra`
_NON_PORTABLE_CLUSTER = 16  # blocks
_FAULTS = {
    "out-of-bounds": CudaStatus.ILLEGAL_ADDRESS,
    "misaligned": CudaStatus.MISALIGNED_ADDRESS,
    "deadlock": CudaStatus.LAUNCH_TIMEOUT,
}
_LIBC = ctypes.CDLL(None)


class LaunchCalls(MemoryCalls, ModuleCalls):
    def _reset(self) -> None:
        super()._reset()
        self.argument_names: dict[int, str] = {}  # by a region's address, from a client that knows them

    def cuLaunchKernel(self, handle: int, *launch: int) -> None:
        *shape, stream, values, extra = launch
        self._launch(handle, geometry_of(*shape), stream, values, extra)

    def cuLaunchCooperativeKernel(self, handle: int, *launch: int) -> None:
        *shape, stream, values = launch
        self._launch(handle, replace(geometry_of(*shape), cooperative=True), stream, values)

    def cuLaunchKernelEx(self, config: int, handle: int, values: int, extra: int) -> None:
        self._launch(handle, *read_config(config, DRIVER_CONFIG), values, extra)

    def cuOccupancyMaxActiveClusters(self, out: int, handle: int, config: int) -> None:
        store(out, self._resident_clusters(handle, read_config(config, DRIVER_CONFIG)[0]), ctypes.c_int)

    def _resident_clusters(self, handle: int, geometry: Geometry) -> int:
        function = self._find(handle, DriverFunction)
        blocks = self._resident_blocks(function, math.prod(geometry.block), geometry.dynamic_shared_bytes)
        cluster = function.declaration.directives.get("reqnctapercluster", geometry.cluster)
        return blocks * self.device.sms // math.prod(cluster)

    def _launch(self, handle: int, geometry: Geometry, stream: int, values: int, extra: int = 0) -> None:
        function = self._find_in_context(handle, DriverFunction)
        for cause, status in self._refusals(function, geometry):
            raise InvalidCall(Finding("invalid-call", cause, function.entry.name), status)
        arguments = _read_arguments(function, values, extra)
        self._enqueue(stream, lambda: self._run(function, geometry, arguments))

    def _refusals(self, function: DriverFunction, geometry: Geometry) -> Iterator[tuple[str, CudaStatus]]:
        """Why a GPU would not start this launch. The simulator checks it against the kernel's directives."""
        for name, shape, limits in (("grid", geometry.grid, MAX_GRID), ("block", geometry.block, MAX_BLOCK)):
            if not all(1 <= extent <= most for extent, most in zip(shape, limits, strict=True)):
                cause = f"the {name} is {list(shape)}, and must be from [1, 1, 1] to {list(limits)}"
                yield cause, CudaStatus.INVALID_CONFIGURATION
        threads = math.prod(geometry.block)
        if threads > MAX_BLOCK_THREADS:
            cause = f"a block has {threads} threads, and the limit is {MAX_BLOCK_THREADS}"
            yield cause, CudaStatus.INVALID_CONFIGURATION
        shared_bytes = geometry.dynamic_shared_bytes
        if shared_bytes > (limit := function.dynamic_shared_limit):
            cause = f"it asks for {shared_bytes} bytes of dynamic shared memory, and the kernel's limit is {limit}"
            yield f"{cause}; see cudaFuncAttributeMaxDynamicSharedMemorySize", CudaStatus.INVALID_VALUE
        if geometry.cluster_blocks != 1 and not self.device.target.has(Feature.CLUSTER):
            yield f"clusters need {Feature.CLUSTER.targets}", CudaStatus.INVALID_VALUE
        if geometry.cooperative:
            # The limit is the real GPU's, so that a grid which was written for it is no mistake.
            sms = max(self.device.sms, self.device.target.gpu.sms)
            room = self._resident_blocks(function, threads, shared_bytes) * sms
            if (blocks := math.prod(geometry.grid)) > room:
                cause = f"a cooperative grid has {blocks} blocks, and {sms} SMs hold {room}"
                yield cause, CudaStatus.COOPERATIVE_LAUNCH_TOO_LARGE

    def _run(self, function: DriverFunction, geometry: Geometry, arguments: tuple[bytes, ...]) -> None:
        if self.pending_fault:
            return
        options = self.options
        if function.attributes.get(NON_PORTABLE_CLUSTERS):
            options = replace(options, max_cluster=_NON_PORTABLE_CLUSTER)
        entry = function.entry
        module = function.module.loaded

        def run() -> Simulation:
            with self._named_for(arguments):
                return simulate(entry, geometry, arguments, self.memory, options, module=module)

        try:
            simulation = self.repeats.run_or_recall((function, geometry, arguments), run)
        except InputError as error:
            raise InvalidCall(Finding("invalid-call", str(error), entry.name)) from None
        except UnsupportedError as error:
            raise NotSimulated(f"kernel {plain_name(entry.name)}: {error}") from None
        self._advance_clock(LAUNCH_US)
        self.journal.add(JournalEntry(entry.name, simulation.findings))
        _print(simulation.printed)
        self.pending_fault = fault_of(simulation)

    @contextlib.contextmanager
    def _named_for(self, arguments: Sequence[bytes]) -> Iterator[None]:
        """Findings call an allocation by the first argument that points into it."""
        usual_names = {}
        for number, argument in enumerate(arguments, 1):
            region = self.region_at(int.from_bytes(argument, "little")) if len(argument) == 8 else None
            if region and region.name.startswith("allocation"):
                usual_names[region] = region.name
                region.name = self.argument_names.get(region.base, f"argument {number}")
        try:
            yield
        finally:
            for region, name in usual_names.items():
                region.name = name


def geometry_of(*shape: int) -> Geometry:
    """From a grid, a block, and the bytes of dynamic shared memory."""
    grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes = shape
    return Geometry((grid_x, grid_y, grid_z), (block_x, block_y, block_z), shared_bytes)


def read_config(address: int, layout: struct.Struct) -> tuple[Geometry, int]:
    """The geometry and the stream. The other attributes only tune how a GPU schedules the launch."""
    *shape, stream, attributes, count = layout.unpack(read_bytes(address, layout.size))
    geometry = geometry_of(*shape)
    for kind, x, y, z in _ATTRIBUTE.iter_unpack(read_bytes(attributes, count * _ATTRIBUTE.size)):
        if kind == _COOPERATIVE:
            geometry = replace(geometry, cooperative=bool(x))
        elif kind == _CLUSTER_DIMENSION:
            geometry = replace(geometry, cluster=(x, y, z), explicit_cluster=True)
    return geometry, stream


def fault_of(simulation: Simulation) -> CudaStatus:
    if simulation.finished:
        return CudaStatus.SUCCESS
    last = simulation.findings[-1]
    return _FAULTS.get(last.kind, CudaStatus.ASSERT if "assert" in last.message else CudaStatus.LAUNCH_FAILED)


def _read_arguments(function: DriverFunction, values: int, extra: int) -> tuple[bytes, ...]:
    """`values` has a pointer to each. Or else `extra`, a list of keys and values, names a buffer that has them all."""
    sizes = [parameter.count for parameter in function.entry.parameters]
    if values or not sizes:
        return tuple(map(read_bytes, read_list(values, len(sizes)), sizes))
    at = next(at for at in itertools.count(extra, 16) if read_list(at, 1)[0] in (0, _BUFFER_POINTER))
    demand(read_list(at, 1)[0])
    [buffer] = read_list(at + 8, 1)
    return tuple(
        read_bytes(buffer + offset, size) for offset, size in zip(function.parameter_offsets, sizes, strict=True)
    )


def _print(text: bytes) -> None:
    """Device printf goes through the host's C stream, so it keeps its place in what C or Python has printed."""
    if text:
        sys.stdout.flush()
        stdout = ctypes.c_void_p.in_dll(_LIBC, "stdout")
        _LIBC.fwrite(text, ctypes.c_size_t(1), ctypes.c_size_t(len(text)), stdout)
        _LIBC.fflush(stdout)
