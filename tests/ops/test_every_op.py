"""What holds for every op, over the tables in `cases`."""

import re
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
import pytest

from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.errors import InputError, UnsupportedError
from gpukit.layouts import Layout
from gpukit.ops import OPS
from gpukit.plan import Buffer
from gpukit.runtime.jobs import Job
from gpukit.runtime.operands import expected_layouts
from gpukit.verify.made_up import Operands
from gpukit.verify.verifier import Verifier
from tests.ops import cases
from tests.ops.cases import KERNELS, LACKS, RANDOM, SMALL, family, pick
from tests.ops.running import check, scattered, sparse

VARIANTS = [pytest.param(case, v, id=f"{case.op}-{v}") for case in SMALL for v in case.variants]


@pytest.mark.parametrize("table", ["SMALL", "ALIGNED", "ODD"])
def test_the_tables_have_every_op(table):
    assert {case.op for case in getattr(cases, table)} == set(OPS) == set(RANDOM)


def test_the_tables_have_every_variant():
    listed = {(family(case.op), case.job().config.variant) for case in KERNELS}
    assert listed == {(family(op), variant) for op in OPS for variant in OPS[op].variants}


@pytest.mark.parametrize(("case", "variant"), VARIANTS)
def test_every_variant_in_every_dtype(case, variant):
    for dtype in case.dtypes:
        try:
            job = case.job(dtype=dtype, variant=variant)
        except UnsupportedError as refusal:
            assert re.match(LACKS, str(refusal)) and case.job(dtype=dtype).config.variant != variant
        else:
            assert job.config.variant == variant
            check(job)


@pytest.mark.parametrize("order", ["first-warp", "last-warp"])
@pytest.mark.parametrize("case", KERNELS, ids=str)
def test_warps_may_run_in_any_order(case, order):
    check(case.job(), on=Simulator(replace(OWN_KERNELS, order=order)))


@pytest.mark.parametrize("case", KERNELS, ids=str)
def test_the_default_and_every_tuning_candidate(case):
    default = case.job()
    check(default)
    if "variant" in case.options or not case.notes.get("tuned", True):
        return
    jobs = []
    for config in dict.fromkeys(default.problem.candidates(default.layouts, default.target)):
        with suppress(UnsupportedError):
            jobs.append(Job.of(default.problem, default.target, config))
    assert any(job.config != default.config for job in jobs)
    for job in jobs:
        check(job)


@pytest.mark.parametrize("case", [case for case in KERNELS if hasattr(case.job().config, "index_bits")], ids=str)
def test_indices_of_64_bits(case):
    default = case.job()
    is_refused = default.config.variant in ("wgmma", "halo") or getattr(default.config, "split_mode", "all") != "all"
    with pytest.raises(UnsupportedError, match="32-bit") if is_refused else nullcontext():
        check(Job.of(default.problem, default.target, replace(default.config, index_bits=64)))


def rearranged(rng, buffer):
    """The operand at other strides. An input may also repeat its first slice along some axis."""
    array = scattered(rng, buffer.array) if rng.random() < 0.7 else buffer.array
    if not buffer.writable and array.ndim and rng.random() < 0.15:
        return np.broadcast_to(array[(slice(None),) * rng.integers(array.ndim) + (slice(1),)], array.shape)
    return array


@pytest.mark.parametrize(("op", "seed"), [(op, seed) for op, (_, count) in RANDOM.items() for seed in range(count)])
def test_any_shape_at_any_strides(op, seed):
    rng = np.random.default_rng(seed)
    job = cases.case(op, **RANDOM[op][0](rng)).job()
    buffers = Operands.of(job.problem, {}, seed).buffers
    given = {name: rearranged(rng, buffer) for name, buffer in buffers.items()} if seed % 3 else {}
    layouts = expected_layouts(job.problem, given)
    job = Job.of(job.problem, job.target, None, layouts)
    with suppress(UnsupportedError):  # a variant may not suit these operands, but the default must
        job = Job.of(job.problem, job.target, pick(rng, None, pick(rng, *OPS[op].variants)), layouts)
    check(job, given, seed)


