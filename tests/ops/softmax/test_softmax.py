import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukit.analysis.occupancy import occupancy
from gpukit.backends.ptxas import disassemble
from gpukit.dtypes import FLOATS, dtype_named
from gpukit.errors import InputError, UnsupportedError
from gpukit.layouts import Layout
from gpukit.ops.softmax.problem import Softmax
from gpukit.plan import Buffer
from gpukit.runtime.jobs import Job
from gpukit.runtime.memory import allocate
from tests.ops.cases import ONLY_TARGET, pick
from tests.ops.running import as_if_large, backend, check, job_for, misaligned, normal, run, sparse

every_variant = pytest.mark.parametrize("variant", Softmax.variants)
INF, NAN = np.inf, np.nan


def softmax(x, variant=None, mask=None, **options):
    x = x if isinstance(x, np.ndarray) else np.float32(x)
    arrays, options = {"x": x}, {"arch": ONLY_TARGET.get(variant), **options}
    arrays |= {} if mask is None else {"mask": np.asarray(mask)}
    return check(job_for("softmax", arrays, None, variant, **options), arrays).operands.outputs["y"]


@every_variant
@pytest.mark.parametrize("cols", [127, 128])
def test_a_row_of_minus_infinity_gives_zeros_at_any_width(variant, cols):
    assert not softmax([[-INF] * cols], variant).any()


@every_variant
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_very_negative_scores_stay_real(variant, dtype):
    x = np.array([[-70000, -70001], [-1e10, -1e10], [-3e38, -3e38], [3e38, -3e38]], dtype_named(dtype).numpy)
    assert_allclose(softmax(x, variant), [[0.7310586, 0.2689414], [0.5, 0.5], [0.5, 0.5], [1, 0]], rtol=1e-6)


@pytest.mark.parametrize("variant", ["on-chip", "cluster", "online"])
def test_warps_that_see_nothing_or_far_less_do_not_spoil_a_wide_row(variant):
    x = np.full((4, 4096), -INF, np.float32)
    x[1, -1], x[2], x[3], x[3, 2000] = -1e10, -1e10, -1e10, 1e10
    y = softmax(x, variant)
    assert (y[0].sum(), y[1, -1], y[2, 0], y[3, 2000]) == pytest.approx((0, 1, 1 / 4096, 1))


@every_variant
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_masked_nan_goes_no_further_and_a_visible_one_takes_its_row(variant, dtype):
    x = np.array([[0, NAN, 0, INF], [0, NAN, 0, 0], [NAN] * 4, [INF, 0, 0, 0]], dtype.numpy)
    y = softmax(x, variant, [[1, 0, 1, 0], [1, 1, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]])
    assert_array_equal(y.astype(np.float64), [[0.5, 0, 0.5, 0], [NAN] * 4, [0] * 4, [NAN] * 4])


@every_variant
def test_causal_alignment(variant):
    def seen(rows, cols, **options):
        x = np.where(np.tri(rows, cols, max(cols - rows, 0), bool), 0, NAN).astype(np.float32)
        return np.count_nonzero(softmax(x, variant, causal=True, **options), axis=1).tolist()

    assert (seen(2, 5), seen(4, 2)) == ([4, 5], [0, 0, 1, 2])
    assert (seen(2, 5, causal_align="top-left"), seen(4, 2, causal_align="top-left")) == ([1, 2], [1, 2, 2, 2])


@every_variant
def test_causal_rows_count_along_the_second_last_axis_at_any_rank(variant):
    y = softmax(normal((2, 3, 4, 8)), variant, causal=True)
    assert_array_equal(y != 0, np.broadcast_to(np.tri(4, 8, 4), y.shape))
    assert softmax(normal(5), variant, causal=True).all()


@pytest.mark.parametrize("cols", [16, 131])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int32, np.int64])
def test_masks_of_any_integer_type_broadcast(dtype, cols):
    rng = np.random.default_rng(0)
    for shape in [(2, 3, cols), (cols,), (2, 1, cols), (3, 1), ()]:
        keep = rng.random(shape) < 0.6
        mask = keep if dtype is bool else keep.astype(dtype) << dtype(8 * np.dtype(dtype).itemsize - 1)
        y = softmax(normal((2, 3, cols), "f16"), None, mask)
        assert_array_equal(y != 0, np.broadcast_to(keep, y.shape))


def test_every_pair_of_types():
    for dtype, out in itertools.product(FLOATS, repeat=2):
        assert run("softmax", dtype=dtype.name, out_dtype=out.name, rows=3, cols=131)["y"].dtype == out.numpy


