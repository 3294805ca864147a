"""Warp collectives

Each waits until its members have arrived or exited. None of them orders memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpukit.dtypes import Array
from gpukit.ptx import ir
from gpukit.sim.engine.batch import Step
from gpukit.sim.engine.collective import Collective
from gpukit.sim.engine.registers import UNDEFINED
from gpukit.sim.engine.threads import LANES, Threads, lane_bits
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.targets import WARP

_LANE = LANES.astype(np.int32)
# The source lane, from this lane, operand b and the segment mask.
_SHUFFLES: dict[str, Callable[[Array, Array], Array]] = {
    "up": lambda b, segment: _LANE - b,
    "down": lambda b, segment: _LANE + b,
    "bfly": lambda b, segment: _LANE ^ b,
    "idx": lambda b, segment: _LANE & segment | b & ~segment,
}
# The result, from the mask of lanes that vote true and the mask of all that vote.
_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "ballot": lambda true_votes, voters: true_votes,
    "any": lambda true_votes, voters: true_votes != 0,
    "all": lambda true_votes, voters: true_votes == voters,
    "uni": lambda true_votes, voters: (true_votes == 0) | (true_votes == voters),
}
_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _collective(
    ins: Decoder, source_types: Sequence[str], result_types: Sequence[str], exchange: Callable[..., Sequence[Array]]
) -> Collective:
    """The operands are a destination, or a pair of them, then the sources, then the member mask."""
    target, *sources = ins.operands(len(source_types) + 2)
    readers = ins.sources(sources, [*source_types, "u32"])
    paired = len(result_types) == 2 and isinstance(target, ir.Pair)
    ins.op.members = readers[-1]
    writers = ins.dest_pair(target, result_types[0]) if paired else [ins.dest(target, result_types[0])]
    return Collective(readers, writers, exchange)


def _participants(threads: Threads, members: Array) -> Array:
    """For each thread, a mask of the lanes that take part with it."""
    participants: Array = threads.bits.repeat(WARP) & members
    return participants


def _by_lane(values: Array) -> Array:
    """A register as [warp, lane], or as [1, 1] if all threads agree."""
    return values.reshape(-1, WARP) if len(values) > 1 else values.reshape(1, 1)


def _by_warp(threads: Threads, values: Array) -> Array:
    """A register as [warp, lane], even if all threads agree."""
    return (values.repeat(len(threads.mask)) if len(values) == 1 else values).reshape(-1, WARP)


@form("shfl.sync", "b32", " ".join(_SHUFFLES))
def shuffle(ins: Decoder) -> Step:
    mode = ins.choice(_SHUFFLES)

    def route(b: Array, c: Array) -> tuple[Array, Array]:
        """The lane that each reads, and whether that is the one that it asked for."""
        bounds = _by_lane(c)
        segment = bounds >> 8 & 31
        lane = _SHUFFLES[mode](_by_lane(b) & 31, segment)
        limit = _LANE & segment | bounds & 31 & ~segment
        valid = lane >= limit if mode == "up" else lane <= limit
        return np.where(valid, lane, _LANE), valid

    def exchange(threads: Threads, values: Array, b: Array, c: Array, _: Array) -> Sequence[Array]:
        lane, valid = route(b, c)
        if threads.count < len(threads.mask):  # what an absent lane gives is undefined
            values = np.where(threads.mask, values, UNDEFINED[32].view(np.int32))
        values = _by_warp(threads, values)
        moved = values.take(lane[0], axis=1) if len(lane) == 1 else np.take_along_axis(values, lane, axis=1)
        return moved, np.broadcast_to(valid, values.shape)

    collective = _collective(ins, ["s32"] * 3, ["b32", "pred"], exchange)
    return replace(collective, source_lanes=lambda values, b, c, members: route(b, c)[0])


@form("vote.sync", "b32", "ballot")
@form("vote.sync", "pred", "all any uni")
def vote(ins: Decoder) -> Step:
    decide = _VOTES[ins.choice(("ballot",) if ins.type == "b32" else ("all", "any", "uni"))]

    def exchange(threads: Threads, votes: Array, members: Array) -> Sequence[Array]:
        voters = _participants(threads, members)
        return [decide(lane_bits(votes & threads.mask).repeat(WARP) & voters, voters)]

    return _collective(ins, ["pred"], [ins.type], exchange)


@form("match", "b32 b64", "any all sync")
def match(ins: Decoder) -> Step:
    needs_all = ins.choice(("any", "all")) == "all"

    def exchange(threads: Threads, values: Array, members: Array) -> Sequence[Array]:
        values = _by_warp(threads, values)
        participants = _participants(threads, members)
        equal = lane_bits((values[:, :, None] == values[:, None, :]).ravel()) & participants
        all_equal = equal == participants
        return np.where(all_equal, equal, 0) if needs_all else equal, all_equal

    return _collective(ins, [ins.type], ["b32", "pred"], exchange)


@form("redux.sync", "b32", "and or xor")
@form("redux.sync", "u32 s32", "add min max")
def reduce(ins: Decoder) -> Step:
    name = ins.choice(_REDUCTIONS)

    def exchange(threads: Threads, values: Array, members: Array) -> Sequence[Array]:
        values = _by_warp(threads, values)
        present = _participants(threads, members)[:, None] >> LANES & 1 != 0
        # An absent lane counts as 0, or as the thread's own value where a repeat changes nothing.
        neutral = 0 if name in ("add", "xor") else values.reshape(-1, 1)
        terms = np.where(present, values.repeat(WARP, axis=0), neutral)
        return [_REDUCTIONS[name].reduce(terms, axis=1, dtype=values.dtype)]

    return _collective(ins, [ins.type], [ins.type], exchange)


@form("activemask", "b32")
def active_mask(ins: Decoder) -> Step:
    write = ins.dest(ins.operands(1)[0], "b32")
    return lambda batch, threads: write(batch.registers, threads.bits.repeat(WARP), threads)


@form("elect.sync")
def elect(ins: Decoder) -> Step:
    def exchange(threads: Threads, members: Array) -> Sequence[Array]:
        participants = _participants(threads, members)
        lowest = np.bitwise_count(~participants & participants - 1).astype(np.uint32)
        return lowest, lowest.reshape(-1, WARP) == LANES

    return _collective(ins, [], ["u32", "pred"], exchange)
