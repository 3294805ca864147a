"""Streams and events. All streams are one queue, whose work is done as it arrives."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int, c_void_p
from dataclasses import dataclass, field

from gpukit.sanitize.driver.pointers import store
from gpukit.sanitize.driver.state import DriverState
from gpukit.sanitize.driver.status import CudaStatus, demand

_DEFAULT_STREAMS = (0, 1, 2)
_LOWEST_PRIORITY = 0
_HIGHEST_PRIORITY = -5
_HOST_FUNCTION = ctypes.CFUNCTYPE(None, c_void_p)
_STREAM_CALLBACK = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_void_p)


@dataclass(eq=False)
class CudaGraph:
    """Work that is kept for later, in an order that meets all its dependencies."""

    work: list[Callable[[], object]] = field(default_factory=list)

    def run(self) -> None:
        for work in self.work:
            work()


@dataclass
class CudaStream:
    flags: int = 0
    priority: int = 0


@dataclass
class CudaEvent:
    time_us: float | None = None
    capture: CudaGraph | None = None  # a stream that waits for this event joins that capture


class StreamCalls(DriverState):
    def _reset(self) -> None:
        super()._reset()
        self.captures: dict[int, CudaGraph] = {}  # by stream

    def _stream(self, handle: int) -> CudaStream:
        return CudaStream() if handle in _DEFAULT_STREAMS else self._find(handle, CudaStream)

    def _enqueue(self, stream: int, work: Callable[[], object]) -> None:
        self._stream(stream)
        if stream in self.captures:
            self.captures[stream].work.append(work)
        else:
            work()

    def cuCtxGetStreamPriorityRange(self, lowest: int, highest: int) -> None:
        for out, priority in ((lowest, _LOWEST_PRIORITY), (highest, _HIGHEST_PRIORITY)):
            if out:
                store(out, priority, c_int)

    def cuStreamCreate(self, out: int, flags: int = 0, priority: int = 0) -> None:
        self._create(out, CudaStream(flags, priority))

    cuStreamCreateWithPriority = cuStreamCreate

    def cuStreamDestroy(self, stream: int) -> None:
        self._destroy(stream, CudaStream)

    def cuStreamGetFlags(self, stream: int, out: int) -> None:
        store(out, self._stream(stream).flags, c_int)

    def cuStreamGetPriority(self, stream: int, out: int) -> None:
        store(out, self._stream(stream).priority, c_int)

    def cuStreamGetId(self, stream: int, out: int) -> None:
        self._stream(stream)
        store(out, stream)

    def cuStreamGetDevice(self, stream: int, out: int) -> None:
        self._stream(stream)
        store(out, 0, c_int)

    def cuStreamGetCtx(self, stream: int, out: int, green_context: int = 0) -> None:
        self._stream(stream)
        store(out, self.owners.get(stream, self.stack[-1]))
        if green_context:
            store(green_context, 0)

    def cuStreamSynchronize(self, stream: int) -> None:
        self._stream(stream)
        self._wait()

    cuStreamQuery = cuStreamSynchronize
    cuStreamSetAttribute = cuStreamAttachMemAsync = DriverState._ignore

    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        self._stream(stream)
        capture = self._find(event, CudaEvent).capture
        if capture and capture in self.captures.values():
            self.captures[stream] = capture

    def cuLaunchHostFunc(self, stream: int, function: int, data: int) -> None:
        demand(function)
        self._enqueue(stream, lambda: _HOST_FUNCTION(function)(data))

    def cuStreamAddCallback(self, stream: int, function: int, data: int, flags: int) -> None:
        demand(function)
        self._enqueue(stream, lambda: _STREAM_CALLBACK(function)(stream, self.pending_fault, data))

    # Events

    def cuEventCreate(self, out: int, flags: int = 0) -> None:
        self._create(out, CudaEvent())

    def cuEventDestroy(self, event: int) -> None:
        self._destroy(event, CudaEvent)

    def cuEventRecord(self, handle: int, stream: int, flags: int = 0) -> None:
        self._stream(stream)
        event = self._find_in_context(handle, CudaEvent)
        event.time_us = self.clock_us
        event.capture = self.captures.get(stream)

    cuEventRecordWithFlags = cuEventRecord

    def cuEventSynchronize(self, event: int) -> None:
        self._find(event, CudaEvent)
        self._wait()

    cuEventQuery = cuEventSynchronize

    def cuEventElapsedTime(self, out: int, start: int, end: int) -> None:
        times = [time for event in (start, end) if (time := self._find(event, CudaEvent).time_us) is not None]
        demand(len(times) == 2, CudaStatus.INVALID_HANDLE)
        self.cuEventQuery(start)
        self.cuEventQuery(end)
        store(out, (times[1] - times[0]) / 1e3, c_float)
