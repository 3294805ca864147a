"""How each operand reaches the tensor cores, and whether copying it first is worth the time."""

from dataclasses import dataclass, replace

from gpukit.dtypes import F32
from gpukit.ops.contract.frontend.loop_nest import LoopNest
from gpukit.ops.contract.frontend.repacking import can_repack, repacked
from gpukit.ops.contract.heuristics.channel_padding import ChannelPadding
from gpukit.ops.contract.heuristics.config import ContractionTask
from gpukit.targets import BANK_BYTES, VECTOR_BYTES
from gpukit.tensor_maps import refusal
from gpukit.tiles.mma import WGMMA_M
from gpukit.tiles.tma import panel_map

# A copy pays once each element is used this many times, in a problem of so many terms that its launch does not matter.
_WORTH_COPYING = 512, 2**29
_WORTH_COPYING_IF_NARROW = 160, 2**26
_SHORT_DEPTH = 64  # up to which storing the results takes longer than any loading
_LEAST_PADDED_BYTES = 32  # of a pixel, for wgmma. A smaller one would be largely zeros


def is_narrow(nest: LoopNest, name: str) -> bool:
    """Whether the source is loaded in pieces that are too small for cp.async."""
    operand = nest.operands[name]
    widest = max((operand.widest(side[-1]) for side in nest.sides(name) if side), default=BANK_BYTES)
    return widest * operand.dtype.size < BANK_BYTES


def has_transposed_bytes(nest: LoopNest, name: str) -> bool:
    """Whether this source of an 8-bit product is not K-major. ldmatrix can transpose only 16-bit elements."""
    are_bytes = all(source.dtype.size == 1 for source in nest.sources)
    return are_bytes and bool(nest.depth) and nest.operands[name].distance(nest.depth[-1]) != 1


def uses(nest: LoopNest, name: str) -> int:
    """How many products each element of this source takes part in."""
    return nest.count(nest.columns if name == nest.left else nest.rows)


def repacking_pays(nest: LoopNest, name: str) -> bool:
    is_slowest = is_narrow(nest, name) or (has_transposed_bytes(nest, name) and nest.count(nest.depth) > _SHORT_DEPTH)
    reuse, terms = _WORTH_COPYING_IF_NARROW if is_slowest else _WORTH_COPYING
    return uses(nest, name) >= reuse and nest.products >= terms


def _padding_pays(nest: LoopNest) -> bool:
    """A filter reads each element many times."""
    return nest.products >= _WORTH_COPYING_IF_NARROW[1]


def has_vectors(nest: LoopNest, name: str, along_depth: bool) -> bool:
    """Whether cp.async can take 16 bytes at a time, along the depth or else along the source's other side."""
    operand = nest.operands[name]
    group = nest.sides(name)[along_depth]
    width = VECTOR_BYTES // operand.dtype.size
    if not group or operand.widest(group[-1]) < width:
        return False
    return len(group) == 1 or nest.extents[group[-1]] % width == 0


def slow_for_mma(task: ContractionTask) -> tuple[str, ...]:
    """The sources that `repack` copies: those with narrow loads, and 8-bit ones that are not K-major.

    If that pays for only one of the two, the other is left.
    """
    nest = task.nest

    def is_slow(name: str) -> bool:
        size = nest.operands[name].dtype.size
        return size < 8 and not (has_vectors(nest, name, True) or (size > 1 and has_vectors(nest, name, False)))

    candidates = [name for name in (nest.left, nest.right) if can_repack(nest, name) and not task.addresses]
    slow = tuple(name for name in candidates if is_slow(name) and has_vectors(repacked(nest, (name,)), name, True))
    return tuple(name for name in slow if repacking_pays(nest, name)) or slow


def repacked_for_mma(task: ContractionTask) -> LoopNest:
    """The nest that the mma variant runs with `repack`. It is the task's own if nothing can be gained."""
    padding = ChannelPadding.of(task)
    return padding.task.nest if padding else repacked(task.nest, slow_for_mma(task))


def repacking_pays_for_mma(task: ContractionTask) -> bool:
    nest = task.nest
    if ChannelPadding.of(task):
        return _padding_pays(nest)
    return any(repacking_pays(nest, name) for name in slow_for_mma(task))


def _suits_tma(nest: LoopNest, name: str) -> bool:
    if (matrix := nest.matrix(name)) is None:
        return False
    axes, layout = matrix
    if min(layout.strides) < 0 or layout.align < VECTOR_BYTES or refusal(panel_map(name, layout, 1)):
        return False
    if name == "y":  # an H100 clips a store only at whole vectors, and would overwrite what follows a ragged row
        return axes[-1:] == nest.columns and layout.shape[-1] * layout.dtype.size % VECTOR_BYTES == 0
    return layout.dtype.size == 2 or axes[-1] in nest.depth  # wgmma transposes only 16-bit elements


@dataclass(frozen=True)
class WgmmaPaths:
    """Sources come by TMA, after repacking if need be. The left one may instead be gathered by cp.async."""

    gathers_left: bool
    repacked: tuple[str, ...]
    nest: LoopNest  # after repacking, and as matrices
    padding: ChannelPadding | None = None  # which copies both sources, in place of repacking

    @classmethod
    def of(cls, task: ContractionTask) -> "WgmmaPaths":
        nest = task.nest
        padding = ChannelPadding.of(task, VECTOR_BYTES)
        if padding and padding.channels * nest.sources[0].dtype.size >= _LEAST_PADDED_BYTES:
            return replace(cls.of(padding.task), padding=padding)
        has_short_rows = len(nest.rows) > 1 and nest.extents[nest.rows[-1]] < WGMMA_M
        left_suits_tma = _suits_tma(nest.as_matrices(), nest.left) and not has_short_rows
        is_tf32 = nest.sources[0].dtype is F32  # which only the TMA rounds
        gathers_left = not (left_suits_tma or is_tf32) and has_vectors(nest, nest.left, along_depth=True)
        by_tma = (nest.right,) if gathers_left else (nest.left, nest.right)
        unsuited = (name for name in by_tma if not _suits_tma(nest.as_matrices(gathers_left), name))
        names = tuple(name for name in unsuited if can_repack(nest, name) and not task.addresses)
        return cls(gathers_left, names, repacked(nest, names).as_matrices(gathers_left))

    @property
    def by_tma(self) -> tuple[str, ...]:
        sources = (self.nest.right,) if self.gathers_left else (self.nest.left, self.nest.right)
        return (*sources, "y") if _suits_tma(self.nest, "y") else sources

    def copies_pay(self, nest: LoopNest) -> bool:
        if self.padding:
            return _padding_pays(nest)
        return all(repacking_pays(nest, name) for name in self.repacked)

    @property
    def obstacle(self) -> str | None:
        for name in self.by_tma:
            if _suits_tma(self.nest, name):
                continue
            if can_repack(self.nest, name):
                return f"{name} to have aligned rows, and at most 5 axes"
            if self.nest.operands[name].dtype is F32:
                return "no gathered index, in tf32"
            if name == self.nest.left:
                return f"{name} to have aligned runs of {VECTOR_BYTES} bytes along the depth, if it is gathered"
            return f"no gathered index in {name}"
        return None
