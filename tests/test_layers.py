"""The tool's imports run one way, and torch's private names stay in one file."""

import ast
import re

import pytest

from scripts.sources import ROOT

TOOL = ROOT / "src/opwright"
# A part may import itself, and the parts of later rows.
ORDER = [
    {"__main__"},
    {"cli"},
    {"exercises", "kernels", "new", "terminal", "timing"},
    {"__init__"},
    {"auditing"},
    {"emulator"},
    {"overrides"},
    {"events", "internals", "processes", "templates"},
]
ROW = {part: row for row, parts in enumerate(ORDER) for part in parts}
# Private names that are not torch's: those of namedtuple, and of Triton.
NOT_TORCHS = {"_replace", "_emulated", "_pack_args"}


def imported(tree):
    """The full name of all that a module imports, inside its functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import hides which part it names"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def wrong_imports(part, tree):
    for name in imported(tree):
        package, other = [*name.split("."), ""][:2]
        other = other if other in ROW else "__init__"
        if package.startswith("extension_") or (
            package == "opwright" and other != part and ROW[other] <= ROW[part]
        ):
            yield name


def private_names(tree):
    """What is named with an underscore, on anything but `self`, in code or in a string."""
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    for name in map(str, [*imported(tree), *texts]):
        if re.fullmatch(r"functorch\..*|torch(\.\w+)*\._[^_][\w.]*", name):
            yield name
    for node in ast.walk(tree):
        is_private = isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)
        if is_private and ast.unparse(node.value) != "self" and node.attr not in NOT_TORCHS:
            yield ast.unparse(node)


@pytest.fixture(scope="module")
def modules():
    return {path.relative_to(TOOL): ast.parse(path.read_text()) for path in TOOL.rglob("*.py")}


def test_imports_run_one_way(modules):
    wrong = [
        f"{path} imports {name}"
        for path, tree in modules.items()
        for name in wrong_imports(path.parts[0].removesuffix(".py"), tree)
    ]
    assert wrong == []


def test_torchs_private_names_are_in_the_leaf(modules):
    users = {str(path) for path, tree in modules.items() if any(private_names(tree))}
    replacers = ("emulator/device/", "emulator/program/", "emulator/triton/adapter.py")
    assert {path for path in users if not path.startswith(replacers)} == {"internals.py"}


@pytest.mark.parametrize(
    "line",
    [
        "from opwright.kernels.watch import Run",
        "def f():\n    from opwright import auditing",
        "from opwright import audit",
        "import extension_cpp",
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "op._schema",
        "import_module('torch._C')",
    ],
)
def test_the_rules_notice_a_breach(line):
    assert [*wrong_imports("emulator", ast.parse(line)), *private_names(ast.parse(line))]
