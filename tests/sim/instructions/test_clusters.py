"""Clusters: who is in one, what their barrier orders, and the use of each other's shared memory."""

import itertools

import numpy as np
import pytest

from gpukit.errors import InputError
from tests.sim.kit import ORDERS, check_twins, output, per_thread, run, run_clean, twins, wait_for, without

PAIR = ".reqnctapercluster 2"
START = """.shared .align 8 .b64 gate; setp.eq.u32 p7, tid, 0; mov.u32 r1, %cluster_ctarank; setp.eq.u32 p5, r1, 0;
    xor.b32 r2, r1, 1; mapa.shared::cluster.u32 r3, own_tile, r2; mapa.shared::cluster.u32 r4, gate, r2;\n"""
WAIT = "barrier.cluster.wait;"
MEET, GREET = f"barrier.cluster.arrive; {WAIT}", f"barrier.cluster.arrive.relaxed; {WAIT}"
PUT, FETCH, PUSH = (
    "st.shared.u32 [own_tile], gid;",
    "ld.shared::cluster.u32 r0, [r3];",
    "st.shared::cluster.u32 [r3], gid;",
)
GET, PASS = "ld.shared.u32 r0, [own_tile];", wait_for("gate")
ARRIVE = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [r4];"
INIT_FENCE, COUNTED = "fence.mbarrier_init.release.cluster;", "mbarrier::complete_tx::bytes"


def gate(count):
    return f"@p7 mbarrier.init.shared.b64 [gate], {count}; {INIT_FENCE} {GREET}"


def expect(size):
    return f"@p7 mbarrier.arrive.expect_tx.shared.b64 _, [gate], {size};"


def launch(body, **options):
    return run(START + body, {"x": np.arange(64, dtype="u4")}, grid=4, block=64, directives=PAIR, **options)


