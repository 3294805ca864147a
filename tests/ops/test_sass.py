"""What ptxas makes of the wgmma kernels, where no test of their results could tell that it had gone wrong."""

import re
import subprocess

import pytest

from gpukit.targets import SM_REGISTERS
from tests.ops.cases import LIMITS
from tests.ops.running import job_for

LONG = {"arch": "sm_90", "heads": 32, "seq": 16384}
ATTENTION = [
    *({**LONG, "head_dim": dim, **limits} for dim in (64, 128, 256) for limits in ({}, {"scale": -1.0, **LIMITS})),
    {"arch": "sm_90", "head_dim": 256, **LIMITS},
]


@pytest.fixture
def disassemble(nvdisasm, tmp_path):
    def disassemble(job):
        """The last kernel's, once it has passed what holds for all of them."""
        launch, assembly = job.plan.launches[-1], job.assemblies()[-1]
        assert (job.config.variant, assembly.spill_bytes, assembly.warnings) == ("wgmma", 0, ())
        (cubin := tmp_path / "kernel.cubin").write_bytes(assembly.cubin)
        sass = subprocess.check_output([nvdisasm, "-c", cubin], text=True)
        assert {"HGMMA", "UTMALDG", "UTMASTG", "STSM"} <= set(re.findall(r"\w+", sass))
        if budgets := [int(count, 16) for count in re.findall(r"USETMAXREG\S+ (?:UP\d, )?(0x\w+)", sass)]:
            # A consumer would wait for ever for registers that the block never had.
            groups = launch.block[0] // 128
            assert min(budgets) + (groups - 1) * max(budgets) <= groups * assembly.registers <= SM_REGISTERS // 128
        assert bool(budgets) == (launch.block[0] > 256)
        return sass

    return disassemble


def test_matmul(disassemble):
    sass = disassemble(job_for("matmul", arch="sm_90", dtype="bf16", m=4096, n=4096, k=4096))
    assert sass.count("HGMMA.64x256x16") == 4


@pytest.mark.parametrize("options", ATTENTION, ids=lambda options: "-".join(map(str, options.values())))
def test_attention_does_its_exponentials_while_p_v_is_in_flight(disassemble, options):
    job = job_for("attention", **options)
    (overlapped,) = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", disassemble(job), re.DOTALL)
    scores, corrections = job.config.tiles.keys // 2, 2
    assert overlapped.count("MUFU.EX2") == scores + corrections
