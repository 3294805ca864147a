"""Mistakes in CUDA source, whose PTX is the compiler's own choice."""

import numpy as np
import pytest

from tests.sim.kit import output
from tests.sim.test_nvcc import SOURCE, Module, compile_ptx

MISTAKES = {
    "sum_is_unset_in_the_tail": ("uninitialized", "error", "a register that nothing has written"),
    "local_array_half_filled": ("uninitialized", "error", "local memory that nothing has written"),
    "field_left_out_of_a_padded_struct": ("uninitialized", "error", "shared memory that nothing has written"),
    "spare_load_is_kept": ("uninitialized", "error", "is stored to global memory"),
    "shuffle_from_lanes_that_left": ("uninitialized", "error", "a lane that has exited"),
    "scan_through_volatile_memory": ("race", "warning", "volatile does not take the place of __syncwarp"),
    "tile_read_straight_after_its_store": ("race", "error", "two lanes of one warp"),
}


@pytest.fixture(scope="module")
def compiled(nvcc, tmp_path_factory):
    return compile_ptx(nvcc, SOURCE.with_name("mistakes.cu"), "plain", tmp_path_factory.mktemp("nvcc"))


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_found_and_its_mended_twin_is_clean(compiled, name):
    def findings(twin):
        module = Module(*compiled)
        buffers = np.arange(64, dtype="f4"), output(512, "f4"), np.zeros(1, "u4")
        return module.findings(module.launch(f"{name}_{twin}", 1, 64, *buffers))

    kind, severity, words = MISTAKES[name]
    assert findings("right") == []
    found = findings("wrong")
    assert {(finding.kind, finding.severity) for finding in found} == {(kind, severity)}
    assert all(words in finding.message for finding in found)
