"""Picks GER's tile. A column-major A is a row-major one with x and y in each other's place."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpukit.layouts import Layout, Layouts
from gpukit.ops.ger import kernels
from gpukit.ops.ger.kernels import GerSpec, GerTile
from gpukit.ops.problem import Config, require
from gpukit.plan import Plan
from gpukit.sizes import ceil_div, next_power_of_two
from gpukit.targets import VECTOR_BYTES, WARP, Target
from gpukit.tiles.indexing import Divisor

VARIANTS = ("naive", "tiled")

_ACROSS = {2: 8, 4: 4, 8: 2, 16: 2}  # accesses that a thread makes in each row, by their size
_IN_FLIGHT = {2: 32, 4: 16, 8: 8, 16: 8}  # and in all


@dataclass(frozen=True)
class GerConfig(Config):
    column_major: bool
    tile: GerTile


def _row_major(layouts: Layouts, column_major: bool) -> tuple[Layout, Layout]:
    """A with its fastest axis last, and the vector that runs along that axis."""
    return (layouts["a"].permuted((1, 0)), layouts["x"]) if column_major else (layouts["a"], layouts["y"])


def configure_ger(layouts: Layouts, variant: str | None) -> GerConfig:
    (m, n), (row_stride, column_stride) = layouts["a"].shape, layouts["a"].strides
    column_major = m > 1 and (n == 1 or abs(row_stride) < abs(column_stride))
    if variant == "naive":
        return GerConfig("naive", column_major, GerTile(1, WARP, 1, 1))
    a, _ = _row_major(layouts, column_major)
    width = a.vector_width()
    size, vectors = width * a.dtype.size, next_power_of_two(a.shape[1] // width)
    fewest_lanes = 4 if size == VECTOR_BYTES else WARP  # so that a request stays in whole sectors
    across = max(1, min(_ACROSS[size], vectors // fewest_lanes))
    down = min(_IN_FLIGHT[size] // across, 16)
    return GerConfig("tiled", column_major, GerTile(width, min(vectors // across, WARP), across, down))


def ger_candidates(layouts: Layouts) -> Iterator[GerConfig]:
    default = configure_ger(layouts, None)
    for lanes, across, down in itertools.product(sorted({default.tile.lanes, WARP, 4 * WARP}), (1, 2, 4), (2, 4, 8)):
        if 4 <= across * down <= 16:
            yield replace(default, tile=GerTile(default.tile.width, lanes, across, down))


def plan_ger(layouts: Layouts, alpha: float, target: Target, config: GerConfig) -> Plan:
    (a, along), tile = _row_major(layouts, config.column_major), config.tile
    if a.count == 0:
        return Plan()
    require(a.allows_vectors(tile.width), f"aligned vectors of {tile.width} elements in A")
    spec = GerSpec(target, a.dtype, config.column_major, a.strides[1] == 1, along.allows_vectors(tile.width), tile)
    tiles_across = ceil_div(a.shape[1], tile.columns)
    (m, n), increments = layouts["a"].shape, {f"inc{name}": layouts[name].strides[0] for name in "xy"}
    arguments = {"m": m, "n": n, "alpha": alpha, "lda": a.strides[0], "inca": a.strides[1], **increments}
    built = kernels.naive(spec) if config.variant == "naive" else kernels.tiled(spec)
    blocks = ceil_div(a.shape[0], tile.rows) * tiles_across
    return Plan((built.launch(blocks, arguments | Divisor.arguments("tiles_across", tiles_across)),))
