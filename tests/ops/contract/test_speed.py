"""What can be known of speed with no GPU: the choice of kernel, its traffic, its machine code, and the roofline."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from gpukit.analysis.estimate.model import estimate_job
from gpukit.analysis.inspection import efficiency, inspect_job
from gpukit.backends.ptxas import disassemble
from gpukit.backends.timing import Timing
from gpukit.bench.figures import figures_of
from gpukit.bench.results import COPY, Ceiling, Report, Result
from gpukit.cli.result_tables import sections
from gpukit.runtime.jobs import Job
from gpukit.targets import TARGETS
from tests.ops.cases import DEPTHWISE, case
from tests.ops.running import job_for

SASS = runpy.run_path(Path(__file__).parents[3] / "scripts" / "sass_counts.py")
CUBE = {"m": 4096, "n": 4096, "k": 4096}
PATHS = {"sizes": "i=4096,j=4096,k=4096", "semiring": "min-plus"}


TENSOR_CORES = {"mma", "wgmma"}


@pytest.mark.parametrize(
    ("case", "allowed"),
    [
        (case("matmul", **CUBE), {"tiled"}),
        (case("matmul", dtype="bf16"), TENSOR_CORES),
        (case("matmul", dtype="f16", m=16, n=28672, k=4096, trans_b=True), TENSOR_CORES),
        (case("matmul", dtype="f16", m=64, n=64, k=100_000), TENSOR_CORES),
        (case("matmul", dtype="f16", batch=10_000, m=16, n=16, k=16), TENSOR_CORES),
        (case("matmul", dtype="f16", batch=10_000, m=4, n=4, k=4), {"direct"}),
        (case("matmul", dtype="f16", m=4096, n=1, k=4096), {"direct"}),
        (case("matmul", m=4096, n=4096, k=1), {"direct"}),
        (case("contract", dtype="f16", semiring="max-plus"), {"tiled"}),
        (case("conv2d", dtype="f16"), TENSOR_CORES),
        (case("conv2d", dtype="f16", filter=(1, 1, 64)), TENSOR_CORES),
        (case("conv2d", dtype="f16", groups=2), TENSOR_CORES),
        (case("conv2d", dtype="f16", groups=32), {"direct"}),
    ],
    ids=lambda value: "" if isinstance(value, set) else str(value),
)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_default_runs_on_the_right_unit(case, allowed, arch):
    """Which of the two tensor-core variants is the faster is left for timings to say."""
    problem = case.job(variant="naive").problem
    assert problem.configure(problem.layouts(), TARGETS[arch], None).variant in allowed


def test_a_large_16_bit_matmul_takes_wgmma_on_hopper():
    assert case("matmul", dtype="bf16", **CUBE).job(arch="sm_90").config.variant == "wgmma"


@pytest.mark.usefixtures("nvdisasm")
@pytest.mark.parametrize(
    ("case", "most"),
    [
        (case("matmul", dtype="bf16", m=3584, n=3080, k=4, trans_a=True, arch="sm_80"), 2.2),  # an update of low rank
        (case("matmul", m=16, n=14336, k=3072, trans_b=True, arch="sm_90"), 1.4),  # decoding in f32
        (case("matmul", dtype="bf16", m=8192, n=64, k=3585, trans_b=True, arch="sm_80"), 2),  # no copy pays
        (case("matmul", dtype="bf16", m=2048, n=768, k=3584, trans_b=True, arch="sm_90"), 2),  # small tiles wait for L2
        (case("matmul", m=2048, n=768, k=3072, arch="sm_90"), 1.7),  # a ragged wave in f32
        (case("matmul", precision="tf32", m=2056, n=1002, k=3072, trans_b=True, arch="sm_90"), 2),  # a spare tile
        (case("conv2d", shape=(32, 224, 224, 3), filter=(3, 3, 32), padding=(1,), arch="sm_80"), 2.3),  # an f32 stem
    ],
    ids=str,
)
def test_an_awkward_shape_stays_near_the_data_sheets_floor(case, most):
    job = case.job()
    assert estimate_job(job).us < most * job.problem.floor_us(job.layouts, job.target.gpu)


def inspected(large, **smaller):
    """The large problem's kernel on a small one."""
    job = Job.of(replace(large.problem, **smaller), large.target, large.config)
    assert job.ptx == large.ptx
    inspection = inspect_job(job)
    assert inspection.findings == [] and inspection.totals["conflicts"] == 0
    assert {(each.assembly.spill_bytes, each.assembly.warnings) for each in inspection.resources} == {(0, ())}
    return job, inspection


