"""Building and loading any extension."""

import ctypes
import importlib.util
import os
import shlex
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from .entries import error, python, run, symptom

CXX = shlex.split(os.environ.get("CXX") or "c++")
TORCH = Path(torch.__file__).parent
# What TORCH_CHECK calls, declared here because torch's headers take seconds to read.
USES_C10 = """
#include <string>
namespace c10::detail {
void torchCheckFail(const char*, const char*, unsigned, const std::string&);
}
void (*check)(const char*, const char*, unsigned, const std::string&) = c10::detail::torchCheckFail;
"""


def library(folder, source, *flags):
    (folder / "ops.cpp").write_text(source)
    command = [*CXX, "-std=c++17", "-shared", "-fPIC", "ops.cpp", "-o", "ops.so", *flags]
    run(*command, cwd=folder, succeeds=True)
    return str(folder / "ops.so")


def syntax_errors(folder, source, standard="c++20"):
    (folder / "ops.cpp").write_text(source)
    command = [*CXX, f"-std={standard}", "-fsyntax-only", "-Wfatal-errors", f"-I{TORCH}/include"]
    return run(*command, "ops.cpp", cwd=folder)


def linked_to_a_missing(folder, name, *flags):
    """A library that needs one of this name, which was there only when it was built."""
    needs_linux()
    stub = library(folder, "int stub() { return 1; }", f"-Wl,-soname,{name}", *flags)
    os.rename(stub, folder / "stub.so")
    return library(folder, "int stub(); int use() { return stub(); }", "stub.so")


def needs_linux():
    if sys.platform != "linux":
        pytest.skip("this message comes from the linker or the loader of Linux")


def toolkit(folder, release):
    """A CUDA toolkit whose nvcc can only describe itself."""
    nvcc = folder / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(
        f"#!/bin/sh\necho 'Cuda tools, release {release}, V{release}'\necho compute_80\n"
    )
    nvcc.chmod(0o755)
    return str(folder)


@error("No module named 'torch'")
def isolated_build(tmp_path):
    # The project is its own build backend, so that pip has nothing to download.
    (tmp_path / "backend.py").write_text("def build_wheel(*args, **kwargs):\n    import torch\n")
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    if not importlib.util.find_spec("pip"):
        pytest.skip("this environment has no pip")
    options = ["--no-index", "--no-deps", "--disable-pip-version-check"]
    return python("-m", "pip", "--isolated", "wheel", *options, ".", cwd=tmp_path)


@error("Ninja is required to load C++ extensions")
def no_ninja(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    cpp_extension.load_inline("no_ninja", "", build_directory=str(tmp_path))


@error("CUDA_HOME environment variable is not set")
def no_toolkit(monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)  # what torch finds at import
    cpp_extension.CUDAExtension("ops", ["ops.cu"])


@error("The detected CUDA version ... mismatches the version that was used to compile")
def another_cuda(tmp_path, monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", toolkit(tmp_path, "11.8"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    cpp_extension._check_cuda_version("g++", "12.2.0")  # BuildExtension's first step for a .cu file


@error("IndexError: list index out of range")
def no_architecture(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    cpp_extension._get_cuda_arch_flags()


@error("cannot find -lcudart")
def nvcc_is_a_wrapper(tmp_path, monkeypatch):
    needs_linux()
    if run(*CXX, "-print-file-name=libcudart.so", succeeds=True).strip() != "libcudart.so":
        pytest.skip("this machine's linker finds libcudart without being told where it is")
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", f"{toolkit(tmp_path, '13.0')}/bin", prepend=os.pathsep)
    guess = cpp_extension._find_cuda_home()
    assert guess == str(tmp_path)
    (tmp_path / "ops.cpp").write_text("")
    return run(*CXX, "-shared", "ops.cpp", f"-L{guess}/lib64", "-lcudart", cwd=tmp_path)


@error("INVALID TYPE: ... integral argument type")
def int_argument(tmp_path):
    # This header is the part of torch/library.h that reads a kernel's signature.
    return syntax_errors(
        tmp_path,
        "#include <ATen/core/op_registration/infer_schema.h>\n"
        "auto schema = c10::inferFunctionSchemaFlattenedReturns<void(int)>();\n",
    )


@error("DeprecatedTypeProperties")
def dispatch_on_type(tmp_path):
    source = "#include <ATen/Dispatch.h>\n#include <ATen/core/Tensor.h>\n"
    source += 'void f(at::Tensor x) { AT_DISPATCH_FLOATING_TYPES(x.type(), "f", [] {}); }'
    return syntax_errors(tmp_path, source)


@error("THC/THC.h: No such file or directory")
def removed_header(tmp_path):
    # Clang's words are under "Also reads".
    text = syntax_errors(tmp_path, "#include <THC/THC.h>")
    return text.replace("'THC/THC.h' file not found", "THC/THC.h: No such file or directory")


@error("or later compatible compiler is required to use")
def old_standard(tmp_path):
    return syntax_errors(tmp_path, "#include <ATen/ATen.h>", standard="c++14")


@symptom("A library does not load")
def the_cause_is_above(tmp_path):
    (tmp_path / "ops.so").write_text("no library")
    with pytest.raises(OSError, match="Could not load this library") as caught:
        torch.ops.load_library(tmp_path / "ops.so")
    assert isinstance(caught.value.__cause__, OSError)


@error("undefined symbol:")
def a_source_is_missing(tmp_path):
    needs_linux()
    torch.ops.load_library(library(tmp_path, "void gelu_cuda(int); auto use = gelu_cuda;"))


@error("GLIBCXX_... not found")
def newer_libstdcxx(tmp_path):
    (tmp_path / "stub.map").write_text("GLIBCXX_3.4.99 { global: *; };")
    ctypes.CDLL(linked_to_a_missing(tmp_path, "libstdc++.so.6", "-Wl,--version-script=stub.map"))


@error("libcudart.so... cannot open shared object file")
def another_cuda_runtime(tmp_path):
    torch.ops.load_library(linked_to_a_missing(tmp_path, "libcudart.so.10"))


@error("undefined symbol: _ZN3c10")
def another_abi(tmp_path):
    needs_linux()
    flags = [f"-L{TORCH}/lib", "-Wl,--no-as-needed", "-lc10"]
    torch.ops.load_library(library(tmp_path, USES_C10, "-D_GLIBCXX_USE_CXX11_ABI=0", *flags))


@error("libc10.so: cannot open shared object file")
def loaded_before_torch(tmp_path):
    needs_linux()
    path = library(tmp_path, USES_C10, f"-L{TORCH}/lib", "-lc10")
    output = python("-c", "import ops", cwd=tmp_path, LD_LIBRARY_PATH="")
    torch.ops.load_library(path)  # after torch, the same file loads
    return output


@error("dynamic module does not define module export function")
def imported_as_a_module(tmp_path):
    library(tmp_path, "")
    return python("-c", "import ops", cwd=tmp_path)


@error("'_OpNamespace' ... object has no attribute")
def library_was_collected():
    torch.library.Library("trouble_collected", "DEF").define("twice(Tensor x) -> Tensor")
    torch.ops.trouble_collected.twice(torch.ones(1))


@error("operator ... does not exist")
def rule_before_the_rebuild():
    torch.library.register_fake("extension_cpp::not_built_yet", lambda x: x)


@error("Only a single TORCH_LIBRARY can be used to register the namespace")
def namespace_claimed_twice():
    return [torch.library.Library("trouble_twice", "DEF") for _ in range(2)]
