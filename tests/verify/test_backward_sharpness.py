"""Plants errors in the right gradients of attention. Each sum has the length that it has in configs/."""

import math
from dataclasses import replace

import numpy as np
import pytest

from gpukit.dtypes import F16, F32
from gpukit.ops.attention_backward.reference import dbias_reference, dsinks_reference, qkv_references
from gpukit.ops.attention_backward.reference_blocks import KeyHead
from gpukit.verify.comparison import Tolerance, compare
from gpukit.verify.made_up import Operands
from gpukit.verify.probe import Probe
from gpukit.verify.running import run_job
from tests.ops.running import backend, job_for
from tests.verify.mutants import DEPTH, as_tf32
from tests.verify.test_sharpness import FULL_SIZE, SHIPPED

OP = "attention-backward"
CASES = {name.removeprefix(f"{OP} "): problem for name, problem in SHIPPED.items() if problem.op == OP}
FIRST = slice(0, 1)


@pytest.fixture(autouse=True)
def quick_estimates(monkeypatch):
    monkeypatch.setattr("gpukit.ops.attention_backward.made_up._EXACT_SCORES", 2**20)


def one_key_head(problem, group):
    """Of packed sequences, the longest is kept."""
    if problem.packed:
        seq = int(np.diff(problem.cu_seqlens_q).max())
        problem = replace(problem, batch=1, seq=seq, seq_kv=seq, cu_seqlens_q=None, cu_seqlens_kv=None, packed=False)
    return replace(problem, batch=problem.batch if problem.return_dbias else 1, heads=group, kv_heads=1)


def problems():
    """Without GPUKIT_TEST_FULL_SIZE, only the longest sums and one case for each option."""
    named = {name: one_key_head(problem, problem.group) for name, problem in CASES.items()}
    if not FULL_SIZE:
        named = {name: one_key_head(CASES[name], 1) for name in ("dim128-16k causal", "gemma2-27b", "gpt-oss")}
    named["t5-large"] = one_key_head(CASES["t5-large"], 1)
    named["f16 with ALiBi"] = replace(one_key_head(CASES["dim64-4k"], 1), dtype=F16, alibi=True)
    named["f32"] = replace(one_key_head(CASES["dim128-1k"], 1), dtype=F32)
    return [pytest.param(problem, id=name) for problem, name in {own: name for name, own in named.items()}.items()]


def tile_terms(problem, inputs, queries, keys, number=0):
    """What these scores of a group's first head add to dq, dk and dv."""
    blocks = KeyHead(problem, inputs, 0, number).blocks(queries, keys, every_query=False)
    (block,) = (block for block in blocks if block.keys == keys)
    rows = slice(len(block.queries))
    p, ds = block.p.values[rows], problem.score_scale * block.ds.values[rows]
    return block.queries, {"dq": ds @ block.k, "dk": ds.T @ block.q[rows], "dv": p.T @ block.do[rows]}


def wrong_calls(problem, inputs):
    """Each fault's name, and the problem and inputs of which it gives the right gradients."""
    yield "the scale 2% off", replace(problem, scale=1.02 * problem.score_scale), inputs
    if problem.softcap:
        yield "the cap lost", replace(problem, softcap=None), inputs
    for name in {"bias", "alibi"} & inputs.keys():
        yield f"{name} in the wrong base", problem, inputs | {name: inputs[name] * math.log(2)}
    if problem.dtype is F32:
        yield "tf32", problem, {name: as_tf32(array) for name, array in inputs.items()}
        yield "D lost", problem, inputs | {"o": 0 * inputs["o"]}


def is_rejected(reference, values, dtype):
    tolerance = Tolerance.of(reference, dtype, is_random=True)
    assert compare("right", reference.values.astype(dtype.numpy), tolerance).finding is None
    return compare("wrong", values.astype(dtype.numpy), tolerance).finding is not None


