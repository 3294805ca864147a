"""einsum against NumPy's, and under the other semirings against the whole grid of terms."""

import functools
import itertools
import math
import string

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukit
from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.library import host
from gpukit.library.calls import op_request
from gpukit.library.einsum import EINSUM, OPERAND_NAMES
from tests.ops.cases import pick
from tests.ops.contract.oracles import random_einsum, whole_numbers
from tests.ops.running import normal, scattered

einsum = functools.partial(gpukit.einsum, backend="sim")


@pytest.fixture(autouse=True)
def sanitized(monkeypatch):
    """A step that read scratch before it was written would then be a finding."""

    def run(backend, plan, buffers):
        assert Simulator(OWN_KERNELS).run(plan, buffers).findings == []

    monkeypatch.setattr(host, "_run", run)


def planned(spec, *shapes, dtype="f2", arch="sm_90"):
    arrays = {name: np.empty(shape, dtype) for name, shape in zip(OPERAND_NAMES, shapes, strict=False)}
    return op_request(EINSUM, {"spec": spec, "operands": len(shapes)}, None, arch).plan(arrays, None)


def terms(call):
    return sum(math.prod(job.problem.loops().extents.values()) for job in call.jobs)


def chain(sizes):
    """The spec and the shapes of a product of matrices."""
    letters = string.ascii_letters[: len(sizes)]
    return ",".join(map("".join, itertools.pairwise(letters))), *itertools.pairwise(sizes)


def test_random_specs_agree_with_numpy():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        spec, shapes = random_einsum(rng, sizes=(1, 2, 3, 4, 5), operands=pick(rng, 1, 1, 2, 3, 3, 4, 5))
        operands = [scattered(rng, whole_numbers(rng, shape)) for shape in shapes]
        assert_array_equal(einsum(spec, *operands), np.einsum(spec, *operands), f"{spec} {shapes}", strict=True)


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("", [()]),
        ("ii", [(4, 4)]),
        ("iji->ij", [(3, 2, 3)]),
        ("b...Aa", [(2, 1, 3, 4, 5)]),
        ("ij->ji", [(0, 3)]),
        (" i , j , i -> j ", [(0,), (3,), (1,)]),
        ("ab,bc,cd,de,ef,fg,gh,hi,ij,ja,k->k", [(2, 2)] * 10 + [(3,)]),
    ],
    ids=str,
)
def test_traces_diagonals_transposes_and_a_long_ring(spec, shapes):
    rng = np.random.default_rng(0)
    operands = [whole_numbers(rng, shape, "f8") for shape in shapes]
    assert_array_equal(einsum(spec, *operands), np.einsum(spec, *operands), strict=True)


@pytest.mark.parametrize(
    ("semiring", "plus", "times", "dtype"),
    [
        ("sum-prod", np.add, np.multiply, "i1"),
        ("min-plus", np.minimum, np.add, "i4"),
        ("max-plus", np.maximum, np.add, "f2"),
        ("max-min", np.maximum, np.minimum, "f4"),
        ("max-min", np.maximum, np.minimum, "i1"),
        ("or-and", np.logical_or, np.logical_and, "?"),
        ("log", np.logaddexp, np.add, "f8"),
    ],
)
def test_every_semiring(semiring, plus, times, dtype):
    """Only a has the axis x, so it is first summed alone, against the semiring's one."""
    rng = np.random.default_rng(3)
    draw = (lambda shape: rng.random(shape) < 0.4) if dtype == "?" else (lambda shape: rng.integers(-40, 41, shape))
    a, b, c = (draw(shape) for shape in ((5, 2, 3), (3, 2), (2, 4)))
    grid = times(times(a[:, :, :, None, None], b[:, :, None]), c)
    wanted = plus.reduce(grid.reshape(5, -1, 4), axis=1)
    assert wanted.min() < wanted.max()
    y = einsum("ixj,jk,kl->il", *(each.astype(dtype) for each in (a, b, c)), semiring=semiring)
    assert y.dtype == ("i4" if dtype == "i1" else dtype)
    assert_allclose(y, wanted, rtol=1e-13)


