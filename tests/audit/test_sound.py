"""No false alarm, on custom operators and on PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from audit_operators import as_custom_op, randn
from audit_sound import RELATED, SOUND
from sampling import sampled

from opwright import audit

pytestmark = pytest.mark.slow

aten = torch.ops.aten
X, Y = randn(4, 8), randn(4, 8, seed=1)
POSITIVE = X.abs() + 0.1
ROW, LABELS = randn(8, seed=2), torch.tensor([1, 7, -100, 2])

ATEN = [
    (aten.tan.default, (X,), None),
    (aten.log.default, (X,), torch.log),
    (aten.sqrt.default, (POSITIVE,), None),
    (aten.floor.default, (5 * X,), None),
    (aten.add.Tensor, (X, ROW, {"alpha": 2}), torch.add),
    (aten.where.self, (X > 0, X, Y), None),
    (aten.view.default, (X, [8, 4]), None),
    (aten.slice.Tensor, (X, 1, 1, 5), None),
    (aten.mul_.Tensor, (X, Y), torch.mul),
    (aten.mm.out, (X, randn(8, 3), {"out": torch.empty(4, 3)}), torch.mm),
    (aten.sum.dim_IntList, (X, [1]), torch.sum),
    (aten.max.dim, (X, 1), torch.max),
    (aten.var.correction, (X, [1]), None),
    (aten.conv1d.default, (randn(2, 4, 9), randn(6, 2, 3), None, [2], [1], [1], 2), None),
    (aten._softmax.default, (X, 1, False), None),
    (aten.topk.default, (X, 3), torch.topk),
    (aten.gather.default, (X, 1, torch.tensor([[0, 7], [3, 3], [1, 2], [5, 0]])), None),
    (aten.scatter.src, (X, 1, X.argsort(1)[:, :3].contiguous(), randn(4, 3)), torch.scatter),
    (aten.embedding.default, (randn(10, 4), torch.tensor([[1, 2, 9], [0, 0, 3]])), None),
    (aten.cat.default, ([X, randn(4, 3)], 1), torch.cat),
    (aten.nonzero.default, (X.relu(),), torch.nonzero),
    (aten.native_dropout.default, (X, 0.5, True), None),
    (aten.randn.default, ([4, 8],), None),
    (aten.empty_like.default, (X,), None),
    (aten.layer_norm.default, (X, [8], ROW, None), F.layer_norm),
    (aten.nll_loss_forward.default, (X, LABELS, ROW.abs(), 1, -100), None),
    (aten.linalg_cholesky.default, (X @ X.T + torch.eye(4),), None),
]


def assert_no_alarm(report):
    assert report.ok, str(report)
    assert not [f for f in report.findings if "the check itself stopped" in f.message], report


# Each of the next two tests always runs a few of the operators, and `make matrix` runs them all.
KINDS = "view.default mul_.Tensor mm.out nonzero.default randn.default empty_like.default"
HARDER = "add.Tensor max.dim gather.default scatter.src cat.default native_dropout.default"
HARDER += " layer_norm.default nll_loss_forward.default"
BY_NAME = {str(case[0]).removeprefix("aten."): case for case in ATEN}


@pytest.mark.parametrize("name", sampled(BY_NAME, *KINDS.split()))
def test_aten_operator_passes(name):
    op, sample, reference = BY_NAME[name]
    report = audit(op, [sample], reference)
    assert_no_alarm(report)
    assert not [finding for finding in report.findings if finding.ignored], report
    assert report.outcomes["fake"] == report.outcomes["export"] == "passed"


@pytest.mark.parametrize("name", sampled(BY_NAME, *HARDER.split()))
def test_aten_operator_passes_as_a_custom_one(name):
    """A user's operator gets none of the exemptions that PyTorch's own do."""
    op, sample, reference = BY_NAME[name]
    if op is aten.empty_like.default:  # Its whole job is to return uninitialised memory.
        reference = torch.empty_like
    wrapped, for_inference = as_custom_op(op)
    purpose = "inference" if for_inference else "training"
    report = audit(wrapped, [sample], reference or op, purpose=purpose)
    assert_no_alarm(report)
    assert report.outcomes["fake"] == "passed"


@pytest.mark.parametrize("with_reference", sampled([False, True], "True"))
@pytest.mark.parametrize("name", RELATED)
def test_relations_between_arguments_are_kept(name, with_reference):
    op, sample, reference, broken = RELATED[name]
    checks = ["layouts", "sizes", "empty", "dtype_float64", "edge_cases", "dynamic_shapes"]
    report = audit(op, [sample], reference if with_reference else None, only=checks)
    assert_no_alarm(report)
    assert report.outcomes["sizes"] == "passed"
    assert not broken


@pytest.mark.parametrize("name", SOUND)
def test_sound_custom_operator_passes(name):
    op, sample, reference = SOUND[name]
    assert_no_alarm(audit(op, [sample], reference, ignore="forward_ad"))


def test_unique_passes():
    # Not in the list above, because on torch 2.11 its fake has a real fault, shown as ignored.
    assert_no_alarm(audit(aten._unique2.default, [(X.round(), True, True, True)]))


def test_a_known_departure_of_pytorch_is_shown_and_accepted():
    sample = (randn(10, 4), torch.tensor([1, 2, 9, 0]), 0)
    report = audit(aten.embedding.default, [sample], only="backward")
    assert report.ok
    assert report["backward"].ignored
    assert "by design" in report["backward"].message
    assert not audit(aten.embedding.default, [sample], only=(), require="backward").ok
