"""Synchronisation that nearly suffices: one lane acts for others, a flag lacks a fence, or a wait may come late."""

import functools

import numpy as np
import pytest

from tests.sim.kit import check_twins, run, twins, wait_for, without

SYNCWARP, CONVERGED = "bar.warp.sync -1;", "only if a warp stays converged"
START = """.shared .align 8 .b64 full, empty; setp.eq.u32 p7, tid, 0; setp.eq.u32 p0, warp, 0; setp.eq.u32 p1, warp, 1;
    @p7 mbarrier.init.shared.b64 [full], 1; @p7 mbarrier.init.shared.b64 [empty], 1;
    st.shared.u32 [own_tile], 0; bar.sync 0;\n"""
SHUFFLE = "shfl.sync.idx.b32 r3, tid, 0, 31, -1;"  # the lanes wait for each other, but it orders no memory
PUT = "st.shared.u32 [own_tile], 7;"


def get(distance):
    """Reads the word of another thread."""
    return f"xor.b32 r1, own_tile, {4 * distance}; ld.shared.u32 r0, [r1];"


def arrive(gate):
    return f"mbarrier.arrive.shared.b64 _, [{gate}];"


def in_one_block(body, **options):
    return run(START + body, block=96, **options)


HALVES = "setp.lt.u32 p2, lane, 16; selp.b32 r2, 0xffff, 0xffff0000, p2; bar.warp.sync r2;"
HANDOVER = f"""@p1 bra take; @!p0 ret; {PUT} {SYNCWARP} @p7 {arrive("full")} ret;
    take: setp.ne.u32 p2, lane, 0; @p2 bra follow; {wait_for("full")} follow: bar.warp.sync 0xffffffff; {get(32)}"""
# Warps 0 and 1 wait for each phase of `full`, and thread 0 then lets thread 64 begin the next.
ROUNDS = f"""setp.eq.u32 p2, warp, 2; @p2 bra produce;
    {wait_for("full")} bar.sync 1, 64; @p7 {arrive("empty")} ret;
    produce: setp.ne.u32 p2, lane, 0; @p2 ret; {arrive("full")} {wait_for("empty")} {arrive("full")}"""
BRANCHES = "@p0 bra first; neg.s32 r0, tid; {0} bra end; first: not.b32 r0, tid;\n {0} end:"
REUSE = "@p7 st.shared.u32 [full+4], 1;"


@twins(
    half_a_warp_meets=(f"{PUT} {HALVES} {get(8)}", f"{PUT} {HALVES} {get(16)}", "race warning", CONVERGED),
    one_lane_arrives_for_all=(*without(HANDOVER, SYNCWARP), "race warning", CONVERGED),
    one_lane_waits_for_all=(*without(HANDOVER, "bar.warp.sync 0xffffffff;", SHUFFLE), "race warning", CONVERGED),
    nobody_waits=(*without(HANDOVER, wait_for("full")), "race", "nothing ordering them"),
    a_barrier_in_each_branch=(
        BRANCHES.format("barrier.sync 0;"),
        BRANCHES.format("bar.sync 0;"),
        "deadlock warning",
        "different barrier instructions",
    ),
    an_mbarrier_is_overwritten=(
        f"@p7 {arrive('full')} {REUSE}",
        f"{REUSE} @p7 {arrive('full')}",
        "uninitialized",
        "an ordinary store has overwritten",
    ),
    an_mbarrier_is_not_set_up_again=(
        *without(f"{REUSE} @p7 mbarrier.init.shared.b64 [full], 2; @p7 {arrive('full')}", "[full], 2", "[empty], 2"),
        "uninitialized",
        "an ordinary store has overwritten",
    ),
)
def test_within_a_block(right, wrong, kind, words):
    check_twins(in_one_block, right, wrong, kind, words)


def test_a_phase_must_not_end_before_every_warp_has_seen_the_last():
    right, wrong = without(ROUNDS, "bar.sync 1, 64;")
    assert in_one_block(right).kinds == []
    finding = in_one_block(wrong).finding
    assert (finding.kind, finding.severity, finding.sites[0].thread) == ("race", "warning", (32, 0, 0))
    assert "may miss a phase" in finding.message


def in_blocks(body, blocks, **options):
    buffers = {"data": np.zeros(64 * blocks, "u4"), "flags": np.zeros(4, "u4")}
    return run("setp.eq.u32 p7, tid, 0; setp.eq.u32 p0, bid, 0;" + body, buffers, grid=blocks, block=64, **options)


def poll(offset=0):
    return f"{{ again: ld.relaxed.gpu.global.u32 r0, [flags+{offset}]; setp.eq.u32 p6, r0, 0; @p6 bra again; }}"


