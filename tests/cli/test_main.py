import os
import signal
import subprocess
import sys

import pytest

from gpukit.ops import OPS
from tests.cli.calling import call, fine, refusal, widest

OP_COMMANDS = ("run", "emit-ptx", "inspect")
GPUKIT = [sys.executable, "-m", "gpukit"]


@pytest.mark.parametrize("command", OP_COMMANDS)
def test_help_lists_every_op_and_flag_within_80_columns(command):
    listing = fine(f"{command} --help").out
    for name, op in OPS.items():
        text = fine(f"{command} {name} -h").out
        assert f"\n  {name} " in listing
        assert all(f"--{option.replace('_', '-')} " in text for option in op.options())
        assert widest(text + listing) <= 80


@pytest.mark.parametrize("command", ["", *OP_COMMANDS])
def test_a_bare_command_gives_its_help(command):
    answer = call(command)
    assert (answer.status, answer.out, answer.err.startswith("Usage: gpukit")) == (2, "", True)


@pytest.mark.parametrize("command", OP_COMMANDS)
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("transpos", "unknown op 'transpos'; did you mean 'transpose'?"),
        ("--json ger", "name the op before its options"),
        ("ger --rows 3", "--rows"),
        ("ger --m", "requires an argument"),
        ("ger surplus", "surplus"),
        ("ger --dtype f24", "unknown dtype 'f24'"),
        ("ger --dtype i32", "not i32"),
        ("ger --variant best", "unknown ger variant 'best'"),
        ("ger --arch sm_52", "unknown architecture 'sm_52'"),
        ("ger --m 0", "m must be at least 1"),
        ("ger --m -3", "m must be at least 1"),
        ("ger --m 1.5", "whole number"),
        ("ger --alpha nan", "finite"),
        ("ger --lda 3", "lda is 3"),
        ("ger --dtype bf16 --arch sm_75", "sm_80"),
        (f"ger --m {2**63}", "below 2^62"),
        ("permute --shape 2,0", "at least 1"),
        ("permute --shape 2,3 --axes 0,0", "axes 0,0"),
        ("attention --causal-align top-left", "needs causal"),
        ("attention --batch 2 --kv-len 1,024", "no thousands separator"),
        ("attention --batch 2 --kv-len 0x100", "decimal numbers"),
        ("attention --batch 3 --kv-len 7,0x8", "decimal numbers"),
        ("permute --shape 3x1,048,576", "no thousands separator"),
        ("permute --shape 0x10", "decimal numbers"),
    ],
)
def test_bad_options(command, arguments, cause):
    assert cause in refusal(f"{command} {arguments}")


@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        ("permute --shape 2x3", [2, 3]),
        ("permute --shape 10x100", [10, 100]),
        ("permute --shape 064,064", [64, 64]),
        ("permute --axes 0x2x1", [0, 2, 1]),
        ("conv2d --padding 0x3", [0, 3]),
        ("attention --batch 2 --kv-len 8,192", [8, 192]),
        ("attention --batch 2 --kv-len 100,0", [100, 0]),
    ],
)
def test_lists_that_only_resemble_one_number(arguments, values):
    name = arguments.split()[-2].removeprefix("--").replace("-", "_")
    assert fine(f"emit-ptx {arguments} --json").json["options"][name] == values


def test_an_unknown_command():
    assert "did you mean 'inspect'" in refusal("inspct")


def test_names_may_be_spelled_as_in_python():
    report = fine("emit-ptx batched_transpose --dtype float16 --arch 9.0 --variant NAIVE --json").json
    spelled = [report[key] for key in ("op", "dtype", "arch", "variant")]
    assert spelled == ["batched-transpose", "f16", "sm_90", "naive"]
    assert fine("emit-ptx attention --head_dim 8 --json").json["options"]["head_dim"] == 8


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [("--help", {"numpy", "rich"}), ("emit-ptx ger", {"rich", "yaml", "pycuda", "gpukit.sim"})],
)
def test_a_quick_command_leaves_slow_imports_alone(command, unwanted):
    process = subprocess.run([sys.executable, "-X", "importtime", *GPUKIT[1:], *command.split()], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.decode().splitlines()}
    assert (process.returncode, "click" in imported, imported & unwanted) == (0, True, set())


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (config := tmp_path / "c.yaml").write_text("{op: softmax, name: Zoë, variant: cluster}", encoding="utf-8")
    command = [*GPUKIT, "bench", config, "--backend", "sim"]
    assert rb"Zo\xeb" in subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})


@pytest.mark.parametrize("command", ["emit-ptx ger", "info"])
def test_a_closed_pipe_is_silent_and_no_wrong_result(command):
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*GPUKIT, *command.split()], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (-signal.SIGPIPE, b"")
