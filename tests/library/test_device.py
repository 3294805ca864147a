"""Device arrays on the stand-in driver. pycuda's are real; `posing` says what the others are."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import gpukit
from gpukit.backends import driver
from gpukit.backends.choice import own_target
from gpukit.backends.cuda import Cuda
from gpukit.dtypes import F32
from gpukit.layouts import Placeholder
from gpukit.ops import OPS
from gpukit.runtime.jobs import Job
from gpukit.targets import TARGETS
from tests.library import posing, test_on_gpu
from tests.library.cases import CASES, REFUSALS, attention_of, numbers
from tests.library.tensors import check_gradients, leaves
from tests.standin.driver import L2_BYTES, the_driver

# All that a warm call may ask of the driver. A graph can capture each, or ignores it.
QUEUEING = {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel", "cuMemsetD32Async", "cuTensorMapEncodeTiled"}


def check_kind(give, take):
    for case in CASES.values():
        case(give, take)
    for cause, call in REFUSALS.items():
        with pytest.raises(gpukit.InputError, match=cause):
            call(give)


def check_warm_calls_only_queue(give, take, stream):
    stand_in = the_driver()
    stand_in.calls.clear()
    stand_in.streams_used.clear()
    for case in CASES.values():
        case(give, take)
    assert stand_in.calls.keys() <= QUEUEING and stand_in.streams_used == {stream} and not stand_in.stack


def check_a_warm_training_step_only_queues(torch, stream):
    """So a graph can capture it. These gradients go through the dispatcher to the driver."""
    from tests.library.torch_attention import attention

    stand_in = the_driver()
    inputs = leaves(torch, *[(1, 1, 4, 16)] * 3, dtype="float16")
    for _ in range(2):
        stand_in.calls.clear()
        stand_in.streams_used.clear()
        check_gradients(torch, partial(gpukit.attention, kv_len=[3]), partial(attention, kv_len=[3]), inputs, 4e-3)
    assert stand_in.calls.keys() <= QUEUEING and stand_in.streams_used == {stream} and not stand_in.stack


def pycuda_after(start):
    importlib.import_module(f"pycuda.{start}")
    return importlib.import_module("pycuda.gpuarray")


@pytest.mark.standin
def test_pytorch(has_torch):
    sys.modules["pycuda"] = None  # it is not needed
    torch, current = posing.torch_on_the_gpu()

    def give(array):
        whole = array if array.base is None else array.base
        offset = (array.ctypes.data - whole.ctypes.data) // array.itemsize
        return torch.from_numpy(whole).as_strided(array.shape, [s // array.itemsize for s in array.strides], offset)

    check_kind(give, torch.Tensor.numpy)
    current.stream = posing.new_stream()
    check_warm_calls_only_queue(give, torch.Tensor.numpy, current.stream)

    check_a_warm_training_step_only_queues(torch, current.stream)

    bits = torch.arange(256, dtype=torch.uint8).view(8, 32)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        y = gpukit.transpose(bits.view(dtype))
        assert y.dtype == dtype and torch.equal(y.view(torch.uint8), bits.T)
    with pytest.raises(gpukit.InputError, match="float8_e4m3fnuz are not supported"):
        gpukit.transpose(bits.view(torch.float8_e4m3fnuz))

    x = torch.nn.Parameter(torch.randn(8, 40).bfloat16())
    with torch.no_grad():
        assert torch.equal(gpukit.transpose(x[:, 1:]), x[:, 1:].T)
        version = x._version
        gpukit.softmax(torch.zeros_like(x), out=x)
        assert x._version > version
    with pytest.raises(gpukit.InputError, match="operand 0 needs a gradient"):
        gpukit.einsum("ij->ji", x[:, 1:])

    with torch.autograd.forward_ad.dual_level():
        plain = torch.ones(2, 2)
        assert gpukit.matmul(plain, plain).tolist() == [[2, 2], [2, 2]]
        with pytest.raises(gpukit.InputError, match="b is a dual tensor"):  # the same layouts, so this call is warm
            gpukit.matmul(plain, torch.autograd.forward_ad.make_dual(plain, plain))

    with pytest.raises(gpukit.InputError, match="x is sparse"):
        gpukit.transpose(torch.eye(2).to_sparse())

    a = torch.ones(2, 2)
    elsewhere = torch.ones(2, 2)
    at_home = torch.ones(2, 2)
    elsewhere.gpu = 1
    at_home.stays_on_the_host = True
    cupy, _ = posing.cupy_on_the_gpu()
    for cause, other in {
        "a on GPU 0, b on GPU 1": elsewhere,
        "a is on a GPU, and b is not": at_home,
        "a is from PyTorch and b from CuPy": cupy.ndarray(numbers(2, 2)),
    }.items():
        with pytest.raises(gpukit.InputError, match=cause):
            gpukit.matmul(a, other)
    with pytest.raises(gpukit.InputError, match="the simulator cannot reach"):
        gpukit.matmul(a, a, backend="sim")
    with pytest.raises(gpukit.InputError, match="b is on a GPU"):
        gpukit.matmul(numbers(2, 2), cupy.ndarray(numbers(2, 2)), backend="sim")


@pytest.mark.standin
def test_cupy():
    cupy, current = posing.cupy_on_the_gpu()
    check_kind(cupy.ndarray, lambda result: result.array)
    current.ptr = posing.new_stream()
    check_warm_calls_only_queue(cupy.ndarray, lambda result: result.array, current.ptr)

    whole = numbers(4, 8)
    gpukit.transpose(cupy.ndarray(whole[::-1, ::2]), out=cupy.ndarray(whole[:, 1::2]))  # they interleave
    assert np.array_equal(whole[:, 1::2], whole[::-1, ::2].T)
    with pytest.raises(gpukit.InputError, match="overlaps x"):  # the same layouts, so this call is warm
        gpukit.transpose(cupy.ndarray(whole[::-1, ::2]), out=cupy.ndarray(whole[:, ::2]))


@pytest.mark.standin
def test_offsets_and_page_numbers_on_the_gpu_are_not_read_by_the_host():
    """The host refuses the same values in its own memory. On the GPU they are clamped, so no access faults."""
    gpuarray = pycuda_after("autoinit")
    q = numbers(4, 1, 8, dtype="f2")
    pool = numbers(2, 1, 2, 8, dtype="f2")
    offsets = np.int32([0, 2**30, -7])
    paged = {"page_table": np.int32([[1, 2**30], [-9, 0]]), "kv_len": np.int32([4, 3])}
    for cause, operands, arrays in (
        ("cu_seqlens_q runs from 0 to -7", (q, q, q), {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}),
        (r"page_table\[0, 1\] is 1073741824", (pool, pool, pool), paged),
    ):
        with pytest.raises(gpukit.InputError, match=cause):
            gpukit.attention(*operands, **arrays)
        on_the_gpu = {name: gpuarray.to_gpu(array) for name, array in arrays.items()}
        operands = [*map(gpuarray.to_gpu, operands)]
        the_driver().calls.clear()
        o = gpukit.attention(*operands, **on_the_gpu)
        assert not [name for name in the_driver().calls if "Memcpy" in name or "Synchronize" in name]
        assert np.isfinite(o.get()).all()


@pytest.mark.standin
def test_pycuda():
    gpuarray = pycuda_after("autoprimaryctx")
    for case in CASES.values():
        case(lambda array: gpuarray.to_gpu(array.copy()), gpuarray.GPUArray.get)
    pool = importlib.import_module("pycuda.tools").DeviceMemoryPool()
    x = numbers(5, 9, dtype=ml_dtypes.bfloat16)
    theirs = gpuarray.to_gpu(x, pool.allocate)
    y = gpukit.transpose(theirs[1:, 3:])
    assert pool.active_blocks == 2 and np.array_equal(y.get(), x[1:, 3:].T)
    with ThreadPoolExecutor(1) as threads:  # where no context is current
        threads.submit(gpukit.transpose, theirs[:4, :6], out=y).result()
    assert np.array_equal(y.get(), x[:4, :6].T)


@pytest.mark.standin
def test_any_library_that_exports_its_arrays():
    gpuarray = pycuda_after("autoinit")
    check_kind(posing.WithInterface, lambda result: result.get() if hasattr(result, "get") else result.array)
    x = numbers(6, 10)[::-1, 1::2]
    frozen = np.zeros((5, 6), np.float32)
    frozen.flags.writeable = False
    for kind in (posing.WithInterface, posing.WithDlpack, posing.WithOldDlpack):
        assert np.array_equal(gpukit.transpose(kind(x)).get(), x.T)
    for kind in (posing.WithInterface, posing.WithDlpack):
        with pytest.raises(gpukit.InputError, match="out is read-only"):
            gpukit.transpose(kind(x), out=kind(frozen))

    stream = posing.new_stream()
    out = gpuarray.empty((5, 6), np.float32)
    the_driver().streams_used.clear()
    gpukit.transpose(posing.WithInterface(x, stream), out=out)
    assert the_driver().streams_used == {stream}
    with pytest.raises(gpukit.InputError, match="different streams"):
        gpukit.transpose(posing.WithInterface(x, stream), out=posing.WithDlpack(frozen.copy()))
    liar = posing.WithInterface(x)
    liar.__cuda_array_interface__["data"] = 4096, False
    with pytest.raises(gpukit.InputError, match="not in a GPU's memory"):
        gpukit.transpose(liar)


@pytest.mark.standin
def test_an_array_whose_interface_names_no_stream_is_waited_for():
    pycuda_after("autoinit")
    x = numbers(4, 4)
    assert np.array_equal(gpukit.transpose(posing.StillComputing(x)).get(), x.T)
    with pytest.raises(gpukit.InputError, match="out is read-only"):
        gpukit.transpose(posing.StillComputing(x), out=posing.StillComputing(x))
    without_dlpack = posing.WithInterface(x)
    without_dlpack.__cuda_array_interface__["version"] = 2
    assert np.array_equal(gpukit.transpose(without_dlpack).get(), x.T)


@pytest.mark.standin
def test_the_tests_for_jax_pass_on_an_imitation():
    driver.probe()  # JAX has started the driver before it has an array
    jax = SimpleNamespace(device_put=posing.StillComputing)
    for case in test_on_gpu.READING_CASES:
        test_on_gpu.test_each_function_reads_jax_arrays(jax, case)
    test_on_gpu.test_a_jax_array_is_not_written(jax)


@pytest.mark.standin(sm=90)
def test_tensor_maps_follow_their_addresses_from_several_threads():
    cupy, _ = posing.cupy_on_the_gpu()
    sys.setswitchinterval(1e-5)
    b = numbers(64, 64, dtype="f2")
    inputs = [numbers(64, 64, dtype="f2") + np.float16(index) for index in range(8)]
    theirs = cupy.ndarray(b)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda a: gpukit.matmul(cupy.ndarray(a), theirs, variant="wgmma"), inputs))
    for a, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result.array, a.astype(float) @ b, rtol=2e-3, atol=2e-3)

    encoded = the_driver().calls["cuTensorMapEncodeTiled"]
    for _ in range(3):
        gpukit.matmul(cupy.ndarray(inputs[0]), theirs, variant="wgmma", out=results[0])
    assert encoded > len(inputs) and the_driver().calls["cuTensorMapEncodeTiled"] <= encoded + 3

    q = numbers(1, 1, 130, 64, dtype="f2")
    o = gpukit.attention(*[cupy.ndarray(q)] * 3, kv_len=cupy.ndarray(np.array([999])), variant="wgmma")
    np.testing.assert_allclose(o.array, attention_of(q, q, q, 130), atol=4e-3)  # a count on the GPU is clamped


@pytest.mark.standin(sm=90)
def test_a_persistent_grid_fits_the_gpu_that_is_there():
    device = driver.probe()
    for target in (Cuda().target, own_target(None), own_target("sm_90"), own_target("sm_80")):
        assert (target.gpu.sms, target.gpu.l2_bytes) == (device.sms, L2_BYTES)
    assert (Cuda().target.gpu.name, own_target("sm_100")) == ("H100", TARGETS["sm_100"])
    job = Job.of(OPS["matmul"].create({"m": 4096, "n": 4096, "k": 4096, "dtype": "f16"}, {}), Cuda().target)
    assert job.plan.launches[0].grid == (device.sms, 1, 1)


def test_a_placeholder_is_never_read():
    view = Placeholder.at(4096, F32, (4, 8), (32, 4), False)[::2]
    assert f"{view} {view!r}" == "<float32[2, 8] on a GPU> <float32[2, 8] on a GPU>"
    with pytest.raises(TypeError):
        np.isnan(view)
