"""The code of docs/migrating.md runs, and what the page says about it holds."""

import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")


def binding():
    """Stands for a pybind11 module: it reads memory in order, where PyTorch cannot follow."""

    def memory(x):
        assert x.is_contiguous()
        return x.detach().numpy()

    module = ModuleType("my_binding")
    module.cube = torch.compiler.disable(lambda x: torch.as_tensor(memory(x) ** 3))
    module.cube_backward = torch.compiler.disable(
        lambda grad, x: torch.as_tensor(3 * memory(grad) * memory(x) ** 2)
    )
    return module


@pytest.fixture(scope="module")
def page():
    """Run the page's Python blocks, checks included, and return what they define."""
    names = {"__name__": __name__}
    sys.modules["my_binding"] = binding()
    for block in re.finditer(r"^```python\n(.*?)^```", PAGE, flags=re.MULTILINE | re.DOTALL):
        padding = "\n" * PAGE.count("\n", 0, block.start(1))  # so tracebacks give the page's lines
        exec(compile(padding + block[1], "migrating.md", "exec"), names)
    yield SimpleNamespace(**names)
    del sys.modules["my_binding"]


@pytest.fixture
def x():
    return torch.randn(4, 3, dtype=torch.float64).T.requires_grad_()


def compiled(function):
    torch.compiler.reset()
    return torch.compile(lambda x: function(x), backend="aot_eager", fullgraph=True)


def value_and_gradient(function, x):
    y = function(x)
    return y, torch.autograd.grad(y, x, x.detach().cos())


def test_the_class_is_right_but_does_not_compile(page, x):
    assert_close(value_and_gradient(page.Cube.apply, x), value_and_gradient(lambda x: x**3, x))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(page.Cube.apply)(x)


def test_the_operators_match_the_class_and_compile(page, x):
    for function in (page.cube, compiled(page.cube)):
        assert_close(value_and_gradient(function, x), value_and_gradient(page.Cube.apply, x))
    assert torch.autograd.gradcheck(page.cube, x)
    torch.library.opcheck(page.cube, (x,))
    torch.library.opcheck(page.cube_backward, (x.detach(), x.detach()))


def test_forward_mode_is_lost(page, x):
    assert not torch.func.jvp(page.cube, (x.detach(),), (torch.ones_like(x),))[1].any()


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
