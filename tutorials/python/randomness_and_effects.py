"""
Randomness, side effects and no tensor inputs
=============================================

The compiler assumes that an operator only computes a result from its arguments, so it merges two
random calls into one and deletes a call that only logs. Write operators that survive both, and one
that takes no tensor at all.

:You will build: ``my_ops::add_noise``, a random operator that works with ``torch.manual_seed``,
    checkpointing, ``vmap`` and the compiler.
:You need: torch>=2.13, numpy, matplotlib
:Read first: :doc:`/course/python/mutation`, :doc:`/course/python/vmap`
"""

# %% hidden
import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

torch.manual_seed(0)

# %%
# Pass the seed in
# ----------------
# A function is *pure* if the same arguments always give the same result, and it does nothing else.
# PyTorch assumes that your operator is pure, apart from any write that it declares. A
# :term:`kernel` that draws random numbers, as dropout does, breaks that assumption.
#
# The best way to write a random operator is to make it pure after all. A random number generator
# always gives the same numbers when it starts from the same *seed*, so make the seed an argument of
# the operator. Then put a plain function in front that draws a new seed with ``torch.randint``.
# That is now the only random step, and every part of PyTorch already knows how to handle it.
#
# This operator adds Gaussian noise. Users call the function ``noise``.

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"


@torch.library.custom_op("course::noise_from_seed", mutates_args=())
def noise_from_seed(x: Tensor, seed: Tensor) -> Tensor:
    generator = np.random.default_rng(seed.item())
    return x.contiguous() + x.new_tensor(generator.standard_normal(x.shape))


@noise_from_seed.register_fake
def _(x: Tensor, seed: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def noise_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return grad, None  # Adding noise does not change the gradient, and the seed has none.


noise_from_seed.register_autograd(noise_backward)


def noise(x: Tensor) -> Tensor:
    seed = torch.randint(2**62, (), device=x.device)
    return noise_from_seed(x, seed)


x = torch.zeros(400, device=device, requires_grad=True)
torch.manual_seed(0)
print("first call: ", noise(x)[:3].detach().cpu())
print("second call:", noise(x)[:3].detach().cpu())

# %%
# The seed is a tensor and not an ``int``, so that the compiler can pass it along without having to
# read its value. If your :term:`backward` needs the noise again, as dropout's needs its mask, save
# the seed and generate the noise a second time. That takes far less memory than saving the noise.
#
# The reference
# -------------
# The :term:`reference` is the same computation in plain PyTorch. The kernel uses NumPy's generator,
# so it cannot give the same numbers as the reference, and you compare their behaviour instead.
# Users rely on three things:
#
# * After ``torch.manual_seed``, a program gives the same numbers each time.
# * The gradient is right under *activation checkpointing*. To save memory, ``checkpoint`` throws
#   away the results of the forward pass. In the backward pass it rewinds PyTorch's generator and
#   computes them again, so the second run must draw the same noise as the first.
# * Two calls give different noise, even in compiled code.


def reference(x: Tensor) -> Tensor:
    return x + torch.randn(x.shape, dtype=x.dtype, device=x.device)


def repeats_with_seed(function: Callable[[Tensor], Tensor]) -> bool:
    torch.manual_seed(1)
    first = function(x)
    torch.manual_seed(1)
    return torch.equal(first, function(x))


def survives_checkpoint(function: Callable[[Tensor], Tensor]) -> bool:
    y = checkpoint(lambda x: function(x).exp(), x, use_reentrant=False)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    return torch.allclose(gradient, y)  # exp is its own derivative, so the gradient should be y.


def two_compiled_calls(function: Callable[[Tensor], Tensor]) -> Tensor:
    def both(x: Tensor) -> Tensor:
        return torch.stack([function(x), function(x)])

    torch.compiler.reset()  # Forget what earlier calls compiled.
    return torch.compile(both, backend="aot_eager", fullgraph=True)(x)


for function in (reference, noise):
    repeats, survives = repeats_with_seed(function), survives_checkpoint(function)
    differ = not torch.equal(*two_compiled_calls(function))
    print(f"{function.__name__}:")
    print("  repeats with a seed:      ", repeats)
    print("  survives a checkpoint:    ", survives)
    print("  two compiled calls differ:", differ)
    assert repeats and survives and differ

# %%
# Draw from PyTorch's generator
# -----------------------------
# The next operator is wrong, because its kernel keeps a generator of its own. PyTorch can neither
# seed that generator nor rewind it. So the operator ignores ``torch.manual_seed``, and under
# checkpointing the gradient is silently computed for different noise than the loss was.

own_generator = np.random.default_rng(0)


@torch.library.custom_op("course::own_noise", mutates_args=())
def own_noise(x: Tensor) -> Tensor:
    # WRONG: the numbers do not depend on PyTorch's generator.
    return x.contiguous() + x.new_tensor(own_generator.standard_normal(x.shape))


own_noise.register_autograd(lambda ctx, grad: grad)

print("repeats with a seed:  ", repeats_with_seed(own_noise))
print("survives a checkpoint:", survives_checkpoint(own_noise))
assert not repeats_with_seed(own_noise) and not survives_checkpoint(own_noise)

# %%
# Tell the compiler
# -----------------
# Drawing a seed from PyTorch's generator *inside* the kernel fixes both of those faults, but the
# next operator, which does so, is still wrong. The compiler cannot see into the kernel, so it takes
# the operator for a pure function. When it compiles for training, it can replace two calls that
# have the same arguments with a single call. A model that makes two noisy copies of one input, as
# contrastive learning does, then gets the same copy twice.


@torch.library.custom_op("course::untagged_noise", mutates_args=())
def untagged_noise(x: Tensor) -> Tensor:
    seed = torch.randint(2**62, ())  # WRONG: nothing tells the compiler that this is random.
    generator = np.random.default_rng(seed.item())
    return x.contiguous() + x.new_tensor(generator.standard_normal(x.shape))


untagged_noise.register_fake(lambda x: x.new_empty(x.shape))
untagged_noise.register_autograd(lambda ctx, grad: grad)

merged = two_compiled_calls(untagged_noise)
print("repeats with a seed:      ", repeats_with_seed(untagged_noise))
print("survives a checkpoint:    ", survives_checkpoint(untagged_noise))
print("two compiled calls differ:", not torch.equal(*merged))
assert repeats_with_seed(untagged_noise) and survives_checkpoint(untagged_noise)
assert torch.equal(*merged)

# %% hidden
# The figure plots the noise of the first call against that of the second. Independent noise makes
# a cloud, and merged calls make a straight line.

torch.library.opcheck(untagged_noise, (x,))

fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharex=True, sharey=True)
fig.set_label("One call's noise against the next: a straight line if merged, otherwise a cloud")
axes[0].plot(*merged.detach().cpu(), ".", color="tab:orange")
axes[0].set(title="compiled, seed drawn in the kernel", xlabel="first call", ylabel="second call")
axes[1].plot(*two_compiled_calls(noise).detach().cpu(), ".", color="tab:blue")
axes[1].set(title="compiled, seed passed in", xlabel="first call")
plt.show()

