"""Matrix products on the tensor cores: by a warp with mma.sync, or by a warpgroup with wgmma."""

from collections.abc import Callable, Sequence

from gpukit.dtypes import BF16, F16, F64, I64, U32, DType
from gpukit.errors import BuildError
from gpukit.ptx.tensor_cores import (
    MMA_K_BYTES,
    SmemDescriptor,
    can_multiply,
    mma_k,
    mma_sync,
    wgmma,
    wgmma_commit,
    wgmma_fence,
)
from gpukit.ptx.values import Value, Var
from gpukit.ptx.vectors import Vector
from gpukit.targets import Feature
from gpukit.tiles.fragments import Fragments, OperandSlice, fragments_of
from gpukit.tiles.reg import MMA_M, MMA_N, RegLayout, RegTile
from gpukit.tiles.smem import SmemTile, Swizzle

WGMMA_M = 64  # rows of one wgmma, over its four warps
_SWIZZLE_MODES = {128: 1, 64: 2}  # in a matrix descriptor, by a panel's bytes


def multiplied_types(a: DType, b: DType) -> tuple[DType, DType]:
    """What the tensor cores are given. For mma.sync, an 8-bit integer beside a 16-bit float is widened in registers."""
    for wide, narrow in ((a, b), (b, a)):
        if wide in (F16, BF16) and narrow.is_integer and narrow.size == 1:
            return wide, wide
    return a, b


def mma(acc: RegTile, a: RegTile | SmemTile, b: RegTile | SmemTile, *, accumulate: Value | bool) -> None:
    """acc = a @ b, added to what acc held if `accumulate`. `a` is M x K, and `b` is K x N.

    If b is in panels, the warpgroup starts one group of wgmmas, and acc is not ready until `wgmma_wait` covers it.
    acc is then this warp's 16 rows, and so is an `a` in registers. Otherwise the warp multiplies with mma.sync.
    """
    acc.expect(RegLayout.ACCUMULATOR, "the result of a product")
    is_wgmma = isinstance(b, SmemTile) and b.swizzle is Swizzle.PANELS
    a_type, b_type = (a.dtype, b.dtype) if is_wgmma else multiplied_types(a.dtype, b.dtype)
    if not can_multiply(a_type, b_type):
        raise BuildError(f"cannot multiply {a.dtype} by {b.dtype}")
    if isinstance(b, RegTile):
        b.expect(RegLayout.OPERAND_B, "the right of a product")
    elif isinstance(a, SmemTile) and a.swizzle is not b.swizzle:
        raise BuildError(f"cannot multiply a tile of {a.swizzle.value} by one of {b.swizzle.value}")
    m, n = acc.shape
    a_rows = WGMMA_M if is_wgmma and isinstance(a, SmemTile) else m
    depth = a.shape[1]
    if (a.shape, b.shape) != ((a_rows, depth), (depth, n)) or (is_wgmma and m != MMA_M):
        raise BuildError(f"cannot multiply {a.shape} by {b.shape} into {acc.shape}")
    if depth % mma_k(a_type):
        raise BuildError(f"the K of a product of {a_type} is a multiple of {mma_k(a_type)}, not {depth}")

    steps = depth // mma_k(a_type)
    if is_wgmma and isinstance(b, SmemTile):
        _warpgroup_product(acc, a, b, steps, accumulate)
    elif isinstance(accumulate, bool):
        a_fragments = a.fragment if isinstance(a, RegTile) else fragments_of(a, True, a_type)
        b_fragments = b.fragment if isinstance(b, RegTile) else fragments_of(b, False, b_type)
        _warp_product(acc, a_fragments, b_fragments, steps, accumulate)
    else:
        raise BuildError("mma.sync must know in Python whether it accumulates")


def load_operand_a(tile: SmemTile, dtype: DType | None = None) -> RegTile:
    """The tile in registers, as the left of a product. `dtype` is the product's, if the tile must be widened to it."""
    return _load_operand(tile, RegLayout.OPERAND_A, dtype or tile.dtype)


def load_operand_b(tile: SmemTile, dtype: DType | None = None) -> RegTile:
    return _load_operand(tile, RegLayout.OPERAND_B, dtype or tile.dtype)


