"""The cheat sheet's code runs, and its tables agree with the installed torch."""

import contextlib
import copy
import os
import re
import shlex
import subprocess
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

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "cheat_sheet.md").read_text(encoding="utf-8")
NAMES = {"torch": torch, "Tensor": torch.Tensor, "Optional": Optional, "Sequence": Sequence}


def table(heading):
    """The rows of the table under a heading, without their backticks."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n##")[0]
    lines = [line.replace("`", "") for line in section.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]
    assert rows, f"no table under {heading!r}"
    return rows


def infer(argument, result, mutates_args=()):
    def function(x): ...

    function.__annotations__ = {"x": eval(argument, NAMES), "return": eval(result, NAMES)}
    return torch.library.infer_schema(function, mutates_args=mutates_args)


def block(heading):
    """The Python block under a heading, padded so that a traceback gives the page's lines."""
    found = re.compile(r"^```python\n(.*?)^```", re.M | re.S).search(
        PAGE, PAGE.index(f"## {heading}\n")
    )
    return "\n" * PAGE.count("\n", 0, found.start(1)) + found[1]


@contextlib.contextmanager
def alone(heading):
    """Run a block with no name and no operator from another, and yield what it defines."""
    if torch.__version__ < "2.13":
        pytest.skip("the cheat sheet uses Tag.inplace and Tag.out, which need torch 2.13")
    assert not [name for name in torch._C._dispatch_get_all_op_names() if "sheet::" in name]
    names = {"__name__": __name__}
    try:
        exec(compile(block(heading), "cheat_sheet.md", "exec"), names)
        yield SimpleNamespace(**names)
    finally:
        for op in names.values():
            if isinstance(op, torch.library.CustomOpDef):
                op._lib._destroy()
                torch._library.custom_ops.OPDEFS.pop(op._qualname)
        for library in [lib for lib in torch.library._keep_alive if lib.ns == "sheet"]:
            library._destroy()
            torch.library._keep_alive.remove(library)


WITH_BLOCKS = [
    section.split("\n")[0]
    for section in re.split(r"\n#+ (?=.*\n\n)", PAGE)
    if "```python" in section
]


def test_every_block_is_run():
    assert len(WITH_BLOCKS) == PAGE.count("```python")


@pytest.mark.parametrize("heading", WITH_BLOCKS)
def test_a_block_runs_alone(heading):
    with alone(heading):
        assert max(map(len, block(heading).splitlines())) <= 100


@pytest.mark.parametrize(("annotation", "schema"), table("Argument types"))
def test_argument_types(annotation, schema):
    other_spelling = re.sub(r"Optional\[(.*?)\]", r"\1 | None", annotation)
    for spelling in (annotation, other_spelling.replace("Sequence", "list")):
        assert infer(spelling, "None") == f"({schema} x) -> ()"


@pytest.mark.parametrize("annotation", ["tuple[int, int]", "dict[str, int]", "type(len)"])
def test_refused_argument_types(annotation):
    with pytest.raises(ValueError, match="unsupported type"):
        infer(annotation, "None")


@pytest.mark.parametrize(("annotation", "schema"), table("Return types"))
def test_return_types(annotation, schema):
    assert infer("Tensor", annotation) == f"(Tensor x) -> {schema}"


def test_an_optional_result_is_refused():
    with pytest.raises(ValueError, match="unsupported type"):
        infer("Tensor", "Optional[Tensor]")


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
        getattr(torch.DispatchKey, row[0].replace("Autograd", "AutogradCPU")) for row in keys[:6]
    ]
    for earlier, later in zip(layers, layers[1:], strict=False):
        assert torch.DispatchKeySet(earlier).add(later).highestPriorityTypeId() == earlier


def test_the_first_operator():
    with alone("One operator, with its rules") as sheet:
        x = torch.rand(3, 4).T
        with sheet.power.set_kernel_enabled("cpu", False):
            general = sheet.power(x, 3.0)
        assert_close(general, x**3)
        assert_close(sheet.power(x, 3.0), general, check_stride=True)

        # The page's checks, on this operator in place of the short form that they come with.
        checks = block("Checks").split("# The checks start here.")[1]
        exec(checks, {"torch": torch, "assert_close": assert_close, "power": sheet.power})


