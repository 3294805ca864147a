from dataclasses import replace

import numpy as np
import pytest

from gpukit.analysis.estimate import model
from gpukit.analysis.estimate.model import estimate_job, estimate_plan
from gpukit.errors import NoEstimateError
from gpukit.ops.contract.kernels.spec import Tile
from gpukit.plan import Buffer, Plan
from gpukit.sim.tracing import tracer
from gpukit.targets import gpu_named
from tests.analysis.estimate.kernels import chains, estimated, loop
from tests.ops.running import configured, job_for

pytestmark = pytest.mark.usefixtures("nvdisasm")

FMA = chains("fma.rn.f32 %f#, %f#, %f#, %f#;", 16)
GEMM = {"arch": "sm_90", "dtype": "bf16", "m": 4096, "n": 4096, "k": 4096}


def with_stages(job, stages):
    return configured(job, tile=replace(job.config.tile, stages=stages))


def test_the_naive_transpose_is_far_behind_the_tiled_one_and_its_store_is_blamed():
    naive, tiled = (
        estimate_job(job_for("transpose", variant=variant, arch="sm_90", rows=8192, cols=8192))
        for variant in ("naive", "tiled")
    )
    assert tiled.limit == "DRAM" and naive.us > 1.3 * tiled.us
    assert "global" in naive.lines[0].instruction and "permute/kernels.py" in naive.lines[0].source


def test_too_few_stages_show_though_every_count_is_the_same():
    job = job_for("matmul", **GEMM)
    enough, few = (estimate_job(with_stages(job, stages)) for stages in (4, 2))
    assert (enough.limit, few.limit) == ("tensor", "latency")
    assert few.us > 1.2 * enough.us > 1.2 * 2 * 4096**3 / 989e6
    assert enough.lines[0].instruction.startswith("wgmma.mma_async")
    assert few.lines[0].instruction.startswith("mbarrier.try_wait")


def test_warpgroups_that_take_turns_also_wait_for_the_steps_that_the_other_skipped(monkeypatch):
    job = job_for("matmul", **GEMM | {"m": 2048, "n": 2048})
    job = configured(job, tile=Tile(64, 64, 64, 2, 64, 64), cluster=1, splits=1, ping_pong=True)
    sampled = estimate_job(job)
    monkeypatch.setattr(tracer, "_PIPELINE_WAITS", 1000)
    monkeypatch.setattr(model, "cached", lambda kind, key, build: build())
    assert sampled.limit == "latency" and sampled.us == pytest.approx(estimate_job(job).us, rel=0.1)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_causal_attention_does_about_half_the_work(arch):
    sizes = {"arch": arch, "dtype": "bf16", "heads": 16, "seq": 8192, "head_dim": 128}
    full, causal = (estimate_job(job_for("attention", causal=causal, **sizes)) for causal in (False, True))
    assert causal.us / full.us == pytest.approx(0.53, abs=0.06)


def test_lengths_in_memory_count():
    sizes = {"arch": "sm_80", "dtype": "bf16", "batch": 2, "heads": 64, "seq": 1, "seq_kv": 32768, "head_dim": 128}
    job = job_for("attention", kv_len=(32768, 32768), **sizes)
    short = estimate_job(job, buffers={"kv_len": Buffer(np.array([8192, 8192], np.int32))})
    assert short.us == pytest.approx(estimate_job(job).us / 4, rel=0.25)


def test_a_plan_takes_the_sum_of_its_launches():
    job = job_for("attention", variant="unfused", arch="sm_80", dtype="f16", heads=8, seq=2048, head_dim=64)
    estimate = estimate_job(job)
    assert [launch.kernel for launch in estimate.launches] == [launch.entry.name for launch in job.plan.launches]
    assert estimate.us > 2 * max(launch.us for launch in estimate.launches) > 4
    assert estimate_plan(Plan(), {}, gpu_named("A100")).us == 0


