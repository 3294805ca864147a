"""The ways to the tensor cores for awkward operands: repacking, padding, gathering, and splitting the last wave."""

import numpy as np
import pytest

from gpukit.runtime.settings import with_settings
from tests.ops.running import check, configured, job_for, normal, run, scattered, with_sms

H100 = {"arch": "sm_90", "dtype": "bf16"}
FEATURE_MAPS = {"shape": (32, 32, 32, 256)}


def kernels(job):
    return [launch.entry.name for launch in job.plan.launches]


@pytest.mark.parametrize("seed", range(16))
def test_wgmma_takes_any_strides(seed):
    rng = np.random.default_rng(seed)
    dtype, out = [("f16", "f16"), ("bf16", "f32"), ("f32", "f32"), ("i8", "i32")][seed % 4]
    m, n, k = (int(rng.choice([2, 24, 65, 136, 203])) for _ in range(3))
    batch = (2,) * int(rng.integers(2))
    a, b = (np.asarray(8 * normal(shape, seed=seed), normal(1, dtype).dtype) for shape in ((*batch, m, k), (k, n)))
    c, y = (scattered(rng, normal((*batch, m, n), out)) for _ in range(2))
    arrays = {"a": scattered(rng, a), "b": scattered(rng, b), "c": c}
    run("matmul", arrays, {"y": y}, "wgmma", "sm_90", out_dtype=out, precision="tf32", beta=2.0)


@pytest.mark.parametrize(("sms", "cluster", "splits"), [(6, 2, 3), (5, 1, 2), (4, 1, 16), (132, 2, 5)])
def test_the_last_wave_is_split_and_merged_with_the_epilogue(sms, cluster, splits):
    job = job_for("matmul", m=200, n=130, k=456, trans_b=True, beta=0.5, bias=True, activation="relu", **H100)
    settings = {"rows": "64", "columns": "64", "cluster": str(cluster), "splits": str(splits)}
    job = with_settings(with_sms(job, sms), settings)
    assert kernels(job) == ["matmul", "matmul_merge"]
    first, second = (check(job).operands.outputs["y"] for _ in range(2))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("n", [50257, 50304])  # stored by the lanes, and by the TMA
def test_more_than_2_to_the_31_results_stay_on_wgmma(n):
    """It is the kernel of a smaller problem, which numbers tiles and never results."""
    large, smaller = (job_for("matmul", m=m, n=n, k=768, trans_b=True, **H100) for m in (2**16, 2**13))
    assert large.config.variant == "wgmma" and large.ptx == smaller.ptx
    assert "outputs" not in [parameter.name for parameter in large.plan.launches[0].entry.parameters]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_odd_operands_are_repacked_only_where_that_pays(arch):
    large, skinny = (job_for("matmul", dtype="f16", m=m, n=4097, k=4099, arch=arch) for m in (4095, 128))
    assert kernels(large)[:2] == ["repack_a", "repack_b"] and large.slow_path is None
    assert kernels(skinny)[:2] == ["repack_a", "matmul"]
    check(configured(job_for("matmul", dtype="f16", m=37, n=41, k=43, variant="mma", arch=arch), repack=True))


@pytest.mark.parametrize("seed", range(8))
def test_convolutions_on_wgmma(seed):
    rng = np.random.default_rng(seed)
    dtype, groups = ["f16", "bf16", "i8"][seed % 3], int(rng.choice([1, 2]))
    window = {name: (int(rng.integers(1, 3)), int(rng.integers(1, 3))) for name in ("stride", "padding", "dilation")}
    sizes = {"shape": (3, 9, 10, groups * int(rng.choice([16, 64]))), "filter": (3, 2, groups * 40), "groups": groups}
    check(job_for("conv2d", None, None, "wgmma", "sm_90", dtype=dtype, bias=True, **sizes, **window))


def test_tf32_is_rounded_to_nearest_on_its_way_to_wgmma():
    a = np.zeros((8, 8), np.float32)
    a[:3, 0] = 1 + np.float32([3, 4, 5]) * 2.0**-13  # below, on and above the tie at 1 + 2^-11
    y = run("matmul", {"a": a, "b": np.eye(8, dtype=np.float32)}, None, "wgmma", "sm_90", precision="tf32")["y"]
    assert y[:3, 0].tolist() == [1, 1, 1 + 2.0**-10]


def test_pytorchs_filters_are_repacked_for_wgmma():
    arrays = {"x": normal((2, 8, 8, 16), "f16"), "w": normal((24, 16, 3, 3), "f16").transpose(2, 3, 1, 0)}
    job = job_for("conv2d", arrays, None, "wgmma", "sm_90", padding=(1,))
    assert kernels(job) == ["repack_w", "conv2d"]
    check(job, arrays)


