"""An edited rule takes effect in the next process, with the compiler's caches on."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys

import nbclient
import nbformat
import pytest
from sampling import sampled

from scripts.sources import ROOT

pytestmark = pytest.mark.slow

# A server compiles in a thread of its own, and may set a tag of its own after the import.
PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
import torch
from torch._dynamo.utils import counters
from {template} import ops

def gradient():
    torch.compiler.config.cache_key_tag = "my model"
    torch.compiler.reset()
    x = torch.full((4,), 3.0, requires_grad=True)
    torch.compile(lambda x: ops.{call})(x).backward(torch.ones(4))
    return x.grad[0].item()

with ThreadPoolExecutor(1) as pool:
    results = [pool.submit(gradient).result() for _ in range(2)]
print(*results, counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.fixture(autouse=True)
def a_users_settings(tmp_path, monkeypatch):
    for name in [name for name in os.environ if re.match("TORCH.*CACHE", name)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # saves a search for vector instructions
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def run(*arguments, cwd):
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.strip()


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "template", sampled(["extension_cpp", "extension_triton"], "extension_cpp")
)
def test_an_edited_backward(tmp_path, template):
    if template == "extension_triton" and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    package = shutil.copytree(ROOT / template / "src" / template, tmp_path / template)
    program = PROGRAM.format(template=template, call="mymuladd(x, x.detach(), 0.5)")
    assert run("-c", program, cwd=tmp_path) == "3.0 3.0 1"  # the second call comes from the cache
    edit(package / "ops/mymuladd.py", "else grad * b", "else 5 * grad * b")
    assert run("-c", program, cwd=tmp_path) == "15.0 15.0 1"


def test_another_library_gives_another_key(tmp_path):
    package = shutil.copytree(ROOT / "extension_aten/src", tmp_path / "src") / "extension_aten"
    program = "import torch, extension_aten; print(torch.compiler.config.cache_key_tag)"
    before = run("-c", program, cwd=package.parent)
    with (package / "libextension_aten.so").open("ab") as library:
        library.write(b"\0")
    assert before and run("-c", program, cwd=package.parent) not in ("", before)


@pytest.mark.exhaustive
def test_a_rebuilt_backward(tmp_path, monkeypatch):
    """The library before the edit is the one that is installed, so only the edit is compiled."""
    unwanted = shutil.ignore_patterns("build", "*mymuladd*", "*mynormal*")
    project = shutil.copytree(ROOT / "extension_aten", tmp_path / "project", ignore=unwanted)
    listing = project / "src/extension_aten/ops.py"
    listing.write_text(re.sub(r"(?m)^my(muladd|normal):.*", "", listing.read_text()))
    program = PROGRAM.format(template="extension_aten", call="mysquare(x)")
    assert run("-c", program, cwd=project / "src") == "6.0 6.0 1"
    edit(project / "csrc/mysquare.cpp", ".mul(2)", ".mul(5)")
    monkeypatch.setenv("DEBUG", "1")  # which compiles sooner
    run("setup.py", "build_ext", "--inplace", cwd=project)
    assert run("-c", program, cwd=project / "src") == "15.0 15.0 1"


# The lessons' lines, before an operator whose every step is itself, so that no C++ is compiled.
LESSON = (ROOT / "tutorials/python/first_operator.py").read_text()
ONE_FILE = re.search(r"^import hashlib\n.*?^torch.compiler.reset\(\)", LESSON, re.M | re.S)[0]
ONE_FILE = f"""import torch
{ONE_FILE}

@torch.library.custom_op("mine::scale", mutates_args=())
def scale(x: torch.Tensor, factor: int) -> torch.Tensor:
    return x * factor

scale.register_fake(lambda x, factor: torch.empty_like(x))
scale.register_autograd(lambda ctx, grad: (scale(grad, FACTOR), None))
"""
TRAIN = """
x = torch.ones(1, requires_grad=True)
torch.compile(lambda x: scale(x, 3))(x).backward()
print(int(x.grad))
"""


@pytest.mark.exhaustive
def test_the_lessons_remedy_in_a_script(tmp_path):
    for factor in "23":
        (tmp_path / "mine.py").write_text(ONE_FILE.replace("FACTOR", factor) + TRAIN)
        assert run("mine.py", cwd=tmp_path) == factor


def test_the_lessons_remedy_in_a_notebook(tmp_path):
    sources = [cell for factor in "23" for cell in (ONE_FILE.replace("FACTOR", factor), TRAIN)]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert [output.text for output in outputs if output.get("name") == "stdout"] == ["2\n", "3\n"]
