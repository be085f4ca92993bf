"""`new`, `add` and `update` write all or nothing, wherever a signal or an error stops them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sandbox import ROOT, files, new

from opwright.new import record

pytestmark = pytest.mark.slow

COMMANDS = {
    "new": ["new", "my-ops", "--template", "triton", "--examples", "none"],
    "add": ["add", "my_op", "--like", "mymuladd"],
    "update": ["update"],
}
STATUS = {"SIGINT": 130, "SIGTERM": -signal.SIGTERM, "error": 1}


def prepare(command, folder):
    """A project in which `update` has one file to replace, and one to bring back."""
    if command == "new":
        folder.mkdir()
        return
    new("my-ops", folder, "triton", "none")
    if command == "update":
        (folder / "src/my_ops/_interpreter.py").unlink()
        (folder / "tests/support.py").write_bytes(b"# older\n")
        fields = json.loads((folder / record.PATH).read_text())
        fields["files"]["tests/support.py"] = record.digest(b"# older\n")
        (folder / record.PATH).write_text(json.dumps(fields))


@pytest.mark.parametrize("how", STATUS)
@pytest.mark.parametrize("command", COMMANDS)
def test_all_or_nothing(command, how, tmp_path):
    prepare(command, tmp_path / "start")
    script = Path(__file__).with_name("disturb.py")
    done = subprocess.run(
        [sys.executable, script, how, tmp_path / "start", *COMMANDS[command]],
        env=os.environ | {"PYTHONPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    *statuses, _ = map(int, done.stdout.splitlines()[-1].split())
    assert set(statuses) == {STATUS[how]}

    nothing, everything = files(tmp_path / "start"), files(tmp_path / "undisturbed")
    outcomes = [files(tmp_path / str(n)) for n in range(len(statuses))]
    assert nothing != everything and outcomes.count(nothing) >= 5
    for n, outcome in enumerate(outcomes):  # a signal may come when all is in place
        assert outcome == nothing or (how != "error" and outcome == everything), n
