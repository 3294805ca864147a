from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukit.dtypes import dtype_named
from gpukit.errors import InputError, UnsupportedError
from gpukit.ops.attention.kernels.spec import Tiles
from gpukit.ops.attention.problem import Attention
from gpukit.runtime.jobs import Job
from tests.ops.cases import ONLY_TARGET
from tests.ops.running import backend, check, in_pages, job_for, normal, run

INF, NAN = np.inf, np.nan


SIDE_INPUTS = ("bias", "alibi", "sinks")


@pytest.fixture(params=Attention.variants)
def attend(request):
    """Attention by each variant. Operands of two axes get a batch and a head; the outputs then lose them."""

    def attend(q, k, v, mask=None, dtype="f16", **options):
        variant = request.param
        typed = [np.asarray(a, float).astype(dtype_named(dtype).numpy) for a in (q, k, v)]
        arrays = {name: a if a.ndim == 4 else a[None, None] for name, a in zip("qkv", typed, strict=True)}
        arrays |= {} if mask is None else {"mask": np.asarray(mask)}
        arrays |= {name: np.float32(options.pop(name)) for name in SIDE_INPUTS if name in options}
        arrays, options = in_pages(arrays, options) if variant == "simt" else (arrays, options)
        options = {"return_lse": True, **options}
        outputs = check(job_for("attention", arrays, None, variant, ONLY_TARGET.get(variant), **options), arrays)
        o, lse = (outputs.operands.outputs[name][(0, 0) if np.ndim(q) == 2 else ()] for name in ("o", "lse"))
        return o.astype(np.float64), lse.astype(np.float64)

    return attend


def rows(*values, dim=8):
    return np.repeat(np.array(values, float)[:, None], dim, axis=1)


def test_a_row_with_nothing_left_gives_zeros(attend):
    o, lse = attend(rows(0, 0), rows(0, 0), rows(1, 3), [[True, True], [False, False]])
    assert_array_equal(o, rows(2, 0))
    assert_allclose(lse, [np.log(2), -INF], rtol=1e-6)


@pytest.mark.parametrize("hidden", [NAN, INF])
def test_a_mask_selects_and_does_not_add(attend, hidden):
    assert_array_equal(attend(rows(1), rows(0, hidden), rows(5, 7), [1, 0])[0], rows(5))


