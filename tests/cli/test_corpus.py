"""Other compilers' PTX through `gpukit check`, whole and damaged."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpukit.cli.check import check

CASES = Path(__file__).parents[1] / "corpus" / "cases"
SCRAPS = [
    "",
    "0",
    "-1",
    "1.5",
    "9" * 30,
    "x",
    "%r1",
    "%p1",
    "%rd1",
    ".f32",
    ".v4",
    "é",
    "\0",
    "\t",
    "\n",
    *'[]{}:;,*&"',
]


def cases(*families):
    paths = [path for family in families for path in sorted(CASES.glob(f"{family}-*"))]
    assert paths
    return pytest.mark.parametrize("case", paths, ids=lambda path: path.name)


def run(case, *options):
    result = CliRunner().invoke(check, [str(case), "--json", *options], catch_exceptions=False)
    return result, json.loads(result.stdout)


@cases("core", "mma", "ada", "hopper", "cluster")
def test_a_sound_kernel_passes(case):
    result, report = run(case)
    assert (result.exit_code, report["ok"], report["findings"], result.stderr) == (0, True, [], "")
    assert len(report["files"][0]["compared"]) == (case / "launch.yaml").read_text().count("expect:") > 0


@cases("bug")
def test_a_bug_gives_its_finding_and_no_other(case):
    result, report = run(case)
    assert (result.exit_code, report["ok"]) == (1, False)
    assert [finding["kind"] for finding in report["findings"]] == [(case / "finding.txt").read_text().strip()]


def damaged(text, generator):
    """Cut short, or with one line or token dropped, doubled or replaced."""
    kind = generator.choice(["cut", "line", "token", "token", "token"])
    start, end = generator.choice([*re.finditer(r".+\n" if kind == "line" else r"[%.]?\w+|\S", text)]).span()
    if kind == "cut":
        return text[:start]
    replacement = generator.choice(["", text[start:end] * 2] if kind == "line" else SCRAPS)
    return text[:start] + replacement + text[end:]


@cases("core", "bug", "mma-f16", "hopper-tma-f16", "cluster")
@pytest.mark.parametrize("name", ["kernel.ptx", "launch.yaml"])
def test_damage_gets_its_file_line_and_cause(tmp_path, monkeypatch, case, name):
    monkeypatch.chdir(shutil.copytree(case, tmp_path / "case"))
    generator, refused = random.Random(f"{case.name}/{name}"), 0
    for _ in range(16):
        Path(name).write_text(damaged((case / name).read_text(), generator), encoding="utf-8")
        result, report = run(".", "--max-steps", "5000")
        if result.exit_code == 2:
            refused += 1
            # A block that the kernel's own directives forbid is found at the launch, which has no line.
            assert re.fullmatch(r"error: ((kernel\.ptx|launch\.yaml):\d+: |launch\.yaml: kernel ).+\n", result.stderr)
        else:
            has_error = any(finding["severity"] == "error" for finding in report["findings"])
            assert (result.exit_code, result.stderr) == (int(has_error), "")
    assert refused
