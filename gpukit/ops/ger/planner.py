"""Turns GER into a launch, and holds the table of its variants."""

from collections.abc import Callable
from functools import partial

from gpukit.layouts import Layout
from gpukit.ops.ger import kernels
from gpukit.ops.ger.heuristics import (
    LONGEST_FLAT,
    GerConfig,
    GerTask,
    block_count,
    configure_naive,
    configure_tiled,
    is_one_run,
    tiles_across,
)
from gpukit.ops.ger.operands import THREADS, GerSpec, GerTile
from gpukit.ops.problem import require
from gpukit.ops.variants import Variant, VariantTable
from gpukit.plan import Plan
from gpukit.ptx.builder import Built
from gpukit.sizes import fixed
from gpukit.targets import VECTOR_BYTES
from gpukit.tiles.indexing import Divisor


def _plan(build: Callable[[GerSpec], Built], task: GerTask, config: GerConfig) -> Plan:
    a, along_rows = task.as_row_major(config.column_major)
    tile = config.tile
    if a.count == 0:
        return Plan()
    is_aligned = a.allows_vectors(tile.width)
    if tile.flat:
        require(is_one_run(a), f"rows of at most {LONGEST_FLAT} elements, with no gaps between them")
        build = partial(kernels.flat, length=fixed(a.shape[1]))
    elif not is_aligned:
        _require_ragged(a, tile)
    spec = GerSpec(
        task.target,
        a.dtype,
        config.column_major,
        contiguous_rows=a.strides[1] == 1,
        ragged=a.align < VECTOR_BYTES if tile.flat else not is_aligned,
        aligned_factors=is_aligned and along_rows.allows_vectors(tile.width),
        tile=tile,
        cache_hint=config.cache_hint,
    )
    m, n = task.layouts["a"].shape
    increments = {f"inc{name}": task.layouts[name].strides[0] for name in "xy"}
    arguments = {"m": m, "n": n, "alpha": task.alpha, "lda": a.strides[0], "inca": a.strides[1], **increments}
    if not tile.flat:
        arguments |= Divisor.arguments("tiles_across", tiles_across(a, tile))
    return Plan((build(spec).launch(block_count(a, tile), arguments),))


def _require_ragged(a: Layout, tile: GerTile) -> None:
    width = tile.width
    has_vectors = a.strides[1] == 1 and width * a.dtype.size == VECTOR_BYTES and a.shape[1] >= width
    require(has_vectors, f"aligned vectors of {width} elements in A")
    # A row's head and tail take a lane for each element, and a thread's rows must lie a multiple of `width` apart.
    most = THREADS if tile.down == 1 else THREADS // width
    require(2 * width <= tile.lanes <= most, f"{2 * width} to {most} lanes, for ragged rows")


VARIANTS = VariantTable[GerTask, GerConfig](
    {
        "naive": Variant(configure_naive, partial(_plan, kernels.naive)),
        "tiled": Variant(configure_tiled, partial(_plan, kernels.tiled)),
    },
    preferred=lambda task: ["tiled"],
)
