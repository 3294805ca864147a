"""What the backward pass's planners are given: the task, and the Config that the heuristics or the tuner chose."""

from dataclasses import dataclass

from gpukit.ops.attention.config import AttentionTask
from gpukit.ops.contract.heuristics.config import ContractConfig
from gpukit.ops.problem import Config


@dataclass(frozen=True)
class BackwardTask(AttentionTask):
    """dbias is broadcast as the bias is, so it has a stride of 0 along each axis that is summed."""

    deterministic: bool

    @property
    def has_dbias(self) -> bool:
        return "dbias" in self.layouts

    @property
    def sums_dbias(self) -> bool:
        """Whether an element of dbias has the terms of several scores."""
        return self.has_dbias and self.layouts["dbias"].may_repeat

    @property
    def is_empty(self) -> bool:
        """Whether it has no scores."""
        return any(extent == 0 for extent in (self.batch, self.heads, self.seq, self.seq_kv))


@dataclass(frozen=True)
class UnfusedProducts:
    """The Config of each product of the unfused variant, for the first chunk and every other that it suits."""

    scores: ContractConfig
    dp: ContractConfig
    dq: ContractConfig
    dk: ContractConfig
    dv: ContractConfig


@dataclass(frozen=True)
class BackwardConfig(Config):
    warps: int = 4  # that compute. In a fused variant, each owns 16 keys or queries
    query_step: int = 64  # of a block that owns keys
    key_step: int = 64  # of a block that owns queries
    stages: int = 2
    half_steps: bool = False  # whether a block that owns keys makes S and dP in two halves, which saves registers
    separate_dq: bool = False  # whether dq has a pass of its own, which needs no atomics
    separate_dv: bool = False  # likewise, where dk and dv do not fit in the registers together
    splits: int = 1  # blocks that share a key head's group of query heads
    chunk_scores: int = 0  # for the unfused variant, as is the next
    products: UnfusedProducts | None = None
