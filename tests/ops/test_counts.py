"""The default variants' traffic. The simulator's counts are exact, so they hold the kernels' tuning in place."""

from collections import Counter

import pytest

from gpukit.analysis.inspection import efficiency, inspect_job
from tests.ops.cases import ALIGNED, MISSES, ODD, SIZES
from tests.ops.running import job_for

pytestmark = pytest.mark.usefixtures("ptxas")

ODD_EFFICIENCY = 0.85
OVERLAP = 1.2  # tiles of ragged rows overlap by a vector in 16 along two axes, and read a little past each row's ends
BYTES_IN_FLIGHT = 32 * 1024  # for each SM


def inspected(case, most_bytes=1.0):
    """The inspection, and its counts for the main operands. Checks what holds for every shape."""
    job = case.job(arch="sm_80")
    inspection = inspect_job(job)
    assert inspection.findings == []
    largest = max(layout.count for layout in job.layouts.values())
    main = {
        (name, direction): counts
        for (name, direction), counts in inspection.by_buffer.items()
        if name in job.layouts and name not in job.problem.side_inputs and job.layouts[name].count * 2.5 > largest
    }
    for (name, _), counts in main.items():
        assert 1 <= counts["bytes"] / job.layouts[name].stored_bytes <= most_bytes or name in case.notes.get(
            "reread", ()
        )
    if not job.problem.flops():
        assert min(resources.bytes_in_flight for resources in inspection.resources) >= BYTES_IN_FLIGHT
    return job, inspection, main


@pytest.mark.parametrize("case", ALIGNED, ids=str)
def test_aligned_shapes(case):
    _, inspection, main = inspected(case)
    assert efficiency(inspection.totals) >= 0.98
    assert inspection.totals["conflicts"] == 0
    narrow = {name for (name, _), counts in main.items() if counts["bytes_by_16"] < counts["bytes"]}
    assert narrow == set(case.notes.get("narrow", ()))


@pytest.mark.parametrize("case", ODD, ids=str)
def test_odd_shapes(case):
    _, inspection, main = inspected(case, OVERLAP)
    misses = MISSES.get(str(case), {})
    assert efficiency(sum(main.values(), Counter())) >= misses.get("efficiency", ODD_EFFICIENCY)
    assert inspection.totals["conflicts"] <= misses.get("conflicts", 0.1) * inspection.totals["wavefronts"]


@pytest.mark.parametrize("dtype", ["u8", "f16"])
def test_the_small_tiles_of_a_small_odd_transpose_are_efficient_too(dtype):
    job = job_for("transpose", dtype=dtype, rows=1023, cols=517, arch="sm_90")
    assert efficiency(inspect_job(job).totals) >= ODD_EFFICIENCY


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize("op", ["transpose", "ger", "softmax"])
def test_a_small_problem_has_a_block_for_every_sm(op, dtype, arch):
    sizes = {"m": 1024, "n": 512} if op == "ger" else {"rows": 1024, "cols": 512}
    job = job_for(op, dtype="bf16" if dtype == "u8" and op != "transpose" else dtype, arch=arch, **sizes)
    assert job.plan.launches[0].grid[0] >= job.target.gpu.sms
