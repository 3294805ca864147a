"""The state of the blocks that are simulated together. It is all that an instruction can read or change."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import numpy as np

from gpukit.dtypes import Array
from gpukit.findings import Kind
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog
from gpukit.sim.engine.memory import Memory
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.registers import SPECIAL_REGISTERS, UNDEFINED
from gpukit.sim.engine.scheduler import Order, Scheduler
from gpukit.sim.engine.threads import Geometry, Threads

_State = TypeVar("_State")


@dataclass(frozen=True)
class LaunchState:
    """What the batches of one launch share."""

    program: Program
    geometry: Geometry
    memory: Memory
    log: FindingLog
    observer: Observer
    order: Order
    max_steps: int
    bit_exact: bool
    printed: list[bytes] = field(default_factory=list)  # by each printf so far


class Batch:
    def __init__(self, launch: LaunchState, numbers: Array) -> None:
        """`numbers` are those of its blocks, in the grid."""
        self.launch = launch
        self.program = launch.program
        self.geometry = launch.geometry
        self.memory = launch.memory
        self.log = launch.log
        self.observer = launch.observer

        blocks = len(numbers)
        self.first_block = int(numbers[0])
        self.blocks = blocks
        self.size = blocks * self.geometry.padded_threads  # threads
        self.pc = 0  # of the instruction that is running
        self.steps = 0  # instructions issued so far
        self.at_end: list[Callable[[], None]] = []  # called once every thread has exited
        self._states: dict[object, Any] = {}
        self._operations = 0

        per_block = self.geometry.padded_threads
        block = numbers.repeat(per_block)
        thread = np.tile(np.arange(per_block), blocks)  # in its block
        self.registers = [UNDEFINED[register.bits] for register in self.program.registers]
        for name, register in self.program.specials.items():
            value = SPECIAL_REGISTERS[name](self.geometry, block, thread)
            self.registers[register.slot] = np.atleast_1d(value).astype(np.uint32)
        self.scheduler = Scheduler(self.geometry, launch.order, live=thread < math.prod(self.geometry.block))

    def state(self, make: Callable[["Batch"], _State]) -> _State:
        """The state that some instructions keep, such as barriers or copies in flight. It is made at first use."""
        if make not in self._states:
            self._states[make] = make(self)
        state: _State = self._states[make]
        return state

    def new_operations(self, count: int) -> Array:
        """Numbers for `count` asynchronous operations, by which their events name them."""
        first = self._operations + 1
        self._operations += count
        return np.arange(first, first + count, dtype=np.int32)

    def full(self, values: Array) -> Array:
        """A register with an entry for every thread, even if they all agree."""
        return values.repeat(self.size) if len(values) == 1 else values

    def fault(self, kind: Kind, message: str, action: str, threads: Array) -> NoReturn:
        """Stop the launch, and blame these threads at the instruction that is running."""
        self.log.fault(self.pc, kind, message, action, threads)

    def close(self) -> None:
        """Drop all that points back at the batch. Left to the cycle collector, many batches' arrays would pile up."""
        self.scheduler.on_stall.clear()
        self.scheduler.last_resorts.clear()
        self.scheduler.explanations.clear()
        self.at_end.clear()
        self._states.clear()


# Executes one decoded instruction, in the threads that its guard lets through.
Step = Callable[[Batch, Threads], None]
