"""A direct convolution on mma.sync, for filters that fit in registers: stems, and grouped and depthwise layers.

An implicit GEMM fetches each pixel once for every tap, which only many filters repay. Here a persistent block copies a
patch of the image, with its halo, into shared memory once. Its warps keep their weights in registers, and go down the
patch. Each row is read once, and is added to every row of results whose window covers it.

Groups of fewer than 8 channels share an instruction, by a block-diagonal matrix of weights. A stem's K is the run of
taps and channels that a filter row covers, padded to whole vectors.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache

from gpukit.dtypes import F32, U32
from gpukit.ops.contract.kernels.base import ContractionKernel, Position
from gpukit.ops.contract.kernels.epilogue import store_run
from gpukit.ops.contract.kernels.halo_patch import Corner, Patch
from gpukit.ops.contract.kernels.halo_spec import BANDS, WARP_WIDTH, HaloSpec
from gpukit.ops.contract.kernels.halo_weights import WarpFilters
from gpukit.ops.contract.kernels.operand_view import OperandView
from gpukit.ops.contract.kernels.spec import NestSpec
from gpukit.ptx.builder import Built
from gpukit.ptx.tensor_cores import mma_sync
from gpukit.ptx.values import Value, Var, fma
from gpukit.tiles.cp_async import CpAsyncPipeline
from gpukit.tiles.indexing import divided
from gpukit.tiles.reg import MMA_M, QUAD, RegTile


@cache
def conv_halo(spec: NestSpec, halo: HaloSpec) -> Built:
    tile = halo.tile
    how = f"on the tensor cores, in tiles of {tile.height} x {tile.width} pixels and {tile.filters} filters"
    filter_tiles = f"ceil(extent_k / {tile.filters})"
    kernel = ContractionKernel(spec, halo.threads, how, f"pixel_blocks * {filter_tiles}", halo.register_limit)
    k = kernel.k
    first_tile, filter_tile = kernel.divisor("filter_tiles", filter_tiles).divide(k.block)
    first_filter = filter_tile * tile.filters
    warp_across, warp_filters = divided(k.warp, tile.filters // tile.own_filters)
    own_column = warp_across * WARP_WIDTH
    own_filter = warp_filters * tile.own_filters
    patch = Patch(kernel, halo, first_filter, (own_column, own_filter))

    k.phase("Fetch the first patches, and the weights")
    pixel_blocks = kernel.parameter("pixel_blocks", "blocks that have the same filters: any number from 1")
    pipeline = CpAsyncPipeline(k, tile.stages, first_tile, pixel_blocks, patch.load, is_async=True)
    filters = WarpFilters(kernel, halo, first_filter + own_filter)

    k.phase("Main loop, over tiles")
    with pipeline.steps(kernel.parameter("tiles")) as (number, stage):
        corner = Corner.of(kernel, halo, number)
        first = {"n": corner.image, "p": corner.row, "q": corner.column + own_column + k.lane // QUAD}
        first["k"] = filters.first_result
        positions = _positions(kernel, first)
        OperandView(kernel, spec.results[0], positions)  # works out y's address once, for all the branches below
        spoilt = k.var(0, U32)  # a bit for each of the tile's rows
        for row, sums in _finished_rows(patch, filters, stage):
            # Without this branch, ptxas leaves all the stores to the end, and runs out of registers.
            with k.when(corner.row + row < kernel.extent("p")):
                for down, own in zip((row, row + tile.band_height), sums.rows, strict=True):
                    store_run(kernel, [(value,) for value in filters.neighbours(own)], positions, {"p": down}, "k")
                    if halo.filter.adds_zeros:
                        spoilt.set(spoilt | 1 << down, where=~filters.were_finite(own))
        if halo.filter.adds_zeros:
            with k.when(spoilt != 0):
                _redo_term_by_term(kernel, halo, first, spoilt)
    return k.finish()


def _positions(kernel: ContractionKernel, at: dict[str, Value]) -> list[Position]:
    return [Position({axis: own}, None if axis == "n" else kernel.extent(axis) - own) for axis, own in at.items()]


def _finished_rows(patch: Patch, filters: WarpFilters, stage: Value) -> Iterator[tuple[int, RegTile]]:
    """Goes down the patch. Yields each row of a band, with its sums in both bands, as soon as they are whole."""
    halo = patch.halo
    down = halo.filter.down
    rows = range(halo.tile.band_height)
    sums = [RegTile.undefined(patch.kernel.k, (MMA_M, halo.tile.own_filters)) for _ in rows]
    vectors = range(halo.filter.row_vectors)
    for line in range(down.reach(len(rows))):
        pairs = itertools.product(rows, range(down.taps))
        uses = [(row, tap) for row, tap in pairs if row * down.stride + tap * down.dilation == line]
        for first, bundle in itertools.product(vectors[::2], range(filters.bundles)) if uses else ():
            step = vectors[first : first + 2]
            pixels = patch.fragment(stage, line, bundle, step)
            for (row, tap), part in itertools.product(uses, filters.parts_of(bundle)):
                cells = _cells(sums[row], part)
                mma_sync(pixels, filters.fragment(part, tap, step), cells, accumulate=(tap, first) != (0, 0))
        yield from ((row, sums[row]) for row, tap in uses if tap == down.taps - 1)


def _cells(sums: RegTile, part: int) -> Sequence[Var]:
    return [cell for band in range(BANDS) for cell in sums.variables[band][2 * part : 2 * part + 2]]


def _redo_term_by_term(kernel: ContractionKernel, halo: HaloSpec, first: dict[str, Value], rows: Value) -> None:
    """An added zero times an infinity or a NaN would spoil a result that does not depend on it. So a thread that has
    met one works out that pixel's results again, on the ordinary cores."""
    k = kernel.k
    spec = kernel.spec
    k.phase("Some element is not finite: redo this thread's results")
    run = halo.tile.own_filters // QUAD
    with k.loop(0, halo.tile.height) as row, k.when(rows >> row & 1 != 0), k.loop(0, run) as filter:
        positions = _positions(kernel, {**first, "p": first["p"] + row, "k": first["k"] + filter})
        total = k.var(0.0, F32)
        with k.loop(0, kernel.total("depth"), at_least_once=True) as depth:
            term = [*positions, Position(kernel.locate(spec.depth, depth))]
            x, w = (OperandView(kernel, operand, term, run=1).element({}) for operand in (spec.left, spec.right))
            total.set(fma(x, w, total))
        store_run(kernel, [(total,)], positions, {}, "k")
