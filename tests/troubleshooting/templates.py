"""The templates' own messages, and Triton."""

import functools
import importlib.util
import json
import runpy
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from .building import toolkit
from .entries import ROOT, error, python, symptom


def setup_py(template, tmp_path, torch_version=None, **variables):
    """Start a template's build. With `torch_version`, torch is only a version.py that says so."""
    for script in (ROOT / template).glob("*.py"):
        shutil.copy(script, tmp_path)
    shutil.copytree(ROOT / template / "csrc", tmp_path / "csrc")
    prelude = "sys.modules['torch'] = None"
    if torch_version:
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch" / "__init__.py").touch()
        (tmp_path / "torch" / "version.py").write_text("__version__, cuda = " + repr(torch_version))
        prelude = "pass"
    script = f"import runpy, sys; {prelude}; runpy.run_path('setup.py', run_name='__main__')"
    return python("-c", script, "bdist_wheel", cwd=tmp_path, **{"USE_CUDA": ""} | variables)


@error("cannot build extension_cpp: torch is not installed")
def cpp_without_torch(tmp_path):
    return setup_py("extension_cpp", tmp_path)


@error("cannot build extension_cpp: no C++ compiler")
def no_compiler(tmp_path):
    return setup_py("extension_cpp", tmp_path, ("2.14.0", None), CXX="no-such-compiler")


@error("cannot build extension_cpp: USE_CUDA=1, but")
def cuda_demanded(tmp_path):
    return setup_py("extension_cpp", tmp_path, ("2.14.0+cpu", None), USE_CUDA="1")


@error("nvcc is CUDA ..., but torch ... was built with CUDA")
def another_cuda(tmp_path):
    home = toolkit(tmp_path, "11.8")
    return setup_py("extension_cpp", tmp_path, ("2.14.0", "13.0"), CUDA_HOME=home, USE_CUDA="1")


@error("nvcc ... cannot compile for architecture")
def old_architecture(tmp_path):
    variables = {"CUDA_HOME": toolkit(tmp_path, "13.0"), "TORCH_CUDA_ARCH_LIST": "7.0"}
    return setup_py("extension_cpp", tmp_path, ("2.14.0", "13.0"), **variables)


@error("extension_aten must be built against your own torch")
def aten_without_torch(tmp_path):
    return setup_py("extension_aten", tmp_path)


@error("extension_cpp is not built")
def sources_only(tmp_path):
    built = shutil.ignore_patterns("*.so", "*.json")
    shutil.copytree(ROOT / "extension_cpp/src", tmp_path, ignore=built, dirs_exist_ok=True)
    return python("-c", "import extension_cpp", cwd=tmp_path)


