"""Compares a run's outputs with the op's reference, a piece at a time, and checks that nothing else changed."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpukit.backends.base import Progress, no_progress
from gpukit.dtypes import UNSIGNED, Array, dtype_of
from gpukit.findings import Finding
from gpukit.harness.expected import Expected
from gpukit.harness.memory import POISON
from gpukit.harness.operands import Operands
from gpukit.ops.problem import AnyProblem, Index, Reference
from gpukit.plan import Buffer
from gpukit.sizes import ceil_div

Coverage = Literal["full", "sampled", "reduced", "none"]

PIECE_COST = 2**21  # in the units of `reference_space`: about one float64 each
FULL_COST = 2**27  # a few seconds


@dataclass(frozen=True)
class Verdict:
    coverage: Coverage
    findings: list[Finding]

    @property
    def verified(self) -> bool | None:
        return False if self.findings else None if self.coverage == "none" else True


def tolerance(reference: Reference, output: Array) -> Expected:
    """The arithmetic's error, and then one rounding to the output's type."""
    if reference.error is None:
        return Expected(reference.values)
    dtype = dtype_of(output)
    atol = np.nan_to_num(reference.error, nan=0, posinf=0) * (1 + dtype.roundoff)
    return Expected(reference.values, dtype.roundoff, atol + dtype.smallest_normal * dtype.roundoff)


class Verifier:
    """Made before the run, so that it knows what the outputs held. For many runs, it can `remember` references."""

    def __init__(
        self, problem: AnyProblem, operands: Operands, budget: int = FULL_COST, remember: bool = False
    ) -> None:
        self.problem, self.buffers, self.budget = problem, operands.buffers, budget
        self._remember, self._remembered = remember, dict[int, dict[str, Reference]]()
        self._before = {name: _Before(buffer) for name, buffer in self.buffers.items() if buffer.writable}

    def restore(self) -> None:
        """For another run: an in-place operand gets its values back, and an output its poison."""
        for before in self._before.values():
            before.restore()

    def references(self, index: Index) -> dict[str, Reference]:
        inputs = {name: buffer.array for name, buffer in self.buffers.items() if not buffer.writable}
        inputs |= {name: before.array for name, before in self._before.items() if self.buffers[name].defined}
        with np.errstate(all="ignore"):
            return self.problem.reference(inputs, index)

    def verdict(self, progress: Progress = no_progress) -> Verdict:
        grid = _Grid(*self.problem.reference_space(), self.problem.reference_in_squares)
        numbers = _sample(grid.count, max(self.budget // grid.piece_cost, 2))
        findings = [finding for name, before in self._before.items() for finding in before.strays(name)]
        for done, number in enumerate(numbers, 1):
            references = self._remembered.get(number) or self.references(grid.piece(number))
            if self._remember:
                self._remembered[number] = references
            if wrong := list(self._mismatches(references, grid.piece(number), whole=grid.count == 1)):
                findings += wrong
                break
            progress(done / len(numbers))
        return Verdict("full" if len(numbers) == grid.count else "sampled", findings)

    def _mismatches(self, references: dict[str, Reference], index: Index, whole: bool) -> Iterator[Finding]:
        for name, reference in references.items():
            got = self.buffers[name].array[index]
            expected = tolerance(reference, got)
            if reference.error is None:  # bits, so that a NaN's payload and a zero's sign count
                got, wanted = (array.view(UNSIGNED[got.itemsize].numpy) for array in (got, reference.values))
                if np.array_equal(got, wanted):
                    continue
                expected = Expected(wanted)
            part = "" if whole else f"[{', '.join(f'{piece.start}:{piece.stop}' for piece in index)}]"
            if finding := expected.mismatch(name + part, got):
                yield replace(finding, buffer=name, offset=finding.offset if whole else None)


class _Before:
    """The bytes in and around an output. Of a dense one, only its guard bands are worth keeping."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, (self.now, self.origin) = buffer, buffer.span(buffer.guard)
        self.is_whole = buffer.defined or len(self.now) > buffer.array.nbytes + 2 * buffer.guard
        self.kept = self.now.copy() if self.is_whole else self._guards()

    def _guards(self) -> Array:
        return np.concatenate([self.now[: self.buffer.guard], self.now[len(self.now) - self.buffer.guard :]])

    def _elements(self, data: Array) -> Array:
        like = self.buffer.array
        return np.ndarray(like.shape, like.dtype, data, self.origin, like.strides) if like.size else like

    @property
    def array(self) -> Array:
        return self._elements(self.kept)

    def restore(self) -> None:
        if self.is_whole:
            self.now[:] = self.kept
        else:
            guard = self.buffer.guard
            self.now[:] = POISON
            self.now[:guard], self.now[len(self.now) - guard :] = self.kept[:guard], self.kept[guard:]

    def strays(self, name: str) -> Iterator[Finding]:
        changed = (self.now if self.is_whole else self._guards()) ^ self.kept
        if self.is_whole:
            self._elements(changed)[...] = 0
        if count := int(np.count_nonzero(changed)):
            yield Finding("out-of-bounds", f"{count} bytes around {name}'s elements were overwritten", buffer=name)


class _Grid:
    """A space cut into pieces of about `PIECE_COST`, whole along its last axes, or else square in the last two."""

    def __init__(self, shape: Sequence[int], cost: int, square: bool = False) -> None:
        self.shape, self.steps = shape, list[int]()
        self.piece_cost = max(cost, 1)
        for extent in reversed(shape):
            room = PIECE_COST // self.piece_cost
            if square and len(shape) > 1 and not self.steps:
                room = max(math.isqrt(room), room // max(shape[-2], 1))
            self.steps.insert(0, max(1, min(extent, room)))
            self.piece_cost *= self.steps[0]
        self.counts = [ceil_div(extent, step) for extent, step in zip(shape, self.steps, strict=True)]
        self.count = math.prod(self.counts)

    def piece(self, number: int) -> Index:
        axes = zip(map(int, np.unravel_index(number, self.counts)), self.steps, self.shape, strict=True)
        return tuple(slice(at * step, min((at + 1) * step, extent)) for at, step, extent in axes)


def _sample(count: int, most: int) -> Sequence[int]:
    """The two ends always, since tails and the largest offsets are there."""
    if count <= most:
        return range(count)
    return [0, *sorted(random.Random(count).sample(range(1, count - 1), most - 2)), count - 1]
