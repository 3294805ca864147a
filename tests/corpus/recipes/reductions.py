"""The hopper-* cases of bulk reductions. Their sums are exact in any order."""

import numpy as np

from recipes.buffers import Buffer, Descriptor
from recipes.compilers import compile_triton, nvcc
from recipes.registry import case


@case("hopper-bulk-reduce")
def bulk_reduce(rng, blocks=5):
    x = rng.integers(-1000, 1000, (blocks, 64))
    start = rng.integers(0, 100, 64)
    args = [
        Buffer("src", "i32", x),
        Buffer("sums", "f32", start, start + x.sum(0) / 4),
        Buffer("half_sums", "f16", start, start + np.trunc(x / 8).sum(0)),
        Buffer("least", "i32", -8 * start, np.minimum(-8 * start, x.min(0))),
        Buffer("parity", "u32", start, (start ^ np.bitwise_xor.reduce(x)) % 2**32),
    ]
    needs = tuple(rf"cp\.reduce\.async\.bulk\S*{each}" for each in ("add.f32", "add.noftz.f16", "min.s32", "xor.b32"))
    return nvcc("bulk_reduce.cu", [blocks], [64], args, arch="sm_90", needs=needs)


@case("hopper-tma-reduce")
def tensor_reduce(rng, blocks=4, tile=(16, 32), shape=(35, 28)):
    x = rng.integers(-1000, 1000, (blocks, *tile)) / 4
    start = rng.integers(-1000, 1000, shape) / 4
    added = np.zeros((8 * blocks + tile[0], tile[1]))
    for block in range(blocks):
        added[8 * block :][: tile[0]] += x[block]
    total = Buffer("total", "f32", start, start + added[: shape[0], : shape[1]])
    args = [Buffer("src", "f32", x), Descriptor(total, list(tile))]
    constants = {"ROWS": tile[0], "COLS": tile[1]}
    needs = (r"cp\.reduce\.async\.bulk\.tensor\.2d",)
    return compile_triton("tile_sums.add_tiles", 90, [blocks], args, constants, {"num_warps": 4}, needs=needs)
