"""Split-K's partial sums: how they are stored, added up, and given their epilogue.

A second kernel adds them, as in CUTLASS's parallel split-K, or else the blocks of a cluster do. The order of the
additions is fixed, so a result repeats bit for bit.
"""

import operator
from collections.abc import Iterator, Sequence
from functools import cache

from gpukit.dtypes import I32, I64, U32, U64, DType
from gpukit.ops.contract.kernels.base import ContractionKernel, Position
from gpukit.ops.contract.kernels.block_tile import TileOrigin
from gpukit.ops.contract.kernels.epilogue import scale, store_run
from gpukit.ops.contract.kernels.spec import NestSpec, Tile
from gpukit.ptx import hopper
from gpukit.ptx.builder import Built
from gpukit.ptx.values import Value, assign, minimum
from gpukit.ptx.vectors import Vector
from gpukit.targets import VECTOR_BYTES
from gpukit.tiles.reduce import fold, merge_lanes
from gpukit.tiles.reg import MMA_M, MMA_N, RegTile, accumulator_column, accumulator_first_column, accumulator_row

THREADS = 128
REDUCING_THREADS = 512  # each has only one result, and smaller blocks would take longer to start than to run


@cache
def split_k_reduce(spec: NestSpec, lanes: int) -> Built:
    """A team of `lanes` threads takes each result."""
    teams = REDUCING_THREADS // lanes
    kernel = ContractionKernel(spec, REDUCING_THREADS, "from its partial results", f"ceil(outputs / {teams})")
    k = kernel.k
    sums = kernel.sums
    outputs = kernel.total("outputs")
    team = k.block.to(kernel.index) * teams + (k.thread // lanes).to(kernel.index)
    lane = k.thread % lanes
    pairs = zip(spec.results, spec.partial_types, strict=True)
    partials = [k.input(f"partial_{result.name}", dtype) for result, dtype in pairs]

    state = kernel.accumulator()
    with k.loop(lane, kernel.parameter("splits", dtype=I32), lanes) as split:
        at = split.to(kernel.index) * outputs + minimum(team, outputs - 1)
        partial = tuple(buffer[at] for buffer in partials)
        assign(state, sums.merge(state, sums.resume(partial)))
    result = sums.finish(merge_lanes(sums.merge, state, lanes))
    with k.when((team < outputs) & (lane == 0)):
        position = Position(kernel.locate(spec.batch + spec.rows + spec.columns, team))
        store_run(kernel, scale(kernel, [result]), [position], {}, "")
    return k.finish()


def store_part(
    kernel: ContractionKernel, tile: Tile, origin: TileOrigin, sums: RegTile, row: Value, column: Value | int = 0
) -> None:
    """Stores a warp's sums, which start at this row and column of a tile of the last wave.

    Each part has a dense tile of its own in scratch. Four lanes fill a sector, so it needs no staging.
    """
    k = kernel.k
    assert origin.split.part is not None
    own_row = row + accumulator_row(k, 0)
    first_row = (origin.split.part * k.cluster + k.cluster_rank) * tile.rows + own_row
    first = k.output("partial_y", sums.dtype, vector=2) + first_row.to(I64) * tile.columns
    first += accumulator_first_column(k) + column
    rows_left = kernel.total("rows") - origin.first_row - own_row
    for number, values in enumerate(sums.rows):
        down = number * MMA_M // 2
        for across, pair in _pairs(values):
            (first + down * tile.columns + across).store(pair, rows_left > down)


def _pairs(row: Sequence[Value]) -> Iterator[tuple[int, Vector]]:
    """A thread's neighbouring sums in a row of an accumulator, and how far each pair is from the first."""
    for index in range(0, len(row), 2):
        yield accumulator_column(index), Vector.pack(row[index : index + 2], row[index].dtype)


def _vector_width(spec: NestSpec) -> int:
    return VECTOR_BYTES // spec.working.size


def _store_totals(kernel: ContractionKernel, totals: Sequence[Value], place: Sequence[Position]) -> None:
    """Neighbouring results, from this batch, row and column on."""
    store_run(kernel, scale(kernel, [(total,) for total in totals]), place, {}, place[-1].fastest)


def merging_blocks(spec: NestSpec, tile: Tile, cluster: int) -> int:
    """Those of `merge_tiles`, for each split tile."""
    return cluster * tile.rows * tile.columns // (THREADS * _vector_width(spec))


@cache
def merge_tiles(spec: NestSpec, tile: Tile, cluster: int) -> Built:
    """Adds up the dense tiles that `store_part` left. A thread takes one vector."""
    rows = tile.rows * cluster
    area = rows * tile.columns
    blocks = merging_blocks(spec, tile, cluster)
    kernel = ContractionKernel(spec, THREADS, "from its partial tiles", f"split_tiles * {blocks}")
    k = kernel.k
    width = _vector_width(spec)
    tail_tile = k.block.to(U32) // blocks
    at = (k.block.to(U32) % blocks * THREADS + k.thread.to(U32)) * width
    number = kernel.parameter("whole_tiles") + tail_tile.to(I32)
    batch, first_row, first_column = kernel.grouped_tile(number, rows, tile.columns, spares_last=True)
    [(row, _)] = kernel.along("rows", first_row, (at // tile.columns).to(I32), [0])
    [(column, _)] = kernel.along("columns", first_column, (at % tile.columns).to(I32), [0])
    assert row.room is not None
    k.exit(row.room <= 0)

    first = k.input("partial_y", spec.working, vector=width) + tail_tile.to(I64) * area + at
    totals = [k.var(0, spec.working) for _ in range(width)]
    part_elements = kernel.parameter("split_tiles", dtype=U32).to(I64) * area
    with k.loop(0, kernel.parameter("splits", dtype=I32)) as split:
        values = (first + split.to(I64) * part_elements).load_vector(width).to(spec.working)
        assign(totals, [total + value for total, value in zip(totals, values, strict=True)])
    _store_totals(kernel, totals, [batch, row, column])
    return k.finish()


class ClusterMerge:
    """The blocks of a cluster have split a tile's depth. Each takes some of its rows, and adds up their parts.

    The parts travel by st.async, since ordinary stores would need a fence that waits on the whole GPU.
    """

    def __init__(self, kernel: ContractionKernel, tile: Tile) -> None:
        k = kernel.k
        working = kernel.spec.working
        self.kernel = kernel
        self.tile = tile
        self._rows = tile.rows // k.cluster  # that each block takes
        self._stride = tile.columns + MMA_N  # so that the rows which are sent together fall in different banks
        self._parts = k.shared("parts", working, tile.rows * self._stride)  # of those rows, from each block in turn
        self._landed = hopper.MBarrier(k.shared("landed", U64, 1))
        with k.when(k.thread == 0):
            self._landed.initialise(1)
            self._landed.arrive_expect_tx(tile.rows * tile.columns * working.size)
            hopper.fence_mbarrier_init(k)
        hopper.cluster_arrive(k, releases=False)

    @staticmethod
    def shared_bytes(tile: Tile, working: DType) -> int:
        return tile.rows * (tile.columns + MMA_N) * working.size

    def send(self, sums: RegTile, row: Value, column: Value) -> None:
        """A warp's sums, which start at this row and column of the tile."""
        k = self.kernel.k
        hopper.cluster_wait(k)  # every block has set its mbarrier up
        first = self._parts + k.cluster_rank * self._rows * self._stride + column + accumulator_first_column(k)
        for number, values in enumerate(sums.rows):
            own_row = row + accumulator_row(k, number)
            owner = own_row // self._rows
            slot = hopper.mapa(first + own_row % self._rows * self._stride, owner)
            landed = hopper.MBarrier(hopper.mapa(self._landed.at, owner))
            for across, pair in _pairs(values):
                hopper.st_async(slot + across, pair, landed)

    def store(self, origin: TileOrigin) -> None:
        """Waits for every block's part of this block's rows, and stores their totals."""
        kernel = self.kernel
        k = kernel.k
        columns = self.tile.columns
        width = _vector_width(kernel.spec)
        self._landed.wait(k.constant(0, I32), sees_cluster=True)
        with k.loop(k.thread * width, self._rows * columns, k.threads * width) as at:
            down = at // columns
            across = at % columns
            first = self._parts + down * self._stride + across
            parts = [(first + rank * self._rows * self._stride).load_vector(width) for rank in range(k.cluster)]
            terms = zip(*(part.to(part.dtype) for part in parts), strict=True)
            [(row, _)] = kernel.along("rows", origin.first_row, k.cluster_rank * self._rows + down, [0])
            [(column, _)] = kernel.along("columns", origin.first_column, across, [0])
            _store_totals(kernel, [fold(operator.add, each) for each in terms], [origin.batch, row, column])
