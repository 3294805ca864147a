#!/usr/bin/env python3
"""Measures the simulator on three kernels of the corpus, scaled up, with the sanitizer on.

    python scripts/simulator-speed.py [--scale N]

Times are process time, the best of several runs, with parsing and linking included. `--scale` multiplies
the rows, and so the work. The exit status is 1 if a rate misses its target.
"""

import argparse
import functools
import itertools
import sys
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from gpukit.backends.simulator import Simulator  # noqa: E402
from gpukit.dtypes import F16, UNSIGNED  # noqa: E402
from gpukit.launchfile.reader import read_launch_file  # noqa: E402
from gpukit.plan import AddressOf, Buffer, Entry, Launch, Parameter, Plan  # noqa: E402
from gpukit.ptx.parser import parse_module  # noqa: E402
from gpukit.tensor_maps import TensorMap  # noqa: E402

RUNS = 3
RUN_NUMBERS = itertools.count()


class Workload(NamedTuple):
    launch: Launch
    buffers: dict[str, Buffer]
    work: Callable[[int], float]  # in the unit of its rate, from the thread instructions that it ran


def corpus_entry(case: str) -> Entry:
    ptx = (ROOT / "tests/corpus/cases" / case / "kernel.ptx").read_text()
    [function] = parse_module(ptx).entries.values()
    return Entry(function.name, ptx, tuple(Parameter(p.name, UNSIGNED[p.size]) for p in function.parameters))


def transpose(scale: int) -> Workload:
    rows = 1024 * scale
    cols = 512
    buffers = {"x": Buffer(np.ones((rows, cols), "f4")), "y": Buffer(np.ones((cols, rows), "f4"), defined=False)}
    arguments = *map(AddressOf, buffers), rows, cols
    launch = Launch(corpus_entry("core-transpose"), (cols // 32, rows // 32, 1), (32, 8, 1), arguments)
    return Workload(launch, buffers, lambda instructions: instructions / 1e6)


def matmul(scale: int) -> Workload:
    m = 1024 * scale
    n = k = 1024
    a, b = (np.random.default_rng(0).standard_normal(shape).astype("f2") for shape in ((m, k), (k, n)))
    buffers = {"a": Buffer(a), "b": Buffer(b), "c": Buffer(np.ones((m, n), "f4"), defined=False)}
    arguments = *map(AddressOf, buffers), m, n, k, 0, 0
    launch = Launch(corpus_entry("mma-f16-row-row"), (m // 64, n // 64, 1), (128, 1, 1), arguments, 16384)
    return Workload(launch, buffers, lambda instructions: 2 * m * n * k / 1e9)


def wgmma(scale: int) -> Workload:
    m = 1024 * scale
    n = k = 1024
    a, b = (np.random.default_rng(0).standard_normal(shape).astype("f2") for shape in ((m, k), (n, k)))
    buffers = {"a": Buffer(a), "b": Buffer(b), "c": Buffer(np.ones((m, n), "f2"), defined=False)}
    maps = (
        TensorMap(name, F16, buffer.array.shape, (buffer.array.shape[1], 1), (rows, 64), 128)
        for (name, buffer), rows in zip(buffers.items(), (128, 32, 64), strict=True)
    )
    [launch] = read_launch_file(ROOT / "tests/corpus/cases/cluster-matmul").plan.launches
    launch = replace(launch, grid=(128, 1, 1), arguments=(*maps, m // 128, n // 64, k // 64))
    return Workload(launch, buffers, lambda instructions: 2 * m * n * k / 1e9)


def timed(launch: Launch, buffers: dict[str, Buffer]) -> tuple[float, int]:
    """Returns the seconds and the thread instructions of one run."""
    entry = replace(launch.entry, path=f"run {next(RUN_NUMBERS)}")  # under a new path it is parsed and linked again
    launch = replace(launch, entry=entry)
    start = time.process_time()
    outcome = Simulator().run(Plan((launch,)), buffers)
    seconds = time.process_time() - start
    if outcome.findings:
        sys.exit(f"{launch.entry.name}: {outcome.findings[0].message}")
    return seconds, outcome.simulations[0].thread_instructions


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=int, default=1)
    scale = parser.parse_args().scale
    missed = False
    cases = (transpose, "M thread-instructions/s", 150), (matmul, "GFLOP/s", 2), (wgmma, "GFLOP/s", 1)
    for case, unit, target in cases:
        launch, buffers, work = case(scale)
        run = functools.partial(timed, launch, buffers)
        seconds, instructions = min(run() for _ in range(RUNS))
        tracemalloc.start()
        run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rate = work(instructions) / seconds
        held = sum(buffer.array.nbytes for buffer in buffers.values())
        missed |= rate < target
        print(
            f"{case.__name__:<10} {seconds:6.3f} s  {rate:6.1f} {unit} (target {target}), "
            f"peak {peak / 2**20:.0f} MB beside {held / 2**20:.0f} MB of buffers"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
