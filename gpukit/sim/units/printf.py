"""The format strings of device printf."""

import functools
import math
import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

_CONVERSION = re.compile(rb"%(?:%|([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|z|j|t|)([cdiouxXpeEfFgGaAs]))")
_INTEGER_BITS = {"hh": 8, "h": 16, "": 32}  # any other length is 64
_FLOATS = "eEfFgGaA"
_DIGITS = {"d": "d", "i": "d", "u": "d", "o": "o", "x": "x", "X": "x"}
_HEX_FRACTION_DIGITS = 13  # of a double
_MAX_WIDTH = 2**16  # so that a stray argument of `*` cannot fill the memory

ReadString = Callable[[int, int | None], bytes]  # at an address, and no longer than a limit


class Conversion(NamedTuple):
    """`%[flags][width][.precision][length]letter`"""

    flags: str
    width: str
    precision: str | None
    length: str
    letter: str

    @property
    def argument_sizes(self) -> list[int]:
        """In bytes. Each `*` takes an int before the value. A float is passed as a double, and a short as an int."""
        is_wide = self.letter in f"{_FLOATS}ps" or (self.letter != "c" and self.length not in _INTEGER_BITS)
        return [4] * (self.width, self.precision).count("*") + [8 if is_wide else 4]

    def format(self, arguments: Iterator[int], read_string: ReadString) -> bytes:
        """`arguments` gives the bits of each."""
        width = _signed(next(arguments), 32) if self.width == "*" else int(self.width or 0)
        precision = None if self.precision is None else self._precision(arguments)
        bits = next(arguments)
        pads_with_zeros = False
        if self.letter == "s":
            prefix, body = "", (read_string(bits, precision) if bits else b"(null)").decode("latin-1")
        elif self.letter == "c":
            prefix, body = "", chr(bits % 256)
        elif self.letter == "p":
            prefix, body = "", hex(bits) if bits else "(nil)"
        elif self.letter in _FLOATS:
            [value] = struct.unpack("<d", bits.to_bytes(8, "little"))
            prefix, body = self._float(value, precision)
            pads_with_zeros = math.isfinite(value)
        else:
            prefix, body = self._integer(bits, precision)
            pads_with_zeros = precision is None

        room = min(abs(width), _MAX_WIDTH)
        if "-" in self.flags or width < 0:
            text = (prefix + body).ljust(room)
        elif "0" in self.flags and pads_with_zeros:
            text = prefix + body.rjust(room - len(prefix), "0")
        else:
            text = (prefix + body).rjust(room)
        return (text.upper() if self.letter.isupper() else text).encode("latin-1")

    def _precision(self, arguments: Iterator[int]) -> int | None:
        given = _signed(next(arguments), 32) if self.precision == "*" else int(self.precision or 0)
        return min(given, _MAX_WIDTH) if given >= 0 else None

    def _sign(self, is_negative: bool) -> str:
        return "-" if is_negative else next((flag for flag in "+ " if flag in self.flags), "")

    def _integer(self, bits: int, precision: int | None) -> tuple[str, str]:
        """The sign or base, and the digits."""
        width = _INTEGER_BITS.get(self.length, 64)
        value = _signed(bits, width) if self.letter in "di" else bits % 2**width
        digits = format(abs(value), _DIGITS[self.letter]).lstrip("0").zfill(1 if precision is None else precision)
        if self.letter in "di":
            return self._sign(value < 0), digits
        if "#" in self.flags and self.letter == "o" and not digits.startswith("0"):
            return "0", digits
        return "0x" if "#" in self.flags and self.letter in "xX" and value else "", digits

    def _float(self, value: float, precision: int | None) -> tuple[str, str]:
        """The sign and any base, and the digits."""
        sign = self._sign(math.copysign(1, value) < 0)
        if not math.isfinite(value):
            return sign, str(abs(value))
        if self.letter in "aA":
            return f"{sign}0x", _hexadecimal(abs(value), precision)
        keeps_point = "#" if "#" in self.flags else ""
        return sign, format(abs(value), f"{keeps_point}.{6 if precision is None else precision}{self.letter}")


def _signed(bits: int, width: int) -> int:
    half = 1 << width - 1
    return (bits + half) % (2 * half) - half


def _hexadecimal(value: float, precision: int | None) -> str:
    digits, exponent = value.hex().removeprefix("0x").split("p")
    whole, fraction = digits.split(".")
    if precision is None:
        fraction = fraction.rstrip("0")
    else:
        kept = min(precision, _HEX_FRACTION_DIGITS)
        rounded = round(float.fromhex(digits) * 16**kept)
        digits = f"{rounded:0{kept + 1}x}"
        whole, fraction = digits[0], digits[1:].ljust(precision, "0")
    return f"{whole}.{fraction}".rstrip(".") + f"p{exponent}"


@functools.lru_cache(maxsize=256)
def parse_format(text: bytes) -> tuple[bytes | Conversion, ...]:
    """Plain text and conversions, in order. A `%` that starts no conversion is plain text."""
    pieces: list[bytes | Conversion] = []
    end = 0
    for found in _CONVERSION.finditer(text):
        pieces.append(text[end : found.start()])
        end = found.end()
        if found[0] == b"%%":
            pieces.append(b"%")
        else:
            flags, width, precision, length, letter = (part.decode() for part in found.groups(b""))
            pieces.append(Conversion(flags, width, None if found[3] is None else precision, length, letter))
    return *pieces, text[end:]
