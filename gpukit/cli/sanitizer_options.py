"""The flags of the commands that run anyone's kernels under the sanitizer."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from gpukit.cli import BIT_EXACT_HELP, PATH
from gpukit.launchfile.suppressions import Judged, Policy, read_suppressions
from gpukit.sim.engine.scheduler import Order
from gpukit.sim.launch import Options

_FLAGS = (
    click.option("--strict", is_flag=True, help="Fail on warnings too."),
    click.option(
        "--suppress",
        metavar="FILE",
        type=PATH,
        multiple=True,
        help="Hide the findings that this YAML file lists, by kind, kernel and source.",
    ),
    click.option(
        "--warp-order",
        "order",
        type=click.Choice(get_args(Order), case_sensitive=False),
        default=Options.order,
        show_default=True,
        help="Run a block's warps together, or each as far as it can go.",
    ),
    click.option(
        "--batch-threads",
        type=click.IntRange(1, 2**20),
        metavar="N",
        default=Options.batch_threads,
        show_default=True,
        help="Threads that run at the same time, in whole blocks or clusters.",
    ),
    click.option(
        "--max-steps",
        type=click.IntRange(min=1),
        metavar="N",
        default=Options.max_steps,
        show_default=True,
        help="Instructions after which a kernel counts as never ending.",
    ),
    click.option("--bit-exact", is_flag=True, help=BIT_EXACT_HELP),
)


def sanitizer_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags to a command, which gets them as `options`, for the simulator, and `policy`, for its findings."""

    @functools.wraps(command)
    def with_flags(
        *,
        strict: bool,
        suppress: tuple[Path, ...],
        order: Order,
        batch_threads: int,
        max_steps: int,
        bit_exact: bool,
        **others: Any,
    ) -> None:
        options = Options(order=order, max_steps=max_steps, batch_threads=batch_threads, bit_exact=bit_exact)
        suppressions = tuple(entry for path in suppress for entry in read_suppressions(path))
        command(options=options, policy=Policy(strict, suppressions), **others)

    for flag in reversed(_FLAGS):
        flag(with_flags)
    return with_flags


def tally(judged: Judged) -> str:
    """Such as "ok", "2 findings" or "ok, 1 warning, 3 suppressed"."""
    warnings = sum(finding.severity == "warning" for finding in judged.findings)
    counts = {"finding": len(judged.findings) - warnings, "warning": warnings}
    parts = [] if judged.fails else ["ok"]
    parts += [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
    if judged.suppressed:
        parts.append(f"{judged.suppressed} suppressed")
    return ", ".join(parts)
