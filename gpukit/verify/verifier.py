"""Compares a run's outputs with the op's reference, a piece at a time, and checks that nothing else changed."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from gpukit.backends.base import Progress, no_progress
from gpukit.dtypes import Array, dtype_of
from gpukit.findings import Finding
from gpukit.layouts import address_of
from gpukit.ops.problem import AnyProblem
from gpukit.ops.reference import Checksums, segment_sums
from gpukit.pieces import Box, Pieces, in_parallel, view
from gpukit.verify.comparison import Comparison, Tolerance, compare
from gpukit.verify.made_up import Operands
from gpukit.verify.snapshot import Snapshot

Coverage = Literal["full", "sampled", "reduced", "none"]

PIECE_COST = 2**21  # in the units of `ReferenceSpace.cost`
FULL_COST = 2**27  # a few seconds
_MOST_PIECE_RESULTS = 2**17  # so that a piece's temporaries stay in the cache
MOST_KEPT_RESULTS = 2**25  # whose references may stay in memory
_LEAST_SHARP_SHARE = 0.1
_SUSPECTS = 4  # segments that are compared in full, of those that are farthest from their checksums


@dataclass(frozen=True)
class Verdict:
    coverage: Coverage
    findings: list[Finding]
    weak: bool = False  # whether these inputs could hide an error of 2%, or a lost tile
    checksummed: bool = False  # whether checksums covered what the sample left out
    probed: bool = False  # whether every element was also checked on other inputs

    @property
    def verified(self) -> bool | None:
        return False if self.findings else None if self.coverage == "none" else True


def operand_elements(problem: AnyProblem) -> int:
    return sum(layout.count for layout in problem.layouts().values())


def is_affordable(problem: AnyProblem, budget: int = FULL_COST) -> bool:
    """Whether to check every element. A reference that costs about as much as making the operands always is."""
    space = problem.reference_space()
    return math.prod(space.shape) * space.cost <= max(budget, 1.25 * operand_elements(problem))


class Verifier:
    """Made before the run, so that it knows what the outputs held. For many runs, it can `remember` references."""

    def __init__(
        self, problem: AnyProblem, operands: Operands, budget: int = FULL_COST, remember: bool = False
    ) -> None:
        self.problem = problem
        self.operands = operands
        self.budget = budget
        self.buffers = operands.buffers
        self._before = {name: Snapshot(buffer) for name, buffer in self.buffers.items() if buffer.writable}
        self.inputs = self._inputs()
        self._main = next(iter(self._before))
        self.is_full = is_affordable(problem, budget)
        self._remember = remember
        self._remembered: dict[str, dict[str, Tolerance]] = {}

    def restore(self) -> None:
        """For another run: an in-place operand gets its values back, and an output its poison."""
        for before in self._before.values():
            before.restore()

    def _inputs(self) -> dict[str, Array]:
        """As they are before the run. An addend may be the output too, and is then copied."""
        inputs = {name: before.array for name, before in self._before.items() if self.buffers[name].defined}
        outputs = self.operands.outputs.values()
        for name, buffer in self.buffers.items():
            if not buffer.writable:
                is_overwritten = any(address_of(buffer.array) == address_of(output) for output in outputs)
                inputs[name] = buffer.array.copy() if is_overwritten else buffer.array
        return inputs

    def tolerances(self, box: Box) -> dict[str, Tolerance]:
        """What each output must hold in this box of the reference space."""
        if (known := self._remembered.get(repr(box))) is not None:
            return known
        with np.errstate(all="ignore"):
            tolerances = {
                name: Tolerance.of(reference, dtype_of(self.buffers[name].array), self.operands.is_random)
                for name, reference in self.problem.reference(self.inputs, box).items()
            }
        is_too_large = self.is_full and self.buffers[self._main].array.size > MOST_KEPT_RESULTS
        if self._remember and not is_too_large:
            self._remembered[repr(box)] = tolerances
        return tolerances

    def pieces(self, cost: int | None = None) -> Pieces:
        """`cost` replaces the reference's own cost for each position."""
        space = self.problem.reference_space()
        results_per_position = math.prod(self.buffers[self._main].array.shape[len(space.shape) :])
        size = min(PIECE_COST // max(cost or space.cost, 1), _MOST_PIECE_RESULTS // max(results_per_position, 1))
        return Pieces(space.shape, size, space.square, space.least)

    def boxes(self) -> list[Box]:
        """Those that are compared in any run: all of them, or a sample that moves with the seed."""
        pieces = self.pieces()
        if self.is_full:
            return list(pieces)
        piece_cost = math.prod(pieces.steps) * self.problem.reference_space().cost
        numbers = _sample(pieces.count, max(self.budget // piece_cost, 2), self.operands.seed)
        return [pieces.box(number) for number in numbers]

    @cached_property
    def _checksums(self) -> Checksums | None:
        with np.errstate(all="ignore"):
            return self.problem.checksums(self.inputs, np.random.default_rng(self.operands.seed))

    def _suspects(self, checksums: Checksums) -> list[Box]:
        """A checksum only says where to look. The reference decides, so a checksum needs no tolerance."""
        got = segment_sums(self.buffers[self._main].array, checksums.axis, checksums.weights, checksums.segment)
        with np.errstate(all="ignore"):
            difference = got - checksums.expected
        if difference.dtype.kind == "i":
            difference = difference.astype(np.int32).astype(np.float64)  # integer sums wrap
        distance = np.where(np.isfinite(checksums.expected), np.abs(difference), 0).ravel()
        farthest = np.argpartition(distance, -min(_SUSPECTS, distance.size))[-_SUSPECTS:]  # NaN sorts last
        return [self._segment(checksums, np.unravel_index(at, got.shape)) for at in farthest]

    def _segment(self, checksums: Checksums, position: Sequence[np.intp]) -> Box:
        box = [slice(int(at), int(at) + 1) for at in position]
        start = box[checksums.axis].start * checksums.segment
        box[checksums.axis] = slice(start, min(start + checksums.segment, len(checksums.weights)))
        return tuple(box[: len(self.problem.reference_space().shape)])

    def verdict(self, progress: Progress = no_progress) -> Verdict:
        findings = [finding for name, before in self._before.items() for finding in before.strays(name)]
        boxes = self.boxes()
        is_full = self.is_full or len(boxes) == self.pieces().count
        checksums = None if is_full else self._checksums
        if checksums:
            boxes += self._suspects(checksums)
        comparisons = []
        for done, own in enumerate(in_parallel(self._compare, boxes), 1):
            comparisons.append(own[self._main])
            if wrong := [comparison.finding for comparison in own.values() if comparison.finding]:
                findings += wrong
                break
            progress(done / len(boxes))
        weak = not findings and _is_weak(comparisons, self.operands.is_random)
        return Verdict("full" if is_full else "sampled", findings, weak, checksummed=checksums is not None)

    def _compare(self, box: Box) -> dict[str, Comparison]:
        comparisons = {}
        for name, tolerance in self.tolerances(box).items():
            output = self.buffers[name].array
            own = self.problem.output_box(name, box)
            got = view(output, own)
            is_whole = got.shape == output.shape
            part = "" if is_whole else f"[{', '.join(f'{piece.start}:{piece.stop}' for piece in own)}]"
            comparison = compare(name + part, got, tolerance)
            if finding := comparison.finding:
                finding = replace(finding, buffer=name, offset=finding.offset if is_whole else None)
            comparisons[name] = replace(comparison, finding=finding)
        return comparisons


def _is_weak(comparisons: Sequence[Comparison], is_random: bool) -> bool:
    if any(comparison.needed_worst_case for comparison in comparisons):
        return True
    nonzero = sum(comparison.nonzero for comparison in comparisons)
    sharp = sum(comparison.sharp for comparison in comparisons)
    if not nonzero:  # where random inputs give only zeros, any would
        return bool(comparisons) and not is_random
    return sharp < _LEAST_SHARP_SHARE * nonzero


def _sample(count: int, most: int, seed: int) -> Sequence[int]:
    """The two ends always, since tails and the largest offsets are there."""
    if count <= most:
        return range(count)
    return [0, *sorted(random.Random(seed).sample(range(1, count - 1), most - 2)), count - 1]
