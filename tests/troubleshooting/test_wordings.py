"""Every wording in an "Also reads" paragraph is reproduced, or is found in what would give it."""

import importlib.util
import mmap
import re
import shutil
from pathlib import Path
from unittest import TestCase

import pytest
import torch
from torch import Tensor

from .building import TORCH, library, linked_to_a_missing, needs_linux
from .derivatives import with_setup_context
from .entries import ROOT, compiled, defined, like, operator, python, run, square, text_of
from .templates import needs_triton

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
WORDINGS = [
    wording
    for paragraph in re.findall(r"^Also reads.*?(?:\n\n|\Z)", PAGE, flags=re.MULTILINE | re.DOTALL)
    for wording in re.findall(r"`([^`]+)`", paragraph)
]
# Where a wording is written. A relative path is in the installed torch.
FILES = {
    "ninja is not installed": ROOT / "extension_cpp/toolchain.py",
    "could not load its library": ROOT / "extension_aten/src/extension_aten/_library.py",
    "expected dense tensors on a device that has a kernel": (
        ROOT / "extension_cpp/src/extension_cpp/_native.py"
    ),
    "INVALID TYPE: float is not supported as an argument type": (
        "include/ATen/core/op_registration/infer_schema.h"
    ),
    "You tried to register a kernel with an unsupported input type: float": (
        "include/ATen/core/boxing/impl/make_boxed_from_unboxed_functor.h"
    ),
    "mutates_args must either be a sequence": "_library/infer_schema.py",
    "No return type annotation was provided": "_library/infer_schema.py",
    "has no forward-mode derivative": ROOT / "tutorials/python/autograd.py",
    "Unknown CUDA arch": "utils/cpp_extension.py",
    "Could not load this library": "_ops.py",
    "does not have a kernel registered for": "_library/custom_ops.py",
    "auto_functionalized was not removed": "_inductor/fx_passes/post_grad.py",
    "its data is not allocated yet": "include/c10/core/TensorImpl.h",
    "Dynamo does not know how to trace the builtin": "_dynamo/variables/functions.py",
    "wrong number of dimensions": "lib/libtorch_python.*",
    "Could not extract specialized integer from data-dependent expression": (
        "fx/experimental/symbolic_shapes.py"
    ),
    "Constraints violated": "fx/experimental/symbolic_shapes.py",
    "Dynamo recompile limit exceeded": "_dynamo/convert_frame.py",
    "backward not multiplied by grad_output": "autograd/gradcheck.py",
    "There is a performance drop": "lib/libtorch_cpu.*",
    "failed to resolve ... to an operator": "_export/serde/serialize.py",
}
MISTAKES = {}


def gives(*wordings):
    """The function takes the wording and a folder, and raises or returns the text."""

    def register(function):
        MISTAKES.update(dict.fromkeys(wordings, function))
        return function

    return register


@gives(*(wording for wording in WORDINGS if wording.startswith("undefined symbol")))
def missing_symbol(wording, folder):
    needs_linux()
    namespace, const = re.search(r"[a-z]\w*$", wording.split("_")[1])[0], "const" * ("K" in wording)
    source = f"namespace {namespace} {{ struct T {{ void gone() {const}; }}; }}\n"
    torch.ops.load_library(library(folder, f"{source}auto use = &{namespace}::T::gone;\n"))


@gives("libcublas.so... cannot open shared object file")
def another_cublas(wording, folder):
    torch.ops.load_library(linked_to_a_missing(folder, "libcublas.so.10"))


@gives(*(wording for wording in WORDINGS if "THC/" in wording or "AT_CHECK" in wording))
def removed_name(wording, folder):
    compiler = "g++" if "not declared" in wording else "clang++"
    if not shutil.which(compiler):
        pytest.skip(f"this is how {compiler} says it, which is not installed")
    uses = "#include <THC/THC.h>" if "THC" in wording else 'void f() { AT_CHECK(true, ""); }'
    (folder / "ops.cpp").write_text(f"#include <c10/util/Exception.h>\n{uses}")
    return run(compiler, "-std=c++20", "-fsyntax-only", f"-I{TORCH}/include", "ops.cpp", cwd=folder)


@gives("Use Tensor.cpu() to copy the tensor to host memory first")
def numpy_of_another_device(wording, folder):
    torch.ones(1, device="meta").numpy()


@gives("There were no tensor arguments to this function")
def empty_list(wording, folder):
    defined("(Tensor[] xs) -> Tensor", sum)([])


@gives("not implemented for 'Long'", "not implemented for 'Int'")
def integers(wording, folder):
    torch.ones(1, dtype=torch.int64 if "Long" in wording else torch.int32).frac()


