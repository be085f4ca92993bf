"""What a plain sample does not show: other arguments, the seed, small steps, a backward's parts."""

import functools
import itertools
import random

import pytest
import torch
from audit_operators import operator, randn, save_inputs, sin

from opwright import audit

X, Y = randn(4, 8), randn(4, 8, seed=1)
RANDOM = (torch.Tag.nondeterministic_seeded,)


def finding(check, *arguments, **options):
    found = audit(*arguments, only=check, **options)[check]
    assert "the check itself stopped" not in found.message
    return found


def adamw(last=False, decays=True):
    def step(param, grad, lr=1e-3, decay=1e-2):
        factor = 1 - lr * decay * decays
        param.sub_(lr * grad).mul_(factor) if last else param.mul_(factor).sub_(lr * grad)

    return step


def test_an_update_is_judged_against_its_step():
    sample = [(X, Y)]
    assert finding("reference", adamw(decays=False), sample, adamw()).outcome == "failed"
    assert finding("reference", adamw(decays=False), sample, adamw(), rtol=1e-4).outcome == "passed"
    assert finding("reference", adamw(last=True), sample, adamw()).outcome == "passed"
    assert finding("other_arguments", adamw(last=True), sample, adamw()).outcome == "failed"
    assert finding("other_arguments", adamw(), sample, adamw()).outcome == "passed"


def test_a_reference_that_ignores_an_argument_gives_a_note():
    found = finding("other_arguments", lambda x, eps: x + eps, [(X, 1e-6)], lambda x, eps: x + 1e-6)
    assert found.outcome == "not run" and "is right to ignore eps" in found.notes[0]


def test_a_reference_that_lacks_an_argument_leaves_it_unchecked():
    found = finding("other_arguments", lambda x, flip=False: -x if flip else x, [(X,)], torch.clone)
    assert found.outcome == "not run" and found.unchecked[0].startswith(
        "flip: the reference raises"
    )


def test_bounds_keep_their_order_and_a_promise_is_not_made():
    def clamp(x, low, high, assume_sorted=False):
        assert low <= high and not assume_sorted
        return x.clamp(low, high)

    found = finding("other_arguments", clamp, [(X, 0.0, 0.1)], lambda x, *bounds: x.clamp(*bounds))
    assert found.outcome == "passed"
    assert found.unchecked == ("no sample gives assume_sorted=True, so add one that does",)


def test_an_autograd_function_gets_its_defaults_by_position():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, scale=2.0, negate=False: scale * x)

    def reference(x, scale=2.0, negate=False):
        return x * (-scale if negate else scale)

    assert "negate=True" in finding("other_arguments", Scale, [(X,)], reference).input


def annotated(x, scale: float | None = None, alpha: float = 1, betas=(0.9, 0.99)):
    return x * (scale or 1) + alpha * betas[0]


@pytest.mark.parametrize("fixed", [{"scale": None}, {"alpha": 1}, {"betas": (0.9, 0.99)}], ids=str)
def test_each_way_to_spell_a_float_is_varied(fixed):
    ignoring = functools.wraps(annotated)(lambda x, **given: annotated(x, **given | fixed))
    assert f"with {min(fixed)}=" in finding("other_arguments", ignoring, [(X,)], annotated).input


def test_a_half_precision_step_without_its_decay():
    sample = [(X.bfloat16(), Y.bfloat16())]
    assert finding("other_arguments", adamw(decays=False), sample, adamw()).outcome == "failed"
    assert finding("other_arguments", adamw(), sample, adamw()).outcome == "passed"


def test_a_decay_that_only_the_half_precision_path_leaves_out():
    def step(param, grad, lr=1e-3, decay=1e-2):
        adamw(decays=param.itemsize > 2)(param, grad, lr, decay)

    found = finding("other_arguments", step, [(X, Y)], adamw())
    assert found.outcome == "failed" and "float16" in found.input


def test_a_flag_is_flipped_at_large_sizes():
    def total(x, mean=False):
        return x.mean(-1) if mean else x.sum(-1)

    def one_block(x, mean=False):
        return x[:, :256].sum(-1) / x.shape[-1] if mean else x.sum(-1)

    def one_block_in_the_backward(x, mean=False):
        return total(x.detach(), mean) + one_block(x - x.detach(), mean)

    for check, broken in ("other_arguments", one_block), ("backward", one_block_in_the_backward):
        found = finding(check, broken, [(X,)], total)
        assert found.outcome == "failed" and "mean=True" in found.input
        assert finding(check, total, [(X,)], total).outcome == "passed"


def test_the_second_derivative_gets_the_other_arguments():
    def power(x, cube=False):
        return x * (x * x).detach() * 3 - (x**3).detach() * 2 if cube else x * x

    assert finding("backward", power, [(X,)]).outcome == "passed"
    assert "cube=True" in finding("double_backward", power, [(X,)]).input


