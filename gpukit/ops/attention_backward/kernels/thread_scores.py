"""Where a thread's scores lie in a step or its half, which of them are visible, and their elements of a mask or a bias.

A tile's rows are those that the block owns. So where it owns keys, the tiles are the transposes of the scores.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from gpukit.dtypes import F32, U32
from gpukit.ops.attention.kernels.parameters import stride
from gpukit.ops.attention.kernels.scores import bits_of_own_columns
from gpukit.ops.attention.kernels.sequences import WORD
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile, StreamStep
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, select
from gpukit.ptx.warp import vote
from gpukit.tiles.indexing import scaled
from gpukit.tiles.reduce import fold
from gpukit.tiles.reg import MMA_M, MMA_N, QUAD, RegTile, accumulator_column, accumulator_first_column, accumulator_row

_ROWS_APART = 8  # of a thread's

Visible = list[list[Value]]  # for each of a thread's rows, words that have a bit for each column


class ThreadScores:
    """The thread's rows are numbered by `index`."""

    def __init__(self, tile: OwnedTile, warp: Value) -> None:
        self.k = k = tile.k
        self.spec = spec = tile.spec
        self._tile = tile
        self._first_row = tile.first_row + warp * MMA_M
        self.rows = [self._first_row + accumulator_row(k, index) for index in range(MMA_M // _ROWS_APART)]
        self.row_is_seen = [row < tile.in_use for row in self.rows]
        if spec.has_padding_mask and spec.owns_keys:
            self.row_is_seen = [tile.passes_padding_mask(row) for row in self.rows]
        self._has_hidden_row = vote(~fold(operator.and_, self.row_is_seen), "any")

    def prepare_hiding(self, step: StreamStep) -> Callable[[RegTile], None]:
        """Starts loading any full mask. Returns a function that zeroes the weights of hidden scores."""
        if self.spec.scores.bias:  # which is -inf at those
            return lambda weights: None
        if self.spec.has_full_mask:
            return partial(self._hide, self._visible(step))
        return partial(self._hide_at_edges, step)

    def load_biases(self, step: StreamStep) -> list[Iterable[Value | None]]:
        """For each row. A hidden score gets -inf. Those of 16 bits stay so, and nothing waits for them here."""
        dtype = self.spec.scores.bias
        if not dtype:
            return [itertools.repeat(None) for _ in self.rows]
        self.k.phase("Start loading the bias")
        biases: list[Iterable[Value | None]] = []
        for index, words in enumerate(self._visible(step)):
            elements = self.elements("bias", self.k.input("bias", dtype), index, step)
            row = (
                element.load(seen, -math.inf) for seen, element in zip(self._own_bits(words), elements, strict=False)
            )
            biases.append([bias.to(F32) if dtype.size > F32.size else bias for bias in row])
        return biases

    def distances(self, index: int, step: StreamStep) -> Iterator[Value]:
        """For ALiBi, between the query and the key of each of the row's scores."""
        diagonal = self._tile.sequence.diagonal
        own = self.rows[index] - diagonal if self.spec.owns_keys else self.rows[index] + diagonal
        to_first = own - step.first_row - accumulator_first_column(self.k)
        return (to_first.to(F32) - float(accumulator_column(at)) for at in itertools.count())

    def elements(self, name: str, array: Pointer, index: int, step: StreamStep) -> Iterator[Pointer]:
        """The row's elements of an array that is shaped as the scores."""
        k = self.k
        axes = ("column", "row") if self.spec.owns_keys else ("row", "column")
        own, other = (stride(k, name, axis) for axis in axes)
        # ptxas keeps what does not change with the step in registers. Like this, that is one offset for all the rows.
        of_thread = scaled(self.rows[0], own) + scaled(accumulator_first_column(k), other)
        head = self._tile.sequence.queries.of_head(k, name, array, step.head).start
        element = head + scaled(step.first_row, other) + of_thread + own * (_ROWS_APART * index)
        while True:
            yield element
            yield element + other
            element += other * MMA_N

    def _visible(self, step: StreamStep) -> Visible:
        """The scores that exist, and that the limits and any mask leave."""
        in_band = self._in_band(step, self._padding_words(step))
        if not self.spec.has_full_mask:
            return in_band
        return [self._load_mask(index, step, words) for index, words in enumerate(in_band)]

    def _hide_at_edges(self, step: StreamStep, weights: RegTile) -> None:
        """With no full mask, most steps have no hidden score, and skip the work."""
        rows = self._first_row, self._tile.last_row(self._first_row, MMA_M)
        hides_any = self._has_hidden_row | self._tile.band.hides_any(*rows, step.first_row, self.spec.part)
        if padding := self._padding_words(step):
            hides_any |= ~fold(operator.and_, padding) != 0
        with self.k.when(hides_any):
            self._hide(self._in_band(step, padding), weights)

    def _hide(self, visible: Visible, weights: RegTile) -> None:
        self.k.phase("Zero the hidden scores")
        for row, words in zip(weights.variables, visible, strict=True):
            for weight, is_seen in zip(row, self._own_bits(words), strict=True):
                weight.set(select(is_seen, weight, 0.0))

    def _own_bits(self, words: Sequence[Value]) -> list[Value]:
        return [bit for bit in bits_of_own_columns(self.k, words, self.spec.part // QUAD) if bit is not None]

    def _padding_words(self, step: StreamStep) -> list[Value]:
        """Where the columns are keys, a bit for each that a padding mask lets through."""
        if self.spec.owns_keys or not self.spec.has_padding_mask:
            return []
        keys = [step.first_row + self.k.lane + first for first in range(0, self.spec.part, WORD)]
        return [vote(self._tile.passes_padding_mask(key), "ballot") for key in keys]

    def _in_band(self, step: StreamStep, padding: Sequence[Value]) -> Visible:
        visible = []
        for row, is_seen in zip(self.rows, self.row_is_seen, strict=True):
            words = self._tile.band.words(self.k, row, step.first_row, self.spec.part)
            if padding:
                words = [word & allowed for word, allowed in zip(words, padding, strict=True)]
            visible.append([select(is_seen, word, 0) for word in words])
        return visible

    def _load_mask(self, index: int, step: StreamStep, in_band: Sequence[Value]) -> list[Value]:
        """The row's words, with only the bits of this thread's own columns."""
        k = self.k
        assert self.spec.mask
        elements = self.elements("mask", k.input("mask", self.spec.mask.dtype, "nonzero takes part"), index, step)
        loaded = [
            element.load_vector(1, exists) for exists, element in zip(self._own_bits(in_band), elements, strict=False)
        ]
        words = [k.constant(0, U32) for _ in in_band]
        for at, element in enumerate(loaded):
            word, bit = divmod(accumulator_column(at), WORD)
            words[word] = words[word] | element.nonzero_bits() << bit
        return [word << accumulator_first_column(k) for word in words]
