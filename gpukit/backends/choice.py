"""Picks the backend. Nothing here loads the driver, pycuda or the simulator until it is asked to."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpukit.backends import driver
from gpukit.backends.base import Backend
from gpukit.backends.context import import_pycuda
from gpukit.backends.cuda import Cuda
from gpukit.errors import GpukitError, MissingError, unknown
from gpukit.targets import target_for_device

if TYPE_CHECKING:
    from gpukit.sim.launch import Options

BACKENDS = ("auto", "cuda", "sim")


@dataclass(frozen=True)
class Probe:
    device: driver.DeviceInfo | None
    problem: str | None  # why the CUDA backend cannot run, if it cannot


def probe_gpu() -> Probe:
    """What there is, or why not. Never raises, and makes no context."""
    device = None
    try:
        device = driver.probe()
        target_for_device(device.sm)
        import_pycuda()
    except GpukitError as error:
        return Probe(device, str(error))
    return Probe(device, None)


def choose_backend(name: str, options: "Options | None" = None) -> Backend:
    """`auto` never passes over a GPU that it cannot use: a slow run would hide the missing piece."""
    if (name := name.lower()) not in BACKENDS:
        raise unknown("backend", name, BACKENDS)
    if name == "sim":
        return _simulator(options)
    if (probe := probe_gpu()).device is not None:
        return Cuda()
    if name == "auto":
        return _simulator(options)
    raise MissingError(f"the cuda backend needs an NVIDIA GPU and its driver, and {probe.problem}; use --backend sim")


def _simulator(options: "Options | None") -> Backend:
    from gpukit.backends.simulator import Simulator

    return Simulator(options) if options else Simulator()