def test_each_rule_gets_the_other_arguments():
    class Shift(torch.autograd.Function):
        forward = staticmethod(
            lambda ctx, x, bias=None, s=1.0: s * x + (0 if bias is None else bias)
        )
        backward = staticmethod(lambda ctx, grad: (grad, grad.sum(0), None))
        jvp = staticmethod(lambda ctx, dx, dbias, _=None: dx if dbias is None else dx + dbias)

    assert "bias=None" in finding("backward", Shift, [(X, X[0], 1.0)]).input
    assert "with s=" in finding("forward_ad", Shift, [(X, X[0], 1.0)]).input
    op = operator(
        lambda x, negate=False: -sin(x) if negate else sin(x),
        "(Tensor x, bool negate=False) -> Tensor",
        vmap=lambda op, info, dims, x, negate=False: (op(x), dims[0]),
    )
    assert "with negate=True" in finding("vmap", op, [(X,)]).input


def test_a_function_answers_for_the_fakes_of_the_operators_that_it_calls():
    for fake, outcome in [(torch.empty_like, "failed"), (None, "unsupported")]:
        op = operator(sin, fake=fake)
        assert (
            finding("fake", lambda x, op=op: op(x) + 1, [(X,)], purpose="inference").outcome
            == outcome
        )


def noisy(seed):
    return lambda x: torch.rand(x.shape, generator=torch.Generator().manual_seed(seed())) + sin(x)


@pytest.mark.parametrize(
    ("seed", "message"),
    [
        (lambda: int(torch.randint(2**31, ())), "the same seed gives the same result"),
        (itertools.count().__next__, "even from the same seed"),
        (torch.initial_seed, "does not advance it"),
        (lambda: random.getrandbits(31), "Python's or NumPy's generator"),
    ],
)
def test_a_random_operator_must_follow_the_generator(seed, message):
    for op in (noisy(seed), operator(noisy(seed), tags=RANDOM)):
        assert message in finding("randomness", op, [(X,)]).message


def test_a_flag_that_makes_an_untagged_operator_random():
    def kernel(x, training=False):
        return torch.dropout(x.contiguous(), 0.5, training) + 0

    op = operator(kernel, "(Tensor x, bool training=False) -> Tensor")
    assert "not tagged as random" in finding("randomness", op, [(X,)]).message


@pytest.mark.parametrize(
    ("fake", "where"),
    [
        (lambda grad, x: x.new_empty(x.shape), None),
        (lambda grad, x: torch.empty_like(x), "x transposed"),
        (lambda grad, x: torch.empty_like(grad), "grad of output transposed"),
        (lambda grad, x: x.new_empty(min(x.shape[0], 512), x.shape[1]), "4 to 1027"),
        (lambda grad, x: x.new_empty(x.shape, dtype=torch.float32), "float64"),
    ],
)
def test_the_fake_of_an_operator_that_the_backward_calls(fake, where):
    schema = "(Tensor grad, Tensor x) -> Tensor"
    slope = operator(lambda grad, x: (grad * x.cos()).contiguous(), schema, fake=fake)
    op = operator(sin, backward=lambda ctx, grad: slope(grad, *ctx.saved_tensors))
    found = finding("backward_fake", op, [(X,)], torch.sin)
    assert found.outcome == ("failed" if where else "passed"), found
    assert not where or all(word in found.input for word in where.split()), found


def test_a_gradient_that_is_wrong_for_a_layout_whose_other_output_is_wrong_too():
    def kernel(x):
        slope = torch.zeros_like(x)
        slope.as_strided((x.numel(),), (1,)).copy_(x.cos().flatten())
        return sin(x), slope

    def setup(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        save_inputs(ctx, output[1:], output)

    schema = "(Tensor x) -> (Tensor, Tensor)"
    op = operator(kernel, schema, setup=setup, backward=lambda c, g, _: g * c.saved_tensors[0])
    assert finding("backward_layouts", op, [(X,)]).outcome == "failed"
    report = audit(op, [(X,)], only=["layouts", "backward_layouts"])
    assert report["backward_layouts"].cause == "layouts"


def test_the_hint_for_a_gradient_that_is_none():
    op = operator(
        torch.mul,
        "(Tensor a, Tensor b) -> Tensor",
        backward=lambda c, g: (g * c.saved_tensors[1], None),
    )
    assert "None or zeros for b" in finding("backward", op, [(X, Y)], torch.mul).hint


@pytest.mark.parametrize("with_reference", [False, True])
def test_no_index_is_out_of_range_while_a_size_is_probed(with_reference):
    def reference(x, source, target, num_nodes):
        return x.new_zeros(num_nodes, x.shape[1]).index_add(0, target, x.index_select(0, source))

    def kernel(x, source, target, num_nodes):
        stray.extend(target[target >= num_nodes].tolist())
        return reference(x, source, target, num_nodes)

    schema, stray = "(Tensor x, Tensor source, Tensor target, SymInt num_nodes) -> Tensor", []
    op = operator(kernel, schema, fake=lambda x, s, t, n: x.new_empty(n, x.shape[1]))
    sample = randn(6, 3), torch.tensor([5, 1, 0, 3]), torch.tensor([2, 5, 4, 0]), 6
    found = finding("dynamic_shapes", op, [sample], reference if with_reference else None)
    assert found.outcome == "passed" and not stray
