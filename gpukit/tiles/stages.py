"""Warp specialisation: one thread feeds the TMA, and warpgroups consume what lands in rings of stages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpukit.dtypes import I32, U64
from gpukit.ptx import hopper
from gpukit.ptx.builder import Kernel
from gpukit.ptx.hopper import WARPGROUP, MBarrier, Tensor
from gpukit.ptx.values import Condition, Value, all_of, select
from gpukit.ptx.warp import shuffle
from gpukit.targets import WARP

# A producer thread's and a consumer's, by the number of consumer warpgroups. They add up to what the block starts
# with, 168 or 128 each, or `setmaxnreg` would wait for ever. With one consumer, both can have 255 anyway.
_REGISTERS = {2: (24, 240), 3: (32, 160)}
_REGISTERS_FOR_BUSY_PRODUCER = _REGISTERS | {2: (40, 232)}


class Stages:
    """A stage is full when its bytes have landed, and empty when every consumer warp has let go of it.
    Each thread keeps its own place in the ring."""

    def __init__(self, k: Kernel, name: str, count: int, stage_bytes: int) -> None:
        self.k, self.count, self.stage_bytes = k, count, stage_bytes
        self._barriers = k.shared(f"{name}_barriers", U64, 2 * count)
        self._stage, self._parity = k.var(0, I32), k.var(0, I32)

    def _full(self, stage: Value | int) -> MBarrier:
        return MBarrier(self._barriers + stage)

    def _empty(self, stage: Value | int) -> MBarrier:
        return MBarrier(self._barriers + self.count + stage)

    def initialise(self) -> None:
        for stage in range(self.count):
            self._full(stage).initialise(1)
            self._empty(stage).initialise((self.k.threads - WARPGROUP) // WARP * self.k.cluster)

    def _advance(self) -> Value:
        stage = self._stage.snapshot()
        wraps = stage == self.count - 1
        self._stage.set(select(wraps, 0, stage + 1))
        self._parity ^= wraps.to(I32)
        return stage

    def _claim(self) -> Value:
        self._empty(self._stage).wait(self._parity ^ 1)  # on the first lap, this passes at once
        return self._advance()

    @contextmanager
    def writing(self) -> Iterator[Value]:
        """For a stage that the producer fills with its own stores."""
        yield (stage := self._claim())
        self._full(stage).arrive()

    def fill(self) -> tuple[Value, MBarrier]:
        """Waits for the next stage to be empty. Returns it, and the barrier that its copies must report to."""
        full = self._full(stage := self._claim())
        full.arrive_expecting(self.stage_bytes)
        return stage, full

    def take(self) -> Value:
        self._full(self._stage).wait(self._parity)
        return self._advance()

    def release(self, stage: Value, where: Condition = None) -> None:
        """Once this warp's products have read it. In a cluster, every block's producer writes to it."""
        k, empty = self.k, self._empty(stage)
        if k.cluster > 1:
            empty = MBarrier(hopper.in_block(empty.at, k.lane % k.cluster))
        empty.arrive(all_of(k.lane < k.cluster, where))


class Roles:
    """Warpgroup 0 produces, and hands most of its registers to the others."""

    def __init__(
        self, k: Kernel, rings: Sequence[Stages], tensors: Sequence[Tensor], busy_producer: bool = False
    ) -> None:
        self.k, self.consumers = k, k.threads // WARPGROUP - 1
        self._registers = (_REGISTERS_FOR_BUSY_PRODUCER if busy_producer else _REGISTERS).get(self.consumers)
        warp = shuffle(k.warp, "idx", 0)  # which tells ptxas that it is uniform, as descriptors must be
        self.warp = warp - WARPGROUP // WARP  # among the consumers
        self.group = self.warp // (WARPGROUP // WARP)
        k.phase("Set up the barriers")
        with k.when(k.thread == 0):
            for tensor in tensors:
                tensor.prefetch_map()
            for ring in rings:
                ring.initialise()
            hopper.publish_mbarriers(k)
        self._meet()

    def _meet(self) -> None:
        if self.k.cluster == 1:
            return self.k.barrier()
        hopper.cluster_arrive(self.k)
        hopper.cluster_wait(self.k)

    @contextmanager
    def producer(self) -> Iterator[None]:
        k = self.k
        with k.when(self.group < 0):
            if self._registers:
                hopper.keep_registers(k, self._registers[0], more=False)
            with k.when(self.warp == -1), k.when(hopper.elect(k)):
                yield

    @contextmanager
    def consumer(self) -> Iterator[None]:
        """Straight after `producer`."""
        k = self.k
        with k.otherwise():
            if self._registers:
                hopper.keep_registers(k, self._registers[1], more=True)
            yield
            hopper.wait_for_stores(k, 0)
        if k.cluster > 1:  # a block's barriers must outlive its peers' arrivals
            self._meet()
