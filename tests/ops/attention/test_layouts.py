"""Packed sequences and pages: what they mean, what is refused, and what bad numbers on the GPU can do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.errors import InputError
from gpukit.verify.made_up import Operands
from tests.ops.cases import ONLY_TARGET
from tests.ops.running import configured, job_for, normal, run

VARIANTS = ("simt", "fused", "decode", "wgmma")
PACKED = {"cu_seqlens_q": (0, 2, 9), "cu_seqlens_kv": (0, 5, 20)}
POOL = {"k": normal((4, 2, 5, 8), "f16"), "v": normal((4, 2, 5, 8), "f16")}


def counting(*values):
    """Keys of one head, whose values are these numbers."""
    return np.float16(values)[..., None, None].repeat(8, axis=-1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_sequences_see_only_their_own_keys(variant):
    """The second has no queries, and the third no keys."""
    v = counting(1, 3, 8, np.nan, 10, 20)
    arrays = {"q": 0 * counting(1, 1, 1, 1), "k": 0 * v, "v": v}
    offsets = {"cu_seqlens_q": (0, 2, 2, 3, 4), "cu_seqlens_kv": (0, 3, 4, 4, 6)}
    o = run("attention", arrays, None, variant, ONLY_TARGET.get(variant), causal=True, **offsets)["o"]
    assert_allclose(o, counting(2, 4, 0, 15), rtol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_pages_follow_their_table_and_are_not_copied(variant):
    v = counting([8, np.nan], [np.nan, np.nan], [1, 3]).swapaxes(1, 2)
    arrays = {"q": np.zeros((2, 1, 1, 8), np.float16), "k": 0 * v, "v": v, "page_table": np.int32([[2, 0], [2, -7]])}
    call = "attention", arrays, None, variant, ONLY_TARGET.get(variant)
    assert_allclose(run(*call, kv_len=(3, 1))["o"][:, 0], counting(4, 1), rtol=1e-3)
    assert not any("staged" in name for name in job_for(*call, kv_len=(3, 1)).plan.scratch)


@pytest.mark.parametrize("layout", [PACKED, {"cu_seqlens_q": (0, 2, 9), "page_size": 3, "kv_len": (5, 9)}], ids=len)
@pytest.mark.parametrize(
    ("variant", "stream_k"), [("simt", False), ("fused", False), ("decode", True), ("wgmma", False)]
)
def test_bad_numbers_on_the_gpu_reach_nothing_outside_the_operands(variant, stream_k, layout):
    """Sequences that overlap may race for their rows of o. Zeros leave no work at all, as in an idle CUDA graph."""
    job = job_for("attention", variant=variant, arch=ONLY_TARGET.get(variant), head_dim=8, causal=True, **layout)
    check_bad_numbers(configured(job, stream_k=stream_k))


@pytest.mark.parametrize("variant", ["simt", "fused", "wgmma"])
def test_bad_offsets_keep_the_backward_pass_inside_its_operands_too(variant):
    options = {"head_dim": 8, "causal": True, **PACKED}
    check_bad_numbers(job_for("attention-backward", variant=variant, arch=ONLY_TARGET.get(variant), **options))


def check_bad_numbers(job):
    rng = np.random.default_rng(0)
    for choices in [[0], *[[-(2**31), -1, 0, 4, 21, 10**6, 2**31 - 1]] * 4]:
        buffers = Operands.of(job.problem, {}).buffers
        for name in buffers.keys() & {"cu_seqlens_q", "cu_seqlens_kv", "kv_len", "page_table"}:
            numbers = buffers[name].array
            numbers[...] = rng.choice(choices, numbers.shape)
        findings = Simulator(OWN_KERNELS).run(job.plan, buffers).findings
        assert {finding.kind for finding in findings} <= {"race"}


@pytest.mark.parametrize(
    ("message", "arrays", "options"),
    [
        ("go together", {}, {"cu_seqlens_q": (0, 4)}),
        ("has 2 offsets, and 2 sequences need 3", {}, PACKED | {"cu_seqlens_kv": (0, 4)}),
        ("falls from 9 to 2; it holds offsets, not lengths", {}, PACKED | {"cu_seqlens_q": (0, 9, 2)}),
        ("must run from 0", {}, PACKED | {"cu_seqlens_q": (1, 2, 9)}),
        ("bias cannot go with cu_seqlens_q", {}, PACKED | {"bias": True}),
        ("mask cannot go with cu_seqlens_q", {}, PACKED | {"mask": "random"}),
        ("packed q .*must have 3 axes", {"q": normal((1, 2, 9, 8), "f16")}, PACKED),
        ("must be integer", {"cu_seqlens_q": np.float32([0, 4])}, {"cu_seqlens_kv": (0, 4)}),
        ("cu_seqlens_kv cannot go with pages", {}, PACKED | {"page_size": 4}),
        ("page_table needs kv_len", POOL | {"page_table": np.int32([[0]])}, {}),
        ("page_table .*must have 2 axes", POOL | {"page_table": np.int32([0])}, {"kv_len": (3,)}),
        (r"page_table\[0, 1\] is 4, and the pool has 4", POOL | {"page_table": np.int32([[0, 4]])}, {"kv_len": (6,)}),
        ("kv_len holds 11", POOL | {"page_table": np.int32([[0, 1]])}, {"kv_len": (11,)}),
        ("pages needs page_size", {}, {"pages": 4}),
    ],
)
def test_refusals(message, arrays, options):
    with pytest.raises(InputError, match=message):
        job_for("attention", arrays, **options)


@pytest.mark.parametrize(("large", "unspecified"), [(1e33, False), (3e38, True)])
def test_f32_values_are_verified_up_to_the_documented_range(large, unspecified):
    """The simt variant sums before it normalises."""
    v = np.full((3, 1, 8), large, np.float32)
    arrays = {"q": 0 * v, "k": 0 * v, "v": v, "cu_seqlens_q": np.int32([0, 3]), "cu_seqlens_kv": np.int32([0, 3])}
    reference = job_for("attention", arrays).problem.reference(arrays, (slice(0, 3), slice(0, 1)))["o"]
    assert reference.unspecified.all() == reference.unspecified.any() == unspecified
