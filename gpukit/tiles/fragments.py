"""Loads the operands of mma.sync from shared memory, a fragment at a time."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from gpukit.dtypes import F16, F32, DType
from gpukit.errors import BuildError
from gpukit.ptx.tensor_cores import cvt_tf32, mma_k, widen_pair
from gpukit.ptx.values import Value
from gpukit.ptx.vectors import WORD_BYTES, Vector
from gpukit.ptx.warp import ldmatrix
from gpukit.sizes import is_power_of_two
from gpukit.targets import VECTOR_BYTES
from gpukit.tiles.reg import MMA_M, MMA_N, QUAD
from gpukit.tiles.smem import SmemTile

Fragments = Callable[[int, int], Vector]  # by group of 16 along M or N, and step along K


class OperandSlice(NamedTuple):
    """Where an operand lies in its stored tile."""

    is_k_major: bool  # whether K is its contiguous axis
    first: Value | int  # along M or N
    first_step: int  # along K

    @classmethod
    def of(cls, tile: SmemTile, is_a: bool, dtype: DType) -> "OperandSlice":
        is_k_major = is_a != tile.is_transposed
        row, column = tile.origin
        first, along_k = (row, column) if is_k_major else (column, row)
        if isinstance(along_k, Value) or along_k % mma_k(dtype):
            raise BuildError(f"an operand can be sliced along K only at a fixed multiple of {mma_k(dtype)}")
        return cls(is_k_major, first, along_k // mma_k(dtype))


def columns_together(dtype: DType, is_k_major: bool) -> int:
    """The adjacent vectors that one phase of loading fragments takes from each stored row. See `SwizzledTile`."""
    return 2 if dtype.size == 8 or (dtype.size == 4 and not is_k_major) else 1


def fragments_of(tile: SmemTile, is_a: bool, dtype: DType) -> Fragments:
    """For a product of `dtype`, to which 8-bit integers are widened. f32 is rounded to tf32."""
    where = OperandSlice.of(tile, is_a, dtype)
    # ldmatrix gives each lane one word of a row, and can transpose only 16-bit elements.
    suits_ldmatrix = tile.dtype is dtype and (dtype.size <= WORD_BYTES if where.is_k_major else dtype.size == 2)
    load = _by_ldmatrix(tile, is_a, where) if suits_ldmatrix else _by_elements(tile, is_a, where, dtype)

    def fragment(group: int, step: int) -> Vector:
        words = load(group, where.first_step + step).words
        if dtype is F32:
            words = tuple(map(cvt_tf32, words))
        return Vector(dtype, VECTOR_BYTES // dtype.size, words)

    return fragment


def _by_ldmatrix(tile: SmemTile, is_a: bool, where: OperandSlice) -> Fragments:
    vectors = tile.vectors
    lane = tile.k.lane
    # ldmatrix takes its four 8 x 8 matrices from four groups of lanes: down and then across, or the other way.
    if is_a == where.is_k_major:
        row = lane % 16
        column = lane // 16
    else:
        row = lane % 8 + lane // 16 * 8
        column = lane // 8 % 2
    width = (tile.sliced_shape or tile.stored_shape)[1]
    starts_aligned = width == tile.stored_shape[1] or is_power_of_two(width) or width % (8 * vectors.period) == 0

    def load(group: int, step: int) -> Vector:
        if where.is_k_major:
            return ldmatrix(vectors.at(row + where.first, column, 16 * group, 2 * step).cast(F16))
        # A slice of an odd width may start anywhere in the swizzle's pattern, so the constant cannot stay apart.
        carried = 0 if starts_aligned else 2 * group % vectors.period
        own_column = column + where.first // 8 + carried
        return ldmatrix(vectors.at(row, own_column, 16 * step, 2 * group - carried), transpose=True)

    return load


def _by_elements(tile: SmemTile, is_a: bool, where: OperandSlice, dtype: DType) -> Fragments:
    """Lane 4g + t holds row g of A, or column g of B, and run number t along K. So again 8 rows on, and 4 runs on."""
    vectors = tile.vectors
    lane = tile.k.lane
    run = max(WORD_BYTES // dtype.size, 1)
    own_mn = lane // QUAD + where.first
    own_k = lane % QUAD * run
    mn_offsets = range(0, MMA_M, MMA_N)
    k_offsets = range(0, mma_k(dtype), QUAD * run)
    corners = [(mn, k) for k in k_offsets for mn in mn_offsets] if is_a else [*itertools.product(mn_offsets, k_offsets)]

    def load_run(mn: int, k: int) -> Vector:
        if where.is_k_major:
            return vectors.element(own_mn, own_k, mn, k).load_vector(run)
        elements = [vectors.element(own_k, own_mn, k + at, mn).load_vector(1) for at in range(run)]
        return Vector.gather([(element, 0) for element in elements])

    def load(group: int, step: int) -> Vector:
        runs = [load_run(MMA_M * group + mn, mma_k(dtype) * step + k) for mn, k in corners]
        if tile.dtype is not dtype:
            runs = [widen_pair(pair, dtype) for pair in runs]
        return Vector(dtype, run * len(runs), tuple(word for each in runs for word in each.words))

    return load
