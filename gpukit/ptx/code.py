"""The instructions of a kernel being built: registers, scopes, and what they need of the target."""

import os
import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from types import FrameType

from gpukit.dtypes import BOOL, DType
from gpukit.ptx import ir
from gpukit.targets import Feature, Target

# Instructions newer than sm_75 or PTX 6.3: a pattern, the feature that a target needs, and the first PTX ISA.
_REQUIREMENTS = (
    (r"ldmatrix", None, (6, 5)),
    (r".*\.tf32", Feature.TF32, (7, 0)),
    (r"mma.*m16n8k8", None, (6, 5)),
    (r".*\.bf16", Feature.BF16, (7, 0)),
    (r"mma.*m16n8k16", Feature.MMA_K16, (7, 0)),
    (r"mma.*m8n8k16", None, (6, 5)),
    (r"mma.*\.f64", Feature.MMA_F64, (7, 0)),
    (r"mma.*m16n8k4.*\.f64", Feature.MMA_F64_M16, (7, 8)),
    (r"mma.*\.(e4m3|e5m2)", Feature.FP8, (8, 4)),
    (r"wgmma.*\.(s8\.u8|u8\.s8)", None, (8, 4)),
    (r"cvt.*\.(e4m3|e5m2)x2", Feature.FP8, (8, 1)),
    (r"cvt.*f16x2", Feature.PACKED_CVT, (7, 0)),
    (r"cp\.async", Feature.CP_ASYNC, (7, 0)),
    (r"mbarrier|cp\.(reduce\.)?async\.bulk|fence\.proxy|prefetch\.tensormap|elect|stmatrix", Feature.TMA, (8, 0)),
    (r"mapa|barrier\.cluster|fence\.mbarrier", Feature.CLUSTER, (8, 0)),
    (r"wgmma|setmaxnreg", Feature.WGMMA, (8, 0)),
)
_PTX_FOLDER = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_PTX_FOLDER)
_TILES_FOLDER = os.path.join(_PACKAGE, "tiles")
_PUBLIC_FOLDER = os.path.join(_PACKAGE, "kernel")


@cache
def _requirements_of(opcode: str) -> list[tuple[Feature | None, tuple[int, int]]]:
    return [(feature, version) for pattern, feature, version in _REQUIREMENTS if re.match(pattern, opcode)]


@cache
def _short_path(path: str) -> str:
    return path.removeprefix(os.path.dirname(_PACKAGE) + os.sep) if path.startswith(_PACKAGE + os.sep) else path


def _origin() -> str:
    """Returns the line of the kernel's Python that is running, and the line in `tiles/` that it called, if any."""
    frame: FrameType | None = sys._getframe(2)
    inner = ""
    while frame:
        path = frame.f_code.co_filename
        if path.startswith(_TILES_FOLDER):
            inner = inner or f" in {_short_path(path)}:{frame.f_lineno}"
        elif path.startswith(_PUBLIC_FOLDER):
            inner = ""  # users see only their own lines
        elif not path.startswith(_PTX_FOLDER) and not path.endswith("contextlib.py"):
            return f"{_short_path(path)}:{frame.f_lineno}{inner}"
        frame = frame.f_back
    return inner


@dataclass
class Scope:
    """A branch or loop body. What is computed in it exists only there."""

    is_open: bool = True
    computed: dict[object, str] = field(default_factory=dict)  # pure instruction -> its register


class Code:
    """The growing list of a kernel's instructions, with its registers and labels."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.version = target.ptx_version
        self.suffix = ""  # "a" once the code is for this very architecture, and no later one
        self.prologue: list[ir.Statement] = []
        self.body: list[ir.Statement] = []
        self.scopes = [Scope()]
        self._registers: Counter[tuple[str, str]] = Counter()
        self._labels: Counter[str] = Counter()

    def register(self, dtype: DType) -> str:
        """Registers are untyped bits, so a bitcast is free. Their prefixes only help the reader."""
        bits = max(dtype.bits, 16)
        prefix = {16: "%h", 32: "%f" if dtype.is_float else "%r", 64: "%fd" if dtype.is_float else "%rd"}[bits]
        kind = ("%p", "pred") if dtype is BOOL else (prefix, f"b{bits}")
        self._registers[kind] += 1
        return f"{kind[0]}{self._registers[kind] - 1}"

    def declarations(self) -> list[ir.Variable]:
        counts = sorted(self._registers.items())
        return [ir.Variable("reg", type_name, prefix, numbered=count) for (prefix, type_name), count in counts]

    def label(self, stem: str) -> str:
        self._labels[stem] += 1
        return f"${stem}{self._labels[stem]}"

    def needs_version(self, version: tuple[int, int]) -> None:
        self.version = max(self.version, version)

    def emit(self, opcode: str, *operands: ir.Operand, guard: str | ir.Not | None = None) -> None:
        for feature, version in _requirements_of(opcode):
            if feature:
                self.target.require(feature)
            if feature is Feature.WGMMA:
                self.suffix = "a"
            self.needs_version(version)
        self.body.append(ir.Instruction(opcode, operands, guard, origin=_origin()))

    def compute(self, opcode: str, dtype: DType, operands: tuple[ir.Operand, ...], reusable: bool) -> str:
        """The register that holds a pure instruction's result. Helpers repeat index arithmetic freely,
        so a result that is already in scope is used again."""
        key = opcode, operands
        for scope in self.scopes if reusable else ():
            if key in scope.computed:
                return scope.computed[key]
        register = self.register(dtype)
        self.emit(opcode, register, *operands)
        if reusable:
            self.scopes[-1].computed[key] = register
        return register
