"""Small kernels for the backends' tests: nvcc's from the corpus, and a few lines of PTX."""

from pathlib import Path

from gpukit.dtypes import F32, I32, I64, U8, U64
from gpukit.plan import AddressOf, Entry, Launch, Parameter, Plan

CASES = Path(__file__).parents[1] / "corpus/cases"


def corpus_entry(case, name, *dtypes):
    parameters = tuple(Parameter(f"p{position}", dtype) for position, dtype in enumerate(dtypes))
    return Entry(name, (CASES / case / "kernel.ptx").read_text(), parameters)


def entry(body="", name="probe", target="sm_75", version="6.3", declarations="", **parameters):
    """A kernel with %r0 to %r7 and %rd0 to %rd7 declared."""
    formals = ", ".join(
        f".param .align 8 .b8 {key}[{kind}]" if isinstance(kind, int) else f".param .b{kind.bits} {key}"
        for key, kind in parameters.items()
    )
    ptx = (
        f".version {version}\n.target {target}\n.address_size 64\n{declarations}\n"
        f".visible .entry {name}({formals}) {{\n.reg .b32 %r<8>;\n.reg .b64 %rd<8>;\n{body}\nret;\n}}\n"
    )
    described = [Parameter(k, U8, count=v) if isinstance(v, int) else Parameter(k, v) for k, v in parameters.items()]
    return Entry(name, ptx, tuple(described))


def plan(kernel, *arguments, grid=(1, 1, 1), block=(1, 1, 1), shared=0, scratch=()):
    """One launch. A string stands for that buffer's address."""
    values = tuple(AddressOf(value) if isinstance(value, str) else value for value in arguments)
    return Plan((Launch(kernel, grid, block, values, shared),), dict(scratch))


AXPY = corpus_entry("core-axpy", "axpy", F32, U64, U64, I32)
TRANSPOSE = corpus_entry("core-transpose", "transpose", U64, U64, I32, I32)
SCAN = corpus_entry("core-dynamic-shared", "dynamic_scan", U64, U64, I32)

# Thread t copies the byte at source + t * source_step to destination + t * destination_step.
GATHER = entry(
    """
    mov.u32 %r0, %tid.x;
    cvt.u64.u32 %rd0, %r0;
    ld.param.u64 %rd1, [source];
    ld.param.u64 %rd2, [source_step];
    ld.param.u64 %rd3, [destination];
    ld.param.u64 %rd4, [destination_step];
    mad.lo.s64 %rd1, %rd0, %rd2, %rd1;
    mad.lo.s64 %rd3, %rd0, %rd4, %rd3;
    ld.global.u8 %r1, [%rd1];
    st.global.u8 [%rd3], %r1;
    """,
    "gather",
    source=U64,
    source_step=I64,
    destination=U64,
    destination_step=I64,
)

# Writes the word 7 at out + offset.
POKE = entry(
    """
    ld.param.u64 %rd0, [out];
    ld.param.u64 %rd1, [offset];
    add.s64 %rd0, %rd0, %rd1;
    st.global.u32 [%rd0], 7;
    """,
    "poke",
    out=U64,
    offset=I64,
)

# Passes 7 to `out` through byte `offset` of dynamic shared memory, and has 1 KB of static shared memory too.
RELAY = entry(
    """
    .shared .align 4 .b8 fixed[1024];
    ld.param.u64 %rd0, [out];
    ld.param.u32 %r0, [offset];
    mov.u32 %r1, dynamic;
    add.u32 %r1, %r1, %r0;
    st.volatile.shared.u32 [fixed], 7;
    ld.volatile.shared.u32 %r2, [fixed];
    st.volatile.shared.u32 [%r1], %r2;
    ld.volatile.shared.u32 %r3, [%r1];
    st.global.u32 [%rd0], %r3;
    """,
    "relay",
    declarations=".extern .shared .align 4 .b8 dynamic[];",
    out=U64,
    offset=I32,
)
