"""Runs the examples in README.md and docs/: each page's in order, in a folder of its own.

That is every `python` block with any tests that it defines, and every line of a code block that starts with `gpukit`
and is not a synopsis. A comment on the line before a fenced block changes this:

    <!-- file: NAME -->        save the block under this name, for later commands
    <!-- not run: WHY -->      only compile it, or check its commands' flags
    <!-- output -->            it is what the `python` block before it prints. A figure after "about" may be 5% off

In a `console` block, a command's first line of output must be the one shown.
"""

import contextlib
import io
import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.cli.calling import Answer, call

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>file|not run|output)(?:: (?P<detail>[^\n]+))? -->\n)?```(?P<language>\w*)\n(?P<fenced>.*?)^```"
    r"|(?<=\n\n)(?P<indented>(?:    [^\n]*\n)+)",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"(?:^ *|^\$ |&& )gpukit (.*)(?=\n(.*))", re.MULTILINE)
SYNOPSIS = re.compile(r"\b(OP|LAUNCH|CONFIG)\b")
ESTIMATE = re.compile(r"(?<=about )(\d+)")  # it moves a little with the version of ptxas
INPUTS = {"x": (8, 8), "a": (8, 8), **dict.fromkeys("qkv", (1, 1, 8, 8))}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

pytestmark = pytest.mark.filterwarnings("ignore::gpukit.SimulatorWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """As in a checkout, but each config is cut down to its op's default sizes."""
    monkeypatch.chdir(tmp_path)
    for name in ("tests", "examples"):
        Path(name).symlink_to(ROOT / name)
    Path("configs").mkdir()
    for config in ROOT.glob("configs/*.yaml"):
        op = yaml.safe_load(config.read_text())["op"]
        Path("configs", config.name).write_text(f"op: {op}\n")


def call_apart(words):
    """In a process of its own, since a sanitized program writes to the real stdout."""
    command = [sys.executable, "-m", "gpukit", *words]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    ended = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return Answer(ended.returncode, ended.stdout, "")


def run_command(line, shown, is_run):
    words = list(itertools.takewhile(lambda word: word not in ("|", ">", "&&"), shlex.split(line, comments=True)))
    for name in re.findall(r"--in (?:\w+=)?(\w+)\.npy", line):
        np.save(name, np.ones(8 if words[1] == "ger" and name != "a" else INPUTS[name], np.float32))
    run = call_apart if words[0] == "sanitize" and is_run else call
    answer = run(words if is_run else [*itertools.takewhile("--".__ne__, words), "--help"])
    if shown and is_run:
        assert answer.out.splitlines()[0].rstrip() == shown, answer
    else:
        assert answer.status == 0, answer


def check_output(printed, shown):
    got, wanted = ESTIMATE.split(printed), ESTIMATE.split(shown)
    assert got[::2] == wanted[::2]
    assert [*map(int, got[1::2])] == pytest.approx([*map(int, wanted[1::2])], rel=0.05)


def run_page(page):
    text = page.read_text()
    names = {"__name__": page.stem}
    printed = io.StringIO()
    for block in BLOCK.finditer(text):
        code = block["fenced"] or block["indented"]
        is_run = block["mark"] != "not run"
        if block["mark"] == "file":
            Path(block["detail"]).write_text(code)
        elif block["mark"] == "output":
            check_output(printed.getvalue(), code)
        elif block["language"] == "python":
            compiled = compile("\n" * text.count("\n", 0, block.start("fenced")) + code, page, "exec")
            with contextlib.redirect_stdout(printed := io.StringIO()):
                exec(compiled if is_run else "", names)
        else:
            for folder in re.findall(r"mkdir -p (\w[\w/]*)", code):
                Path(folder).mkdir(parents=True)
            for line, following in COMMAND.findall(code):
                if not SYNOPSIS.search(line):
                    run_command(line, block["language"] == "console" and following, is_run)
    for name in filter(lambda name: name.startswith("test_"), list(names)):
        names[name]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page(page, request):
    if re.search("```cuda|gpukit sanitize", page.read_text()):
        request.getfixturevalue("nvcc")
    if page.name == "pytorch.md":
        request.getfixturevalue("torch")
    if "k.estimate(" in page.read_text():
        request.getfixturevalue("nvdisasm")
    run_page(page)


@pytest.mark.parametrize(
    "text",
    [
        "```python\nassert False\n```\n",
        "```python\ndef test_it():\n    assert False\n```\n",
        "```python\nprint(100)\n```\n<!-- output -->\n```text\n101\n```\n",
        "```python\nprint('about 100')\n```\n<!-- output -->\n```text\nabout 110\n```\n",
        "Text\n\n    gpukit run nothing\n",
        "```sh\ncd . && gpukit run ger --m 0\n```\n",
        "```console\n$ gpukit --version\nsomething else\n```\n",
        "<!-- not run: slow -->\n```sh\ngpukit bench --no-such-flag\n```\n",
    ],
)
def test_a_broken_example_fails(text):
    (page := Path("page.md")).write_text(text)
    with pytest.raises(AssertionError):
        run_page(page)


def test_the_llama_example_agrees_with_pytorch(torch, capsys):
    assert runpy.run_path(ROOT / "examples/llama_attention.py")["main"]([]) == 0
    assert capsys.readouterr().out.count(": ok\n") == 5
