"""The stopwatch against a model of a host and a GPU, and then through pycuda on the stand-in driver."""

import contextlib
import struct
import subprocess
import time

import numpy as np
import pytest

from gpukit.backends import driver, hold, nvml
from gpukit.backends.cuda import Cuda
from gpukit.backends.ptxas import assemble
from gpukit.backends.sampling import Effort
from gpukit.backends.simulator import Simulator
from gpukit.backends.timing import HOLD_ATTEMPTS, Stopwatch
from gpukit.dtypes import U64
from gpukit.plan import Buffer, Entry, Parameter
from gpukit.sanitize.driver.copies import BYTES_PER_US
from gpukit.sanitize.driver.device import BUS_ID
from gpukit.sanitize.driver.launches import LAUNCH_US
from gpukit.targets import TARGETS
from tests.backends.kernels import POKE, plan
from tests.standin.driver import HOST_US, L2_BYTES, the_driver

FLUSH_US = 30
PATIENCE_US = 1e5
BRIEF = Effort(warm_up_seconds=0, shortest_seconds=0, settled_samples=5)
HOLD = Entry(hold.NAME, hold.PTX, tuple(Parameter(name, U64) for name in ("released", "ticket", "patience")))


class Timeline:
    """A host and a GPU, each with its own clock. Work starts once it is queued, not held, and the GPU is free."""

    def __init__(self):
        self.host_us = self.gpu_us = self.launches = self.holds = 0
        self.pending = []
        self.held_since = None

    def queue(self, gpu_us, host_us=1, event=None):
        self.host_us += host_us
        self.pending.append((self.host_us, gpu_us, event))

    def advance(self, waiting=False):
        if self.held_since is not None:
            if not waiting and self.host_us < self.held_since + PATIENCE_US:
                return
            self.gpu_us = self.held_since + PATIENCE_US
            self.held_since = None
        for queued_us, gpu_us, event in self.pending:
            self.gpu_us = max(self.gpu_us, queued_us) + gpu_us
            if event:
                event.time_us = self.gpu_us
        self.pending.clear()

    def wait(self):
        self.advance(waiting=True)
        self.host_us = max(self.host_us, self.gpu_us)

    @contextlib.contextmanager
    def hold(self):
        self.advance()
        self.held_since = self.host_us
        self.holds = self.holds + 1
        yield
        if self.held_since is not None:
            self.gpu_us = max(self.gpu_us, self.host_us)
            self.held_since = None

    def stopwatch(self):
        return Stopwatch(Event(self), Event(self), self.hold, flush=lambda: self.queue(FLUSH_US), watch=lambda: None)


class Event:
    def __init__(self, timeline):
        self.timeline = timeline

    def record(self):
        self.time_us = float("inf")
        self.timeline.queue(0, event=self)

    def synchronize(self):
        self.timeline.wait()

    def query(self):
        self.timeline.advance()
        return self.time_us <= self.timeline.host_us

    def time_since(self, start):
        return (self.time_us - start.time_us) / 1e3


@pytest.mark.parametrize("host_us", [1, 50, 20_000])
def test_a_sample_leaves_out_the_flush_and_the_host(host_us):
    timeline = Timeline()
    stopwatch = timeline.stopwatch()
    assert stopwatch.sample(lambda: timeline.queue(5, host_us)) == 5
    assert (stopwatch.held, timeline.holds) == (True, 1)


def test_a_sample_in_which_the_host_paused_is_taken_again():
    timeline = Timeline()
    pauses = iter([2 * PATIENCE_US, 1])
    stopwatch = timeline.stopwatch()
    assert stopwatch.sample(lambda: timeline.queue(5, next(pauses))) == 5
    assert (stopwatch.held, timeline.holds) == (True, 2)


def test_work_that_waits_for_the_gpu_is_timed_unheld_from_then_on():
    timeline = Timeline()
    stopwatch = timeline.stopwatch()
    for _ in range(3):
        assert stopwatch.sample(lambda: (timeline.queue(100), timeline.wait())) == 101
    assert (stopwatch.held, timeline.holds) == (False, HOLD_ATTEMPTS)


