"""
Arguments and outputs of every kind
===================================

Write the backward for an operator that takes an index, an optional tensor, a list or a keyword-only
argument, or that returns several tensors.

:You will build: ``my_ops::token_loss``, a cross-entropy operator with an integer index, an optional
    bias, a keyword-only temperature and two outputs.
:You need: torch, numpy, matplotlib
:Read first: :doc:`/course/python/autograd`
"""

# %% hidden
try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.testing import assert_close

torch.manual_seed(0)


def show(error: Exception) -> None:
    """Print the first line of an error message."""
    print(f"{type(error).__name__}: {str(error).splitlines()[0]}")


@contextlib.contextmanager
def raises(kind: type[Exception], text: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def check_gradients(function: Callable, *inputs: torch.Tensor) -> None:
    """Check a function of tensors against finite differences, eager and compiled."""
    torch.compiler.reset()
    for version in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        assert torch.autograd.gradcheck(version, inputs)


# %%
# What changes, and where
# -----------------------
# The previous page gave a gradient to an :term:`operator` whose arguments were all required and
# whose result was one tensor. Real operators are less tidy. The :term:`kernel` and the
# :term:`fake kernel` cope easily, because both have the signature that you would expect. The
# surprises are in ``setup_context`` and the :term:`backward`. This table sums them up, and each
# section below shows one small operator, so you can go straight to the kind that you have.
#
# .. list-table::
#    :header-rows: 1
#
#    * - The operator has
#      - What to do
#    * - `An integer index`_
#      - Save the index like any tensor, and return ``None`` as its gradient.
#    * - `An optional tensor`_
#      - Test that the tensor was given before you read ``ctx.needs_input_grad``.
#    * - `Default values`_
#      - Return a value for every positional argument, whether the caller passed it or not.
#    * - `A keyword-only argument`_
#      - Give ``setup_context`` a ``keyword_only_inputs`` parameter. Return nothing for the
#        argument.
#    * - `Several outputs`_
#      - Give the backward one parameter for each output, and add up what each contributes.
#    * - `Outputs with no gradient`_
#      - Accept a parameter for each, and ignore it. Mark those that are floating point.
#    * - `Lists of tensors`_
#      - Return a list of gradients for a list of tensors. Keep ``None`` out of the list.
#
# The small kernels are written with PyTorch operations, to keep them short. :term:`Autograd
# <autograd>` does not look inside a kernel, so they behave just as native code would. Each
# gradient is printed beside the one that autograd finds for the same formula in plain PyTorch.

from typing import Any

import torch
from torch import Tensor
from torch.autograd import gradcheck

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"
x = torch.tensor([1.0, 4.0, 2.0], dtype=torch.float64, device=device, requires_grad=True)
bias = torch.tensor([0.5, -1.0, 3.0], dtype=torch.float64, device=device, requires_grad=True)


def compare(label: str, loss: Tensor, plain_loss: Tensor, tensor: Tensor) -> None:
    """Print the gradients of two losses, summed, with respect to one tensor."""
    gradients = [torch.autograd.grad(each.sum(), tensor)[0] for each in (loss, plain_loss)]
    found, expected = (gradient.round(decimals=3).tolist() for gradient in gradients)
    print(f"{label} {found}, expected {expected}")


# %%
# An integer index
# ----------------
# An index is an ordinary ``Tensor`` argument. An integer tensor cannot have a gradient, so the
# backward returns ``None`` in its place. The backward still needs the index, to send each gradient
# back to the element that was read. An element that was read twice must get the sum of two
# gradients, so use ``index_add`` rather than an assignment.


@torch.library.custom_op("course::take_rows", mutates_args=())
def take_rows(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index).contiguous()


@take_rows.register_fake
def _(table: Tensor, index: Tensor) -> Tensor:
    # The result has the length of the index, but the dtype of the table.
    return table.new_empty(index.shape[0], *table.shape[1:])


def take_setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
    table, index = inputs
    ctx.save_for_backward(index)
    ctx.table_shape = table.shape  # The backward needs only the shape, so do not keep the table.


def take_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    (index,) = ctx.saved_tensors
    return grad.new_zeros(ctx.table_shape).index_add(0, index, grad), None


take_rows.register_autograd(take_backward, setup_context=take_setup)

index = torch.tensor([2, 0, 2], device=device)
compare("gradient", take_rows(x, index), x[index], x)

# %% hidden
torch.library.opcheck(take_rows, (x, index))
check_gradients(lambda x: take_rows(x, index), x)

# %%
# An optional tensor
# ------------------
# Annotate an optional tensor as ``Tensor | None``. The operator in this section computes
# ``x * scale + bias``, and the caller may leave out ``bias``, ``scale`` or both.
#
# The backward below is wrong. It asks ``ctx.needs_input_grad`` about ``bias`` in the way that works
# for a required tensor. That succeeds when there is a bias, and raises when there is none.


@torch.library.custom_op("course::fragile_shift", mutates_args=())
def fragile_shift(x: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    return x * scale if bias is None else x * scale + bias


def fragile_setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, bias, ctx.scale = inputs


def fragile_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    grad_bias = grad if ctx.needs_input_grad[1] else None  # WRONG: there may be no entry 1
    return grad * ctx.scale, grad_bias, None


fragile_shift.register_autograd(fragile_backward, setup_context=fragile_setup)
assert gradcheck(fragile_shift, (x, bias))

try:
    fragile_shift(x, bias=None).sum().backward()
except IndexError as error:
    show(error)
else:
    raise AssertionError("needs_input_grad had an entry for a bias of None")

# %% hidden
# The cause is in the :term:`dispatcher`, the part of PyTorch that routes each call of an operator.
# It drops arguments from the end of a call for as long as they equal their defaults, even if the
# caller wrote them out. PyTorch puts them back into ``inputs`` before it calls ``setup_context``,
# but it does not put them back into ``ctx.needs_input_grad``. The figure shows what the two held
# in five calls of this operator.

seen = {}


@torch.library.custom_op("course::watched_shift", mutates_args=())
def watched_shift(x: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    return x.clone()


def watch_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    seen["inputs"] = ["tensor" if isinstance(each, Tensor) else str(each) for each in inputs]


def watch_needs(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    seen["needs"] = [str(each) for each in ctx.needs_input_grad]
    return grad, None, None


watched_shift.register_autograd(watch_needs, setup_context=watch_inputs)
watched_calls = {
    "(x)": (x,),
    "(x, None)": (x, None),
    "(x, bias)": (x, bias),
    "(x, None, 2.0)": (x, None, 2.0),
    "(x, bias, 2.0)": (x, bias, 2.0),
}

fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharey=True)
fig.set_label(
    "Five calls of one operator. inputs always has three entries, but needs_input_grad lacks "
    "those of the last arguments when they equal their defaults"
)
lengths = []
for row, watched in enumerate(watched_calls.values()):
    torch.autograd.grad(watched_shift(*watched).sum(), x)
    lengths.append((len(seen["inputs"]), len(seen["needs"])))
    for ax, entries in zip(axes, (seen["inputs"], seen["needs"]), strict=True):
        for column in range(3):
            is_there = column < len(entries)
            style = {"fc": "#d4e6f4", "ec": "tab:blue"}
            if not is_there:
                style = {"fc": "#fff1e3", "ec": "tab:orange", "ls": "--"}
            ax.add_patch(plt.Rectangle((column - 0.45, row - 0.4), 0.9, 0.8, lw=1.5, **style))
            ax.text(
                column, row, entries[column] if is_there else "missing", ha="center", va="center"
            )
assert lengths == [(3, 1), (3, 1), (3, 2), (3, 3), (3, 3)]
for ax, title in zip(axes, ("inputs, in setup_context", "ctx.needs_input_grad"), strict=True):
    ax.set(title=title, xlim=(-0.55, 2.55), ylim=(4.5, -0.5), frame_on=False)
    ax.set_xticks(range(3), ["x", "bias=None", "scale=1.0"])
    ax.set_yticks(range(5), [f"shift{call}" for call in watched_calls], family="monospace")
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
plt.show()

# %%
# A tensor never equals the default of ``None``, so a bias that was given always has its entry. The
# fix is to note in ``setup_context`` whether the bias was given, and to test that first. If the
# backward needs the optional tensor's values, pass the tensor to ``save_for_backward``, which
# accepts ``None``, and test ``bias is not None`` instead.


@torch.library.custom_op("course::shift", mutates_args=())
def shift(x: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    return (x * scale if bias is None else x * scale + bias).contiguous()


@shift.register_fake
def _(x: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:  # The same defaults.
    return x.new_empty(x.shape)


def shift_setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, bias, scale = inputs  # Always all three, with the defaults filled in.
    ctx.has_bias, ctx.scale = bias is not None, scale


def shift_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    grad_bias = grad if ctx.has_bias and ctx.needs_input_grad[1] else None
    return grad * ctx.scale, grad_bias, None  # Always all three, too.


shift.register_autograd(shift_backward, setup_context=shift_setup)

compare("without a bias, gradient of x", shift(x, None, 2.0), x * 2.0, x)
compare("with a bias, gradient of bias", shift(x, bias) ** 2, (x + bias) ** 2, bias)

# %%
# Default values
# --------------
# Any argument with a default can be dropped in the same way, as ``scale`` was in the figure. Four
# rules follow from that, and ``shift`` keeps them all.
#
# * Give the fake kernel the same defaults as the kernel, because it receives the shortened call.
# * Do not unpack ``ctx.needs_input_grad`` into names, because its length varies. Index it.
# * Return one value from the backward for every positional argument. PyTorch discards the values
#   for the arguments that it dropped.
# * Return ``None`` for an optional tensor that was not given. Anything else, even a tensor of
#   zeros, is an error.
#
# Each way of calling takes a different path, so test every one: with the argument left out, with
# its default written out, and with another value. Test the compiled operator too.

compiled_shift = torch.compile(lambda *args: shift(*args), backend="aot_eager", fullgraph=True)
calls = {
    "shift(x)": (x,),
    "shift(x, None)": (x, None),
    "shift(x, bias)": (x, bias),
    "shift(x, None, 2.0)": (x, None, 2.0),
}
for call, args in calls.items():
    torch.library.opcheck(shift, args)  # This raises an error if it finds a fault.
    print(
        f"{call:20} gradcheck {gradcheck(shift, args)}, compiled {gradcheck(compiled_shift, args)}"
    )

# %% hidden
assert gradcheck(shift, (x, bias, 2.0)) and gradcheck(shift, (x, bias.detach()))
assert gradcheck(shift, (x.detach(), bias)) and gradcheck(lambda x: shift(x, bias=None), (x,))
watched_shift.register_autograd(lambda ctx, grad: (grad, grad * 0, None))
for absent in ((), (None, 2.0)):
    with raises(RuntimeError):
        torch.autograd.grad(watched_shift(x, *absent).sum(), x)

# %%
# A keyword-only argument
# -----------------------
# An argument after a ``*`` in the signature can be passed only by name. The ``setup_context`` below
# is wrong, because it expects to find such an argument in ``inputs``. The error comes from the
# forward call, and only when an input requires a gradient, so a test of inference misses it.


@torch.library.custom_op("course::fragile_power", mutates_args=())
def fragile_power(x: Tensor, *, exponent: float = 2.0) -> Tensor:
    return x**exponent


def three_parameters(ctx: Any, inputs: tuple, output: Tensor) -> None:  # WRONG: one is missing
    x, ctx.exponent = inputs
    ctx.save_for_backward(x)


def fragile_power_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    (x,) = ctx.saved_tensors
    return grad * ctx.exponent * x ** (ctx.exponent - 1), None  # WRONG: one value too many


fragile_power.register_autograd(fragile_power_backward, setup_context=three_parameters)
assert_close(fragile_power(x.detach()), x.detach() ** 2)

try:
    fragile_power(x, exponent=3.0)
except TypeError as error:
    assert "keyword_only_inputs" in str(error)
    show(error)
else:
    raise AssertionError("setup_context ran without keyword_only_inputs")

# %%
# PyTorch keeps keyword-only arguments apart from the others. If an operator has any, PyTorch passes
# them to ``setup_context`` in a dictionary, with the defaults filled in. It passes all four
# parameters by name, so they must be called exactly ``ctx``, ``inputs``, ``keyword_only_inputs``
# and ``output``. Keyword-only arguments are not in ``inputs``, and the backward returns nothing for
# them, not even ``None``.
#
# Only the ``*`` in the signature matters. An ordinary argument that the caller happens to pass by
# name, as in ``shift(x, scale=2.0)``, still arrives in ``inputs``.


@torch.library.custom_op("course::power", mutates_args=())
def power(x: Tensor, *, exponent: float = 2.0) -> Tensor:
    return (x**exponent).contiguous()


@power.register_fake
def _(x: Tensor, *, exponent: float = 2.0) -> Tensor:
    return x.new_empty(x.shape)


def power_setup(ctx: Any, inputs: tuple, keyword_only_inputs: dict, output: Tensor) -> None:
    (x,) = inputs
    ctx.save_for_backward(x)
    ctx.exponent = keyword_only_inputs["exponent"]


def power_backward(ctx: Any, grad: Tensor) -> Tensor:
    (x,) = ctx.saved_tensors
    return grad * ctx.exponent * x ** (ctx.exponent - 1)  # One positional argument, one gradient.


power.register_autograd(power_backward, setup_context=power_setup)

compare("default exponent, gradient", power(x), x**2, x)
compare("exponent 3, gradient", power(x, exponent=3.0), x**3, x)

# %% hidden
torch.library.opcheck(power, (x,), {"exponent": 3.0})
check_gradients(lambda x: (power(x), power(x, exponent=2.0), power(x, exponent=3.0)), x)
assert gradcheck(lambda x: shift(x, scale=2.0), (x,))

# %%
# Several outputs
# ---------------
# Annotate the result as a tuple, and return a tuple from the fake kernel too. ``setup_context``
# then receives the tuple as ``output``, and the backward receives one gradient for each output.
# An input that affects several outputs gets the sum of what each one sends back.


@torch.library.custom_op("course::sin_cos", mutates_args=())
def sin_cos(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.sin().contiguous(), x.cos().contiguous()


@sin_cos.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)  # Two tensors, not the same one twice.


def sin_cos_setup(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output)


def sin_cos_backward(ctx: Any, grad_sin: Tensor, grad_cos: Tensor) -> Tensor:
    sin, cos = ctx.saved_tensors
    return grad_sin * cos - grad_cos * sin


sin_cos.register_autograd(sin_cos_backward, setup_context=sin_cos_setup)

sin, cos = sin_cos(x)
compare("both outputs used, gradient", sin * cos, x.sin() * x.cos(), x)
sin, cos = sin_cos(x)
compare("only the sine used, gradient", sin, x.sin(), x)

# %%
# The second loss does not use the cosine, and the backward needed no special case for that: PyTorch
# passes a tensor of zeros as the gradient of an unused output.
#
# If those zeros are large enough to matter, call ``ctx.set_materialize_grads(False)`` in
# ``setup_context``. The backward then receives ``None`` in their place, and must test each gradient
# for ``None``. The saving is not guaranteed under ``torch.compile``, which still passes zeros for
# an output that leaves the compiled function.

# %% hidden
torch.library.opcheck(sin_cos, (x,))
check_gradients(lambda x: (*sin_cos(x), sin_cos(2 * x)[0]), x)


@torch.library.custom_op("course::watched_pair", mutates_args=())
def watched_pair(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.clone(), x.clone()


def watch_unused(ctx: Any, used: Tensor, unused: Tensor | None) -> Tensor:
    seen["unused"] = unused
    return used


watched_pair.register_autograd(watch_unused)
torch.autograd.grad(watched_pair(x)[0].sum(), x)
assert_close(seen["unused"], torch.zeros_like(x))
watched_pair.register_autograd(
    watch_unused, setup_context=lambda ctx, inputs, output: ctx.set_materialize_grads(False)
)
torch.autograd.grad(watched_pair(x)[0].sum(), x)
assert seen["unused"] is None

# %%
# Outputs with no gradient
# ------------------------
# A kernel has no ``ctx``. If it computes something that the backward can reuse, such as a position
# or a statistic, it must return that value as one more output. The operator below divides a vector
# by its largest element, and also returns that element, ``peak``, and its ``position``.
#
# The backward still takes one parameter for each output. An integer output never has a gradient, so
# ignore its parameter. A floating-point output is different: autograd assumes that your backward
# handles it. If you ignore its gradient, say so with ``ctx.mark_non_differentiable``. The output
# then has ``requires_grad=False``, like a detached tensor, instead of seeming to carry a gradient
# that your backward throws away.


@torch.library.custom_op("course::divide_by_peak", mutates_args=())
def divide_by_peak(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    peak, position = x.max(dim=0, keepdim=True)
    return x / peak, peak, position


@divide_by_peak.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The fake kernel must give the position its integer dtype.
    return x.new_empty(x.shape), x.new_empty(1), x.new_empty(1, dtype=torch.int64)


def peak_setup(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    result, peak, position = output
    ctx.mark_non_differentiable(peak)  # If there are several, pass them all in one call.
    ctx.save_for_backward(result, peak, position)


def peak_backward(ctx: Any, grad: Tensor, _grad_peak: Tensor, _grad_position: Tensor) -> Tensor:
    result, peak, position = ctx.saved_tensors
    through_peak = -(grad * result).sum(dim=0, keepdim=True)
    return grad.index_add(0, position, through_peak) / peak


divide_by_peak.register_autograd(peak_backward, setup_context=peak_setup)

result, peak, position = divide_by_peak(x)
print("requires_grad:", result.requires_grad, peak.requires_grad, position.requires_grad)
compare("gradient", result, x / x.max(), x)
assert result.requires_grad and not peak.requires_grad and not position.requires_grad

# %%
# Marking has a price. To :term:`double backward`, a marked output is a constant, so a backward that
# uses ``peak`` gives wrong second derivatives, with no error. If you need those, or if a loss may
# use the statistic, leave the output unmarked and add its gradient in the backward. The finished
# operator below does that.

# %% hidden
torch.library.opcheck(divide_by_peak, (x,))
check_gradients(lambda x: divide_by_peak(x)[0], x)
assert not torch.autograd.gradgradcheck(lambda x: divide_by_peak(x)[0], (x,), raise_exception=False)

# %%
# Lists of tensors
# ----------------
# Annotate a list as ``list[Tensor]``, whether it is an argument or the result. A list counts as one
# argument or one output. For a list result, the backward receives one list of gradients, with zeros
# for unused elements. For a list argument, it returns one list of the same length, which must be a
# ``list`` and not a tuple, and may hold ``None`` for a tensor that needs no gradient. That
# argument's entry in ``ctx.needs_input_grad`` is a list too.
#
# This operator multiplies every tensor of a list by ``factor``, a tensor that holds one number.


@torch.library.custom_op("course::scale_all", mutates_args=())
def scale_all(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    return [(tensor * factor).contiguous() for tensor in tensors]


@scale_all.register_fake
def _(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def scale_all_setup(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    tensors, factor = inputs
    ctx.save_for_backward(factor, *tensors)  # It takes tensors one by one, so unpack the list.


def scale_all_backward(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    factor, *tensors = ctx.saved_tensors
    grad_factor = sum((grad * tensor).sum() for grad, tensor in zip(grads, tensors, strict=True))
    return [grad * factor for grad in grads], grad_factor


scale_all.register_autograd(scale_all_backward, setup_context=scale_all_setup)

factor = torch.tensor(3.0, dtype=torch.float64, device=device, requires_grad=True)
compare("gradient of bias", scale_all([x, bias], factor)[1], bias * factor, bias)
compare("gradient of factor", scale_all([x, bias], factor)[0], x * factor, factor)

# gradcheck does not look inside lists, so give it the tensors one by one.
print("gradcheck passes:", gradcheck(lambda a, b, c: scale_all([a, b], c), (x, bias, factor)))

# %% hidden
torch.library.opcheck(scale_all, ([x, bias.detach()], factor))
check_gradients(lambda a, b, c: tuple(scale_all([a, b], c)), x, bias, factor)

# %%
# Mistake: ``None`` in a list that needs gradients
# ------------------------------------------------
# An argument may also be a ``list[Tensor | None]``, but the use of one below is wrong. Autograd
# looks inside a list only when every element is a tensor. With a single ``None`` in the list, none
# of its tensors gets a gradient through the operator. There is no error, and ``opcheck`` passes.


@torch.library.custom_op("course::sum_present", mutates_args=())
def sum_present(tensors: list[Tensor | None]) -> Tensor:  # WRONG: if they need gradients
    return torch.stack([tensor for tensor in tensors if tensor is not None]).sum(dim=0)


@sum_present.register_fake
def _(tensors: list[Tensor | None]) -> Tensor:
    first = next(tensor for tensor in tensors if tensor is not None)
    return first.new_empty(first.shape)


def present_setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.present = [tensor is not None for tensor in inputs[0]]


def present_backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    return [grad if present else None for present in ctx.present]


sum_present.register_autograd(present_backward, setup_context=present_setup)

compare("no None, gradient", sum_present([x, bias]) + x, x + bias + x, x)
compare("one None, gradient", sum_present([x, None, bias]) + x, x + bias + x, x)
assert gradcheck(lambda a, b: sum_present([a, b]), (x, bias))
assert not sum_present([x, None, bias]).requires_grad
assert set(torch.library.opcheck(sum_present, ([x, None, bias],)).values()) == {"SUCCESS"}

# %%
# Let the operator take a ``list[Tensor]``, and remove each ``None`` in a plain Python function that
# calls the operator. If the kernel must know where the gaps were, pass a ``list[bool]`` as well.
# This function removes the gaps before it calls ``scale_all``, and puts them back afterwards.


def scale_present(tensors: list[Tensor | None], factor: Tensor) -> list[Tensor | None]:
    scaled = iter(scale_all([tensor for tensor in tensors if tensor is not None], factor))
    return [None if tensor is None else next(scaled) for tensor in tensors]


compare("one None, gradient", scale_present([x, None, bias], factor)[0], x * factor, x)

# %%
# A ``list[Tensor | None]`` is safe for tensors that need no gradient, such as one optional index
# for each dimension. The backward must then match the way that autograd saw the list. Return a list
# of ``None`` if the list's entry in ``ctx.needs_input_grad`` is a list, and a single ``None`` if it
# is not.

# %% hidden
check_gradients(lambda a, b, c: scale_present([a, None, b], c)[2], x, bias, factor)


@torch.library.custom_op("course::with_lists", mutates_args=())
def with_lists(x: Tensor, indices: list[Tensor | None], sizes: list[int]) -> Tensor:
    return x.clone()


def matching_backward(ctx: Any, grad: Tensor) -> tuple:
    needs = ctx.needs_input_grad[1:]
    return grad, *([None] * len(need) if isinstance(need, list) else None for need in needs)


with_lists.register_autograd(matching_backward)
for lists in (([index, None], [1]), ([index, index], [1]), ([index, None], [])):
    assert gradcheck(lambda x, lists=lists: with_lists(x, *lists), (x,))
with_lists.register_autograd(lambda ctx, grad: (grad, [None], None))
assert gradcheck(lambda x: with_lists(x, [index], [1]), (x,))
with raises(RuntimeError, "same structure"):
    torch.autograd.grad(with_lists(x, [index], []).sum(), x)

# %% finished
# The finished operator
# ---------------------
# This operator is the loss of a language model. It adds an optional ``bias`` to each row of
# ``logits``, divides by a keyword-only ``temperature``, and returns the cross-entropy of each row
# against the integer ``target``. Its second output is the logarithm of each row's sum of
# exponentials. Some training recipes penalise that statistic, so it is left differentiable. The
# kernel is NumPy, standing in for yours.

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


def check_arguments(logits: Tensor, target: Tensor, bias: Tensor | None) -> None:
    torch._check(logits.dim() == 2, lambda: f"logits must be 2-D, got {logits.shape}")
    torch._check(logits.is_floating_point(), lambda: f"logits must be floats, got {logits.dtype}")
    torch._check(target.dtype == torch.int64, lambda: f"target must be int64, got {target.dtype}")
    torch._check(target.shape == logits.shape[:1], lambda: "target must have one entry per row")
    torch._check(target.device == logits.device, lambda: "target must be on the device of logits")
    if bias is not None:
        torch._check(bias.shape == logits.shape[1:], lambda: "bias must have one entry per column")
        torch._check(bias.dtype == logits.dtype, lambda: "bias must have the dtype of logits")
        torch._check(bias.device == logits.device, lambda: "bias must be on the device of logits")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("token_loss has no forward-mode derivative")


def scores_of(logits: Tensor, bias: Tensor | None, temperature: float) -> Tensor:
    """Compute in at least float32. In float16, a long sum stops growing, and is far too small."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (wide if bias is None else wide + bias) / temperature


@torch.library.custom_op("my_ops::token_loss", mutates_args=())
def token_loss(
    logits: Tensor, target: Tensor, bias: Tensor | None = None, *, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    check_arguments(logits, target, bias)
    scores = scores_of(logits, bias, temperature).numpy(force=True)
    columns = target.numpy(force=True)
    # Only the kernel can check the values of an index. The fake kernel has no values to read.
    if ((columns < 0) | (columns >= scores.shape[1])).any():
        raise IndexError(f"target must be from 0 to {scores.shape[1] - 1}")
    log_sum = np.logaddexp.reduce(scores, axis=1, dtype=np.float64)
    loss = log_sum - scores[np.arange(len(columns)), columns]
    return logits.new_tensor(loss), logits.new_tensor(log_sum)


@token_loss.register_fake
def _(
    logits: Tensor, target: Tensor, bias: Tensor | None = None, *, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    check_arguments(logits, target, bias)
    return logits.new_empty(target.shape), logits.new_empty(target.shape)


def token_loss_setup(ctx: Any, inputs: tuple, keyword_only_inputs: dict, output: tuple) -> None:
    ctx.save_for_backward(*inputs)  # bias may be None
    ctx.temperature = keyword_only_inputs["temperature"]


def token_loss_backward(ctx: Any, grad_loss: Tensor, grad_log_sum: Tensor) -> tuple:
    logits, target, bias = ctx.saved_tensors
    probabilities = scores_of(logits, bias, ctx.temperature).softmax(dim=1)
    grad_loss = grad_loss.to(probabilities.dtype)  # autograd narrows the gradients again
    # Both outputs grow with every score, and the loss also falls with the target's score.
    grad_scores = probabilities * (grad_loss + grad_log_sum)[:, None]
    grad_scores = grad_scores.scatter_add(1, target[:, None], -grad_loss[:, None])
    grad_logits = grad_scores / ctx.temperature
    # The bias was added to every row, so its gradient is the sum over the rows.
    grad_bias = grad_logits.sum(dim=0) if bias is not None and ctx.needs_input_grad[2] else None
    return grad_logits, None, grad_bias  # for logits, target and bias; nothing for temperature


token_loss.register_autograd(token_loss_backward, setup_context=token_loss_setup)

logits = torch.tensor([[1.0, 2.0, 0.5], [0.0, -1.0, 3.0]], requires_grad=True)
target = torch.tensor([1, 0])
loss, log_sum = token_loss(logits, target, temperature=2.0)
plain_loss = torch.nn.functional.cross_entropy(logits / 2.0, target, reduction="none")
for name, each in (("gradient", loss), ("expected", plain_loss)):
    print(name, torch.autograd.grad(each.sum(), logits)[0].double().round(decimals=3).tolist())

# %% hidden
rows = torch.randn(3, 2, dtype=torch.float64, device=device).T.requires_grad_()
labels = torch.tensor([2, 0], device=device)


def every_call(rows: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return (
        *token_loss(rows, labels),
        token_loss(rows, labels, None, temperature=0.5)[0],
        token_loss(rows, labels, bias=bias)[1],
        *token_loss(rows, labels, bias, temperature=2.0),
    )


warmed = (rows + bias) / 2.0
assert_close(loss, plain_loss)
assert_close(
    every_call(rows, bias)[-2:],
    (torch.nn.functional.cross_entropy(warmed, labels, reduction="none"), warmed.logsumexp(1)),
)
check_gradients(every_call, rows, bias)
assert torch.autograd.gradgradcheck(every_call, (rows, bias))
assert gradcheck(every_call, (rows.detach(), bias)) and gradcheck(every_call, (rows, bias.detach()))
torch.library.opcheck(token_loss, (rows, labels))
torch.library.opcheck(token_loss, (rows, labels, bias), {"temperature": 2.0})
for outside in (labels - 1, labels + 1):
    with raises(IndexError, "from 0 to 2"):
        token_loss(rows, outside)
with raises(RuntimeError, "one entry per column"):
    token_loss(rows, labels, bias[:1])

# %%
# Limits
# ------
# A tensor cannot be keyword-only, even an optional one. The definition below is wrong for that
# reason. Move the tensor before the ``*``, where callers can still pass it by name.

try:

    @torch.library.custom_op("course::masked", mutates_args=())
    def masked(x: Tensor, *, mask: Tensor | None = None) -> Tensor:  # WRONG: a tensor after the *
        return x.clone() if mask is None else x * mask

except NotImplementedError as error:
    assert "kwarg-only Tensor" in str(error)
    show(error)
else:
    raise AssertionError("custom_op accepted a keyword-only tensor")

# %%
# ``custom_op`` also refuses the annotations below, with a ``ValueError``.
#
# .. list-table::
#    :header-rows: 1
#
#    * - Refused
#      - Use instead
#    * - An optional result, ``Tensor | None``
#      - Return an empty tensor when there is nothing to return.
#    * - An optional list, ``list[Tensor] | None``
#      - Take a ``list[Tensor]``, and pass an empty list.
#    * - ``*tensors``, or a tuple, a dictionary or a nested list of tensors
#      - Take one flat ``list[Tensor]``, and flatten in a Python function that calls the operator.
#    * - A result of varying length, ``tuple[Tensor, ...]``
#      - Return a ``list[Tensor]``.
#
# An operator that takes or returns a list of tensors has two more traps. Both end in the error
# "Expected the return from backward to be of the same structure as the inputs".
#
# * Autograd takes any empty list for a list of tensors. So for a ``list[int]`` that is empty, the
#   backward must return ``[]`` rather than ``None``.
# * Older releases, such as torch 2.11, do not discard the values for arguments that were dropped.
#   To support them, cut the backward's tuple to ``len(ctx.needs_input_grad)`` values.
#
# What to read next
# -----------------
# :doc:`/course/python/mutation` covers the one kind of argument that is left: a tensor that the
# operator writes to, such as a cache. :doc:`/docs/cheat_sheet` lists every argument type with its
# spelling in a :term:`schema`.
