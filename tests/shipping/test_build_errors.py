"""A build that cannot work says what to do. Stand-ins play the torch and nvcc that do not fit."""

import json
import sys

import pytest
from sandbox import Environment, new

BUILD_TOOLS = ["pip", "pip-*", "setuptools*", "_distutils_hack", "distutils-precedence.pth"]
NVCC = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
  --list-gpu-arch) echo compute_75 compute_80 compute_86 compute_90 compute_120 ;;
  --dryrun) echo '#$ TOP={home}/bin/..' >&2 ;;
esac
"""


@pytest.fixture
def env(tmp_path):
    """Has setuptools and no torch, like pip's isolated environment."""
    return Environment(tmp_path / "env", only=BUILD_TOOLS)


@pytest.fixture(scope="module")
def project(home):
    return new("my-ops", home / "my-ops")


def put_torch(env, version="2.14.0", cuda="13.0", gpus=(), driver=True):
    (env.packages / "torch").mkdir()
    (env.packages / "torch/version.py").write_text(f"__version__, cuda = {version!r}, {cuda!r}")
    (env.packages / "torch/__init__.py").write_text(
        "from .version import __version__\n"
        "class cuda:\n"
        f"    device_count = lambda: {len(gpus)}\n"
        f"    is_available = lambda: {bool(gpus) and driver}\n"
        f"    get_device_capability = lambda i: {gpus if driver else ()!r}[i]\n"
    )


def put_nvcc(folder, release="13.0", home=None):
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "bin/nvcc").write_text(NVCC.format(release=release, home=home or folder))
    (folder / "bin/nvcc").chmod(0o755)
    return folder


def failure(env, project, **variables):
    variables = {"USE_CUDA": None, "CUDA_HOME": None, "CUDA_PATH": None} | variables
    output = env.run(env.python, "setup.py", "bdist_wheel", cwd=project, fails=True, **variables)
    assert "Traceback" not in output
    return output


def chosen(env, project, **variables):
    code = "import json, toolchain; print(json.dumps(vars(toolchain.find_cuda()), default=str))"
    variables = {"USE_CUDA": None, "CUDA_HOME": None, "CUDA_PATH": None} | variables
    return json.loads(env.code(code, cwd=project, **variables))


def test_no_torch(env, project):
    assert "cannot build my_ops: torch is not installed. Install it first" in env.install(
        project, fails=True
    )


def test_aten_under_isolation_asks_for_none(env, tmp_path):
    output = env.install(new("my-ops", tmp_path / "aten", "aten"), fails=True)
    assert "must be built against your own torch" in output
    assert "pip install --no-build-isolation" in output


@pytest.mark.parametrize("template", ["cpp", "aten"])
def test_torch_too_old(env, template, tmp_path):
    put_torch(env, "2.9.1+cu128")
    output = failure(env, new("my-ops", tmp_path / template, template))
    assert "needs torch 2.11 or later, but found 2.9.1+cu128" in output
    assert 'pip install "torch>=2.11"' in output


def test_setuptools_too_old(env, project):
    put_torch(env)
    code = "import setuptools, toolchain; setuptools.__version__ = '65.5.0'\n"
    output = env.code(code + "toolchain.check_packages()", cwd=project, fails=True)
    assert 'but found 65.5.0. Run `pip install "setuptools>=77"`' in output


@pytest.mark.parametrize("template", ["cpp", "aten"])
def test_no_compiler(env, template, tmp_path):
    put_torch(env)
    output = failure(env, new("my-ops", tmp_path / template, template), PATH="", CXX=None)
    assert "C++ compiler" in output and "'c++' was not found" in output and "set CXX" in output


@pytest.mark.parametrize("template", ["cpp", "aten"])
def test_windows_is_pointed_to_wsl(env, template, tmp_path):
    put_torch(env)
    code = "import runpy, sys, setuptools; sys.platform = 'win32'; sys.argv = ['', 'bdist_wheel']\n"
    code += "runpy.run_path('setup.py')"
    output = env.code(code, cwd=new("my-ops", tmp_path / template, template), fails=True)
    assert len(output.splitlines()) == 1 and "WSL" in output


