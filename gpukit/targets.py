"""GPU architectures, and the published figures of one well-known GPU for each."""

from dataclasses import dataclass

from gpukit.dtypes import F32, F64, DType
from gpukit.errors import UnsupportedError, unknown

WARP = 32
VECTOR_BYTES = 16
SECTOR_BYTES = 32
BANKS = 32
BANK_BYTES = 4
MAX_BLOCK_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
SM_REGISTERS = 65536
STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Gpu:
    """Nominal figures from the maker's data sheet. They feed models, never measurements.

    For a GPU that is present, `sms` and `l2_bytes` are its own: see `DeviceInfo.target`.
    """

    name: str
    sms: int
    l2_bytes: int
    gb_per_s: float
    tensor_tflops: float  # dense, 16-bit inputs, f32 accumulation
    f32_tflops: float
    f64_tflops: float

    def floor_us(self, moved_bytes: int, flops: int, dtype: DType) -> float:
        """The roofline: no kernel can do this work in less time."""
        tflops = {F32: self.f32_tflops, F64: self.f64_tflops}.get(dtype, self.tensor_tflops)
        return max(self.memory_floor_us(moved_bytes), flops / (tflops * 1e6))

    def memory_floor_us(self, moved_bytes: int) -> float:
        return moved_bytes / (self.gb_per_s * 1e3)


@dataclass(frozen=True)
class Target:
    sm: int
    ptx_version: tuple[int, int]  # the first PTX ISA that knows this target
    block_shared_bytes: int
    sm_shared_bytes: int
    sm_threads: int
    sm_blocks: int
    gpu: Gpu

    @property
    def name(self) -> str:
        return f"sm_{self.sm}"

    @property
    def reserved_shared_bytes(self) -> int:
        """What the driver adds to each block's shared memory."""
        return self.sm_shared_bytes - self.block_shared_bytes

    def require(self, sm: int, feature: str) -> None:
        if self.sm < sm:
            raise UnsupportedError(f"{feature} needs sm_{sm} or later, and the target is {self.name}")


_KB, _MB = 2**10, 2**20
TARGETS = {
    target.name: target
    for target in (
        Target(75, (6, 3), 64 * _KB, 64 * _KB, 1024, 16, Gpu("T4", 40, 4 * _MB, 320, 65, 8.1, 0.25)),
        Target(80, (7, 0), 163 * _KB, 164 * _KB, 2048, 32, Gpu("A100", 108, 40 * _MB, 2039, 312, 19.5, 19.5)),
        Target(86, (7, 1), 99 * _KB, 100 * _KB, 1536, 16, Gpu("A10", 72, 6 * _MB, 600, 125, 31.2, 0.49)),
        Target(89, (7, 8), 99 * _KB, 100 * _KB, 1536, 24, Gpu("RTX4090", 128, 72 * _MB, 1008, 165, 83, 1.3)),
        Target(90, (7, 8), 227 * _KB, 228 * _KB, 2048, 32, Gpu("H100", 132, 50 * _MB, 3350, 989, 67, 67)),
        Target(100, (8, 6), 227 * _KB, 228 * _KB, 2048, 32, Gpu("B200", 148, 126 * _MB, 8000, 2250, 75, 37)),
        Target(120, (8, 7), 99 * _KB, 100 * _KB, 1536, 24, Gpu("RTX5090", 170, 96 * _MB, 1792, 210, 105, 1.6)),
    )
}
DEFAULT_TARGET = TARGETS["sm_80"]


def target_named(name: str) -> Target:
    """The target called `sm_90`, `sm_90a`, `sm90`, `90` or `9.0`."""
    digits = name.strip().lower().removeprefix("sm").strip("_").removesuffix("a").replace(".", "")
    if (target := TARGETS.get(f"sm_{digits}")) is None:
        raise unknown("architecture", name, TARGETS)
    return target


def target_for_device(sm: int) -> Target:
    """The newest target whose PTX a GPU of this compute capability loads, and whose limits it meets."""
    known = [target for target in TARGETS.values() if target.sm <= sm]
    if not known:
        raise UnsupportedError(f"gpukit needs sm_75 or later, and this GPU is sm_{sm}")
    return known[-1]


def gpu_named(name: str) -> Gpu:
    gpus = {target.gpu.name: target.gpu for target in TARGETS.values()}
    if (gpu := gpus.get(name.upper().replace(" ", "").replace("-", ""))) is None:
        raise unknown("GPU", name, gpus)
    return gpu
