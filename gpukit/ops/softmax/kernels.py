"""Softmax kernels.

`on_chip` holds a row in registers, across a cluster if need be, as QuACK's softmax does. `online` is the two-pass
algorithm of Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018).
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import chain

from gpukit.dtypes import F64, I32, I64
from gpukit.ops.softmax.row import SoftmaxKernel, SoftmaxSpec, Span
from gpukit.ptx.builder import Built
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, maximum
from gpukit.ptx.vectors import Vector
from gpukit.targets import VECTOR_BYTES, WARP
from gpukit.tiles.indexing import clamp_to_tile, index_type
from gpukit.tiles.ragged import DeferredVector, before_boundary, past_boundary, run_pieces
from gpukit.tiles.softmax import RunningSum, exp_difference, merge_warps, rescale


def _scores(spans: Sequence[Span], loaded: Sequence[DeferredVector]) -> list[list[Value]]:
    return [span.scores(vector) for span, vector in zip(spans, loaded, strict=True)]


@cache
def naive(spec: SoftmaxSpec) -> Built:
    """One thread per row, which it reads three times. Neighbouring lanes are a whole row apart."""
    kernel = SoftmaxKernel(spec, "one thread to each")
    k = kernel.k
    (row,) = kernel.own_rows()
    working = kernel.working
    largest = k.var(-math.inf, working)
    total = k.var(0, F64)  # so long a chain of f32 sums would drift

    k.phase("Maximum")
    with k.loop(0, row.visible) as column:
        (span,) = row.body(column)
        largest.set(maximum(largest, *span.scores(span.load())))
    k.phase("Sum of exponentials")
    with k.loop(0, row.visible) as column:
        (span,) = row.body(column)
        total += exp_difference(span.scores(span.load()), largest, kernel.scale)[0].to(F64)
    k.phase("Normalise")
    factor = row.finish(largest, total.to(working))
    with k.loop(0, row.length) as column:
        (span,) = row.body(column)
        span.write(exp_difference(span.scores(span.load()), largest, kernel.scale), factor)
    return k.finish()


@cache
def on_chip(spec: SoftmaxSpec) -> Built:
    """The row is read once, and stays in its team's registers until it is written. From sm_90 on,
    the team can be a cluster of blocks."""
    kernel = SoftmaxKernel(spec, "held in registers")
    _in_registers(kernel)
    return kernel.k.finish()


@cache
def flat(spec: SoftmaxSpec) -> Built:
    """As `on_chip`, for short rows that make one run. They are moved in vectors that take no notice of where rows end,
    and each team finds its own in shared memory."""
    kernel = SoftmaxKernel(spec, "staged in shared memory")
    k = kernel.k
    inputs = [_StagedRows(kernel, "x", spec.ragged_run, may_have_gaps=spec.ragged_run)]
    if spec.staged_mask:
        inputs.append(_StagedRows(kernel, "mask", is_ragged=True))
    y = _StagedRows(kernel, "y", spec.ragged_run)
    kernel.pointers |= {run.name: run.stage + -run.offset for run in (*inputs, y)}

    k.phase("Stage the inputs")
    _copy([(run.start + at, run.stage + at, size, exists) for run in inputs for at, size, exists in run.pieces()])
    k.barrier()
    _in_registers(kernel)
    k.phase("Store y")
    k.barrier()
    _copy([(y.stage + at, y.start + at, size, exists) for at, size, exists in y.pieces()])
    return k.finish()


class _StagedRows:
    """A block's rows of one operand, and their stage in shared memory. Both start equally far past a boundary."""

    def __init__(self, kernel: SoftmaxKernel, name: str, is_ragged: bool, may_have_gaps: bool = False) -> None:
        self.k = k = kernel.k
        self.name = name
        spec = kernel.spec
        operand = kernel.pointers[name]
        self.width = VECTOR_BYTES // operand.dtype.size
        cols = kernel.cols.to(I32)
        pitch = k.parameter("pitch", I32, f"elements from one row of {name} to the next") if may_have_gaps else cols
        longest = spec.share.team * spec.share.vectors * spec.share.width
        widest_gap = min(longest, self.width - 1) if may_have_gaps else 0
        self.capacity = spec.rows_per_block * (longest + widest_gap)
        rows = clamp_to_tile(kernel.rows - kernel.first_row, spec.rows_per_block)
        self.count = (rows - 1) * pitch + cols
        self.offset = kernel.first_row.to(I64) * pitch.to(I64)
        self.start = operand + self.offset
        self.head = before_boundary(self.start) if is_ragged else None
        stage = k.shared(f"{name}_tile", operand.dtype, self.capacity + self.width * is_ragged)
        self.stage = stage + past_boundary(self.start) if is_ragged else stage

    def pieces(self) -> list[tuple[Value, int, Value]]:
        return run_pieces(self.k, self.count, self.capacity, self.width, self.head)