@pytest.mark.parametrize("problem", problems())
def test_errors_in_one_warps_rows_are_rejected(problem):
    """Under a causal limit the last queries and the first keys have the longest sums."""
    operands = Operands.of(problem, {}, offsets=problem.probe_offsets())
    inputs = {name: buffer.array for name, buffer in operands.buffers.items()}
    queries = slice(problem.seq - DEPTH, problem.seq)
    first_key = problem.keys - (8 * DEPTH if problem.alibi else problem.window or problem.keys)
    keys = slice(first_key, first_key + DEPTH)
    boxes = (FIRST, slice(0, problem.group), queries), (FIRST, FIRST, keys)
    right = qkv_references(problem, inputs, *boxes)

    faults = {}
    for name, terms in tile_terms(problem, inputs, queries, keys)[1].items():
        values = right[name].values
        tile = np.zeros_like(values)
        tile[0, 0] = terms
        faults[name] = {"lost": values - tile, "doubled": values + tile, "up": 1.02 * values, "down": 0.98 * values}
    for fault, *call in wrong_calls(problem, inputs):
        for name, wrong in qkv_references(*call, *boxes).items():
            faults[name] |= {} if (name, fault) == ("dv", "D lost") else {fault: wrong.values}
    if problem.return_dbias:
        box = FIRST, FIRST, queries, slice(0, problem.keys)
        right["dbias"] = dbias_reference(problem, inputs, box, (0,))
        short = dbias_reference(replace(problem, batch=problem.batch - 1), inputs, box, (0,))
        faults["dbias"] = {"a sequence lost": short.values, "up": 1.02 * right["dbias"].values}
    if problem.return_dsinks:
        right["dsinks"] = dsinks_reference(problem, inputs, FIRST)
        short = dsinks_reference(
            problem, {name: own[:, :, :-DEPTH] if own.ndim > 2 else own for name, own in inputs.items()}, FIRST
        )
        faults["dsinks"] = {"lost": short.values, "up": 1.02 * right["dsinks"].values}

    dtypes = {name: layout.dtype for name, layout in problem.layouts().items()}
    planted = [(name, fault, values) for name, own in faults.items() for fault, values in own.items()]
    assert [
        (name, fault) for name, fault, values in planted if not is_rejected(right[name], values, dtypes[name])
    ] == []


def test_the_second_run_finds_a_step_that_is_lost_anywhere(monkeypatch):
    """With so small a budget its heads repeat and one query in 64 has a gradient, as at 16k."""
    monkeypatch.setattr("gpukit.verify.probe.FULL_COST", 2**17)
    monkeypatch.setattr("gpukit.verify.probe.is_affordable", lambda problem: False)
    problem = job_for(OP, dtype="bf16", heads=4, seq=1024, head_dim=16, causal=True).problem
    probe = Probe.of(problem, problem.layouts(), {}, 0)
    outputs = probe.operands.outputs
    assert np.count_nonzero(probe.inputs["do"][0, 3].any(axis=1)) == 1024 // 64
    for name, tolerance in probe.whole().items():
        outputs[name][...] = tolerance.values
    assert (probe.verdict().verified, probe.verdict().weak) == (True, False)

    keys = slice(320, 320 + DEPTH)
    queries, terms = tile_terms(problem, probe.inputs, slice(704, 768), keys, number=3)
    for name, rows in {"dq": queries, "dk": keys, "dv": keys}.items():
        right = outputs[name].copy()
        outputs[name][0, 3, rows] -= terms[name].astype(right.dtype)
        assert [finding.buffer for finding in probe.verdict().findings] == [name]
        outputs[name][...] = right


def test_a_kernel_that_leaves_out_a_high_cap_fails_on_the_second_run():
    sizes = {"dtype": "bf16", "heads": 1, "seq": 32, "seq_kv": 64, "head_dim": 16}
    job = replace(job_for(OP, softcap=200.0, **sizes), plan=job_for(OP, **sizes).plan)
    findings = run_job(job, backend()).verdict.findings
    assert findings and all(finding.message.startswith("on other, made-up inputs") for finding in findings)
