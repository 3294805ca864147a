"""Runs an op as the command line does: on the GPU if there is one, else on the simulator with its sanitizer."""

import functools
import math
import os
import tempfile
from dataclasses import replace

import numpy as np

from gpukit.backends.choice import choose_backend
from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.dtypes import dtype_named, dtype_of
from gpukit.errors import UnsupportedError
from gpukit.layouts import Layout
from gpukit.ops import op_named
from gpukit.runtime.jobs import Job
from gpukit.runtime.memory import allocate
from gpukit.runtime.operands import expected_layouts
from gpukit.targets import target_named
from gpukit.verify.running import run_job
from tests import journal


@functools.cache
def backend():
    return choose_backend(os.environ.get("GPUKIT_TEST_BACKEND", "auto"), OWN_KERNELS)


def job_for(op, arrays=None, outputs=None, variant=None, arch=None, **options):
    options = {name: dtype_named(value) if name.endswith("dtype") else value for name, value in options.items()}
    problem = op_named(op).create(options, arrays or {})
    layouts = expected_layouts(problem, {**(arrays or {}), **(outputs or {})})
    return Job.of(problem, target_named(arch) if arch else backend().target, variant, layouts)


def in_pages(arrays, options):
    """The same call of attention, with each sequence as one page."""
    batch, _, keys, _ = arrays["k"].shape
    return arrays | {"page_table": np.arange(batch)[:, None]}, {"kv_len": (keys,), **options}


def configured(job, **changes):
    return Job.of(job.problem, job.target, replace(job.config, **changes), job.layouts)


def as_if_large(job, variant=None):
    """The job with the Config that it would get if it filled the GPU."""
    target = replace(job.target, gpu=replace(job.target.gpu, sms=0))
    return Job.of(job.problem, job.target, job.problem.configure(job.layouts, target, variant), job.layouts)


def with_sms(job, sms):
    """The job for a GPU with this many SMs. With few, a persistent block takes several tiles."""
    return Job.of(job.problem, replace(job.target, gpu=replace(job.target.gpu, sms=sms)), job.config, job.layouts)


def run(op, arrays=None, outputs=None, variant=None, arch=None, **options):
    """The outputs, once they have passed the reference and the sanitizer."""
    job = job_for(op, arrays, outputs, variant, arch, **options)
    return check(job, {**(arrays or {}), **(outputs or {})}).operands.outputs


def normal(shape, dtype="f32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype_named(dtype).numpy)


def misaligned(values, skew, padding):
    """The same values, `skew` elements past a boundary, and with so many elements between rows."""
    *outer, length = values.shape
    memory = allocate(Layout.dense(dtype_of(values), (math.prod(outer) * (length + padding) + skew,)))
    array = memory[skew:].reshape(*outer, length + padding)[..., :length]
    array[...] = values
    return array


def scattered(rng, values):
    """The same values at random strides, some reversed, from an address that may be aligned for one element only."""
    layout = Layout.of(values)
    order = rng.permutation(values.ndim) if rng.random() < 0.4 else range(values.ndim)
    strides = [0] * values.ndim
    size = int(rng.choice([1, 1, 1, 2]))
    for axis in reversed(order):
        strides[axis] = size * int(rng.choice([1, 1, 1, 1, -1]))
        size = size * values.shape[axis] + int(rng.choice([0, 0, 0, 1, 8]))
    array = allocate(Layout(layout.dtype, values.shape, tuple(strides), int(rng.choice([16, 16, values.itemsize]))))
    array[...] = values
    return array


def check(job, given=None, seed=0, on=None):
    """Runs a planned job, asserts that it passes the reference and the sanitizer, and returns the whole run."""
    result = _run_and_count(job, on or backend(), given, seed)
    assert result.verdict.findings == [], (job.problem, job.layouts, job.config)
    assert result.verdict.coverage == "full"
    return result


def _run_and_count(job, on, given, seed):
    """Runs the job and journals where. One for another target moves to the simulator if the GPU refuses it."""
    where = journal.GPU if on.device else journal.SIMULATOR
    try:
        return run_job(job, on, given, seed)
    except UnsupportedError:
        if where != journal.GPU or job.target.sm == on.target.sm:
            raise
        where = journal.NOT_LOADED
        return run_job(job, Simulator(OWN_KERNELS), given, seed)
    finally:
        journal.cases[where, job.target.name] += 1


def sparse(values, axis, stride):
    """The same values with `stride` elements between neighbours along `axis`, in a file that is mostly holes."""
    moved = np.ascontiguousarray(np.moveaxis(values, axis, 0))
    with tempfile.TemporaryFile() as file:
        memory = np.memmap(file, moved.dtype, "w+", shape=(len(moved) - 1) * stride + moved[0].size)
    array = np.ndarray(moved.shape, moved.dtype, memory, 0, (stride * moved.itemsize, *moved.strides[1:]))
    array[...] = moved
    return np.moveaxis(array, 0, axis)
