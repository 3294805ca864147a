import itertools

import numpy as np
import pytest

from gpukit.errors import InputError, UnsupportedError
from tests.ops.cases import pick
from tests.ops.running import as_if_large, check, configured, job_for, misaligned, normal, run


def test_a_view_is_not_read_as_contiguous():
    x = np.float32([[1, 2, 3], [4, 5, 6]]).T
    assert run("transpose", {"x": x})["y"].tolist() == [[1, 2, 3], [4, 5, 6]]


def test_the_default_swaps_the_first_two_axes_and_negative_ones_count_from_the_end():
    x = normal((3, 4, 5))
    np.testing.assert_array_equal(run("permute", {"x": x})["y"], x.swapaxes(0, 1))
    np.testing.assert_array_equal(run("permute", {"x": x}, axes=(-1, 0, -2))["y"], x.transpose(2, 0, 1))


@pytest.mark.parametrize("op", ["transpose", "batched-transpose"])
def test_a_transpose_takes_the_last_two_axes_of_any_rank(op):
    x = normal((2, 3, 4, 5))
    np.testing.assert_array_equal(run(op, {"x": x})["y"], x.swapaxes(2, 3))


def test_nan_payloads_and_signed_zeros_survive():
    bits = np.resize(np.uint16([0x7C01, 0xFE55, 0x8000, 0x0001, 0x7FFF]), (64, 64))
    np.testing.assert_array_equal(run("transpose", {"x": bits.view(np.float16)})["y"].view(np.uint16), bits.T)


@pytest.mark.parametrize("variant", [None, "naive", "copy", "tiled", "packed"])
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 4), (0, 0)])
def test_empty_arrays(shape, variant):
    assert run("transpose", {"x": normal(shape)}, variant=variant)["y"].shape == (*shape[:-2], shape[-1], shape[-2])


@pytest.mark.parametrize("variant", [None, "naive"])
def test_a_batch_past_the_limit_of_a_grids_other_axes(variant):
    x = normal((65_537, 2, 3), "f16")
    np.testing.assert_array_equal(run("batched-transpose", {"x": x}, variant=variant)["y"], x.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("shape", "axes", "variant", "vector_bytes"),
    [
        ((512, 32, 128), (1, 0, 2), "copy", 16),
        ((7, 1, 9, 4), (1, 0, 2, 3), "copy", 16),  # it all merges
        ((1024, 512), (1, 0), "tiled", 16),
        ((1026, 514), (1, 0), "tiled", 16),
        ((1023, 517), (1, 0), "tiled", 16),
        ((8192, 62), (1, 0), "tiled", 8),
        ((1023, 61), (1, 0), "packed", 16),
        ((99, 169, 65), (0, 2, 1), "packed", 16),  # tiles would be mostly empty
        ((33, 17, 781), (1, 0, 2), "copy", 16),
        ((8, 3, 224, 224), (0, 2, 3, 1), "packed", 16),
        ((4096, 3), (1, 0), "packed", 16),
    ],
)
def test_the_planner_picks_by_the_merged_axes(shape, axes, variant, vector_bytes):
    config = job_for("permute", shape=shape, axes=axes).config
    assert (config.variant, 16 if config.staged else 4 * config.widen * config.vector) == (variant, vector_bytes)


