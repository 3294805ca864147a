"""The backward pass's machine code, bank conflicts and slow paths."""

import re

import pytest

from gpukit.analysis.inspection import inspect_job
from gpukit.backends import ptxas
from tests.ops.running import job_for

LONG = {"arch": "sm_90", "dtype": "bf16", "heads": 32, "seq": 4096, "causal": True}
CROWDED = {
    "dim 64": {"head_dim": 64},
    "dim 128": {"head_dim": 128},
    "dim 256": {"head_dim": 256, "kv_heads": 2, "window": 999},
    "cap": {"head_dim": 128, "softcap": 50.0, "window": 999},
    "dbias": {"head_dim": 64, "bias": True, "return_dbias": True},
}


@pytest.mark.parametrize("compiler", ["ptxas", "ptxas_12"])
@pytest.mark.parametrize("name", CROWDED)
def test_wgmma_has_no_spill_and_is_not_serialised(name, compiler, request, monkeypatch, nvdisasm):
    found = request.getfixturevalue(compiler)
    monkeypatch.setattr("gpukit.backends.ptxas.find_ptxas", lambda: found)
    job = job_for("attention-backward", **LONG, **CROWDED[name])
    entries = [launch.entry for launch in job.plan.launches if "wgmma" in launch.entry.ptx]
    assemblies = [ptxas.assemble(entry, job.target) for entry in entries]
    assert {(assembly.spill_bytes, assembly.warnings) for assembly in assemblies} == {(0, ())}

    sass = ptxas.disassemble(assemblies[0].cubin, nvdisasm)
    assert "UTMALDG" in sass and ("UBLKRED" in sass) != job.config.separate_dq
    assert sass.count("HGMMA") == entries[0].ptx.count("wgmma.mma_async")
    assert sass.count("WARPGROUP.DEPBAR") == entries[0].ptx.count("wgmma.wait_group")
    if name.startswith("dim"):
        overlapped = re.search(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", sass, re.DOTALL)[1]
        assert overlapped.count("MUFU.EX2") == job.config.query_step // (4 if job.config.half_steps else 2)


@pytest.mark.usefixtures("ptxas")
def test_wgmma_has_no_bank_conflicts():
    totals = inspect_job(job_for("attention-backward", arch="sm_90", heads=1, seq=64, seq_kv=128, head_dim=128)).totals
    assert totals["conflicts"] == 0 < totals["wavefronts"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"head_dim": 128, "mask": "padding", "softcap": 50.0}, None),
        ({"bias": True}, "one element at a time"),
        ({"head_dim": 256}, "in each of 3 passes"),
        ({"arch": "sm_75", "dtype": "f16"}, "it stores the scores, since the fused kernels need sm_80"),
    ],
)
def test_a_slow_path_is_named(options, reason):
    job = job_for("attention-backward", **LONG | {"heads": 1} | options)
    assert job.slow_path is None if reason is None else reason in job.slow_path
