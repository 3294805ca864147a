"""Host arithmetic on sizes, which can also be traced to say how a launch follows from them.

Planning code sees plain integers. Give it `Size`s instead, and every grid extent and argument comes
out with its formula, while every comparison that the planner made is kept as a precondition. Such
code must use the helpers here in place of `min`, `max` and `math.gcd`, which would lose the trace.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

_NEGATIONS = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "/": 1}


def formula_of(value: object) -> str:
    return value.formula if isinstance(value, Size) else str(value)


def _arithmetic(symbol: str, function: Callable[[int, int], int], reflected: bool = False) -> Any:
    def method(self: "Size", other: int) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value = function(int(left), int(right))
        if not isinstance(other, Size):
            if other == _IDENTITIES.get(symbol) and (symbol in "+*" or not reflected):
                return self
            if (symbol, other) == ("*", 0) or (symbol, other, reflected) == ("%", 1, False):
                return 0
        return Size(value, f"({formula_of(left)} {symbol} {formula_of(right)})", self.conditions)

    return method


def _comparison(symbol: str, function: Callable[[int, int], bool]) -> Any:
    def method(self: "Size", other: int) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        holds = function(int(self), int(other))
        if self.formula != formula_of(other):
            self.conditions[f"{self.formula} {symbol if holds else _NEGATIONS[symbol]} {formula_of(other)}"] = None
        return holds

    return method


class Size(int):
    """An integer that remembers how it was worked out."""

    formula: str
    conditions: dict[str, None]  # an ordered set, shared by all the sizes of one trace

    def __new__(cls, value: int, formula: str, conditions: dict[str, None]) -> "Size":
        size = super().__new__(cls, value)
        size.formula, size.conditions = formula, conditions
        return size

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __floordiv__, __rfloordiv__ = (
        _arithmetic("/", operator.floordiv),
        _arithmetic("/", operator.floordiv, True),
    )
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, True)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __hash__ = int.__hash__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __abs__(self) -> int:
        return self if int(self) >= 0 else 0 - self


FUNCTIONS: dict[str, Callable[..., int]] = {}


def _traced(function: Callable[..., int]) -> Callable[..., int]:
    """Make `function` one of the words that formulas are written in."""
    FUNCTIONS[function.__name__] = function

    @functools.wraps(function)
    def call(*arguments: int) -> int:
        value = function(*map(int, arguments))
        for argument in arguments:
            if isinstance(argument, Size):
                formula = f"{function.__name__}({', '.join(map(formula_of, arguments))})"
                return Size(value, formula, argument.conditions)
        return value

    return call


@_traced
def ceil_div(a: int, b: int) -> int:
    """(a + b - 1) / b"""
    return -(-a // b)


@_traced
def smaller(a: int, b: int) -> int:
    """a < b ? a : b"""
    return min(a, b)


@_traced
def larger(a: int, b: int) -> int:
    """a > b ? a : b"""
    return max(a, b)


@_traced
def ceil_log2(a: int) -> int:
    """the least s with 2^s >= a"""
    return max(a - 1, 0).bit_length()


@_traced
def multiplier(a: int, bits: int) -> int:
    """2^bits * (2^ceil_log2(a) - a) / a + 1, worked out in twice as many bits"""
    return (((1 << ceil_log2(a)) - a) << bits) // a + 1


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << ceil_log2(value)


def is_power_of_two(value: int) -> bool:
    return value > 0 and value & (value - 1) == 0


def fixed(value: int) -> int:
    """A size that goes into the PTX, and so holds for this value only."""
    if isinstance(value, Size):
        value.conditions[f"{value.formula} == {int(value)}"] = None
    return int(value)
