"""Reads a suppression file, and decides which findings a run shows and whether they fail it."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import get_args

from gpukit.errors import unknown
from gpukit.files.documents import Node, read_document
from gpukit.findings import Finding, Kind
from gpukit.launchfile.mangling import is_called, plain_name, signature

_CRITERIA = ("kind", "kernel", "source")
_SOURCE = re.compile(r"([^:]+?)(?::(\d{1,9})(?:-(\d{1,9}))?)?")


@dataclass(frozen=True)
class SourceLines:
    """Some lines of the files whose paths end in `pattern`."""

    pattern: str
    lines: range | None  # None for all

    def has(self, source: str) -> bool:
        """`source` is a `file:line`. For one of gpukit's own kernels it may be two, with "in" between."""
        places = re.findall(r"(?:^| in )(.+?):(\d+)(?= in |$)", source)
        return any(self._has_file(path) and (self.lines is None or int(line) in self.lines) for path, line in places)

    def _has_file(self, path: str) -> bool:
        path = posixpath.normpath(path)
        return path == self.pattern or path.endswith(f"/{self.pattern}") or fnmatchcase(f"/{path}", f"*/{self.pattern}")


@dataclass(frozen=True)
class Suppression:
    """One entry of the file. It hides the findings that meet all its criteria."""

    kind: str | None
    kernel: str | None
    source: SourceLines | None

    def hides(self, finding: Finding) -> bool:
        sources = [site.source for site in finding.sites if site.source]
        return (
            self.kind in (None, finding.kind)
            and (self.kernel is None or _names(self.kernel, finding.kernel))
            and (self.source is None or any(map(self.source.has, sources)))
        )


def _names(pattern: str, symbol: str | None) -> bool:
    if symbol is None:
        return False
    plain = plain_name(symbol)
    spellings = symbol, plain, plain.rpartition("::")[2], signature(symbol)
    return is_called(symbol, pattern) or any(fnmatchcase(spelling, pattern) for spelling in spellings)


@dataclass(frozen=True)
class Judged:
    """The findings of a run, after a `Policy`."""

    findings: list[Finding]  # those to show
    suppressed: int  # how many more there were
    fails: bool


@dataclass(frozen=True)
class Policy:
    """What `--strict` and `--suppress` ask for."""

    strict: bool = False
    suppressions: tuple[Suppression, ...] = ()

    def hides(self, finding: Finding) -> bool:
        """A fault that stopped its launch is never hidden, since the rest of the kernel went unchecked."""
        return not finding.fatal and any(entry.hides(finding) for entry in self.suppressions)

    def judge(self, findings: Iterable[Finding]) -> Judged:
        found = list(findings)
        shown = [each for each in found if not self.hides(each)]
        fails = any(self.strict or finding.severity == "error" for finding in shown)
        return Judged(shown, len(found) - len(shown), fails)


def read_suppressions(path: Path) -> tuple[Suppression, ...]:
    """The file is a YAML list of entries. It may also be one entry, or empty."""
    document = read_document(path, may_be_empty=True)
    if document.is_null:
        return ()
    return tuple(map(_suppression, document.items() if document.is_list else [document]))


def _suppression(entry: Node) -> Suppression:
    if not entry.is_mapping:
        raise entry.expected("an entry such as '- {kind: race, kernel: scan, source: scan.cu:12}'")
    fields = entry.fields([*_CRITERIA, "reason"])
    kind, kernel, source = map(fields.get, _CRITERIA)
    if not (kind or kernel or source):
        raise entry.error("an entry needs a kind, a kernel or a source, or it would hide everything")
    return Suppression(
        kind=_kind(kind) if kind else None,
        kernel=kernel.text() if kernel else None,
        source=_lines(source) if source else None,
    )


def _kind(node: Node) -> str:
    kind = node.text().lower()
    if kind not in get_args(Kind):
        raise node.error(unknown("kind", node.text(), get_args(Kind)))
    return kind


def _lines(node: Node) -> SourceLines:
    match = _SOURCE.fullmatch(node.text())
    if not match or match[1].isdigit():
        raise node.expected("FILE, FILE:LINE or FILE:FIRST-LAST")
    path, first, last = match.groups()
    lines = range(int(first), int(last or first) + 1) if first else None
    if lines is not None and not lines:
        raise node.error(f"the lines {first}-{last} run backwards")
    return SourceLines(posixpath.normpath(path), lines)
