"""A plain copy of extension_cpp, taken through an sdist and make_wheel.py, with CUDA if it can."""

import io
import json
import os
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from elftools.elf.elffile import ELFFile
from sandbox import OFFLINE, ROOT, Environment, contents, plain_copy

import extension_cpp

pytestmark = pytest.mark.slow

CUDA = "nvcc" in extension_cpp.build_info()
needs_cuda = pytest.mark.skipif(not CUDA, reason="needs a CUDA build of torch, and its nvcc")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="make_wheel.py needs Linux")
KEPT = ("mymul",)  # each further example would cost another run of nvcc


@pytest.fixture(scope="module")
def source(env, home):
    """The unpacked sdist, which was made with CUDA off and no compiler."""
    sdist = env.sdist(plain_copy("cpp", home), home / "sdist", USE_CUDA="0", CXX="no-compiler")
    with tarfile.open(sdist) as archive:
        archive.extractall(home / "unpacked", filter="data")
    (folder,) = (home / "unpacked").iterdir()
    return folder


@pytest.fixture(scope="module")
def project(source, home):
    project = shutil.copytree(source, home / "project")
    listing = project / "src/extension_cpp/ops/__init__.py"
    stems = re.findall(r"^from \.(\w+) import", listing.read_text(), re.M)
    for stem in set(stems) - set(KEPT):
        for pattern in (f"{stem}.*", f"{stem}_*.*", f"test_{stem}.py"):
            for path in list(project.rglob(pattern)):
                path.unlink()
    listing.write_text("".join(f"from .{stem} import {stem}\n" for stem in stems if stem in KEPT))
    return project


@pytest.fixture(scope="module")
def output(env, project):
    """What the one cold build prints. src/ is on the path, as it is after an editable install."""
    switches = {"USE_CUDA": int(CUDA), "TORCH_CUDA_ARCH_LIST": "7.5+PTX"}
    if sys.platform != "linux":
        return env.module("pip", "wheel", *OFFLINE, "-w", project / "dist", project, **switches)
    command = env.python, project / "make_wheel.py", "-m", "kernel and not (emulated or gpu)"
    return env.run(*command, PYTHONPATH=project / "src", **switches)


@pytest.fixture(scope="module")
def wheel(env, project, output):
    (wheel,) = (project / "dist").iterdir()
    env.install(wheel)
    return wheel


@pytest.fixture(scope="module")
def libraries(wheel):
    return {name: data for name, data in contents(wheel).items() if ".so" in name}


def test_the_sdist_holds_every_source_and_nothing_built(source):
    for pattern in ("csrc/**/*.*", "tests/*.py", "*.py", "LICENSE"):
        ours, theirs = (
            {path.relative_to(root) for path in root.glob(pattern)}
            for root in (source, ROOT / "extension_cpp")
        )
        assert ours == theirs and ours
    assert not [*source.glob("src/**/*.so"), *source.glob("src/**/_build_info.json")]


@needs_linux
def test_the_wheel_is_repaired_and_tested_outside_the_project(output, wheel, home):
    assert re.search(r"-abi3-.*manylinux_2_\d+_\w+\.whl$", wheel.name)
    assert re.search(r"\d+ passed", output) and f"Wrote dist/{wheel.name}" in output
    tested, status = re.search(r"Tested (.*)\. Its CUDA kernels are (.*)\.", output).groups()
    assert "site-packages" in tested and not Path(tested).is_relative_to(home)
    assert (status == "loaded") == CUDA


@needs_linux
@pytest.mark.parametrize(
    ("name", "addition", "message"),
    [
        ("tests/test_mymul.py", "def test_added(): assert False", "Testing failed"),
        pytest.param("pyproject.toml", None, "PyPI refuses", marks=pytest.mark.exhaustive),
    ],
)
def test_a_bad_wheel_stays_out_of_dist(env, project, wheel, name, addition, message):
    path, good = project / name, wheel.read_bytes()
    text = path.read_text()
    path.write_text(text + addition if addition else text.replace('"numpy"', '"a @ file:///a"'))
    try:
        output = env.run(env.python, "make_wheel.py", "-k", "added", cwd=project, fails=True)
    finally:
        path.write_text(text)
    assert message in output and ("1 failed" in output) == bool(addition)
    assert [file.read_bytes() for file in wheel.parent.iterdir()] == [good]


