"""An exchange of values between the lanes of a warp, which may come to it from different instructions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.batch import Batch
from gpukit.sim.engine.registers import Reader, Writer
from gpukit.sim.engine.threads import Threads


@dataclass(frozen=True)
class Collective:
    """The step of a shfl, vote, match, redux or elect.

    `exchange(threads, *sources)` gives a value for each target. It depends only on the opcode.
    """

    sources: Sequence[Reader]  # the member mask comes last
    targets: Sequence[Writer]
    exchange: Callable[..., Sequence[Array]]
    source_lanes: Callable[..., Array] | None = None  # of a shfl, from its sources

    @property
    def members(self) -> Reader:
        return self.sources[-1]

    def __call__(self, batch: Batch, threads: Threads) -> None:
        sources = self.read(batch)
        self.announce(batch, batch.pc, threads, threads, sources)
        self.write(batch, threads, self.exchange(threads, *sources))

    def announce(self, batch: Batch, pc: int, threads: Threads, together: Threads, sources: Sequence[Array]) -> None:
        batch.observer.on_member_masks(pc, threads, sources[-1])
        if self.source_lanes:
            batch.observer.on_shuffle(pc, threads, together, sources[-1], partial(self.source_lanes, *sources))

    def read(self, batch: Batch) -> list[Array]:
        return [read(batch.registers) for read in self.sources]

    def write(self, batch: Batch, threads: Threads, results: Sequence[Array]) -> None:
        for write, values in zip(self.targets, results, strict=False):
            write(batch.registers, np.ravel(values), threads)


def run_together(batch: Batch, everyone: Threads, parts: Sequence[tuple[int, Collective, Threads]]) -> None:
    """Run one exchange among several instructions of one opcode. Each part has its own pc and operands."""
    collectives = [collective for _, collective, _ in parts]
    masks = [threads.mask for _, _, threads in parts]
    by_operand = zip(*(collective.read(batch) for collective in collectives), strict=True)
    merged = [np.select(masks, values, values[0]) for values in by_operand]
    results = collectives[0].exchange(everyone, *merged)
    for pc, collective, threads in parts:
        collective.announce(batch, pc, threads, everyone, merged)
        collective.write(batch, threads, results)
