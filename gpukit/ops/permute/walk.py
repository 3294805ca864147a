"""A copy between two views, reduced to the fewest axes and the widest elements."""

import math
from dataclasses import dataclass

from gpukit.layouts import Axis, Layout, merge_axes, shared_axes, vector_widths
from gpukit.targets import VECTOR_BYTES

# The source's and the destination's place in an axis's strides.
X = 0
Y = 1


@dataclass(frozen=True)
class Walk:
    element_bytes: int
    axes: tuple[Axis, ...]  # y's slowest first
    aligns: tuple[int, int]

    @classmethod
    def between(cls, x: Layout, y: Layout) -> "Walk":
        axes = [axis for axis in shared_axes(x, y) if axis.extent != 1]
        axes = merge_axes(sorted(axes, key=lambda axis: abs(axis.strides[Y]), reverse=True))
        return cls(x.dtype.size, tuple(axes) or (Axis(1, (1, 1)),), (x.align, y.align))

    @property
    def last(self) -> int:
        """y's fastest axis."""
        return len(self.axes) - 1

    @property
    def count(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def x_order(self) -> tuple[int, ...]:
        """The axes from x's fastest to its slowest. One that is broadcast has no run to keep together."""
        strides = [axis.strides[X] for axis in self.axes]
        return tuple(sorted(range(self.last, -1, -1), key=lambda a: abs(strides[a]) if strides[a] else math.inf))

    def order(self, side: int) -> tuple[int, ...]:
        """The axes from that side's fastest to its slowest."""
        return self.x_order if side == X else tuple(range(self.last, -1, -1))

    def has_vectors(self, side: int, axis: int, width: int, joined: int | None = None) -> bool:
        """Whether that side is made of aligned vectors along `axis`, or along `axis` and then `joined`."""
        if width == 1:
            return True
        own = self.axes[axis]
        rest = [other for a, other in enumerate(self.axes) if a not in (axis, joined)]
        return (
            own.strides[side] == 1
            and self.aligns[side] % (width * self.element_bytes) == 0
            and (own.extent % width == 0 if joined is None else self.axes[joined].strides[side] == own.extent)
            and all(other.strides[side] % width == 0 for other in rest)
        )

    def fast_axes(self, side: int) -> tuple[int, int]:
        """That side's fastest axis, and the other's."""
        return (self.x_order[0], self.last) if side == X else (self.last, self.x_order[0])

    def can_realign(self, side: int, width: int) -> bool:
        """Whether that side's rows can be accessed in vectors, wherever they start. `RaggedSource` has x's rule."""
        own, _ = self.fast_axes(side)
        others = [axis for number, axis in enumerate(self.axes) if number != own]
        return (
            width * self.element_bytes == VECTOR_BYTES
            and self.axes[own].strides[side] == 1
            and self.axes[own].extent >= width
            and (side == Y or all(axis.strides[X] >= width for axis in others))
        )

    def ragged(self, width: int) -> tuple[bool, bool]:
        """Whether x's rows, and y's, are not made of aligned vectors."""
        return not self.has_vectors(X, self.x_order[0], width), not self.has_vectors(Y, self.last, width)

    def can_copy_vectors(self, width: int) -> bool:
        """Whether both sides have contiguous rows, with room for a ragged head and tail."""
        rows = self.axes[self.last]
        return width * self.element_bytes == VECTOR_BYTES and rows.strides == (1, 1) and rows.extent >= 4 * width

    def can_transpose(self, width: int) -> bool:
        ragged = self.ragged(width)
        return all(self.can_realign(side, width) for side in (X, Y) if ragged[side])

    def can_widen(self, width: int) -> bool:
        return all(self.has_vectors(side, self.last, width) for side in (X, Y))

    def widest(self) -> int:
        return next(filter(self.can_widen, vector_widths(self.element_bytes)))

    def widened(self, width: int) -> "Walk":
        """The same copy, with each run of `width` neighbours as one element."""
        if width == 1:
            return self
        *outer, inner = self.axes
        axes = [Axis(axis.extent, tuple(stride // width for stride in axis.strides)) for axis in outer]
        axes = merge_axes([*axes, Axis(inner.extent // width, (1, 1))])
        return Walk(self.element_bytes * width, tuple(axes) or (Axis(1, (1, 1)),), self.aligns)
