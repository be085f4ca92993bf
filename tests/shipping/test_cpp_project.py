"""A project from the cpp template, as its owner grows it, edits it and installs it."""

import re
import shutil
import sys

import pytest
from sandbox import QUICK, Environment, add_an_operator, contents, git_url, new, remove_the_examples

from scripts.sources import ROOT

pytestmark = pytest.mark.slow

USE = """
import torch, {0}
assert {0}.ops.mygate(torch.tensor([2.0]), torch.tensor([3.0])).item() == 18
print({0}.__file__)
"""


def compiled(log):
    return sorted(re.findall(r"\[\d+/\d+\] .* -c '?.*?/csrc/cpu/(\w+)\.cpp", log))


@pytest.fixture(scope="module")
def history(env, home):
    """One project's life. Each step needs the last, so they run here, and the tests judge them.

    It is built with DEBUG=1, which tests that switch and compiles faster."""
    project = new("my-ops", home / "my-ops")
    add_an_operator(project)
    history = {"project": project}

    def install():
        return compiled(env.install("-e", project, DEBUG="1"))

    def edit(name):
        with (project / "csrc" / name).open("a") as file:
            file.write("// edited\n")

    history["old wheel"] = contents(env.wheel(project, home / "old wheel", DEBUG="1"))
    edit("cpu/mygate.cpp")
    history["after a kernel"] = install()
    edit("myadd_out.h")
    history["after a header"] = install()
    history["passed with examples"] = env.pytest(project, "-m", "kernel and not emulated")
    remove_the_examples(project)
    history["new wheel"] = contents(env.wheel(project, home / "new wheel", DEBUG="1"))
    (project / "src/my_ops/_cuda.abi3.so").touch()  # as if it had once been built with CUDA
    history["after removal"] = install()
    return history


def test_the_renamed_examples_pass_their_tests(history):
    assert history["passed with examples"] >= 5 * 4  # operators times dtypes


def test_editing_a_kernel_recompiles_that_file(history):
    assert history["after a kernel"] == ["mygate"]


def test_editing_a_header_recompiles_its_users(history):
    assert history["after a header"] == ["myadd_out"]


def test_removed_examples_leave_nothing_behind(history):
    def mentions(wheel):
        package = {name: data for name, data in wheel.items() if name.startswith("my_ops/")}
        return [name for name, data in package.items() if b"mymuladd" in data]

    assert {"my_ops/_cpu.abi3.so", "my_ops/ops/mymuladd.py"} <= set(mentions(history["old wheel"]))
    assert mentions(history["new wheel"]) == []
    assert history["after removal"] == []
    project = history["project"]
    assert not list(project.glob("src/my_ops/_cuda*"))
    for folder in ("csrc", "src", "tests"):
        names = [p.name for p in (project / folder).rglob("*") if "__pycache__" not in p.parts]
        assert not [name for name in names if re.search("mymul|myadd|rms_norm|bak", name)]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS leaves them in the object files")
def test_a_debug_build_has_symbols(history):
    assert b".debug_info" in history["new wheel"]["my_ops/_cpu.abi3.so"]


def test_the_added_operator_passes_its_tests(env, history):
    with_the_tool = env.pytest(history["project"], "-m", QUICK, PYTHONPATH=ROOT / "src")
    assert with_the_tool > 100
    # Without Opwright the emulated tests skip, and the others still pass.
    assert 0 < env.pytest(history["project"], "-m", QUICK) < with_the_tool


def test_building_and_testing_leave_only_ignored_files(env, history, home):
    copy = shutil.copytree(history["project"], home / "committed")
    git_url(copy)
    tracked = env.run("git", "ls-files", cwd=copy)
    assert not re.search(r"\.so$|\.pyc$|^build/|egg-info|_build_info|_cache", tracked, re.M)


def test_a_cuda_tensor_is_told_that_the_build_is_cpu_only(env, history):
    # A fake tensor, with the fake machinery off, reaches the dispatcher as a CUDA tensor does.
    code = """
import torch, my_ops
with torch._subclasses.FakeTensorMode():
    x = torch.empty(3, device="cuda")
torch.ops.my_ops.mygate.default.redispatch(torch._C.DispatchKeySet(torch.DispatchKey.CUDA), x, x)
"""
    assert (
        "my_ops::mygate: got a CUDA tensor, but the CUDA kernels were not built, because "
        "USE_CUDA=0 was set. Reinstall with USE_CUDA=1"
    ) in env.code(code, fails=True)


def small_project(name, folder):
    project = new(name, folder)
    add_an_operator(project)
    remove_the_examples(project)
    return project


def test_uv_installs_from_a_git_subdirectory_beside_another_project(env, history, tmp_path):
    small_project("other-ops", tmp_path / "repository" / "native")
    url = git_url(tmp_path / "repository") + "#subdirectory=native"
    options = ["--python", env.python, "--no-build-isolation", "--no-deps", "--no-index"]
    env.module("uv", "pip", "install", *options, url, UV_CACHE_DIR=tmp_path / "cache")
    both = env.code(USE.format("my_ops") + USE.format("other_ops"))
    assert f"{history['project']}/src/my_ops" in both and f"{env.packages}/other_ops" in both


def test_pip_installs_an_sdist_even_with_no_operator(tmp_path):
    env, project = Environment(tmp_path / "env"), new("no-ops", tmp_path / "no-ops")
    remove_the_examples(project)
    env.install(env.sdist(project, tmp_path / "dist"), USE_CUDA=None)
    assert "there are no CUDA sources" in env.code("import no_ops; print(no_ops.cuda_status())")
