"""A matrix in shared memory."""

from dataclasses import dataclass, replace
from enum import Enum

from gpukit.dtypes import DType
from gpukit.errors import BuildError
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value
from gpukit.targets import VECTOR_BYTES
from gpukit.tiles.swizzle import SwizzledPanels, SwizzledTile

PANEL_BYTES = 128  # of one row of a panel
PANEL_PERIOD_BYTES = 8 * PANEL_BYTES  # the TMA's swizzle repeats every eight rows, and starts from such a boundary


def panel_columns(dtype: DType, panel_bytes: int = PANEL_BYTES) -> int:
    return panel_bytes // dtype.size


class Swizzle(Enum):
    """How a tile's 16-byte vectors are permuted, so that a column can be read with no bank conflict."""

    # Whole rows, one after another. cp.async writes it and ldmatrix reads it.
    ROWS = "rows"
    # Panels of 128 bytes' width, one after another: CUtensorMap's SWIZZLE_128B. The TMA writes it and wgmma reads it.
    PANELS = "panels"


@dataclass(frozen=True, eq=False)
class SmemTile:
    """Stored row-major, with any further stages of a pipeline after it. `.T` and the slices are views."""

    k: Kernel
    base: Pointer
    stored_shape: tuple[int, int]
    swizzle: Swizzle
    columns_together: int = 1  # see `SwizzledTile`
    stages: int = 1
    stage_index: Value | int = 0  # for panels, whose stage is added to a descriptor and not to an address
    is_transposed: bool = False
    origin: tuple[Value | int, Value | int] = (0, 0)  # of a slice, along the stored axes
    sliced_shape: tuple[int, int] | None = None
    panel_bytes: int = PANEL_BYTES  # or 64, for SWIZZLE_64B. Only the TMA and wgmma can address those

    @classmethod
    def allocate(
        cls,
        k: Kernel,
        name: str,
        dtype: DType,
        shape: tuple[int, int],
        swizzle: Swizzle,
        stages: int = 1,
        panel_bytes: int = PANEL_BYTES,
    ) -> "SmemTile":
        rows, columns = shape
        unit = panel_bytes if swizzle is Swizzle.PANELS else VECTOR_BYTES
        if columns * dtype.size % unit:
            raise BuildError(f"rows of {name} must be multiples of {unit} bytes, and {columns} of {dtype} are not")
        align = PANEL_PERIOD_BYTES if swizzle is Swizzle.PANELS else PANEL_BYTES
        base = k.shared(name, dtype, stages * rows * columns, align)
        return cls(k, base, shape, swizzle, stages=stages, panel_bytes=panel_bytes)

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.sliced_shape or self.stored_shape
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def panel_columns(self) -> int:
        return panel_columns(self.dtype, self.panel_bytes)

    @property
    def stage_bytes(self) -> int:
        rows, columns = self.stored_shape
        return rows * columns * self.dtype.size

    @property
    def T(self) -> "SmemTile":
        return replace(self, is_transposed=not self.is_transposed)

    def stage(self, index: Value | int) -> "SmemTile":
        if self.swizzle is Swizzle.PANELS:
            return replace(self, stage_index=index)
        return replace(self, base=self._stage_start(index))

    def _stage_start(self, index: Value | int) -> Pointer:
        return self.base + index * (self.stage_bytes // self.dtype.size)

    @property
    def start(self) -> Pointer:
        """The address of this stage."""
        return self._stage_start(self.stage_index)

    def slice_rows(self, first: Value | int, count: int) -> "SmemTile":
        rows, columns = self.sliced_shape or self.stored_shape
        if self.is_transposed:
            return replace(self, origin=(self.origin[0], first), sliced_shape=(rows, count))
        return replace(self, origin=(first, self.origin[1]), sliced_shape=(count, columns))

    def slice_columns(self, first: Value | int, count: int) -> "SmemTile":
        return self.T.slice_rows(first, count).T

    @property
    def vectors(self) -> SwizzledTile:
        """Where each 16-byte vector of this stage lies, by its stored row and column."""
        assert self.panel_bytes == PANEL_BYTES
        width = VECTOR_BYTES // self.dtype.size
        rows, columns = self.stored_shape
        if self.swizzle is Swizzle.PANELS and columns != panel_columns(self.dtype):
            return SwizzledPanels(self.start, width, columns // width, rows=rows)
        return SwizzledTile(self.start, width, columns // width, self.columns_together)
