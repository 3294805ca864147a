"""Which keys a query sees. Limits and masks meet as words of bits, one bit to a key."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpukit.dtypes import U32, DType
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, maximum, minimum
from gpukit.tiles.indexing import scaled
from gpukit.tiles.mma import QUAD, Accumulator
from gpukit.tiles.rows import Team, fold

WORD = 32
_MOST_HELD_REGISTERS = 8


@dataclass(frozen=True)
class Limits:
    causal: bool
    top_left: bool
    window: bool


NO_LIMITS = Limits(False, False, False)


@dataclass(frozen=True)
class MaskSpec:
    dtype: DType
    width: int  # elements per access
    contiguous: bool


@dataclass(frozen=True)
class Band:
    """The keys that the limits leave to each query."""

    length: Value
    diagonal: Value | None  # query i sees up to key i + diagonal
    window: Value | None
    has_negative_keys: bool = False  # whether a tile may start below key 0

    def start(self, query: Value) -> Value | None:
        if self.window is None or self.diagonal is None:
            return query * 0 if self.has_negative_keys else None
        start = query + self.diagonal + 1 - self.window
        return maximum(start, 0) if self.has_negative_keys else start

    def end(self, query: Value) -> Value:
        return self.length if self.diagonal is None else minimum(query + self.diagonal + 1, self.length)

    def touches(self, first_query: Value, last_query: Value, first_key: Value, keys: int) -> Value:
        """Whether the last query ends, and the first one starts, so as to see some of these keys."""
        some, start = first_key < self.end(last_query), self.start(first_query)
        return some if start is None else some & (first_key + keys > start)

    def cuts(self, first_query: Value, last_query: Value, first_key: Value, keys: int) -> Value:
        """Whether any of these queries misses any of these keys."""
        some, start = first_key + keys > self.end(first_query), self.start(last_query)
        return some if start is None else some | (first_key < start)

    def words(self, k: Kernel, query: Value, first_key: Value, keys: int) -> list[Value]:
        def from_on(key: Value, word: int) -> Value:
            return k.constant(2**WORD - 1, U32) << maximum(key - first_key - word, 0)  # a long shift leaves zero

        start, words = self.start(query), range(0, keys, WORD)
        before_end = [~from_on(self.end(query), word) for word in words]
        return before_end if start is None else [b & from_on(start, w) for b, w in zip(before_end, words, strict=True)]


@dataclass(frozen=True)
class MaskRows:
    """The user's mask for a thread's queries. The four lanes of a row each read eight keys of every 32."""

    k: Kernel
    width: int
    step: Value | int
    rows: Sequence[tuple[Pointer, Value]]  # each one's start, and how many keys it has

    def start_reading(self, first_key: Value, keys: int) -> Callable[[], list[list[Value]]]:
        """Issue the loads. The function that is returned waits for them, and gives each row's words."""
        quad, own = Team(self.k, QUAD), first_key + self.k.lane % QUAD * 8

        def load(start: Pointer, length: Value, word: int) -> Callable[[], Value]:
            first, places = start + scaled(own, self.step), range(0, 8, self.width)
            pointers = [(first + scaled(word + at, self.step), length - own > word + at) for at in places]
            vectors = [pointer.load_vector(self.width, exists) for pointer, exists in pointers]

            def eight_bits() -> Value:
                shifted = [vector.nonzero_bits() << at for vector, at in zip(vectors, places, strict=True)]
                return fold(operator.or_, shifted)

            if sum(len(vector.words) for vector in vectors) * len(self.rows) * keys // WORD > _MOST_HELD_REGISTERS:
                bits = eight_bits()
                return lambda: bits
            return eight_bits

        pending = [[load(start, length, word) for word in range(0, keys, WORD)] for start, length in self.rows]
        return lambda: [[quad.reduce(operator.or_, [bits() << quad.member * 8]) for bits in row] for row in pending]


def kept(k: Kernel, words: Sequence[Value], count: int) -> list[Condition]:
    """From a row's words, whether each of this thread's `count` scores takes part."""
    own = [word >> Accumulator.first_column(k) for word in words]
    columns = map(Accumulator.column_of, range(count))
    return [own[column // WORD] & 1 << column % WORD != 0 for column in columns]
