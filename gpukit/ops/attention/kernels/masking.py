"""Reads the user's mask into words of bits, with one bit for each key."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpukit.dtypes import I32, U32
from gpukit.ops.attention.kernels.parameters import size, stride
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ops.attention.kernels.sequences import WORD
from gpukit.ops.attention.kernels.spec import MaskSpec
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, assign, maximum, minimum, select
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import shuffle, vote
from gpukit.targets import WARP
from gpukit.tiles.indexing import scaled
from gpukit.tiles.reduce import Team, fold, reduce_lanes
from gpukit.tiles.reg import QUAD

KEYS_PER_LANE = WORD // QUAD  # of each word of a mask that differs by query
_MOST_HELD_REGISTERS = 8  # for the next step's mask, as it was loaded
_SEARCH_KEYS = 8 * WARP  # that one round of the search for the padding's edge reads

Words = list[list[Value]]  # for each distinct row of a thread


class _MaskRow:
    def __init__(self, tile: QueryTile, spec: MaskSpec, row: Value, length: Value) -> None:
        k = tile.k
        self._start = tile.row_of("mask", k.input("mask", spec.dtype, "nonzero takes part", spec.width), row)
        self._stride = 1 if spec.contiguous else stride(k, "mask", "column")
        self._length = length
        self._has_negative_keys = tile.spec.on_wgmma

    def load(self, key: Value, further: int, width: int = 1) -> Vector:
        """The elements from `key + further` on. Outside the row they are zeros."""
        if self._has_negative_keys:
            exists = (key + further).to(U32) < self._length.to(U32)
        else:
            exists = self._length - key > further
        pointer: Pointer = self._start + scaled(key, self._stride) + scaled(further, self._stride)
        return pointer.load_vector(width, exists)


class UserMask(ABC):
    """The user's mask for a thread's queries, read one step ahead."""

    def __init__(self, tile: QueryTile, first_key: Value) -> None:
        self.k = k = tile.k
        self._words = range(0, tile.spec.tiles.keys, WORD)
        self.words = [[k.var(word) for word in row] for row in self._start_reading(first_key)()]  # of this step

    @staticmethod
    def of(tile: QueryTile, first_key: Value) -> "UserMask | None":
        spec = tile.spec.mask
        return (_QueryMask if spec.per_query else _PaddingMask)(tile, spec, first_key) if spec else None

    @contextmanager
    def prefetching(self, next_key: Value) -> Iterator[None]:
        """Goes round a step. The next step's loads start before it, and become `words` after it."""
        finish_reading = self._start_reading(next_key)
        yield
        for own, upcoming in zip(self.words, finish_reading(), strict=True):
            assign(own, upcoming)

    @abstractmethod
    def _start_reading(self, first_key: Value) -> Callable[[], Words]:
        """Issues the loads. The function that is returned waits for them, and gives the words."""


class _PaddingMask(UserMask):
    """One row for all the queries. Each lane reads one key of a word."""

    def __init__(self, tile: QueryTile, spec: MaskSpec, first_key: Value) -> None:
        self._row = _MaskRow(tile, spec, tile.first_row, size(tile.k, "seq_kv"))
        super().__init__(tile, first_key)

    def _start_reading(self, first_key: Value) -> Callable[[], Words]:
        elements = [self._row.load(first_key + self.k.lane, word) for word in self._words]
        return lambda: [[vote(element.nonzero()[0], "ballot") for element in elements]]


class _QueryMask(UserMask):
    """A row for each query. Each of a row's four lanes reads 8 keys of a word."""

    def __init__(self, tile: QueryTile, spec: MaskSpec, first_key: Value) -> None:
        self._width = spec.width
        keys = size(tile.k, "seq_kv")
        self._rows = [_MaskRow(tile, spec, row, select(row < tile.rows, keys, 0)) for row in tile.thread_rows]
        super().__init__(tile, first_key)

    def _start_reading(self, first_key: Value) -> Callable[[], Words]:
        quad = Team(self.k, QUAD)
        own_key = first_key + self.k.lane % QUAD * KEYS_PER_LANE
        pending = [[self._load(row, own_key, word) for word in self._words] for row in self._rows]

        def whole_word(own_bits: Callable[[], Value]) -> Value:
            return quad.reduce(operator.or_, [own_bits() << quad.member * KEYS_PER_LANE])

        return lambda: [[whole_word(own_bits) for own_bits in row] for row in pending]

    def _load(self, row: _MaskRow, own_key: Value, word: int) -> Callable[[], Value]:
        """Starts loading this lane's keys of one word. The function that is returned gives their bits."""
        offsets = range(0, KEYS_PER_LANE, self._width)
        vectors = [row.load(own_key, word + at, self._width) for at in offsets]

        def bits() -> Value:
            return fold(operator.or_, [each.nonzero_bits() << at for each, at in zip(vectors, offsets, strict=True)])

        registers = sum(len(vector.words) for vector in vectors) * len(self._rows) * len(self._words)
        if registers <= _MOST_HELD_REGISTERS:
            return bits
        packed = bits()  # at once, since there is no room to hold the loads through a step
        return lambda: packed


def without_padding(tile: QueryTile, spec: MaskSpec, start: Value, stop: Value) -> tuple[Value, Value]:
    """The range of keys, less those at each end that a padding mask hides. A whole warp searches inwards together.

    The mask still hides whatever a step reads outside the result.
    """
    k = tile.k
    k.phase("Leave out the padding at both ends")
    row = _MaskRow(tile, spec, tile.first_row, stop)

    def nearest(pick: Callable[[Value, Value], Value], first: Value, otherwise: Value) -> Value:
        """The key that `pick` prefers among those from `first` on that take part, and `otherwise`."""
        own = first + k.lane
        runs = range(0, _SEARCH_KEYS, WARP)
        keys = [select(row.load(own, run).nonzero()[0], own + run, otherwise) for run in runs]
        return shuffle(reduce_lanes(pick, pick(fold(pick, keys), otherwise), WARP), "idx", 0)

    searched = k.var(start)
    first = k.var(stop)
    with k.repeat(lambda: (searched < stop) & (first == stop)):
        first.set(nearest(minimum, searched.snapshot(), stop))
        searched += _SEARCH_KEYS
    first_key = first.snapshot()

    searched.set(stop)
    last = k.var(first_key - 1, I32)
    with k.repeat(lambda: (searched > first_key) & (last < first_key)):
        searched.set(maximum(searched - _SEARCH_KEYS, first_key))
        last.set(nearest(maximum, searched.snapshot(), first_key - 1))
    return first_key, last + 1
