"""One benchmark case: verified and timed on a GPU, or verified at a reduced size on the simulator."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from gpukit.backends.base import Backend
from gpukit.backends.cuda import Cuda
from gpukit.errors import TooLargeError, UnsupportedError
from gpukit.harness.configs import Case
from gpukit.harness.jobs import Job
from gpukit.harness.running import run_job
from gpukit.harness.verify import Verdict
from gpukit.targets import Target


@dataclass(frozen=True)
class Result:
    case: Case
    job: Job | None = None
    verdict: Verdict = field(default_factory=lambda: Verdict("none", []))
    skipped: str | None = None
    reduced_to: dict[str, Any] = field(default_factory=dict)
    time_us: float | None = None
    copy_us: float | None = None


def bench_case(case: Case, backend: Backend, target: Target, seed: int) -> Result:
    try:
        job = Job.of(case.problem(), target, case.variant)
        return _timed(case, job, backend, seed) if isinstance(backend, Cuda) else _simulated(case, job, backend, seed)
    except (UnsupportedError, TooLargeError) as error:
        return Result(case, skipped=str(error))


def _simulated(case: Case, job: Job, backend: Backend, seed: int) -> Result:
    small = job.reduced()
    verdict, changes = run_job(small, backend, seed=seed).verdict, small.changes_from(job)
    return Result(case, job, Verdict("reduced", verdict.findings) if changes else verdict, reduced_to=changes)


def _timed(case: Case, job: Job, gpu: Cuda, seed: int) -> Result:
    run = run_job(job, gpu, seed=seed)
    with gpu.load(job.plan, run.operands.buffers) as resident:
        time_us = statistics.median(gpu.time(resident.launch))
    return Result(
        case, job, run.verdict, time_us=time_us, copy_us=statistics.median(gpu.time_copy(job.moved_bytes // 2))
    )