def test_a_chain_of_halves_stays_on_wgmma():
    spec, *shapes = chain([24, 16, 40, 32])
    assert [job.config.variant for job in planned(spec, *shapes).jobs] == ["wgmma"] * 2
    rng = np.random.default_rng(0)
    a, b, c = (whole_numbers(rng, shape, "f2") for shape in shapes)
    assert_array_equal(einsum(spec, a, b, c, arch="sm_90"), (a.astype(float) @ b @ c).astype("f2"), strict=True)


def test_out_dtype_widens_the_results_on_the_way():
    """The first step gives 2049, which is no f16."""
    operands = np.float16([2048, 1]), np.ones(2, "f2"), np.ones(3, "f2")
    assert einsum("i,i,j->j", *operands).tolist() == [2048] * 3
    assert einsum("i,i,j->j", *operands, out_dtype="f32").tolist() == [2049] * 3


def test_the_order_is_the_textbooks():
    """The usual example of matrix-chain ordering, whose best is (A (B C)) ((D E) F)."""
    assert terms(planned(*chain([30, 35, 15, 5, 10, 20, 25]))) == 15125


@pytest.mark.parametrize("matrices", [4, 30])
def test_matrices_times_a_vector_never_multiply_two_matrices(matrices):
    call = planned(*chain([64] * (matrices + 1) + [1]))
    assert terms(call) == matrices * 64 * 64
    assert len(call.plan.scratch) == 2


def test_an_axis_that_one_operand_has_is_summed_first():
    assert terms(planned("ij,kl->", (50, 50), (50, 50))) == 2 * 50 * 50 + 1


def test_a_transpose_is_a_permute():
    assert [job.problem.op for job in planned("ijk->kij", (8, 9, 10)).jobs] == ["permute"]


def test_a_byte_swapped_operand_and_a_strided_out():
    a = normal((3, 4))
    out = np.zeros((4, 2), np.float32)[::-1, 0]
    assert einsum("ij->j", a.astype(">f4"), out=out) is out
    assert_allclose(out, a.sum(0), rtol=1e-6)


SQUARE = normal((2, 2))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("ij,jk", SQUARE), {}, "operands is 2 in the spec, and 1 here"),
        (("ij",), {}, "operands is 1 in the spec, and 0 here"),
        ((SQUARE, [0, 1]), {}, "spec comes first, and must be a string"),
        (("ij,jk", SQUARE, None), {}, "operand 1 must be an array"),
        (("ij,jk,kl", SQUARE, SQUARE, normal((3, 2))), {}, "axis k is 2 in operand 1 and 3 in operand 2"),
        (("ijk", SQUARE), {}, "operand 0 has shape"),
        (("ij->k", SQUARE), {}, "k is in no operand"),
        (("y[i] = a[i]", SQUARE), {}, "bad spec at column 2"),
        (("," * 63, *[SQUARE[0, 0]] * 64), {}, "above the limit of 63"),
        (("i", [1, 2]), {}, "operand 0 is i64; convert it"),
        (("ij", SQUARE), {"semiring": "plus"}, "unknown semiring"),
        (("ij", SQUARE), {"out": normal(2)}, "out has shape"),
        (("ij", SQUARE), {"out": normal((2, 2), "f16")}, "out is f16"),
        (("ij", SQUARE), {"out_dtype": "i32"}, "result cannot be i32"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(arguments, options, message):
    with pytest.raises(gpukit.GpukitError, match=message):
        einsum(*arguments, **options)


def test_results_on_the_way_must_fit_in_memory():
    side = np.broadcast_to(np.float32(1), (2**13, 2**13))
    with pytest.raises(gpukit.TooLargeError, match="memory"):
        einsum("ij,ik,il,jk,jl,kl->", *[side] * 6)
