"""The runtime API, on top of the driver's. It starts the driver, and loads a module when it is first used."""

import collections
import struct
import threading
from collections.abc import Sequence
from ctypes import c_int, c_uint
from dataclasses import replace
from typing import NamedTuple

from gpukit.findings import Finding
from gpukit.launchfile.mangling import plain_name
from gpukit.sanitize.driver.api import CudaDriver
from gpukit.sanitize.driver.copies import NO_ARRAYS, Slices
from gpukit.sanitize.driver.device import SimulatedDevice
from gpukit.sanitize.driver.functions import DriverFunction, DriverModule
from gpukit.sanitize.driver.launches import geometry_of, read_config
from gpukit.sanitize.driver.pointers import read_bytes, read_list, read_name, store, store_lasting_text
from gpukit.sanitize.driver.state import PRIMARY_CONTEXT
from gpukit.sanitize.driver.status import (
    CudaStatus,
    FailedCall,
    InvalidCall,
    NotSimulated,
    demand,
    known_status,
    meaning_of,
)
from gpukit.sanitize.journal import Journal
from gpukit.sim.engine.regions import Region
from gpukit.sim.launch import Options

_RUNTIME_CONFIG = struct.Struct("<3I3IQQQI")  # cudaLaunchConfig_t
_MEMCPY_3D_SIDE = struct.Struct("<Q3QQQ8xQ")  # an array, a position, a pointer, the pitch and the height
# For each cudaMemcpyKind, whether the destination and the source must be on the device.
_DIRECTIONS = ((False, False), (True, False), (False, True), (True, True), (False, False))

# These calls are the driver's, under another name.
_RENAMED = {
    "cudaGetDeviceCount": "cuDeviceGetCount",
    "cudaGetDevice": "cuCtxGetDevice",
    "cudaGetDeviceFlags": "cuCtxGetFlags",
    "cudaSetDeviceFlags": "cuCtxSetFlags",
    "cudaDeviceReset": "cuDevicePrimaryCtxReset",
    "cudaDeviceSynchronize": "cuCtxSynchronize",
    "cudaDeviceGetLimit": "cuCtxGetLimit",
    "cudaDeviceSetLimit": "cuCtxSetLimit",
    "cudaDeviceSetCacheConfig": "cuCtxSetCacheConfig",
    "cudaDeviceSetSharedMemConfig": "cuCtxSetSharedMemConfig",
    "cudaDeviceGetStreamPriorityRange": "cuCtxGetStreamPriorityRange",
    "cudaStreamCreateWithFlags": "cuStreamCreate",
    "cudaEventCreateWithFlags": "cuEventCreate",
    "cudaMalloc": "cuMemAlloc",
    "cudaMallocAsync": "cuMemAllocAsync",
    "cudaMallocFromPoolAsync": "cuMemAllocFromPoolAsync",
    "cudaMallocManaged": "cuMemAllocManaged",
    "cudaMallocPitch": "cuMemAllocPitch",
    "cudaMallocHost": "cuMemHostAlloc",
    "cudaHostAlloc": "cuMemHostAlloc",
    "cudaHostRegister": "cuMemHostRegister",
    "cudaHostUnregister": "cuMemHostUnregister",
    "cudaHostGetDevicePointer": "cuMemHostGetDevicePointer",
    "cudaFree": "cuMemFree",
    "cudaFreeAsync": "cuMemFreeAsync",
    "cudaFreeHost": "cuMemFreeHost",
    "cudaMemset": "cuMemsetD8",
    "cudaMemsetAsync": "cuMemsetD8Async",
    "cudaMemset2D": "cuMemsetD2D8",
    "cudaMemset2DAsync": "cuMemsetD2D8Async",
}
# And so are these families, with "cu" for "cuda", but for the calls that are defined below.
_FAMILIES = (
    "cudaStream",
    "cudaEvent",
    "cudaGraph",
    "cudaDevice",
    "cudaDriver",
    "cudaCtx",
    "cudaProfiler",
    "cudaThread",
    "cudaMemGetInfo",
    "cudaMemPool",
    "cudaMemPrefetch",
    "cudaMemAdvise",
    "cudaLaunchHostFunc",
)
# The same, but the argument at this index is a kernel's address on the host, where the driver has a handle.
_TAKE_A_KERNEL = {
    "cudaFuncSetAttribute": 0,
    "cudaFuncSetCacheConfig": 0,
    "cudaFuncSetSharedMemConfig": 0,
    "cudaFuncGetParamInfo": 0,
    "cudaFuncGetName": 1,
    "cudaOccupancyMaxActiveBlocksPerMultiprocessor": 1,
    "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags": 1,
}
_ALLOCATORS = ("cudaMalloc", "cudaMallocManaged", "cudaMallocHost", "cudaHostAlloc")  # they take a size of 0
_FAIL_AFTER_A_FAULT = ("cudaMalloc", "cudaHost", "cudaMem", "cudaLaunch", "cudaStream", "cudaEvent", "cudaGraph")