@error("extension_cpp: the CUDA kernels are not loaded, because")
def cuda_library_fails(tmp_path, monkeypatch):
    from extension_cpp import _native

    (tmp_path / "_cuda.abi3.so").write_text("not a library")
    monkeypatch.setattr(_native, "_FOLDER", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with warnings.catch_warnings(action="error"):
        _native._load_cuda({"nvcc": "12.8"})


@error("got a CUDA tensor, but the CUDA kernels were")
def cuda_tensor_without_kernels(monkeypatch):
    from extension_cpp import _native

    # Only a fake CUDA tensor can exist without a GPU, and the dispatcher takes that to the fake
    # kernel. So call the kernel that a real one would reach.
    with FakeTensorMode():
        x = torch.empty(3, device="cuda")
    monkeypatch.setattr(_native, "_CUDA_STATUS", _native._load_cuda({"no_cuda": "USE_CUDA=0"}))
    monkeypatch.setattr(torch.library, "impl", lambda name, key, kernel: kernel(x, x))
    _native.explain_missing_kernels(torch.ops.extension_cpp.mymul.default)


@error("extension_aten was built with torch ... and works with no other release")
def torch_was_upgraded():
    return python("-c", "import torch; torch.__version__ = '3.0.0'; import extension_aten")


@error("extension_triton needs Triton")
def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    runpy.run_path(str(ROOT / "extension_triton/src/extension_triton/__init__.py"))


def needs_triton():
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")


TRITON_MISTAKES = """
import os, torch, triton.language
os.environ["TRITON_INTERPRET"] = "1"
try:
    import extension_triton
except ImportError as error:
    print(error)
os.environ["TRITON_INTERPRET"] = "0"
from extension_triton import ops
ops.mymuladd(torch.ones(3), torch.ones(3), 1.0)
"""


@functools.cache  # one slow process makes both mistakes
def triton_in_the_wrong_mode():
    needs_triton()
    return python("-c", TRITON_MISTAKES, TRITON_INTERPRET="0").partition("Traceback")


@error("TRITON_INTERPRET changed after Triton was imported")
def interpreter_set_too_late():
    return triton_in_the_wrong_mode()[0]


@error("Triton kernels run on a GPU, but")
def cpu_tensor_without_the_interpreter():
    return "".join(triton_in_the_wrong_mode()[1:])


OFFSETS = """
import torch, triton, triton.language as tl

@triton.jit
def last_offsets(out, stride):
    row = tl.program_id(0)
    tl.store(out, row * stride)
    tl.store(out + 1, row.to(tl.int64) * stride)

out = torch.zeros(2, dtype=torch.int64)
last_offsets[(3,)](out, 2**30)
print(out.tolist())
"""


@symptom("A Triton kernel fails only on very large tensors")
def offset_overflows(tmp_path):
    needs_triton()
    (tmp_path / "offsets.py").write_text(OFFSETS)
    output = python("offsets.py", cwd=tmp_path, succeeds=True, TRITON_INTERPRET="1")
    assert str([-(2**31), 2**31]) in output, output


INTERPRETED = """
import json, torch, triton, triton.language as tl

@triton.jit
def increment(x, BLOCK: tl.constexpr):
    tl.store(x, tl.load(x) + 1)

def three_trials(call, quantiles):  # Triton's own timer needs a GPU
    for _ in range(3):
        call()
    return [1.0, 1.0, 1.0]

def two_calls(start, **options):
    configs = [triton.Config({"BLOCK": size}) for size in (1, 2)]
    kernel = triton.autotune(configs, key=[], do_bench=three_trials, **options)(increment)
    tensors = [torch.full((1,), start) for _ in range(2)]
    for x in tensors:
        kernel[(1,)](x)
    return torch.cat(tensors).tolist()

@triton.jit
def sums(x, out):
    value = tl.load(x)
    wide = value.to(tl.float32)
    tl.store(out, value + value)
    tl.store(out + 1, wide + wide)
    tl.store(out + 2, wide + 7 / 1024)  # the nearest bfloat16 is 1 + 8 / 1024

out = torch.zeros(3, dtype=torch.bfloat16)
sums[(1,)](torch.ones(1, dtype=torch.bfloat16), out)
print(json.dumps({
    "plain": two_calls(10),
    "restored": two_calls(10, restore_value=["x"]),
    "reset": two_calls(10, reset_to_zero=["x"]),
    "bfloat16": out.tolist(),
}))
"""


@functools.cache  # one slow process serves two entries
def interpreted():
    needs_triton()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kernels.py").write_text(INTERPRETED)
        output = python("kernels.py", cwd=folder, succeeds=True, TRITON_INTERPRET="1")
    return json.loads(output.splitlines()[0])


@symptom("An autotuned Triton kernel is wrong on its first call")
def trials_write_too():
    found = interpreted()
    assert found["plain"] == [17, 11]  # six trials came before the first call
    assert found["restored"] == [11, 11]
    assert found["reset"] == [1, 11]  # right only for a tensor that starts at zero


@symptom("bfloat16 results are nonsense in Triton's interpreter")
def arithmetic_on_the_bits():
    narrow, wide, stored = interpreted()["bfloat16"]
    assert (narrow, wide, stored) == (2.0**127, 2, 1)


KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), 1)

kernel[(1,)](torch.ones(3), 3)
"""


def launch(folder, interpret):
    needs_triton()
    (folder / "kernel.py").write_text(KERNEL)
    return python("kernel.py", cwd=folder, TRITON_INTERPRET=interpret, CUDA_VISIBLE_DEVICES="")


@error("0 active drivers")
def launch_with_no_gpu(tmp_path):
    return launch(tmp_path, interpret="0")


@error("arange's range must be a power of 2")
def block_of_three(tmp_path):
    return launch(tmp_path, interpret="1").replace("\\'", "'")


@error("@jit functions should be defined in a Python file")
def kernel_with_no_source():
    needs_triton()
    scope = {}
    exec("def kernel(x): pass", scope)
    importlib.import_module("triton").JITFunction(scope["kernel"])


@error("out of resource: shared memory")
def tiles_that_do_not_fit():
    needs_triton()
    errors = importlib.import_module("triton.runtime.errors")
    raise errors.OutOfResources(131072, 101376, "shared memory")  # as loading it on a GPU does