def test_special_registers():
    grid, cluster = (4, 6, 2), (2, 3, 1)
    names = [
        f"%{name}.{axis}" for name in ("clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid") for axis in "xyz"
    ]
    body = """mov.u32 r1, %ctaid.y; mov.u32 r2, %ctaid.z; mad.lo.u32 r1, r2, 6, r1; mad.lo.u32 r1, r1, 4, bid;
        mad.wide.u32 d0, r1, 56, out;"""
    for at, name in enumerate([*names, "%cluster_ctarank", "%cluster_nctarank"]):
        body += f"mov.u32 r0, {name}; st.global.u32 [d0+{4 * at}], r0;"
    result = run_clean(
        body, {"out": output((48, 14))}, grid=grid, block=1, directives=".reqnctapercluster 2, 3", batch_threads=256
    )
    assert result["out"].tolist() == [
        [x // 2, y // 3, z, 2, 2, 2, x % 2, y % 3, 0, *cluster, x % 2 + 2 * (y % 3), 6]
        for z, y, x in itertools.product(*map(range, grid[::-1]))
    ]


@pytest.mark.parametrize(
    ("directives", "cause"),
    [(".reqnctapercluster 3", "no multiple"), (".reqnctapercluster 16", "1 to 8"), (".explicitcluster", "no .reqncta")],
)
def test_a_launch_that_the_driver_would_refuse(directives, cause):
    with pytest.raises(InputError, match=cause):
        run("", grid=16, directives=directives)


GENERIC = "cvt.u64.u32 d0, own_tile; cvta.shared.u64 d0, d0; mapa.u64 d0, d0, r2;"
SEND = f"st.async.shared::cluster.{COUNTED}.u32 [r3], gid, [r4];"
LOOSE = f"""fence.release.sync_restrict::shared::cta.cluster; {ARRIVE.replace("release", "relaxed")}
    {PASS.replace("parity", "parity.relaxed.cluster")} fence.acquire.sync_restrict::shared::cluster.cluster;"""
EXCHANGES = {
    "load": f"{PUT} {MEET} {FETCH} {MEET}",
    "generic load": f"{PUT} {MEET} {GENERIC} ld.u32 r0, [d0]; {MEET}",
    "store": f"{GREET} {PUSH} {MEET} {GET}",
    "atomic": f"st.shared.u32 [own_tile], 0; {MEET} red.shared::cluster.add.u32 [r3], gid; {MEET} {GET}",
    "arrival": f"{gate(64)} {PUSH} {ARRIVE} {PASS} {GET}",
    "fences": f"{gate(64)} {PUT} {LOOSE} {FETCH} {MEET}",
    "st.async": f"{gate(1)} {expect(256)} {SEND} {PASS} {GET}",
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("body", EXCHANGES.values(), ids=EXCHANGES)
def test_two_blocks_trade_words(body, order):
    got = per_thread(START + body, grid=6, block=64, directives=PAIR, order=order, batch_threads=256)
    assert got == [gid ^ 64 for gid in range(384)]


def test_the_rank_and_space_of_a_mapped_address():
    body = f"""{START} {GENERIC} getctarank.u64 r0, d0; getctarank.shared::cluster.u32 r5, own_tile;
        mad.lo.u32 r0, r5, 10, r0; isspacep.shared::cluster p0, d0; isspacep.shared p1, d0;
        @p0 add.u32 r0, r0, 100; @p1 add.u32 r0, r0, 1000;"""
    assert per_thread(body, grid=2, block=1, directives=PAIR) == [101, 110]


MULTICAST = f"@p0 cp.async.bulk.shared::cluster.global.{COUNTED}.multicast::cluster [tile], [x], 256, [gate], 3;"
SHARED = f"{gate(1)} and.pred p0, p5, p7; {expect(256)} {MULTICAST} {PASS} {GET}"
AGAIN = f"{expect(256)} {MULTICAST} {wait_for('gate', 1)}"


def test_a_multicast_reaches_both_blocks_and_is_fetched_once():
    buffers = {"x": np.arange(64, dtype="u4"), "out": output(256)}
    body = f"{START} {SHARED} st.global.u32 [own_out], r0;"
    result = run_clean(body, buffers, grid=4, block=64, directives=PAIR, count=True)
    assert result["out"].tolist() == [*range(64)] * 4
    assert result.simulation.counters.by_buffer["x", "load"]["bytes"] == 2 * 256


@twins(
    a_block_barrier_is_not_enough=(
        *without(f"{GREET} {PUT}  {MEET} {FETCH} {MEET}", f"  {MEET}", "bar.sync 0;"),
        "race",
        "two blocks",
    ),
    a_relaxed_arrival_orders_nothing=(
        *without(EXCHANGES["load"], f"{PUT} {MEET}", f"{PUT} {GREET}"),
        "race",
        "two blocks",
    ),
    unless_it_is_fenced=(
        *without(f"{PUT} fence.acq_rel.cluster; {GREET} {FETCH} {MEET}", "fence.acq_rel.cluster;"),
        "race",
        "two blocks",
    ),
    a_relaxed_wait_needs_a_fence=(
        *without(EXCHANGES["fences"], "fence.acquire.sync_restrict::shared::cluster.cluster;"),
        "race",
        "two blocks",
    ),
    written_between_arriving_and_waiting=(
        *without(EXCHANGES["load"], f"{PUT} {MEET}", f"barrier.cluster.arrive; {PUT} {WAIT}"),
        "race",
        "two blocks",
    ),
    overwritten_while_read=(
        *without(f"{EXCHANGES['load']} {PUT} {MEET}", f"{FETCH} {MEET}", f"{FETCH} bar.sync 0;"),
        "race",
        "two blocks",
    ),
    peer_not_started=(*without(EXCHANGES["store"], GREET), "race", "may not have started"),
    exits_while_read=(*without(EXCHANGES["load"], f"{FETCH} {MEET}", FETCH), "race", "may exit"),
    exits_before_an_arrival=(f"{gate(64)} {ARRIVE} {PASS}", f"{gate(64)} {ARRIVE}", "race", "may exit"),
    a_block_that_has_left_has_arrived=(
        f"{GREET} @p5 {PUSH} @p5 ret; {MEET} {GET}",
        f"{GREET} @p5 ret; {MEET} {PUSH}",
        "race",
        "may exit",
    ),
    init_not_fenced=(*without(EXCHANGES["arrival"], INIT_FENCE), "race", "mbarrier.init"),
    remote_count_of_one_block=(
        *without(
            f"{gate(2)} @p7 {ARRIVE} @p7 mbarrier.arrive.shared.b64 _, [gate]; {PASS} {MEET}", "[gate], 2", "[gate], 1"
        ),
        "race",
        "count too low",
    ),
    st_async_read_early=(*without(EXCHANGES["st.async"], f"{PASS} {GET}", f"{MEET} {GET} {PASS}"), "race", "in flight"),
    st_async_with_its_own_mbarrier=(*without(EXCHANGES["st.async"], "gid, [r4]", "gid, [gate]"), "trap", "one block"),
    no_such_rank=(
        *without(EXCHANGES["load"], FETCH, f"mapa.shared::cluster.u32 r3, r3, 2; {FETCH}"),
        "out-of-bounds",
        "rank 2",
    ),
    a_block_level_load=(
        *without(EXCHANGES["load"], "ld.shared::cluster", "ld.shared"),
        "out-of-bounds",
        "only its own",
    ),
    arriving_twice=(*without(f"{MEET}  {GREET}", f"{WAIT}  "), "trap", "second"),
    waiting_without_arriving=(MEET, WAIT, "deadlock", "never completes"),
    multicast_beyond_the_cluster=(*without(SHARED, "[gate], 3", "[gate], 7"), "out-of-bounds", "mask"),
    multicast_to_a_block_that_leaves=(*without(SHARED, f"{PASS} {GET}", f"@!p5 ret; {PASS}"), "race", "exits"),
    multicast_over_a_peers_reads=(
        *without(f"{SHARED} fence.proxy.async;  {MEET} {AGAIN}", f"  {MEET}", "bar.sync 0;"),
        "race",
        "shared memory",
    ),
)
def test_findings(right, wrong, kind, words):
    check_twins(launch, right, wrong, kind, words)


def test_a_finding_names_blocks_by_their_place_in_the_grid():
    body = "mov.u32 r0, %ctaid.y; setp.eq.u32 p0, r0, 1; setp.eq.and.u32 p0, bid, 2, p0; @p0 trap;"
    assert run(body, grid=(4, 2), directives=".reqnctapercluster 2, 2").finding.sites[0].block == (2, 1, 0)
