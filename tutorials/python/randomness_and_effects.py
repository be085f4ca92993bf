"""
Randomness, side effects and no tensor inputs
=============================================

The compiler assumes that an operator is a pure function of its inputs. It merges two random calls
into one and deletes a call that only logs. Keep both, and write an operator with no tensor input.

At the end of this page you will have a noise operator that obeys ``torch.manual_seed``,
checkpointing, ``vmap`` and the compiler; a logging operator that survives compilation; and a
factory operator that finds its device.
"""

import textwrap
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def compiled(function: Callable) -> Callable:
    return torch.compile(function, backend="aot_eager", fullgraph=True)


# %%
# The reference
# -------------
# The first operator adds Gaussian noise. A kernel with its own generator cannot give the same
# numbers as the reference, so compare behaviour instead.


def reference(x: Tensor) -> Tensor:
    return x + torch.randn(x.shape, dtype=x.dtype, device=x.device)


def add_noise(x: Tensor, generator: np.random.Generator) -> Tensor:
    values = x.numpy(force=True) + generator.standard_normal(x.shape)
    return x.new_empty(x.shape).copy_(torch.as_tensor(values))


def define(name: str, kernel: Callable, *tags: torch.Tag) -> torch.library.CustomOpDef:
    operator = torch.library.custom_op(f"course::{name}", kernel, mutates_args=(), tags=tags)
    operator.register_fake(lambda x: x.new_empty(x.shape))
    operator.register_autograd(lambda ctx, grad: grad)
    return operator


x = torch.zeros(400, device=device, requires_grad=True)

# %%
# Draw from PyTorch's generator
# -----------------------------
# A kernel that keeps a generator of its own ignores ``torch.manual_seed``. It also breaks
# activation checkpointing, which rewinds PyTorch's generator and runs the forward pass again: the
# gradient is then computed for different noise than the loss was.

own_generator = np.random.default_rng(0)


def own_kernel(x: Tensor) -> Tensor:
    return add_noise(x, own_generator)


def repeats_with_seed(function: Callable[[Tensor], Tensor]) -> bool:
    torch.manual_seed(1)
    first = function(x)
    torch.manual_seed(1)
    return torch.equal(first, function(x))


def survives_checkpoint(function: Callable[[Tensor], Tensor]) -> bool:
    y = checkpoint(lambda x: function(x).exp(), x, use_reentrant=False)
    return torch.allclose(torch.autograd.grad(y.sum(), x)[0], y)  # exp is its own derivative.


# %%
# Take a seed from PyTorch's generator on every call, and both work.


def seeded_kernel(x: Tensor) -> Tensor:
    return add_noise(x, np.random.default_rng(torch.randint(2**62, ()).item()))


own, untagged = define("own", own_kernel), define("untagged", seeded_kernel)
for name, function in {"reference": reference, "own": own, "PyTorch's": untagged}.items():
    repeats, survives = repeats_with_seed(function), survives_checkpoint(function)
    print(f"{name:10} repeats with a seed: {repeats!s:6} survives a checkpoint: {survives}")
    assert repeats == survives == (function is not own)

# %%
# Tell the compiler
# -----------------
# When it compiles for training, PyTorch replaces two calls that have the same arguments with one.
# Two noisy views of an input, as contrastive learning uses, become the same view.


def two_views(function: Callable[[Tensor], Tensor]) -> Tensor:
    return compiled(lambda x: torch.stack([function(x), function(x)]))(x).detach().cpu()


merged = two_views(untagged)
assert torch.equal(*merged)
torch.library.opcheck(untagged, (x,))  # It passes.
assert not torch.equal(*two_views(reference))

# %%
# ``Tag.nondeterministic_seeded`` marks an operator as random. It prevents the merge from torch 2.14
# on; torch 2.13 merges the calls in spite of it.

tagged = define("tagged", seeded_kernel, torch.Tag.nondeterministic_seeded)
distinct = not torch.equal(*two_views(tagged))
print("with the tag, the two views differ:", distinct)
assert distinct == (torch.__version__ >= "2.14")

# %%
# Better: pass the seed in
# ------------------------
# Move the draw out of the kernel and make the seed an argument. The operator is then a pure
# function, and needs no tag. The only random step is ``torch.randint``, which every part of PyTorch
# already handles. The seed is a tensor so that the graph does not have to read its value. A
# ``backward`` that needs the noise again can save the seed instead of the noise.


@torch.library.custom_op("course::noise_from_seed", mutates_args=())
def noise_from_seed(x: Tensor, seed: Tensor) -> Tensor:
    return add_noise(x, np.random.default_rng(seed.item()))


noise_from_seed.register_fake(lambda x, seed: x.new_empty(x.shape))
noise_from_seed.register_autograd(lambda ctx, grad: (grad, None))


def noise(x: Tensor) -> Tensor:
    return noise_from_seed(x, torch.randint(2**62, (), device=x.device))


views = two_views(noise)
assert not torch.equal(*views)
assert repeats_with_seed(noise) and survives_checkpoint(noise)

fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharex=True, sharey=True)
fig.set_label("One call's noise against the next: a straight line if merged, otherwise a cloud")
axes[0].plot(*merged, ".", color="tab:orange")
axes[0].set(title="compiled, no tag", xlabel="first call", ylabel="second call")
axes[1].plot(*views, ".", color="tab:blue")
axes[1].set(title="compiled, seed passed in", xlabel="first call")
plt.show()

