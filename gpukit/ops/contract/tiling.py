"""Picks a contraction's kernel and tile, and how many ways to split its depth."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gpukit.dtypes import BF16, F16, F32, DType
from gpukit.errors import UnsupportedError
from gpukit.ops.contract.blocks import Tile
from gpukit.ops.contract.contraction import Contraction
from gpukit.ops.contract.direct import THREADS, Block
from gpukit.ops.contract.nest import Group, Nest, Strided
from gpukit.ops.contract.semirings import SUM_PROD
from gpukit.ops.problem import Config
from gpukit.sizes import ceil_div, next_power_of_two
from gpukit.targets import SECTOR_BYTES, VECTOR_BYTES, WARP, Target
from gpukit.tensor_maps import refusal
from gpukit.tiles.indexing import index_bits
from gpukit.tiles.wgmma import panel_map

VARIANTS = ("naive", "direct", "tiled", "mma", "wgmma")

# Largest first: rows, columns, depth, stages, and a thread's or warp's rows and columns.
_THREAD_TILES = (
    Tile(128, 128, 16, 3, 8, 8),
    Tile(128, 64, 16, 3, 8, 4),
    Tile(64, 128, 16, 3, 4, 8),
    Tile(64, 64, 16, 3, 4, 4),
    Tile(128, 32, 16, 3, 4, 4),
    Tile(32, 128, 16, 3, 4, 4),
    Tile(32, 32, 16, 3, 4, 4),
)
_WARP_TILES = (
    Tile(128, 256, 64, 3, 64, 64),
    Tile(128, 128, 32, 4, 64, 64),
    Tile(128, 128, 64, 3, 64, 32),
    Tile(128, 64, 32, 4, 64, 32),
    Tile(128, 64, 64, 3, 32, 32),
    Tile(64, 128, 32, 4, 32, 64),
    Tile(64, 64, 64, 3, 32, 32),
    Tile(64, 64, 64, 3, 16, 32),
    Tile(128, 16, 64, 3, 32, 16),
    Tile(16, 128, 64, 3, 16, 32),
    Tile(32, 32, 64, 3, 16, 16),
)
_WARPGROUP_TILES = (
    Tile(128, 256, 64, 4, 64, 256),
    Tile(128, 192, 64, 4, 64, 192),
    Tile(128, 128, 64, 6, 64, 128),
    Tile(64, 256, 64, 5, 64, 256),
    Tile(64, 128, 64, 8, 64, 128),
    Tile(128, 64, 64, 8, 64, 64),
    Tile(64, 64, 64, 8, 64, 64),
)
_REGISTERS = 216  # of 255, leaving some for what the estimate misses
_LARGEST_FILTER = 49
_MOST_SPLITS = 8192


@dataclass(frozen=True)
class ContractConfig(Config):
    tile: Tile = _THREAD_TILES[-1]  # for the variants that use shared memory
    block: Block = field(default_factory=Block)  # for the others
    splits: int = 1
    cluster: int = 1  # blocks that share their columns, for wgmma
    index_bits: int = 32


def tensor_type(contraction: Contraction, nest: Nest, target: Target) -> DType | None:
    """The type in which the tensor cores may multiply the operands."""
    dtype = nest.operands[nest.left].dtype
    allowed = [F16, *([BF16] if target.sm >= 80 else []), *([F32] if contraction.tf32 and target.sm >= 80 else [])]
    same = nest.operands[nest.right].dtype is dtype and contraction.working is F32
    return dtype if contraction.semiring is SUM_PROD and same and dtype in allowed else None


def wgmma_obstacle(contraction: Contraction, nest: Nest, target: Target) -> str | None:
    """What the wgmma variant needs and this contraction, or the target, lacks."""
    if target.sm != 90:
        return "sm_90"
    if tensor_type(contraction, nest, target) not in (F16, BF16) or nest.operands["y"].dtype.size != 2:
        return "a sum of products of f16 or bf16, into one of those"
    a, b = nest.operands[nest.left], nest.operands[nest.right]
    if not (nest.rows and nest.columns and len(nest.depth) == 1) or any(o.gathers or o.origin for o in (a, b)):
        return "rows, columns and one run of depth, with no gathered index"
    if index_bits(nest.reach()) > 32 or not (a.uses(nest.rows[-1]) and a.uses(*nest.depth) and b.uses(*nest.depth)):
        return "fewer than 2^31 results, and operands that are not broadcast along their matrices"
    matrices = nest.as_matrices()
    for name in (nest.left, nest.right, "y"):
        axes, layout = matrices.matrix(name)
        backwards = any(stride < 0 for stride in layout.strides) or (name == "y" and axes[-1] != nest.columns[-1])
        if backwards or layout.align < VECTOR_BYTES or refusal(panel_map(name, layout, 1)):
            return f"{name} to have contiguous rows that start on {VECTOR_BYTES} bytes, and at most 5 axes"
    return None


def _specialised(nest: Nest, target: Target) -> ContractConfig:
    matrices = nest.as_matrices()

    def time(tile: Tile) -> float:
        """Of the busiest SM. A small tile fetches more for each term."""
        waves = ceil_div(tile_count(matrices, tile), target.gpu.sms)
        return waves * (tile.rows * tile.columns + 32 * (tile.rows + tile.columns))

    tile = min(_WARPGROUP_TILES, key=time)
    down = ceil_div(matrices.count(matrices.rows), tile.rows)
    pairs_well = (down % 2 == 0 or down > 32) and 2 * tile_count(matrices, tile) > target.gpu.sms
    return ContractConfig("wgmma", tile, cluster=2 if pairs_well else 1)


def configure_contraction(contraction: Contraction, nest: Nest, target: Target, variant: str | None) -> ContractConfig:
    rows, columns, depth = map(nest.count, (nest.rows, nest.columns, nest.depth))
    tensor = tensor_type(contraction, nest, target)
    if variant is None:
        narrowest, area = (2, 128) if tensor else (8, 512)
        reused = min(rows, columns) >= narrowest and rows * columns >= area and depth >= 8
        variant = "direct" if not reused else "mma" if tensor else "tiled"
        if variant == "mma" and not wgmma_obstacle(contraction, nest, target):
            # Only mma splits a long depth, or packs several short axes into one tile.
            short = any(len(group) > 1 and nest.extents[group[-1]] < 64 for group in (nest.rows, nest.columns))
            if not short and _splits(tile_count(nest, _WARPGROUP_TILES[-1]), target.gpu.sms, depth, 1024) < 4:
                variant = "wgmma"
    if variant == "wgmma":
        if need := wgmma_obstacle(contraction, nest, target):
            raise UnsupportedError(f"the wgmma variant needs {need}")
        return _specialised(nest, target)
    config = ContractConfig(variant, index_bits=index_bits(nest.reach()))
    if variant == "naive":
        return replace(config, block=Block(nest.outputs, filter=None if nest.depth else ()))
    if variant == "direct":
        return _with_block(config, nest, _block(contraction, nest), target)
    if variant == "mma" and not tensor:
        raise UnsupportedError(
            "the mma variant is for sums of products of f16, or from sm_80 on of bf16, or of f32 with precision tf32"
        )

    def time(tile: Tile) -> float:
        """Of the busiest SM. A thread of a small tile reads more for each term."""
        tiles = tile_count(nest, tile)
        splits = _splits(tiles, target.gpu.sms, depth, 8 * tile.depth)
        waves = ceil_div(tiles * splits, target.gpu.sms) / splits * (1.1 if splits > 1 else 1)
        return waves * (tile.rows * tile.columns + (48 if variant == "mma" else 16) * (tile.rows + tile.columns))

    return _with_tile(config, nest, min(_tiles(contraction, nest, target, variant), key=time), target)


def contraction_candidates(contraction: Contraction, nest: Nest, target: Target) -> Iterator[ContractConfig]:
    default = configure_contraction(contraction, nest, target, None)
    if default.variant == "direct":
        block = default.block
        for rows, unroll in itertools.product({block.rows, 2 * block.rows, ceil_div(block.rows, 2)}, (1, 2, 4, 8)):
            own = replace(block, rows=rows if block.row else 1, unroll=unroll if block.filter is None else 1)
            yield _with_block(default, nest, own, target)
    elif default.variant == "wgmma":
        for tile, cluster in itertools.product(_WARPGROUP_TILES, (1, 2)):
            yield replace(default, tile=tile, cluster=cluster)
    else:
        for tile in _tiles(contraction, nest, target, default.variant):
            if 2 * tile.rows * tile.columns >= default.tile.rows * default.tile.columns:
                for depth, stages in itertools.product((tile.depth, 2 * tile.depth), (2, 3, 4)):
                    yield _with_tile(default, nest, replace(tile, depth=depth, stages=stages), target)
    for splits in {max(default.splits // 2, 1), 2 * default.splits}:
        yield replace(default, splits=splits)


def tile_count(nest: Nest, tile: Tile) -> int:
    across = ceil_div(nest.count(nest.columns), tile.columns)
    return nest.count(nest.batch) * ceil_div(nest.count(nest.rows), tile.rows) * across


def team_count(nest: Nest, block: Block) -> int:
    return math.prod(ceil_div(nest.extents[axis], block.spans.get(axis, 1)) for axis in nest.outputs)


def _splits(have: int, want: int, depth: int, shortest: int) -> int:
    """A long depth is split when there are too few tiles to fill the chip."""
    return max(1, min(want // max(have, 1), depth // shortest, _MOST_SPLITS))


def _with_tile(config: ContractConfig, nest: Nest, tile: Tile, target: Target) -> ContractConfig:
    small = tile.rows * tile.columns <= 64 * 64
    splits = _splits(
        tile_count(nest, tile), target.gpu.sms * (2 if small else 1), nest.count(nest.depth), 8 * tile.depth
    )
    return replace(config, tile=tile, splits=splits)


def _with_block(config: ContractConfig, nest: Nest, block: Block, target: Target) -> ContractConfig:
    threads, wanted = team_count(nest, block) * block.lanes, target.gpu.sms * 8 * THREADS
    splits = _splits(threads, wanted, nest.count(nest.depth), max(8 * block.step, 128))
    return replace(config, block=block, splits=splits)


def _vector(nest: Nest, operand: Strided, group: Group) -> tuple[int, bool]:
    """How many elements a thread fetches at once, and whether they lie along the depth."""
    along = min(group[-1:] + nest.depth[-1:], key=operand.distance, default="")
    return math.gcd(operand.widest(along), nest.extents.get(along, 1)), along in nest.depth


def _fetch_registers(nest: Nest, tile: Tile, threads: int, stored: DType, copies: bool) -> int:
    """About how many a thread needs for its addresses, and for what does not go straight to shared memory."""
    registers = 0
    for name, group, size in ((nest.left, nest.rows, tile.rows), (nest.right, nest.columns, tile.columns)):
        operand = nest.operands[name]
        width, is_k_major = _vector(nest, operand, group)
        width = min(width, VECTOR_BYTES // stored.size)
        pieces, piece_bytes = ceil_div(size * tile.depth, width * threads), width * operand.dtype.size
        if not (copies and operand.dtype is stored and piece_bytes >= 4):
            registers += pieces * (1 + ceil_div(piece_bytes, 4))
        scattered = len(group) > 1 or len(nest.depth) > 1
        registers += pieces * (2 + len(operand.gathers) if scattered and is_k_major else 2 if scattered else 1)
    return registers


def _tiles(contraction: Contraction, nest: Nest, target: Target, variant: str) -> list[Tile]:
    """Those that fit the registers and the shared memory, each at a depth that reads whole sectors."""
    left, right, working = nest.operands[nest.left], nest.operands[nest.right], contraction.working
    pieces = [
        _vector(nest, left, nest.rows)[0] * left.dtype.size,
        _vector(nest, right, nest.columns)[0] * right.dtype.size,
    ]
    aligned, smallest = min(pieces) == VECTOR_BYTES, min(left.dtype.size, right.dtype.size)
    if variant == "mma":
        stored, lanes = left.dtype, WARP
        tiles = [replace(tile, depth=tile.depth * 2 // stored.size if aligned else 32) for tile in _WARP_TILES]
    else:
        stored, lanes = working, 1
        depth = max(16 if aligned else 32, SECTOR_BYTES // smallest) // (2 if smallest == 8 else 1)
        tiles = [replace(tile, depth=depth) for tile in _THREAD_TILES]
    # A sum's registers. The logarithm's pair also needs room for its exponentials.
    per_cell = working.size // 4 * (4 if contraction.semiring.plus is None else 1) + ("indices" in nest.operands)
    copies = target.sm >= 80 and contraction.semiring is SUM_PROD

    def registers(tile: Tile) -> int:
        cells, sides = tile.own_rows * tile.own_columns, tile.own_rows + tile.own_columns
        own = cells // WARP + sides // 2 if variant == "mma" else cells * per_cell + 6 * sides
        return own + _fetch_registers(nest, tile, math.prod(tile.owners) * lanes, stored, copies)

    fitting = []
    for tile in tiles:
        most = target.block_shared_bytes // replace(tile, stages=1).ring_bytes(stored)
        if most >= 2:
            fitting.append(replace(tile, stages=min(most, tile.stages if target.sm >= 80 else 2)))
    budget = max(_REGISTERS, min(map(registers, fitting)))
    return [tile for tile in fitting if registers(tile) <= budget]


def _block(contraction: Contraction, nest: Nest) -> Block:
    """Lanes follow the larger operand's fastest axis, whether that is in the output or in the depth."""
    extents, y, depth = nest.extents, nest.operands["y"], nest.count(nest.depth)
    small, large = sorted(
        (nest.operands[name] for name in (nest.left, nest.right)),
        key=lambda operand: math.prod(extent for axis, extent in extents.items() if operand.uses(axis)),
    )
    outputs = sorted(nest.outputs, key=(large if depth > 1 else y).distance, reverse=True)
    outputs.sort(key=lambda axis: depth <= 1 or large.uses(axis))
    column, width = (outputs or [""])[-1], VECTOR_BYTES // large.dtype.size
    shared = [axis for axis in outputs[:-1] if not (small.uses(axis) and large.uses(axis))]
    row = max(reversed(shared), key=lambda axis: not large.uses(axis), default="")
    cells = 32 if contraction.semiring.plus and "indices" not in nest.operands and contraction.working.size == 4 else 16

    def up_to(most: int, axis: str) -> int:
        return max(1, min(most, next_power_of_two(extents.get(axis, 1))))

    deep = nest.depth[-1] if nest.depth else ""
    line = extents[deep] if len(nest.depth) > 1 else 0  # which a run must divide
    if depth >= WARP and large.distance(deep) < large.distance(column):
        run = math.gcd(large.widest(deep), line)
        lanes, rows = min(next_power_of_two(depth // run), WARP), up_to(1 if large.uses(row) else 4, row)
        columns = up_to(4, column)
        unroll = max(1, min((8 if run == width else 16) // columns, depth // (lanes * run)))
        return Block(tuple(outputs), row, rows, column, columns, lanes, run, unroll)

    columns = up_to(min(max(large.widest(column), y.widest(column) if depth <= 1 else 1), 8), column)
    rows = up_to(min(1 if large.uses(row) and depth > 1 and not large.gathers else 4, cells // columns), row)
    if row:  # neighbouring teams then share a filter's reads along the next axis, as a thread does along this one
        outputs.remove(row)
        outputs.insert(max(len(outputs) - 2, 0), row)
    if depth == 1 or ((large.gathers or small.gathers) and depth <= _LARGEST_FILTER):
        return Block(tuple(outputs), row, rows, column, columns, filter=tuple(extents[axis] for axis in nest.depth))
    run = min(math.gcd(small.widest(deep), line), next_power_of_two(depth))
    terms = min(8 if columns > 1 else 16, next_power_of_two(depth))
    return Block(tuple(outputs), row, rows, column, columns, run=run, unroll=max(1, terms // run))
