"""Picks the block of results that a team of the direct kernel holds.

The larger operand is nearly all the traffic, so lanes follow its fastest axis, in the output or in the depth. Where
the result is larger still, as in an update of low rank, they follow the result's.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from gpukit.ops.contract.frontend.loop_nest import StridedOperand
from gpukit.ops.contract.frontend.semirings import SUM_PROD
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask, splits_to_fill, team_count
from gpukit.ops.contract.kernels.direct import TERMS_IN_FLIGHT, THREADS
from gpukit.ops.contract.kernels.spec import RegisterBlock
from gpukit.sizes import next_power_of_two
from gpukit.targets import VECTOR_BYTES, WARP
from gpukit.tiles.indexing import index_bits

_LARGEST_FILTER = 121  # terms
_REUSE = 4  # results along an axis that share their reads of an operand
_BLOCKS_PER_SM = 8
_STEP_DIVISIONS = 80  # each unrolled term finds its place by one for each axis of the depth, and more than this spill
_STEP_REGISTERS = 64  # for the reads in flight in one step of a loop
_FILTER_REGISTERS = 140  # likewise, for a whole filter


def configure_naive(task: ContractionTask) -> ContractConfig:
    """One thread for each result."""
    nest = task.nest
    block = RegisterBlock(nest.outputs, filter=None if nest.depth else ())
    return ContractConfig("naive", block=block, index_bits=index_bits(nest.reach()))


def configure_direct(task: ContractionTask) -> ContractConfig:
    chooser = RegisterBlockChooser(task)
    return chooser.configure(chooser.best())


class RegisterBlockChooser:
    def __init__(self, task: ContractionTask) -> None:
        self.contraction = contraction = task.contraction
        self.nest = nest = task.nest
        self.target = task.target
        self.small, self.large = sorted(nest.sources, key=self._elements)
        self.depth = nest.count(nest.depth)
        self.mostly_writes = self.depth <= 1 or nest.count(nest.outputs) > _REUSE * self._elements(self.large)
        self.inner_depth = nest.depth[-1] if nest.depth else ""
        is_plain = contraction.semiring.plus and "indices" not in nest.operands
        self.cells = 32 // (1 if is_plain else 2) // (contraction.working.size // 4)

    def _elements(self, source: StridedOperand) -> int:
        return self.nest.count(tuple(filter(source.uses, self.nest.extents)))

    def best(self) -> RegisterBlock:
        block = self._following(self.large)
        contiguous_in_depth = self.large.distance(self.inner_depth) < self.large.distance(block.column)
        follows_writes = contiguous_in_depth or self.mostly_writes  # as lanes side by side cannot share a read
        across = self._lanes_along_output(self._following(self.nest.operands["y"]) if follows_writes else block)
        if self.depth == 1:
            return replace(across, filter=())
        for unrolled in self._as_filters(across):
            if self._read_registers(unrolled) <= _FILTER_REGISTERS:
                return unrolled
        block = self._lanes_along_depth(block) if contiguous_in_depth and self.depth >= WARP else self._looped(across)
        while block.unroll * len(self.nest.depth) > _STEP_DIVISIONS:
            block = replace(block, unroll=block.unroll // 2)
        while self._read_registers(block) > _STEP_REGISTERS and block.run * block.unroll > 1:
            block = replace(block, unroll=block.unroll // 2) if block.unroll > 1 else replace(block, run=block.run // 2)
        return block

    def configure(self, block: RegisterBlock) -> ContractConfig:
        threads = team_count(self.nest, block) * block.lanes
        room = self.target.gpu.sms * _BLOCKS_PER_SM * THREADS
        splits = splits_to_fill(self.nest, threads, room, max(8 * block.step, 128))
        return ContractConfig("direct", block=block, splits=splits, index_bits=index_bits(self.nest.reach()))

    def _following(self, operand: StridedOperand) -> RegisterBlock:
        """A block whose column is the operand's fastest output axis, and whose row is one that a source lacks."""
        order = sorted(self.nest.outputs, key=operand.distance, reverse=True)
        repeating = [axis for axis in order[:-1] if not (self.small.uses(axis) and self.large.uses(axis))]
        row = min(reversed(repeating), key=self.large.uses, default="")
        return RegisterBlock(tuple(order), row=row, column=order[-1] if order else "")

    def _up_to(self, most: int, axis: str) -> int:
        return max(1, min(most, next_power_of_two(self.nest.extents.get(axis, 1))))

    def _with_columns(self, block: RegisterBlock, most: int) -> RegisterBlock:
        """The block with up to `most` columns, and as many rows as share their reads of the larger operand."""
        columns = self._up_to(most, block.column)
        rows = 1 if self.large.uses(block.row) else 2 * _REUSE
        if self.large.gathers or self.mostly_writes:  # windows overlap, and an outer product shares both operands
            rows = _REUSE
        return replace(block, rows=self._up_to(min(rows, self.cells // columns), block.row), columns=columns)

    def _whole_run(self, run: int) -> int:
        """The longest run up to `run` that never passes from one of the depth's axes to the next."""
        return math.gcd(run, self.nest.extents[self.inner_depth]) if len(self.nest.depth) > 1 else run

    def _lanes_along_depth(self, block: RegisterBlock) -> RegisterBlock:
        """The lanes of a team share the depth, as suits a row-major matrix times a vector."""
        block = self._with_columns(block, _REUSE)
        run = self._whole_run(self.large.widest(self.inner_depth))
        lanes = min(next_power_of_two(self.depth // run), WARP)
        loads = 8 if run * self.large.dtype.size == VECTOR_BYTES else 16
        unroll = max(1, min(loads // block.columns, self.depth // (lanes * run)))
        return replace(block, lanes=lanes, run=run, unroll=unroll)

    def _lanes_along_output(self, block: RegisterBlock) -> RegisterBlock:
        """A thread has a vector of columns, and the whole depth. Teams that follow one another share reads through
        the cache: along the row, or for a filter along its other axis, since the thread's own rows cover this one."""
        is_read = self.large.uses(block.column) and not self.mostly_writes
        vectors = [self.large] if is_read else [self.large, self.nest.operands["y"]]
        order = [axis for axis in block.order if axis != block.row]
        if block.row:
            order.insert(max(len(order) - (2 if self.large.gathers else 1), 0), block.row)
        widest = max(operand.widest(block.column) for operand in vectors)
        return self._with_columns(replace(block, order=tuple(order)), min(widest, 8))

    def _as_filters(self, block: RegisterBlock) -> Iterator[RegisterBlock]:
        """Ways to unroll a short, gathered depth, best first. The axis along which rows share reads is rolled last."""
        nest = self.nest
        if not (any(own.gathers for own in nest.sources) and 0 < self.depth <= _LARGEST_FILTER):
            return
        run = math.gcd(self.large.widest(self.inner_depth), nest.extents[self.inner_depth])
        block = replace(block, run=run, filter=tuple(nest.extents[axis] for axis in nest.depth))
        if self.depth <= TERMS_IN_FLIGHT or len(nest.depth) == 1:
            yield block
        if self.contraction.semiring is not SUM_PROD:  # elements are unpacked early, to be guarded or tested
            block = replace(block, columns=min(block.columns, _REUSE))
        shared = {axis for gather in self.large.gathers if block.row in gather.index.axes for axis in gather.index.axes}
        rollable = nest.depth[:1] if "indices" in nest.operands else nest.depth  # indices need the terms in order
        for axis in sorted(rollable, key=shared.__contains__):
            yield replace(block, rolled=axis, run=1 if axis == self.inner_depth else run)

    def _looped(self, block: RegisterBlock) -> RegisterBlock:
        """One thread loops over the depth, as suits a column-major matrix times a vector."""
        terms = min(8 if block.columns > 1 else 16, next_power_of_two(self.depth))
        run = min(self._whole_run(max(own.widest(self.inner_depth) for own in self.nest.sources)), terms)
        return replace(block, run=run, unroll=terms // run)

    def _read_registers(self, block: RegisterBlock) -> float:
        """The registers for one step's reads. A vector's elements share theirs, and a gather needs an address too."""
        terms = {self.inner_depth: block.run * block.unroll}
        if block.filter:
            terms = dict(zip(self.nest.depth, block.filter, strict=True)) | {block.rolled: 1}
        spans = block.spans | terms
        total = 0.0
        grid = [dict(zip(spans, at, strict=True)) for at in itertools.product(*map(range, spans.values()))]
        for operand in self.nest.sources:
            reads = len({operand.element(steps) for steps in grid})
            width = max(
                min(operand.widest(self.inner_depth), block.run), min(operand.widest(block.column), block.columns)
            )
            total += reads / width * (max(width * operand.dtype.size / 4, 1) + bool(operand.gathers))
        return total
