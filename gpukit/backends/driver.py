"""The CUDA driver through ctypes: its prototypes, its errors in plain words, and the calls that keep no state.

Contexts, loading and launching use this and not pycuda. PyTorch's and CuPy's users need not have pycuda, and pycuda
cannot launch on a caller's stream, pass one pointer for each argument, or give out its module handles. It can also
crash where the driver is a stub, so `probe` comes before any use of it.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NewType

from gpukit.errors import DeviceError, GpukitError, InputError, MissingError, TooLargeError, UnsupportedError
from gpukit.targets import Target, target_for_device, target_named
from gpukit.tensor_maps import MAP_ALIGN, MAP_BYTES, SWIZZLES, TensorMap

DEFAULT_STREAM = 0

# A pointer-sized argument for a call that has no prototype, where ctypes would cut a bare int to 32 bits.
Handle = NewType("Handle", object)
handle: Callable[[int], Handle] = c_void_p.from_param  # type: ignore[assignment]

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_PROTOTYPES: dict[str, list[Any] | None] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetPCIBusId": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDeviceTotalMem_v2": [POINTER(c_size_t), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxGetDevice": [POINTER(c_int)],
    "cuCtxSynchronize": [],
    "cuPointerGetAttribute": [c_void_p, c_int, c_uint64],
    "cuModuleLoadDataEx": [POINTER(c_void_p), c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p)],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuFuncGetAttribute": [POINTER(c_int), c_int, c_void_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    # These get arguments that were converted beforehand, and checking them again doubles their cost.
    "cuLaunchKernel": None,
    "cuMemsetD32Async": None,
    "cuCtxPushCurrent_v2": None,
    "cuCtxPopCurrent_v2": None,
}

# From cuda.h.
_DEVICE_CLOCK_RATE = 13
_DEVICE_MULTIPROCESSOR_COUNT = 16
_DEVICE_MEMORY_CLOCK_RATE = 36
_DEVICE_GLOBAL_MEMORY_BUS_WIDTH = 37
_DEVICE_L2_CACHE_SIZE = 38
_DEVICE_COMPUTE_CAPABILITY_MAJOR = 75
_DEVICE_COMPUTE_CAPABILITY_MINOR = 76
_POINTER_CONTEXT = 1
_POINTER_DEVICE_ORDINAL = 9
# In the order of CUtensorMapDataType. A type that it lacks, such as i8 or fp8, goes as the unsigned one of its size.
_MAP_TYPE_TF32 = 11
_MAP_INTERLEAVE_NONE = 0
_MAP_L2_PROMOTION_128B = 2
_MAP_OOB_FILL_ZERO = 0

_ERRORS: dict[int, tuple[type[GpukitError], str]] = {
    2: (TooLargeError, "the GPU is out of memory"),
    34: (MissingError, "the CUDA library is a stub for linking, not a driver"),
    46: (DeviceError, "the GPU is busy, or reserved for another process"),
    100: (MissingError, "the NVIDIA driver sees no GPU"),
    200: (DeviceError, "the driver cannot read the compiled kernel"),
    209: (UnsupportedError, "the kernel was compiled for another GPU"),
    214: (DeviceError, "the GPU's memory has an uncorrectable error"),
    218: (DeviceError, "the driver refused the PTX"),
    221: (MissingError, "the driver's PTX compiler is not installed; install ptxas, or the whole driver"),
    222: (UnsupportedError, "the PTX version is newer than the driver; update the driver"),
    700: (DeviceError, "a kernel read or wrote outside its memory; the simulator can show where"),
    701: (DeviceError, "the block needs more registers or threads than the kernel can have"),
    702: (DeviceError, "a kernel ran past the display's time limit"),
    710: (DeviceError, "an assertion failed in a kernel"),
    714: (DeviceError, "a kernel overflowed or corrupted its stack"),
    715: (DeviceError, "a kernel ran an illegal instruction"),
    716: (DeviceError, "a kernel used a misaligned address; the simulator can show where"),
    717: (DeviceError, "a kernel used an address of the wrong state space; the simulator can show where"),
    719: (DeviceError, "a kernel trapped or faulted; the simulator can show where"),
    803: (MissingError, "the CUDA library and the kernel's NVIDIA module differ in version; reboot or reinstall"),
}


@dataclass(frozen=True)
class DeviceInfo:
    """What the driver says of one GPU."""

    ordinal: int
    name: str
    sm: int
    memory_bytes: int
    l2_bytes: int
    driver_version: str  # the newest CUDA that the driver supports, such as "13.0"
    bus_id: str
    sms: int
    clock_hz: int
    bus_bytes_per_s: int  # the memory's peak

    def target(self, arch: str | None = None) -> Target:
        """The target called `arch`, or else this GPU's.

        If its code can run here, it gets this GPU's SM count and L2 size, by which persistent kernels size their grids.
        """
        target = target_named(arch) if arch else target_for_device(self.sm)
        own = replace(target.gpu, sms=self.sms, l2_bytes=self.l2_bytes)
        return replace(target, gpu=own) if target.sm <= self.sm else target


@functools.cache
def library() -> ctypes.CDLL:
    """The driver's library, with the argument types of the calls that gpukit makes."""
    try:
        loaded = ctypes.CDLL(_LIBRARY)
        for name, argument_types in _PROTOTYPES.items():
            getattr(loaded, name).argtypes = argument_types
    except (OSError, AttributeError) as error:
        raise MissingError(f"no NVIDIA driver was found ({_LIBRARY} does not load)") from error
    return loaded


def _driver_text(status: int) -> str:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    return (text.value or b"unknown error").decode(errors="replace")


