"""The halo kernel: its results, where it is the default, and its counts."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpukit.analysis.inspection import efficiency, inspect_job
from gpukit.backends.ptxas import disassemble
from gpukit.errors import InputError, UnsupportedError
from gpukit.ops import OPS
from gpukit.runtime.jobs import Job
from gpukit.runtime.settings import with_settings
from gpukit.targets import TARGETS
from tests.ops.running import check, job_for, normal, scattered, with_sms

SASS = runpy.run_path(Path(__file__).parents[3] / "scripts" / "sass_counts.py")
STEM = {"shape": (256, 224, 224, 3), "filter": (7, 7, 64), "stride": (2,), "padding": (3,)}
GROUPED = {"shape": (256, 14, 14, 512), "filter": (3, 3, 512), "groups": 32, "padding": (1,)}
DEPTHWISE = {"shape": (256, 56, 56, 96), "filter": (3, 3, 96), "groups": 96, "padding": (1,)}
DENSE = {"shape": (256, 56, 56, 64), "filter": (3, 3, 64), "padding": (1,)}

# Groups, and the channels and filters of each.
GROUPS = [(1, 1, 5), (1, 3, 24), (1, 4, 8), (1, 12, 3), (1, 16, 40), (13, 1, 1), (20, 1, 2), (6, 4, 4), (3, 16, 8)]


def halo_job(arrays=None, outputs=None, **options):
    return job_for("conv2d", arrays, outputs, "halo", "sm_80", **options)


@pytest.mark.parametrize(("groups", "channels", "filters"), GROUPS)
def test_any_window_at_any_strides(groups, channels, filters):
    rng = np.random.default_rng([groups, channels])
    dtype = rng.choice(["f16", "bf16"])
    taps, stride, padding = (tuple(rng.integers(1, 4, count).tolist()) for count in (2, 2, 4))
    dilation = (2, 1 if groups == 1 and channels % 8 else 2)
    x = normal((2, 11, 19, groups * channels), dtype)
    w = normal((*taps, channels, groups * filters), dtype, seed=1)
    arrays = {"x": scattered(rng, x), "w": scattered(rng, w)}
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    check(with_sms(halo_job(arrays, bias=True, activation="silu", **window), 1), arrays)


@pytest.mark.parametrize(("channels", "groups", "own_filters"), [(3, 1, "16"), (16, 16, "8"), (16, 16, "16")])
def test_an_infinity_reaches_only_the_results_that_depend_on_it(channels, groups, own_filters):
    arrays = {"x": np.ones((1, 8, 16, channels), "f2"), "w": np.ones((3, 3, channels // groups, 16), "f2")}
    arrays["x"][0, 4, 8, 1] = np.inf
    settings = {"height": "4", "width": "8", "filters": "16", "own_filters": own_filters}
    y = check(with_settings(halo_job(arrays, groups=groups), settings), arrays).operands.outputs["y"]
    wanted = np.full((1, 6, 14, 16), 9 * channels // groups, "f2")
    wanted[0, 2:5, 6:9, 1 if groups > 1 else slice(None)] = np.inf
    np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize(
    ("options", "on_ampere", "on_hopper"),
    [
        (STEM, "halo", "halo"),
        (GROUPED, "halo", "halo"),
        (DEPTHWISE, "halo", "halo"),
        (DENSE, "halo", "halo"),
        (DENSE | {"filter": (3, 3, 256)}, "halo", "wgmma"),
        (DENSE | {"filter": (1, 1, 256), "padding": (0,)}, "mma", "wgmma"),
        (DENSE | {"shape": (256, 28, 28, 128), "filter": (3, 3, 128)}, "mma", "wgmma"),
        (DEPTHWISE | {"dilation": (12,)}, "direct", "direct"),
        (DEPTHWISE | {"shape": (256, 1, 4096, 96), "filter": (1, 4, 96), "padding": (0,)}, "direct", "direct"),
        (DEPTHWISE | {"semiring": "max-plus"}, "direct", "direct"),
    ],
    ids=str,
)
def test_where_it_is_the_default(options, on_ampere, on_hopper):
    problem = OPS["conv2d"].create(options, {"x": np.broadcast_to(np.float16(0), options["shape"])})
    chosen = [Job.unplanned(problem, TARGETS[arch]).config.variant for arch in ("sm_80", "sm_90")]
    assert chosen == [on_ampere, on_hopper]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_stem_spends_at_most_five_instructions_for_each_mma(arch, nvdisasm):
    """The count has all of the loop over tiles: the copy of the next patch, the epilogue, and the rare path."""
    (assembly,) = job_for("conv2d", dtype="f16", arch=arch, **STEM).assemblies()
    opcodes = max(SASS["loops"](disassemble(assembly.cubin, nvdisasm)), key=lambda loop: loop["HMMA"])
    assert assembly.spill_bytes == 0 and opcodes.total() <= 5 * opcodes["HMMA"]


@pytest.mark.usefixtures("ptxas")
@pytest.mark.parametrize(("options", "side"), [(STEM, 64), (GROUPED, 14), (DEPTHWISE, 16)], ids=str)
def test_the_image_moves_in_whole_vectors_with_no_bank_conflict(options, side):
    large = job_for("conv2d", dtype="f16", arch="sm_80", bias=True, activation="gelu", **options)
    job = Job.of(replace(large.problem, shape=(2, side, side, options["shape"][3])), large.target, large.config)
    assert job.ptx == large.ptx
    inspection = inspect_job(job)
    assert inspection.findings == [] and inspection.totals["conflicts"] == 0
    assert [each.assembly.spill_bytes for each in inspection.resources] == [0]
    x, y = inspection.by_buffer["x", "load"], inspection.by_buffer["y", "store"]
    assert x["bytes_by_16"] == x["bytes"] < 2 * job.layouts["x"].stored_bytes and efficiency(y) == 1


def test_tuning_tries_other_tiles_and_the_general_kernel():
    job = job_for("conv2d", dtype="f16", arch="sm_80", **DEPTHWISE)
    candidates = set(job.problem.candidates(job.layouts, job.target))
    assert {each.variant for each in candidates} == {"halo", "direct"} and len(candidates) > 4
    small = replace(job.problem, shape=(1, 5, 9, 16), filter=(3, 3, 16), groups=16)
    for config in candidates:
        if config.variant == "halo":
            check(Job.of(small, job.target, config))


def test_a_copy_of_the_image_is_named():
    assert halo_job(dtype="f16", **STEM | {"filter": (3, 3, 8)}).slow_path is None
    odd = halo_job(dtype="f16", shape=(256, 299, 299, 3), filter=(3, 3, 8))
    assert odd.slow_path.startswith("x is copied first") and odd.plan.launches[0].entry.name == "repack_x"


@pytest.mark.parametrize(
    ("options", "need"),
    [
        ({"dtype": "f32"}, "f16 or bf16"),
        ({"arch": "sm_75"}, "sm_80"),
        ({"semiring": "max-plus"}, "a sum of products"),
        ({"shape": (1, 8, 8, 6), "groups": 2}, "groups that fill vectors"),
        ({"shape": (1, 8, 8, 3), "dilation": (2,)}, "no dilation along W"),
        ({"shape": (1, 8, 8, 512)}, "a filter that fits the registers"),
    ],
    ids=str,
)
def test_refusals(options, need):
    with pytest.raises(UnsupportedError, match=f"the halo variant needs {need}"):
        job_for("conv2d", variant="halo", **{"dtype": "f16", "arch": "sm_80"} | options)


def test_only_conv2d_has_it():
    with pytest.raises(InputError, match="unknown matmul variant"):
        job_for("matmul", variant="halo")
