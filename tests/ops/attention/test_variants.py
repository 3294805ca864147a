"""What only one variant of attention does: persistent blocks, split keys, chunks of scores."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from gpukit.analysis.inspection import inspect_job
from gpukit.analysis.occupancy import occupancy
from gpukit.backends.ptxas import assemble
from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.errors import UnsupportedError
from gpukit.launchfile import export
from gpukit.launchfile.job_bundles import bundle_job
from gpukit.ops.attention.kernels.spec import Tiles
from gpukit.ops.attention.unfused import configure_unfused
from gpukit.runtime.jobs import Job
from tests.cli.calling import fine
from tests.ops.cases import LIMITS
from tests.ops.running import check, configured, job_for, normal, with_sms

CAUSAL_LIMITS = {
    "none": {},
    "more-queries-than-keys": {"causal": True, "seq_kv": 90},
    "window-and-lengths": {"causal": True, "window": 140, "kv_len": (0, 290), "scale": -0.3},
    "top-left": {"causal": True, "causal_align": "top-left", "window": 5, "kv_len": (300, 30), "scale": 0.0},
}


def attention(arrays=None, outputs=None, arch="sm_90", **options):
    return job_for("attention", arrays, outputs, arch=arch, **options)


@pytest.mark.parametrize(
    ("wanted", "options"),
    [
        ("wgmma", {"seq": 4096}),
        ("decode", {"seq": 1, "seq_kv": 8192}),
        ("decode", {"seq": 1, "seq_kv": 8192, "arch": "sm_80"}),
        ("fused", {"seq": 1, "seq_kv": 8192, "arch": "sm_75"}),
        ("wgmma", {"mask": "random"}),
        ("wgmma", {"head_dim": 96}),
        ("wgmma", {"head_dim": 192, "v_head_dim": 128, "softcap": 30.0, "bias": True, "page_size": 16}),
        ("simt", {"dtype": "f32", "page_size": 16}),
        ("fused", {"arch": "sm_100"}),
        ("unfused", {"dtype": "f32"}),
        ("unfused", {"head_dim": 12}),
    ],
)
def test_the_default_variant_where_the_choice_is_clear(wanted, options):
    """The thresholds between variants are left free, for timings to set."""
    assert attention(**options).config.variant == wanted


@pytest.mark.parametrize(("seq", "seq_kv"), [(17, 64), (16, 64), (16, 63)])
def test_the_default_is_fused_and_right_on_both_sides_of_a_threshold(seq, seq_kv):
    job = attention(seq=seq, seq_kv=seq_kv)
    assert job.config.variant != "unfused"
    check(job)


@pytest.mark.parametrize(
    ("groups", "balanced", "limits", "order"),
    [
        (1, True, "window-and-lengths", "first-warp"),
        (1, False, "none", "last-warp"),
        (2, True, "top-left", "last-warp"),
        (2, False, "window-and-lengths", "first-warp"),
        (3, True, "window-and-lengths", "last-warp"),
        (3, False, "more-queries-than-keys", "first-warp"),
    ],
)
def test_wgmma_blocks_take_several_tiles(groups, balanced, limits, order):
    job = attention(**{"batch": 2, "kv_heads": 1, "seq": 200, "seq_kv": 300} | CAUSAL_LIMITS[limits], return_lse=True)
    job = configured(with_sms(job, 3), tiles=Tiles(4 * groups, 16, 64), balanced=balanced)
    check(job, on=Simulator(replace(OWN_KERNELS, order=order)))


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_tuning_candidates_of_wgmma(dim):
    """Every seventh from the largest down, which still varies the warpgroups, the step and the stages."""
    default = attention(dtype="bf16", heads=1, seq=100, seq_kv=400, head_dim=dim, causal=True)
    jobs = []
    for config in list(default.problem.candidates(default.layouts, default.target))[::-7]:
        with suppress(UnsupportedError):
            jobs.append(Job.of(default.problem, default.target, config))
    assert jobs
    for job in jobs:
        check(job)


def test_wgmma_skips_the_spare_tiles_of_a_last_section():
    job = attention(heads=5, seq=70, seq_kv=130, causal=True)
    gpu = replace(job.target.gpu, sms=2, l2_bytes=2 * 2 * (2 * 130 * 64 * 2))  # sections of two heads
    job = Job.of(job.problem, replace(job.target, gpu=gpu))
    launch = job.plan.launches[-1]
    arguments = {
        parameter.name: value for parameter, value in zip(launch.entry.parameters, launch.arguments, strict=True)
    }
    assert (arguments["section"], job.config.balanced) == (2, True)
    check(job)


LAYOUTS = {
    "batch-seq-heads-dim": (lambda a: a.swapaxes(1, 2).copy().swapaxes(1, 2), set(), set()),
    "every-other-row": (lambda a: a.repeat(2, axis=2)[:, :, ::2], set(), set()),
    "reversed": (lambda a: a[::-1, ::-1, ::-1], {f"{name}_staged" for name in "qkvo"}, set()),
    "misaligned": (lambda a: np.pad(a, [(0, 0)] * 3 + [(1, 0)])[..., 1:], *[{f"{name}_staged" for name in "qkvo"}] * 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", ["wgmma", "decode"])
def test_only_operands_that_a_kernel_cannot_address_are_copied(variant, layout):
    arrange, *staged = LAYOUTS[layout]
    shapes = {"q": (2, 4, 3, 64), "k": (2, 2, 70, 64), "v": (2, 2, 70, 64)}
    arrays = {name: arrange(normal(shape, "f16", seed)) for seed, (name, shape) in enumerate(shapes.items())}
    outputs = {"o": arrange(np.zeros(shapes["q"], np.float16))}
    job = attention(arrays, outputs, variant=variant, causal=True)
    assert set(job.plan.scratch) - {"parts", "part_sums"} == staged[variant == "decode"]
    check(job, arrays | outputs)


@pytest.mark.parametrize("variant", ["wgmma", "decode", "unfused"])
def test_broadcast_operands(variant):
    q, k, v = (np.broadcast_to(normal(shape, "f16"), (2, 2, 40, 64)) for shape in ((2, 40, 64), (2, 1, 40, 64), 64))
    check(attention(arrays := {"q": q, "k": k, "v": v}, variant=variant), arrays)


@pytest.mark.parametrize(("limits", "splits"), [*zip(CAUSAL_LIMITS, (20, 3, 3, 1), strict=True)])
def test_decoding_in_any_number_of_parts(limits, splits):
    """Twenty are more than there are steps, and more than the merge loads at once. The rows fill two tiles."""
    sizes = {"batch": 2, "heads": 6, "kv_heads": 1, "seq": 11, "seq_kv": 300, "head_dim": 24}
    job = attention(**sizes | CAUSAL_LIMITS[limits], return_lse=True, variant="decode")
    check(configured(job, splits=splits))


def test_tuning_candidates_of_decoding():
    default = attention(heads=4, kv_heads=1, seq=1, seq_kv=300, mask="random")
    configs = list(default.problem.candidates(default.layouts, default.target))[::5]
    assert len({*configs} - {default.config}) >= 3
    for config in configs:
        check(Job.of(default.problem, default.target, config))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("batch", "keys"), [(16, 8192), (4, 32768), (1, 131072), (75, 8192)])
def test_decoding_fills_the_gpu_with_loads(ptxas, arch, batch, keys):
    """Memory needs about 32 KB in flight from every SM, and a last wave that is nearly full."""
    job = attention(arch=arch, batch=batch, heads=32, kv_heads=8, seq=1, seq_kv=keys, head_dim=128)
    target, tiles, launch = job.target, job.config.tiles, job.plan.launches[0]
    assembly = assemble(launch.entry, target)
    resident = occupancy(
        target, launch.block[0], assembly.registers, assembly.shared_bytes + launch.shared_bytes
    ).blocks
    waves = launch.grid[0] / (resident * target.gpu.sms)
    assert waves / np.ceil(waves) >= 0.9
    assert resident * (tiles.stages - 1) * tiles.keys * 2 * 128 * 2 >= 64 * 1024


@pytest.mark.parametrize("options", [{"seq": 1, "kv_heads": 1, "head_dim": 128}, {"head_dim": 64}, {"head_dim": 256}])
def test_no_bank_conflicts(options):
    totals = inspect_job(attention(**{"seq": 128, "seq_kv": 256} | options)).totals
    assert totals["conflicts"] == 0 < totals["wavefronts"]


def in_chunks(job, scores):
    return configured(job, steps=configure_unfused(job.problem.task(job.layouts, job.target), scores).steps)


@pytest.mark.parametrize(("scores", "chunks"), [(2 * 2 * 5 * 170, 2), (2 * 5 * 170, 4), (3 * 170, 16)])
def test_unfused_in_chunks_along_each_axis(scores, chunks):
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "seq": 5, "seq_kv": 170, "head_dim": 7}
    job = in_chunks(attention(dtype="f32", mask="random", **sizes, **LIMITS | {"kv_len": (150, 3)}), scores)
    assert [launch.entry.name for launch in job.plan.launches].count("softmax") == chunks
    assert job.plan.scratch["scores"] <= 4 * scores * 176 / 170
    check(job)


def test_unfused_in_chunks_where_the_first_has_wgmma():
    job = in_chunks(attention(variant="unfused", heads=2, seq=128, seq_kv=128, head_dim=128, causal=True), 128 * 128)
    assert job.config.steps.output.variant == "wgmma"
    check(job)


def test_unfused_in_chunks_exports_as_one_module_and_as_a_bundle(tmp_path, ptxas):
    job = in_chunks(attention(variant="unfused", heads=1, seq=41, seq_kv=170, head_dim=12, **LIMITS), 33 * 170)
    assert assemble(replace(job.plan.launches[0].entry, ptx=export.module(job)), job.target).warnings == ()
    fine(f"check {bundle_job(job, tmp_path, 0)}")


@pytest.mark.parametrize("dim", [64, 256])
def test_turing(dim):
    job = attention(arch="sm_75", kv_heads=1, seq=70, seq_kv=170, head_dim=dim, mask="random", **LIMITS)
    assert job.config.variant == "fused"
    check(job)
