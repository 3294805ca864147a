"""Where undefined values come from, and the bytes of memory that they have been copied to."""

import bisect
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpukit.dtypes import Array
from gpukit.findings import Severity
from gpukit.sim.engine.finding_log import FindingLog, Witness
from gpukit.sim.engine.regions import Access, Region

# An origin is a number for one thread's read of something undefined. 0 is none. Its lowest bits are flags, which say
# whether it could be the padding of a struct, and so may be stored to global memory.
NOT_PADDING = 1
NEEDS_FIELD = 2  # it is padding only in a store that has something defined too
_FLAG_BITS = 2
IN_A_GUARD = "decides whether an instruction runs"


def either(first: Array, second: Array) -> Array:
    """The origin of a value that is made from two."""
    origins: Array = np.maximum(first, second) | (first | second) & (NOT_PADDING | NEEDS_FIELD)
    return origins


class Source(NamedTuple):
    """One instruction that gave some threads an undefined value."""

    what: str  # how a message names it
    severity: Severity
    pc: int
    threads: Array
    access: Access | None = None  # of those threads, if it read memory
    guard_severity: Severity | None = None  # in place of `severity`, where the value only decides a guard


class Origins:
    def __init__(self, log: FindingLog) -> None:
        self.log = log
        self.clear()

    def clear(self) -> None:
        """For when no value has an origin any more."""
        self.sources: list[tuple[Source, int]] = []  # each with the first block of its batch
        self.starts = [1]  # each source's first number, and then the next free one

    def add(self, source: Source) -> Array:
        """A new origin for each of its threads."""
        self.sources.append((source, self.log.first_block))
        self.starts.append(self.starts[-1] + len(source.threads))
        return np.arange(self.starts[-2], self.starts[-1], dtype=np.int64) << _FLAG_BITS

    def report(self, origins: Array, threads: Array, pc: int, use: str) -> None:
        """`threads` use values of these origins. Findings fold by the instruction that gave the values."""
        numbers = origins >> _FLAG_BITS
        while len(numbers):
            index = bisect.bisect_right(self.starts, int(numbers[0])) - 1
            source, first_block = self.sources[index]
            position = int(numbers[0]) - self.starts[index]
            alike = (numbers >= self.starts[index]) & (numbers < self.starts[index + 1])
            witnesses = [Witness("read", first_block, int(source.threads[position]), source.pc)]
            message = source.what
            if use:
                witnesses.append(self.log.witness("use", threads[0], pc))
                message += f", and the value {use}"
            name, offset = (
                (source.access.region.name, source.access.offset_of(position)) if source.access else (None, None)
            )
            severity = source.guard_severity if use == IN_A_GUARD and source.guard_severity else source.severity
            self.log.add("uninitialized", message, witnesses, int(alike.sum()), name, offset, source.pc, severity)
            numbers = numbers[~alike]
            threads = threads[~alike]


class UndefinedBytes:
    """For each byte of a region, its undefined bits and their origin. Bytes that were never written have no origin."""

    def __init__(self, region: Region, bits: int = 0) -> None:
        # Zeros take no memory until they are written, and a global buffer may be large.
        data = np.full(len(region.data), bits, np.uint8) if bits else np.zeros(len(region.data), np.uint8)
        self.bits = replace(region, data=data, _views={})

    @cached_property
    def origins(self) -> Array:
        """Local memory seldom needs them."""
        return np.zeros(len(self.bits.data), np.int64)

    def has_any(self, access: Access) -> bool:
        return bool(self.bits.items(access.size).take(access.index).view(np.uint8).any())

    def clear(self, access: Access) -> None:
        items = self.bits.items(access.size)
        items[access.index] = np.zeros(1, items.dtype)

    def mark(self, access: Access, bits: Array, origins: Array) -> None:
        """`bits` has a row of bytes for each thread."""
        places = bytes_of(access)
        self.bits.data[places] = bits
        self.origins[places] = origins[:, None]


def bytes_of(access: Access) -> Array:
    """[thread, byte]: the places in the region's data that an access touches."""
    places: Array = access.offsets[:, None] + np.arange(access.size)
    return places
