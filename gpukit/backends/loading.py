"""Compiles a kernel and loads it, once for each context."""

import functools
import threading
from contextlib import suppress
from dataclasses import replace

from gpukit.backends import driver
from gpukit.backends.ptxas import assemble, declared_target, ptxas_version
from gpukit.errors import GpukitError, UnsupportedError
from gpukit.plan import Entry


class Loader:
    """For one context, which must be current."""

    def __init__(self, device: driver.DeviceInfo) -> None:
        self.device = device
        self._kernels: dict[tuple[str, str], driver.Kernel] = {}  # by PTX and entry name
        self._lock = threading.Lock()

    def kernel(self, entry: Entry) -> driver.Kernel:
        key = entry.ptx, entry.name
        with self._lock:
            if key not in self._kernels:
                self._check_architecture(entry)
                self._kernels[key] = self._assembled(entry) or driver.Kernel(entry.ptx.encode(), entry.name)
            return self._kernels[key]

    def _check_architecture(self, entry: Entry) -> None:
        (sm, suffix), own = declared_target(entry.ptx), self.device.sm
        newest = {"": own, "f": sm // 10 * 10 + 9, "a": sm}[suffix]  # any later GPU, its family, or itself
        if not sm <= own <= newest:
            raise UnsupportedError(
                f"kernel {entry.name} is for sm_{sm}{suffix}, and the {self.device.name} is sm_{own}"
            )

    def _assembled(self, entry: Entry) -> driver.Kernel | None:
        """From ptxas, so that what runs is what it reported on. None if it is missing, too old or too new.

        The driver then compiles the PTX, and has the last word on whether that is sound.
        """
        with suppress(GpukitError):
            if _major(ptxas_version()) <= _major(self.device.driver_version):
                exact = replace(self.device.target(), sm=self.device.sm)
                return driver.Kernel(assemble(entry, exact).cubin, entry.name)
        return None


@functools.cache
def primary_loader(device: driver.DeviceInfo) -> Loader:
    return Loader(device)


def _major(version: str) -> int:
    return int(version.partition(".")[0])
