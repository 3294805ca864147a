import json
import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "hunt-cliffs.py"))
main = SCRIPT["main"]
SEED, GER = next((seed, case) for seed, case in enumerate(map(SCRIPT["drawn_case"], range(99))) if case.op == "ger")
ONE_GER = ["--ops", "ger", "--cases", str(SEED + 1)]


def test_a_sweep_goes_on_where_it_was_and_repeats_only_the_slow_cases(nvdisasm, tmp_path, capsys):
    file = tmp_path / "sweep.jsonl"
    file.write_text(json.dumps({"case": GER.label, "ratio": 9.0}) + "\n")
    assert main([str(file), *ONE_GER]) == 0
    assert "| ger | 1 | 9.00 | 9.00 | 9.00 | 0% | 1 | 1 |" in capsys.readouterr().out
    for _ in range(2):
        assert main([str(file), *ONE_GER, "--again", "5"]) == 0
    _, again = map(json.loads, file.read_text().splitlines())
    assert 0.9 < again["ratio"] < 2 and again["variant"] == "tiled"


def test_a_configs_cases_are_taken_on_both_gpus_and_a_refused_one_fails_the_sweep(tmp_path, capsys):
    config = tmp_path / "softmax.yaml"
    config.write_text("{op: softmax, name: whole-numbers, dtype: i32}")
    assert main([str(tmp_path / "sweep.jsonl"), "--configs", str(config)]) == 1
    listed = capsys.readouterr().out
    assert "whole-numbers A100: UnsupportedError" in listed and "whole-numbers H100: UnsupportedError" in listed


def test_fp8_is_taken_only_on_the_gpu_that_has_it(tmp_path):
    config = tmp_path / "matmul.yaml"
    config.write_text("{op: matmul, name: bytes, dtype: e4m3}")
    assert [case.label for case in SCRIPT["config_cases"]([config])] == ["matmul bytes H100"]


def test_another_file_is_refused_and_left_alone(tmp_path, capsys):
    file = tmp_path / "notes.txt"
    file.write_text("notes")
    with pytest.raises(SystemExit):
        main([str(file), "--cases", "1"])
    assert "cannot be used as a file of results" in capsys.readouterr().err
    assert file.read_text() == "notes"
