"""The events of a launch, as an observer that the engine has never heard of sees them."""

import functools
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from gpukit.backends import simulator
from gpukit.launchfile.reader import read_launch_file
from gpukit.sim.engine.events import EVENTS, Observer, combine
from gpukit.sim.launch import simulate
from tests.sim.kit import output, run, run_clean, wait_for

CASES = Path(__file__).parents[2] / "corpus" / "cases"


@pytest.fixture
def attach(monkeypatch):
    """Adds an observer to every later launch, and returns it."""

    def attach_observer(observer):
        monkeypatch.setattr(simulator, "simulate", functools.partial(simulate, extra_observers=[observer]))
        return observer

    return attach_observer


class WarpTrace(Observer):
    """The opcodes that each warp of the grid executes."""

    def on_launch(self, program, geometry):
        self.ops = program.ops
        self.block_warps = geometry.warps
        self.opcodes = defaultdict(list)

    def on_batch_start(self, first_block, blocks):
        self.first_warp = first_block * self.block_warps

    def on_issue(self, pc, threads, active):
        for warp in np.flatnonzero(active.bits).tolist():
            self.opcodes[self.first_warp + warp].append(self.ops[pc].instruction.opcode)


def recorder():
    """An observer that lists the name of every event."""

    def handler(name):
        return lambda self, *arguments: self.names.append(name)

    return type("Recorder", (Observer,), {"names": [], **{name: handler(name) for name in EVENTS}})()


def test_a_trace_follows_each_warp_through_branches_and_batches(attach):
    trace = attach(WarpTrace())
    body = """setp.eq.u32 p0, warp, 0; setp.eq.u32 p1, bid, 1;
        @p0 bra skip; popc.b32 r0, tid; skip: @p1 clz.b32 r0, tid;"""
    run_clean(body, grid=2, block=64, batch_threads=64)
    counts = {warp: (opcodes.count("popc.b32"), opcodes.count("clz.b32")) for warp, opcodes in trace.opcodes.items()}
    assert counts == {0: (0, 0), 1: (1, 0), 2: (0, 1), 3: (1, 1)}


COPY = "cp.async.ca.shared.global [own_tile], [own_x], 4;"
BULK_LOAD = f""".shared .align 8 .b64 gate; mbarrier.init.shared.b64 [gate], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [gate], 16;
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [x], 16, [gate]; {wait_for("gate")}"""
SEQUENCES = {
    "release": ("st.release.gpu.global.u32 [own_x], 0;", "fence store"),
    "atomic": ("red.global.add.u32 [own_x], 1;", "atomic"),
    "whole barrier": ("bar.warp.sync -1; bar.sync 0;", "member_masks warp_barrier block_barrier"),
    "counted barrier": ("bar.sync 1, 32;", "barrier_reach barrier_arrive barrier_complete"),
    "cp.async": (f"{COPY} cp.async.wait_all;", "copy_source_read cp_async_request cp_async_start write_complete"),
    "bulk load": (
        BULK_LOAD,
        "mbarrier_init mbarrier_use mbarrier_arrive "
        "copy_source_read bulk_request mbarrier_use bulk_write_start "
        "mbarrier_use mbarrier_complete_tx mbarrier_phase_complete mbarrier_use mbarrier_wait",
    ),
}


@pytest.mark.parametrize(("body", "expected"), SEQUENCES.values(), ids=SEQUENCES)
def test_the_order_of_events(attach, body, expected):
    names = attach(recorder()).names
    run_clean(body, {"x": np.zeros(4, "u4")}, block=1)
    others = [name.removeprefix("on_") for name in names if name != "on_issue"]
    # The load is that of the parameter x.
    assert others == ["launch", "batch_start", "registers", "load", *expected.split(), "exit", "batch_end"]


def test_a_fault_ends_the_events_before_the_access(attach):
    names = attach(recorder()).names
    assert run("st.global.u32 [own_x+4], 0;", {"x": output(32)}).kinds == ["out-of-bounds"]
    assert names[-1] == "on_issue"
    assert "on_store" not in names


def test_every_event_happens(attach):
    names = attach(recorder()).names
    for body, _ in [*SEQUENCES.values(), (COPY, "")]:
        run(body, {"x": np.zeros(4, "u4")}, block=1)
    for case in ("cluster-matmul", "cluster-relay", "cluster-softmax", "hopper-bulk-reduce", "hopper-tma-device-maps"):
        file = read_launch_file(CASES / case)
        assert simulator.Simulator().run(file.plan, file.buffers).findings == []
    assert set(names) == EVENTS


def test_observers_hear_an_event_in_their_order():
    heard = []

    class Listener(Observer):
        def on_batch_start(self, first_block, blocks):
            heard.append((self, first_block, blocks))

    first = Listener()
    second = Listener()
    combine([first, Observer(), second]).on_batch_start(4, 2)
    assert heard == [(first, 4, 2), (second, 4, 2)]


def test_a_misspelt_event_is_refused():
    class Misspelt(Observer):
        def on_lode(self, accesses):
            pass

    with pytest.raises(TypeError, match="Misspelt handles events that do not exist: on_lode"):
        combine([Misspelt()])
