"""What a check found wrong with a kernel."""

from dataclasses import dataclass
from typing import Literal

from gpukit.plan import Dim3

Kind = Literal["out-of-bounds", "misaligned", "uninitialized", "race", "deadlock", "trap", "mismatch", "invalid-call"]
# A warning breaks a rule of PTX in a way that is known to work on today's GPUs.
Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Site:
    """One thread at one instruction."""

    action: str  # "read", "write", "wait" and the like
    block: Dim3
    thread: Dim3
    line: int  # in the PTX
    instruction: str
    source: str | None  # the Python or CUDA line behind it


@dataclass
class Finding:
    """One fault that the sanitizer or the verifier reports."""

    kind: Kind
    message: str
    kernel: str | None = None
    buffer: str | None = None
    offset: int | None = None  # in bytes
    sites: tuple[Site, ...] = ()  # the first occurrence; a race has the earlier access first
    count: int = 1  # occurrences folded into this one
    severity: Severity = "error"
    fatal: bool = False  # it stopped the launch
