from dataclasses import replace

import pytest

from gpukit.errors import InputError
from gpukit.findings import Finding, Site
from gpukit.launchfile.suppressions import Policy, read_suppressions

SOURCES = "/src/my app/./scan.cu:12", "kernels/row.py:7 in tiles/reduce.py:30", None
SITES = tuple(Site("read", (0, 0, 0), (0, 0, 0), 1, "", source) for source in SOURCES)
RACE = Finding("race", "", "_ZN2ns5scaleILi4EEEvPf", sites=SITES)


@pytest.fixture
def policy(tmp_path):
    def read(text):
        path = tmp_path / "known.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Policy(suppressions=read_suppressions(path))

    return read


@pytest.mark.parametrize(
    ("key", "hiding", "showing"),
    [
        ("kind", ["race", "Race"], ["trap"]),
        (
            "kernel",
            ["scale", "ns::scale", "scale<4>", "ns::scale<4>(float *)", RACE.kernel, "sca*", "'*'"],
            ["scal", "other::scale", "scale<8>"],
        ),
        (
            "source",
            ["scan.cu", "scan.cu:12", "./scan.cu:10-12", "my app/scan.cu", "/src/*.cu", "row.py:7", "reduce.py:30"],
            ["can.cu", "scan.cu:1", "scan.cu:13-20", "/scan.cu", "row.py:30", "src/scan.cu"],
        ),
    ],
)
def test_what_each_key_matches(policy, key, hiding, showing):
    assert [value for value in hiding + showing if policy(f"- {key}: {value}").judge([RACE]).suppressed] == hiding


def test_an_entry_needs_all_its_keys_to_match_and_any_entry_will_do(policy):
    assert policy("- {kind: race, kernel: other}").judge([RACE]).fails
    assert not policy("- {kind: trap}\n- {kind: race, source: scan.cu:12, reason: known}").judge([RACE]).fails
    assert policy("kernel: '*'").judge([Finding("mismatch", "")]).fails


@pytest.mark.parametrize(
    ("text", "hidden"),
    [("", 0), ("# none yet\n", 0), ("[]", 0), ("kind: race", 1), ("\ufeff# known\r\n- kind: race  # why\r\n\r\n", 1)],
)
def test_files_as_people_save_them(policy, text, hidden):
    assert policy(text).judge([RACE]).suppressed == hidden


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("race scale scan.cu:12", ":1: expected an entry such as"),
        ("- kind: rase", "did you mean 'race'"),
        ("- kind: race\n  kernal: scale", ":2: unknown key 'kernal'"),
        ("- reason: all of it", "would hide everything"),
        ("- kernel:", "expected one value for kernel"),
        ("- source: 12", "FILE:LINE"),
        ("- source: scan.cu:twelve", "FILE:LINE"),
        ("- source: scan.cu:9-3", "run backwards"),
        ("- source: *.cuh", "not valid YAML"),
        ("- kind: race\n\tkernel: scale", "not a tab"),
        ("- kind: race".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_gets_one_line(policy, text, words):
    with pytest.raises(InputError, match=r"known\.yaml") as raised:
        policy(text)
    assert words in str(raised.value) and "\n" not in str(raised.value)


def test_a_fault_that_stopped_the_launch_is_never_hidden(policy):
    assert policy("kind: race").judge([replace(RACE, fatal=True)]).fails


def test_a_warning_fails_only_a_strict_run():
    warning = replace(RACE, severity="warning")
    assert [Policy(strict).judge([warning]).fails for strict in (False, True)] == [False, True]
