"""`--package`, `--source` and `--keep-going`, on a project in the style of a published one."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest

from opwright.cli import main
from opwright.emulator.cuda import compiler, linking
from opwright.emulator.cuda.given_flags import linker_flags
from opwright.emulator.package import description, importing

pytestmark = pytest.mark.slow

FILES = {
    "setup.py": """
import subprocess, torch
from pathlib import Path
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, CUDAExtension

assert torch.cuda.is_available()
assert "release" in subprocess.check_output([CUDA_HOME + "/bin/nvcc", "-V"], text=True)
Path("native/generated.h").write_text("#define GENERATED 30")
Path("python/version.py").write_text("VERSION = 7")
Path("../neighbour/weights.bin").write_text("")
setup(
    package_dir={"tiny": "python"},
    ext_modules=[
        CUDAExtension(
            "tiny._C",
            ["native/binding.cpp", "native/one.cu", "native/two.cu"],
            include_dirs=["../neighbour"],
            define_macros=[("FROM_SETUP", "100")],
            extra_compile_args={"cxx": ["-std=c++14"], "nvcc": ['-DFOR_NVCC=sizeof("a")', "-O3"]},
        ),
        CUDAExtension("tiny.fancy", ["native/fancy.cu"]),
    ],
)
""",
    "../neighbour/shared.h": "#define SHARED 1000",
    "native/binding.cpp": """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
""",
    "native/one.cu": """
#include <shared.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
#include "generated.h"
__constant__ int table[1] = {SHARED + FROM_SETUP + GENERATED + FOR_NVCC};
__device__ int single = 0;
void add_more(float* x);
__global__ void fill(float* x) { x[threadIdx.x] = table[0] + single; }
void run(torch::stable::Tensor x) {
  fill<<<1, 4>>>(x.mutable_data_ptr<float>()), add_more(x.mutable_data_ptr<float>());
}
STABLE_TORCH_LIBRARY(tiny, m) { m.def("run(Tensor! x) -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(tiny, CUDA, m) { m.impl("run", TORCH_BOX(&run)); }
""",
    "native/two.cu": """
__constant__ int table[1] = {4};
__device__ int single = 1;
__global__ void more(float* x) { *x += table[0] + single; }
void add_more(float* x) { more<<<1, 1>>>(x); }
""",
    "native/fancy.cu": "\n#include <cub/block/block_histogram.cuh>",
    "native/other_backend.cpp": "#include <another_vendor/runtime.hpp>",
    "native/generated.h": "#define GENERATED 0",
    "../neighbour/weights.bin": "precious",
    "python/__init__.py": "import torch\nfrom . import _C, version\nrun = torch.ops.tiny.run",
    "test_tiny.py": """
import pytest, torch, tiny
from opwright.emulator import BuildError

@pytest.mark.parametrize("size", [4, 3, 2])
def test_it(size):
    whole = torch.zeros(4, device="cuda")
    tiny.run(whole[:size])
    assert whole.tolist() == [1137] + [1132] * (size - 1) + [0] * (4 - size)

def test_an_extension_that_is_not_emulated():
    with pytest.raises(BuildError, match="fancy.cu:2: .* <cub/block/block_histogram.cuh>"):
        import tiny.fancy
""",
}


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (path := (tmp_path / "my project" / name).resolve()).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text)
    return tmp_path / "my project"


def opwright(folder, *arguments):
    command = [sys.executable, "-m", "opwright", *arguments]
    without_nvcc = os.environ | {"CUDA_HOME": str(folder)}
    return subprocess.run(command, cwd=folder, env=without_nvcc, capture_output=True, text=True)


def test_a_packages_own_tests_run_past_a_fault_and_nothing_is_written(project):
    def state():
        return {path: path.stat().st_mtime_ns for path in project.parent.rglob("*")}

    before = state()
    tests = ["-m", "pytest", "-q", "-n1", "-p", "no:cacheprovider"]
    done = opwright(project, "emulate", "--package", ".", "--keep-going", *tests)
    assert "4 passed" in done.stdout and done.returncode == 1, done.stdout + done.stderr
    assert done.stderr.count("KernelFault: out_of_bounds in kernel fill") == 1
    assert "-std=c++14 is too old" in done.stderr and state() == before


def test_a_package_that_has_not_changed_starts_no_compiler(project):
    def compiled(run):
        package = description._read(project)
        del package["extensions"][1:]
        run.reset_mock()
        (objects,) = importing.compile_all(package)
        linking.link(
            [each.path for each in objects], linker_flags(package["extensions"][0]["link"])
        )
        return run.called

    with mock.patch.object(compiler, "run", wraps=compiler.run) as run:
        assert compiled(run) and not compiled(run)


def test_files_that_are_named_and_a_fault_that_the_audit_waives(project):
    (project / "cases.py").write_text(
        "import torch, _C\n"
        "def filled(x): return torch.ops.tiny.run(y := x.clone()) or y\n"
        "CASE = filled, [(torch.ones(3, device='cuda'),)]"
    )
    options = ["--source=native/[ot]??.cu", "--source=native/binding.cpp", "--pybind=_C"]
    options += ["--flags=-I../neighbour -DFROM_SETUP=0 -DFOR_NVCC=0", "--only=kernel_fault"]
    done = opwright(project, "audit", "cases:CASE", *options, "--waive=out_of_bounds:one.cu:9")
    assert "a fault is waived: out_of_bounds at one.cu:9" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "there is no setup.py .* --source"),
        ("import setuptools; setuptools.setup()", "lists no extension"),
        ("import absent_helper", r"(?s)project/setup.py\", line 1.*absent_helper"),
    ],
)
def test_a_setup_script_that_gives_nothing_to_build(project, script, words, capsys):
    (project / "setup.py").write_text(script) if script else (project / "setup.py").unlink()
    assert main(["emulate", "--package", str(project), __file__]) == 2
    assert re.search(words, capsys.readouterr().err)