def test_mutating_operators():
    with alone("Mutation") as sheet:
        x, out = torch.ones(3), torch.empty(3)
        assert sheet.double_(x) is x
        assert sheet.double_out(x, out=out) is out
        sheet.clear(x)
        assert (x.tolist(), out.tolist()) == ([0, 0, 0], [4, 4, 4])
        torch.library.opcheck(sheet.clear, (torch.ones(3),))
        torch.library.opcheck(sheet.double_, (torch.ones(3),))
        torch.library.opcheck(sheet.double_out, (torch.ones(3),), {"out": out})

        xs, count = [torch.ones(1), torch.ones(2)], torch.zeros(())
        torch.library.opcheck(sheet.clear_all, (xs, count))
        torch.library.opcheck(sheet.clear_all, (xs, None))
        sheet.clear_all(xs, count)
        assert (torch.cat(xs).tolist(), count) == ([0, 0, 0], 2)
        assert "(Tensor(a0!)[] xs, Tensor(a1!)? count)" in str(sheet.clear_all._opoverload._schema)


def test_data_dependent_size():
    with alone("An output size that depends on values") as sheet:
        x = torch.tensor([1.0, -2.0, 3.0])
        assert sheet.positives(x).tolist() == [1, 3]
        torch.library.opcheck(sheet.positives, (x,))


def test_rules_registered_by_name():
    with alone("Registering by name") as sheet:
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


# Lists, optional tensors and writes

KINDS = table("Lists, optional tensors and writes")


@pytest.mark.parametrize(("schema", "annotation", "mutates_args"), KINDS)
def test_what_gives_each_kind_of_tensor_argument(schema, annotation, mutates_args):
    if annotation.startswith("There is none"):
        assert schema == "Tensor[]?"
        with pytest.raises(ValueError, match="unsupported type"):
            infer("Optional[Sequence[Tensor]]", "None")
    else:
        inferred = infer(annotation, "None", eval(mutates_args))
        assert inferred == f"({schema.replace('a!', 'a0!')} x) -> ()"


def tensors_in(argument):
    items = argument if isinstance(argument, list) else [argument]
    return [item for item in items if item is not None]


@pytest.fixture
def adder():
    """Makes `add(y, x)` for a type of x. It sums every tensor, and increments those it may."""
    with torch.library._scoped_library("sheet_kinds", "DEF") as library:

        def make(kind):
            def kernel(y, x):
                for tensor in tensors_in(x) if "!" in kind else []:
                    tensor.add_(1)
                return sum(tensors_in(x), y.clone())

            library.define(f"add(Tensor y, {kind} x) -> Tensor")
            library.impl("add", kernel, "CPU")
            op = torch.ops.sheet_kinds.add.default
            torch.library.register_fake(op, lambda y, x: torch.empty_like(y), lib=library)
            return op, library

        yield make


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def example(kind, a, b):
    return ([a, None, b] if "?[]" in kind else [a, b]) if "[]" in kind else a


@pytest.mark.parametrize("kind", [row[0] for row in KINDS])
def test_each_kind_compiles(kind, adder):
    op, _ = adder(kind)

    def call(y, a, b):
        return op(y, example(kind, a, b)), op(y, None) if kind.endswith("?") else y, a, b

    def inputs():
        return [torch.full((2,), value) for value in (1.0, 10.0, 100.0)]

    assert_close(compiled(call)(*inputs()), call(*inputs()))


@pytest.mark.parametrize("kind", [row[0] for row in KINDS if "!" in row[0]])
def test_a_written_kind_takes_no_formula(kind, adder):
    op, library = adder(kind)
    with pytest.raises(RuntimeError, match="non-functional operator"):
        torch.library.register_autograd(op, lambda ctx, grad: (grad, None), lib=library)


def test_a_none_in_a_list_hides_its_tensors_from_autograd(adder):
    op, library = adder("Tensor?[]")
    torch.library.register_autograd(op, lambda ctx, grad: (grad, [grad, grad]), lib=library)
    y, x = torch.ones(()), torch.ones((), requires_grad=True)
    assert torch.autograd.grad(op(y, [x, x]), x)[0] == 2
    assert not op(y, [x, None]).requires_grad


def test_an_optional_list_hides_its_tensors_from_the_dispatcher(adder):
    op, library = adder("Tensor[]?")
    torch.library.register_vmap(op, lambda info, in_dims, y, x: (op(y, x), 0), lib=library)
    with pytest.raises(RuntimeError, match="INTERNAL ASSERT"):
        torch.vmap(lambda x: op(torch.ones(()), [x]))(torch.ones(2))
    library.define("only(Tensor[]? x) -> ()")
    library.impl("only", lambda x: None, "CPU")
    with pytest.raises(NotImplementedError, match="no tensor arguments"):
        torch.ops.sheet_kinds.only([torch.ones(1)])


def test_a_written_list_with_a_none_does_not_compile(adder):
    op, _ = adder("Tensor(a!)?[]")
    assert compiled(lambda y, x: op(y, [x]))(torch.ones(1), torch.ones(1)) == 3
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        compiled(lambda y, x: op(y, [x, None]))(torch.ones(1), torch.ones(1))


