"""The public builder's tiles and `mma`. The second tutorial, which runs as a test too, covers stages and estimates."""

import numpy as np
import pytest

import gpukit
from gpukit.kernel import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, U8, Kernel, maximum, minimum, mma
from gpukit.targets import VECTOR_BYTES
from tests.cli.calling import without_ptxas

SUMS = {F64: F64, I8: I32, U8: I32}


def product(types, arch, layouts="nn", block=(32, 64, 32), warps=(1, 2), barrier=True):
    """One block for each tile of c. An operand whose layout is "t" is stored transposed."""
    rows, columns, step = block
    own = rows // warps[0], columns // warps[1]
    k = Kernel("product", 32 * warps[0] * warps[1], arch=arch)
    m, n, depth = (k.parameter(name, I32) for name in ("m", "n", "depth"))
    top, left = k.block_idx.y * rows, k.block_idx.x * columns
    down, across = k.thread // 32 // warps[1], k.thread // 32 % warps[1]
    acc = k.accumulator(SUMS.get(types[0], F32), own)

    def operand(name, dtype, layout, tile_shape, shape, corner):
        order = 1 if layout == "n" else -1
        tile = k.shared_tile(f"{name}_tile", dtype, tile_shape[::order])
        tile.load(k.input(name, dtype), shape[::order], corner[::order])
        return tile if layout == "n" else tile.T

    with k.loop(0, depth, step) as first:
        a = operand("a", types[0], layouts[0], (rows, step), (m, depth), (top, first))
        b = operand("b", types[1], layouts[1], (step, columns), (depth, n), (first, left))
        if barrier:
            k.barrier()
        mma(acc, a.subtile((own[0], step), (down, 0)), b.subtile((step, own[1]), (0, across)))
        k.barrier()
    acc.store(k.output("c", types[2]), (m, n), (top + down * own[0], left + across * own[1]))
    return k


