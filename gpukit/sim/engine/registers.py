"""How registers are held, and the values of the special registers.

A register is a NumPy array with an entry for each thread of the batch, or with one entry if all threads agree.
A write replaces the array and never modifies it, so arrays may be shared, and recognised by their identity.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.dtypes import BF16, Array
from gpukit.ptx import ir
from gpukit.sim.engine.regions import GRID_WORKSPACE
from gpukit.sim.engine.threads import Geometry, Threads, coordinate
from gpukit.targets import WARP

RegisterFile = list[Array]  # by slot
Reader = Callable[[RegisterFile], Array]  # gives the value of one source operand
Writer = Callable[[RegisterFile, Array, Threads], None]  # sets one destination operand, in some threads

# The dtype of a register's plain bits, by its width. A predicate has width 1.
RAW: dict[int, np.dtype[Any]] = {
    1: np.dtype(bool),
    **{bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)},
}
# What a register holds before its first write: a NaN in every float type. Reading it is no fault.
UNDEFINED = {bits: np.array([0x7FFF_7FFF_7FFF_7FFF], np.uint64).astype(dtype) for bits, dtype in RAW.items()}


class _NumpyTypes(dict[str, np.dtype[Any]]):
    def __missing__(self, name: str) -> np.dtype[Any]:
        """bf16 is slow to import, so it is looked up only when a kernel uses it."""
        return {"bf16": BF16}[name].numpy


# The dtype of each PTX type.
NUMPY = _NumpyTypes(
    {name: RAW[bits] for name, bits in ir.TYPE_BITS.items() if bits in RAW and name != "bf16"}
    | {f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)}
    | {f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)}
)

# Gives a special register's value from each thread's block number in the grid, and its own number in that block.
_Special = Callable[[Geometry, Array, Array], Array | int]


def _along(axis: int, name: str) -> dict[str, _Special]:
    """The special registers of the axis x, y or z."""
    return {
        f"%tid.{name}": lambda geometry, block, thread: coordinate(thread, geometry.block, axis),
        f"%ctaid.{name}": lambda geometry, block, thread: geometry.block_index(block, axis),
        f"%ntid.{name}": lambda geometry, block, thread: geometry.block[axis],
        f"%nctaid.{name}": lambda geometry, block, thread: geometry.grid[axis],
        f"%clusterid.{name}": lambda geometry, block, thread: (
            geometry.block_index(block, axis) // geometry.cluster[axis]
        ),
        f"%nclusterid.{name}": lambda geometry, block, thread: geometry.clusters[axis],
        f"%cluster_ctaid.{name}": lambda geometry, block, thread: coordinate(block, geometry.cluster, axis),
        f"%cluster_nctaid.{name}": lambda geometry, block, thread: geometry.cluster[axis],
    }


SPECIAL_REGISTERS: dict[str, _Special] = {
    **_along(0, "x"),
    **_along(1, "y"),
    **_along(2, "z"),
    "%cluster_ctarank": lambda geometry, block, thread: (
        block % geometry.cluster_blocks if geometry.cluster_blocks > 1 else 0
    ),
    "%cluster_nctarank": lambda geometry, block, thread: geometry.cluster_blocks,
    "%laneid": lambda geometry, block, thread: thread % WARP,
    "%warpid": lambda geometry, block, thread: thread // WARP,
    "%lanemask_eq": lambda geometry, block, thread: 1 << thread % WARP,
    "%lanemask_lt": lambda geometry, block, thread: (1 << thread % WARP) - 1,
    "%lanemask_le": lambda geometry, block, thread: (2 << thread % WARP) - 1,
    "%lanemask_ge": lambda geometry, block, thread: -1 << thread % WARP,
    "%lanemask_gt": lambda geometry, block, thread: -2 << thread % WARP,
    "%dynamic_smem_size": lambda geometry, block, thread: geometry.dynamic_shared_bytes,
    # Cooperative groups find the grid barrier here, and trap if there is none.
    "%envreg1": lambda geometry, block, thread: GRID_WORKSPACE >> 32 if geometry.cooperative else 0,
    "%envreg2": lambda geometry, block, thread: GRID_WORKSPACE % 2**32 if geometry.cooperative else 0,
    "WARP_SZ": lambda geometry, block, thread: WARP,
}
