"""Options, layouts, types, targets and Configs together, at random. Slots that no query sees hold NaN."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from gpukit.dtypes import dtype_named
from gpukit.errors import UnsupportedError
from gpukit.runtime.jobs import Job
from gpukit.runtime.settings import checked
from tests.ops.attention.drawing import draw_arrays, draw_options
from tests.ops.cases import pick
from tests.ops.running import check, job_for

TARGETS = {"wgmma": ["sm_90"], "fused": ["sm_80", "sm_86", "sm_90", "sm_120"]}
DRAWS = {"wgmma": 8, "fused": 6, "unfused": 4, "simt": 3}


def draw_job(seed, variant):
    rng = np.random.default_rng([seed, len(variant), 1])
    arch = pick(rng, *TARGETS.get(variant, ["sm_75", "sm_80"]))
    dtype = dtype_named(pick(rng, "f16", *["bf16"] * (arch != "sm_75"), *["f32", "f64"] * (variant not in TARGETS)))
    arrays = {"page_table": None}
    while "page_table" in arrays or not arrays["k"].size or not arrays["q"].size:
        arrays = draw_arrays(rng, variant, dtype.numpy)
    options = draw_options(rng) | {f"return_d{name}": name in arrays for name in ("bias", "sinks")}
    options["dlse"] = pick(rng, False, True)
    options["deterministic"] = "bias" not in arrays and pick(rng, False, False, True)
    del options["return_lse"]
    job = job_for("attention-backward", arrays, None, variant, arch, **options)
    if variant in TARGETS:
        changes = pick(rng, {}, {"half_steps": not job.config.half_steps}) | {"splits": pick(rng, 1, job.problem.group)}
        changes |= pick(rng, {}, {}, {"separate_dv": True}, {"separate_dq": True, "query_step": 32, "key_step": 48})
        with suppress(UnsupportedError):
            job = checked(Job.unplanned(job.problem, job.target, replace(job.config, **changes), job.layouts))
    return job, arrays


@pytest.mark.parametrize(("variant", "seed"), [(variant, seed) for variant in DRAWS for seed in range(DRAWS[variant])])
def test_a_random_call(variant, seed):
    check(*draw_job(seed, variant))


def test_wgmma_with_k_and_v_in_registers():
    job = job_for("attention-backward", arch="sm_90", heads=1, seq=130, seq_kv=140, head_dim=40, window=99)
    assert "ldmatrix" in job.ptx[1]
    check(job)