@pytest.mark.parametrize("axes", [(0, 2, 1), (1, 0, 2)])
@pytest.mark.parametrize("seed", range(16))
def test_ragged_rows_at_any_alignment(axes, seed):
    """Extents fall on either side of a tile's end, where its last vector and the rows' tails change hands."""
    rng = np.random.default_rng(seed)
    dtype = np.dtype(f"u{2 ** (seed % 4)}")
    width = 16 // dtype.itemsize
    long = [int(pick(rng, 45, 62, 75) * width + rng.integers(-width - 1, width + 2)) for _ in range(2)]
    shape = (2, long[0] // 2 if dtype.itemsize == 1 else long[0], long[1]) if axes[2] == 1 else (2, 3, 2 * long[1])
    values = rng.integers(0, np.iinfo(dtype).max, shape, dtype)
    wanted = values.transpose(axes)
    x, y = (misaligned(each, rng.integers(width), pick(rng, 0, 1, width)) for each in (values, ~wanted))
    variant = "tiled" if axes[2] == 1 else "copy"
    job = job_for("permute", {"x": x}, {"y": y}, variant, axes=axes)
    job = as_if_large(job, variant) if seed % 8 < 4 else job
    check(job, {"x": x, "y": y})
    np.testing.assert_array_equal(y, wanted)
    assert job.config.vector * job.config.widen == width


SHORT_AXES = [
    ((2, 3, 53, 47), (0, 2, 3, 1)),
    ((2, 53, 47, 3), (0, 3, 1, 2)),
    ((75, 69, 3), (1, 0, 2)),
    ((3, 3, 3, 21, 23), (0, 3, 1, 4, 2)),
    ((9, 21, 67), (1, 0, 2)),
    ((131, 139), (1, 0)),
]


@pytest.mark.parametrize("seed", range(18))
def test_short_odd_axes_are_staged_at_any_alignment_in_any_direction(seed):
    """x may have gaps, which are read. The last box along an axis may hold less than a vector."""
    rng = np.random.default_rng(seed)
    dtype = np.dtype(f"u{2 ** (seed // 6 % 3)}")
    shape, axes = SHORT_AXES[seed % 6]
    values = rng.integers(0, np.iinfo(dtype).max, shape, dtype)
    x = misaligned(values, rng.integers(16), pick(rng, 0, 0, 1))
    y = misaligned(np.zeros_like(values).transpose(axes), rng.integers(16), 0)
    x, y = (np.flip(each, np.flatnonzero(rng.random(len(shape)) < 0.2).tolist()) for each in (x, y))
    job = job_for("permute", {"x": x}, {"y": y}, "packed", axes=axes)
    assert job.config.staged and job.slow_path is None
    check(job, {"x": x, "y": y})
    np.testing.assert_array_equal(y, x.transpose(axes))


def test_a_small_image_is_staged_though_smaller_boxes_would_fill_the_chip():
    assert job_for("permute", dtype="u8", shape=(299, 299, 3), axes=(1, 0, 2)).config.staged


def test_a_staged_box_is_refused_where_a_side_has_no_runs():
    job = job_for("transpose", {"x": normal((40, 200), "f16")[:, ::5]})
    assert not job.config.staged and "one small element" in job.slow_path
    with pytest.raises(UnsupportedError, match="runs of 16 bytes in x and y"):
        configured(job, staged=True)


@pytest.mark.parametrize("dtype", ["u8", "f16", "f32", "f64"])
def test_long_ragged_rows_beside_short_aligned_ones_have_a_default(dtype):
    for channels, pixels in itertools.product((2, 4, 8, 16, 32, 48), (65, 129, 225, 513)):
        for shape in ((999, channels, pixels), (999, pixels, channels)):
            assert job_for("permute", dtype=dtype, shape=shape, axes=(0, 2, 1)).plan.launches


def test_a_pixel_shuffle_has_several_warps_in_a_block():
    job = job_for("permute", dtype="f16", shape=(32, 64, 2, 2, 256, 256), axes=(0, 1, 4, 2, 5, 3))
    assert job.plan.launches[0].block[0] == 128


def test_only_a_huge_count_of_tiles_takes_wide_indices():
    widths = [job_for("transpose", rows=2**16, cols=2**16, variant=v).config.index_bits for v in ("tiled", "naive")]
    assert widths == [32, 64]


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (InputError, "must name each of x's 3 axes once", {"axes": (0, 0, 1)}),
        (InputError, "must name each of x's 3 axes once", {"axes": (1, 0)}),
        (InputError, "must name each of x's 3 axes once", {"axes": (0, 1, -4)}),
        (InputError, "x has 65 axes, and an array has at most 64", {"shape": (1,) * 65}),
        (InputError, r"axes \(\) must name each of x's 3 axes once", {"axes": ()}),
        (InputError, "unknown permute variant 'tile'; did you mean 'tiled'", {"variant": "tile"}),
        (UnsupportedError, "different fastest axes", {"variant": "tiled"}),
    ],
)
def test_refusals(error, message, options):
    with pytest.raises(error, match=message):
        job_for("permute", **options)
