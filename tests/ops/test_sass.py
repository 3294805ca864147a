"""What ptxas makes of the wgmma kernels, where no test of their results could tell that it had gone wrong."""

import re
import subprocess
from pathlib import Path

import pytest

from gpukit.backends import ptxas
from gpukit.backends.setmaxnreg import registers_needed
from gpukit.bench.configs import read_config
from gpukit.ops.contract.heuristics.warpgroup_tiles import PING_PONG_TILES, WARPGROUP_TILES
from gpukit.targets import SM_REGISTERS, TARGETS
from tests.ops.cases import LIMITS
from tests.ops.running import configured, job_for

ATTENTION_CONFIG = Path(__file__).parents[2] / "configs" / "attention.yaml"
LONG = {"arch": "sm_90", "heads": 32, "seq": 16384}
ATTENTION = [
    *({**LONG, "head_dim": dim, **limits} for dim in (64, 128, 256) for limits in ({}, {"scale": -1.0, **LIMITS})),
    {"arch": "sm_90", "head_dim": 256, **LIMITS},
]
LARGE = {"arch": "sm_90", "m": 4096, "n": 4096, "k": 4096}
MATMULS = {
    "plain": {"dtype": "bf16"},
    "transposed": {"dtype": "bf16", "trans_a": True, "trans_b": True},
    "addend": {"dtype": "f16", "beta": 1.0},
    "fused": {"dtype": "f16", "beta": 1.0, "bias": True, "activation": "silu"},
}


@pytest.fixture(params=["ptxas", "ptxas_12"])
def disassemble(request, monkeypatch, nvdisasm, tmp_path):
    compiler = request.getfixturevalue(request.param)
    monkeypatch.setattr("gpukit.backends.ptxas.find_ptxas", lambda: compiler)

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
            assert registers_needed(launch.entry.ptx, launch.entry.name, launch.block[0]) == assembly.registers
        assert bool(budgets) == (launch.block[0] > 256)
        return sass

    return disassemble


