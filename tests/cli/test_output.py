import json

import numpy as np

from gpukit.cli import output


def test_json_is_strict_and_starts_with_its_schema(capsys):
    output.print_json({"a": [np.inf, {"b": np.float32("nan")}], "c": (np.int64(3), np.True_)})
    printed = json.loads(capsys.readouterr().out)
    assert list(printed.items()) == [("schema", 1), ("a", [None, {"b": None}]), ("c", [3, True])]


def test_a_notice_is_printed_as_it_is(capsys):
    output.notice(text := "[bold]x[/bold] :smile: " + "word " * 30 + "end")
    assert capsys.readouterr() == ("", f"{text}\n")


def test_only_a_long_list_of_registers_is_abridged():
    registers = ", ".join(f"%f{number}" for number in range(64))
    short = "{%r1, %r2, %r3, %r4}, %rd1;"
    assert output.abridged(f"wgmma {{{registers}}}, {short}") == f"wgmma {{%f0, ..., %f63}}, {short}"
