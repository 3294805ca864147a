from pathlib import Path

import pytest

from gpukit.backends.cache import cache_dir, cached


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUKIT_CACHE_DIR", str(tmp_path))


def test_a_result_is_built_once_for_its_kind_and_key():
    assert cached("a", ["x", "y"], lambda: b"first") == b"first"
    assert cached("a", ["x", "y"], lambda: b"second") == b"first"
    assert cached("b", ["x", "y"], lambda: b"other kind") == b"other kind"
    assert cached("a", ["xy"], lambda: b"other key") == b"other key"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"!"])
def test_a_damaged_file_is_built_again_and_replaced(tmp_path, damage):
    cached("a", ["x"], lambda: b"first")
    [path] = (tmp_path / "a").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cached("a", ["x"], lambda: b"second") == b"second"
    assert cached("a", ["x"], lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_only_costs_a_build(tmp_path):
    (tmp_path / "a").write_text("a file where the folder would go")
    assert [cached("a", ["x"], lambda data=data: data) for data in (b"1", b"2")] == [b"1", b"2"]


def test_the_folder_follows_the_environment(monkeypatch):
    choices = {"GPUKIT_CACHE_DIR": "/own", "XDG_CACHE_HOME": "/xdg", "HOME": "/home"}
    for name, value in choices.items():
        monkeypatch.setenv(name, value)
    for name, expected in zip(choices, ["/own", "/xdg/gpukit", "/home/.cache/gpukit"], strict=True):
        assert cache_dir() == Path(expected)
        monkeypatch.delenv(name)
