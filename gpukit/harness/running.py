"""One verified run of a job, on either backend."""

from dataclasses import dataclass

from gpukit.backends.base import Backend, Outcome, Progress, no_progress
from gpukit.backends.cuda import Cuda
from gpukit.harness.jobs import Job
from gpukit.harness.memory import check_room, host_room
from gpukit.harness.operands import Operands
from gpukit.harness.verify import Verdict, Verifier
from gpukit.ops.problem import Arrays
from gpukit.sim.launch import Options

OWN_KERNELS = Options(max_steps=2**32)  # their loops are as long as the problem's rows
_SANITIZER_BYTES = 24  # per element touched


@dataclass(frozen=True)
class Run:
    operands: Operands
    outcome: Outcome
    verdict: Verdict


def check_fits(job: Job, backend: Backend) -> None:
    """Before anything is allocated. An operand that is being made up, or kept for the reference, is there twice."""
    spans = [layout.span_bytes for layout in job.layouts.values()]
    scratch = sum(job.plan.scratch.values())
    if isinstance(backend, Cuda):
        check_room(sum(spans) + scratch + 2 * backend.l2_bytes, backend.free_bytes(), f"the {backend.device_name}")
        check_room(sum(spans) + max(spans), host_room(), "this machine's memory")
    else:
        shadow = _SANITIZER_BYTES * sum(layout.stored_bytes // layout.dtype.size for layout in job.layouts.values())
        check_room(sum(spans) + max(spans) + scratch + shadow, host_room(), "the simulator, in this machine's memory,")


def run_job(
    job: Job,
    backend: Backend,
    given: Arrays | None = None,
    seed: int = 0,
    verify: bool = True,
    progress: Progress = no_progress,
) -> Run:
    """The job must have been planned for the layouts of what is `given`."""
    check_fits(job, backend)
    operands = Operands.of(job.problem, given or {}, seed)
    verifier = Verifier(job.problem, operands) if verify else None
    running = 1.0 if not verify else 0.9 if backend.name == "sim" else 0.1  # its share of the time
    outcome = backend.run(job.plan, operands.buffers, lambda share: progress(share * running))
    verdict = Verdict("none", [])
    if verifier and outcome.finished:
        verdict = verifier.verdict(lambda share: progress(running + share * (1 - running)))
    return Run(operands, outcome, Verdict(verdict.coverage, outcome.findings + verdict.findings))
