"""Typed pointers into global and shared memory. Offsets count elements."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from gpukit.dtypes import BOOL, I32, I64, U32, DType
from gpukit.errors import BuildError
from gpukit.ptx import ir
from gpukit.ptx.values import Condition, Value, guard, instruction, literal, operand, ptx_type, raw_type
from gpukit.ptx.vectors import WORD_BYTES, Vector
from gpukit.sizes import ceil_div, is_power_of_two
from gpukit.targets import VECTOR_BYTES, Feature


class _Qualifiers(NamedTuple):
    """What a cache hint adds to an opcode."""

    operator: str = ""  # the PTX ISA's cache operator, for loads and stores
    prefetch: str = ""  # for loads


# "streaming" marks lines to be evicted first. "prefetch" has L2 fetch 256 bytes on a miss.
CACHE_HINTS = {"none": _Qualifiers(), "streaming": _Qualifiers(".cs"), "prefetch": _Qualifiers(prefetch=".L2::256B")}
# The letter of each atomic operation's PTX type, by the kind of element.
_ATOMIC_TYPES = {
    "add": {"signed": "u", "unsigned": "u", "float": "f"},
    **{operation: {"signed": "s", "unsigned": "u"} for operation in ("min", "max")},
    **{operation: {"signed": "b", "unsigned": "b"} for operation in ("and", "or", "xor")},
    **{operation: {"signed": "b", "unsigned": "b", "float": "b"} for operation in ("exch", "cas")},
}


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address in one state space, of elements of one type."""

    space: Literal["global", "shared", "shared::cluster"]
    dtype: DType
    base: Value  # i64 in global memory and i32 in shared
    offset: int = 0  # bytes; constants stay here, and so cost no instruction
    writable: bool = True
    cache_hint: str = "none"

    def __add__(self, elements: Value | int) -> "Pointer":
        size = self.dtype.size
        if isinstance(elements, int):
            return replace(self, offset=self.offset + elements * size)
        if not isinstance(elements, Value) or not elements.dtype.is_integer:
            raise BuildError(f"a pointer moves by an integer, not by {elements!r}")
        if self.space == "global" and elements.dtype in (I32, U32):
            base = instruction(f"mad.wide.{ptx_type(elements.dtype)}", I64, elements, size, self.base)
        else:
            base = self.base + elements.to(self.base.dtype) * size
        return replace(self, base=base)

    def cast(self, dtype: DType) -> "Pointer":
        return replace(self, dtype=dtype)

    def hinted(self, cache_hint: str) -> "Pointer":
        """The same address in global memory, whose accesses carry one of `CACHE_HINTS`."""
        if CACHE_HINTS[cache_hint].prefetch:
            self.base.code.target.require(Feature.L2_PREFETCH)
            self.base.code.needs_version((7, 4))
        return replace(self, cache_hint=cache_hint)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Value | Vector | float) -> None:
        (self + index).store(value)

    @property
    def address(self) -> ir.Address:
        if abs(self.offset) >= 2**31:
            return ir.Address((self.base + self.offset).register)
        return ir.Address(self.base.register, self.offset)

    def load(self, where: Condition = None, fill: float = 0) -> Value:
        """One element. Threads outside `where` touch no memory, and get `fill`."""
        code = self.base.code
        value = Value(code, code.register(self._scalar), self._scalar)
        if where is not None:
            code.emit(f"mov.{raw_type(value.dtype)}", value.register, literal(fill, value.dtype))
        type_name = ptx_type(value.dtype) if value.dtype.is_integer else f"b{value.dtype.bits}"
        code.emit(f"{self._load}.{type_name}", value.register, self.address, guard=guard(where))
        return value

    def load_vector(self, count: int, where: Condition = None, fill: Vector | float | None = 0) -> Vector:
        """`count` elements in one access, whose address must be a multiple of its size.
        With no `fill`, threads outside `where` get undefined bits. That saves an instruction, but ptxas
        then holds the registers from the kernel's start, so it suits only a kernel's first loads."""
        code = self.base.code
        size = count * self.dtype.size
        suffix = _access_suffix(size)
        words = tuple(Value(code, code.register(U32), U32) for _ in range(ceil_div(size, WORD_BYTES)))
        if where is not None and fill is not None:
            for word, initial in zip(words, self._fill_words(fill, len(words)), strict=True):
                code.emit("mov.b32", word.register, operand(initial, U32))
        code.emit(f"{self._load}.{suffix}", _registers(words), self.address, guard=guard(where))
        return Vector(self.dtype, count, words)

    def store(self, value: Value | Vector | float, where: Condition = None) -> None:
        self.check_writable()
        if not isinstance(value, Vector):
            suffix = f"b{self.dtype.bits}"
            source = operand(value, self._scalar)
        elif value.dtype is self.dtype:
            suffix = _access_suffix(value.size)
            source = _registers(value.words)
        else:
            raise BuildError(f"cannot store {value.dtype} through a pointer to {self.dtype}")
        operator = CACHE_HINTS[self.cache_hint].operator
        self.base.code.emit(f"st.{self.space}{operator}.{suffix}", self.address, source, guard=guard(where))

    def atomic(self, operation: str, *values: Value | float) -> Value:
        """One of PTX's atomic operations, such as "add" or "cas". Returns what was there."""
        code = self.base.code
        opcode = f"atom.{self._atomic_suffix(operation)}"
        before = Value(code, code.register(self.dtype), self.dtype)
        code.emit(opcode, before.register, self.address, *(operand(value, self.dtype) for value in values))
        return before

    def fetch_add(self, value: Value | float) -> Value:
        return self.atomic("add", value)

    def atomic_add(self, value: Value | float, where: Condition = None) -> None:
        """As `fetch_add`, but nothing comes back, so the thread does not wait."""
        opcode = f"red.{self._atomic_suffix('add')}"
        self.base.code.emit(opcode, self.address, operand(value, self.dtype), guard=guard(where))

    def _atomic_suffix(self, operation: str) -> str:
        self.check_writable()
        if self.dtype.size < WORD_BYTES:
            raise BuildError(f"an atomic operation takes 32 or 64 bits, not {self.dtype}")
        kind = _ATOMIC_TYPES[operation].get(self._scalar.kind)
        if kind is None:
            raise BuildError(f"an atomic '{operation}' takes integers, not {self.dtype}")
        return f"{self.space}.{operation}.{kind}{self.dtype.bits}"

    def prefetch(self, where: Condition = None) -> None:
        """Starts bringing the line that holds this element into L2."""
        self.base.code.emit("prefetch.global.L2", self.address, guard=guard(where))

    def copy_async(self, source: "Pointer", count: int, zero: Condition = None, where: Condition = None) -> None:
        """Start copying `count` elements here. Threads in `zero` read nothing and write zeros."""
        if zero is not None:
            self.base.code.needs_version((7, 5))
        self._cp_async(source, count, [] if zero is None else [operand(zero, BOOL)], where)

    def copy_async_partly(self, source: "Pointer", count: int, read: Value, where: Condition = None) -> None:
        """As `copy_async`, but only the first `read` elements are read. The rest become zeros."""
        self._cp_async(source, count, [operand(read * self.dtype.size, I32)], where)

    def _cp_async(self, source: "Pointer", count: int, optional: list[ir.Operand], where: Condition) -> None:
        size = count * self.dtype.size
        code = self.base.code
        if (self.space, source.space) != ("shared", "global") or source.dtype is not self.dtype:
            raise BuildError("an asynchronous copy goes from global to shared memory, between pointers of one type")
        if size not in (4, 8, 16):
            raise BuildError(f"an asynchronous copy moves 4, 8 or 16 bytes, not {size}")
        operands = [self.address, source.address, size, *optional]
        code.emit(f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global", *operands, guard=guard(where))

    @property
    def _scalar(self) -> DType:
        if self.dtype is BOOL or self.dtype.size > 8:
            raise BuildError(f"no register holds an element of {self.dtype}: use load_vector, or cast the pointer")
        return self.dtype

    @property
    def _load(self) -> str:
        operator, prefetch = CACHE_HINTS[self.cache_hint]
        return f"ld.{self.space}{operator}{'' if self.writable else '.nc'}{prefetch}"

    def check_writable(self) -> None:
        if not self.writable:
            raise BuildError("this pointer is an input: declare it with k.output to store through it")

    def _fill_words(self, fill: Vector | float, count: int) -> list[Value | int]:
        if isinstance(fill, Vector):
            return list(fill.words)
        if fill == 0:
            return [0] * count
        return list(np.full(VECTOR_BYTES // self.dtype.size, fill, self.dtype.numpy).view(np.uint32)[:count].tolist())


def _access_suffix(size: int) -> str:
    if not is_power_of_two(size) or size > VECTOR_BYTES:
        raise BuildError(f"one access moves 1, 2, 4, 8 or 16 bytes, not {size}")
    return f"v{size // WORD_BYTES}.b32" if size > WORD_BYTES else f"b{8 * size}"


def _registers(words: tuple[Value, ...]) -> ir.Operand:
    return ir.Braces(tuple(word.register for word in words)) if len(words) > 1 else words[0].register