RELEASE, ACQUIRE = "fence.release.gpu;", "fence.acquire.gpu;"
WRITE, READ = "st.global.u32 [own_data], 7;", "mad.wide.u32 d0, tid, 4, data; ld.global.u32 r1, [d0];"
# Block 0 writes the data and raises a flag. Thread 0 of block 1 sees that, and its block reads the data.
SEND = f"{WRITE} bar.sync 1; @!p7 ret; {RELEASE} st.relaxed.gpu.global.u32 [flags], 1;"
RECEIVE = f"@!p7 bra read; {poll()} {ACQUIRE} read: bar.sync 0; {READ}"
MESSAGE = f"@!p0 bra receive; {SEND} ret; receive: {RECEIVE}"
EARLY_FLAG = "@p7 st.relaxed.gpu.global.u32 [flags+4], 1;"
TICKET = f"""{WRITE} membar.gl; bar.sync 1; @p7 atom.global.add.u32 r0, [flags], 1; @p7 st.shared.u32 [tile], r0;
    bar.sync 0; ld.shared.u32 r0, [tile]; setp.eq.u32 p1, r0, 0; @p1 ret; membar.gl; {READ}"""
COUNT = "red.relaxed.{}.global.add.u32 [{}], 1;"


@twins(
    no_release=(*without(MESSAGE, RELEASE), "race", "nothing ordering them"),
    an_acquire_does_not_release=(*without(MESSAGE, RELEASE, ACQUIRE), "race", "nothing ordering them"),
    no_acquire=(*without(MESSAGE, ACQUIRE), "race warning", "read with no acquire"),
    a_release_does_not_acquire=(*without(MESSAGE, ACQUIRE, RELEASE), "race warning", "read with no acquire"),
    an_acquire_within_the_block=(*without(MESSAGE, ACQUIRE, "membar.cta;"), "race warning", "read with no acquire"),
    an_acquire_before_the_read=(
        *without(MESSAGE, f"{poll()} {ACQUIRE}", ACQUIRE + poll()),
        "race warning",
        "no acquire",
    ),
    the_sender_leaves_a_warp_behind=(*without(MESSAGE, "bar.sync 1;", SYNCWARP), "race", "nothing ordering them"),
    the_receiver_leaves_a_warp_behind=(*without(MESSAGE, "bar.sync 0;", SYNCWARP), "race", "nothing ordering them"),
    another_flag=(
        *without(MESSAGE.replace(WRITE, EARLY_FLAG + WRITE), poll(), poll(4)),
        "race",
        "nothing ordering them",
    ),
    counted_before_the_block_is_done=(*without(TICKET, "bar.sync 1;"), "race", "nothing ordering them"),
    atomics_of_one_block=(COUNT.format("gpu", "flags"), COUNT.format("cta", "flags"), "race warning", "scope"),
    one_atomic_of_one_block=(
        COUNT.format("cta", "own_data") + "@!p0 " + COUNT.format("gpu", "data+256"),
        COUNT.format("cta", "own_data") + "@!p0 " + COUNT.format("gpu", "data"),
        "race warning",
        "only the scope of its block",
    ),
)
@pytest.mark.parametrize("batch_threads", [64, 128])
def test_between_blocks(right, wrong, kind, words, batch_threads):
    check_twins(functools.partial(in_blocks, blocks=2, batch_threads=batch_threads), right, wrong, kind, words)


@pytest.mark.parametrize("batch_threads", [64, 192])
def test_order_passes_through_a_second_flag(batch_threads):
    relay = f"@!p7 ret; {poll()} membar.gl; st.relaxed.gpu.global.u32 [flags+8], 1; ret;"
    receive = RECEIVE.replace(poll(), poll(8))
    body = f"setp.eq.u32 p1, bid, 1; @p1 bra relay; @!p0 bra receive; {SEND} ret; relay: {relay} receive: {receive}"
    launch = functools.partial(in_blocks, blocks=3, batch_threads=batch_threads)
    check_twins(launch, *without(body, RELEASE), "race", "nothing ordering them")


@pytest.mark.parametrize(
    "access", ["st.shared.u64 [raw], 1;", "cp.async.ca.shared.global [raw], [x], 8; cp.async.wait_all;"]
)
def test_a_shared_variable_has_only_the_alignment_that_its_neighbours_leave(access):
    def launch(declarations, **options):
        return run(
            f"st.shared.u8 [marks], 1; {access}", {"x": np.zeros(2, "u4")}, block=1, before=declarations, **options
        )

    wrong = ".shared .b8 marks[3]; .shared .b8 raw[16];"
    for right in (wrong.replace(".b8 raw", ".align 8 .b8 raw"), wrong.replace("[3]", "[8]")):
        check_twins(launch, right, wrong, "misaligned warning", "__align__(8)")
