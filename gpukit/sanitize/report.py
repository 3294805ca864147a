"""Folds the journal of all a program's processes into one report."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from gpukit.findings import Finding
from gpukit.launchfile.mangling import plain_name
from gpukit.launchfile.suppressions import Policy
from gpukit.sanitize.journal import Journal


@dataclass(frozen=True)
class ProgramReport:
    program_status: int
    launches: Counter[str]  # by kernel
    findings: list[Finding]
    not_simulated: list[str]  # the reasons
    unsupported: list[str]  # calls


def read_report(journal: Journal, program_status: int, policy: Policy) -> ProgramReport:
    """A finding that is to be shown never folds into one that `policy` hides."""
    launches = Counter[str]()
    findings: dict[Hashable, Finding] = {}
    reasons: dict[str | None, None] = {}
    calls: dict[str | None, None] = {}
    for entry in journal.entries():
        if entry.launched:
            launches[entry.launched] += 1
        for finding in entry.findings:
            first = findings.setdefault((_mistake(finding), policy.hides(finding)), finding)
            if first is not finding:
                first.count += finding.count
        reasons[entry.not_simulated] = calls[entry.unsupported] = None
    return ProgramReport(
        program_status, launches, [*findings.values()], [*filter(None, reasons)], [*filter(None, calls)]
    )


def _mistake(finding: Finding) -> Hashable:
    """What the findings of one mistake share, whatever the launch's buffers, or the template's arguments."""
    places = frozenset((site.action, site.source or (finding.kernel, site.line)) for site in finding.sites)
    return finding.kind, finding.severity, finding.fatal, plain_name(finding.kernel or ""), places or finding.message
