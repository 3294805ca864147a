"""Gives a cubin's PTX back its source lines. Two DWARF line tables map its machine code to source and to PTX."""

import bisect
import io
import posixpath
import struct
from collections.abc import Iterator
from typing import NamedTuple

# DWARF 2, section 6.2.4: the header's length, the size of an instruction, the line base and range, the opcode base.
_HEADER = struct.Struct("<6xIBxbBB")
_HEADER_START = 10  # where that length counts from
_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE = range(5)
_END_SEQUENCE = 1
_INLINED_AT = 0x90  # NVIDIA's extended opcode. It gives the number of the caller's row, or 0


class _LineRow(NamedTuple):
    address: int
    file: str
    line: int


def source_lines(source_table: bytes, ptx_table: bytes) -> dict[int, str]:
    """The `file:line` of each PTX line that has machine code of its own."""
    origins = {}
    for source_rows, ptx_rows in zip(_sequences(source_table), _sequences(ptx_table), strict=False):
        for row in ptx_rows:
            if after := bisect.bisect_right(source_rows, row.address, key=lambda each: each.address):
                source = source_rows[after - 1]
                origins[row.line] = f"{source.file}:{source.line}"
    return origins


def _sequences(table: bytes) -> Iterator[list[_LineRow]]:
    """The rows of each function. Code inlined from another file gets the line that called it, as in the parser."""
    if not table:
        return
    header_bytes, step, line_base, line_range, opcode_base = _HEADER.unpack_from(table)
    stream = io.BytesIO(table[: 4 + int.from_bytes(table[:4], "little")])
    stream.seek(_HEADER.size)
    operand_counts = stream.read(opcode_base - 1)
    files = _files(stream)
    stream.seek(_HEADER_START + header_bytes)

    rows: list[_LineRow] = []
    address, file, line, caller = 0, 1, 1, 0
    while byte := stream.read(1):
        opcode = byte[0]
        if opcode >= opcode_base:
            steps, lines = divmod(opcode - opcode_base, line_range)
            address += steps * step
            line += line_base + lines
        elif opcode == _EXTENDED:
            extended = io.BytesIO(stream.read(_leb128(stream)))
            [kind] = extended.read(1)
            if kind == _INLINED_AT:
                caller = _leb128(extended)
            elif kind == _END_SEQUENCE:
                yield rows
                rows = []
                address, file, line, caller = 0, 1, 1, 0
        elif opcode == _ADVANCE_PC:
            address += _leb128(stream) * step
        elif opcode == _ADVANCE_LINE:
            line += _leb128(stream, signed=True)
        elif opcode == _SET_FILE:
            file = _leb128(stream)
        else:
            for _ in range(operand_counts[opcode - 1]):
                _leb128(stream)
        if opcode >= opcode_base or opcode == _COPY:
            row = _LineRow(address, files.get(file, ""), line)
            is_from_elsewhere = 0 < caller <= len(rows) and rows[caller - 1].file != row.file
            rows.append(rows[caller - 1]._replace(address=address) if is_from_elsewhere else row)


def _files(stream: io.BytesIO) -> dict[int, str]:
    folders = ["", *iter(lambda: _string(stream), "")]
    files: dict[int, str] = {}
    while name := _string(stream):
        folder, _time, _size = (_leb128(stream) for _ in range(3))
        files[len(files) + 1] = posixpath.join(folders[folder], name)
    return files


def _string(stream: io.BytesIO) -> str:
    return b"".join(iter(lambda: stream.read(1).strip(b"\0"), b"")).decode(errors="replace")


def _leb128(stream: io.BytesIO, signed: bool = False) -> int:
    value = bits = 0
    while True:
        [byte] = stream.read(1)
        value |= (byte & 0x7F) << bits
        bits += 7
        if byte < 0x80:
            return value - (1 << bits) if signed and byte & 0x40 else value
