"""A warp's matrix products on the tensor cores, with operands in swizzled shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpukit.dtypes import F16, F32, DType
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Value, Var
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import load_matrices, mma, to_tf32
from gpukit.tiles.swizzle import SwizzledTile

MMA_M, MMA_N, MMA_K = 16, 8, 16
QUAD = 4  # lanes that share a row of an accumulator

Fragments = Callable[[int, int], Vector]  # by group of 16 along M or N, and step of 16 along K


def fragments(k: Kernel, tile: SwizzledTile, first: Value | int, is_left: bool, is_k_major: bool = True) -> Fragments:
    """A's rows, or B's columns, from `first` on. A step of f32 is 8 deep, and is rounded to tf32."""
    # ldmatrix takes its four 8 x 8 tiles from four groups of lanes: down and then across, or the other way.
    downwards, lane, dtype = is_left == is_k_major, k.lane, tile.start.dtype
    row, column = (lane % 16, lane // 16) if downwards else (lane % 8 + lane // 16 * 8, lane // 8 % 2)

    def load(group: int, step: int) -> Vector:
        if is_k_major:
            return load_matrices(tile.at(row + first, column, 16 * group, 2 * step).cast(F16))
        if dtype is not F32:
            return load_matrices(tile.at(row, column + first // 8, MMA_K * step, 2 * group), transpose=True)
        corners = [(0, 0), (0, 8), (4, 0), (4, 8)] if is_left else [(0, 0), (4, 0), (0, 8), (4, 8)]
        cells = (tile.element(lane % QUAD, lane // QUAD + first, 8 * step + d, 16 * group + a) for d, a in corners)
        return Vector.pack([cell.load() for cell in cells], F32)

    def fragment(group: int, step: int) -> Vector:
        words = load(group, step).words
        return Vector(F32, 4, tuple(map(to_tf32, words))) if dtype is F32 else Vector(dtype, 8, words)

    return fragment


def _multiply(left: Vector, right: Vector, cells: Sequence[Var], overwrite: bool) -> None:
    if cells[0].code.target.sm >= 80:
        return mma(left, right, cells, overwrite)
    for half in range(2):  # Turing's instruction is half as deep
        mma(left.half(half), right.half(half), cells, overwrite and half == 0)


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

    @classmethod
    def undefined(cls, k: Kernel, m: int, n: int) -> "Accumulator":
        """For a product that overwrites it."""
        return cls([[k.var(None, F32) for _ in range(n // QUAD)] for _ in range(m // 8)])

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
                right, cells = pair.half(n % 2), slice(2 * n, 2 * n + 2)
                for left, upper, lower in zip(lefts, self.rows[::2], self.rows[1::2], strict=True):
                    _multiply(left, right, [*upper[cells], *lower[cells]], overwrite=fresh and step == 0)


def as_a_fragments(rows: Sequence[Sequence[Value]], dtype: DType) -> Fragments:
    """Values laid out as an accumulator's are an A operand already, once packed: no lane needs another's."""

    def fragment(m: int, step: int) -> Vector:
        upper, lower = (row[4 * step :][:4] for row in rows[2 * m :][:2])
        return Vector.pack([*upper[:2], *lower[:2], *upper[2:], *lower[2:]], dtype)

    return fragment
