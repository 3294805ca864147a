"""Reading and writing where a caller's pointers point."""

import ctypes
from ctypes import c_uint64

import numpy as np

from tests.standin.status import Status, demand


def store(address, value, kind=c_uint64):
    demand(address, Status.INVALID_VALUE)
    kind.from_address(address).value = value


def host_array(address, count, kind=ctypes.c_uint8):
    demand(address or not count, Status.INVALID_VALUE)
    return np.ctypeslib.as_array((kind * count).from_address(address))


def store_text(address, size, text):
    data = text.encode()[: size - 1] + b"\0"
    ctypes.memmove(address, data, len(data))
