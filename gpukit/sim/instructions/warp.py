"""Warp collectives

Each waits until its members have arrived or exited. None of them orders memory.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.decode import UNDEFINED, Decoder, Reader, Step, form
from gpukit.sim.threads import LANES, Threads, lane_bits
from gpukit.targets import WARP

if TYPE_CHECKING:
    from gpukit.sim.batch import Batch

_LANE = LANES.astype(np.int32)
# The source lane, from this lane, operand b and the segment mask.
_SHUFFLES: dict[str, Callable[[Array, Array], Array]] = {
    "up": lambda b, segment: _LANE - b,
    "down": lambda b, segment: _LANE + b,
    "bfly": lambda b, segment: _LANE ^ b,
    "idx": lambda b, segment: _LANE & segment | b & ~segment,
}
_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "ballot": lambda ayes, voters: ayes,
    "any": lambda ayes, voters: ayes != 0,
    "all": lambda ayes, voters: ayes == voters,
    "uni": lambda ayes, voters: (ayes == 0) | (ayes == voters),
}
_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _members(ins: Decoder) -> Reader:
    ins.members = ins.source(ins.instruction.operands[-1], "u32")
    return ins.members


def _peers(batch: "Batch", threads: Threads, members: Reader) -> Array:
    """For each thread, the lanes that take part with it."""
    peers: Array = threads.bits.repeat(WARP) & members(batch.registers)
    return peers


def _by_lane(values: Array) -> Array:
    return values.reshape(-1, WARP) if len(values) > 1 else values.reshape(1, 1)


@form("shfl.sync", "b32", " ".join(_SHUFFLES))
def shuffle(ins: Decoder) -> Step:
    target, *sources, _ = ins.operands(5)
    mode = ins.choice(_SHUFFLES)
    read, read_lane, read_bounds = (ins.source(operand, "s32") for operand in sources)
    write, write_valid = ins.dest_pair(target, "b32")
    _members(ins)

    def step(batch: "Batch", threads: Threads) -> None:
        b, bounds = _by_lane(read_lane(batch.registers)) & 31, _by_lane(read_bounds(batch.registers))
        segment = bounds >> 8 & 31
        lane, limit = _SHUFFLES[mode](b, segment), _LANE & segment | bounds & 31 & ~segment
        valid = lane >= limit if mode == "up" else lane <= limit
        lane = np.where(valid, lane, _LANE)
        values = batch.full(read(batch.registers))
        if threads.count < batch.size:  # what an absent lane gives is undefined
            values = np.where(threads.mask, values, UNDEFINED[32].view(np.int32))
        values = values.reshape(-1, WARP)
        moved = values.take(lane[0], axis=1) if len(lane) == 1 else np.take_along_axis(values, lane, axis=1)
        write(batch.registers, moved.ravel(), threads)
        if not isinstance(target, str):
            write_valid(batch.registers, np.broadcast_to(valid, values.shape).ravel(), threads)

    return step


@form("vote.sync", "b32", "ballot")
@form("vote.sync", "pred", "all any uni")
def vote(ins: Decoder) -> Step:
    target, source, _ = ins.operands(3)
    decide = _VOTES[ins.choice(("ballot",) if ins.type == "b32" else ("all", "any", "uni"))]
    read, write, members = ins.source(source, "pred"), ins.dest(target, ins.type), _members(ins)

    def step(batch: "Batch", threads: Threads) -> None:
        voters = _peers(batch, threads, members)
        ayes = lane_bits(batch.full(read(batch.registers))).repeat(WARP) & voters
        write(batch.registers, decide(ayes, voters), threads)

    return step


@form("match", "b32 b64", "any all sync")
def match(ins: Decoder) -> Step:
    target, source, _ = ins.operands(3)
    read, (write, write_all), members = (
        ins.source(source, ins.type),
        ins.dest_pair(target, "b32"),
        _members(ins),
    )
    needs_all = ins.choice(("any", "all")) == "all"

    def step(batch: "Batch", threads: Threads) -> None:
        values, peers = batch.full(read(batch.registers)).reshape(-1, WARP), _peers(batch, threads, members)
        equal = lane_bits((values[:, :, None] == values[:, None, :]).ravel()) & peers
        write(batch.registers, equal * (equal == peers) if needs_all else equal, threads)
        write_all(batch.registers, equal == peers, threads)

    return step


@form("redux.sync", "b32", "and or xor")
@form("redux.sync", "u32 s32", "add min max")
def reduce(ins: Decoder) -> Step:
    target, source, _ = ins.operands(3)
    name = ins.choice(_REDUCTIONS)
    read, write, members = ins.source(source, ins.type), ins.dest(target, ins.type), _members(ins)

    def step(batch: "Batch", threads: Threads) -> None:
        own = batch.full(read(batch.registers))
        present = _peers(batch, threads, members)[:, None] >> LANES & 1 != 0
        neutral = 0 if name in ("add", "xor") else own[:, None]
        terms = np.where(present, own.reshape(-1, WARP).repeat(WARP, axis=0), neutral)
        write(batch.registers, _REDUCTIONS[name].reduce(terms, axis=1, dtype=own.dtype), threads)

    return step


@form("activemask", "b32")
def active_mask(ins: Decoder) -> Step:
    write = ins.dest(ins.operands(1)[0], "b32")
    return lambda batch, threads: write(batch.registers, threads.bits.repeat(WARP), threads)


@form("elect.sync")
def elect(ins: Decoder) -> Step:
    (write_lane, write_chosen), members = ins.dest_pair(ins.operands(2)[0], "u32"), _members(ins)

    def step(batch: "Batch", threads: Threads) -> None:
        peers = _peers(batch, threads, members)
        lowest = np.bitwise_count(~peers & peers - 1).astype(np.uint32)
        write_lane(batch.registers, lowest, threads)
        write_chosen(batch.registers, (lowest.reshape(-1, WARP) == LANES).ravel(), threads)

    return step