def test_it_is_made_once_for_the_same_plan_and_contents(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUKIT_CACHE_DIR", str(tmp_path))
    ptx = FMA.replace("mov.u32 %i, 0;", "mov.u32 %i, 0;\nld.global.u32 %n, [%x];")

    def us(iterations):
        return estimated(ptx, 108, 1024, 1, buffers={"x": Buffer(np.array([iterations], np.uint32))}).us

    first = us(10_000)
    assert us(20_000) == pytest.approx(2 * first, rel=0.02)
    monkeypatch.setattr(model, "LaunchModel", None)
    assert us(10_000) == first


def test_no_buffer_changes():
    y = np.zeros(4, np.uint32)
    body = "st.global.u32 [%y], %n;\natom.global.add.u32 %r1, [%y+4], 1;\nld.u32 %r2, [%y];\nadd.u32 %i, %i, %r2;"
    assert estimated(loop(body), 4, 32, 8, buffers={"y": Buffer(y)}).us > 0
    assert not y.any()


def test_a_wait_for_another_block_is_taken_to_end():
    body = "poll:\nld.volatile.global.u32 %r1, [%x];\nsetp.eq.u32 %p1, %r1, 0;\n@%p1 bra poll;"
    assert estimated(loop(body), 4, 32, 1).us < 4


@pytest.mark.parametrize(
    ("ptx", "options", "cause"),
    [
        (loop("ld.global.u32 %i, [%x];"), {}, "a long loop whose length cannot be worked out"),
        (loop("ld.global.u32 %n, [%x+4096];"), {}, "faults: read of 4 bytes outside 4096 bytes"),
        (loop("", target="sm_80"), {"gpu": "T4"}, "is for sm_80, which the T4 cannot run"),
        (FMA, {"gpu": "T4", "shared": 100_000}, "does not fit an SM of the T4"),
        (loop("pmevent 1;"), {}, "does not support instruction 'pmevent'"),
    ],
    ids=["endless", "fault", "target", "shared memory", "unsupported"],
)
def test_where_there_is_none_the_cause_is_named(ptx, options, cause):
    with pytest.raises(NoEstimateError, match=cause):
        estimated(ptx, 1, 32, 8, **options)


@pytest.mark.parametrize("tool", ["find_ptxas", "find_nvdisasm"])
def test_without_a_tool_it_says_how_to_get_it(tool, monkeypatch):
    monkeypatch.setattr(model, tool, lambda: None)
    with pytest.raises(NoEstimateError, match=r"pip install .*\[ptxas\]"):
        estimated(FMA, 1, 32, 1)


def test_a_stage_that_no_one_waits_for_changes_little():
    """Two blocks share each SM. Whether they fall into step must not decide the estimate."""
    job = job_for("conv2d", arch="sm_80", dtype="f16", shape=(256, 28, 28, 128), filter=(3, 3, 128), padding=(1, 1))
    three, four = (estimate_job(configured(job, tile=Tile(128, 128, 32, stages, 64, 64))) for stages in (3, 4))
    assert three.us == pytest.approx(four.us, rel=0.05)


@pytest.mark.parametrize("period", [2, 3, 5])
def test_blocks_that_differ_only_in_their_guards_count_in_proportion(period):
    """One block in each `period` stores 64 KB, and the others run the same instructions with their guard false."""
    before = f"rem.u32 %r1, %block, {period};\nsetp.eq.u32 %p1, %r1, 0;\nmul.wide.u32 %a1, %block, 65536;"
    before += "\nadd.u64 %a1, %a1, %y;\nmad.wide.u32 %a1, %thread, 16, %a1;"
    body = "@%p1 st.global.v4.u32 [%a1], {%i, %i, %i, %i};\nadd.u64 %a1, %a1, 4096;"
    every = estimated(loop(body, before.replace(f"%block, {period}", "%block, 1")), 30_000, 256, 16, size=2**31)
    some = estimated(loop(body, before), 30_000, 256, 16, size=2**31)
    assert every.limit == "DRAM"
    assert some.us == pytest.approx(every.us / period, rel=0.1)


@pytest.mark.parametrize(("arch", "size"), [("sm_80", 4096), ("sm_80", 1024)])
def test_no_candidate_is_clearly_ahead_of_the_default_matmul(arch, size):
    job = job_for("matmul", arch=arch, dtype="f16", m=size, n=size, k=size)
    tiles = [config.tile for config in job.problem.candidates(job.layouts, job.target)]
    others = [configured(job, tile=tile) for tile in tiles[:5]]
    assert estimate_job(job).us < 1.1 * min(estimate_job(other).us for other in others)


def test_no_warp_gives_way_to_one_that_waits_at_a_barrier():
    """This kernel's products come straight after its barrier. A scale for each column adds next to nothing."""
    sizes = {"arch": "sm_80", "dtype": "bf16", "b_dtype": "i8", "m": 16, "n": 28672, "k": 4096, "trans_b": True}
    plain, scaled = (estimate_job(job_for("matmul", scale_b=scale, **sizes)) for scale in (None, "column"))
    assert scaled.limit == "DRAM" and scaled.us == pytest.approx(plain.us, rel=0.02)
