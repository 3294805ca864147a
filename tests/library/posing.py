"""Device arrays of libraries that are not here, or that have no CUDA here. All need the stand-in driver."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np

from gpukit.backends.context import primary_context
from gpukit.sanitize.driver.pointers import host_array
from gpukit.sim.engine.regions import Region
from tests.standin.driver import the_driver


def new_stream():
    stream = ctypes.c_void_p()
    with primary_context(0).current():
        assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(stream), 1) == 0
    return stream.value


def adopt(address, size, owner):
    """Makes host memory the stand-in's, at the same address. It is kept for good, so no two regions overlap."""
    stand_in = the_driver()
    with stand_in.lock:
        if size and not any(region.base == address for region in stand_in.memory.regions):
            stand_in.memory.add(Region(hex(address), "global", address, size, host_array(address, size)))
            stand_in.objects[address] = owner


def torch_on_the_gpu():
    """The real PyTorch, whose CPU tensors now claim to be on GPU 0. The second result holds the current stream."""
    import torch

    current = SimpleNamespace(stream=0)
    data_ptr = torch.Tensor.data_ptr

    def adopted(tensor):
        storage = tensor.untyped_storage()
        adopt(storage.data_ptr(), storage.nbytes(), storage)
        return data_ptr(tensor)

    torch.Tensor.is_cuda = property(lambda tensor: not hasattr(tensor, "stays_on_the_host"))
    torch.Tensor.get_device = lambda tensor: getattr(tensor, "gpu", 0)
    torch.Tensor.data_ptr = adopted
    torch._C._cuda_getCurrentRawStream = lambda ordinal: current.stream
    return torch, current


class Held:
    """A NumPy view whose memory is the stand-in's too."""

    def __init__(self, array):
        self.array = array
        whole = array if array.base is None else array.base
        adopt(whole.ctypes.data, whole.nbytes, whole)


class WithInterface(Held):
    def __init__(self, array, stream=None):
        super().__init__(array)
        self.__cuda_array_interface__ = {**array.__array_interface__, "version": 3, "stream": stream}


class WithDlpack(Held):
    """NumPy writes the capsule, so that gpukit's reading of the structures meets a real producer's."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        assert stream == 1
        return self.array.__dlpack__(max_version=max_version, copy=copy)


class WithOldDlpack(WithDlpack):
    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__()


class StillComputing(WithDlpack):
    """As JAX's: immutable, with version 2 of the interface. Its values arrive only once a stream waits for them."""

    def __init__(self, values):
        super().__init__(np.full_like(values, np.nan))
        self.values = values
        self.__cuda_array_interface__ = {**self.array.__array_interface__, "version": 2}
        self.__cuda_array_interface__["data"] = self.array.ctypes.data, True

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        assert stream == 1
        self.array[...] = self.values
        return self.array.__dlpack__()


def cupy_on_the_gpu():
    """A module with just those parts of CuPy's documented interface that gpukit uses."""
    current = SimpleNamespace(ptr=0)
    entered = []

    class Device:
        def __enter__(self):
            entered.append(self)

        def __exit__(self, *exception):
            entered.pop()

    class ndarray(Held):
        def __init__(self, array):
            super().__init__(array)
            self.dtype = array.dtype
            self.shape = array.shape
            self.strides = array.strides
            self.ndim = array.ndim
            self.data = SimpleNamespace(ptr=array.ctypes.data, device_id=0)
            self.device = Device()

    def empty(shape, dtype):
        assert entered, "CuPy allocates on the current device, which need not be the array's"
        return ndarray(np.empty(shape, dtype))

    cuda = SimpleNamespace(get_current_stream=lambda device_id: current)
    sys.modules["cupy"] = cupy = SimpleNamespace(ndarray=ndarray, empty=empty, cuda=cuda)
    return cupy, current
