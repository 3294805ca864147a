"""Runs an instruction on made-up values, with no effect on the batch. So an observer can ask what depends on what."""

import copy
from collections.abc import Mapping, Sequence

from gpukit.dtypes import Array
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.records import TrialResult
from gpukit.sim.engine.threads import Threads


class _MadeUpMemory:
    """It has no addresses. Each thread has one item, which a load gives it and a store replaces."""

    def __init__(self, items: Array | None) -> None:
        self.items = items

    def load(self, pc: int, space: str, addresses: Array, size: int, threads: Array, strong: bool = False) -> Array:
        assert self.items is not None
        loaded: Array = self.items[threads]
        return loaded

    def store(self, pc: int, space: str, addresses: Array, values: Array, threads: Array, strong: bool = False) -> None:
        self.items = values


class Trials:
    """The engine's side of `RegisterView`."""

    def __init__(self, batch: Batch, steps: Sequence[Step]) -> None:
        self.batch = batch
        self.steps = steps
        self.registers = batch.registers

    def run(self, pc: int, threads: Threads, changed: Mapping[int, Array], loaded: Array | None = None) -> TrialResult:
        batch = copy.copy(self.batch)
        batch.pc = pc
        batch.observer = Observer()
        memory = _MadeUpMemory(loaded)
        batch.memory = memory  # type: ignore[assignment]
        batch.registers = list(self.registers)
        for slot, values in changed.items():
            batch.registers[slot] = values
        self.steps[pc](batch, threads)
        return TrialResult([batch.registers[slot] for slot in batch.program.ops[pc].writes], memory.items)
