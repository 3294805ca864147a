"""Reading and writing where a caller's pointers point."""

import ctypes
import functools
from ctypes import c_uint8, c_uint64
from typing import Any

import numpy as np

from gpukit.dtypes import Array
from gpukit.sanitize.driver.status import demand


def store(address: int, value: float, kind: Any = c_uint64) -> None:
    demand(address)
    kind.from_address(address).value = value


def host_array(address: int, count: int) -> Array:
    """The caller's own bytes, not a copy."""
    demand(address or not count)
    return np.frombuffer(memoryview((c_uint8 * count).from_address(address)), np.uint8)


def read_bytes(address: int, size: int) -> bytes:
    demand(address or not size)
    return ctypes.string_at(address, size)


def read_list(address: int, count: int, kind: Any = c_uint64) -> list[int]:
    demand(address or not count)
    return list((kind * count).from_address(address))


def read_name(address: int) -> str:
    demand(address)
    return ctypes.string_at(address).decode(errors="surrogateescape")


def store_text(address: int, size: int, text: str) -> None:
    """Into the caller's buffer."""
    demand(address and size)
    data = text.encode()[: size - 1] + b"\0"
    ctypes.memmove(address, data, len(data))


def store_lasting_text(address: int, text: str) -> None:
    """Stores a pointer to a C string that is never freed."""
    store(address, ctypes.addressof(_lasting(text)))


@functools.cache
def _lasting(text: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text.encode())
