"""What both fused kernels do first in a step: the products S and dP, and their way to P and dS."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpukit.dtypes import F32
from gpukit.ops.attention.kernels.score_mod import ScoreMod
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile, StreamStep
from gpukit.ops.attention_backward.kernels.row_terms import padded_row, row_term
from gpukit.ops.attention_backward.kernels.spec import TERMS
from gpukit.ops.attention_backward.kernels.thread_scores import ThreadScores
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.tensor_cores import wgmma_wait
from gpukit.ptx.values import Value, exp2, fma
from gpukit.tiles.exponential import LOG2_E
from gpukit.tiles.mma import mma
from gpukit.tiles.reg import MMA_M, MMA_N, RegTile, accumulator_first_column
from gpukit.tiles.smem import SmemTile

PerScore = Sequence[Iterable[Value | None]]  # for each of a thread's rows
Owned = Sequence[SmemTile | RegTile]  # the left operands of S, and of dP
StepTerms = Mapping[str, Pointer]  # where shared memory has each row term of a step's queries


class StepPart(NamedTuple):
    """A step, or half of one. P and dS are left operands, and each is there if the pass needs it."""

    first: int  # of the step's rows
    is_last: bool
    streamed: Sequence[SmemTile]  # its own rows
    p: RegTile | None
    ds: RegTile | None


class TileGradients:
    """One warp's part."""

    def __init__(self, tile: OwnedTile, warp: Value) -> None:
        self.k = k = tile.k
        self.spec = spec = tile.spec
        self._tile = tile
        self._scores = ThreadScores(tile, warp)
        self._score_mod = ScoreMod(k, spec.scores, spec.dtype)
        self._own_terms = {} if spec.owns_keys else {name: self._load_own_terms(name) for name in TERMS}

    def _load_own_terms(self, name: str) -> list[Value]:
        tile = self._tile
        places = [padded_row(self.k, self.spec, tile.sequence, tile.head, row) for row in self._scores.rows]
        terms = row_term(self.k, name, self.spec.dtype)
        return [(terms + place).load(exists) for place, exists in zip(places, self._scores.row_is_seen, strict=True)]

    def of_step(
        self, step: StreamStep, owned: Owned, streamed: Sequence[SmemTile], terms: StepTerms
    ) -> Iterator[StepPart]:
        """Makes each part in turn. The tiles are the operands of S, and then of dP."""
        spec = self.spec
        for first in range(0, spec.step, spec.part):
            own_step = step._replace(first_row=step.first_row + first)
            own_rows = [tile.slice_rows(first, spec.part) for tile in streamed]
            p, ds = self._of_part(own_step, owned, own_rows, {name: at + first for name, at in terms.items()})
            rounded_ds = self._as_operand(ds) if spec.needs_ds else None
            rounded_p = self._as_operand(p) if "dv" in spec.gradients else None
            yield StepPart(first, first + spec.part == spec.step, own_rows, rounded_p, rounded_ds)

    def _of_part(
        self, step: StreamStep, owned: Owned, streamed: Sequence[SmemTile], terms: StepTerms
    ) -> tuple[RegTile, RegTile]:
        k = self.k
        spec = self.spec
        s, dp = (RegTile.undefined(k, (MMA_M, spec.part)) for _ in range(2))
        biases = self._scores.load_biases(step)
        hide = self._scores.prepare_hiding(step)

        def start_dp() -> None:
            k.phase("dP = dO V^T")
            mma(dp, owned[1], streamed[1].slice_columns(0, owned[1].shape[1]).T, accumulate=False)

        k.phase("S = Q K^T")
        mma(s, owned[0], streamed[0].slice_columns(0, owned[0].shape[1]).T, accumulate=False)
        # On wgmma the exponentials overlap dP, unless the bias has its registers.
        overlaps = spec.needs_ds and spec.on_wgmma and not spec.scores.bias
        if overlaps:
            start_dp()
        self._wait(pending=int(overlaps))
        derivatives = self._weigh(s, biases, step, terms)
        hide(s)
        if spec.needs_ds:
            if not overlaps:
                start_dp()
            self._wait(pending=0)
            self._differentiate(dp, s, derivatives, step, terms)
        return s, dp

    def _wait(self, pending: int) -> None:
        if self.spec.on_wgmma:
            wgmma_wait(self.k, pending)

    def _as_operand(self, tile: RegTile) -> RegTile:
        operand = RegTile.operand_a(self.k, self.spec.dtype, tile.shape)
        operand.set(tile.to(self.spec.dtype))
        return operand

    def _terms(self, name: str, of_step: StepTerms, columns: int) -> list[Iterable[Value]]:
        """The term of each score's query, for each of the thread's rows."""
        if not self.spec.owns_keys:
            return [itertools.repeat(term) for term in self._own_terms[name]]
        first = of_step[name] + accumulator_first_column(self.k)
        terms = [term for at in range(0, columns, MMA_N) for term in (first + at).load_vector(2).to(F32)]
        return [terms for _ in self._scores.rows]

    def _weigh(self, scores: RegTile, biases: PerScore, step: StreamStep, terms: StepTerms) -> PerScore:
        """Turns the products into P, in place. Returns the derivatives of any cap."""
        self.k.phase("P = exp(S - lse)")
        slope = self._score_mod.slope(self._tile.sequence.batch, step.head)
        lses = self._terms("row_lse", terms, scores.shape[1])
        derivatives = []
        for index, row in enumerate(scores.variables):
            distances = itertools.repeat(None) if slope is None else self._scores.distances(index, step)
            products = [score.snapshot() for score in row]
            for score, product, bias, distance, lse in zip(
                row, products, biases[index], distances, lses[index], strict=False
            ):
                score.set(self._weight(product, None if bias is None else bias.to(F32), slope, distance, lse))
            derivatives.append([self._score_mod.cap_derivative(product) for product in products])
        return derivatives

    def _weight(
        self, product: Value, bias: Value | None, slope: Value | None, distance: Value | None, lse: Value
    ) -> Value:
        score = self._score_mod(product, bias, slope, distance)
        if self.spec.lse_in_base_2:
            return exp2(fma(score, self._score_mod.softmax_scale * LOG2_E, -lse))
        return exp2((score - lse) * LOG2_E)

    def _differentiate(
        self, dp: RegTile, weights: RegTile, derivatives: PerScore, step: StreamStep, terms: StepTerms
    ) -> None:
        """Turns dP into dS, in place. On the way, it adds to the bias's gradient if that is wanted."""
        k = self.k
        k.phase("dS = P * (dP - D)")
        for index, deltas in enumerate(self._terms("row_delta", terms, dp.shape[1])):
            dbias: Iterable[Pointer | None] = itertools.repeat(None)
            if "dbias" in self.spec.gradients:
                dbias = self._scores.elements("dbias", k.output("dbias", F32, "its sums"), index, step)
            inputs = zip(weights.rows[index], deltas, derivatives[index], dbias, strict=False)
            for element, (weight, delta, derivative, total) in zip(dp.variables[index], inputs, strict=True):
                gradient = weight * (element - delta)
                if total:
                    total.atomic_add(gradient)  # the sums are padded, since ptxas makes a branch of each guard
                element.set(gradient if derivative is None else gradient * derivative)
