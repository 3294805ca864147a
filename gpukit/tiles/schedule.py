"""Which tiles a persistent block works on."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from gpukit.dtypes import I32
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.values import Value
from gpukit.ptx.warp import shuffle
from gpukit.targets import Target
from gpukit.tiles.stages import Stages

COUNTER = "tile_counter"
_LOOK_AHEAD = 2


class RoundRobin:
    """For tiles of equal work. The blocks of a cluster get the same numbers."""

    def __init__(self, k: Kernel, count: Value) -> None:
        self.k, self.count, self.rings = k, count, list[Stages]()

    @contextmanager
    def tiles(self, producing: bool = False) -> Iterator[Value]:
        k = self.k
        with k.loop(k.block // k.cluster, self.count, k.blocks // k.cluster) as number:
            yield number


class FirstFree(RoundRobin):
    """For tiles of unequal work. A block's producer draws the next number from a counter that starts at zero,
    and passes it on to the consumers."""

    def __init__(self, k: Kernel, count: Value) -> None:
        super().__init__(k, count)
        self.rings = [Stages(k, "number", _LOOK_AHEAD, 0)]
        self._counter, self._numbers = k.output(COUNTER, I32, "holds 0"), k.shared("numbers", I32, _LOOK_AHEAD)

    def _handed_over(self, number: Value | None) -> Value:
        (ring,) = self.rings
        self.k.phase("The next tile's number")
        if number is not None:
            with ring.writing() as stage:
                self._numbers[stage] = number
            return number
        number = shuffle(self._numbers[stage := ring.take()], "idx", 0)  # uniform, for ptxas
        self.k.warp_barrier()
        ring.release(stage)
        return number

    @contextmanager
    def tiles(self, producing: bool = False) -> Iterator[Value]:
        k = self.k
        number = k.var(k.block)
        with k.repeat(lambda: number < self.count):
            yield number.snapshot()
            number.set(self._handed_over(self._counter.fetch_add(1) + k.blocks if producing else None))


@cache
def reset_counter(target: Target) -> Built:
    k = Kernel("reset_tile_counter", target, 1, "Sets the counter to 0.", "1")
    k.output(COUNTER, I32)[0] = 0
    return k.finish()
