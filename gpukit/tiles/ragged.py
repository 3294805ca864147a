"""Wide accesses to ragged rows, which may start and end between 16-byte boundaries.

Memory is accessed in aligned vectors all the same. Two neighbours are then shifted into the one that is wanted.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from gpukit.dtypes import I32, U32
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, instruction, maximum, select
from gpukit.ptx.vectors import WORD_BYTES, Vector
from gpukit.ptx.warp import shuffle
from gpukit.sizes import ceil_div
from gpukit.targets import VECTOR_BYTES

# Gives a vector that has been loaded. It is called late, since realigning must wait for the load.
DeferredVector = Callable[[], Vector]


def past_boundary(pointer: Pointer) -> Value:
    """How many elements lie between the last boundary and the pointer."""
    return (pointer.base.to(I32) + pointer.offset % VECTOR_BYTES) % VECTOR_BYTES // pointer.dtype.size


def before_boundary(pointer: Pointer) -> Value:
    """How many elements lie between the pointer and the next boundary. At the start of a row, they are its head."""
    return -past_boundary(pointer) % (VECTOR_BYTES // pointer.dtype.size)


def rounded_down(pointer: Pointer) -> Pointer:
    """The vector that holds this element."""
    return replace(pointer, base=(pointer.base + pointer.offset) & -VECTOR_BYTES, offset=0)


def run_pieces(
    k: Kernel, count: Value, capacity: int, width: int, head: Value | None = None
) -> list[tuple[Value, int, Value]]:
    """A thread's share of a run of `count` elements: whole vectors, and one element of the run's head or tail.

    Each piece has its first element, its size, and whether it exists. `count` is at most `capacity`.
    An aligned run has no `head`.
    """
    own = k.thread * width
    end = count - count % width + k.thread
    if head is not None:
        own += head
        body = maximum(count - head, 0) & -width
        end = k.thread + select(k.thread < head, 0, body)
    firsts = [own + first for first in range(0, capacity, k.threads * width)]
    return [*((first, width, first + width <= count) for first in firsts), (end, 1, end < count)]


def realign(low: Vector, high: Vector, shift: Value) -> Vector:
    """The vector that starts `shift` elements into `low`, and goes on in `high`."""
    size = low.dtype.size
    distance = (shift * size).to(U32)
    words = [*low.words, *high.words[: _reached_words(high)]]
    # Registers cannot be indexed, so each bit of the distance chooses between two runs of them.
    for step in (2, 1):
        if step * WORD_BYTES >= size:
            moves = (distance & (step * WORD_BYTES)) != 0
            words = [select(moves, later, own) for own, later in zip(words, words[step:], strict=False)]
    if size < WORD_BYTES:
        words = [instruction("shf.r.wrap.b32", U32, own, later, distance * 8) for own, later in pairwise(words)]
    return replace(low, words=tuple(words))


def realign_across_lanes(vector: Vector, shift: Value) -> Vector:
    """As `realign`, where the next lane has the next vector. So the last lane of a row gets nothing of use."""
    words = tuple(shuffle(word, "down", 1) for word in vector.words[: _reached_words(vector)])
    return realign(vector, replace(vector, words=words), shift)


def _reached_words(high: Vector) -> int:
    """A shift is less than a whole vector, so it never reaches the last element."""
    return ceil_div(high.size - high.dtype.size, WORD_BYTES)
