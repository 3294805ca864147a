"""Values at the ends of the range, and NaN or infinity where they take no part, in every variant."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukit.dtypes import dtype_named
from gpukit.ops import OPS
from gpukit.ops.attention.kernels.spec import Tiles
from gpukit.ops.contract.frontend.semirings import INTEGER_INFINITY
from gpukit.ops.contract.kernels.spec import Tile
from tests.ops.cases import ONLY_TARGET
from tests.ops.running import check, configured, in_pages, job_for, normal

INF, NAN = np.inf, np.nan


def every_variant(op):
    return pytest.mark.parametrize("variant", OPS[op].variants)


def results(op, variant, arrays, config=None, **options):
    arrays, options = in_pages(arrays, options) if (op, variant) == ("attention", "simt") else (arrays, options)
    job = job_for(op, arrays, variant=variant, arch=ONLY_TARGET.get(variant), **options)
    outputs = check(configured(job, **config or {}), arrays).operands.outputs
    return [output.astype(np.float64) for output in outputs.values()]


@every_variant("softmax")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_softmax_whose_scaled_scores_would_overflow(variant, dtype):
    top = np.finfo(dtype).max
    x = np.array([[-top] * 4, [top] * 4, [top, -top, top, 0]], dtype)
    for scale, last in {2: [0.5, 0, 0.5, 0], -1e30: [0, 1, 0, 0], 0.3: [0.5, 0, 0.5, 0], 0: [0.25] * 4}.items():
        assert_allclose(results("softmax", variant, {"x": x}, scale=scale)[0], [[0.25] * 4] * 2 + [last], rtol=1e-6)


@every_variant("softmax")
def test_softmax_of_huge_scores_and_a_tiny_scale(variant):
    (y,) = results("softmax", variant, {"x": np.float32([3e38, -3e38])}, scale=2e-38)
    assert_allclose(y, [1 / (1 + np.exp(-12)), 1 / (1 + np.exp(12))], rtol=1e-5)


@every_variant("attention")
@pytest.mark.parametrize(("value", "scale"), [(133120, None), (70000, -0.37), (1e17, 0.3), (1, 1e30)])
def test_attention_of_huge_equal_scores_is_the_mean_of_v(variant, value, scale):
    """The last part of a decoding step is shorter than the others, so the parts' counts matter."""
    q, k = (np.full((1, 1, rows, 64), value, dtype_named("bf16").numpy) for rows in (3, 300))
    v = (np.arange(300)[:, None] // 30 + 0 * k).astype(k.dtype)
    o, lse = results("attention", variant, {"q": q, "k": k, "v": v}, scale=scale, return_lse=True)
    assert_allclose(o, 4.5, rtol=2**-7)
    assert_allclose(lse, 64 * float(q[0, 0, 0, 0]) ** 2 * (scale or 1 / 8), rtol=1e-6)


@every_variant("attention")
def test_attention_whose_maximum_turns_huge_on_the_way(variant):
    """Rows 0 and 1 meet a huge score in the first and the last step, row 2 two of them, and row 3 none."""
    q, k, v = np.zeros((1, 1, 4, 64), np.float16), normal((1, 1, 400, 64), "f16"), normal((1, 1, 400, 64), "f16", 1)
    k[..., :3], q[0, 0, 3, 3:] = 0, 0.5
    q[0, 0, range(3), range(3)] = k[0, 0, [0, 399, 100, 300], [0, 1, 2, 2]] = 60000
    (o,) = results("attention", variant, {"q": q, "k": k, "v": v})
    assert_allclose(o[0, 0, :3], [v[0, 0, 0], v[0, 0, 399], (v[0, 0, 100] + v[0, 0, 300]) / 2], atol=2e-3)


@every_variant("attention")
def test_attention_of_values_near_the_end_of_bf16(variant):
    """The fused kernels sum before they normalise, so their range is less. Past it, the verifier allows anything."""
    q, k = (np.zeros((1, 1, rows, 64), dtype_named("bf16").numpy) for rows in (3, 70))
    for value in (1e34, 1e37):
        (o,) = results("attention", variant, {"q": q, "k": k, "v": np.full_like(k, value)})
        if value < 1e36 / 70 or variant == "unfused":
            assert_allclose(o, value, rtol=2**-7)


UNSEEN = {
    "before the window": ({"window": 8}, np.s_[:273]),
    "before a window of several steps": ({"window": 200}, np.s_[:81]),
    "before the window and past kv_len": ({"window": 30, "kv_len": (150,)}, np.r_[:101, 150:300]),
    "after the last query": ({"causal_align": "top-left"}, np.s_[20:]),
}


@every_variant("attention")
@pytest.mark.parametrize("where", UNSEEN)
def test_attention_ignores_keys_that_no_query_sees(variant, where):
    options, unseen = UNSEEN[where]
    arrays = {"q": normal((1, 1, 20, 64), "f16"), "k": normal((1, 1, 300, 64), "f16", 1)}
    arrays["v"] = np.ones_like(arrays["k"])
    arrays["k"][:, :, unseen] = arrays["v"][:, :, unseen] = NAN
    masks = [{}, {"mask": np.ones((20, 300), bool)}]
    configs = [{"tiles": Tiles(warps, 16, 64)} for warps in (4, 12)] if variant == "wgmma" else [{}]
    for mask in masks:
        for config in configs:
            assert_allclose(results("attention", variant, arrays | mask, config, causal=True, **options)[0], 1, 2e-3)


@every_variant("attention")
def test_a_nan_in_v_reaches_the_queries_that_see_it_and_may_reach_no_other_column(variant):
    arrays = {name: normal((1, 1, 70, 64), "f16", seed) for seed, name in enumerate("qkv")}
    arrays["v"][0, 0, 40, 5] = NAN
    (o,) = results("attention", variant, arrays, causal=True)
    assert np.isnan(o[0, 0, 40:, 5]).all() and np.isfinite(np.delete(o, 5, axis=3)).all()


@every_variant("matmul")
def test_an_alpha_of_zero_reads_neither_a_nor_b(variant):
    arrays = {"a": np.full((8, 16), NAN, np.float16), "b": np.full((16, 8), INF, np.float16)}
    assert_array_equal(results("matmul", variant, arrays, alpha=0)[0], 0)
    assert_array_equal(results("matmul", variant, arrays | {"c": np.float16([7])}, alpha=0, beta=2)[0], 14)


@pytest.mark.parametrize("variant", ["naive", "direct", "tiled"])
@pytest.mark.parametrize(
    ("semiring", "dtype", "b", "wanted"),
    [
        ("log", "f4", [INF, 0], [1, INF]),
        ("log", "f8", [NAN, -0.0], [1, NAN]),
        ("min-plus", "f4", [-INF, 0], [1, -INF]),
        ("max-plus", "f4", [INF, 0], [1, INF]),
        ("max-min", "f4", [INF, 0], [0, 1]),
        ("min-plus", "i4", [-INTEGER_INFINITY, 0], [1, 1 - INTEGER_INFINITY]),
        ("max-plus", "i4", [INTEGER_INFINITY, -5], [-4, 1 + INTEGER_INFINITY]),
    ],
)
def test_a_skipped_term_is_dropped_whatever_its_other_factor(variant, semiring, dtype, b, wanted):
    arrays = {"a": np.array([1, 2], dtype), "b": np.array(b, dtype)}
    options = {"spec": "y[i]=a[i+r-1]*b[r]", "sizes": "i=2", "semiring": semiring}
    config = {"tile": Tile(16, 32, 4, 2, 4, 4)}  # quick to build
    assert_allclose(results("contract", variant, arrays, config, **options)[0], wanted, rtol=1e-7)


@pytest.mark.parametrize("variant", ["naive", "direct", "tiled", "mma"])
@pytest.mark.parametrize(("m", "n"), [(1, 38), (38, 1), (1, 1)])
def test_a_result_with_one_row_or_column_is_added_in_place_once(variant, m, n):
    c = np.zeros((m, n), np.float16)
    arrays = {"a": np.ones((m, 1), np.float16), "b": np.ones((1, n), np.float16), "c": c}
    job = job_for("matmul", arrays, {"y": c}, variant, beta=1)
    check(job, arrays | {"y": c})
    assert_array_equal(c, 1)
