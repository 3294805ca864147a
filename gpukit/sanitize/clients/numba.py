"""numba-cuda must record source lines, and load PTX where it would link a cubin."""

import functools
from typing import Any


def adapt(dispatcher: Any) -> None:
    from numba.cuda.codegen import CUDACodeLibrary

    CUDACodeLibrary.get_cubin = _get_ptx
    _ask_for_lines(dispatcher.CUDADispatcher)


def _get_ptx(library: Any, cc: Any = None) -> Any:
    from cuda.core import ObjectCode

    ptx = library.get_lto_ptx(cc) if library._lto else library.get_asm_str(cc)
    return ObjectCode.from_ptx(ptx.encode())


def _ask_for_lines(dispatcher_class: Any) -> None:
    initialize = dispatcher_class.__init__

    @functools.wraps(initialize)
    def with_lines(dispatcher: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(dispatcher, *arguments, **keywords)
        options = dispatcher.targetoptions
        options["lineinfo"] = not options.get("debug")  # debug information has the lines too

    dispatcher_class.__init__ = with_lines
