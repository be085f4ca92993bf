"""The code of docs/migrating.md builds and runs, and what the page says about it holds."""

import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ninja
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
SOURCES = ROOT / "docs" / "migrating"
TARGET = re.search(r"-DTORCH_TARGET_VERSION=\w+", PAGE)[0]
FLAGS = ["-std=c++20", TARGET, f"-I{Path(torch.__file__).parent}/include"]
# The ported file's headers and short names, which the page's tables assume.
PRELUDE = (SOURCES / "after.cpp").read_text().split("// Returns")[0]
UNTRACEABLE = pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")


def tables(heading, column):
    """For each table under a heading, the code spans of one column."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n##")[0]
    bodies = re.findall(r"^\|---.*\n((?:\|.*\n)+)", section, flags=re.MULTILINE)
    return [
        [
            span
            for row in body.splitlines()
            for span in re.findall("`(.+?)`", row.split("|")[column])
        ]
        for body in bodies
    ]


def function_of_cells(tensor, column):
    """C++ that uses every cell of one column of the tables of tensors and of half types."""
    section = PAGE.split("# Tensors\n\n")[1].split("need no change")[0]
    unchanged = [f"x.{method}" for method in re.findall("`(.+?)`", section)]
    (cells,), (_, types) = tables("Tensors", column), tables("Dispatch on the dtype", column)
    lines = [f"{cell};" for cell in (*unchanged, *cells)]
    lines += [f"static_assert(sizeof({name}) <= 4);" for name in types]
    return (
        f"void cells({tensor} x, {tensor} y, int64_t n, int64_t i, int64_t j) {{\n"
        "using scalar_t = float; auto body = [](int64_t begin, int64_t end) {};\n"
        + "\n".join(lines)
        + "\n}\n"
    )


# torch/extension.h is slow to compile, so all that needs it is added to the page's one file.
MORE_PYBIND11 = """
#include <ATen/OpMathType.h>
PYBIND11_MODULE(aten_binding, m) {
  m.def("function", [](torch::Tensor x) { return x * x.sin(); });
}
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Run the page's Python blocks, which build both C++ files, and return what they define."""
    folder = tmp_path_factory.mktemp("migrating")
    shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
    with open(folder / "before.cpp", "a") as file:
        file.write(MORE_PYBIND11 + function_of_cells("torch::Tensor", column=1))
    names = {"__name__": __name__}
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
        patch.setenv("TORCH_EXTENSIONS_DIR", str(folder))
        patch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
        for block in re.finditer(r"^```python\n(.*?)^```", PAGE, flags=re.MULTILINE | re.DOTALL):
            padding = "\n" * PAGE.count("\n", 0, block.start(1))  # for the lines of a traceback
            exec(compile(padding + block[1], "migrating.md", "exec"), names)
    return SimpleNamespace(**names)


@pytest.fixture
def x():
    return torch.randn(3, 4, dtype=torch.float64).T.requires_grad_()


@pytest.fixture
def target():
    return torch.tensor([2, 9, 0, 9, 1, 9, 1, 9])[::2]


@pytest.fixture(params=["before", "after"])
def kernels(request, page):
    return page.my_binding if request.param == "before" else torch.ops.my_port


def reference(x, target):
    return F.cross_entropy(x.double(), target, reduction="none")


def compiled(function):
    torch.compiler.reset()
    return torch.compile(lambda *args: function(*args), backend="aot_eager", fullgraph=True)


def exported(function, *args):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *args: function(*args)})
    return torch.export.export(module(), args).module()


def value_and_gradient(function, x, *rest):
    y = function(x, *rest)
    return y, torch.autograd.grad(y, x, y.detach().cos())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_both_files_match_the_reference(kernels, x, target, dtype):
    x = (x.detach() + 1000).to(dtype).requires_grad_()  # exp(1000) would overflow
    expected, (gradient,) = value_and_gradient(reference, x, target)
    loss, probs = kernels.cross_entropy(x.detach(), target)
    assert_close((loss, probs), (expected, x.softmax(1)))
    assert_close(kernels.cross_entropy_backward(loss.cos(), probs, target), gradient)
    assert kernels.cross_entropy(x.detach()[:0], target[:0])[1].shape == (0, 3)


