"""What nvcc emits for ordinary kernels, unedited, gives NumPy's answers and no findings."""

import math
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gpukit.backends.simulator import Simulator
from gpukit.dtypes import UNSIGNED
from gpukit.plan import AddressOf, Buffer, Entry, Launch, Parameter, Plan
from gpukit.ptx.parser import parse_module
from gpukit.sim.launch import Options
from tests.sim.kit import ORDERS, dim3, line_of, output

SOURCE = Path(__file__).parent / "cuda" / "ordinary.cu"
BUILDS = {"plain": ["-arch=sm_80"], "lineinfo": ["-arch=sm_100", "-lineinfo"], "debug": ["-arch=sm_80", "-G"]}


class Module:
    def __init__(self, ptx, build):
        self.ptx, self.build, self.buffers = ptx, build, {}

    def launch(self, name, grid, block, *arguments, shared=0):
        declared = parse_module(self.ptx).entries[name].parameters
        parameters = [Parameter(p.name, UNSIGNED[p.element_bytes], count=p.count) for p in declared]
        return Launch(
            Entry(name, self.ptx, tuple(parameters)), dim3(grid), dim3(block), tuple(map(self.bind, arguments)), shared
        )

    def bind(self, argument):
        if isinstance(argument, int | bytes):
            return argument
        name = f"buffer{len(self.buffers)}"
        self.buffers[name] = argument if isinstance(argument, Buffer) else Buffer(argument)
        return AddressOf(name)

    def findings(self, *launches, **options):
        return Simulator(Options(**options)).run(Plan(launches), self.buffers).findings

    def run(self, *arguments, shared=0, **options):
        assert self.findings(self.launch(*arguments, shared=shared), **options) == []


def compile_ptx(nvcc, source, build, directory):
    subprocess.run([nvcc, "-ptx", *BUILDS[build], source, "-o", directory / "out.ptx"], check=True)
    return (directory / "out.ptx").read_text(), build


@pytest.fixture(scope="module", params=BUILDS)
def compiled(request, nvcc, tmp_path_factory):
    return compile_ptx(nvcc, SOURCE, request.param, tmp_path_factory.mktemp("nvcc"))


@pytest.fixture(scope="module", params=["plain", "debug"])
def libraries(request, nvcc, tmp_path_factory):
    return compile_ptx(nvcc, SOURCE.with_name("libraries.cu"), request.param, tmp_path_factory.mktemp("nvcc"))


@pytest.fixture
def module(compiled):
    return Module(*compiled)


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def test_stencil_with_constant_weights(module, rng):
    x, y = rng.integers(-9, 9, (19, 37)).astype("f4"), output((19, 37), "f4")
    module.run("stencil", (3, 3), (16, 8), x, y, 19, 37)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (3, 3))
    assert np.array_equal(y.array, (windows * [[1, 2, 1], [2, -12, 2], [1, 2, 1]]).sum(axis=(2, 3)))


def test_sort_network_in_dynamic_shared_memory(module, rng):
    keys = rng.integers(-99, 99, (3, 128), "i4")
    expected = np.sort(keys)
    module.run("bitonic_sort", 3, 128, keys, shared=512)
    assert np.array_equal(keys, expected)


@pytest.mark.parametrize("order", ORDERS)
def test_scan_that_waits_for_other_blocks(module, rng, order):
    x, y = rng.integers(-99, 99, 5 * 128, "i4"), output(5 * 128, "i4")
    module.run("chained_scan", 5, 128, x, y, output(5), np.zeros(5, "i4"), order=order, batch_threads=384)
    assert np.array_equal(y.array, x.cumsum())


def test_sparse_product(module, rng):
    dense = rng.integers(-9, 9, (21, 50)) * (rng.random((21, 50)) < np.linspace(0, 1, 21)[:, None])
    x, y, (rows, columns) = rng.integers(-9, 9, 50).astype("f8"), output(21, "f8"), np.nonzero(dense)
    starts, values = np.searchsorted(rows, np.arange(22)).astype("i4"), dense[rows, columns].astype("f8")
    module.run("sparse_product", 3, 64, starts, columns.astype("i2"), values, x, y, 21)
    assert np.array_equal(y.array, dense @ x)


def math_inputs(rng, dtype):
    """The large ones take the slow path of the trigonometric functions, through a table and a local array."""
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 2.5, -0.5, 1e6, -3e9, 1e22, 80]
    return np.concatenate([special, 4 * rng.standard_normal(64 - len(special))]).astype(dtype)


def assert_within_ulps(got, exact, ulps):
    """`ulps` is the error that CUDA allows each function, plus one for the reference's own rounding."""
    rounded = np.stack(exact, axis=1).astype(got.dtype)
    close = np.abs(got - rounded) <= np.spacing(np.abs(rounded)) * ulps
    assert np.argwhere(~(close | (got == rounded) | np.isnan(got) & np.isnan(rounded))).tolist() == []


@np.errstate(all="ignore")
def test_single_precision_library(module, rng):
    x, y = math_inputs(rng, "f4"), output((64, 10), "f4")
    module.run("single_math", 2, 32, x, y)
    v = x.astype("f8")
    exact = [np.exp(v), np.sin(v), np.abs(v) ** float(np.float32(1.7)), np.log(np.abs(v)), np.tanh(v)]
    exact += [np.arctan2(v, 0.5), np.vectorize(math.erf)(v), np.fmod(v, float(np.float32(0.7))), np.cbrt(v)]
    assert_within_ulps(y.array, [*exact, np.trunc(v + np.copysign(0.5, v))], [3, 3, 5, 2, 3, 4, 3, 0, 2, 0])


