"""What is fixed in the PTX of a kernel of the backward pass."""

from dataclasses import dataclass

from gpukit.dtypes import F32
from gpukit.ops.attention.kernels.spec import TaskSpec
from gpukit.ptx.tensor_cores import mma_k
from gpukit.sizes import ceil_div, round_up
from gpukit.targets import WARP
from gpukit.tiles.reg import MMA_M
from gpukit.tiles.smem import panel_columns

TERMS = ("row_lse", "row_delta")  # see `row_terms.py`


@dataclass(frozen=True)
class BackwardSpec(TaskSpec):
    """One pass over the scores. A block owns some keys and steps through the queries, or the other way round."""

    gradients: tuple[str, ...]  # that this pass makes, of dq, dk, dv and dbias
    warps: int  # that compute
    step: int  # rows of the other side
    stages: int
    tile_queries: int  # each sequence's row terms are padded to a multiple of this
    half_steps: bool = False
    is_fused: bool = False
    on_wgmma: bool = False
    splits_group: bool = False  # whether several blocks share a key head's query heads, and each stores a part

    @property
    def owns_keys(self) -> bool:
        return "dk" in self.gradients or "dv" in self.gradients

    @property
    def adds_dq(self) -> bool:
        """Whether every block has a part of dq, which it adds to sums in global memory."""
        return self.owns_keys and "dq" in self.gradients

    @property
    def needs_ds(self) -> bool:
        return self.gradients != ("dv",)

    @property
    def rows(self) -> int:
        """That a block owns."""
        return self.warps * (MMA_M if self.is_fused else 1)

    @property
    def owned(self) -> tuple[str, str]:
        """The operands of S and of dP that stay in a block."""
        return ("k", "v") if self.owns_keys else ("q", "do")

    @property
    def streamed(self) -> tuple[str, str]:
        return ("q", "do") if self.owns_keys else ("k", "v")

    @property
    def loaded(self) -> tuple[str, ...]:
        """Those of the owned operands that this pass reads."""
        return self.owned if self.needs_ds else self.owned[:1]

    @property
    def streamed_terms(self) -> tuple[str, ...]:
        """The row terms that come with each step."""
        return TERMS[: 1 + self.needs_ds] if self.owns_keys else ()

    @property
    def kept_gradients(self) -> list[str]:
        """Those of the block's own rows, which it sums in registers."""
        return [name for name in self.gradients if name[1:] in self.owned]

    @property
    def may_have_unused_keys(self) -> bool:
        """Whether a tile of keys can hold some that no query of its sequence sees. Those may be NaN."""
        return bool(self.sequences.kv_len or self.sequences.cu_seqlens_kv or self.limits.window or self.limits.top_left)

    @property
    def has_full_mask(self) -> bool:
        return self.mask is not None and self.mask.per_query

    @property
    def lse_in_base_2(self) -> bool:
        """That saves an instruction for each score. But a huge bias must cancel exactly, before any product."""
        return self.is_fused and not self.scores.bias

    def dim_of(self, operand: str) -> int:
        return self.v_dim if operand in ("v", "do", "dv") else self.dim

    def depth(self, operand: str) -> int:
        """Its head dim as the K of a product."""
        return round_up(self.dim_of(operand), mma_k(self.dtype))

    def _padded(self, columns: int) -> int:
        return round_up(columns, panel_columns(self.dtype) if self.on_wgmma else mma_k(self.dtype))

    def columns(self, operand: str) -> int:
        """Of its tile in shared memory or in registers. Zeros fill it up past the head dim."""
        if operand == "k" and self.adds_dq:
            return self.dq_slices * self.dq_slice_columns
        return self._padded(self.dim_of(operand))

    @property
    def dq_slices(self) -> int:
        """A warp has 16 rows of a step's dq. The warps that have the same rows each take a slice of the columns."""
        return self.warps * MMA_M // self.step

    @property
    def dq_slice_columns(self) -> int:
        return self._padded(ceil_div(self.dim, self.dq_slices))

    @property
    def part(self) -> int:
        """The columns of S and dP that a warp holds at once."""
        return self.step // 2 if self.half_steps else self.step

    @property
    def holds_owned(self) -> bool:
        """Whether K and V stay in registers, which spares shared memory. Only a plain half step has room."""
        is_narrow = max(self.dim, self.v_dim) <= panel_columns(self.dtype) <= self.part
        return self.on_wgmma and self.half_steps and is_narrow and not (self.scores.softcap or self.score_arrays)

    @property
    def sums(self) -> int:
        """The most registers that a thread's tiles take at once."""
        kept = sum(map(self.columns, self.kept_gradients))
        kept += sum(map(self.depth, self.loaded)) // 2 * self.holds_owned
        tiles = 1 + self.needs_ds * (1 + self.scores.softcap)  # S, dP and the cap's derivatives
        for_dq = self.part + self.dq_slice_columns if self.adds_dq else 0  # P and dS are then packed in pairs
        return MMA_M * (kept + max(self.part * tiles, for_dq)) // WARP

    @property
    def score_arrays(self) -> int:
        """How many have an element for each score in global memory."""
        return bool(self.scores.bias) + self.has_full_mask + ("dbias" in self.gradients)

    @property
    def shared_bytes(self) -> int:
        step_rows = self.stages * self.step
        elements = self.rows * sum(map(self.columns, self.owned)) + step_rows * sum(map(self.columns, self.streamed))
        floats = step_rows * len(self.streamed_terms)
        if self.adds_dq:
            elements += self.ds_stages * self.rows * self.step
            floats += self.step * self.columns("k") * self.on_wgmma
        return elements * self.dtype.size + floats * F32.size

    @property
    def ds_stages(self) -> int:
        return 3 if self.on_wgmma else 1

    @property
    def name(self) -> str:
        """The main pass has the op's name. A separate one adds its gradient's."""
        return "attention_backward" if "dk" in self.gradients else f"attention_backward_{self.gradients[0]}"

    @property
    def doc(self) -> str:
        side = "keys" if self.owns_keys else "queries"
        return f"Attention's {', '.join(self.gradients)} for {self.dims_text}. A block has {self.rows} {side}."
