"""Times work on a GPU with events, leaving out the time that Python takes to queue it."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from gpukit.backends.sampling import Stop

RESOLUTION_US = 0.5  # of CUDA's events, by the driver's manual
HOLD_ATTEMPTS = 3  # one miss may be a pause of the host's; more is the work's own doing


@dataclass(frozen=True)
class Timing:
    """Saved in results, so every later release has to read these fields."""

    samples_us: list[float]
    stop: Stop
    held: bool = True  # false if the samples may include the host's time
    throttled: list[str] | None = None  # what lowered the clocks; None where the driver does not say

    def __post_init__(self) -> None:
        if not self.samples_us or min(self.samples_us) <= 0:
            raise ValueError("a timing needs samples above zero")

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)


class Event(Protocol):
    def record(self) -> object: ...

    def synchronize(self) -> object: ...

    def query(self) -> bool:
        """Whether the GPU has passed it."""

    def time_since(self, start: "Event", /) -> float:
        """In milliseconds."""


@dataclass
class Stopwatch:
    start: Event
    end: Event
    hold: Callable[[], AbstractContextManager[object]]  # stalls the stream while it is open, but not for ever
    flush: Callable[[], None]
    watch: Callable[[], None]  # called while the GPU is at work
    held: bool = True

    def sample(self, enqueue: Callable[[], None]) -> float:
        """Microseconds. Work that waits for the GPU or fills its queue outlasts the hold, and is timed without."""
        for _ in range(HOLD_ATTEMPTS if self.held else 0):
            microseconds, was_waiting = self._once(enqueue, self.hold())
            if was_waiting:
                return microseconds
        self.held = False
        return self._once(enqueue, nullcontext())[0]

    def _once(self, enqueue: Callable[[], None], hold: AbstractContextManager[object]) -> tuple[float, bool]:
        self.flush()
        with hold:
            self.start.record()
            enqueue()
            self.end.record()
            was_waiting = not self.start.query()
        self.watch()
        self.end.synchronize()
        # The events give whole nanoseconds at best, and may not tell very short work from none.
        return round(1e3 * self.end.time_since(self.start), 3) or RESOLUTION_US, was_waiting