@pytest.mark.parametrize(("dtype", "channels"), [("f16", 3), ("bf16", 5), ("i8", 3), ("f16", 11), ("f16", 16)])
def test_padded_channels_add_nothing_even_beside_infinity(dtype, channels):
    x = np.asarray(4 * normal((2, channels, 9, 9)), normal(1, dtype).dtype).transpose(0, 2, 3, 1)
    x[0, 4, 4, 0] = np.inf if dtype != "i8" else 127
    job = configured(job_for("conv2d", {"x": x}, None, "mma", "sm_80", filter=(3, 3, 16), padding=(1,)), repack=True)
    assert kernels(job)[0] == ("repack_x" if channels == 16 else "pad_x")
    check(job, {"x": x})


@pytest.mark.parametrize(
    ("dtype", "channels", "first"), [("f16", 16, "repack"), ("bf16", 21, "pad"), ("i8", 36, "pad")]
)
def test_wgmma_takes_an_nchw_image_and_any_number_of_channels(dtype, channels, first):
    x = np.asarray(4 * normal((2, channels, 7, 9)), normal(1, dtype).dtype).transpose(0, 2, 3, 1)
    job = job_for("conv2d", {"x": x}, None, "wgmma", "sm_90", filter=(3, 3, 24), padding=(1,), bias=True)
    assert kernels(job) == [f"{first}_x", f"{first}_w", "conv2d"]
    check(job, {"x": x})


def test_a_large_nchw_image_takes_wgmma_and_its_copy_is_named():
    x = np.empty((32, 128, 28, 28), "f2").transpose(0, 2, 3, 1)
    job = job_for("conv2d", {"x": x}, arch="sm_90", filter=(3, 3, 128), padding=(1,))
    assert job.config.variant == "wgmma" and job.slow_path.startswith("x is copied first")


@pytest.mark.parametrize(
    ("op", "options", "reason"),
    [
        ("matmul", {"m": 4096, "n": 4096, "k": 4096, **H100}, None),
        ("matmul", {"m": 16, "n": 4097, "k": 4096, **H100}, "b is loaded one element at a time"),
        ("matmul", {"m": 4096, "n": 4096, "k": 4096, "dtype": "i16"}, "it runs on the ordinary cores"),
        ("matmul", {"m": 4096, "n": 4096, "k": 4096, "b_dtype": "i8", **H100}, "it runs on mma.sync, since wgmma"),
        ("matmul", {"m": 1024, "n": 4096, "k": 4097, "trans_b": True, **H100}, "b is copied first"),
        ("matmul", {"m": 4096, "n": 4096, "k": 64, "dtype": "f16", "arch": "sm_80"}, "its sums are short"),
        ("conv2d", {**FEATURE_MAPS, "filter": (3, 3, 72), **H100}, "its results fill only 56%"),
        ("conv2d", {**FEATURE_MAPS, "filter": (7, 7, 32), "dtype": "f16", "arch": "sm_80"}, "it has too few rows"),
        ("contract", {"sizes": "i=512,j=512,k=512", "semiring": "log"}, "each term takes an exponential"),
        ("matmul", {"m": 64, "n": 4096, "k": 4096, "dtype": "i8", "arch": "sm_80"}, "b is read a byte at a"),
        ("matmul", {"m": 256, "n": 4096, "k": 4096, "dtype": "i8", "arch": "sm_90"}, "b is copied first"),
        ("matmul", {"m": 1, "n": 768, "k": 4096}, "its results are too few to fill the GPU"),
        ("transpose", {"rows": 4097, "cols": 4099, "dtype": "u8"}, None),
        ("transpose", {"rows": 7, "cols": 3, "dtype": "u8"}, "it moves one small element"),
        ("ger", {"m": 999, "n": 5, "lda": 7, "dtype": "f16"}, "it moves one small element"),
        ("softmax", {"rows": 999, "cols": 4099}, None),
        ("softmax", {"rows": 999, "cols": 2**20}, "part of a row is read twice"),
    ],
)
def test_a_slow_path_is_named(op, options, reason):
    found = job_for(op, **options).slow_path
    assert found is None if reason is None else found.startswith(reason)


@pytest.mark.parametrize(("rows", "columns", "trans_a"), [(128, 32, False), (32, 128, True)])
def test_a_loaders_spare_threads_stay_inside_the_operand(rows, columns, trans_a):
    job = job_for("matmul", m=2 * rows, n=2 * columns, k=64, trans_a=trans_a, arch="sm_75", variant="tiled")
    check(with_settings(job, {"rows": str(rows), "columns": str(columns)}))
