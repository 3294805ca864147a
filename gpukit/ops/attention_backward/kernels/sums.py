"""Clears the scratch that gradients are summed in, and adds up and rounds what was gathered there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from gpukit.dtypes import I64, U32, U64, DType
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.values import Value, assign
from gpukit.ptx.vectors import Vector
from gpukit.targets import VECTOR_BYTES, Target
from gpukit.tiles.indexing import Divisor
from gpukit.tiles.reduce import Team

THREADS = 256


@cache
def clear(target: Target) -> Built:
    k = Kernel("clear", target, THREADS, "Writes zeros.", f"ceil(vectors / {THREADS})")
    words = VECTOR_BYTES // U32.size
    number = k.block.to(I64) * THREADS + k.thread.to(I64)
    vector = k.output("scratch", U32, vector=words) + number * words
    vector.store(Vector(U32, words, (k.constant(0, U32),) * words), where=number < k.parameter("vectors", I64))
    return k.finish()


@dataclass(frozen=True)
class SumSpec:
    name: str
    target: Target
    terms: DType
    result: DType
    kept_axes: int
    summed_axes: int
    width: int  # neighbouring results that a thread takes
    lanes: int  # that share each sum
    accumulates: bool


@cache
def sum_terms(spec: SumSpec) -> Built:
    """y = factor * the sum of x along some axes, in a fixed order. If it `accumulates`, that is added to y."""
    k = Kernel(spec.name, spec.target, THREADS, "Sums x along some axes.", f"results / {THREADS // spec.lanes}")
    team = Team(k, spec.lanes)
    number = k.block.to(I64) * (THREADS // spec.lanes) + team.number.to(I64)
    k.exit(number >= k.parameter("results", I64))
    x_offset, y_offset = _offsets(k, "kept", spec.kept_axes, number, "xy")
    x = k.input("x", spec.terms, vector=spec.width) + x_offset
    y = k.output("y", spec.result, vector=spec.width) + y_offset

    totals = [k.var(0, spec.terms) for _ in range(spec.width)]
    with k.loop(team.member.to(I64), k.parameter("terms", I64), spec.lanes) as term:
        (offset,) = _offsets(k, "summed", spec.summed_axes, term, "x")
        values = (x + offset).load_vector(spec.width).to(spec.terms)
        assign(totals, [total + value for total, value in zip(totals, values, strict=True)])
    sums = [team.sum([total.snapshot()]) * k.parameter("factor", spec.terms) for total in totals]
    with k.when(team.member == 0):
        if spec.accumulates:
            sums = [own + earlier for own, earlier in zip(sums, y.load_vector(spec.width).to(spec.terms), strict=True)]
        y.store(Vector.pack(sums, spec.result))
    return k.finish()


def _offsets(k: Kernel, group: str, rank: int, number: Value, operands: Sequence[str]) -> list[Value]:
    """Each operand's offset at this position of a group of axes, counted row-major."""
    offsets = [k.constant(0, I64) for _ in operands]
    for axis in reversed(range(rank)):
        number, index = Divisor(k, f"{group}{axis}", "its extent", U64).divide(number) if axis else (number, number)
        strides = (k.parameter(f"{name}_{group}{axis}_stride", I64) for name in operands)
        offsets = [offset + index * stride for offset, stride in zip(offsets, strides, strict=True)]
    return offsets
