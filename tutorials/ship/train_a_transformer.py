"""
Train a transformer
===================

Train a small transformer with our RMSNorm and with the built-in one, and compare them. Then give it
our attention, and let it generate through our int8 cache.

:You will build: A model that uses ``rms_norm``, ``attention`` and ``kv_cache_write``, and a
    comparison that shows why a falling loss proves little.
:You need: torch, numpy, matplotlib, opwright, extension_cpp
:Read first: :doc:`/course/ship/testing`

This is the last test of an :term:`operator`: it sits in a real model, gets whatever tensors and
gradients come its way, and nobody can tell.
"""

# %% hidden
import math

import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error
try:
    import extension_cpp
    from opwright import timing
except ModuleNotFoundError as error:
    what = "." if error.name == "opwright" else "./extension_cpp"
    raise SystemExit(
        f"This page needs {error.name}: run `pip install {what}` in Opwright's source folder."
    ) from error

torch.manual_seed(0)

# %% setup: Imports and the device
import copy
import importlib.util
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import extension_cpp
from extension_cpp import ops
from opwright import timing

device = extension_cpp.kernel_device()
if device == "cpu":  # Triton reads this when it is imported, and training imports it.
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if this is left unsaid.

# %%
# The data
# --------
# The task is to sort digits. A sequence is some random digits followed by the same digits in
# order, and the model predicts each of the second half from all that comes before it. Every batch
# is new, so there is nothing to memorise.

DIGITS, COUNT = 10, 6


def make_batch(size: int) -> Tensor:
    digits = torch.randint(DIGITS, (size, COUNT), device=device)
    return torch.cat([digits, digits.sort().values], dim=1)


print(f"This run uses the {device.upper()} kernels.")
torch.manual_seed(0)
print("One sequence:", make_batch(1)[0].tolist())

# %%
# The reference model
# -------------------
# The :term:`reference` is a decoder in the usual form: a norm before each attention and each MLP,
# and one at the end. It uses ``nn.RMSNorm`` and knows nothing of our operator.

WIDTH, HEADS, LAYERS = 48, 3, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH, eps=1e-6),
            nn.Linear(WIDTH, 2 * WIDTH),
            nn.GELU(),
            nn.Linear(2 * WIDTH, WIDTH),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        attended = self.attend(*qkv.permute(2, 0, 3, 1, 4))
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(DIGITS, WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * COUNT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]])
        return self.head(self.norm(x[:, COUNT - 1 :]))  # A slice: not contiguous.


def loss_of(model: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, COUNT:].flatten())


torch.manual_seed(0)
built_in = Transformer().to(device)

# %%
# Swap the operator in
# --------------------
# Subclass the built-in module and replace only ``forward``. The parameter keeps its name, so
# checkpoints load in both directions. Mind the defaults of what you replace: ``nn.RMSNorm`` with
# no ``eps`` uses the precision of the dtype that it computes in, and the operator does not.


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if self.eps is None or self.weight is None:
            raise ValueError("this RMSNorm needs an explicit eps, and a weight")
        return ops.rms_norm(x, self.weight, self.eps)


def with_norm(model: nn.Module, norm: type[nn.RMSNorm]) -> nn.Module:
    """Return a copy of the model, with each ``nn.RMSNorm`` replaced."""
    result = copy.deepcopy(model)
    for name, module in model.named_modules():
        if type(module) is nn.RMSNorm:
            result.set_submodule(name, norm(module.normalized_shape, module.eps, device=device))
    result.load_state_dict(model.state_dict())
    return result


ours = with_norm(built_in, RMSNorm)
models = {"built-in": built_in, "ours": ours}

replaced = sum(isinstance(module, RMSNorm) for module in ours.modules())
print(f"{replaced} norms replaced, expected {2 * LAYERS + 1}")
assert replaced == 2 * LAYERS + 1

# %%
# The mistake: trusting the loss curve
# ------------------------------------
# It is tempting to swap the :term:`kernel` in, watch the loss fall, and ship. So the next block
# adds a third model, whose norm has the right forward and a wrong :term:`backward`. It treats the
# root mean square as a constant, which drops a whole term of the gradient, as a hand-written
# backward kernel easily does.


class WrongRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # WRONG: detach() keeps the root mean square out of the gradient.
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps).detach() * self.weight


models["wrong backward"] = with_norm(built_in, WrongRMSNorm)

# %%
# Compare one step first
# ----------------------
# One batch shows what a training run cannot: compare the gradient of every parameter.


def gradients(model: nn.Module, batch: Tensor) -> Tensor:
    found = torch.autograd.grad(loss_of(model, batch), list(model.parameters()))
    return nn.utils.parameters_to_vector(found)


batch = make_batch(32)
expected = gradients(built_in, batch)
errors = {}
for name, model in models.items():
    loss = loss_of(model, batch)
    errors[name] = (gradients(model, batch) - expected).norm() / expected.norm()
    print(f"{name:15} loss {loss:.5f}, relative error of the gradient {errors[name]:.1e}")
    assert_close(loss, loss_of(built_in, batch))