def polled(released, ticket, patience):
    """How many instructions the hold runs. The simulator's timer counts them."""
    work = plan(HOLD, "released", ticket, patience)
    outcome = Simulator().run(work, {"released": Buffer(np.array([released], np.uint64), writable=False)})
    assert outcome.finished and not outcome.findings
    return outcome.simulations[0].thread_instructions


def test_the_hold_ends_when_it_is_released_or_out_of_patience():
    assert polled(released=7, ticket=7, patience=600) == polled(released=8, ticket=7, patience=600) < 20
    assert 600 <= polled(released=6, ticket=7, patience=600) < 620


def test_the_hold_assembles_for_every_target(ptxas):
    assert [assemble(HOLD, target).warnings for target in TARGETS.values()] == [()] * len(TARGETS)


@pytest.mark.standin
@pytest.mark.parametrize("hot", [False, True])
def test_timing_counts_the_launches_and_nothing_else(hot):
    cuda = Cuda()
    standin = the_driver()
    with cuda.load(plan(POKE, "s", 0) + plan(POKE, "s", 4, scratch={"s": 8}), {}) as resident:
        before = standin.clock_us
        timing = cuda.time(resident.launch, hot, BRIEF)
    assert (timing.samples_us, timing.stop, timing.held) == ([2 * LAUNCH_US] * 5, "settled", True)
    flushing = standin.clock_us - before - 2 * (LAUNCH_US + HOST_US) - sum(timing.samples_us)
    assert flushing == pytest.approx(0 if hot else 5 * (2 * L2_BYTES / BYTES_PER_US + HOST_US), abs=1e-6)
    assert (standin.stalls, standin.memory.regions, timing.throttled) == (0, [], None)


@pytest.mark.standin
def test_a_copy_is_timed_after_a_warm_up():
    start = time.monotonic()
    assert set(Cuda().time_copy(5000).samples_us) == {5000 / BYTES_PER_US}
    assert time.monotonic() - start >= 0.2
    assert the_driver().memory.regions == []


@pytest.mark.standin
def test_work_that_synchronises_is_reported_as_not_held():
    cuda = Cuda()
    with cuda.load(plan(POKE, "s", 0, scratch={"s": 8}), {}) as resident:
        timing = cuda.time(lambda: (resident.launch(), driver.synchronize()), effort=BRIEF)
    assert (timing.held, timing.median_us, the_driver().stalls) == (False, LAUNCH_US + HOST_US, HOLD_ATTEMPTS)


@pytest.mark.standin
def test_the_stream_is_released_when_the_work_raises():
    cuda = Cuda()
    calls = iter([None])
    with pytest.raises(StopIteration):
        cuda.time(lambda: next(calls), effort=BRIEF)
    assert struct.unpack("<Q", the_driver().mapped.regions[0].data) == (1,)
    assert cuda.time_copy(1000, effort=BRIEF).held
    assert the_driver().stalls == 0


NVML = """
#include <stdio.h>
#include <string.h>
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **out) { *out = (void *)(1L << 40); return strcmp(id, "%s"); }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "580.1") < 0; }
int %s(void *device, unsigned long long *out) { *out = %d; return device != (void *)(1L << 40); }
"""


@pytest.mark.standin
@pytest.mark.parametrize(
    ("bus_id", "function", "bits", "reasons"),
    [
        (BUS_ID, "nvmlDeviceGetCurrentClocksEventReasons", 0x25, ["heat", "power cap"]),
        (BUS_ID, "nvmlDeviceGetCurrentClocksThrottleReasons", 0x03, []),
        ("another GPU", "nvmlDeviceGetCurrentClocksEventReasons", 0x04, None),
    ],
)
def test_throttling_comes_from_nvml(tmp_path, bus_id, function, bits, reasons):
    nvml._LIBRARY = str(tmp_path / "nvml.so")
    source = NVML % (bus_id, function, bits)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", nvml._LIBRARY], input=source, text=True, check=True)
    cuda = Cuda()
    assert cuda.time_copy(1000, effort=BRIEF).throttled == reasons
    assert cuda.monitor.driver_release() == (None if reasons is None else "580.1")