@pytest.mark.parametrize("kind", ["Tensor[]", "Tensor?[]"])
def test_a_list_needs_a_vmap_rule(kind, adder):
    op, library = adder(kind)
    batched = torch.vmap(lambda x: op(x, [x, x]))
    with pytest.raises(RuntimeError, match="Batching rule not implemented"):
        batched(torch.ones(2))
    torch.library.register_vmap(op, lambda info, in_dims, y, x: (op(y, x), 0), lib=library)
    assert batched(torch.ones(2)).tolist() == [3, 3]


# The C++ columns: one kernel for each cell, compiled with the type that the page gives

ARGUMENTS, RESULTS = table("Arguments in C++"), table("Results in C++")
NO_TYPE = "There is none"


def one(value):
    return torch.tensor([float(value)])


# For each schema type: what a kernel computes from its `x`, and pairs of argument and result.
READS = {
    "Tensor": ("read(x)", [(one(2), 2)]),
    "Tensor?": ("x ? read(*x) : -1", [(one(2), 2), (None, -1)]),
    "Tensor[]": ("read(x[1])", [([one(2), one(3)], 3)]),
    "Tensor?[]": ("read_optional(x[1])", [([None, one(3)], 3), ([one(2), None], -1)]),
    "Tensor[]?": ("x ? read((*x)[1]) : -1", [([one(2), one(3)], 3), (None, -1)]),
    "Tensor(a!)": ("write(x)", [(one(2), 7)]),
    "Tensor(a!)?": ("x ? write(*x) : -1", [(one(2), 7), (None, -1)]),
    "Tensor(a!)[]": ("write(x[1])", [([one(2), one(3)], 7)]),
    "int": ("x", [(2**40, 2**40)]),
    "int[]": ("x[1]", [([2, 3], 3)]),
    "SymInt": ("plain(x)", [(2**40, 2**40)]),
    "SymInt[]": ("plain(x[1])", [([2, 3], 3)]),
    "float": ("x", [(0.1, 0.1)]),
    "float?": ("x.value_or(-1)", [(0.1, 0.1), (None, -1)]),
    "float[]": ("x[1]", [([0.1, 0.2], 0.2)]),
    "bool": ("x", [(True, 1), (False, 0)]),
    "str": ('x == "mean"', [("mean", 1), ("sum", 0)]),
    "Scalar": ("x.toDouble()", [(2, 2), (0.1, 0.1)]),
    "ScalarType": ("x == decltype(x)::Half", [(torch.float16, 1), (torch.float32, 0)]),
    "Device": ("x.is_cuda() ? x.index() : -1", [(torch.device("cuda", 3), 3), ("cpu", -1)]),
}
# For each result type: what a kernel returns, given a tensor `t` that holds 2, and what arrives.
RETURNS = {
    "Tensor": ("t", one(2)),
    "(Tensor, Tensor)": ("{t, t}", (one(2), one(2))),
    "Tensor[]": ("{t, t, t}", [one(2)] * 3),
    "int": ("int64_t{1} << 40", 2**40),
    "SymInt": ("int64_t{1} << 40", 2**40),
    "float": ("0.1", 0.1),
    "bool": ("true", True),
    "Scalar": ("0.1", 0.1),
    "()": ("", None),
}
HELPERS = """
static double read(const Tensor& t) { return *t.const_data_ptr<float>(); }
static double read_optional(const std::optional<Tensor>& t) { return t ? read(*t) : -1; }
static double write(const Tensor& t) { return *t.mutable_data_ptr<float>() = 7; }
"""
PRELUDES = {
    "aten": """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
using at::Tensor;
static int64_t plain(const c10::SymInt& x) { return x.expect_int(); }
#define KERNEL(f) f
#define DEFINITIONS TORCH_LIBRARY(sheet_aten, m)
#define KERNELS TORCH_LIBRARY_IMPL(sheet_aten, CPU, m)
""",
    "stable": """
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
using torch::stable::Tensor;
static int64_t plain(int64_t x) { return x; }
#define KERNEL(f) TORCH_BOX(f)
#define DEFINITIONS STABLE_TORCH_LIBRARY(sheet_stable, m)
#define KERNELS STABLE_TORCH_LIBRARY_IMPL(sheet_stable, CPU, m)
""",
}


