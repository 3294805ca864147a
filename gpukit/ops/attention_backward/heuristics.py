"""Picks the backward pass's variant and tiles, and lists what tuning may try in their place."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from gpukit.ops.attention import heuristics as forward
from gpukit.ops.attention.heuristics import first_unmet, mean_keys, mean_queries
from gpukit.ops.attention.lowering import head_tiles
from gpukit.ops.attention.staging import is_addressable
from gpukit.ops.attention_backward.config import BackwardConfig, BackwardTask
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.ops.attention_backward.lowering import FUSED, passes
from gpukit.sizes import ceil_div, fixed
from gpukit.targets import Feature
from gpukit.tiles.mma import WGMMA_M
from gpukit.tiles.reg import MMA_M

BY_VECTORS = ("q", "k", "v", "do", "dq", "dk", "dv")  # the operands that the fused kernels move 16 bytes at a time
MOST_SUMS = 208  # that a thread can hold beside its addresses; wgmma's accumulators cannot spill
STEPS = (128, 96, 64, 48, 32, 16)

_ROOMY_SUMS = 192  # which leave enough registers for the rest
_MOST_KEPT_COLUMNS = 320  # of dk and dv together
_ONE_PASS_DIM = 128  # above it, head dims are what forces a second pass
_BARRIER_BYTES = 256
_BLOCK_STEPS = 4  # the steps that a block's start and end take as long as, by estimate
_PART_STEPS = 4  # likewise, for storing and summing its parts


def preferred_variants(task: BackwardTask) -> list[str]:
    return ["wgmma", "fused", "unfused", "simt"]


def fused_obstacle(task: BackwardTask) -> str | None:
    needs = {
        Feature.CP_ASYNC.targets: task.target.has(Feature.CP_ASYNC),
        "a bias that is not broadcast, for a deterministic dbias": not (task.deterministic and task.sums_dbias),
    }
    return forward.fused_obstacle(task) or first_unmet(needs)


def wgmma_obstacle(task: BackwardTask) -> str | None:
    needs = {Feature.WGMMA.targets: task.target.has(Feature.WGMMA)}
    return forward.fused_obstacle(task) or first_unmet(needs) or fused_obstacle(task)


def staged_operands(task: BackwardTask, config: BackwardConfig) -> list[str]:
    """Those that go through a dense copy. Only inputs go by TMA, and parts are summed to any strides."""
    names = BY_VECTORS[:-2] if config.splits > 1 else BY_VECTORS
    return [name for name in names if not is_addressable(task, name, "fused" if name in names[4:] else config.variant)]


def slow_path(task: BackwardTask, config: BackwardConfig) -> str | None:
    reason = forward.operands_slow_path(config.variant, fused_obstacle(task), staged_operands(task, config))
    if reason or config.variant not in FUSED:
        return reason
    first, *others = passes(task, config)
    if first.score_arrays:
        return "it moves a bias, its gradient or a mask with a row for each query, one element at a time"
    if others and not task.deterministic and max(task.dim, task.v_dim) > _ONE_PASS_DIM:
        return f"it makes the scores in each of {1 + len(others)} passes, since its head dims leave no room for one"
    return None


def _pass_needs(spec: BackwardSpec, most_sums: int) -> dict[str, bool]:
    if spec.adds_dq and (spec.rows % spec.step or (spec.on_wgmma and spec.step % WGMMA_M)):
        return {f"separate_dq, or a query_step that divides {spec.rows}, and on wgmma is 64 or 128": False}
    if spec.part % MMA_M:
        return {f"a query_step that is a multiple of {2 * MMA_M}, for half_steps": False}
    room = spec.target.block_shared_bytes - _BARRIER_BYTES
    return {
        f"at most {most_sums} sums in a thread's registers, and {spec.name} has {spec.sums}": spec.sums <= most_sums,
        f"at most {room} bytes of shared memory, and {spec.name} has {spec.shared_bytes}": spec.shared_bytes <= room,
    }


def config_needs(task: BackwardTask, config: BackwardConfig) -> dict[str, bool]:
    """What a fused variant's Config must keep. Each completes "this configuration needs"."""
    needs = {
        "separate_dq, to be deterministic": config.separate_dq or not task.deterministic,
        "splits that divide the query heads of a key head": task.group % config.splits == 0,
    }
    return needs | {need: met for spec in passes(task, config) for need, met in _pass_needs(spec, MOST_SUMS).items()}


def _margin(spec: BackwardSpec) -> int:
    """The sums that a pass gives up to its options. These keep the defaults from spilling under ptxas 12.8 and 13."""
    demands = spec.score_arrays
    if not spec.on_wgmma:  # where a sequence's bounds and a padding mask compete with the loads' addresses
        demands += bool(spec.sequences.cu_seqlens_q) or (spec.has_padding_mask and not demands)
    if demands:  # a cap or a padding mask fits by itself, but not beside those
        demands += 2 * spec.scores.softcap + (spec.has_padding_mask and spec.score_arrays > 0)
    margins = (0, 0, 16, 16, 32) if spec.on_wgmma else (0, 16, 16, 32)
    return margins[min(demands, len(margins) - 1)]


