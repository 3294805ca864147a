"""From a flat index to coordinates and offsets, when extents and strides arrive at run time.

Offsets are always 64-bit, and worked out once per tile or row; within one, indices are 32-bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpukit.dtypes import I32, I64, U32, U64, DType
from gpukit.layouts import Axis
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Value, minimum, mul_high
from gpukit.sizes import ceil_div, ceil_log2, is_power_of_two, multiplier

WHOLE = 0  # as a tile extent: the axis is not split, and the kernel walks all of it


def index_type(bits: int) -> DType:
    return {32: U32, 64: U64}[bits]


def index_bits(count: int) -> int:
    """The width that a flat index over `count` things needs, with room for a last block that overshoots."""
    return 32 if count < 2**31 - 2**20 else 64


class Divisor:
    """Division by a parameter as a multiplication, exact for numerators whose top bit is clear."""

    def __init__(self, k: Kernel, name: str, doc: str, dtype: DType = U32) -> None:
        self.value = k.parameter(name, dtype, doc)
        self.multiplier = k.parameter(f"{name}_multiplier", dtype, f"2^{dtype.bits} * (2^shift - {name}) / {name} + 1")
        self.shift = k.parameter(f"{name}_shift", U32, f"ceil(log2({name}))")

    @staticmethod
    def arguments(name: str, value: int, dtype: DType = U32) -> dict[str, int]:
        return {name: value, f"{name}_multiplier": multiplier(value, dtype.bits), f"{name}_shift": ceil_log2(value)}

    def divide(self, numerator: Value) -> tuple[Value, Value]:
        """The quotient and the remainder, in the numerator's type."""
        n = numerator.to(self.value.dtype)
        quotient = mul_high(n, self.multiplier) + n >> self.shift
        return quotient.to(numerator.dtype), (n - quotient * self.value).to(numerator.dtype)


def divided(number: Value, divisor: int) -> tuple[Value, Value]:
    """The quotient and the remainder of a number that is not negative. ptxas would divide even by a constant."""
    if is_power_of_two(divisor):
        return number // divisor, number % divisor
    n = number.to(index_type(number.dtype.bits))
    quotient = (mul_high(n, multiplier(divisor, n.dtype.bits)) + n >> ceil_log2(divisor)).to(number.dtype)
    return quotient, number - quotient * divisor


def scaled(index: Value | int, stride: Value | int) -> Value | int:
    """An offset along a stride, which is a 64-bit parameter or else known at compile time."""
    if isinstance(index, int):
        return stride * index if index else 0
    return index.to(I64) * stride if isinstance(stride, Value) or index.dtype.size == 8 else index * stride


def clamp_to_tile(remaining: Value, tile: int) -> Value:
    """How much of a tile exists, as 32 bits, where `remaining` elements lie from its start on."""
    return minimum(remaining, tile).to(I32)


@dataclass(frozen=True)
class Tiling:
    """What a kernel knows at compile time of the axes that its operands share, outermost first."""

    operands: tuple[str, ...]
    tile: tuple[int, ...]
    known_strides: tuple[tuple[int | None, ...], ...]  # [axis][operand]: 0, 1, or None for a parameter
    index_bits: int = 32
    order: tuple[int, ...] = ()  # the axes as tiles are numbered, slowest first, if not in their own order

    @classmethod
    def of(cls, operands: Sequence[str], axes: Sequence[Axis], tile: Sequence[int], index_bits: int = 32) -> "Tiling":
        known = tuple(tuple(1 if s == 1 else 0 if s == 0 else None for s in axis.strides) for axis in axes)
        return cls(tuple(operands), tuple(tile), known, index_bits)

    def tile_counts(self, axes: Sequence[Axis]) -> list[int]:
        pairs = zip(axes, self.tile, strict=True)
        return [
            1 if tile == WHOLE else axis.extent if tile == 1 else ceil_div(axis.extent, tile) for axis, tile in pairs
        ]

    def count(self, axes: Sequence[Axis]) -> int:
        return math.prod(self.tile_counts(axes))

    @property
    def formula(self) -> str:
        """`count`, in the parameters' terms."""
        counts = (f"extent{a}" if t == 1 else f"ceil(extent{a} / {t})" for a, t in enumerate(self.tile) if t != WHOLE)
        return " * ".join(counts) or "1"

    def arguments(self, axes: Sequence[Axis]) -> dict[str, int]:
        arguments = {}
        for number, (axis, count) in enumerate(zip(axes, self.tile_counts(axes), strict=True)):
            arguments[f"extent{number}"] = axis.extent
            arguments |= Divisor.arguments(f"count{number}", count, index_type(self.index_bits))
            arguments |= {f"{name}_stride{number}": s for name, s in zip(self.operands, axis.strides, strict=True)}
        return arguments


class Axes:
    """A Tiling's parameters, declared in a kernel."""

    def __init__(self, k: Kernel, tiling: Tiling) -> None:
        self.k = k
        self.tiling = tiling
        split = [axis for axis in tiling.order or range(len(tiling.tile)) if tiling.tile[axis] != WHOLE]
        self.outermost = split[0] if split else None
        self.extents = [k.parameter(f"extent{axis}", I64, f"of axis {axis}") for axis in range(len(tiling.tile))]
        self.strides = {
            name: [
                k.parameter(f"{name}_stride{axis}", I64, "in elements")
                if (stride := known[operand]) is None
                else stride
                for axis, known in enumerate(tiling.known_strides)
            ]
            for operand, name in enumerate(tiling.operands)
        }
        self._counts = {
            axis: Divisor(k, f"count{axis}", f"ceil(extent{axis} / {tiling.tile[axis]})", index_type(tiling.index_bits))
            for axis in split[1:]
        }

    def locate(self, flat: Value) -> "TilePosition":
        """The tile with this number."""
        flat = flat.to(index_type(self.tiling.index_bits))
        starts = {}
        for axis, count in reversed(self._counts.items()):
            flat, starts[axis] = count.divide(flat)
        if self.outermost is not None:
            starts[self.outermost] = flat
        return TilePosition(self, {axis: index.to(I64) * self.tiling.tile[axis] for axis, index in starts.items()})


@dataclass(frozen=True)
class TilePosition:
    """Where one tile lies among the axes."""

    axes: Axes
    starts: dict[int, Value]  # the first coordinate along each axis that is split

    def offset(self, operand: str) -> Value:
        strides = self.axes.strides[operand]
        terms = [start * strides[axis] for axis, start in self.starts.items()]
        return sum(terms[1:], terms[0]) if terms else self.axes.k.constant(0, I64)

    def remaining(self, axis: int) -> Value:
        """How many positions lie from the tile's start to the end of `axis`."""
        return self.axes.extents[axis] - self.starts[axis]

    def valid(self, axis: int) -> Value:
        """How many of the tile's positions along `axis` exist."""
        return clamp_to_tile(self.remaining(axis), self.axes.tiling.tile[axis])
