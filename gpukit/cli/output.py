"""What every command prints with. Results go to stdout; notices and progress go to stderr."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from gpukit.findings import Finding
from gpukit.launchfile.mangling import plain_name

SCHEMA = 1
_LONG_VECTOR = re.compile(r"\{([^,{}]+)(?:,[^,{}]+){7,}, ?([^,{}]+)\}")

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def print_json(fields: Mapping[str, Any]) -> None:
    print(json_text(fields))


def json_text(fields: Mapping[str, Any]) -> str:
    """One object. JSON has no NaN or infinity, so those become null."""
    return json.dumps(_plain({"schema": SCHEMA, **fields}), indent=2, allow_nan=False)


def _plain(value: Any) -> Any:
    """The value in the types that JSON has."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def notice(text: str) -> None:
    """Prints to stderr. The text is not wrapped, for the sake of grep and of editors that follow `file:line`."""
    err.print(text, soft_wrap=True)


def print_findings(findings: Iterable[Finding], indent: int = 0, console: Console = out) -> None:
    for finding in findings:
        folded = finding.count > 1 and finding.kind != "mismatch"
        heading = Text.assemble(
            (f"warning: {finding.kind}", "bold yellow")
            if finding.severity == "warning"
            else (finding.kind, "bold red"),
            f" in kernel {plain_name(finding.kernel)}" if finding.kernel else "",
            f" at {plain_name(finding.buffer)}" if finding.buffer else "",
            f", byte {finding.offset}" if finding.buffer and finding.offset is not None else "",
            f" ({finding.count} times)" if folded else "",
        )
        print_indented(heading, indent, console)
        print_indented(finding.message, indent + 2, console)
        for site in finding.sites:
            who = f"{site.action} by thread {list(site.thread)} of block {list(site.block)}"
            print_indented(who, indent + 2, console)
            print_indented(f"PTX line {site.line}: {abridged(site.instruction)}", indent + 4, console)
            if site.source:
                # It is not wrapped, so that an editor or a CI log can link it.
                console.print(Text(" " * (indent + 4) + _from_source(site.source)), soft_wrap=True)


def abridged(instruction: str) -> str:
    """A wgmma may list over a hundred registers."""
    return _LONG_VECTOR.sub(r"{\1, ..., \2}", instruction)


def print_source(source: str, indent: int) -> None:
    print_indented(_from_source(source), indent)


def _from_source(source: str) -> str:
    return f"from {source.removeprefix(os.getcwd() + os.sep)}"


def print_indented(text: str | Text, indent: int, console: Console = out) -> None:
    """Prints the text wrapped to the terminal's width, with every line indented."""
    for line in Text.assemble(text).wrap(console, max(console.width - indent, 20)):
        line.rstrip()
        console.print(Text.assemble(" " * indent, line), soft_wrap=True)


def finding_fields(finding: Finding) -> dict[str, Any]:
    return dataclasses.asdict(finding)
