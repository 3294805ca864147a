"""A second run of the same plan, on made-up inputs for which every element can be checked, and sharply.

A large problem's inputs are copies of a few random slices, in a random order. Equal slices give equal results, so
the reference of those few gives the whole result. Where that is not enough, most slices of an input may be zeros.
Such inputs draw less power than random ones, and are never timed.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpukit.dtypes import Array
from gpukit.layouts import Layouts
from gpukit.ops.problem import AnyProblem, Arrays
from gpukit.ops.reference import FreeAxis
from gpukit.pieces import Box, Pieces, in_parallel
from gpukit.runtime.memory import allocate
from gpukit.sizes import ceil_div
from gpukit.verify.comparison import Tolerance
from gpukit.verify.made_up import Operands
from gpukit.verify.verifier import FULL_COST, MOST_KEPT_RESULTS, Verdict, Verifier, is_affordable, operand_elements

_FEW_RESULTS = 2**22  # distinct ones, to aim for
_RESULTS_AT_ONCE = 2**16
_LONGEST_SPACING = 64  # between the slices that are not zeros, so that each warpgroup's tile has one


class _Repeat:
    """A free axis, along which only the first `distinct` slices differ."""

    def __init__(self, axis: FreeAxis, layouts: Layouts) -> None:
        has_axis = [name for name in axis if name in layouts and layouts[name].rank >= -axis[name]]
        self.dims = {name: axis[name] % layouts[name].rank for name in has_axis if layouts[name].shape[axis[name]] > 1}
        self.extent = min((layouts[name].shape[dim] for name, dim in self.dims.items()), default=1)
        self.distinct = self.extent

    def draw_sources(self, rng: "np.random.Generator") -> Array:
        """Which of the first slices each slice is a copy of. Each run of `distinct` has them all."""
        runs = np.tile(np.arange(self.distinct), (ceil_div(self.extent, self.distinct), 1))
        runs[1:] = rng.permuted(runs[1:], axis=1)
        return runs.ravel()[: self.extent]


def _spread(sources: Array, extent: int) -> Array:
    """For an operand that has several positions to each slice, as Q has several heads to a head of K."""
    each = extent // len(sources)
    return np.ravel(sources[:, None] * each + np.arange(each))


class _Savings(NamedTuple):
    repeats: list[_Repeat]
    spacing: int = 1  # along the sparse axis, one slice in so many is not zeros


def _savings(problem: AnyProblem, layouts: Layouts) -> _Savings | None:
    """As many distinct slices as the reference can afford. None if even two along each axis are too many."""
    if is_affordable(problem):
        return _Savings([])
    space = problem.reference_space()
    main = next(name for name, operand in problem.operands().items() if operand.role != "input")
    repeats = [_Repeat(axis, layouts) for axis in problem.free_axes()]

    def cost() -> float:
        return math.prod(space.shape) * space.cost * math.prod(each.distinct / each.extent for each in repeats)

    def results() -> float:
        return layouts[main].count * math.prod(each.distinct / each.extent for each in repeats if main in each.dims)

    while cost() > FULL_COST or results() > _FEW_RESULTS:
        widest = max(repeats, key=lambda each: each.distinct, default=None)
        if widest is None or widest.distinct <= 2:
            break
        widest.distinct = ceil_div(widest.distinct, 2)
    repeats = [each for each in repeats if each.distinct < each.extent]
    spacing = 1
    while problem.sparse_axis() and cost() / spacing > FULL_COST and spacing < _LONGEST_SPACING:
        spacing *= 2
    if cost() / spacing > max(8 * FULL_COST, 4 * operand_elements(problem)) or (
        repeats and results() > MOST_KEPT_RESULTS
    ):
        return None
    return _Savings(repeats, spacing)


class Probe(Verifier):
    """Made-up operands, and the verifier of every element of their results."""

    @classmethod
    def of(cls, problem: AnyProblem, layouts: Layouts, given: Arrays, seed: int) -> "Probe | None":
        """None where there are no such inputs. Of what is `given`, a mask, lengths or an addend are kept."""
        savings = _savings(problem, layouts)
        if savings is None or any(layout.may_repeat for layout in layouts.values()):
            return None
        kept = {name: allocate(layouts[name]) for name in given if name in problem.side_inputs}
        for name, array in kept.items():
            array[...] = given[name]
        operands = Operands.of(problem, kept, seed, layouts, problem.probe_offsets())
        rng = np.random.default_rng(seed)
        if savings.spacing > 1:
            _thin_out(operands, problem.sparse_axis(), savings.spacing, rng)
        output_sources: dict[str, dict[int, Array]] = {}
        for repeat in savings.repeats:
            sources = repeat.draw_sources(rng)
            for name, dim in repeat.dims.items():
                buffer = operands.buffers[name]
                own = _spread(sources, buffer.array.shape[dim])
                if buffer.writable:
                    output_sources.setdefault(name, {})[dim] = own
                else:
                    _copy_slices(buffer.array, dim, own)
        return cls(problem, operands, output_sources)

    def __init__(self, problem: AnyProblem, operands: Operands, sources: Mapping[str, Mapping[int, Array]]) -> None:
        """`sources` has, for each axis of each output that repeats, the position that each position is a copy of."""
        super().__init__(problem, operands, remember=not sources)
        self.is_full = True
        self._sources = sources
        self._distinct = dict[str, Tolerance]()
        if sources:
            space = problem.reference_space()
            main = next(iter(operands.outputs.values()))
            shape = list(space.shape)
            for at, own in sources[self._main].items():
                shape[at] = shape[at] * (int(own.max()) + 1) // len(own)
            size = _RESULTS_AT_ONCE // math.prod(main.shape[len(shape) :])
            self._distinct = self._joined(super().tolerances, Pieces(shape, size, space.square, space.least))

    def boxes(self) -> list[Box]:
        return list(self.pieces(cost=1 if self._sources else None))

    def tolerances(self, box: Box) -> dict[str, Tolerance]:
        if not self._sources:
            return super().tolerances(box)

        def copies(name: str, array: Array) -> Array:
            sources = self._sources.get(name, {})
            own = self.problem.output_box(name, box)
            array = array[tuple(slice(None) if at in sources else part for at, part in enumerate(own))]
            for at in sorted(sources, key=lambda at: (own[at].stop - own[at].start) / array.shape[at]):
                array = array.take(sources[at][own[at]], at)
            return array

        return {name: tolerance.map(partial(copies, name)) for name, tolerance in self._distinct.items()}

    def whole(self) -> dict[str, Tolerance]:
        """What every element of each output must hold."""
        return self._joined(self.tolerances, self.pieces(cost=1 if self._sources else None))

    def _joined(self, tolerances: Callable[[Box], dict[str, Tolerance]], pieces: Pieces) -> dict[str, Tolerance]:
        whole: dict[str, Tolerance] = {}
        everything = tuple(slice(0, extent) for extent in pieces.shape)
        for box, parts in zip(pieces, in_parallel(tolerances, pieces), strict=True):
            for name, part in parts.items():
                shape = [axis.stop for axis in self.problem.output_box(name, everything)]
                whole[name] = part.placed(whole.get(name), shape, self.problem.output_box(name, box))
        return whole


def with_probe(verdict: Verdict, probed: Verdict) -> Verdict:
    """The verdict on the first run, with what the probe adds to it."""
    findings = [replace(each, message=f"on other, made-up inputs, {each.message}") for each in probed.findings]
    return replace(verdict, findings=verdict.findings + findings, probed=True)


def _thin_out(operands: Operands, axis: FreeAxis, spacing: int, rng: "np.random.Generator") -> None:
    """Zeroes all but one slice in each run of `spacing`. Which one is left differs from run to run."""
    arrays = [np.moveaxis(operands.buffers[name].array, axis[name], 0) for name in axis if name in operands.buffers]
    extent = len(arrays[0])
    starts = np.arange(0, extent, spacing)
    zeroed = np.setdiff1d(np.arange(extent), rng.integers(starts, np.minimum(starts + spacing, extent)))
    for array in arrays:
        array[zeroed] = 0


def _copy_slices(array: Array, dim: int, sources: Array) -> None:
    distinct = array[(slice(None),) * dim + (slice(sources.max() + 1),)].copy()
    array[...] = distinct.take(sources, dim)
