import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from gpukit.cli.check import check
from tests.sim.kit import kernel, output

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "corpus" / "cases"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, case in {"axpy": "core-axpy", "racy": "bug-missing-barrier", "overrun": "bug-store-off-by-one"}.items():
        shutil.copytree(CASES / case, name)


def run(*arguments):
    return CliRunner().invoke(check, list(map(str, arguments)), catch_exceptions=False)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def manual_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "launch-files.md").read_text(), re.DOTALL)


def test_the_manuals_first_check(nvcc):
    Path("reverse.cu").write_text(manual_blocks("cuda")[0])
    Path("launch.yaml").write_text(manual_blocks("yaml")[0])
    command, shown = manual_blocks("console")[0].split("\n", 1)
    result = run(*command.removeprefix("$ gpukit check").split())
    ptx_lines = re.compile("PTX line .*")  # these change with nvcc's version
    assert (result.exit_code, ptx_lines.sub("", result.stdout)) == (1, ptx_lines.sub("", shown))
    edit("reverse.cu", "  y[", "  __syncthreads();\n  y[")
    assert run(".").exit_code == 0


def test_a_clean_run_says_what_it_compared():
    result = run("axpy")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "axpy/launch.yaml: ok\n  compared ys\n", "")
    assert json.loads(run("axpy/launch.yaml", "--json").stdout) == {
        "schema": 1,
        "ok": True,
        "backend": "sim",
        "findings": [],
        "suppressed": 0,
        "files": [{"file": "axpy/launch.yaml", "ok": True, "compared": ["ys"], "error": None}],
    }


def test_a_run_says_when_it_compared_nothing():
    edit("overrun/launch.yaml", "- 100", "- 99")
    result = run("overrun")
    assert result.exit_code == 0 and "compared no output: no buffer has 'expect'" in result.stdout


def test_a_fault_is_not_followed_by_a_mismatch():
    edit("axpy/launch.yaml", "1003", "1004")
    assert [finding["kind"] for finding in json.loads(run("axpy", "--json").stdout)["findings"]] == ["out-of-bounds"]
    assert "compared no output: a fault stopped the kernel" in run("axpy").stdout


def test_one_wrong_element_is_a_mismatch():
    expected = np.load("axpy/ys_after.npy")
    expected[700] = 42
    np.save("axpy/ys_after.npy", expected)
    result = run("axpy", "--json")
    [finding] = json.loads(result.stdout)["findings"]
    assert (result.exit_code, finding["kind"], finding["buffer"], finding["offset"]) == (1, "mismatch", "ys", 2800)
    assert re.match(r"1 of 1003 elements is wrong; the worst is ys\[700\] = \S+, expected 42.0", finding["message"])


def test_an_output_never_written_fails_even_where_nan_is_expected():
    np.save("axpy/nan.npy", np.full(4, np.nan, np.float32))
    edit("axpy/launch.yaml", "buffers:\n", "buffers:\n  z: {shape: 4, dtype: f32, expect: nan.npy}\n")
    result = run("axpy")
    assert result.exit_code == 1 and "4 of 4 elements are wrong, 4 of them never written" in result.stdout


def test_a_finding_names_its_buffer_threads_and_lines_within_80_columns():
    shutil.move("racy", long_name := "folder" * 20)
    text = run(long_name).stdout
    assert "race in kernel missing_barrier at tile, byte 508" in text
    assert "write by thread [127, 0, 0] of block [0, 0, 0]\n      PTX line 41: st.shared.f32" in text
    assert max(map(len, text.splitlines())) <= 80


def test_one_bad_file_does_not_lose_the_others():
    result = run("absent.yaml", "racy", "axpy")
    assert result.exit_code == 2
    assert result.stderr == "error: cannot read absent.yaml: no such file or directory\n"
    assert result.stdout.endswith("3 files: 1 ok, 1 with findings, 1 not checked\n")
    report = json.loads(run("absent.yaml", "racy", "axpy", "--json").stdout)
    assert [(file["ok"], bool(file["error"])) for file in report["files"]] == [(0, 1), (0, 0), (1, 0)]
    assert [(finding["file"], finding["kind"]) for finding in report["findings"]] == [("racy/launch.yaml", "race")]
    assert report["ok"] is False and run("racy", "axpy").exit_code == 1


def test_the_step_limit_is_the_users_to_set():
    assert json.loads(run("axpy", "--max-steps", 20, "--json").stdout)["findings"][0]["kind"] == "deadlock"


def test_a_kernel_given_for_a_launch_file_gets_the_remedy():
    result = run("axpy/kernel.ptx")
    assert result.exit_code == 2 and "give a launch file that names it with 'ptx: kernel.ptx'" in result.stderr


