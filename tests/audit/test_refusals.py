"""A refusal on purpose is shown, and a broken rule fails. Neither hides behind "ok" or PASSED."""

import warnings

import pytest
import torch
from audit_operators import low_level, memory, operator, randn, sin, sin_backward, through_numpy

from opwright import AuditWarning, audit, audit_tests

X, ROW = randn(4, 8), randn(8, seed=1)
TRACING = ["fake", "dynamic_shapes", "opcheck", "compile", "export"]
SCALED = "(Tensor x, float scale=2.0) -> Tensor"


def failures(*arguments, **options):
    report = audit(*arguments, **options)
    assert not [f for f in report.findings if "the check itself stopped" in f.message], report
    return {failure.check: failure for failure in report.failures}


def scaled(x, scale=2.0):
    return scale * x.contiguous()


def refuse(*arguments):
    raise RuntimeError("we do not do that")


@pytest.mark.parametrize(
    ("fake", "sample"),
    [
        (None, (X,)),
        (refuse, (X,)),
        (lambda x, scale=2.0: x.new_empty(x.shpae), (X,)),
        (lambda x, scale: x.new_empty(x.shape), (X,)),
        (lambda x, scale: x.new_empty(x.shape), (X, 3.0)),
        (lambda x, scale=2.0: x.view(-1).new_empty(x.shape), (X,)),
    ],
    ids=["missing", "refuses", "typo", "no default", "no default, not in the sample", "a layout"],
)
def test_a_fake_that_cannot_be_used_is_one_failure(fake, sample):
    op = operator(scaled, SCALED, fake=fake)
    found = failures(op, [sample], only=TRACING)
    assert list(found) == ["fake"] and "eager_only=True" in found["fake"].hint


@pytest.mark.parametrize("check", TRACING)
def test_each_check_of_tracing_fails_by_itself_unless_the_operator_is_eager_only(check):
    op = operator(sin, fake=None)
    assert list(failures(op, [(X,)], only=check)) == [check]
    report = audit(op, [(X,)], only=[check, "layouts"], eager_only=True)
    assert report.ok and report[check].message == "the operator is for eager mode only"


def test_a_function_need_not_compile():
    report = audit(through_numpy(lambda x: x.ctypes.data * 0 + x), [(X,)], only="compile")
    assert report["compile"].outcome == "unsupported" and not report.failures


def test_a_backward_that_cannot_be_compiled():
    op = operator(sin, backward=lambda ctx, g: memory(g).view(g.shape) * ctx.saved_tensors[0].cos())
    assert list(failures(op, [(X,)], only="compile")) == ["compile"]


def test_a_compiled_backward_that_is_wrong_at_a_second_size():
    def backward(ctx, grad):
        return sin_backward(ctx, grad) * (1 if isinstance(grad.shape[0], int) else 2)

    found = failures(operator(sin, backward=backward), [(X,)], only="compile")
    assert "at a second size" in found["compile"].message


@pytest.mark.parametrize("weight", [X, ROW, torch.tensor(2.0)], ids=lambda t: str(t.ndim))
@pytest.mark.parametrize("reference", [torch.mul, None, through_numpy(lambda a, b: a * b)])
def test_a_dropped_gradient(weight, reference):
    def scale(x, weight):
        return x.detach() * weight.detach()

    found = failures(scale, [(X, weight)], reference, only="backward")
    assert found["backward"].message == "the gradient is silently dropped"


def test_a_step_function_drops_no_gradient():
    report = audit(lambda x: x.detach().round(), [(3 * X,)], only=["layouts", "backward"])
    assert report.ok and report["backward"].outcome == "unsupported"


def test_an_output_without_the_references_gradient_is_noted():
    report = audit(
        lambda x: (x.sin(), x.detach().cos()), [(X,)], lambda x: (x.sin(), x.cos()), only="backward"
    )
    assert "No gradient flows back from output[1]" in report["backward"].notes[0]


def test_a_gradient_that_is_dropped_in_one_dtype():
    def function(x):
        return (x.detach() if x.dtype == torch.float16 else x).sin()

    assert (
        "silently dropped"
        in failures(function, [(X,)], only="dtype_float16")["dtype_float16"].message
    )


@pytest.mark.parametrize(
    ("check", "rules", "outcome"),
    [
        ("backward", {"backward": lambda ctx, grad: grad @ ctx.saved_tensors[0]}, "failed"),
        ("backward", {"backward": lambda ctx, grad: grad * ctx.saved_tensors[1]}, "failed"),
        ("backward", {"backward": lambda c, g: sin_backward(c, g).reshape(4, 8)}, "failed"),
        ("backward", {"backward": refuse}, "unsupported"),
        ("vmap", {"vmap": lambda op, info, dims, x: (op(x.view(3, 4, 8)), 0)}, "failed"),
        ("vmap", {"vmap": lambda op, info, dims, x: (op(x), dims[1])}, "failed"),
        ("vmap", {"vmap": refuse}, "unsupported"),
    ],
)
def test_an_error_in_a_rule_fails_unless_it_is_raised_on_purpose(check, rules, outcome):
    assert audit(operator(sin, **rules), [(X,)], only=check).outcomes[check] == outcome


def limited(x):
    if x.shape[1] > 100:
        raise ValueError("at most 100 columns")
    return sin(x)


def test_a_refusal_at_one_size_leaves_the_others_compared():
    report = audit(limited, [(X,)], torch.sin, only="sizes")
    assert report.ok and report["sizes"].outcome == "passed" and report["sizes"].compared
    assert "at most 100 columns" in report["sizes"].unchecked[0]
    first, second = str(report).splitlines()[:2]
    assert "ok (1 passed in part" in first and second == "  unchecked: sizes"
    assert "unchecked: sizes" in report._repr_html_()
    assert not audit(limited, [(X,)], torch.sin, only=(), require="sizes").ok


def test_the_headline_names_what_is_unchecked_or_noted():
    schema = "(Tensor(a!) x, Tensor? bias=None) -> ()"
    op = low_level(lambda x, bias=None: None, schema, fake=None)
    only = ["reference", "mutation", "other_arguments", "dtype_mixed"]
    assert str(audit(op, [(X,)], only=only)).splitlines()[1:3] == [
        "  unchecked: reference, other_arguments",
        "  noted:     mutation",
    ]


@pytest.mark.filterwarnings("error")
def test_pytest_is_told_what_passed_does_not_vouch_for():
    with pytest.warns(AuditWarning, match="sizes is unchecked: .* at most 100 columns") as seen:
        audit(limited, [(X,)], torch.sin, only="sizes")
    assert seen[0].filename == __file__
    with pytest.warns(AuditWarning, match="sizes is unchecked"):
        audit_tests(limited, [(X,)], torch.sin)("sizes")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("error")
        assert audit(sin, [(X,)], torch.sin, only="sizes").ok and not seen
        assert audit(limited, [(X,)], torch.sin, only="sizes").ok and len(seen) == 1
