"""The status codes. The driver and the runtime number them alike, and name them differently."""

from enum import IntEnum

from gpukit.findings import Finding


class CudaStatus(IntEnum):
    """Each has its name in cuda.h, then its name in driver_types.h, and its meaning."""

    runtime_name: str
    meaning: str

    def __new__(cls, number: int, runtime_name: str = "", meaning: str = "") -> "CudaStatus":
        status = int.__new__(cls, number)
        status._value_ = number
        status.runtime_name = runtime_name
        status.meaning = meaning
        return status

    SUCCESS = 0, "cudaSuccess", "no error"
    INVALID_VALUE = 1, "cudaErrorInvalidValue", "invalid argument"
    OUT_OF_MEMORY = 2, "cudaErrorMemoryAllocation", "out of memory"
    NOT_INITIALIZED = 3, "cudaErrorInitializationError", "initialization error"
    NO_DEVICE = 100, "cudaErrorNoDevice", "no device"
    INVALID_DEVICE = 101, "cudaErrorInvalidDevice", "invalid device ordinal"
    INVALID_IMAGE = 200, "cudaErrorInvalidKernelImage", "invalid image"
    INVALID_CONTEXT = 201, "cudaErrorDeviceUninitialized", "invalid context"
    NO_BINARY_FOR_GPU = 209, "cudaErrorNoKernelImageForDevice", "no kernel image for the device"
    INVALID_PTX = 218, "cudaErrorInvalidPtx", "invalid PTX"
    UNSUPPORTED_PTX_VERSION = 222, "cudaErrorUnsupportedPtxVersion", "unsupported PTX version"
    FILE_NOT_FOUND = 301, "cudaErrorFileNotFound", "file not found"
    INVALID_HANDLE = 400, "cudaErrorInvalidResourceHandle", "invalid resource handle"
    ILLEGAL_STATE = 401, "cudaErrorIllegalState", "illegal state"
    NOT_FOUND = 500, "cudaErrorSymbolNotFound", "named symbol not found"
    NOT_READY = 600, "cudaErrorNotReady", "device not ready"
    ILLEGAL_ADDRESS = 700, "cudaErrorIllegalAddress", "an illegal memory access was encountered"
    LAUNCH_TIMEOUT = 702, "cudaErrorLaunchTimeout", "the launch timed out"
    ASSERT = 710, "cudaErrorAssert", "device-side assert triggered"
    HOST_MEMORY_ALREADY_REGISTERED = 712, "cudaErrorHostMemoryAlreadyRegistered", "memory is already registered"
    HOST_MEMORY_NOT_REGISTERED = 713, "cudaErrorHostMemoryNotRegistered", "memory is not registered"
    MISALIGNED_ADDRESS = 716, "cudaErrorMisalignedAddress", "misaligned address"
    LAUNCH_FAILED = 719, "cudaErrorLaunchFailure", "unspecified launch failure"
    COOPERATIVE_LAUNCH_TOO_LARGE = 720, "cudaErrorCooperativeLaunchTooLarge", "too many blocks in cooperative launch"
    NOT_SUPPORTED = 801, "cudaErrorNotSupported", "operation not supported"
    UNKNOWN = 999, "cudaErrorUnknown", "unknown error"
    # Only the runtime has these. The driver says INVALID_VALUE.
    INVALID_CONFIGURATION = 9, "cudaErrorInvalidConfiguration", "invalid configuration argument"
    INVALID_SYMBOL = 13, "cudaErrorInvalidSymbol", "invalid device symbol"
    MISSING_CONFIGURATION = 52, "cudaErrorMissingConfiguration", "the launch has no configuration"

    @property
    def driver_name(self) -> str:
        return f"CUDA_ERROR_{self.name}" if self else "CUDA_SUCCESS"


def known_status(number: int) -> CudaStatus:
    return CudaStatus(number) if number in list(CudaStatus) else CudaStatus.UNKNOWN


def meaning_of(number: int) -> str:
    """No two numbers have the same, since a client may tell them apart by their text."""
    return CudaStatus(number).meaning if number in list(CudaStatus) else f"error {number}"


class FailedCall(Exception):
    """Ends a call with this status."""

    def __init__(self, status: CudaStatus) -> None:
        self.status = status


class InvalidCall(FailedCall):
    """The program's own mistake. It is a finding, since programs seldom look at a status."""

    def __init__(self, finding: Finding, status: CudaStatus = CudaStatus.INVALID_VALUE) -> None:
        self.status = status
        self.finding = finding


class NotSimulated(FailedCall):
    """Work that the simulator cannot do, and why. It fails the run, whatever the program makes of the status."""

    def __init__(self, reason: str, status: CudaStatus = CudaStatus.NOT_SUPPORTED) -> None:
        self.status = status
        self.reason = reason


def demand(condition: object, status: CudaStatus = CudaStatus.INVALID_VALUE) -> None:
    if not condition:
        raise FailedCall(status)
