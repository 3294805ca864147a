"""What a whole CUDA program asks of the simulator, on nvcc's PTX: lasting variables, kinds of launch, and printf."""

import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from gpukit.errors import InputError
from gpukit.plan import Entry
from gpukit.sim.engine.regions import Region
from gpukit.sim.engine.threads import Geometry
from gpukit.sim.launch import GlobalMemory, Options, simulate
from gpukit.sim.sanitizer.shadow import Shadow
from tests.sim.kit import ORDERS, dim3

USED = ("weights", "total", "scale", "scale_pointer")


class Device:
    def __init__(self, ptx):
        self.memory = GlobalMemory()
        self.module = self.memory.load(ptx)
        self.buffers = 0

    def allocate(self, array):
        self.buffers += 1
        region = Region(f"buffer{self.buffers}", "global", self.buffers << 40, array.nbytes, array.view("u1"))
        self.memory.add(region)
        return region

    def launch(self, name, grid, block, *arguments, module=None, options=None, **attributes):
        module = module or self.module
        regions = [self.allocate(each) if isinstance(each, np.ndarray) else each for each in arguments]
        packed = [np.int32(each).tobytes() if type(each) is int else np.int64(each.base).tobytes() for each in regions]
        geometry = Geometry(dim3(grid), dim3(block), **attributes)
        return simulate(Entry(name, module.ptx, ()), geometry, packed, self.memory, options or Options(), module=module)


@pytest.fixture(scope="module")
def ptx(nvcc, tmp_path_factory):
    output = tmp_path_factory.mktemp("nvcc") / "out.ptx"
    subprocess.run([nvcc, "-ptx", "-arch=sm_90", Path(__file__).parent / "cuda/programs.cu", "-o", output], check=True)
    return output.read_text()


@pytest.fixture
def device(ptx):
    return Device(ptx)


def values(module, name):
    return module.variables[name].data.view("i4")


def test_variables_last_and_each_load_has_its_own(device, ptx):
    first, second = device.module, device.memory.load(ptx)
    assert values(first, "total") == 100
    values(second, "weights")[:] = 100
    values(second, "scale")[:] = 10
    for module in (first, second, first):
        assert device.launch("add_weights", 1, 4, module=module).findings == []
    assert (values(first, "total"), values(second, "total")) == (120, 4100)


def test_another_module_reaches_a_variable_by_its_address_until_it_is_unloaded(device, ptx):
    other = device.memory.load(ptx)
    assert device.launch("increment", 1, 4, other.variables["weights"]).findings == []
    device.launch("add_weights", 1, 4, module=other)
    assert values(other, "total") == 114
    [overrun] = device.launch("increment", 1, 2, other.variables["total"]).findings
    assert (overrun.kind, overrun.buffer) == ("out-of-bounds", "total")
    device.memory.unload(other)
    assert not device.launch("increment", 1, 1, other.variables["total"]).finished


def test_a_launch_tells_what_it_touched(device):
    assert set(device.launch("add_weights", 1, 4).touched) == set(map(device.module.variables.get, USED))


def test_a_launch_shadows_only_what_it_touches(device):
    regions = [device.allocate(np.zeros(4, "i4")) for _ in range(1000)]
    with mock.patch.object(Shadow, "__init__", autospec=True, side_effect=Shadow.__init__) as made:
        device.launch("increment", 1, 4, regions[500])
    assert [call.args[1] for call in made.call_args_list] == [regions[500]]


@pytest.mark.parametrize("order", ORDERS)
def test_a_grid_barrier_orders_blocks_that_would_be_of_different_batches(device, order):
    x = np.arange(5 * 64, dtype="i4")
    options = Options(batch_threads=64, order=order)
    assert device.launch("rotate_grid", 5, 64, x, 3, 1, cooperative=True, options=options).findings == []
    assert np.array_equal(x, np.roll(np.arange(5 * 64), -3 * 64))
    racy = device.launch("rotate_grid", 5, 64, x, 3, 0, cooperative=True, options=options)
    assert {finding.kind for finding in racy.findings} == {"race"}


def test_a_grid_barrier_needs_a_cooperative_launch_that_fits(device):
    x = np.zeros(64, "i4")
    [finding] = device.launch("rotate_grid", 2, 32, x, 1, 1).findings
    assert finding.kind == "trap" and "needs a cooperative launch" in finding.message
    with pytest.raises(InputError, match="more than any GPU holds"):
        device.launch("rotate_grid", 1024, 1024, x, 1, 1, cooperative=True)


@pytest.mark.parametrize(
    ("grid", "cluster", "expected"),
    [
        (4, 1, [0, 1, 2, 3]),
        (4, 2, [1, 0, 3, 2]),
        ((4, 2), (2, 2), [1, 4, 3, 6, 5, 0, 7, 2]),
        (16, 16, [*range(1, 16), 0]),
    ],
)
def test_a_cluster_given_at_launch(device, grid, cluster, expected):
    x = np.zeros(len(expected), "i4")
    given = {"cluster": dim3(cluster), "explicit_cluster": True, "options": Options(max_cluster=16)}
    assert device.launch("rotate_cluster", grid, 1, x, **given).findings == []
    assert x.tolist() == expected


@pytest.mark.parametrize(
    ("directive", "size", "cause"),
    [
        ("", 3, "no multiple"),
        ("", 16, "1 to 8"),
        (".maxclusterrank 2", 4, "1 to 2"),
        (".reqnctapercluster 2", 4, r"needs clusters of \[2, 1, 1\]"),
        (".explicitcluster", 1, None),
        (".explicitcluster .reqnctapercluster 2", 2, None),
    ],
)
def test_a_cluster_must_suit_the_kernel(directive, size, cause):
    device = Device(f".version 8.0\n.target sm_90\n.address_size 64\n.entry idle() {directive} {{ ret; }}")
    given = {"cluster": (size, 1, 1), "explicit_cluster": True}
    if cause is None:
        assert device.launch("idle", 16, 1, **given).finished
    else:
        with pytest.raises(InputError, match=cause):
            device.launch("idle", 16, 1, **given)


def test_printf_gives_its_text_in_the_order_of_the_threads(device):
    counts = np.zeros(4, "i4")
    run = device.launch("report", 2, 2, np.frombuffer(b"first\0", "u1"), counts, options=Options(batch_threads=32))
    assert run.printed == b"[  0] first\n-1: b 0.25 1099511627776%\n[ -2] c\n-3: d 0.75 1099511627776%\n"
    assert (run.findings, counts.tolist()) == ([], [2, 4, 2, 4])


def test_a_string_with_no_end_is_out_of_bounds(device):
    [finding] = device.launch("report", 1, 1, np.frombuffer(b"first", "u1"), np.zeros(1, "i4")).findings
    assert (finding.kind, finding.buffer, finding.offset) == ("out-of-bounds", "buffer1", 5)


def test_text_printed_before_a_fault_is_kept(device):
    run = device.launch("report", 1, 2, np.frombuffer(b"\0", "u1"), np.zeros(1, "i4"))
    assert not run.finished and run.printed.startswith(b"[  0] \n-1: b")
