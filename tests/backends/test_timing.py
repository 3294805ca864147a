import itertools

import pytest

from gpukit.backends.timing import MAX_FLUSHES, MAX_SAMPLES, SAMPLING_SECONDS, WARM_UP_SECONDS, Stopwatch, measure

FLUSH_US = 30


class Timeline:
    """A host and a GPU, each with its own clock. Work starts once it is queued and the GPU is free."""

    def __init__(self):
        self.host_us = self.gpu_us = self.launches = 0

    def queue(self, gpu_us, host_us=1):
        self.host_us += host_us
        self.gpu_us = max(self.gpu_us, self.host_us) + gpu_us

    def wait(self):
        self.host_us = max(self.host_us, self.gpu_us)

    def stopwatch(self):
        return Stopwatch(Event(self), Event(self), flush=lambda: self.queue(FLUSH_US))

    def kernel(self, gpu_us, host_us, waits=False):
        def enqueue():
            self.launches += 1
            self.queue(gpu_us, host_us)
            if waits:
                self.wait()

        return enqueue


class Event:
    def __init__(self, timeline):
        self.timeline = timeline

    def record(self):
        self.timeline.queue(0)
        self.time_us = self.timeline.gpu_us

    def synchronize(self):
        self.timeline.wait()

    def query(self):
        return self.time_us <= self.timeline.host_us

    def time_since(self, start):
        return (self.time_us - start.time_us) / 1e3


@pytest.mark.parametrize("host_us", [1, 50, 2000])
def test_a_sample_leaves_out_the_flush_and_the_host(host_us):
    timeline = Timeline()
    stopwatch, kernel = timeline.stopwatch(), timeline.kernel(5, host_us)
    assert stopwatch.sample(kernel) == pytest.approx(5)
    timeline.launches = 0
    assert stopwatch.sample(kernel) == pytest.approx(5)
    assert timeline.launches == 1  # the lead that it found is kept


def test_work_that_waits_for_the_gpu_is_still_timed():
    timeline = Timeline()
    stopwatch = timeline.stopwatch()
    assert stopwatch.sample(timeline.kernel(100, 1, waits=True)) == pytest.approx(101)
    assert stopwatch.flushes == MAX_FLUSHES


def test_long_work_is_not_repeated():
    timeline = Timeline()
    assert timeline.stopwatch().sample(timeline.kernel(1e6, 1, waits=True)) == pytest.approx(1e6 + 1)
    assert timeline.launches == 1


@pytest.mark.parametrize(("seconds", "count"), [(2**-10, MAX_SAMPLES), (SAMPLING_SECONDS / 8, 8), (60, 1)])
def test_samples_follow_the_warm_up_and_stop_at_a_count_or_a_time(seconds, count):
    starts, now = itertools.count(0, seconds), [0]

    def sample():
        start = next(starts)
        now[0] = start + seconds
        return start

    samples = measure(sample, clock=lambda: now[0])
    assert len(samples) == count
    assert WARM_UP_SECONDS <= samples[0] < WARM_UP_SECONDS + seconds
