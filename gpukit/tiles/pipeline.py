"""A ring of stages between the producer and the consumer warps, kept in step by mbarriers.

The verbs are those of CUTLASS's `PipelineTmaAsync`.
"""

from gpukit.dtypes import I32, U32, U64
from gpukit.ptx import hopper
from gpukit.ptx.builder import Kernel
from gpukit.ptx.hopper import MBarrier
from gpukit.ptx.values import Condition, Value, all_of, select
from gpukit.targets import WARP, WARPGROUP


class Pipeline:
    """A stage is full when the producer's bytes have landed, and empty when every consumer warp has released it.

    Each thread keeps its own place in the ring.
    """

    def __init__(self, k: Kernel, name: str, stages: int, copying_threads: int = 0, readers: int = 0) -> None:
        """`copying_threads` also fill each stage, by cp.async. `readers` consumer warps read it, or else all."""
        self.k = k
        self._readers = readers or (k.threads - WARPGROUP) // WARP
        self._full_arrivals = 1 + copying_threads
        self.stages = stages
        self._barriers = k.shared(f"{name}_barriers", U64, 2 * stages)
        self._stage = k.var(0, I32)
        self._parity = k.var(0, I32)

    def _full(self, stage: Value | int) -> MBarrier:
        return MBarrier(self._barriers + stage)

    def _empty(self, stage: Value | int) -> MBarrier:
        return MBarrier(self._barriers + self.stages + stage)

    def _advance(self) -> Value:
        """Moves on to the next stage, and returns the one that was current."""
        stage = self._stage.snapshot()
        wraps = stage == self.stages - 1
        self._stage.set(select(wraps, 0, stage + 1))
        self._parity ^= wraps.to(I32)
        return stage

    def initialise(self) -> None:
        """For one thread to call, before the block's first barrier."""
        for stage in range(self.stages):
            self._full(stage).initialise(self._full_arrivals)
            self._empty(stage).initialise(self._readers * self.k.cluster)

    def producer_acquire(self) -> Value:
        """Waits for the next stage to be empty, and returns it. On the first lap, that is at once."""
        self._empty(self._stage).wait(self._parity ^ 1)
        return self._advance()

    def producer_commit(self, stage: Value) -> None:
        """Marks a stage full that the producer has filled with its own stores."""
        self._full(stage).arrive()

    def producer_expect(self, stage: Value, size: int) -> MBarrier:
        """The stage will be full once TMA copies have reported `size` bytes to the barrier that is returned."""
        full = self._full(stage)
        full.arrive_expect_tx(size)
        return full

    def producer_commit_copies(self, stage: Value) -> None:
        """For each of the copying threads, once it has started its copies."""
        self._full(stage).arrive_after_copies()

    def consumer_wait(self, advance: bool = True) -> Value:
        """Waits for the next stage to be full, and returns it. Without `advance`, it is still the next afterwards."""
        self._full(self._stage).wait(self._parity)
        return self._advance() if advance else self._stage.snapshot()

    def consumer_skip(self, count: Value) -> None:
        """Moves past stages that other warps read. They must have waited for them all before this one waits again,
        since a parity cannot tell one lap from the last but one."""
        ahead = (self._stage + count).to(U32)
        self._stage.set((ahead % self.stages).to(I32))
        self._parity ^= (ahead // self.stages % 2).to(I32)

    def consumer_release(self, stage: Value, where: Condition = None) -> None:
        """Says that this warp has finished reading the stage. In a cluster, every block's producer is told."""
        k = self.k
        empty = self._empty(stage)
        if k.cluster > 1:
            empty = MBarrier(hopper.mapa(empty.at, k.lane % k.cluster))
        empty.arrive(all_of(k.lane < k.cluster, where))