def test_nan_in_a_key_reaches_only_the_queries_that_see_it(attend):
    o, lse = attend(rows(1, 1, 1), rows(0, NAN, 0), rows(5, 7, 9), causal=True, window=1)
    assert_array_equal(o, rows(5, NAN, 9))
    assert_allclose(lse, [0, NAN, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("queries", "options", "wanted"),
    [
        (2, {}, (2.5, 3)),
        (2, {"causal_align": "top-left"}, (1, 1.5)),
        (7, {}, (0, 0, 1, 1.5, 2, 2.5, 3)),
        (2, {"kv_len": (3,)}, (1.5, 2)),
        (2, {"window": 2}, (3.5, 4.5)),
        (3, {"window": 2**40, "kv_len": (2,)}, (0, 1, 1.5)),
        (5, {"window": 2, "kv_len": (3,), "causal_align": "top-left"}, (1, 1.5, 2.5, 3, 0)),
    ],
)
def test_causal_alignment_window_and_length(attend, queries, options, wanted):
    o, _ = attend(rows(*[0] * queries), rows(*[0] * 5), rows(1, 2, 3, 4, 5), causal=True, **options)
    assert_allclose(o, rows(*wanted), rtol=1e-3)


def test_a_window_without_causal_reaches_both_ways(attend):
    o, _ = attend(rows(0, 0, 0), rows(*[0] * 5), rows(1, 2, 4, 8, 16), window=2)
    assert_allclose(o, rows(14 / 3, 28 / 3, 12), rtol=1e-3)


def test_scores_are_scaled_then_capped_then_biased_and_a_sink_joins_the_sum(attend):
    options = {"scale": 0.25, "softcap": 2.0, "bias": [0.5, -1, -INF], "alibi": [0.25], "sinks": [1]}
    o, lse = attend(rows(1), rows(1, -3, NAN), rows(10, 20, 30), **options)
    weights = np.exp([2 * np.tanh(2 / 2) + 0.5 - 0.25 * 2, 2 * np.tanh(-6 / 2) - 1 - 0.25 * 1, 1])
    assert_allclose(o, rows(weights @ [10, 20, 0] / weights.sum()), rtol=2e-3)
    assert_allclose(lse, np.log(weights.sum()), rtol=1e-3)


def test_a_row_with_only_its_sink_gives_zeros_and_the_sink(attend):
    o, lse = attend(rows(1), rows(1), rows(5), bias=[-INF], sinks=[-3])
    assert_array_equal(o, rows(0))
    assert_allclose(lse, -3, rtol=1e-6)


def test_nothing_past_kv_len_reaches_the_output(attend):
    lengths = (0, 1, 64, 70)
    k = np.stack([rows(*np.where(np.arange(130) < length, 1, NAN))[None] for length in lengths])
    o, _ = attend(np.ones((4, 1, 3, 8)), k, k, kv_len=lengths)
    assert_allclose(o, np.broadcast_to(np.reshape([0, 1, 1, 1], (4, 1, 1, 1)), o.shape), rtol=1e-3)


def test_the_whole_head_dim_counts(attend):
    one = np.eye(128)[100]
    o, _ = attend([one], [one, 0 * one], rows(1, 0, dim=128), scale=1.0)
    assert_allclose(o, rows(0.7310586, dim=128), rtol=1e-3)


@pytest.mark.parametrize("dim", [56, 72, 96, 104, 128, 168, 248, 256])
def test_head_dims(dim):
    assert run("attention", heads=1, seq=65, seq_kv=70, head_dim=dim, causal=True)["o"].shape == (1, 1, 65, dim)


def test_query_heads_share_key_heads_in_groups(attend):
    v = np.stack([rows(1), rows(2)])[None]
    assert attend(np.zeros((1, 6, 1, 8)), 0 * v, v)[0][0, :, 0, 0].tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("step", [0.05, 0.085, 1.0, -1.0])
def test_scores_that_keep_growing_by_less_and_more_than_a_rescale_waits_for(attend, dtype, step):
    """Rows of one warp grow at different rates, and one of them not at all."""
    keys, v = np.arange(256), normal((256, 8))
    o, _ = attend(rows(0, 0.25, 1), rows(*keys), v, dtype=dtype, scale=step / 8)
    weights = np.exp(np.outer([0, 0.25, 1], keys * step))
    assert_allclose(o, weights @ v / weights.sum(axis=1, keepdims=True), atol=0.02)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("score", [-7e4, 1e8, -1e8])
def test_scores_far_from_zero(attend, dtype, score):
    o, lse = attend(rows(1), rows(1, 1), rows(1, 3), dtype=dtype, scale=score / 8)
    assert_allclose(o, rows(2), rtol=0.01)
    assert_allclose(lse, score + np.log(2), rtol=1e-6)


def test_a_rise_of_one_rounding_step_near_the_end_of_the_score_range(attend):
    """The exponents are 16 apart there, and a weight of 2^16 would overflow f16."""
    q, k = [[2048, 1, 0, 0, 0, 0, 0, 0]], np.pad(np.full((600, 1), 4096.0), [(0, 0), (0, 7)])
    k[300, 1] = 1
    o, _ = attend(q, k, rows(*[1] * 600), scale=(1.4e8 + 16) / 2**23 / np.log2(np.e))
    assert_allclose(o, rows(1), rtol=2e-3)


def test_the_largest_f16_values_do_not_overflow(attend):
    assert_allclose(attend(rows(0), rows(*[0] * 200), rows(*[65504] * 200))[0], rows(65504))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_masks_of_any_integer_type_broadcast(dtype):
    rng, v = np.random.default_rng(0), np.eye(24, dtype=np.float16)
    for shape in [(2, 2, 5, 24), (24,), (2, 1, 5, 1), ()]:
        keep = rng.random(shape) < 0.6
        mask = np.asarray(keep.astype(dtype) << dtype(8 * np.dtype(dtype).itemsize - 1))
        keys = np.broadcast_to(v, (2, 2, 24, 24))
        o = run("attention", {"q": np.zeros((2, 2, 5, 24), np.float16), "k": keys, "v": keys, "mask": mask})["o"]
        assert_array_equal(o != 0, np.broadcast_to(keep, o.shape))


def test_a_mask_that_hides_whole_tiles_and_leaves_others_whole():
    blocks = np.kron(np.array([[0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]], bool), np.ones((48, 64), bool))
    o = run("attention", {"mask": blocks}, heads=1, seq=144, seq_kv=256, head_dim=16)["o"][0, 0]
    assert o.any(axis=1).tolist() == [True] * 96 + [False] * 48


@pytest.mark.parametrize("lengths", [np.uint8([3, 9]), np.int64([3, 0, 9])[::2], np.array(3, np.int16)], ids=str)
def test_kv_len_of_any_integer_type(lengths):
    zeros = np.zeros((2, 1, 9, 8), np.float16)
    lse = run("attention", {"q": zeros, "k": zeros, "kv_len": lengths}, return_lse=True)["lse"]
    assert_allclose(np.exp(lse[:, 0, 0]), np.broadcast_to(lengths, 2), rtol=1e-5)


def test_views_of_batch_seq_heads_dim_need_no_copy():
    q, k, v = normal((3, 2, 70, 3, 16), "f16").swapaxes(2, 3)
    arrays, outputs = {"q": q, "k": k, "v": v}, {"o": np.zeros((2, 70, 3, 16), np.float16).swapaxes(1, 2)}
    plan = job_for("attention", arrays, outputs).plan
    assert (len(plan.launches), plan.scratch) == (1, {})
    dense = run("attention", {name: array.copy() for name, array in arrays.items()})["o"]
    assert_array_equal(run("attention", arrays, outputs)["o"], dense)


def test_causal_heads_that_do_not_fill_their_last_section():
    """So many keys put only a few heads in L2 at once. They are one row, repeated, and a window hides most."""
    keys = np.broadcast_to(normal((1, 7, 1, 8), "f16"), (1, 7, 200_000, 8))
    o = run("attention", {"q": normal((1, 7, 1, 8), "f16"), "k": keys, "v": keys}, causal=True, window=5)["o"]
    assert_allclose(o, keys[:, :, :1], rtol=2e-3)


@pytest.mark.parametrize(("q", "k"), [((0, 2, 3), (0, 2, 4)), ((1, 0, 3), (1, 0, 4)), ((1, 2, 0), (1, 2, 4))])
def test_empty_arrays(attend, q, k):
    o, lse = attend(np.ones((*q, 8)), np.ones((*k, 8)), np.ones((*k, 8)))
    assert (o.shape, lse.shape) == ((*q, 8), q)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "attend", [name for name in Attention.variants if name not in ("wgmma", "simt")], indirect=True
)
def test_no_keys(attend, causal):
    o, lse = attend(rows(1, 2), rows(), rows(), np.ones((2, 0), bool), causal=causal)
    assert (o.any(), lse.tolist()) == (False, [-INF, -INF])


