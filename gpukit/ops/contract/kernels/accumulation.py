"""How a thread adds terms under each semiring, and merges its sums with those of others."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from gpukit.dtypes import I32, UNSIGNED, DType
from gpukit.ops.contract.frontend.semirings import INTEGER_FINITE_LIMIT, INTEGER_INFINITY, SUM_PROD, Semiring
from gpukit.ptx.values import Value, Var, assign, constant, fma, maximum, minimum, select
from gpukit.tiles.exponential import exp_nonpositive, log_of_sum
from gpukit.tiles.reduce import fold

State = tuple[Value, ...]  # the registers of one sum. A finished result is its value, and then any winning index


def assign_states(variables: Sequence[tuple[Var, ...]], states: Sequence[State]) -> None:
    for own, state in zip(variables, states, strict=True):
        assign(own, state)


class Accumulation:
    """For a semiring with a plain sum. The state is the sum so far, and `seeds` gives its first values."""

    def __init__(self, semiring: Semiring, working: DType, pads_beside_infinity: bool) -> None:
        self.semiring = semiring
        self.working = working
        self.zero = semiring.zero_of(working)
        self.seeds: list[tuple[float, DType]] = [(self.zero, working)]
        # An element outside its operand is the semiring's zero, which drops its term. But the opposite infinity
        # would cancel that, into NaN under log and into 0 in integers. There it is a marker that no element can be.
        cancels = semiring.plus is None or (semiring.has_stand_in and working is I32)
        self._marks_absent = pads_beside_infinity and cancels
        self.absent = (-0.0 if working.is_float else -(2**31)) if self._marks_absent else self.zero

    def term(self, a: Value, b: Value) -> Value:
        term = self.semiring.times(a, b)
        if not self._marks_absent:
            return term
        bits = UNSIGNED[self.working.size]
        marker = 1 << self.working.bits - 1
        return select((a.bitcast(bits) == marker) | (b.bitcast(bits) == marker), self.zero, term)

    def alters(self, dtype: DType) -> bool:
        """Whether an operand's elements need more than copying."""
        clamps = self.semiring.has_stand_in and dtype is I32
        drops_nan = self.semiring.times is minimum and dtype.is_float
        return dtype is not self.working or self.semiring.is_logical or clamps or drops_nan or self._marks_absent

    def prepare(self, element: Value) -> Value:
        """An operand's element in the working type, ready to be multiplied."""
        if self.semiring.is_logical:
            return (element.to(element.dtype.accumulator if element.dtype.is_float else I32) != 0).to(I32)
        value = element.to(self.working)
        if self.semiring.has_stand_in and element.dtype is I32 and self.working is I32:
            return maximum(minimum(value, INTEGER_INFINITY), -INTEGER_INFINITY)
        if self._marks_absent and self.working.is_float:
            return value + 0.0  # which is never -0.0
        # `minimum` would drop a NaN and keep the term. This drops the term.
        return maximum(value, self.zero) if self.semiring.times is minimum and element.dtype.is_float else value

    def add(self, state: State, a: Value, b: Value, position: Value) -> State:
        """Adds the term a times b. Its position must be later than that of any term so far."""
        if self.semiring is SUM_PROD:
            return (fma(a, b, state[0]),)
        return self.merge(state, (self.term(a, b),))

    def merge(self, state: State, other: State) -> State:
        """The sum of two partial sums."""
        assert self.semiring.plus
        return (self.semiring.plus(state[0], other[0]),)

    def resume(self, result: State) -> State:
        """Turns a finished result back into a state. One that has no index wins a tie against all that have."""
        return result

    def finish(self, state: State) -> State:
        """The result that a state stands for."""
        value, *rest = state
        if self.semiring.beats and self.working.is_float:
            value = value + 0.0  # one zero, whatever the order of the terms
        elif self.semiring.beats and self.semiring.has_stand_in:
            finite = value < INTEGER_FINITE_LIMIT if self.zero > 0 else value > -INTEGER_FINITE_LIMIT
            value = select(finite, value, self.zero)
            rest = [select(finite, index, -1) for index in rest]
        return value, *rest


class ArgAccumulation(Accumulation):
    """For argmin and argmax. The state is the best term and its position.

    The position is the lowest on a tie, and -1 if no term beat the semiring's zero.
    """

    def __init__(self, semiring: Semiring, working: DType, pads_beside_infinity: bool) -> None:
        super().__init__(semiring, working, pads_beside_infinity)
        self.seeds.append((-1, I32))
        assert semiring.beats
        self.beats = semiring.beats

    def add(self, state: State, a: Value, b: Value, position: Value) -> State:
        return self.add_run(state, [(a, b)], position)

    def add_run(self, state: State, factors: Iterable[tuple[Value, Value]], position: Value) -> State:
        """Adds several terms, which all count as being at this position."""
        assert self.semiring.plus
        best = fold(self.semiring.plus, [self.term(a, b) for a, b in factors])
        return *super().merge(state, (best,)), select(self.beats(best, state[0]), position.to(I32), state[1])

    def merge(self, state: State, other: State) -> State:
        wins = self.beats(other[0], state[0]) | (other[0] == state[0]) & (other[1] < state[1])
        return *super().merge(state, other), select(wins, other[1], state[1])

    def resume(self, result: State) -> State:
        if len(result) == 2:
            return result
        (value,) = result  # as NaN, it would lose its value to any term and still keep its index
        return *super().merge(result, (constant(value.code, self.zero, self.working),)), constant(value.code, -1, I32)


class LogSumExp(Accumulation):
    """For the log semiring. The state is the largest term, and the sum of exponentials against it.

    The largest starts finite, so that a term of -inf is infinitely far below it and adds nothing. A term of +inf is
    the result, even beside NaN.
    """

    def __init__(self, semiring: Semiring, working: DType, pads_beside_infinity: bool) -> None:
        super().__init__(semiring, working, pads_beside_infinity)
        self.seeds = [(float(np.finfo(working.numpy).min), working), (0.0, working)]

    def add(self, state: State, a: Value, b: Value, position: Value) -> State:
        term = self.term(a, b)
        return self.merge(state, (term, constant(term.code, 1.0, self.working)))

    def merge(self, state: State, other: State) -> State:
        largest, total = state
        their_largest, their_total = other
        rises = their_largest > largest
        ratio = exp_nonpositive(-abs(their_largest - largest))
        total = select(rises, fma(total, ratio, their_total), fma(their_total, ratio, total))
        return maximum(largest, their_largest), total

    def resume(self, result: State) -> State:
        (value,) = result
        lowest = self.seeds[0][0]
        return maximum(value, lowest), select(value == value, (value >= lowest).to(self.working), value)

    def finish(self, state: State) -> State:
        largest, total = state
        return (select(largest == math.inf, largest, largest + log_of_sum(total)),)


def accumulation(semiring: Semiring, working: DType, indices: bool, pads_beside_infinity: bool) -> Accumulation:
    kind = ArgAccumulation if indices else Accumulation if semiring.plus else LogSumExp
    return kind(semiring, working, pads_beside_infinity)
