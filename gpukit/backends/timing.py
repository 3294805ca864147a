"""Times work on a GPU with events, from a cold L2, leaving out the time that Python takes to queue it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

WARM_UP_SECONDS = 0.2
SAMPLING_SECONDS = 1.0
MAX_SAMPLES = 100
MAX_FLUSHES = 256  # some milliseconds of work, and well inside the driver's queue


class Event(Protocol):
    def record(self) -> object: ...

    def synchronize(self) -> object: ...

    def query(self) -> bool:
        """Whether the GPU has passed it."""

    def time_since(self, start: "Event", /) -> float:
        """In milliseconds."""


@dataclass
class Stopwatch:
    """The flushes before a sample also keep the GPU busy until the whole sample is queued behind them.

    Holding the stream on a flag would do that too, but deadlocks on work that synchronises, as a peer's may.
    """

    start: Event
    end: Event
    flush: Callable[[], None]
    flushes: int = 1

    def sample(self, enqueue: Callable[[], None]) -> float:
        """Microseconds. If the GPU caught up, it may have waited for Python: go again, from further ahead."""
        while True:
            for _ in range(self.flushes):
                self.flush()
            self.start.record()
            enqueue()
            self.end.record()
            caught_up = self.start.query()
            self.end.synchronize()
            elapsed_ms = self.end.time_since(self.start)
            # Work that synchronises always catches up, and long work is not worth repeating.
            if not caught_up or self.flushes >= MAX_FLUSHES or elapsed_ms > 1e3 * WARM_UP_SECONDS:
                return 1e3 * elapsed_ms
            self.flushes *= 2


def measure(sample: Callable[[], float], clock: Callable[[], float] = time.monotonic) -> list[float]:
    """Warm up until the clocks have risen, then take at least one sample, and more while time allows."""
    deadline = clock() + WARM_UP_SECONDS
    while clock() < deadline:
        sample()
    deadline = clock() + SAMPLING_SECONDS
    samples = [sample()]
    while len(samples) < MAX_SAMPLES and clock() < deadline:
        samples.append(sample())
    return samples