def error_for(status: int, subject: str = "", detail: str = "") -> GpukitError:
    """The exception for a CUresult. Its message is `subject: cause (CUDA error N): detail`."""
    error_type, cause = _ERRORS.get(status) or (DeviceError, _driver_text(status))
    parts = (subject, f"{cause} (CUDA error {status})", detail)
    return error_type(": ".join(part for part in parts if part))


def check(status: int, subject: str = "") -> None:
    if status:
        raise error_for(status, subject)


def error_from_text(text: str) -> GpukitError:
    """The exception for one of pycuda's, which hold the driver's text for a status but not its number."""
    for status in _ERRORS:
        if f"failed: {_driver_text(status)}" in text:
            return error_for(status)
    return DeviceError(" ".join(text.split()))


def probe(ordinal: int = 0) -> DeviceInfo:
    """Starts the driver and describes a GPU, or raises the reason that there is none. Makes no context."""
    cuda = library()
    check(cuda.cuInit(0))
    version = c_int()
    check(cuda.cuDriverGetVersion(byref(version)))
    device = c_int()
    check(cuda.cuDeviceGet(byref(device), ordinal))
    name = ctypes.create_string_buffer(256)
    check(cuda.cuDeviceGetName(name, len(name), device))
    memory = c_size_t()
    check(cuda.cuDeviceTotalMem_v2(byref(memory), device))
    bus_id = ctypes.create_string_buffer(32)
    cuda.cuDeviceGetPCIBusId(bus_id, len(bus_id), device)  # left empty by a GPU that is on no such bus

    def attribute(number: int) -> int:
        value = c_int()
        check(cuda.cuDeviceGetAttribute(byref(value), number, device))
        return value.value

    transfers_per_s = 2 * 1000 * attribute(_DEVICE_MEMORY_CLOCK_RATE)  # in kHz, and data moves on both clock edges
    return DeviceInfo(
        ordinal=ordinal,
        name=name.value.decode(errors="replace"),
        sm=10 * attribute(_DEVICE_COMPUTE_CAPABILITY_MAJOR) + attribute(_DEVICE_COMPUTE_CAPABILITY_MINOR),
        memory_bytes=memory.value,
        l2_bytes=attribute(_DEVICE_L2_CACHE_SIZE),
        driver_version=f"{version.value // 1000}.{version.value % 1000 // 10}",
        bus_id=bus_id.value.decode(errors="replace"),
        sms=attribute(_DEVICE_MULTIPROCESSOR_COUNT),
        clock_hz=1000 * attribute(_DEVICE_CLOCK_RATE),
        bus_bytes_per_s=transfers_per_s * attribute(_DEVICE_GLOBAL_MEMORY_BUS_WIDTH) // 8,
    )


def current_ordinal() -> int:
    """The number of the current context's GPU."""
    device = c_int()
    check(library().cuCtxGetDevice(byref(device)))
    return device.value


class MemoryOwner(NamedTuple):
    ordinal: int  # of the GPU
    context: int  # its handle; 0 for a pool's memory, which belongs to no context


def owner_of(address: int) -> MemoryOwner:
    ordinal = c_int()
    if library().cuPointerGetAttribute(byref(ordinal), _POINTER_DEVICE_ORDINAL, address):
        raise InputError(f"the array's address, {address:#x}, is not in a GPU's memory")
    context = c_void_p()
    library().cuPointerGetAttribute(byref(context), _POINTER_CONTEXT, address)
    return MemoryOwner(ordinal.value, context.value or 0)


def fill_words(address: int, word: int, count: int, stream: Handle) -> None:
    """Queues the writing of `count` copies of a 32-bit word."""
    if status := library().cuMemsetD32Async(handle(address), word, handle(count), stream):
        raise error_for(status)


def synchronize(subject: str = "") -> None:
    """Waits for the current context's work. This is where a kernel's fault is reported."""
    check(library().cuCtxSynchronize(), subject)


def has_faulted() -> bool:
    """Waits for the current context, and says whether it has had a fault. After one, every call there fails."""
    return bool(library().cuCtxSynchronize())


def tensor_map_encoder(tensor_map: TensorMap) -> Callable[[int], bytes]:
    """A function from the buffer's address to the bytes of its CUtensorMap. Only one thread at a time may call it."""
    encode_tiled = getattr(library(), "cuTensorMapEncodeTiled", None)
    if encode_tiled is None:
        raise UnsupportedError("tensor maps need a driver for CUDA 12 or later; update the driver")
    dtype = tensor_map.dtype
    rank = len(tensor_map.shape)
    map_type = _MAP_TYPE_TF32 if tensor_map.tf32 else tensor_map.type_number
    # The driver lists the innermost axis first, and takes no stride for it.
    global_dim = (c_uint64 * rank)(*map(int, reversed(tensor_map.shape)))
    global_strides = (c_uint64 * rank)(*(int(stride) * dtype.size for stride in reversed(tensor_map.strides[:-1])))
    box_dim = (c_uint * rank)(*map(int, reversed(tensor_map.box)))
    element_strides = (c_uint * rank)(*[1] * rank)
    geometry = (global_dim, global_strides, box_dim, element_strides)
    modes = (_MAP_INTERLEAVE_NONE, SWIZZLES.index(tensor_map.swizzle), _MAP_L2_PROMOTION_128B, _MAP_OOB_FILL_ZERO)

    room = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGN)
    aligned = (ctypes.c_char * MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % MAP_ALIGN)

    def encode(address: int) -> bytes:
        if status := encode_tiled(aligned, map_type, rank, c_void_p(address), *geometry, *modes):
            raise error_for(status, f"the tensor map of {tensor_map.buffer}")
        return aligned.raw

    return encode