def _fits(spec: BackwardSpec) -> bool:
    """Whether the pass leaves enough registers and shared memory."""
    if spec.score_arrays and not spec.adds_dq and spec.step > (64 if spec.on_wgmma else 48):  # too many loads at once
        return False
    return all(_pass_needs(spec, _ROOMY_SUMS - _margin(spec)).values())


def _steps_for(rows: int, least: int) -> list[int]:
    """Longest first, but none that a sequence fills only half of."""
    return [step for step in STEPS if step <= least or 2 * rows > step]


def _halving(task: BackwardTask, config: BackwardConfig) -> tuple[bool, ...]:
    """The choices of `half_steps`, best first."""
    if config.separate_dq:  # only dq's product needs a long step
        return (False,)
    if config.variant == "fused" and config.query_step > 64:  # ptxas would overlap the halves, and spill
        return (False,)
    return (True, False) if passes(task, replace(config, half_steps=True))[0].holds_owned else (False, True)


def _tilings(task: BackwardTask, variant: str) -> Iterator[BackwardConfig]:
    """All that fit, best first. Each has the most stages that it has room for."""
    on_wgmma = variant == "wgmma"
    columns = sum(map(passes(task, BackwardConfig(variant))[0].columns, ("dk", "dv")))
    choices = itertools.product(
        (False, True) if columns <= _MOST_KEPT_COLUMNS else (True,),
        (8, 4) if mean_keys(task) > 4 * MMA_M else (4,),
        (True,) if task.deterministic else (False, True),
        _steps_for(mean_queries(task), WGMMA_M if on_wgmma else 32),
    )
    for separate_dv, warps, separate_dq, step in choices:
        if separate_dq and step == STEPS[-1]:  # a pass for dv, or fewer warps, lose less
            continue
        config = BackwardConfig(variant, warps, step, separate_dq=separate_dq, separate_dv=separate_dv)
        rest = itertools.product(_halving(task, config), _steps_for(mean_keys(task), 32), (3, 2) if on_wgmma else (2,))
        configs = (replace(config, half_steps=half, key_step=keys, stages=stages) for half, keys, stages in rest)
        yield from itertools.islice((own for own in configs if all(map(_fits, passes(task, own)))), 1)
    yield BackwardConfig(variant, 4, STEPS[-1], STEPS[-1], separate_dq=True, separate_dv=True)


def _splits(task: BackwardTask, config: BackwardConfig) -> int:
    """A model of the busiest SM's time chooses. More splits give shorter blocks, and more parts to store and sum."""
    if task.group <= 1 or task.is_empty:
        return 1
    blocks = task.kv_heads * head_tiles(task, task.seq_kv, config.warps * MMA_M)
    steps = task.group * ceil_div(mean_queries(task), config.query_step)

    def cost(splits: int) -> float:
        waves = blocks * splits / max(task.target.gpu.sms, 1)
        overhead = _BLOCK_STEPS + _PART_STEPS * (splits > 1)
        if task.limits.causal:  # the mean block has half the steps, and the short ones fill the gaps
            return max(waves * (steps / splits / 2 + overhead), steps / splits + overhead)
        return -(-waves // 1) * (steps / splits + overhead)

    group = fixed(task.group)
    return min((splits for splits in range(1, group + 1) if group % splits == 0), key=cost)


def _configure(task: BackwardTask, variant: str) -> BackwardConfig:
    config = next(_tilings(task, variant))
    return replace(config, splits=_splits(task, config))


def configure_fused(task: BackwardTask) -> BackwardConfig:
    return _configure(task, "fused")


def configure_wgmma(task: BackwardTask) -> BackwardConfig:
    return _configure(task, "wgmma")


def configure_simt(task: BackwardTask) -> BackwardConfig:
    return BackwardConfig("simt", separate_dq=True)


def backward_candidates(task: BackwardTask, default: BackwardConfig) -> Iterator[BackwardConfig]:
    if default.variant not in FUSED:
        return
    neighbours = [
        *(replace(default, splits=splits) for splits in sorted({1, default.splits * 2, task.group} - {default.splits})),
        replace(default, stages=5 - default.stages),
        replace(default, half_steps=not default.half_steps),
    ]
    yield from (config for config in neighbours if all(config_needs(task, config).values()))
    for config in _tilings(task, default.variant):
        if config.separate_dv == default.separate_dv and 2 * config.query_step >= default.query_step:
            yield replace(config, splits=default.splits)
