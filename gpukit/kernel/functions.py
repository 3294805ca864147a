"""The public functions of values and pointers."""

from collections.abc import Sequence
from typing import Literal

from gpukit.dtypes import F32, F64
from gpukit.errors import BuildError
from gpukit.kernel.checks import checked, checked_choice, checked_count, shown
from gpukit.ptx import values as ptx_values
from gpukit.ptx import warp
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, constant
from gpukit.ptx.vectors import Vector
from gpukit.tiles import exponential

AtomicOperation = Literal["add", "min", "max", "and", "or", "xor", "exch"]
_ATOMIC_OPERATIONS = ("add", "min", "max", "and", "or", "xor", "exch")


def _float(function: str, value: Value) -> Value:
    if checked(f"the argument of {function}", value, Value).dtype not in (F32, F64):
        raise BuildError(f"{function} takes F32 or F64, not {value.dtype}: convert it with .to(F32) first")
    return value


def sqrt(value: Value) -> Value:
    """Rounded correctly."""
    return ptx_values.sqrt(_float("sqrt", value))


def rsqrt(value: Value) -> Value:
    """1 / sqrt(value), within 2 ulps."""
    return ptx_values.rsqrt(_float("rsqrt", value))


def exp(value: Value) -> Value:
    """To a few ulps. In F32, results below 2^-126 become 0."""
    return exponential.exp(_float("exp", value))


def exp2(value: Value) -> Value:
    """Of an F32, within 2 ulps. Results below 2^-126 become 0."""
    return ptx_values.exp2(checked("the argument of exp2", value, Value))


def log(value: Value) -> Value:
    """The natural logarithm, to a few ulps."""
    return exponential.log(_float("log", value))


def tanh(value: Value) -> Value:
    """To a few ulps."""
    return exponential.tanh(_float("tanh", value))


def shuffle(value: Value, mode: Literal["bfly", "idx", "up", "down"], lanes: Value | int) -> Value:
    """`value` from the lane that is this one xor `lanes`, number `lanes`, or `lanes` below or above."""
    checked_choice("a shuffle's mode", mode, ("bfly", "idx", "up", "down"))
    return warp.shuffle(checked("what a shuffle moves", value, Value), mode, lanes)


def load_vector(pointer: Pointer, count: int, *, where: Value | None = None) -> list[Value]:
    """`count` neighbouring elements in one access. Threads outside `where` touch no memory, and get zeros."""
    checked("the first argument of load_vector", pointer, Pointer)
    return pointer.load_vector(checked_count("count", count), where).to(pointer.dtype)


def store_vector(pointer: Pointer, values: Sequence[Value | float], *, where: Value | None = None) -> None:
    """Stores neighbouring elements in one access, from the threads in which `where` holds."""
    checked("the first argument of store_vector", pointer, Pointer)
    if not isinstance(values, list | tuple) or not values:
        raise BuildError(f"store_vector takes a list of values, not {shown(values)}")
    pointer.store(Vector.pack([_element(pointer, value) for value in values], pointer.dtype), where)


def atomic(pointer: Pointer, operation: AtomicOperation, value: Value | float) -> Value:
    """Combines `value` into one element, and returns what was there. It orders no other access."""
    checked("the first argument of atomic", pointer, Pointer)
    checked_choice("an atomic operation", operation, _ATOMIC_OPERATIONS)
    return pointer.atomic(operation, _element(pointer, value))


def atomic_cas(pointer: Pointer, expected: Value | float, value: Value | float) -> Value:
    """Stores `value` if the element has the bits of `expected`, and returns what was there."""
    checked("the first argument of atomic_cas", pointer, Pointer)
    return pointer.atomic("cas", _element(pointer, expected), _element(pointer, value))


def _element(pointer: Pointer, value: Value | float) -> Value:
    """Types never mix, and a Python number takes the pointer's."""
    ptx_values.operand(value, pointer.dtype)
    if not isinstance(value, Value):
        return constant(pointer.base.code, value, pointer.dtype)
    if value.code is not pointer.base.code:
        raise BuildError("the pointer and the value belong to different kernels")
    return value
