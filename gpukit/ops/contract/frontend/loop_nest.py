"""A contraction as loops over strided operands, simplified and sorted for the kernels.

An output axis is a row if only the left operand moves along it, a column if only the right one does,
and else a batch axis. The contracted axes are the depth, a GEMM's K. Each group is walked by one flat index.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpukit.dtypes import BOOL, U8, DType
from gpukit.layouts import Layout, Layouts, vector_widths
from gpukit.ops.contract.frontend.contraction import SKIP, Contraction, scale_name
from gpukit.ops.contract.frontend.index import Index
from gpukit.sizes import larger

Group = tuple[str, ...]  # axes, slowest first

_FEW_CHANNELS = 4
_EMBEDDING_USES = 64  # with fewer, as in pooling, the direct kernel is best, and it unrolls only a gather


@dataclass(frozen=True)
class Gather:
    """A dimension whose index may leave the operand, or is not linear."""

    index: Index
    extent: int
    stride: int
    boundary: str

    @property
    def is_folded(self) -> bool:
        """Whether the axes' own strides take in its part of the address, so that it is only a guard."""
        return self.boundary == SKIP and not self.index.floors

    @property
    def period(self) -> int | None:
        """After how many positions the padded dimension repeats, if it does. A reflection has each end only once."""
        if self.boundary == "reflect":
            return larger(2 * (self.extent - 1), 1)
        return self.extent if self.boundary == "wrap" else None


@dataclass(frozen=True)
class StridedOperand:
    """An operand as a stride along each axis of the nest, plus any dimensions that are gathered."""

    dtype: DType
    align: int
    strides: Mapping[str, int]  # by axis, where not 0
    bounded_by: frozenset[str]  # the axes that would leave it if they passed their extents
    origin: int | None = None
    gathers: tuple[Gather, ...] = ()

    @classmethod
    def of(
        cls, layout: Layout, indices: Sequence[Index], extents: Mapping[str, int], boundary: str
    ) -> "StridedOperand":
        ranges = {axis: (0, extent - 1) for axis, extent in extents.items()}
        ones = [axis for axis, extent in extents.items() if extent == 1]
        strides = dict[str, int]()
        bounded = set[str]()
        origin = None
        gathers = []
        for whole, extent, stride in zip(indices, layout.shape, layout.strides, strict=True):
            index = whole.at({}, dropped=ones)
            simple = not index.floors and (len(index.terms) <= 1 or _is_patch_embedding(index, indices, extents))
            if whole.alone or (simple and index.extreme(ranges, False) >= 0 and index.extreme(ranges, True) < extent):
                bounded |= {*index.axes} if stride else set()
            else:
                moves_inside = boundary != SKIP and extent > 0  # an empty operand has no element to move to
                gathers.append(Gather(index, extent, stride, boundary if moves_inside else SKIP))
                if not gathers[-1].is_folded:
                    continue
            strides |= {axis: strides.get(axis, 0) + factor * stride for axis, factor in index.terms}
            origin = (origin or 0) + index.constant * stride if index.constant else origin
        moving = {axis: stride for axis, stride in strides.items() if stride}
        dtype = U8 if layout.dtype is BOOL else layout.dtype
        return cls(dtype, layout.align, moving, frozenset(bounded), origin, tuple(gathers))

    @property
    def gathered_axes(self) -> set[str]:
        return {axis for gather in self.gathers for axis in gather.index.axes}

    def uses(self, axis: str) -> bool:
        return axis in self.strides or axis in self.gathered_axes

    def element(self, steps: Mapping[str, int]) -> Hashable:
        """A key that is equal for any two positions that always read the same element."""
        own = tuple(steps.get(axis, 0) for axis in self.bounded_by)
        return own, tuple(gather.index.at(steps) for gather in self.gathers)

    def distance(self, axis: str) -> float:
        """How far apart neighbours along the axis lie."""
        strides = [gather.stride for gather in self.gathers if axis in gather.index.axes and not gather.is_folded]
        return abs(self.strides.get(axis) or next(iter(strides), 0)) or math.inf

    def widest(self, axis: str) -> int:
        """The most elements that one access along `axis` can take, from a position that is a multiple of it."""
        if self.strides.get(axis) != 1 or axis in self.gathered_axes:
            return 1
        others = [stride for other, stride in self.strides.items() if other != axis]
        others += [self.origin or 0, *(gather.stride for gather in self.gathers if not gather.is_folded)]
        fitting = (width for width in vector_widths(self.dtype.size) if self.align % (width * self.dtype.size) == 0)
        return next(width for width in fitting if all(stride % width == 0 for stride in others))