def with_ones(rng, options):
    """About a third of the sizes set to 1, which drops their axes from a kernel."""

    def size(extent):
        return 1 if rng.random() < 0.35 else extent

    changes = {
        **dict.fromkeys(("rows", "cols", "m", "n", "k", "seq"), size),
        **dict.fromkeys(("shape", "filter"), lambda extents: tuple(map(size, extents))),
        "sizes": lambda text: re.sub(r"\d+", lambda found: str(size(found[0])), text),
    }
    return {name: changes[name](value) if name in changes else value for name, value in options.items()}


def drawn_for(rng, op, variant):
    """A job at random that the variant takes, which adds to c wherever the op can."""
    fixed = {"matmul": {"beta": 2}, "contract": {"accumulate": True}}.get(op, {})
    if (op, variant) == ("conv2d", "wgmma"):  # which takes no gathered index
        fixed = {"stride": (1,), "padding": (0,), "filter": (1, 1, 16)}
    for _ in range(5000):
        with suppress(InputError, UnsupportedError):
            return cases.case(op, **with_ones(rng, RANDOM[op][0](rng)) | fixed, variant=variant).job()
    pytest.fail("no draw suits this variant")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("op", "variant"), [(op, variant) for op in OPS for variant in OPS[op].variants])
def test_every_variant_with_extents_of_1_and_in_place(op, variant, seed):
    job = drawn_for(np.random.default_rng([seed, len(variant)]), op, variant)
    given = {name: buffer.array for name, buffer in Operands.of(job.problem, {}, seed).buffers.items()}
    check(job, given | ({"y": given["c"]} if "c" in given else {}), seed)


@pytest.mark.parametrize(("case", "variant"), VARIANTS)
def test_offsets_past_32_bits_along_every_axis(case, variant):
    """On the simulator, which touches no more of the host's memory than the kernel does."""
    job = case.job(variant=variant)
    for axis in range(-max(layout.rank for layout in job.layouts.values()), 0):
        dense = Operands.of(job.problem, {})
        verifier, spread = Verifier(job.problem, dense), {}
        for name, buffer in dense.buffers.items():
            array = buffer.array
            if array.ndim >= -axis and array.shape[axis] > 1:
                array = sparse(array, axis, (2**32 // (array.shape[axis] - 1) + 16) // 16 * 16)
            spread[name] = Buffer(array, buffer.writable)
        layouts = {name: Layout.of(buffer.array) for name, buffer in spread.items()}
        try:
            plan = Job.of(job.problem, job.target, variant, layouts).plan
        except UnsupportedError:
            plan = Job.of(job.problem, job.target, None, layouts).plan
        assert Simulator(replace(OWN_KERNELS, sanitize=False)).run(plan, spread).findings == []
        for name, output in dense.outputs.items():
            output[...] = spread[name].array
        assert verifier.verdict().findings == []


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_an_output_that_does_not_fit_or_overlaps_is_refused(case):
    problem = case.job().problem
    operands = Operands.of(problem, {})
    (name, output), source = next(iter(operands.outputs.items())), next(iter(operands.buffers))
    like = operands.buffers[source].array
    memory = np.zeros(max(output.nbytes, like.nbytes), np.uint8)
    refused = {
        "has shape": {name: output[1:]},
        "is i16": {name: np.zeros(output.shape, np.int16)},
        "read-only": {name: np.broadcast_to(output, output.shape)},
        "must not overlap one another": {name: np.lib.stride_tricks.as_strided(output, strides=[0] * output.ndim)},
        f"overlaps {source}": {n: np.ndarray(a.shape, a.dtype, memory) for n, a in ((name, output), (source, like))},
    }
    for message, given in refused.items():
        with pytest.raises(InputError, match=message):
            Operands.of(problem, given)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_python_gets_the_checks_that_flags_do(op):
    for name, option in op.options().items():
        if (bad := {"N": 0, "N,N,...": (-1,), "X": float("nan")}.get(option.kind.metavar)) is not None:
            with pytest.raises(InputError, match=f"{name} must be"):
                op.create({name: bad}, {})
    with pytest.raises(InputError, match="unknown"):
        op.create({"colour": 1}, {})