assert errors["ours"] < 1e-5 and errors["wrong backward"] > 1e-2

# %%
# Train
# -----
# Train a copy of each model, so that the start stays as it is. The copies get the same batches.

STEPS = 100
trained = copy.deepcopy(models)
optimizers = {name: torch.optim.AdamW(model.parameters()) for name, model in trained.items()}
losses: dict[str, list[float]] = {name: [] for name in trained}

for step in range(STEPS):
    batch = make_batch(32)
    for name, optimizer in optimizers.items():
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / STEPS)
        optimizer.zero_grad()
        loss = loss_of(trained[name], batch)
        loss.backward()
        optimizer.step()
        losses[name].append(loss.item())

# %% hidden
fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("Our loss curve lies on the built-in one, and that of the wrong backward falls too")
ax.semilogy(losses["wrong backward"], color="0.6", lw=1, label="wrong backward")
ax.semilogy(losses["built-in"], color="tab:blue", lw=3.5, label="built-in")
ax.semilogy(losses["ours"], color="tab:orange", lw=1.3, label="ours")
ax.set(xlabel="step", ylabel="loss")
ax.legend()
plt.show()

# %%
# Time a forward and a backward of the whole model too. The norm is a small part of it, so expect
# little change. ``timing.compare`` lets the models take turns, waits for a GPU before it reads the
# clock, and gives no figure if the machine was too busy for a steady one.

rivals = {name: partial(gradients, trained[name], batch) for name in ("ours", "built-in")}
print(timing.compare(rivals, device=device).text("ours", "built-in"))

# %%
# Check it
# --------
# The two right models round differently, and training magnifies that, so their losses are close
# and not equal. Then let each model sort digits by itself, one prediction at a time. The one with
# the wrong backward has learnt too. With no reference beside it, you would blame the learning rate.


@torch.inference_mode()
def accuracy(model: nn.Module, batch: Tensor) -> float:
    tokens = batch[:, :COUNT]
    for _ in range(COUNT):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], dim=1)
    return (tokens == batch)[:, COUNT:].float().mean().item()


gap = max(abs(a - b) for a, b in zip(losses["ours"], losses["built-in"], strict=True))
print(f"largest gap between our loss and the built-in one: {gap:.1e}")
assert gap < 0.01 * math.log(DIGITS)  # A hundredth of the loss of guessing.

test_batch = make_batch(128)
for name, model in trained.items():
    right_digits = accuracy(model, test_batch)
    print(f"{name:15} last loss {losses[name][-1]:.3f}, digits right {right_digits:.1%}")
    assert right_digits > 0.5  # Guessing gets one in ten.

# %%
# A real run also compiles the model and trains in mixed precision. ``fullgraph=True`` proves that
# the operator causes no :term:`graph break`. Under :term:`autocast` the norms still see float32,
# because the residual stream starts as float32 and each addition keeps it so. Both comparisons are
# with a built-in model that has our trained weights.

twin = copy.deepcopy(built_in)
twin.load_state_dict(trained["ours"].state_dict())

compiled = torch.compile(trained["ours"], backend="aot_eager", fullgraph=True)
found, wanted = gradients(compiled, test_batch), gradients(twin, test_batch)
print(f"compiled: norm of the gradient {found.norm():.5f}, expected {wanted.norm():.5f}")
assert_close(found, wanted)

with torch.autocast(device, torch.bfloat16):
    mixed = [loss_of(model, test_batch) for model in (trained["ours"], twin)]
print(f"autocast: loss {mixed[0]:.3f}, expected {mixed[1]:.3f}")
assert_close(*mixed, rtol=torch.finfo(torch.bfloat16).eps, atol=1e-3)

# %%
# Our attention
# -------------
# The same comparison of one step tests the :doc:`Triton attention </course/triton/attention>`. It
# gets three strided views of one tensor here, as it would in any model. This block needs the
# :doc:`extension_triton template </docs/extension_triton>`. Without a GPU its kernels are
# interpreted, which is too slow to train with.

if importlib.util.find_spec("triton") and importlib.util.find_spec("extension_triton"):
    import extension_triton

    where = extension_triton.kernel_device()
    plain, fused = copy.deepcopy(twin).to(where), copy.deepcopy(twin).to(where)
    for block in fused.blocks:
        block.attend = lambda q, k, v: extension_triton.ops.attention(q, k, v, causal=True)
    found, wanted = (gradients(model, test_batch[:2].to(where)) for model in (fused, plain))
    error = (found - wanted).norm() / wanted.norm()
    print(f"{extension_triton.kernel_mode()} kernels: relative error of the gradient {error:.1e}")
    assert error < 1e-4
else:
    print("not run: this block needs Triton and extension_triton")

