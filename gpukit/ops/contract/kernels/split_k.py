"""The second kernels of CUTLASS's parallel split-K. Each adds the splits' partial sums, and applies the epilogue.

The order of the additions is fixed, so a result repeats bit for bit.
"""

from functools import cache

from gpukit.dtypes import I32, I64, U32
from gpukit.ops.contract.kernels.base import ContractionKernel, Position
from gpukit.ops.contract.kernels.epilogue import scale, store_run
from gpukit.ops.contract.kernels.spec import NestSpec, Tile
from gpukit.ptx.builder import Built
from gpukit.ptx.values import assign, minimum
from gpukit.tiles.reduce import merge_lanes

THREADS = 128


@cache
def split_k_reduce(spec: NestSpec, lanes: int) -> Built:
    """A team of `lanes` threads takes each result."""
    teams = THREADS // lanes
    kernel = ContractionKernel(spec, THREADS, "from its partial results", f"ceil(outputs / {teams})")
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


TILE_RESULTS = THREADS * 4  # that a block of `merge_tiles` takes


@cache
def merge_tiles(spec: NestSpec, tile: Tile, cluster: int) -> Built:
    """For the wgmma kernel, whose split tiles each left a dense tile for every part. A thread takes one vector."""
    rows = tile.rows * cluster
    area = rows * tile.columns
    kernel = ContractionKernel(spec, THREADS, "from its partial tiles", f"split_tiles * {area // TILE_RESULTS}")
    k = kernel.k
    width = TILE_RESULTS // THREADS
    tail_tile = k.block.to(U32) // (area // TILE_RESULTS)
    at = (k.block.to(U32) * TILE_RESULTS + (k.thread * width).to(U32)) - tail_tile * area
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
    store_run(kernel, scale(kernel, [(total,) for total in totals]), [batch, row, column], {}, column.fastest)
    return k.finish()
