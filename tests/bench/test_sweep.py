"""Timed sweeps on the stand-in driver, with the GpuBench in the test's own process so that faults can be planted."""

import functools
import os
from concurrent.futures import Future
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from gpukit.backends.sampling import Effort
from gpukit.bench import peers
from gpukit.bench import sweep as bench
from gpukit.bench.configs import Case
from gpukit.bench.figures import figures_of
from gpukit.bench.gpu_bench import GpuBench
from gpukit.bench.peers.libraries import Peer
from gpukit.bench.sweep import TimedSweep
from gpukit.bench.worker import Worker
from gpukit.dtypes import F32
from gpukit.errors import UnsupportedError
from gpukit.ops import OPS
from gpukit.runtime.jobs import Job
from gpukit.runtime.tuning_store import Slot
from gpukit.sanitize.driver.copies import BYTES_PER_US
from gpukit.sanitize.driver.launches import LAUNCH_US
from gpukit.targets import TARGETS
from tests.backends.kernels import POKE, plan
from tests.bench.test_peers import NumpyAsCupy
from tests.cli.calling import made_up_estimate
from tests.standin.driver import the_driver

pytestmark = pytest.mark.standin
BRIEF = Effort(warm_up_seconds=0, shortest_seconds=0, settled_samples=5)


def case(op, name="case", **options):
    return Case(name, "", OPS[op], options, None)


def swept(*cases, gpu_bench=None, families=()):
    gpu_bench = gpu_bench or GpuBench(0, effort=BRIEF)
    worker = SimpleNamespace(call=lambda method, *arguments: method(gpu_bench, *arguments))
    sweep = TimedSweep("c.yaml", gpu_bench.gpu.target, 0, False, gpu_bench.gpu.device, worker, families)
    assert len(list(sweep.run(cases))) == len(cases)
    return sweep.report


def test_an_in_place_op_is_verified_around_its_timing_and_set_against_a_copy():
    report = swept(case("ger", m=16, n=64), case("ger", "again", m=16, n=64), case("ger", "huge", m=2**20, n=2**20))
    first, again, huge = report.results
    figures = figures_of(first, report)
    assert (first.verified, again.verified, figures.time_us) == (True, True, LAUNCH_US)
    assert report.ceilings["copy"].per_us == pytest.approx(2 * BYTES_PER_US)
    share = first.moved_bytes / LAUNCH_US / (2 * BYTES_PER_US)
    assert (figures.copy_ceiling_share, figures.ratios["copy"]) == pytest.approx((share, share))
    assert (report.gpu.peak_gb_per_s, report.gpu.peak_tflops, figures.flags) == (2.56, 4 * 2048 / 1e3, [])
    assert "has room for" in huge.skipped and not huge.failed
    assert the_driver().memory.regions == []


def test_a_kernel_that_stops_working_while_it_is_timed_gets_no_time():
    gpu_bench = GpuBench(0, effort=BRIEF)
    standin = the_driver()
    time = gpu_bench.gpu.time

    def time_and_break(*arguments):
        timing = time(*arguments)
        standin.cuLaunchKernel = lambda *arguments: None  # the right answer is still in the output
        return timing

    gpu_bench.gpu.time = time_and_break
    (result,) = swept(case("transpose", rows=8, cols=8), gpu_bench=gpu_bench).results
    assert (result.verified, result.timing, result.peers) == (False, None, [])
    assert result.findings[0]["message"].startswith("after timing, 64 of 64 elements are wrong")


class Faulty(OPS["transpose"]):
    def plan(self, layouts, target, config):
        return plan(POKE, "y", 2**20)


def test_the_sweep_goes_on_after_a_kernel_has_faulted():
    device = bench.chosen_gpu("auto")
    cases = [Case("bad", "", Faulty, {}, None), case("ger", m=8, n=8)]
    with Worker(functools.partial(GpuBench, 0, effort=BRIEF), timeout=60) as worker:
        bad, good = TimedSweep("c.yaml", TARGETS["sm_80"], 0, False, device, worker, ()).run(cases)
    assert bad.failed and bad.error.startswith("kernel poke: a kernel read or wrote outside its memory")
    assert good.verified and good.timing.median_us == LAUNCH_US
    assert the_driver().retained == 0


