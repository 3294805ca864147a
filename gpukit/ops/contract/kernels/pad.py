"""Copies an operand, and pads its last axis with zeros to whole vectors, as for an image of three channels."""

from functools import cache

from gpukit.dtypes import I64, UNSIGNED
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.vectors import Vector
from gpukit.targets import Target
from gpukit.tiles.indexing import Axes, Tiling, scaled

THREADS = 256
MOST_ELEMENTS = 32  # for each thread


@cache
def pad(name: str, target: Target, element_bytes: int, tiling: Tiling, block_vectors: int) -> Built:
    """A tile is one vector of y."""
    last = len(tiling.tile) - 1
    width = tiling.tile[last]
    doc = f"Copies x to y, with its last axis padded to a multiple of {width}."
    k = Kernel(name, target, THREADS, doc, f"ceil(tiles / {block_vectors})", registers=64)
    x = k.input("x", UNSIGNED[element_bytes])
    y = k.output("y", UNSIGNED[element_bytes], vector=width)
    axes = Axes(k, tiling)
    tiles = k.parameter("tiles", I64, tiling.formula)
    first = k.block.to(I64) * block_vectors + k.thread.to(I64)

    k.phase("Load everything before the first store")
    loaded = {}
    for turn in range(0, block_vectors, THREADS):
        place = axes.locate(first + turn)
        source = x + place.offset("x")
        exists = first + turn < tiles
        pointers = [source + scaled(at, axes.strides["x"][last]) for at in range(width)]
        loaded[turn] = (
            exists,
            [each.load_vector(1, exists & (place.valid(last) > at)) for at, each in enumerate(pointers)],
        )

    k.phase("Store")
    for turn, (exists, elements) in loaded.items():
        (y + (first + turn) * width).store(Vector.gather([(element, 0) for element in elements]), exists)
    return k.finish()