@pytest.fixture(scope="module", params=PRELUDES)
def native(request, tmp_path_factory):
    """One column's kernels, compiled and loaded: argument0, result0 and so on, by row."""
    abi = request.param
    column = 1 if abi == "aten" else 2
    kernels = {}  # name: (schema, C++)
    # Where the page gives no type, try a double, to show that the schema itself is refused.
    for row, cells in enumerate(ARGUMENTS):
        cpp, body = (
            ("double", "x") if cells[column] == NO_TYPE else (cells[column], READS[cells[0]][0])
        )
        kernels[f"argument{row}"] = (
            f"(Tensor t, {cells[0]} x) -> float",
            f"double argument{row}(const Tensor& t, {cpp} x) {{ return {body}; }}",
        )
    for row, cells in enumerate(RESULTS):
        cpp = cells[column].replace(NO_TYPE, "double")
        kernels[f"result{row}"] = (
            f"(Tensor t) -> {cells[0]}",
            f"{cpp} result{row}(const Tensor& t) {{ return {RETURNS[cells[0]][0]}; }}",
        )
    if abi == "stable":
        kernels["mistyped"] = (
            "(Tensor t, int x) -> float",
            "double mistyped(const Tensor& t, double x) { return x; }",
        )
    lines = [PRELUDES[abi], HELPERS, *(f"static {code}" for _, code in kernels.values())]
    lines += [
        "DEFINITIONS {",
        *(f'm.def("{n}{schema}");' for n, (schema, _) in kernels.items()),
        "}",
    ]
    lines += ["KERNELS {", *(f'm.impl("{name}", KERNEL(&{name}));' for name in kernels), "}"]

    folder, installed = tmp_path_factory.mktemp(abi), Path(torch.__file__).parent
    (folder / "ops.cpp").write_text("\n".join(lines))
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{installed}/include"]
    if abi == "stable":
        setup = (ROOT / "extension_cpp" / "setup.py").read_text()
        flags.append(re.search(r"-DTORCH_TARGET_VERSION=\w+", setup)[0])
        major, minor = bytes.fromhex(flags[-1].split("0x")[1])[:2]
        assert f"`TORCH_TARGET_VERSION` of {major}.{minor}," in PAGE
    libraries = [f"-L{installed}/lib", "-lc10", "-ltorch_cpu"]
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    subprocess.run(
        [*compiler, *flags, "ops.cpp", "-o", "ops.so", *libraries], cwd=folder, check=True
    )
    torch.ops.load_library(folder / "ops.so")
    return SimpleNamespace(ops=getattr(torch.ops, f"sheet_{abi}"), column=column)


def test_every_schema_type_has_a_row_for_cpp():
    python_rows = [row[1] for row in table("Argument types")] + [row[0] for row in KINDS]
    assert set(python_rows) <= {row[0] for row in ARGUMENTS}
    assert {row[1] for row in table("Return types")} <= {row[0] for row in RESULTS}


@pytest.mark.parametrize("row", range(len(ARGUMENTS)), ids=[row[0] for row in ARGUMENTS])
def test_a_cpp_kernel_receives_its_argument(native, row):
    schema, op = ARGUMENTS[row][0], getattr(native.ops, f"argument{row}")
    for argument, expected in copy.deepcopy(READS[schema][1]):
        if ARGUMENTS[row][native.column] == NO_TYPE:
            with pytest.raises(RuntimeError, match="Not yet supported"):
                op(one(0), argument)
            continue
        assert op(one(0), argument) == expected
        if "!" in schema and argument is not None:
            assert tensors_in(argument)[-1] == 7


@pytest.mark.parametrize("row", range(len(RESULTS)), ids=[row[0] for row in RESULTS])
def test_a_cpp_kernel_returns_its_result(native, row):
    op, expected = getattr(native.ops, f"result{row}"), RETURNS[RESULTS[row][0]][1]
    if RESULTS[row][native.column] == NO_TYPE:
        with pytest.raises(RuntimeError, match="Not yet supported"):
            op(one(2))
    else:
        result = op(one(2))
        assert (type(result), result) == (type(expected), expected)


@pytest.mark.parametrize("native", ["stable"], indirect=True)
def test_the_stable_abi_does_not_compare_types(native):
    assert native.ops.mistyped(one(0), 3) != 3


@pytest.mark.parametrize(("schema", "cpp"), [row[:2] for row in ARGUMENTS if row[0] != "Tensor[]?"])
def test_aten_types_are_those_of_pytorchs_code_generator(schema, cpp):  # which lacks Tensor[]?
    with local.parametrize(
        use_const_ref_for_mutable_tensors=False, use_ilistref_for_tensor_lists=False
    ):
        generated = dispatcher.argumenttype_type(
            model.Type.parse(schema.replace("(a!)", "")), mutable=schema == "Tensor(a!)", binds="x"
        )
    spelled = generated.cpp_type().replace("::std", "std").replace(" &", "&")
    spelled = spelled.replace("c10::string_view", "std::string_view")  # an older alias
    assert re.sub(r"at::Tensor\b", "Tensor", spelled) == cpp
