"""A job as a bundle for `gpukit check`, with made-up inputs."""

import math
from pathlib import Path

from gpukit.backends.simulator import Simulator
from gpukit.harness.bundles import write_bundle
from gpukit.harness.jobs import Job
from gpukit.harness.memory import check_room, host_room
from gpukit.harness.operands import Operands
from gpukit.harness.running import check_fits
from gpukit.harness.verify import Verifier, tolerance

_REFERENCE_BYTES = 32  # of float64 temporaries, for each unit of a reference's cost


def bundle_job(job: Job, folder: Path, seed: int) -> Path:
    """The expected outputs are the reference's, with its bounds, and owe nothing to the kernel."""
    check_fits(job, Simulator())
    shape, cost = job.problem.reference_space()
    whole = tuple(slice(0, extent) for extent in shape)
    check_room(math.prod(shape) * cost * _REFERENCE_BYTES, host_room(), "the reference, in this machine's memory,")
    operands = Operands.of(job.problem, {}, seed)
    references = Verifier(job.problem, operands).references(whole)
    expected = {name: tolerance(reference, operands.outputs[name]) for name, reference in references.items()}
    return write_bundle(folder, job.plan, operands.buffers, expected)
