"""The public builder's functions, vector accesses, atomics, reductions and grids."""

import numpy as np
import pytest

import gpukit
from gpukit import kernel
from gpukit.backends.ptxas import assemble
from gpukit.kernel import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    U8,
    U32,
    Kernel,
    atomic,
    atomic_cas,
    load_vector,
    store_vector,
)
from gpukit.targets import TARGETS
from tests.library import posing
from tests.ptx.kit import assert_same, awkward

# Each function's reference, and the ulps that it may be off where the simulator stands in for approximate instructions.
FUNCTIONS = {
    "sqrt": (np.sqrt, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "exp": (np.exp, 4),
    "log": (np.log, 4),
    "tanh": (np.tanh, 5),
}
OPERATIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def run_clean(k, blocks, **arguments):
    assert k.sanitize(blocks, **arguments) == []


def assert_assembles(k):
    assert assemble(k._built().entry, TARGETS["sm_80"]).registers > 0


def applied(dtype, names):
    k = Kernel("applied", 256, arch="sm_75")
    i = k.block * 256 + k.thread
    x = k.input("x", dtype)[i]
    for name in names:
        k.output(name, dtype)[i] = getattr(kernel, name)(x)
    return k


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_function_over_its_whole_range(name, dtype):
    rng = np.random.default_rng(0)
    limits = np.finfo(dtype.numpy)
    any_bits = rng.integers(0, 256, 2048 * dtype.size, np.uint8).view(dtype.numpy)
    near_one = 1 + rng.standard_normal(1024) * 2.0 ** rng.integers(-30, 0, 1024)
    exponents = rng.uniform(-1.1, 1.1, 4096) * np.log(limits.max)
    extremes = np.resize([limits.max, limits.smallest_subnormal, -limits.max, limits.smallest_normal], 256)
    reference, ulps = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        x = np.concatenate([awkward(dtype), any_bits, near_one, exponents, extremes], dtype=dtype.numpy)
        x[np.isnan(x)] = np.nan  # NumPy warns of signalling ones
        run_clean(applied(dtype, [name]), len(x) // 256, x=x, **{name: (y := np.zeros_like(x))})
        exact = reference(x.astype(np.longdouble))
        if (name, dtype) == ("exp", F32):
            exact[exact < limits.smallest_normal] = 0
        rounded = exact.astype(dtype.numpy)
        errors = abs(y - exact) / np.spacing(abs(rounded))
    is_special = ~np.isfinite(rounded) | (exact == 0)
    assert_same(y[is_special], rounded[is_special])
    assert errors[~is_special].max() <= ulps


def test_the_functions_assemble(ptxas):
    for dtype in (F32, F64):
        assert_assembles(applied(dtype, FUNCTIONS))


@pytest.mark.parametrize("dtype", [U8, I8, E4M3, F16, BF16, F32, I32, I64, F64])
def test_vectors_of_every_width(dtype):
    for count in (size // dtype.size for size in (1, 2, 4, 8, 16) if size >= dtype.size):
        k = Kernel("reverse", 32)
        at = k.thread * count
        values = load_vector(k.input("x", dtype) + at, count, where=k.thread < 20)
        store_vector(k.output("y", dtype) + at, [*values[:0:-1], 3], where=k.thread < 30)
        x = np.random.default_rng(0).integers(1, 9, (20, count)).astype(dtype.numpy)
        run_clean(k, 1, x=x, y=(y := np.ones((30, count), dtype.numpy)))
        expected = np.pad(x.astype(int)[:, ::-1], [(0, 10), (0, 0)])
        expected[:, -1] = 3
        assert np.array_equal(y.astype(int), expected) and k.ptx.count("ld.global") == k.ptx.count("st.global") == 1


def test_a_misaligned_vector_is_found():
    k = Kernel("k", 1)
    store_vector(k.output("y", F32) + 1, [0, 0])
    assert [finding.kind for finding in k.sanitize(1, y=np.zeros(4, "f4"))] == ["misaligned"]


@pytest.mark.parametrize("dtype", [I32, U32, I64, F32, F64])
def test_atomics_in_global_and_shared_memory(dtype, ptxas):
    operations = {"add": np.add} if dtype.is_float else OPERATIONS | BITWISE
    k = Kernel("atomics", 64)
    value = k.input("x", dtype)[k.block * 64 + k.thread]
    totals, found, locks = k.output("totals", dtype), k.output("found", dtype), k.output("locks", dtype)
    own = k.shared("own", dtype, len(operations))
    with k.when(k.thread < len(operations)):
        own[k.thread] = 6
    k.barrier()
    for at, operation in enumerate(operations):
        atomic(own + at, operation, value)
    k.barrier()
    with k.when(k.thread == 0):
        for at, operation in enumerate(operations):
            atomic(totals + at, operation, own[at])
        found[k.block] = atomic(locks, "exch", k.block.to(dtype) + 1)
        found[k.block + 3] = atomic_cas(locks + 1, 0, 9)

    x = (np.random.default_rng(0).integers(-99, 99, 3 * 64) | 2).astype(dtype.numpy)
    arrays = {"totals": np.full(len(operations), 6), "found": np.ones(6), "locks": np.zeros(2)}
    arrays = {name: array.astype(dtype.numpy) for name, array in arrays.items()}
    run_clean(k, 3, x=x, **arrays)
    terms = np.append(x, np.full(4, 6, x.dtype))
    assert arrays["totals"].tolist() == [each.reduce(terms, dtype=x.dtype) for each in operations.values()]
    assert sorted([*arrays["found"][:3], arrays["locks"][0]]) == [0, 1, 2, 3]
    assert sorted(arrays["found"][3:]) == [0, 9, 9]
    assert_assembles(k)


@pytest.mark.parametrize(("threads", "dtype"), [(32, F32), (96, I64), (160, U32), (1024, F64)])
def test_reductions_may_be_repeated_and_stand_in_a_loop(threads, dtype):
    k = Kernel("reductions", threads)
    x, y = k.input("x", dtype), k.output("y", dtype)
    with k.loop(0, 2) as row:
        y[row * threads + k.thread] = k.block_reduce(x[row * threads + k.thread], "add")
    reductions = [(reduce, name) for reduce in (k.block_reduce, k.warp_reduce) for name in OPERATIONS]
    for row, (reduce, name) in enumerate(reductions, 2):
        y[row * threads + k.thread] = reduce(x[k.thread], name)

    x = np.random.default_rng(0).integers(-999, 999, (2, threads)).astype(dtype.numpy)
    run_clean(k, 1, x=x, y=(y := np.zeros((8, threads), x.dtype)))
    expected = [row.sum(dtype=x.dtype).repeat(threads) for row in x]
    for size in (threads, 32):
        expected += [each.reduce(x[0].reshape(-1, size), 1, x.dtype).repeat(size) for each in OPERATIONS.values()]
    assert np.array_equal(y, expected)


def numbering():
    k = Kernel("numbering", 1)
    x, y, z = k.block_idx
    k.output("out", I32)[(z * k.grid_dim.y + y) * k.grid_dim.x + x] = ((k.grid_dim.z * 10 + z) * 10 + y) * 10 + k.block
    return k


@pytest.mark.parametrize("grid", [4, (4,), [2, 3], (2, 3, np.int64(4))])
def test_grids(grid):
    z, y, x = np.indices([*np.atleast_1d(grid), 1, 1][2::-1])
    run_clean(numbering(), grid, out=(out := np.zeros(x.shape, np.int32)))
    assert np.array_equal(out, 1000 * len(z) + 100 * z + 10 * y + x)


@pytest.mark.standin
def test_a_grid_reaches_the_driver():
    cupy, _ = posing.cupy_on_the_gpu()
    numbering().run((1, 2, 2), out=cupy.ndarray(out := np.zeros(4, np.int32)))
    assert out.tolist() == [2000, 2010, 2100, 2110]


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ((), "up to three"),
        ((1, 1, 1, 1), "up to three"),
        ((2.0, 1), "whole"),
        ((1, 0), "outside"),
        ((1, 2**16), "limit"),
    ],
)
def test_bad_grids(grid, cause):
    with pytest.raises(gpukit.InputError, match=cause):
        numbering().sanitize(grid, out=np.zeros(1, np.int32))


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda k, x, y: kernel.sqrt(2.0), "sqrt is a run-time value, not 2.0"),
        (lambda k, x, y: kernel.exp2(2.0), "exp2 is a run-time value"),
        (lambda k, x, y: kernel.exp(x[0]), r"not f16: convert it with \.to\(F32\)"),
        (lambda k, x, y: kernel.log(k.thread), "log takes F32 or F64"),
        (lambda k, x, y: kernel.tanh(np.zeros((9, 9))), "not a ndarray"),
        (lambda k, x, y: kernel.shuffle(y[0], "xor", 1), "one of 'bfly'"),
        (lambda k, x, y: load_vector(x[0], 8), r"a pointer, such as x \+ i"),
        (lambda k, x, y: load_vector(y, 8), "16 bytes, not 32"),
        (lambda k, x, y: load_vector(y, k.thread), "known in Python"),
        (lambda k, x, y: load_vector(y, 4, where=k.thread), "compare it"),
        (lambda k, x, y: store_vector(y, y[0]), "a list of values"),
        (lambda k, x, y: store_vector(y, [y[0]] * 3), "16 bytes, not 12"),
        (lambda k, x, y: store_vector(y, load_vector(x, 2)), "expected f32 but got f16"),
        (lambda k, x, y: store_vector(x, [0, 0]), "is an input"),
        (lambda k, x, y: store_vector(y, [Kernel("other", 1).parameter("p", F32)]), "different kernels"),
        (lambda k, x, y: atomic(y[0], "add", 1), "a pointer"),
        (lambda k, x, y: atomic(y, "sub", 1), "one of 'add'"),
        (lambda k, x, y: atomic(y, "max", 1), "takes integers, not f32"),
        (lambda k, x, y: atomic(k.shared("s", F16, 2), "add", 1), "32 or 64 bits"),
        (lambda k, x, y: atomic_cas(y, k.thread, 1), "expected f32 but got i32"),
        (lambda k, x, y: k.block_reduce(y[0], "sum"), "one of 'add', 'min', 'max'"),
        (lambda k, x, y: k.block_reduce(x[0], "add"), "not f16"),
        (lambda k, x, y: k.warp_reduce([y[0]], "add"), "a run-time value"),
        (lambda k, x, y: k.warp_reduce(Kernel("other", 32).thread, "add"), "another kernel"),
        (lambda k, x, y: (odd := Kernel("odd", 48)).block_reduce(odd.thread, "add"), "whole warps"),
    ],
)
def test_bad_use_gets_one_line(use, cause):
    k = Kernel("k", 32)
    with pytest.raises(gpukit.BuildError, match=cause) as caught:
        use(k, k.input("x", F16), k.output("y", F32))
    assert "\n" not in str(caught.value)
