"""The CUDA backend, through the real pycuda, on the stand-in driver."""

import ctypes
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from gpukit.backends import ptxas
from gpukit.backends.context import primary_context
from gpukit.backends.cuda import Cuda
from gpukit.backends.driver import tensor_map_encoder
from gpukit.backends.simulator import Simulator
from gpukit.dtypes import BF16, E4M3, E5M2, F16, F64, I8, U8, U64
from gpukit.launchfile.check import check_launch_file
from gpukit.launchfile.reader import read_launch_file
from gpukit.layouts import address_of
from gpukit.plan import Buffer, Plan
from gpukit.sanitize.driver.functions import DriverModule
from gpukit.sim.units.tensor_map_encoding import encode
from gpukit.tensor_maps import TensorMap
from tests.backends.kernels import AXPY, CASES, GATHER, POKE, RELAY, SCAN, TRANSPOSE, entry, plan
from tests.standin.driver import L2_BYTES, the_driver

pytestmark = pytest.mark.standin


def loaded_as():
    return [
        "cubin" if thing.image.cubin else "ptx"
        for thing in the_driver().objects.values()
        if isinstance(thing, DriverModule)
    ]


def poked(backend, kernel=POKE):
    out = np.zeros(2, np.int32)
    backend.run(plan(kernel, "out", 4), {"out": Buffer(out)})
    return out.tolist()


@pytest.mark.standin(sm=87, memory=2**20, driver_version=12080)
def test_the_device_is_described():
    cuda = Cuda()
    assert (cuda.name, cuda.device.name, cuda.device.driver_version) == ("cuda", "Stand-in GPU", "12.8")
    assert (cuda.device.sm, cuda.target.name) == (87, "sm_86")
    assert (cuda.device.l2_bytes, cuda.free_bytes()) == (L2_BYTES, 2**20)


@pytest.mark.parametrize("image", ["cubin", "ptx"])
def test_results_equal_the_simulators(image):
    if image == "ptx":
        ptxas.find_ptxas = lambda: None
    x = np.random.default_rng(0).standard_normal((45, 70), np.float32)
    counts = np.arange(400, dtype=np.int32)
    work = (
        plan(TRANSPOSE, "x", "t", 45, 70, grid=(3, 2, 1), block=(32, 8, 1), scratch={"t": x.nbytes})
        + plan(AXPY, 2.0, "t", "y", x.size, grid=(3, 1, 1), block=(96, 1, 1))
        + plan(SCAN, "counts", "sums", 400, block=(400, 1, 1), shared=3200)
    )
    results = []
    for backend in (Cuda(), Simulator()):
        y = np.ones((70, 45), np.float32)
        sums = np.zeros_like(counts)
        shares = []
        buffers = {"x": Buffer(x, False), "counts": Buffer(counts, False), "y": Buffer(y), "sums": Buffer(sums)}
        outcome = backend.run(work, buffers, shares.append)
        assert (outcome.finished, outcome.findings, shares[-1]) == (True, [], 1)
        np.testing.assert_array_equal(y, 2 * x.T + 1)
        np.testing.assert_array_equal(sums, counts.cumsum())
        results.append(y.tobytes())
    assert results[0] == results[1]
    assert loaded_as() == [image] * 3


@pytest.mark.parametrize(("start", "step"), [(3, 1), (5, 3), (99, -2)])
def test_strided_and_misaligned_buffers_change_only_their_elements(start, step):
    source = np.arange(100, dtype=np.uint8)[start::step][:20]
    whole = np.zeros(100, np.uint8)
    source.flags.writeable = False
    buffers = {"source": Buffer(source, writable=False), "out": Buffer(whole[start::step][:20])}
    Cuda().run(plan(GATHER, "source", step, "out", step, block=(20, 1, 1)), buffers)
    np.testing.assert_array_equal(whole, np.where(np.isin(np.arange(100), source), np.arange(100), 0))


def test_device_addresses_are_as_misaligned_as_the_hosts():
    whole = np.zeros(600, np.uint8)
    buffers = {str(start): Buffer(whole[start:][:9:2][::-1], guard=start % 7) for start in range(100, 116)}
    with Cuda().load(Plan(), buffers) as resident:
        for name, buffer in buffers.items():
            assert resident.addresses[name] % 256 == address_of(buffer.array) % 16


@pytest.mark.parametrize("word", [-2, 5])
def test_a_write_into_a_guard_comes_back(word):
    whole = np.arange(100, 112, dtype=np.int32)
    expected = np.where(np.arange(12) == 4 + word, 7, whole)
    Cuda().run(plan(POKE, "out", 4 * word), {"out": Buffer(whole[4:8], guard=8)})
    np.testing.assert_array_equal(whole, expected)


def test_an_input_is_never_copied_back():
    x = np.zeros(1, np.int32)
    Cuda().run(plan(POKE, "x", 0), {"x": Buffer(x, writable=False)})
    assert x[0] == 0


def test_scratch_starts_poisoned():
    out = np.zeros(2, np.float32)
    Cuda().run(plan(GATHER, "s", 1, "out", 1, block=(8, 1, 1), scratch={"s": 8}), {"out": Buffer(out)})
    assert np.isnan(out).all()


