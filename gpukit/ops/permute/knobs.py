"""What a user may set in a copy's Config."""

import math
from collections.abc import Callable

from gpukit.layouts import vector_widths
from gpukit.ops.knobs import CACHE_HINT, INDEX_BITS, SWITCH, Knob, Knobs, powers_of_two
from gpukit.ops.permute.heuristics import CopyConfig, CopyTask, fewest_pixels, pixel_side
from gpukit.ops.permute.walk import Walk, X
from gpukit.sizes import next_power_of_two
from gpukit.targets import MAX_BLOCK_THREADS, VECTOR_BYTES, WARP

_MOST_ELEMENTS = 2**15  # in a tile; a block's code has an access for every 256
_MOST_COPIES = 128  # by one thread, which holds them all in registers


def copy_knobs(task: CopyTask, config: CopyConfig) -> Knobs:
    indices = Knobs.of(Knob("index_bits", INDEX_BITS))
    if config.variant == "naive" or task.x.count == 0:
        return indices
    widths = [width for width in sorted(vector_widths(task.x.dtype.size)) if task.walk.can_widen(width)]
    walk = task.walk.widened(config.widen)
    common = Knobs.of(Knob("tile", range(1, _MOST_ELEMENTS + 1), len(walk.axes)), Knob("widen", widths))
    if len(config.tile) != len(walk.axes):  # widening can merge two axes
        return common | Knobs(needs={f"a tile of {len(walk.axes)} extents": False})
    size = Knobs(needs={f"a tile of at most {_MOST_ELEMENTS} elements": math.prod(config.tile) <= _MOST_ELEMENTS})
    caching = Knobs.of(Knob("grid_order", ("x", "y")), CACHE_HINT)
    return common | size | _OWN[config.variant](walk, config) | caching | indices


def _are_powers_of_two(*extents: int) -> bool:
    return all(extent == next_power_of_two(extent) for extent in extents)


def _copy(walk: Walk, config: CopyConfig) -> Knobs:
    *outer, run = config.tile
    accesses = max(run // (WARP * config.vector), 1) * config.runs
    width = VECTOR_BYTES // walk.element_bytes
    needs = {
        "a tile of ones that ends in a power of two": set(outer) <= {1} and _are_powers_of_two(run),
        f"at most {_MOST_COPIES} accesses to a thread": accesses <= _MOST_COPIES,
        f"a tile that ends in {WARP * width}, or vector=1": config.vector == 1 or run == WARP * width,
    }
    return Knobs.of(Knob("runs", range(1, 17)), Knob("vector", sorted({1, width})), needs=needs)


def _tiled(walk: Walk, config: CopyConfig) -> Knobs:
    transposed = walk.fast_axes(X)
    stacked = [extent for axis, extent in enumerate(config.tile) if axis not in transposed and extent > 1]
    needs = {
        "a tile of powers of two": _are_powers_of_two(*config.tile),
        "a tile of whole vectors": all(config.tile[axis] >= config.vector for axis in transposed),
        "a tile with at most one extent above 1 besides the two that are transposed": len(stacked) <= 1,
    }
    return Knobs.of(Knob("vector", sorted(vector_widths(walk.element_bytes))), needs=needs)


def _packed(walk: Walk, config: CopyConfig) -> Knobs:
    """With vectors, this is the kernel between planes and pixels."""
    width = VECTOR_BYTES // walk.element_bytes
    vector = Knobs.of(Knob("vector", sorted({1, width})), Knob("staged", SWITCH))
    if config.vector == 1:
        return vector
    channels, pixels = walk.fast_axes(pixel_side(config))
    others = [extent for axis, extent in enumerate(config.tile) if axis not in (channels, pixels)]
    length = config.tile[pixels]
    fewest = fewest_pixels(width)
    most = MAX_BLOCK_THREADS // config.runs * width
    needs = {
        f"a vector of 1 or {width}": config.vector == width,
        "vector=1, to be staged": not config.staged,
        "a tile of pixels and their channels alone, to use vectors": set(others) <= {1},
        f"a power of two from {fewest} to {most} pixels": _are_powers_of_two(length) and fewest <= length <= most,
    }
    return vector | Knobs.of(Knob("runs", powers_of_two(1, 16)), needs=needs)


_OWN: dict[str, Callable[[Walk, CopyConfig], Knobs]] = {"copy": _copy, "tiled": _tiled, "packed": _packed}
