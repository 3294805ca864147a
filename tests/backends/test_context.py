"""Every kind of call leaves the driver's context stack, and pycuda's current context, as it found them."""

import ctypes
import importlib

import numpy as np
import pytest

import gpukit
from gpukit.backends.context import primary_context
from gpukit.backends.cuda import Cuda
from gpukit.sanitize.driver.functions import DriverModule
from gpukit.sanitize.driver.state import PRIMARY_CONTEXT
from tests.backends.test_timing import BRIEF
from tests.library import posing
from tests.library.cases import numbers
from tests.standin.driver import the_driver

pytestmark = pytest.mark.standin


def started_pycuda():
    pycuda = importlib.import_module("pycuda.driver")
    pycuda.init()
    return pycuda


def use_the_runtime():
    """As cudaSetDevice does for PyTorch and CuPy: the primary context replaces the top of the stack."""
    assert ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(ctypes.c_void_p(primary_context(0).handle)) == 0


def calls():
    """One for each way into the driver. Each checks its own result."""
    cupy, _ = posing.cupy_on_the_gpu()
    x = numbers(3, 5)

    def on_the_host():
        assert np.array_equal(gpukit.transpose(x), x.T)

    def on_cupy():
        assert np.array_equal(gpukit.transpose(cupy.ndarray(x)).array, x.T)

    def on_another_library():
        out = np.zeros((5, 3), np.float32)
        gpukit.transpose(posing.WithInterface(x), out=posing.WithInterface(out))
        assert np.array_equal(out, x.T)

    def timed():
        assert Cuda().time_copy(1000, effort=BRIEF).held

    def refused():
        with pytest.raises(gpukit.InputError, match="out has shape"):
            gpukit.transpose(posing.WithInterface(x), out=posing.WithInterface(x.copy()))

    return [on_the_host, on_cupy, on_another_library, timed, refused]


@pytest.mark.parametrize("has_own_context", [False, True])
@pytest.mark.parametrize("uses_the_runtime", [False, True])
def test_the_callers_contexts_come_back(has_own_context, uses_the_runtime):
    pycuda = started_pycuda()
    own = pycuda.Device(0).make_context() if has_own_context else None
    if uses_the_runtime:
        use_the_runtime()
    before = list(the_driver().stack)
    try:
        for call in calls():
            call()
            assert (the_driver().stack, pycuda.Context.get_current()) == (before, own), call.__name__
    finally:
        if own:
            own.pop()


def test_host_and_device_arrays_share_a_loaded_kernel():
    started_pycuda()
    for call in calls()[:3]:
        call()
    modules = [handle for handle, thing in the_driver().objects.items() if isinstance(thing, DriverModule)]
    assert [the_driver().owners[handle] for handle in modules] == [PRIMARY_CONTEXT]


def test_pycuda_arrays_run_in_the_users_own_contexts():
    pycuda = started_pycuda()
    gpuarray = importlib.import_module("pycuda.gpuarray")
    x = numbers(3, 5)
    for _ in range(2):
        own = pycuda.Device(0).make_context()
        try:
            y = gpukit.transpose(gpuarray.to_gpu(x))
            assert np.array_equal(y.get(), x.T)
            assert the_driver().stack == [own.handle] == [the_driver().owners[int(y.gpudata)]]
        finally:
            own.pop()
    assert the_driver().retained == 0

    with pytest.raises(gpukit.InputError, match="context that is not current on this thread"):
        gpukit.transpose(y)
