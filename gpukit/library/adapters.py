"""An adapter for each library whose arrays a call takes.

No library is imported here: a caller who holds one of its arrays has imported it already.
"""

import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpukit.backends import driver
from gpukit.backends.context import DeviceContext, primary_context
from gpukit.backends.pycuda_binding import pycuda_context_getter
from gpukit.dtypes import DTYPES, U8, Array, DType, dtype_of
from gpukit.errors import InputError
from gpukit.layouts import Layout
from gpukit.library.exports import LEGACY_STREAM, export, is_on_cuda
from gpukit.ops.problem import check_rank
from gpukit.targets import VECTOR_BYTES

_ON_HOST = (np.ndarray, list, int)
_SKEW_MASK = VECTOR_BYTES - 1


class ArraySignature(NamedTuple):
    """All that a plan depends on in a device array.

    The type and the strides are in its own library's terms, which are the quickest to fetch and to hash.
    """

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    skew: int  # its address modulo 16
    ordinal: int | None  # of its GPU, if that is known
    writable: bool


# An ArraySignature as a plain tuple. A warm call only hashes it, and naming the fields would cost 0.15 us an array.
SignatureKey = tuple[Any, tuple[int, ...], tuple[int, ...], int, int | None, bool]


class ArrayAdapter:
    """How gpukit reads and allocates one library's arrays.

    This base class serves NumPy arrays and lists, and device arrays of any library that has no subclass. It reads
    those through the CUDA array interface or DLPack, and allocates their outputs with pycuda.
    """

    name = "another library"

    def is_on_device(self, array: Any) -> bool:
        return not isinstance(array, _ON_HOST) and is_on_cuda(array)

    def is_recorded(self, first: Any, given: dict[str, Any]) -> bool:
        """Whether autograd or a tracer follows what is done to these arrays, so that a call must be a custom op."""
        return False

    def on_host(self, name: str, array: Any) -> Array:
        """A host array as NumPy's, sharing its memory where it has any. `name` is for messages."""
        if self.is_on_device(array):
            raise InputError(f"{name} is on a GPU, and this call works in host memory; put all its arrays on one side")
        if hasattr(array, "mask") and isinstance(array, np.ma.MaskedArray):  # asarray would drop its mask in silence
            raise InputError(f"{name} is a masked array; pass the data and the mask apart")
        if hasattr(array, "todense"):
            raise InputError(f"{name} is sparse, and gpukit takes only dense arrays; pass {name}.todense()")
        try:
            is_foreign = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
            converted = np.from_dlpack(array) if is_foreign else np.asarray(array)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{name} cannot be read as an array: {cause}") from error
        if converted is not array and converted.ndim == 0 and converted.dtype.kind in "OSU":  # NumPy only wrapped it
            raise InputError(f"{name} must be an array, not {type(array).__name__}")
        return converted

    def from_host(self, array: Array) -> Any:
        """A NumPy result as this library's host array."""
        return array

    def mark_written(self, array: Any) -> None:
        """Tells the library that a kernel has changed one of the caller's arrays."""

    def read(self, name: str, array: Any) -> tuple[int, SignatureKey]:
        """A device array's address and signature."""
        address, dtype, shape, strides, writable, _stream = export(array)
        if 0 in shape:  # its address need not be one that the driver knows
            return 0, ArraySignature(dtype, shape, strides, 0, None, writable)
        ordinal = driver.owner_of(address).ordinal
        return address, ArraySignature(dtype, shape, strides, address & _SKEW_MASK, ordinal, writable)

    def dtype_and_byte_strides(self, dtype: Any, strides: tuple[int, ...]) -> tuple[DType, tuple[int, ...]]:
        """A signature's type and strides in gpukit's terms."""
        if not isinstance(dtype, DType):
            dtype = dtype_of(np.empty(0, dtype))
        return dtype, strides

    def context(self, ordinal: int | None) -> DeviceContext | None:
        """The context of a call on arrays on this GPU. None means the context that owns their memory."""
        return None

    def stream(self, arrays: Iterable[Any], ordinal: int) -> int:
        """The stream on which to queue a call on these arrays."""
        streams = {export(array).stream for array in arrays} - {None}
        if len(streams) > 1:
            raise InputError("the arrays are in use on different streams; order them, and export them on one")
        return next(filter(None, streams), LEGACY_STREAM)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        """A dense array from the caller's allocator, and its address."""
        array = _gpuarray()(shape, dtype.numpy)
        return array, int(array.gpudata or 0)

    def scratch(self, like: Any, size: int) -> tuple[Any, int]:
        """An object that owns `size` bytes, and their address. The caller never sees it, so it need not be an array."""
        return self.empty(like, (size,), U8)


