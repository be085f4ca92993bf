"""A plain copy of extension_cpp, taken through an sdist to a wheel, with CUDA where it can be."""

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
from sandbox import ROOT, contents, plain_copy

pytestmark = pytest.mark.slow

CUDA = bool(torch.version.cuda and shutil.which("nvcc")) and os.environ.get("USE_CUDA") != "0"
needs_cuda = pytest.mark.skipif(not CUDA, reason="needs nvcc and a CUDA build of torch")


@pytest.fixture(scope="module")
def source(env, home):
    """The unpacked sdist, which was made with CUDA off and no compiler."""
    sdist = env.sdist(plain_copy("cpp", home), home / "sdist", USE_CUDA="0", CXX="no-compiler")
    with tarfile.open(sdist) as archive:
        archive.extractall(home / "unpacked", filter="data")
    (folder,) = (home / "unpacked").iterdir()
    return folder


@pytest.fixture(scope="module")
def wheel(env, source, home):
    wheel = env.wheel(source, home / "wheel", USE_CUDA=int(CUDA), TORCH_CUDA_ARCH_LIST="7.5+PTX")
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


def test_the_installed_wheel_passes_the_kernel_tests(env, wheel, source):
    assert env.pytest(source, "-m", "kernel and not (emulated or gpu)") > 0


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
def test_a_rebuild_without_cuda_leaves_no_cuda_library(env, wheel, source, home):
    assert json.loads(contents(wheel)["extension_cpp/_build_info.json"])["architectures"] == [
        "7.5+PTX"
    ]
    files = contents(env.wheel(source, home / "cpu wheel", USE_CUDA="0"))
    assert [name for name in files if ".so" in name] == ["extension_cpp/_cpu.abi3.so"]
    assert "USE_CUDA=0" in json.loads(files["extension_cpp/_build_info.json"])["no_cuda"]
