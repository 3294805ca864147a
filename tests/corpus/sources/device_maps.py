"""Copies a matrix through tensor maps that the kernel builds itself."""

import triton
import triton.language as tl


@triton.jit
def copy_tiles(src, dst, rows, columns, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The last tiles overhang the matrix."""
    source = tl.make_tensor_descriptor(src, [rows, columns], [columns, 1], [ROWS, COLS])
    target = tl.make_tensor_descriptor(dst, [rows, columns], [columns, 1], [ROWS, COLS])
    corner = [tl.program_id(0) * ROWS, tl.program_id(1) * COLS]
    target.store(corner, source.load(corner) + tl.arange(0, COLS)[None, :])
