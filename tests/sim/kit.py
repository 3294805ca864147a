"""Runs a few lines of PTX as a kernel."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

from gpukit.backends.simulator import Simulator
from gpukit.dtypes import U8, U64
from gpukit.plan import AddressOf, Buffer, Entry, Launch, Parameter, Plan
from gpukit.sim.launch import Options, Simulation

ORDERS = ("lockstep", "first-warp", "last-warp")
TARGET = "sm_100"
HEAD = f".version 8.8\n.target {TARGET}\n.address_size 64\n"
PROLOGUE = """
    .reg .pred p<8>; .reg .b16 h<8>; .reg .b32 r<32>; .reg .b64 d<16>;
    .reg .b32 tid, bid, gid, lane, warp, own_tile;
    .shared .align 16 .b8 tile[4096];
    mov.u32 tid, %tid.x; mov.u32 bid, %ctaid.x; mov.u32 gid, %ntid.x; mad.lo.u32 gid, bid, gid, tid;
    and.b32 lane, tid, 31; shr.u32 warp, tid, 5;
    mov.u32 own_tile, tile; mad.lo.u32 own_tile, tid, 4, own_tile;
"""
USE = "setp.eq.u32 p5, r0, 5; @p5 nanosleep.u32 1;"  # an undefined r0 is a finding here


def output(shape, dtype="u4"):
    return Buffer(np.zeros(shape, dtype), defined=False)


def kernel(body, buffers, before="", origins=None, directives="", maps=(), target=TARGET):
    """The body has registers p0, h0, r0 and d0 upwards, its indices, and a shared `tile` with a word at
    `own_tile` for each thread. For a buffer x, register `x` holds its address and `own_x` that of row `gid`.
    The register named for a tensor map holds its address."""
    formals = [f".param .u64 {name}_param" for name in buffers]
    formals += [f".param .align 64 .b8 {name}_param[128]" for name in maps]
    addresses = "".join(
        f"    .reg .b64 {name}, own_{name}; ld.param.u64 {name}, [{name}_param];"
        f" mad.wide.s32 own_{name}, gid, {buffer.array.strides[0]}, {name};\n"
        for name, buffer in buffers.items()
    )
    addresses += "".join(f".reg .b64 {m}; mov.b64 {m}, {m}_param; cvta.param.u64 {m}, {m};\n" for m in maps)
    head = f"{HEAD.replace(TARGET, target)}{before}\n.visible .entry probe({', '.join(formals)}) {directives}"
    text = f"{head}\n{{{PROLOGUE}{addresses}{body}\n    ret;\n}}\n"
    parameters = *(Parameter(name, U64) for name in buffers), *(Parameter(name, U8, count=128) for name in maps)
    return Entry("probe", text, parameters, "probe.ptx", origins or {})


@dataclass
class Run:
    simulation: Simulation
    buffers: dict

    def __getitem__(self, name):
        return self.buffers[name].array

    @property
    def kinds(self):
        return [finding.kind for finding in self.simulation.findings]

    @property
    def finding(self):
        [finding] = self.simulation.findings
        return finding

    def has(self, kind, words):
        return any(finding.kind == kind and words in finding.message for finding in self.simulation.findings)

    def line(self, mark):
        return line_of(self.simulation.entry.ptx, mark)


def line_of(text, mark):
    """The number of the one line that ends in the comment `// mark`."""
    [number] = [n for n, line in enumerate(text.split("\n"), 1) if re.search(f"// {mark}$", line)]
    return number


def dim3(extents):
    return (*np.atleast_1d(extents).tolist(), 1, 1)[:3]


def run(
    body,
    buffers=None,
    *,
    grid=1,
    block=32,
    shared=0,
    before="",
    origins=None,
    directives="",
    maps=None,
    target=TARGET,
    **options,
):
    buffers = {name: b if isinstance(b, Buffer) else Buffer(b) for name, b in (buffers or {}).items()}
    maps = maps or {}
    entry = kernel(body, buffers, before, origins, directives, maps, target)
    launch = Launch(entry, dim3(grid), dim3(block), (*map(AddressOf, buffers), *maps.values()), shared)
    [simulation] = Simulator(Options(**options)).run(Plan((launch,)), buffers).simulations
    return Run(simulation, buffers)


def run_clean(*arguments, **keywords):
    result = run(*arguments, **keywords)
    assert result.simulation.findings == []
    assert result.simulation.finished
    return result


def twins(**cases):
    """Each case is code that is right, the same with one mistake, and that mistake's kind and some of its message."""
    return pytest.mark.parametrize(("right", "wrong", "kind", "words"), cases.values(), ids=list(cases))


