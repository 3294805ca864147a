"""Modules and their kernels. A library is a module that belongs to no context, and a CUkernel is its function."""

import ctypes
import os
from ctypes import c_int
from pathlib import Path

from gpukit.analysis.occupancy import occupancy
from gpukit.errors import GpukitError
from gpukit.ptx.parser import parse_module
from gpukit.sanitize.driver.cubins import Cubin
from gpukit.sanitize.driver.functions import MAX_DYNAMIC_SHARED, DriverFunction, DriverModule
from gpukit.sanitize.driver.images import read_image
from gpukit.sanitize.driver.pointers import read_list, read_name, store, store_lasting_text, store_text
from gpukit.sanitize.driver.state import DriverState
from gpukit.sanitize.driver.status import CudaStatus, NotSimulated, demand
from gpukit.sim.engine.regions import Region
from gpukit.sizes import round_up
from gpukit.targets import WARP

_JIT_ERROR_LOG = 5
_JIT_ERROR_LOG_BYTES = 6
_LAZY_LOADING = 2
_SHARED_BYTES_FOR_BLOCK = ctypes.CFUNCTYPE(ctypes.c_size_t, c_int)


class ModuleCalls(DriverState):
    def _ptx_of(self, cubin: Cubin) -> str:
        return cubin.ptx

    def _load(self, address: int) -> DriverModule:
        image = read_image(address, self.device.sm, self._ptx_of)
        try:
            return DriverModule(image, parse_module(image.ptx), self.memory.load(image.ptx))
        except GpukitError as error:
            raise NotSimulated(str(error), CudaStatus.INVALID_PTX) from None

    def _function_handle(self, module: DriverModule, name: str, in_context: bool) -> int:
        if name not in module.functions:
            demand(name in module.parsed.entries, CudaStatus.NOT_FOUND)
            module.functions[name] = self._register(DriverFunction(module, name), in_context)
        return module.functions[name]

    def _variable(self, module: DriverModule, name: str) -> Region:
        demand(name in module.loaded.variables, CudaStatus.NOT_FOUND)
        return module.loaded.variables[name]

    def cuModuleLoadData(self, out: int, address: int, in_context: bool = True) -> None:
        self._create(out, self._load(address), in_context)

    cuModuleLoadFatBinary = cuModuleLoadData

    def cuModuleLoad(self, out: int, path: int, in_context: bool = True) -> None:
        demand(os.path.isfile(read_name(path)), CudaStatus.FILE_NOT_FOUND)
        image = ctypes.create_string_buffer(Path(read_name(path)).read_bytes().ljust(4))
        self.cuModuleLoadData(out, ctypes.addressof(image), in_context)

    def cuModuleLoadDataEx(self, out: int, address: int, count: int, keys: int, values: int) -> None:
        options = dict(zip(read_list(keys, count, c_int), read_list(values, count), strict=True))
        try:
            self.cuModuleLoadData(out, address)
        except NotSimulated as failure:
            if _JIT_ERROR_LOG in options:
                store_text(options[_JIT_ERROR_LOG], options[_JIT_ERROR_LOG_BYTES], failure.reason)
            raise

    def cuLibraryLoadData(self, out: int, address: int, *options: int) -> None:
        self.cuModuleLoadData(out, address, in_context=False)

    def cuLibraryLoadFromFile(self, out: int, path: int, *options: int) -> None:
        self.cuModuleLoad(out, path, in_context=False)

    def cuModuleUnload(self, handle: int) -> None:
        module = self._find(handle, DriverModule)
        self.memory.unload(module.loaded)
        for function in module.functions.values():
            self._destroy(function, DriverFunction)
        self._destroy(handle, DriverModule)

    def cuModuleGetFunction(self, out: int, module: int, name: int) -> None:
        store(out, self._function_handle(self._find(module, DriverModule), read_name(name), module in self.owners))

    def cuModuleGetGlobal(self, address: int, size: int, module: int, name: int) -> None:
        variable = self._variable(self._find(module, DriverModule), read_name(name))
        for out, value in ((address, variable.base), (size, variable.size)):
            if out:
                store(out, value)

    def cuModuleGetLoadingMode(self, out: int) -> None:
        store(out, _LAZY_LOADING, c_int)

    def cuLibraryGetModule(self, out: int, library: int) -> None:
        self._find(library, DriverModule)
        store(out, library)

    def cuKernelGetFunction(self, out: int, kernel: int) -> None:
        self._find(kernel, DriverFunction)
        store(out, kernel)

    cuLibraryUnload = cuModuleUnload
    cuLibraryGetKernel = cuModuleGetFunction
    cuLibraryGetGlobal = cuModuleGetGlobal

    # Attributes

    def cuFuncGetAttribute(self, out: int, attribute: int, handle: int, device: int = 0) -> None:
        function = self._find(handle, DriverFunction)
        values = {
            0: function.max_threads,
            1: function.static_bytes["shared"],
            2: function.static_bytes["const"],
            3: function.static_bytes["local"],
            4: function.registers,
            5: function.module.parsed.sm,  # CUB chooses its tuning by this
            6: self.device.sm,
            MAX_DYNAMIC_SHARED: function.dynamic_shared_limit,
            9: -1,  # no preference between L1 and shared memory
        }
        store(out, (values | function.attributes).get(attribute, 0), c_int)

    def cuFuncSetAttribute(self, handle: int, attribute: int, value: int) -> None:
        function = self._find(handle, DriverFunction)
        demand(attribute >= MAX_DYNAMIC_SHARED)  # the rest can only be read
        if attribute == MAX_DYNAMIC_SHARED:
            demand(function.static_bytes["shared"] + value <= self.device.target.block_shared_bytes)
        function.attributes[attribute] = value

    def cuKernelSetAttribute(self, attribute: int, value: int, kernel: int, device: int) -> None:
        self.cuFuncSetAttribute(kernel, attribute, value)

    def cuFuncGetName(self, out: int, handle: int) -> None:
        store_lasting_text(out, self._find(handle, DriverFunction).entry.name)

    def cuFuncGetParamInfo(self, handle: int, index: int, offset: int, size: int) -> None:
        function = self._find(handle, DriverFunction)
        demand(index < len(function.entry.parameters))
        store(offset, function.parameter_offsets[index])
        if size:
            store(size, function.entry.parameters[index].count)

    cuKernelGetAttribute = cuFuncGetAttribute
    cuKernelGetName = cuFuncGetName
    cuKernelGetParamInfo = cuFuncGetParamInfo
    cuFuncSetCacheConfig = cuFuncSetSharedMemConfig = cuKernelSetCacheConfig = DriverState._ignore
    cuFuncSetBlockShape = cuFuncLoad = DriverState._ignore  # pycuda sets a shape, and then passes it again

    # Occupancy

    def _resident_blocks(self, function: DriverFunction, threads: int, dynamic_shared_bytes: int) -> int:
        """On one SM."""
        demand(threads)
        if threads > function.max_threads:
            return 0
        shared_bytes = function.static_bytes["shared"] + dynamic_shared_bytes
        return occupancy(self.device.target, threads, function.registers, shared_bytes).blocks

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, out: int, handle: int, threads: int, shared_bytes: int, flags: int = 0
    ) -> None:
        store(out, self._resident_blocks(self._find(handle, DriverFunction), threads, shared_bytes), c_int)

    def cuOccupancyMaxPotentialBlockSize(
        self, grid: int, block: int, handle: int, shared_for: int, shared_bytes: int, limit: int, flags: int = 0
    ) -> None:
        function = self._find(handle, DriverFunction)
        most = min(limit or function.max_threads, function.max_threads)

        def blocks(threads: int) -> int:
            dynamic = _SHARED_BYTES_FOR_BLOCK(shared_for)(threads) if shared_for else shared_bytes
            return self._resident_blocks(function, threads, dynamic)

        sizes = [min(threads, most) for threads in range(round_up(most, WARP), 0, -WARP)]
        best = max(sizes, key=lambda threads: threads * blocks(threads))
        store(grid, blocks(best) * self.device.sms, c_int)
        store(block, best, c_int)

    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = cuOccupancyMaxActiveBlocksPerMultiprocessor
    cuOccupancyMaxPotentialBlockSizeWithFlags = cuOccupancyMaxPotentialBlockSize
