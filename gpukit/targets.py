"""GPU architectures, and the published figures of one well-known GPU for each."""

from dataclasses import dataclass
from enum import Enum

from gpukit.dtypes import F32, F64, DType
from gpukit.errors import UnsupportedError, unknown

WARP = 32
WARPGROUP = 4 * WARP
VECTOR_BYTES = 16
SECTOR_BYTES = 32
BANKS = 32
BANK_BYTES = 4
MAX_BLOCK_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
SM_REGISTERS = 65536
THREAD_REGISTERS = 255
STATIC_SHARED_BYTES = 48 * 1024
_TINY_ELEMENTS = 2**17


class Feature(Enum):
    """Something that only some GPUs can do. The value is its name in messages."""

    CP_ASYNC = "cp.async"
    L2_PREFETCH = "a prefetch size of 256 bytes"
    BF16 = "bf16 arithmetic"
    TF32 = "tf32"
    MMA_K16 = "mma.m16n8k16"
    MMA_F64 = "mma in f64"
    MMA_F64_M16 = "mma.m16n8k4 in f64"
    PACKED_CVT = "packed conversion"
    FP8 = "fp8 arithmetic"
    CVT_RN_TF32 = "rounding to nearest even in tf32"
    TMA = "the TMA"
    CLUSTER = "a cluster"
    WGMMA = "wgmma"

    @property
    def targets(self) -> str:
        """Those that have it, in words: "sm_80 or later", or "sm_90"."""
        having = [target for target in TARGETS.values() if target.has(self)]
        newest = max(TARGETS.values(), key=lambda target: target.sm)
        return f"{having[0].name} or later" if newest in having else " or ".join(target.name for target in having)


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
    issues_per_fma: int = 1  # 2 where the f32 pipe takes only every other issue slot, and leaves the rest to the ALU
    i8_speedup: int = 2  # over `tensor_tflops`. It is 4 on a GeForce, which halves the rate of sums in f32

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
    features: frozenset[Feature]
    gpu: Gpu

    @property
    def name(self) -> str:
        return f"sm_{self.sm}"

    @property
    def reserved_shared_bytes(self) -> int:
        """What the driver adds to each block's shared memory."""
        return self.sm_shared_bytes - self.block_shared_bytes

    def blocks_with_shared(self, shared_bytes: int) -> int:
        """How many blocks of this much shared memory an SM has room for."""
        granule = 128 if self.sm >= 80 else 256
        held = -(-(shared_bytes + self.reserved_shared_bytes) // granule) * granule
        return self.sm_shared_bytes // held

    def wants_more_blocks(self, blocks: int, elements: int) -> bool:
        """A kernel that is bound by memory wants two for each SM, unless its launch would be most of its time anyway.

        So the smallest problems share the kernels of the largest, and an export at an op's default sizes suits both.
        """
        return blocks < 2 * self.gpu.sms and elements > _TINY_ELEMENTS

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def require(self, feature: Feature) -> None:
        if not self.has(feature):
            raise UnsupportedError(f"{feature.value} needs {feature.targets}, and the target is {self.name}")


# A later GPU can lack a feature of an earlier one: Blackwell has no wgmma.
_TURING = frozenset[Feature]()
_AMPERE_TENSOR_CORES = frozenset({Feature.BF16, Feature.TF32, Feature.MMA_K16, Feature.MMA_F64})
_AMPERE = _AMPERE_TENSOR_CORES | {Feature.CP_ASYNC, Feature.L2_PREFETCH, Feature.PACKED_CVT}
_ADA = _AMPERE | {Feature.FP8}
_BLACKWELL = _ADA | {Feature.CVT_RN_TF32, Feature.MMA_F64_M16, Feature.TMA, Feature.CLUSTER}
_HOPPER = _BLACKWELL | {Feature.WGMMA}

_KB = 2**10
_MB = 2**20
_T4 = Gpu("T4", 40, 4 * _MB, 320, 65, 8.1, 0.25, issues_per_fma=2)
_A100 = Gpu("A100", 108, 40 * _MB, 2039, 312, 19.5, 19.5, issues_per_fma=2)
_A10 = Gpu("A10", 72, 6 * _MB, 600, 125, 31.2, 0.49)
_RTX4090 = Gpu("RTX4090", 128, 72 * _MB, 1008, 165, 83, 1.3, i8_speedup=4)
_H100 = Gpu("H100", 132, 50 * _MB, 3350, 989, 67, 67)
_B200 = Gpu("B200", 148, 126 * _MB, 8000, 2250, 75, 37)
_RTX5090 = Gpu("RTX5090", 170, 96 * _MB, 1792, 210, 105, 1.6, i8_speedup=4)
TARGETS = {
    target.name: target
    for target in (
        Target(75, (6, 3), 64 * _KB, 64 * _KB, 1024, 16, _TURING, _T4),
        Target(80, (7, 0), 163 * _KB, 164 * _KB, 2048, 32, _AMPERE, _A100),
        Target(86, (7, 1), 99 * _KB, 100 * _KB, 1536, 16, _AMPERE, _A10),
        Target(89, (7, 8), 99 * _KB, 100 * _KB, 1536, 24, _ADA, _RTX4090),
        Target(90, (7, 8), 227 * _KB, 228 * _KB, 2048, 32, _HOPPER, _H100),
        Target(100, (8, 6), 227 * _KB, 228 * _KB, 2048, 32, _BLACKWELL, _B200),
        Target(120, (8, 7), 99 * _KB, 100 * _KB, 1536, 24, _BLACKWELL, _RTX5090),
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