def test_a_batch_past_the_limit_of_a_grids_other_axes():
    v = normal((65_536, 1, 1, 8), "f16")
    job = job_for("attention", arrays := {"q": 0 * v, "k": 0 * v, "v": v})
    if backend().name == "sim":  # which would take minutes over whole tiles of padding
        job = Job.of(job.problem, job.target, replace(job.config, tiles=Tiles(1, 16, 16)), job.layouts)
    assert_array_equal(check(job, arrays).operands.outputs["o"], v)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 3, "kv_len": (9, 4)}])
def test_flops_count_the_visible_scores(options):
    zeros = np.zeros((2, 3, 11, 8), np.float16)
    arrays = {"q": zeros[:, :, :6], "k": zeros}
    visible = np.exp(run("attention", arrays, return_lse=True, **options)["lse"]).round().sum()
    assert job_for("attention", arrays, **options).problem.flops() == 4 * 8 * visible


@pytest.mark.parametrize(
    ("error", "message", "arrays", "options"),
    [
        (UnsupportedError, "multiple of 8 up to 256", {}, {"head_dim": 12, "variant": "fused"}),
        (UnsupportedError, "multiple of 8 up to 256", {}, {"head_dim": 264, "variant": "fused"}),
        (UnsupportedError, "needs f16 or bf16", {}, {"dtype": "f64", "variant": "fused"}),
        (UnsupportedError, "needs sm_80 or later", {}, {"variant": "decode", "arch": "sm_75"}),
        (UnsupportedError, "needs sm_90", {}, {"variant": "wgmma", "arch": "sm_100"}),
        (InputError, "does not divide heads", {}, {"heads": 4, "kv_heads": 3}),
        (InputError, "window must be at least 1", {}, {"window": 0, "causal": True}),
        (InputError, "causal_align needs causal", {}, {"causal_align": "top-left"}),
        (InputError, "softcap must be above 0", {}, {"softcap": -1.0}),
        (InputError, "bias is bool.*as the mask", {"bias": np.ones(256, bool)}, {}),
        (InputError, "bias .*does not broadcast", {"bias": np.ones((3, 1, 256))}, {}),
        (InputError, "alibi .*does not broadcast", {"alibi": np.ones(3)}, {}),
        (InputError, "sinks .*does not broadcast", {"sinks": np.ones((1, 2))}, {}),
        (InputError, "kv_len holds 257", {}, {"kv_len": (257,)}),
        (InputError, "kv_len holds -1", {"kv_len": np.int32([-1])}, {}),
        (InputError, "one count for each of 3", {}, {"batch": 3, "kv_len": (1, 2)}),
        (InputError, "must be integer", {"kv_len": np.ones(1)}, {}),
        (InputError, "pass mask == 0", {"mask": np.zeros((256, 256))}, {}),
        (InputError, "does not broadcast", {"mask": np.ones((256, 255), bool)}, {}),
        (InputError, "must have 4 axes", {"q": normal((4, 8), "f16")}, {}),
        (InputError, "v has shape", {"k": normal((1, 1, 4, 8), "f16"), "v": normal((1, 1, 5, 8), "f16")}, {}),
        (InputError, "k is bf16", {"q": normal((1, 1, 4, 8), "f16"), "k": normal((1, 1, 4, 8), "bf16")}, {}),
    ],
)
def test_refusals(error, message, arrays, options):
    with pytest.raises(error, match=message):
        job_for("attention", arrays, **options)


@pytest.mark.parametrize(("options", "keys"), [({"kv_len": (100, 28)}, 128), ({"causal": True, "window": 9}, 18)])
def test_the_floor_counts_only_the_keys_that_are_seen(options, keys):
    job = job_for("attention", dtype="f16", batch=2, heads=1, seq=1, seq_kv=4096, head_dim=64, **options)
    assert job.moved_bytes == (2 * keys + 4) * 64 * 2 + 8 * ("kv_len" in options)
