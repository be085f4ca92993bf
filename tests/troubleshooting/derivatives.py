"""Gradients, higher derivatives and torch.func."""

import pytest
import torch
from torch import Tensor
from torch.autograd import gradcheck, gradgradcheck

from .entries import compiled, defined, error, operator, python, square, symptom, text_of


def slope(grad, x):
    return 2 * x * grad


def sample():
    return torch.randn(2, 3, dtype=torch.float64, requires_grad=True)


@error("no autograd formula was registered")
def no_formula():
    operator()(sample()).sum().backward()


@error("an autograd kernel was not registered to the Autograd key(s)")
def no_autograd_kernel():
    op, x = defined("(Tensor x) -> Tensor", lambda x: square(x.detach())), sample()
    with pytest.warns(UserWarning) as caught:
        (op(x) + x).sum().backward()
    assert (x.grad == 1).all()  # the operator's own term is missing
    return str(caught[0].message)


@error("element 0 of tensors does not require grad")
def computed_outside_pytorch():
    torch.from_numpy(sample().numpy(force=True) ** 2).sum().backward()


@error("modified by an inplace operation")
def saved_output_is_overwritten():
    op = operator()
    op.register_autograd(
        lambda ctx, grad: 2 * ctx.saved_tensors[0].sqrt() * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    op(sample()).relu_().sum().backward()


@error("returned an invalid gradient at index")
def gradient_of_another_shape():
    operator(backward=lambda grad, x: slope(grad, x).T)(sample()).sum().backward()


@error("save_for_backward can only save variables")
def saved_a_number():
    def scale(x: Tensor, factor: int) -> Tensor:
        return x * factor

    operator(scale, backward=lambda grad, x, factor: (grad * factor, None))(sample(), 2)


def with_setup_context(function):
    op = operator()
    op.register_autograd(lambda ctx, grad: grad, setup_context=function)
    op(sample())


@error("got an unexpected keyword argument 'inputs'")
def another_name_for_the_inputs():
    with_setup_context(lambda ctx, input, output: None)


@error("IndexError: tuple index out of range")
def bias_equals_its_default():
    def add_bias(x: Tensor, bias: Tensor | None = None) -> Tensor:
        return x.clone() if bias is None else x + bias

    def setup_context(ctx, inputs, output):
        ctx.has_bias = inputs[1] is not None

    op, x = operator(add_bias), sample()
    op.register_autograd(lambda ctx, grad: (grad, grad if ctx.needs_input_grad[1] else None))
    assert gradcheck(op, (x, sample()))
    with pytest.raises(IndexError) as caught:
        op(x, bias=None).sum().backward()
    op.register_autograd(
        lambda ctx, grad: (grad, grad if ctx.has_bias and ctx.needs_input_grad[1] else None),
        setup_context=setup_context,
    )
    assert gradcheck(op, (x, None)) and gradcheck(op, (x, sample()))
    return text_of(caught.value)


@error("got an unexpected keyword argument 'keyword_only_inputs'")
def keyword_only_argument():
    def scale(x: Tensor, *, factor: float = 2.0) -> Tensor:
        return x * factor

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        ctx.factor = keyword_only_inputs["factor"]

    op = operator(scale, backward=lambda grad, x: 2 * grad)
    with pytest.raises(TypeError) as caught:
        op(sample())
    op.register_autograd(lambda ctx, grad: ctx.factor * grad, setup_context=setup_context)
    assert gradcheck(lambda x: op(x, factor=3.0), sample())
    return text_of(caught.value)


@error("returned an incorrect number of gradients")
def no_none_for_a_number():
    def scale(x: Tensor, factor: int) -> Tensor:
        return x * factor

    op = operator(scale)
    op.register_autograd(lambda ctx, grad: 2 * grad)
    op(sample(), 2).sum().backward()


@symptom("The tensors in a list get no gradient")
def none_in_a_list():
    def total(tensors: list[Tensor | None]) -> Tensor:
        return sum(tensor for tensor in tensors if tensor is not None)

    op, x = operator(total, fake=None), sample()
    op.register_autograd(lambda ctx, grad: [grad, grad])
    assert not op([x, None, x]).requires_grad
    assert gradcheck(lambda x: op([x, x]), x)


@error("Jacobian mismatch for output")
def incoming_gradient_forgotten():
    gradcheck(operator(backward=lambda grad, x: 2 * x), sample())


@error("view size is not compatible with input tensor's size and stride")
def transposed_gradient():
    op = operator(backward=lambda grad, x: slope(grad.view(-1), x.view(-1)).view(x.shape))
    assert gradcheck(op, sample(), check_undefined_grad=False)
    op(sample()).T.backward(torch.ones(3, 2, dtype=torch.float64))


@symptom("The second derivative is wrong")
def slope_saved():
    op = operator()
    op.register_autograd(
        lambda ctx, grad: grad * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(2 * inputs[0]),
    )
    assert gradcheck(op, sample())
    assert not gradgradcheck(op, sample(), raise_exception=False)
    assert gradgradcheck(operator(backward=slope), sample())


@error("does not currently support double backward")
def compiled_double_backward():
    x = sample()
    y = compiled(operator(backward=slope))(x)
    torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()


# Every operation is the custom one, so Inductor has no C++ to compile.
EDITED_BACKWARD = """
import torch

@torch.library.custom_op("trouble::scale", mutates_args=())
def scale(x: torch.Tensor, factor: int) -> torch.Tensor:
    return x * factor

scale.register_fake(lambda x, factor: torch.empty_like(x))

def gradient(factor):
    scale.register_autograd(lambda ctx, grad: (scale(grad, factor), None))
    torch.compiler.reset()
    x = torch.ones(1, requires_grad=True)
    torch.compile(lambda x: scale(x, 3))(x).backward()
    return int(x.grad)

found = [gradient(2), gradient(3)]
torch.compiler.config.cache_key_tag += "the edited file's digest"
print([*found, gradient(3)])
"""


@symptom("The gradient does not change after editing the backward")
def stale_cache(tmp_path, monkeypatch):
    for cache in ("AUTOGRAD_CACHE", "FX_GRAPH_CACHE", "FORCE_DISABLE_CACHES"):
        monkeypatch.delenv(f"TORCHINDUCTOR_{cache}", raising=False)
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_VEC_ISA_OK": "0"}
    output = python("-c", EDITED_BACKWARD, succeeds=True, **variables)
    assert "[2, 2, 3]" in output, output


@error("it must override the setup_context staticmethod")
def func_grad():
    torch.func.grad(operator(backward=slope))(torch.tensor(3.0))


@symptom("jvp and jacfwd return zeros")
def no_forward_mode():
    from extension_cpp import ops

    op, x = operator(backward=slope), torch.tensor(3.0)
    assert torch.func.jvp(op, (x,), (torch.ones(()),))[1] == 0
    assert torch.func.jacfwd(op)(x) == 0
    assert torch.func.jacfwd(lambda x: ops.mymul(x, x))(x) == 6
