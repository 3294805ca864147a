"""The steps' commands are sound, and cover what they should."""

from pathlib import Path

import pytest

from gpukit.bench.configs import read_config, select_cases
from gpukit.bench.peers import peers_of
from gpukit.cli.bench import bench
from gpukit.launchfile import job_bundles
from gpukit.ops import OPS
from gpukit.runtime.jobs import Job
from gpukit.targets import TARGETS
from scripts.gpu_check import main, steps
from tests.cli.calling import fine
from tests.library import test_on_gpu
from tests.ops.cases import family
from tests.scripts.gpu_check.kit import step_named

EVERY_STEP = steps.steps(steps.Machine(sm=90, cores=16, processes=16), Path("results"))


@pytest.fixture(autouse=True)
def checkout(monkeypatch):
    monkeypatch.chdir(steps.ROOT)


def commands(name, sm=90):
    """Each of a step's, from gpukit's subcommand on."""
    arguments = (command.arguments for command in step_named(name, sm=sm).commands.values())
    return [list(map(str, each[len(steps.GPUKIT) :])) for each in arguments]


def test_the_most_valuable_steps_come_first_and_all_fit_the_time():
    names = [step.name for step in EVERY_STEP]
    assert names[:2] == ["launch", "bench"] and names[-1] == "tune"
    assert set(names) >= {"corpus", "bundles", "ops", "library", "memcheck", "synccheck", "racecheck"}
    assert all(names.index(step.needs) < names.index(step.name) for step in EVERY_STEP if step.needs)
    assert all(step.commands for step in EVERY_STEP)
    assert sum(step.seconds for step in EVERY_STEP) == main.TOTAL_SECONDS


def test_work_that_times_nothing_takes_every_core():
    for name in ("launch", "corpus", "bundles", "memcheck", "synccheck", "racecheck"):
        assert step_named(name).together == 16
    assert "--numprocesses=16" in step_named("ops").commands["tests"].arguments
    assert step_named("bench").together == step_named("tune").together == 1


def test_the_files_that_are_left_out_of_the_op_tests_exist():
    assert all(Path("tests/ops", name).exists() for name in steps.NO_GPU)


def default_kernel(case):
    return family(case.op.op), Job.of(case.problem(), TARGETS["sm_90"], case.variant).config.variant


def test_bench_times_every_default_variant_beside_a_peer():
    timed = {}
    for name, *arguments in commands("bench"):
        given = bench.make_context(name, arguments).params
        cases = select_cases(read_config(given["config"]), given["names"])
        assert len(cases) == len(given["names"])  # a name alone would take a whole sweep
        for case in cases:
            peers = [peer.name for peer in peers_of(case.op.op).values() if peer.family in given["peers"].split(",")]
            assert peers
            timed[case.op.op, case.name] = case, peers
    assert timed["contract", "tropical"][1] == ["triton"]
    assert timed["attention", "mistral-7b-window"][1] == ["flex"]
    shipped = [case for config in Path("configs").glob("*.yaml") for case in read_config(config)]
    assert {default_kernel(case) for case, _ in timed.values()} == set(map(default_kernel, shipped))


@pytest.mark.parametrize("sm", [75, 90, 120])
def test_the_small_problems_suit_the_gpu_and_on_hopper_cover_every_kernel(monkeypatch, sm):
    assert [command[1:-2] for command in commands("launch", sm)] == [each[1:-2] for each in commands("bundles", sm)]
    jobs = []
    monkeypatch.setattr(job_bundles, "bundle_job", lambda job, *_: jobs.append(job))
    for command in commands("bundles", sm):
        fine(" ".join([*command, f"--arch=sm_{sm}"]))
    if sm == 90:
        wanted = {(family(name), variant) for name, op in OPS.items() for variant in op.variants}
        assert {(family(job.problem.op), job.config.variant) for job in jobs} == wanted
        kernels = {launch.entry.name for job in jobs for launch in job.plan.launches}
        assert kernels >= {"attention_merge", "matmul_merge", "reset_tile_counter", "blank_scores"}
        assert {job.problem.op for job in jobs if ".reqnctapercluster" in job.ptx[-1]} >= {"matmul", "softmax"}


def test_a_dozen_kernels_are_profiled():
    assert len(step_named("counters").commands) == 12


def test_each_test_for_a_gpu_belongs_to_one_librarys_command():
    packages = [command.package for name, command in step_named("library").commands.items() if name != "llama"]
    names = [name for name in vars(test_on_gpu) if name.startswith("test_")]
    assert sorted(packages) == ["cupy", "jax", "torch", "transformers"]
    assert {sum(package in name for package in packages) for name in names} == {1}
