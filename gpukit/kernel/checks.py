"""Checks of what users pass to the public builder. Each raises one line that names the cause."""

from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from gpukit.dtypes import I32, U32, DType
from gpukit.errors import BuildError
from gpukit.ptx import builder
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value
from gpukit.targets import WARP

_T = TypeVar("_T")
_DESCRIPTIONS: dict[type, str] = {
    str: "a string",
    DType: "such as gpukit.kernel.F32",
    Value: "a run-time value",
    Pointer: "a pointer, such as x + i",
}


def checked(what: str, given: object, kind: type[_T]) -> _T:
    if not isinstance(given, kind):
        raise BuildError(f"{what} is {_DESCRIPTIONS[kind]}, not {shown(given)}")
    return given


def shown(given: object) -> str:
    """The thing itself if its text is short, and else its type."""
    text = repr(given)
    return text if len(text) <= 40 and "\n" not in text else f"a {type(given).__name__}"


def checked_name(name: str) -> str:
    return checked("a name", name, str)


def checked_dtype(dtype: DType) -> DType:
    return checked("a type", dtype, DType)


def checked_count(what: str, number: int) -> int:
    if not isinstance(number, int | np.integer) or number < 1:
        raise BuildError(f"{what} must be one whole number of at least 1, known in Python, not {shown(number)}")
    return int(number)


def checked_choice(what: str, word: str, choices: Collection[str]) -> str:
    if not isinstance(word, str) or word not in choices:
        raise BuildError(f"{what} is one of {', '.join(map(repr, choices))}, not {shown(word)}")
    return word


def checked_pair(what: str, pair: tuple[Any, Any]) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise BuildError(f"{what} is a pair, for rows and for columns, not {shown(pair)}")
    return pair[0], pair[1]


def checked_index(k: builder.Kernel, what: str, index: Value | int) -> Value | int:
    """A Python integer, or an I32 of this kernel."""
    if isinstance(index, int | np.integer):
        return int(index)
    if not isinstance(index, Value) or index.dtype not in (I32, U32):
        raise BuildError(f"{what} takes I32, U32 or Python's integers, not {shown(index)}")
    check_own(k, index)
    return index.to(I32)


def check_own(k: builder.Kernel, value: Value) -> None:
    if value.code is not k.code:
        raise BuildError(f"{value} belongs to another kernel than {k.name}")


def check_whole_warps(k: builder.Kernel, what: str) -> None:
    if k.threads % WARP:
        raise BuildError(f"{what} needs a block of whole warps, and {k.threads} threads is no multiple of {WARP}")
