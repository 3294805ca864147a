"""Every semiring and type, their special values, merging into c, and the winners' indices."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.dtypes import dtype_named
from gpukit.errors import InputError, UnsupportedError
from gpukit.ops.contract.frontend.semirings import INTEGER_INFINITY as NO_EDGE
from gpukit.ops.contract.kernels.spec import Tile
from tests.ops.contract.oracles import SEMIRINGS, by_loops, whole_numbers
from tests.ops.running import check, configured, job_for, normal, run

INF, NAN = np.inf, np.nan
PICKING = ["min-plus", "max-plus", "max-min"]
# A variant, and the parts that its depth is split into: few are merged by a thread, and many by a warp.
# With three parts, `tiled` finds any indices in two passes.
PATHS = [("naive", 1), ("direct", 1), ("direct", 64), ("tiled", 1), ("tiled", 3)]
SMALL_TILE = Tile(16, 32, 4, 2, 4, 4)  # quick to build


def on_path(path, arrays, **options):
    job = job_for("contract", arrays, variant=path[0], **options)
    rescan = path == ("tiled", 3) and "indices" in job.layouts
    job = configured(job, splits=path[1], tile=SMALL_TILE, rescan=rescan)
    return check(job, arrays).operands.outputs


@pytest.mark.parametrize("variant", ["direct", "tiled"])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_every_semiring_against_loops(semiring, variant):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, (9, 36)) * (rng.random((9, 36)) < 0.1), whole_numbers(rng, (36, 12))
    wanted, _ = by_loops("ij", [(a, "ik"), (b, "kj")], {"i": 9, "j": 12, "k": 36}, semiring)
    got = on_path((variant, 1), {"a": a, "b": b}, semiring=semiring)["y"]
    np.testing.assert_allclose(got, wanted, atol=1e-5 if semiring == "log" else 0)


@pytest.mark.parametrize("variant", ["direct", "tiled"])
@pytest.mark.parametrize(
    ("semiring", "a", "b", "out", "result"),
    [
        ("sum-prod", "f16", "bf16", None, "f32"),
        ("sum-prod", "i8", "f16", None, "f16"),
        ("sum-prod", "u8", "i8", None, "i32"),
        ("sum-prod", "i32", "f32", None, "f64"),
        ("sum-prod", "i8", "i8", "f32", "f32"),
        ("min-plus", "bf16", "bf16", None, "bf16"),
        ("min-plus", "i16", "i32", None, "i32"),
        ("max-plus", "f64", "f16", "f32", "f32"),
        ("max-min", "u8", "u8", None, "i32"),
        ("or-and", "bool", "bool", None, "bool"),
        ("or-and", "f16", "i8", "u8", "u8"),
        ("log", "f64", "f64", None, "f64"),
    ],
)
def test_types_may_differ(semiring, a, b, out, result, variant):
    options = {"dtype": a, "b_dtype": b, "semiring": semiring} | ({"out_dtype": out} if out else {})
    y = on_path((variant, 1), {}, sizes="i=9,j=16,k=48", accumulate=True, **options)["y"]
    assert y.dtype == dtype_named(result).numpy and len(np.unique(y)) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"semiring": "log", "dtype": "i32"}, "make out_dtype a float type"),
        ({"out_dtype": "i32"}, "cannot be i32"),
        ({"dtype": "i8", "out_dtype": "i8"}, "cannot be i8"),
        ({"b_dtype": "c64"}, "not c64"),
        ({"return_indices": True}, "a semiring that picks a term"),
        ({"dtype": "f16", "semiring": "max-plus", "variant": "mma"}, "sum of products"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        job_for("contract", **options)


# A row's three terms are its elements times `b`. Then comes c, the result, and the winner.
SPECIAL = {
    ("sum-prod", "f32", 1): [
        ([INF, 1, 1], 0, INF, None),
        ([INF, -INF, 1], 0, NAN, None),
        ([1, 2, 3], NAN, NAN, None),
        ([1, 2, 3], 4, 10, None),
    ],
    ("sum-prod", "i32", 2**16): [([2**15, 2**15, 1], 5, 2**16 + 5, None)],
    ("min-plus", "f32", -0.0): [
        ([INF, INF, INF], INF, INF, -1),
        ([NAN, NAN, NAN], NAN, INF, -1),
        ([NAN, 2, 2], INF, 2, 1),
        ([3, 2, 1], NAN, 1, 2),
        ([3, 2, 1], 1, 1, -1),
        ([3, -INF, -INF], 0, -INF, 1),
        ([1, 0.0, -0.0], 1, 0.0, 1),
    ],
    ("max-plus", "f16", -1): [([-1, -1, -1], -INF, -2, 0), ([-INF, NAN, 3], NAN, 2, 2), ([1, 2, 3], 5, 5, -1)],
    ("max-min", "f32", 4): [([NAN, 1, NAN], -INF, 1, 1), ([3, 9, INF], NAN, 4, 1), ([-0.0, 0.0, -1], -1, 0.0, 0)],
    ("min-plus", "i32", -1000): [
        ([NO_EDGE, 2**31 - 1, NO_EDGE], 2**31 - 1, NO_EDGE, -1),
        ([NO_EDGE, 2**29 - 1, NO_EDGE], NO_EDGE, 2**29 - 1001, 1),
        ([5, 4, 4], -996, -996, -1),
    ],
    ("min-plus", "i32", 2**31 - 1): [([2**31 - 1, NO_EDGE, -5], NO_EDGE, NO_EDGE, -1), ([1, 2, 3], 7, 7, -1)],
    ("max-plus", "i32", -(2**31)): [([-(2**31), -NO_EDGE, 5], -(2**31), -NO_EDGE, -1)],
    ("max-min", "i32", 2**31 - 1): [([-(2**31), 2**31 - 1, 0], 0, 2**31 - 1, 1)],
    ("or-and", "f32", 0.5): [([0, -0.0, 0], 0, 0, None), ([0, NAN, 0], 0, 1, None), ([0, 0, 0], -3, 1, None)],
    ("log", "f32", 0): [
        ([-INF, -INF, -INF], -INF, -INF, None),
        ([-INF, 5, -INF], -INF, 5, None),
        ([-INF, -INF, -INF], 5, 5, None),
        ([1e30, -1e30, 1e30], 0, 1e30, None),
        ([-1e30, -INF, -2e30], -INF, -1e30, None),
        ([INF, INF, 1], INF, INF, None),
        ([NAN, 1, 1], 0, NAN, None),
        ([1, 1, 1], NAN, NAN, None),
        ([NAN, INF, 1], 0, INF, None),
    ],
}


@pytest.mark.parametrize("path", PATHS, ids=str)
@pytest.mark.parametrize(("semiring", "dtype", "b"), SPECIAL)
def test_special_values(semiring, dtype, b, path):
    a, c, wanted, winners = zip(*SPECIAL[semiring, dtype, b], strict=True)
    typed = functools.partial(np.array, dtype=dtype_named(dtype).numpy)
    arrays = {"a": typed(a), "b": typed([b] * 3), "c": typed(c)}
    got = on_path(path, arrays, spec="ik,k", semiring=semiring, return_indices=semiring in PICKING)
    np.testing.assert_array_equal(got["y"], typed(wanted))
    assert not np.signbit(got["y"][got["y"] == 0]).any()
    assert semiring not in PICKING or got["indices"].tolist() == list(winners)


def test_c_is_rounded_before_it_competes():
    arrays = {"a": np.float32([[1]]), "b": np.float32([[0]]), "c": np.float64([[1 + 2.0**-40]])}
    assert run("contract", arrays, semiring="min-plus", return_indices=True)["indices"].item() == -1


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_the_lowest_index_wins_a_tie_whatever_the_strides(path):
    """Each row has a few best terms, among 600 that lie in memory in another order than the spec's."""
    rng = np.random.default_rng(0)
    a = np.asfortranarray(rng.random((20, 30, 9)) < 0.01, np.float32).transpose(2, 0, 1)
    arrays = {"a": np.ascontiguousarray(a.swapaxes(1, 2)).swapaxes(1, 2), "b": np.ones((20, 30), np.float32)}
    got = on_path(path, arrays, spec="ikl,kl", semiring="max-plus", return_indices=True)
    assert got["indices"].tolist() == a.reshape(9, -1).argmax(1).tolist()


