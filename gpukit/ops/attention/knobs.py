"""What a user may set in attention's Config."""

from collections.abc import Callable

from gpukit.ops.attention.config import AttentionConfig, AttentionTask
from gpukit.ops.attention.lowering import spec_of
from gpukit.ops.attention.unfused import step_tasks
from gpukit.ops.contract.knobs import contraction_knobs
from gpukit.ops.knobs import SWITCH, Knob, Knobs, powers_of_two
from gpukit.ops.permute.knobs import copy_knobs
from gpukit.ops.softmax.knobs import softmax_knobs
from gpukit.targets import WARP

_MOST_SUMS = 384  # a thread's part of O and of the scores; far more could only spill, and would be slow to build
_WGMMA_SUMS = {4: 208, 8: 200, 12: 128}  # by warps; wgmma's accumulators cannot spill
_LEAST_SPLIT_KEYS = 16
_MOST_WARPS_BESIDE_BUSY_PRODUCER = 8  # more would leave it too few registers

_KEYS = Knob("tiles.keys", range(16, 257, 16))
_STAGES = Knob("tiles.stages", range(2, 9))


def attention_knobs(task: AttentionTask, config: AttentionConfig) -> Knobs:
    return _BY_VARIANT[config.variant](task, config)


def _sums_fit(task: AttentionTask, config: AttentionConfig, most: int) -> dict[str, bool]:
    tiles = config.tiles
    sums = tiles.warp_rows * (spec_of(task, config).v_columns + tiles.keys) // WARP
    return {f"at most {most} sums in a thread's registers, and it has {sums}": sums <= most}


def _needs_light_producer(config: AttentionConfig) -> bool:
    return config.variant == "wgmma" and config.tiles.warps > _MOST_WARPS_BESIDE_BUSY_PRODUCER


def _packs_heads(config: AttentionConfig) -> Knob:
    return Knob("packs_heads", SWITCH, implied=False if _needs_light_producer(config) else None)


def _splitting(task: AttentionTask, config: AttentionConfig) -> Knobs:
    most = max(task.seq_kv // _LEAST_SPLIT_KEYS, 2)
    needs = {
        f"splits from 1 to {most}, for these keys": config.splits <= most,
        "splits=1, since stream_k chooses its own": config.splits == 1 or not config.stream_k,
    }
    cannot_stream = config.splits > 1 or config.balanced or _needs_light_producer(config)
    return Knobs.of(
        Knob("splits", range(1, 1025), implied=1 if config.stream_k else None),
        Knob("stream_k", SWITCH, implied=False if cannot_stream else None),
        needs=needs,
    )


def _decode(task: AttentionTask, config: AttentionConfig) -> Knobs:
    tiles = Knob("tiles.warps", powers_of_two(1, 16)), Knob("tiles.warp_rows", (16, 32, 48, 64)), _KEYS, _STAGES
    return Knobs.of(*tiles, needs=_sums_fit(task, config, _MOST_SUMS)) | _splitting(task, config)


def _fused(task: AttentionTask, config: AttentionConfig) -> Knobs:
    return _decode(task, config) | Knobs.of(_packs_heads(config))


def _wgmma(task: AttentionTask, config: AttentionConfig) -> Knobs:
    starves_producer = _needs_light_producer(config) and spec_of(task, config).has_busy_producer
    needs = _sums_fit(task, config, _WGMMA_SUMS[config.tiles.warps]) | {
        "4 or 8 warps, for pages, packs_heads or stream_k": not starves_producer,
        "balanced=false, since stream_k deals out the work itself": not (config.balanced and config.stream_k),
    }
    balanced = Knob("balanced", SWITCH, implied=False if config.stream_k else None)
    knobs = Knob("tiles.warps", tuple(_WGMMA_SUMS)), _KEYS, _STAGES, balanced, _packs_heads(config)
    return Knobs.of(*knobs, needs=needs) | _splitting(task, config)


def _simt(task: AttentionTask, config: AttentionConfig) -> Knobs:
    return Knobs.of(Knob("tiles.warps", powers_of_two(1, 8)))


def _unfused(task: AttentionTask, config: AttentionConfig) -> Knobs:
    """Each step has the knobs of its own op."""
    steps = config.steps
    if steps is None:
        return Knobs()
    transpose, scores, softmax, output = step_tasks(task, steps.chunk_scores)
    return (
        Knobs.of(Knob("steps.chunk_scores", powers_of_two(2**24, 2**30)))
        | copy_knobs(transpose, steps.transpose).within("steps.transpose")
        | contraction_knobs(scores, steps.scores).within("steps.scores")
        | softmax_knobs(softmax, steps.softmax).within("steps.softmax")
        | contraction_knobs(output, steps.output).within("steps.output")
    )


_BY_VARIANT: dict[str, Callable[[AttentionTask, AttentionConfig], Knobs]] = {
    "unfused": _unfused,
    "simt": _simt,
    "fused": _fused,
    "decode": _decode,
    "wgmma": _wgmma,
}