def _copy(moves: Sequence[tuple[Pointer, Pointer, int, Value]]) -> None:
    """Each move has its source, its target, its size and its guard. All are in flight at once."""
    loaded = [source.load_vector(size, exists) for source, _, size, exists in moves]
    for (_, target, _, exists), vector in zip(moves, loaded, strict=True):
        target.store(vector, exists)


def _in_registers(kernel: SoftmaxKernel) -> None:
    k = kernel.k
    team = kernel.team

    k.phase("Load")
    rows = {row: [*row.body(), *row.ends()] for row in kernel.own_rows()}
    loaded = [[span.load() for span in spans] for spans in rows.values()]

    for (row, spans), vectors in zip(rows.items(), loaded, strict=True):
        k.phase("Scale and mask; exponentials against the warp's maximum")
        scores = _scores(spans, vectors)
        warp_max = team.max([*chain(*scores)])
        weights = [exp_difference(values, warp_max, kernel.scale) for values in scores]
        row_max, row_sum = merge_warps(team, warp_max, team.sum([*chain(*weights)]), kernel.scale)

        k.phase("Normalise and store")
        factor = row.finish(row_max, row_sum)
        factor = factor if team.size <= WARP else rescale(factor, warp_max, row_max, kernel.scale)
        for span, values in zip(spans, weights, strict=True):
            span.write(values, factor)


