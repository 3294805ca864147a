"""What is fixed in the PTX of a contraction kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gpukit.dtypes import I32, DType
from gpukit.ops.contract.frontend.contraction import SKIP, Epilogue
from gpukit.ops.contract.frontend.index import Index
from gpukit.ops.contract.frontend.loop_nest import Group
from gpukit.ops.contract.frontend.semirings import Semiring
from gpukit.targets import Target

Steps = Mapping[str, int]  # constant distances along axes

# Split-K's modes: which tiles are cut along the depth, and what adds their parts.
ALL_TILES = "all"  # a second kernel
LAST_WAVE = "last-wave"  # a second kernel, for those tiles only
IN_CLUSTER = "cluster"  # the blocks of a tile are a cluster, and send one another their parts
SPLIT_MODES = ALL_TILES, LAST_WAVE, IN_CLUSTER


@dataclass(frozen=True)
class Tile:
    """A block's tile, for the kernels that go through shared memory. In a GEMM's terms it is M x N x K."""

    rows: int
    columns: int
    depth: int
    stages: int
    own_rows: int  # of a thread, or on the tensor cores of a warp or a warpgroup
    own_columns: int

    @property
    def owners(self) -> tuple[int, int]:
        """How many of those there are down the tile, and across it."""
        return self.rows // self.own_rows, self.columns // self.own_columns

    def pipeline_bytes(self, left: DType, right: DType) -> int:
        """For operands that are stored in these types."""
        return self.stages * (self.rows * left.size + self.columns * right.size) * self.depth


@dataclass(frozen=True)
class RegisterBlock:
    """For the direct kernel: the results that a team of lanes holds, and how it walks the depth."""

    order: Group = ()  # the output's axes, as teams are numbered
    row: str = ""
    rows: int = 1
    column: str = ""
    columns: int = 1
    lanes: int = 1  # that share the depth
    run: int = 1  # neighbouring terms that a lane takes together
    unroll: int = 1
    filter: tuple[int, ...] | None = None  # the depth's extents, where it is unrolled
    rolled: str = ""  # an axis of a large filter that stays a loop, or ptxas would start more reads than it can hold

    @property
    def spans(self) -> dict[str, int]:
        """The block's extent along each of its two axes."""
        return {self.row: self.rows, self.column: self.columns}

    @property
    def step(self) -> int:
        """The terms that the team takes in one round of its loop."""
        return self.lanes * self.run * self.unroll if self.filter is None else max(math.prod(self.filter), 1)


@dataclass(frozen=True)
class GatherSpec:
    """The compile-time part of a `Gather`."""

    index: Index
    boundary: str
    is_folded: bool


@dataclass(frozen=True)
class OperandSpec:
    """The compile-time part of a `StridedOperand`."""

    name: str
    dtype: DType
    axes: Group  # those that it has a stride along
    unit_axes: Group  # those whose stride is 1
    bounded_by: frozenset[str]
    has_origin: bool
    gathers: tuple[GatherSpec, ...]
    along: str | None  # its vectors' axis, or the one along which it comes nearest to having any
    width: int  # elements in a vector
    has_tail: bool  # whether that axis may end inside a vector


@dataclass(frozen=True)
class NestSpec:
    """The compile-time part of a `LoopNest`."""

    name: str
    target: Target
    semiring: Semiring
    working: DType
    index_bits: int
    batch: Group
    rows: Group
    columns: Group
    depth: Group
    left: OperandSpec
    right: OperandSpec
    results: tuple[OperandSpec, ...]  # y, and then any indices
    addend: OperandSpec | None  # c
    bias: OperandSpec | None
    scales: tuple[OperandSpec, ...]  # of each finished sum
    block_scales: tuple[OperandSpec | None, OperandSpec | None]  # of left and right, which change along the depth
    promotes: bool  # on the tensor cores: see `promotion`
    epilogue: Epilogue
    split_k: str | None  # its mode. With ALL_TILES, the results are the partial sums of one part of the depth
    steps_stay_in_line: bool = False  # whether a step's length divides the depth's fastest axis

    @property
    def pads_beside_infinity(self) -> bool:
        """Whether one operand has reads that are skipped, and the other's type can hold an infinity."""
        return any(
            any(gather.boundary == SKIP for gather in padded.gathers) and (other.dtype.is_float or other.dtype is I32)
            for padded, other in ((self.left, self.right), (self.right, self.left))
        )

    @property
    def partial_types(self) -> tuple[DType, ...]:
        """The type of each result before the epilogue: the working type, and i32 for any indices."""
        return (self.working, I32)[: len(self.results)]

    def is_k_major(self, operand: OperandSpec) -> bool:
        """Whether the operand is contiguous along the depth, or nearest to it."""
        return operand.along in self.depth