@pytest.mark.usefixtures("ptxas")
@pytest.mark.parametrize(
    "options",
    [
        {"arch": "sm_90"},
        {"arch": "sm_80", "trans_a": True, "trans_b": True},
        {"arch": "sm_80", "dtype": "bf16"},
        {"arch": "sm_80", "precision": "tf32", "trans_a": True, "trans_b": True},
        {"arch": "sm_75", "dtype": "f16"},
    ],
    ids=str,
)
def test_an_operand_is_read_once_for_each_tile_of_the_output(options):
    large = job_for("matmul", **CUBE, **options)
    job, inspection = inspected(large, m=2 * large.config.tile.rows, n=3 * large.config.tile.columns, k=128)
    for key, times in {("a", "load"): 3, ("b", "load"): 2, ("y", "store"): 1}.items():
        counts = inspection.by_buffer[key]
        assert counts["bytes"] == times * job.layouts[key[0]].stored_bytes and efficiency(counts) == 1


@pytest.mark.usefixtures("ptxas")
@pytest.mark.parametrize(
    ("case", "smaller"),
    [
        (case("matmul", dtype="bf16", m=16384, n=1, k=16384), {"m": 64, "k": 1024}),
        (case("matmul", m=16384, n=1, k=16384, trans_a=True), {"m": 512, "k": 1056}),
        (case("conv2d", shape=(256, 56, 56, 64), **DEPTHWISE), {"shape": (2, 16, 16, 64)}),
    ],
    ids=str,
)
def test_a_kernel_that_is_bound_by_memory_keeps_whole_vectors_in_flight(case, smaller):
    job, inspection = inspected(case.job(arch="sm_90"), **smaller)
    counts = inspection.by_buffer[job.problem.inputs[0], "load"]
    assert counts["bytes_by_16"] == counts["bytes"] and efficiency(counts) == 1
    assert inspection.resources[0].bytes_in_flight >= 32 * 1024


@pytest.mark.usefixtures("ptxas")
def test_short_rows_are_read_and_written_in_whole_sectors():
    _, inspection = inspected(job_for("matmul", m=2**20, n=4, k=4, arch="sm_90"), m=1024)
    assert [efficiency(inspection.by_buffer[key]) for key in (("a", "load"), ("y", "store"))] == [1, 1]


@pytest.mark.parametrize("case", [case("matmul", **CUBE), case("contract", **PATHS)], ids=str)
def test_the_main_loop_is_mostly_the_semirings_arithmetic(case, nvdisasm):
    (assembly,) = case.job(arch="sm_90").assemblies()
    inside, _at_an_edge = SASS["loops"](disassemble(assembly.cubin, nvdisasm))
    assert assembly.spill_bytes == 0 and SASS["arithmetic_share"](inside) >= 0.85


def test_a_winning_index_adds_under_one_instruction_to_a_term(nvdisasm):
    job = case("contract", **PATHS, return_indices=True).job(arch="sm_80")
    (assembly,) = job.assemblies()
    inside, _at_an_edge = SASS["loops"](disassemble(assembly.cubin, nvdisasm))
    assert job.config.rescan and assembly.spill_bytes == 0 and inside.total() < 3 * inside["FADD"]


@pytest.mark.parametrize(
    ("case", "tflops"),
    [
        (case("matmul", **CUBE), 67),
        (case("matmul", **CUBE, dtype="bf16"), 989),
        (case("matmul", **CUBE, precision="tf32"), 989 / 2),
        (case("contract", **PATHS, dtype="f16"), 67 / 2),
    ],
    ids=str,
)
def test_the_roofline_is_that_of_the_cores_that_can_do_the_work(case, tflops):
    job = case.job(variant="naive")
    assert job.problem.floor_us(job.layouts, TARGETS["sm_90"].gpu) == pytest.approx(2 * 4096**3 / tflops / 1e6)


@pytest.mark.parametrize(("semiring", "share", "cell"), [("sum-prod", 0.5, "50% matmul"), ("min-plus", None, "-")])
def test_only_a_sum_of_products_is_set_against_the_matmul_ceiling(semiring, share, cell):
    timing = Timing([1.0, 1.0], "settled")
    result = Result("c", "c", "contract", "f32", {"semiring": semiring}, moved_bytes=1, flops=50, timing=timing)
    report = Report("cuda", "sm_90", 0, [result], ceilings={COPY: Ceiling(100, ""), "f32": Ceiling(100, "")})
    assert figures_of(result, report).matmul_ceiling_share == share
    assert sections(report)[0].rows[0][-1] == cell


def test_a_kernel_off_the_tensor_cores_is_simulated_at_a_smaller_size():
    tensor, ordinary = (job_for("matmul", precision=each, arch="sm_80", **CUBE).reduced() for each in ("tf32", "full"))
    assert 4 * ordinary.problem.flops() <= tensor.problem.flops()


def test_an_a100_adds_and_takes_minima_side_by_side():
    job = case("contract", **PATHS).job(variant="naive")
    assert job.problem.floor_us(job.layouts, TARGETS["sm_80"].gpu) == pytest.approx(2 * 4096**3 / 19.5e6)