def test_no_ninja(env, project):
    put_torch(env)
    assert "Run `pip install ninja`" in failure(env, project, PATH="", CXX=sys.executable)


def test_nvcc_does_not_match_torch(env, project, tmp_path):
    put_torch(env, cuda="13.0")
    home = put_nvcc(tmp_path / "cuda", "12.4")
    reason = "nvcc is CUDA 12.4, but torch 2.14.0 was built with CUDA 13.0"
    code = "import toolchain; print(toolchain.find_cuda())"
    assert env.code(code, cwd=project, CUDA_HOME=home, USE_CUDA=None) == f"{reason}\n"
    output = failure(env, project, CUDA_HOME=home, USE_CUDA="1")
    assert f"USE_CUDA=1, but {reason}. Set CUDA_HOME to a matching toolkit" in output


def test_wrong_cuda_home(env, project, tmp_path):
    put_torch(env)
    output = failure(env, project, CUDA_HOME=tmp_path)
    assert f"CUDA_HOME={tmp_path} has no bin/nvcc. Correct or unset it" in output


def test_cuda_demanded_of_a_cpu_only_torch(env, project):
    put_torch(env, "2.13.0+cpu", cuda=None)
    output = failure(env, project, USE_CUDA="1")
    assert "USE_CUDA=1, but torch 2.13.0+cpu has no CUDA support. Install a CUDA build" in output


@pytest.mark.parametrize("switch", ["USE_CUDA", "DEBUG"])
def test_a_switch_that_is_neither_on_nor_off(env, project, switch):
    put_torch(env)
    assert f"{switch} must be 0 or 1, but is 'maybe'" in failure(env, project, **{switch: "maybe"})


@pytest.mark.parametrize("entry", ["7.0", "sm_80", "8.0,9.0"])
def test_an_architecture_that_nvcc_lacks(env, project, entry, tmp_path):
    put_torch(env)
    home = put_nvcc(tmp_path / "cuda")
    output = failure(env, project, CUDA_HOME=home, TORCH_CUDA_ARCH_LIST=f"8.0 {entry}")
    assert f"nvcc 13.0 cannot compile for architecture {entry!r}" in output
    assert "Set TORCH_CUDA_ARCH_LIST to some of: 7.5 8.0 8.6 9.0 12.0." in output


@pytest.mark.parametrize(
    ("setting", "gpus", "expected"),
    [
        ("8.0 9.0+PTX", (), ["8.0", "9.0+PTX"]),
        ("8.0;9.0a; 12.0 ", ((7, 5),), ["8.0", "9.0a", "12.0"]),
        (None, (), ["7.5", "8.0", "9.0+PTX"]),
        ("", (), ["7.5", "8.0", "9.0+PTX"]),
        (None, ((9, 0), (8, 6), (9, 0)), ["8.6", "9.0"]),
        (None, ((7, 0),), ["7.5", "8.0", "9.0+PTX"]),  # a V100, which this nvcc has dropped
        (None, ((8, 6), (13, 0)), ["7.5", "8.0", "8.6", "9.0+PTX"]),
    ],
)
def test_architectures(env, project, setting, gpus, expected, tmp_path):
    put_torch(env, gpus=gpus)
    home = put_nvcc(tmp_path / "cuda", "13.2")  # a minor version may differ from torch's
    cuda = chosen(env, project, CUDA_HOME=home, TORCH_CUDA_ARCH_LIST=setting)
    assert cuda["architectures"] == expected


def test_a_gpu_whose_driver_is_too_old_gets_the_default_architectures(env, project, tmp_path):
    put_torch(env, gpus=((8, 6),), driver=False)
    cuda = chosen(env, project, CUDA_HOME=put_nvcc(tmp_path / "cuda"), TORCH_CUDA_ARCH_LIST=None)
    assert cuda["architectures"] == ["7.5", "8.0", "9.0+PTX"]


def test_the_toolkit_is_found_behind_a_wrapper_script(env, project, tmp_path):
    put_torch(env)
    toolkit = put_nvcc(tmp_path / "cuda")
    put_nvcc(env.folder, home=toolkit)  # first on PATH
    assert chosen(env, project)["home"] == str(toolkit)
