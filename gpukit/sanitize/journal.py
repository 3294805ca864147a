"""What the processes of a program share with the command that runs it: its settings, and a journal.

The journal is a file with a line of JSON for each thing that happened. Any number of processes append to it.
"""

import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpukit.files.records import rebuild
from gpukit.findings import Finding
from gpukit.sim.launch import Options

SETTINGS_VARIABLE = "GPUKIT_SANITIZE"


@dataclass(frozen=True)
class SessionSettings:
    journal: str  # its path
    sm: int
    options: Options

    def to_environment(self) -> dict[str, str]:
        return {SETTINGS_VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_environment(cls) -> "SessionSettings":
        return rebuild(cls, json.loads(os.environ[SETTINGS_VARIABLE]))


@dataclass(frozen=True)
class JournalEntry:
    launched: str | None = None  # a kernel that was simulated
    findings: list[Finding] = field(default_factory=list)
    not_simulated: str | None = None  # why some of the program's work on the GPU was not done
    unsupported: str | None = None  # a call that the driver lacks


class Journal:
    def __init__(self, path: str) -> None:
        self.path = path

    def add(self, entry: JournalEntry) -> None:
        """One write in append mode, so that lines never mix, and a crash loses none."""
        line = json.dumps(entry, default=vars) + "\n"
        with open(self.path, "ab", buffering=0) as file:
            file.write(line.encode())

    def entries(self) -> Iterator[JournalEntry]:
        """A process that outlives the program may be in the middle of a line, which is left out."""
        with Path(self.path).open(encoding="utf-8") as file:
            yield from (rebuild(JournalEntry, json.loads(line)) for line in file if line.endswith("\n"))