class _TwoPasses:
    """A row that is read twice. Shared memory keeps as much of it as it can hold, and only the rest is read again.
    A thread reads back only what it put there, so needs no barrier."""

    def __init__(self, kernel: SoftmaxKernel) -> None:
        self.kernel = kernel
        self.share = share = kernel.spec.share
        k = kernel.k
        (self.row,) = kernel.own_rows()
        self.step = share.vectors * share.span
        self.ends = self.row.ends()
        self.end_scores = _scores(self.ends, [span.load() for span in self.ends])
        if share.stashed:
            stash = k.shared("stash", kernel.spec.dtypes[0], share.stashed * k.threads * share.width)
            self.stash = stash + k.thread * share.width

    def _steps(self) -> AbstractContextManager[Value]:
        """As far as any causal limit."""
        return self.kernel.k.loop(0, self.row.visible_vectors, self.step)

    def _slots(self, first: Value) -> Iterator[tuple[Pointer, Value]]:
        """Where the stash has each of this step's vectors, and whether it has room for it."""
        share = self.share
        for turn in range(share.vectors):
            slot = self.stash + first // share.blocks * share.width + turn * self.kernel.k.threads * share.width
            yield slot, first < (share.stashed - turn) * share.team

    def first_pass(self) -> tuple[Value, Value]:
        """The maximum and the sum over all of the team's part."""
        kernel = self.kernel
        kernel.k.phase("First pass: each thread's running maximum and sum")
        running = RunningSum(kernel.k, kernel.working, kernel.scale)
        with self._steps() as first:
            spans = self.row.body(first)
            loaded = [span.load() for span in spans]
            if self.share.stashed:
                for (slot, fits), vector in zip(self._slots(first), loaded, strict=True):
                    slot.store(vector(), fits)
            running.add([*chain(*_scores(spans, loaded))])
        for scores in self.end_scores:
            running.add(scores)
        kernel.k.phase("Merge the threads' maxima and sums")
        return running.merged(kernel.team)

    def second_pass(self, row_max: Value, row_sum: Value) -> None:
        scale = self.kernel.scale
        factor = self.row.finish(row_max, row_sum)
        self.kernel.k.phase("Second pass: normalise and store")
        for span, scores in zip(self.ends, self.end_scores, strict=True):
            span.write(exp_difference(scores, row_max, scale), factor)
        with self._steps() as first:
            spans = self.row.body(first)
            for span, scores in zip(spans, _scores(spans, self._load_again(spans, first)), strict=True):
                span.write(exp_difference(scores, row_max, scale), factor)
        if self.kernel.spec.causal:
            self._write_hidden(factor)

    def _write_hidden(self, factor: Value) -> None:
        """Zeros, or NaN in a row that has one."""
        k = self.kernel.k
        k.phase("The steps past the causal limit")
        zeros = [k.constant(0, self.kernel.working)] * self.share.width
        unsigned = index_type(self.kernel.spec.tiling.index_bits)
        steps = (self.row.visible_vectors + (self.step - 1)).to(unsigned) // self.step
        with k.loop(steps.to(self.kernel.index) * self.step, self.row.vectors, self.step) as first:
            for span in self.row.body(first):
                span.write(zeros, factor)

    def _load_again(self, spans: Sequence[Span], first: Value) -> list[DeferredVector]:
        if not self.share.stashed:
            return [span.load() for span in spans]
        kept = [(fits, slot.load_vector(self.share.width, fits)) for slot, fits in self._slots(first)]
        return [span.load(unless=fits, instead=vector) for span, (fits, vector) in zip(spans, kept, strict=True)]


@cache
def online(spec: SoftmaxSpec) -> Built:
    """Two passes, for rows too wide for registers. From sm_90 on, the team can be a cluster of blocks."""
    kernel = SoftmaxKernel(spec, "in two passes")
    passes = _TwoPasses(kernel)
    row_max, row_sum = passes.first_pass()
    passes.second_pass(row_max, row_sum)
    return kernel.k.finish()


_PARTS_DOC = "a maximum and a sum for each block"


@cache
def split_first_pass(spec: SoftmaxSpec) -> Built:
    """For a few very wide rows, the two passes are two kernels. Any number of blocks can then share a row."""
    kernel = SoftmaxKernel(spec, "as far as the maximum and sum of each block's part", name="softmax_parts")
    k = kernel.k
    parts = k.output("parts", kernel.working, _PARTS_DOC, vector=2)
    pair = _TwoPasses(kernel).first_pass()
    (parts + k.block.to(I64) * 2).store(Vector.pack(pair, kernel.working), k.thread == 0)
    return k.finish()


@cache
def split_second_pass(spec: SoftmaxSpec) -> Built:
    kernel = SoftmaxKernel(spec, "from the maximum and sum of each block's part")
    k = kernel.k
    splits = spec.share.splits
    parts = k.input("parts", kernel.working, _PARTS_DOC, vector=2) + kernel.first_row.to(I64) * (2 * splits)
    passes = _TwoPasses(kernel)
    k.phase("Merge the row's parts")
    running = RunningSum(k, kernel.working, kernel.scale)
    with k.loop(k.thread, splits, k.threads) as part:
        part_max, part_sum = (parts + part * 2).load_vector(2).to(kernel.working)
        running.add([part_max], counts=[part_sum])
    row_max, row_sum = running.merged(kernel.team)
    passes.second_pass(row_max, row_sum)
    return k.finish()
