"""Picks attention's variant and tiles, and lists what tuning may try in their place."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpukit.ops.attention.config import AttentionConfig, AttentionTask
from gpukit.ops.attention.kernels.sm90_loads import producer_work
from gpukit.ops.attention.kernels.spec import AttentionSpec, Split, Tiles
from gpukit.ops.attention.lowering import LINE_LIMIT, Numbering, spec_of
from gpukit.ops.attention.staging import has_vector_rows, staged_operands
from gpukit.sizes import ceil_div, next_power_of_two, round_up
from gpukit.targets import WARP, WARPGROUP, Feature
from gpukit.tiles.reg import MMA_M
from gpukit.tiles.roles import consumer_registers
from gpukit.tiles.smem import PANEL_BYTES

MAX_FUSED_DIM = 256
MAX_SIMT_DIM = 2048  # a lane holds its share of a row of Q and of O
LEAST_SPLIT_KEYS = 128
WGMMA_WARPS = (12, 8, 4)

# For mma.sync, best first. A warp of 32 rows uses each fragment of K and V twice, but has registers only up to dim 128.
_TALL = (Tiles(4, 32, 64), Tiles(4, 32, 48), Tiles(4, 32, 32))
_FLAT = (Tiles(8, 16, 64), Tiles(8, 16, 48), Tiles(8, 16, 32), Tiles(4, 16, 32), Tiles(4, 16, 16))
_SHORT = (Tiles(4, 16, 64), Tiles(4, 16, 32), Tiles(4, 16, 16))
_RESIDENT_WARPS = 8  # two for each tensor core, so that one multiplies while the other does its softmax
# For wgmma, up to each head dim of V. A longer step costs less for each key, but wastes more at an edge.
_WGMMA_KEYS = {96: (128, 96, 80, 64), 128: (176, 128, 96, 80, 64), 192: (96, 80, 64, 48), 256: (64, 48, 32)}
_NOT_FUSED = {"unfused": "it stores the scores", "simt": "it does not use the tensor cores"}
_BARRIER_BYTES = 1024
_HELD_PER_WARP = 1024  # elements of a step's K, and as many of V: 32 registers to a thread
_COPIED_PER_WARP = 4096  # likewise: 32 asynchronous copies to a thread
_FEW_QUERIES = 16
_FEW_ROWS = 64  # of all a group's heads
_LONG_KEYS = 1024
_FEW_SCORES = 2**21  # which take little longer than a launch
_MOST_SPLITS = 256
_FULL_ENOUGH = 0.9  # of the waves of blocks, when decoding
_MERGE_COST = 4 * 160 * 144 * 256  # a launch, which takes about as long as four of wgmma's steps at head dim 128
_LONE_WARPGROUP_ROWS = 96  # what its 64 rows cost, with no other warpgroup's products to hide their softmax
_FLAT_COST = 1.2  # on mma.sync, a warp of 16 rows reads twice as much shared memory for each product
_THREE_WARPGROUPS_COST = 0.93  # they have room for long steps only at head dim 64, where the softmax needs hiding most
_PACKING_COST = 1.05  # packed heads gather Q and scatter O, so they must save at least this factor


def mean_queries(task: AttentionTask) -> int:
    return ceil_div(task.seq, max(task.batch, 1)) if task.is_packed else task.seq


def mean_keys(task: AttentionTask) -> int:
    """The host does not read the lengths, so this counts what each sequence has room for."""
    return ceil_div(task.seq_kv, max(task.batch, 1)) if "cu_seqlens_kv" in task.layouts else task.seq_kv


def preferred_variants(task: AttentionTask) -> list[str]:
    queries = mean_queries(task)
    on_any_target = ["fused", "simt" if task.is_packed or task.is_paged else "unfused"]
    if queries > _FEW_QUERIES:
        return ["wgmma", *on_any_target]
    if mean_keys(task) < 4 * _FEW_QUERIES:
        return on_any_target
    return ["wgmma", "decode", *on_any_target] if queries * task.group > _FEW_ROWS else ["decode", *on_any_target]


def first_unmet(needs: dict[str, bool]) -> str | None:
    return next((need for need, is_met in needs.items() if not is_met), None)


def simt_obstacle(task: AttentionTask) -> str | None:
    needs = {
        "packed or paged sequences": task.is_packed or task.is_paged,  # the unfused variant is faster on the others
        f"head dims of at most {MAX_SIMT_DIM}": max(task.dim, task.v_dim) <= MAX_SIMT_DIM,
    }
    return first_unmet(needs)


def fused_obstacle(task: AttentionTask) -> str | None:
    dims_fit = all(dim % 8 == 0 and dim <= MAX_FUSED_DIM for dim in (task.dim, task.v_dim))
    pools_fit = not task.is_paged or all(has_vector_rows(task.layouts[name]) for name in "kv")
    needs = {
        "f16 or bf16": task.dtype.size == 2,
        f"a head dim that is a multiple of 8 up to {MAX_FUSED_DIM}": dims_fit,
        "pages whose rows are contiguous, and aligned to 16 bytes": pools_fit,
    }
    return first_unmet(needs)


def decode_obstacle(task: AttentionTask) -> str | None:
    return fused_obstacle(task) or first_unmet({Feature.CP_ASYNC.targets: task.target.has(Feature.CP_ASYNC)})


def wgmma_obstacle(task: AttentionTask) -> str | None:
    needs = {Feature.WGMMA.targets: task.target.has(Feature.WGMMA), "at least one key": task.seq_kv > 0}
    return fused_obstacle(task) or first_unmet(needs)


def operands_slow_path(variant: str, unmet_need: str | None, staged: Sequence[str]) -> str | None:
    """For either pass: why no fused kernel can run, or which operands it must copy."""
    if variant in _NOT_FUSED:
        return unmet_need and f"{_NOT_FUSED[variant]}, since the fused kernels need {unmet_need}"
    if staged:
        return f"it copies {' and '.join(staged)}, whose rows the kernel cannot address as aligned vectors"
    return None


def slow_path(task: AttentionTask, config: AttentionConfig) -> str | None:
    reason = operands_slow_path(config.variant, fused_obstacle(task), staged_operands(task, config.variant))
    if reason or config.variant in _NOT_FUSED:
        return reason
    if _splits_by_length(task, spec_of(task, config)) and not _can_plan(task, replace(config, stream_k=True)):
        return "the batch is too large for its keys to be split by length, so one long sequence can hold up the rest"
    scores = task.batch * task.heads * mean_queries(task) * mean_keys(task)
    if scores >= _FEW_SCORES and mean_queries(task) > _FEW_QUERIES and _keys_in_reach(task) <= _LONG_KEYS:
        return "its queries see few keys, so the start, the end and the masked edge of each tile take much of the time"
    return None


def _resident_blocks(spec: AttentionSpec) -> int:
    """How many blocks of the mma.sync kernel an SM has room for, up to as many as it needs."""
    by_memory = min(spec.target.blocks_with_shared(spec.shared_bytes), spec.target.sm_blocks)
    return min(by_memory, max(_RESIDENT_WARPS // spec.tiles.warps, 1))


def wave(spec: AttentionSpec) -> int:
    """The blocks that run at once."""
    return spec.target.gpu.sms * (1 if spec.on_wgmma else max(_resident_blocks(spec), 1))


def store_buffers(spec: AttentionSpec) -> int:
    """For wgmma: the panels of O that each warp can stage, in the shared memory that is left. It needs one."""
    room = spec.target.block_shared_bytes - _BARRIER_BYTES - spec.shared_bytes
    panels = ceil_div(spec.v_dim * spec.dtype.size, PANEL_BYTES)
    return min(room // (spec.tiles.queries * PANEL_BYTES), panels, 2)


def _tile_count(task: AttentionTask, spec: AttentionSpec) -> int:
    numbering = Numbering(task, spec)
    return max(numbering.heads * numbering.head_tiles, 1)


def _splits_by_length(task: AttentionTask, spec: AttentionSpec) -> bool:
    """Whether one sequence could hold up the rest. Many tiles of queries even that out by themselves."""
    kv_len = task.layouts.get("kv_len")
    is_ragged = task.batch > 1 and (task.is_packed or (kv_len is not None and kv_len.strides[0] != 0))
    tiles = _tile_count(task, spec)
    has_few_queries = mean_keys(task) >= 16 * mean_queries(task) and tiles <= 2 * task.batch * task.heads
    return is_ragged and task.seq_kv >= _LONG_KEYS and (has_few_queries or tiles < 2 * wave(spec))


def _can_plan(task: AttentionTask, config: AttentionConfig) -> bool:
    return not config.stream_k or Numbering(task, spec_of(task, config)).longest_line < LINE_LIMIT


def _most_splits(task: AttentionTask) -> int:
    return max(1, min(_keys_in_reach(task) // LEAST_SPLIT_KEYS, _MOST_SPLITS))


def _keys_in_reach(task: AttentionTask, queries: int = 1) -> int:
    """The most that a tile sees."""
    if task.limits.window:
        return min(mean_keys(task), (task.window - 1) * (1 if task.limits.causal else 2) + queries)
    return mean_keys(task)


def _cost(task: AttentionTask, config: AttentionConfig) -> float:
    """A model of the busiest SM's time. A taller tile has more warps to hide one another's softmax."""
    spec = spec_of(task, config)
    tiles = config.tiles
    waves = _tile_count(task, spec) * config.splits / wave(spec)
    keys = _keys_in_reach(task, tiles.queries // task.group if spec.packs_heads else tiles.queries)
    steps: float = ceil_div(keys, tiles.keys)
    longest = ceil_div(int(steps), config.splits)
    if task.limits.causal and not task.limits.window:
        on_diagonal = (tiles.queries + tiles.keys % 64 * 2) / 2
        steps = min((keys - min(mean_queries(task), keys) / 2 + on_diagonal) / tiles.keys, steps)

    # Estimated overheads: a piece of work's is that of one step, and a step's that of 32 queries and 16 keys.
    if config.stream_k:
        busiest = max(waves * (steps + 1), 2) + 3
    elif steps < 0.9 * longest * config.splits and waves > 1:  # the short tiles fill the gaps that the long ones leave
        busiest = max(waves * (steps / config.splits + 1), longest + 1)
    else:
        busiest = math.ceil(waves) * (longest + 1)
    height = _LONE_WARPGROUP_ROWS if spec.on_wgmma and tiles.warps == 4 else tiles.queries
    step: float = (height + 32) * (tiles.keys + 16) * (spec.padded(spec.dim) + spec.v_columns)
    blocks = wave(spec) if config.stream_k else min(waves, 1) * wave(spec)
    step *= 1 if spec.on_wgmma else 2 * math.ceil(blocks / task.target.gpu.sms)  # which take turns on an SM
    step *= 1 if spec.on_wgmma or tiles.warp_rows > MMA_M else _FLAT_COST
    step *= _THREE_WARPGROUPS_COST if tiles.warps == 12 and tiles.keys >= 128 else 1
    merge = 0 if spec.split is Split.NONE else _MERGE_COST + math.ceil(waves) * step
    return (busiest * step + merge) * (_PACKING_COST if spec.packs_heads else 1)


def _ways_to_split(task: AttentionTask, config: AttentionConfig) -> list[AttentionConfig]:
    spec = spec_of(task, config)
    streamed = replace(config, stream_k=True)
    if _splits_by_length(task, spec) and _can_plan(task, streamed):
        return [streamed]
    tiles = _tile_count(task, spec)
    if tiles >= 2 * wave(spec) or _most_splits(task) == 1:
        return [config]
    in_one_wave = min(max(wave(spec) // tiles, 1), _most_splits(task))
    return [config, replace(config, splits=in_one_wave), *[streamed] * _can_plan(task, streamed)]


def _packings(task: AttentionTask) -> tuple[bool, ...]:
    return (False, True) if task.group > 1 and task.seq * task.group <= 2**30 else (False,)


def _tall_tiles(task: AttentionTask, spec: AttentionSpec) -> tuple[Tiles, ...]:
    """Those that do not spill."""
    dim = max(task.dim, task.v_dim)
    has_more_to_hold = replace(spec, packs_heads=False).has_more_to_hold
    if dim > 128 or dim == 120 or has_more_to_hold or not task.target.has(Feature.CP_ASYNC):
        return ()
    if task.is_packed and dim > 64:
        return ()
    if spec.packs_heads and mean_queries(task) <= _FEW_ROWS:  # the loads set the pace, and want longer steps
        return ()
    return _TALL[(dim > 96) + spec.packs_heads + task.is_packed :]


def _most_resident(
    task: AttentionTask, config: AttentionConfig, choices: Sequence[Tiles], enough_warps: int
) -> AttentionConfig:
    """With the first of these tiles that keeps enough warps on an SM, or else the most."""
    configs = [replace(config, tiles=tiles) for tiles in choices]
    return max(configs, key=lambda own: min(_resident_blocks(spec_of(task, own)) * own.tiles.warps, enough_warps))


def _with_mma_tiles(task: AttentionTask, config: AttentionConfig) -> AttentionConfig:
    rows = mean_queries(task) * (task.group if config.packs_heads else 1)
    choices = _SHORT if rows <= _SHORT[0].queries else _tall_tiles(task, spec_of(task, config)) + _FLAT
    if not task.target.has(Feature.CP_ASYNC):  # registers then hold the next step's K and V
        dim = max(task.dim, task.v_dim) * (2 if task.scores.bias else 1)
        choices = (*(tiles for tiles in choices if tiles.keys * dim <= _HELD_PER_WARP * tiles.warps), _SHORT[-1])
    return _most_resident(task, config, choices, _RESIDENT_WARPS)


def configure_simt(task: AttentionTask) -> AttentionConfig:
    return AttentionConfig("simt", Tiles(warps=4, warp_rows=1, keys=1))


def configure_fused(task: AttentionTask) -> AttentionConfig:
    unsplit = [_with_mma_tiles(task, AttentionConfig("fused", packs_heads=packs)) for packs in _packings(task)]
    configs = [own for config in unsplit for own in _ways_to_split(task, config)]
    configs = [_with_mma_tiles(task, config) if config.stream_k else config for config in configs]
    configs = [config for config in configs if _can_plan(task, config)] or unsplit  # new tiles may take more steps
    return min(configs, key=lambda config: _cost(task, config))


def configure_decode(task: AttentionTask) -> AttentionConfig:
    """Memory sets the pace, so blocks are small and many. The fewest splits that fill whole waves are best."""
    may_hide_a_long_one = task.is_packed and task.seq > task.batch
    rows = _FEW_ROWS if may_hide_a_long_one else task.group * mean_queries(task)
    warps = min(4, next_power_of_two(ceil_div(rows, MMA_M)))
    steps = [keys for keys in (64, 32, 16) if keys * max(task.dim, task.v_dim) <= _COPIED_PER_WARP * warps]
    choices = [Tiles(warps, MMA_M, keys, stages) for keys in steps for stages in (3, 2)]
    config = _most_resident(task, AttentionConfig("decode"), choices, enough_warps=4)
    spec = spec_of(task, config)
    streamed = replace(config, stream_k=True)
    if _splits_by_length(task, spec) and _can_plan(task, streamed):
        return streamed
    tiles = _tile_count(task, spec)

    def fullness(splits: int) -> float:
        return min(tiles * splits / round_up(tiles * splits, wave(spec)), _FULL_ENOUGH)

    return replace(config, splits=max(range(1, _most_splits(task) + 1), key=fullness))


def _registers_besides_tiles(spec: AttentionSpec) -> int:
    """About how many a consumer needs. These figures keep every default from spilling under ptxas 12.8 and 13."""
    scores = spec.scores
    sequences = spec.sequences
    is_crowded = spec.has_more_to_hold or sequences.cu_seqlens_q  # or else a cap and the limits find room
    by_option = [
        (4, scores.softcap and is_crowded),
        (4, (sequences.kv_len or sequences.cu_seqlens_q or spec.limits.window) and is_crowded),
        (4, spec.packs_heads),
        (8, spec.split is Split.STREAM_K),
        (12, scores.alibi),
        (20, spec.mask),
        (4, spec.mask and spec.mask.per_query),
        (20, scores.bias),
    ]
    return 16 + 5 * spec.padded(spec.dim) // 32 + sum(registers for registers, applies in by_option if applies)


def fits_wgmma(spec: AttentionSpec) -> bool:
    """Whether the tiles leave enough registers and shared memory."""
    tiles = spec.tiles
    out_scores_and_p = (2 * spec.v_columns + 3 * tiles.keys) // 4
    room = consumer_registers(tiles.warps * WARP // WARPGROUP, producer_work(spec))
    return out_scores_and_p + _registers_besides_tiles(spec) <= room and store_buffers(spec) > 0


def configure_wgmma(task: AttentionTask) -> AttentionConfig:
    steps = next(steps for dim, steps in _WGMMA_KEYS.items() if task.v_dim <= dim)
    shapes = itertools.product(WGMMA_WARPS, steps, _packings(task))
    unsplit = [AttentionConfig("wgmma", Tiles(warps, MMA_M, keys), packs_heads=packs) for warps, keys, packs in shapes]
    configs = [own for config in unsplit for own in _ways_to_split(task, config)]
    fitting = [config for config in configs if fits_wgmma(spec_of(task, config))]
    config = min(fitting, key=lambda config: _cost(task, config), default=configs[-1])  # which is the smallest
    spec = spec_of(task, config)
    differ_in_length = task.limits.causal or task.is_packed or "kv_len" in task.layouts or spec.has_padding_mask
    is_balanced = spec.split is Split.NONE and _tile_count(task, spec) > wave(spec) and differ_in_length
    return replace(config, balanced=is_balanced)


def attention_candidates(task: AttentionTask, default: AttentionConfig) -> Iterator[AttentionConfig]:
    if default.variant in ("unfused", "simt"):
        return
    if default.stream_k or default.splits > 1:
        yield replace(default, stream_k=not default.stream_k, splits=1)
    if default.variant == "decode":
        splits = sorted({max(default.splits // 2, 1), default.splits, 2 * default.splits})
        for keys, stages, count in itertools.product((32, 64), (2, 3, 4), [1] if default.stream_k else splits):
            yield replace(default, tiles=Tiles(default.tiles.warps, MMA_M, keys, stages), splits=count)
        return
    if task.group > 1:
        yield replace(default, packs_heads=not default.packs_heads)
    if default.variant == "fused":
        for warps, rows, keys in itertools.product((4, 8), (16, 32), (32, 48, 64, 96, 128)):
            yield replace(default, tiles=Tiles(warps, rows, keys))
        return
    if not default.stream_k:
        yield replace(default, balanced=not default.balanced)
    for warps, keys, stages in itertools.product(WGMMA_WARPS, (64, 96, 128, 160, 176, 192), (2, 3)):
        config = replace(default, tiles=Tiles(warps, MMA_M, keys, stages))
        if fits_wgmma(spec_of(task, config)):
            yield config
