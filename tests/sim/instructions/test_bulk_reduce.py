"""Bulk reductions: their arithmetic, and what they may and may not meet while they are in flight."""

import numpy as np
import pytest

from gpukit.dtypes import BF16, dtype_of
from gpukit.errors import InputError
from gpukit.tensor_maps import TensorMap
from tests.sim.instructions.test_bulk_copy import COMMIT, FOUR, PROXY, PUT, READ, START, WRITTEN
from tests.sim.kit import check_twins, output, run, run_clean, twins, without

FILL = f"{START} ld.global.v4.u32 {FOUR}, [own_y]; {PUT} {PROXY} bar.sync 0;"


def plain(operation, size=64):
    return f"@p7 cp.reduce.async.bulk.global.shared::cta.bulk_group.{operation} [x], [box], {size};"


def tensor(operation):
    return f"@p7 cp.reduce.async.bulk.tensor.1d.global.shared::cta.{operation}.tile.bulk_group [map, {{0}}], [box];"


def map_of(x):
    return {"map": TensorMap("x", dtype_of(x), x.shape, (1,), x.shape)}


@pytest.mark.parametrize("through_map", [False, True])
@pytest.mark.parametrize(
    ("operation", "dtype", "expected"),
    [
        ("add.f32", "f4", np.add),
        ("add.noftz.bf16", BF16.numpy, np.add),
        ("add.u64", "u8", np.add),
        ("min.s32", "i4", np.minimum),
        ("min.u32", "u4", np.minimum),
        ("max.f16", "f2", np.maximum),
        ("inc.u32", "u4", lambda old, limit: np.where(old >= limit, 0, old + 1)),
        ("and.b64", "u8", np.bitwise_and),
    ],
)
def test_each_block_merges_its_values_into_what_was_there(operation, dtype, expected, through_map):
    x, *y = np.random.default_rng(0).integers(-40, 40, (4, 64 // np.dtype(dtype).itemsize)).astype(dtype)
    wanted = expected(expected(expected(x, y[0]), y[1]), y[2])
    reduction = tensor(operation.partition(".")[0]) if through_map else plain(operation)
    run_clean(
        f"{FILL} {reduction} {COMMIT} {READ}", {"x": x, "y": np.reshape(y, (12, -1))}, grid=3, block=4, maps=map_of(x)
    )
    np.testing.assert_array_equal(x, wanted)


def test_f32_flushes_subnormals_and_f16_keeps_them():
    for operation, dtype, kept in (("add.f32", "f4", 0), ("add.noftz.f16", "f2", 2)):
        x = np.full(64 // np.dtype(dtype).itemsize, np.finfo(dtype).smallest_subnormal)
        run_clean(f"{FILL} {plain(operation)} {COMMIT} {READ}", {"x": x, "y": x.reshape(4, -1).copy()}, block=4)
        assert (x == kept * np.finfo(dtype).smallest_subnormal).all()


def launch(body, x=None, **options):
    x = np.ones(16, "f4") if x is None else x
    maps = map_of(getattr(x, "array", x))
    return run(body, {"x": x, "y": np.ones((8, 4), "f4")}, **{"block": 4, "maps": maps, **options})


ADD = f"{FILL} {plain('add.f32')} {COMMIT}"
GET = "@p7 ld.global.u32 r0, [x+60];"


@twins(
    read_in_flight=(*without(f"{ADD} {WRITTEN} {GET}", WRITTEN, READ), "race", "in flight"),
    written_in_flight=(*without(f"{ADD} {WRITTEN} @p7 st.global.u32 [x], 0;", WRITTEN, READ), "race", "in flight"),
    the_second_of_two_is_in_flight=(
        *without(f"{ADD} {plain('add.f32')} {COMMIT} {WRITTEN} {GET} {READ}", WRITTEN, WRITTEN.replace("0", "1")),
        "race",
        "in flight",
    ),
    only_atomics_may_meet_it=(
        *without(f"{ADD} {READ} @p7 red.global.add.f32 [x], r4;", "red.global.add.f32", "st.global.f32"),
        "race",
        "in flight",
    ),
    only_the_issuer_waits=(
        *without(f"{ADD} {WRITTEN}  bar.sync 0; ld.global.u32 r0, [x];", "  bar.sync 0;"),
        "race",
        "atomic and read",
    ),
    staging_reused_early=(f"{ADD} {READ} bar.sync 0; {PUT}", f"{ADD} bar.sync 0; {PUT} {READ}", "race", "reading"),
    no_proxy_fence=(*without(f"{ADD} {READ}", PROXY), "race", "fence.proxy.async"),
    past_the_buffer=(*without(f"{ADD} {READ}", "[x]", "[x+16]"), "out-of-bounds", "outside 64"),
    no_such_tensor_type=(*without(f"{FILL} {tensor('add')} {COMMIT} {READ}", ".add.", ".min."), "trap", "of f32"),
)
def test_findings(right, wrong, kind, words):
    check_twins(launch, right, wrong, kind, words)


def test_another_blocks_clearing_races_with_it():
    clear = "setp.eq.u32 p0, bid, 0; and.pred p0, p0, p7; @p0 st.global.u32 [x], 0;"
    assert launch(f"{FILL} {clear} {plain('add.f32')} {COMMIT} {READ}", grid=2).kinds == ["race"]


def test_a_sum_that_nothing_has_cleared():
    assert launch(f"{ADD} {READ}", output(16, "f4")).kinds == ["uninitialized"]


def test_an_operation_that_the_type_lacks():
    with pytest.raises(InputError, match=r"there is no \.min of \.f32"):
        launch(f"{FILL} {plain('min.f32')}")


def test_counters_see_it_as_atomic():
    counts = launch(f"{ADD} {READ}", grid=2, count=True).simulation.counters.by_buffer
    assert counts["x", "atomic"] == {"requests": 2, "bytes": 128, "bytes_by_16": 128, "sectors": 4}
