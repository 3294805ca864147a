"""The nest with no shared memory, for operands that are hardly reused: matrix-vector and outer
products, depthwise filters, and batches of tiny matrices."""

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

from gpukit.dtypes import I32
from gpukit.ops.contract.access import View, commit
from gpukit.ops.contract.frame import Frame, NestSpec, Place, Steps, assign_states
from gpukit.ops.contract.nest import Group
from gpukit.ops.contract.semirings import State
from gpukit.ptx.builder import Built
from gpukit.ptx.values import Value, all_of, assign, minimum
from gpukit.ptx.warp import vote
from gpukit.tiles.rows import merge_lanes

THREADS = 128
TERMS_IN_FLIGHT = 9


@dataclass(frozen=True)
class Block:
    """A team's accumulators, and how it walks the depth."""

    order: Group = ()  # the output's axes, as teams are numbered
    row: str = ""
    rows: int = 1
    column: str = ""
    columns: int = 1
    lanes: int = 1  # that share the depth
    run: int = 1  # neighbouring terms that a lane takes together
    unroll: int = 1
    filter: tuple[int, ...] | None = None  # the depth's extents, where it is unrolled
    rolled: str = ""  # an axis of a large filter that stays a loop, or ptxas would start more reads than it can hold

    @property
    def spans(self) -> dict[str, int]:
        return {self.row: self.rows, self.column: self.columns}

    @property
    def step(self) -> int:
        return self.lanes * self.run * self.unroll if self.filter is None else max(math.prod(self.filter), 1)


def _terms(
    frame: Frame, block: Block, first: Value, own: Value, stop: Value
) -> list[tuple[list[Place], list[tuple[Steps, int]]]]:
    """One step's terms, in groups that are read together. Each has its distance from `first + own`."""
    depth = frame.spec.depth
    if block.filter is not None:
        grid = (dict(zip(depth, at, strict=True)) for at in itertools.product(*map(range, block.filter)))
        return [([], [(steps, distance) for distance, steps in enumerate(grid) if not steps.get(block.rolled)])]
    distances, fastest = range(0, block.step, block.lanes * block.run), depth[-1]
    return [
        ([place], [({fastest: steps.get(fastest, 0) + at}, distance + at) for at in range(block.run)])
        for distance, (place, steps) in zip(distances, frame.along("depth", first, own, distances, stop), strict=True)
    ]


def _add_step(
    frame: Frame, block: Block, places: list[Place], states: Sequence[State], first: Value, stop: Value, guarded: bool
) -> Sequence[State]:
    spec = frame.spec
    cells = [{block.row: row, block.column: column} for row in range(block.rows) for column in range(block.columns)]
    terms, own = [], (frame.k.thread % block.lanes * block.run).to(frame.index)
    for deep, group in _terms(frame, block, first, own, stop):
        a, b = (View(frame, operand, places + deep, guarded) for operand in (spec.left, spec.right))
        terms += [(a, b, [{**cell, **steps} for cell in cells], distance) for steps, distance in group]
    together = len(terms) if block.filter is None else TERMS_IN_FLIGHT
    for start in range(0, len(terms), together):
        for a, b, reads, _ in terms[start : start + together]:
            for view, steps in itertools.product((a, b), reads):
                view.request(steps)
        for a, b, reads, distance in terms[start : start + together]:
            states = [
                frame.sums.add(state, a.element(steps), b.element(steps), first + own + distance)
                for state, steps in zip(states, reads, strict=True)
            ]
    return states


@cache
def direct(spec: NestSpec, block: Block) -> Built:
    """A team seeds a block of accumulators, folds the terms into it straight from global memory, and commits it."""
    teams = THREADS // block.lanes
    how = f"{block.rows} x {block.columns} results to a team of {block.lanes}"
    frame = Frame(spec, THREADS, how, f"ceil(teams / {teams})", registers=255 if block.filter else 128)
    k, lane = frame.k, (frame.k.thread % block.lanes).to(frame.index)
    team = k.block.to(frame.index) * teams + (k.thread // block.lanes).to(frame.index)
    last = frame.parameter("teams") - 1
    tile, part = frame.part_of_depth(minimum(team, last))
    corner = frame.locate(block.order, tile, block.spans)
    places = [
        Place({axis: at}, frame.extent(axis) - at if block.spans.get(axis, 1) > 1 else None)
        for axis, at in corner.items()
    ]
    sums = [frame.seeded() for _ in range(block.rows * block.columns)]

    inside = all_of(*(View(frame, operand, places).is_inside(block.spans) for operand in (spec.left, spec.right)))
    inside = inside if inside is None else vote(inside, "all")

    def add(first: Value, guarded: bool) -> None:
        k.phase("Terms at an edge, each read guarded" if guarded else "Terms whose reads are all inside")
        with k.loop(0, frame.extent(block.rolled), at_least_once=True) if block.rolled else nullcontext() as line:
            if block.filter and line is not None:  # positions matter only for indices, which roll the first axis
                own, first = [*places, Place({block.rolled: line})], line * math.prod(block.filter[1:])
            else:
                own = places
            assign_states(sums, _add_step(frame, block, own, sums, first, part.stop, guarded))

    if block.filter is None:
        position = k.var(part.start)
        for guarded, end in ((False, part.whole_steps_end(block.step, inside)), (True, part.stop)):
            with k.loop(position, end, block.step) as first:
                add(first, guarded)
                position.set(first + block.step)
    else:
        with k.when(inside):
            add(part.start, guarded=False)
        if inside is not None:
            with k.otherwise():
                add(part.start, guarded=True)

    k.phase("Merge the lanes' sums, and commit")
    results = [frame.sums.finish(merge_lanes(frame.sums.merge, state, block.lanes)) for state in sums]
    with k.when((team <= last) & (lane == 0)):
        for row in range(block.rows):
            own = results[row * block.columns :][: block.columns]
            commit(frame, part.split, places, {block.row: row}, block.column, own)
    return k.finish()


@cache
def merge(spec: NestSpec, lanes: int) -> Built:
    """Adds up the parts of a split depth, in a fixed order, and commits."""
    teams = THREADS // lanes
    frame = Frame(spec, THREADS, "from its partial results", f"ceil(outputs / {teams})")
    k, sums, outputs = frame.k, frame.sums, frame.total("outputs")
    team, lane = k.block.to(frame.index) * teams + (k.thread // lanes).to(frame.index), k.thread % lanes
    types = (spec.working, I32)[: len(spec.results)]
    partials = [k.input(f"partial_{result.name}", dtype) for result, dtype in zip(spec.results, types, strict=True)]
    state = frame.seeded()
    with k.loop(lane, frame.parameter("splits", dtype=I32), lanes) as split:
        at = split.to(frame.index) * outputs + minimum(team, outputs - 1)
        assign(state, sums.merge(state, sums.resume(tuple(partial[at] for partial in partials))))
    result = sums.finish(merge_lanes(sums.merge, state, lanes))
    with k.when((team < outputs) & (lane == 0)):
        place = Place(frame.locate(spec.batch + spec.rows + spec.columns, team))
        commit(frame, None, [place], {}, "", [result])
    return k.finish()