def check_twins(launch, right, wrong, kind, words):
    """A `kind` such as "race warning" also says that there is no error. Any other must be that of an error."""
    kind, _, severity = kind.partition(" ")
    for order in ORDERS:
        assert launch(right, order=order).simulation.findings == []
        findings = launch(wrong, order=order).simulation.findings
        matches = {finding.severity for finding in findings if finding.kind == kind and words in finding.message}
        assert (severity or "error") in matches, findings
        assert not severity or all(finding.severity == severity for finding in findings), findings


def without(code, part, instead=""):
    """The code, and the same with its one `part` replaced."""
    assert code.count(part) == 1
    return code, code.replace(part, instead)


def wait_for(gate, parity=0):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 p6, [{gate}], {parity}; @!p6 bra again; }}"


def per_thread(body, *, grid=1, block=32, **keywords):
    """What each thread has in r0 when the body ends."""
    buffers = {"out": output(grid * block)}
    result = run_clean(f"{body}\n st.global.u32 [own_out], r0;", buffers, grid=grid, block=block, **keywords)
    return result["out"].tolist()


_REGISTER = {1: "p", 8: "h", 16: "h", 32: "r", 64: "d"}
_AS_LITERALS = 6


def evaluate(opcode, result_bits, source_bits, cases, suffix=""):
    """The bits of `opcode d, a, b, ...` for each tuple of operand bits in `cases`.

    Values that all threads share take other paths through the simulator, so a few cases run that way too."""
    target = f"{_REGISTER[result_bits]}0"
    sources = [f"{_REGISTER[bits]}{at}" for at, bits in enumerate(source_bits, 1)]
    instruction = f"{opcode} {target}, {', '.join(sources)}{suffix};"
    widen = {1: "selp.u64 d0, 1, 0, p0;", 64: ""}.get(result_bits, f"cvt.u64.u{result_bits} d0, {target};")

    def once(fetches, column):
        narrowed = (
            f"{fetch} " + (f"setp.ne.u64 {name}, d15, 0;" if bits == 1 else f"cvt.u{bits}.u64 {name}, d15;")
            for fetch, name, bits in zip(fetches, sources, source_bits, strict=True)
        )
        return f"{' '.join(narrowed)} {instruction} {widen} st.global.u64 [own_out+{8 * column}], d0;\n"

    shared = range(0, len(cases), len(cases) // _AS_LITERALS + 1)
    body = once([f"ld.global.u64 d15, [own_x+{8 * at}];" for at in range(len(sources))], 0)
    for column, at in enumerate(shared, 1):
        body += once([f"mov.u64 d15, {value:#x};" for value in cases[at]], column)
    blocks = -(-len(cases) // 32)
    x = np.resize(np.array(cases, np.uint64), (32 * blocks, len(sources)))
    out = run_clean(body, {"x": x, "out": output((len(x), 1 + len(shared)), "u8")}, grid=blocks)["out"]
    assert out[0, 1:].tolist() == out[list(shared), 0].tolist()
    return out[: len(cases), 0].tolist()


def mismatches(cases, got, expected):
    """The first few cases that differ, in hexadecimal. An expected value of None is left open by the ISA."""
    wrong = [row for row in zip(cases, got, expected, strict=True) if row[2] is not None and row[1] != row[2]]
    return [f"{[hex(value) for value in case]}: {found:#x}, not {wanted:#x}" for case, found, wanted in wrong[:5]]
