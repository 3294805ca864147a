"""A module that has been loaded on a device. Its .global and .const variables last from one launch to the next."""

import numpy as np

from gpukit.ptx.parser import parse_module
from gpukit.sim.engine.interpreter import LinkedProgram
from gpukit.sim.engine.regions import MODULE_GLOBALS, MODULE_SPACING, Region
from gpukit.sim.engine.symbols import PlacedVariable
from gpukit.sim.linker.linking import lasting_variables, link


class LoadedModule:
    def __init__(self, ptx: str, path: str, number: int) -> None:
        """Modules of different numbers have their variables at different addresses."""
        self.ptx = ptx
        self.path = path
        base = MODULE_GLOBALS + number * MODULE_SPACING
        placed = lasting_variables(parse_module(ptx, path), path, base)
        self.base = base if placed else MODULE_GLOBALS  # so that a module with none is linked only once
        self.storage = {variable: self._region(variable) for variable in placed}
        self.variables = {variable.name: region for variable, region in self.storage.items()}
        self._programs: dict[tuple[str, bool], LinkedProgram] = {}

    def _region(self, variable: PlacedVariable) -> Region:
        """A .const variable is in global memory too, where the host and other kernels can write it."""
        data = np.zeros(variable.size or 0, np.uint8)
        data[: len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)
        constants = self.base + MODULE_SPACING // 2
        address = variable.address + (constants if variable.space == "const" else 0)
        return Region(variable.name, "global", address, len(data), data)

    def link(self, kernel: str, in_clusters: bool = False) -> LinkedProgram:
        if (kernel, in_clusters) not in self._programs:
            self._programs[kernel, in_clusters] = link(self.ptx, kernel, self.path, self.base, in_clusters)
        return self._programs[kernel, in_clusters]
