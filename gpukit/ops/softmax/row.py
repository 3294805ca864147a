"""A softmax row in global memory, as one member of its team sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpukit.dtypes import I32, I64, DType
from gpukit.layouts import vector_widths
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of, maximum, minimum, select
from gpukit.ptx.vectors import Vector
from gpukit.targets import SM_REGISTERS, Target
from gpukit.tiles.exponential import log_of_sum
from gpukit.tiles.indexing import Axes, Tiling, scaled
from gpukit.tiles.ragged import DeferredVector, before_boundary, past_boundary, realign
from gpukit.tiles.reduce import Team
from gpukit.tiles.softmax import normaliser, scale_and_mask, write_scaled

LEAST_REGISTERS = 64  # all that a block of 1024 threads can have


@dataclass(frozen=True)
class Share:
    """How rows are shared among threads."""

    width: int = 1  # elements per vector
    ragged: bool = False  # whether a row may start and end between vector boundaries
    team: int = 1  # threads per row
    vectors: int = 1  # that a thread holds of a row at once
    rows: int = 1  # per team
    blocks: int = 1  # of a cluster, over which the team is spread
    stashed: int = 0  # vectors that a thread keeps in shared memory between two passes
    splits: int = 1  # teams that share a row, each in a block of its own
    flat: bool = False  # whether a block's rows pass through shared memory as one run
    realigned: bool = False  # whether ragged rows of x are out of step with y's, whose vectors then take two of x's

    @property
    def most_in_ends(self) -> int:
        """A row's head and tail together have fewer elements, and a thread takes one of them."""
        return self.width * (4 if self.realigned else 2 * self.ragged)

    @property
    def span(self) -> int:
        """All the threads that share a row."""
        return self.team * self.splits


