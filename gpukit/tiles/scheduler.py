"""Tile schedulers: which tiles of the output a block of a persistent kernel works on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from gpukit.dtypes import I32
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.values import Value
from gpukit.ptx.warp import shuffle
from gpukit.targets import Target
from gpukit.tiles.pipeline import Pipeline
from gpukit.tiles.roles import Roles

COUNTER = "tile_counter"
_LOOK_AHEAD = 2  # tile numbers that the producer may have drawn before the consumers need them


class TileScheduler(ABC):
    """Shares out `count` tiles among the blocks."""

    def __init__(self, k: Kernel, count: Value) -> None:
        self.k = k
        self.count = count
        self.pipelines: list[Pipeline] = []  # its own, which the block must set up

    @abstractmethod
    def tiles(self, is_producer: bool = False, warpgroup: Roles | None = None) -> AbstractContextManager[Value]:
        """A loop over the numbers of this block's tiles. The producer and the consumers each run one.

        The producer is one thread, unless the roles are given as `warpgroup`.
        """


class StaticScheduler(TileScheduler):
    """Deals the tiles out in turn, for tiles of equal work. The blocks of a cluster get the same numbers."""

    @contextmanager
    def tiles(self, is_producer: bool = False, warpgroup: Roles | None = None) -> Iterator[Value]:
        k = self.k
        with k.loop(k.block // k.cluster, self.count, k.blocks // k.cluster) as number:
            yield number


class DynamicScheduler(TileScheduler):
    """Gives the next tile to whichever block is free first, for tiles of unequal work.

    The producer draws each number from a counter in global memory, and passes it to the consumers through a pipeline.
    """

    def __init__(self, k: Kernel, count: Value) -> None:
        super().__init__(k, count)
        self._pipeline = Pipeline(k, "number", _LOOK_AHEAD)
        self.pipelines = [self._pipeline]
        self._counter = k.output(COUNTER, I32, "holds 0")
        self._numbers = k.shared("numbers", I32, _LOOK_AHEAD)

    def _draw(self) -> Value:
        number = self._counter.fetch_add(1) + self.k.blocks
        self.k.phase("The next tile's number")
        stage = self._pipeline.producer_acquire()
        self._numbers[stage] = number
        self._pipeline.producer_commit(stage)
        return number

    def _draw_together(self, roles: Roles) -> Value:
        """One thread draws. It cannot overwrite the number before the others have read it and come here again."""
        stage = self._pipeline.producer_acquire()
        with roles.tma_thread():
            self._numbers[stage] = self._counter.fetch_add(1) + self.k.blocks
        roles.producer_barrier()
        with roles.tma_thread():  # any sooner, and the consumers could end a phase that a slow warp has yet to see
            self._pipeline.producer_commit(stage)
        return shuffle(self._numbers[stage], "idx", 0)

    def _receive(self) -> Value:
        self.k.phase("The next tile's number")
        stage = self._pipeline.consumer_wait()
        number = shuffle(self._numbers[stage], "idx", 0)  # which tells ptxas that it is uniform
        self.k.warp_barrier()
        self._pipeline.consumer_release(stage)
        return number

    @contextmanager
    def tiles(self, is_producer: bool = False, warpgroup: Roles | None = None) -> Iterator[Value]:
        k = self.k
        number = k.var(k.block)
        with k.repeat(lambda: number < self.count):
            yield number.snapshot()
            if not is_producer:
                number.set(self._receive())
            else:
                number.set(self._draw_together(warpgroup) if warpgroup else self._draw())


@cache
def reset_counter(target: Target) -> Built:
    """The kernel that must run before each one that uses the dynamic scheduler."""
    k = Kernel("reset_tile_counter", target, 1, "Sets the counter to 0.", "1")
    k.output(COUNTER, I32)[0] = 0
    return k.finish()
