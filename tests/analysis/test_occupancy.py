import itertools
import subprocess
from pathlib import Path

import pytest

from gpukit.analysis.occupancy import Occupancy, occupancy
from gpukit.sanitize.native.build import toolkit_headers
from gpukit.targets import TARGETS


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "wanted"),
    [
        (256, 32, 0, Occupancy(8, 64, 1.0, "threads")),
        (32, 32, 0, Occupancy(32, 32, 0.5, "blocks")),
        (256, 33, 0, Occupancy(6, 48, 0.75, "registers")),
        (128, 32, 40 * 1024, Occupancy(4, 16, 0.25, "shared memory")),
        (128, 32, 40 * 1024 + 1, Occupancy(3, 12, 0.1875, "shared memory")),
        (1024, None, 0, Occupancy(2, 64, 1.0, "threads")),
    ],
)
def test_each_limit_on_sm_80(threads, registers, shared, wanted):
    assert occupancy(TARGETS["sm_80"], threads, registers, shared) == wanted


def test_it_agrees_with_the_toolkits_calculator(nvcc, tmp_path):
    source, program = Path(__file__).with_name("occupancy.cpp"), tmp_path / "occupancy"
    subprocess.run(["c++", f"-I{toolkit_headers(nvcc)}", source, "-o", program], check=True)
    threads, registers = (1, 32, 33, 96, 128, 160, 256, 384, 640, 1024), (8, 32, 33, 40, 64, 65, 72, 128, 168, 169, 255)
    shared = (0, 1, 2049, 4224, 6000, 16640, 21800, 32768, 49152, 65536, 65537, 101376, 166912, 232448, 232449)
    cases = list(itertools.product(TARGETS.values(), threads, registers, shared))
    rows = [(t.sm, t.sm_threads, t.sm_shared_bytes, t.block_shared_bytes, *kernel) for t, *kernel in cases]
    answers = subprocess.check_output([program], input="\n".join(" ".join(map(str, row)) for row in rows), text=True)
    pairs = zip(rows, cases, map(int, answers.split()), strict=True)
    assert [(row, blocks) for row, case, blocks in pairs if occupancy(*case).blocks != blocks] == []
