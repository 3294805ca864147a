"""Typed run-time values. Operators emit instructions; Python numbers take the other operand's type."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from gpukit.dtypes import BF16, BOOL, F16, F32, F64, FP8S, U16, U32, UNSIGNED, DType, overflowed
from gpukit.errors import BuildError
from gpukit.ptx import ir
from gpukit.ptx.code import Code, Scope
from gpukit.sizes import ceil_log2, is_power_of_two

# Each operator's instruction for integers, floats and predicates. `{t}` is the type and `{b}` its width.
# Floats say .rn, which keeps ptxas from fusing a product into a sum: `fma` is there for that.
_OPERATIONS: dict[str, tuple[str | None, str | None, str | None]] = {
    "+": ("add.{t}", "add.rn.{t}", None),
    "-": ("sub.{t}", "sub.rn.{t}", None),
    "*": ("mul.lo.{t}", "mul.rn.{t}", None),
    "/": (None, "div.rn.{t}", None),
    "//": ("div.{t}", None, None),
    "%": ("rem.{t}", None, None),
    "&": ("and.{b}", None, "and.pred"),
    "|": ("or.{b}", None, "or.pred"),
    "^": ("xor.{b}", None, "xor.pred"),
    "<<": ("shl.{b}", None, None),
    ">>": ("shr.{t}", None, None),
    "==": ("setp.eq.{t}", "setp.eq.{t}", None),
    "!=": ("setp.ne.{t}", "setp.neu.{t}", "xor.pred"),
    "<": ("setp.lt.{t}", "setp.lt.{t}", None),
    "<=": ("setp.le.{t}", "setp.le.{t}", None),
    ">": ("setp.gt.{t}", "setp.gt.{t}", None),
    ">=": ("setp.ge.{t}", "setp.ge.{t}", None),
    "negation": ("neg.s{n}", "neg.{t}", None),
    "abs": ("abs.s{n}", "abs.{t}", None),
    "~": ("not.{b}", None, "not.pred"),
    "minimum": ("min.{t}", "min.{t}", None),
    "maximum": ("max.{t}", "max.{t}", None),
    "fma": ("mad.lo.{t}", "fma.rn.{t}", None),
    "mul_high": ("mul.hi.{t}", None, None),
}
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1, "|": 0, "^": 0, "<<": 0, ">>": 0}


def ptx_type(dtype: DType) -> str:
    return "pred" if dtype is BOOL else dtype.name.replace("i", "s")


def raw_type(dtype: DType) -> str:
    return "pred" if dtype is BOOL else f"b{max(dtype.bits, 16)}"


def literal(number: float, dtype: DType) -> ir.Operand:
    if dtype.is_float:
        rounded = np.array(number, dtype.numpy)
        if not dtype.has_infinity and overflowed(np.array(float(number)), rounded):
            raise BuildError(f"{number} does not fit in {dtype}")
        bits = int(rounded.view(UNSIGNED[dtype.size].numpy))
        return ir.FloatBits(bits, dtype.bits) if dtype.size > 2 else bits
    if not isinstance(number, int) or isinstance(number, bool) != (dtype is BOOL):
        raise BuildError(f"{number!r} is not a value of type {dtype}")
    if dtype is not BOOL and not np.iinfo(dtype.numpy).min <= number <= np.iinfo(dtype.numpy).max:
        raise BuildError(f"{number} does not fit in {dtype}")
    return int(number)


def _checked(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise BuildError(f"expected one of gpukit's types, such as F32, not {dtype!r}")
    return dtype


def _opcode(operation: str, dtype: DType) -> str:
    template = _OPERATIONS[operation][2 if dtype is BOOL else int(dtype.is_float)]
    if template is None:
        raise BuildError(f"'{operation}' is not defined for {dtype}")
    if (dtype.size == 1 and dtype is not BOOL) or dtype in (F16, BF16):
        raise BuildError(f"{dtype} is for storage: convert it with .to({'F32' if dtype.is_float else 'I32'}) first")
    return template.format(t=ptx_type(dtype), b=raw_type(dtype), n=dtype.bits)


def _operator(symbol: str, reflected: bool = False) -> Callable[["Value", "Value | float"], "Value"]:
    def method(self: "Value", other: "Value | float") -> Any:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        return _binary(symbol, other, self) if reflected else _binary(symbol, self, other)

    return method


class Value:
    """What each thread holds in one register. It never changes: see `Var` for one that does."""

    def __init__(self, code: Code, register: str, dtype: DType, scope: Scope | None = None) -> None:
        self.code = code
        self.dtype = dtype
        self._register = register
        self._scope = scope or code.scopes[-1]

    def __repr__(self) -> str:
        return f"<{self.dtype} {self._register}>"

    @property
    def register(self) -> str:
        if not self._scope.is_open:
            raise BuildError(f"{self} was made inside a branch or loop that has ended; carry it out in a k.var")
        return self._register

    def __bool__(self) -> NoReturn:
        raise BuildError("a run-time value has no Python truth: use k.when, select, & or |")

    def __index__(self) -> NoReturn:
        raise BuildError("a run-time value is no Python number: use k.loop for a run-time count")

    def __pow__(self, other: object) -> NoReturn:
        raise BuildError("'**' is not defined for run-time values: multiply, or use sqrt or exp")

    __rpow__ = __pow__
    __hash__ = object.__hash__
    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")
    __sub__ = _operator("-")
    __rsub__ = _operator("-", reflected=True)
    __truediv__ = _operator("/")
    __rtruediv__ = _operator("/", reflected=True)
    __floordiv__ = _operator("//")
    __mod__ = _operator("%")
    __rfloordiv__ = _operator("//", reflected=True)
    __rmod__ = _operator("%", reflected=True)
    __lshift__ = _operator("<<")
    __rshift__ = _operator(">>")
    __rlshift__ = _operator("<<", reflected=True)
    __rrshift__ = _operator(">>", reflected=True)
    __lt__ = _operator("<")
    __le__ = _operator("<=")
    __gt__ = _operator(">")
    __ge__ = _operator(">=")

    def __eq__(self, other: "Value | float") -> "Value":  # type: ignore[override]
        return _binary("==", self, other)

    def __ne__(self, other: "Value | float") -> "Value":  # type: ignore[override]
        return _binary("!=", self, other)

    def __neg__(self) -> "Value":
        return apply("negation", self)

    def __abs__(self) -> "Value":
        return self.snapshot() if self.dtype.kind == "unsigned" else apply("abs", self)

    def __invert__(self) -> "Value":
        return apply("~", self)

    def to(self, dtype: DType) -> "Value":
        """Convert: to nearest for floats, towards zero from a float to an integer. fp8 stops at its largest number."""
        source = self.dtype
        dtype = _checked(dtype)
        if dtype is source or (dtype.is_integer and source.is_integer and dtype.size == source.size > 1):
            return self.bitcast(dtype)
        if source is BOOL:
            return select(self, constant(self.code, 1, dtype), 0)
        if dtype is BOOL:
            return (self if source.size > 2 else self.to(F32 if source.is_float else U32)) != 0
        if source in FP8S:  # the low half of a pair
            return from_fp8_pair(self, source).to(U16).bitcast(F16).to(dtype)
        if dtype in FP8S:
            return Value(self.code, to_fp8_pair(self, 0.0, dtype).register, dtype)
        if source is BF16:  # a shift, which every target has
            return (self.bitcast(U16).to(U32) << 16).bitcast(F32).to(dtype)
        if dtype is BF16 and source is not F32:
            return self.to(F32).to(BF16)
        widens = source.is_float and dtype.is_float and dtype.size > source.size
        mode = "" if widens else ".rn" if dtype.is_float else ".rzi" if source.is_float else ""
        return instruction(f"cvt{mode}.{ptx_type(dtype)}.{ptx_type(source)}", dtype, self)

    def bitcast(self, dtype: DType) -> "Value":
        if _checked(dtype).size != self.dtype.size or (dtype is BOOL) != (self.dtype is BOOL):
            raise BuildError(f"cannot bitcast {self.dtype} to {dtype}, which has another width")
        return Value(self.code, self.snapshot().register, dtype)

    def snapshot(self) -> "Value":
        """The value as it is now."""
        return self


def from_fp8_pair(pair: Value, dtype: DType) -> Value:
    """The two fp8 elements in a 16-bit register, as a word of two f16. That type holds every fp8 value exactly."""
    return instruction(f"cvt.rn.f16x2.{ptx_type(dtype)}x2", U32, pair)


def to_fp8_pair(low: Value, high: Value | float, dtype: DType) -> Value:
    """Two values as fp8 elements in a u16. PTX converts to fp8 only in pairs, and only with saturation."""
    high = high.to(F32) if isinstance(high, Value) else constant(low.code, high, F32)
    return instruction(f"cvt.rn.satfinite.{ptx_type(dtype)}x2.f32", U16, high, low.to(F32))


def _update(symbol: str) -> Callable[["Var", "Value | float"], "Var"]:
    def method(self: "Var", other: "Value | float") -> "Var":
        if symbol in ("//", "%", "<<", ">>"):  # these have rules of their own
            self.set(_binary(symbol, self, other))
        else:
            self.code.emit(_opcode(symbol, self.dtype), self.register, self.register, operand(other, self.dtype))
        return self

    return method


class Var(Value):
    """A register that is assigned again, to carry a value round a loop or out of a branch."""

    def snapshot(self) -> Value:
        return instruction(f"mov.{raw_type(self.dtype)}", self.dtype, self)

    def set(self, value: Value | float, where: "Condition" = None) -> None:
        self.code.emit(f"mov.{raw_type(self.dtype)}", self.register, operand(value, self.dtype), guard=guard(where))

    # All of them: with one missing, `v |= x` would only rebind the name, and a loop would not carry it.
    __iadd__ = _update("+")
    __isub__ = _update("-")
    __imul__ = _update("*")
    __itruediv__ = _update("/")
    __ifloordiv__ = _update("//")
    __imod__ = _update("%")
    __ilshift__ = _update("<<")
    __irshift__ = _update(">>")
    __iand__ = _update("&")
    __ior__ = _update("|")
    __ixor__ = _update("^")


def assign(variables: Sequence[Var], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


Condition = Value | None  # None stands for "always"


def operand(value: Value | float, dtype: DType) -> ir.Operand:
    if isinstance(value, int | float):
        return literal(value, dtype)
    if not isinstance(value, Value):
        raise BuildError(f"expected a value of type {dtype}, not {type(value).__name__}")
    if value.dtype is not dtype:
        remedy = "compare it with something" if dtype is BOOL else "convert one with .to()"
        raise BuildError(f"expected {dtype} but got {value.dtype}: {remedy}")
    return value.register


def guard(condition: Condition) -> str | None:
    if isinstance(condition, bool):
        raise BuildError("this condition is known in Python: use an ordinary if")
    return None if condition is None else str(operand(condition, BOOL))


def instruction(opcode: str, dtype: DType, *sources: Value | ir.Operand) -> Value:
    """The result of a pure instruction. At least one source is a Value."""
    values = [source for source in sources if isinstance(source, Value)]
    code = values[0].code
    if any(value.code is not code for value in values):
        raise BuildError("these values belong to different kernels")
    operands = tuple(source.register if isinstance(source, Value) else source for source in sources)
    reusable = not any(isinstance(value, Var) for value in values)
    return Value(code, code.compute(opcode, dtype, operands, reusable), dtype)


def constant(code: Code, number: float, dtype: DType) -> Value:
    return Value(code, code.compute(f"mov.{raw_type(dtype)}", dtype, (literal(number, dtype),), True), dtype)


def _typed(value: Value | float, dtype: DType) -> Value | ir.Operand:
    checked = operand(value, dtype)
    return value if isinstance(value, Value) else checked


def _type_of(*values: Value | float) -> DType:
    for value in values:
        if isinstance(value, Value):
            return value.dtype
    raise BuildError("at least one operand must be a run-time value, to give the type: see k.constant")


def apply(operation: str, *values: Value | float) -> Value:
    dtype = _type_of(*values)
    result = BOOL if operation in _COMPARISONS else dtype
    return instruction(_opcode(operation, dtype), result, *(_typed(value, dtype) for value in values))


def _binary(symbol: str, left: Value | float, right: Value | float) -> Value:
    dtype = _type_of(left, right)
    if isinstance(left, Value) and type(right) is int and dtype.is_integer:
        if symbol in ("//", "%") and right == 0:
            raise BuildError(f"'{symbol}' by zero")
        if symbol == "*":
            literal(right, dtype)  # as a shift, a factor that does not fit would quietly give 0
        if _RIGHT_IDENTITIES.get(symbol) == right:
            return left.snapshot()
        if (symbol, right) in (("*", 0), ("%", 1), ("&", 0)):
            return constant(left.code, 0, dtype)
        if is_power_of_two(right) and symbol in ("*", "//", "%"):
            if symbol == "%":
                return left & (right - 1)
            return _binary("<<" if symbol == "*" else ">>", left, ceil_log2(right))
    if symbol in ("//", "%") and dtype.kind == "signed":
        raise BuildError(f"signed '{symbol}' rounds differently in PTX and Python: use a power of two, or .to(U32)")
    if symbol in ("<<", ">>"):
        if isinstance(right, Value) and not right.dtype.is_integer:
            raise BuildError(f"a shift count must be an integer, not {right.dtype}")
        count = right.to(U32) if isinstance(right, Value) else literal(right, U32)
        return instruction(_opcode(symbol, dtype), dtype, _typed(left, dtype), count)
    return apply(symbol, left, right)


def minimum(a: Value | float, b: Value | float) -> Value:
    """For floats, NaN loses."""
    return apply("minimum", a, b)


def maximum(a: Value | float, b: Value | float) -> Value:
    """For floats, NaN loses."""
    return apply("maximum", a, b)


def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """a * b + c, rounded once."""
    return apply("fma", a, b, c)


def mul_high(a: Value, b: Value | int) -> Value:
    return apply("mul_high", a, b)


def select(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    dtype = _type_of(if_true, if_false)
    operand(condition, BOOL)
    if dtype is BOOL:
        return condition & if_true | ~condition & if_false
    return instruction(f"selp.{raw_type(dtype)}", dtype, _typed(if_true, dtype), _typed(if_false, dtype), condition)


def all_of(*conditions: Condition) -> Condition:
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else result & condition
    return result


def _approximate(name: str, value: Value) -> Value:
    operand(value, F32)
    return instruction(f"{name}.approx.ftz.f32", F32, value)


def exp2(value: Value) -> Value:
    """Within 2 ulps. Results below 2^-126 become 0."""
    return _approximate("ex2", value)


def log2(value: Value) -> Value:
    return _approximate("lg2", value)


def tanh_approx(value: Value) -> Value:
    """One instruction, with a relative error of up to 2^-11."""
    operand(value, F32)
    value.code.needs_version((7, 0))
    return instruction("tanh.approx.f32", F32, value)


def reciprocal(value: Value) -> Value:
    """Within an ulp."""
    return instruction("rcp.rn.f64", F64, value) if value.dtype is F64 else _approximate("rcp", value)


def sqrt(value: Value) -> Value:
    return instruction(f"sqrt.rn.{ptx_type(value.dtype)}", value.dtype, value)


def rsqrt(value: Value) -> Value:
    """Within 2 ulps."""
    return reciprocal(sqrt(value)) if value.dtype is F64 else instruction("rsqrt.approx.f32", F32, value)
