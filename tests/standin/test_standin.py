"""The stand-in has to refuse what a driver refuses, or the tests that stand on it show nothing."""

import ctypes
import importlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p

import pytest

from gpukit.backends.ptxas import assemble
from gpukit.sanitize.driver.status import CudaStatus
from gpukit.sanitize.native.build import LIBPYTHON
from gpukit.targets import TARGETS
from tests.backends.kernels import AXPY, POKE, RELAY, entry
from tests.conftest import require
from tests.standin.build import HERE


def started():
    cuda = ctypes.CDLL("libcuda.so.1")
    context = c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
    return cuda


def allocated(cuda, size):
    address = c_uint64()
    assert cuda.cuMemAlloc_v2(byref(address), c_size_t(size)) == 0
    return address


def loaded(cuda, kernel):
    module = c_void_p()
    function = c_void_p()
    assert cuda.cuModuleLoadData(byref(module), kernel.ptx.encode()) == 0
    assert cuda.cuModuleGetFunction(byref(function), module, kernel.name.encode()) == 0
    return module, function


def launch(cuda, function, *arguments, threads=1, shared=0, stream=None):
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    return cuda.cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, shared, stream, pointers, None)


def test_a_c_program_needs_only_lcuda(standin_env, tmp_path):
    require(".so" in LIBPYTHON.name and LIBPYTHON.exists(), "a C program needs a Python built with --enable-shared")
    subprocess.run(["cc", HERE / "axpy.c", "-lcuda", "-o", tmp_path / "axpy"], env=standin_env, check=True)
    result = subprocess.run(["./axpy"], cwd=tmp_path, env=standin_env, input=AXPY.ptx, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "12 24 36\n", "")


@pytest.mark.standin
def test_calls_need_the_driver_started_and_a_context_on_their_own_thread():
    cuda = ctypes.CDLL("libcuda.so.1")
    assert cuda.cuCtxSynchronize() == CudaStatus.NOT_INITIALIZED
    assert cuda.cuInit(0) == 0
    assert cuda.cuCtxSynchronize() == CudaStatus.INVALID_CONTEXT
    assert started().cuCtxSynchronize() == 0
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(cuda.cuCtxSynchronize).result() == CudaStatus.INVALID_CONTEXT


@pytest.mark.standin(memory=1000)
def test_memory_is_limited_and_bounded():
    cuda = started()
    address = allocated(cuda, 600)
    assert cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(600)) == CudaStatus.OUT_OF_MEMORY
    assert cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(0)) == CudaStatus.INVALID_VALUE
    assert cuda.cuMemcpyHtoD_v2(address, bytes(601), c_size_t(601)) == CudaStatus.INVALID_VALUE
    assert [cuda.cuMemFree_v2(address) for _ in range(2)] == [0, CudaStatus.INVALID_VALUE]


@pytest.mark.standin
def test_handles_are_checked():
    cuda = started()
    module, function = loaded(cuda, POKE)
    arguments = (allocated(cuda, 4), c_uint64(0))
    assert launch(cuda, function, *arguments) == 0
    assert launch(cuda, module, *arguments) == CudaStatus.INVALID_HANDLE
    assert launch(cuda, function, *arguments, stream=module) == CudaStatus.INVALID_HANDLE
    assert cuda.cuModuleGetFunction(byref(c_void_p()), module, b"absent") == CudaStatus.NOT_FOUND
    assert cuda.cuModuleUnload(module) == 0
    assert launch(cuda, function, *arguments) == CudaStatus.INVALID_HANDLE


@pytest.mark.standin
def test_a_function_is_launched_only_in_its_own_context():
    cuda = started()
    _, function = loaded(cuda, POKE)
    arguments = (allocated(cuda, 4), c_uint64(0))
    other = importlib.import_module("pycuda.driver").Device(0).make_context()
    assert launch(cuda, function, *arguments) == CudaStatus.INVALID_HANDLE
    other.pop()
    assert launch(cuda, function, *arguments) == 0


@pytest.mark.standin(sm=75)
def test_launches_keep_to_the_limits_on_threads_and_shared_memory():
    cuda = started()
    _, function = loaded(cuda, RELAY)
    arguments = (allocated(cuda, 4), c_uint64(0))
    assert launch(cuda, function, *arguments, threads=1025, shared=4) == CudaStatus.INVALID_VALUE
    assert launch(cuda, function, *arguments, shared=47 * 1024) == 0
    assert launch(cuda, function, *arguments, shared=47 * 1024 + 1) == CudaStatus.INVALID_VALUE
    assert cuda.cuFuncSetAttribute(function, 8, 63 * 1024 + 1) == CudaStatus.INVALID_VALUE
    assert cuda.cuFuncSetAttribute(function, 8, 63 * 1024) == 0
    assert launch(cuda, function, *arguments, shared=63 * 1024) == 0


@pytest.mark.standin
def test_a_fault_shows_at_the_next_wait_and_then_lasts():
    cuda = started()
    assert launch(cuda, loaded(cuda, POKE)[1], allocated(cuda, 4), c_uint64(4)) == 0
    assert cuda.cuCtxSynchronize() == CudaStatus.ILLEGAL_ADDRESS
    assert cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(4)) == CudaStatus.ILLEGAL_ADDRESS


@pytest.mark.standin(sm=86)
def test_images_must_suit_the_device():
    cuda = started()
    cubins = {name: assemble(POKE, TARGETS[name]).cubin for name in ("sm_75", "sm_80", "sm_89")}
    expected = {
        cubins["sm_80"]: CudaStatus.SUCCESS,
        cubins["sm_75"]: CudaStatus.NO_BINARY_FOR_GPU,
        cubins["sm_89"]: CudaStatus.NO_BINARY_FOR_GPU,
        cubins["sm_80"].replace(b"poke", b"peek"): CudaStatus.INVALID_IMAGE,
        entry(target="sm_90", version="7.8").ptx.encode(): CudaStatus.INVALID_PTX,
        entry(version="9.1").ptx.encode(): CudaStatus.UNSUPPORTED_PTX_VERSION,
        b"no PTX": CudaStatus.INVALID_IMAGE,
    }
    statuses = [cuda.cuModuleLoadData(byref(c_void_p()), image) for image in expected]
    assert statuses == list(expected.values())


@pytest.mark.standin
def test_an_event_is_not_ready_until_the_host_has_waited():
    cuda = started()
    event = c_void_p()
    elapsed_time = getattr(cuda, "cuEventElapsedTime_v2", None) or cuda.cuEventElapsedTime
    assert cuda.cuEventCreate(byref(event), 0) == 0
    assert elapsed_time(byref(c_float()), event, event) == CudaStatus.INVALID_HANDLE
    assert cuda.cuEventRecord(event, None) == 0
    assert elapsed_time(byref(c_float()), event, event) == cuda.cuEventQuery(event) == CudaStatus.NOT_READY
    assert cuda.cuEventSynchronize(event) == cuda.cuEventQuery(event) == 0
