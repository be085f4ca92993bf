"""The benchmark's own logic. No test here depends on a time."""

import pytest
import torch

from benchmarks import measure, tables
from benchmarks.cases import Case
from extension_cpp import ops


@pytest.fixture
def case(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # spare the compile
    return Case("rms_norm", torch.float32, (256, 1024), torch.get_num_threads(), backward=True)


def test_a_wrong_result_is_not_timed(case, monkeypatch):
    right = ops.rms_norm
    monkeypatch.setattr(ops, "rms_norm", lambda *args: right(*args) * 1.001)
    monkeypatch.setattr(measure, "interleave", lambda *args: pytest.fail("it was timed"))
    with pytest.raises(AssertionError, match="extension_cpp is wrong"):
        measure.measure(case, "cpu", rounds=3)


def test_ratios_bandwidth_and_memory(case, monkeypatch):
    times = {"extension_cpp": [1e-3, 2e-3, 9e-3], "eager": [4e-3] * 3, "inductor": [1e-3] * 3}
    monkeypatch.setattr(measure, "interleave", lambda *args: times)
    (result,) = measure.measure(case, "cpu", rounds=3)
    assert result["versus"]["eager"]["ratio"] == 0.5
    assert result["gb_per_second"] == pytest.approx(5 * 2**20 / 2e-3 / 1e9)
    assert 2 <= result["peak_mb"] < 2.5 < result["eager_peak_mb"]  # the result and its gradient
    table = tables.ratio_table([result])
    assert "| 0.50 ±" in table
    assert "| **2.00** ±" in table


def test_the_scratch_of_the_backward_does_not_grow_with_the_rows():
    def scratch(rows):
        x = torch.randn(rows, 64)
        backward = torch.ops.extension_cpp.rms_norm_backward
        return measure.peak_bytes(lambda: backward(x, x, x[0], 1e-6), "cpu") - x.nbytes

    assert 64 * 4 < scratch(40_000) == scratch(400_000)
