"""A warp's matrix products on the tensor cores, with operands in swizzled shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpukit.dtypes import F32, DType
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Value, Var
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import load_matrices, mma
from gpukit.tiles.swizzle import SwizzledTile

MMA_M, MMA_N, MMA_K = 16, 8, 16
QUAD = 4  # lanes that share a row of an accumulator

Fragments = Callable[[int, int], Vector]  # by group of 16 along M or N, and step of 16 along K


def a_fragments(k: Kernel, tile: SwizzledTile, first_row: Value) -> Fragments:
    """From a tile of [m, k]."""
    return lambda m, step: load_matrices(tile.at(first_row + k.lane % 16, k.lane // 16, MMA_M * m, 2 * step))


def b_fragments(k: Kernel, tile: SwizzledTile) -> Fragments:
    """From a tile of [n, k]."""
    return lambda n, step: load_matrices(tile.at(k.lane % 8 + k.lane // 16 * 8, k.lane // 8 % 2, 16 * n, 2 * step))


def transposed_b_fragments(k: Kernel, tile: SwizzledTile) -> Fragments:
    """From a tile of [k, n]."""
    return lambda n, step: load_matrices(tile.at(k.lane % 16, k.lane // 16, MMA_K * step, 2 * n), transpose=True)


def held(fragments: Fragments, rows: int, depth: int) -> Fragments:
    """The same, loaded once and kept in registers."""
    loaded = {(m, step): fragments(m, step) for m in range(rows // MMA_M) for step in range(depth // MMA_K)}
    return lambda m, step: loaded[m, step]


@dataclass
class Accumulator:
    """A warp's matrix of f32. Lane 4g + t holds rows g + 8i, and in each the columns 8j + 2t and the next."""

    rows: list[list[Var]]

    @classmethod
    def zeros(cls, k: Kernel, m: int, n: int) -> "Accumulator":
        return cls([[k.var(0, F32) for _ in range(n // QUAD)] for _ in range(m // 8)])

    @staticmethod
    def row_of(k: Kernel, index: int) -> Value:
        """The matrix row that is this thread's `rows[index]`."""
        return k.lane // QUAD + 8 * index

    @staticmethod
    def first_column(k: Kernel) -> Value:
        return k.lane % QUAD * 2

    @staticmethod
    def column_of(position: int) -> int:
        """How far a row's value at `position` lies past `first_column`."""
        return position // 2 * MMA_N + position % 2

    def scale(self, factors: Sequence[Value]) -> None:
        """Each row by its own."""
        for row, factor in zip(self.rows, factors, strict=True):
            for cell in row:
                cell *= factor

    def add_product(self, a: Fragments, b: Fragments, depth: int, fresh: bool = False) -> None:
        """Add A times B, or with `fresh`, overwrite. B comes in pairs of 8 columns, each loaded once."""
        columns = len(self.rows[0]) // 2
        for step in range(depth // MMA_K):
            lefts = [a(m, step) for m in range(len(self.rows) // 2)]
            for n in range(columns):
                if n % 2 == 0:
                    pair = b(n // 2, step)
                right, cells = Vector(pair.dtype, 4, pair.words[n % 2 * 2 :][:2]), slice(2 * n, 2 * n + 2)
                for left, upper, lower in zip(lefts, self.rows[::2], self.rows[1::2], strict=True):
                    mma(left, right, [*upper[cells], *lower[cells]], overwrite=fresh and step == 0)

    @classmethod
    def product(cls, k: Kernel, a: Fragments, b: Fragments, m: int, n: int, depth: int) -> "Accumulator":
        result = cls([[k.var(None, F32) for _ in range(n // QUAD)] for _ in range(m // 8)])
        result.add_product(a, b, depth, fresh=True)
        return result


def as_a_fragments(rows: Sequence[Sequence[Value]], dtype: DType) -> Fragments:
    """Values laid out as an accumulator's are an A operand already, once packed: no lane needs another's."""

    def fragment(m: int, step: int) -> Vector:
        upper, lower = (row[4 * step :][:4] for row in rows[2 * m :][:2])
        return Vector.pack([*upper[:2], *lower[:2], *upper[2:], *lower[2:]], dtype)

    return fragment
