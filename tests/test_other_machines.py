"""Machines that are not this one, through stand-ins. `make matrix` runs all of `make test` so."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from scripts.sources import ROOT

NO_NVCC = {"no_cuda": "nvcc was not found"}


@pytest.fixture(scope="module")
def gpu_without_nvcc(tmp_path_factory):
    """Runs Python beside a GPU, with an extension_cpp whose build found no nvcc."""
    folder = tmp_path_factory.mktemp("no nvcc")
    package = shutil.copytree(ROOT / "extension_cpp/src/extension_cpp", folder / "extension_cpp")
    (package / "_build_info.json").write_text(json.dumps(NO_NVCC))
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    path = os.pathsep.join(map(str, [folder, ROOT / "scripts/stand_in", *inherited]))
    variables = {"PYTHONPATH": path, "STAND_IN": "gpu", "CUDA_VISIBLE_DEVICES": "0"}

    def run(*arguments, cwd=folder, **more):
        environment = os.environ | variables | {"MPLBACKEND": "Agg"} | more
        command = [sys.executable, *arguments]
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    return run


@pytest.mark.slow
def test_without_nvcc_every_gpu_test_skips_and_says_why(gpu_without_nvcc):
    output = gpu_without_nvcc("-m", "pytest", "-q", "-m", "gpu", cwd=ROOT / "extension_cpp")
    assert re.match(r"\d{2,} skipped, \d+ deselected", output.splitlines()[-1])
    assert "the CUDA kernels are not built, because nvcc was not found" in output
    assert "ran on a GPU" not in output


@pytest.mark.slow
def test_without_nvcc_a_page_keeps_to_the_cpu(gpu_without_nvcc, tmp_path):
    text = (ROOT / "tutorials/ship/train_a_transformer.py").read_text()
    (opening := tmp_path / "opening.py").write_text(re.match(r"(?s).*?\ndevice = [^\n]*", text)[0])
    program = "import runpy, sys, torch; assert torch.cuda.is_available()\n"
    program += "print(runpy.run_path(sys.argv[1])['device'])"
    output = gpu_without_nvcc("-c", program, opening)
    assert output.splitlines()[-1] == "cpu"


@pytest.mark.slow
def test_the_stand_in_hides_from_a_page_that_only_mentions_a_template(gpu_without_nvcc, tmp_path):
    (page := tmp_path / "tutorials" / "page.py").parent.mkdir()
    page.write_text("import torch  # see extension_cpp\nprint(torch.cuda.is_available())")
    assert gpu_without_nvcc(page) == "False\n"


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
@pytest.mark.exhaustive
def test_triton_may_be_interpreted_beside_a_gpu(gpu_without_nvcc):
    test = "tests/test_mymuladd.py::test_gradients"
    output = gpu_without_nvcc(
        "-m", "pytest", "-q", test, cwd=ROOT / "extension_triton", TRITON_INTERPRET="1"
    )
    assert "Triton kernels: ran on the CPU (interpreted)\n" in output


def put_gpu(monkeypatch, capability):
    monkeypatch.setattr("torch.cuda.is_available", lambda: capability is not None)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "card")
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_80", "compute_90"])


def built_for(*architectures):
    return {"nvcc": "13.0", "architectures": architectures}


@pytest.mark.parametrize(
    ("info", "cuda", "capability", "expected", "reason"),
    [
        (built_for("8.0"), "13.0", (8, 6), "cuda", None),
        (built_for("9.0+PTX"), "13.0", (12, 0), "cuda", None),
        (built_for("8.0"), "13.0", None, "cpu", None),  # no GPU, or a driver that is too old
        (built_for("8.0"), None, (9, 0), "cpu", None),  # ROCm, with a wheel that has CUDA kernels
        (NO_NVCC, "13.0", (8, 0), "cpu", None),
        (built_for("7.0"), "13.0", (7, 0), "cpu", r"torch \S+ has no kernels for the card .*7\.0"),
        (built_for("8.6"), "13.0", (8, 0), "cpu", "this package has no kernels .* only for 8.6"),
        (built_for("8.0"), "13.0", (9, 0), "cpu", "this package has no kernels"),
    ],
)
def test_the_device_of_the_cuda_kernels(
    monkeypatch, recwarn, info, cuda, capability, expected, reason
):
    from extension_cpp import _native

    put_gpu(monkeypatch, capability)
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr(_native, "_load", lambda name: None)
    monkeypatch.setattr(_native, "_INFO", info)
    monkeypatch.setattr(_native, "_CUDA_STATUS", _native._load_cuda(info))
    assert _native.kernel_device() == expected
    assert [bool(re.search(reason, str(w.message))) for w in recwarn] == [True] * bool(reason)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_beside_a_v100_triton_is_interpreted_and_the_report_says_why(gpu_without_nvcc):
    command = "-m", "pytest", "-q", "tests/test_mymuladd.py::test_gradients"
    variables = {"STAND_IN": "old-gpu", "TRITON_INTERPRET": "0"}
    output = gpu_without_nvcc(*command, cwd=ROOT / "extension_triton", **variables)
    assert re.search(r"The GPU was not used, because torch .* capability 7\.0", output)
    assert "Triton kernels: ran on the CPU (interpreted)\n" in output


def test_no_page_takes_an_available_gpu_for_a_usable_one():
    lines = [line for p in ROOT.glob("tutorials/*/*.py") for line in p.read_text().splitlines()]
    asking = [line for line in lines if "cuda.is_available()" in line]
    assert asking and [line for line in asking if "get_device_capability" not in line] == []


def test_nothing_that_uses_a_template_picks_its_own_device():
    files = [
        p
        for folder in ("tutorials", "sphinxext", "benchmarks")
        for p in ROOT.glob(f"{folder}/**/*.py")
    ]
    files += [*ROOT.glob("extension_*/tests/*.py"), *ROOT.glob("tests/examples/*/*.py")]
    users = [p for p in files if re.search(r"(import|from) extension_(cpp|triton)", p.read_text())]
    assert len(users) > 20
    picks = r"""["']cuda["'] if .*is_available|= torch\.cuda\.is_available"""
    assert [path.name for path in users if re.search(picks, path.read_text())] == []


def test_make_on_windows_points_to_wsl():
    environment = os.environ | {"OS": "Windows_NT"}
    result = subprocess.run(
        ["make", "html"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert "WSL" in line
