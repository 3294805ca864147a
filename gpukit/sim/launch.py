"""Runs one launch, a batch of blocks at a time. It alone connects the engine to its observers."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpukit.findings import Finding
from gpukit.plan import Entry
from gpukit.sim.counters import Counters
from gpukit.sim.engine.batch import Batch, LaunchState
from gpukit.sim.engine.events import Observer, combine
from gpukit.sim.engine.finding_log import Fault, FindingLog
from gpukit.sim.engine.interpreter import run_batch
from gpukit.sim.engine.memory import Memory, allocate_spaces
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.regions import AddressSpace, Region
from gpukit.sim.engine.scheduler import Order
from gpukit.sim.engine.threads import Geometry
from gpukit.sim.launch_checks import MAX_CLUSTER, check_launch, cluster_shape
from gpukit.sim.linker.loading import LoadedModule
from gpukit.sim.sanitizer.checks import make_sanitizer
from gpukit.sim.sanitizer.shadow import Shadow

DEFAULT_MAX_STEPS = 1_000_000
_BATCH_BYTES = 2**25  # of shared and local memory


@dataclass(frozen=True)
class Options:
    sanitize: bool = True  # check each access for races and unwritten memory; the other checks are always on
    count: bool = False
    order: Order = "lockstep"
    max_steps: int = DEFAULT_MAX_STEPS  # instructions that one batch may issue
    batch_threads: int = 16384  # fewer pay too much to Python, and more fall out of the cache
    bit_exact: bool = False  # mma and wgmma round as the tensor cores of the PTX's target do, which is slow
    max_cluster: int = MAX_CLUSTER  # blocks


@dataclass(frozen=True)
class Simulation:
    """The result of one launch."""

    entry: Entry
    program: Program
    findings: list[Finding]
    finished: bool  # false if a fault stopped it, so that its outputs mean nothing
    thread_instructions: int
    counters: Counters | None
    printed: bytes = b""  # by printf
    touched: Sequence[Region] = ()  # the global memory that it read or wrote, and the .const variables that it read


class GlobalMemory(AddressSpace):
    """What outlives a launch: its `regions` are the buffers, and the variables of the loaded modules."""

    def __init__(self) -> None:
        super().__init__()
        self._module_numbers = itertools.count()
        self._modules: dict[str, LoadedModule] = {}  # by PTX text
        self.last_shadows: list[Shadow] = []

    def load(self, ptx: str, path: str = "") -> LoadedModule:
        """Each load has its own copy of the module's variables. `path` is for messages."""
        module = LoadedModule(ptx, path, next(self._module_numbers))
        for region in module.variables.values():
            self.add(region)
        return module

    def unload(self, module: LoadedModule) -> None:
        for region in module.variables.values():
            self.remove(region)

    def module_of(self, entry: Entry) -> LoadedModule:
        """For callers that load nothing themselves. Kernels with the same PTX text are of one module."""
        if entry.ptx not in self._modules:
            self._modules[entry.ptx] = self.load(entry.ptx, entry.path)
        return self._modules[entry.ptx]

    def update_defined_bytes(self) -> None:
        """Note which bytes the last launch wrote. This waits for the next launch, since often there is none."""
        for shadow in self.last_shadows:
            shadow.region.defined = shadow.defined_bytes()
        self.last_shadows = []


def simulate(
    entry: Entry,
    geometry: Geometry,
    arguments: Sequence[bytes],
    device: GlobalMemory,
    options: Options,
    on_blocks: Callable[[int], None] = lambda blocks: None,
    extra_observers: Sequence[Observer] = (),
    module: LoadedModule | None = None,
) -> Simulation:
    """Run `entry` on the buffers of `device`. `arguments` has the bytes of each parameter.

    `on_blocks` is called after each batch, with the number of its blocks.
    """
    _keep_freed_memory()
    module = module or device.module_of(entry)
    program = module.link(entry.name, in_clusters=geometry.cluster_blocks > 1)
    geometry = replace(geometry, cluster=cluster_shape(program, geometry, options.max_cluster))
    check_launch(program, geometry, arguments)
    batch_blocks = _batch_blocks(program, geometry, options.batch_threads)
    spaces = allocate_spaces(program, geometry, batch_blocks, arguments, device.regions, module.storage)
    log = FindingLog(entry, program, geometry)

    device.update_defined_bytes()
    sanitizer = make_sanitizer(program, geometry, spaces, arguments, log, check_memory=options.sanitize)
    counters = Counters() if options.count else None
    observers = [counters] if counters else []
    observer = combine([*observers, *extra_observers, *sanitizer.observers])

    memory = Memory(program, geometry, spaces, log, observer)
    launch = LaunchState(program, geometry, memory, log, observer, options.order, options.max_steps, options.bit_exact)
    observer.on_launch(program, geometry)
    blocks = math.prod(geometry.grid)
    thread_instructions = 0
    finished = True
    try:
        with np.errstate(all="ignore"):
            for first_block in range(0, blocks, batch_blocks):
                batch = Batch(launch, np.arange(first_block, min(first_block + batch_blocks, blocks)))
                thread_instructions += run_batch(batch, program.steps)
                on_blocks(batch.blocks)
    except Fault:
        finished = False
    device.last_shadows = [shadow for shadow in sanitizer.shadows.values() if not shadow.is_shared]
    touched = [region for region in memory.touched if region.space == "global"]
    constants = {region.name for region in memory.touched if region.space == "const"}
    touched += [module.variables[name] for name in constants & module.variables.keys()]
    printed = b"".join(launch.printed)
    return Simulation(entry, program, log.findings, finished, thread_instructions, counters, printed, touched)


def _batch_blocks(program: Program, geometry: Geometry, batch_threads: int) -> int:
    """How many blocks run together. It is a whole number of clusters, and at least one."""
    if geometry.cooperative:
        return math.prod(geometry.grid)

    def declared_bytes(space: str) -> int:
        return sum(variable.size or 0 for variable in program.variables if variable.space == space)

    shared_bytes = declared_bytes("shared") + geometry.dynamic_shared_bytes
    block_bytes = shared_bytes + declared_bytes("local") * geometry.padded_threads
    by_threads = batch_threads // geometry.padded_threads
    by_memory = _BATCH_BYTES // max(block_bytes, 1)
    blocks = min(math.prod(geometry.grid), by_threads, by_memory)
    return max(blocks // geometry.cluster_blocks, 1) * geometry.cluster_blocks


@functools.cache
def _keep_freed_memory() -> None:
    """Makes glibc keep freed arrays for reuse, which saves a page fault for each page of the next one.

    glibc hands large blocks straight back to the system, but raises its threshold for "large" to the size of any block
    of up to 32 MB that is freed. So this frees one. Its pages are never touched, so it costs nothing.
    """
    np.empty(31 * 2**20, np.uint8)
