"""`opwright audit`, in real processes."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

CASES = """
import os, signal, torch

print("noise on stdout")

@torch.library.custom_op("cli::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

@torch.library.custom_op("cli::fragile", mutates_args=())
def fragile(x: torch.Tensor) -> torch.Tensor:
    if not x.is_contiguous() or x.numel() % 8:
        os.kill(os.getpid(), signal.SIGSEGV)
    return 2 * x

samples = [(torch.randn(4, 8),)]
TWICE = [(twice, samples, lambda x: x + x)]
FRAGILE = [(fragile, samples), {"op": twice, "samples": samples, "ignore": "forward_ad"}]
MISFIT = (twice, [(1, 2)])
"""


@pytest.fixture
def opwright(tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()
    (folder / "cases.py").write_text(CASES)
    (folder / "plain.py").write_text("NUMBER = 3")
    (folder / "dies.py").write_text("import os; os._exit(7)")

    def run(*arguments):
        command = [sys.executable, "-m", "opwright", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    return run


def test_status_is_0_when_failures_are_ignored(opwright):
    options = ["--only", "reference,forward_ad", "--ignore", "forward_ad"]
    result = opwright("audit", "cases.py:TWICE", *options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("cli::twice: ok (1 ignored, 1 passed")


def test_a_crash_is_reported_and_the_audit_goes_on(opwright):
    result = opwright("audit", "cases:FRAGILE", "--json", "--only", "layouts,aliasing")
    assert result.returncode == 1, result.stderr
    data = json.loads(result.stdout)
    assert data["ok"] is False
    assert [report["ok"] for report in data["reports"]] == [False, True]
    findings = {finding["check"]: finding for finding in data["reports"][0]["findings"]}
    assert findings["layouts"]["outcome"] == "failed"
    assert "SIGSEGV" in findings["layouts"]["actual"]
    assert "x transposed" in findings["layouts"]["input"]
    assert findings["sizes"]["outcome"] == "failed"
    assert "float32[4, 7]" in findings["sizes"]["input"]
    assert findings["aliasing"]["outcome"] == "passed"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["audit", "cases"], "expected MODULE:NAME"),
        (["audit", "absent:CASES"], "No module named 'absent'"),
        (["audit", "absent.py:CASES"], "there is no file absent.py"),
        (["audit", "plain:CASES"], "has no name CASES"),
        (["audit", "plain:NUMBER"], "must be a list of cases"),
        (["audit", "dies:CASES"], "exited with status 7 while importing"),
        (["audit", "cases:MISFIT"], "does not fit the schema"),
    ],
)
def test_status_is_2_for_bad_use(opwright, arguments, message):
    result = opwright(*arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not result.stdout


def test_the_command_starts_without_torch():
    code = "import sys, opwright.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