@pytest.mark.parametrize(("dtype", "order", "depth"), [("f4", "C", 20), ("i4", "F", 19), ("f2", "C", 24)])
def test_winners_are_found_in_two_passes(dtype, order, depth):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 8, shape).astype(dtype, order) for shape in ((19, depth), (depth, 36)))
    arrays = {"a": a, "b": b}
    job = job_for("contract", arrays, variant="tiled", semiring="min-plus", return_indices=True)
    got = check(configured(job, splits=1, tile=SMALL_TILE, rescan=True), arrays).operands.outputs
    np.testing.assert_array_equal(got["indices"], (a[:, :, None] + b).argmin(axis=1))


@pytest.mark.parametrize(("m", "dtype", "variant"), [(1, "f32", "direct"), (32, "f32", "tiled"), (32, "f16", "mma")])
def test_a_long_depth_is_split_and_summed_in_a_fixed_order(m, dtype, variant):
    arrays = {"a": normal((m, 4100), dtype), "b": normal((4100, 32), dtype, seed=1)}
    job = job_for("matmul", arrays, out_dtype="f32")
    assert job.config.variant == variant and job.config.splits > 1 and "atom" not in "".join(job.ptx)
    first, last = (
        check(job, arrays, on=Simulator(replace(OWN_KERNELS, order=order))).operands.outputs["y"]
        for order in ("first-warp", "last-warp")
    )
    assert first.tobytes() == last.tobytes()


@pytest.mark.parametrize(("dtype", "no_edge"), [(np.float32, INF), (np.int32, NO_EDGE)])
def test_repeated_squaring_is_floyd_warshall(dtype, no_edge):
    rng, n = np.random.default_rng(0), 44
    height = rng.integers(0, 50, n)  # which makes some edges negative, and no cycle
    wanted = np.where(rng.random((n, n)) < 0.05, rng.integers(1, 20, (n, n)) + height[:, None] - height, INF)
    np.fill_diagonal(wanted, 0)
    distances = np.minimum(wanted, no_edge).astype(dtype)
    for k in range(n):
        wanted = np.minimum(wanted, wanted[:, k, None] + wanted[k])
    for _ in range(6):
        distances = run("contract", {"a": distances, "b": distances}, semiring="min-plus")["y"]
    assert np.isinf(wanted).any() and (wanted < 0).any()
    np.testing.assert_array_equal(distances, np.minimum(wanted, no_edge))


def test_a_large_filter_numbers_its_terms_in_order():
    a, b = (whole_numbers(np.random.default_rng(0), shape) for shape in ((9, 10), (5, 4)))
    _, winners = by_loops("pq", [(a, ["p+r-1", "q+s"]), (b, "rs")], {"p": 7, "q": 8, "r": 5, "s": 4}, "max-plus")
    options = {"spec": "y[p,q] = a[p+r-1,q+s] * b[r,s]", "sizes": "p=7,q=8", "semiring": "max-plus"}
    assert (run("contract", {"a": a, "b": b}, return_indices=True, **options)["indices"] == winners).all()
