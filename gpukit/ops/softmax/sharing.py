"""Shares a row among threads: part of a warp for a narrow one, a block or a cluster for a wide one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpukit.dtypes import F64
from gpukit.layouts import Layout, Layouts, vector_widths
from gpukit.ops.problem import Config, require
from gpukit.ops.softmax.row import Share
from gpukit.sizes import ceil_div, next_power_of_two
from gpukit.targets import MAX_BLOCK_THREADS, WARP, Target
from gpukit.tiles.indexing import index_bits

VARIANTS = ("naive", "on-chip", "cluster", "online")

_LINE_BYTES = 128  # a team should cover at least this at once
_RAGGED_VECTORS = 16  # a shorter ragged row would be mostly its two ends
_MOST_ROWS = 8
_CLUSTER_FROM = 512  # threads; a larger block would have an SM to itself
_LARGEST_CLUSTER = 8  # that every GPU can schedule
_RESERVED_SHARED_BYTES = 1024  # for the exchange between warps
_STASH_SLACK_BYTES = 12 * 1024  # that exchange, the driver's part, and a last vector for every thread


@dataclass(frozen=True)
class SoftmaxConfig(Config):
    share: Share
    index_bits: int = 32


def _in_step(layout: Layout, x: Layout, width: int) -> bool:
    """Whether the operand's rows are contiguous, and meet vector boundaries at the same columns as x's."""
    steps = zip(layout.shape[:-1], layout.strides, x.strides, strict=False)
    return (
        layout.strides[-1] == 1
        and layout.align % (width * layout.dtype.size) == 0
        and all(extent == 1 or (own - wanted) % width == 0 for extent, own, wanted in steps)
    )


def has_vectors(layout: Layout, x: Layout, share: Share) -> bool:
    """A type wider than x's takes several accesses for each of x's."""
    width = min(share.width, vector_widths(layout.dtype.size)[0])
    return _in_step(layout, x, width) if share.ragged else layout.allows_vectors(width)


def _access(x: Layout, y: Layout) -> Share:
    """The widest vectors. Rows that start anywhere still get them, with their two ends done apart."""
    widths = vector_widths(max(x.dtype.size, y.dtype.size))  # two stores for a vector would each fill half a sector
    choices = [Share(width, ragged) for width in widths for ragged in (False, True)]
    return next(
        share
        for share in choices
        if not share.ragged or x.shape[-1] >= _RAGGED_VECTORS * share.width
        if has_vectors(x, x, share) and has_vectors(y, x, share)
    )


class _Row:
    """A row's size, and the best share of it for each variant: None if it is too wide."""

    def __init__(self, layouts: Layouts, target: Target) -> None:
        self.x, self.target, self.access = layouts["x"], target, _access(layouts["x"], layouts["y"])
        width, ragged, masked = self.access.width, self.access.ragged, "mask" in layouts
        self.vectors, self.vector_bytes = max(self.x.shape[-1] // width, 1), width * self.x.dtype.size
        # What fits in 64 registers, so that a block of 1024 threads does not spill.
        elements = 16 if self.x.dtype is F64 or width == 1 else 24 if ragged and masked else 32
        self.held = max(1, elements // width)
        self.can_hold_twice = elements == 32 and not masked
        self.least_team = 2 * width * ragged  # a thread for each element of the two ends
        whole_line = min(next_power_of_two(self.vectors), _LINE_BYTES // self.vector_bytes, WARP)
        self.team = max(whole_line, self.least_team, self._team_holding(self.held))

    def _team_holding(self, vectors: int) -> int:
        return next_power_of_two(ceil_div(self.vectors, vectors))

    def among(self, team: int, rows: int = 1, blocks: int = 1) -> Share:
        return replace(self.access, team=team, vectors=ceil_div(self.vectors, team), rows=rows, blocks=blocks)

    def on_chip(self) -> Share | None:
        if self.team > MAX_BLOCK_THREADS:
            return None
        share = self.among(self.team // 2 if self.can_hold_twice and self.team > 2 * WARP else self.team)
        return replace(share, rows=min(self.held // share.vectors, _MOST_ROWS)) if share.team <= WARP else share

    def cluster(self) -> Share | None:
        """Over blocks of which an SM holds two or more, so that one loads while another stores, if that is enough."""
        team = max(self._team_holding(2 * self.held if self.can_hold_twice else self.held), 4 * WARP)
        for threads in (256, 512) if self.can_hold_twice else (512, 1024):
            if (blocks := max(team // threads, 2)) <= _LARGEST_CLUSTER:
                return self.among(team, blocks=blocks)
        return None

    def online(self) -> Share:
        two_fit = self.vectors * self.vector_bytes <= self.target.sm_shared_bytes // 2 - _STASH_SLACK_BYTES
        team = max(WARP, min(self._team_holding(self.held), 512 if two_fit else MAX_BLOCK_THREADS))
        room = (self.target.block_shared_bytes - _RESERVED_SHARED_BYTES) // (team * self.vector_bytes)
        at_once = self.held if self.x.dtype.size == 2 else max(1, self.held // 2)
        return replace(self.access, team=team, vectors=at_once, stashed=min(ceil_div(self.vectors, team), room))


def configure_softmax(layouts: Layouts, target: Target, variant: str | None) -> SoftmaxConfig:
    x, row = layouts["x"], _Row(layouts, target)
    shares = {"naive": Share(), "on-chip": row.on_chip(), "cluster": row.cluster(), "online": row.online()}
    if variant is None:
        wanted = ["cluster"] * (target.sm in (90, 100) and row.team > _CLUSTER_FROM) + ["on-chip", "online"]
        variant = next(name for name in wanted if shares[name])
    if variant == "cluster":
        target.require(90, "the cluster variant")
    most = MAX_BLOCK_THREADS * row.held * row.access.width * (_LARGEST_CLUSTER if variant == "cluster" else 1)
    require(shares[variant] is not None, f"rows of at most {most} columns; use the online variant")
    bits = index_bits(max(x.count // max(x.shape[-1], 1), x.shape[-1]))
    return SoftmaxConfig(variant, shares[variant] or Share(), bits)


def softmax_candidates(layouts: Layouts, target: Target) -> Iterator[SoftmaxConfig]:
    """Other sizes of team, in each variant."""
    row, online = _Row(layouts, target), configure_softmax(layouts, target, "online")

    def fits(share: Share) -> bool:
        return 16 <= share.vectors * share.rows * share.width <= 64

    for team in (1 << power for power in range(11) if 1 << power >= row.least_team):
        for rows in (1, 2, 4, 8) if team <= WARP else (1,):
            if fits(share := row.among(team, rows)) and team < 2 * row.vectors:
                yield replace(online, variant="on-chip", share=share)
        for blocks in (2, 4, 8) if target.sm >= 90 and team >= 128 else ():
            if fits(share := row.among(team * blocks, blocks=blocks)):
                yield replace(online, variant="cluster", share=share)
        if team >= 256 and (own := ceil_div(row.vectors, team)) >= 4:
            room = online.share.stashed * online.share.team // team
            for stashed in (room, room // 2):
                yield replace(online, share=replace(online.share, team=team, stashed=max(1, min(own, stashed))))
