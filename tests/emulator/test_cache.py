"""The cache stays within its size, and clears what a killed build leaves."""

import os

import pytest
from filelock import FileLock

from opwright.emulator.cuda import cache


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))


def product(name):
    return cache.get(cache.path_of(name, ()), lambda path: path.write_bytes(bytes(10**6)))


def test_the_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5e6)
    made = [product(name) for name in "abc"]
    for age, path in enumerate(made):
        os.utime(path, (age, age))
    product("a")
    cache.tidy()
    assert [path.exists() for path in made] == [True, False, True]


def test_what_a_killed_build_left_goes_but_not_what_a_running_one_has():
    killed, running = (cache.path_of(name, ()) for name in ("killed", "running"))
    folders = [path.with_name(f"{path.name}.unfinished-x") for path in (killed, running)]
    for folder in folders:
        folder.mkdir()
        (folder / "unit.ii").touch()
    with FileLock(f"{running}.lock"):
        cache.tidy()
    assert [folder.exists() for folder in folders] == [False, True]
