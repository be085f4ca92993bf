"""A reader carries one project from page to page, and ends with a wheel of every operator."""

import re
import shutil
import sys

import pytest

from extension_cpp import build_info
from opwright.terminal import Terminal
from scripts.sources import ROOT
from sphinxext import cells
from sphinxext.steps import File

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="make_wheel.py needs Linux"),
]

# The kernel of the CUDA page, changed as two rows of its last table say. It adds up x.
ROWS = [
    ("T* u, T* v, int64_t n) {", "T* u, T* v, void* total, int64_t n) {"),
    ("  if (i >= n) return;  // a spare thread of the last block\n", ""),
    (
        "  const Wide a = x[i],",
        """  __shared__ Wide tile[256];
  tile[threadIdx.x] = i < n ? Wide(x[i]) : 0;
  __syncthreads();
  atomicAdd(&static_cast<Wide*>(total)[0], Wide(tile[255 - threadIdx.x]));
  if (i >= n) return;
  const Wide a = x[i],""",
    ),
    (
        "  // 4. Count",
        """  const bool is_double = x.scalar_type() == ScalarType::Double;
  Tensor sums = new_zeros(x, {1}, is_double ? ScalarType::Double : ScalarType::Float);
  // 4. Count""",
    ),
    ("v.mutable_data_ptr<T>(), n);", "v.mutable_data_ptr<T>(), sums.mutable_data_ptr(), n);"),
    (
        "CHECK();\n  return {u, v};",
        "CHECK();\n  return {torch::stable::to(sums, x.scalar_type()), v};",
    ),
]
SUM = """
import torch
from my_ops.ops import rotate
for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
    x = torch.ones(512, dtype=dtype, device="cuda")
    print(rotate(x, x, x)[0].item())
"""


def steps_of(page):
    return [step for cell in cells.read(ROOT / "tutorials" / page) for step in cell.steps]


def follow(terminal, page):
    """Save the page's files, and type the commands that change the project. The site's build has
    run the others, which install it or print something."""
    for step in steps_of(page):
        if isinstance(step, File):
            terminal.write(step.path, step.text)
        else:
            terminal.run("\n".join(re.findall(r"^(?:mkdir|echo) (?:.*\\\n)?.*", step.text, re.M)))


@pytest.fixture(scope="module")
def terminal():
    terminal = Terminal(DEBUG="1", USE_CUDA="0")
    shutil.copy(ROOT / "docs/migrating/after.cpp", terminal.folder)
    migration = re.search(r"```sh\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.S)[1]
    terminal.run(migration + "cd my-ops")
    follow(terminal, "cpp/first_cpp_operator.py")
    follow(terminal, "cpp/first_cuda_operator.py")
    return terminal


def test_the_wheel_has_the_operators_of_every_page(terminal):
    commands = [s.text for s in steps_of("ship/packaging_a_wheel.py") if not isinstance(s, File)]
    start = next(i for i, text in enumerate(commands) if "make_wheel.py" in text)
    assert " passed" in terminal.run(commands[start])
    terminal.run("pip install -q --no-deps dist/*.whl")
    names = "ops.weighted_gather, ops.clear_rows, ops.rotate, torch.ops.my_ops.cross_entropy"
    terminal.run(f"python -c 'import torch; from my_ops import ops; {names}'")
    terminal.run(commands[-1])
    assert not list(terminal.folder.glob("dist/*")), "the practice wheel could be uploaded"


@pytest.mark.exhaustive
def test_the_cuda_pages_rows_for_atomics_and_shared_memory(terminal):
    terminal.edit("csrc/cuda/rotate.cu", *ROWS)
    terminal.write("sum.py", SUM)
    with_cuda = "USE_CUDA=1 TORCH_CUDA_ARCH_LIST=7.5" if "nvcc" in build_info() else ""
    terminal.run(f"{with_cuda} pip install -q --no-build-isolation -e .")
    output = terminal.run("opwright emulate --csrc csrc --import my_ops sum.py")
    assert output.split()[:4] == ["512.0"] * 4
