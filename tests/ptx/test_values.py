import operator
from fractions import Fraction

import numpy as np
import pytest

from gpukit.backends.ptxas import assemble
from gpukit.dtypes import BF16, BOOL, C64, DTYPES, F16, F32, F64, FP8S, I8, I16, I32, I64, U16, U32, U64
from gpukit.errors import BuildError
from gpukit.ptx.values import all_of, exp2, fma, log2, maximum, minimum, mul_high, reciprocal, select
from tests.ptx.kit import assert_same, awkward, kernel, mapped

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = (I16, U16, I32, U32, I64, U64)
SCALARS = [dtype for dtype in DTYPES if dtype not in (C64, *FP8S)]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
OPERATORS = {
    **{dtype: ["add", "sub", "mul", "and_", "or_", "xor", *COMPARISONS] for dtype in INTEGERS},
    **{dtype: ["add", "sub", "mul", "truediv", *COMPARISONS] for dtype in (F32, F64)},
    BOOL: ["and_", "or_", "xor", "ne"],
}


def check(body, *inputs):
    """`body` reads the same on run-time values as on NumPy's arrays."""
    for got, wanted in zip(mapped(kernel(), body, *inputs), body(*inputs), strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize("dtype", OPERATORS, ids=str)
def test_operators_between_values_and_with_a_number_on_either_side(dtype):
    numbers = (False, True) if dtype is BOOL else (0, 1, 3, 8)
    functions = [getattr(operator, name) for name in OPERATORS[dtype]]

    def body(a, b):
        pairs = [(a, b), *((a, n) for n in numbers), *((n, b) for n in numbers)]
        unary = [~a] if dtype is BOOL else [-a] if dtype.is_float else [-a, ~a]
        return [function(*pair) for function in functions for pair in pairs] + unary

    check(body, awkward(dtype), awkward(dtype, 1))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_and_division_round_as_python_does(dtype):
    counts = (np.arange(256) % dtype.bits).astype(dtype.numpy)
    check(lambda a, n: [a << n, a >> n, a << 3, a >> 3, 5 << n, 999 >> n], awkward(dtype), counts)
    check(lambda a: [a // 1, a % 1, a // 16, a % 16], awkward(dtype))
    if dtype.kind == "unsigned":
        check(lambda a, b: [a // b, a % b, a // 7, a % 7, 999 // b, 999 % b], awkward(dtype), awkward(dtype, 1) | 1)


def test_a_shift_past_the_width_leaves_zero():
    k = kernel()
    assert not mapped(k, lambda: k.constant(2**32 - 1, U32) << k.thread + 32).any()


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor"]
)
def test_every_augmented_assignment_is_carried_round_a_loop(name):
    k, dtype, update = kernel(), F32 if name == "truediv" else U32, getattr(operator, f"i{name}")
    start = np.arange(1000, 1032).astype(dtype.numpy)

    def body(value):
        variable = k.var(value)
        with k.loop(3, 6) as step:
            variable = update(variable, step.to(dtype))
        return variable

    assert_same(mapped(k, body, start), update(update(update(start.copy(), 3), 4), 5))


@pytest.mark.parametrize("dtype", [*INTEGERS, F32, F64], ids=str)
def test_minimum_maximum_and_select(dtype):
    a, b = awkward(dtype), awkward(dtype, 1)
    got = mapped(kernel(), lambda a, b: [minimum(a, b), maximum(a, b), select(a < b, a, 3), select(a < b, 3, b)], a, b)
    np.testing.assert_array_equal(got, [np.fmin(a, b), np.fmax(a, b), np.where(a < b, a, 3), np.where(a < b, 3, b)])


def test_conditions_combine():
    a, b, c = (awkward(BOOL, seed) for seed in range(3))
    got = mapped(kernel(), lambda a, b, c: [select(a, b, c), select(a, b, True), all_of(a, None, b)], a, b, c)
    np.testing.assert_array_equal(got, [np.where(a, b, c), b | ~a, a & b])
    assert all_of(None, None) is None


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_products(dtype):
    a, b = awkward(dtype), awkward(dtype, 1)
    low, high = mapped(kernel(), lambda a, b: [fma(a, b, 5), mul_high(a, b)], a, b)
    assert_same(low, a * b + 5)
    assert high.tolist() == [x * y >> dtype.bits for x, y in zip(a.tolist(), b.tolist(), strict=True)]


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_only_fma_rounds_once(dtype):
    a = np.full(32, 1 + 2 * dtype.roundoff, dtype.numpy)
    square = float(a[0] * a[0])
    fused, apart = mapped(kernel(), lambda a: [fma(a, a, -square), a * a - square], a)
    assert (fused[0], apart[0]) == (float(Fraction(float(a[0])) ** 2 - Fraction(square)), 0)


def test_approximations():
    x = np.linspace(0.01, 60, 256, dtype=np.float32)
    got = mapped(kernel(), lambda x: [exp2(-x), log2(x), reciprocal(x), reciprocal(x.to(F64))], x)
    np.testing.assert_allclose(got, [np.exp2(-x), np.log2(x), 1 / x, 1 / x], rtol=2**-22)


@pytest.mark.parametrize("source", SCALARS, ids=str)
def test_every_conversion(source):
    for dtype in SCALARS:
        values = awkward(source)
        if source.is_float and dtype.is_integer:  # NumPy's result is undefined outside the range
            wide, limits = values.astype(np.float64), np.iinfo(dtype.numpy)
            values[~((wide >= limits.min) & (wide <= limits.max))] = 0
        exact = values.astype(np.float32) if BF16 in (source, dtype) and dtype is not source else values
        assert_same(mapped(kernel(), lambda value, to=dtype: value.to(to), values), exact.astype(dtype.numpy))


def test_floats_saturate_as_integers_and_bitcasts_keep_bits():
    values = np.resize(np.float32([1e10, -1e10, np.nan, -2.9]), 32)
    whole, bits = mapped(kernel(), lambda x: [x.to(I32), x.bitcast(U32)], values)
    assert whole[:4].tolist() == [2**31 - 1, -(2**31), 0, -2]
    assert_same(bits, values.view(np.uint32))


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120"])
def test_ptxas_takes_every_operator_and_conversion(ptxas, arch):
    k = kernel(arch=arch)
    memory = k.output("memory", I8)
    for source in SCALARS:
        value = memory[0].to(BOOL) if source is BOOL else memory.cast(source)[0]
        results = [value.to(dtype) for dtype in SCALARS if dtype is not BF16 or arch != "sm_75"]
        for name in OPERATORS.get(source, ()):
            results += [getattr(operator, name)(value, other) for other in (value, True if source is BOOL else 3)]
        if source in INTEGERS:
            results += [-value, ~value, 3 << value, value >> value, mul_high(value, value), minimum(value, 3)]
        for result in results:
            stored = result.to(I8) if result.dtype is BOOL else result
            memory.cast(stored.dtype)[1] = stored
    assert assemble(k.finish().entry, k.target).warnings == ()


MISTAKES = {
    "such as F32, not <class 'numpy.float32'>": lambda k, i, f: i.to(np.float32),
    "such as F32, not 'f32'": lambda k, i, f: i.bitcast("f32"),
    "expected i32 but got f32: convert one with .to": lambda k, i, f: i + f,
    "expected i32 but got u32": lambda k, i, f: i < i.to(U32),
    "1.5 is not a value of type i32": lambda k, i, f: i * 1.5,
    "True is not a value of type i32": lambda k, i, f: i + True,
    "-1 does not fit in u32": lambda k, i, f: i.to(U32) + -1,
    "1099511627776 does not fit in i32": lambda k, i, f: i * 2**40,
    "'/' is not defined for i32": lambda k, i, f: i / 2,
    "'&' is not defined for f32": lambda k, i, f: f & f,
    r"'\+' is not defined for bool": lambda k, i, f: (i < 1) + (i < 2),
    "signed '//' rounds differently": lambda k, i, f: i // 3,
    "signed '%' rounds differently": lambda k, i, f: operator.imod(k.var(i), i),
    "'%' by zero": lambda k, i, f: i.to(U32) % 0,
    "a shift count must be an integer, not f32": lambda k, i, f: i << f,
    r"f16 is for storage: convert it with .to\(F32\)": lambda k, i, f: f.to(F16) + 1,
    r"i8 is for storage: convert it with .to\(I32\)": lambda k, i, f: -i.to(I8),
    "no Python truth": lambda k, i, f: 0 < i < 5,
    "multiply, or use sqrt": lambda k, i, f: f**2,
    "use sqrt or exp": lambda k, i, f: 2**f,
    "no Python number": lambda k, i, f: range(i),
    "cannot bitcast i32 to f64": lambda k, i, f: i.bitcast(F64),
    "expected bool but got i32: compare it": lambda k, i, f: select(i, f, f),
    "at least one operand must be a run-time value": lambda k, i, f: select(i < 1, 1, 2),
    "expected f32 but got f64": lambda k, i, f: exp2(f.to(F64)),
    "expected a value of type i32, not str": lambda k, i, f: minimum(i, "3"),
    "different kernels": lambda k, i, f: i + kernel().thread,
    "expected f32 but got i32": lambda k, i, f: k.var(f).set(i),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_type_mistake_fails_in_python(message):
    k = kernel()
    with pytest.raises(BuildError, match=message):
        MISTAKES[message](k, k.thread, k.thread.to(F32))
