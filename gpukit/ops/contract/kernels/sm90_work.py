"""What a block of the wgmma kernel works on: whole tiles, and then with split-K the parts of the last wave's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpukit.ops.contract.kernels.base import ContractionKernel
from gpukit.ops.contract.kernels.block_tile import TileOrigin
from gpukit.ops.contract.kernels.spec import OperandSpec, Tile
from gpukit.ptx.values import Value
from gpukit.tiles.scheduler import StaticScheduler


@dataclass(frozen=True)
class Work:
    """A tile, and a range of its depth."""

    origin: TileOrigin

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
        number, depth = kernel.split_k(number)
        batch, cluster_row, column = kernel.grouped_tile(number, tile.rows * k.cluster, tile.columns, spares_last=True)
        with k.when(cluster_row < kernel.total("rows")):
            yield Work(TileOrigin(batch, cluster_row + k.cluster_rank * tile.rows, column, depth))
