"""`gpukit check`: anyone's kernels, under the sanitizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from gpukit.backends.base import Backend
from gpukit.backends.choice import BACKENDS, choose_backend
from gpukit.cli import PATH
from gpukit.cli.output import finding_fields, notice, print_findings, print_indented, print_json
from gpukit.cli.progress import progress
from gpukit.cli.sanitizer_options import sanitizer_options, tally
from gpukit.errors import GpukitError
from gpukit.launchfile.check import Checked, check_launch_file
from gpukit.launchfile.reader import launch_path, read_launch_file
from gpukit.launchfile.suppressions import Judged, Policy
from gpukit.sim.launch import Options

_STATUS_WORDS = {0: "ok", 1: "with findings", 2: "not checked"}  # by a file's exit status


@dataclass(frozen=True)
class _FileResult:
    path: Path
    checked: Checked
    judged: Judged
    error: str | None = None  # why it was not checked

    @property
    def status(self) -> int:
        return 2 if self.error else int(self.judged.fails)


@click.command()
@click.argument("paths", metavar="LAUNCH.yaml...", nargs=-1, required=True, type=PATH)
@click.option(
    "--backend",
    "backend_name",
    metavar="|".join(BACKENDS),
    default="sim",
    show_default=True,
    help="Where to run. Only the simulator finds races.",
)
@sanitizer_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check(paths: tuple[Path, ...], backend_name: str, options: Options, policy: Policy, as_json: bool) -> None:
    """Find races, bad accesses and wrong results in any PTX or CUDA kernel.

    A launch file names the kernel, its grid and its arguments. A folder stands for the launch.yaml in it.

    \b
        ptx: saxpy.ptx            # or, with nvcc, source: saxpy.cu
        grid: 4
        block: 256
        buffers:
          x: {shape: [1000], dtype: f32, random: normal}
          y: {shape: [1000], dtype: f32, fill: 0}
        args: [2.0, x, y, 1000]

    The exit status is 1 after an error, or with --strict a warning, and 2 if a file could not be checked.
    """
    backend = choose_backend(backend_name, options)
    if backend.device:
        notice("A GPU run only compares outputs; --backend sim also finds races and bad accesses.")
    results = []
    for path in map(launch_path, paths):
        result = _attempt(path, backend, policy)
        results.append(result)
        if result.error:
            notice(f"error: {result.error}")
        elif not as_json:
            _print_result(result)
    statuses = [result.status for result in results]
    if as_json:
        print_json(_fields(results, backend))
    elif len(results) > 1:
        counts = [f"{statuses.count(status)} {words}" for status, words in _STATUS_WORDS.items() if status in statuses]
        print_indented(f"{len(results)} files: {', '.join(counts)}", 0)
    if any(statuses):
        raise SystemExit(max(statuses))


def _attempt(path: Path, backend: Backend, policy: Policy) -> _FileResult:
    """It does not raise, so that the other files are still checked."""
    error = None
    checked = Checked([], [], finished=False)
    try:
        with progress(path.parent.name or path.name) as on_progress:
            checked = check_launch_file(read_launch_file(path), backend, on_progress)
    except GpukitError as cause:
        error = str(cause)
    except MemoryError:
        error = f"{path}: the launch does not fit in memory"
    return _FileResult(path, checked, policy.judge(checked.findings), error)


def _print_result(result: _FileResult) -> None:
    verdict = tally(result.judged), "bold red" if result.judged.fails else "bold green"
    print_indented(Text.assemble(f"{result.path}: ", verdict), 0)
    reason = "no buffer has 'expect'" if result.checked.finished else "a fault stopped the kernel"
    compared = ", ".join(result.checked.compared) or f"no output: {reason}"
    print_indented(f"compared {compared}", 2)
    print_findings(result.judged.findings, indent=2)


def _fields(results: list[_FileResult], backend: Backend) -> dict[str, Any]:
    findings = []
    files = []
    for result in results:
        file = str(result.path)
        findings += [{**finding_fields(finding), "file": file} for finding in result.judged.findings]
        files.append(
            {"file": file, "ok": not result.status, "compared": result.checked.compared, "error": result.error}
        )
    return {
        "ok": all(file["ok"] for file in files),
        "backend": backend.name,
        "findings": findings,
        "suppressed": sum(result.judged.suppressed for result in results),
        "files": files,
    }