def test_a_launch_that_the_kernel_refuses_names_its_file():
    shutil.copytree(CASES / "core-softmax", "softmax")
    edit("softmax/launch.yaml", "block: [128", "block: [64")
    assert run("softmax").stderr.startswith("error: softmax/launch.yaml: kernel softmax needs block [128, 1, 1]")


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("suq.width.b32 %r1, [%rd1];", "the simulator does not support instruction"),
        ("call absent;", "the simulator does not support calls to 'absent'"),
        ("add.s32 %r1, %r1;", "add.s32: "),
    ],
)
def test_a_refusal_of_the_ptx_names_only_the_ptx(statement, cause):
    edit("axpy/kernel.ptx", "ret;", f"{statement} ret;")
    assert re.match(rf"error: axpy/kernel\.ptx:\d+: {cause}", run("axpy").stderr)


def test_a_kernel_that_is_too_long_names_only_the_ptx():
    calls = "".join(f".func f{n + 1}() {{ {f'call f{n};' * 16} }}\n" for n in range(8))
    edit("axpy/kernel.ptx", "ret;", "call f8; ret;")
    edit("axpy/kernel.ptx", ".visible .entry", f".func f0() {{ ret; }}\n{calls}.visible .entry")
    assert run("axpy").stderr.startswith("error: axpy/kernel.ptx: with its calls inlined")


def test_files_saved_on_windows_give_the_same_result():
    clean = run("racy", "axpy", "--json").stdout
    for path in (*Path().glob("*/launch.yaml"), *Path().glob("*/kernel.ptx")):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run("racy", "axpy", "--json").stdout == clean


@pytest.mark.standin
def test_a_gpu_is_used_only_if_asked_for_and_says_what_it_cannot_find():
    case = CASES / "core-half-math"
    assert json.loads(run(case, "--json").stdout)["backend"] == "sim"
    result = run(case, "--backend", "cuda", "--json")
    report = json.loads(result.stdout)
    assert (report["ok"], report["backend"], report["files"][0]["compared"]) == (
        True,
        "cuda",
        ["h_out", "g_out", "f_out"],
    )
    assert "only compares outputs" in result.stderr


@pytest.mark.parametrize("case", ["core-softmax", "core-dynamic-shared", "mma-f16-row-row", "hopper-tma-f16-sw64"])
def test_a_launch_file_that_forgets_dynamic_shared_memory(case):
    shutil.copytree(CASES / case, "case")
    launch = Path("case/launch.yaml")
    launch.write_text(re.sub(r"shared: \d+\n", "", launch.read_text()))
    [finding] = json.loads(run("case", "--json").stdout)["findings"]
    assert finding["kind"] == "out-of-bounds" and "the launch gives none; set 'shared:'" in finding["message"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("k.py", "@triton.jit\ndef add(x): ...", "it is Python"),
        ("k.cubin", "\x7fELF", "it is machine code"),
        ("k.cuh", "__global__ void k() {}", "names it with 'source: k.cuh'"),
        ("config.yaml", "op: ger", "give it to gpukit bench"),
        ("launch.yaml", "source: k.py", "k.py cannot go under 'source': it is Python"),
        ("launch.yaml", "ptx: k.cubin", "k.cubin cannot go under 'ptx': it is machine code"),
    ],
)
def test_another_kind_of_file_is_named(name, text, cause):
    Path(name).write_text(text)
    result = run(name)
    assert result.exit_code == 2 and cause in result.stderr


def test_suppressed_findings_are_counted_and_a_fatal_one_stays():
    Path("known.yaml").write_text("- kind: race\n- kind: out-of-bounds\n- kind: mismatch\n")
    result = run("racy", "--suppress", "known.yaml")
    assert (result.exit_code, result.stdout.split("\n")[0]) == (0, "racy/launch.yaml: ok, 1 suppressed")
    report = json.loads(run("racy", "overrun", "--suppress", "known.yaml", "--json").stdout)
    assert (report["ok"], report["suppressed"]) == (False, 1)
    assert [(f["kind"], f["severity"], f["fatal"]) for f in report["findings"]] == [("out-of-bounds", "error", True)]


def test_the_warp_order_and_the_batch_size_decide_who_writes_last():
    """Each warp takes a ticket, and the one with the last ticket saves its own number."""
    body = """atom.global.add.u32 r0, [count], 1; setp.eq.u32 p0, r0, 127; shr.u32 r1, gid, 5;
        @p0 st.global.u32 [last], r1;"""
    Path("probe.ptx").write_text(kernel(body, {"count": output(1), "last": output(1)}).ptx)
    Path("launch.yaml").write_text(
        "{ptx: probe.ptx, grid: 2, block: 64, args: [count, last], buffers: {"
        "count: {shape: [1], dtype: u32, fill: 0}, last: {shape: [1], dtype: u32, expect: last.npy}}}"
    )
    for flags, last in {"": 3, "--warp-order last-warp": 2}.items():
        np.save("last.npy", np.array([last], "u4"))
        assert run(".", *flags.split()).exit_code == 0
    edit("probe.ptx", "r0, 127", "r0, 63")
    for flags, last in {"--warp-order first-warp": 2, "--warp-order first-warp --batch-threads 1": 1}.items():
        np.save("last.npy", np.array([last], "u4"))
        assert run(".", *flags.split()).exit_code == 0
