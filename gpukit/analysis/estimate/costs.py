"""What one warp's SASS instruction costs each unit, in cycles, and how long its result takes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from gpukit.analysis.estimate import hardware
from gpukit.analysis.estimate.hardware import SCHEDULERS, Hardware
from gpukit.analysis.estimate.sass import SassInstruction
from gpukit.analysis.estimate.traffic import LineTraffic
from gpukit.sim.tracing.probes import LINE_BYTES
from gpukit.targets import SECTOR_BYTES, WARP


class Unit(IntEnum):
    """Each scheduler has its own of those before L1."""

    ISSUE = 0
    FMA = 1
    ALU = 2
    FP64 = 3
    SFU = 4
    TENSOR = 5
    L1 = 6
    L2 = 7
    DRAM = 8

    @property
    def label(self) -> str:
        return {Unit.ISSUE: "issue", Unit.TENSOR: "tensor", Unit.L1: "shared/L1"}.get(self, self.name)


class Cost(NamedTuple):
    cycles: dict[Unit, float]  # besides its issue. For L2 and DRAM they are bytes
    latency: float = 0  # from the end of those cycles to the result; the stall counts cover short, fixed ones


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_F32 = _names("FFMA FADD FMUL FFMA32I FADD32I FMUL32I VIADD")
_F16 = _names("HFMA2 HADD2 HMUL2")
_F64 = _names("DFMA DADD DMUL DSETP DMNMX")
_INTEGER_PRODUCTS = _names("IMAD IMUL IDP")
_ALU = _names(
    "IADD3 IADD LOP3 SHF SEL FSEL ISETP FSETP FSET HSETP2 HSET2 PLOP3 MOV LEA PRMT IMNMX FMNMX FMNMX3 HMNMX2 VIMNMX "
    "VIMNMX3 VIADDMNMX IABS F2FP I2FP F2IP I2IP SGXT BMSK P2R R2P CS2R VABSDIFF VABSDIFF4"
)
_SFU = _names("MUFU F2F F2I I2F I2I FRND POPC FLO BREV FCHK")
MMA_SYNC = _names("HMMA IMMA DMMA QMMA")
WGMMA = _names("HGMMA IGMMA QGMMA")
_INTEGER_MMA = _names("IMMA IGMMA")
_FP8_MMA = _names("QMMA QGMMA")
BULK_COPIES = _names("UTMALDG UTMASTG UTMAREDG UBLKCP UBLKRED")
GLOBAL_ACCESSES = _names("LDG STG LD ST LDGSTS ATOM ATOMG RED REDG")
SHARED_ACCESSES = _names("LDS STS LDSM STSM ATOMS STAS")
_ON_CHIP_ACCESSES = SHARED_ACCESSES | _names("LDL STL SHFL MOVM MATCH REDUX")
_IMAD_AS_MOVE = (".MOV", ".SHL", ".IADD")  # ptxas gives these to the FMA pipe only while it has room
_ALU_LANES = 64  # on every GPU, as is the next
_SFU_LANES = 16
_OTHER_LATENCY = 25  # of special registers, constants and the like
_SHAPE = re.compile(r"\.(?:(\d+)x(\d+)x(\d+)|(16|8)(8)(\d+))")
_WIDTH = re.compile(r"\.(64|128)\b")
_WGMMA_K_BYTES = 32


def _pipe(unit: Unit, lanes: float, latency: float = _OTHER_LATENCY) -> Cost:
    return Cost({unit: WARP * SCHEDULERS / lanes}, latency)


@dataclass(frozen=True)
class CostTable:
    gpu: Hardware
    traffic: Mapping[int, LineTraffic]  # by PTX line
    pieces: Mapping[int, float]  # how many SASS accesses each PTX line's one became

    def cost(self, instruction: SassInstruction) -> Cost:
        gpu = self.gpu
        name = instruction.name
        opcode = instruction.opcode
        if name in _F32 or (name == "IMAD" and any(word in opcode for word in _IMAD_AS_MOVE)):
            return _pipe(Unit.FMA, gpu.f32_lanes)
        if name in _ALU:
            return _pipe(Unit.ALU, _ALU_LANES)
        if name in _INTEGER_PRODUCTS:
            return _pipe(Unit.FMA, _ALU_LANES / 2 if ".WIDE" in opcode or ".HI" in opcode else _ALU_LANES)
        if name in _F16:
            return _pipe(Unit.FMA, gpu.f16x2_lanes)
        if name in _F64:
            return _pipe(Unit.FP64, gpu.f64_lanes)
        if name in _SFU:
            is_wide = name != "MUFU" and "F64" in opcode
            lanes = min(_SFU_LANES, gpu.f64_lanes) if is_wide else _SFU_LANES
            return _pipe(Unit.SFU, lanes, hardware.SFU_LATENCY)
        if name in MMA_SYNC or name in WGMMA:
            return self._product(instruction)
        if name in GLOBAL_ACCESSES or name in _ON_CHIP_ACCESSES or name in BULK_COPIES:
            return self._access(instruction)
        if name == "MEMBAR" and not opcode.endswith("CTA"):
            return Cost({}, gpu.l2_latency)
        return Cost({}, _OTHER_LATENCY)

    def _product(self, instruction: SassInstruction) -> Cost:
        gpu = self.gpu
        shape = _SHAPE.search(instruction.opcode)
        assert shape, instruction.opcode
        m, n, k = (int(extent) for extent in shape.groups() if extent)
        types = instruction.opcode[shape.end() :]
        rate: float = gpu.tensor_flops
        if instruction.name in _INTEGER_MMA or instruction.name in _FP8_MMA:
            rate *= 2
        elif "TF32" in types:
            rate /= 2
        if instruction.name in _INTEGER_MMA or types.startswith(".F16"):  # a GeForce slows only sums in f32
            rate *= gpu.f16_sum_speedup
        if instruction.name in MMA_SYNC:
            rate = gpu.f64_tensor_flops if instruction.name == "DMMA" else rate * gpu.mma_sync_share
            return Cost({Unit.TENSOR: 2 * m * n * k * SCHEDULERS / rate}, _OTHER_LATENCY)
        # Each of the four warps does a quarter of the product. They read shared memory together.
        a_in_registers = not instruction.operands.partition(", ")[2].startswith("gdesc")
        shared_bytes = (n if a_in_registers else n + m) * _WGMMA_K_BYTES
        cycles = {Unit.TENSOR: 2 * m * n * k / rate, Unit.L1: shared_bytes / LINE_BYTES / SCHEDULERS}
        return Cost(cycles, hardware.WGMMA_LATENCY)

    def _access(self, instruction: SassInstruction) -> Cost:
        gpu = self.gpu
        name = instruction.name
        traffic = self.traffic.get(instruction.line)
        if traffic and traffic.l2_bytes and name in SHARED_ACCESSES:
            traffic = None  # ptxas puts loads that are never executed before a cp.async, and gives them its line
        if name in ("LDL", "STL") or (traffic is None and name not in BULK_COPIES):
            # Local memory is laid out so that a warp's words are neighbours.
            width = _WIDTH.search(instruction.opcode)
            words = int(width[1]) // 32 if width and name in ("LDL", "STL") else 1
            return Cost({Unit.L1: max(words, gpu.lsu_cycles)}, gpu.shared_latency)
        traffic = traffic or LineTraffic()
        pieces = self.pieces.get(instruction.line, 1)
        l2_bytes = traffic.l2_bytes / pieces
        dram_bytes = traffic.dram_bytes / pieces
        l2_cost = l2_bytes * (hardware.L2_WRITE_COST if traffic.is_store else 1)
        cycles = {Unit.L2: l2_cost, Unit.DRAM: dram_bytes} if l2_bytes else {}
        miss_latency = _slowest(gpu.l2_latency, gpu.dram_latency, dram_bytes)
        if name in BULK_COPIES:
            return Cost(cycles, miss_latency + hardware.TMA_LATENCY)
        cycles[Unit.L1] = max(traffic.wavefronts / pieces, gpu.lsu_cycles)
        if name in _ON_CHIP_ACCESSES:
            return Cost(cycles, gpu.shared_latency)
        return Cost(cycles, _slowest(gpu.l1_latency, miss_latency, l2_bytes))


def _slowest(hit_latency: float, miss_latency: float, missed_bytes: float) -> float:
    """The mean latency of a request. One sector that misses is enough to hold up all of it."""
    return hit_latency + (miss_latency - hit_latency) * min(missed_bytes / SECTOR_BYTES, 1)


def access_pieces(runs: Iterable[tuple[SassInstruction, float]], issues: Mapping[int, float]) -> dict[int, float]:
    """For each PTX line, its SASS accesses over its PTX ones. `runs` has how often each SASS instruction runs.

    ptxas may split an access, or join several. Shared out like this, a line's traffic is kept whatever it did.
    """
    totals: Counter[int] = Counter()
    for instruction, count in runs:
        if instruction.name in GLOBAL_ACCESSES or instruction.name in BULK_COPIES:
            totals[instruction.line] += count  # type: ignore[assignment]
    return {line: total / issues[line] for line, total in totals.items() if total and issues.get(line)}