@pytest.mark.parametrize(("dtype", "most"), [("f16", 32768), ("f32", 32768), ("f64", 16384)])
def test_the_widest_row_on_chip_and_the_next(dtype, most):
    for cols, variant in ((most, "on-chip"), (most + 8, "online")):
        assert job_for("softmax", dtype=dtype, rows=999, cols=cols, arch="sm_80").config.variant == variant
        run("softmax", dtype=dtype, rows=2, cols=cols, variant=variant)
    with pytest.raises(UnsupportedError, match=f"at most {most} columns; use the online variant"):
        job_for("softmax", dtype=dtype, cols=most + 8, variant="on-chip")


@pytest.mark.parametrize(
    ("most", "options"),
    [(131_072, {"dtype": "bf16"}), (98_304, {"mask": "padding", "dtype": "f16"}), (65_536, {"dtype": "f64"})],
)
def test_the_widest_row_in_a_clusters_registers_and_the_next(most, options):
    ragged, options = "mask" in options, {"rows": 2, "arch": "sm_90", **options}
    widest = job_for("softmax", cols=most - ragged, **options)
    assert (widest.config.variant, widest.config.share.blocks) == ("cluster", 8)
    check(widest)
    wider = job_for("softmax", cols=most + 8 + ragged, variant="cluster", **options)
    assert (widest.config.share.stashed, wider.config.share.blocks) == (0, 8) and wider.config.share.stashed
    check(wider)


@pytest.mark.parametrize("cols", [128_256, 262_144])
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_cluster_has_no_fence_and_two_blocks_share_an_sm(nvdisasm, dtype, cols):
    job = job_for("softmax", arch="sm_90", dtype=dtype, rows=4096, cols=cols)
    (launch,), (assembly,) = job.plan.launches, job.assemblies()
    sass = disassemble(assembly.cubin, nvdisasm)
    assert "STAS" in sass and "MEMBAR" not in sass
    assert occupancy(job.target, launch.block[0], assembly.registers, launch.shared_bytes).blocks >= 2


def test_tuning_candidates_of_clusters():
    default = job_for("softmax", arch="sm_90", dtype="f16", rows=2, cols=20_001, causal=True)
    configs = [c for c in default.problem.candidates(default.layouts, default.target) if c.variant == "cluster"]
    assert {config.share.blocks for config in configs} == {2, 4, 8}
    for config in configs:
        check(Job.of(default.problem, default.target, config))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_few_very_wide_rows_are_split_over_the_chip(arch):
    few, many = (job_for("softmax", arch=arch, rows=rows, cols=2**22) for rows in (2, 1000))
    assert few.config.variant == "split" != many.config.variant
    assert job_for("softmax", arch=arch, rows=52, cols=32000).config.variant != "split"  # which would be slower
    assert all(launch.grid[0] >= few.target.gpu.sms for launch in few.plan.launches)


@pytest.mark.parametrize(
    ("variant", "arch"), [("online", "sm_75"), ("online", "sm_90"), ("cluster", "sm_90"), ("split", "sm_80")]
)
def test_a_wide_row_of_scores_that_keep_growing(variant, arch):
    x = np.linspace(-60, 60, 70_001, dtype=np.float32)
    assert_allclose(softmax(np.stack([x, -x]), variant, arch=arch).sum(axis=1, dtype=np.float64), 1, rtol=1e-5)


def test_each_pointer_has_its_own_alignment():
    zeros = allocate(Layout.dense(dtype_named("f32"), (30_523,)))
    zeros[:] = 0
    assert_allclose(softmax(zeros[1:]), 1 / 30522, rtol=1e-6)


def check_views(rng, shape, dtype, gap, variant=None, **options):
    """Runs with x and y each at an alignment of its own, and x with gaps. Gives the job."""
    x = misaligned(normal(shape, dtype), rng.integers(1, 8), gap)
    arrays = {"x": x} | pick(rng, {}, *({"mask": misaligned(rng.random(s) < 0.7, 3, 0)} for s in (shape, shape[-1:])))
    outputs = {"y": misaligned(np.zeros(shape, x.dtype), rng.integers(8), 0)}
    job = job_for("softmax", arrays, outputs, variant, ONLY_TARGET.get(variant), **options)
    job = as_if_large(job, variant)
    check(job, arrays | outputs)
    return job


