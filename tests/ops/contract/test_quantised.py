"""Matmuls of int8 and fp8, and their scales. The expected values are worked out here, and not by the reference."""

from dataclasses import replace

import numpy as np
import pytest

import gpukit
from gpukit.dtypes import dtype_named
from gpukit.errors import InputError, UnsupportedError
from gpukit.ops.contract import lowering
from gpukit.verify.running import run_job
from tests.ops.running import backend, check, configured, job_for, normal, run, scattered

M, N, K = 136, 264, 300
# The elements of a's rows, or b's columns, and of the depth that share a scale.
BLOCKS = {"tensor": (N, K), "row": (1, K), "column": (1, K), "1x128": (1, 128), "128x128": (128, 128)}
KERNELS = [("sm_89", "mma"), ("sm_90", "wgmma")]


def small_integers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype_named(dtype).numpy)


def scale_for(recipe, side, seed):
    """Powers of two, so that the whole product is exact. Returns them, and then with one for each element."""
    rows, depth = BLOCKS[recipe]
    scale = np.float32(2.0 ** np.random.default_rng(seed).integers(-2, 3, (-(-side // rows), -(-K // depth))))
    return scale, scale.repeat(rows, 0).repeat(depth, 1)[:side, :K]


@pytest.mark.parametrize(("arch", "variant"), KERNELS)
@pytest.mark.parametrize(
    ("dtype", "of_a", "of_b"),
    [("e4m3", "tensor", "tensor"), ("e5m2", "row", "column"), ("e4m3", "1x128", "128x128"), ("i8", "128x128", "1x128")],
)
def test_each_scale_multiplies_its_own_block(arch, variant, dtype, of_a, of_b):
    a, b = small_integers((M, K), dtype, 0), small_integers((N, K), dtype, 1)
    (scale_a, each_a), (scale_b, each_b) = scale_for(of_a, M, 2), scale_for(of_b, N, 3)
    wanted = (a.astype(np.float64) * each_a) @ (b.astype(np.float64) * each_b).T
    options = {"out_dtype": "f32", "arch": arch, "variant": variant}
    y = run("matmul", {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}, trans_b=True, **options)["y"]
    np.testing.assert_array_equal(y, wanted)
    # With the result column-major, a and b change places in the kernel.
    flipped = {"a": a.T, "b": b.T, "scale_a": scale_a.T, "scale_b": scale_b.T}
    y = run("matmul", flipped, {"y": np.empty((N, M), np.float32).T}, trans_a=True, **options)["y"]
    np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize("seed", range(24))
def test_any_types_and_scales_at_any_strides(seed):
    rng = np.random.default_rng(seed)
    types = [("e4m3", "e5m2"), ("i8", "i8"), ("u8", "i8"), ("bf16", "i8"), ("u8", "f16"), ("f64", "f64")][seed % 6]
    options = {name: int(rng.choice([1, 2, 17, 64, 130, 272])) for name in "mnk"}
    options |= {f"trans_{name}": bool(rng.integers(2)) for name in "ab"}
    options["scale_a"] = [None, "tensor", "row", "1x128", "128x128"][rng.integers(5)]
    options["scale_b"] = [None, "tensor", "column", "1x128", "128x128"][rng.integers(5)]
    options |= {"batch": [None, 2][rng.integers(2)], "bias": bool(rng.integers(2)), "dtype": types[0]}
    arch = ["sm_89", "sm_90"][seed // 6 % 2]
    operands = check(job_for("matmul", b_dtype=types[1], arch=arch, **options), seed=seed).operands
    given = {name: scattered(rng, buffer.array) for name, buffer in operands.buffers.items() if not buffer.writable}
    run("matmul", given, arch=arch, trans_a=options["trans_a"], trans_b=options["trans_b"])


@pytest.mark.parametrize(("arch", "variant"), KERNELS)
def test_a_long_fp8_sum_is_promoted(arch, variant, monkeypatch):
    """Unpromoted, 13 bits cannot add 1 to a sum that has reached 16,384."""
    a = np.ones((16, 20_480), dtype_named("e4m3").numpy)
    job = configured(job_for("matmul", {"a": a, "b": a}, None, variant, arch, trans_b=True, out_dtype="f32"), splits=1)
    assert (check(job, {"a": a, "b": a}).operands.outputs["y"] == 20_480).all()
    monkeypatch.setattr(lowering, "promotes", lambda nest: False)
    assert run_job(configured(job), backend(), {"a": a, "b": a}).verdict.verified is False


def test_a_wrong_block_of_scales_is_rejected():
    job = job_for(
        "matmul", dtype="e4m3", m=64, n=64, k=2048, scale_a="1x128", trans_b=True, arch="sm_90", variant="wgmma"
    )
    check(job)
    launch, *rest = job.plan.launches
    step = [parameter.name for parameter in launch.entry.parameters].index("scale_a_step0")
    stuck = replace(launch, arguments=(*launch.arguments[:step], 0, *launch.arguments[step + 1 :]))
    assert run_job(replace(job, plan=replace(job.plan, launches=(stuck, *rest))), backend()).verdict.verified is False


@pytest.mark.parametrize("wide", ["f16", "bf16"])
@pytest.mark.parametrize("narrow", ["i8", "u8"])
@pytest.mark.parametrize("trans_b", [False, True])
def test_every_8_bit_integer_is_widened_exactly(wide, narrow, trans_b):
    b = np.arange(256, dtype=np.uint8).view(dtype_named(narrow).numpy).reshape(16, 16)
    arrays = {"a": np.eye(16, dtype=dtype_named(wide).numpy), "b": b}
    y = run("matmul", arrays, variant="mma", arch="sm_80", trans_b=trans_b, out_dtype="f32")["y"]
    np.testing.assert_array_equal(y, b.T if trans_b else b)


def test_the_library_takes_scales_as_vectors_and_gives_bf16():
    a, b = small_integers((5, 32), "e4m3", 0), small_integers((32, 7), "e4m3", 1)
    rows, columns = np.float32([1, 2, 4, 8, 16]), np.float32(0.5)
    y = gpukit.matmul(a, b, scale_a=rows, scale_b=columns, arch="sm_89")
    wanted = a.astype(np.float32) @ b.astype(np.float32) * rows[:, None] / 2
    np.testing.assert_array_equal(y, wanted.astype(dtype_named("bf16").numpy))
    assert gpukit.matmul(a.astype(np.int8), b.astype(np.int8), scale_a=rows, arch="sm_80").dtype == y.dtype


def test_a_shape_is_never_read_two_ways():
    """b has as many rows as the depth has blocks, so only the rank tells a row of blocks from a scale for each row."""
    a, b, scales = np.ones((4, 512), np.int8), np.ones((4, 512), np.int8), np.float32([1, 2, 3, 4])
    options = {"trans_b": True, "out_dtype": "f32"}
    assert gpukit.matmul(a, b, scale_b=scales[None], **options)[0].tolist() == [1280] * 4
    assert gpukit.matmul(a, b, scale_b=scales, **options)[0].tolist() == [512, 1024, 1536, 2048]
    with pytest.raises(InputError, match="must end in one of"):
        gpukit.matmul(a[:, :4], b[:, :4], scale_a=scales[None], **options)


def test_a_sum_that_could_pass_i32_stays_off_the_tensor_cores():
    sizes = {"dtype": "u8", "m": 64, "n": 64, "out_dtype": "f32"}
    assert [job_for("matmul", k=k, **sizes).config.variant for k in (33_000, 33_100)] == ["mma", "tiled"]


@pytest.mark.parametrize(
    ("error", "message", "arrays", "options"),
    [
        (UnsupportedError, "needs sm_89", {}, {"dtype": "e4m3", "arch": "sm_80"}),
        (UnsupportedError, "by default.*make out_dtype f16", {}, {"dtype": "i8", "scale_a": "row", "arch": "sm_75"}),
        (UnsupportedError, "fp8 multiplies only fp8", {}, {"dtype": "e4m3", "b_dtype": "bf16"}),
        (UnsupportedError, "result cannot be e4m3", {}, {"dtype": "e4m3", "out_dtype": "e4m3"}),
        (UnsupportedError, "result cannot be i32", {}, {"dtype": "i8", "scale_a": "row", "out_dtype": "i32"}),
        (UnsupportedError, "applied on the tensor cores", {}, {"dtype": "f32", "scale_a": "1x128"}),
        (UnsupportedError, "do not change along k", {}, {"dtype": "i8", "scale_a": "1x128", "variant": "tiled"}),
        (InputError, r"\[3, 3\], and must end in one of \[1, 1\] for tensor", {"scale_a": normal((3, 3))}, {}),
        (InputError, "is f64, and a scale is an array of f32", {"scale_b": np.ones(1)}, {}),
        (InputError, "given as row, but the input has tensor", {"scale_a": normal(1)}, {"scale_a": "row"}),
    ],
)
def test_refusals(error, message, arrays, options):
    with pytest.raises(error, match=message):
        job_for("matmul", arrays, **options)
