"""What is fixed in the PTX of an attention kernel."""

from dataclasses import dataclass
from enum import Enum

from gpukit.dtypes import DType
from gpukit.ptx.tensor_cores import mma_k
from gpukit.sizes import round_up
from gpukit.targets import VECTOR_BYTES, Target
from gpukit.tiles.smem import PANEL_BYTES, panel_columns


@dataclass(frozen=True)
class Tiles:
    """A block's share of the scores: all of its warps' queries, by the keys of one step."""

    warps: int  # that compute
    warp_rows: int  # queries of each
    keys: int
    stages: int = 2

    @property
    def queries(self) -> int:
        return self.warps * self.warp_rows


@dataclass(frozen=True)
class Limits:
    """Which of the rules that hide keys by their position apply."""

    causal: bool = False
    top_left: bool = False
    window: bool = False


@dataclass(frozen=True)
class SequenceSpec:
    """The type of each input that says where a sequence lies, or None where there is no such input."""

    kv_len: DType | None = None
    cu_seqlens_q: DType | None = None
    cu_seqlens_kv: DType | None = None
    page_table: DType | None = None


@dataclass(frozen=True)
class ScoreSpec:
    """What changes the scores. Each array has its type, or None."""

    positive_scale: bool  # which keeps the order of the scores, and so can wait until the exponential
    softcap: bool = False
    bias: DType | None = None
    alibi: DType | None = None
    sinks: DType | None = None


@dataclass(frozen=True)
class MaskSpec:
    """How the user's mask is read."""

    dtype: DType
    width: int  # elements per access
    contiguous: bool
    per_query: bool  # if not, it is a padding mask: one row for all of a sequence's queries


class Split(Enum):
    """How a tile's keys are shared among blocks."""

    NONE = "none"
    EVEN = "into a fixed number of parts"
    STREAM_K = "by length, so that every block has the same work"


@dataclass(frozen=True)
class TaskSpec:
    """What follows from the task alone, in the forward and the backward pass."""

    target: Target
    dtype: DType
    dim: int  # of Q and K
    v_dim: int  # of V and O
    limits: Limits
    sequences: SequenceSpec
    scores: ScoreSpec
    mask: MaskSpec | None

    @property
    def width(self) -> int:
        """Elements in one access to Q, K, V or O."""
        return VECTOR_BYTES // self.dtype.size

    @property
    def has_padding_mask(self) -> bool:
        """Whether the mask is the same for all the queries of a tile."""
        return self.mask is not None and not self.mask.per_query

    @property
    def dims_text(self) -> str:
        return f"head dim {self.dim}" if self.dim == self.v_dim else f"head dims {self.dim} and {self.v_dim}"


@dataclass(frozen=True)
class AttentionSpec(TaskSpec):
    tiles: Tiles
    lse: bool
    on_wgmma: bool = False  # whose steps go backwards from the last key
    packs_heads: bool = False  # the query heads of a key head then share tiles, as in FlashAttention-3's PackGQA
    split: Split = Split.NONE

    def padded(self, dim: int) -> int:
        """A head dim in shared memory, where zeros fill it up to a whole instruction, or for wgmma a whole panel."""
        return round_up(dim, panel_columns(self.dtype) if self.on_wgmma else mma_k(self.dtype))

    def panel_bytes(self, operand: str) -> int:
        """For V, panels of half the width save products at head dims such as 80 and 96."""
        needs_half = 0 < self.v_dim * self.dtype.size % PANEL_BYTES <= PANEL_BYTES // 2
        return PANEL_BYTES // 2 if operand == "v" and needs_half and "v" in self.by_tma else PANEL_BYTES

    @property
    def v_columns(self) -> int:
        """Of V in shared memory, and of O in registers."""
        if self.on_wgmma:
            return round_up(self.v_dim, panel_columns(self.dtype, self.panel_bytes("v")))
        return self.padded(self.v_dim)

    @property
    def shared_bytes(self) -> int:
        """For Q, and every stage of K, V and the bias."""
        tiles = self.tiles
        key_rows = tiles.stages * tiles.keys
        elements = (tiles.queries + key_rows) * self.padded(self.dim) + key_rows * self.v_columns
        bias_bytes = self.scores.bias.size * self.bias_stages * tiles.queries * tiles.keys if self.scores.bias else 0
        return elements * self.dtype.size + bias_bytes

    @property
    def bias_stages(self) -> int:
        return 1 if self.on_wgmma else self.tiles.stages

    @property
    def key_alignment(self) -> int:
        """Every step starts at a multiple of this, so that the mask and the bias can be read in vectors."""
        bias_width = VECTOR_BYTES // self.scores.bias.size if self.scores.bias else 1
        return max(bias_width, self.mask.width if self.mask and self.mask.per_query else 1)

    @property
    def by_tma(self) -> set[str]:
        """For wgmma, the operands whose tiles are boxes of a tensor. A box of O must not reach into other rows."""
        is_box = {
            "q": not self.packs_heads,
            **dict.fromkeys("kv", self.sequences.page_table is None),
            "o": not (self.packs_heads or self.sequences.cu_seqlens_q or self.split is Split.EVEN),
        }
        return set(filter(is_box.__getitem__, is_box))

    @property
    def has_busy_producer(self) -> bool:
        """Whether the loads need more than a few coordinates: an address for each row, or Stream-K's search."""
        return self.packs_heads or self.sequences.page_table is not None or self.split is Split.STREAM_K

    @property
    def has_more_to_hold(self) -> bool:
        """Whether a thread needs many registers besides those of its tiles."""
        return self.has_busy_producer or bool(self.mask or self.scores.bias or self.scores.alibi)

    @property
    def longest_first(self) -> bool:
        """Whether the tiles differ in length, and are ordered so that the long ones start early."""
        return self.limits.causal and self.split is Split.NONE

    @property
    def numbers_by_head(self) -> bool:
        """Whether a head's tiles are numbered through all the sequences, before the next head's."""
        return self.sequences.cu_seqlens_q is not None or self.split is Split.STREAM_K

    @property
    def doc(self) -> str:
        tiles = f"{self.tiles.queries} x {self.tiles.keys}"
        return f"o = softmax(scale * q k^T) v for {self.dims_text}, in tiles of {tiles}."
