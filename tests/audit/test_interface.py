"""Options, outcomes, the report, bad use, and what the audit leaves behind."""

import json
import logging
import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from audit_operators import operator, randn, sin, sin_backward
from sampling import sampled

from opwright import audit, audit_tests
from opwright.auditing.checks import CHECKS

aten = torch.ops.aten
X = randn(4, 8)
SIN = operator(sin, backward=sin_backward)
SOME = ["reference", "layouts", "forward_ad", "vmap"]


@pytest.fixture(scope="module")
def report():
    return audit(SIN, [(X,)], only=SOME)


def test_four_outcomes_are_kept_apart(report):
    assert [report.outcomes[name] for name in SOME] == [
        "not run",
        "passed",
        "failed",
        "unsupported",
    ]
    assert list(report.outcomes) == list(CHECKS)
    assert [failure.check for failure in report.failures] == ["forward_ad"]
    assert not report.ok and not report
    assert 'ignore=["forward_ad"]' in report["forward_ad"].hint
    with pytest.raises(KeyError, match="no check named 'jvp'"):
        report["jvp"]


def test_text_html_and_json(report):
    text = str(report)
    assert "NOT OK (1 failed, 1 passed, 1 unsupported" in text
    assert all(label in text for label in ("input:", "expected:", "actual:", "hint:"))
    assert max(map(len, text.splitlines())) <= 100
    assert "ignore=[&quot;forward_ad&quot;]" in report._repr_html_()
    data = json.loads(report.to_json())
    assert data["ok"] is False
    assert {f["check"]: f["outcome"] for f in data["findings"]} == report.outcomes


def test_ignore_accepts_a_failure_and_still_shows_it():
    report = audit(SIN, [(X,)], only=SOME, ignore=["forward_ad"])
    assert report.ok and report["forward_ad"].ignored
    assert "silently gives a zero derivative" in str(report)


def test_require_fails_what_is_unsupported_or_not_run():
    report = audit(SIN, [(X,)], only=(), require=["vmap", "reference", "layouts"])
    assert [failure.check for failure in report.failures] == ["reference", "vmap"]


def test_a_check_that_depends_on_a_missing_backward_does_not_pass():
    checks = ["backward", "backward_layouts", "saved_tensors", "double_backward"]
    outcomes = audit(operator(sin), [(X,)], only=checks).outcomes
    assert [outcomes[name] for name in checks] == ["unsupported", *["not run"] * 3]


def test_tolerance_can_be_raised():
    rough = operator(lambda x: sin(x) * 1.005)
    assert not audit(rough, [(X,)], torch.sin, only="reference").ok
    assert audit(rough, [(X,)], torch.sin, only="reference", rtol=0.01).ok


@pytest.mark.parametrize(
    ("op", "sample"),
    [
        (aten.add.Tensor, (X, X, {"alpha": 2})),
        (aten.add.Tensor, ((X, X), {"alpha": 2})),
        (aten.add.Tensor, {"self": X, "other": X}),
        (aten.cat.default, ((X, X), {"dim": 1})),
        (aten.cat.default, (([X, X],), {"dim": 1})),
        (aten.view.default, (torch.nn.Parameter(X), X.T.shape)),
        (aten.index.Tensor, (X, [None, torch.tensor([1, -1])])),
    ],
)
def test_forms_of_a_sample(op, sample):
    assert audit(op, [sample], op, only="reference").outcomes["reference"] == "passed"


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((3, [(X,)]), {}, TypeError, "audit needs an operator, a function"),
        ((torch.nn.ReLU, [(X,)]), {}, TypeError, "the class ReLU: pass an instance"),
        ((sin, [(X, X)]), {}, ValueError, "does not fit sin: too many"),
        ((SIN, [(torch.empty(4000, 800),)]), {}, ValueError, "3,200,000 .* limit is 1,048,576"),
        ((SIN, lambda rows: (X,)), {}, TypeError, "needs a default.* rows has none"),
        ((SIN, lambda rows=4: {}["k"]), {}, ValueError, "sample 0 with rows=4 raises KeyError"),
        ((SIN, [(X,)]), {"purpose": "serving"}, ValueError, "'inference' or 'training'"),
        ((SIN, [(X,)]), {"no_grad": "y"}, ValueError, "no_grad names no tensor argument: 'y'"),
        ((SIN, [(X,)]), {"mutates": "x"}, ValueError, "mutates is for functions"),
        ((SIN, [(X,)]), {"emulate": "absent"}, ValueError, "emulate names no folder: absent"),
        ((SIN, [(X,)]), {"emulate": True}, ValueError, "launched no CUDA or Triton kernel"),
        ((aten.add, [(X, X)]), {}, TypeError, r"several overloads: .*\.Tensor"),
        ((SIN, []), {}, ValueError, "samples is empty"),
        ((SIN, X), {}, TypeError, "list of argument tuples"),
        ((SIN, (X,)), {}, TypeError, "sample 0 is a Tensor, not a tuple"),
        ((SIN, [(X,), (X, X)]), {}, ValueError, "sample 1 does not fit the schema"),
        ((SIN, [()]), {}, ValueError, "'x' is missing"),
        ((SIN, [(X, {"y": 1})]), {}, ValueError, "unknown keyword 'y'"),
        ((SIN, [("x",)]), {}, ValueError, "Expected a value of type 'Tensor'"),
        ((SIN, [(X.to("meta"),)]), {}, ValueError, "not a plain dense tensor"),
        ((aten.mm.default, [(X, X)]), {}, ValueError, "cannot be multiplied"),
        ((SIN, [(X,)], torch.add), {}, ValueError, "the reference refuses"),
        ((SIN, [(X,)], X), {}, TypeError, "reference must be a function"),
        ((SIN, [(X,)]), {"ignore": ["jvp"]}, ValueError, "ignore names no check: 'jvp'"),
        ((SIN, [(X,)]), {"seed": -1}, ValueError, "seed must be"),
        ((SIN, [(X,)]), {"rtol": -1}, ValueError, "rtol must be"),
    ],
)
def test_bad_use(arguments, options, error, message):
    with pytest.raises(error, match=message):
        audit(*arguments, **options)


