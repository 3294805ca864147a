"""Shares a row among threads: part of a warp for a narrow one, a block or a cluster for a wide one."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from gpukit.dtypes import F64
from gpukit.layouts import Layout, Layouts, merge_axes, shared_axes, vector_widths
from gpukit.ops.problem import Config, require
from gpukit.ops.softmax.row import Share
from gpukit.plan import AddressOf
from gpukit.ptx.pointers import CACHE_HINTS
from gpukit.sizes import ceil_div, next_power_of_two, smaller
from gpukit.targets import BANK_BYTES, MAX_BLOCK_THREADS, VECTOR_BYTES, WARP, Feature, Target
from gpukit.tiles.indexing import index_bits

_LINE_BYTES = 128  # a team should cover at least this at once
_RAGGED_VECTORS = 16  # a shorter ragged row would be mostly its two ends
_MOST_ROWS = 8
SMALL_BLOCK = 128  # threads, where small teams share a block
LARGEST_FLAT_TEAM = 16  # a block then has a multiple of 8 rows, which are whole vectors together
_SPLIT_THREADS = 256
# If it spares each block so much reading, the second launch of a split row costs less than it saves.
_SPLIT_FROM_BYTES = 80 * 1024
_FAST_CLUSTERS = (90, 100)  # the targets on which the cluster variant is a default
_CLUSTER_FROM = 512  # threads; a larger block would have an SM to itself
_LARGEST_CLUSTER = 8  # that every GPU can schedule
_RESERVED_SHARED_BYTES = 1024  # for the exchange between warps
_STASH_SLACK_BYTES = 12 * 1024  # that exchange, the driver's part, and a last vector for every thread


@dataclass(frozen=True)
class SoftmaxTask:
    layouts: Layouts  # of x, y, any mask, and any `lse`, which has one element for each row
    target: Target
    scale: float = 1.0
    causal: str | None = None  # its alignment
    addresses: Mapping[str, AddressOf] = field(default_factory=dict)  # of operands in buffers of other names
    gain: float = 1.0  # multiplies the result


@dataclass(frozen=True)
class SoftmaxConfig(Config):
    share: Share
    index_bits: int = 32
    cache_hint: str = "none"


def _in_step(layout: Layout, x: Layout, width: int) -> bool:
    """Whether the operand's rows are contiguous, and meet vector boundaries at the same columns as x's."""
    steps = zip(layout.shape[:-1], layout.strides, x.strides, strict=False)
    return (
        layout.strides[-1] == 1
        and layout.align % (width * layout.dtype.size) == 0
        and all(extent == 1 or (own - wanted) % width == 0 for extent, own, wanted in steps)
    )


def _has_vectors(layout: Layout, x: Layout, share: Share) -> bool:
    """Whether the operand can be accessed in the share's vectors. A wider type than x's takes several for each."""
    width = min(share.width, vector_widths(layout.dtype.size)[0])
    return _in_step(layout, x, width) if share.ragged else layout.allows_vectors(width)


def can_access(x: Layout, y: Layout, share: Share) -> bool:
    """Whether x and y can be accessed in the share's vectors."""
    if share.realigned:
        return all(each.strides[-1] == 1 and share.width * each.dtype.size == VECTOR_BYTES for each in (x, y))
    return _has_vectors(x, x, share) and _has_vectors(y, x, share)


def has_mask_vectors(mask: Layout, x: Layout, y: Layout, share: Share) -> bool:
    """Realigned vectors start where y's do."""
    if share.realigned:
        return y.align == VECTOR_BYTES and _has_vectors(mask, y, share)
    return _has_vectors(mask, x, share)


