"""Connects the loaded libcuda to a driver in Python."""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

_HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
_handlers: list[Any] = []  # C has their addresses, so they must live on


def bind(call: Callable[[str, Sequence[int]], int]) -> None:
    def handle(symbol: bytes, count: int, arguments: Any) -> int:
        return int(call(_call_name(symbol), arguments[:count]))

    _handlers.append(_HANDLER(handle))
    pointer = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "gpukit_handler")
    pointer.value = ctypes.cast(_handlers[-1], ctypes.c_void_p).value


@functools.cache
def _call_name(symbol: bytes) -> str:
    """`cuMemcpyHtoD` for `cuMemcpyHtoD_v2_ptds`, and `cudaRegisterVar` for `__cudaRegisterVar`."""
    return re.sub(r"^__|_v\d|_pt(ds|sz)$", "", symbol.decode())
