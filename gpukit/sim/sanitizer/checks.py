"""Puts together the observers that make up the sanitizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.regions import AddressSpace
from gpukit.sim.engine.threads import Geometry
from gpukit.sim.sanitizer.alignment import AlignmentCheck
from gpukit.sim.sanitizer.async_operations import AsyncOperations
from gpukit.sim.sanitizer.barriers import BarrierCheck
from gpukit.sim.sanitizer.clocks import VectorClocks
from gpukit.sim.sanitizer.clusters import ClusterCheck
from gpukit.sim.sanitizer.flags import Flags
from gpukit.sim.sanitizer.global_proxies import GlobalProxyCheck
from gpukit.sim.sanitizer.mbarriers import MbarrierCheck, MbarrierInitCheck
from gpukit.sim.sanitizer.memory_check import MemoryCheck, Shadows
from gpukit.sim.sanitizer.missed_phases import MissedPhaseCheck
from gpukit.sim.sanitizer.ordering import Ordering
from gpukit.sim.sanitizer.static_analysis import analyse
from gpukit.sim.sanitizer.undefined_values import UndefinedValues
from gpukit.sim.sanitizer.warp_masks import WarpMaskCheck
from gpukit.sim.sanitizer.wgmma_registers import WgmmaRegisterCheck


@dataclass(frozen=True)
class Sanitizer:
    observers: list[Observer]
    shadows: Shadows  # they know which bytes the launch has written


def make_sanitizer(
    program: Program,
    geometry: Geometry,
    spaces: Mapping[str, AddressSpace],
    arguments: Sequence[bytes],
    log: FindingLog,
    check_memory: bool,
) -> Sanitizer:
    """The checks of synchronisation are cheap, so they are always on. Those of each access need `check_memory`."""
    facts = analyse(program)
    clocks = VectorClocks(geometry, splits_warps=check_memory)
    operations = AsyncOperations(program, clocks, log)
    mbarriers = MbarrierCheck(clocks, operations, log)
    flags = Flags(clocks, facts.has_fences) if check_memory and facts.has_strong_reads else None
    undefined = UndefinedValues(program, log)
    shadows = Shadows(program, spaces["global"], arguments, clocks, flags, undefined)

    # The order matters where several take one event. The clocks start a batch before the others use them.
    # A copy is entered in `operations`, then its accesses are stamped, and then its mbarrier notes the clock.
    observers = [Ordering(clocks, facts.uses_async_proxy), BarrierCheck(clocks, log), ClusterCheck(clocks, log)]
    observers.append(operations)
    if check_memory:
        observers.append(MemoryCheck(program, shadows, clocks, operations))
        observers += [undefined, WarpMaskCheck(undefined, log), MbarrierInitCheck(clocks, log)]
    if check_memory and facts.low_alignments:
        observers.append(AlignmentCheck(facts.low_alignments, log))
    if check_memory and facts.uses_async_proxy:
        observers.append(GlobalProxyCheck(shadows, log))
    if flags:
        observers.append(flags)
    observers.append(mbarriers)
    if check_memory and facts.syncs_part_of_block and not facts.has_relaxed_barriers:
        observers.append(MissedPhaseCheck(mbarriers))
    if facts.has_wgmma:
        observers.append(WgmmaRegisterCheck(facts.fragment_uses, log))
    return Sanitizer(observers, shadows)
