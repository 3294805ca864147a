"""Reductions within a thread, a warp and a block, and the team of threads that shares a row."""

import operator
from collections.abc import Callable, Sequence

from gpukit.dtypes import I32, U64
from gpukit.errors import BuildError
from gpukit.ptx import hopper
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, maximum
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import shuffle
from gpukit.sizes import ceil_log2, is_power_of_two
from gpukit.targets import WARP

Combine = Callable[[Value, Value], Value]
Values = tuple[Value, ...]


def fold(combine: Combine, values: Sequence[Value]) -> Value:
    """Combines a thread's values as a tree, which is shorter than a chain both in latency and in rounding error."""
    half = len(values) // 2
    if half == 0:
        return values[0]
    return combine(fold(combine, values[:half]), fold(combine, values[half:]))


def merge_lanes(merge: Callable[[Values, Values], Values], values: Values, lanes: int) -> Values:
    """A butterfly reduction of tuples, over each group of `lanes` neighbouring lanes. All of them get the result."""
    for step in range(ceil_log2(lanes)):
        values = merge(values, tuple(shuffle(value, "bfly", 1 << step) for value in values))
    return values


def reduce_lanes(combine: Combine, value: Value, lanes: int) -> Value:
    """The same for one value."""
    (result,) = merge_lanes(lambda own, other: (combine(own[0], other[0]),), (value,), lanes)
    return result


def reduce_block(k: Kernel, combine: Combine, value: Value) -> Value:
    """Over a block of whole warps. Every thread combines the warps' results in one order, so all get the same bits."""
    of_warp = reduce_lanes(combine, value, WARP)
    warps = k.threads // WARP
    if warps == 1:
        return of_warp
    partials = k.scratch("block_reduce", value.dtype, warps)
    (partials + k.warp).store(of_warp, where=k.lane == 0)
    k.barrier()
    result = fold(combine, [partials[warp] for warp in range(warps)])
    if len(k.code.scopes) > 1:  # in a loop, the next round would overwrite what a slow warp has yet to read
        k.barrier()
    return result


class Team:
    """The threads that share a row: `size` consecutive ones, or a whole cluster.

    Every lane of a warp must make each call, even if its row does not exist.
    """

    def __init__(self, k: Kernel, size: int) -> None:
        if k.threads % WARP:
            raise BuildError(f"row operations need a block of whole warps, and {k.threads} threads is not")
        if not is_power_of_two(size) or (k.threads % size and size != k.threads * k.cluster):
            raise BuildError(f"a team is a power of two that divides the block of {k.threads}, not {size}")
        self.k = k
        self.size = size
        self.number = k.thread // size  # among the block's teams
        self.member = k.thread % size
        if size > k.threads:
            self.member += k.cluster_rank * k.threads
            self.landed = hopper.MBarrier(k.shared("landed", U64, 1))  # counts what the other blocks send here
            with k.when(k.thread == 0):
                self.landed.initialise(1)
                hopper.fence_mbarrier_init(k)
            hopper.cluster_arrive(k, releases=False)

    def gather_blocks(self, vector: Vector) -> Pointer:
        """Each block's vector, side by side in every block's shared memory. Call it once in a kernel.

        All of a block's threads must hold the same vector. It travels by st.async, since ordinary stores would need a
        fence that waits on the whole GPU.
        """
        k = self.k
        gathered = k.shared("gathered", vector.dtype, vector.count * k.cluster)
        hopper.cluster_wait(k)  # every block has set its mbarrier up
        with k.when(k.thread == 0):
            self.landed.arrive_expect_tx(vector.size * k.cluster)
        with k.when(k.thread < k.cluster):
            slot = hopper.mapa(gathered + k.cluster_rank * vector.count, k.thread)
            hopper.st_async(slot, vector, hopper.MBarrier(hopper.mapa(self.landed.at, k.thread)))
        self.landed.wait(k.constant(0, I32), sees_cluster=True)
        return gathered

    def reduce(self, combine: Combine, values: Sequence[Value]) -> Value:
        """Reduces the values of the team's threads in this warp. All of those get the result."""
        return reduce_lanes(combine, fold(combine, values), min(self.size, WARP))

    def max(self, values: Sequence[Value], running: Value | None = None) -> Value:
        largest = self.reduce(maximum, values)
        return largest if running is None else maximum(running, largest)

    def sum(self, values: Sequence[Value]) -> Value:
        return self.reduce(operator.add, values)
