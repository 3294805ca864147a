"""Reads nvcc's fat binaries, which hold PTX and cubins for several GPUs.

fatbinary_section.h gives the wrapper. The rest is not documented, and was read off nvcc's output.
"""

import ctypes
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from gpukit.sanitize.driver.pointers import read_bytes, read_list
from gpukit.sanitize.driver.status import CudaStatus, NotSimulated, demand

WRAPPER_MAGIC = struct.pack("<I", 0x466243B1)
FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_WRAPPER = struct.Struct("<4xiQQ")  # the version, the fat binary, and those that were linked into it
_LINKED_VERSION = 2
_HEADER = struct.Struct("<6xHQ")  # its own size, and that of the entries
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX, _CUBIN = 1, 2
_LZ4 = 0x2000
_ZSTD = 0x8000
_SUFFIXES = {0x100000: "a", 0x200000: "f"}


@dataclass(frozen=True)
class FatbinEntry:
    is_ptx: bool
    sm: int
    flags: int
    address: int
    stored_bytes: int
    full_bytes: int

    @property
    def suffix(self) -> str:
        """The "a" of sm_90a."""
        return "".join(suffix for flag, suffix in _SUFFIXES.items() if self.flags & flag)

    def read(self) -> bytes:
        stored = read_bytes(self.address, self.stored_bytes)
        if not self.flags & (_ZSTD | _LZ4):
            return stored
        full = ctypes.create_string_buffer(self.full_bytes)
        if self.flags & _ZSTD:
            sizes = ctypes.c_size_t(len(full)), ctypes.c_size_t(len(stored))
            size = _library("zstd").ZSTD_decompress(full, sizes[0], stored, sizes[1])
        else:
            size = _library("lz4").LZ4_decompress_safe(stored, full, len(stored), len(full))
        demand(size > 0, CudaStatus.INVALID_IMAGE)
        return full.raw[:size]


def unwrap(address: int) -> list[int]:
    """The addresses of a wrapper's fat binaries. With -rdc there is one for each source file."""
    version, fatbin, linked = _WRAPPER.unpack(read_bytes(address, _WRAPPER.size))
    if version != _LINKED_VERSION:
        return [fatbin]
    return list(itertools.takewhile(bool, (read_list(at, 1)[0] for at in itertools.count(linked, 8))))


def entries(address: int) -> Iterator[FatbinEntry]:
    header_bytes, size = _HEADER.unpack(read_bytes(address, _HEADER.size))
    at = address + header_bytes
    while at < address + header_bytes + size:
        kind, skipped, padded, compressed, sm, flags, full = _ENTRY.unpack(read_bytes(at, _ENTRY.size))
        demand(skipped, CudaStatus.INVALID_IMAGE)
        if kind in (_PTX, _CUBIN):
            yield FatbinEntry(kind == _PTX, sm, flags, at + skipped, compressed or padded, full)
        at += skipped + padded


def _library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(f"lib{name}.so.1")
    except OSError:
        raise NotSimulated(f"the program's PTX needs lib{name}.so.1; install it, or build with -no-compress") from None
