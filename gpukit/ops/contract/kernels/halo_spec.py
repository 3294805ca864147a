"""What is fixed in the PTX of the halo kernel, and the sizes that follow from it."""

import math
from dataclasses import dataclass

from gpukit.sizes import ceil_div, next_power_of_two, round_up
from gpukit.targets import VECTOR_BYTES, WARP
from gpukit.tiles.reg import MMA_M, MMA_N

VECTOR = VECTOR_BYTES // 2  # elements, which is also half of one instruction's K
WARP_WIDTH = 8  # pixels. The 16 rows of an instruction are 8 neighbours, in each of two bands of the tile
BANDS = MMA_M // WARP_WIDTH
_PHASE_VECTORS = 8  # that shared memory serves at once
_OTHER_REGISTERS = 56  # for addresses, fragments and the epilogue
_FLAT_REGISTERS = 24  # more, where a fragment is read a word at a time
_REGISTER_LIMITS = (128, 168, 255)  # with which an SM holds 16, 12 and 8 warps


@dataclass(frozen=True)
class Window:
    """A filter along one axis of the image."""

    taps: int
    stride: int
    dilation: int
    padding: int  # before the image

    def reach(self, results: int) -> int:
        """How many pixels lie under this many neighbouring results."""
        return (results - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class FilterSpec:
    """A bundle is the filters that are multiplied by the same channels: a group, or as many as fill a vector."""

    down: Window
    across: Window
    group_channels: int
    group_filters: int
    is_grouped: bool
    strides: tuple[int, ...]  # of w. As constants, they let a lane load its hundreds of weights from a few addresses

    @property
    def is_flat(self) -> bool:
        """Whether a pixel is not whole vectors, so that a row of the image is taken as one run of elements."""
        return not self.is_grouped and self.group_channels % VECTOR != 0

    @property
    def bundle_groups(self) -> int:
        return ceil_div(VECTOR, self.group_channels) if self.is_grouped else 1

    @property
    def bundle_channels(self) -> int:
        return self.bundle_groups * self.group_channels

    @property
    def bundle_filters(self) -> int:
        return self.bundle_groups * self.group_filters

    def bundles(self, filters: int) -> int:
        """How many of them this many neighbouring filters belong to."""
        return ceil_div(filters, self.bundle_filters) if self.is_grouped else 1

    @property
    def misalignment(self) -> int:
        """How far past the start of a vector a tile's first element lies."""
        return -self.across.padding * self.bundle_channels % VECTOR

    @property
    def has_whole_words(self) -> bool:
        """Whether all the windows of a row start at the same place in a word."""
        return self.across.stride * self.bundle_channels % 2 == 0

    @property
    def lead(self) -> int:
        """Elements that are read before a window's first, so as to start at a word."""
        return self.misalignment % 2 if self.has_whole_words else 0

    @property
    def row_vectors(self) -> int:
        """The K of one row of the filter, in vectors."""
        return ceil_div(self.lead + self.across.taps * self.bundle_channels, VECTOR)

    @property
    def adds_zeros(self) -> bool:
        """Whether some elements are multiplied by zeros that are no part of the filter."""
        return self.bundle_groups > 1 or self.row_vectors * VECTOR > self.across.taps * self.bundle_channels


@dataclass(frozen=True)
class HaloTile:
    """A block's tile of the output, for the halo kernel."""

    height: int = 8
    width: int = 8
    filters: int = 32
    own_filters: int = 16  # of a warp, which has the tile's whole height
    stages: int = 2

    @property
    def band_height(self) -> int:
        return self.height // BANDS

    @property
    def warps(self) -> int:
        return self.width // WARP_WIDTH * (self.filters // self.own_filters)


@dataclass(frozen=True)
class HaloSpec:
    """The patch is the part of the image that a tile reads, with its halo.

    A row of it has a plane for each vector of channels. If the filter `is_flat`, it is one plane, as in the image.
    """

    filter: FilterSpec
    tile: HaloTile
    has_tail: bool = False  # whether the channels, or a flat row, may end inside a vector

    @property
    def threads(self) -> int:
        return self.tile.warps * WARP

    @property
    def patch_height(self) -> int:
        return self.filter.down.reach(self.tile.height)

    @property
    def planes(self) -> int:
        own = self.filter
        return 1 if own.is_flat else own.bundles(self.tile.filters) * own.bundle_channels // VECTOR

    @property
    def plane_vectors(self) -> int:
        own = self.filter
        if not own.is_flat:
            return own.across.reach(self.tile.width)
        last_window = own.misalignment - own.lead + (self.tile.width - 1) * own.across.stride * own.bundle_channels
        return ceil_div(last_window, VECTOR) + own.row_vectors

    @property
    def plane_pitch(self) -> int:
        """In vectors. It is padded so that the planes of neighbouring pixels are written to different banks."""
        if self.filter.is_flat:
            return self.plane_vectors
        least = round_up(self.plane_vectors, self.filter.across.stride)
        pixels = max(_PHASE_VECTORS // next_power_of_two(self.planes), 1)
        return next(each for each in range(least, least + _PHASE_VECTORS) if math.gcd(each, _PHASE_VECTORS) == pixels)

    @property
    def reuse(self) -> float:
        """How many taps read each pixel of the patch, on average."""
        down = self.filter.down
        across = self.filter.across
        reads = down.taps * across.taps * self.tile.height * self.tile.width
        return reads / (self.patch_height * across.reach(self.tile.width))

    @property
    def row_elements(self) -> int:
        return self.planes * self.plane_pitch * VECTOR

    @property
    def shared_bytes(self) -> int:
        return self.tile.stages * self.patch_height * self.row_elements * 2

    @property
    def weight_registers(self) -> int:
        return self.tile.own_filters // MMA_N * self.filter.down.taps * self.filter.row_vectors

    @property
    def registers(self) -> int:
        """About how many a thread needs: for its weights, and the sums of the rows that are under way."""
        down = self.filter.down
        open_rows = min(ceil_div(down.reach(1), down.stride) + 1, self.tile.band_height)
        others = _OTHER_REGISTERS + (_FLAT_REGISTERS if self.filter.is_flat else 0)
        return self.weight_registers + open_rows * MMA_M * self.tile.own_filters // WARP + others

    @property
    def register_limit(self) -> int:
        return next((limit for limit in _REGISTER_LIMITS if self.registers <= limit), _REGISTER_LIMITS[-1])
