"""Copies of the C++ examples, changed into other operators as a reader would, and optimised."""

import re

import pytest
from sandbox import add, new

pytestmark = pytest.mark.slow

MEAN = """\
    const auto mean = sum_each_lane(column.rows, load) / Acc<T>(column.rows);
    lanes.store(y + column.segment * column.width + column.index, mean);
"""

# g++ clones `bell` for its constant argument, and would then leave it as a call that passes a
# vector in a register that the clone does not read.
HELPERS = """namespace {
template <typename V>
V bell(V x, const double& width) {
  return exp_nonpositive(-x * x * float(width)) * exp_nonpositive(-x * x * x * x);
}
template <typename V>
[[gnu::always_inline]] inline V bells(V x, V y) {
  return bell(x, 2) + bell(y, 2) + bell(x + y, 2);
}
"""

CHECKS = """
import torch
from torch.testing import assert_close
import my_ops
ops = torch.ops.my_ops

def bell(x):
    return (-2 * x**2 - x**4).exp()

for dtype in (torch.float32, torch.float64, torch.bfloat16):
    for lengths in ([1024, 1025, 0, 3, 20_000, 0], [0, 0]):
        for width in (1, 7, 33):
            x = (1 + torch.rand(sum(lengths), width)).to(dtype)
            means = ops.segment_mean(x, torch.tensor([0, *lengths]).cumsum(0))
            expected = torch.stack([part.mean(0) for part in x.double().split(lengths)])
            assert_close(means, expected.to(dtype), equal_nan=True)
    a, b = torch.randn(2, 1027, dtype=dtype)
    x, y = a.double(), b.double()
    assert_close(ops.swiglu(a, b), (x * x.sigmoid() * y).to(dtype))
    assert_close(ops.three_bells(a, b), (bell(x) + bell(y) + bell(x + y)).to(dtype))
"""


def edit(path, *edits):
    text = path.read_text()
    for pattern, replacement in edits:
        text, count = re.subn(pattern, replacement, text, count=1, flags=re.DOTALL)
        assert count, pattern
    path.write_text(text)


def test_a_segment_mean_and_elementwise_formulas_that_call_functions(env, home):
    project = new("my-ops", home / "my-ops", examples="none")
    add(project, "segment_mean", "segment_softmax")
    edit(
        project / "csrc/cpu/segment_mean.cpp",
        (r"    // Subtracting.*?\n(?=  }\);)", MEAN),
        (r"\(x, x.sizes\(\)\)", "(x, {offsets.size(0) - 1, x.size(1)})"),
    )
    add(project, "swiglu", "mymul")
    edit(
        project / "csrc/cpu/swiglu.cpp",
        ("auto x, auto y", "Acc<scalar_t> x, Acc<scalar_t> y"),
        (r"x \* y;", "x / (1 + std::exp(-x)) * y;"),
    )
    add(project, "three_bells", "mymul")
    edit(
        project / "csrc/cpu/three_bells.cpp",
        ('#include "checks.h"', '#include "checks.h"\n#include "cpu/vector_math.h"'),
        (r"namespace \{\n", HELPERS),
        (r"x \* y;", "bells(x, y);"),
    )
    env.install("-e", project)
    for capability in (None, "avx2", "default"):
        env.code(CHECKS, ATEN_CPU_CAPABILITY=capability)
