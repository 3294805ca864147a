"""What a kernel's `sanitize`, `inspect` and `estimate` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A fault that `Kernel.sanitize` found."""

    kind: str  # race, uninitialized, out-of-bounds, misaligned, deadlock or trap
    message: str
    lines: tuple[str, ...]  # file:line of each access involved
    severity: str = "error"  # or "warning", for what breaks a rule but is known to work on today's GPUs


@dataclass(frozen=True)
class Counts:
    """What `Kernel.inspect` counted on the simulator. The figures are exact, and are those of `gpukit inspect`."""

    global_efficiency: float
    bank_conflicts: int
    warp_instructions: int
    registers: int | None  # these two need ptxas
    spill_bytes: int | None
    hotspots: tuple[str, ...]  # for people: each line that wastes something


@dataclass(frozen=True)
class Estimate:
    """What `Kernel.estimate` worked out. It is a model, and never a measurement: see docs/estimate.md."""

    gpu: str
    us: float
    limit: str  # such as "DRAM", "tensor" or "latency"
    hotspots: tuple[str, ...]  # for people: the lines to blame, worst first
