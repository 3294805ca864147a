"""Copies and fills. They check their bounds, and keep track of which bytes have been written."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpukit.dtypes import Array
from gpukit.findings import Finding
from gpukit.sanitize.driver.memory import DEVICE_ADDRESSES, MemoryCalls
from gpukit.sanitize.driver.pointers import host_array, read_bytes, read_list
from gpukit.sanitize.driver.status import InvalidCall, NotSimulated, demand
from gpukit.sim.engine.regions import Region

BYTES_PER_US = 1000.0  # on the made-up clock
NO_ARRAYS = "a copy to or from a CUDA array is not supported"
_MEMCPY_2D_SIDE = struct.Struct("<QQI4xQQ8xQ")  # x, y, the memory's type, a host and a device pointer, and the pitch
_MEMCPY_3D_SIDE = struct.Struct("<QQQ8xI4xQQ16xQQ")  # x, y, z, the type, both pointers, the pitch and the height
_HOST, _DEVICE, _ARRAY = 1, 2, 3  # CUmemorytype


@dataclass(frozen=True)
class ByteRows:
    """One side of a copy. Plain host memory has no region."""

    address: int
    width: int
    height: int
    pitch: int
    region: Region | None

    @property
    def extent(self) -> int:
        return self.pitch * (self.height - 1) + self.width

    @property
    def data(self) -> Array:
        if self.region is None:
            return self._rows_of(host_array(self.address, self.extent), self.address)
        return self._rows_of(self.region.data, self.region.base)

    @property
    def defined(self) -> Array | bool:
        if self.region is None:
            return True
        defined = self.region.defined
        return defined if isinstance(defined, bool) else self._rows_of(defined, self.region.base)

    def write(self, data: Array, defined: Array | bool) -> None:
        self.data[:] = data
        region = self.region
        if region is None or region.base < DEVICE_ADDRESSES or region.defined is defined:
            return
        if isinstance(defined, bool) and self.width * self.height == region.size:
            region.defined = defined
            return
        if isinstance(region.defined, bool):
            region.defined = np.full(region.size, region.defined)
        self._rows_of(region.defined, region.base)[:] = defined

    def _rows_of(self, each_byte: Array, base: int) -> Array:
        return np.ndarray((self.height, self.width), each_byte.dtype, each_byte, self.address - base, (self.pitch, 1))


class Slices(NamedTuple):
    """One side of a copy in three dimensions."""

    address: int
    on_device: bool
    pitch: int
    height: int  # rows from one slice to the next

    def at(self, x: int, y: int, z: int) -> "Slices":
        return self._replace(address=self.address + (z * self.height + y) * self.pitch + x)


class CopyCalls(MemoryCalls):
    def _rows(self, side: str, address: int, on_device: bool, width: int, height: int = 1, pitch: int = 0) -> ByteRows:
        """`on_device` is what the call says. If it does not say so, the address decides."""
        if height > 1 and pitch < width:
            raise InvalidCall(Finding("invalid-call", f"the {side}'s pitch is {pitch} bytes, and a row has {width}"))
        region = self.memory.nearest(address) if address >= DEVICE_ADDRESSES else self.region_at(address)
        rows = ByteRows(address, width, height, pitch, region)
        if region is None and (on_device or address >= DEVICE_ADDRESSES or not address):
            raise InvalidCall(Finding("invalid-call", f"the {side} is {'not device memory' if address else 'null'}"))
        if region and not 0 <= address - region.base <= region.size - rows.extent:
            message = f"the {side} of {rows.extent} bytes does not lie in {region.name}, which has {region.size}"
            raise InvalidCall(Finding("out-of-bounds", message, buffer=region.name, offset=address - region.base))
        return rows

    def _write(self, target: ByteRows, data: Array, defined: Array | bool) -> None:
        target.write(data, defined)
        if target.region:
            self.repeats.note_write(target.region)
        self._advance_clock(target.width * target.height / BYTES_PER_US)

    def _copy(
        self,
        destination: int,
        source: int,
        width: int,
        stream: int | None,
        on_device: tuple[bool, bool],
        height: int = 1,
        pitches: tuple[int, int] = (0, 0),
    ) -> None:
        """With no stream, the host waits. Each pair has the destination first."""
        if stream is None:
            self._wait()
        if not width or not height:
            return
        target = self._rows("destination", destination, on_device[0], width, height, pitches[0])
        origin = self._rows("source", source, on_device[1], width, height, pitches[1])

        def copy() -> None:
            self.memory.update_defined_bytes()
            self._write(target, origin.data, origin.defined)

        self._enqueue(stream or 0, copy)

    def _copy_slices(self, destination: Slices, source: Slices, extent: Sequence[int], stream: int | None) -> None:
        width, height, depth = extent
        on_device = destination.on_device, source.on_device
        pitches = destination.pitch, source.pitch
        for z in range(depth):
            addresses = destination.at(0, 0, z).address, source.at(0, 0, z).address
            self._copy(*addresses, width, stream, on_device, height, pitches)

    def _fill(self, address: int, item: np.generic, count: int, stream: int, height: int = 1, pitch: int = 0) -> None:
        demand(address % item.itemsize == 0)
        if not count or not height:
            return
        target = self._rows("destination", address, True, count * item.itemsize, height, pitch)

        def fill() -> None:
            self.memory.update_defined_bytes()
            self._write(target, _repeated(item, count), defined=True)

        self._enqueue(stream, fill)

    def cuMemcpy(self, destination: int, source: int, size: int, stream: int | None = None) -> None:
        self._copy(destination, source, size, stream, on_device=(False, False))

    def cuMemcpyHtoD(self, destination: int, source: int, size: int, stream: int | None = None) -> None:
        self._copy(destination, source, size, stream, on_device=(True, False))

    def cuMemcpyDtoH(self, destination: int, source: int, size: int, stream: int | None = None) -> None:
        self._copy(destination, source, size, stream, on_device=(False, True))

    def cuMemcpyDtoD(self, destination: int, source: int, size: int, stream: int = 0) -> None:
        self._copy(destination, source, size, stream, on_device=(True, True))

    def cuMemcpy2D(self, description: int, stream: int | None = None) -> None:
        size = 2 * _MEMCPY_2D_SIDE.size
        sides = _MEMCPY_2D_SIDE.iter_unpack(read_bytes(description, size))
        source, destination = (_slices(*memory).at(x, y, 0) for x, y, *memory in sides)
        self._copy_slices(destination, source, [*read_list(description + size, 2), 1], stream)

    def cuMemcpy3D(self, description: int, stream: int | None = None) -> None:
        size = 2 * _MEMCPY_3D_SIDE.size
        sides = _MEMCPY_3D_SIDE.iter_unpack(read_bytes(description, size))
        source, destination = (_slices(*memory).at(x, y, z) for x, y, z, *memory in sides)
        self._copy_slices(destination, source, read_list(description + size, 3), stream)

    def cuMemsetD8(self, address: int, value: int, count: int, stream: int = 0) -> None:
        self._fill(address, np.uint8(value & 0xFF), count, stream)

    def cuMemsetD16(self, address: int, value: int, count: int, stream: int = 0) -> None:
        self._fill(address, np.uint16(value), count, stream)

    def cuMemsetD32(self, address: int, value: int, count: int, stream: int = 0) -> None:
        self._fill(address, np.uint32(value), count, stream)

    def cuMemsetD2D8(self, address: int, pitch: int, value: int, width: int, height: int, stream: int = 0) -> None:
        self._fill(address, np.uint8(value & 0xFF), width, stream, height, pitch)

    cuMemcpyAsync = cuMemcpy
    cuMemcpyHtoDAsync = cuMemcpyHtoD
    cuMemcpyDtoHAsync = cuMemcpyDtoH
    cuMemcpyDtoDAsync = cuMemcpyDtoD
    cuMemcpy2DAsync = cuMemcpy2DUnaligned = cuMemcpy2D
    cuMemcpy3DAsync = cuMemcpy3D
    cuMemsetD8Async = cuMemsetD8
    cuMemsetD16Async = cuMemsetD16
    cuMemsetD32Async = cuMemsetD32
    cuMemsetD2D8Async = cuMemsetD2D8


def _slices(kind: int, on_host: int, on_device: int, pitch: int, height: int = 0) -> Slices:
    if kind == _ARRAY:
        raise NotSimulated(NO_ARRAYS)
    return Slices(on_host if kind == _HOST else on_device, kind == _DEVICE, pitch, height)


def _repeated(item: np.generic, count: int) -> Array:
    """A row of bytes. A single byte is left to broadcast, since benchmarks clear all of L2 before each launch."""
    return np.full(1 if item.itemsize == 1 else count, item).view(np.uint8)
