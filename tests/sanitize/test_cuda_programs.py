"""`gpukit sanitize` on C++ programs."""

import os
import shutil
import subprocess

import pytest

from gpukit.cli import output
from gpukit.launchfile.suppressions import Policy
from gpukit.sanitize.session import DEFAULT_GPU, open_session, target_of
from gpukit.sim.launch import Options
from tests.sanitize.kit import PROGRAMS, place, sources

SMALL = PROGRAMS / "small.cu"


@pytest.fixture(scope="module")
def scenes(nvcc, tmp_path_factory):
    """Built by a command that asks for NVIDIA's static runtime, as a user's Makefile may."""
    program = tmp_path_factory.mktemp("scenes") / "scenes"
    flags = ["-gencode=arch=compute_90,code=compute_90", "-cudart=static", "--default-stream=per-thread"]
    with open_session(DEFAULT_GPU, Options()) as session:
        assert session.run([nvcc, *flags, PROGRAMS / "scenes.cu", "-o", program], Policy()).program_status == 0
    return program


def test_memory_of_every_kind_and_the_programs_own_status(sanitize, scenes):
    run = sanitize("--", scenes, "memory", 7)
    assert (run.status, run.out, run.report["findings"], run.report["launches"]) == (7, "", [], 6)


def test_launches_of_every_kind_and_printf(sanitize, scenes):
    run = sanitize(scenes, "launches")
    assert (run.status, run.out) == (0, "before\ndevice 0 of 2\ndevice 1 of 2\nafter\n")
    summary = "gpukit: ok; 23 launches of 6 kernels on a simulated sm_90."
    assert run.err == f"{summary} Any GPU time that the program read is made up.\n"
    assert run.report["ok"] and "made up" in run.report["note"]


def test_a_graph_runs_its_nodes_and_an_edit_that_is_not_supported_fails_the_run(sanitize, scenes):
    run = sanitize("--", scenes, "graph")
    assert (run.status, run.out, run.report["program_status"], run.report["launches"]) == (2, "", 0, 2)
    assert run.report["not_simulated"] == ["cudaGraphAddDependencies is not supported"]


def test_a_race_is_folded_across_launches_templates_and_processes(sanitize, scenes, monkeypatch):
    monkeypatch.chdir(scenes.parent)
    monkeypatch.setattr(output.err, "_width", 40)
    run = sanitize("--", "sh", "-c", f"{scenes} race & {scenes} race; wait")
    [finding] = run.report["findings"]
    assert (run.status, run.out, finding["kind"], run.report["launches"]) == (1, "", "race", 10)
    assert finding["count"] == 2 * (4 * 64 + 128)
    assert sources(finding) == [place("scenes.cu", "the write"), place("scenes.cu", "the read")]
    assert "race in kernel reverse at tile" in run.err and f"from {place('scenes.cu', 'the read')}\n" in run.err


def test_a_suppressed_finding_is_counted(sanitize, scenes, tmp_path):
    (tmp_path / "known.yaml").write_text("- {kind: race, kernel: reverse}")
    run = sanitize("--suppress", tmp_path / "known.yaml", "--", scenes, "race")
    assert (run.status, run.report["findings"], run.report["suppressed"]) == (0, [], 1)


@pytest.mark.parametrize(("hidden", "shown"), [(64, 128), (128, 64)])
def test_suppressing_one_instance_of_a_template_leaves_the_other(sanitize, scenes, tmp_path, hidden, shown):
    (tmp_path / "known.yaml").write_text(f"- kernel: reverse<{hidden}>")
    run = sanitize("--suppress", tmp_path / "known.yaml", "--", scenes, "race")
    [finding] = run.report["findings"]
    assert (run.status, run.report["suppressed"]) == (1, 1) and f"ILi{shown}E" in finding["kernel"]


@pytest.mark.parametrize(
    ("scene", "kind", "buffer", "offset", "comment"),
    [
        ("overrun", "out-of-bounds", "argument 1", 128, "the fill"),
        ("freed", "out-of-bounds", "freed allocation 2", 0, "the fill"),
        ("unwritten", "uninitialized", "argument 2", 4, "the follow"),
        ("assert", "trap", None, None, "assert(n > 0); }"),
    ],
)
def test_a_bug_is_found_at_its_line(sanitize, scenes, scene, kind, buffer, offset, comment):
    run = sanitize("--", scenes, scene)
    [finding] = run.report["findings"]
    assert (run.status, run.report["program_status"]) == (1, 0)
    assert (finding["kind"], finding["buffer"], finding["offset"]) == (kind, buffer, offset)
    assert set(sources(finding)) == {place("scenes.cu", comment)}


