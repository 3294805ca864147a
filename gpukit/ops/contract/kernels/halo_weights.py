"""The weights that a warp of the halo kernel keeps in registers, as B operands."""

import math
import operator
from collections.abc import Sequence

from gpukit.dtypes import I64, U32
from gpukit.ops.contract.kernels.base import ContractionKernel
from gpukit.ops.contract.kernels.halo_spec import VECTOR, HaloSpec
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, minimum, select
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import shuffle
from gpukit.tiles.indexing import divided
from gpukit.tiles.reduce import fold
from gpukit.tiles.reg import MMA_N, QUAD


class WarpFilters:
    """A part is the 8 filters of one instruction. They are dealt out so that a lane ends with neighbouring results,
    and can store them as a vector with no help from shared memory."""

    def __init__(self, kernel: ContractionKernel, halo: HaloSpec, first: Value) -> None:
        self.kernel = kernel
        self.filter = halo.filter
        self.bundles = halo.filter.bundles(halo.tile.own_filters)
        self._parts = halo.tile.own_filters // MMA_N
        self._run = halo.tile.own_filters // QUAD
        self._member = member = kernel.k.lane % QUAD
        self.first_result = first + (member * self._run if self.bundles == 1 else member % 2 * MMA_N + member // 2 * 4)
        self._words: dict[tuple[int, int, int], Value] = {}  # by part, row of the filter, and vector
        for part in range(self._parts):
            self._words |= self._load_part(part, first + self._filter_of(part, kernel.k.lane // QUAD))

    def _filter_of(self, part: int, column: Value) -> Value:
        if self.bundles == 1:
            return column // 2 * self._run + column % 2 + 2 * part
        return (column ^ 2 * part) + MMA_N * part

    def neighbours(self, sums: Sequence[Value]) -> Sequence[Value]:
        """A pixel's results from `first_result` on. Of two bundles, the even lanes take one and the odd the other."""
        if self.bundles == 1:
            return sums
        is_odd = self._member % 2 == 1
        pairs = list(zip(sums[:2], sums[2:], strict=True))
        kept = [select(is_odd, second, first) for first, second in pairs]
        return kept + [shuffle(select(is_odd, first, second), "bfly", 1) for first, second in pairs]

    def were_finite(self, sums: Sequence[Value]) -> Value:
        """Whether all that was read for a pixel is finite. If not, no sum of that bundle is, so one stands for all."""
        return fold(operator.and_, [abs(value) < math.inf for value in sums[:: len(sums) // self.bundles]])

    def parts_of(self, bundle: int) -> range:
        return range(bundle, self._parts, self.bundles)

    def fragment(self, part: int, row: int, vectors: range) -> Vector:
        words = tuple(self._words[part, row, vector] for vector in vectors)
        return Vector(self.kernel.spec.right.dtype, 2 * len(words), words)

    def _load_part(self, part: int, filter: Value) -> dict[tuple[int, int, int], Value]:
        """Of each vector along K, a lane holds two elements of one filter."""
        kernel = self.kernel
        own = self.filter
        row_stride, _, _, filter_stride = own.strides
        start = kernel.pointer(kernel.spec.right)
        start += minimum(filter, kernel.extent("k") - 1).to(I64) * filter_stride  # one past the end is never stored
        words = {}
        for vector in range(own.row_vectors):
            (low, has_low), (high, has_high) = (self._weight(start, filter, vector, half) for half in range(2))
            mask = (has_low.to(U32) | has_high.to(U32) << 16) * 0xFFFF
            for row in range(own.down.taps):
                first = (low + row * row_stride).load_vector(1)
                is_alone = own.is_grouped and own.group_channels == 1  # both elements would be the same weight
                second = first if is_alone else (high + row * row_stride).load_vector(1)
                (word,) = Vector.gather([(first, 0), (second, 0)]).words
                words[part, row, vector] = word & mask if own.adds_zeros else word
        return words

    def _weight(self, start: Pointer, filter: Value, vector: int, half: int) -> tuple[Pointer, Value]:
        """Where this lane's element is in the filter's first row, and whether it is a weight or an added zero."""
        own = self.filter
        _, tap_stride, channel_stride, _ = own.strides
        element = self._member * 2 + half
        if own.is_flat:
            along = element + (vector * VECTOR - own.lead)
            is_weight = along.to(U32) < own.across.taps * own.group_channels
            tap, channel = divided(select(is_weight, along, 0), own.group_channels)
            return start + tap.to(I64) * tap_stride + channel.to(I64) * channel_stride, is_weight
        fixed_tap, first = divmod(vector * VECTOR, own.bundle_channels)
        group, channel = divided(element, min(own.group_channels, VECTOR))
        is_weight = group == divided(filter, own.group_filters)[0] % own.bundle_groups
        return start + channel.to(I64) * channel_stride + (fixed_tap * tap_stride + first * channel_stride), is_weight
