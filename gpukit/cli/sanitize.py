"""`gpukit sanitize`: anyone's program, with the simulator as its GPU."""

import itertools
import signal
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from gpukit.cli import PATH
from gpukit.cli.output import err, finding_fields, json_text, notice, print_findings
from gpukit.cli.sanitizer_options import sanitizer_options, tally
from gpukit.errors import InputError
from gpukit.files.disk import check_writable, write_text
from gpukit.launchfile.mangling import signature
from gpukit.launchfile.suppressions import Judged, Policy
from gpukit.sanitize.report import ProgramReport
from gpukit.sanitize.session import KILLED, open_session, target_of
from gpukit.sim.launch import Options
from gpukit.targets import TARGETS, Target, target_named

_SOURCES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_MADE_UP = "Any GPU time that the program read is made up."
_NO_LAUNCH = "no kernel was launched, so nothing was checked"


class _PassesOnArguments(click.Command):
    """Takes its own options wherever they stand. Click would read nvcc's `-arch` as `-a -r -c -h`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        takes_value = {name: not option.is_flag for option in options for name in option.opts}
        own: list[str] = []
        for_nvcc: list[str] = []
        command: list[str] = []
        words = iter(args)
        for word in words:
            name = word.partition("=")[0].replace("_", "-")
            if name in takes_value:
                own.append(word)
                if takes_value[name] and "=" not in word:
                    own += itertools.islice(words, 1)
            elif word == "--":
                command = list(words)
            elif for_nvcc or word.startswith("-") or word.endswith(_SOURCES):
                for_nvcc.append(word)
            else:
                command = [word, *words]
        if not any(word.endswith(_SOURCES) for word in for_nvcc):
            own += for_nvcc  # for click to refuse
        rest = super().parse_args(ctx, own)
        ctx.params.update(nvcc_arguments=for_nvcc, command=command)
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(FILE.cu [NVCC FLAGS] [-- ARGUMENTS] | -- COMMAND)"]


@click.command(cls=_PassesOnArguments)
@click.option(
    "--arch",
    metavar="SM",
    help=f"The GPU that the program sees: {', '.join(TARGETS)}.  [default: that of nvcc's flags, else sm_90]",
)
@click.option("--report", "report_path", metavar="FILE", type=PATH, help="Save the findings as JSON.")
@sanitizer_options
def sanitize(
    nvcc_arguments: list[str],
    command: list[str],
    arch: str | None,
    report_path: Path | None,
    options: Options,
    policy: Policy,
) -> None:
    """Run your own CUDA or Triton program with no GPU, and find its races and bad accesses.

    \b
      gpukit sanitize main.cu -O2        # builds it and runs it
      gpukit sanitize -- make test       # nvcc inside it links against gpukit's runtime
      gpukit sanitize -- python train.py

    Stdout is the program's own, and findings go to stderr. The exit status is 1 after an error, 2 if a kernel could
    not be simulated or none was launched, and otherwise the program's.
    """
    sources = [word for word in nvcc_arguments if word.endswith(_SOURCES)]
    if not sources and not command:
        raise InputError("give a .cu file to build and run, or -- and a command")
    if sources and not sources[0].startswith("-") and not Path(sources[0]).is_file():
        raise InputError(f"cannot read {sources[0]}: no such file")
    target = target_named(arch) if arch else target_of(nvcc_arguments)
    if report_path:
        check_writable(report_path)

    with open_session(target, options) as session:
        program = [str(session.build(nvcc_arguments, sources[0]))] if sources else []
        report = session.run([*program, *command], policy)
    judged = policy.judge(report.findings)
    gaps = report.not_simulated or ([] if report.launches or judged.fails else [_NO_LAUNCH])
    status = 1 if judged.fails else 2 if gaps else report.program_status

    _print_report(report, judged, gaps, target)
    if report_path:
        fields = {"arch": target.name, **_fields(report, judged, gaps, status)}
        write_text(report_path, json_text(fields) + "\n")
    if status:
        raise SystemExit(status)


def _print_report(report: ProgramReport, judged: Judged, gaps: list[str], target: Target) -> None:
    print_findings(judged.findings, console=err)
    if report.unsupported:
        notice(f"note: these calls are not supported, and failed: {', '.join(report.unsupported)}")
    for reason in gaps:
        notice(f"error: {reason}")
    if gaps == [_NO_LAUNCH] and report.program_status:
        notice(f"note: the program's own exit status was {_status_text(report.program_status)}")
    if report.not_simulated and judged.findings:
        notice("note: that work was not done, which may itself cause a finding")
    if not report.launches and not judged.findings:
        return
    verdict = tally(judged).replace("ok", "not all checked") if gaps else tally(judged)
    launches = report.launches.total()
    kernels = len(report.launches)
    summary = Text.assemble(
        "gpukit: ",
        (verdict, "bold red" if judged.fails or gaps else "bold green"),
        f"; {launches} launch{'es' * (launches != 1)} of {kernels} kernel{'s' * (kernels != 1)}",
        f" on a simulated {target.name}. {_MADE_UP}",
        f" The program's own exit status was {_status_text(report.program_status)}." if report.program_status else "",
    )
    err.print(summary, soft_wrap=True)


def _status_text(status: int) -> str:
    """No shell stands between the program and the user to say that it crashed."""
    number = status - KILLED
    return f"{status} ({signal.strsignal(number)})" if number in list(signal.Signals) else str(status)


def _fields(report: ProgramReport, judged: Judged, gaps: list[str], status: int) -> dict[str, Any]:
    return {
        "ok": not status,
        "status": status,
        "program_status": report.program_status,
        "launches": report.launches.total(),
        "kernels": [
            {"name": name, "signature": signature(name), "launches": count} for name, count in report.launches.items()
        ],
        "findings": [finding_fields(finding) for finding in judged.findings],
        "suppressed": judged.suppressed,
        "not_simulated": gaps,
        "unsupported_calls": report.unsupported,
        "note": _MADE_UP,
    }
