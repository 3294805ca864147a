"""Turns attention into launches: the table of its variants, and how each fused kernel's work is dealt out."""

from dataclasses import dataclass

from gpukit.dtypes import F32, I32
from gpukit.ops.attention import heuristics
from gpukit.ops.attention.config import AttentionConfig, AttentionTask
from gpukit.ops.attention.kernels import combine
from gpukit.ops.attention.kernels.simt import attention_simt
from gpukit.ops.attention.kernels.sm80 import attention_sm80
from gpukit.ops.attention.kernels.sm90 import attention_sm90
from gpukit.ops.attention.kernels.spec import AttentionSpec, Split
from gpukit.ops.attention.kernels.work import SPLIT_TILES, START_STEPS
from gpukit.ops.attention.lowering import LINE_LIMIT, Numbering, divisors, operand_arguments, spec_of
from gpukit.ops.attention.staging import Buffers, with_staging
from gpukit.ops.attention.unfused import configure_unfused, plan_unfused, unfused_obstacle
from gpukit.ops.problem import require
from gpukit.ops.variants import Variant, VariantTable
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.sizes import ceil_div, smaller
from gpukit.tiles.scheduler import COUNTER, DynamicScheduler, StaticScheduler, reset_counter
from gpukit.tiles.tma import TmaStore, panel_map


@dataclass(frozen=True)
class _Schedule:
    """The pieces of work of one launch: a tile each, or a split of one, or a block's share under Stream-K."""

    pieces: int
    arguments: dict[str, Argument]
    merge: Plan  # which follows the launch, if the keys are split


def _schedule(task: AttentionTask, config: AttentionConfig, spec: AttentionSpec, buffers: Buffers) -> _Schedule:
    numbering = Numbering(task, spec)
    require(numbering.rows <= 2**30, "at most 2^30 rows for the packed heads of a sequence")
    numbers = numbering.arguments()
    tiles = numbers["all_tiles"]
    arguments = operand_arguments(task) | numbers | {name: AddressOf(buffer) for name, buffer in buffers.items()}
    if spec.split is Split.NONE:
        return _Schedule(tiles, arguments, Plan())

    if spec.split is Split.EVEN:
        pieces = slots = tiles * config.splits
        split_tiles = tiles
        scratch = {}
        arguments |= {"all_tiles": pieces, **divisors(splits=config.splits)}
    else:
        line = numbering.longest_line
        require(line < LINE_LIMIT, "under 2^30 steps in all, for stream_k")
        least_steps = ceil_div(heuristics.LEAST_SPLIT_KEYS, spec.tiles.keys) + START_STEPS
        pieces = split_tiles = smaller(heuristics.wave(spec), ceil_div(line, least_steps))
        slots = 2 * pieces
        scratch = {SPLIT_TILES: pieces * 2 * I32.size}
        arguments["least_steps"] = least_steps

    rows = slots * numbering.slot_rows
    scratch |= {"parts": rows * spec.v_dim * F32.size, "part_sums": rows * 2 * F32.size}
    tile_blocks = combine.tile_blocks(spec, numbering.slot_rows)
    arguments |= {"slot_rows": numbering.slot_rows, **divisors(tile_blocks=tile_blocks)}
    merge = combine.combine(spec).launch(split_tiles * tile_blocks, arguments)
    return _Schedule(pieces, arguments, Plan((merge,), scratch))


def _plan_simt(task: AttentionTask, config: AttentionConfig) -> Plan:
    spec = spec_of(task, config)
    schedule = _schedule(task, config, spec, {})
    return Plan((attention_simt(spec).launch(schedule.pieces, schedule.arguments),))


def _plan_sm80(task: AttentionTask, config: AttentionConfig, buffers: Buffers) -> Plan:
    """A block for each piece of work."""
    spec = spec_of(task, config)
    schedule = _schedule(task, config, spec, buffers)
    return Plan((attention_sm80(spec).launch(schedule.pieces, schedule.arguments),)) + schedule.merge


def _plan_sm90(task: AttentionTask, config: AttentionConfig, buffers: Buffers) -> Plan:
    """A persistent block for each SM."""
    spec = spec_of(task, config)
    schedule = _schedule(task, config, spec, buffers)
    box_rows = {"q": spec.tiles.queries, "k": spec.tiles.keys, "v": spec.tiles.keys, "o": TmaStore.ROWS}
    maps = {
        name: panel_map(buffers[name], task.layouts[name], box_rows[name], spec.panel_bytes(name))
        for name in spec.by_tma
    }
    scheduler = DynamicScheduler if config.balanced else StaticScheduler
    built = attention_sm90(spec, max(heuristics.store_buffers(spec), 1), scheduler)
    launch = built.launch(smaller(schedule.pieces, task.target.gpu.sms), schedule.arguments | maps)
    reset = Plan((reset_counter(task.target).launch(1, {}),), {COUNTER: I32.size}) if config.balanced else Plan()
    return reset + Plan((launch,)) + schedule.merge


VARIANTS = VariantTable[AttentionTask, AttentionConfig](
    {
        "unfused": Variant(configure_unfused, plan_unfused, unfused_obstacle),
        "simt": Variant(heuristics.configure_simt, _plan_simt, heuristics.simt_obstacle),
        "fused": Variant(heuristics.configure_fused, with_staging(_plan_sm80), heuristics.fused_obstacle),
        "decode": Variant(heuristics.configure_decode, with_staging(_plan_sm80), heuristics.decode_obstacle),
        "wgmma": Variant(heuristics.configure_wgmma, with_staging(_plan_sm90), heuristics.wgmma_obstacle),
    },
    heuristics.preferred_variants,
)
