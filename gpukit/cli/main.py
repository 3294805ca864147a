"""The `gpukit` command. Each subcommand is imported only when it runs, so that --help answers at once."""

import importlib
import io
import signal
import sys

import click

from gpukit.errors import GpukitError, unknown

_COMMANDS = {
    "run": "Run an op, and verify its result.",
    "emit-ptx": "Print an op's PTX, or export it for other programs.",
    "inspect": "Estimate a kernel's time, and count its traffic and conflicts.",
    "check": "Find races and bad accesses in any PTX or CUDA kernel.",
    "sanitize": "Run your own CUDA or Triton program with no GPU, and find its bugs.",
    "bench": "Verify a config's cases, and time or estimate them.",
    "tune": "Find and store the fastest tiles for the cases of a config.",
    "compare": "Say which cases got faster or slower between two saved runs.",
    "info": "Show the GPU, the tools and the ops.",
}
# Exit statuses.
_BAD_INPUT = 2
_INTERRUPTED = 130


class _Commands(click.Group):
    """Imports a subcommand's module only when that subcommand is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            if ctx.resilient_parsing:
                return None
            raise unknown("command", name, _COMMANDS)
        identifier = name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"gpukit.cli.{identifier}"), identifier)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(
    "gpukit",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": lambda t: t.replace("_", "-")},
)
@click.version_option(package_name="gpukit", message="gpukit %(version)s")
def gpukit() -> None:
    """Generate, compile, launch and verify PTX kernels, with or without a GPU.

    \b
      gpukit run transpose --rows 1024 --cols 512
      gpukit emit-ptx ger
      gpukit bench configs/attention.yaml

    The exit status is 1 for a wrong result or a finding, and 2 for bad input or a missing GPU or tool.
    """


def main(arguments: list[str] | None = None) -> None:
    """Runs the command line, and exits. Any expected failure is printed as one line."""
    if arguments is None:  # gpukit is the program, so it may change the process's settings
        # Click would answer `| head` with status 1, which here means a wrong result.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        if isinstance(sys.stdout, io.TextIOWrapper):  # a case's or a file's name may not fit the locale
            sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(gpukit.main(arguments, "gpukit", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        message = error.format_message()
    except click.ClickException as error:
        message = f"error: {' '.join(error.format_message().split())}"
    except (GpukitError, OSError) as error:
        message = f"error: {' '.join(str(error).splitlines())}"
    except MemoryError:
        message = "error: the problem does not fit in this machine's memory"
    except click.Abort:
        sys.exit(_INTERRUPTED)
    click.echo(message, err=True)
    sys.exit(_BAD_INPUT)
