"""What attention's planners are given: the task, and the Config that the heuristics or the tuner chose."""

from dataclasses import dataclass

from gpukit.dtypes import DType
from gpukit.layouts import Layouts
from gpukit.ops.attention.kernels.spec import Limits, ScoreSpec, SequenceSpec, Tiles
from gpukit.ops.contract.heuristics.config import ContractConfig
from gpukit.ops.permute.heuristics import CopyConfig
from gpukit.ops.problem import Config
from gpukit.ops.softmax.heuristics import SoftmaxConfig
from gpukit.sizes import fixed
from gpukit.targets import Target


@dataclass(frozen=True)
class AttentionTask:
    """Side inputs are broadcast to their whole shapes. A packed operand is seen as [1, heads, total, ...]."""

    layouts: Layouts
    batch: int
    seq_kv: int  # the most keys that a sequence can have
    scale: float
    softcap: float | None
    limits: Limits
    window: int
    target: Target

    @property
    def dtype(self) -> DType:
        return self.layouts["q"].dtype

    @property
    def heads(self) -> int:
        return self.layouts["q"].shape[1]

    @property
    def kv_heads(self) -> int:
        return self.layouts["k"].shape[1]

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.heads // self.kv_heads if self.kv_heads else 1

    @property
    def seq(self) -> int:
        """The most queries that a sequence can have."""
        return self.layouts["q"].shape[2]

    @property
    def dim(self) -> int:
        return fixed(self.layouts["q"].shape[3])

    @property
    def v_dim(self) -> int:
        return fixed(self.layouts["v"].shape[3])

    @property
    def is_packed(self) -> bool:
        return "cu_seqlens_q" in self.layouts

    @property
    def is_paged(self) -> bool:
        return "page_table" in self.layouts

    @property
    def may_have_unused_keys(self) -> bool:
        return "kv_len" in self.layouts or self.limits.window or self.limits.top_left

    @property
    def sequences(self) -> SequenceSpec:
        return SequenceSpec(*map(self._type_of, ("kv_len", "cu_seqlens_q", "cu_seqlens_kv", "page_table")))

    @property
    def scores(self) -> ScoreSpec:
        return ScoreSpec(self.scale > 0, self.softcap is not None, *map(self._type_of, ("bias", "alibi", "sinks")))

    def _type_of(self, name: str) -> DType | None:
        return self.layouts[name].dtype if name in self.layouts else None


@dataclass(frozen=True)
class UnfusedSteps:
    """The Config of each kernel of the unfused variant, for the first chunk and every other that it suits."""

    chunk_scores: int
    transpose: CopyConfig
    scores: ContractConfig
    softmax: SoftmaxConfig
    output: ContractConfig


@dataclass(frozen=True)
class AttentionConfig(Config):
    tiles: Tiles = Tiles(4, 16, 64)  # noqa: RUF009 - it is frozen
    splits: int = 1  # of each tile's keys
    balanced: bool = False  # for wgmma: whether it uses the dynamic scheduler
    steps: UnfusedSteps | None = None
    packs_heads: bool = False  # whether the query heads of a key head share tiles. The decode variant always does
    stream_k: bool = False  # whether the keys are split by length, in place of `splits`