# %%
# Generate through a cache
# ------------------------
# ``accuracy`` ran the whole sequence again for each new digit. With a :term:`KV cache`, a step
# needs only the newest token. Here each sequence has one page, and :doc:`kv_cache_write
# </course/cpp/kv_cache>` stores the token's key and value in its slot. Test with a float32 cache
# first, which must change nothing. Only then quantise, so that you know what is rounding and what
# is a fault.


class CachedAttention:
    def __init__(self, sequences: int, dtype: torch.dtype) -> None:
        shape = sequences, 2 * COUNT, 2, HEADS, WIDTH // HEADS  # the 2 is for keys and values
        self.cache, self.length = torch.zeros(shape, dtype=dtype, device=device), 0
        self.scale = torch.tensor(1 / 16, device=device) if dtype == torch.int8 else None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        slots = torch.arange(len(q), device=device) * 2 * COUNT + self.length
        ops.kv_cache_write(self.cache, torch.stack([k[:, :, 0], v[:, :, 0]], 1), slots, self.scale)
        self.length += 1
        seen = self.cache[:, : self.length].permute(2, 0, 3, 1, 4)
        keys, values = seen if self.scale is None else seen * self.scale
        return F.scaled_dot_product_attention(q, keys, values)  # the newest token sees them all


@torch.inference_mode()
def cached_accuracy(model: nn.Module, batch: Tensor, dtype: torch.dtype) -> float:
    model, tokens = copy.deepcopy(model), batch.clone()
    for block in model.blocks:
        block.attend = CachedAttention(len(batch), dtype)
    for position in range(2 * COUNT - 1):
        x = model.blocks(model.tokens(tokens[:, position, None]) + model.positions[position])
        if position >= COUNT - 1:
            tokens[:, position + 1] = model.head(model.norm(x[:, 0])).argmax(-1)
    return (tokens == batch)[:, COUNT:].float().mean().item()


scores = {"no cache": accuracy(trained["ours"], test_batch)}
for dtype in (torch.float32, torch.int8):
    scores[f"{dtype} cache"] = cached_accuracy(trained["ours"], test_batch, dtype)
for name, score in scores.items():
    print(f"{name}: digits right {score:.1%}")
assert scores["torch.float32 cache"] == scores["no cache"]
assert abs(scores["torch.int8 cache"] - scores["no cache"]) < 0.02

# %% finished
# The finished module
# -------------------
# Here are the module, the swap and the comparison of one step, on a small model. Put your own model
# and loss in its place.

import copy

import torch
from torch import Tensor, nn

import extension_cpp


class MyRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if self.eps is None or self.weight is None:
            raise ValueError("this RMSNorm needs an explicit eps, and a weight")
        return extension_cpp.ops.rms_norm(x, self.weight, self.eps)


def with_my_norm(model: nn.Module) -> nn.Module:
    """Return a copy of the model, with each ``nn.RMSNorm`` in it replaced."""
    result = copy.deepcopy(model)
    for name, module in list(result.named_modules()):
        if type(module) is nn.RMSNorm:
            norm = MyRMSNorm(module.normalized_shape, module.eps)
            norm.weight = module.weight  # This keeps its values, dtype and device.
            result.set_submodule(name, norm)
    return result


def one_step(model: nn.Module, x: Tensor) -> Tensor:
    """Return the gradients of all the parameters, as one vector."""
    loss = model(x).square().mean()
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


device = extension_cpp.kernel_device()
torch.manual_seed(0)
original = nn.Sequential(nn.Linear(8, 16), nn.RMSNorm(16, eps=1e-6), nn.Linear(16, 4)).to(device)
swapped = with_my_norm(original)

data = torch.randn(32, 8, device=device)
mine, theirs = one_step(swapped, data), one_step(original, data)
torch.testing.assert_close(mine, theirs)
print(swapped[1])
print(f"norm of the gradient {mine.norm():.5f}, expected {theirs.norm():.5f}")

# %% hidden
swapped_transformer = with_my_norm(twin)
assert sum(isinstance(m, MyRMSNorm) for m in swapped_transformer.modules()) == 2 * LAYERS + 1
assert swapped_transformer.state_dict().keys() == twin.state_dict().keys()
assert_close(gradients(swapped_transformer, test_batch), gradients(twin, test_batch))

# %%
# Limits
# ------
# * The norms are a small part of a step, so even a free one would change the step time little.
#   At this width a call costs more than its arithmetic. :doc:`/docs/benchmarks` times the kernel
#   alone, at realistic sizes.
# * The times are for :term:`eager mode`. ``torch.compile`` can :term:`fuse <fusion>` the built-in
#   norm with its neighbours, and cannot fuse ours. Measure in the mode that you train in.
#
# What to read next
# -----------------
# That is the end of the course. :doc:`/docs/choosing` picks the :term:`template` for your own
# kernel, :doc:`/docs/audit` tests the result, and :doc:`/docs/troubleshooting` explains its errors.
