"""Checks the member masks of warp collectives and warp barriers, and the lanes that a shuffle reads."""

from collections.abc import Callable

import numpy as np

from gpukit.dtypes import Array
from gpukit.findings import Severity
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog
from gpukit.sim.engine.threads import LANES, Threads
from gpukit.sim.sanitizer.undefined_memory import Source
from gpukit.sim.sanitizer.undefined_values import UndefinedValues
from gpukit.targets import WARP

_ALL_LANES = 0xFFFF_FFFF


def _is_full(members: Array) -> bool:
    return bool(members[0] == _ALL_LANES if len(members) == 1 else (members == _ALL_LANES).all())


def _by_warp(threads: Threads, values: Array) -> Array:
    """A register as [warp, lane]."""
    return np.broadcast_to(values, len(threads.mask)).reshape(-1, WARP)


class WarpMaskCheck(Observer):
    def __init__(self, undefined: UndefinedValues, log: FindingLog) -> None:
        self.undefined = undefined
        self.log = log

    def on_member_masks(self, pc: int, threads: Threads, members: Array) -> None:
        if _is_full(members):
            return
        masks = _by_warp(threads, members)
        outside = threads.mask & (masks >> LANES & 1 == 0).ravel()
        self._report(pc, outside, "a lane runs a warp instruction whose member mask leaves it out")
        if len(members) > 1:
            # Each lane compares its mask with that of its first and its last member that is here.
            here: Array = masks & threads.bits[:, None]
            first = np.bitwise_count((here & -here) - 1) % WARP
            last = np.frexp(here)[1].clip(1) - 1
            differs = np.logical_or(*(np.take_along_axis(masks, lane, axis=1) != masks for lane in (first, last)))
            message = "the members of a warp instruction give different masks"
            self._report(pc, threads.mask & ~outside & differs.ravel(), message)

    def _report(self, pc: int, culprits: Array, message: str) -> None:
        if culprits.any():
            witness = self.log.witness("meet", int(np.argmax(culprits)), pc)
            self.log.add("trap", message, [witness], int(culprits.sum()), severity="warning")

    def on_shuffle(
        self, pc: int, threads: Threads, together: Threads, members: Array, source_lanes: Callable[[], Array]
    ) -> None:
        """Reductions often read a lane that is not there and drop the value, so only its use is a finding."""
        if _is_full(members) and (together.count == len(together.mask) or together.count == _lanes_in_warps(together)):
            return
        program = self.log.program
        targets = [slot for slot in program.ops[pc].writes if program.registers[slot].bits > 1]
        lanes = source_lanes().astype(np.uint32)
        is_absent = together.bits[:, None] >> lanes & 1 == 0
        is_outsider = ~is_absent & (_by_warp(threads, members) >> lanes & 1 == 0)
        causes: list[tuple[Array, str, Severity]] = [
            (is_absent, "shuffle from a lane that has exited or is elsewhere", "error"),
            (is_outsider, "shuffle from a lane outside the member mask", "warning"),
        ]
        for wrong, what, severity in causes:
            readers = np.flatnonzero(threads.mask & wrong.ravel())
            if len(readers) and targets:
                self.undefined.give(Source(what, severity, pc, readers), targets[0])


def _lanes_in_warps(threads: Threads) -> int:
    """How many threads there would be if their warps were whole."""
    return WARP * int(np.count_nonzero(threads.bits))
