"""Adds tiles into a tensor through its tensor map."""

import triton
import triton.language as tl


@triton.jit
def add_tiles(src, total, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Block i adds its tile from row 8 i on. So the tiles overlap, and the last ones overhang the tensor."""
    block = tl.program_id(0)
    offsets = tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]
    total.atomic_add([8 * block, 0], tl.load(src + block * ROWS * COLS + offsets))
