"""What counts against `ok`, what is only a note, and how one cause makes one finding."""

import re
import time
from pathlib import Path

import pytest
import torch
from audit_broken import BROKEN, drops_tail
from audit_operators import operator, randn, sin, sin_backward

import opwright
from opwright import audit
from opwright.auditing.checks import results

X, Y = randn(4, 8), randn(4, 8, seed=1)
SIN = operator(sin, backward=sin_backward)
QUICK = ["reference", "layouts", "sizes", "dtype_float64", "edge_cases", "backward", "aliasing"]


def failures(report):
    return [failure.check for failure in report.failures]


def test_an_error_inside_a_check_fails_it(monkeypatch):
    monkeypatch.setattr(results, "relayouts", lambda call: 1 / 0)
    report = audit(SIN, [(X,)], torch.sin, only=["reference", "layouts"])
    assert failures(report) == ["layouts"]
    assert "the check itself stopped on ZeroDivisionError" in report["layouts"].message


@pytest.mark.parametrize("only", [(), "reference", "vmap", "dtype_float32", "empty"])
def test_a_report_that_compared_nothing_is_not_ok(only):
    report = audit(SIN, [(X,)], only=only)
    assert not report.ok and not report.failures
    assert "NOT OK, as nothing was compared" in str(report)


@pytest.mark.parametrize(
    "message", ["CUDA error: an illegal memory access was encountered", "the device is gone"]
)
def test_an_error_that_never_goes_away_is_a_crash(message):
    lost = []

    def kernel(x):
        if lost or not x.is_contiguous():
            lost.append(True)
            raise RuntimeError(message)
        return x.sin()

    # Even if ignored, since the checks after it could not run.
    report = audit(operator(kernel), [(X,)], torch.sin, only=QUICK, ignore="layouts")
    assert failures(report) == ["layouts"]
    assert "x transposed" in report["layouts"].input and message in report["layouts"].actual
    assert (report["sizes"].outcome, report["sizes"].cause) == ("not run", "layouts")


def test_an_error_that_only_a_wait_for_the_gpu_shows(monkeypatch):
    lost = []

    def synchronize():
        if lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    op = operator(lambda x: lost.extend([True] * (x.shape[1] == 7)) or sin(x))
    report = audit(op, [(X,)], torch.sin, only="sizes")
    assert report["sizes"].message == "the kernel crashed the process"
    assert "float32[4, 7]" in report["sizes"].input


def test_the_sizes_do_not_depend_on_the_clock():
    def slow(x):
        start = time.process_time()
        while x.shape[1] == 131 and time.process_time() - start < 0.15:
            pass
        return sin(x)

    quick, slowed = (audit(f, [(X,)], torch.sin, only="sizes")["sizes"] for f in (sin, slow))
    assert quick == slowed


def test_sizes_stop_growing_where_the_work_is_quadratic():
    longest = []

    def pairwise(x):
        longest.append(len(x))
        return (x @ x.T).softmax(-1) @ x

    assert audit(pairwise, [(X,)], pairwise, only="sizes").ok
    assert 1024 < max(longest) < 4096


def test_a_write_that_is_never_made_is_noted():
    schema = "(Tensor(a!) x, Tensor(b!) out) -> ()"
    op = operator(
        lambda x, out: out.copy_(x) is None or None, schema, fake=None, mutates=["x", "out"]
    )
    finding = audit(op, [(X, Y)], only="mutation")["mutation"]
    assert finding.outcome == "passed" and "never changed x," in finding.message
    assert len(finding.notes) == 1


def test_a_guess_gives_a_note():
    def unpermute(x, order):
        return torch.zeros_like(x).index_copy(0, order, x)

    def reference(x, order):
        return torch.zeros_like(x).index_add(0, order, x)

    report = audit(unpermute, [(X, torch.tensor([2, 0, 3, 1]))], reference, only="edge_cases")
    assert report.ok
    assert report["edge_cases"].notes[0].startswith("If order need not be a permutation, then")
    assert "note        edge_cases" in str(report)


