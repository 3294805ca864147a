import re
import subprocess
from pathlib import Path

import pytest

from gpukit.ops import OPS
from gpukit.ptx.parser import parse_module
from gpukit.sanitize.native.build import LIBPYTHON
from tests.cli.calling import call, fine, refusal
from tests.conftest import require

EXAMPLE = Path(__file__).parents[2] / "examples" / "ger.c"
MANUAL = Path(__file__).parents[2] / "docs" / "exporting.md"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("op", OPS)
def test_stdout_a_file_and_json_hold_one_module(op):
    printed = fine(f"emit-ptx {op}")
    assert op.replace("-", "_") in parse_module(printed.out).entries and printed.err == ""
    assert fine(f"emit-ptx {op} -o -").out == printed.out
    assert fine(f"emit-ptx {op} -o kernel.ptx").out == "" and Path("kernel.ptx").read_text() == printed.out
    launches = fine(f"emit-ptx {op} --json").json["launches"]
    assert {launch["kernel"] for launch in launches} == parse_module(printed.out).entries.keys()


def header_lines(ptx):
    return [line.removeprefix("//").strip() for line in ptx.partition(".version")[0].splitlines()]


def test_gers_header_rules_out_a_width_that_its_vectors_would_overrun():
    lines = header_lines(fine("emit-ptx ger").out)
    assert {"n % 4 == 0", "incy == 1", "a: f32 [m, n], strides [n, 1]"} <= set(lines)


@pytest.mark.parametrize("arguments", [*OPS, "attention --dtype f32 --seq 16", "matmul --m 4 --n 4 --k 4096"])
def test_every_header_states_every_precondition(arguments):
    exported = fine(f"emit-ptx {arguments} -o all.ptx --json --bundle bundle").json
    modules = [path.read_text() for path in Path().glob("**/*.ptx")]
    modules += [launch["ptx"] for launch in exported["launches"]]
    assert len(modules) >= 3 and exported["preconditions"]
    for lines in map(header_lines, modules):
        assert set(exported["preconditions"]) <= set(lines)
        assert {*exported["buffers"], *exported["scratch"]} <= {line.partition(":")[0] for line in lines}
        called = set(re.findall(r"(\w+)\(", " ".join(exported["preconditions"])))
        assert called <= {line.partition("(")[0] for line in lines if " is " in line}


def test_a_plan_of_hundreds_of_chunks_is_exported():
    assert "seq == 4096" in header_lines(fine("emit-ptx attention --dtype f32 --seq 4096 --heads 900").out)


def test_two_kernels_of_one_name_are_named_apart(ptxas):
    """Whole chunks of queries take one kernel, and the last another."""
    launches = fine("emit-ptx attention --dtype f32 --seq 5000 --heads 3 -o all.ptx --json").json["launches"]
    subprocess.run([ptxas, "-arch=sm_80", "-O0", "all.ptx"], check=True)
    own = {(launch["kernel"], *parse_module(launch["ptx"]).entries) for launch in launches}
    assert own == {(name, name) for name in parse_module(Path("all.ptx").read_text()).entries}
    assert len(own) == len({launch["ptx"] for launch in launches}) and ("attention_scores_2",) * 2 in own


def test_ptx_for_a_huge_problem_needs_no_memory():
    assert ".entry transpose" in fine("emit-ptx transpose --rows 1000000 --cols 1000000").out


@pytest.mark.parametrize(
    "arguments",
    [
        *OPS,
        "ger --m 9 --n 7 --lda 12 --order col --incx 3 --dtype bf16",
        "transpose --rows 9 --cols 7 --dtype e4m3",
        "transpose --rows 9 --cols 7 --dtype e5m2",
        "softmax --rows 3 --cols 77 --mask random --causal --dtype f16",
        "attention --batch 2 --seq 9 --head-dim 8 --causal --kv-len 0,7 --mask padding --return-lse",
        "attention --variant decode --seq 1 --seq-kv 600 --head-dim 16",
        "softmax --variant cluster --arch sm_90 --rows 1 --cols 32000",
        "matmul --variant wgmma --arch sm_90 --dtype f16 --m 72 --n 40 --k 24",
    ],
)
def test_a_bundle_passes_check_until_its_ptx_is_damaged(arguments):
    assert "launch.yaml" in fine(f"emit-ptx {arguments} --bundle bundle").err
    assert fine("check bundle --json").json["files"][0]["compared"]
    for path in Path("bundle").glob("*.ptx"):
        path.write_text(
            re.sub(r".*\b(st\.global|cp\.async\.bulk\.tensor\.\w+\.global)\..*", "", path.read_text(), count=1)
        )
    answer = call("check bundle --json")
    assert answer.status == 1 and "mismatch" in [finding["kind"] for finding in answer.json["findings"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o absent/ger.ptx --bundle bundle", "no folder"),
        ("-o .", "it is a folder"),
        ("-o kept.ptx --bundle kept.ptx", "not a folder"),
        ("-o kept.ptx --bundle bundle --m 1000000 --n 1000000", "has room for"),
    ],
)
def test_a_refusal_writes_nothing(arguments, cause):
    Path("kept.ptx").write_text("kept")
    assert cause in refusal(f"emit-ptx ger {arguments}")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("kept.ptx", "kept")]


def test_the_c_example_says_what_the_export_says():
    source, exported = EXAMPLE.read_text(), fine("emit-ptx ger --json").json
    threads, rows, columns = re.search(r"THREADS = (\d+), TILE_ROWS = (\d+), TILE_COLUMNS = (\d+)", source).groups()
    [launch] = exported["launches"]
    assert launch["block"] == [int(threads), 1, 1]
    assert launch["grid_formula"][0] == f"ceil_div(m, {rows}) * ceil_div(n, {columns})"
    assert f"!({' && '.join(each for each in exported['preconditions'] if 'inc' not in each)})" in source


def test_the_c_example_runs_ger_at_another_size(standin_env):
    require(".so" in LIBPYTHON.name and LIBPYTHON.exists(), "a C program needs a Python built with --enable-shared")
    fine("emit-ptx ger --arch sm_80 -o ger.ptx")
    Path("examples").symlink_to(EXAMPLE.parent)
    [command] = re.findall(r"^\$ (.*examples/ger\.c.*)", MANUAL.read_text(), re.MULTILINE)
    assert command in EXAMPLE.read_text()
    plain = {name: value for name, value in standin_env.items() if name != "CPATH"}  # no toolkit sets it
    subprocess.run([*command.split(), "-Xcompiler=-Wall,-Werror"], env=plain, check=True)
    process = subprocess.run(["./ger", "ger.ptx", "100", "520"], env=standin_env, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "0 of 52000 elements are wrong\n", "")
