import json
import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "hunt-cliffs.py"))
main = SCRIPT["main"]
FIRST_GER = next(number for number in range(99) if SCRIPT["Case"].numbered(number).op == "ger")


def test_a_sweep_goes_on_where_it_was_and_repeats_only_the_slow_cases(nvdisasm, tmp_path, capsys):
    file = tmp_path / "sweep.jsonl"
    arguments = [str(file), "--ops", "ger", "--cases", str(FIRST_GER + 1)]
    file.write_text(json.dumps({"number": FIRST_GER, "ratio": 9.0}) + "\n")
    assert main(arguments) == 0
    assert "| ger | 1 | 9.00 | 9.00 | 9.00 | 0% | 1 |" in capsys.readouterr().out
    for _ in range(2):
        assert main([*arguments, "--again", "5"]) == 0
    _, again = map(json.loads, file.read_text().splitlines())
    assert 0.9 < again["ratio"] < 2 and again["variant"] == "tiled"


def test_a_case_that_crashed_is_listed_and_fails_the_sweep(tmp_path, capsys):
    file = tmp_path / "sweep.jsonl"
    file.write_text(json.dumps({"number": FIRST_GER, "error": "KeyError"}) + "\n")
    assert main([str(file)]) == 1
    assert "KeyError" in capsys.readouterr().out


def test_another_file_is_refused_and_left_alone(tmp_path, capsys):
    file = tmp_path / "notes.txt"
    file.write_text("notes")
    with pytest.raises(SystemExit):
        main([str(file), "--cases", "1"])
    assert "cannot be used as a file of results" in capsys.readouterr().err
    assert file.read_text() == "notes"
