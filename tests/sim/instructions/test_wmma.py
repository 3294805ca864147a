"""wmma's rules. The corpus has its shapes and types, from nvcc."""

import functools

import numpy as np
import pytest

from gpukit.errors import InputError, UnsupportedError
from tests.sim.kit import check_twins, output, run, run_clean, twins, without

A, B, C = ("{" + ", ".join(f"r{first + at}" for at in range(8)) + "}" for first in (0, 8, 16))
PRODUCT = f"""
    wmma.load.a.sync.aligned.row.m16n16k16.f16 {A}, [a];
    wmma.load.b.sync.aligned.row.m16n16k16.f16 {B}, [b];
    wmma.load.c.sync.aligned.row.m16n16k16.f32 {C}, [own];
    wmma.mma.sync.aligned.row.row.m16n16k16.f32.f32 {C}, {A}, {B}, {C};
    wmma.store.d.sync.aligned.col.m16n16k16.f32 [own], {C};"""
OWN = ".reg .b64 own; mad.wide.u32 own, warp, 1024, c;"


@pytest.mark.parametrize("bit_exact", [False, True])
def test_one_warp_of_several_multiplies_with_the_default_strides(bit_exact):
    a, b, *c = np.random.default_rng(1).integers(-9, 9, (5, 16, 16))
    buffers = {"a": a.astype("f2"), "b": b.astype("f2"), "c": np.array(c, "f4")}
    body = f"{OWN} setp.ne.u32 p0, warp, 1; @p0 ret; {PRODUCT}"
    result = run_clean(body, buffers, block=96, bit_exact=bit_exact)
    assert np.array_equal(result["c"], [c[0], (a @ b + c[1]).T, c[2]])


ROUND_TRIP = f"""
    mov.u32 r30, 16; mov.u32 r31, tile;
    wmma.load.c.sync.aligned.row.m16n16k16.global.f32 {C}, [x+0], r30;
    wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [r31], {C};
    bar.warp.sync -1; ld.shared.u32 r0, [own_tile];"""


@twins(
    a_stride_too_long=(*without(ROUND_TRIP, "r30, 16", "r30, 20"), "out-of-bounds", "outside 1024 bytes"),
    an_odd_stride=(*without(ROUND_TRIP, "r30, 16", "r30, 14"), "misaligned", "multiples of 16"),
    an_odd_address=(*without(ROUND_TRIP, "x+0", "x+8"), "misaligned", "multiples of 16"),
    an_address_for_each_lane=(*without(ROUND_TRIP, "[r31]", "[own_tile]"), "trap", "different addresses"),
    a_read_straight_after=(*without(ROUND_TRIP, "bar.warp.sync -1;"), "race", "two lanes"),
    a_lane_has_left=(ROUND_TRIP, "setp.eq.u32 p0, lane, 3; @p0 ret;" + ROUND_TRIP, "deadlock", "all 32 lanes"),
)
def test_mistakes(right, wrong, kind, words):
    check_twins(functools.partial(run, buffers={"x": np.zeros(256, "f4")}), right, wrong, kind, words)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("wmma.load.a.sync.aligned.row.m8n8k32.s4 {r0}, [x];", UnsupportedError),
        (f"wmma.load.a.sync.aligned.row.m16n16k16.f32 {A}, [x];", UnsupportedError),
        (f"wmma.load.a.sync.aligned.row.m16n16k16.bf16 {A}, [x];", InputError),
        (f"wmma.mma.sync.aligned.row.col.m16n16k16.s32.s8.u8.s32 {C}, {{r0, r1}}, {{r0, r1}}, {C};", UnsupportedError),
    ],
)
def test_what_is_refused(code, error):
    with pytest.raises(error, match="wmma"):
        run(code, {"x": output(256)})
