"""Reads cubins. The simulator cannot run their machine code, but one built with -lineinfo also holds its PTX."""

import functools
import struct
from dataclasses import dataclass

from gpukit.sanitize.driver.line_tables import source_lines
from gpukit.sanitize.driver.pointers import read_bytes

CUBIN_MAGIC = b"\x7fELF"
_HEADER = struct.Struct("<8xB23xQQI2x5H")
_SECTION = struct.Struct("<I20xQQ24x")  # its name, offset and size


@dataclass(frozen=True)
class Cubin:
    data: bytes

    @classmethod
    def at(cls, address: int) -> "Cubin":
        """The driver gets no length, so the ELF header has to say where the file ends."""
        header = _HEADER.unpack(read_bytes(address, _HEADER.size))
        _, segments_at, sections_at, _, segment_size, segments, section_size, sections, _ = header
        end = max(segments_at + segments * segment_size, sections_at + sections * section_size)
        return cls(read_bytes(address, end))

    @property
    def sm(self) -> int:
        abi, _, _, flags, *_ = _HEADER.unpack_from(self.data)
        return int(flags >> 8 if abi >= 8 else flags) & 0xFF

    @functools.cached_property
    def sections(self) -> dict[str, bytes]:
        _, _, first, _, _, _, spacing, count, names_index = _HEADER.unpack_from(self.data)
        headers = [_SECTION.unpack_from(self.data, first + number * spacing) for number in range(count)]
        names_at = headers[names_index][1]

        def name(offset: int) -> str:
            return self.data[names_at + offset : self.data.index(0, names_at + offset)].decode()

        return {name(name_at): self.data[start : start + size] for name_at, start, size in headers}

    @property
    def ptx(self) -> str:
        """It is empty without -lineinfo. Its comments and its `.loc` directives have been blanked."""
        return self.sections.get(".nv_debug_ptx_txt", b"").replace(b"\0", b"\n").decode(errors="replace")

    @functools.cached_property
    def origins(self) -> dict[int, str]:
        """The source line behind each line of that PTX."""
        return source_lines(self.sections.get(".debug_line", b""), self.sections.get(".nv_debug_line_sass", b""))
