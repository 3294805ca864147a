"""What every backend offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from gpukit.findings import Finding
from gpukit.plan import Buffer, Plan
from gpukit.targets import Target

Buffers = Mapping[str, Buffer]
Progress = Callable[[float], None]  # hears the share of the work that is done, from 0 to 1


def no_progress(share: float) -> None:
    """For callers that show none."""


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    finished: bool = True  # false if a fault stopped the plan, so that its outputs mean nothing


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def target(self) -> Target:
        """What to generate code for, unless the user says otherwise."""

    def run(self, plan: Plan, buffers: Buffers, progress: Progress = no_progress) -> Outcome:
        """Run the plan once. Writable buffers then hold its results."""
