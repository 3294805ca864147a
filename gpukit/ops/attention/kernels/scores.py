"""All that happens to a tile of scores between Q K^T and the softmax, in every fused kernel."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from gpukit.dtypes import F32
from gpukit.ops.attention.kernels.bias import BiasTiles
from gpukit.ops.attention.kernels.masking import UserMask
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ops.attention.kernels.score_mod import ScoreMod
from gpukit.ops.attention.kernels.sequences import WORD
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Condition, Value, assign
from gpukit.ptx.warp import vote
from gpukit.tiles.reduce import fold
from gpukit.tiles.reg import RegTile, accumulator_column, accumulator_first_column
from gpukit.tiles.softmax import scale_and_mask


class ScoreModifier:
    """Modifies and masks one warp's scores, a step of keys at a time."""

    def __init__(self, tile: QueryTile, first_key: Value, bias: BiasTiles | None) -> None:
        """`first_key` is that of the first step."""
        self.k = tile.k
        self._tile = tile
        self._keys = tile.spec.tiles.keys
        self._positions = tile.positions(tile.warp_row, tile.spec.tiles.warp_rows)
        self._bias = bias
        self._user_mask = UserMask.of(tile, first_key)
        self._score_mod = ScoreMod(tile.k, tile.spec.scores, tile.spec.dtype)
        self.softmax_scale = self._score_mod.softmax_scale
        heads = [tile.head_and_position(row)[0] for row in tile.thread_rows]
        self._slopes = [self._score_mod.slope(tile.sequence.batch, head) for head in heads]

    def prefetching(self, next_key: Value) -> AbstractContextManager[None]:
        """Goes round a step, and meanwhile loads the mask of the one that starts at `next_key`."""
        return self._user_mask.prefetching(next_key) if self._user_mask else nullcontext()

    def sees_any(self, key: Value) -> Value:
        """Whether the warp sees any of this step's scores."""
        tile = self._tile
        any_seen = (tile.warp_row < tile.rows) & tile.band.shows_any(*self._positions, key, self._keys)
        return any_seen & vote(fold(operator.or_, self._mask_words) != 0, "any") if self._user_mask else any_seen

    def _hides_any(self, key: Value) -> Value:
        any_hidden = self._tile.band.hides_any(*self._positions, key, self._keys)
        return any_hidden | vote(~fold(operator.and_, self._mask_words) != 0, "any") if self._user_mask else any_hidden

    @property
    def _mask_words(self) -> list[Value]:
        return [word for row in self._user_mask.words for word in row] if self._user_mask else []

    def apply(self, scores: RegTile, key: Value, stage: Value | int = 0) -> None:
        """Changes the scores in place. Hidden ones become -inf, and only a step that has some pays for that.

        `key` is the step's first, and on sm_90 may be negative. `stage` holds its bias.
        """
        k = self.k
        if self._score_mod.changes_scores:
            k.phase("Scale, cap, and add the bias and ALiBi")
            for index, row in enumerate(scores.variables):
                biases = self._bias.read(self._tile, index, stage) if self._bias else itertools.repeat(None)
                for score, bias, distance in zip(row, biases, self._distances(index, key), strict=False):
                    score.set(self._score_mod(score, bias, self._slopes[index], distance))
        with k.when(self._hides_any(key)):
            k.phase("Hide what the limits and the mask leave out")
            for index, row in enumerate(scores.variables):
                is_seen = bits_of_own_columns(k, self._visible_words(index, key), len(row))
                assign(row, scale_and_mask(row, None, is_seen))

    def _position(self, index: int) -> Value:
        _, position = self._tile.head_and_position(self._tile.thread_rows[index])
        return position

    def _distances(self, index: int, key: Value) -> Iterable[Value | None]:
        """For ALiBi, from this thread's row number `index` to each of its keys."""
        if not self._tile.spec.scores.alibi:
            return itertools.repeat(None)
        to_first = self._position(index) + self._tile.sequence.diagonal - key - accumulator_first_column(self.k)
        return (to_first.to(F32) - float(accumulator_column(at)) for at in itertools.count())

    def _visible_words(self, index: int, key: Value) -> list[Value]:
        words = self._tile.band.words(self.k, self._position(index), key, self._keys)
        if not self._user_mask:
            return words
        rows = self._user_mask.words
        return [own & allowed for own, allowed in zip(words, rows[index % len(rows)], strict=True)]


def bits_of_own_columns(k: Kernel, words: Sequence[Value], count: int) -> list[Condition]:
    """From a row's words, the bit for each of this thread's `count` scores."""
    shifted = [word >> accumulator_first_column(k) for word in words]
    columns = map(accumulator_column, range(count))
    return [shifted[column // WORD] & 1 << column % WORD != 0 for column in columns]
