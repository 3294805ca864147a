"""The driver of a process that runs under `gpukit sanitize`."""

import functools

from gpukit.sanitize.driver.device import SimulatedDevice
from gpukit.sanitize.driver.runtime import CudaRuntime
from gpukit.sanitize.journal import Journal, SessionSettings
from gpukit.sanitize.native.binding import bind


@functools.cache
def the_driver() -> CudaRuntime:
    settings = SessionSettings.from_environment()
    device = SimulatedDevice.of(settings.sm, settings.options.batch_threads)
    return CudaRuntime(device, settings.options, Journal(settings.journal))


def attach() -> None:
    """libcuda calls this before it forwards its first call."""
    bind(the_driver().call)
