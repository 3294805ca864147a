"""Plants errors in right results, for every case in configs/. The verifier and a bundle must reject each one.

Each sum keeps its full length, which is what decides a bound. The other extents are cut down, unless
GPUKIT_TEST_FULL_SIZE is set: that takes about half an hour, and several GB.
"""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpukit.bench.configs import read_config
from gpukit.dtypes import F32, FLOATS, dtype_of
from gpukit.ops.options import Extents
from gpukit.verify import probe as probing
from gpukit.verify.probe import Probe
from tests.ops.running import job_for
from tests.verify.mutants import mutants, output_tile, picks_a_term

FULL_SIZE = bool(os.environ.get("GPUKIT_TEST_FULL_SIZE"))
CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
SHIPPED = {f"{case.op.op} {case.label}": case.problem() for path in CONFIGS for case in read_config(path, {})}
LONGEST = [
    "attention llama3-8b-decode-128k",
    "attention dim128-16k causal",
    "softmax width-256k bf16",
    "matmul llama3-8b-down",
    "conv2d deeplab-atrous",
    "contract hmm-forward-step",
]


def _contract(problem):
    loops = problem.loops()
    most = 16 if not picks_a_term(problem) else 128 if len(loops.output) > 1 else 2**13
    kept = {axis: min(loops.extents[axis], most if axis in loops.output[-2:] else 2) for axis in loops.output}
    return {"sizes": Extents({**loops.extents, **kept})}


def _attention(problem):
    if problem.packed:
        keys = int(np.diff(problem.cu_seqlens_kv).max())
        offsets = {"cu_seqlens_q": (0, 3, 19), "cu_seqlens_kv": (0, 5, 5 + keys)}
        return {"batch": 2, "heads": 1, "kv_heads": 1, "seq": 19, "seq_kv": 5 + keys, **offsets}
    heads = problem.heads // (problem.kv_heads or problem.heads) if problem.seq == 1 else 1
    return {
        "batch": 1,
        "heads": heads,
        "kv_heads": 1,
        "seq": min(problem.seq, 16),
        "seq_kv": problem.seq_kv or problem.seq,
        "kv_len": problem.kv_len and (max(problem.kv_len),),
    }


def _conv2d(problem):
    _, height, width, channels = problem.shape
    filters = problem.filter[2] if problem.groups > 1 else 16
    return {"shape": (1, min(height, 26), min(width, 32), channels), "filter": (*problem.filter[:2], filters)}


CUT_DOWN = {
    "transpose": lambda problem: {"rows": 64, "cols": min(problem.cols, 64)},
    "batched-transpose": lambda problem: {"batch": 2, "rows": 16, "cols": 16},
    "permute": lambda problem: {"shape": tuple(min(extent, 4) for extent in problem.shape)},
    "ger": lambda problem: {"m": 32, "n": 32, "lda": None, "incy": 1},
    "softmax": lambda problem: {"rows": 4},
    "matmul": lambda problem: {"m": 16, "n": min(problem.n, 16)},
    "contract": _contract,
    "conv2d": _conv2d,
    "attention": _attention,
}


def _problems():
    named = {name: problem for name, problem in SHIPPED.items() if problem.op != "attention-backward"}  # tested apart
    named |= {f"{name} as {dtype}": replace(SHIPPED[name], dtype=dtype) for name in LONGEST for dtype in FLOATS}
    for dtype in ("f16", "bf16", "f32", "f64"):
        named[f"matmul 8 x 8 x 400,000 {dtype}"] = job_for("matmul", m=8, n=8, k=400_000, dtype=dtype).problem
    for activation in ("gelu", "gelu-tanh"):
        for name in ("matmul llama3-8b-down", "conv2d deeplab-atrous"):
            named[f"{name} as f32, {activation}"] = replace(SHIPPED[name], dtype=F32, bias=True, activation=activation)
    distinct = {}
    for name, problem in named.items():
        if not (FULL_SIZE and name in SHIPPED):
            changes = CUT_DOWN[problem.op](problem)
            problem = replace(problem, **changes) if "400,000" not in name else problem
        distinct.setdefault(problem, name)
    return [pytest.param(problem, id=name) for problem, name in distinct.items()]


def assert_sharp(problem, seed=0):
    rng, probe = np.random.default_rng(seed), Probe.of(problem, problem.layouts(), {}, seed)
    inputs, outputs = probe.inputs, probe.operands.outputs
    for box in probe.boxes():
        for name, tolerance in probe.tolerances(box).items():
            outputs[name][box] = tolerance.values
    verdict = probe.verdict()
    assert (verdict.verified, verdict.coverage, verdict.weak) == (True, "full", False)

    box, (name, output) = output_tile(problem, rng), next(iter(outputs.items()))
    tolerance, right, missed = probe.tolerances(box)[name], output[box].copy(), []
    expected = tolerance.as_expected(dtype_of(output))
    assert expected.mismatch(name, right) is None
    for fault, values in mutants(problem, inputs, box, rng):
        output[box] = values
        if probe.verdict().verified or not expected.mismatch(name, output[box]):
            missed.append(fault)
    assert missed == []


@pytest.mark.parametrize("problem", _problems())
def test_every_planted_error_is_rejected(problem):
    assert_sharp(problem)


@pytest.mark.parametrize("name", SHIPPED)
def test_every_element_of_a_shipped_case_can_be_checked(name):
    assert probing._savings(SHIPPED[name], SHIPPED[name].layouts()) is not None


@pytest.mark.parametrize(
    "options",
    [
        {"op": "matmul", "dtype": "bf16", "m": 2048, "n": 1100, "k": 2048, "beta": 0.5},
        {"op": "contract", "sizes": "i=1000,j=700,k=256", "semiring": "min-plus", "return_indices": True},
        {"op": "conv2d", "dtype": "f16", "shape": (40, 28, 28, 128), "filter": (3, 3, 128), "padding": (1,)},
        {"op": "attention", "batch": 3, "heads": 6, "kv_heads": 3, "seq": 1500, "causal": True, "return_lse": True},
        {"op": "attention", "batch": 9, "heads": 4, "seq": 1024, "head_dim": 32, "mask": "padding"},
        {"op": "attention", "heads": 4, "cu_seqlens_q": (0, 3000, 3100), "cu_seqlens_kv": (0, 3000, 3500)},
    ],
    ids=lambda options: options["op"],
)
def test_errors_anywhere_in_a_result_of_repeated_slices(options):
    problem = job_for(**options).problem
    assert probing._savings(problem, problem.layouts()).repeats
    assert_sharp(problem, seed=1)
