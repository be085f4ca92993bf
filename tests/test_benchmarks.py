"""The benchmark's own logic. No test here depends on a time."""

from dataclasses import replace

import pytest
import torch

from benchmarks import measure, run, tables
from benchmarks.cases import Case, cases
from benchmarks.rivals import rivals
from extension_cpp import ops
from opwright import timing


def measured(monkeypatch, times):
    def compare(rivals, **_):
        return timing.Timings(times, dict.fromkeys(rivals, 7))

    monkeypatch.setattr(timing, "compare", compare)


@pytest.fixture
def case(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # spare the compile
    return Case("rms_norm", torch.float32, (256, 1024), torch.get_num_threads(), backward=True)


def test_a_wrong_result_is_not_timed(case, monkeypatch):
    right = ops.rms_norm
    monkeypatch.setattr(ops, "rms_norm", lambda *args: right(*args) * 1.001)
    monkeypatch.setattr(timing, "compare", lambda *args, **_: pytest.fail("it was timed"))
    with pytest.raises(AssertionError, match="extension_cpp is wrong"):
        measure.measure(case, "cpu", rounds=3)


def test_ratios_bandwidth_and_memory(case, monkeypatch):
    times = {"extension_cpp": [1.5e-3, 2e-3, 9e-3], "eager": [4e-3] * 3, "inductor": [1e-3] * 3}
    measured(monkeypatch, times)
    (result,) = measure.measure(case, "cpu", rounds=3)
    assert result["versus"]["eager"]["ratio"] == 0.5
    assert result["gb_per_second"] == pytest.approx(5 * 2**20 / 2e-3 / 1e9)
    assert 2 <= result["peak_mb"] < 2.5 < result["eager_peak_mb"]  # the result and its gradient
    table = tables.ratio_table([result])
    assert "| 0.50\N{NO-BREAK SPACE}±" in table
    assert "| **2.00**\N{NO-BREAK SPACE}±" in table
    assert "| 7 (7) " in table  # page faults
    result["versus"]["inductor"]["low"] = 0.9  # the rounds disagree on who wins
    assert "**2.00**" not in tables.ratio_table([result])


def test_a_time_that_was_not_steady_is_not_shown(case, monkeypatch, tmp_path):
    monkeypatch.setattr(run, "cases", lambda *args: [case])
    measured(monkeypatch, {"extension_cpp": [1e-3] * 3, "eager": [4e-3] * 3})
    assert "±0.00 | busy " in run.run("cpu", True, tmp_path)
    assert (tmp_path / "results.png").exists()

    measured(monkeypatch, {"eager": [4e-3] * 3, "inductor": [1e-3] * 3})
    text = run.run("cpu", True, tmp_path)
    assert "too busy" in text and "rms_norm" in text and "|" not in text
    assert not (tmp_path / "results.png").exists()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_rivals_of_each_kind_of_case_agree(device, case):
    kinds = {(c.operator, c.backward, c.cache, c.segment): c for c in cases(device, short=False)}
    for each in kinds.values():
        if each.operator != "attention":  # it has no CPU kernel
            steps, expected = rivals(replace(each, shape=(64, 24)), "cpu")
            assert {"extension_cpp", "eager"} <= steps.keys()
            for name in steps.keys() - {"limit", "dense"}:
                measure.check(name, steps[name](), expected)


def test_the_scratch_of_the_backward_does_not_grow_with_the_rows():
    def scratch(rows):
        x = torch.randn(rows, 64)
        backward = torch.ops.extension_cpp.rms_norm_backward
        return measure.peak_bytes(lambda: backward(x, x, x[0], 1e-6), "cpu") - x.nbytes

    assert 64 * 4 < scratch(40_000) == scratch(400_000)