def is_one_run(layouts: Layouts) -> bool:
    """Whether y is dense, and x's rows follow each other with at most a small gap."""
    *outer, row = shared_axes(layouts["x"], layouts["y"])
    axes = merge_axes(outer)
    if len(axes) > 1 or (row.extent > 1 and row.strides != (1, 1)):
        return False
    x_pitch, y_pitch = axes[0].strides if axes else (row.extent, row.extent)
    widest_gap = smaller(row.extent, VECTOR_BYTES // layouts["x"].dtype.size - 1)
    return y_pitch == row.extent and 0 <= x_pitch - row.extent <= widest_gap


def is_dense(layout: Layout) -> bool:
    return all(axis.strides == (1,) for axis in merge_axes(shared_axes(layout)))


def is_aligned_run(layouts: Layouts) -> bool:
    """Whether x and y have no gaps, and start at 16-byte boundaries."""
    return all(is_dense(layouts[name]) and layouts[name].align == VECTOR_BYTES for name in "xy")


def _access(x: Layout, y: Layout) -> Share:
    """The widest vectors. Rows that start anywhere still get them, with their two ends done apart."""
    widths = vector_widths(max(x.dtype.size, y.dtype.size))  # two stores for a vector would each fill half a sector
    choices = [Share(width, ragged) for width in widths for ragged in (False, True)]
    if x.dtype.size < BANK_BYTES:  # wider elements fill the bus one at a time
        choices.insert(-2, Share(widths[0], ragged=True, realigned=True))
    return next(
        share
        for share in choices
        if not share.ragged or x.shape[-1] >= _RAGGED_VECTORS * share.width
        if can_access(x, y, share)
    )


class _ShareChooser:
    """Gives the best share of a row for each variant, or None where the row is too wide for it."""

    def __init__(self, task: SoftmaxTask, may_be_flat: bool = False) -> None:
        layouts = task.layouts
        self.x = layouts["x"]
        self.target = task.target
        self.rows = self.x.count // max(self.x.shape[-1], 1)
        self.access = _access(layouts["x"], layouts["y"])
        widest = VECTOR_BYTES // max(self.x.dtype.size, layouts["y"].dtype.size)
        is_short = self.x.shape[-1] < _RAGGED_VECTORS * widest
        if may_be_flat and self.access.width < widest and is_short and is_one_run(layouts):
            self.access = Share(min(widest, self.x.vector_width(), layouts["y"].vector_width()), flat=True)
        width = self.access.width
        ragged = self.access.ragged
        masked = "mask" in layouts
        self.vectors = max(self.x.shape[-1] // width, 1)
        self.vector_bytes = width * self.x.dtype.size
        # What fits in 64 registers, so that a block of 1024 threads does not spill.
        elements = 16 if self.x.dtype is F64 or width == 1 else 24 if ragged and masked else 32
        self.held = max(1, elements // width)
        # A causal row loads only half of what it holds, so it needs more warps to keep as much in flight.
        self.can_hold_twice = elements == 32 and not (masked or task.causal or self.access.realigned)
        self.least_team = self.access.most_in_ends
        if self.access.flat:  # with fewer, too many of a warp's rows would start in the same bank
            fewest = math.gcd(self.vectors, 4 * LARGEST_FLAT_TEAM) // 4
        else:
            fewest = min(next_power_of_two(self.vectors), _LINE_BYTES // self.vector_bytes, WARP)
        self.team = max(fewest, self.least_team, self._team_holding(self.held))

    def _team_holding(self, vectors: int) -> int:
        return next_power_of_two(ceil_div(self.vectors, vectors))

    def among(self, team: int, rows: int = 1, blocks: int = 1) -> Share:
        return replace(self.access, team=team, vectors=ceil_div(self.vectors, team), rows=rows, blocks=blocks)

    def on_chip(self) -> Share | None:
        if self.team > MAX_BLOCK_THREADS:
            return None
        share = self.among(self.team // 2 if self.can_hold_twice and self.team > 2 * WARP else self.team)
        if share.team <= WARP:
            share = replace(share, rows=min(self.held // share.vectors, _MOST_ROWS))
        while not self._fills_chip(share):
            if share.rows > 1:
                share = replace(share, rows=share.rows // 2)
            elif share.vectors > 1 and share.team < (LARGEST_FLAT_TEAM if share.flat else _CLUSTER_FROM):
                share = self.among(2 * share.team)
            else:
                break
        return share

    def _fills_chip(self, share: Share) -> bool:
        rows_per_block = max(SMALL_BLOCK // share.team, 1) * share.rows
        return not self.target.wants_more_blocks(self.rows // rows_per_block * share.blocks, self.x.count)

    def cluster(self) -> Share:
        """Two blocks or more share an SM, so that one loads while another stores.

        If their registers cannot hold the row, their shared memory does, as far as it can.
        """
        team = max(self._team_holding(2 * self.held if self.can_hold_twice else self.held), 4 * WARP)
        blocks = max(team // (256 if self.can_hold_twice else 512), 2)
        if blocks > _LARGEST_CLUSTER:
            room = self.target.sm_shared_bytes // 2 - _STASH_SLACK_BYTES
            return self._in_two_passes(512, _LARGEST_CLUSTER, room)
        share = self.among(team, blocks=blocks)
        while share.blocks < _LARGEST_CLUSTER and share.vectors > 1 and not self._fills_chip(share):
            share = self.among(2 * share.team, blocks=2 * share.blocks)
        return share

    def _in_two_passes(self, threads: int, blocks: int, stash_bytes: int) -> Share:
        team = threads * blocks
        stashed = min(ceil_div(self.vectors, team), stash_bytes // (threads * self.vector_bytes))
        at_once = self.held if self.x.dtype.size == 2 else max(1, self.held // 2)
        return replace(self.access, team=team, vectors=at_once, blocks=blocks, stashed=stashed)

    @property
    def stashes_per_sm(self) -> int:
        """How many whole rows fit an SM's shared memory, each with its slack."""
        return self.target.sm_shared_bytes // (self.vectors * self.vector_bytes + _STASH_SLACK_BYTES)

    def online(self) -> Share:
        """The smaller the blocks, the more rows an SM has in different phases."""
        most = {0: MAX_BLOCK_THREADS, 1: MAX_BLOCK_THREADS, 2: 512}.get(self.stashes_per_sm, 256)
        team = max(WARP, min(self._team_holding(self.held), most))
        return self._in_two_passes(team, 1, self.target.block_shared_bytes - _RESERVED_SHARED_BYTES)

    def split(self) -> Share:
        """Into as many parts as give each SM four blocks, if each then has a whole step of its loop."""
        share = self._in_two_passes(_SPLIT_THREADS, 1, stash_bytes=0)
        wanted = ceil_div(4 * self.target.gpu.sms, max(self.rows, 1))
        steps = ceil_div(self.vectors, share.team * share.vectors)
        return replace(share, splits=next_power_of_two(max(min(wanted, steps), 2)))


def preferred_variants(task: SoftmaxTask) -> list[str]:
    row = _ShareChooser(task)
    has_cluster = task.target.sm in _FAST_CLUSTERS and row.team > _CLUSTER_FROM
    blocks = _LARGEST_CLUSTER if has_cluster else 1
    sms = task.target.gpu.sms
    block_bytes = row.vectors * row.vector_bytes // blocks
    unsplit = "cluster" if has_cluster else "on-chip" if row.on_chip() else "online"
    passes = 2 if unsplit == "online" else 1
    # A split moves half as many bytes again, so it gains nothing once a third of the SMs have work.
    if passes * block_bytes * (sms - 3 * row.rows * blocks) > _SPLIT_FROM_BYTES * sms:
        return ["split"]
    # Registers would be held for the hidden columns too, which a loop skips.
    if task.causal and row.team >= _CLUSTER_FROM and row.stashes_per_sm > 2 and row.rows >= 2 * sms:
        return ["online"]
    return [unsplit]


def cluster_obstacle(task: SoftmaxTask) -> str | None:
    if task.target.has(Feature.CLUSTER):
        return None
    return f"{Feature.CLUSTER.targets}, and the target is {task.target.name}"


def _config(task: SoftmaxTask, variant: str, share: Share) -> SoftmaxConfig:
    x = task.layouts["x"]
    cols = x.shape[-1]
    return SoftmaxConfig(variant, share, index_bits(max(x.count // max(cols, 1), cols)))


def configure_naive(task: SoftmaxTask) -> SoftmaxConfig:
    return _config(task, "naive", Share())


def configure_on_chip(task: SoftmaxTask) -> SoftmaxConfig:
    row = _ShareChooser(task, may_be_flat=True)
    share = row.on_chip()
    most = MAX_BLOCK_THREADS * row.held * row.access.width
    require(share is not None, f"rows of at most {most} columns; use the online variant")
    assert share
    return _config(task, "on-chip", share)


def configure_cluster(task: SoftmaxTask) -> SoftmaxConfig:
    return _config(task, "cluster", _ShareChooser(task).cluster())


def configure_split(task: SoftmaxTask) -> SoftmaxConfig:
    return _config(task, "split", _ShareChooser(task).split())


def configure_online(task: SoftmaxTask) -> SoftmaxConfig:
    return _config(task, "online", _ShareChooser(task).online())


def softmax_candidates(task: SoftmaxTask, default: SoftmaxConfig) -> Iterator[SoftmaxConfig]:
    """The default with each cache hint, and other sizes of team in each variant."""
    yield from (replace(default, cache_hint=hint) for hint in CACHE_HINTS)
    row = _ShareChooser(task)
    online = configure_online(task)
    split = configure_split(task)
    if row.vectors >= 4 * _SPLIT_THREADS and row.rows < task.target.gpu.sms:
        for splits in (split.share.splits // 2, split.share.splits, split.share.splits * 2):
            yield replace(split, share=replace(split.share, splits=splits))

    def fits(share: Share) -> bool:
        return 16 <= share.vectors * share.rows * share.width <= 64

    for team in (1 << power for power in range(11) if 1 << power >= row.least_team):
        for rows in (1, 2, 4, 8) if team <= WARP else (1,):
            if fits(share := row.among(team, rows)) and team < 2 * row.vectors:
                yield replace(online, variant="on-chip", share=share)
        for blocks in (2, 4, 8) if task.target.has(Feature.CLUSTER) and team >= 128 else ():
            if fits(share := row.among(team * blocks, blocks=blocks)):
                yield replace(online, variant="cluster", share=share)
        if team >= 256 and (own := ceil_div(row.vectors, team)) >= 4:
            room = online.share.stashed * online.share.team // team
            for stashed in (room, room // 2):
                yield replace(online, share=replace(online.share, team=team, stashed=max(1, min(own, stashed))))
