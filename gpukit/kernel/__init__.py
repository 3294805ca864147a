"""Write a kernel of your own, then run, sanitize, inspect and estimate it. docs/builder.md is the reference.

    k = Kernel("double", threads=256)
    x, y, n = k.input("x", F32), k.output("y", F32), k.parameter("n", I32)
    i = k.block * 256 + k.thread
    with k.when(i < n):
        y[i] = x[i] * 2
    k.run(4, x=numbers, y=doubled, n=1000)

This is the part of gpukit's own builder that will stay as it is. The modules inside this package are internal.
"""

from gpukit.dtypes import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, I64, U8, U32
from gpukit.kernel.builder import Kernel
from gpukit.kernel.functions import (
    atomic,
    atomic_cas,
    exp,
    exp2,
    load_vector,
    log,
    rsqrt,
    shuffle,
    sqrt,
    store_vector,
    tanh,
)
from gpukit.kernel.results import Counts, Estimate, Finding
from gpukit.kernel.tiles import mma
from gpukit.ptx.values import fma, maximum, minimum, select

__all__ = [
    "BF16",
    "E4M3",
    "E5M2",
    "F16",
    "F32",
    "F64",
    "I8",
    "I32",
    "I64",
    "U8",
    "U32",
    "Counts",
    "Estimate",
    "Finding",
    "Kernel",
    "atomic",
    "atomic_cas",
    "exp",
    "exp2",
    "fma",
    "load_vector",
    "log",
    "maximum",
    "minimum",
    "mma",
    "rsqrt",
    "select",
    "shuffle",
    "sqrt",
    "store_vector",
    "tanh",
]