def test_both_files_refuse_bad_arguments(kernels, x, target):
    for arguments, message in [
        ((x[0], target), "must have 2 dimensions, not 1"),
        ((x, target[1:]), "one target per row"),
        ((x, target.int()), "must be int64"),
        ((x, target + 1), "target 3 is out of range"),
        ((x, target - 1), "target -1 is out of range"),
        ((x.bfloat16(), target), "not implemented for 'BFloat16'"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            kernels.cross_entropy(*arguments)
    with pytest.raises(RuntimeError, match="one grad and one target per row"):
        kernels.cross_entropy_backward(x[0], x, target)


@UNTRACEABLE
def test_a_binding_that_uses_pointers_has_no_gradient_and_is_not_traced(page, x, target):
    assert not any(y.requires_grad for y in page.my_binding.cross_entropy(x, target))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(page.my_binding.cross_entropy)(x, target)
    with pytest.raises(RuntimeError, match="data pointer|data is not allocated"):
        exported(page.my_binding.cross_entropy, x, target)


@UNTRACEABLE
def test_a_binding_made_of_aten_calls_has_a_gradient_until_it_is_wrapped(page, x):
    spec = importlib.util.spec_from_file_location("aten_binding", page.my_binding.__file__)
    binding = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(binding)
    expected = value_and_gradient(lambda x: x * x.sin(), x)
    assert_close(value_and_gradient(binding.function, x), expected)
    assert_close(exported(binding.function, x)(2 * x), 2 * x * (2 * x).sin())
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(binding.function)(x)

    @torch.library.custom_op("my_ops::wrapped_aten_binding", mutates_args=())
    def wrapped(x: torch.Tensor) -> torch.Tensor:
        return binding.function(x)

    with pytest.raises(RuntimeError, match="no autograd formula"):
        value_and_gradient(wrapped, x)


@UNTRACEABLE
def test_the_class_is_right_but_does_not_compile(page, x, target):
    function = page.CrossEntropy.apply
    assert_close(value_and_gradient(function, x, target), value_and_gradient(reference, x, target))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(function)(x, target)


def check_trainable(op, backward_op, x, target):
    def loss(x, target):
        return op(x, target)[0]

    expected = value_and_gradient(reference, x, target)
    for function in (loss, compiled(loss), exported(loss, x, target)):
        assert_close(value_and_gradient(function, x, target), expected)
    assert torch.autograd.gradcheck(loss, (x, target))
    torch.library.opcheck(op, (x, target))
    torch.library.opcheck(backward_op, (x.detach()[:, 0], x.detach(), target))


def test_the_operators_match_the_class_and_compile(page, x, target):
    check_trainable(page.cross_entropy, page.cross_entropy_backward, x, target)


def test_the_port_takes_the_same_backward(page, x, target):
    assert_close(page.loss, page.expected)  # what the page prints
    ops = torch.ops.my_port
    torch.library.register_fake(
        "my_port::cross_entropy_backward", lambda grad, probs, target: probs.new_empty(probs.shape)
    )
    torch.library.register_autograd(
        "my_port::cross_entropy",
        lambda ctx, grad, _: (ops.cross_entropy_backward(grad, *ctx.saved_tensors), None),
        setup_context=page.setup_context,
    )
    check_trainable(ops.cross_entropy.default, ops.cross_entropy_backward.default, x, target)


def test_another_process_loads_the_port(page):
    script = f"import torch; torch.ops.load_library({page.path!r}); torch.ops.my_port.cross_entropy"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_forward_mode_is_lost(page, x, target):
    def loss(x):
        return page.cross_entropy(x, target)[0]

    assert not torch.func.jvp(loss, (x.detach(),), (torch.randn_like(x),))[1].any()


def test_the_target_version_is_the_templates():
    assert TARGET in (ROOT / "extension_cpp" / "setup.py").read_text()


def test_every_cell_for_the_stable_abi_compiles(tmp_path):
    (names, _) = tables("Dispatch on the dtype", column=2)
    body = "[&] { scalar_t a = 1, b = a * a; *x.mutable_data_ptr<scalar_t>() = b; }"
    cases = " ".join(f"THO_DISPATCH_CASE(ScalarType::{name}, {body})" for name in set(names))
    source = PRELUDE + function_of_cells("Tensor", column=2)
    source += f'void all(Tensor x) {{ THO_DISPATCH_SWITCH(x.scalar_type(), "all", {cases}); }}\n'
    (tmp_path / "cells.cpp").write_text(source)
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    subprocess.run([*compiler, *FLAGS, "-fsyntax-only", tmp_path / "cells.cpp"], check=True)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_every_cell_for_cuda_compiles(tmp_path):
    headers = re.findall("`(<.+?>)`", PAGE.split("\nInclude ")[1].split("\nGive nvcc")[0])
    helpers = (ROOT / "extension_cpp/csrc/cuda/platform.cuh").read_text()
    (cells,) = tables("CUDA", column=2)
    (tmp_path / "cells.cu").write_text(
        PRELUDE
        + "".join(f"#include {header}\n" for header in headers)
        + helpers.split("// [platform]")[1].split("// [/platform]")[0]
        + "template <typename T> __global__ void twice(T* x, int64_t i) { x[i] = x[i] + x[i]; }\n"
        + "void cells(Tensor x) {\n"
        + "".join(f"{cell};\n" for cell in cells)
        + 'DISPATCH_FLOATING_TYPES(x.scalar_type(), "twice", [&] {\n'
        + "twice<<<1, 1, 0, current_stream(x)>>>(x.mutable_data_ptr<scalar_t>(), 0);\n"
        + "});\n}\n"
    )
    subprocess.run(["nvcc", *FLAGS, "-DUSE_CUDA", "-c", "cells.cu"], cwd=tmp_path, check=True)


def test_the_schemas_are_those_of_pytorch_extension_cpp(page):
    schemas = {
        "mymuladd": "(Tensor a, Tensor b, float c) -> Tensor",
        "mymul": "(Tensor a, Tensor b) -> Tensor",
        "myadd_out": "(Tensor a, Tensor b, Tensor(a!) out) -> ()",
    }
    for name, schema in schemas.items():
        found = getattr(torch.ops.extension_cpp, name).default._schema
        assert str(found) == f"extension_cpp::{name}{schema}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_the_differences_from_pytorch_extension_cpp(page, dtype):
    a = torch.arange(12, dtype=dtype).view(3, 4).T
    assert_close(page.ops.mymuladd(a, a[0], 1.0), a * a[0] + 1)
    assert_close(page.ops.mymuladd(a, a, 1.0), a * a + 1, check_stride=True)
    out = torch.empty(4, 6, dtype=dtype)[:, ::2]
    page.ops.myadd_out(a, a, out)
    assert_close(out, a + a)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        page.ops.myadd_out(a.requires_grad_(), a, out)


def test_native_code_is_included_by_marker():
    included = re.findall(r"^```\{native\} (\S+) (\S+)\n```$", PAGE, flags=re.MULTILINE)
    assert included and "```cpp" not in PAGE
    for path, marker in included:
        assert f"// [{marker}]" in (ROOT / path).read_text()
