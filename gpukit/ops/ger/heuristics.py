"""Picks GER's tile. A column-major A is a row-major one with x and y in each other's place."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpukit.layouts import Layout, Layouts
from gpukit.ops.ger.operands import GerTile
from gpukit.ops.problem import Config
from gpukit.ptx.pointers import CACHE_HINTS
from gpukit.sizes import ceil_div, next_power_of_two
from gpukit.targets import VECTOR_BYTES, WARP, Target

# By the size of an access: how many a thread makes in each row, and how many in all.
_ACROSS = {2: 8, 4: 4, 8: 2, 16: 2}
_IN_FLIGHT = {2: 32, 4: 16, 8: 8, 16: 8}
_MOST_ACROSS = 4  # for a few rows. Each access holds its own factors in registers
_SHORTEST_RAGGED_BYTES = 256  # a shorter row would be mostly its head and its tail
LONGEST_FLAT = 128  # elements in a row


@dataclass(frozen=True)
class GerTask:
    layouts: Layouts
    alpha: float
    target: Target

    @property
    def is_column_major(self) -> bool:
        m, n = self.layouts["a"].shape
        row_stride, column_stride = self.layouts["a"].strides
        return m > 1 and (n == 1 or abs(row_stride) < abs(column_stride))

    def as_row_major(self, column_major: bool) -> tuple[Layout, Layout]:
        """A with its fastest axis last, and the vector that runs along that axis."""
        if column_major:
            return self.layouts["a"].permuted((1, 0)), self.layouts["x"]
        return self.layouts["a"], self.layouts["y"]


@dataclass(frozen=True)
class GerConfig(Config):
    column_major: bool
    tile: GerTile
    cache_hint: str = "none"


def configure_naive(task: GerTask) -> GerConfig:
    return GerConfig("naive", task.is_column_major, GerTile(1, WARP, 1, 1))


def is_one_run(a: Layout) -> bool:
    """Whether A's rows are short, and follow each other with no gaps."""
    return a.strides == (a.shape[1], 1) and a.shape[1] <= LONGEST_FLAT


def tiles_across(a: Layout, tile: GerTile) -> int:
    """A tile takes the vectors that start in it, and none starts in a ragged row's last few columns."""
    length = a.shape[1]
    return ceil_div(length if a.allows_vectors(tile.width) else length - (tile.width - 1), tile.columns)


def block_count(a: Layout, tile: GerTile) -> int:
    rows, length = a.shape
    if tile.flat:
        return ceil_div(rows, tile.flat_rows(length))
    return ceil_div(rows, tile.rows) * tiles_across(a, tile)


def _largest_tile(a: Layout) -> GerTile:
    """Rows that are not made of 16-byte vectors still get them, if they are long or if A is one run."""
    widest = VECTOR_BYTES // a.dtype.size
    width = a.vector_width()
    length = a.shape[1]
    if width < widest and a.strides[1] == 1 and length * a.dtype.size >= _SHORTEST_RAGGED_BYTES:
        width = widest
    elif width < widest and is_one_run(a):
        return GerTile(widest, WARP, 1, 4, flat=True)
    size = width * a.dtype.size
    vectors = next_power_of_two(length // width)
    is_aligned = size == VECTOR_BYTES and a.allows_vectors(width)
    fewest_lanes = 4 if is_aligned else WARP  # so that a request wastes little of its sectors
    across = max(1, min(_ACROSS[size], vectors // fewest_lanes))
    down = min(_IN_FLIGHT[size] // across, 16)
    return GerTile(width, min(vectors // across, WARP), across, down)


def _no_higher_than(tile: GerTile, a: Layout) -> GerTile:
    """Where A has only a few long rows, the tile trades its height for length."""
    rows, length = a.shape
    while not tile.flat and tile.rows >= 2 * rows and tile.rows > 1 and 2 * tile.columns <= length:
        if tile.down == 1:
            tile = replace(tile, lanes=2 * tile.lanes)
        else:
            tile = replace(tile, down=tile.down // 2, across=max(tile.across, min(2 * tile.across, _MOST_ACROSS)))
    return tile


def configure_tiled(task: GerTask) -> GerConfig:
    """The tile is halved until it fills the chip."""
    a, _ = task.as_row_major(task.is_column_major)
    tile = _no_higher_than(_largest_tile(a), a)
    while a.count and tile.across * tile.down > 1 and task.target.wants_more_blocks(block_count(a, tile), a.count):
        tile = replace(tile, down=tile.down // 2) if tile.down > 1 else replace(tile, across=tile.across // 2)
    return GerConfig("tiled", task.is_column_major, tile)


def ger_candidates(task: GerTask) -> Iterator[GerConfig]:
    default = configure_tiled(task)
    own = default.tile
    shapes = [(own.lanes, 1)] if own.flat else itertools.product(sorted({own.lanes, WARP, 4 * WARP}), (1, 2, 4))
    for (lanes, across), down in itertools.product(shapes, (1, 2, 4, 8)):
        if min(own.across * own.down, 4) <= across * down <= 16:
            yield replace(default, tile=replace(own, lanes=lanes, across=across, down=down))
    yield from (replace(default, cache_hint=hint) for hint in CACHE_HINTS)
