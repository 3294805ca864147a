"""Picks the block of results that a team of the direct kernel holds.

The larger operand is nearly all the traffic, so lanes follow its fastest axis, in the output or in the depth.
"""

import math
from dataclasses import replace

from gpukit.ops.contract.config import ContractConfig, splits_to_fill, team_count
from gpukit.ops.contract.contraction import Contraction
from gpukit.ops.contract.direct import TERMS_IN_FLIGHT, THREADS, Block
from gpukit.ops.contract.nest import Nest
from gpukit.sizes import next_power_of_two
from gpukit.targets import VECTOR_BYTES, WARP, Target
from gpukit.tiles.indexing import index_bits

_LARGEST_FILTER = 49  # terms that are unrolled whole
_REUSE = 4  # results along an axis that share their reads of an operand
_BLOCKS_PER_SM = 8
_READ_REGISTERS = 64  # for the reads that one step of the loop has in flight


class Blocker:
    def __init__(self, contraction: Contraction, nest: Nest, target: Target) -> None:
        self.contraction, self.nest, self.target = contraction, nest, target
        self.small, self.large = sorted(nest.sources, key=lambda own: nest.count((*filter(own.uses, nest.extents),)))
        self.depth, self.deep = nest.count(nest.depth), nest.depth[-1] if nest.depth else ""
        is_plain = contraction.semiring.plus and "indices" not in nest.operands
        self.cells = 32 // (1 if is_plain else 2) // (contraction.working.size // 4)

    def best(self) -> ContractConfig:
        block = self._axes()
        if self.depth >= WARP and self.large.distance(self.deep) < self.large.distance(block.column):
            return self.configure(self._within_registers(self._lanes_along_depth(block)))
        block = self._lanes_along_output(block)
        if self.depth == 1 or ((self.large.gathers or self.small.gathers) and self.depth <= _LARGEST_FILTER):
            return self.configure(self._unrolled(block))
        return self.configure(self._within_registers(self._looped(block)))

    def configure(self, block: Block) -> ContractConfig:
        threads, room = team_count(self.nest, block) * block.lanes, self.target.gpu.sms * _BLOCKS_PER_SM * THREADS
        splits = splits_to_fill(self.nest, threads, room, max(8 * block.step, 128))
        return ContractConfig("direct", block=block, splits=splits, index_bits=index_bits(self.nest.reach()))

    def _axes(self) -> Block:
        """The column is the fastest axis. The row is one along which an operand repeats: the larger, if possible."""
        if self.depth > 1:
            order = sorted(self.nest.outputs, key=self.large.distance, reverse=True)
        else:  # with nothing to sum, the output is the largest
            order = sorted(self.nest.outputs, key=self.nest.operands["y"].distance, reverse=True)
        repeating = [axis for axis in order[:-1] if not (self.small.uses(axis) and self.large.uses(axis))]
        row = min(reversed(repeating), key=self.large.uses, default="")
        return Block(tuple(order), row=row, column=order[-1] if order else "")

    def _up_to(self, most: int, axis: str) -> int:
        return max(1, min(most, next_power_of_two(self.nest.extents.get(axis, 1))))

    def _whole_run(self, run: int) -> int:
        """A run may not pass from one of the depth's axes to the next."""
        return math.gcd(run, self.nest.extents[self.deep]) if len(self.nest.depth) > 1 else run

    def _lanes_along_depth(self, block: Block) -> Block:
        """As for a row-major matrix times a vector."""
        run, columns = self._whole_run(self.large.widest(self.deep)), self._up_to(_REUSE, block.column)
        rows = self._up_to(1 if self.large.uses(block.row) else min(_REUSE, self.cells // columns), block.row)
        lanes = min(next_power_of_two(self.depth // run), WARP)
        loads = 8 if run * self.large.dtype.size == VECTOR_BYTES else 16
        unroll = max(1, min(loads // columns, self.depth // (lanes * run)))
        return replace(block, rows=rows, columns=columns, lanes=lanes, run=run, unroll=unroll)

    def _lanes_along_output(self, block: Block) -> Block:
        """A thread has a vector of columns, and the whole depth."""
        written = self.nest.operands["y"].widest(block.column) if self.depth <= 1 else 1
        columns = self._up_to(min(max(self.large.widest(block.column), written), 8), block.column)
        rows_share_reads = not self.large.uses(block.row) or self.large.gathers or self.depth <= 1
        rows = self._up_to(min(_REUSE, self.cells // columns) if rows_share_reads else 1, block.row)
        order = [axis for axis in block.order if axis != block.row]
        if block.row:  # neighbouring teams then share a filter's reads along the next axis, as rows do along this one
            order.insert(max(len(order) - 2, 0), block.row)
        return replace(block, order=tuple(order), rows=rows, columns=columns)

    def _unrolled(self, block: Block) -> Block:
        """As for a depthwise filter. A large one is bound by arithmetic, and has no registers for wide vectors."""
        widest = VECTOR_BYTES // self.contraction.working.size if self.depth > TERMS_IN_FLIGHT else block.columns
        extents = tuple(self.nest.extents[axis] for axis in self.nest.depth)
        return replace(block, columns=min(block.columns, widest), filter=extents)

    def _looped(self, block: Block) -> Block:
        """As for a column-major matrix times a vector."""
        terms = min(8 if block.columns > 1 else 16, next_power_of_two(self.depth))
        run = min(self._whole_run(self.small.widest(self.deep)), terms)
        return replace(block, run=run, unroll=terms // run)

    def _within_registers(self, block: Block) -> Block:
        while self._read_registers(block) > _READ_REGISTERS and block.run * block.unroll > 1:
            block = replace(block, unroll=block.unroll // 2) if block.unroll > 1 else replace(block, run=block.run // 2)
        return block

    def _read_registers(self, block: Block) -> float:
        """A vector's elements share registers. Others have one each, and a gathered one needs an address too."""
        total = 0.0
        for operand in self.nest.sources:
            reads = block.run * block.unroll * math.prod(n for axis, n in block.spans.items() if operand.uses(axis))
            width = max(min(operand.widest(self.deep), block.run), min(operand.widest(block.column), block.columns))
            total += reads / width * (max(width * operand.dtype.size / 4, 1) + bool(operand.gathers))
        return total
