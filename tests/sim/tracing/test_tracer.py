"""The tracer skips most of each loop and computes no data. Its counts must still be the simulator's."""

import math

import numpy as np
import pytest

from gpukit.backends.simulator import OWN_KERNELS, Simulator, buffer_region
from gpukit.ops.attention.kernels.spec import Tiles
from gpukit.plan import Buffer
from gpukit.sim.engine.threads import Geometry
from gpukit.sim.launch import Options
from gpukit.sim.tracing.control_flow import FlowGraph
from gpukit.sim.tracing.tracer import TracedLaunch
from gpukit.sim.tracing.traces import SampleEnd
from gpukit.sim.units.tensor_map_encoding import encode
from gpukit.verify.made_up import Operands
from tests.ops.running import configured, job_for, with_sms

HALF = {"dtype": "f16", "head_dim": 64}


def drawing_tiles(**options):
    job = job_for("attention", arch="sm_90", causal=True, **options)
    tiles = Tiles(4, 16, 32 if "page_size" in options else 128)
    return with_sms(configured(job, tiles=tiles, balanced=True, packs_heads=True, splits=1, stream_k=False), 2)


JOBS = {
    "simt": lambda: configured(job_for("matmul", variant="tiled", arch="sm_80", m=70, n=70, k=1000), splits=1),
    "mma": lambda: configured(job_for("matmul", arch="sm_80", dtype="f16", m=100, n=64, k=4008), splits=1),
    "naive": lambda: job_for("matmul", variant="naive", arch="sm_80", m=9, n=20, k=301),
    "wgmma": lambda: with_sms(job_for("matmul", variant="wgmma", arch="sm_90", dtype="f16", m=1024, n=64, k=2560), 2),
    "softmax": lambda: job_for("softmax", variant="naive", arch="sm_80", rows=3, cols=1001),
    "window": lambda: configured(
        job_for("attention", arch="sm_80", seq=128, seq_kv=4000, causal=True, window=3000, **HALF),
        splits=1,
        stream_k=False,
    ),
    "decode": lambda: configured(job_for("attention", arch="sm_80", seq=1, seq_kv=5000, **HALF), splits=2),
    "drawn tiles": lambda: drawing_tiles(seq=256, seq_kv=4096, **HALF),
    "tiles drawn by a warpgroup": lambda: drawing_tiles(seq=128, seq_kv=1024, kv_heads=1, page_size=16),
}


@pytest.mark.parametrize("name", JOBS)
def test_visits_agree_with_the_simulator(name):
    job = JOBS[name]()
    buffers = Operands.of(job.problem, {}).buffers
    options = Options(sanitize=False, count=True, max_steps=OWN_KERNELS.max_steps)
    simulations = Simulator(options).run(job.plan, buffers).simulations
    launch, simulation = max(
        zip(job.plan.launches, simulations, strict=True), key=lambda pair: pair[1].thread_instructions
    )

    buffers |= {name: Buffer(np.zeros(size, np.uint8)) for name, size in job.plan.scratch.items()}
    regions = [buffer_region(number, *named) for number, named in enumerate(buffers.items(), 1)]
    arguments = launch.packed_arguments({region.name: region.base + region.origin for region in regions}, encode)
    traced = TracedLaunch.of(launch.entry, Geometry(launch.grid, launch.block, launch.shared_bytes), arguments, regions)
    trace = traced.trace(np.arange(math.prod(traced.geometry.clusters)), in_detail=True)

    blocks = traced.slicer.blocks
    lengths = np.array([len(block.pcs) for block in blocks])
    exact = np.array([simulation.counters.by_pc[block.pcs[-1]]["warp_instructions"] for block in blocks])
    errors = np.abs(trace.visits.sum(axis=(1, 2)) - exact) @ lengths
    # Attention rescales its output only when a row's maximum grows, which depends on the data.
    assert errors <= (0.04 if job.problem.op == "attention" else 0.005) * (exact @ lengths)
    assert any(isinstance(item, SampleEnd) for path in trace.paths for item in path)


def test_loops_stay_together_wherever_their_blocks_lie():
    # 1 and 4 are a loop, with 4 out of line. 2 is a loop after it.
    graph = FlowGraph([[1], [4, 2], [2, 3], [], [1]])
    assert graph.bodies == {1: {1, 4}, 2: {2}}
    assert sorted(range(5), key=graph.order().__getitem__) == [0, 1, 4, 2, 3]
