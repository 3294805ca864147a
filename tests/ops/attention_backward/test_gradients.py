"""What the backward pass gives, by checks that do not rest on its reference."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukit
from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.errors import InputError, UnsupportedError
from gpukit.verify.made_up import Operands
from tests.ops.cases import ONLY_TARGET
from tests.ops.running import check, job_for, normal, run

OP = "attention-backward"
SIZES = {"heads": 4, "kv_heads": 2, "head_dim": 5, "v_head_dim": 3}
SCORES = {"softcap": 1.5, "alibi": True, "sinks": True, "return_dsinks": True, "dlse": True, "scale": 0.7}
DENSE = {"batch": 2, "seq": 5, "seq_kv": 7, "kv_len": (7, 3), "mask": "random", "bias": True, "return_dbias": True}
PACKED = {"cu_seqlens_q": (0, 2, 2, 6, 9), "cu_seqlens_kv": (0, 4, 6, 6, 8), "causal": True}


def backward(variant, arrays=None, **options):
    return job_for(OP, arrays, None, variant, ONLY_TARGET.get(variant), **options)


def loss(problem, inputs):
    """The sum of do * o and dlse * lse, by the forward pass's reference."""
    forward = replace(problem.forward, return_lse=True)
    results = forward.reference(inputs, tuple(slice(0, extent) for extent in forward.reference_space().shape))
    return np.vdot(inputs["do"], results["o"].values) + np.vdot(inputs["dlse"], results["lse"].values)


@pytest.mark.parametrize("layout", [DENSE, PACKED], ids=["dense", "packed"])
def test_each_gradient_is_the_forward_passes_slope(layout):
    job = job_for(OP, {"sinks": normal(4, "f64")}, dtype="f64", window=4, **SIZES, **SCORES, **layout)
    operands = check(job, {"sinks": normal(4, "f64")}).operands
    inputs = {name: buffer.array for name, buffer in operands.buffers.items()}
    for seed, (name, gradient) in enumerate(operands.outputs.items(), 1):
        change = 1e-6 * normal(gradient.shape, "f64", seed)
        up, down = (loss(job.problem, inputs | {name[1:]: inputs[name[1:]] + own}) for own in (change, -change))
        assert_allclose(np.vdot(gradient, change), (up - down) / 2, rtol=1e-6, err_msg=name)


def test_the_function_takes_what_attention_returned():
    """With q = 0 the weights are equal, so the gradients can be worked out by hand."""
    q, do = np.zeros((1, 1, 1, 8), np.float16), np.ones((1, 1, 1, 8), np.float16)
    k, v = (np.float16(rows).repeat(8).reshape(1, 1, 2, 8) for rows in ([2, 6], [1, 3]))
    options = {"bias": np.zeros(2, np.float32), "scale": 0.5, "backend": "sim"}
    o, lse = gpukit.attention(q, k, v, return_lse=True, **options)
    dq, dk, dv, dbias = gpukit.attention_backward(do, q, k, v, o, lse, return_dbias=True, **options)
    assert [own.dtype for own in (dq, dk, dv, dbias)] == [np.float16] * 3 + [np.float32]
    assert_allclose(dbias, [-4, 4], rtol=1e-5)
    assert [np.unique(own).tolist() for own in (dq, dk, dv)] == [[8], [0], [0.5]]


@pytest.mark.parametrize("variant", ["wgmma", "fused", "unfused"])
def test_unseen_keys_may_hold_nan_and_get_zeros(variant):
    """So does a query that sees no key. The window hides the first keys of one sequence, and kv_len the others."""
    seen = np.zeros((2, 1, 70, 1), bool)
    seen[0, :, 54:66] = seen[1, :, :3] = True
    arrays = {name: np.where(seen, normal((2, 1, 70, 8), "f16", seed), np.nan) for seed, name in enumerate("kv")}
    job = backward(variant, arrays, seq=9, causal=True, window=4, kv_len=(66, 3))
    dq, dk, dv = check(job, arrays).operands.outputs.values()
    assert_array_equal(dv.any(axis=3, keepdims=True), seen)
    assert not dk[~seen[..., 0]].any() and not dq[1, :, :6].any()


@pytest.mark.parametrize("variant", ["wgmma", "fused", "simt"])
def test_nan_stays_in_its_packed_sequence(variant):
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), (0, 5, 5, 12, 15))
    arrays = {name: normal((15, 1, 8), "f16", seed) for seed, name in enumerate(("q", "k", "v", "do"))}
    for array in arrays.values():
        array[5:12] = np.nan
    for gradient in check(backward(variant, arrays, **offsets), arrays).operands.outputs.values():
        assert np.isfinite(gradient).all(axis=(1, 2)).tolist() == [True] * 5 + [False] * 7 + [True] * 3