@dataclass(frozen=True)
class LoopNest:
    """`left` and `right` name the sources that have the rows and the columns: a GEMM's A and B."""

    extents: Mapping[str, int]
    operands: Mapping[str, StridedOperand]
    left: str
    right: str
    batch: Group
    rows: Group
    columns: Group
    depth: Group

    @classmethod
    def of(cls, contraction: Contraction, layouts: Layouts) -> "LoopNest":
        loops = contraction.loops
        operands = {
            name: StridedOperand.of(layout, contraction.indices_of(name), loops.extents, contraction.boundary)
            for name, layout in layouts.items()
        }

        def moves(source: str, axis: str) -> bool:
            return any(operands[name].uses(axis) for name in (source, scale_name(source)) if name in operands)

        extents = {axis: extent for axis, extent in loops.extents.items() if extent != 1}
        outputs = _slowest_first([axis for axis in loops.output if axis in extents], operands["y"])
        left, right = loops.indices
        if outputs and moves(left, outputs[-1]) and not moves(right, outputs[-1]):
            left, right = right, left  # every product commutes, and y's fastest axis should be a column
        a = operands[left]
        b = operands[right]
        depth = tuple(axis for axis in loops.contracted if axis in extents)
        if "indices" not in operands:  # they count in the spec's order
            depth = _slowest_first(depth, a if any(a.distance(axis) == 1 for axis in depth) else b)
        rows = _slowest_first([axis for axis in outputs if not moves(right, axis)], a)
        columns = tuple(axis for axis in outputs if moves(right, axis) and not moves(left, axis))
        batch = tuple(axis for axis in outputs if moves(left, axis) and moves(right, axis))
        merged = [_merged(group, extents, [*operands.values()]) for group in (batch, rows, columns, depth)]
        extents = {axis: extent for group in merged for axis, extent in group.items()}
        for name, operand in operands.items():
            strides = {axis: stride for axis, stride in operand.strides.items() if axis in extents}
            operands[name] = replace(operand, strides=strides, bounded_by=operand.bounded_by.intersection(extents))
        return cls(extents, operands, left, right, *map(tuple, merged))

    @property
    def sources(self) -> tuple[StridedOperand, StridedOperand]:
        return self.operands[self.left], self.operands[self.right]

    @property
    def outputs(self) -> Group:
        return self.batch + self.rows + self.columns

    def count(self, group: Group) -> int:
        return math.prod(self.extents[axis] for axis in group)

    @property
    def products(self) -> int:
        """How many there are in all the sums together."""
        return self.count(self.outputs + self.depth)

    def block_scale(self, source: str) -> StridedOperand | None:
        """The source's scale, if it changes along the depth, and so cannot wait for the epilogue."""
        scale = self.operands.get(scale_name(source))
        return scale if scale and any(map(scale.uses, self.depth)) else None

    @property
    def has_block_scales(self) -> bool:
        return bool(self.block_scale(self.left) or self.block_scale(self.right))

    @property
    def has_few_channels(self) -> bool:
        """Whether the left source is gathered, in runs of only a few terms."""
        is_gathered = bool(self.operands[self.left].gathers) and len(self.depth) > 1
        return is_gathered and self.extents[self.depth[-1]] <= _FEW_CHANNELS

    def as_matrices(self, keeps_rows: bool = False) -> "LoopNest":
        """The nest with only one column axis, and one row axis unless it `keeps_rows`. The others join the batch."""
        outer_rows = () if keeps_rows else self.rows[:-1]
        batch = self.batch + outer_rows + self.columns[:-1]
        return replace(self, batch=batch, rows=self.rows[len(outer_rows) :], columns=self.columns[-1:])

    def sides(self, name: str) -> tuple[Group, Group]:
        """The two groups that make a source, or the result, a matrix."""
        return {self.left: (self.rows, self.depth), self.right: (self.columns, self.depth)}.get(
            name, (self.rows, self.columns)
        )

    def matrix(self, name: str) -> tuple[Group, Layout] | None:
        """An operand as a stack of matrices, with its fastest axis last. Each side goes by its group's fastest axis.

        None unless each side is one run of equally spaced elements.
        """
        operand = self.operands[name]
        sides = self.sides(name)
        is_run = (len(_merged(side, self.extents, [operand])) == 1 and operand.uses(side[-1]) for side in sides)
        if operand.gathers or operand.origin or not all(is_run):
            return None
        extents = {**self.extents, **{side[-1]: self.count(side) for side in sides}}
        axes = (*filter(operand.uses, self.batch), *_slowest_first([side[-1] for side in sides], operand))
        shape, strides = (tuple(values[axis] for axis in axes) for values in (extents, operand.strides))
        return axes, Layout(operand.dtype, shape, strides, operand.align)

    def reach(self) -> int:
        """The largest number that a kernel's indices must hold."""
        return larger(self.count(self.outputs), self.reach_of_a_sum())

    def reach_of_a_sum(self) -> int:
        """The same, for the indices within one result's sum. A split depth's last parts may overshoot."""
        most = 2 * self.count(self.depth)
        for operand in self.operands.values():
            for gather in operand.gathers:
                length = gather.extent if (period := gather.period) is None else larger(gather.extent, period)
                most = larger(most, larger(length, 2 * gather.index.magnitude(self.extents)))
        return most


def _is_patch_embedding(index: Index, indices: Sequence[Index], extents: Mapping[str, int]) -> bool:
    """Whether the index cuts its dimension into windows that do not overlap, and each is used many times.

    Such an operand is a matrix with several axes to a side, and not a gather. So a window's row can be one run.
    """
    if len(index.terms) != 2:
        return False
    (tap, step), (_, stride) = sorted(index.terms, key=lambda term: term[1])
    own = {axis for each in indices for axis in each.axes}
    uses = math.prod(extent for axis, extent in extents.items() if axis not in own)
    return step == 1 and extents[tap] <= stride and uses >= _EMBEDDING_USES


def _slowest_first(axes: Sequence[str], operand: StridedOperand) -> Group:
    return tuple(sorted(axes, key=operand.distance, reverse=True))


def _merged(group: Group, extents: Mapping[str, int], operands: Sequence[StridedOperand]) -> dict[str, int]:
    """Neighbours that are contiguous in every operand become one axis, with the faster one's name."""
    gathered = set().union(*(operand.gathered_axes for operand in operands))
    merged = dict[str, int]()

    def joins(slower: str, axis: str) -> bool:
        contiguous = (own.strides.get(slower, 0) == own.strides.get(axis, 0) * extents[axis] for own in operands)
        return not {slower, axis} & gathered and all(contiguous)

    for slower, axis in zip((None, *group), group, strict=False):
        merged[axis] = merged.pop(slower) * extents[axis] if slower and joins(slower, axis) else extents[axis]
    return merged
