"""Cuts the warps of a block into groups of lanes that have always synchronised together.

The lanes of a group can share one vector clock. Most kernels have one group for each warp, and one that elects a lane
has two. Every block is cut alike.
"""

import math

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.threads import LANES, Geometry, lane_bits
from gpukit.targets import WARP


class LaneGroups:
    """Group `w` always has the first lane of warp `w`. Those that split off are numbered after the warps."""

    def __init__(self, geometry: Geometry) -> None:
        self.block_warps = geometry.warps
        self.count = geometry.warps
        self.warps = np.arange(geometry.warps)  # of each group
        self.lanes = lane_bits(np.arange(geometry.padded_threads) < math.prod(geometry.block))  # a mask for each
        self.of_thread = self.warps.repeat(WARP)  # for each thread of a block

    def hits(self, bits: Array) -> Array:
        """[block, group]: the lanes that each has of `bits`, which holds a lane mask for each warp of a batch."""
        hits: Array = bits.reshape(-1, self.block_warps)[:, self.warps] & self.lanes
        return hits

    def split(self, bits: Array, limit: int) -> Array | None:
        """Split the groups that `bits` has only a part of, as long as there are at most `limit` groups.

        Returns the old number of every group, or None if nothing has changed.
        """
        parents = np.arange(self.count)
        before = self.count
        while self.count < limit:
            hits = self.hits(bits)
            is_part = (hits != 0) & (hits != self.lanes)
            cut = np.flatnonzero(is_part.any(axis=0))[: limit - self.count]
            if not len(cut):
                break
            lanes = self.lanes[cut]
            part = hits[is_part[:, cut].argmax(axis=0), cut]
            leaving = np.where(part & -lanes & lanes, lanes & ~part, part)  # the side without the first lane
            self.lanes = np.append(self.lanes, leaving)
            self.lanes[cut] &= ~leaving
            self.warps = np.append(self.warps, self.warps[cut])
            parents = np.append(parents, parents[cut])
            self.count = len(parents)
        if self.count == before:
            return None
        groups, lanes = np.nonzero(self.lanes[:, None] >> LANES & 1)
        self.of_thread[self.warps[groups] * WARP + lanes] = groups
        return parents

    def max_by_warp(self, values: Array, axis: int) -> Array:
        """Reduces an axis with an entry for each group to one with an entry for each warp."""
        if self.count == self.block_warps:
            return values
        order = np.argsort(self.warps, kind="stable")
        starts = np.searchsorted(self.warps[order], np.arange(self.block_warps))
        return np.maximum.reduceat(values.take(order, axis), starts, axis)