class PycudaAdapter(ArrayAdapter):
    """Like pycuda's own operations, a call works in the current context and on the default stream."""

    name = "pycuda"

    def __init__(self) -> None:
        self._current_context = pycuda_context_getter()

    def is_on_device(self, array: Any) -> bool:
        return True

    def read(self, name: str, array: Any) -> tuple[int, SignatureKey]:
        address = int(array.gpudata or 0)
        return address, (array.dtype, array.shape, array.strides, address & _SKEW_MASK, None, True)

    def context(self, ordinal: int | None) -> DeviceContext | None:
        return self._current_context()

    def stream(self, arrays: Iterable[Any], ordinal: int) -> int:
        return driver.DEFAULT_STREAM

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        # The arguments after the allocator are base, gpudata and strides. pycuda is slow to work out the last.
        array = _gpuarray()(shape, dtype.numpy, like.allocator, None, None, _dense_strides(shape, dtype))
        return array, int(array.gpudata or 0)

    def scratch(self, like: Any, size: int) -> tuple[Any, int]:
        memory = like.allocator(size)
        return memory, int(memory)


class _RuntimeAdapter(ArrayAdapter):
    """For libraries that use the CUDA runtime, and so work in each GPU's primary context."""

    context = staticmethod(primary_context)  # their signatures always name a GPU


class CupyAdapter(_RuntimeAdapter):
    name = "CuPy"

    def __init__(self) -> None:
        self._cupy: Any = sys.modules["cupy"]

    def is_on_device(self, array: Any) -> bool:
        return True

    def read(self, name: str, array: Any) -> tuple[int, SignatureKey]:
        memory = array.data
        address = memory.ptr
        return address, (array.dtype, array.shape, array.strides, address & _SKEW_MASK, memory.device_id, True)

    def stream(self, arrays: Iterable[Any], ordinal: int) -> int:
        stream: int = self._cupy.cuda.get_current_stream(ordinal).ptr
        return stream

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        with like.device:
            array = self._cupy.empty(shape, dtype.numpy)
        return array, array.data.ptr


