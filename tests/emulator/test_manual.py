"""The examples of docs/emulator.md do what the page says."""

import re
import subprocess
import sys

import pytest

from scripts.sources import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "emulator.md").read_text()
COUNT, FAR_END, TRAFFIC = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def emulated(program, folder):
    (folder / "count.py").write_text(program)
    command = [sys.executable, "-m", "opwright", "emulate", "count.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_wrong_program_gives_the_report_that_is_shown(tmp_path):
    result = emulated(COUNT, tmp_path)
    shown = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]
    assert result.returncode == 1
    assert " ".join(shown.split()) in " ".join(result.stderr.split())


@pytest.mark.exhaustive
def test_the_fix(tmp_path):
    wrong, right, output = re.search(r"Replace `(.*)` with `(.*)`, .*\n`(.*?)`", PAGE).groups()
    result = emulated(COUNT.replace(wrong, right), tmp_path)
    assert result.stdout == output + "\n", result.stderr
    assert "StreamWarning" in result.stderr


@pytest.mark.exhaustive
def test_the_far_end():
    result = subprocess.run([sys.executable, "-c", FAR_END], capture_output=True, text=True)
    assert result.stdout == f"{[9.0] * 8}\n", result.stderr


def test_the_traffic():
    result = subprocess.run([sys.executable, "-c", TRAFFIC], capture_output=True, text=True)
    assert f"```text\n{result.stdout}```" in PAGE, result.stdout + result.stderr
