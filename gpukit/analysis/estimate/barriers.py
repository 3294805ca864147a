"""One block's barriers in the replay of an SM: who waits at each, and when it lets them go."""

from collections import defaultdict
from dataclasses import dataclass, field

from gpukit.analysis.estimate import hardware
from gpukit.sim.tracing.traces import SyncEvent

Woken = list[tuple[int, float]]  # warps, each with the earliest time at which it may go on
_CLUSTER_BARRIER = -1


@dataclass(slots=True)
class _Phases:
    """Any kind of barrier. A warp's nth wait is for the end of the nth phase."""

    latency: float
    expected: int = 0  # arrivals in each phase; 0 for every warp that is still running
    arrivals: int = 0
    missing_bytes: int = 0
    latest: float = 0  # arrival, or end of a copy
    ends: list[float] = field(default_factory=list)
    next_wait: dict[int, int] = field(default_factory=dict)  # by warp: a phase


class BlockBarriers:
    def __init__(self, warps: int) -> None:
        self._running = warps
        self._named: defaultdict[int, _Phases] = defaultdict(lambda: _Phases(hardware.BARRIER_LATENCY))
        self._named[_CLUSTER_BARRIER] = _Phases(hardware.CLUSTER_LATENCY)
        self._mbarriers: defaultdict[int, _Phases] = defaultdict(lambda: _Phases(hardware.MBARRIER_LATENCY, 1))
        self.waiting: dict[int, tuple[_Phases, int]] = {}  # by warp: a barrier, and a phase

    def apply(self, warp: int, event: SyncEvent, time: float) -> Woken:
        """Returns the warps that may go on, with this one unless it must wait."""
        match event.kind:
            case "init":
                self._mbarriers[event.barrier] = _Phases(hardware.MBARRIER_LATENCY, event.amount)
                return [(warp, 0)]
            case "arrive":
                return [*self._arrive(self._mbarriers[event.barrier], time, event.amount, event.size), (warp, 0)]
            case "copy":
                return [*self._arrive(self._mbarriers[event.barrier], time, 0, -event.size), (warp, 0)]
            case "wait":
                barrier = self._mbarriers[event.barrier]
                # A first wait for parity 1 is for the phase before the first, and so passes at once.
                phase = barrier.next_wait.get(warp, -event.amount)
                # A warp may have sat out some phases. Its parity then picks the one that last ended, or the next.
                phase = max(phase, len(barrier.ends) - 1)
                phase += (phase + event.amount) % 2
                barrier.next_wait[warp] = phase + 1
                return self._wait(warp, barrier, phase)
            case "cluster.wait":
                barrier = self._named[_CLUSTER_BARRIER]
                return self._wait(warp, barrier, barrier.next_wait.get(warp, -1))
        barrier = self._named[_CLUSTER_BARRIER if event.kind == "cluster.arrive" else event.barrier]
        barrier.expected = event.amount
        phase = barrier.next_wait[warp] = len(barrier.ends)
        woken = self._arrive(barrier, time, 1, 0)
        return woken + (self._wait(warp, barrier, phase) if event.kind == "bar.sync" else [(warp, 0)])

    def exit(self, time: float) -> Woken:
        """A warp has ended, so no barrier waits for it."""
        self._running -= 1
        return [woken for each in self._named.values() if each.arrivals for woken in self._arrive(each, time, 0, 0)]

    def give_up(self, warp: int) -> None:
        del self.waiting[warp]

    def _wait(self, warp: int, barrier: _Phases, phase: int) -> Woken:
        if phase < len(barrier.ends):
            return [(warp, barrier.ends[phase] if phase >= 0 else 0)]
        self.waiting[warp] = barrier, phase
        return []

    def _arrive(self, barrier: _Phases, time: float, arrivals: int, announced_bytes: int) -> Woken:
        barrier.arrivals += arrivals
        barrier.missing_bytes += announced_bytes
        barrier.latest = max(barrier.latest, time)
        expected = barrier.expected or self._running
        if barrier.arrivals < expected or barrier.missing_bytes > 0:
            return []
        barrier.arrivals -= expected
        barrier.missing_bytes = 0
        end = barrier.latest + barrier.latency
        barrier.ends.append(end)
        woken = [warp for warp, (its, phase) in self.waiting.items() if its is barrier and phase < len(barrier.ends)]
        for warp in woken:
            del self.waiting[warp]
        return [(warp, end) for warp in woken]
