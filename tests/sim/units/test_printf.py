"""Each conversion gives what the C library's does."""

import ctypes
import itertools
import math
import struct

import pytest

from gpukit.sim.units.printf import parse_format

INTEGERS = (0, 7, -1, 300, -70000, 2**31, -(2**63))
FLOATS = (0.0, -0.0, 1.5, -2.5, 1e-5, 123456789.125, 1.999999, 5e-324, math.inf, -math.inf, math.nan)
LETTERS = {
    **dict.fromkeys(("d", "i", "u", "o", "x", "X", "hd", "hhu", "ld", "llx", "zu"), INTEGERS),
    **dict.fromkeys(("f", "lf", "F", "e", "E", "g", "G"), FLOATS),
}


def in_c(text, *arguments):
    given = [ctypes.c_double(each) if isinstance(each, float) else ctypes.c_int64(each) for each in arguments]
    out = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).snprintf(out, len(out), text.encode(), *given)
    return out.value


def simulated(text, *arguments):
    bits = (
        int.from_bytes(struct.pack("<d" if isinstance(each, float) else "<q", each), "little") for each in arguments
    )

    def read_string(address, limit):
        return ctypes.string_at(address)[:limit]

    pieces = parse_format(text.encode())
    return b"".join(piece if isinstance(piece, bytes) else piece.format(bits, read_string) for piece in pieces)


@pytest.mark.parametrize("letter", LETTERS)
def test_numbers(letter):
    flags = ("", "-", "+", " ", "0", "#", "+0", "-0", "#0")
    for flag, width, precision, value in itertools.product(flags, ("", "12"), ("", ".", ".3"), LETTERS[letter]):
        text = f"%{flag}{width}{precision}{letter}"
        assert simulated(text, value) == in_c(text, value), text


@pytest.mark.parametrize("text", ["%a", "%A", "%.0a", "%.2a", "%.15a", "%+020a"])
def test_hexadecimal_floats(text):
    assert [simulated(text, value) for value in FLOATS] == [in_c(text, value) for value in FLOATS]


def test_strings_pointers_and_stars():
    word = ctypes.create_string_buffer("wörd".encode())
    at = ctypes.addressof(word)
    text = "%s|%-7s|%7.1s|%s|%c%3c|%p %p|%*d|%*d|%.*f|%.*f|100%%"
    arguments = at, at, at, 0, 65, 66, 4096, 0, 4, 1, -4, 2, 2, 0.125, -1, 0.5
    assert simulated(text, *arguments) == in_c(text, *arguments)


def test_what_is_no_conversion_is_printed_as_it_is():
    assert simulated("%y %d %", 3) == b"%y 3 %"
