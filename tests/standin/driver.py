"""The driver of `gpukit sanitize`, with what the tests of the CUDA backend need. docs/gpu.md lists its settings.

It counts calls, and fails those that a test names. It is also as late as a GPU may be: an event shows only once the
host has waited. A kernel that is given pinned memory runs at that wait too, and stalls the stream until then.
"""

import collections
import functools
import hashlib
import os
import re
from pathlib import Path

from gpukit.sanitize.driver.api import CudaDriver
from gpukit.sanitize.driver.device import SimulatedDevice
from gpukit.sanitize.driver.functions import DriverFunction
from gpukit.sanitize.driver.launches import fault_of
from gpukit.sanitize.driver.pointers import store
from gpukit.sanitize.driver.status import CudaStatus, demand
from gpukit.sanitize.driver.streams import CudaEvent
from gpukit.sanitize.journal import Journal
from gpukit.sanitize.native.binding import bind
from gpukit.sim.engine.regions import Region
from gpukit.sim.launch import GlobalMemory, Options, simulate

HOST_US = 3.0  # what the GPU waits for each launch or copy, unless its stream is stalled
L2_BYTES = 2**16
MEMORY_CLOCK_KHZ = 20_000  # on the bus of 512 bits, a peak of 2.56 GB/s, against a copy's 2

# The newest PTX ISA of each CUDA release.
_PTX_VERSIONS = {11000: (7, 0), 11080: (7, 8), 12000: (8, 0), 12040: (8, 4), 12080: (8, 7), 13000: (9, 0)}
_POLLING_STEPS = 200  # a kernel that is still polling the host after these would wait out its patience


class StandIn(CudaDriver):
    remembered_frees = 0

    def __init__(self, settings):
        device = SimulatedDevice(
            "Stand-in GPU",
            sm=int(settings.get("STANDIN_SM", 80)),
            sms=4,
            l2_bytes=L2_BYTES,
            memory_bytes=int(settings.get("STANDIN_MEMORY", 2**30)),
            memory_clock_khz=MEMORY_CLOCK_KHZ,
            driver_version=int(settings.get("STANDIN_DRIVER_VERSION", 13000)),
        )
        super().__init__(device, Options(sanitize=False), Journal(os.devnull))
        self.devices = int(settings.get("STANDIN_DEVICES", 1))
        self.registers = int(settings.get("STANDIN_REGISTERS", 0))
        self.failures = {call: int(n) for call, n in re.findall(r"(\w+)=(\d+)", settings.get("STANDIN_FAIL", ""))}
        self.calls = collections.Counter()
        self.streams_used = set()
        self.unready_events = set()
        self.mapped = GlobalMemory()  # the pinned regions
        self.polling = []  # launches that wait for the host
        self.stalls = 0  # how many of those the host never released

    def _dispatch(self, name, arguments):
        self.calls[name] += 1
        demand(name not in self.failures, self.failures.get(name))
        super()._dispatch(name, arguments)

    def cuInit(self, flags):
        demand(self.devices, CudaStatus.NO_DEVICE)
        super().cuInit(flags)

    def _stream(self, handle):
        self.streams_used.add(handle)
        return super()._stream(handle)

    # Modules

    def _ptx_of(self, cubin):
        """ptxas.sh has it on file, so a cubin that has been tampered with is refused."""
        source = Path(os.environ["STANDIN_SOURCES"], hashlib.sha256(cubin.data).hexdigest())
        return source.read_text(encoding="utf-8") if source.exists() else ""

    def _load(self, address):
        module = super()._load(address)
        newest = max(version for release, version in _PTX_VERSIONS.items() if release <= self.device.driver_version)
        demand(module.image.cubin or module.parsed.version <= newest, CudaStatus.UNSUPPORTED_PTX_VERSION)
        return module

    def _function_handle(self, module, name, in_context):
        cubin = module.image.cubin
        demand(cubin is None or f".text.{name}" in cubin.sections, CudaStatus.NOT_FOUND)
        handle = super()._function_handle(module, name, in_context)
        function = self._find(handle, DriverFunction)
        function.registers = self.registers or function.registers
        return handle

    # Work that is done late

    def _map_on_host(self, data, kind):
        self.mapped.add(Region(kind, "global", data.ctypes.data, data.size, data))
        return data.ctypes.data

    def _pinned(self, address):
        region = self.mapped.nearest(address)
        demand(region and region.base == address)
        return region

    def cuMemHostGetDevicePointer(self, out, address, flags):
        demand(flags == 0)
        store(out, self._pinned(address).base)

    def cuMemFreeHost(self, address):
        self._wait()
        self.mapped.remove(self._pinned(address))

    def _run(self, function, geometry, arguments):
        if any(region.base.to_bytes(8, "little") in arguments for region in self.mapped.regions):
            self.polling.append((function.entry, geometry, arguments))
        else:
            super()._run(function, geometry, arguments)

    def _wait(self):
        self.unready_events.clear()
        while self.polling:
            run = simulate(*self.polling.pop(0), self.mapped, Options(sanitize=False, max_steps=_POLLING_STEPS))
            if fault_of(run) != CudaStatus.LAUNCH_TIMEOUT:
                self.pending_fault = self.pending_fault or fault_of(run)
            self.stalls += not run.finished
        super()._wait()

    def _advance_clock(self, microseconds):
        super()._advance_clock(microseconds + (0 if self.polling else HOST_US))

    def cuEventRecord(self, handle, stream):
        super().cuEventRecord(handle, stream)
        self.unready_events.add(handle)

    def cuEventQuery(self, event):
        self._find(event, CudaEvent)
        demand(event not in self.unready_events, CudaStatus.NOT_READY)


@functools.cache
def the_driver():
    """The one that this process's libcuda calls. A test in the same process may look at its state."""
    return StandIn(os.environ)


def attach():
    bind(the_driver().call)
