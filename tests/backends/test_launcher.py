"""What `bench` and `run` time is what a library call launches: the same code makes the same driver launches."""

import ctypes
from collections import namedtuple
from unittest import mock

import numpy as np
import pytest

import gpukit
from gpukit.backends import hold
from gpukit.backends.cuda import Cuda
from gpukit.backends.launcher import PlanLauncher
from gpukit.bench.gpu_bench import GpuBench
from gpukit.errors import InputError
from gpukit.ops import OPS
from gpukit.plan import AddressOf, Buffer
from gpukit.runtime.jobs import Job
from gpukit.sanitize.driver.pointers import read_list
from gpukit.verify.made_up import Operands
from tests.backends.kernels import POKE, plan
from tests.backends.test_timing import BRIEF
from tests.library import posing
from tests.standin.driver import the_driver

pytestmark = pytest.mark.standin(sm=90)

DriverLaunch = namedtuple("DriverLaunch", "function grid block shared_bytes arguments")


def launches_during(work):
    """For each `PlanLauncher.launch`, the calls of cuLaunchKernel that it made. No other code may make any.

    Only the addresses differ between callers, so each is replaced by the index of its buffer.
    """
    stand_in = the_driver()
    launch_plan = PlanLauncher.launch
    launch_kernel = stand_in.cuLaunchKernel
    groups = []
    outside = []
    current = None  # the addresses of the `PlanLauncher.launch` that is running

    def on_plan(launcher, addresses, stream):
        nonlocal current
        current = list(addresses)
        groups.append([])
        launch_plan(launcher, addresses, stream)
        current = None

    def on_kernel(function, *rest):
        *geometry, shared_bytes, _stream, values, _extra = rest
        entry = stand_in.objects[function].entry
        if current is None:
            outside.append(entry.name)
        else:
            sizes = [parameter.count for parameter in entry.parameters]
            arguments = map(ctypes.string_at, read_list(values, len(sizes)), sizes)
            relative = [without_addresses(argument, current) for argument in arguments]
            groups[-1].append(DriverLaunch(function, geometry[:3], geometry[3:], shared_bytes, relative))
        launch_kernel(function, *rest)

    with mock.patch.object(PlanLauncher, "launch", on_plan), mock.patch.object(stand_in, "cuLaunchKernel", on_kernel):
        work()
    assert set(outside) <= {hold.NAME}
    return groups


def without_addresses(argument, addresses):
    """The argument with each 64-bit word that is a buffer's address replaced by that buffer's index."""
    if len(argument) % 8:
        return argument
    words = np.frombuffer(argument, np.uint64).tolist()
    return [f"buffer {addresses.index(word)}" if word in addresses else word for word in words]


@pytest.mark.parametrize(
    ("op", "options", "variant", "kernels", "has_tensor_maps"),
    [
        ("softmax", {"rows": 4, "cols": 40}, None, 1, False),
        ("matmul", {"m": 64, "n": 64, "k": 64, "dtype": "f16"}, "wgmma", 1, True),
        ("matmul", {"m": 2, "n": 2, "k": 9001}, "direct", 2, False),  # split-K, with scratch
    ],
)
def test_bench_times_the_launches_that_a_library_call_makes(op, options, variant, kernels, has_tensor_maps):
    bench = GpuBench(seed=0, effort=BRIEF)
    job = Job.of(OPS[op].create(options, {}), bench.gpu.target, variant)
    operands = Operands.of(job.problem, {})
    inputs = [operands.buffers[name].array.copy() for name in job.problem.inputs]
    cupy, _ = posing.cupy_on_the_gpu()
    function = getattr(gpukit, op)

    [on_device] = launches_during(lambda: function(*map(cupy.ndarray, inputs), variant=variant))
    assert len(on_device) == kernels
    assert bool(the_driver().calls["cuTensorMapEncodeTiled"]) == has_tensor_maps
    assert all("buffer" in str(launch.arguments) for launch in on_device)

    by_bench = launches_during(lambda: bench.ours(job.problem, job.target, job.config))
    assert len(by_bench) > BRIEF.fewest_samples
    assert by_bench == [on_device] * len(by_bench)
    assert launches_during(lambda: function(*inputs, variant=variant)) == [on_device]
    assert launches_during(lambda: Cuda().run(job.plan, operands.buffers)) == [on_device]


def test_a_pointer_into_a_buffer_keeps_its_offset():
    out = np.zeros(4, np.int32)
    work = plan(POKE, AddressOf("out", 12), -4) + plan(POKE, "out", 0)
    Cuda().run(work, {"out": Buffer(out)})
    assert out.tolist() == [7, 0, 7, 0]


def test_a_tensor_map_of_a_misaligned_buffer_is_refused_before_any_upload():
    job = Job.of(OPS["matmul"].create({"m": 64, "n": 64, "k": 64, "dtype": "f16"}, {}), Cuda().target, "wgmma")
    shifted = np.zeros(64 * 64 + 1, np.float16)[1:].reshape(64, 64)
    buffers = {**Operands.of(job.problem, {}).buffers, "a": Buffer(shifted)}
    with pytest.raises(InputError, match="tensor map of a: its buffer starts 2 bytes past a multiple of 16"):
        Cuda().run(job.plan, buffers)
    assert the_driver().calls["cuMemcpyHtoD"] == 0
