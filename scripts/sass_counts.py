"""Estimates the machine instructions that a kernel executes, from the simulator's count of each PTX line.

ptxas says which PTX line each machine instruction came from. A basic block runs as often as the lines behind
it do: by its accesses, barriers and products where it has any, since ptxas does not hoist those out of loops.
"""

import re
import statistics
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_ANCHORS = ("LDG", "STG", "LDS", "STS", "HMMA", "MUFU", "SHFL", "BAR")
_ARITHMETIC = ("FFMA", "DFMA", "FADD", "FMNMX", "VIADDMNMX", "VIMNMX", "HMMA")
_ENDS = ("BRA", "EXIT", "CALL", "RET")
_STATEMENT = re.compile(
    r'nv_debug_ptx_txt", line (?P<line>\d+)'
    r"|^(?P<label>\.L\w+):"
    r"|^\s+/\*\w+\*/\s+(?:@\S+\s+)?(?P<opcode>[A-Z]\w*)(?:.*`\((?P<target>[^)]+)\))?",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Executed:
    """In warp instructions."""

    total: float
    in_loops: float


def disassemble(ptx: str, arch: str, tools: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        assemble = [tools / "ptxas", "-lineinfo", "-arch", arch, "kernel.ptx", "-o", "kernel.cubin"]
        subprocess.run(assemble, cwd=folder, check=True)
        return subprocess.check_output([tools / "nvdisasm", "-c", "-gp", "kernel.cubin"], cwd=folder, text=True)


def loops(listing: str) -> list[Counter[str]]:
    """The opcodes in each loop."""
    opcodes, labels, found_loops = list[str](), dict[str, int](), []
    for found in _STATEMENT.finditer(listing):
        if found["label"]:
            labels[found["label"]] = len(opcodes)
        elif found["opcode"]:
            opcodes.append(found["opcode"])
            if found["opcode"] == "BRA" and found["target"] in labels:
                found_loops.append(Counter(opcodes[labels[found["target"]] :]))
    return [loop for loop in found_loops if loop.total() > 1]  # not the trap after the last EXIT


def arithmetic_share(opcodes: Counter[str]) -> float:
    return sum(opcodes[name] for name in _ARITHMETIC) / opcodes.total()


def executed(listing: str, runs_by_line: Mapping[int, int]) -> Executed:
    blocks: list[list[tuple[str, int]]] = [[]]  # each instruction's opcode and PTX line
    labels: dict[str, int] = {}
    looped: set[int] = set()
    line = 0
    # Subroutines follow the kernel. They and the calls to them are the slow paths of divisions.
    for found in _STATEMENT.finditer(re.split(r"^\$", listing, flags=re.MULTILINE)[0]):
        if found["line"]:
            line = int(found["line"])
        elif found["label"]:
            labels[found["label"]] = len(blocks)
            blocks.append([])
        elif found["opcode"] != "NOP":
            # A call to a label is only a long branch.
            opcode = "BRA" if found["opcode"] == "CALL" and found["target"].startswith(".L") else found["opcode"]
            blocks[-1].append((opcode, line))
            if opcode == "BRA" and found["target"] in labels:
                if len(blocks[-1]) == 1 and labels[found["target"]] == len(blocks) - 1:
                    blocks[-1].clear()  # the trap after the last EXIT
                looped.update(range(labels[found["target"]], len(blocks)))
            if opcode in _ENDS:
                blocks.append([])

    copies = Counter(instruction for block in blocks for instruction in set(block))  # above 1 where ptxas unrolled

    def cost(block: list[tuple[str, int]]) -> float:
        if not block or block[-1][0] == "CALL":
            return 0
        anchors = [runs_by_line.get(at, 0) / copies[name, at] for name, at in block if name.startswith(_ANCHORS)]
        return len(block) * statistics.median_low(anchors or [runs_by_line.get(at, 0) for _, at in block])

    return Executed(sum(map(cost, blocks)), sum(cost(blocks[number]) for number in looped))
