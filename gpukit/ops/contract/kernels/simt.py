"""A contraction on the ordinary cores, for any semiring: the register-blocked GEMM of CUTLASS's SIMT kernels.

Tiles of the operands come through a multistage pipeline in shared memory. For each position along the depth, a thread
reads a few rows of A and a few columns of B, and adds their outer product to its block of accumulators.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

from gpukit.ops.contract.kernels.accumulation import ArgAccumulation, State, assign_states
from gpukit.ops.contract.kernels.base import ContractionKernel
from gpukit.ops.contract.kernels.block_tile import GRID, BlockTile, OperandLoader
from gpukit.ops.contract.kernels.rescan import with_exact_index
from gpukit.ops.contract.kernels.spec import NestSpec, Tile
from gpukit.ops.contract.kernels.staged_store import ResultLayout, staging_bytes, store_results
from gpukit.ptx.builder import Built
from gpukit.ptx.values import Value, all_of
from gpukit.targets import VECTOR_BYTES, WARP

_WARP_COLUMNS = 8  # a warp's threads are 4 x 8, so each read of shared memory serves several

_OuterProducts = Iterable[Iterable[tuple[Value, Value]]]  # at each of a few depths, the two factors for each result


@functools.cache
def gemm_simt(spec: NestSpec, tile: Tile, rescan: bool = False) -> Built:
    """With `rescan`, winning indices are found in two passes."""
    threads_down, threads_across = tile.owners
    how = f"in tiles of {tile.rows} x {tile.columns} x {tile.depth}, {tile.own_rows} x {tile.own_columns} to a thread"
    kernel = ContractionKernel(spec, threads_down * threads_across, how, GRID, registers=255)
    k = kernel.k
    block = BlockTile(kernel, tile, (spec.working, spec.working), False, staging_bytes(spec, tile, threads_down))
    split = block.origin.split
    warps_across = threads_across // _WARP_COLUMNS
    thread_row = k.warp // warps_across * (WARP // _WARP_COLUMNS) + k.lane // _WARP_COLUMNS
    thread_column = k.warp % warps_across * _WARP_COLUMNS + k.lane % _WARP_COLUMNS
    a = _ThreadSlice(block.a, tile.rows, threads_down, thread_row)
    b = _ThreadSlice(block.b, tile.columns, threads_across, thread_column)
    accumulators = [kernel.accumulator() for _ in range(tile.own_rows * tile.own_columns)]

    def multiply_tiles(depth: Value, stage: Value) -> None:
        sums: Sequence[State] = accumulators
        for first in range(0, tile.depth, a.vector):
            outer_products = map(itertools.product, a.read(stage, first), b.read(stage, first))
            sums = (_add_runs if rescan else _add_terms)(kernel, sums, outer_products, depth, first)
        assign_states(accumulators, sums)

    k.phase("Fetch the first tiles")
    pipeline = block.pipeline(has_unguarded_steps=True)
    thread_is_inside = all_of(block.a.is_inside(), block.b.is_inside())
    is_inside = None if thread_is_inside is None else k.all_threads(thread_is_inside)
    unguarded_end = split.unguarded_end(tile.stages * tile.depth, is_inside)

    k.phase("Main loop, while every read is inside the operands")
    with pipeline.steps(unguarded_end, functools.partial(block.load, guarded=False)) as (depth, stage):
        multiply_tiles(depth, stage)
    k.phase("Main loop at an edge, with each read guarded")
    with pipeline.steps(split.stop) as (depth, stage):
        multiply_tiles(depth, stage)

    k.phase("Epilogue")
    pipeline.drain()
    sums = [kernel.sums.finish(state) for state in accumulators]
    if rescan:
        sums = _rescanned(block, a, b, sums)
    layout = ResultLayout(
        owners=threads_down,
        owner=thread_row,
        row_of=a.position,
        first_column=b.first,
        run_offsets=b.run_offsets,
        run=b.run,
        lanes_in_row=_WARP_COLUMNS,
    )
    store_results(block, sums, layout)
    return k.finish()


def _add_terms(
    kernel: ContractionKernel, sums: Sequence[State], outer_products: _OuterProducts, depth: Value, first: int
) -> Sequence[State]:
    for offset, factors in enumerate(outer_products, first):
        sums = [kernel.sums.add(state, *pair, depth + offset) for state, pair in zip(sums, factors, strict=True)]
    return sums


def _add_runs(
    kernel: ContractionKernel, sums: Sequence[State], outer_products: _OuterProducts, depth: Value, first: int
) -> Sequence[State]:
    assert isinstance(kernel.sums, ArgAccumulation)
    return [kernel.sums.add_run(state, run, depth + first) for state, *run in zip(sums, *outer_products, strict=True)]


def _rescanned(block: BlockTile, a: "_ThreadSlice", b: "_ThreadSlice", sums: Sequence[State]) -> list[State]:
    kernel = block.kernel
    origin = block.origin
    kernel.k.phase("Read each winning run again, to find the winner in it")
    rows = kernel.along("rows", origin.first_row, a.first, a.distances)
    columns = kernel.along("columns", origin.first_column, b.first, b.distances)
    return [
        with_exact_index(kernel, result, a.vector, [origin.batch, row, column], {**down, **across})
        for result, ((row, down), (column, across)) in zip(sums, itertools.product(rows, columns), strict=True)
    ]


class _ThreadSlice:
    """The rows of A, or the columns of B, that one thread multiplies. It always reads whole vectors.

    So the slice is made of runs as long as a vector, or of single rows where the vectors lie along the depth.
    """

    def __init__(self, loader: OperandLoader, size: int, threads: int, thread: Value) -> None:
        self._loader = loader
        self._thread = thread
        self.vector = VECTOR_BYTES // loader.smem.dtype.size
        self.run = 1 if loader.is_k_major else self.vector
        self.run_offsets = range(0, size, threads * self.run)
        self.distances = [offset + at for offset in self.run_offsets for at in range(self.run)]

    @property
    def first(self) -> Value:
        """Where in the tile this thread's slice starts. The `distances` are from there."""
        return self._thread * self.run

    def position(self, thread: Value, index: int) -> Value:
        """Where in the tile that thread's row, or column, number `index` is."""
        return thread * self.run + self.distances[index]

    def read(self, stage: Value, first: int) -> Sequence[Sequence[Value]]:
        """The slice's values, at each of `vector` depths from `first` on."""
        vectors = self._loader.smem.stage(stage).vectors
        zero = self._thread * 0

        def load(row: Value, column: Value, down: int, across: int) -> list[Value]:
            pointer = vectors.at(row, column, down, across // self.vector)
            return pointer.load_vector(self.vector).to(pointer.dtype)

        if self._loader.is_k_major:
            by_row = [load(self._thread, zero, offset, first) for offset in self.run_offsets]
            return list(zip(*by_row, strict=True))
        return [
            [value for offset in self.run_offsets for value in load(zero, self._thread, depth, offset)]
            for depth in range(first, first + self.vector)
        ]
