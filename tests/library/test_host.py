"""The functions on host arrays. On a machine with a GPU they run there."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import gpukit
from gpukit.backends.cuda import Resident
from tests.library.cases import CASES, REFUSALS, numbers
from tests.standin.driver import the_driver

pytestmark = pytest.mark.filterwarnings("ignore::gpukit.SimulatorWarning")


def packed(array):
    """A big-endian field of a record, at an odd address."""
    field = np.zeros(array.shape, [("tag", "u1"), ("value", array.dtype.newbyteorder(">"))])["value"]
    field[...] = array
    return field


LAYOUTS = {
    "dense": np.copy,
    "fortran": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "packed": packed,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_each_function(case, layout):
    CASES[case](LAYOUTS[layout], lambda result: result)


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals(cause):
    with pytest.raises(gpukit.InputError, match=cause) as raised:
        REFUSALS[cause](lambda array: array)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: gpukit.ger(1, [1.0], [1.0], [[1.0]]), "a is written, so it must be an array, not list"),
        (lambda x: gpukit.transpose([[1], [1, 2]]), "x cannot be read as an array"),
        (lambda x: gpukit.transpose(x.astype(">c16")), "not supported"),
        (lambda x: gpukit.transpose(odd := packed(x), out=odd), "out is written, and overlaps x"),
        (lambda x: gpukit.transpose(x, out=np.broadcast_to(packed(x), x.shape)), "out is read-only"),
        (lambda x: gpukit.softmax(x.astype("f2"), out=x), "out_dtype chooses"),
        (lambda x: gpukit.ger(None, x[0], x[1], x.copy()), "alpha must have a value"),
        (lambda x: gpukit.matmul(x, x, alpha=None), "alpha must have a value"),
        (lambda x: gpukit.permute(x, None), "axes must have a value"),
        (lambda x: gpukit.contract(None, x, x), "spec must have a value"),
        (lambda x: gpukit.softmax(np.ma.masked_less(x, 0)), "x is a masked array"),
        (lambda x: gpukit.matmul(x, SimpleNamespace(todense=x.copy)), r"b is sparse.*pass b.todense\(\)"),
        (lambda x: gpukit.matmul(x, "b.npy"), "b must be an array, not str"),
        (lambda x: gpukit.matmul({"weight": x}, x), "a must be an array, not dict"),
        (lambda x: gpukit.transpose(x, backend="metal"), "unknown backend"),
        (lambda x: gpukit.softmax(x, out=np.broadcast_to(x.copy(), x.shape)), "out is read-only"),
        (lambda x: gpukit.softmax(x, out_dtype=object), "unknown dtype"),
        (lambda x: gpukit.softmax(x, scale=[1, 2]), "scale must be a finite number"),
    ],
)
def test_refusals_on_the_host(call, cause):
    with pytest.raises(gpukit.InputError, match=cause):
        call(numbers(2, 2))


@pytest.mark.parametrize("spelling", ["bf16", "bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_a_dtype_in_any_spelling(spelling):
    assert gpukit.softmax(numbers(4), out_dtype=spelling).dtype == ml_dtypes.bfloat16


def test_pythons_float_is_what_numpy_takes_it_for():
    assert gpukit.softmax(numbers(4), out_dtype=float).dtype == np.float64


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_a_numpy_scalar_keeps_its_exact_value(dtype):
    for alpha in (dtype(0.1), np.array(0.1, dtype)):
        assert gpukit.ger(alpha, [1.0], [1.0], np.zeros((1, 1))).item() == float(alpha)


def test_default_integers_are_refused_with_the_way_out():
    whole = np.ones((1, 1, 1, 1), int)
    real = numbers(1, 1, 1, 1)
    for call in (gpukit.matmul, gpukit.conv2d, lambda a, b: gpukit.contract("...k,...k", a, b)):
        for pair in ((whole, real), (real, whole)):
            with pytest.raises(gpukit.UnsupportedError, match="not i64; convert the array to int32 or float64"):
                call(*pair)
    with pytest.raises(gpukit.UnsupportedError, match="convert the array to float32"):
        gpukit.softmax(whole)


def test_out_is_exactly_c_whatever_stride_an_axis_of_one_has():
    a = numbers(1, 3)
    b = numbers(3, 4)
    row = np.ones(4, np.float32)
    gpukit.matmul(a, b, beta=1, c=row[None], out=row.reshape(1, 4))
    np.testing.assert_allclose(row, (a @ b)[0] + 1, atol=1e-6)


def test_a_result_that_cannot_fit():
    column = np.broadcast_to(np.float32(1), (10**6, 1))
    with pytest.raises(gpukit.TooLargeError, match="has room for"):
        gpukit.matmul(column, column.T)


def test_arch_and_variant_choose_the_kernel():
    a = numbers(64, 64, dtype=np.float16)
    result = gpukit.matmul(a, a, variant="wgmma", arch="sm_90", backend="sim")
    np.testing.assert_allclose(result, a.astype(float) @ a, rtol=1e-3, atol=1e-3)
    with pytest.raises(gpukit.UnsupportedError, match="sm_90"):
        gpukit.matmul(a, a, variant="wgmma", arch="sm_80", backend="sim")


def test_pytorch_cpu_tensors(torch):
    x = torch.randn(6, 10).bfloat16().T
    assert torch.equal(gpukit.transpose(x), x.T)
    assert gpukit.softmax(x, mask=np.ones(6, bool), out_dtype=torch.float32).dtype == torch.float32
    assert gpukit.transpose(torch.empty(0, 3)).shape == (3, 0)

    weight = torch.nn.Parameter(torch.ones(3, 3))
    loss = (weight * weight).sum()
    with torch.no_grad():
        assert gpukit.ger(2, torch.ones(3), torch.ones(3), weight) is weight
    assert weight.tolist() == [[3] * 3] * 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    odd = {"sparse": x.to_sparse(), "conjugated": torch.ones(2, 2).cfloat().conj()}
    for cause, tensor in {**odd, "not supported": x.to(torch.float8_e5m2fnuz)}.items():
        with pytest.raises(gpukit.InputError, match=cause):
            gpukit.transpose(tensor)
    with pytest.raises(gpukit.InputError, match="b is on meta"):
        gpukit.matmul(x, x.T.to("meta"))
    with pytest.raises(gpukit.InputError, match="x has no memory of its own"):
        torch.vmap(gpukit.softmax)(x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_off_its_elements_boundary_is_copied(torch, dtype):
    """As safetensors maps them, after a header or a tensor of odd length."""

    def unaligned():
        tensor = torch.frombuffer(bytearray(64), dtype=getattr(torch, dtype), offset=1, count=6)
        assert tensor.data_ptr() % 2
        return tensor

    x = unaligned().view(2, 3)
    x.copy_(torch.arange(6).view(2, 3))
    assert torch.equal(gpukit.transpose(x), x.T)
    out = unaligned().view(3, 2)
    assert gpukit.transpose(x, out=out) is out
    assert out.tolist() == [[0, 3], [1, 4], [2, 5]] and out._version > 0
    with pytest.raises(gpukit.InputError, match="overlaps x"):
        gpukit.transpose(x, out=x.view(3, 2))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_a_tangent_is_never_dropped(torch):
    forward_ad = torch.autograd.forward_ad
    x = torch.ones(2, 2)
    with forward_ad.dual_level(), torch.no_grad():  # no_grad leaves forward mode on
        dual = forward_ad.make_dual(x.clone(), x)
        with pytest.raises(gpukit.InputError, match="x is a dual tensor"):
            gpukit.softmax(dual)
        with pytest.raises(gpukit.InputError, match="out is a dual tensor"):
            gpukit.softmax(x, out=dual)
        assert gpukit.softmax(forward_ad.unpack_dual(dual).primal).tolist() == [[0.5, 0.5], [0.5, 0.5]]
    with pytest.raises(gpukit.InputError, match="x is a dual tensor"):
        torch.func.jvp(gpukit.softmax, (x,), (x,))


@pytest.mark.standin(devices=0)
def test_with_no_gpu_there_is_one_warning_at_the_callers_line():
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        gpukit.transpose(numbers(2, 2), backend="sim")
        assert not heard
        for _ in range(2):
            gpukit.transpose(numbers(2, 2))
    assert [(each.category, each.filename) for each in heard] == [(gpukit.SimulatorWarning, __file__)]
    with pytest.raises(gpukit.MissingError, match="needs an NVIDIA GPU"):
        gpukit.transpose(numbers(2, 2), backend="cuda")


@pytest.mark.standin
def test_on_a_gpu_with_no_warning():
    warnings.simplefilter("error")
    for case in CASES.values():
        case(LAYOUTS["reversed"], lambda result: result)
    assert the_driver().calls["cuLaunchKernel"] >= len(CASES) and not the_driver().memory.regions


@pytest.mark.standin
def test_two_threads_may_write_views_that_interleave():
    x = numbers(4, 6)
    whole = np.zeros((6, 8), np.float32)
    both = threading.Barrier(2)
    fetch = Resident.fetch

    def fetch_together(resident):
        both.wait(30)  # each has uploaded before either downloads
        fetch(resident)

    Resident.fetch = fetch_together
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda start: gpukit.transpose(x, out=whole[:, start::2]), range(2)))
    assert np.array_equal(whole, x.T.repeat(2, axis=1))


def test_threads_on_the_simulator():
    inputs = [numbers(40 + index % 3, 50) + index for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: gpukit.matmul(x, x.T, backend="sim"), inputs)
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result, x @ x.T, rtol=1e-4, atol=1e-4)