@pytest.mark.parametrize("variant", ["wgmma", "fused", "simt"])
def test_bad_offsets_on_the_gpu_reach_nothing_outside_the_operands(variant):
    """Sequences that overlap may race for their rows, and those that leave gaps may read unwritten scratch."""
    job = backward(variant, heads=1, head_dim=8, **PACKED)
    rng = np.random.default_rng(0)
    for _ in range(2):
        buffers = Operands.of(job.problem, {}).buffers
        for name in ("cu_seqlens_q", "cu_seqlens_kv"):
            buffers[name].array[...] = rng.choice([-(2**31), -1, 0, 4, 7, 10**6, 2**31 - 1], 5)
        outcome = Simulator(OWN_KERNELS).run(job.plan, buffers)
        assert outcome.finished and {finding.kind for finding in outcome.findings} <= {"race", "uninitialized"}


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"seq": 0}, {"seq_kv": 0}], ids=str)
def test_with_no_scores_the_gradients_are_zeros(sizes):
    batch, seq, keys = ({"batch": 2, "seq": 3, "seq_kv": 4} | sizes).values()
    arrays = {"q": normal((batch, 2, seq, 8), "f16"), "k": normal((batch, 2, keys, 8), "f16")}
    outputs = run(OP, arrays, bias=True, return_dbias=True, sinks=True, return_dsinks=True, dlse=True)
    assert [name for name, gradient in outputs.items() if gradient.any()] == ["dsinks"] * (keys == 0)


def with_blocks_reversed(plan):
    launches = []
    for launch in plan.launches:
        last = launch.grid[0] - 1
        ptx, count = re.subn(r"mov\.\w+ (%r\d+), %ctaid\.x;", rf"\g<0> sub.s32 \1, {last}, \1;", launch.entry.ptx)
        assert count
        launches.append(replace(launch, entry=replace(launch.entry, ptx=ptx)))
    return replace(plan, launches=tuple(launches))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("variant", ["wgmma", "fused"])
def test_only_a_deterministic_pass_repeats_when_blocks_and_warps_run_backwards(variant, deterministic):
    """q is zero and the keys share a large offset. So the blocks' parts of dq cancel, and their order shows."""
    arrays = {"q": np.zeros((1, 1, 16, 8), np.float16), "k": normal((1, 1, 384, 8), "f16") + np.float16(1000)}
    job = backward(variant, arrays, deterministic=deterministic)
    results = []
    for plan, order in ((job.plan, "lockstep"), (with_blocks_reversed(job.plan), "last-warp")):
        operands = Operands.of(job.problem, arrays)
        assert Simulator(replace(OWN_KERNELS, order=order, sanitize=False)).run(plan, operands.buffers).finished
        results.append([gradient.tobytes() for gradient in operands.outputs.values()])
    assert (results[0] == results[1]) == deterministic


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_deterministic_dbias_has_atomics_only_where_each_element_has_one_term(arch, batch):
    job = job_for(OP, arch=arch, batch=batch, seq=32, head_dim=8, bias=True, return_dbias=True, deterministic=True)
    assert any(re.search(r"\b(red|atom|cp\.reduce)\.", ptx) for ptx in job.ptx) == (batch == 1)


def test_flops_are_two_and_a_half_times_the_forward_passes():
    problem = job_for(OP, causal=True, window=9).problem
    assert problem.flops() == 2.5 * problem.forward.flops()


Q = {"q": normal((1, 2, 4, 8), "f16")}


@pytest.mark.parametrize(
    ("error", "message", "arrays", "options"),
    [
        (InputError, "return_dbias needs bias", {}, {"return_dbias": True}),
        (InputError, "return_dsinks needs sinks", {}, {"return_dsinks": True}),
        (InputError, "unknown attention-backward option", {}, {"page_size": 16}),
        (InputError, "unknown attention-backward input", {"page_table": np.zeros((1, 1), int)}, {}),
        (InputError, "bias cannot go with cu_seqlens_q", {}, {"bias": True, **PACKED}),
        (InputError, r"do has shape \[1, 2, 5, 8\]", Q | {"do": normal((1, 2, 5, 8), "f16")}, {}),
        (InputError, "o is bf16", Q | {"o": normal((1, 2, 4, 8), "bf16")}, {}),
        (InputError, "lse is f16, .* needs f32", Q | {"lse": normal((1, 2, 4), "f16")}, {}),
        (InputError, r"dlse has shape \[1, 4, 2\]", Q | {"dlse": normal((1, 4, 2))}, {}),
        (InputError, "bias has shape .* does not broadcast", Q | {"bias": normal((3, 4))}, {"return_dbias": True}),
        (InputError, "bias has shape .* does not broadcast", Q | {"bias": normal((1,) * 5)}, {}),
        (InputError, "bias is i64", Q | {"bias": np.zeros(4, int)}, {"return_dbias": True}),
        (UnsupportedError, "needs sm_80", {}, {"variant": "fused", "arch": "sm_75"}),
        (UnsupportedError, "needs sm_90", {}, {"variant": "wgmma", "arch": "sm_100"}),
    ],
)
def test_refusals(error, message, arrays, options):
    with pytest.raises(error, match=message):
        job_for(OP, arrays, **options)
