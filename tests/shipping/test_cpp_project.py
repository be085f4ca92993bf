"""A project from the cpp template, as its owner grows it, edits it and installs it."""

import os
import re
import shutil
import sys

import pytest
from sandbox import QUICK, Environment, add, contents, git_url, new, remove, stems

from scripts.sources import ROOT

pytestmark = pytest.mark.slow

USE = """
import torch, {0}
assert {0}.ops.my_gather(torch.tensor([2.0, 3.0]), torch.tensor([1, 1]), 2).tolist() == [0, 5]
print({0}.__file__)
"""
COPIES = {"myadd_out": "copy_no0"}  # it needs more support files than `scatter_add`


def compiled(log):
    return sorted(re.findall(r"\[\d+/\d+\] .* -c '?.*?/csrc/cpu/(\w+)\.cpp", log))


def small_project(name, folder):
    project = new(name, folder, examples="none")
    add(project, "my_gather", "scatter_add")
    return project


@pytest.fixture(scope="module")
def history(env, home):
    """One project's life. Each step needs the last, so they run here, and the tests judge them.

    It is built with DEBUG=1, which tests that switch and compiles faster."""
    project = small_project("my-ops", home / "my-ops")
    for stem, name in COPIES.items():
        add(project, name, stem)
    history = {"project": project}

    def install():
        return compiled(env.install("-e", project, DEBUG="1"))

    def edit(name):
        with (project / "csrc" / name).open("a") as file:
            file.write("// edited\n")

    history["old wheel"] = contents(env.wheel(project, home / "old wheel", DEBUG="1"))
    edit("cpu/my_gather.cpp")
    history["after a kernel"] = install()
    edit("my_gather.h")
    os.utime(project / "csrc/my_gather.h", (0, 0))  # as if it had been restored from a backup
    history["after a header"] = install()
    history["plain pytest"] = env.module("pytest", "-v", cwd=project)
    for name in COPIES.values():
        remove(project, name)
    history["new wheel"] = contents(env.wheel(project, home / "new wheel", DEBUG="1"))
    (project / "src/my_ops/_cuda.abi3.so").touch()  # as if it had once been built with CUDA
    history["after removal"] = install()
    return history


def passing(output):
    return set(re.findall(r"^tests/test_(\w+)\.py.* PASSED", output, re.M))


def test_the_copies_pass_their_tests(history):
    assert passing(history["plain pytest"]) == {"package", "my_gather", *COPIES.values()}


@pytest.mark.exhaustive
def test_so_does_a_copy_of_each_example(tmp_path):
    env, project = Environment(tmp_path / "env"), new("my-ops", tmp_path / "my-ops", "cpp", "none")
    names = [f"copy_no{i}" for i, _ in enumerate(stems("cpp"))]
    for name, stem in zip(names, stems("cpp"), strict=True):
        add(project, name, stem)
    env.install("-e", project, DEBUG="1")
    assert passing(env.module("pytest", "-v", cwd=project)) == {"package", *names}


def test_editing_a_kernel_recompiles_that_file(history):
    assert history["after a kernel"] == ["my_gather"]


def test_editing_a_header_recompiles_its_users(history):
    assert history["after a header"] == ["my_gather"]


def test_removed_operators_leave_nothing_behind(history):
    def mentions(wheel):
        package = {name: data for name, data in wheel.items() if name.startswith("my_ops/")}
        return [name for name, data in package.items() if b"copy_no" in data]

    assert {"my_ops/_cpu.abi3.so", "my_ops/ops/copy_no0.py"} <= set(mentions(history["old wheel"]))
    assert mentions(history["new wheel"]) == []
    assert history["after removal"] == []
    project = history["project"]
    assert not list(project.glob("src/my_ops/_cuda*"))
    for folder in ("csrc", "src", "tests"):
        names = [p.name for p in (project / folder).rglob("*") if "__pycache__" not in p.parts]
        assert not [name for name in names if "copy_no" in name]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS leaves them in the object files")
def test_a_debug_build_has_symbols(history):
    assert b".debug_info" in history["new wheel"]["my_ops/_cpu.abi3.so"]


def test_with_the_tool_the_added_operator_is_emulated_too(env, history):
    assert "emulated)" not in history["plain pytest"]
    output = env.module("pytest", "-m", QUICK, cwd=history["project"], PYTHONPATH=ROOT / "src")
    assert "CUDA kernels: ran on the CPU (emulated)" in output


def test_building_and_testing_leave_only_ignored_files(env, history, home):
    copy = shutil.copytree(history["project"], home / "committed")
    git_url(copy)
    tracked = env.run("git", "ls-files", cwd=copy)
    tracked = tracked.replace("src/my_ops/_compile_cache.py\n", "")  # a source, despite its name
    assert not re.search(r"\.so$|\.pyc$|^build/|egg-info|_build_info|_cache", tracked, re.M)


def test_a_cuda_tensor_is_told_that_the_build_is_cpu_only(env, history):
    # A fake tensor, with the fake machinery off, reaches the dispatcher as a CUDA tensor does.
    code = """
import torch, my_ops
with torch._subclasses.FakeTensorMode():
    x = torch.empty(3, device="cuda")
keys = torch._C.DispatchKeySet(torch.DispatchKey.CUDA)
torch.ops.my_ops.my_gather.default.redispatch(keys, x, x, 3)
"""
    assert (
        "my_ops::my_gather: got a CUDA tensor, but the CUDA kernels were not built, because "
        "USE_CUDA=0 was set. Reinstall with USE_CUDA=1"
    ) in env.code(code, fails=True)


@pytest.mark.exhaustive
def test_uv_installs_from_a_git_subdirectory_beside_another_project(env, history, tmp_path):
    small_project("other-ops", tmp_path / "repository" / "native")
    url = git_url(tmp_path / "repository") + "#subdirectory=native"
    options = ["--python", env.python, "--no-build-isolation", "--no-deps", "--no-index"]
    env.module("uv", "pip", "install", *options, url, UV_CACHE_DIR=tmp_path / "cache")
    both = env.code(USE.format("my_ops") + USE.format("other_ops"))
    assert f"{history['project']}/src/my_ops" in both and f"{env.packages}/other_ops" in both


def test_pip_installs_an_sdist_even_with_no_operator(tmp_path):
    env, project = Environment(tmp_path / "env"), new("no-ops", tmp_path / "no-ops", "cpp", "none")
    env.install(env.sdist(project, tmp_path / "dist"), USE_CUDA=None)
    assert "there are no CUDA sources" in env.code("import no_ops; print(no_ops.cuda_status())")
    assert env.pytest(project) == 1