# %%
# It also gets ``vmap`` right. ``randomness="same"`` asks for the same noise in every sample. The
# fallback loop ignores that, tag or no tag, but ``torch.randint`` obeys it.


def same_in_each_sample(function: Callable[[Tensor], Tensor], randomness: str) -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        batch = torch.zeros(2, 5, device=device)
        return torch.equal(*torch.vmap(function, randomness=randomness)(batch))


assert not same_in_each_sample(tagged, "same")
for function in (reference, noise):
    assert same_in_each_sample(function, "same") and not same_in_each_sample(function, "different")

# %%
# Side effects
# ------------
# An operator that logs, prints or sends something returns nothing and changes no tensor. To the
# compiler that is dead code.

log: list[float] = []


def append_to_log(x: Tensor) -> None:
    log.append(x.sum().item())


def logged_by(record: Callable[[Tensor], None]) -> list[float]:
    def step(x: Tensor) -> Tensor:
        record(x)
        record(x + 1)
        return x * 2

    log.clear()
    torch.compiler.reset()
    compiled(step)(torch.ones(1, device=device))
    return list(log)


dropped = torch.library.custom_op("course::dropped", append_to_log, mutates_args=())
dropped.register_fake(lambda x: None)

dropped(torch.ones(1, device=device))
print("eager:   ", log)
assert log == [1.0]
print("compiled:", logged_by(dropped))
assert not log
torch.library.opcheck(dropped, (x.detach(),))  # It passes.

# %%
# Turn the effect into one that a schema can state: a write to a tensor. Calls that write to the
# same tensor are all kept, and in order. The tensor has to outlive the compiled function, as an
# input or a module's buffer does. A write to a temporary is dead code again.


@torch.library.custom_op("course::record", mutates_args={"count"})
def record(x: Tensor, count: Tensor) -> None:
    append_to_log(x)
    count += 1


count = torch.zeros((), dtype=torch.int64, device=device)
print("lasting tensor:  ", logged_by(lambda x: record(x, count)))
assert log == [1.0, 2.0] and count == 2
print("temporary tensor:", logged_by(lambda x: record(x, torch.zeros_like(count))))
assert not log

# %%
# There is a more direct way, ``register_effect``. It is undocumented, so expect it to change.

ordered = torch.library.custom_op("course::ordered", append_to_log, mutates_args=())
ordered.register_fake(lambda x: None)
ordered.register_effect(torch.library.EffectType.ORDERED)
assert logged_by(ordered) == [1.0, 2.0]

# %%
# No tensor inputs
# ----------------
# The dispatcher chooses a kernel by the device of the tensor arguments. A *factory* operator, like
# ``torch.zeros``, has none. This one makes a Hann window; its reference is ``torch.hann_window``.


def without_device(length: int) -> Tensor:
    return torch.from_numpy(np.hanning(length)).float()


try:
    torch.library.custom_op("course::lost", without_device, mutates_args=(), device_types="cpu")
except ValueError as error:
    print(textwrap.fill(str(error), 88))
else:
    raise AssertionError("a factory with no device was accepted")

# %%
# Give it an argument that is named ``device`` and typed ``torch.device``, and ``custom_op``
# dispatches on that. The fake must honour it as well. For a factory the meta device does not reach
# the fake by itself, so register the same function as its kernel.


@torch.library.custom_op("course::hann", mutates_args=(), device_types=("cpu", "cuda"))
def hann_operator(length: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.hanning(length)).to(device, torch.float32)


@hann_operator.register_kernel("meta")
@hann_operator.register_fake
def _(length: int, device: torch.device) -> Tensor:
    return torch.empty(length, dtype=torch.float32, device=device)


# %%
# PyTorch's own factories follow the default device. An operator does not, so look the default up in
# the function that your users call.


def hann(length: int, device: torch.device | str | None = None) -> Tensor:
    return hann_operator(length, torch.get_default_device() if device is None else device)


window = torch.hann_window(9, periodic=False, device=device)
assert_close(hann(9, device), window)
assert_close(compiled(lambda x: x * hann(x.shape[0], x.device))(window), window * window)
with torch.device("meta"):
    print(hann(9))
    assert hann(9).is_meta

# %%
# Check it
# --------
# Run ``opcheck`` on the finished operators, and check the distribution of the noise separately.

torch.library.opcheck(noise_from_seed, (x, torch.tensor(7, device=device)))
torch.library.opcheck(record, (x.detach(), count))
torch.library.opcheck(hann_operator, (9, torch.device(device)))

sample = noise(torch.zeros(100_000, device=device))
print(f"mean {sample.mean():.3f}, standard deviation {sample.std():.3f}")
assert abs(sample.mean()) < 0.02 and abs(sample.std() - 1) < 0.02

# %%
# Limits
# ------
# * ``opcheck`` does not notice the merged calls or the dropped one. Test for them as this page
#   does, by compiling two calls and looking at what happened.
# * ``seed.item()`` makes the host wait for a GPU. A GPU kernel should read the seed from the
#   tensor's memory.
# * Inductor has random number generators of its own, so compiled code draws different seeds from
#   eager code, as it does for built-in operators.
#
# What to read next
# -----------------
# That completes the Python part. :doc:`/course/cpp/first_cpp_operator` applies the same rules to a
# C++ kernel, and :doc:`/course/cpp/factory_and_out` writes a random factory operator in C++.
