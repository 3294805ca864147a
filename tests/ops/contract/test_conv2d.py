"""conv2d against plain loops."""

import numpy as np
import pytest

from gpukit.bench.configs import read_config
from gpukit.errors import InputError
from gpukit.ops import OPS
from tests.ops.cases import pick
from tests.ops.contract.oracles import SEMIRINGS, by_loops, our_reference, whole_numbers
from tests.ops.running import check, job_for, run, scattered


def drawn(seed, semiring=None):
    """Arrays, options, and the result."""
    rng = np.random.default_rng(seed)
    groups, c, k = pick(rng, (1, 1, 1), (1, 3, 2), (1, 8, 4), (2, 2, 3), (4, 1, 1), (3, 1, 2))
    n, height, width, r, s = pick(rng, 1, 2), pick(rng, 5, 6), pick(rng, 5, 7), pick(rng, 1, 2, 3), pick(rng, 1, 3)
    stride, padding, dilation = ((pick(rng, *own), pick(rng, *own)) for own in ((1, 2, 3), (0, 1, 2), (1, 1, 2)))
    x, w = whole_numbers(rng, (n, height, width, groups * c)), whole_numbers(rng, (r, s, c, groups * k))
    p = len(range(-padding[0], height + padding[0] - dilation[0] * (r - 1), stride[0]))
    q = len(range(-padding[1], width + padding[1] - dilation[1] * (s - 1), stride[1]))
    window = [f"{stride[d]}*{'pq'[d]} + {dilation[d]}*{'rs'[d]} - {padding[d]}" for d in (0, 1)]
    extents = {"n": n, "p": p, "q": q, "k": groups * k, "r": r, "s": s, "c": c}
    semiring = semiring or pick(rng, *SEMIRINGS)
    wanted, _ = by_loops("npqk", [(x, ["n", *window, f"k // {k} * {c} + c"]), (w, "rsck")], extents, semiring)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "semiring": semiring}
    return {"x": scattered(rng, x), "w": scattered(rng, w)}, options, wanted


def test_the_reference_agrees_with_loops():
    for seed in range(60):
        arrays, options, wanted = drawn(seed)
        got = our_reference(OPS["conv2d"].create(options, arrays), arrays)["y"]
        np.testing.assert_allclose(got, wanted, atol=1e-12, err_msg=str(options))


@pytest.mark.parametrize("seed", range(10))
def test_kernels_agree_with_loops(seed):
    variant = (None, "mma", "direct", "tiled", "naive")[seed % 5]
    arrays, options, wanted = drawn(seed, "sum-prod" if variant == "mma" else None)
    got = run("conv2d", arrays, variant=variant, precision="tf32" if variant == "mma" else "full", **options)["y"]
    np.testing.assert_allclose(got, wanted, atol=1e-4, err_msg=str(options))


@pytest.mark.parametrize(
    ("options", "heights", "widths"),
    [
        ({"padding": "same"}, (1, 2), (1, 1)),
        ({"padding": "same", "dilation": (3, 2), "variant": "tiled"}, (4, 5), (2, 2)),
        ({"padding": (0, 1, 2, 5), "stride": (2,), "variant": "mma"}, (2, 5), (0, 1)),
        ({"padding": "valid"}, (0, 0), (0, 0)),
    ],
    ids=str,
)
def test_padding_is_a_padded_copy(options, heights, widths):
    rng = np.random.default_rng(0)
    x, w = whole_numbers(rng, (2, 6, 7, 2), "f2"), whole_numbers(rng, (4, 3, 2, 3), "f2")
    arrays = {"x": np.pad(x, [(0, 0), heights, widths, (0, 0)]), "w": w}
    unpadded = OPS["conv2d"].create({name: options.get(name) for name in ("stride", "dilation")}, arrays)
    np.testing.assert_array_equal(run("conv2d", {"x": x, "w": w}, **options)["y"], our_reference(unpadded, arrays)["y"])


def test_a_config_sweeps_over_every_form_of_padding(tmp_path):
    (path := tmp_path / "c.yaml").write_text("op: conv2d\npadding: [[same], [valid], [2], [1, 2], [0, 1, 2, 3]]\n")
    sizes = [case.problem().layouts()["y"].shape[1:3] for case in read_config(path)]
    assert sizes == [(16, 16), (14, 14), (18, 18), (16, 18), (19, 15)]


@pytest.mark.parametrize(("arch", "variant"), [("sm_80", "mma"), ("sm_90", "wgmma")])
def test_a_patch_embedding_is_a_matrix_product(arch, variant):
    """A row of a patch is one run of 24 elements, so the three channels need no padded copy."""
    sizes = {"shape": (2, 17, 32, 3), "filter": (8, 8, 64), "stride": (8,)}
    job = job_for("conv2d", None, None, variant, arch, dtype="f16", bias=True, **sizes)
    nest = job.problem.task(job.layouts, job.target).nest
    assert [nest.extents[axis] for axis in nest.depth] == [8, 24] and nest.operands["x"].widest(nest.depth[-1]) == 8
    check(job)


def test_max_pooling_never_takes_the_padding_for_zero():
    arrays = {"x": -np.arange(1, 17, dtype="f4").reshape(1, 4, 4, 1), "w": np.zeros((3, 3, 1, 1), "f4")}
    y = run("conv2d", arrays, stride=(2,), padding=(1,), semiring="max-plus")["y"]
    assert y.squeeze().tolist() == [[-1, -2], [-5, -6]]


@pytest.mark.parametrize(
    ("x", "w", "y"), [((0, 3, 3, 2), (3, 3, 2, 4), (0, 1, 1, 4)), ((1, 3, 3, 0), (3, 3, 0, 4), (1, 1, 1, 4))]
)
def test_no_images_or_no_channels(x, w, y):
    got = run("conv2d", {"x": np.ones(x, "f4"), "w": np.ones(w, "f4")})["y"]
    np.testing.assert_array_equal(got, np.zeros(y, "f4"), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 5}, "must divide C = 32 and K = 32"),
        ({"dilation": (1, 8)}, "spans 17 along W, and the padded image only 16"),
        ({"stride": (1, 1, 1)}, "needs 1 or 2 numbers"),
        ({"shape": (16, 16, 3)}, "needs 4 numbers"),
        ({"padding": (2**24,)}, "must be below"),
        ({"padding": (1, 1, 1)}, "needs 1 or 2 or 4 numbers"),
        ({"padding": "full"}, "padding must be same, valid, or a list"),
        ({"padding": ((0, 1), (0, 1))}, "padding must be same, valid, or a list"),
        ({"padding": "same", "stride": (1, 2)}, "same needs a stride of 1"),
        ({"arrays": {"x": np.ones((1, 4, 4, 6), "f4"), "w": np.ones((3, 3, 4, 8), "f4")}}, "6 channels.* takes 4"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        job_for("conv2d", **options)


@pytest.mark.parametrize(
    ("shape", "filter", "groups", "rolled"),
    [((1, 12, 14, 8), (5, 4, 8), 8, "r"), ((1, 9, 9, 32), (3, 3, 32), 8, "r"), ((1, 40, 40, 1), (4, 5, 1), 1, "s")],
)
def test_a_large_filter_is_unrolled_a_line_at_a_time(shape, filter, groups, rolled):
    job = job_for("conv2d", shape=shape, filter=filter, groups=groups, padding=(1,))
    assert job.config.block.rolled == rolled
    check(job)