class TorchAdapter(_RuntimeAdapter):
    name = "PyTorch"

    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        self._torch_dtypes = {dtype: getattr(self._torch, dtype.numpy_name) for dtype in DTYPES}
        self._complex = self._torch.complex64
        self._forward_ad = self._torch.autograd.forward_ad
        self._gpukit_dtypes = {theirs: dtype for dtype, theirs in self._torch_dtypes.items()}
        # Bound once, since every call uses them.
        self._plain_types = (self._torch.Tensor, self._torch.nn.Parameter)
        self._is_grad_enabled = self._torch.is_grad_enabled
        self._count_dispatch_modes = self._torch._C._len_torch_dispatch_stack
        self._is_jit_tracing = self._torch._C._is_tracing

    def is_on_device(self, array: Any) -> bool:
        on_device: bool = array.is_cuda
        return on_device

    def is_recorded(self, first: Any, given: dict[str, Any]) -> bool:
        """A subclass, such as a fake tensor, may have no memory, and only the dispatcher can ask it what to do."""
        if type(first) not in self._plain_types or self._count_dispatch_modes() or self._is_jit_tracing():
            return True
        if self._is_grad_enabled():
            for array in given.values():
                if getattr(array, "requires_grad", False):
                    return True
        is_meta: bool = first.is_meta
        return is_meta

    def _check(self, name: str, tensor: Any) -> None:
        """Refuses a tensor whose meaning is more than the values in its memory."""
        if tensor.requires_grad and self._is_grad_enabled():
            raise InputError(f"{name} needs a gradient, and this call has none; detach it or use no_grad()")
        if tensor.layout is not self._torch.strided or tensor.is_nested:
            raise InputError(f"{name} is sparse or nested, and gpukit takes only dense tensors")
        if self._forward_ad.unpack_dual(tensor).tangent is not None:
            raise InputError(f"{name} is a dual tensor, and gpukit would drop its tangent; pass its primal")
        if tensor.is_conj() or tensor.is_neg():
            raise InputError(f"{name} is a conjugated or negated view; call resolve_conj() or resolve_neg() first")

    def on_host(self, name: str, array: Any) -> Array:
        if not array.is_cpu:
            raise InputError(f"{name} is on {array.device}, and this call works in host memory")
        self._check(name, array)
        check_rank(name, array.shape, 0)
        dtype = self._gpukit_dtype(array.dtype)
        tensor = array.detach()
        try:
            bits: Array = tensor.view(self._torch_dtypes[dtype.storage]).numpy()
        except RuntimeError as error:
            raise InputError(f"{name} has no memory of its own that a kernel could use") from error
        return bits.view(dtype.numpy)

    def from_host(self, array: Array) -> Any:
        dtype = dtype_of(array)
        bits = array.view(dtype.storage.numpy)  # PyTorch does not know the types of ml_dtypes
        return self._torch.from_numpy(bits).view(self._torch_dtypes[dtype])

    def mark_written(self, array: Any) -> None:
        """Raises the tensor's version, so that autograd notices if it had saved the old contents."""
        self._torch.autograd.graph.increment_version(array)

    def read(self, name: str, array: Any) -> tuple[int, SignatureKey]:
        dtype = array.dtype
        may_be_dual = self._forward_ad._current_level >= 0  # inside a dual_level(); unpack_dual is too slow to ask
        # `_check` is slow, so it runs only for a tensor that might fail it.
        if array.requires_grad or array.is_neg() or dtype is self._complex or may_be_dual:
            self._check(name, array)
        try:
            address = array.data_ptr()
            return address, (dtype, array.shape, array.stride(), address & _SKEW_MASK, array.get_device(), True)
        except RuntimeError as error:
            self._check(name, array)
            raise InputError(f"{name} has no memory of its own that a kernel could use") from error

    def dtype_and_byte_strides(self, dtype: Any, strides: tuple[int, ...]) -> tuple[DType, tuple[int, ...]]:
        own = self._gpukit_dtype(dtype)
        return own, tuple(stride * own.size for stride in strides)

    def _gpukit_dtype(self, dtype: Any) -> DType:
        if dtype not in self._gpukit_dtypes:
            raise InputError(f"tensors of {dtype} are not supported; use {', '.join(map(str, DTYPES))}")
        return self._gpukit_dtypes[dtype]

    def stream(self, arrays: Iterable[Any], ordinal: int) -> int:
        # What PyTorch's own generated code calls. torch.cuda.current_stream builds an object for each answer.
        stream: int = self._torch._C._cuda_getCurrentRawStream(ordinal)
        return stream

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        # PyTorch parses separate extents in half the time of a tuple. With no extents, it needs the empty tuple.
        extents = shape or [()]
        theirs = self._torch_dtypes[dtype]
        tensor = like.new_empty(*extents) if theirs is like.dtype else like.new_empty(*extents, dtype=theirs)
        return tensor, tensor.data_ptr()

    def scratch(self, like: Any, size: int) -> tuple[Any, int]:
        tensor = like.new_empty(-(-size // like.itemsize))  # naming a type would take a third as long again
        return tensor, tensor.data_ptr()


GENERIC = ArrayAdapter()
# By the module and the name of the array class.
_ADAPTERS = {
    ("torch", "Tensor"): TorchAdapter,
    ("cupy", "ndarray"): CupyAdapter,
    ("pycuda.gpuarray", "GPUArray"): PycudaAdapter,
}


def adapter_for(array: Any) -> ArrayAdapter:
    return _adapter_for_type(array.__class__)


@functools.lru_cache(256)
def _adapter_for_type(array_type: type) -> ArrayAdapter:
    for (module, name), adapter_class in _ADAPTERS.items():
        if issubclass(array_type, getattr(sys.modules.get(module), name, ())):
            return _shared_instance(adapter_class)
    return GENERIC


@functools.cache
def _shared_instance(adapter_class: type[ArrayAdapter]) -> ArrayAdapter:
    """One adapter for each library, since it is part of a prepared call's key."""
    return adapter_class()


@functools.lru_cache(1024)
def _dense_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return tuple(stride * dtype.size for stride in Layout.dense(dtype, shape).strides)


@functools.cache
def _gpuarray() -> Any:
    """pycuda's array class."""
    return importlib.import_module("pycuda.gpuarray").GPUArray
