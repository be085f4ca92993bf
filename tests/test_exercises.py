"""Every stub fails, every answer passes, and every mistake fails for its own reason."""

import re
import sys

import forking
import pytest

from opwright.cli import main
from opwright.exercises import checking
from opwright.exercises.catalogue import exercises

ALL = list(exercises().values())


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["exercise", *words]), "".join(capsys.readouterr()))


@pytest.mark.slow
@pytest.mark.parametrize("exercise", ALL, ids=lambda each: each.name)
def test_an_exercise(exercise, command, tmp_path):
    path, answer = tmp_path / exercise.stub.name, exercise.solved()
    if "import triton" in answer:
        pytest.importorskip("triton")
    assert command(exercise.name)[0] == 0
    status, output = command(exercise.name, "--check")
    assert status == 1 and "is not right yet" in output, output

    assert any(re.search("PyTorch's|no operator", each["says"]) for each in exercise.mistakes)
    assert len(exercise.mistakes) >= 3
    for mistake in exercise.mistakes:
        assert answer.count(mistake["old"]) == 1
        path.write_text(answer.replace(mistake["old"], mistake["new"]))
        status, output = command(exercise.name, "--check")
        assert status == 1 and mistake["says"] in output, output

    path.write_text(answer)
    status, output = command(exercise.name, "--check")
    assert status == 0 and output.startswith(f"{path.name} is right."), output
    assert list(tmp_path.iterdir()) == [path]


def test_the_list(command):
    status, output = command()
    names = [re.fullmatch(r"(\w+)  \w.*", line)[1] for line in output.splitlines()]
    assert status == 0 and names == [each.name for each in ALL] and len(names) >= 12


def test_nothing_is_overwritten(command, tmp_path):
    (tmp_path / "backward.py").write_text("mine")
    (tmp_path / "histogram.cu").symlink_to(tmp_path / "elsewhere")
    for name in ("backward", "histogram"):
        status, output = command(name)
        assert status == 2 and "was left as it is" in output
    assert (tmp_path / "backward.py").read_text() == "mine"
    assert not (tmp_path / "elsewhere").exists()


def test_bad_use(command):
    assert command("../backward")[0] == command("--check")[0] == 2
    assert command("backward", "--check") == (
        1,
        "There is no backward.py here. To write it, type: opwright exercise backward\n",
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "`log_add` is no operator"),
        ("def f(:", "SyntaxError"),
        ("import sys\nsys.exit(0)", "line 2"),
        ("while True: pass", "still running after 1 seconds"),
    ],
)
def test_a_file_that_does_not_get_as_far_as_the_check(command, tmp_path, monkeypatch, text, words):
    monkeypatch.setattr(checking, "SECONDS", 1)
    (tmp_path / "backward.py").write_text(text)
    status, output = command("backward", "--check")
    assert status == 1 and words in output, output


@pytest.mark.slow
def test_a_kernel_that_does_not_compile_in_a_process_of_its_own(tmp_path):
    (tmp_path / "histogram.cu").write_text("__global__ void histogram() {\n  oops;\n}\n")
    words = [sys.executable, "-m", "opwright", "exercise", "histogram", "--check"]
    result = forking.run(words, cwd=tmp_path)
    assert result.returncode == 1 and "histogram.cu:2:3: error" in result.stdout, result.stderr
