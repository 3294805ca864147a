"""Split-K on mma.sync, and how well skinny products, long sums and ragged last waves fill the GPU."""

from dataclasses import replace

import numpy as np
import pytest

from gpukit.analysis.estimate.hardware import HARDWARE, LAUNCH_US
from gpukit.analysis.estimate.model import estimate_job
from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.dtypes import BF16
from gpukit.errors import UnsupportedError
from gpukit.ops.contract.heuristics.config import tile_count
from gpukit.ops.contract.problems.matmul import Matmul
from gpukit.runtime.settings import parse_settings, with_settings
from gpukit.targets import TARGETS
from tests.ops.running import check, job_for, normal, scattered, with_sms

SMALL_TILE = "rows=32 columns=32 depth=32 stages=2 own_rows=16 own_columns=16"
FUSED = {"dtype": "f16", "alpha": 0.5, "beta": 2.0, "bias": True, "activation": "silu"}


def split(job, mode, splits):
    settings = parse_settings(type(job.problem), [SMALL_TILE, f"split_mode={mode} splits={splits}"])
    return with_settings(with_sms(job, 2), settings)


@pytest.mark.parametrize(("mode", "splits", "launches"), [("last-wave", 3, 2), ("cluster", 4, 1)])
@pytest.mark.parametrize(
    "options",
    [
        {"m": 70, "n": 40, "k": 200, **FUSED},
        {"batch": 2, "m": 270, "n": 7, "k": 72, "dtype": "f64"},  # spare tiles, and fewer steps than parts
        {"m": 5, "n": 67, "k": 200, "dtype": "i8", "trans_b": True},
        {"m": 9, "n": 40, "k": 400, "dtype": "e4m3", "trans_b": True, "scale_a": "1x128", "scale_b": "128x128"},
    ],
    ids=lambda options: options["dtype"],
)
def test_the_parts_of_a_tile_are_merged_before_the_epilogue(options, mode, splits, launches):
    job = split(job_for("matmul", variant="mma", arch="sm_90", **options), mode, splits)
    assert len(job.plan.launches) == launches
    check(job)


@pytest.mark.parametrize("mode", ["last-wave", "cluster"])
def test_results_at_any_strides_repeat_bit_for_bit_in_any_order_of_the_warps(mode):
    rng = np.random.default_rng(1)
    c, y = (scattered(rng, normal((37, 70))) for _ in range(2))
    job = job_for("matmul", {"c": c}, {"y": y}, "mma", "sm_90", m=37, n=70, k=136, out_dtype="f32", **FUSED)
    job = split(job, mode, 4)
    results = set()
    for order in ("first-warp", "last-warp"):
        check(job, {"c": c, "y": y}, on=Simulator(replace(OWN_KERNELS, order=order)))
        results.add(y.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("arch", "splits", "need"), [("sm_80", 2, "sm_90"), ("sm_90", 3, "splits of 2, 4 or 8")])
def test_a_cluster_that_cannot_be_is_refused(arch, splits, need):
    with pytest.raises(UnsupportedError, match=f"needs {need}.*for split_mode=cluster"):
        split(job_for("matmul", variant="mma", arch=arch, dtype="f16"), "cluster", splits)


def test_splits_that_no_cluster_takes_need_no_other_setting():
    job = job_for("matmul", arch="sm_90", dtype="f16", m=16, n=1024, k=8192)
    assert [with_settings(job, {"splits": splits}).config.split_mode for splits in "83"] == ["cluster", "all"]


def decoding(arch, m, n, k, **options):
    return job_for("matmul", arch=arch, dtype="bf16", m=m, n=n, k=k, trans_b=True, **options)


LLAMA_LAYERS = [(4096, 4096), (6144, 4096), (1024, 8192), (11008, 4096), (28672, 4096), (4096, 14336)]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_skinny_products_give_work_to_nine_sms_in_ten(arch):
    """But for three, whose wide wgmma tiles already wait only for memory."""
    target = TARGETS[arch]

    def blocks(m, n, k):
        problem = Matmul(dtype=BF16, m=m, n=n, k=k, trans_b=True)
        config = problem.configure(problem.layouts(), target, None)
        if config.variant == "direct":
            return problem.plan(problem.layouts(), target, config).launches[0].grid[0]
        return tile_count(problem.task(problem.layouts(), target).nest, config.tile) * config.splits

    sizes = [(m, n, k) for m in (1, 2, 16, 24, 64, 128) for n, k in LLAMA_LAYERS]
    idle = [each for each in sizes if blocks(*each) < 0.9 * target.gpu.sms]
    assert idle == ([(128, n, 4096) for n in (6144, 11008, 28672)] if arch == "sm_90" else [])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("m", "n"), [(1, 72), (72, 24)])
def test_skinny_defaults(arch, m, n):
    check(decoding(arch, m, n, 1032, variant="mma", bias=True))


@pytest.mark.usefixtures("nvdisasm")
@pytest.mark.parametrize(("arch", "sizes"), [("sm_80", (16, 4096, 4096)), ("sm_90", (16, 1024, 8192))])
def test_a_skinny_product_takes_about_as_long_as_reading_its_weights(arch, sizes):
    job = decoding(arch, *sizes)
    gpu = job.target.gpu
    floor = job.problem.floor_us(job.layouts, gpu) / HARDWARE[gpu.name].dram_share + LAUNCH_US
    assert estimate_job(job).us < 1.15 * floor and job.assemblies()[0].spill_bytes == 0


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("sizes", [(768, 768, 65536), (1100, 4096, 14336), (2048, 2048, 16384)], ids=str)
def test_long_sums_and_ragged_waves_keep_nine_sms_in_ten_busy(arch, sizes):
    job = decoding(arch, *sizes)
    config = job.config
    launch = job.plan.launches[0]
    arguments = dict(zip((parameter.name for parameter in launch.entry.parameters), launch.arguments, strict=True))
    takers = job.target.gpu.sms // config.cluster
    whole = arguments.get("whole_tiles", 0)
    parts = arguments.get("tiles", launch.grid[0]) - whole
    busiest = whole // takers + -(-parts // takers) / config.splits
    tiles = tile_count(job.problem.task(job.layouts, job.target).nest, config.tile)
    assert tiles / (busiest * job.target.gpu.sms) >= 0.9
