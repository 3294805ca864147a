"""A tile of a row-major matrix in global memory, of any shape and alignment.

Each copy tests the alignment at run time. It moves vectors if it can, and else single elements.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gpukit.dtypes import I32, U32
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, select
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import shuffle
from gpukit.tiles.cp_async import GmemRows, load_block_tile
from gpukit.tiles.indexing import scaled
from gpukit.tiles.reg import MMA_N, RegTile, accumulator_column, accumulator_first_column, accumulator_row
from gpukit.tiles.smem import SmemTile

_PAIR = 2  # neighbouring elements that a lane holds of an accumulator


@dataclass(frozen=True)
class GmemTile:
    """Rows and columns are counted from the tile's corner, which may lie outside the matrix."""

    matrix: Pointer
    rows: Value
    columns: Value
    stride: Value  # i64
    top: Value
    left: Value

    def _at(self, row: Value | int, column: Value | int) -> Pointer:
        return self.matrix + scaled(self.top + row, self.stride) + self.left + column

    def _exists(self, row: Value, column: Value) -> Value:
        """As an unsigned number, a negative coordinate is too large."""
        return ((self.top + row).to(U32) < self.rows.to(U32)) & ((self.left + column).to(U32) < self.columns.to(U32))

    def _is_aligned(self, width: int) -> Value:
        """Whether each vector of `width` elements is aligned, and wholly inside or outside the matrix."""
        size = self.matrix.dtype.size
        address = (self.matrix.base + self.matrix.offset).to(I32)
        return (address | (self.stride.to(I32) | self.columns | self.left) * size) % (width * size) == 0

    def load(self, tile: SmemTile) -> None:
        """The block starts copying it into shared memory, with zeros for what lies outside the matrix."""
        k = tile.k
        rows, columns = tile.shape
        with k.when(self._is_aligned(tile.vectors.width)):
            store = load_block_tile(tile, GmemRows(self._at(0, 0), self.stride, columns), self._exists)
            store()
        with k.otherwise(), k.loop(k.thread, rows * columns, k.threads) as number:
            row = number // columns
            column = number % columns
            tile.vectors.element(row, column).store(self._at(row, column).load(self._exists(row, column)))

    def store(self, sums: RegTile) -> None:
        """A warp writes its accumulator, in the matrix's type."""
        k = sums.k
        dtype = self.matrix.dtype
        first_column = accumulator_first_column(k)
        # A quad's pairs of 16-bit elements would fill only half a sector.
        width = 2 * _PAIR if dtype.size == 2 else _PAIR
        with k.when(self._is_aligned(width)):
            for index, values in enumerate(sums.rows):
                row = accumulator_row(k, index)
                vectors = [Vector.pack(values[at : at + _PAIR], dtype) for at in range(0, len(values), _PAIR)]
                own_column, vectors = _exchange_pairs(k, vectors) if width > _PAIR else (first_column, vectors)
                start = self._at(row, own_column)
                for number, vector in enumerate(vectors):
                    across = number * width // _PAIR * MMA_N
                    (start + across).store(vector, self._exists(row, own_column + across))
        with k.otherwise():
            for index, values in enumerate(sums.rows):
                row = accumulator_row(k, index)
                start = self._at(row, first_column)
                for number, value in enumerate(values):
                    across = accumulator_column(number)
                    (start + across).store(value.to(dtype), self._exists(row, first_column + across))


def _exchange_pairs(k: Kernel, pairs: Sequence[Vector]) -> tuple[Value, list[Vector]]:
    """Turns a lane's pairs of 16-bit elements into runs of four, and gives the first column of those too.

    Of every 16 columns, the even lanes take the first 8, and the odd lanes the rest.
    """
    is_odd = k.lane % 2 == 1
    runs = []
    for first, second in zip(pairs[::2], pairs[1::2], strict=True):
        (low,), (high,) = first.words, second.words
        received = shuffle(select(is_odd, low, high), "bfly", 1)
        runs.append(Vector(first.dtype, 2 * _PAIR, (select(is_odd, received, low), select(is_odd, high, received))))
    return accumulator_first_column(k) + k.lane % 2 * (MMA_N - _PAIR), runs