def test_calls_that_a_gpu_would_refuse_are_findings(sanitize, scenes):
    run = sanitize("--", scenes, "bad-calls")
    causes = ["block is [2048, 1, 1]", "50000 bytes", "36 bytes does not lie", "not device memory"]
    causes += ["pitch is 4 bytes, and a row has 8", "cudaMemcpyToSymbol: invalid device symbol"]
    causes += ["invalid resource handle", "freed before", "called as a plain function"]
    assert (run.status, run.out) == (1, "")
    assert all(cause in each["message"] for cause, each in zip(causes, run.report["findings"], strict=True))


def test_a_kernel_that_cannot_be_simulated_fails_the_run(sanitize, scenes):
    run = sanitize("--", scenes, "texture")
    assert (run.status, run.report["program_status"], run.report["unsupported_calls"]) == (2, 0, ["cudaMallocArray"])
    assert not run.report["findings"] and "CUDA array" in run.report["not_simulated"][0]
    assert "error: kernel sample: " in run.err and "gpukit: not all checked; 1 launch " in run.err


def test_code_for_a_later_gpu_is_refused(sanitize, scenes):
    run = sanitize("--arch", "sm_80", "--", scenes, "race")
    cause = "a module was built for sm_90, and the GPU is sm_80; choose another with --arch"
    assert (run.status, run.err) == (2, f"error: {cause}\n")


def test_a_launch_costs_under_a_millisecond_among_a_thousand_allocations(sanitize, scenes):
    run = sanitize("--", scenes, "cost")
    assert run.report["launches"] == 1000 and int(run.out) < 1000


def test_source_files_are_built_with_their_flags_linked_and_run(sanitize):
    run = sanitize(SMALL, PROGRAMS / "step.cu", "-DSTEP=3", "--arch", "sm_86", "-rdc=true", "--compress-mode=speed")
    assert (run.status, run.out) == (0, "stepping\nextra is 2\n4 on sm_86\n")


def test_machine_code_alone_runs_by_its_line_information(sanitize):
    run = sanitize(SMALL, "-DSTEP=3", "-gencode", "arch=compute_80,code=sm_80", "--", "a second thread")
    [finding] = run.report["findings"]
    assert (run.status, run.report["arch"], sources(finding)) == (1, "sm_80", [place("small.cu", "the bump")])


def test_a_static_runtime_gets_one_line(sanitize, nvcc, tmp_path):
    subprocess.run([nvcc, "-DSTEP=1", SMALL, "-o", tmp_path / "static"], check=True)
    run = sanitize("--", tmp_path / "static")
    [line] = run.err.splitlines()
    assert run.status == 2 and line.startswith("error: static has NVIDIA's runtime linked") and "-cudart shared" in line

    def reasons_when_named(name):
        shutil.copy(tmp_path / "static", tmp_path / name)
        return sanitize("--", tmp_path / name).report["not_simulated"]

    # cuBLAS has a static runtime inside it, and so has the probe that CMake runs while it configures.
    assert reasons_when_named("libcublas.so.13")[0].startswith("libcublas.so.13 cannot run, since")
    assert reasons_when_named("CMakeDetermineCompilerABI_CUDA.bin") == [
        "no kernel was launched, so nothing was checked"
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a .cu file to build and run, or -- and a command"),
        (["--", "true"], "no kernel was launched, so nothing was checked"),
        (["absent.cu"], "cannot read absent.cu: no such file"),
        (["absent.py"], "cannot run absent.py: No such file or directory; try -- python absent.py"),
        (["--strcit", "--", "true"], "No such option"),
        (["--arch", "sm_9", "--", "true"], "unknown architecture 'sm_9'"),
        (["--report", os.devnull + "/x", "--", "echo", "ran"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line(sanitize, arguments, cause):
    run = sanitize(*arguments)
    [line] = run.err.splitlines()
    assert (run.status, run.out) == (2, "") and line.startswith(f"error: {cause}")


def test_a_program_that_is_killed_has_a_shells_status(sanitize):
    run = sanitize("--", "sh", "-c", "kill -9 $$")
    assert run.report["program_status"] == 137
    assert run.err.endswith("note: the program's own exit status was 137 (Killed)\n")


def test_the_gpu_is_the_newest_that_the_flags_name():
    flags = (["-arch=sm_86"], ["-gencode", "arch=compute_75,code=sm_75", "-arch", "compute_89"], ["-arch=native"], [])
    assert [target_of(each).sm for each in flags] == [86, 89, 90, 90]
