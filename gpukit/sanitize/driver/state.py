"""What all the driver's calls share: its memory, its handles, its clock, and the way that a call ends."""

import collections
import functools
import inspect
import itertools
import re
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

from gpukit.errors import UnsupportedError
from gpukit.findings import Finding
from gpukit.sanitize.driver.device import SimulatedDevice
from gpukit.sanitize.driver.pointers import store
from gpukit.sanitize.driver.status import CudaStatus, FailedCall, InvalidCall, NotSimulated, demand, meaning_of
from gpukit.sanitize.journal import Journal, JournalEntry
from gpukit.sim.launch import GlobalMemory, Options

_T = TypeVar("_T")

PRIMARY_CONTEXT = 0xC0DA
_BEFORE_INIT = ("cuInit", "cuDriverGetVersion", "cuGetError", "cuGetExportTable")
_NEED_CONTEXT = ("cuMem", "cuModule", "cuFunc", "cuLaunch", "cuStream", "cuEvent", "cuTensorMap", "cuCtxSynchronize")
# If such a call is refused or not supported, the run fails, whatever the program makes of the status.
_DOES_WORK = re.compile("Launch|Memcpy|Memset|GraphAdd|NodeSet")


class DriverState:
    def __init__(self, device: SimulatedDevice, options: Options, journal: Journal) -> None:
        self.device = device
        self.options = options
        self.journal = journal
        self.lock = threading.RLock()
        self.initialized = False
        self.retained = 0  # references to the primary context
        self.created_contexts: set[int] = set()
        self.stacks: dict[int, list[int]] = collections.defaultdict(list)  # of contexts, by thread
        self.clock_us = 0.0  # it is made up, and only work moves it
        self._handles = itertools.count(0x100, 0x100)
        self._reset()

    def _reset(self) -> None:
        """Forgets all that contexts own."""
        self.memory = GlobalMemory()
        self.objects: dict[int, object] = {}  # by handle
        self.owners: dict[int, int] = {}  # the context of each handle and each allocation
        self.pending_fault = self.fault = CudaStatus.SUCCESS

    def call(self, name: str, arguments: Sequence[int]) -> CudaStatus:
        """Runs one call, and returns its status."""
        with self.lock:
            try:
                self._dispatch(name, arguments)
            except InvalidCall as failure:
                failure.finding.message = f"{name}: {failure.finding.message}"
                self.journal.add(JournalEntry(findings=[failure.finding]))
                return failure.status
            except NotSimulated as failure:
                self.journal.add(JournalEntry(not_simulated=failure.reason))
                return failure.status
            except FailedCall as failure:
                if _DOES_WORK.search(name) and failure.status != self.fault:  # a fault has its own finding
                    refusal = Finding("invalid-call", f"{name}: {meaning_of(failure.status)}")
                    self.journal.add(JournalEntry(findings=[refusal]))
                return failure.status
            except UnsupportedError as error:
                self.journal.add(JournalEntry(not_simulated=f"{name}: {error}"))
                return CudaStatus.NOT_SUPPORTED
            except BaseException as error:  # ctypes would drop it, and return garbage
                if not isinstance(error, KeyboardInterrupt | MemoryError):
                    traceback.print_exc()
                self.journal.add(JournalEntry(not_simulated=f"{name} was stopped by {error!r}"))
                return CudaStatus.UNKNOWN
            return CudaStatus.SUCCESS

    def _dispatch(self, name: str, arguments: Sequence[int]) -> None:
        demand(self.initialized or name.startswith(_BEFORE_INIT), CudaStatus.NOT_INITIALIZED)
        if name.startswith(_NEED_CONTEXT):
            self._check_context()
            demand(not self.fault, self.fault)
        self._invoke(name, arguments, method=name)

    def _invoke(self, name: str, arguments: Sequence[int], method: str) -> None:
        if _takes(getattr(type(self), method, None), len(arguments)):
            getattr(self, method)(*arguments)
        elif _DOES_WORK.search(name):
            raise NotSimulated(f"{name} is not supported")
        else:
            self.journal.add(JournalEntry(unsupported=name))
            raise FailedCall(CudaStatus.NOT_SUPPORTED)

    def _ignore(self, *arguments: int) -> None:
        """Serves the calls that only give hints."""

    @property
    def stack(self) -> list[int]:
        """This thread's contexts. The last is the current one."""
        return self.stacks[threading.get_ident()]

    def _is_alive(self, context: int) -> bool:
        return context in self.created_contexts or (context == PRIMARY_CONTEXT and self.retained > 0)

    def _check_context(self) -> None:
        demand(self.stack and self._is_alive(self.stack[-1]), CudaStatus.INVALID_CONTEXT)

    def _check_device(self, device: int) -> None:
        demand(device == 0, CudaStatus.INVALID_DEVICE)

    def _register(self, thing: object, in_context: bool = True) -> int:
        handle = next(self._handles)
        self.objects[handle] = thing
        if in_context:
            self.owners[handle] = self.stack[-1]
        return handle

    def _create(self, out: int, thing: object, in_context: bool = True) -> None:
        demand(out)
        store(out, self._register(thing, in_context))

    def _find(self, handle: int, kind: type[_T]) -> _T:
        if not isinstance(thing := self.objects.get(handle), kind):
            raise FailedCall(CudaStatus.INVALID_HANDLE)
        return thing

    def _find_in_context(self, handle: int, kind: type[_T]) -> _T:
        """The same, for a call that needs the handle's own context to be current, if it has one."""
        thing = self._find(handle, kind)
        demand(self.owners.get(handle) in (None, self.stack[-1]), CudaStatus.INVALID_HANDLE)
        return thing

    def _destroy(self, handle: int, kind: type) -> None:
        self._find(handle, kind)
        del self.objects[handle]
        self.owners.pop(handle, None)

    def _wait(self) -> None:
        """The host waits for the GPU, so a fault comes to light. It then lasts."""
        self.fault = self.pending_fault
        demand(not self.fault, self.fault)

    def _advance_clock(self, microseconds: float) -> None:
        self.clock_us += microseconds


@functools.cache
def _takes(method: Callable[..., None] | None, count: int) -> bool:
    """Another version of a call may have other arguments than the one that the driver knows."""
    if method is None:
        return False
    spec = inspect.getfullargspec(method)
    most = len(spec.args) - 1
    return most - len(spec.defaults or ()) <= count and (count <= most or spec.varargs is not None)