class _Registration(NamedTuple):
    """What a kernel's or a variable's address on the host stands for."""

    binary: int
    name: str


class CudaRuntime(CudaDriver):
    def __init__(self, device: SimulatedDevice, options: Options, journal: Journal) -> None:
        super().__init__(device, options, journal)
        self.registered: dict[int, _Registration] = {}
        self.last_errors: dict[int, CudaStatus] = collections.defaultdict(lambda: CudaStatus.SUCCESS)  # by thread
        self._holds_context = False

    def _reset(self) -> None:
        super()._reset()
        self.binaries: dict[int, DriverModule] = {}  # that are loaded, by address

    def call(self, name: str, arguments: Sequence[int]) -> CudaStatus:
        status = super().call(name, arguments)
        if status and name.startswith("cuda") and name != "cudaGetLastError":
            self.last_errors[threading.get_ident()] = status
        return status

    def _dispatch(self, name: str, arguments: Sequence[int]) -> None:
        if not name.startswith("cuda"):
            super()._dispatch(name, arguments)
            return
        if not name.startswith("cudaRegister"):
            self._start()
        demand(not (self.fault and name.startswith(_FAIL_AFTER_A_FAULT)), self.fault)
        if name in _ALLOCATORS and not arguments[1]:
            store(arguments[0], 0)
            return
        if (index := _TAKE_A_KERNEL.get(name)) is not None:
            arguments = [*arguments[:index], self._kernel(arguments[index]), *arguments[index + 1 :]]
        is_drivers = name in _TAKE_A_KERNEL or (name.startswith(_FAMILIES) and not hasattr(self, name))
        method = _RENAMED.get(name, f"cu{name.removeprefix('cuda')}" if is_drivers else name)
        self._invoke(name, arguments, method)

    def _start(self) -> None:
        """A thread with no context gets the primary one."""
        self.initialized = True
        if not self._holds_context:
            self._holds_context = True
            self.retained += 1
        if not self.stack:
            self.stack.append(PRIMARY_CONTEXT)

    def cudaSetDevice(self, device: int) -> None:
        self._check_device(device)
        self.stack[-1] = PRIMARY_CONTEXT

    def cudaInitDevice(self, device: int, device_flags: int, flags: int) -> None:
        self._check_device(device)

    # Errors

    def cudaGetLastError(self) -> None:
        raise FailedCall(self.last_errors.pop(threading.get_ident(), self.fault) or self.fault)

    def cudaPeekAtLastError(self) -> None:
        raise FailedCall(self.last_errors[threading.get_ident()] or self.fault)

    def cudaGetErrorName(self, status: int, out: int) -> None:
        store_lasting_text(out, known_status(status).runtime_name)

    def cudaGetErrorString(self, status: int, out: int) -> None:
        store_lasting_text(out, meaning_of(status))

    # What nvcc's code registers before main. A binary's handle is its address.

    def cudaRegisterFatBinary(self, binary: int, out: int) -> None:
        self.binaries.pop(binary, None)  # a library that has been closed may have lain here
        store(out, binary)

    def cudaRegisterFunction(self, binary: int, host: int, device: int, name: int, *unused: int) -> None:
        self.registered[host] = _Registration(binary, read_name(name))

    cudaRegisterVar = cudaRegisterFunction

    def cudaRegisterManagedVar(self, binary: int, pointer: int, device: int, name: int, *unused: int) -> None:
        """The host gets the variable's own bytes, and may pass their address to a kernel."""
        self._start()
        self.registered[pointer] = _Registration(binary, read_name(name))
        address = self._map_on_host(self._symbol(pointer).data, "managed")
        self.registered[address] = self.registered[pointer]
        store(pointer, address)

    def _module(self, binary: int) -> DriverModule:
        if binary not in self.binaries:
            self.binaries[binary] = self._load(binary)
        return self.binaries[binary]

    def _kernel(self, host: int) -> int:
        """The driver's handle for a kernel."""
        if host not in self.registered:
            self._find(host, DriverFunction)
            return host
        binary, name = self.registered[host]
        module = self._module(binary)
        if name not in module.functions and name not in module.parsed.entries:
            raise NotSimulated(f"kernel {plain_name(name)} is not in the program's PTX", CudaStatus.NOT_FOUND)
        return self._function_handle(module, name, in_context=False)

    def _symbol(self, host: int) -> Region:
        demand(host in self.registered, CudaStatus.INVALID_SYMBOL)
        binary, name = self.registered[host]
        return self._variable(self._module(binary), name)

    def cudaGetKernel(self, out: int, host: int) -> None:
        """A kernel's address on the host serves as its handle, and outlasts cudaDeviceReset."""
        store(out, host)

    def cudaGetFuncBySymbol(self, out: int, host: int) -> None:
        store(out, self._kernel(host))

    def cudaGetSymbolAddress(self, out: int, host: int) -> None:
        store(out, self._symbol(host).base)

    def cudaGetSymbolSize(self, out: int, host: int) -> None:
        store(out, self._symbol(host).size)

    # Copies

    def cudaMemcpy(self, destination: int, source: int, size: int, kind: int, stream: int | None = None) -> None:
        self.cudaMemcpy2D(destination, size, source, size, size, 1, kind, stream)

    def cudaMemcpy2D(
        self,
        destination: int,
        pitch: int,
        source: int,
        source_pitch: int,
        width: int,
        height: int,
        kind: int,
        stream: int | None = None,
    ) -> None:
        demand(kind < len(_DIRECTIONS))
        self._copy(destination, source, width, stream, _DIRECTIONS[kind], height, (pitch, source_pitch))

    def cudaMemcpy3D(self, description: int, stream: int | None = None) -> None:
        demand(description)
        size = 2 * _MEMCPY_3D_SIDE.size
        [kind] = read_list(description + size + 24, 1, c_uint)
        demand(kind < len(_DIRECTIONS))
        sides = _MEMCPY_3D_SIDE.iter_unpack(read_bytes(description, size))
        source, destination = map(_slices, sides, reversed(_DIRECTIONS[kind]))
        self._copy_slices(destination, source, read_list(description + size, 3), stream)

    def cudaMemcpyToSymbol(
        self, host: int, source: int, size: int, offset: int, kind: int, stream: int | None = None
    ) -> None:
        self.cudaMemcpy(self._symbol(host).base + offset, source, size, kind, stream)

    def cudaMemcpyFromSymbol(
        self, destination: int, host: int, size: int, offset: int, kind: int, stream: int | None = None
    ) -> None:
        self.cudaMemcpy(destination, self._symbol(host).base + offset, size, kind, stream)

    cudaMemcpyAsync = cudaMemcpy
    cudaMemcpy2DAsync = cudaMemcpy2D
    cudaMemcpy3DAsync = cudaMemcpy3D
    cudaMemcpyToSymbolAsync = cudaMemcpyToSymbol
    cudaMemcpyFromSymbolAsync = cudaMemcpyFromSymbol

    def cudaGraphAddMemcpyNode(self, out: int, graph: int, after: int, count: int, copy: int) -> None:
        self._add_node(out, graph, lambda stream: self.cudaMemcpy3D(copy, stream))

    def cudaGraphAddMemcpyNode1D(self, out: int, graph: int, after: int, count: int, *copy: int) -> None:
        destination, source, size, kind = copy
        self._add_node(out, graph, lambda stream: self.cudaMemcpy(destination, source, size, kind, stream))

    def cudaGraphExecMemcpyNodeSetParams(self, graph: int, node: int, copy: int) -> None:
        self._replace_node(graph, node, lambda stream: self.cudaMemcpy3D(copy, stream))

    # Launches

    def cudaPopCallConfiguration(self) -> None:
        """libcudart passes this on only if there is nothing to pop."""
        cause = "a kernel was called as a plain function, with no <<<...>>>"
        raise InvalidCall(Finding("invalid-call", cause), CudaStatus.MISSING_CONFIGURATION)

    def cudaLaunchKernel(self, host: int, *launch: int) -> None:
        *shape, values, shared_bytes, stream = launch
        self._launch(self._kernel(host), geometry_of(*shape, shared_bytes), stream, values)

    def cudaLaunchCooperativeKernel(self, host: int, *launch: int) -> None:
        *shape, values, shared_bytes, stream = launch
        self._launch(self._kernel(host), replace(geometry_of(*shape, shared_bytes), cooperative=True), stream, values)

    def cudaLaunchKernelExC(self, config: int, host: int, values: int) -> None:
        self._launch(self._kernel(host), *read_config(config, _RUNTIME_CONFIG), values)

    def cudaOccupancyMaxActiveClusters(self, out: int, host: int, config: int) -> None:
        store(out, self._resident_clusters(self._kernel(host), read_config(config, _RUNTIME_CONFIG)[0]), c_int)


def _slices(side: tuple[int, ...], on_device: bool) -> Slices:
    array, x, y, z, address, pitch, height = side
    if array:
        raise NotSimulated(NO_ARRAYS)
    return Slices(address, on_device, pitch, height).at(x, y, z)
