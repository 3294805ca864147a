"""Shared-memory tiles that can be read along rows or down columns without bank conflicts."""

import math
from dataclasses import dataclass, replace

from gpukit.dtypes import I32, U32
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value
from gpukit.targets import BANK_BYTES, BANKS


def lanes_per_phase(access_bytes: int) -> int:
    """How many lanes shared memory serves at once: together they should cover each bank once."""
    return BANKS * BANK_BYTES // max(access_bytes, BANK_BYTES)


@dataclass(frozen=True)
class SwizzledTile:
    """The addresses of rows of vectors.

    Within a row, vector c is stored at c xor a key that differs from row to row, so
    that the rows read in one phase fall in different banks. Nothing is padded."""

    start: Pointer
    width: int  # elements per vector
    columns: int  # vectors per row
    columns_together: int = 1  # adjacent columns that a phase takes from each row; 0 if only rows are read

    @property
    def _keys(self) -> int:
        """How many different keys there are."""
        return math.gcd(self.columns, lanes_per_phase(self.width * self.start.dtype.size))

    @property
    def period(self) -> int:
        """Rows this far apart have the same key."""
        return lanes_per_phase(self.width * self.start.dtype.size)

    def shifted(self, elements: Value | int) -> "SwizzledTile":
        return replace(self, start=self.start + elements)

    def at(self, row: Value, column: Value | int, down: int = 0, across: int = 0) -> Pointer:
        """The vector at (row + down, column + across). The constants end up in the instruction's own
        offset where they can, so an unrolled loop needs few addresses. `across` shares no bit with `column`."""
        row = row + down % self.period
        down = down - down % self.period
        keys = self._keys
        key = row // (self.period // keys) * self.columns_together % keys
        size = self.width * self.start.dtype.size
        place = (row * self.columns + (key ^ column)) * size ^ across % keys * size
        fixed = (down * self.columns + across - across % keys) * self.width
        return replace(self.start, base=self.start.base + place) + fixed

    def element(self, row: Value, column: Value, down: int = 0, across: int = 0) -> Pointer:
        """As `at`, with columns counted in elements. Adding `across` must not carry from one vector to the next."""
        vectors, within = divmod(across, self.width)
        return self.at(row, column // self.width, down, vectors) + column % self.width + within

    def nth(self, number: Value) -> Pointer:
        """The vector with this number, counting along the rows."""
        row = (number.to(U32) // self.columns).to(I32)
        return self.at(row, number - row * self.columns)


@dataclass(frozen=True)
class SwizzledPanels(SwizzledTile):
    """A tile that is cut into panels, each one row of banks wide, and stored a panel after another."""

    rows: int = 0

    def at(self, row: Value, column: Value | int, down: int = 0, across: int = 0) -> Pointer:
        """`column` lies within one panel."""
        panel, within = divmod(across, self.period)
        start = self.start + panel * self.rows * self.period * self.width
        return SwizzledTile(start, self.width, self.period).at(row, column, down, within)
