"""The nest over operands in shared memory: on the ordinary cores for any semiring, or on the tensor cores."""

import functools
import itertools
import math
from collections.abc import Sequence

from gpukit.ops.contract.block_tile import GRID, BlockTile, Panel, Tile
from gpukit.ops.contract.frame import Frame, NestSpec, assign_states
from gpukit.ops.contract.semirings import State
from gpukit.ptx.builder import Built
from gpukit.ptx.values import Value, all_of
from gpukit.targets import VECTOR_BYTES, WARP
from gpukit.tiles.mma import MMA_N, QUAD, Accumulator, fragments

_WARP_COLUMNS = 8  # a warp's threads are 4 x 8, so each read of shared memory serves several


class _Share:
    """The rows, or columns, of a panel that a thread multiplies. It always reads them in whole vectors."""

    def __init__(self, panel: Panel, owners: int, vector: int) -> None:
        self.panel, self.owners, self.vector = panel, owners, vector
        self.count, self.run = panel.size // owners, 1 if panel.is_k_major else vector
        self.distances = range(0, panel.size, owners * self.run)

    def position(self, owner: Value, number: int) -> Value:
        return owner * self.run + (self.distances[number // self.run] + number % self.run)

    def read(self, owner: Value, stage: Value, first: int) -> Sequence[Sequence[Value]]:
        """For each of `vector` depths from `first` on, the thread's values."""
        tile, zero = self.panel.stage(stage), owner * 0

        def values(row: Value, column: Value, down: int, across: int) -> list[Value]:
            return tile.at(row, column, down, across // self.vector).load_vector(self.vector).to(tile.start.dtype)

        if self.panel.is_k_major:
            return [*zip(*(values(owner, zero, distance, first) for distance in self.distances), strict=True)]
        depths = range(first, first + self.vector)
        return [
            [value for distance in self.distances for value in values(zero, owner, depth, distance)] for depth in depths
        ]


@functools.cache
def tiled(spec: NestSpec, tile: Tile) -> Built:
    """Each thread folds rank-1 updates into its block of accumulators, while later tiles are on their way."""
    (row_owners, column_owners), vector = tile.owners, VECTOR_BYTES // spec.working.size
    how = f"in tiles of {tile.rows} x {tile.columns} x {tile.depth}, {tile.own_rows} x {tile.own_columns} to a thread"
    frame = Frame(spec, row_owners * column_owners, how, GRID, registers=255)
    k, block = frame.k, BlockTile(frame, tile, spec.working, columns_together=0, row_owners=row_owners)
    warps_across = column_owners // _WARP_COLUMNS
    row = k.warp // warps_across * (WARP // _WARP_COLUMNS) + k.lane // _WARP_COLUMNS
    column = k.warp % warps_across * _WARP_COLUMNS + k.lane % _WARP_COLUMNS
    left, right = _Share(block.left, row_owners, vector), _Share(block.right, column_owners, vector)
    sums = [frame.seeded() for _ in range(tile.own_rows * tile.own_columns)]

    k.phase("Fetch the first tiles")
    ring, inside = block.ring(has_unguarded_steps=True), all_of(block.left.is_inside(), block.right.is_inside())
    all_inside = None if inside is None else k.all_threads(inside)
    unguarded_end = block.part.whole_steps_end(tile.stages * tile.depth, all_inside)
    for guarded, end in ((False, unguarded_end), (True, block.part.stop)):
        k.phase("Steps that fetch at an edge, each read guarded" if guarded else "Steps whose reads are all inside")
        with ring.until(end, functools.partial(block.fetch, guarded=guarded)) as (position, stage):
            states: Sequence[State] = sums
            for first in range(0, tile.depth, vector):
                pairs = zip(left.read(row, stage, first), right.read(column, stage, first), strict=True)
                for depth, (lefts, rights) in enumerate(pairs, first):
                    terms = zip(states, itertools.product(lefts, rights), strict=True)
                    states = [frame.sums.add(state, a, b, position + depth) for state, (a, b) in terms]
            assign_states(sums, states)

    k.phase("Commit")
    ring.drain()
    row_starts = range(0, len(sums), tile.own_columns)
    results = [[*map(frame.sums.finish, sums[at : at + tile.own_columns])] for at in row_starts]
    block.commit(results, row, left.position, column * right.run, right.distances, _WARP_COLUMNS)
    return k.finish()


@functools.cache
def tensor(spec: NestSpec, tile: Tile) -> Built:
    """Each warp multiplies its part of the tile with mma.sync. Guards cost it nothing, as copies fill with zeros."""
    (warps_down, warps_across), stored = tile.owners, spec.left.dtype
    how = f"on the tensor cores, in tiles of {tile.rows} x {tile.columns} x {tile.depth}"
    frame = Frame(spec, math.prod(tile.owners) * WARP, how, GRID, registers=255)
    k, block = frame.k, BlockTile(frame, tile, stored, columns_together=stored.size // 2, row_owners=8 * warps_down)
    first_row, first_column = k.warp // warps_across * tile.own_rows, k.warp % warps_across * tile.own_columns
    sums = Accumulator.zeros(k, tile.own_rows, tile.own_columns)

    k.phase("Fetch the first tiles")
    ring = block.ring(has_unguarded_steps=False)
    k.phase("Multiply")
    with ring.until(block.part.stop) as (_, stage):
        a = fragments(k, block.left.stage(stage), first_row, is_left=True, is_k_major=block.left.is_k_major)
        b = fragments(k, block.right.stage(stage), first_column, is_left=False, is_k_major=block.right.is_k_major)
        sums.add_product(a, b, tile.depth * stored.size // 2)

    k.phase("Commit")
    ring.drain()
    block.commit(
        [[(cell,) for cell in row] for row in sums.rows],
        owner=k.warp // warps_across * 8 + k.lane // QUAD,
        row_of=lambda owner, number: owner // 8 * tile.own_rows + owner % 8 + 8 * number,
        first_column=first_column + Accumulator.first_column(k),
        distances=range(0, tile.own_columns, MMA_N),
        lanes_in_row=QUAD,
    )
    return k.finish()
