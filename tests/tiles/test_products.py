"""Swizzled tiles, the ring that fills them and the products that read them, together as a small matmul."""

import numpy as np
import pytest

from gpukit.dtypes import F16, F32, I32, I64
from gpukit.tiles.mma import Accumulator, fragments
from gpukit.tiles.pipeline import Ring, Rows, fetch_tile
from gpukit.tiles.swizzle import SwizzledTile
from tests.ptx.kit import kernel, launch, mapped


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 6, 8, 10, 16])
def test_a_swizzle_keeps_each_vector_in_its_row_and_spreads_a_column_over_the_banks(columns):
    k = kernel()
    tile = SwizzledTile(k.shared("tile", F16, 32 * columns * 8), 8, columns)

    def number(pointer):
        return (pointer.base - tile.start.base + pointer.offset) // 16

    places = np.transpose(mapped(k, lambda: [number(tile.at(k.thread, 0, across=c)) for c in range(columns)]))
    np.testing.assert_array_equal(np.sort(places).ravel(), np.arange(32 * columns))
    assert (np.sort(places.reshape(4, 8, columns) % 8, axis=1) == np.arange(8)[:, None]).all()


@pytest.mark.parametrize(("arch", "stages"), [("sm_75", 2), ("sm_80", 2), ("sm_80", 4)])
@pytest.mark.parametrize(("depth", "transposed"), [(16, False), (48, True), (64, False), (64, True)])
def test_a_sum_of_products_through_a_ring(arch, stages, depth, transposed):
    """c = a @ (the sum of b's square blocks), of which the last is cut short."""
    k, rng, count = kernel(64, arch), np.random.default_rng(0), 5 * depth + 3
    a, b = (rng.integers(-3, 4, (rows, depth)).astype(np.float16) for rows in (32, count))
    left, right = (Rows(k.input(name, F16), k.constant(depth, I64), depth) for name in "ab")
    a_tile, b_tiles = (
        SwizzledTile(k.shared(name, F16, rows * depth), 8, depth // 8)
        for name, rows in (("a_tile", 32), ("b_tiles", stages * depth))
    )

    def fetch(row, stage):
        return fetch_tile(k, b_tiles.shifted(stage * depth * depth), right.below(row), depth, count - row)

    fetch_tile(k, a_tile, left, 32, k.constant(32, I32))()
    ring = Ring(k, stages, k.constant(0, I32), depth, fetch, copies=arch != "sm_75")
    total = Accumulator.zeros(k, 16, depth)
    with ring.until(k.constant(count, I32)) as (_, stage):
        b_parts = fragments(k, b_tiles.shifted(stage * depth * depth), 0, is_left=False, is_k_major=not transposed)
        total.add_product(fragments(k, a_tile, k.warp * 16, is_left=True), b_parts, depth)
    ring.drain()
    out = k.output("c", F32) + k.warp * 16 * depth + Accumulator.first_column(k)
    for number, row in enumerate(total.rows):
        for position, cell in enumerate(row):
            (out + Accumulator.row_of(k, number) * depth)[Accumulator.column_of(position)] = cell

    counters = launch(k, {"a": a, "b": b, "c": (c := np.zeros((32, depth), np.float32))})
    summed = np.pad(b, ((0, depth - 3), (0, 0))).reshape(6, depth, depth).sum(axis=0, dtype=np.float32)
    np.testing.assert_array_equal(c, a @ (summed if transposed else summed.T))
    assert sum(counts["conflicts"] for counts in counters.by_pc.values()) == 0
