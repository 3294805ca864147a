"""Runs small kernels from the builder on the simulator, with the sanitizer on."""

import numpy as np

from gpukit.backends.simulator import Simulator
from gpukit.dtypes import BOOL, U8, dtype_of
from gpukit.plan import Buffer, Plan
from gpukit.ptx.builder import Kernel
from gpukit.sim.launch import Options
from gpukit.targets import TARGETS


def kernel(threads=32, arch="sm_80", **options):
    return Kernel("probe", TARGETS[arch], threads, **options)


def launch(k, arrays, blocks=1, **arguments):
    """Writes into `arrays`, and gives the counters."""
    plan = Plan((k.finish().launch(blocks, arguments),))
    outcome = Simulator(Options(count=True)).run(plan, {name: Buffer(array) for name, array in arrays.items()})
    assert outcome.findings == []
    return outcome.simulations[0].counters


def load(k, name, array):
    """This thread's element. Memory holds a bool as a byte."""
    dtype = dtype_of(array)
    return k.input(name, U8 if dtype is BOOL else dtype)[k.block * k.threads + k.thread].to(dtype)


def mapped(k, body, *inputs, **arguments):
    """`body` of each thread's element of every input: an array, or a list of them if it gives a list."""
    arrays = {f"in{number}": np.ascontiguousarray(array) for number, array in enumerate(inputs)}
    count = len(inputs[0]) if inputs else k.threads
    result = body(*(load(k, name, array) for name, array in arrays.items()))
    outputs = {}
    for number, value in enumerate(result if isinstance(result, list) else [result]):
        stored = U8 if value.dtype is BOOL else value.dtype
        k.output(f"out{number}", stored)[k.block * k.threads + k.thread] = value.to(stored)
        outputs[f"out{number}"] = np.zeros(count, value.dtype.numpy)
    launch(k, arrays | outputs, count // k.threads, **arguments)
    return [*outputs.values()] if isinstance(result, list) else outputs["out0"]


def awkward(dtype, seed=0, count=256):
    """The type's extremes, then random values. Two seeds pair the extremes differently."""
    rng = np.random.default_rng(seed)
    if dtype is BOOL:
        return rng.random(count) < 0.5
    if dtype.is_float:
        edges = [0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan, dtype.smallest_normal / 4]
        rest = rng.standard_normal(count) * 2.0 ** rng.integers(-9, 9, count)
    else:
        limits = np.iinfo(dtype.numpy)
        edges = [0, 1, 2, 7, limits.min, limits.min + 1, limits.max, limits.max - 1, limits.max // 2]
        rest = rng.integers(limits.min, limits.max, count, dtype.numpy)
    edges = (np.repeat if seed % 2 else np.tile)(np.array(edges, dtype.numpy), len(edges))
    return np.concatenate([edges, rest.astype(dtype.numpy)])[:count]


def assert_same(got, wanted):
    """Bit for bit, but for a NaN's payload."""
    assert got.dtype == wanted.dtype
    if dtype_of(got).is_float:
        got, wanted = (np.where(np.isnan(a), np.nan, a.astype(np.float64)).view(np.uint64) for a in (got, wanted))
    np.testing.assert_array_equal(got, wanted)