def test_an_argument_that_the_reference_recomputes_is_not_blamed():
    report = audit(lambda x, y: x * y, [(X, X.exp())], lambda x, y: x * x.exp(), only=QUICK[:5])
    assert report.ok, report
    assert "y need not be computed from the other arguments" in report["sizes"].notes[0]


def test_a_function_makes_the_samples():
    seen = []

    def sample(rows=4, half=3):
        if half == 1:
            return None
        return torch.randn(rows, 2 * half + 1), torch.randn(half)

    def fold(x, weight, limit):
        seen.append((x.shape[1], len(weight)))
        return x[:limit, 1::2].sum(0) * weight

    def check(limit):
        return audit(
            lambda x, w: fold(x, w, limit), sample, lambda x, w: fold(x, w, None), only="sizes"
        )

    assert check(None).ok
    assert "(sample 0 with rows=1027, half=3)" in check(1024)["sizes"].input
    assert all(width == 2 * half + 1 and half != 1 for width, half in seen)


def test_arguments_without_a_gradient_or_with_their_own_dtype():
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[1].to(grad.dtype), None

    def kernel(x, scale):  # It takes any scale for a float32.
        return (x * scale.contiguous().view(torch.float32)[..., :1]).to(x.dtype)

    op = operator(kernel, "(Tensor x, Tensor scale) -> Tensor", backward=backward)
    sample = (X, torch.tensor([[0.5], [1.5], [-2.0], [3.0]]))
    assert not audit(op, [sample], only="dtype_float64").ok
    assert not audit(op, [sample], only="backward", keep_dtype="scale").ok
    checks = ["dtype_float64", "dtype_float16", "backward"]
    report = audit(op, [sample], only=checks, keep_dtype="scale", no_grad="scale")
    assert {report.outcomes[name] for name in checks} == {"passed"}, report


def test_the_purpose_leaves_out_derivatives():
    checks = ["layouts", "backward", "mutation_grad", "forward_ad"]
    in_place = BROKEN["writes a tensor that needs grad"].op
    assert failures(audit(SIN, [(X,)], only=checks)) == ["forward_ad"]
    training = audit(SIN, [(X,)], only=checks, purpose="training")
    assert training.ok and training.outcomes["backward"] == "passed"
    assert training["forward_ad"].message == "the operator is for training"
    assert not audit(SIN, [(X,)], only=checks, purpose="training", require="forward_ad").ok
    assert not audit(in_place, [(X,)], only=checks, purpose="training").ok
    assert audit(in_place, [(X,)], only=checks, purpose="inference").ok


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(lambda x: 1.1 * sin(x), "reference"), (drops_tail(torch.zeros), "sizes")],
)
def test_what_follows_from_a_failure_is_folded_into_it(kernel, cause):
    op = operator(kernel, backward=lambda ctx, grad: grad * ctx.saved_tensors[0].cos())
    report = audit(op, [(X,)], torch.sin, only=QUICK)
    assert failures(report) == [cause]
    assert report["dtype_float64"].cause == cause and not report["dtype_float64"].hint
    assert str(report).splitlines()[2].startswith(f"{cause}: ")
    assert re.search(r"blocks: .*dtype_float64", str(report))
    # An accepted failure must not hide the others.
    assert "dtype_float64" in failures(audit(op, [(X,)], torch.sin, only=QUICK, ignore=cause))


def test_separate_faults_stay_separate():
    op = operator(
        BROKEN["ignores strides"].op,
        backward=lambda ctx, grad: grad.clone(),
        schema="(Tensor x) -> Tensor",
    )
    assert failures(audit(op, [(X,)], torch.sin, only=QUICK)) == ["layouts", "backward"]


def test_blanket_handlers_stay_where_they_belong():
    folder = Path(opwright.__file__).parent / "auditing"
    sources = {str(p.relative_to(folder)): p.read_text("utf-8") for p in folder.rglob("*.py")}
    blanket = re.compile(r"(except|suppress) ?\(?Exception\b")
    catchers = {name for name, text in sources.items() if blanket.search(text)}
    assert catchers == {"subject.py", "session.py", "inputs/binding.py", "command/cases.py"}