@np.errstate(all="ignore")
def test_double_precision_library(module, rng):
    v, y = math_inputs(rng, "f8"), output((64, 6), "f8")
    module.run("double_math", 2, 32, v, y)
    exact = [np.exp(v), np.cos(v), np.abs(v) ** 1.7, np.log1p(np.abs(v)), np.arctan(v), 1 / np.sqrt(np.abs(v))]
    assert_within_ulps(y.array, exact, [2, 3, 3, 2, 3, 2])


def test_calls_that_pass_and_return_structures(module, rng):
    x, y = rng.integers(-4, 5, 64).astype("f4"), output(64, "f8")
    module.run("calls", 2, 32, x, y, struct.pack("ffbd", 10, 20, 1, 0.5))
    odd, again = np.arange(64) % 2, np.arange(64) % 3 == 0
    start, times = 10 + 10 * odd, (x >= 0).astype(int) + again
    end = start + (2 * odd - 1) * (np.maximum(x, 0) + again)
    assert np.array_equal(y.array, end * 0.5 * 2**times + 1 - 3 * times + 100 * (1 + again) + start)


def test_local_array(module, rng):
    x, y = rng.integers(0, 256, 64 + 8, "u1"), output(64, "u1")
    module.run("local_median", 2, 32, x, y, 9)
    assert np.array_equal(y.array, np.median(np.lib.stride_tricks.sliding_window_view(x, 9), axis=1))


def test_one_load_reaches_every_state_space(module, rng):
    x, y, t = rng.integers(0, 99, 65, "i4"), output(64, "i4"), np.arange(64)
    module.run("generic_pointers", 1, 64, x, y)
    pairs = x[:-1] + x[1:]
    expected = np.choose(t % 5, [pairs, 10000 - pairs, t + 1000, 35, np.where(t % 2, 13, 1)])
    assert np.array_equal(y.array, expected + np.frombuffer(b"hello", "u1")[t % 5])


def test_module_array_lasts_from_one_entry_to_the_next(module, rng):
    x, y = rng.integers(0, 99, 128, "i4"), output(8)
    count = module.launch("count_remainders", 2, 64, x)
    assert module.findings(count, count, module.launch("read_tally", 1, 8, y)) == []
    assert np.array_equal(y.array, 2 * np.bincount(x % 8))


@pytest.mark.parametrize("batch_threads", [64, 192, 16384])
def test_last_block_finishes_a_reduction(module, rng, batch_threads):
    x, total = rng.integers(-(2**50), 2**50, 7 * 64), np.zeros(1, "i8")
    module.run("last_block_sums", 7, 64, x, output(7, "i8"), total, batch_threads=batch_threads)
    assert total[0] == x.sum()


def test_hash_table_by_compare_and_swap(module, rng):
    keys, table = rng.integers(0, 90, 128, "i4"), np.full(97, -1, "i4")
    module.run("hash_insert", 2, 64, keys, table, 97)
    assert sorted(table[table >= 0]) == sorted(set(keys))


def test_divergent_switch(module, rng):
    steps = [
        lambda v: v + 77,
        lambda v: v * 2891336453,
        lambda v: v ^ v >> 7,
        lambda v: int(f"{v:032b}"[::-1], 2),
        lambda v: v << 5 | v >> 27,
        lambda v: v // 3,
        lambda v: int.from_bytes(v.to_bytes(4, "big"), "little"),
        lambda v: ~v,
    ]
    program, y, expected = rng.permutation(11).astype("u1") % 8, output(64), list(range(64))
    module.run("interpreter", 1, 64, program, 11, y)
    for thread in range(64):
        for code in np.roll(program, -thread):
            expected[thread] = steps[code](expected[thread]) % 2**32
    assert y.array.tolist() == expected


def source_line(module, mark):
    return None if module.build == "plain" else f"{SOURCE}:{line_of(SOURCE.read_text(), mark)}"


def test_a_failed_assertion_is_a_trap(module):
    x, y = np.arange(64, dtype="i4"), output(64, "i4")
    module.run("checked_copy", 2, 32, x, y)
    assert np.array_equal(y.array, x)
    x[37] = -1
    [finding] = module.findings(module.launch("checked_copy", 2, 32, x, y))
    [site] = finding.sites
    assert (finding.kind, site.block, site.thread) == ("trap", (1, 0, 0), (5, 0, 0))
    assert finding.message.endswith("assertion: value >= 0")
    assert site.source == source_line(module, "asserts")


def test_a_race_names_its_cuda_lines(module):
    [finding] = module.findings(module.launch("racy_reverse", 1, 64, np.arange(64, dtype="i4")))
    assert finding.kind == "race"
    assert "staged" in finding.buffer
    assert [site.source for site in finding.sites] == [source_line(module, "writes"), source_line(module, "reads")]


LIBRARY_KERNELS = {
    "sum_by_two_warps": lambda x: x.reshape(2, 64).sum(axis=1).repeat(64),
    "scan_odd_values": lambda x: (x * (x % 2)).reshape(4, 32).cumsum(axis=1).ravel() * (x % 2),
    "reverse_through_barrier": lambda x: x[::-1],
    "virtual_areas": lambda x: x * x // (1 + np.arange(128) % 2),
}


@pytest.mark.parametrize("name", LIBRARY_KERNELS)
def test_cuda_libraries(libraries, rng, name):
    x, y = rng.integers(0, 99, 128, "i4"), output(128, "i4")
    Module(*libraries).run(name, 1, 128, x, y)
    assert np.array_equal(y.array, LIBRARY_KERNELS[name](x))
