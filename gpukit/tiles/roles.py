"""Warp specialisation: a producer brings the operands in, and consumer warpgroups do the arithmetic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from gpukit.dtypes import U32
from gpukit.ptx import hopper
from gpukit.ptx.builder import Kernel
from gpukit.ptx.hopper import TmaDescriptor
from gpukit.ptx.values import Value
from gpukit.ptx.warp import shuffle
from gpukit.targets import SM_REGISTERS, THREAD_REGISTERS, WARP, WARPGROUP
from gpukit.tiles.pipeline import Pipeline


class _Registers(NamedTuple):
    producer: int
    consumer: int


# For each thread, by the number of consumer warpgroups. They add up to what the block starts with, 168 or 128 each,
# or `setmaxnreg` would wait for ever. With one consumer, both can have 255 anyway.
_REGISTERS = {2: _Registers(24, 240), 3: _Registers(32, 160)}
# What a producer does: only TMA loads, or much index arithmetic too, or copies by cp.async of whole rows or of vectors.
ProducerWork = Literal["loads", "indices", "rows", "gathers"]
_REGISTERS_BY_WORK: dict[ProducerWork, dict[int, _Registers]] = {
    "loads": _REGISTERS,
    "indices": _REGISTERS | {2: _Registers(40, 232)},
    "rows": {2: _Registers(72, 216)},
    "gathers": {2: _Registers(120, 192)},
}

# Named barrier 0 is the whole block's. Each consumer warpgroup has one for its turn, and each role has one of its own.
_FIRST_TURN_BARRIER = 1
_CONSUMERS_BARRIER = 4
_PRODUCERS_BARRIER = 5


def consumer_registers(consumers: int, work: ProducerWork) -> int:
    """How many each thread of a consumer has."""
    if split := _REGISTERS_BY_WORK[work].get(consumers):
        return split.consumer
    return min(SM_REGISTERS // ((consumers + 1) * WARPGROUP), THREAD_REGISTERS)


class Roles:
    """Warpgroup 0 is the producer, and hands most of its registers to the others, the consumers."""

    def __init__(
        self,
        k: Kernel,
        pipelines: Sequence[Pipeline],
        descriptors: Sequence[TmaDescriptor],
        producer_work: ProducerWork = "loads",
    ) -> None:
        """Also sets up the pipelines. A producer with more work keeps more registers."""
        self.k = k
        self.consumers = k.threads // WARPGROUP - 1
        self._registers = _REGISTERS_BY_WORK[producer_work].get(self.consumers)
        warp = shuffle(k.warp, "idx", 0)  # which tells ptxas that it is uniform, as descriptors must be
        self.warp = warp - WARPGROUP // WARP  # among the consumers
        self.warpgroup = self.warp // (WARPGROUP // WARP)  # likewise; -1 for the producer
        k.phase("Set up the barriers")
        with k.when(k.thread == 0):
            for descriptor in descriptors:
                descriptor.prefetch()
            for pipeline in pipelines:
                pipeline.initialise()
            hopper.fence_mbarrier_init(k)
        self._cluster_barrier()

    def _cluster_barrier(self) -> None:
        if self.k.cluster == 1:
            self.k.barrier()
        else:
            hopper.cluster_arrive(self.k)
            hopper.cluster_wait(self.k)

    @contextmanager
    def producer_warpgroup(self) -> Iterator[None]:
        with self.k.when(self.warpgroup < 0):
            if self._registers:
                hopper.setmaxnreg(self.k, self._registers.producer, increase=False)
            yield

    @contextmanager
    def tma_thread(self) -> Iterator[None]:
        """Within the producer warpgroup, the code of the one thread that issues the TMA's loads."""
        with self.k.when(self.warp == -1), self.k.when(hopper.elect(self.k)):
            yield

    @contextmanager
    def producer(self) -> Iterator[None]:
        """The code of a producer that is that one thread."""
        with self.producer_warpgroup(), self.tma_thread():
            yield

    @contextmanager
    def consumer(self) -> Iterator[None]:
        """The code of the consumer warpgroups. It must come straight after `producer`."""
        k = self.k
        with k.otherwise():
            if self._registers:
                hopper.setmaxnreg(k, self._registers.consumer, increase=True)
            yield
            hopper.bulk_wait_read(k, 0)
        if k.cluster > 1:  # a block's barriers must outlive its peers' arrivals
            self._cluster_barrier()

    def producer_barrier(self) -> None:
        hopper.named_barrier(self.k, _PRODUCERS_BARRIER, WARPGROUP)

    def consumer_barrier(self) -> None:
        """Waits for all the consumer warpgroups."""
        hopper.named_barrier(self.k, _CONSUMERS_BARRIER, self.consumers * WARPGROUP)


class PingPong:
    """Ping-pong scheduling, from FlashAttention-3: the consumer warpgroups take turns to start their products.

    While one has the tensor cores, the others do their softmax.
    """

    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self._own = roles.warpgroup + _FIRST_TURN_BARRIER
        self._next = (roles.warpgroup + 1).to(U32) % roles.consumers + _FIRST_TURN_BARRIER

    def _barrier(self, name: Value | int, wait: bool) -> None:
        """One warpgroup waits at a barrier, and the one before it arrives."""
        if self.roles.consumers > 1:
            hopper.named_barrier(self.roles.k, name, 2 * WARPGROUP, wait)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Goes round all the turns. It gives the first to warpgroup 0, which also collects the one that is left."""
        k = self.roles.k
        with k.when(self.roles.warpgroup == self.roles.consumers - 1):
            self._barrier(_FIRST_TURN_BARRIER, wait=False)
        yield
        k.phase("Collect the turn that is left over")
        with k.when(self.roles.warpgroup == 0):
            self._barrier(_FIRST_TURN_BARRIER, wait=True)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits for this warpgroup's turn, and afterwards passes it on."""
        self.wait()
        yield
        self.hand_over()

    def wait(self) -> None:
        """Waits until the warpgroup before this one hands over."""
        self._barrier(self._own, wait=True)

    def hand_over(self) -> None:
        self._barrier(self._next.to(self._own.dtype), wait=False)
