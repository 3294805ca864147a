"""cuda.core's cubins hold their PTX only if they are built with line information."""

import functools
from typing import Any


def adapt(core: Any) -> None:
    _ask_for_lines(core.ProgramOptions)
    _ask_for_lines(core.LinkerOptions)


def _ask_for_lines(options_class: Any) -> None:
    finish = options_class.__post_init__

    @functools.wraps(finish)
    def with_lines(options: Any) -> None:
        options.lineinfo = options.lineinfo or not options.debug  # debug information has the lines too
        finish(options)

    options_class.__post_init__ = with_lines
