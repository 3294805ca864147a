"""What a block of the wgmma kernel works on: whole tiles, and then with split-K the parts of the last wave's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpukit.ops.contract.kernels.base import ContractionKernel, SplitK
from gpukit.ops.contract.kernels.block_tile import TileOrigin
from gpukit.ops.contract.kernels.spec import OperandSpec, Tile
from gpukit.ptx.values import Value, select
from gpukit.tiles.scheduler import StaticScheduler


@dataclass(frozen=True)
class Work:
    """A tile, and a range of its depth."""

    origin: TileOrigin
    part: Value | None  # with split-K, its number among the parts; negative for a whole tile

    def batch_of(self, operand: OperandSpec) -> list[Value]:
        """The coordinates along those batch axes that the operand has."""
        return [at for axis, at in self.origin.batch.coordinates.items() if axis in operand.axes]

    def steps(self, tile: Tile) -> Value:
        split = self.origin.split
        return (split.stop - split.start + (tile.depth - 1)) // tile.depth


@contextmanager
def each_work(kernel: ContractionKernel, tile: Tile) -> Iterator[Work]:
    """A loop over this block's work. The tiles of a cluster's blocks lie one below another, and count as one.

    A block whose tile lies past the last row still takes part, since its peers need its share of B.
    """
    k = kernel.k
    with StaticScheduler(k, kernel.parameter("tiles", "of a cluster each")).tiles() as number:
        part = None
        depth = SplitK(None, k.constant(0, kernel.index), kernel.total("depth"))
        if kernel.spec.split_k:
            whole_tiles = kernel.parameter("whole_tiles", "that come before the split ones")
            part = number - whole_tiles
            split_tile, split = kernel.split_k(part)
            is_whole = part < 0
            number = select(is_whole, number, whole_tiles + split_tile)
            depth = SplitK(None, select(is_whole, depth.start, split.start), select(is_whole, depth.stop, split.stop))
        batch, cluster_row, column = kernel.grouped_tile(number, tile.rows * k.cluster, tile.columns, spares_last=True)
        with k.when(cluster_row < kernel.total("rows")):
            yield Work(TileOrigin(batch, cluster_row + k.cluster_rank * tile.rows, column, depth), part)