def settings():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch._dynamo.config.capture_scalar_outputs,
        logging.root.manager.disable,
        list(warnings.filters),
    )


def test_leaves_samples_and_settings_alone_and_says_nothing(capfd):
    x, generator = X.clone().requires_grad_(), torch.Generator().manual_seed(5)
    state = generator.get_state()
    with torch.no_grad(), torch.autocast("cpu"):
        before = settings()
        report = audit(aten.mul_.Tensor, [(x, x)])
        audit(aten.normal_.default, [(x, {"generator": generator})], only=["layouts", "vmap"])
        audit(aten.var.correction, [(x, [1])], only="sizes")  # Warns from C++ at size 1.
        assert settings() == before
    assert report.outcomes["mutation_grad"] == "passed"
    assert x.equal(X) and x.grad is None and x._version == 0
    assert generator.get_state().equal(state)
    assert capfd.readouterr() == ("", "")


def test_the_compilers_trace_stays_out_of_a_failed_tests_log(monkeypatch, caplog):
    trace = logging.getLogger("torch.__trace")
    monkeypatch.delenv("TORCH_TRACE", raising=False)
    monkeypatch.setattr(trace, "handlers", [caplog.handler])
    assert audit(torch.ops.aten.sin.default, [(torch.randn(3, 4),)], only=["compile"]).ok
    assert not caplog.records and not trace.disabled


def test_audits_in_threads_leave_the_settings_alone():
    audit(SIN, [(X,)], torch.sin, only="sizes")  # Imports add filters for warnings.
    before = settings()
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda _: audit(SIN, [(X,)], torch.sin, only="sizes"), range(6)))
    assert settings() == before
    assert reports[0].ok and all(report == reports[0] for report in reports)


def test_a_small_view_of_a_large_tensor_is_a_small_sample():
    assert audit(SIN, [(torch.zeros(8000, 800)[:4, :8],)], torch.sin, only="reference").ok


def test_is_seeded():
    first, again, other = (audit(SIN, [(X,)], only="forward_ad", seed=n) for n in (1, 1, 2))
    assert first == again != other


def test_pytest_helper_gives_a_test_for_each_check():
    test = audit_tests(SIN, [(X,)], only=SOME)
    assert test.pytestmark[0].args == ("check", SOME)
    test("layouts")
    with pytest.raises(pytest.fail.Exception, match="silently gives a zero derivative"):
        test("forward_ad")
    with pytest.raises(pytest.skip.Exception, match="unsupported: no batching rule"):
        test("vmap")
    with pytest.raises(pytest.fail.Exception, match="nothing was compared"):
        audit_tests(SIN, [(X,)], only="vmap")("vmap")
    with pytest.raises(pytest.xfail.Exception):
        audit_tests(SIN, [(X,)], ignore="forward_ad")("forward_ad")


test_helper_in_use = audit_tests(aten.sin.default, [(X,)], torch.sin, only=SOME)


PAGE = (Path(__file__).parents[2] / "docs" / "audit.md").read_text(encoding="utf-8")


def section(heading):
    return PAGE.split(f"\n{heading}\n")[1].split("\n##")[0]


def test_the_reference_page_lists_every_check():
    rows = "".join(re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE))
    assert CHECKS.keys() <= set(re.findall(r"`(\w+)`", rows))


@pytest.mark.slow
@pytest.mark.parametrize(
    "heading", sampled(["A faulty function", "A faulty CUDA kernel"], "A faulty function")
)
def test_the_reports_on_the_reference_page_are_real(heading, capsys):
    blocks = re.findall(r"```\w+\n(.*?)```", section(f"## {heading}"), re.DOTALL)
    assert len(blocks) == 4
    names = {}
    for code, shown in zip(blocks[::2], blocks[1::2], strict=True):
        exec(code, names)
        # Random values differ between CPUs.
        printed, shown = (
            re.sub(r"-?\d\.\d+", "", text) for text in (capsys.readouterr().out, shown)
        )
        assert printed.startswith(shown)


def test_the_reference_pages_function_for_samples():
    (code,) = re.findall(
        r"```python\n(.*?)```", section("### Arguments that depend on each other"), re.DOTALL
    )
    exec(code, names := {})
    assert names["report"].outcomes["sizes"] == "passed"
