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
from gpukit.targets import Target

# Instructions newer than sm_75 or PTX 6.3: a pattern, its name in messages, first target, first PTX ISA.
_FEATURES = (
    (r"ldmatrix", "ldmatrix", 75, (6, 5)),
    (r".*\.tf32", "tf32", 80, (7, 0)),
    (r"mma.*m16n8k8", "mma", 75, (6, 5)),
    (r".*\.bf16", "bf16 arithmetic", 80, (7, 0)),
    (r"mma.*m16n8k16", "mma.m16n8k16", 80, (7, 0)),
    (r"cvt.*f16x2", "packed conversion", 80, (7, 0)),
    (r"cp\.async", "cp.async", 80, (7, 0)),
    (r"mbarrier|cp\.async\.bulk|fence\.proxy|prefetch\.tensormap|elect|stmatrix", "the TMA", 90, (8, 0)),
    (r"mapa|barrier\.cluster|fence\.mbarrier", "a cluster", 90, (8, 0)),
    (r"wgmma|setmaxnreg", "wgmma", 90, (8, 0)),
)
_PTX_FOLDER = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_PTX_FOLDER)
_TILES_FOLDER = os.path.join(_PACKAGE, "tiles")
_BUILDER = (_PTX_FOLDER, os.path.join(_PACKAGE, "kernel.py"))


@cache
def _features_of(opcode: str) -> list[tuple[str, int, tuple[int, int]]]:
    return [(name, sm, version) for pattern, name, sm, version in _FEATURES if re.match(pattern, opcode)]


@cache
def _short_path(path: str) -> str:
    return path.removeprefix(os.path.dirname(_PACKAGE) + os.sep) if path.startswith(_PACKAGE + os.sep) else path


def _origin() -> str:
    """The kernel's line that is running, and the line of the shared piece that it called, if any."""
    frame: FrameType | None = sys._getframe(2)
    inner = ""
    while frame:
        path = frame.f_code.co_filename
        if path.startswith(_TILES_FOLDER):
            inner = inner or f" in {_short_path(path)}:{frame.f_lineno}"
        elif not path.startswith(_BUILDER) and not path.endswith("contextlib.py"):
            return f"{_short_path(path)}:{frame.f_lineno}{inner}"
        frame = frame.f_back
    return inner


@dataclass
class Scope:
    """A branch or loop body. What is computed in it exists only there."""

    is_open: bool = True
    computed: dict[object, str] = field(default_factory=dict)  # pure instruction -> its register


class Code:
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
        for feature, sm, version in _features_of(opcode):
            self.target.require(sm, feature)
            self.needs_version(version)
            if feature == "wgmma":
                self.suffix = "a"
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
