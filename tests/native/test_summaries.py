"""What a project's pytest summary says, and whether its workflow would then publish."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import forking
import pytest
import yaml

from opwright.kernels import states
from scripts.sources import ROOT

pytestmark = pytest.mark.slow
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def copy(template, folder):
    unwanted = shutil.ignore_patterns("build", "__pycache__")
    return shutil.copytree(ROOT / template, folder / template, ignore=unwanted)


def run_tests(project, *selection, tool=True):
    hide = "" if tool else "sys.modules['opwright'] = None; "
    command = [sys.executable, "-c", f"import sys, pytest; {hide}sys.exit(pytest.main())", "-q"]
    environment = os.environ | {"PYTHONPATH": str(project / "src"), "CUDA_VISIBLE_DEVICES": ""}
    done = forking.run([*command, *selection], cwd=project, env=environment)
    (project / "pytest.log").write_text(done.stdout)
    return done.returncode, done.stdout


def publishes(project):
    """Run the workflow's step for a tag, on the report of the last test run."""
    workflow = yaml.safe_load((project / ".github/workflows/ci.yml").read_text())
    step = workflow["jobs"]["test"]["steps"][-1]
    assert step["if"] == workflow["jobs"]["publish"]["if"]
    return subprocess.run(["bash", "-e", "-c", step["run"]], cwd=project).returncode == 0


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.fixture
def cpp(tmp_path):
    """A project whose build says that it has compiled the CUDA kernels."""
    project = copy("extension_cpp", tmp_path)
    path = project / "src/extension_cpp/_build_info.json"
    info = {"sources": json.loads(path.read_text())["sources"]}
    path.write_text(json.dumps(info := info | {"nvcc": "13.0", "architectures": ["8.0"]}))
    assert states.of_cuda_build(info, project / "csrc") == {"compiled for 8.0"}
    return project, info


def test_cuda_kernels_that_never_ran_are_not_published(cpp):
    project, _ = cpp
    status, output = run_tests(project, "tests/test_mymul.py", tool=False)
    assert status == 0 and "\nCUDA kernels: compiled for 8.0\n" in output
    assert "Not run by any test that passed: kv_cache_write.cu, myadd_out.cu, mymul.cu" in output
    assert not publishes(project)


def test_a_call_that_is_refused_is_no_run_of_the_kernel(cpp):
    project, _ = cpp
    for source in project.glob("csrc/cuda/*.cu"):
        if source.stem != "mymul":
            source.unlink()
    status, output = run_tests(project, "tests/test_mymul.py", "-k", "refused and emulated")
    assert status == 0 and "Not run by any test that passed: mymul.cu\n" in output, output
    assert not publishes(project)


def test_an_edited_cuda_file_is_not_called_compiled(cpp):
    project, info = cpp
    for source in project.glob("csrc/cuda/*.cu"):
        if source.stem != "mymul":
            source.unlink()
    status, output = run_tests(project, "tests/test_mymul.py", "-m", "kernel")
    assert status == 0 and publishes(project)
    assert "(emulated); not built, because csrc/cuda/kv_cache_write.cu, " in output
    assert "compiled for" not in output
    (state,) = states.of_cuda_build(info, project / "csrc")
    assert state.startswith("not built, because csrc/cuda/kv_cache_write.cu changed")


def test_an_old_library_does_not_pass_for_an_edited_source(cpp):
    project, info = cpp
    append(project / "csrc/layout.h", "#error\n")
    status, output = run_tests(project, "tests/test_mymul.py", tool=False)
    assert status == 1 and "csrc/layout.h changed after the last install, so this" in output
    assert "CUDA kernels: not built, because csrc/layout.h changed" in output
    assert "compiled" not in states.describe(states.of_cuda_build(info, project / "csrc"))


@needs_triton
def test_a_cpu_branch_does_not_count_as_a_triton_kernel(tmp_path):
    project = copy("extension_triton", tmp_path)
    package = project / "src/extension_triton"
    (package / "ops/__init__.py").write_text("from .mymuladd import mymuladd\n")
    selection = "tests/test_mymuladd.py", "-m", "kernel"
    status, output = run_tests(project, *selection)
    assert status == 0 and "Triton kernels: ran on the CPU (interpreted)\n" in output
    assert publishes(project)

    source, line = package / "ops/mymuladd.py", "    if is_empty(out):\n"
    branch = "    if a.is_cpu:\n        return out.copy_(a.double() * b.double() + c)\n"
    source.write_text(source.read_text().replace(line, branch + line))
    append(package / "kernels/mymuladd.py", "@triton.jit\ndef store(x):\n    tl.store(x, 1)\n")
    status, output = run_tests(project, *selection)
    assert status == 0 and "passed: mymuladd_kernel, store\nTriton kernels: not run\n" in output
    assert not publishes(project)


LARGE_TILES = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({}, num_warps=8, num_stages=stages) for stages in (4, 3)], key=[])
@triton.jit
def kernel(x, out, tiles):
    at = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for i in range(tiles):
        total += tl.dot(tl.load(x + i * 16384 + at), tl.load(x + (tiles + i) * 16384 + at))
    tl.store(out + at, total)

@torch.library.triton_op("large::product", mutates_args=())
def product(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(128, 128)
    torch.library.wrap_triton(kernel)[(1,)](x, out, 2)
    return out
"""
ITS_TEST = """
from support import audit
import large, torch

test_audit = audit(torch.ops.large.product.default, [(torch.ones(65536).half(),)])
"""


@needs_triton
def test_a_kernel_that_fits_an_a100_but_no_rtx_card_fails(tmp_path):
    project = copy("extension_triton", tmp_path)
    (project / "tests/large.py").write_text(LARGE_TILES)
    (project / "tests/test_large.py").write_text(ITS_TEST)
    status, output = run_tests(project, "tests/test_large.py", "-k", "sm_8")
    assert status == 1 and "1 failed, 1 passed" in output, output
    assert "kernel needs 131,072 bytes of shared memory, but sm_86 has 101,376" in output