def products_in_a_step(config):
    return 4 * (config.tile.rows // 64 if config.ping_pong else 1)


def check_pipelined(sass, config):
    """One wait for a step's products, and one after the last step."""
    assert sass.count(f"HGMMA.64x{config.tile.columns}x16") == products_in_a_step(config)
    assert sass.count("WARPGROUP.DEPBAR") == 2


@pytest.mark.parametrize("options", MATMULS.values(), ids=MATMULS)
def test_matmul(disassemble, options):
    job = job_for("matmul", **LARGE, **options)
    check_pipelined(disassemble(job), job.config)


@pytest.mark.parametrize("tile", WARPGROUP_TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")
def test_every_matmul_tile(disassemble, tile):
    job = configured(job_for("matmul", **LARGE, dtype="f16"), tile=tile, cluster=1)
    check_pipelined(disassemble(job), job.config)


def test_the_largest_ping_pong_tile_has_room_for_the_longest_epilogue(disassemble):
    job = job_for("matmul", **LARGE, dtype="f16", beta=1.0, bias=True, activation="gelu")
    job = configured(job, tile=PING_PONG_TILES[0], ping_pong=True)
    check_pipelined(disassemble(job), job.config)


@pytest.mark.parametrize("options", ATTENTION, ids=lambda options: "-".join(map(str, options.values())))
def test_attention_does_its_exponentials_while_p_v_is_in_flight(disassemble, options):
    job = job_for("attention", **options)
    (overlapped,) = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", disassemble(job), re.DOTALL)
    scores, corrections = job.config.tiles.keys // 2, 2
    assert overlapped.count("MUFU.EX2") == scores + corrections


QUANTISED = {"trans_b": True, "dtype": "e4m3"}
WGMMA_PATHS = {
    "f32 results": ("HGMMA", {"dtype": "bf16", "out_dtype": "f32"}),
    "tf32": ("HGMMA", {"dtype": "f32", "precision": "tf32"}),
    "odd rows": ("HGMMA", {"dtype": "f16", "n": 50257, "k": 768, "trans_b": True, "bias": True}),
    "split": ("HGMMA", {"dtype": "bf16", "m": 768, "n": 768, "k": 65536, "beta": 1.0}),
    "int8": ("IGMMA", {"dtype": "i8", "trans_b": True}),
    "scaled int8": ("IGMMA", {"dtype": "i8", "trans_b": True, "scale_a": "row", "scale_b": "column", "bias": True}),
    "fp8 by rows": ("QGMMA", {**QUANTISED, "scale_a": "row", "scale_b": "column", "bias": True}),
    "fp8 by blocks": ("QGMMA", {**QUANTISED, "scale_a": "1x128", "scale_b": "128x128"}),
    "convolution": ("HGMMA", {"dtype": "f16", "shape": (64, 56, 56, 256), "filter": (3, 3, 256), "bias": True}),
}


@pytest.mark.parametrize("compiler", ["ptxas", "ptxas_12"])
@pytest.mark.parametrize("name", WGMMA_PATHS)
def test_every_type_and_shape_has_its_wgmma_with_no_spill_or_wait(name, compiler, request, monkeypatch, nvdisasm):
    found = request.getfixturevalue(compiler)
    monkeypatch.setattr("gpukit.backends.ptxas.find_ptxas", lambda: found)
    opcode, options = WGMMA_PATHS[name]
    job = job_for("conv2d", arch="sm_90", **options) if "shape" in options else job_for("matmul", **LARGE | options)
    (assembly,) = (each for each, ptx in zip(job.assemblies(), job.ptx, strict=True) if "wgmma.mma_async" in ptx)
    sass = ptxas.disassemble(assembly.cubin, nvdisasm)
    assert (assembly.spill_bytes, assembly.warnings) == (0, ())
    assert sass.count(opcode) == products_in_a_step(job.config) and sass.count("WARPGROUP.DEPBAR") <= 2


@pytest.mark.parametrize(
    ("arch", "opcode", "options"),
    [
        ("sm_75", "IMMA.8816", {"dtype": "i8"}),
        ("sm_80", "IMMA.16832", {"dtype": "i8"}),
        ("sm_80", "DMMA.884", {"dtype": "f64"}),
        ("sm_90", "DMMA.16x8x4", {"dtype": "f64"}),
        ("sm_89", "QMMA.16832", QUANTISED),
        ("sm_90", "HMMA.16816", {"dtype": "f16", "b_dtype": "i8"}),
    ],
)
def test_every_type_has_its_mma_with_no_spill(arch, opcode, options, nvdisasm):
    assembly = job_for("matmul", **LARGE | options | {"arch": arch}).assemblies()[-1]
    assert opcode in ptxas.disassemble(assembly.cubin, nvdisasm) and not assembly.spill_bytes


@pytest.mark.parametrize("compiler", ["ptxas", "ptxas_12"])
@pytest.mark.parametrize("name", ["ragged-decode", "few-queries", "bert-large", "t5-large", "gemma2-9b", "paged-chunk"])
def test_attentions_options_neither_spill_nor_serialise_wgmma(name, compiler, request, monkeypatch):
    found = request.getfixturevalue(compiler)
    monkeypatch.setattr("gpukit.backends.ptxas.find_ptxas", lambda: found)
    case = next(case for case in read_config(ATTENTION_CONFIG) if case.name == name)
    job = case.job(TARGETS["sm_90"])
    assert job.config.variant == ("decode" if "decode" in name else "wgmma")
    assert {(assembly.spill_bytes, assembly.warnings) for assembly in job.assemblies()} == {(0, ())}


def test_a_packed_prefill_does_not_spill_on_mma_sync(ptxas):
    case = next(case for case in read_config(ATTENTION_CONFIG) if case.name == "packed-prefill")
    assert {assembly.spill_bytes for assembly in case.job(TARGETS["sm_80"]).assemblies()} == {0}