# %%
# If your kernel has to draw its own seed, mark the operator as random with
# ``torch.Tag.nondeterministic_seeded``. That tag prevents the merge from torch 2.14 on. Torch 2.13
# merges the calls in spite of it, which is one reason to pass the seed in instead.


@torch.library.custom_op(
    "course::tagged_noise", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def tagged_noise(x: Tensor) -> Tensor:
    seed = torch.randint(2**62, ())
    generator = np.random.default_rng(seed.item())
    return x.contiguous() + x.new_tensor(generator.standard_normal(x.shape))


tagged_noise.register_fake(lambda x: x.new_empty(x.shape))
tagged_noise.register_autograd(lambda ctx, grad: grad)

differ = not torch.equal(*two_compiled_calls(tagged_noise))
print("two compiled calls differ:", differ)
assert differ == (torch.__version__ >= "2.14")

# %%
# Randomness under vmap
# ---------------------
# The other reason is :term:`vmap`, whose ``randomness`` argument asks for either the ``"same"``
# noise in every sample or ``"different"`` noise. An operator with no vmap :term:`rule` runs in a
# loop over the samples, and that loop ignores the request, with or without the tag. But
# ``torch.randint`` obeys it, by drawing either one seed for the whole batch or one for each sample.


def samples_are_equal(function: Callable[[Tensor], Tensor], randomness: str) -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # It is about the loop.
        result = torch.vmap(function, randomness=randomness)(torch.zeros(2, 5, device=device))
    return torch.equal(result[0], result[1])


for randomness in ("same", "different"):
    print(f"Do two samples get equal noise with randomness={randomness!r}?")
    print("  reference:     ", samples_are_equal(reference, randomness))
    print("  seed passed in:", samples_are_equal(noise, randomness))
    print("  tag only:      ", samples_are_equal(tagged_noise, randomness))
    assert samples_are_equal(reference, randomness) == (randomness == "same")
    assert samples_are_equal(noise, randomness) == (randomness == "same")
    assert not samples_are_equal(tagged_noise, randomness)

# %%
# Side effects
# ------------
# A *side effect* is anything that an operator does besides computing its result, such as logging,
# printing or sending a message. A :term:`schema` has no way to describe that. If the operator
# returns nothing and changes no tensor, the compiler concludes that the call does nothing, and
# deletes it.
#
# So give the operator an effect that a schema can describe: a declared write to a tensor. The
# operator below appends to a log, and also adds 1 to a counter. The compiler keeps all the calls
# that write to the same tensor, and keeps them in order.

log: list[float] = []


@torch.library.custom_op("course::record", mutates_args={"count"})
def record(x: Tensor, count: Tensor) -> None:
    log.append(x.sum().item())
    count += 1


def print_logs(step: Callable[..., Tensor], *args: Tensor) -> None:
    """Print what a function logs in eager mode, and then what it logs when compiled."""
    log.clear()
    step(*args)
    print("eager:   ", log)
    log.clear()
    torch.compile(step, backend="aot_eager", fullgraph=True)(*args)
    print("compiled:", log)


def step(x: Tensor, count: Tensor) -> Tensor:
    record(x, count)
    record(x + 1, count)
    return x * 2


one = torch.ones(1, device=device)
count = torch.zeros((), dtype=torch.int64, device=device)
print_logs(step, one, count)
assert log == [1.0, 2.0] and count == 4

# %%
# The next operator is wrong because it has no such counter. It logs in :term:`eager mode`, and
# silently logs nothing once the model is compiled.


# WRONG: as far as the schema says, this operator does nothing.
@torch.library.custom_op("course::dropped", mutates_args=())
def dropped(x: Tensor) -> None:
    log.append(x.sum().item())


dropped.register_fake(lambda x: None)


def dropped_step(x: Tensor) -> Tensor:
    dropped(x)
    dropped(x + 1)
    return x * 2


print_logs(dropped_step, one)
assert not log

# %% hidden
log.clear()
dropped(one)
assert log == [1.0]
_ = torch.library.opcheck(dropped, (x.detach(),))

# %%
# The counter has to outlive the compiled function, as an argument or a module's buffer does. The
# next function is wrong because it makes a temporary counter. Nothing can read that counter
# afterwards, so the compiler deletes the calls again.


def temporary_step(x: Tensor) -> Tensor:
    count = torch.zeros((), dtype=torch.int64, device=x.device)  # WRONG: it is never read.
    record(x, count)
    record(x + 1, count)
    return x * 2


print_logs(temporary_step, one)
assert not log

# %%
# There is also a more direct way, ``register_effect``, which tells the compiler to keep an
# operator's calls in order and needs no counter. It is undocumented, so expect it to change.


@torch.library.custom_op("course::ordered", mutates_args=())
def ordered(x: Tensor) -> None:
    log.append(x.sum().item())


ordered.register_fake(lambda x: None)
ordered.register_effect(torch.library.EffectType.ORDERED)


def ordered_step(x: Tensor) -> Tensor:
    ordered(x)
    ordered(x + 1)
    return x * 2


print_logs(ordered_step, one)
assert log == [1.0, 2.0]

# %%
# No tensor inputs
# ----------------
# A *factory* operator makes a tensor from plain numbers, as ``torch.zeros`` does. The
# :term:`dispatcher` normally chooses a kernel by the device of the tensor arguments, and a factory
# has none. So give it an argument that is named ``device`` and annotated ``torch.device``, and
# ``custom_op`` chooses the kernel by that argument.
#
# The operator below makes a Hann window, a bell-shaped curve used in signal processing. Its
# reference is ``torch.hann_window``. A factory needs two more things:
#
# * The :term:`fake kernel` must make its result on ``device`` too. A call for the
#   :term:`meta device`, whose tensors have a shape but no data, does not reach a factory's fake
#   kernel by itself. So register the same function as the kernel for ``"meta"``.
# * PyTorch's own factories use the default device when you name none, but an operator does not. So
#   look the default up in the function that your users call.


@torch.library.custom_op("course::hann", mutates_args=(), device_types=("cpu", "cuda"))
def hann_operator(length: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.hanning(length)).to(device, torch.float32)


@hann_operator.register_kernel("meta")
@hann_operator.register_fake
def _(length: int, device: torch.device) -> Tensor:
    return torch.empty(length, dtype=torch.float32, device=device)


def hann(length: int, device: torch.device | str | None = None) -> Tensor:
    """Return the window in float32."""
    torch._check(length >= 0, lambda: "hann: the length must not be negative")
    # This finds the default device if there is none. torch.get_default_device() does not compile.
    return hann_operator(length, torch.empty(0, device=device).device)


print("window:  ", hann(5, device).cpu())
print("expected:", torch.hann_window(5, periodic=False))
with torch.device("meta"):  # This changes the default device.
    print(hann(5))
    assert hann(5).is_meta

# %% hidden
window = torch.hann_window(9, periodic=False, device=device)
assert_close(hann(9, device), window)
taper = torch.compile(lambda x: x * hann(x.shape[0], x.device), backend="aot_eager", fullgraph=True)
assert_close(taper(window), window * window)
with torch.device("meta"):
    assert torch.compile(lambda: hann(5), backend="aot_eager", fullgraph=True)().is_meta

# %%
# The next factory is wrong, because it names a device type but has no ``device`` argument.
# ``custom_op`` refuses to define it.


def without_device(length: int) -> Tensor:  # WRONG: there is no device argument.
    return torch.from_numpy(np.hanning(length)).float()


try:
    torch.library.custom_op("course::lost", without_device, mutates_args=(), device_types="cpu")
except ValueError as error:
    print(f"ValueError: {error}")
else:
    raise AssertionError("a factory with no device was accepted")

# %% test
# Check it
# --------
# Run ``opcheck`` on each operator, with a fixed seed for the random one. ``opcheck`` does not know
# what the noise should look like, so check its mean and standard deviation on a large sample too.

torch.library.opcheck(noise_from_seed, (x, torch.tensor(7, device=device)))
torch.library.opcheck(record, (one, count.clone()))
torch.library.opcheck(hann_operator, (9, torch.device(device)))

torch.manual_seed(0)
sample = noise(torch.zeros(100_000, device=device))
assert abs(sample.mean()) < 0.02 and abs(sample.std() - 1) < 0.02
print(f"mean {sample.mean():.3f}, expected 0")
print(f"standard deviation {sample.std():.3f}, expected 1")

# %% finished
# The finished operator
# ---------------------
# Here is the random operator with checks of its arguments. For your own operator, keep the ``seed``
# argument and the function in front, and start your kernel's generator from that seed.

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


def check_add_noise(x: Tensor, seed: Tensor) -> None:
    if not x.is_floating_point():
        raise TypeError(f"add_noise: expected a floating-point tensor, got {x.dtype}")
    if seed.dim() != 0 or seed.dtype != torch.int64:
        found = f"{seed.dtype} of shape {list(seed.shape)}"
        raise ValueError(f"add_noise: expected one int64 as the seed, got {found}")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("add_noise has no forward-mode derivative")


@torch.library.custom_op("my_ops::add_noise", mutates_args=())
def add_noise_operator(x: Tensor, seed: Tensor) -> Tensor:
    check_add_noise(x, seed)
    generator = np.random.default_rng(seed.item())
    return x.contiguous() + x.new_tensor(generator.standard_normal(x.shape))


@add_noise_operator.register_fake
def _(x: Tensor, seed: Tensor) -> Tensor:
    check_add_noise(x, seed)
    return x.new_empty(x.shape)


def add_noise_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return grad, None


add_noise_operator.register_autograd(add_noise_backward)


def add_noise(x: Tensor) -> Tensor:
    """Return x plus Gaussian noise, with a new seed from PyTorch's generator on every call."""
    seed = torch.randint(2**62, (), device=x.device)
    return add_noise_operator(x, seed)


torch.manual_seed(0)
print("first call:       ", add_noise(torch.zeros(3)))
print("second call:      ", add_noise(torch.zeros(3)))
torch.manual_seed(0)
print("first call, again:", add_noise(torch.zeros(3)))

# %% hidden
assert repeats_with_seed(add_noise) and survives_checkpoint(add_noise)
assert not torch.equal(*two_compiled_calls(add_noise))
assert samples_are_equal(add_noise, "same") and not samples_are_equal(add_noise, "different")
assert add_noise(torch.zeros((), dtype=torch.bfloat16, device=device)).dtype == torch.bfloat16
transposed = torch.zeros(3, 4, device=device).T.requires_grad_()
_ = torch.library.opcheck(add_noise_operator, (transposed, torch.tensor(7, device=device)))

# %%
# Limits
# ------
# * ``opcheck`` passes the operator whose calls were merged and the one whose calls were deleted.
#   Test for those faults as this page does, by compiling two calls and looking at what happened.
# * If the seed is on a GPU, ``seed.item()`` makes the CPU wait for the GPU. A GPU kernel should
#   read the seed from the tensor's memory instead.
# * :term:`Inductor`, the compiler's default backend, has random number generators of its own. So
#   compiled code draws different seeds from eager code, as it does for PyTorch's own operators.
#
# What to read next
# -----------------
# That completes the Python part. :doc:`/course/cpp/first_cpp_operator` applies the same rules to a
# C++ kernel, and :doc:`/course/cpp/factory_and_out` writes a random factory operator in C++.