def _load_operand(tile: SmemTile, layout: RegLayout, dtype: DType) -> RegTile:
    is_a = layout is RegLayout.OPERAND_A
    fragments = fragments_of(tile, is_a, dtype)
    extent, depth = tile.shape if is_a else tile.T.shape
    steps = range(depth // mma_k(dtype))
    words = [[word for step in steps for word in fragments(group, step).words] for group in range(extent // MMA_M)]
    return RegTile(tile.k, dtype, tile.shape, layout, words)


def hoist_operand_a(tile: SmemTile) -> None:
    """Works out here what all products with this A operand need, so that a loop of them finds it in scope."""
    if tile.swizzle is Swizzle.PANELS:
        _descriptors(tile, is_a=True)
    else:
        fragments_of(tile, True, tile.dtype)


def _warp_product(acc: RegTile, a_fragments: Fragments, b_fragments: Fragments, steps: int, accumulate: bool) -> None:
    m, n = acc.shape
    rows = acc.variables
    for step in range(steps):
        lefts = [a_fragments(group, step) for group in range(m // MMA_M)]
        for column in range(n // MMA_N):
            if column % 2 == 0:  # one ldmatrix serves two instructions
                pair = b_fragments(column // 2, step)
            right = pair.half(column % 2)
            cells = slice(2 * column, 2 * column + 2)
            for left, upper, lower in zip(lefts, rows[::2], rows[1::2], strict=True):
                _mma_sync(left, right, [*upper[cells], *lower[cells]], accumulate or step > 0)


def _mma_sync(left: Vector, right: Vector, cells: Sequence[Var], accumulate: bool) -> None:
    """Earlier GPUs have smaller instructions. Turing's are half as deep, and two kinds have only 8 rows."""
    target = cells[0].code.target
    is_turing = not target.has(Feature.MMA_K16)
    has_8_rows = not target.has(Feature.MMA_F64_M16) if left.dtype is F64 else is_turing and left.dtype.size == 1
    by_depth = [(left.half(half), right.half(half)) for half in range(2)] if is_turing else [(left, right)]
    for step, (a, b) in enumerate(by_depth):
        by_rows = [(a.half(0), cells[:2]), (a.half(1), cells[2:])] if has_8_rows else [(a, cells)]
        for rows, own_cells in by_rows:
            mma_sync(rows, b, own_cells, accumulate or step > 0)


def _warpgroup_product(acc: RegTile, a: RegTile | SmemTile, b: SmemTile, steps: int, accumulate: Value | bool) -> None:
    a_descriptors = _descriptors(a, is_a=True) if isinstance(a, SmemTile) else None
    b_descriptors = _descriptors(b, is_a=False)

    def left(step: int) -> SmemDescriptor | Vector:
        if isinstance(a, RegTile):
            return a.fragment(0, step)
        assert a_descriptors
        return a_descriptors(step)

    operands = [(left(step), b_descriptors(step)) for step in range(steps)]
    upper, lower = acc.variables
    cells = [cell for at in range(0, len(upper), 2) for row in (upper, lower) for cell in row[at : at + 2]]
    wgmma_fence(acc.k)
    for step, (a_operand, b_operand) in enumerate(operands):
        wgmma(a_operand, b_operand, cells, accumulate if step == 0 else True)
    wgmma_commit(acc.k)


def _descriptors(tile: SmemTile, is_a: bool) -> Callable[[int], SmemDescriptor]:
    """The operand's matrix descriptor at each step along K. The PTX ISA's "Matrix Descriptor Format" has the fields."""
    is_k_major, first, first_step = OperandSlice.of(tile, is_a, tile.dtype)
    if not is_k_major and tile.dtype.size != 2:
        raise BuildError(f"an operand of {tile.dtype} must be K-major, since wgmma transposes only 16-bit elements")
    rows = tile.stored_shape[0]
    panel_stride = rows * tile.panel_bytes
    start = tile.base + first * (tile.panel_columns if is_k_major else rows)

    # Addresses and offsets are in units of 16 bytes. Only the low word changes from one step to the next.
    leading_offset = 1 if is_k_major else panel_stride // 16
    address = (start.base + start.offset & 0x3FFFF) >> 4
    low = address + (leading_offset << 16)
    if tile.stages > 1:
        low += tile.stage_index * (tile.stage_bytes // 16)
    stride_offset = 8 * tile.panel_bytes // 16
    high = tile.k.constant(_SWIZZLE_MODES[tile.panel_bytes] << 30 | stride_offset, U32)

    def at(step: int) -> SmemDescriptor:
        step += first_step
        if is_k_major:
            panel, within = divmod(step * MMA_K_BYTES, tile.panel_bytes)
            offset = panel * panel_stride + within
        else:
            offset = step * mma_k(tile.dtype) * tile.panel_bytes
        (descriptor,) = Vector(I64, 1, ((low + offset // 16).to(U32), high)).to(I64)
        return SmemDescriptor(descriptor, tile.dtype, is_k_major)

    return at
