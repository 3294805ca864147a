"""Collects the findings of a launch, and folds repeats of one mistake into the first."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from gpukit.dtypes import Array
from gpukit.findings import Finding, Kind, Severity, Site
from gpukit.plan import Entry
from gpukit.ptx.printer import print_instruction
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.threads import Geometry


class Fault(Exception):
    """The launch cannot go on, as it could not on a GPU. Its finding is already in the log."""


class Witness(NamedTuple):
    """One thread at one instruction. It becomes a `Site` of a finding."""

    action: str
    first_block: int  # of the thread's batch
    thread: int  # in that batch
    pc: int


class FindingLog:
    def __init__(self, entry: Entry, program: Program, geometry: Geometry) -> None:
        self.entry = entry
        self.program = program
        self.geometry = geometry
        self.first_block = 0  # of the batch that is running
        self._findings: dict[object, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    def witness(self, action: str, thread: int, pc: int) -> Witness:
        """The witness for a thread of the batch that is running."""
        return Witness(action, self.first_block, int(thread), pc)

    def add(
        self,
        kind: Kind,
        message: str,
        witnesses: Sequence[Witness],
        count: int = 1,
        buffer: str | None = None,
        offset: int | None = None,
        cause: int | None = None,
        severity: Severity = "error",
        fatal: bool = False,
    ) -> None:
        """Findings fold if they have the same sites, or the same `cause`: the one pc that is to blame."""
        sites = [(witness.action, witness.pc) for witness in witnesses] if cause is None else [("", cause)]
        key = kind, severity, fatal, buffer, frozenset((action, self._line(pc)) for action, pc in sites)
        if key in self._findings:
            self._findings[key].count += count
        else:
            shown = tuple(map(self._site, witnesses))
            self._findings[key] = Finding(kind, message, self.entry.name, buffer, offset, shown, count, severity, fatal)

    def fault(
        self,
        pc: int,
        kind: Kind,
        message: str,
        action: str,
        threads: Array,
        buffer: str | None = None,
        offset: int | None = None,
    ) -> NoReturn:
        """Add a finding that shows the first of `threads`, and stop the launch."""
        self.add(kind, message, [self.witness(action, threads[0], pc)], len(threads), buffer, offset, fatal=True)
        raise Fault

    def _line(self, pc: int) -> str | int:
        """The source line, or else the PTX line. Unrolling and inlining copy one mistake to many PTX lines."""
        return self._source(pc) or self.program.ops[pc].instruction.line

    def _source(self, pc: int) -> str | None:
        instruction = self.program.ops[pc].instruction
        return self.entry.origins.get(instruction.line, instruction.origin)

    def _site(self, witness: Witness) -> Site:
        instruction = self.program.ops[witness.pc].instruction
        block, thread = self.geometry.coordinates(witness.first_block, witness.thread)
        text = print_instruction(instruction)
        return Site(witness.action, block, thread, instruction.line, text, self._source(witness.pc))
