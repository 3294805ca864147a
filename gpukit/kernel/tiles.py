"""The public tiles: operands in shared memory, accumulators in registers, and their product by mma.sync.

Every side is a power of two, and a view starts at a multiple of its own shape. So no view can break a swizzle.
"""

from dataclasses import replace

from gpukit.dtypes import F32, F64, I32, I64, DType
from gpukit.errors import BuildError
from gpukit.kernel.checks import (
    check_own,
    check_whole_warps,
    checked,
    checked_count,
    checked_dtype,
    checked_index,
    checked_name,
    checked_pair,
    shown,
)
from gpukit.ptx import builder
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.tensor_cores import OPERAND_TYPES, can_multiply
from gpukit.ptx.values import Value, Var, maximum
from gpukit.sizes import is_power_of_two
from gpukit.targets import THREAD_REGISTERS, WARP
from gpukit.tiles import mma as products
from gpukit.tiles.fragments import columns_together
from gpukit.tiles.gmem import GmemTile
from gpukit.tiles.reg import MMA_M, RegTile, accumulator_column, accumulator_first_column, accumulator_row
from gpukit.tiles.smem import SmemTile, Swizzle

Shape = tuple[int, int]
Coordinates = tuple[Value | int, Value | int]


class SharedTile:
    """A matrix in a block's shared memory, or a view of one. `Kernel.shared_tile` makes it."""

    def __init__(self, tile: SmemTile) -> None:
        self._tile = tile

    def __repr__(self) -> str:
        return f"<shared tile of {self._tile.dtype} {self._tile.shape}>"

    def stage(self, index: Value | int) -> "SharedTile":
        """One of its stages, counted from 0."""
        index = _checked_position(self._tile.k, "stage", index, self._tile.stages)
        return SharedTile(replace(self._tile.stage(index), stages=1))

    @property
    def T(self) -> "SharedTile":
        """Its transpose, as a view."""
        return SharedTile(self._tile.T)

    def subtile(self, shape: Shape, index: Coordinates) -> "SharedTile":
        """A view of one part, when the tile is cut into a grid of parts of this shape."""
        tile = self._tile
        rows, columns = _checked_shape(shape)
        if rows > tile.shape[0] or columns > tile.shape[1]:
            raise BuildError(f"a tile of {tile.shape} has no subtile of {(rows, columns)}")
        down, across = checked_pair("a subtile's index", index)
        down = _checked_position(tile.k, "a subtile's row index", down, tile.shape[0] // rows)
        across = _checked_position(tile.k, "a subtile's column index", across, tile.shape[1] // columns)
        top, left = reversed(tile.origin) if tile.is_transposed else tile.origin
        return SharedTile(tile.slice_rows(top + down * rows, rows).slice_columns(left + across * columns, columns))

    def load(
        self, pointer: Pointer, shape: Coordinates, corner: Coordinates, *, stride: Value | int | None = None
    ) -> None:
        """The block starts copying from a row-major matrix of `shape`. The tile is ready after `k.barrier()`.

        `corner` is the row and the column of the tile's first element. What lies outside the matrix becomes zero.
        """
        tile = self._one_stage()
        if tile.is_transposed or tile.sliced_shape:
            raise BuildError("load fills a whole tile or stage, and this is a view made by .T or .subtile")
        source = _gmem_tile(tile.k, pointer, shape, corner, stride)
        if pointer.dtype is not tile.dtype:
            raise BuildError(f"cannot load a tile of {tile.dtype} through a pointer to {pointer.dtype}")
        source.load(tile)

    def _one_stage(self) -> SmemTile:
        if self._tile.stages > 1:
            raise BuildError(f"this tile has {self._tile.stages} stages: choose one with .stage(index)")
        return self._tile


class Accumulator:
    """A matrix of sums in each warp's registers. `Kernel.accumulator` makes it."""

    def __init__(self, tile: RegTile) -> None:
        self._tile = tile

    def __repr__(self) -> str:
        return f"<accumulator of {self._tile.dtype} {self._tile.shape}>"

    def elements(self) -> list[tuple[Value, Value, Var]]:
        """This thread's elements: the row and the column in the accumulator, and the variable that holds the sum."""
        k = self._tile.k
        return [
            (accumulator_row(k, down), accumulator_first_column(k) + accumulator_column(across), total)
            for down, row in enumerate(self._tile.variables)
            for across, total in enumerate(row)
        ]

    def store(
        self, pointer: Pointer, shape: Coordinates, corner: Coordinates, *, stride: Value | int | None = None
    ) -> None:
        """Each warp writes its sums, converted to the pointer's type, into a row-major matrix of `shape`.

        `corner` is the row and the column of this warp's first element. What lies outside the matrix is dropped.
        """
        target = _gmem_tile(self._tile.k, pointer, shape, corner, stride)
        pointer.check_writable()  # before any branch is open
        target.store(self._tile)


def mma(acc: Accumulator, a: SharedTile, b: SharedTile) -> None:
    """Each warp adds a @ b to its accumulator, on the tensor cores. `a` is M x K, and `b` is K x N."""
    if not (isinstance(acc, Accumulator) and isinstance(a, SharedTile) and isinstance(b, SharedTile)):
        raise BuildError(f"mma takes an accumulator and two shared tiles, not {', '.join(map(shown, (acc, a, b)))}")
    sums = acc._tile
    left = a._one_stage()
    right = b._one_stage()
    if not sums.k is left.k is right.k:
        raise BuildError("these tiles belong to different kernels")
    if not can_multiply(left.dtype, right.dtype):
        raise BuildError(f"the tensor cores cannot multiply {left.dtype} by {right.dtype}")
    if sums.dtype is not (needed := OPERAND_TYPES[left.dtype].sums):
        raise BuildError(f"a product of {left.dtype} needs an accumulator of {needed}, not of {sums.dtype}")
    products.mma(sums, left, right, accumulate=True)


def new_shared_tile(k: builder.Kernel, name: str, dtype: DType, shape: Shape, stages: int) -> SharedTile:
    check_whole_warps(k, "a tile")
    if checked_dtype(dtype) not in OPERAND_TYPES:
        raise BuildError(f"a shared tile holds one of {', '.join(map(str, OPERAND_TYPES))}, not {dtype}")
    stages = checked_count("stages", stages)
    tile = SmemTile.allocate(k, checked_name(name), dtype, _checked_shape(shape), Swizzle.ROWS, stages)
    return SharedTile(replace(tile, columns_together=columns_together(dtype, is_k_major=True)))


def new_accumulator(k: builder.Kernel, dtype: DType, shape: Shape) -> Accumulator:
    check_whole_warps(k, "an accumulator")
    if checked_dtype(dtype) not in (F32, F64, I32):
        raise BuildError(f"an accumulator holds f32, f64 or i32, not {dtype}")
    rows, columns = _checked_shape(shape)
    if (registers := rows * columns // WARP * dtype.size // I32.size) > THREAD_REGISTERS:
        raise BuildError(
            f"an accumulator of {(rows, columns)} needs {registers} registers, and a thread has {THREAD_REGISTERS}: "
            "give the shape of one warp's part"
        )
    return Accumulator(RegTile.zeros(k, (rows, columns), dtype))


def _checked_shape(shape: Shape) -> Shape:
    rows, columns = (checked_count("a tile's side", side) for side in checked_pair("a tile's shape", shape))
    if not all(is_power_of_two(side) and side >= MMA_M for side in (rows, columns)):
        raise BuildError(f"a tile's sides are powers of two from {MMA_M} up, not {(rows, columns)}")
    return rows, columns


def _checked_position(k: builder.Kernel, what: str, index: Value | int, count: int) -> Value | int:
    index = checked_index(k, what, index)
    if isinstance(index, int) and not 0 <= index < count:
        raise BuildError(f"{what} runs from 0 to {count - 1} here, so it cannot be {index}")
    return index


def _gmem_tile(
    k: builder.Kernel, pointer: Pointer, shape: Coordinates, corner: Coordinates, stride: Value | int | None
) -> GmemTile:
    def value(what: str, index: Value | int) -> Value:
        index = checked_index(k, what, index)
        return index if isinstance(index, Value) else k.constant(index, I32)

    if checked("a matrix", pointer, Pointer).space != "global":
        raise BuildError("a tile is loaded from, or stored to, a k.input or a k.output, and this is a k.shared")
    check_own(k, pointer.base)
    rows, columns = (maximum(value("a matrix's shape", side), 0) for side in checked_pair("a matrix's shape", shape))
    top, left = (value("a corner", place) for place in checked_pair("a corner", corner))
    pitch = columns if stride is None else value("stride", stride)
    return GmemTile(pointer, rows, columns, pitch.to(I64), top, left)
