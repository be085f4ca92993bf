"""The terminal in which tutorials type their commands, and what a page shows of it."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from opwright.terminal import Terminal, edited
from scripts.sources import ROOT
from sphinxext import cells, steps
from sphinxext.steps import Commands, File


@pytest.fixture
def terminal():
    return Terminal(GREETING="hello")


def test_commands_see_the_files_and_keep_their_folder(terminal, capsys):
    terminal.write("a/b.txt", "\none\n")
    terminal.run("cd a")
    terminal.run("cd a")  # a notebook's cell may run twice
    terminal.edit("b.txt", ("one", "two"))
    assert terminal.run('cat b.txt\necho "$GREETING $PWD/b.txt"') == "two\nhello b.txt\n"
    assert capsys.readouterr().out == "two\nhello b.txt\n"


def test_an_unexpected_outcome_raises_with_the_output(terminal):
    with pytest.raises(RuntimeError, match=r"(?s)status 1.*the cause"):
        terminal.run("echo the cause >&2\nfalse\necho never")
    with pytest.raises(RuntimeError, match="meant to fail"):
        terminal.run("true", fails=True)


def test_a_failure_shows_only_its_exception(terminal):
    output = terminal.run("python -c \"raise KeyError('gone')\"", fails=True)
    assert output == "KeyError: 'gone'\n"


def test_keep_shortens_what_is_printed_but_not_what_is_returned(terminal, capsys):
    assert terminal.run("echo a1; echo b2; echo a1", keep=r"^a\d") == "a1\nb2\na1\n"
    assert capsys.readouterr().out == "a1\n"


def test_what_is_installed_stays_in_the_terminal(terminal):
    terminal.write("probe_of_terminal.py", "")
    terminal.run(
        'mv probe_of_terminal.py "$(python -c "import site; print(*site.getsitepackages())")"\n'
        'python -c "import probe_of_terminal, pytest"'
    )
    assert importlib.util.find_spec("probe_of_terminal") is None


def test_an_edit_needs_one_place():
    assert edited("f", edited("f", "a b", ("a", "a c")), ("a", "a c")) == "a c b"
    with pytest.raises(ValueError, match="f must have this text once, but has it 2 times"):
        edited("f", "a a", ("a", "b"))


def test_a_page_shows_an_edited_file_whole():
    source = "terminal.write('f', '\\na b')\nterminal.edit('f', ('a', 'c'))\nx = terminal.run('ls')"
    expected = [File("f", "a b", None), File("f", "c b", "a b"), Commands("ls", False, False)]
    assert list(steps.read(source, {})) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("terminal.run(command)", "write them out"),
        ("terminal.edit('f', ('a', 'b'))", "not written"),
    ],
)
def test_a_step_that_cannot_be_shown_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        list(steps.read(source, {}))


def test_the_files_that_tutorials_show_pass_the_linters(tmp_path):
    pages = sorted(ROOT.glob("tutorials/*/*.py"))
    shown = [(page, step) for page in pages for cell in cells.read(page) for step in cell.steps]
    for number, (page, step) in enumerate(shown):
        if isinstance(step, File):
            path = tmp_path / page.stem / str(number) / step.path
            path.parent.mkdir(parents=True)
            path.write_text(step.text)

    ruff = [sys.executable, "-m", "ruff", "--config", ROOT / "pyproject.toml"]
    native = [*tmp_path.rglob("*.cpp"), *tmp_path.rglob("*.cu")]
    assert native and any(tmp_path.rglob("*.py"))
    clang_format = Path(sys.executable).with_name("clang-format")
    style = f"--style=file:{ROOT / 'extension_cpp/.clang-format'}"
    for command in (
        # Where the files lie decides the order of imports, and which of them are tests.
        [*ruff, "check", "--no-cache", "--extend-ignore", "I,ANN", tmp_path],
        [*ruff, "format", "--no-cache", "--diff", tmp_path],
        [clang_format, style, "--dry-run", "--Werror", *native],
    ):
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
