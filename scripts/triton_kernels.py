"""Triton's side of compare-triton.py: a kernel for each op, and the configurations to search.

Each gets what a tuned Triton kernel would: divisibility hints, 32-bit offsets, and no bounds masks where its
tile divides the problem.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpukit.dtypes import F32, I32, U64, DType
from gpukit.plan import AddressOf, Entry, Launch, Parameter, Plan
from gpukit.targets import WARP, Target

VERSION = triton.__version__
TOOLS = Path(triton.knobs.nvidia.ptxas.path).parent
LOG2_E = tl.constexpr(math.log2(math.e))

_POINTERS = {"f16": "*fp16", "bf16": "*bf16", "f32": "*fp32", "i32": "*i32"}
_PER_THREAD = range(8, 65)  # elements: fewer leave the memory bus idle, and more leave too few warps


@triton.jit
def transpose(x, y, rows, cols, BM: tl.constexpr, BN: tl.constexpr, EVEN: tl.constexpr):
    i = (tl.program_id(1) * BM + tl.arange(0, BM))[:, None]
    j = (tl.program_id(0) * BN + tl.arange(0, BN))[None, :]
    inside = None if EVEN else (i < rows) & (j < cols)
    tl.store(y + j * rows + i, tl.load(x + i * cols + j, inside), inside)


@triton.jit
def softmax(x, y, rows, cols, scale, BM: tl.constexpr, BN: tl.constexpr, EVEN: tl.constexpr):
    i = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    j = tl.arange(0, BN)[None, :]
    inside = None if EVEN else (i < rows) & (j < cols)
    scores = tl.load(x + i * cols + j, inside, None if EVEN else float("-inf")).to(tl.float32) * scale
    weights = tl.exp2((scores - tl.max(scores, 1)[:, None]) * LOG2_E)
    tl.store(y + i * cols + j, weights * (1 / tl.sum(weights, 1))[:, None], inside)


@triton.jit
def _attend(out, top, total, queries, k, v, i, start, stop, scale, BN: tl.constexpr, DIAGONAL: tl.constexpr):
    D: tl.constexpr = queries.shape[1]
    tile = tl.arange(0, BN)[:, None] * D + tl.arange(0, D)[None, :]
    for key in range(start, stop, BN):
        scores = tl.dot(queries, tl.trans(tl.load(k + key * D + tile)))
        if DIAGONAL:
            scores = tl.where(key + tl.arange(0, BN)[None, :] <= i, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(queries.dtype), tl.load(v + key * D + tile), out * shrink[:, None])
    return out, top, total


@triton.jit
def attention(q, k, v, o, seq, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr):
    head, first = tl.program_id(1) * seq * D, tl.program_id(0) * BM
    i = (first + tl.arange(0, BM))[:, None]
    own = head + i * D + tl.arange(0, D)[None, :]
    queries, k, v, scale = tl.load(q + own), k + head, v + head, scale * LOG2_E
    out, top, total = (
        tl.zeros((BM, D), tl.float32),
        tl.full((BM,), float("-inf"), tl.float32),
        tl.zeros((BM,), tl.float32),
    )
    out, top, total = _attend(out, top, total, queries, k, v, i, 0, first if CAUSAL else seq, scale, BN, False)
    if CAUSAL:
        out, top, total = _attend(out, top, total, queries, k, v, i, first, first + BM, scale, BN, True)
    tl.store(o + own, out * (1 / total)[:, None])


@dataclass(frozen=True)
class Candidate:
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[str | int | float, ...]  # a string names a buffer
    constants: dict[str, int]
    warps: int
    stages: int = 1

    def __str__(self) -> str:
        stages = f", {self.stages} stages" * (self.stages > 1)
        return f"{self.constants['BM']} x {self.constants['BN']}, {self.warps} warp{'s' * (self.warps > 1)}{stages}"

    def plan(self, dtype: DType, target: Target) -> Plan:
        kinds = {str: (_POINTERS[dtype.name], U64), int: ("i32", I32), float: ("fp32", F32)}
        given = dict(zip((n for n in self.kernel.arg_names if n not in self.constants), self.arguments, strict=True))
        typed = {name: kinds[type(value)] for name, value in given.items()}
        signature = {name: typed[name][0] if name in typed else "constexpr" for name in self.kernel.arg_names}
        hints = {
            (self.kernel.arg_names.index(name),): [["tt.divisibility", 16]]
            for name, value in given.items()
            if isinstance(value, str) or (isinstance(value, int) and value % 16 == 0)
        }
        compiled = triton.compile(
            ASTSource(self.kernel, signature, self.constants, hints),
            GPUTarget("cuda", target.sm, WARP),
            {"num_warps": self.warps, "num_stages": self.stages},
        )
        # Triton adds two scratch pointers, which these kernels do not use.
        parameters = (*(Parameter(name, kind) for name, (_, kind) in typed.items()), *[Parameter("scratch", U64)] * 2)
        arguments = (*(AddressOf(value) if isinstance(value, str) else value for value in self.arguments), 0, 0)
        entry = Entry(compiled.name, compiled.asm["ptx"], parameters)
        return Plan((Launch(entry, self.grid, (WARP * self.warps, 1, 1), arguments, compiled.metadata.shared),))


def _transposes(problem: Any) -> Iterator[Candidate]:
    rows, cols = problem.rows, problem.cols
    for (down, across), warps in itertools.product([(32, 32), (32, 64), (64, 64), (64, 128), (128, 128)], [2, 4, 8]):
        if down * across // (WARP * warps) in _PER_THREAD:
            grid = triton.cdiv(cols, across), triton.cdiv(rows, down), 1
            constants = {"BM": down, "BN": across, "EVEN": rows % down == cols % across == 0}
            yield Candidate(transpose, grid, ("x", "y", rows, cols), constants, warps)


def _softmaxes(problem: Any) -> Iterator[Candidate]:
    rows, cols, across = problem.rows, problem.cols, triton.next_power_of_2(problem.cols)
    for down, warps in itertools.product([1, 4, 16, 64], [1, 2, 4, 8, 16, 32]):
        if down * across // (WARP * warps) in _PER_THREAD and (down == 1 or warps <= 8):
            constants = {"BM": down, "BN": across, "EVEN": rows % down == 0 and cols == across}
            arguments = "x", "y", rows, cols, problem.scale
            yield Candidate(softmax, (triton.cdiv(rows, down), 1, 1), arguments, constants, warps)


def _attentions(problem: Any) -> Iterator[Candidate]:
    """For as many keys as queries, in a multiple of 256."""
    tiles = [(64, 64, 4), (128, 32, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8), (256, 32, 8), (256, 64, 8)]
    for (queries, keys, warps), stages in itertools.product(tiles, [2, 3]):
        grid = problem.seq // queries, problem.batch * problem.heads, 1
        constants = {"BM": queries, "BN": keys, "D": problem.head_dim, "CAUSAL": problem.causal}
        yield Candidate(attention, grid, (*"qkvo", problem.seq, problem.head_dim**-0.5), constants, warps, stages)


CANDIDATES = {"transpose": _transposes, "softmax": _softmaxes, "attention": _attentions}