def test_a_peer_is_timed_and_marked_or_its_refusal_is_kept():
    library = NumpyAsCupy()
    library.version = lambda: "1.0"

    def peer(name, microseconds, error=0):
        def work(x):
            the_driver().clock_us += microseconds
            return {"y": x.T + F32.numpy.type(error)}

        return Peer(name, library, lambda _, problem, tensors: lambda: work(tensors["x"]), "cupy")

    refusing = Peer("refusing", library, lambda *_: {}["kernel"], "cupy")
    unwanted = replace(peer("unwanted", 1), family="torch")
    peers._PEERS["transpose"] = (peer("right", 30), refusing, peer("wrong", 20, error=1), unwanted)
    report = swept(case("transpose", rows=8, cols=8), families=["cupy"])
    (result,) = report.results
    figures = figures_of(report.results[0], report)
    checked = [(each.name, each.verified) for each in result.peers]
    assert checked == [("copy", None), ("right", True), ("refusing", None), ("wrong", False)]
    assert result.peers[2].note == "KeyError: 'kernel'"
    assert (figures.ratios["right"], figures.best_peer, figures.ratio_to_best) == (3, "wrong", 2)
    assert not result.failed and report.versions["cupy"] == "1.0"


def test_a_peer_that_declines_is_told_from_one_that_fails():
    library = NumpyAsCupy()
    library.version = lambda: "1.0"

    def raising(error):
        def prepare(*_):
            raise error

        return Peer(str(error), library, prepare, "cupy")

    peers._PEERS["transpose"] = (raising(UnsupportedError("declines")), raising(RuntimeError("fails")))
    (result,) = swept(case("transpose", rows=8, cols=8), families=["cupy"]).results
    assert {peer.name: peer.declined for peer in result.peers} == {"copy": False, "declines": True, "fails": False}


def test_our_own_matmul_gives_the_ceiling_once():
    asked = []

    def create(options, arrays):
        asked.append(options)
        return OPS["transpose"](rows=4, cols=4)

    bench.OPS = {"matmul": SimpleNamespace(create=create)}
    report = swept(*(case("attention", name, heads=1, seq=16, head_dim=8) for name in "ab"))
    assert [(each["m"], each["n"], each["k"], each["dtype"].name) for each in asked] == [(256, 256, 256, "f16")]
    share = figures_of(report.results[0], report).matmul_ceiling_share
    assert share == pytest.approx(report.results[0].flops / (2 * 256**3))


def test_timing_waits_only_briefly_for_an_estimate_and_never_fails_for_one():
    ready, late = Future(), Future()
    ready.set_result(made_up_estimate(7))
    futures = iter([ready, late])
    gpu_bench = GpuBench(0, effort=BRIEF)
    worker = SimpleNamespace(call=lambda method, *arguments: method(gpu_bench, *arguments))
    estimator = SimpleNamespace(submit=lambda job: next(futures))
    sweep = TimedSweep("c.yaml", gpu_bench.gpu.target, 0, False, gpu_bench.gpu.device, worker, (), estimator)
    sweep.patience = 0.01
    list(sweep.run([case("ger", name, m=8, n=8) for name in "ab"]))
    sweep.finish()
    first, second = sweep.report.results
    assert (first.estimate_us, figures_of(first, sweep.report).time_us) == (7, LAUNCH_US)
    assert second.verified and second.timing and "not ready" in second.model.no_estimate


def test_a_tuned_config_is_the_one_that_is_timed(tmp_path):
    os.environ["GPUKIT_CACHE_DIR"] = str(tmp_path)
    gpu_bench = GpuBench(0, effort=BRIEF)
    small = case("softmax", rows=4, cols=32)
    naive = Job.of(small.problem(), gpu_bench.gpu.target, "naive")
    Slot.of(naive.problem, naive.target, None, naive.layouts, gpu_bench.gpu.device.name).write(asdict(naive.config))
    (result,) = swept(small, gpu_bench=gpu_bench).results
    assert (result.variant, result.tuned, result.verified) == ("naive", True, True)
