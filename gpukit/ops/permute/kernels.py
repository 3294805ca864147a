"""Kernels that copy x to y, where the two differ only in their strides."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from gpukit.dtypes import I64, UNSIGNED, DType
from gpukit.ops.permute.walk import X
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, select
from gpukit.ptx.vectors import B128, Vector
from gpukit.targets import WARP, Target
from gpukit.tiles.indexing import Axes, Tiling, scaled
from gpukit.tiles.swizzle import SwizzledTile, lanes_per_phase

THREADS = 256


@dataclass(frozen=True)
class CopySpec:
    name: str
    target: Target
    element_bytes: int
    tiling: Tiling
    x_order: tuple[int, ...]  # the axes, from x's fastest
    vector: int

    @property
    def dtype(self) -> DType:
        return UNSIGNED.get(self.element_bytes, B128)

    def begin(self, threads: int, how: str, tiles_per_block: int = 1) -> tuple[Kernel, Pointer, Pointer, Axes]:
        doc = f"Copies x to y, {how}. The axes are y's, slowest first, after neighbours have merged."
        grid = self.tiling.formula if tiles_per_block == 1 else f"ceil(tiles / {tiles_per_block})"
        k = Kernel(self.name, self.target, threads, doc, grid)
        x, y = k.input("x", self.dtype, vector=self.vector), k.output("y", self.dtype, vector=self.vector)
        return k, x, y, Axes(k, self.tiling)


@cache
def naive(spec: CopySpec) -> Built:
    """One thread per element. Writes are coalesced, and reads fall where they may."""
    k, x, y, axes = spec.begin(THREADS, "one element per thread", THREADS)
    element = k.block.to(I64) * THREADS + k.thread.to(I64)
    k.exit(element >= k.parameter("tiles", I64, spec.tiling.formula))
    place = axes.locate(element)
    y[place.offset("y")] = (x + place.offset("x")).load_vector(1)
    return k.finish()


@cache
def copy(spec: CopySpec, runs: int) -> Built:
    """The fastest axis stays fastest, so a team of lanes moves runs of it straight across."""
    inner, length = len(spec.x_order) - 1, spec.tiling.tile[-1]
    lanes = min(length, WARP)
    teams = THREADS // lanes
    k, x, y, axes = spec.begin(THREADS, f"in runs of {length}", teams * runs)
    tiles = k.parameter("tiles", I64, spec.tiling.formula)
    x_step, y_step = axes.strides["x"][inner], axes.strides["y"][inner]
    first, lane = k.block.to(I64) * (teams * runs) + (k.thread // lanes).to(I64), k.thread % lanes

    k.phase("Load everything before the first store")
    stores = []
    for run in range(runs):
        place = axes.locate(first + run * teams)
        valid = select(first + run * teams < tiles, place.valid(inner), 0)
        source = x + place.offset("x") + scaled(lane, x_step)
        target = y + place.offset("y") + scaled(lane, y_step)
        for at in range(0, length, lanes):
            exists = valid - lane > at
            stores.append((target + scaled(at, y_step), (source + scaled(at, x_step)).load_vector(1, exists), exists))

    k.phase("Store")
    for target, element, exists in stores:
        target.store(element, exists)
    return k.finish()


def _cover(k: Kernel, fast: int, slow: int) -> Iterator[tuple[Value, Value, tuple[int, int]]]:
    """A thread's places in a grid of powers of two: its first, and each constant step from there."""
    lanes = min(fast, k.threads)
    for slow_step in range(0, slow, k.threads // lanes):
        for fast_step in range(0, fast, lanes):
            yield k.thread % lanes, k.thread // lanes, (fast_step, slow_step)


@cache
def tiled(spec: CopySpec) -> Built:
    """A thread transposes squares of vectors in its registers. Shared memory then regroups the
    vectors, so that a warp writes along y's rows just as it read along x's."""
    width, along_x, along_y = spec.vector, spec.x_order[0], len(spec.x_order) - 1
    across, down = (spec.tiling.tile[axis] // width for axis in (along_x, along_y))  # squares in a tile
    threads = min(across * down, THREADS)
    k, x, y, axes = spec.begin(threads, f"through a swizzled tile of {down * width} x {across * width}")
    x_strides, y_strides = axes.strides["x"], axes.strides["y"]
    place = axes.locate(k.block)
    valid_across, valid_down = place.valid(along_x), place.valid(along_y)
    together = max(1, lanes_per_phase(width * spec.element_bytes) // across)
    tile = SwizzledTile(k.shared("tile", spec.dtype, across * down * width**2), width, down, together)

    k.phase("Load squares along x's rows")
    squares = []
    for i, j, (step_i, step_j) in _cover(k, across, down):
        corner = x + place.offset("x") + scaled(i * width, x_strides[along_x]) + scaled(j * width, x_strides[along_y])
        corner += scaled(step_i * width, x_strides[along_x])
        exists = (valid_across - i * width > step_i * width) & (valid_down - j * width > step_j * width)
        rows = [corner + scaled(step_j * width + row, x_strides[along_y]) for row in range(width)]
        squares.append((i + step_i, j + step_j, [row.load_vector(width, exists) for row in rows]))

    k.phase("Transpose each in registers. Column c of square i becomes row c * across + i of the tile")
    for i, j, rows_of_x in squares:
        for column in range(width):
            tile.at(i, j, down=column * across).store(Vector.gather([(row, column) for row in rows_of_x]))
    k.barrier()

    k.phase("Store along y's rows")
    for j, row, (step_j, step_row) in _cover(k, down, across * width):
        y_row, y_step = row % across * width + row // across, step_row % across * width + step_row // across
        target = y + place.offset("y") + scaled(y_row, y_strides[along_x]) + scaled(j * width, y_strides[along_y])
        target = target + scaled(y_step, y_strides[along_x]) + scaled(step_j * width, y_strides[along_y])
        exists = (valid_across - y_row > y_step) & (valid_down - j * width > step_j * width)
        target.store(tile.at(row, j, step_row, step_j).load_vector(width), exists)
    return k.finish()


@cache
def interleave(spec: CopySpec, pixel_side: int) -> Built:
    """Between planes, one per channel, and pixels that hold every channel, as from NCHW to NHWC.
    A thread shuffles one vector of each plane, and shared memory spreads the pixels over the lanes."""
    ends = spec.x_order[0], len(spec.x_order) - 1
    channel_axis, pixel_axis = ends if pixel_side == X else ends[::-1]
    width, channels = spec.vector, spec.tiling.tile[channel_axis]
    threads = spec.tiling.tile[pixel_axis] // width
    k, x, y, axes = spec.begin(threads, f"{'splitting' if pixel_side == X else 'joining'} {channels} channels")
    place = axes.locate(k.block)
    tile = SwizzledTile(k.shared("tile", spec.dtype, threads * channels * width), width, channels)
    starts = {"x": x + place.offset("x") + k.thread * width, "y": y + place.offset("y") + k.thread * width}
    pixel_name, plane_name = "xy" if pixel_side == X else "yx"
    vectors = place.valid(pixel_axis) // width
    planes = [starts[plane_name] + scaled(c, axes.strides[plane_name][channel_axis]) for c in range(channels)]
    own = [tile.at(k.thread, 0, across=c) for c in range(channels)]  # this thread's pixels
    spread = [
        (starts[pixel_name] + first * width, tile.nth(k.thread + first), k.thread + first < vectors * channels)
        for first in range(0, threads * channels, threads)
    ]

    if pixel_side == X:
        k.phase("Load pixels")
        for slot, vector in [(slot, source.load_vector(width, exists)) for source, slot, exists in spread]:
            slot.store(vector)
        k.barrier()
        k.phase("Pick each channel out of them, and store its plane")
        pixels = [slot.load_vector(width) for slot in own]
        for channel, plane in enumerate(planes):
            picks = (divmod(pixel * channels + channel, width) for pixel in range(width))
            plane.store(Vector.gather([(pixels[which], at) for which, at in picks]), k.thread < vectors)
    else:
        k.phase("Load a vector of each plane, and weave them into pixels")
        loaded = [plane.load_vector(width, k.thread < vectors) for plane in planes]
        for number, slot in enumerate(own):
            picks = (divmod(number * width + at, channels) for at in range(width))
            slot.store(Vector.gather([(loaded[channel], pixel) for pixel, channel in picks]))
        k.barrier()
        k.phase("Store pixels")
        for target, slot, exists in spread:
            target.store(slot.load_vector(width), exists)
    return k.finish()
