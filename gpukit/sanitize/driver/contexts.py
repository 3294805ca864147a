"""The driver itself, its one device, and contexts: the primary one, any that cuCtxCreate makes, and their stacks.

A function or an event works only in its own context. Memory is reached from any, as with unified addressing.
"""

import ctypes
import os
from ctypes import c_int

from gpukit.sanitize.driver.device import BUS_ID
from gpukit.sanitize.driver.pointers import read_name, store, store_lasting_text, store_text
from gpukit.sanitize.driver.state import PRIMARY_CONTEXT, DriverState
from gpukit.sanitize.driver.status import CudaStatus, FailedCall, NotSimulated, demand, known_status, meaning_of

_UUID = b"gpukit simulator"
_LIMITS = {0: 2**10, 1: 2**20, 2: 2**23}  # the usual bytes of a thread's stack, of printf's buffer and of the heap
# These ask for private interfaces, and do without. The last is how CMake looks for a GPU while it configures.
_BUILD_TOOLS = ("libnvrtc", "libnvJitLink", "libnvvm", "CMakeDetermineCompiler")
_MATH_LIBRARIES = ("libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver", "libcusparse", "libnccl", "libnpp")


class ContextCalls(DriverState):
    def cuInit(self, flags: int) -> None:
        demand(flags == 0)
        self.initialized = True

    def cuDriverGetVersion(self, out: int) -> None:
        store(out, self.device.driver_version, c_int)

    def cuGetErrorName(self, status: int, out: int) -> None:
        store_lasting_text(out, known_status(status).driver_name)

    def cuGetErrorString(self, status: int, out: int) -> None:
        store_lasting_text(out, meaning_of(status))

    def cuGetExportTable(self, caller: int) -> None:
        """libcuda passes the path of the file that asked."""
        name = os.path.basename(read_name(caller))
        if name.startswith(_BUILD_TOOLS):
            raise FailedCall(CudaStatus.NOT_SUPPORTED)
        if name.startswith(_MATH_LIBRARIES):
            raise NotSimulated(f"{name} cannot run, since it needs the private interfaces of NVIDIA's driver")
        if name.startswith("libcudart"):
            raise NotSimulated(
                f"NVIDIA's own {name} was loaded, and it needs NVIDIA's driver;"
                " link with no RPATH to it, and put the nvcc of that release first on PATH"
            )
        raise NotSimulated(
            f"{name} has NVIDIA's runtime linked statically, which needs NVIDIA's driver;"
            " relink it with -cudart shared (in CMake, -DCMAKE_CUDA_RUNTIME_LIBRARY=Shared)"
        )

    cuProfilerStart = cuProfilerStop = DriverState._ignore

    # The device

    def cuDeviceGetCount(self, out: int) -> None:
        store(out, 1, c_int)

    def cuDeviceGet(self, out: int, ordinal: int) -> None:
        self._check_device(ordinal)
        store(out, ordinal, c_int)

    def cuDeviceGetName(self, out: int, size: int, device: int) -> None:
        self._check_device(device)
        store_text(out, size, self.device.name)

    def cuDeviceGetUuid(self, out: int, device: int) -> None:
        self._check_device(device)
        demand(out)
        ctypes.memmove(out, _UUID, len(_UUID))

    def cuDeviceGetPCIBusId(self, out: int, size: int, device: int) -> None:
        self._check_device(device)
        demand(size > len(BUS_ID))
        store_text(out, size, BUS_ID)

    def cuDeviceTotalMem(self, out: int, device: int) -> None:
        self._check_device(device)
        store(out, self.device.memory_bytes)

    def cuDeviceComputeCapability(self, major: int, minor: int, device: int) -> None:
        self._check_device(device)
        store(major, self.device.sm // 10, c_int)
        store(minor, self.device.sm % 10, c_int)

    def cuDeviceGetAttribute(self, out: int, attribute: int, device: int) -> None:
        self._check_device(device)
        store(out, self.device.attributes.get(attribute, 0), c_int)

    def cuDeviceCanAccessPeer(self, out: int, device: int, peer: int) -> None:
        self._check_device(device | peer)
        store(out, False, c_int)

    # Contexts

    def _reset_if_no_context_is_left(self) -> None:
        if not self.retained and not self.created_contexts:
            self._reset()

    def cuDevicePrimaryCtxRetain(self, out: int, device: int) -> None:
        self._check_device(device)
        store(out, PRIMARY_CONTEXT)
        self.retained += 1

    def cuDevicePrimaryCtxRelease(self, device: int) -> None:
        self._check_device(device)
        demand(self.retained, CudaStatus.INVALID_CONTEXT)
        self.retained -= 1
        self._reset_if_no_context_is_left()

    def cuDevicePrimaryCtxReset(self, device: int = 0) -> None:
        self._check_device(device)
        self._reset()

    def cuDevicePrimaryCtxGetState(self, device: int, flags: int, active: int) -> None:
        self._check_device(device)
        store(flags, 0, c_int)
        store(active, self.retained > 0, c_int)

    def cuCtxCreate(self, out: int, *arguments: int) -> None:
        self._check_device(arguments[-1])  # the arguments before it differ between releases
        context = next(self._handles)
        store(out, context)
        self.created_contexts.add(context)
        self.stack.append(context)

    def cuCtxDestroy(self, context: int) -> None:
        demand(context in self.created_contexts, CudaStatus.INVALID_CONTEXT)
        self.created_contexts.remove(context)
        if self.stack[-1:] == [context]:
            self.stack.pop()
        self._reset_if_no_context_is_left()

    def cuCtxDetach(self, context: int) -> None:
        """pycuda's destructor calls this for any context, the primary one too."""
        if context == PRIMARY_CONTEXT:
            self.cuDevicePrimaryCtxRelease(0)
            del self.stack[-1:]
        else:
            self.cuCtxDestroy(context)

    def cuCtxPushCurrent(self, context: int) -> None:
        demand(self._is_alive(context), CudaStatus.INVALID_CONTEXT)
        self.stack.append(context)

    def cuCtxPopCurrent(self, out: int) -> None:
        demand(self.stack, CudaStatus.INVALID_CONTEXT)
        context = self.stack.pop()
        if out:
            store(out, context)

    def cuCtxSetCurrent(self, context: int) -> None:
        demand(context == 0 or self._is_alive(context), CudaStatus.INVALID_CONTEXT)
        self.stack[-1:] = [context] if context else []

    def cuCtxGetCurrent(self, out: int) -> None:
        store(out, self.stack[-1] if self.stack else 0)

    def cuCtxGetDevice(self, out: int, context: int = 0) -> None:
        if not context:
            self._check_context()
        store(out, 0, c_int)

    def cuCtxGetApiVersion(self, context: int, out: int) -> None:
        store(out, 3020, c_int)  # every context has been of this version since CUDA 3.2

    def cuCtxGetFlags(self, out: int) -> None:
        store(out, 0, c_int)

    def cuCtxGetLimit(self, out: int, limit: int) -> None:
        store(out, _LIMITS.get(limit, 0))

    def cuCtxSynchronize(self, context: int = 0) -> None:
        self._wait()

    cuDevicePrimaryCtxSetFlags = cuCtxSetFlags = cuCtxSetLimit = DriverState._ignore
    cuCtxSetCacheConfig = cuCtxSetSharedMemConfig = cuCtxResetPersistingL2Cache = DriverState._ignore