def test_empty_buffers_and_scratch_are_allowed():
    empty = Buffer(np.empty((0, 3), np.float32))
    assert Cuda().run(plan(AXPY, 1.0, "s", "y", 0, scratch={"s": 0}), {"y": empty}).finished


def test_parameters_of_every_width_arrive():
    body = """
        ld.param.u64 %rd0, [out];
        ld.param.u8 %r0, [byte];
        ld.param.u16 %r1, [half];
        ld.param.u16 %r2, [brain];
        ld.param.u64 %rd1, [double];
        ld.param.u64 %rd2, [blob+16];
        st.global.v4.u32 [%rd0], {%r0, %r1, %r2, %r2};
        st.global.v2.u64 [%rd0+16], {%rd1, %rd2};
    """
    kernel = entry(body, byte=I8, out=U64, half=F16, double=F64, brain=BF16, blob=24)
    out = np.zeros(32, np.uint8)
    Cuda().run(plan(kernel, -1, "out", 1.0, 0.1, 1.0, bytes(16) + b"the end."), {"out": Buffer(out)})
    assert struct.unpack("4Id8s", out) == (0xFF, 0x3C00, 0x3F80, 0x3F80, 0.1, b"the end.")


def test_dynamic_shared_memory_past_48_kb():
    """48 KB alone needs asking for, beside the static 1 KB. A small launch must not undo a large one's request."""
    cuda = Cuda()
    for sizes in ([48], [162, 1]):
        outs = {str(kb): Buffer(np.zeros(1, np.int32)) for kb in sizes}
        cuda.run(sum((plan(RELAY, str(kb), 1024 * kb - 4, shared=1024 * kb) for kb in sizes), Plan()), outs)
        assert [out.array[0] for out in outs.values()] == [7] * len(sizes)


def test_a_kernel_is_loaded_once_for_the_process():
    assert poked(Cuda()) == poked(Cuda(), replace(POKE)) == [0, 7]
    assert len(loaded_as()) == 1
    assert poked(Cuda(), replace(POKE, ptx=POKE.ptx.replace(", 7;", ", 8;"))) == [0, 8]
    assert the_driver().calls["cuDevicePrimaryCtxRetain"] == 1


@pytest.mark.standin(driver_version=11080)
def test_the_driver_compiles_when_ptxas_is_newer_than_it():
    assert poked(Cuda()) == [0, 7]
    assert loaded_as() == ["ptx"]


@pytest.mark.standin(sm=99)
def test_the_driver_compiles_for_a_gpu_that_ptxas_does_not_know():
    assert poked(Cuda()) == [0, 7]
    assert loaded_as() == ["ptx"]


@pytest.mark.standin(sm=103)
def test_family_ptx_becomes_a_cubin_for_a_later_gpu_of_the_family():
    assert poked(Cuda(), replace(POKE, ptx=POKE.ptx.replace("6.3", "8.8").replace("sm_75", "sm_100f"))) == [0, 7]
    assert loaded_as() == ["cubin"]


def test_threads_share_the_backend_and_its_kernels():
    sys.setswitchinterval(1e-5)
    cuda = Cuda()
    together = threading.Barrier(4)

    def work(_):
        together.wait()
        return [poked(cuda) for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[[0, 7]] * 3] * 4
    assert len(loaded_as()) == 1
    assert not any(the_driver().stacks.values())
    assert the_driver().memory.regions == []


def test_another_librarys_context_stays_current():
    library = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    library.cuInit(0)
    library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    library.cuCtxSetCurrent(context)
    assert poked(Cuda()) == [0, 7]
    assert the_driver().stack == [context.value]


def test_a_resident_plan_launches_again_without_copies():
    x = np.ones(5, np.float32)
    y = np.zeros(5, np.float32)
    with Cuda().load(plan(AXPY, 2.0, "x", "y", 5), {"x": Buffer(x, False), "y": Buffer(y)}) as resident:
        for _ in range(3):
            resident.launch()
        assert not y.any()
        resident.fetch()
    assert y.tolist() == [6] * 5
    assert (the_driver().calls["cuMemcpyHtoD"], the_driver().calls["cuMemcpyDtoH"]) == (2, 1)


@pytest.mark.standin(sm=90)
@pytest.mark.parametrize("case", ["hopper-tma-bf16-sw32", "hopper-tma-tf32-sw128", "cluster-matmul"])
def test_the_driver_encodes_tensor_maps(case):
    checked = check_launch_file(read_launch_file(CASES / case), Cuda())
    assert (checked.findings, checked.compared) == ([], ["c"])
    assert the_driver().calls["cuTensorMapEncodeTiled"] == 3


@pytest.mark.standin(sm=90)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, I8], ids=str)
def test_a_tensor_map_of_any_1_byte_type_is_one_of_u8(dtype):
    own, of_bytes = (TensorMap("x", each, (64, 256), (256, 1), (8, 128), 128) for each in (dtype, U8))
    with primary_context(0).current():
        assert tensor_map_encoder(own)(4096) == encode(own, 4096) == encode(of_bytes, 4096)
