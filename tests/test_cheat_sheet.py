"""The cheat sheet's code runs, and its tables agree with the installed torch."""

import re
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Optional

import pytest
import torch
from torch.testing import assert_close
from torchgen import local, model
from torchgen.api import dispatcher

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[1] / "docs" / "cheat_sheet.md").read_text(encoding="utf-8")
NAMES = {"torch": torch, "Tensor": torch.Tensor, "Optional": Optional, "Sequence": Sequence}


def table(heading):
    """The rows of the table under a heading, without their backticks."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    lines = [line.replace("`", "") for line in section.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]
    assert rows, f"no table under {heading!r}"
    return rows


def infer(argument, result):
    def function(x): ...

    function.__annotations__ = {"x": eval(argument, NAMES), "return": eval(result, NAMES)}
    return torch.library.infer_schema(function, mutates_args=())


@pytest.fixture(scope="module")
def sheet():
    """Run the page's Python blocks, checks included, and return what they define."""
    if torch.__version__ < "2.13":
        pytest.skip("the cheat sheet uses Tag.inplace and Tag.out, which need torch 2.13")
    names = {"__name__": __name__}
    for block in re.finditer(r"^```python\n(.*?)^```", PAGE, flags=re.MULTILINE | re.DOTALL):
        padding = "\n" * PAGE.count("\n", 0, block.start(1))  # so tracebacks give the page's lines
        exec(compile(padding + block[1], "cheat_sheet.md", "exec"), names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize(("annotation", "schema", "cpp"), table("Argument types"))
def test_argument_types(annotation, schema, cpp):
    other_spelling = re.sub(r"Optional\[(.*)\]", r"\1 | None", annotation)
    for spelling in (annotation, other_spelling.replace("Sequence", "list")):
        assert infer(spelling, "None") == f"({schema} x) -> ()"

    # PyTorch's own code generator says which C++ type a kernel receives.
    with local.parametrize(
        use_const_ref_for_mutable_tensors=False, use_ilistref_for_tensor_lists=False
    ):
        generated = dispatcher.argumenttype_type(model.Type.parse(schema), mutable=False, binds="x")
    spelled = generated.cpp_type().replace("::std", "std").replace(" &", "&")
    assert spelled.replace("c10::string_view", "std::string_view") == cpp  # an older alias


@pytest.mark.parametrize("annotation", ["tuple[int, int]", "dict[str, int]", "type(len)"])
def test_refused_argument_types(annotation):
    with pytest.raises(ValueError, match="unsupported type"):
        infer(annotation, "None")


@pytest.mark.parametrize(("annotation", "schema"), table("Return types"))
def test_return_types(annotation, schema):
    assert infer("Tensor", annotation) == f"(Tensor x) -> {schema}"


@pytest.mark.parametrize(("schema", "meaning"), table("Schema syntax"))
def test_schema_syntax(schema, meaning):
    parsed = torch._C.parse_schema(schema)
    written = [argument.name for argument in parsed.arguments if argument.is_write]
    assert written == re.findall(r"Writes to (\w+)", meaning)
    assert any(result.alias_info for result in parsed.returns) == ("returns it" in meaning)


def test_dispatch_keys_are_listed_in_the_order_of_a_call():
    keys = [row[0].split(", ") for row in table("Dispatch keys")]
    assert all(hasattr(torch.DispatchKey, key) for row in keys for key in row)
    # Autograd is an alias for one key on each device.
    layers = [
        getattr(torch.DispatchKey, row[0].replace("Autograd", "AutogradCPU")) for row in keys[:5]
    ]
    for earlier, later in zip(layers, layers[1:], strict=False):
        assert torch.DispatchKeySet(earlier).add(later).highestPriorityTypeId() == earlier


def test_both_kernels_of_the_first_operator_agree(sheet):
    x = torch.rand(3, 4).T
    with sheet.power.set_kernel_enabled("cpu", False):
        general = sheet.power(x, 3.0)
    assert_close(general, x**3)
    assert_close(sheet.power(x, 3.0), general, check_stride=True)


def test_mutating_operators(sheet):
    x, out = torch.ones(3), torch.empty(3)
    assert sheet.double_(x) is x
    assert sheet.double_out(x, out=out) is out
    sheet.clear(x)
    assert (x.tolist(), out.tolist()) == ([0, 0, 0], [4, 4, 4])
    torch.library.opcheck(sheet.clear, (torch.ones(3),))
    torch.library.opcheck(sheet.double_, (torch.ones(3),))
    torch.library.opcheck(sheet.double_out, (torch.ones(3),), {"out": out})


def test_data_dependent_size(sheet):
    x = torch.tensor([1.0, -2.0, 3.0])
    assert sheet.positives(x).tolist() == [1, 3]
    torch.library.opcheck(sheet.positives, (x,))


def test_rules_registered_by_name(sheet):
    x = torch.randn(3, 4, dtype=torch.float64).T.requires_grad_()
    torch.library.opcheck(sheet.negate, (x,))
    assert torch.autograd.gradcheck(sheet.negate, (x,))
    assert_close(torch.vmap(sheet.negate, in_dims=1)(x), -x.T)
    with torch.autocast("cpu"):
        assert sheet.negate(x.bfloat16()).dtype == torch.float32


def test_define_only_warns_of_a_missing_backward():
    library = torch.library.Library("sheet_test", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: 2 * x.detach(), "CPU")
    x = torch.ones(1, requires_grad=True)
    with pytest.warns(UserWarning, match="an autograd kernel was not registered"):
        (torch.ops.sheet_test.twice(x) + x).backward()
    assert x.grad == 1  # The true gradient is 3.
