"""Plans split-K for the last wave of tiles, as in the hybrid form of Stream-K (Osama et al., 2023)."""

from dataclasses import dataclass, replace

from gpukit.ops.contract.kernels.spec import NestSpec
from gpukit.ops.contract.kernels.split_k import merge_tiles, merging_blocks
from gpukit.ops.contract.lowering import Arguments, Lowering
from gpukit.plan import Plan
from gpukit.sizes import ceil_div


@dataclass(frozen=True)
class Dealt:
    """The whole tiles, and then the parts of the others."""

    count: int  # of both
    arguments: Arguments
    merge: Plan  # which adds up the parts


def deal_tiles(lowering: Lowering, spec: NestSpec, wave: int, arguments: Arguments) -> Dealt:
    """`wave` tiles run at once. A cluster's tiles count as one."""
    nest = lowering.nest
    tile = lowering.config.tile
    cluster = lowering.config.cluster
    tiles, order = _without_last_spares(lowering)
    arguments = lowering.arguments() | order | arguments
    if not spec.split_k:
        return Dealt(tiles, arguments, Plan())

    whole_tiles = (tiles - 1) // wave * wave
    split_tiles = tiles - whole_tiles
    splits = ceil_div(nest.count(nest.depth), lowering.split_depth(tile.depth))  # so that no part is empty
    arguments |= lowering.split_k_arguments(split_tiles, tile.depth) | {"whole_tiles": whole_tiles, "splits": splits}
    built = merge_tiles(replace(spec, name=f"{spec.name}_merge"), tile, cluster)
    merging = built.launch(split_tiles * merging_blocks(spec, tile, cluster), arguments)
    scratch = {"partial_y": split_tiles * splits * cluster * tile.rows * tile.columns * spec.working.size}
    return Dealt(whole_tiles + split_tiles * splits, arguments, Plan((merging,), scratch))


def _without_last_spares(lowering: Lowering) -> tuple[int, Arguments]:
    """The grouped order. Its spare tiles end each batch, so the last batch's need not be dealt out, or split."""
    nest = lowering.nest
    tile = lowering.config.tile
    tiles, order = lowering.grouped_order()
    down = ceil_div(nest.count(nest.rows), tile.rows * lowering.config.cluster)
    across = ceil_div(nest.count(nest.columns), tile.columns)
    return tiles - tiles // nest.count(nest.batch) + down * across, order
