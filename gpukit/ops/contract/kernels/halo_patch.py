"""The halo kernel's patch of the image: its copy into shared memory, and the fragments that are read from it."""

from dataclasses import dataclass

from gpukit.dtypes import I32, I64, U32
from gpukit.ops.contract.kernels.base import ContractionKernel
from gpukit.ops.contract.kernels.halo_spec import BANDS, VECTOR, WARP_WIDTH, HaloSpec
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, select
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import ldmatrix
from gpukit.sizes import ceil_div
from gpukit.tiles.cp_async import DeferredStore
from gpukit.tiles.indexing import clamp_to_tile, divided, scaled
from gpukit.tiles.reg import QUAD


@dataclass(frozen=True)
class Corner:
    """A tile's first result."""

    image: Value
    row: Value
    column: Value

    @classmethod
    def of(cls, kernel: ContractionKernel, halo: HaloSpec, number: Value) -> "Corner":
        at = kernel.locate(("n", "p", "q"), number, {"p": halo.tile.height, "q": halo.tile.width})
        return cls(at["n"], at["p"], at["q"])


class Patch:
    """The stages of the patch. A plane holds its pixels sorted by their remainder under the stride, so that the pixels
    which one tap reads for neighbouring results lie side by side."""

    def __init__(self, kernel: ContractionKernel, halo: HaloSpec, first_filter: Value, own: tuple[Value, Value]):
        """`own` has this warp's first column and first filter, within the tile."""
        self.kernel = kernel
        self.halo = halo
        self.filter = halo.filter
        self._stage_elements = halo.patch_height * halo.row_elements
        self._memory = kernel.k.shared("patch", kernel.spec.left.dtype, halo.tile.stages * self._stage_elements)
        self._first_channel = self._channel_of(first_filter)
        self._column, own_filter = own
        self._plane = self._channel_of(own_filter) // VECTOR

    def _channel_of(self, filter: Value) -> Value:
        """The first channel of its bundle."""
        own = self.filter
        return divided(filter, own.bundle_filters)[0] * own.bundle_channels if own.is_grouped else filter * 0

    @property
    def _remainder_pitch(self) -> int:
        return ceil_div(self.halo.plane_vectors, self.filter.across.stride)

    def load(self, number: Value, stage: Value | int) -> DeferredStore:
        """Starts copying the patch of this tile. A thread keeps its place in a row, and goes down the rows."""
        kernel = self.kernel
        k = kernel.k
        halo = self.halo
        row_vectors = halo.planes * halo.plane_vectors
        lanes = min(row_vectors, k.threads)
        rows_at_once = k.threads // lanes
        row, lane = divided(k.thread, lanes)
        corner = Corner.of(kernel, halo, number)
        for first in range(0, row_vectors, lanes):
            with k.when((number < kernel.parameter("tiles")) & (row < rows_at_once) & (lane < row_vectors - first)):
                self._load_column(corner, self._memory + stage * self._stage_elements, row, rows_at_once, lane + first)
        return lambda: None

    def _load_column(self, corner: Corner, stage: Pointer, row: Value, rows_at_once: int, vector: Value) -> None:
        kernel = self.kernel
        halo = self.halo
        down = self.filter.down
        slot, offset, count = (self._flat_vector if self.filter.is_flat else self._pixel_vector)(corner, vector)
        top = corner.row * down.stride - down.padding + row
        row_stride = kernel.parameter("row_stride", "of x, in elements", I64)
        source = kernel.pointer(kernel.spec.left) + offset + scaled(top, row_stride)
        source += scaled(corner.image, kernel.parameter("image_stride", "of x, in elements", I64))
        target = stage + row * halo.row_elements + slot * VECTOR
        height = select(count > 0, kernel.parameter("height"), 0).to(U32)
        for below in range(0, halo.patch_height, rows_at_once):
            exists = (top + below).to(U32) < height  # as unsigned, a row above the image is too large
            in_patch = row < halo.patch_height - below if below + rows_at_once > halo.patch_height else None
            here = target + below * halo.row_elements
            if halo.has_tail:
                here.copy_async_partly(source, VECTOR, select(exists, clamp_to_tile(count, VECTOR), 0), in_patch)
            else:
                here.copy_async(source, VECTOR, ~exists, in_patch)
            source += scaled(rows_at_once, row_stride)

    def _pixel_vector(self, corner: Corner, vector: Value) -> tuple[Value, Value, Value]:
        """A vector's place in a row of the patch and in one of x, and how many elements x has from there on."""
        kernel = self.kernel
        across = self.filter.across
        pixel, plane = divided(vector, self.halo.planes)
        quotient, remainder = divided(pixel, across.stride)
        slot = plane * self.halo.plane_pitch + remainder * self._remainder_pitch + quotient
        column = corner.column * across.stride - across.padding + pixel
        channel = self._first_channel + plane * VECTOR
        offset = column.to(I64) * kernel.parameter("pixel_stride", "of x, in elements", I64) + channel.to(I64)
        is_inside = column.to(U32) < kernel.parameter("width").to(U32)
        return slot, offset, select(is_inside, kernel.parameter("channels") - channel, 0)

    def _flat_vector(self, corner: Corner, vector: Value) -> tuple[Value, Value, Value]:
        own = self.filter
        first_pixel = corner.column * own.across.stride - own.across.padding
        element = first_pixel * own.group_channels - own.misalignment + vector * VECTOR
        length = self.kernel.parameter("width") * own.group_channels
        return vector, element.to(I64), select(element >= 0, length - element, 0)

    def fragment(self, stage: Value, row: int, bundle: int, vectors: range) -> Vector:
        """The A operand for one or two vectors of a filter row's K, where that lies on this row of each band."""
        start = self._memory + stage * self._stage_elements + row * self.halo.row_elements
        if self.filter.is_flat:
            return self._flat_fragment(start, vectors)
        lane = self.kernel.k.lane
        first, last = (self._slot_of(bundle, vector) for vector in (vectors[0], vectors[-1]))
        slot = self._plane * self.halo.plane_pitch + self._column + lane % WARP_WIDTH + lane // 16 * (last - first)
        own = slot * VECTOR + lane // WARP_WIDTH % BANDS * self._band_elements
        return ldmatrix(start + own + first * VECTOR, BANDS * len(vectors))

    @property
    def _band_elements(self) -> int:
        return self.halo.tile.band_height * self.filter.down.stride * self.halo.row_elements

    def _slot_of(self, bundle: int, vector: int) -> int:
        """Where the warp's first result finds this vector of its K."""
        across = self.filter.across
        planes = self.filter.bundle_channels // VECTOR
        tap, plane = divmod(vector, planes)
        quotient, remainder = divmod(tap * across.dilation, across.stride)
        return (bundle * planes + plane) * self.halo.plane_pitch + remainder * self._remainder_pitch + quotient

    def _flat_fragment(self, start: Pointer, vectors: range) -> Vector:
        """Windows start anywhere in a vector, so ldmatrix cannot read them."""
        own = self.filter
        lane = self.kernel.k.lane
        window = (self._column + lane // QUAD) * (own.across.stride * own.group_channels)
        start += (window + lane % QUAD * 2).to(I32)
        start += own.misalignment - own.lead
        width = 2 if own.has_whole_words else 1
        offsets = [vector * VECTOR + band * self._band_elements for vector in vectors for band in range(BANDS)]
        pieces = [(start + offset + at).load_vector(width) for offset in offsets for at in range(0, 2, width)]
        return Vector.gather([(piece, at) for piece in pieces for at in range(width)])
