"""How much work attention does, and how evenly its blocks share it. Full-size launches are traced, and not run."""

import re

import numpy as np
import pytest

from gpukit.analysis.estimate.model import _regions
from gpukit.analysis.inspection import inspect_job, inspect_plan
from gpukit.backends.simulator import OWN_KERNELS
from gpukit.errors import UnsupportedError
from gpukit.runtime.settings import settings_of, with_settings
from gpukit.sim.engine.threads import Geometry
from gpukit.sim.tracing.tracer import TracedLaunch
from gpukit.sim.units.tensor_map_encoding import encode
from gpukit.verify.made_up import Operands, made_up_side_inputs
from tests.ops.running import configured, job_for

LLAMA = {"arch": "sm_90", "heads": 32, "kv_heads": 8, "head_dim": 128, "causal": True}
ONE_LONG = {"batch": 8, "seq_kv": 65536, "kv_len": (512, 65536, 2048, 700, 0, 9000, 130, 4000)}
FEW_QUERIES = {
    "one request": {"seq": 1, "seq_kv": 65536},
    "ragged and paged": {"seq": 1, **ONE_LONG, "page_size": 16},
    "packed": {"cu_seqlens_q": (0, 1, 2, 3), "cu_seqlens_kv": (0, 300, 60000, 61000)},
    "17 queries": {"seq": 17, "seq_kv": 32768},
    "64 queries": {"batch": 3, "seq": 64, "seq_kv": 32768},
    "40 queries, ragged": {"seq": 40, **ONE_LONG},
}


def products_by_block(job):
    """How many tensor-core instructions each block issues."""
    side_inputs = made_up_side_inputs(job.problem, job.layouts, without={})
    regions = _regions(job.plan, side_inputs, {name: job.layouts[name] for name in job.layouts.keys() - side_inputs})
    launch = next(launch for launch in job.plan.launches if launch.entry.name == "attention")
    arguments = launch.packed_arguments({region.name: region.base + region.origin for region in regions}, encode)
    traced = TracedLaunch.of(launch.entry, Geometry(launch.grid, launch.block, launch.shared_bytes), arguments, regions)
    is_product = np.array(["mma" in op.instruction.opcode for op in traced.slicer.program.ops])
    products = np.array([is_product[list(block.pcs)].sum() for block in traced.slicer.blocks])
    return products @ traced.trace(np.arange(launch.grid[0]), in_detail=False).visits.sum(axis=2)


@pytest.mark.parametrize("options", FEW_QUERIES.values(), ids=FEW_QUERIES)
def test_a_few_queries_on_long_keys_fill_an_h100_evenly(options):
    products = products_by_block(job_for("attention", **LLAMA, **options))
    assert np.count_nonzero(products) >= 120
    assert products.max() <= 1.5 * products.mean()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_tiles_that_a_padding_mask_hides_are_skipped(arch):
    def sectors(seen):
        arrays = {"mask": np.isin(np.arange(1024), seen)}
        job = job_for("attention", arrays, arch=arch, heads=1, seq=32, seq_kv=1024)
        job = configured(job, splits=1, stream_k=False)
        buffers = Operands.of(job.problem, arrays).buffers
        return inspect_plan(job.plan, buffers, job.target, OWN_KERNELS).totals["sectors"]

    assert sectors(range(256, 384)) < sectors([0, 1023]) / 3


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "options", [{"bias": True, "page_size": 16}, {"kv_heads": 1, "seq": 20, "head_dim": 96, "v_head_dim": 64}], ids=str
)
def test_no_bank_conflicts(arch, options):
    totals = inspect_job(job_for("attention", arch=arch, **{"seq": 64, "seq_kv": 128} | options)).totals
    assert totals["conflicts"] == 0 < totals["wavefronts"]


@pytest.mark.parametrize(("dim", "columns"), [(24, 32), (64, 64), (80, 96), (96, 96), (160, 160)])
def test_wgmma_pads_v_to_a_multiple_of_32(dim, columns):
    ptx = "".join(job_for("attention", arch="sm_90", seq=4096, head_dim=dim).ptx)
    assert set(re.findall(r"m64n(\d+)k16\S+ {[^}]*}, {", ptx)) == {str(columns)}  # P V has its left in registers


def evenly_packed(batch, queries, keys):
    steps = {"cu_seqlens_q": queries, "cu_seqlens_kv": keys}
    return {name: tuple(range(0, (batch + 1) * step, step)) for name, step in steps.items()}


@pytest.mark.parametrize(("variant", "queries"), [("decode", 1), ("fused", 17), ("wgmma", 17)])
def test_a_batch_too_large_for_stream_k_is_planned_without_it(variant, queries):
    def config(batch):
        job = job_for("attention", variant=variant, arch="sm_90", heads=16, **evenly_packed(batch, queries, 1024))
        assert job.plan.launches
        assert ("split by length" in (job.slow_path or "")) != job.config.stream_k
        return job.config

    assert config(64).stream_k and not config(4096).stream_k


def test_stream_k_needs_no_more_scratch_for_more_sequences():
    def scratch(batch):
        job = job_for("attention", **LLAMA, **evenly_packed(batch, 32, 4096))
        assert job.config.stream_k
        return job.plan.scratch

    assert scratch(256) == scratch(64)


@pytest.mark.parametrize(
    ("case", "variant", "setting", "giving_way"),
    [
        ("ragged and paged", "decode", {"splits": "4"}, "stream_k"),
        ("40 queries, ragged", "wgmma", {"balanced": "true"}, "stream_k"),
        ("40 queries, ragged", "wgmma", {"warps": "12", "keys": "64"}, "packs_heads"),
        ("one request", "decode", {"stream_k": "true"}, "splits"),
    ],
)
def test_a_default_gives_way_to_a_setting_that_rules_it_out(case, variant, setting, giving_way):
    job = job_for("attention", variant=variant, **LLAMA, **FEW_QUERIES[case])
    default = settings_of(job)[giving_way]
    changed = settings_of(with_settings(job, setting))
    assert setting.items() <= changed.items() and changed[giving_way] != default
    with pytest.raises(UnsupportedError):
        with_settings(job, setting | {giving_way: default})


@pytest.mark.parametrize("seq", [577, 8192])
def test_grouped_heads_keep_tall_warps_on_mma_sync(seq):
    job = job_for("attention", **LLAMA | {"arch": "sm_80"}, batch=8, seq=seq)
    assert job.config.tiles.warp_rows == 32
    assert ("few keys" in (job.slow_path or "")) == (seq == 577)