@dataclass(frozen=True)
class SoftmaxSpec:
    target: Target
    dtypes: tuple[DType, DType, DType | None]  # of x, y and the mask
    contiguous: frozenset[str]  # the operands whose columns are adjacent
    mask_vectors: bool
    causal: bool
    tiling: Tiling  # of the rows
    share: Share
    threads: int
    scaled: bool = True
    sure: int = 0  # how many of a thread's vectors exist in every row
    ragged_run: bool = False  # whether flat rows may start anywhere, and have small gaps between them in x
    staged_mask: bool = False  # whether the mask is one run too. Any other is read where it lies
    gain: float = 1.0  # multiplies the result
    cache_hint: str = "none"

    @property
    def rows_per_block(self) -> int:
        return self.threads * self.share.blocks // self.share.team * self.share.rows

    @property
    def registers(self) -> int:
        """What a thread needs, as ptxas's spills have shown: its scores and their mask, each row's addresses,
        and room to work. The planner keeps a large team's share within the least."""
        x, _, mask = self.dtypes
        share = self.share
        words = x.accumulator.size // 4
        mask_words = 0 if mask is None else max(mask.size / 4, not self.mask_vectors)
        scores = (share.vectors * share.width + share.ragged) * (words + mask_words)
        row = scores + 3 * words + 4 * (mask is not None) + 2 * self.causal
        return min(max(LEAST_REGISTERS, int(share.rows * row) + 24) + 16 * share.flat, SM_REGISTERS // self.threads)


def _split_scale(k: Kernel, working: DType) -> tuple[Value, Value]:
    """Two factors of the scale. The first has its sign, and multiplies x exactly. The second is positive, and
    multiplies the distance from the maximum. Neither product can overflow where the true exponent does not."""
    scale = k.parameter("scale", working)
    is_small = abs(scale) < 1
    size = select(is_small, k.constant(0.5, working), 1.0)
    exact = select(scale == 0, 0.0, select(scale < 0, -size, size))
    rest = select(scale == 0, 1.0, select(is_small, abs(scale) * 2, abs(scale)))
    return exact, rest


class SoftmaxKernel:
    """A builder, `k`, with softmax's parameters declared."""

    def __init__(self, spec: SoftmaxSpec, how: str, name: str = "softmax") -> None:
        doc = f"y = softmax(scale * x) along rows, {how}. Rows are numbered over the other axes, slowest first."
        self.row_blocks = spec.share.blocks * spec.share.splits
        grid = f"ceil(rows / {spec.rows_per_block})" if self.row_blocks == 1 else f"rows * {self.row_blocks}"
        self.k = k = Kernel(name, spec.target, spec.threads, doc, grid, spec.registers, spec.share.blocks)
        self.spec = spec
        self.team = Team(k, spec.share.team)
        self.member = self.team.member
        if spec.share.splits > 1:
            self.member += k.block % spec.share.splits * spec.share.team
        self.index = I32 if spec.tiling.index_bits == 32 else I64
        self.widths = {}
        self.pointers = {}
        for operand, dtype in zip(("x", "y", "mask"), spec.dtypes, strict=True):
            if dtype:
                widest = vector_widths(dtype.size)[0] if operand != "mask" or spec.mask_vectors else 1
                self.widths[operand] = min(spec.share.width, widest)
                declare = k.output if operand == "y" else k.input
                aligned = self.widths[operand]
                if operand != "mask" and spec.share.realigned:
                    aligned = 1
                elif operand != "mask" and spec.share.flat and not spec.ragged_run:
                    aligned = widest
                pointer = declare(operand, dtype, vector=aligned)
                self.pointers[operand] = pointer if operand == "mask" else pointer.hinted(spec.cache_hint)
        self.rows = k.parameter("rows", self.index)
        self.cols = k.parameter("cols", self.index)
        self.working = spec.dtypes[0].accumulator
        self.exact_scale: Value | None = None
        self.scale: Value | None = None
        if spec.scaled:
            self.exact_scale, self.scale = _split_scale(k, self.working)
        self.diagonal = k.parameter("diagonal", I64, "row i sees up to column i + diagonal") if spec.causal else None
        self.steps: dict[str, Value | int] = {
            name: 1 if name in spec.contiguous else k.parameter(f"{name}_column_stride", I64, "in elements")
            for name in self.pointers
        }
        self.lse = k.output("lse", self.working, "of each row") if "lse" in spec.tiling.operands else None
        self.axes = Axes(k, spec.tiling)

    @property
    def first_row(self) -> Value:
        """Of this block."""
        return (self.k.block // self.row_blocks).to(self.index) * self.spec.rows_per_block

    def own_rows(self) -> list["Row"]:
        spec = self.spec
        teams = self.spec.rows_per_block // self.spec.share.rows
        first = self.first_row + self.team.number.to(self.index)
        if spec.sure and teams > 1:
            self.k.exit(first >= self.rows)
        return [Row(self, first + teams * turn) for turn in range(spec.share.rows)]


class Row:
    """One row, as aligned vectors between a head and a tail. Those two are empty unless the row is ragged."""

    def __init__(self, kernel: SoftmaxKernel, number: Value) -> None:
        self.kernel = kernel
        self.share = kernel.spec.share
        place = kernel.axes.locate(number)
        width = self.share.width
        self._number = number
        self._place = place
        self.starts = {name: pointer + place.offset(name) for name, pointer in kernel.pointers.items()}
        self.member = kernel.member.to(kernel.index)
        self.length = self.visible = kernel.cols if kernel.spec.sure else select(number < kernel.rows, kernel.cols, 0)
        if kernel.diagonal is not None:
            seen = maximum(place.offset("query") + kernel.diagonal + 1, 0)
            self.visible = minimum(seen, self.length.to(I64)).to(kernel.index)
        self.head: Value | int = 0
        if self.share.realigned:
            head = before_boundary(self.starts["y"])
            self.x_shift = past_boundary(self.starts["x"] + head)
            head += select(self.x_shift > head, kernel.k.constant(width, I32), 0)  # or a load would precede the row
            self.head = minimum(head.to(kernel.index), self.length)
            x_vectors = (self.length - self.head + self.x_shift.to(kernel.index)) // width
            self.vectors = maximum(x_vectors - 1, 0)
            return
        if self.share.ragged:
            self.head = minimum(-place.offset("x").to(kernel.index) % width, self.length)
        self.vectors = (self.length - self.head) // width

    @property
    def visible_vectors(self) -> Value:
        """Those that start before any causal limit."""
        if self.kernel.diagonal is None:
            return self.vectors
        return minimum((self.visible - self.head + (self.share.width - 1)) // self.share.width, self.vectors)

    def body(self, first: Value | int = 0) -> list["Span"]:
        """This thread's share of the row's vectors, from vector number `first` on."""
        width = self.share.width
        span = self.share.span
        own = self.member + first
        column = own * width + self.head
        left = self.vectors - own
        exists = [left > turn * span if turn >= self.kernel.spec.sure else None for turn in range(self.share.vectors)]
        return [Span(self, column, turn * span * width, width, guard) for turn, guard in enumerate(exists)]

    def finish(self, row_max: Value, row_sum: Value) -> Value:
        """Writes any log-sum-exp, and returns what normalises the exponentials."""
        spec = self.kernel.spec
        if self.kernel.lse:
            first = (self._number < self.kernel.rows) & (self.member == 0)
            assert not spec.scaled, "the maximum would have to be scaled too"
            (self.kernel.lse + self._place.offset("lse")).store(row_max + log_of_sum(row_sum), first)
        return normaliser(row_sum) if spec.gain == 1 else normaliser(row_sum) * spec.gain

    def ends(self) -> list["Span"]:
        """This thread's one element of the head or the tail."""
        if not self.share.ragged:
            return []
        column = self.member + select(self.member < self.head, 0, self.vectors * self.share.width)
        return [Span(self, column, 0, 1, column < self.length)]


@dataclass(frozen=True)
class Span:
    """`width` columns of a row, from `column + shift`."""

    row: Row
    column: Value
    shift: int
    width: int
    exists: Condition

    def _accesses(self, name: str) -> list[tuple[Pointer, int]]:
        step = self.row.kernel.steps[name]
        width = min(self.width, self.row.kernel.widths[name])
        first = self.row.starts[name] + scaled(self.column, step)
        return [(first + scaled(self.shift + at, step), width) for at in range(0, self.width, width)]

    def _sees(self, at: int) -> Condition:
        causal = self.row.kernel.spec.causal
        return all_of(self.exists, self.row.visible - self.column > self.shift + at if causal else None)

    def load(self, unless: Condition = None, instead: Vector | int = 0) -> DeferredVector:
        """Loads x, except past a causal limit. Where `unless` holds, it gives `instead`."""
        ((pointer, width),) = self._accesses("x")
        wanted = all_of(self._sees(0), None if unless is None else ~unless)
        if width == 1 or not self.row.share.realigned:
            vector = pointer.load_vector(width, wanted, instead)
            return lambda: vector
        # The next lane loads the second vector too, so that L1 serves one of them.
        first = pointer + -self.row.x_shift
        low = first.load_vector(width, wanted, instead)
        high = (first + width).load_vector(width, wanted)
        shift = self.row.x_shift if unless is None else select(unless, 0, self.row.x_shift)
        return lambda: realign(low, high, shift)

    def scores(self, loaded: DeferredVector) -> list[Value]:
        kernel = self.row.kernel
        keep: list[Condition] = [self._sees(at) for at in range(self.width)]
        if "mask" in kernel.pointers:
            masks = [pointer.load_vector(width, self._sees(0)) for pointer, width in self._accesses("mask")]
            bits = [bit for mask in masks for bit in mask.nonzero()]  # false where nothing was read
            keep = [all_of(seen if kernel.spec.causal else None, bit) for seen, bit in zip(keep, bits, strict=True)]
        return scale_and_mask(loaded().to(kernel.working), kernel.exact_scale, keep)

    def write(self, weights: Sequence[Value], factor: Value) -> None:
        for number, (pointer, width) in enumerate(self._accesses("y")):
            write_scaled(pointer, weights[number * width :][:width], factor, self.exists)
