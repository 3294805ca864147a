import fcntl
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpukit.cli.bench import bench
from gpukit.cli.tune import tune
from gpukit.harness import job_bundles
from gpukit.harness.configs import read_config, select_cases
from gpukit.ops import OPS
from tests.cli.calling import fine

ROOT = Path(__file__).parents[2]
script = SimpleNamespace(**runpy.run_path(ROOT / "scripts" / "gpu-check"))
Step, RESULTS = script.Step, script.RESULTS
PASSES, FAILS = ["true"], ["sh", "-c", "echo broken; exit 3"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RESULTS.mkdir()


def summary():
    return (RESULTS / "summary.txt").read_text()


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [(PASSES, 0, "2 ok"), (FAILS, 1, "first failed: status 3"), (["absent-tool"], 2, "absent-tool is not on PATH")],
)
def test_the_status_and_the_summary(capsys, command, status, words):
    steps = [Step("one", 60, {"first": command, "second": PASSES}), Step("two", 60, {"last": PASSES})]
    assert script.run_steps(steps, "title") == status
    assert capsys.readouterr().out == summary() and words in summary() and summary().endswith("1 ok\n")
    assert command != FAILS or "broken" in (RESULTS / "one-first.log").read_text()


@pytest.mark.timeout(30)
def test_a_hang_is_ended_with_its_children_and_loses_nothing_else():
    # The shell's child ignores the interrupt, and holds the lock for as long as it lives.
    with open("lock", "w") as lock:
        hangs = ["sh", "-c", "flock lock sleep 600 & wait"]
        step = Step("one", 60, {"hangs": hangs, **{str(number): PASSES for number in range(119)}}, each=0.5)
        assert script.run_steps([step], "title") == 1
        assert "1 timed out, 119 ok" in summary()
        fcntl.flock(lock, fcntl.LOCK_EX)


def test_a_step_whose_package_is_missing_is_skipped():
    assert script.run_steps([Step("one", 60, {"first": FAILS}, package="absent_package")], "title") == 2
    assert "absent_package is not installed" in summary()


def test_a_step_that_runs_out_of_time_leaves_the_next_its_own():
    steps = [Step("one", 0.2, {"hangs": ["sleep", "600"], "late": PASSES}), Step("two", 60, {"last": PASSES})]
    assert script.run_steps(steps, "title") == 1
    assert "late timed out: its step had no time left" in summary() and summary().endswith("1 ok\n")


@pytest.mark.timeout(30)
def test_an_interrupt_ends_the_command_that_is_running():
    interrupts = ["sh", "-c", "sleep 0.2; kill -INT $PPID; sleep 600"]
    with pytest.raises(SystemExit, match="130"):
        script.run_steps([Step("one", 600, {"hangs": interrupts})], "title")
    assert not script.running


@pytest.fixture
def commands(monkeypatch):
    """Of a step on a GPU of this compute capability, from the subcommand on."""
    monkeypatch.chdir(ROOT)

    def commands(name, sm=90):
        [step] = [step for step in script.steps(sm) if step.name == name]
        return [list(map(str, command[len(script.GPUKIT) :])) for command in step.commands.values()]

    return commands


def test_the_steps_fit_in_8_minutes(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert sum(step.seconds for step in script.steps(90)) + 2 * script.GRACE_SECONDS < 470
    assert all(step.commands for step in script.steps(90))


def test_bench_and_tune_name_real_cases_of_every_op(commands):
    ops = set()
    for name, *arguments in commands("bench") + commands("tune"):
        given = {"bench": bench, "tune": tune}[name].make_context(name, arguments).params
        cases = select_cases(read_config(given["config"]), given["names"])
        assert len(cases) == len(given["names"])  # a name alone would take a whole sweep
        ops |= {case.op.op for case in cases}
    assert ops == OPS.keys()


@pytest.mark.parametrize("sm", [75, 90, 120])
def test_the_sanitizers_problems_suit_the_gpu_and_on_hopper_cover_every_kernel(commands, monkeypatch, sm):
    jobs = []
    monkeypatch.setattr(job_bundles, "bundle_job", lambda job, *_: jobs.append(job))
    for command in commands("bundles", sm):
        fine(" ".join([*command, f"--arch=sm_{sm}"]))
    if sm == 90:
        # Ops with the same variants share their kernels.
        wanted = {(op.variants, variant) for op in OPS.values() for variant in op.variants}
        assert {(job.problem.variants, job.config.variant) for job in jobs} == wanted
        kernels = {launch.entry.name for job in jobs for launch in job.plan.launches}
        assert kernels >= {"attention_merge", "matmul_merge", "reset_tile_counter", "blank_scores"}
        assert {job.problem.op for job in jobs if ".reqnctapercluster" in job.ptx[-1]} >= {"matmul", "softmax"}


def checkout(*cases):
    """The script, in a folder that has gpukit and only these cases of the corpus."""
    Path("scripts").mkdir()
    Path("gpukit").symlink_to(ROOT / "gpukit")
    for case in cases:
        shutil.copytree(ROOT / "tests/corpus/cases" / case, Path("tests/corpus/cases", case))
    return [sys.executable, shutil.copy(ROOT / "scripts" / "gpu-check", "scripts")]


def test_with_no_gpu_it_stops_at_once(standin_env):
    process = subprocess.run(checkout(), env={**standin_env, "STANDIN_DEVICES": "0"}, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr.endswith("sees no GPU (CUDA error 100)\n") and process.stderr.count("\n") == 1


def test_the_corpus_on_a_gpu(standin_env):
    process = subprocess.run([*checkout("core-axpy"), "corpus"], env=standin_env, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, summary())
    assert summary().startswith("Stand-in GPU, sm_80") and summary().endswith("1 ok\n")


def test_a_missing_package_comes_from_the_wheels(monkeypatch, tmp_path):
    Path(".whl").mkdir()
    with zipfile.ZipFile(".whl/carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "print('found')")
        wheel.writestr("carried-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: carried\nVersion: 1\n")
        wheel.writestr("carried-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("carried-1.dist-info/RECORD", "")
    monkeypatch.setitem(script.prepare.__globals__, "PACKAGES", ["carried"])
    monkeypatch.setattr("os.environ", environment := {})
    script.prepare(str(tmp_path / "packages"))
    assert subprocess.check_output([sys.executable, "-c", "import carried"], env=environment) == b"found\n"
