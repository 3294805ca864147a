"""All that happens to a tile of scores between the products, in both fused kernels: S becomes P, and dP becomes dS.

A tile's rows are those that the block owns. So where it owns keys, the tiles are the transposes of S and dP.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpukit.dtypes import F32
from gpukit.ops.attention.kernels.parameters import stride
from gpukit.ops.attention.kernels.score_mod import ScoreMod
from gpukit.ops.attention.kernels.scores import bits_of_own_columns
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile, StreamStep
from gpukit.ops.attention_backward.kernels.row_terms import padded_row, row_term
from gpukit.ops.attention_backward.kernels.spec import TERMS
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, exp2, fma, select
from gpukit.ptx.warp import vote
from gpukit.tiles.exponential import LOG2_E
from gpukit.tiles.indexing import scaled
from gpukit.tiles.reg import MMA_M, MMA_N, RegTile, accumulator_column, accumulator_first_column, accumulator_row

StepTerms = Mapping[str, Pointer]  # where shared memory has each row term of a step's queries


class TileGradients:
    """One warp's part. The thread's rows are numbered by `index`."""

    def __init__(self, tile: OwnedTile, warp: Value) -> None:
        self.k = k = tile.k
        self.spec = spec = tile.spec
        self._tile = tile
        self._first_row = tile.first_row + warp * MMA_M
        self._rows = [self._first_row + accumulator_row(k, index) for index in range(MMA_M // 8)]
        self._score_mod = ScoreMod(k, spec.scores, spec.dtype)
        self._derivatives = list[list[Value | None]]()
        self._row_is_seen = [row < tile.in_use for row in self._rows]
        if spec.has_padding_mask:
            self._row_is_seen = [tile.passes_padding_mask(row) for row in self._rows]
        self._has_hidden_row = vote(~(self._row_is_seen[0] & self._row_is_seen[1]), "any")
        self._own_terms = {} if spec.owns_keys else dict(zip(TERMS, map(self._load_own_terms, TERMS), strict=True))

    def _load_own_terms(self, name: str) -> list[Value]:
        tile = self._tile
        places = [padded_row(self.k, self.spec, tile.sequence, tile.head, row) for row in self._rows]
        terms = row_term(self.k, name, self.spec.dtype)
        return [(terms + place).load(exists) for place, exists in zip(places, self._row_is_seen, strict=True)]

    def _terms(self, name: str, of_step: StepTerms) -> list[Iterable[Value]]:
        """The term of each score's query, for each of the thread's rows."""
        if not self.spec.owns_keys:
            return [itertools.repeat(term) for term in self._own_terms[name]]
        first = of_step[name] + accumulator_first_column(self.k)
        terms = [term for at in range(0, self.spec.step, MMA_N) for term in (first + at).load_vector(2).to(F32)]
        return [terms for _ in self._rows]

    def weigh(self, scores: RegTile, step: StreamStep, terms: StepTerms) -> None:
        """Turns the products into P, in place. A hidden score gets zero."""
        k = self.k
        spec = self.spec
        k.phase("P = exp(S - lse)")
        # A branch would make the cap's derivatives outlive it, and there are no registers for that.
        always_masks = spec.reads_each_score or spec.scores.softcap
        slope = self._score_mod.slope(self._tile.sequence.batch, step.head)
        self._derivatives = []
        for index, (row, lses) in enumerate(zip(scores.variables, self._terms("row_lse", terms), strict=True)):
            seen: Sequence[Condition] = self._in_band(index, step) if always_masks else [None] * len(row)
            biases = self._biases(index, step, seen)
            seen = self._unmasked(index, step, seen)
            products = [score.snapshot() for score in row]
            inputs = zip(products, biases, self._distances(index, step), lses, strict=False)
            for score, is_seen, (product, bias, distance, lse) in zip(row, seen, inputs, strict=True):
                weight = self._weight(self._score_mod(product, bias, slope, distance), lse)
                score.set(weight if is_seen is None else select(is_seen, weight, 0.0))
            self._derivatives.append([self._score_mod.cap_derivative(product) for product in products])
        if not always_masks:
            self._hide(scores, step)

    def _weight(self, score: Value, lse: Value) -> Value:
        if self.spec.lse_in_base_2:
            return exp2(fma(score, self._score_mod.softmax_scale * LOG2_E, -lse))
        return exp2((score - lse) * LOG2_E)

    def _hide(self, weights: RegTile, step: StreamStep) -> None:
        """Only a step that has hidden scores pays for this."""
        tile = self._tile
        rows = self._first_row, tile.last_row(self._first_row, MMA_M)
        with self.k.when(self._has_hidden_row | tile.band.hides_any(*rows, step.first_row, self.spec.step)):
            self.k.phase("Hide what the limits and the padding leave out")
            for index, row in enumerate(weights.variables):
                for weight, is_seen in zip(row, self._in_band(index, step), strict=True):
                    assert is_seen is not None
                    weight.set(select(is_seen, weight, 0.0))

    def differentiate(self, dp: RegTile, weights: RegTile, step: StreamStep, terms: StepTerms) -> None:
        """Turns dP into dS, in place. On the way, it adds to the bias's gradient if that is wanted."""
        k = self.k
        k.phase("dS = P * (dP - D)")
        for index, (row, deltas) in enumerate(zip(dp.variables, self._terms("row_delta", terms), strict=True)):
            dbias: Iterable[Pointer | None] = itertools.repeat(None)
            if "dbias" in self.spec.gradients:
                dbias = self._elements("dbias", k.output("dbias", F32, "its sums"), index, step)
            inputs = zip(weights.rows[index], deltas, self._derivatives[index], dbias, strict=False)
            for element, (weight, delta, derivative, total) in zip(row, inputs, strict=True):
                gradient = weight * (element - delta)
                if total:
                    total.atomic_add(gradient, where=weight != 0)  # which also leaves out all that is out of bounds
                element.set(gradient if derivative is None else gradient * derivative)

    def _in_band(self, index: int, step: StreamStep) -> list[Condition]:
        """For each of the row's scores, whether it exists and the limits leave it."""
        words = self._tile.band.words(self.k, self._rows[index], step.first_row, self.spec.step)
        words = [select(self._row_is_seen[index], word, 0) for word in words]
        return bits_of_own_columns(self.k, words, self.spec.step // 4)

    def _elements(self, name: str, array: Pointer, index: int, step: StreamStep) -> Iterator[Pointer]:
        """The row's elements of an array that is shaped as the scores."""
        k = self.k
        axes = ("column", "row") if self.spec.owns_keys else ("row", "column")
        own, other = (stride(k, name, axis) for axis in axes)
        element = self._tile.sequence.queries.of_head(k, name, array, step.head).start + scaled(self._rows[index], own)
        element += scaled(step.first_row + accumulator_first_column(k), other)
        while True:
            yield element
            yield element + other
            element += other * MMA_N

    def _biases(self, index: int, step: StreamStep, in_band: Sequence[Condition]) -> Sequence[Value | None]:
        if not self.spec.scores.bias:
            return [None] * len(in_band)
        elements = self._elements("bias", self.k.input("bias", self.spec.scores.bias), index, step)
        return [element.load(exists).to(F32) for exists, element in zip(in_band, elements, strict=False)]

    def _unmasked(self, index: int, step: StreamStep, in_band: Sequence[Condition]) -> Sequence[Condition]:
        """Of the row's scores in the band, those that a mask with a row for each query lets through."""
        if not self.spec.mask or self.spec.has_padding_mask:
            return in_band
        elements = self._elements("mask", self.k.input("mask", self.spec.mask.dtype, "nonzero takes part"), index, step)
        return [element.load_vector(1, exists).nonzero()[0] for exists, element in zip(in_band, elements, strict=False)]

    def _distances(self, index: int, step: StreamStep) -> Iterable[Value | None]:
        """For ALiBi, between the query and the key of each of the row's scores."""
        if not self.spec.scores.alibi:
            return itertools.repeat(None)
        diagonal = self._tile.sequence.diagonal
        own = self._rows[index] - diagonal if self.spec.owns_keys else self._rows[index] + diagonal
        to_first = own - step.first_row - accumulator_first_column(self.k)
        return (to_first.to(F32) - float(accumulator_column(at)) for at in itertools.count())
