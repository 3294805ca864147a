"""The GPU that a program sees."""

import functools
from dataclasses import dataclass

from gpukit.targets import (
    MAX_BLOCK_THREADS,
    MAX_GRID,
    SM_REGISTERS,
    STATIC_SHARED_BYTES,
    WARP,
    Feature,
    Target,
    target_for_device,
)

MAX_BLOCK = (MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, 64)
PITCH_ALIGN = 512
BUS_ID = "0000:3B:00.0"
_CLOCK_KHZ = 1_000_000


@dataclass(frozen=True)
class SimulatedDevice:
    name: str
    sm: int
    sms: int
    l2_bytes: int
    memory_bytes: int = 8 * 2**30
    memory_clock_khz: int = 1_000_000
    bus_bits: int = 512
    driver_version: int = 13990  # the newest of CUDA 13, so that no program finds it too old

    @classmethod
    def of(cls, sm: int, batch_threads: int) -> "SimulatedDevice":
        """It has as many SMs as one batch fills, so blocks that the program takes to be resident do run together."""
        target = target_for_device(sm)
        sms = max(batch_threads // target.sm_threads, 1)
        return cls(f"gpukit simulated {target.gpu.name}", sm, sms, target.gpu.l2_bytes)

    @functools.cached_property
    def target(self) -> Target:
        return target_for_device(max(self.sm, 75))

    @functools.cached_property
    def attributes(self) -> dict[int, int]:
        """By their numbers in CUdevice_attribute. Any other is 0: the GPU lacks that feature."""
        target = self.target
        return {
            1: MAX_BLOCK_THREADS,
            **dict(enumerate(MAX_BLOCK, 2)),
            **dict(enumerate(MAX_GRID, 5)),
            8: STATIC_SHARED_BYTES,
            9: 2**16,  # constant memory
            10: WARP,
            11: 2**31 - 1,  # the largest pitch
            12: SM_REGISTERS,
            13: _CLOCK_KHZ,
            14: PITCH_ALIGN,
            15: True,  # copies overlap kernels
            16: self.sms,
            19: True,  # mapped host memory
            31: True,  # concurrent kernels
            33: int(BUS_ID.split(":")[1], 16),
            36: self.memory_clock_khz,
            37: self.bus_bits,
            38: self.l2_bytes,
            39: target.sm_threads,
            40: 2,  # copy engines
            41: True,  # unified addressing
            75: self.sm // 10,
            76: self.sm % 10,
            78: True,  # stream priorities
            81: target.sm_shared_bytes,
            82: SM_REGISTERS,
            83: True,  # managed memory
            89: True,  # concurrent access to managed memory
            91: True,  # kernels take the host's pointers to registered memory
            95: True,  # cooperative launches
            97: target.block_shared_bytes,
            99: True,  # registered host memory
            106: target.sm_blocks,
            111: target.reserved_shared_bytes,
            115: True,  # memory pools
            120: target.has(Feature.CLUSTER),
            127: target.has(Feature.TMA),
        }
