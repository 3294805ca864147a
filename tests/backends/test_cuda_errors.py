"""Whatever the driver reports becomes one plain line, and nothing else is printed."""

import re
import subprocess
import sys

import numpy as np
import pytest

from gpukit.backends import driver
from gpukit.backends.cuda import Cuda
from gpukit.errors import DeviceError, TooLargeError, UnsupportedError
from gpukit.plan import Buffer, Plan
from tests.backends.kernels import POKE, RELAY, entry, plan
from tests.standin.build import HERE
from tests.standin.driver import the_driver


def raises_line(kind, text):
    """`...` stands for any part of the line."""
    return pytest.raises(kind, match=rf"\A{'.*'.join(map(re.escape, text.split('...')))}\Z")


def poke(offset=0):
    return plan(POKE, "s", offset, scratch={"s": 8})


@pytest.mark.standin
@pytest.mark.parametrize(
    ("work", "message"),
    [
        (poke(8), "kernel poke: a kernel read or wrote outside its memory; ... (CUDA error 700)"),
        (poke(2), "kernel poke: a kernel used a misaligned address; ... (CUDA error 716)"),
        (poke() + plan(entry("trap;")), "kernel poke or kernel probe: a kernel trapped ... (CUDA error 719)"),
    ],
)
def test_a_fault_names_its_kernel(work, message):
    with raises_line(DeviceError, message):
        Cuda().run(work, {})
    assert the_driver().stack == []


@pytest.mark.standin
def test_a_fault_while_timing_is_reported():
    cuda = Cuda()
    with raises_line(DeviceError, "...outside its memory...(CUDA error 700)"), cuda.load(poke(8), {}) as resident:
        cuda.time(resident.launch)


@pytest.mark.standin
def test_work_after_a_fault_is_refused_as_such():
    cuda = Cuda()
    with pytest.raises(DeviceError):
        cuda.run(poke(8), {})
    for work in (poke(), plan(entry())):
        with raises_line(DeviceError, "earlier work in this process: ...(CUDA error 700)"):
            cuda.run(work, {})


@pytest.mark.standin(memory=3 * 2**20)
def test_running_out_of_memory_gives_the_sizes_and_frees_the_rest():
    cuda = Cuda()
    with raises_line(TooLargeError, "scratch big needs 2.5 MiB, and the GPU has 2.0 MiB free"):
        cuda.run(Plan(scratch={"big": 5 * 2**19}), {"x": Buffer(np.zeros(2**20, np.uint8))})
    assert cuda.free_bytes() == 3 * 2**20
    with raises_line(TooLargeError, "the copy's source needs ..."):
        cuda.time_copy(2**70)
    assert cuda.run(poke(), {}).finished


@pytest.mark.standin(sm=86, driver_version=12040)
@pytest.mark.parametrize(
    ("work", "kind", "message"),
    [
        (
            plan(RELAY, 0, 0, shared=99 * 1024),
            UnsupportedError,
            "kernel relay: this GPU cannot give 101376 bytes of dynamic shared memory",
        ),
        (plan(RELAY, 0, 0, shared=2**32 + 4), UnsupportedError, "kernel relay: this GPU cannot give ..."),
        (plan(entry(target="sm_89")), UnsupportedError, "kernel probe is for sm_89, and the Stand-in GPU is sm_86"),
        (plan(entry(version="8.7")), UnsupportedError, "kernel probe: ...update the driver (CUDA error 222)"),
        (
            plan(entry("what is this")),
            DeviceError,
            "kernel probe: the driver refused the PTX (CUDA error 218): ...8...",
        ),
    ],
)
def test_a_kernel_that_cannot_run_is_refused_and_the_next_one_runs(work, kind, message):
    cuda = Cuda()
    with raises_line(kind, message):
        cuda.run(work, {})
    assert cuda.run(poke(), {}).finished


@pytest.mark.standin(sm=120)
@pytest.mark.parametrize("target", ["sm_90a", "sm_100f"])
def test_ptx_for_one_architecture_or_family_is_refused_on_a_later_one(target):
    with raises_line(UnsupportedError, f"kernel probe is for {target}, and the Stand-in GPU is sm_120"):
        Cuda().run(plan(entry(target=target, version="8.8")), {})


@pytest.mark.standin
@pytest.mark.parametrize(("call", "subject"), [("cuLaunchKernel", "kernel poke: "), ("cuMemsetD8Async", "")])
def test_each_status_has_its_words_whether_or_not_pycuda_made_the_call(call, subject):
    cuda = Cuda()
    for status, (kind, words) in driver._ERRORS.items():
        the_driver().failures = {call: status}
        with raises_line(kind, f"{subject}{words} (CUDA error {status})"):
            cuda.run(poke(), {})
    the_driver().failures = {call: 801}
    with raises_line(DeviceError, "...not supported..."):
        cuda.run(poke(), {})


@pytest.mark.standin(fail="cuDevicePrimaryCtxRetain=46")
def test_a_gpu_held_by_another_process():
    with raises_line(DeviceError, "the GPU is busy, or reserved for another process (CUDA error 46)"):
        Cuda()


@pytest.mark.parametrize(("offset", "printed"), [(0, "True"), (8, "(CUDA error 700)")])
def test_threads_and_the_process_end_in_silence(standin_env, offset, printed):
    """pycuda warns of what it cannot free, and aborts if a context is left pushed."""
    program = f"""if True:
        import threading
        from gpukit.backends.choice import choose_backend
        from gpukit.errors import GpukitError
        from tests.backends.kernels import POKE, plan

        def work():
            try:
                cuda = choose_backend("auto")
                cuda.time_copy(8)
                print(cuda.run(plan(POKE, "s", {offset}, scratch=dict(s=8)), dict()).finished)
            except GpukitError as error:
                print(error)

        threading.Thread(target=work).start()
    """
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=HERE.parents[1], env=standin_env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith(f"{printed}\n")
