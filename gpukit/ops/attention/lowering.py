"""Turns a task and its Config into what a kernel is given: its spec, and its arguments."""

from dataclasses import dataclass, replace

from gpukit.dtypes import F32, F64, UNSIGNED
from gpukit.ops.attention.config import AttentionConfig, AttentionTask
from gpukit.ops.attention.kernels.masking import KEYS_PER_LANE
from gpukit.ops.attention.kernels.spec import AttentionSpec, MaskSpec, Split
from gpukit.ops.attention.kernels.work import START_STEPS
from gpukit.plan import Argument
from gpukit.sizes import ceil_div, larger, smaller
from gpukit.tiles.indexing import Divisor

_AXES = ("batch", "head", "row", "column")
_OTHER_AXES = {"page_table": ("batch", "column")}
_FUSED = ("fused", "decode", "wgmma")
LINE_LIMIT = 2**30  # places in Stream-K's line are 32-bit


def spec_of(task: AttentionTask, config: AttentionConfig) -> AttentionSpec:
    packs_heads = (config.packs_heads or config.variant == "decode") and task.group > 1
    scores = task.scores
    if scores.bias is F64 and config.variant in _FUSED:  # it is converted first
        scores = replace(scores, bias=F32)
    return AttentionSpec(
        task.target,
        task.dtype,
        task.dim,
        task.v_dim,
        task.limits,
        task.sequences,
        scores,
        mask_spec(task, packs_heads),
        config.tiles,
        lse="lse" in task.layouts,
        on_wgmma=config.variant == "wgmma",
        packs_heads=packs_heads,
        split=Split.STREAM_K if config.stream_k else Split.EVEN if config.splits > 1 else Split.NONE,
    )


def mask_spec(task: AttentionTask, packs_heads: bool = False) -> MaskSpec | None:
    mask = task.layouts.get("mask")
    if mask is None:
        return None
    _, head_stride, row_stride, column_stride = mask.strides
    per_query = (row_stride != 0 and task.seq > 1) or (packs_heads and head_stride != 0)
    width = min(mask.vector_width(), KEYS_PER_LANE) if per_query else 1
    return MaskSpec(UNSIGNED[mask.dtype.size], width, column_stride == 1, per_query)


def divisors(**values: int) -> dict[str, int]:
    return {key: part for name, value in values.items() for key, part in Divisor.arguments(name, value).items()}


def operand_arguments(task: AttentionTask) -> dict[str, Argument]:
    """The arguments that do not depend on the tiles. A kernel takes those that it has parameters for."""
    arguments: dict[str, Argument] = {
        f"{name}_{axis}_stride": stride
        for name, layout in task.layouts.items()
        for axis, stride in zip(_OTHER_AXES.get(name, _AXES), layout.strides, strict=False)
    }
    arguments |= {"batch": task.batch, "seq": task.seq, "seq_kv": task.seq_kv, "window": task.window}
    arguments |= {"scale": task.scale, **divisors(group=task.group)}
    if task.softcap is not None:
        arguments |= {"softcap": task.softcap, "scale_over_softcap": task.scale / task.softcap}
    if "sinks" in task.layouts:
        arguments["sinks_stride"] = task.layouts["sinks"].strides[0]
    if task.is_paged:
        pages, _, page_size, _ = task.layouts["k"].shape
        arguments |= {"pages": pages, **divisors(page_size=page_size)}
    return arguments


def head_tiles(task: AttentionTask, rows: int, tile_rows: int) -> int:
    """Of one head, over all the sequences. If they are packed, some numbers have no tile: see `find_packed_tile`."""
    return task.batch + rows // tile_rows if task.is_packed else task.batch * ceil_div(rows, tile_rows)


@dataclass(frozen=True)
class Numbering:
    """How many tiles of queries there are, and how `QueryTile` finds one from its number."""

    task: AttentionTask
    spec: AttentionSpec

    @property
    def heads(self) -> int:
        """That have tiles of their own."""
        return self.task.kv_heads if self.spec.packs_heads else self.task.heads

    @property
    def rows(self) -> int:
        """The most that one of those heads can have in a sequence."""
        return self.task.seq * (self.task.group if self.spec.packs_heads else 1)

    @property
    def sequence_tiles(self) -> int:
        return ceil_div(self.rows, self.spec.tiles.queries)

    @property
    def head_tiles(self) -> int:
        return head_tiles(self.task, self.rows, self.spec.tiles.queries)

    @property
    def slot_rows(self) -> int:
        return smaller(self.rows, self.spec.tiles.queries)

    @property
    def longest_line(self) -> int:
        """Stream-K's steps, if every tile had all the keys. Bad offsets on the GPU can make it so."""
        return self.heads * self.head_tiles * (ceil_div(self.task.seq_kv, self.spec.tiles.keys) + 1 + START_STEPS)

    def arguments(self) -> dict[str, int]:
        by_head = self.spec.numbers_by_head
        all_heads = self.heads if by_head else self.task.batch * self.heads
        tiles = self.head_tiles if by_head else self.sequence_tiles
        section = self._heads_per_section(all_heads) if self.spec.longest_first else 1
        return {
            "all_heads": all_heads,
            "all_tiles": ceil_div(all_heads, section) * section * tiles,
            "head_tiles": self.head_tiles,
            **divisors(heads=self.heads, tiles=tiles, sequence_tiles=self.sequence_tiles, section=section),
        }

    def _heads_per_section(self, all_heads: int) -> int:
        """Causal tiles run longest first, within sections of heads whose K and V stay in L2."""
        task = self.task
        head_bytes = larger(task.seq_kv * ((task.dim + task.v_dim) * task.dtype.size), 1)
        most = larger(task.target.gpu.l2_bytes // 2 // head_bytes, 1) * (1 if self.spec.packs_heads else task.group)
        return ceil_div(all_heads, ceil_div(all_heads, most))