@pytest.mark.parametrize("seed", range(16))
def test_short_rows_are_one_run_at_any_alignment_with_small_gaps_and_any_mask(seed):
    rng = np.random.default_rng(seed)
    cols = (1, 3, 7, 20, 32, 49, 63, 5)[seed % 8]
    shape = pick(rng, (1, cols), (3, 4000 // cols // 3, cols))
    job = check_views(rng, shape, pick(rng, "f16", "bf16", "f32"), min(seed % 4, cols), causal=seed % 3 == 0)
    assert job.config.share.flat and job.slow_path is None


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("variant", ["on-chip", "cluster", "online", "split"])
def test_long_rows_of_x_that_are_out_of_step_with_ys_are_realigned(variant, seed):
    rng = np.random.default_rng([seed, len(variant)])
    job = check_views(rng, (9, (128, 263, 1024, 1047)[seed]), "f16", 1, variant, causal=seed % 2 == 0)
    assert job.config.share.realigned and job.config.share.width == 8


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_loop_skips_the_hidden_columns_of_wide_causal_rows(arch):
    large = job_for("softmax", dtype="bf16", rows=16384, cols=16384, causal=True, arch=arch)
    assert (large.config.variant, large.slow_path) == ("online", None)
    x = normal((3, 16384), "bf16")
    x[1, 1] = NAN
    small = job_for("softmax", {"x": x}, causal=True, causal_align="top-left", arch=arch)
    y = check(Job.of(small.problem, small.target, large.config), {"x": x}).operands.outputs["y"]
    assert np.isnan(y[1]).all() and np.count_nonzero(y[::2], axis=1).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rows": 4, "cols": 2**20}, "read by each of two launches"),
        ({"rows": 11, "cols": 50257, "dtype": "f16"}, "read by each of two launches"),
        ({"rows": 4, "cols": 16384}, "leave most SMs idle"),
        ({"rows": 4, "cols": 512}, None),
        ({"rows": 999, "cols": 512, "dtype": "f64"}, "polynomial"),
        ({"rows": 9, "cols": 9, "dtype": "f16", "variant": "naive"}, "three times"),
        ({"rows": 999, "cols": 2**20}, "shared memory cannot hold it"),
        ({"rows": 999, "cols": 2**20, "causal": True, "causal_align": "top-left"}, None),
        ({"rows": 999, "cols": 50257, "dtype": "f16"}, None),
        ({"rows": 999, "cols": 3, "dtype": "f16", "mask": "random"}, None),
    ],
)
def test_a_slow_path_has_its_own_reason(options, reason):
    found = job_for("softmax", arch="sm_80", **options).slow_path
    assert found is None if reason is None else reason in found


def test_rows_that_lie_2_to_the_31_elements_apart():
    x, y = sparse(np.zeros((3, 64), np.float16), 0, 2**31), allocate(Layout.dense(dtype_named("f16"), (3, 64)))
    plan = job_for("softmax", {"x": x}).plan
    assert backend().run(plan, {"x": Buffer(x, writable=False), "y": Buffer(y, defined=False)}).findings == []
    assert y.sum(axis=1).tolist() == [1, 1, 1]


@every_variant
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,), (2, 0, 3)])
def test_empty_arrays(variant, shape):
    assert softmax(normal(shape), variant, np.ones(shape, bool), causal=True).shape == shape


def test_a_new_size_needs_no_new_ptx():
    sizes = (2000, 1000), (99_999, 996)
    first, second = (job_for("softmax", rows=rows, cols=cols, scale=rows / 7) for rows, cols in sizes)
    assert first.ptx == second.ptx


@pytest.mark.parametrize(
    ("error", "message", "mask", "options"),
    [
        (InputError, "for this additive mask, pass mask == 0", np.zeros(4), {}),
        (InputError, r"does not broadcast to \[3, 4\]", np.ones(3, bool), {}),
        (InputError, r"does not broadcast to \[3, 4\]", np.ones((1, 3, 4), bool), {}),
        (InputError, "causal_align needs causal", None, {"causal_align": "top-left"}),
        (InputError, "cols is given as 5, but the input has 4", None, {"cols": 5}),
        (InputError, "outside the range of f32", None, {"scale": 1e-50}),
        (UnsupportedError, "softmax gives f16, bf16, f32, f64, not i8", None, {"out_dtype": "i8"}),
    ],
)
def test_refusals(error, message, mask, options):
    with pytest.raises(error, match=message):
        softmax(normal((3, 4)), None, mask, **options)


@pytest.mark.parametrize(("rows", "cols"), [(5, 9), (9, 5), (7, 7)])
@pytest.mark.parametrize("align", ["bottom-right", "top-left"])
def test_the_floor_counts_only_the_scores_that_the_causal_limit_leaves(rows, cols, align):
    seen = np.tri(rows, cols, 0 if align == "top-left" else cols - rows).sum()
    assert job_for("softmax", rows=rows, cols=cols, causal=True, causal_align=align).moved_bytes == 4 * (
        seen + rows * cols
    )
