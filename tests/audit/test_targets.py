"""What people have in place of an operator: a function, an autograd.Function, a module."""

import pytest
import torch
import torch.nn.functional as F
from audit_operators import memory, randn, sin

from opwright import audit
from opwright.auditing.checks import CHECKS

X, Y = randn(4, 8), randn(4, 8, seed=1)
EAGER = [name for name, check in CHECKS.items() if not check.compiles]


def failures(*arguments, **options):
    return [failure.check for failure in audit(*arguments, only=EAGER, **options).failures]


@pytest.mark.slow
def test_a_function_gets_every_check_that_applies():
    report = audit(sin, [(X,)], torch.sin)
    assert report.ok and report.operator == "sin"
    ran = {"layouts", "sizes", "edge_cases", "double_backward", "vmap", "compile", "export"}
    assert {report.outcomes[name] for name in ran} == {"passed"}
    assert report["opcheck"].message == "it applies only to a registered operator"


def test_a_raw_kernel_drops_the_gradient_unless_it_is_for_inference():
    def raw(x):
        return memory(x.contiguous()).sin().view(x.shape)

    def careful(x):
        dense = x.contiguous()
        return raw(dense)

    assert failures(careful, [(X,)], torch.sin) == ["backward"]
    assert failures(careful, [(X,)], torch.sin, purpose="inference") == []


def test_the_writes_of_a_function_are_observed():
    def swap(cache, row, slot):
        old = cache[slot].clone()
        cache[slot] = row
        return old, row - old

    report = audit(swap, [(X, Y[0], 2)], swap, only=EAGER)
    assert report.ok, report
    assert report["mutation"].message == "writes only to cache"
    assert failures(swap, [(X, Y[0], 2)], swap, mutates=())[0] == "mutation"


def test_a_write_that_the_reference_does_not_make_fails():
    def scratches(x):
        return x.contiguous().mul_(2) + 1

    assert failures(scratches, [(X,)], lambda x: 2 * x + 1, purpose="inference") == ["mutation"]


def test_a_function_may_return_a_view_if_its_reference_does():
    assert audit(lambda x: x[1:], [(X,)], lambda x: x[1:], only="aliasing").ok
    assert not audit(lambda x: x[1:], [(X,)], lambda x: x[1:].clone(), only="aliasing").ok


@pytest.mark.parametrize("factor", [1, 2])
def test_an_autograd_function(factor):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad * weight, factor * (grad * x).sum(0)

    for given in (Scale, Scale.apply):
        report = audit(given, [(X, Y[0])], torch.mul, only=EAGER)
        assert report.operator == "Scale"
        assert [f.check for f in report.failures] == ["backward"] * (factor - 1), report
    assert factor == 1 or "weight[" in report["backward"].expected


class Norm(torch.nn.Module):
    def __init__(self, detach=False, cache=False):
        super().__init__()
        self.weight = torch.nn.Parameter(Y[0].clone())
        self.detach, self.cache, self.copies = detach, cache, {}

    def forward(self, x):
        weight = self.weight.detach() if self.detach else self.weight
        if self.cache:
            weight = self.copies.setdefault(weight.data_ptr(), (weight, weight.clone()))[1]
        return F.rms_norm(x, (8,), eps=1e-6) * weight


def test_a_module_is_audited_with_its_parameters():
    module, twin = Norm(), torch.nn.RMSNorm(8, eps=1e-6)
    twin.load_state_dict(module.state_dict())
    weight = module.weight
    for reference in (twin, lambda x: F.rms_norm(x, (8,), module.weight, 1e-6)):
        report = audit(module, [(X,)], reference, only=EAGER)
        assert report.ok, report
        assert report["backward"].message == "right gradients for x, weight"
        assert report["dtype_bfloat16"].message == "agrees with the reference"
    assert module.weight is weight and weight.grad is None and weight.equal(Y[0])
    assert failures(Norm(detach=True), [(X,)], twin, purpose="training") == ["backward"]
    assert failures(Norm(cache=True), [(X,)], purpose="inference") == ["stale_state"]


def test_a_module_keeps_its_buffers():
    module = torch.nn.BatchNorm1d(8)
    assert failures(module, [(X,)], purpose="training") == []
    assert module.num_batches_tracked == 0 and not module.running_mean.any()
