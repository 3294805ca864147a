"""Spares the simulator the repeats of a benchmark's loop.

The simulator is deterministic. So if a launch once left all the memory that it touched as it found it, the same
launch on the same contents changes nothing again, and finds the same. A kernel that accumulates is never skipped.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gpukit.sim.engine.regions import Region
from gpukit.sim.launch import GlobalMemory, Simulation

_REMEMBERED = 64  # launches
_BYTES_PER_INSTRUCTION = 8  # with more memory than this, hashing it would cost more than simulating
_LAUNCH_INSTRUCTIONS = 2**14  # the least that a launch costs, in a thread's instructions


class _LastRun(NamedTuple):
    simulation: Simulation
    regions: Sequence[Region]  # that it touched
    fixed_point: bytes | None  # their digest, if it left them unchanged


class Repeats:
    def __init__(self, memory: GlobalMemory, is_private: Callable[[Region], bool]) -> None:
        """Only launches, copies and fills can write a private region, so its digest lasts until one does."""
        self.memory = memory
        self.is_private = is_private
        self._digests: dict[Region, bytes] = {}
        self._last_runs: dict[Hashable, _LastRun] = {}

    def forget(self) -> None:
        """For when memory is freed: a launch may then fault, and the freed bytes must not be kept alive."""
        self._last_runs.clear()
        self._digests.clear()

    def note_write(self, region: Region) -> None:
        self._digests.pop(region, None)

    def run_or_recall(self, launch: Hashable, run: Callable[[], Simulation]) -> Simulation:
        last = self._last_runs.pop(launch, None)
        regions = last.regions if last else ()
        before = self._digest(regions) if last and _is_worth_hashing(last.simulation, regions) else None
        if not (last and before and before == last.fixed_point):
            digests, self._digests = self._digests, {}  # none is left if the launch stops half way
            simulation = run()
            self._digests = {region: digests[region] for region in digests.keys() - simulation.touched}
            has_same_regions = {*simulation.touched} == {*regions}
            is_fixed = before and has_same_regions and self._digest(regions) == before
            last = _LastRun(simulation, regions if is_fixed else simulation.touched, before if is_fixed else None)
        self._last_runs[launch] = last
        if len(self._last_runs) > _REMEMBERED:
            del self._last_runs[next(iter(self._last_runs))]
        return last.simulation

    def _digest(self, regions: Sequence[Region]) -> bytes:
        self.memory.update_defined_bytes()
        digests = {region: self._digests.get(region) or _digest_of(region) for region in regions}
        self._digests |= {region: digest for region, digest in digests.items() if self.is_private(region)}
        return b"".join(digests.values())


def _digest_of(region: Region) -> bytes:
    digest = hashlib.sha256(region.data.data)
    digest.update(np.packbits(region.defined).data)
    return digest.digest()


def _is_worth_hashing(simulation: Simulation, regions: Sequence[Region]) -> bool:
    instructions = simulation.thread_instructions + _LAUNCH_INSTRUCTIONS
    return sum(region.size for region in regions) <= _BYTES_PER_INSTRUCTION * instructions
