"""Allocations: on the device, managed, and pinned on the host. Each is a region of the simulator's global memory."""

import collections
from ctypes import c_int, c_uint64
from typing import Any, Literal

import numpy as np

from gpukit.dtypes import Array
from gpukit.findings import Finding
from gpukit.sanitize.driver.device import PITCH_ALIGN
from gpukit.sanitize.driver.pointers import host_array, read_list, store
from gpukit.sanitize.driver.repeats import Repeats
from gpukit.sanitize.driver.state import PRIMARY_CONTEXT, DriverState
from gpukit.sanitize.driver.status import CudaStatus, FailedCall, InvalidCall, demand
from gpukit.sanitize.driver.streams import StreamCalls
from gpukit.sim.engine.regions import FUNCTIONS, Region
from gpukit.sizes import round_up

MemoryKind = Literal["device", "managed", "pinned", "registered"]

DEVICE_ADDRESSES = 1 << 48  # the first. The host's all lie below, so an address tells whose it is
_SPACING = 1 << 32  # at least, between allocations, so that a stray address lands in none
_ALIGN = 256  # no more than CUDA promises
_POISON = 0xCD
_HOST_TYPE = 1
_DEVICE_TYPE = 2
_POOL = 0x9001  # the one memory pool


class MemoryCalls(StreamCalls):
    remembered_frees = 256  # for this many frees more, an access to freed memory is called that

    def _reset(self) -> None:
        super()._reset()
        self.kinds: dict[int, MemoryKind] = {}  # of each allocation, by its address
        self.repeats = Repeats(self.memory, is_private=lambda region: self.kinds.get(region.base) == "device")
        self.free_bytes = self.device.memory_bytes
        self._next_address = DEVICE_ADDRESSES
        self._allocations = 0
        self._freed: collections.deque[Region] = collections.deque()

    def region_at(self, address: int) -> Region | None:
        region = self.memory.nearest(address)
        return region if region and 0 <= address - region.base < region.size else None

    def map_on_device(self, data: Array, defined: bool) -> Region:
        """Gives the bytes an address on the device."""
        base = self._next_address + _ALIGN
        self._next_address = round_up(base + data.size, _SPACING) + _SPACING
        demand(self._next_address < FUNCTIONS, CudaStatus.OUT_OF_MEMORY)
        return self._map(base, data, defined)

    def unmap_from_device(self, region: Region) -> None:
        """Leaves an empty region in its place, whose name a finding then shows."""
        self._unmap(region)
        self._freed.append(Region(f"freed {region.name}", "global", region.base, 0, np.empty(0, np.uint8)))
        self.memory.add(self._freed[-1])
        if len(self._freed) > self.remembered_frees:
            self.memory.remove(self._freed.popleft())

    def _map(self, base: int, data: Array, defined: bool) -> Region:
        self._allocations += 1
        region = Region(f"allocation {self._allocations}", "global", base, data.size, data, defined=defined)
        self.memory.add(region)
        return region

    def _unmap(self, region: Region) -> None:
        self.memory.remove(region)
        self.repeats.forget()

    def _map_on_host(self, data: Array, kind: MemoryKind) -> int:
        """The host writes these bytes unseen, so they all count as written."""
        address: int = data.ctypes.data
        self._map(address, data, defined=True)
        self.kinds[address] = kind
        return address

    def _new_host_bytes(self, size: int) -> Array:
        """They have spare bytes on both sides, so that an overrun lands in no other allocation."""
        demand(size)
        demand(size <= self.device.memory_bytes, CudaStatus.OUT_OF_MEMORY)
        room = np.full(size + 3 * _ALIGN, _POISON, np.uint8)
        return room[_ALIGN + -room.ctypes.data % _ALIGN :][:size]

    def _release(self, address: int, *kinds: MemoryKind) -> None:
        if not address:
            return
        region = self.region_at(address)
        if region is None or self.kinds.get(address) not in kinds:
            nearest = self.memory.nearest(address)
            is_freed = nearest in self._freed and nearest and nearest.base == address
            cause = "was freed before" if is_freed else f"is not the start of any {' or '.join(kinds)} memory"
            raise InvalidCall(Finding("invalid-call", f"the pointer {cause}"))
        self.owners.pop(address, None)
        if self.kinds.pop(address) == "device":
            self.free_bytes += region.size
            self.unmap_from_device(region)
        else:
            self._unmap(region)

    def cuMemGetInfo(self, free: int, total: int) -> None:
        store(free, self.free_bytes)
        store(total, self.device.memory_bytes)

    def cuMemAlloc(self, out: int, size: int) -> None:
        demand(out and size)
        demand(size <= self.free_bytes, CudaStatus.OUT_OF_MEMORY)
        base = self.map_on_device(np.full(size, _POISON, np.uint8), defined=False).base
        store(out, base)
        self.kinds[base] = "device"
        self.owners[base] = self.stack[-1]
        self.free_bytes -= size

    def cuMemAllocPitch(self, out: int, pitch: int, width: int, height: int, element_bytes: int = 0) -> None:
        store(pitch, round_up(width, PITCH_ALIGN))
        self.cuMemAlloc(out, round_up(width, PITCH_ALIGN) * height)

    def cuMemAllocManaged(self, out: int, size: int, flags: int) -> None:
        store(out, self._map_on_host(self._new_host_bytes(size), "managed"))

    def cuMemFree(self, address: int) -> None:
        self._wait()
        self._release(address, "device", "managed")

    def cuMemAllocAsync(self, out: int, size: int, stream: int) -> None:
        self._stream(stream)
        if size:
            self.cuMemAlloc(out, size)
        else:
            store(out, 0)

    def cuMemAllocFromPoolAsync(self, out: int, size: int, pool: int, stream: int) -> None:
        demand(pool == _POOL)
        self.cuMemAllocAsync(out, size, stream)

    def cuMemFreeAsync(self, address: int, stream: int) -> None:
        self._stream(stream)
        if stream not in self.captures:  # a graph's memory must be there whenever it is launched
            self._release(address, "device", "managed")

    def cuDeviceGetMemPool(self, out: int, device: int) -> None:
        self._check_device(device)
        store(out, _POOL)

    def cuMemPoolGetAttribute(self, pool: int, attribute: int, out: int) -> None:
        """The pool keeps nothing. Its first three attributes are flags, and the rest are counts of bytes."""
        store(out, 0, c_int if attribute <= 3 else c_uint64)

    cuDeviceGetDefaultMemPool = cuDeviceGetMemPool
    cuMemPoolSetAttribute = cuMemPoolTrimTo = cuMemPrefetchAsync = cuMemAdvise = DriverState._ignore

    # Pinned memory. With unified addressing, kernels reach all of it, at the host's addresses.

    def cuMemHostAlloc(self, out: int, size: int, flags: int = 0) -> None:
        demand(flags < 8)
        store(out, self._map_on_host(self._new_host_bytes(size), "pinned"))

    cuMemAllocHost = cuMemHostAlloc

    def cuMemFreeHost(self, address: int) -> None:
        self._wait()
        self._release(address, "pinned")

    def cuMemHostRegister(self, address: int, size: int, flags: int) -> None:
        demand(size)
        middle = self.memory.nearest(address + size // 2)  # if any region overlaps, the nearest to the middle does
        overlaps = middle and middle.base < address + size and address < middle.base + middle.size
        demand(not overlaps, CudaStatus.HOST_MEMORY_ALREADY_REGISTERED)
        self._map_on_host(host_array(address, size), "registered")

    def cuMemHostUnregister(self, address: int) -> None:
        demand(self.kinds.get(address) == "registered", CudaStatus.HOST_MEMORY_NOT_REGISTERED)
        self._release(address, "registered")

    def cuMemHostGetDevicePointer(self, out: int, address: int, flags: int) -> None:
        demand(flags == 0 and address < DEVICE_ADDRESSES and self.region_at(address))
        store(out, address)

    # Queries

    def cuMemGetAddressRange(self, base: int, size: int, address: int) -> None:
        if (region := self.region_at(address)) is None:
            raise FailedCall(CudaStatus.NOT_FOUND)
        for out, value in ((base, region.base), (size, region.size)):
            if out:
                store(out, value)

    def cuPointerGetAttribute(self, out: int, attribute: int, address: int) -> None:
        demand(self.region_at(address))
        store(out, *self._pointer_attribute(attribute, address))

    def cuPointerGetAttributes(self, count: int, attributes: int, outs: int, address: int) -> None:
        """Unlike the call above, it takes any pointer."""
        for attribute, out in zip(read_list(attributes, count, c_int), read_list(outs, count), strict=True):
            store(out, *self._pointer_attribute(attribute, address))

    def _pointer_attribute(self, attribute: int, address: int) -> tuple[int, Any]:
        """The value and its C type. It is 0 for memory that CUDA does not know."""
        region = self.region_at(address)
        base = region.base if region else 0
        kind = self.kinds.get(base, "device")
        values = {
            1: (self.owners.get(base, PRIMARY_CONTEXT), c_uint64),
            2: (_DEVICE_TYPE if kind in ("device", "managed") else _HOST_TYPE, c_int),
            3: (address, c_uint64),  # for the device
            4: (0 if kind == "device" else address, c_uint64),  # for the host
            8: (kind == "managed", c_int),
            9: (0, c_int),  # the device's ordinal
            11: (base, c_uint64),
            12: (region.size if region else 0, c_uint64),
        }
        demand(attribute in values, CudaStatus.NOT_SUPPORTED)
        value, c_type = values[attribute]
        return value if region else 0, c_type
