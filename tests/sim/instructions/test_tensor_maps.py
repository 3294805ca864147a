"""tensormap.replace. The corpus has whole kernels that use it, from nvcc and Triton."""

import numpy as np
import pytest

from gpukit.dtypes import BF16, F32, F64, U8
from gpukit.errors import InputError, UnsupportedError
from gpukit.sim.units.tensor_map_encoding import decode, encode
from gpukit.tensor_maps import TensorMap
from tests.sim.kit import check_twins, run, run_clean, twins, wait_for, without


def replacing(fields):
    def line(field, operands):
        wide = field in ("global_address", "global_stride")
        return f"tensormap.replace.tile.{field}.global.b1024.b{64 if wide else 32} [map], {operands};"

    return "\n".join(line(*each) for each in fields)


@pytest.mark.parametrize(
    ("dtype", "tf32", "elemtype"),
    [(U8, False, 0), (F32, False, 7), (F64, False, 9), (BF16, False, 10), (F32, True, 11)],
)
def test_a_map_built_from_zeros_is_the_one_that_the_driver_encodes(dtype, tf32, elemtype):
    row = 64 // dtype.size
    fields = [("global_address", 4096), ("rank", 2), ("elemtype", elemtype), ("swizzle_mode", 2), ("fill_mode", 0)]
    for axis, (extent, side) in enumerate([(70, row), (9, 3), (5, 2)]):
        fields += [
            ("global_dim", f"{axis}, {extent}"),
            ("box_dim", f"{axis}, {side}"),
            ("element_stride", f"{axis}, 1"),
        ]
    fields += [("global_stride", f"0, {80 * dtype.size}"), ("global_stride", f"1, {800 * dtype.size}")]
    built = run_clean(replacing(fields), {"map": np.zeros(128, "u1")}, block=1)["map"].tobytes()
    assert built == encode(TensorMap("x", dtype, (5, 9, 70), (800, 80, 1), (2, 3, row), 64, tf32), 4096)
    decoded = decode(built)
    assert (decoded.dtype, decoded.tf32, decoded.strides, decoded.fault) == (dtype, tf32, [800, 80], None)


LOAD = f"""
    .shared .align 8 .b64 gate; mbarrier.init.shared.b64 [gate], 1; mbarrier.arrive.expect_tx.shared.b64 _, [gate], 64;
    fence.proxy.tensormap::generic.release.gpu; fence.proxy.tensormap::generic.acquire.gpu [map], 128;
    cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [box], [map, {{0}}], [gate];
    {wait_for("gate")}"""


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (("global_dim", "0, 16"), None, None),
        (("global_dim", "0, 0"), "trap", "its extents run from 1"),
        (("box_dim", "0, 15"), "trap", "multiple of 16 bytes"),
        (("global_address", "d1"), "trap", "its address"),
        (("global_address", "d2"), "out-of-bounds", "outside 64 bytes"),
        (("rank", 1), "trap", "has 2 axes"),
    ],
)
def test_a_changed_map_is_checked_when_it_is_used(change, kind, words):
    model = np.frombuffer(encode(TensorMap("x", F32, (16,), (1,), (16,)), 0), "u1").copy()
    body = "add.u64 d1, x, 4; add.u64 d2, x, 16;" + replacing([("global_address", "x"), change]) + LOAD
    result = run(body, {"map": model, "x": np.zeros(16, "f4")}, block=1, before=".shared .align 128 .b8 box[64];")
    assert result.has(kind, words) if kind else result.kinds == []


ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [map], 128;"
CHANGE = replacing([("global_address", "x")])


@twins(
    no_fence=(*without(CHANGE + LOAD, ACQUIRE), "race", "changed tensor map"),
    fence_of_another_map=(*without(CHANGE + LOAD, "[map], 128", "[map+128], 128"), "race", "changed tensor map"),
    changed_after_the_fence=(*without(CHANGE + LOAD, ACQUIRE, ACQUIRE + CHANGE), "race", "changed tensor map"),
)
def test_a_changed_map_needs_its_fence(right, wrong, kind, words):
    def launch(body, order):
        model = np.frombuffer(encode(TensorMap("x", F32, (16,), (1,), (16,)), 0), "u1")
        buffers = {"map": np.tile(model, 2), "x": np.zeros(16, "f4")}
        return run(body, buffers, block=1, before=".shared .align 128 .b8 box[64];", order=order)

    check_twins(launch, right, wrong, kind, words)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (("fill_mode", 1), UnsupportedError),
        (("elemtype", 13), UnsupportedError),
        (("element_stride", "0, 2"), UnsupportedError),
        (("box_dim", "5, 1"), InputError),
    ],
)
def test_what_is_refused(change, error):
    with pytest.raises(error, match=change[0]):
        run(replacing([change]), {"map": np.zeros(128, "u1")}, block=1)
