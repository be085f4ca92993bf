"""`opwright audit`, in real processes."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

CASES = """
import os, pathlib, signal, torch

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

lost = []

def loses_the_gpu(x):
    if lost or not x.is_contiguous():
        lost.append(True)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return 2 * x

def hangs(x):
    if x.shape[1] == 7:
        pathlib.Path("hanging").write_text(str(os.getpid()))
        signal.pause()
    return 2 * x

def fragile_reference(x):
    return 2 * x if x.shape[1] != 7 else os.abort()

HANGS = [(hangs, samples)]
THEN_HANGS = [*TWICE, (hangs, samples, lambda x: 3 * x)]
TROUBLE = [(loses_the_gpu, samples, twice), *HANGS, (twice, samples, fragile_reference)]
"""


@pytest.fixture
def opwright(tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()
    (folder / "cases.py").write_text(CASES)
    (folder / "plain.py").write_text("NUMBER = 3")
    (folder / "raises.py").write_text("def CASES(): return {}['k']")
    (folder / "sub").mkdir()
    (folder / "sub" / "json.py").write_text("CASES = 'from the file'")
    (folder / "dies.py").write_text("import os; os._exit(7)")

    def run(*arguments):
        command = [sys.executable, "-m", "opwright", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    run.folder = folder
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


def test_a_lost_gpu_a_hang_and_a_crash_of_the_reference(opwright):
    # The first call of a custom_op imports torch's compiler, which takes longer than this limit.
    options = ["--only", "layouts,sizes,mutation", "--json", "--timeout", "2"]
    result = opwright("audit", "cases:TROUBLE", *options)
    assert result.returncode == 1, result.stderr
    reports = [{f["check"]: f for f in r["findings"]} for r in json.loads(result.stdout)["reports"]]
    failed = [{k: f["message"] for k, f in r.items() if f["outcome"] == "failed"} for r in reports]
    assert failed == [
        {"layouts": "the kernel crashed the process"},
        {"sizes": "the kernel did not return"},
        {"sizes": "the reference crashed the process"},
    ]
    assert {report["mutation"]["outcome"] for report in reports} == {"passed"}


def test_progress_is_shown_and_a_run_that_is_stopped_keeps_its_reports(opwright):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "opwright", "audit", "cases:THEN_HANGS", "--json"]
    command += ["--only", "reference,sizes"]
    streams = {"stdout": subprocess.PIPE, "stderr": theirs}
    with subprocess.Popen(command, cwd=opwright.folder, **streams) as process:
        os.close(theirs)
        shown = b""
        while (
            b"2/2 hangs: sizes, waiting" not in shown or not (opwright.folder / "hanging").exists()
        ):
            shown += os.read(ours, 4096)
        early = process.stdout.read1()
        process.terminate()
        data = json.loads(early + process.stdout.read())
        while b"differs from the reference" not in shown:
            shown += os.read(ours, 4096)
    assert b"cli::twice" in early
    assert (data["ok"], [report["ok"] for report in data["reports"]]) == (False, [True])
    os.close(ours)
    assert process.returncode == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(int((opwright.folder / "hanging").read_text()), 0)


def test_an_error_in_the_cases_comes_with_its_traceback(opwright):
    result = opwright("audit", "raises:CASES")
    assert result.returncode == 2
    assert 'raises.py", line 1, in CASES' in result.stderr
    assert "cannot get the cases from raises:CASES: KeyError: 'k'" in result.stderr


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
        (["audit", "sub/json.py:CASES"], "but is 'from the file'"),
        (["audit", "cases:TWICE", "--timeout", "0"], "seconds above 0"),
        (["audit", "cases:TWICE", "--csrc", "absent"], "--csrc expects a folder"),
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
