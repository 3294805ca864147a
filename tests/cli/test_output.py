import io
import json

import numpy as np
import pytest
from rich.console import Console

from gpukit.cli import output


def test_json_is_strict_and_starts_with_its_schema(capsys):
    output.print_json({"a": [np.inf, {"b": np.float32("nan")}], "c": (np.int64(3), np.True_)})
    printed = json.loads(capsys.readouterr().out)
    assert list(printed.items()) == [("schema", 1), ("a", [None, {"b": None}]), ("c", [3, True])]


def test_a_notice_is_printed_as_it_is(capsys):
    output.notice(text := "[bold]x[/bold] :smile: " + "word " * 30 + "end")
    assert capsys.readouterr() == ("", f"{text}\n")


@pytest.mark.parametrize(("terminal", "quiet", "shown"), [(True, 0, True), (True, 60, False), (False, 0, False)])
def test_progress_shows_only_on_a_terminal_and_for_long_work(monkeypatch, terminal, quiet, shown):
    monkeypatch.setattr(output, "err", Console(file=(stream := io.StringIO()), force_terminal=terminal, _environ={}))
    monkeypatch.setattr(output, "_QUIET_SECONDS", quiet)
    with output.progress("[work]") as hear:
        hear(0.25)
        hear(0.5)
    assert ("[work]" in stream.getvalue(), "50%" in stream.getvalue()) == (shown, shown)
