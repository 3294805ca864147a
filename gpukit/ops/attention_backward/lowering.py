"""Turns a task and its Config into what the kernels are given: a spec for each pass, and its grid and arguments."""

from collections.abc import Mapping
from dataclasses import replace

from gpukit.dtypes import F32
from gpukit.ops.attention.lowering import divisors, head_tiles, mask_spec, operand_arguments
from gpukit.ops.attention_backward.config import BackwardConfig, BackwardTask
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.plan import Argument, Plan
from gpukit.ptx.builder import Built
from gpukit.sizes import ceil_div, larger

FUSED = ("fused", "wgmma")
_LEAST_SECTION = 2  # heads, so that the last long tile starts well before the end


def passes(task: BackwardTask, config: BackwardConfig) -> list[BackwardSpec]:
    """The first makes dk, and decides how the row terms and dq's sums are laid out."""
    dbias = ("dbias",) * task.has_dbias
    first = BackwardSpec(
        task.target,
        task.dtype,
        task.dim,
        task.v_dim,
        task.limits,
        task.sequences,
        task.scores,
        mask_spec(task, packs_heads=task.group > 1),  # a block that owns keys serves a whole group too
        gradients=("dq",) * (not config.separate_dq) + ("dk",) + ("dv",) * (not config.separate_dv) + dbias,
        warps=config.warps,
        step=config.query_step,
        stages=config.stages,
        tile_queries=config.query_step,
        half_steps=config.half_steps,
        is_fused=config.variant in FUSED,
        on_wgmma=config.variant == "wgmma",
        splits_group=config.splits > 1,
    )
    dv = replace(first, gradients=("dv",))
    dq = replace(first, gradients=("dq",), step=config.key_step, half_steps=False, splits_group=False)
    return [first, *[dv] * config.separate_dv, *[dq] * config.separate_dq]


def common_arguments(task: BackwardTask, spec: BackwardSpec) -> dict[str, Argument]:
    return operand_arguments(task) | {
        "dq_dk_scale": task.scale,
        "sequence_tiles": ceil_div(task.seq, spec.tile_queries),
        "head_tiles": head_tiles(task, task.seq, spec.tile_queries),
    }


def by_query_tiles(
    built: Built, task: BackwardTask, spec: BackwardSpec, arguments: Mapping[str, Argument] = {}
) -> Plan:
    """A launch with a block for each tile of the row terms."""
    blocks, numbering = _numbering(task, task.heads, task.seq, spec.tile_queries, section=1)
    return Plan((built.launch(blocks, {**common_arguments(task, spec), **numbering, **arguments}),))


def by_owned_tiles(
    built: Built, task: BackwardTask, spec: BackwardSpec, splits: int = 1, arguments: Mapping[str, Argument] = {}
) -> Plan:
    """A launch of one pass."""
    heads, rows = (task.kv_heads * splits, task.seq_kv) if spec.owns_keys else (task.heads, task.seq)
    blocks, numbering = _numbering(task, heads, rows, spec.rows, _most_in_a_section(task, spec))
    numbering["heads_per_block"] = task.group // splits
    return Plan((built.launch(blocks, {**common_arguments(task, spec), **numbering, **arguments}),))


def _most_in_a_section(task: BackwardTask, spec: BackwardSpec) -> int:
    """Causal tiles run longest first, within sections of heads whose streamed operands stay in L2."""
    if not task.limits.causal or task.is_packed:
        return 1
    row_bytes = (task.dim + task.v_dim) * task.dtype.size + task.dim * F32.size * spec.adds_dq
    heads = task.target.gpu.l2_bytes // 2 // ((task.seq if spec.owns_keys else task.seq_kv) * row_bytes)
    return larger(heads * (1 if spec.owns_keys else task.group), _LEAST_SECTION)


def _numbering(task: BackwardTask, heads: int, rows: int, tile_rows: int, section: int) -> tuple[int, dict[str, int]]:
    """The blocks, and the arguments with which `OwnedTile` finds each one's tile."""
    all_heads = heads if task.is_packed else task.batch * heads
    tiles = head_tiles(task, rows, tile_rows) if task.is_packed else ceil_div(rows, tile_rows)
    sections = ceil_div(all_heads, section)
    section = ceil_div(all_heads, sections)
    return sections * section * tiles, {"all_heads": all_heads, **divisors(heads=heads, tiles=tiles, section=section)}
