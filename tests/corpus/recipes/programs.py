"""Cases of what other people's programs use, and gpukit's own kernels do not. Their results are exact."""

import numpy as np

from recipes.buffers import Buffer
from recipes.compilers import cdiv, compile_triton, nvcc
from recipes.registry import case


@case("mma-wmma")
def wmma(rng, side=32):
    x = rng.integers(-5, 6, (3, side, side))

    def product(m, n, layouts, operands=x):
        """`layouts` are those of A, of B, and of C and D: r for row-major, and c for column-major."""
        a, b, c = (
            each if layout == "r" else each.T for each, layout in zip((*operands[:2], x[2]), layouts, strict=True)
        )
        d = a[:m] @ b[:, :n] + 2 * c[:m, :n]
        return d.ravel("C" if layouts[2] == "r" else "F")

    singles = [product(16, 16, "rcr"), product(8, 32, "crc"), product(32, 8, "rrr"), product(16, 16, "ccc")]
    args = [
        Buffer("x", "i32", x),
        Buffer("singles", "f32", expect=np.array(singles)),
        Buffer("halves", "f16", expect=np.array([product(32, 8, "ccr"), product(16, 16, "rrc")])),
        Buffer("integers", "i32", expect=np.array([product(16, 16, "rcr"), product(8, 32, "crc", x % 256)])),
        Buffer("doubles", "f64", expect=product(8, 8, "rrr")),
    ]
    needs = tuple(rf"wmma\.mma\S*{types}" for types in ("f32.f16", "f16.f32", "bf16.f32", "tf32.f32", "u8.s32", "f64"))
    return nvcc("wmma.cu", [1], [32], args, shared=x.size * 8, needs=needs)


@case("hopper-tma-retarget")
def retarget(rng, blocks=3, box=(4, 16)):
    other = rng.integers(1, 1000, 8 * 4 * blocks)
    expected = np.zeros((blocks, *box), int)
    for block in range(blocks):
        width = 4 * (block + 1)
        expected[block, :, :width] = other.reshape(-1, width)[1 : 1 + box[0]]
    args = [
        {"tensor_map": Buffer("model", "i32", np.zeros((8, 16), int)), "box": list(box), "swizzle": 0},
        Buffer("other", "i32", other),
        Buffer("maps", "u8", shape=(blocks, 128)),
        Buffer("dst", "i32", expect=expected),
    ]
    needs = (r"tensormap\.replace", r"tensormap\.cp_fenceproxy", r"\.maxntid 256, 1, 1\s*\{.*setmaxnreg")
    return nvcc("retarget.cu", [blocks], [256], args, arch="sm_90a", needs=needs, note="'setmaxnreg' ignored")


@case("hopper-tma-device-maps")
def device_maps(rng, shape=(20, 48), tile=(16, 32)):
    x = rng.integers(-1000, 1000, shape)
    args = [Buffer("src", "i32", x), Buffer("dst", "i32", expect=x + np.arange(shape[1]) % tile[1]), *shape]
    grid = list(map(cdiv, shape, tile))
    constants = {"ROWS": tile[0], "COLS": tile[1]}
    needs = (r"tensormap\.replace\.tile\.swizzle_mode", r"fence\.proxy\.tensormap")
    return compile_triton("device_maps.copy_tiles", 90, grid, args, constants, {"num_warps": 4}, needs=needs)