def integers(shape, dtype, skew=0):
    """Small enough for every type, in an array that starts `skew` elements past an aligned address."""
    room = np.zeros(np.prod(shape) + VECTOR_BYTES + skew, dtype.numpy)
    array = room[-room.ctypes.data % VECTOR_BYTES // dtype.size + skew :][: np.prod(shape)].reshape(shape)
    array[...] = np.random.default_rng(shape).integers(0 if dtype is U8 else -2, 3, shape)
    return array


def arguments(types, m, n, depth, layouts="nn", skew=0):
    shapes = [
        shape if layout == "n" else shape[::-1]
        for shape, layout in zip([(m, depth), (depth, n), (m, n)], layouts + "n", strict=True)
    ]
    arrays = {name: integers(shape, dtype, skew) for name, shape, dtype in zip("abc", shapes, types, strict=True)}
    return {**arrays, "m": m, "n": n, "depth": depth}


def check_product(k, grid, given, layouts):
    assert k.sanitize(grid, **given) == []
    a, b = (given[name].astype(int) for name in "ab")
    expected = (a if layouts[0] == "n" else a.T) @ (b if layouts[1] == "n" else b.T)
    assert np.array_equal(given["c"], expected.astype(given["c"].dtype))


@pytest.mark.parametrize(
    ("types", "arch", "layouts"),
    [
        ((F16, F16, F16), "sm_75", "nn"),
        ((F16, F16, F32), "sm_90", "tt"),
        ((BF16, BF16, BF16), "sm_80", "nt"),
        ((F32, F32, F32), "sm_80", "tn"),
        ((F64, F64, F64), "sm_80", "nn"),
        ((I8, U8, I32), "sm_75", "nt"),
        ((E4M3, E5M2, E4M3), "sm_89", "tn"),
    ],
)
def test_a_product_of_any_shape_and_alignment(types, arch, layouts):
    k = product(types, arch, layouts)
    for sizes, skew in [((48, 80, 48), 0), ((33, 67, 35), 0), ((48, 80, 48), 1)]:
        check_product(k, (2, 2), arguments(types, *sizes, layouts, skew), layouts)


@pytest.mark.parametrize("layouts", ["nn", "tt"])
def test_aligned_16_bit_tiles_waste_nothing(layouts):
    counts = product([F16] * 3, "sm_80", layouts).inspect(1, **arguments([F16] * 3, 32, 64, 64, layouts))
    assert (counts.global_efficiency, counts.bank_conflicts) == (1, 0)


@pytest.mark.parametrize(("arch", "depth"), [("sm_80", 32), ("sm_80", 31), ("sm_75", 32)])
def test_a_missing_barrier_is_a_race_between_the_users_own_lines(arch, depth):
    findings = product([F16] * 3, arch, barrier=False).sanitize(1, **arguments([F16] * 3, 32, 64, depth))
    races = [finding for finding in findings if finding.kind == "race"]
    places = [line.rpartition(":") for race in races for line in race.lines]
    assert races and all(file == __file__ and number.isdigit() for file, _, number in places)


@pytest.mark.parametrize("left", [-8, -3])
def test_strides_corners_nested_views_and_an_epilogue(left):
    k = Kernel("window", 96)
    x, bias, y = k.input("x", F16), k.input("bias", F32), k.output("y", F16)
    tile = k.shared_tile("tile", F16, (64, 64))
    tile.load(x + 8, (40, 48), (-5, left), stride=64)
    k.barrier()
    with k.when(k.thread < 32):
        acc = k.accumulator(F32, (16, 32))
        a = tile.subtile((32, 32), (1, 1)).T.subtile((16, 16), (1, 0))
        mma(acc, a, tile.subtile((16, 32), (0, 0)))
        for row, column, total in acc.elements():
            total.set(maximum(total + bias[minimum(column, 29)] * row.to(F32), 0))
        acc.store(y, (10, 20), (-2, left), stride=24)

    x, bias, y = integers((40, 64), F16), integers((30,), F32), np.full((10, 24), 99, np.float16)
    assert k.sanitize(1, x=x, bias=bias, y=y) == []
    tile = np.pad(x[:, 8:56], [(5, 64), (-left, 64)])
    sums = tile[32:48, 48:64].T @ tile[:16, :32] + np.outer(range(16), bias[np.minimum(range(32), 29)])
    assert np.array_equal(y[:, :20], sums.clip(0)[2:12, -left : 20 - left]) and (y[:, 20:] == 99).all()


def test_an_estimate_names_the_users_own_lines_or_what_it_needs(nvdisasm):
    k = product([F16] * 3, "sm_90")
    given = arguments([F16] * 3, 32, 64, 64)
    estimate = k.estimate(1, **given)
    assert estimate.gpu == "H100" and estimate.hotspots and all(__file__ in line for line in estimate.hotspots)
    with without_ptxas(), pytest.raises(gpukit.GpukitError, match="no estimate of kernel product: it needs ptxas"):
        k.estimate(1, **given)


def square(k, dtype=F16, name="other", **options):
    return k.shared_tile(name, dtype, (16, 16), **options)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda k, x, tile, acc: k.shared_tile("t", F16, (48, 16)), "powers of two from 16"),
        (lambda k, x, tile, acc: k.shared_tile("t", F16, 256), "a pair"),
        (lambda k, x, tile, acc: square(k, I32), "holds one of f16"),
        (lambda k, x, tile, acc: square(k, stages=0), "at least 1"),
        (lambda k, x, tile, acc: square(Kernel("odd", 48)), "whole warps"),
        (lambda k, x, tile, acc: k.accumulator(F16, (16, 16)), "holds f32, f64 or i32"),
        (lambda k, x, tile, acc: k.accumulator((16, 16), F32), r"such as gpukit\.kernel\.F32"),
        (lambda k, x, tile, acc: k.accumulator(F32, (128, 128)), "512 registers.*one warp's part"),
        (lambda k, x, tile, acc: tile.stage(1), "from 0 to 0"),
        (lambda k, x, tile, acc: tile.subtile((64, 16), (0, 0)), "has no subtile"),
        (lambda k, x, tile, acc: tile.subtile((16, 16), (16, 0)), "row index runs from 0 to 1"),
        (lambda k, x, tile, acc: tile.T.load(x, (9, 9), (0, 0)), "this is a view"),
        (lambda k, x, tile, acc: square(k, stages=2).load(x, (9, 9), (0, 0)), "choose one with .stage"),
        (lambda k, x, tile, acc: square(k, BF16).load(x, (9, 9), (0, 0)), "through a pointer to f16"),
        (lambda k, x, tile, acc: tile.load(np.zeros((9, 9)), (9, 9), (0, 0)), "a pointer"),
        (lambda k, x, tile, acc: tile.load(k.shared("s", F16, 81), (9, 9), (0, 0)), "this is a k.shared"),
        (lambda k, x, tile, acc: tile.load(x, (9, 9), (0, 0.5)), "a corner takes I32"),
        (lambda k, x, tile, acc: tile.load(x, (2**31, 9), (0, 0)), "does not fit"),
        (lambda k, x, tile, acc: tile.load(Kernel("other", 32).input("x", F16), (9, 9), (0, 0)), "another kernel"),
        (lambda k, x, tile, acc: acc.store(x, (9, 9), (0, 0)), "is an input"),
        (lambda k, x, tile, acc: mma(tile, tile, acc), "an accumulator and two shared tiles"),
        (lambda k, x, tile, acc: mma(acc, tile, tile), r"cannot multiply \(32, 32\) by \(32, 32\) into \(16, 16\)"),
        (lambda k, x, tile, acc: mma(acc, square(k), square(k, I8, "bytes")), "cannot multiply f16 by i8"),
        (lambda k, x, tile, acc: mma(acc, one := square(k, F64), one), "an accumulator of f64, not of f32"),
        (lambda k, x, tile, acc: mma(acc, one := square(k, E4M3), one), "multiple of 32, not 16"),
        (lambda k, x, tile, acc: mma(acc, one := square(Kernel("second", 32)), one), "different kernels"),
        (lambda k, x, tile, acc: mma(acc, tile.subtile((16, 16), (0, k.thread // 32)), square(k)), "along K"),
    ],
)
def test_bad_use_gets_one_line_and_leaves_a_kernel_that_runs(use, cause):
    k = Kernel("k", 32)
    with pytest.raises(gpukit.BuildError, match=cause) as caught:
        use(k, k.input("x", F16), k.shared_tile("tile", F16, (32, 32)), k.accumulator(F32, (16, 16)))
    assert "\n" not in str(caught.value) and k.sanitize(1, x=np.zeros(1, np.float16)) == []