@gives("got an unexpected keyword argument 'output'", "got an unexpected keyword argument 'ctx'")
def other_names(wording, folder):
    if "ctx" in wording:
        with_setup_context(lambda context, inputs, output: None)
    with_setup_context(lambda ctx, inputs, outputs: None)


@gives(*(wording for wording in WORDINGS if ".so: cannot open shared object file" in wording))
def missing_library(wording, folder):
    needs_linux()
    name = wording.split(":")[0]
    assert "cuda" in name and not torch.version.cuda or (TORCH / "lib" / name).is_file()
    linked_to_a_missing(folder, name)
    return python("-c", "import ops", cwd=folder, LD_LIBRARY_PATH="")


@gives("Unsupported gpu architecture")
def architecture(wording, folder):
    if not shutil.which("nvcc"):
        pytest.skip("there is no nvcc")
    (folder / "empty.cu").touch()
    return run("nvcc", "-gencode=arch=compute_30,code=sm_30", "-c", "empty.cu", cwd=folder)


@gives("Tried to register an operator ... with the same name and overload name multiple times")
def defined_twice(wording, folder):
    torch.library.define(defined("(Tensor x) -> Tensor", square).name(), "(Tensor x) -> Tensor")


@gives("infer_schema(func): Return has unsupported type")
def optional_result(wording, folder):
    def kernel(x: Tensor) -> Tensor | None: ...

    operator(kernel)


@gives("is not defined to alias output but was aliasing")
def view_is_returned(wording, folder):
    torch.library.opcheck(defined("(Tensor x) -> Tensor", lambda x: x.view(-1)), (torch.ones(3),))


@gives("when making fake tensor call")
def no_fake(wording, folder):
    compiled(operator(fake=None))(torch.ones(3))


@gives(".numpy() is not supported for tensor subclasses")
def numpy_in_a_fake(wording, folder):
    compiled(operator(fake=lambda x: torch.from_numpy(x.numpy())))(torch.ones(3))


@gives("MetadataMismatchError")
def wrong_dtype(wording, folder):
    torch.library.opcheck(operator(fake=lambda x: like(x).double()), (torch.ones(3),))


@gives("your code specialized it to be a constant")
def specialised(wording, folder):
    x = torch.ones(3)
    torch._dynamo.mark_dynamic(x, 0)
    compiled(operator(fake=lambda x: x.new_empty(len(x))))(x)


@gives("hit config.recompile_limit")
def too_many_graphs(wording, folder):
    function = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        function(torch.ones(2))
        with TestCase().assertLogs("torch._dynamo.convert_frame") as logs:
            function(torch.ones(3))
    return "\n".join(logs.output)


@gives("This backward function was compiled with non-empty donated buffers")
def second_derivative(wording, folder):
    op = operator(backward=lambda grad, x: 2 * x * grad)
    x = torch.ones(3, requires_grad=True)
    function = compiled(lambda x: op(op(x)).sum())
    function(x).backward()
    torch.autograd.grad(function(x), x, create_graph=True)


@gives("not implemented for 'BFloat16'")
def no_case_for_the_dtype(wording, folder):
    torch.linalg.lu_factor(torch.eye(2, dtype=torch.bfloat16))  # it dispatches as a kernel would


@gives("Triton Error [CUDA]: invalid argument")
def triton_launch(wording, folder):
    """This needs a GPU. Triton puts its prefix before the driver's name for the error."""
    needs_triton()
    (package,) = importlib.util.find_spec("triton").submodule_search_locations
    source = (Path(package) / "backends/nvidia/driver.c").read_text()
    return re.search(r'prefix = "(.*?)"', source)[1] + "invalid argument"


def test_no_wording_is_left_out():
    assert sorted(WORDINGS) == sorted([*FILES, *MISTAKES])


def pattern(wording):
    return ".*".join(map(re.escape, wording.split("...")))


@pytest.mark.parametrize("wording", FILES)
def test_the_wording_is_in_its_file(wording):
    path = TORCH / FILES[wording]
    with (
        open(next(path.parent.glob(path.name)), "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        assert re.search(pattern(wording).encode(), data)


@pytest.mark.parametrize("wording", MISTAKES)
def test_the_wording_is_in_the_real_error(wording, tmp_path):
    torch.compiler.reset()
    try:
        text = MISTAKES[wording](wording, tmp_path)
    except Exception as error:
        text = text_of(error)
    assert isinstance(text, str), "the mistake no longer fails"
    assert re.search(pattern(wording), " ".join(text.split())), text