@needs_linux
def test_missing_tools_are_named(project, tmp_path):
    env = Environment(tmp_path, only=["pip", "setuptools", "_distutils_hack", "distutils-*.pth"])
    output = env.run(env.python, "make_wheel.py", cwd=project, fails=True, PATH="")
    assert "Run `pip install auditwheel twine pytest numpy patchelf`" in output


def test_the_wheel_is_typed_and_bundles_no_library_of_torch(wheel, libraries):
    assert "-cp311-abi3-" in wheel.name
    assert "extension_cpp/py.typed" in contents(wheel)
    names = ["_cpu", "_cuda"] if CUDA else ["_cpu"]
    assert set(libraries) == {f"extension_cpp/{name}.abi3.so" for name in names}


def test_the_wheel_holds_no_path_of_this_machine(wheel, home):
    folders = {home, ROOT, Path(torch.__file__).parent, Path(sys.base_prefix, "lib"), "/tmp/"}
    for name, data in contents(wheel).items():
        assert not [folder for folder in folders if os.fsencode(folder) in data], name


@pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF files")
def test_the_libraries_have_no_search_path_and_need_no_python(libraries):
    for data in libraries.values():
        tags = list(ELFFile(io.BytesIO(data)).get_section_by_name(".dynamic").iter_tags())
        assert not {"DT_RPATH", "DT_RUNPATH"} & {tag.entry.d_tag for tag in tags}
        assert not [t.needed for t in tags if t.entry.d_tag == "DT_NEEDED" and "python" in t.needed]


def test_the_wheel_keeps_to_the_stable_abi_of_python(env, wheel):
    env.module("abi3audit", "--strict", wheel)


def test_the_wheel_keeps_to_the_stable_abi_of_torch_2_10(env, wheel, libraries, home):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(home / "audited")
    report = env.run("torch-abi-audit", "--check", "torch", home / "audited" / "extension_cpp")
    assert re.search(r"Torch ABI: +STABLE\n +Min torch: +2\.10\.0", report), report
    assert report.count("unstable=0") == len(libraries)


def test_so_do_the_examples_that_the_wheel_leaves_out(env):
    report = env.run(
        "torch-abi-audit", "--check", "torch", ROOT / "extension_cpp/src/extension_cpp"
    )
    assert re.search(r"Torch ABI: +STABLE\n +Min torch: +2\.10\.0", report), report


@needs_cuda
def test_the_cuda_library_is_loaded_only_if_torch_has_cuda(env, wheel):
    # `make matrix` does this with a real CPU-only torch.
    code = """
import sys, torch
torch.version.cuda = None
import extension_cpp
print(extension_cpp.cuda_status(), extension_cpp.ops.mymul(torch.ones(1), torch.ones(1)))
assert "_cuda.abi3.so" not in open("/proc/self/maps").read()
torch.version.cuda = "any"
print(extension_cpp._native._load_cuda(extension_cpp.build_info()))
assert torch.ops.extension_cpp.mymul.default.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA)
"""
    assert "has no CUDA support tensor([1.])\nloaded" in env.code(code)


@needs_cuda
def test_a_rebuild_without_cuda_leaves_no_cuda_library(env, wheel, project, home):
    assert json.loads(contents(wheel)["extension_cpp/_build_info.json"])["architectures"] == [
        "7.5+PTX"
    ]
    files = contents(env.wheel(project, home / "cpu wheel", USE_CUDA="0"))
    assert [name for name in files if ".so" in name] == ["extension_cpp/_cpu.abi3.so"]
    assert "USE_CUDA=0" in json.loads(files["extension_cpp/_build_info.json"])["no_cuda"]
