"""How each instruction passes on the undefined bits of its operands."""

import enum
import functools
from collections.abc import Callable

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.program import Op
from gpukit.sim.engine.regions import Access
from gpukit.sim.sanitizer.undefined_memory import NEEDS_FIELD, NOT_PADDING, bytes_of
from gpukit.targets import VECTOR_BYTES


class Propagation(enum.Enum):
    USES = enum.auto()  # an undefined operand is reported
    LOADS = enum.auto()
    STORES = enum.auto()
    # Two trials, with the undefined bits all clear and all set, show which bits of the result depend on them.
    MOVES_BITS = enum.auto()
    COMPUTES_ELEMENTS = enum.auto()  # and then those elements are wholly undefined
    # The others need no trial.
    KEEPS_BITS = enum.auto()  # each bit of the result depends on the same bit of the operands
    CARRIES = enum.auto()  # and also on those below it
    COMPUTES = enum.auto()  # all of the result depends on every bit

    @property
    def needs_trial(self) -> bool:
        return self in (Propagation.MOVES_BITS, Propagation.COMPUTES_ELEMENTS)


_NAMES = {
    Propagation.LOADS: "ld ldu ldmatrix",
    Propagation.STORES: "st stmatrix",
    Propagation.MOVES_BITS: "mov and or not shl shr shf prmt bfe bfi brev szext selp shfl vote movmatrix",
    Propagation.COMPUTES_ELEMENTS: "mma redux match",
    Propagation.KEEPS_BITS: "xor",
}
_BY_NAME = {name: rule for rule, names in _NAMES.items() for name in names.split()}
PURE_FAMILIES = ("integer", "floating", "comparison", "conversion", "logic", "moves")
_INTEGERS = {f"{sign}{bits}" for sign in "us" for bits in (8, 16, 32, 64)}


def rule_of(op: Op) -> Propagation:
    return _rule(op.instruction.opcode, op.form.family)


@functools.lru_cache(maxsize=4096)
def _rule(opcode: str, family: str) -> Propagation:
    name, *words = opcode.split(".")
    if family == "async_copy":
        return Propagation.LOADS
    if name == "st" and "async" in words:
        return Propagation.USES
    if name in _BY_NAME:
        return _BY_NAME[name]
    if family not in PURE_FAMILIES:
        return Propagation.USES
    if set(words) <= _INTEGERS | {"lo"}:
        if name == "cvt":
            return Propagation.MOVES_BITS
        if name in ("add", "sub", "mul", "mad", "neg"):
            return Propagation.CARRIES
    return Propagation.COMPUTES_ELEMENTS if "x2" in opcode else Propagation.COMPUTES


def spread(rule: Propagation, op: Op, bits: Array, width: int) -> Array:
    """The undefined bits of a result of this width, from those that a trial found, or else those of the operands."""
    if rule is Propagation.COMPUTES and op.form.family == "conversion":  # its operand may be the low end of a register
        bits = bits & np.uint64(2**op.bits - 1)
    if width == 1:
        return np.asarray(bits != 0)
    raw = np.dtype(f"u{width // 8}")
    if rule is Propagation.CARRIES:
        bits = bits | -bits
    elif rule is Propagation.COMPUTES:
        bits = (bits != 0) * np.array(-1).astype(raw)
    elif rule is Propagation.COMPUTES_ELEMENTS:
        is_packed = "16x2" in op.instruction.opcode or op.instruction.opcode.endswith(".f16")
        element = np.dtype("u2") if is_packed and width == 32 else raw
        bits = ((bits.view(element) != 0) * np.array(-1).astype(element)).view(raw)
    return bits.astype(raw, copy=False)


def all_bits(width: int) -> Array:
    """One register of this width, all of it undefined."""
    return np.array([2**width - 1], bool if width == 1 else f"u{width // 8}")


def is_byte_vector(op: Op) -> bool:
    """nvcc copies padding as a vector of bytes, if no field shares its word."""
    return op.bits == 8 and (op.has("v2") or op.has("v4"))


def padding_flags(op: Op, access: Access, bits_at: Callable[[Array], Array], is_everyone: bool) -> Array:
    """For each thread, the flags of the undefined bytes that it loads. `bits_at` gives the undefined bits of any bytes.

    Padding lies beside a field that is defined. In an array of structs, it is alike for all the threads of a load.
    """
    region = access.region
    bits = bits_at(bytes_of(access))
    has_field = (bits != 0xFF).any(axis=1)
    is_float = op.has("f32") or op.has("f64") or op.has("m8n8")
    flags = np.where(has_field & (not is_float), NEEDS_FIELD, NOT_PADDING)
    is_array = is_everyone and access.high - access.low > access.size and (bits == bits[0]).all()
    if op.has("m8n8") or not (is_array or is_byte_vector(op)):
        return flags
    if not is_float:  # nvcc may load padding by itself, as an integer
        starts = access.offsets - (region.base + access.offsets) % VECTOR_BYTES
        vectors = (starts[:, None] + np.arange(VECTOR_BYTES)).clip(0, len(region.data) - 1)
        has_field = (bits_at(vectors) != 0xFF).any(axis=1)
    return np.where(has_field, 0, flags)
