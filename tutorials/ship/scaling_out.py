"""
Scaling out
===========

Shard an operator across two processes with DTensor, forward and backward. Then fit it into the
rest of a large training run: selective checkpointing, FLOP counts and the profiler.

:You will build: Two sharding rules with which ``rms_norm`` from ``extension_cpp`` runs on sharded
    tensors, with no communication of its own.
:You need: torch, matplotlib, opwright, extension_cpp
:Read first: :doc:`/course/python/autograd`

On the way you will see one wrong word in a :term:`rule` give each process a different gradient,
with no error. The :term:`kernel` does not change.
"""

# %% hidden
import os
import re
import sys

import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt

    import extension_cpp
    from opwright.terminal import Terminal
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . ./extension_cpp matplotlib` in "
        "Opwright's source folder."
    ) from error

torch.manual_seed(0)
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
terminal = Terminal(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")

# %%
# Two processes
# -------------
# ``torchrun`` starts one script several times. Each process is a *rank*, and the *mesh* describes
# them all. A ``DTensor`` is a local tensor on each rank, and a *placement* that says how those make
# a whole:
#
# * ``Shard(dim)``: each rank has a slice along ``dim``.
# * ``Replicate()``: each rank has all of it.
# * ``Partial()``: each rank has one term of a sum.
#
# This script splits a batch in two, gives both ranks the weight, and takes the weight's gradient.
# Sharding must not change the answer, so the :term:`reference` is the built-in :term:`operator` on
# whole tensors.

terminal.write(
    "train.py",
    """
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from extension_cpp.ops import rms_norm

dist.init_process_group("gloo")  # on GPUs, "nccl" here and "cuda" below
mesh = init_device_mesh("cpu", (dist.get_world_size(),))

torch.manual_seed(0)  # so that every rank makes the same tensors
x, weight = torch.randn(4, 5, 8), torch.randn(8, requires_grad=True)
(expected,) = torch.autograd.grad(F.rms_norm(x, (8,), weight, 1e-6).sum(), weight)

x, weight = distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(weight, mesh, [Replicate()])
(grad,) = torch.autograd.grad(rms_norm(x, weight).sum(), weight)

# Collect what each rank takes for the whole gradient, and print it in one place.
by_rank = [torch.empty(8) for _ in range(mesh.size())]
dist.all_gather(by_rank, grad.full_tensor())
if dist.get_rank() == 0:
    print("expected", *(f"{value:6.2f}" for value in expected))
    for rank, values in enumerate(by_rank):
        print(f"rank {rank}  ", *(f"{value:6.2f}" for value in values))
dist.destroy_process_group()
os._exit(0)  # leave at once, so that gloo's threads cannot abort Python's shutdown
""",
)

# %%
# Without a rule
# --------------
# DTensor runs your kernel on the local tensors. It cannot guess for which placements that is right,
# so the script fails.

output = terminal.run(
    "torchrun --standalone --nproc-per-node 2 train.py", fails=True, keep=r"\w+Error: .*strategy.*"
)
assert "rms_norm.default does not have a sharding strategy" in output

# %%
# The forward rule
# ----------------
# A rule takes the operator's arguments and lists what is allowed, as pairs of output placements
# and input placements. An argument that is not a tensor gets ``None``. RMSNorm treats each row by
# itself, so any dimension but the last can be split. DTensor picks the pair that is cheapest to
# reach, and moves the inputs if they fit none.
#
# The backward rule, and the classic mistake
# ------------------------------------------
# The :term:`backward` formula runs on DTensors too. One made of built-in operators needs nothing
# more. Ours calls a second operator, ``rms_norm_backward``, which needs a rule for its two outputs.
# The input's gradient is sharded like the input. It is natural to say that the weight's gradient is
# replicated like the weight. This draft says so, and it is wrong.

terminal.write(
    "rules.py",
    """
from typing import Any

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

import extension_cpp  # noqa: F401 (the import registers the operators)


# Each pair is (placements of the outputs, placements of the arguments).
@register_sharding(torch.ops.extension_cpp.rms_norm.default)
def forward(x: Any, weight: Any, eps: float = 1e-6) -> list[tuple[list, list]]:
    allowed = [([Replicate()], [Replicate(), Replicate(), None])]
    for dim in range(x.ndim - 1):
        allowed.append(([Shard(dim)], [Shard(dim), Replicate(), None]))
    return allowed


@register_sharding(torch.ops.extension_cpp.rms_norm_backward.default)
def backward(grad: Any, x: Any, weight: Any, eps: float) -> list[tuple[list, list]]:
    allowed = [([Replicate(), Replicate()], [Replicate(), Replicate(), Replicate(), None])]
    for dim in range(x.ndim - 1):
        outputs = [Shard(dim), Replicate()]  # WRONG: the ranks do not hold the same gradient
        allowed.append((outputs, [Shard(dim), Shard(dim), Replicate(), None]))
    return allowed
""",
)
terminal.edit(
    "train.py",
    ("import torch\n", "import rules  # noqa: F401 (every rank registers them)\nimport torch\n"),
)
wrong = terminal.run("torchrun --standalone --nproc-per-node 2 train.py")

# %% hidden
expected, *ranks = torch.tensor(list(map(float, re.findall(r"-?\d+\.\d+", wrong)))).view(3, 8)
assert not torch.allclose(*ranks)
assert_close(sum(ranks), expected, rtol=0, atol=0.016)  # three numbers, rounded to two decimals

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("Each rank's weight gradient differs from the true one, but the two add up to it")
columns = torch.arange(len(expected))
ax.bar(columns - 0.2, ranks[0], 0.4, color="tab:orange", label="rank 0")
ax.bar(columns + 0.2, ranks[1], 0.4, color="tab:blue", label="rank 1")
ax.hlines(expected, columns - 0.45, columns + 0.45, color="black", lw=3, label="true gradient")
ax.set(title="Each rank holds one term of a sum", xlabel="element of the weight", xticks=[])
fig.legend(loc="outside right center", frameon=False)
plt.show()

# %%
# The weight's gradient is a sum over rows, and each rank has summed only its own. DTensor believes
# the rule, so it never adds the two, and the copies of the weight drift apart in training. The
# right word is ``Partial()``.

terminal.edit(
    "rules.py",
    ("import Replicate, Shard", "import Partial, Replicate, Shard"),
    (
        "Replicate()]  # WRONG: the ranks do not hold the same gradient",
        "Partial()]  # each rank has summed only its own rows",
    ),
)
lines = terminal.run("torchrun --standalone --nproc-per-node 2 train.py").splitlines()
assert lines[0][8:] == lines[1][8:] == lines[2][8:]

# %%
# Check it
# --------
# Try every placement, with sizes that do not divide evenly, and more than one ``eps``. Count the
# collectives too, which are the messages between ranks. A rule that allows only ``Replicate()``
# gives the right numbers, by gathering everything on every rank.

terminal.write(
    "check.py",
    """
import os

import rules  # noqa: F401 (every rank registers them)
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from extension_cpp.ops import rms_norm

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
x, weight = torch.randn(3, 5, 16, requires_grad=True), torch.randn(16, requires_grad=True)
grad = torch.randn(3, 5, 16)

for placement in (Replicate(), Shard(0), Shard(1), Shard(2)):
    part, grad_part = (distribute_tensor(t, mesh, [placement]) for t in (x, grad))
    shared = distribute_tensor(weight, mesh, [Replicate()])
    for eps in (1e-6, 0.5):
        with CommDebugMode() as messages:
            y = rms_norm(part, shared, eps)
            found = y, *torch.autograd.grad(y, (part, shared), grad_part)
        y = F.rms_norm(x, (16,), weight, eps)
        expected = y, *torch.autograd.grad(y, (x, weight), grad)
        torch.testing.assert_close([t.full_tensor() for t in found], expected)
    if dist.get_rank() == 0:
        print(f"{placement!r}: all equal, with {messages.get_total_counts()} collectives")
dist.destroy_process_group()
os._exit(0)  # leave at once, so that gloo's threads cannot abort Python's shutdown
""",
)
lines = terminal.run("torchrun --standalone --nproc-per-node 2 check.py").splitlines()
assert ["with 0 " in line for line in lines] == [True, True, True, False]

# %% setup: Imports, a sample, and a function that runs forward and backward
# Only the input that was split within its rows had to move. The partial gradient costs one
# all-reduce later, when something needs its value, as ``full_tensor`` did here.
#
# A FLOP formula
# --------------
# The rest of this page is Python, for one process. Run the set-up below first.

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import extension_cpp

rms_norm, device = extension_cpp.ops.rms_norm, extension_cpp.kernel_device()
x, grad = torch.randn(2, 64, 5, 16, device=device).unbind()
weight = torch.randn(16, device=device)


def results(norm: Callable[..., Tensor], x: Tensor, weight: Tensor, grad: Tensor) -> list[Tensor]:
    """Return the output, and the gradients of the input and of the weight."""
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = norm(x, weight)
    return [y.detach(), *torch.autograd.grad(y, (x, weight), grad)]


# %%
# ``FlopCounterMode`` counts an operator that it does not know as zero, which lowers the utilisation
# that you report. A formula receives shapes in place of tensors, and is registered for the
# operator's name, without ``.default``. For each element our forward kernel does three
# multiplications and an addition, and the backward eight and four. A second formula for the same
# operator raises, so the block first removes those of an earlier run.

from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula

operator = torch.ops.extension_cpp.rms_norm
backward_operator = torch.ops.extension_cpp.rms_norm_backward
flop_registry.pop(operator, None)
flop_registry.pop(backward_operator, None)


def count_flops(function: Callable[..., Tensor]) -> dict[Any, int]:
    """Run forward and backward, and return the count for each operator."""
    with FlopCounterMode(display=False) as counter:
        results(function, x, weight, grad)
    return counter.get_flop_counts().get("Global", {})


print("without formulas:", count_flops(rms_norm))
assert not count_flops(rms_norm)


@register_flop_formula(operator)
def _(x_shape: torch.Size, *args: Any, **kwargs: Any) -> int:
    return 4 * math.prod(x_shape)


@register_flop_formula(backward_operator)
def _(grad_shape: torch.Size, *args: Any, **kwargs: Any) -> int:
    return 12 * math.prod(grad_shape)


flops = count_flops(rms_norm)
print("with formulas:   ", {str(op): count for op, count in flops.items()})
assert list(flops.values()) == [4 * x.numel(), 12 * x.numel()]

# %%
# Selective checkpointing
# -----------------------
# Checkpointing saves memory by running a block's forward again during backward. A *policy* names
# the operators whose outputs are kept instead. It is asked about your operator as a whole, never
# about what the kernel does inside. The FLOP count shows how often the kernel ran: twice, when
# nothing is kept.

from torch.utils import checkpoint

matrix = torch.randn(16, 16, device=x.device) / 4


def block(x: Tensor, weight: Tensor) -> Tensor:
    return torch.tanh(rms_norm(x, weight) @ matrix)


def keeping(kept: Any) -> Callable[..., Tensor]:
    def policy(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> checkpoint.CheckpointPolicy:
        if op == kept:
            return checkpoint.CheckpointPolicy.MUST_SAVE
        return checkpoint.CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(checkpoint.create_selective_checkpoint_contexts, policy)
    return partial(checkpoint.checkpoint, block, use_reentrant=False, context_fn=contexts)


def runs_of_kernel(kept: Any) -> float:
    return count_flops(keeping(kept))[operator] / flops[operator]


print(f"keep nothing: {runs_of_kernel(None):g} runs of the forward kernel")
assert runs_of_kernel(None) == 2

# %%
# The next block is wrong. The policy receives an :term:`overload`, which never equals the bare
# name, and nothing tells you.

# WRONG: the policy needs operator.default.
print(f"keep {operator}: {runs_of_kernel(operator):g} runs of the forward kernel")
assert runs_of_kernel(operator) == 2

# %%
# The fix is to name the overload. Unlike a FLOP formula, a policy needs the ``.default``.

print(f"keep {operator.default}: {runs_of_kernel(operator.default):g} run of the forward kernel")
assert runs_of_kernel(operator.default) == 1

# %% hidden
for kept in (None, operator, operator.default):
    assert_close(results(keeping(kept), x, weight, grad), results(block, x, weight, grad))

# %%
# A norm is cheap to run again, so in a real model you would keep the matrix products and not this.
#
# Another tensor subclass
# -----------------------
# DTensor is a subclass of ``Tensor``, and so are the quantised weights of many libraries. Such a
# class gets every call in its ``__torch_dispatch__``, and refuses an operator that it does not
# know. ``register_torch_dispatch`` gives it a rule for yours, with no change to the class. Here the
# class stands in for a library's, and the rule turns it into a plain tensor for the kernel.


class Quantised(Tensor):
    """Holds int8 codes and a scale, and looks like a float32 tensor."""

    def __new__(cls, codes: Tensor, scale: float) -> "Quantised":
        self = Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)
        self.codes, self.scale = codes, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"Quantised does not know {op}")


@torch.library.register_torch_dispatch("extension_cpp::rms_norm", Quantised)
def _(cls: type, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    # Any of the arguments may be the subclass. Calling `op` with one would come back here.
    plain = [each.codes * each.scale if isinstance(each, Quantised) else each for each in args]
    return op(*plain, **kwargs)


codes = torch.arange(16, dtype=torch.int8, device=device)
found, expected = rms_norm(x, Quantised(codes, 0.5)), rms_norm(x, codes * 0.5)
print("equal to the result for a plain weight:", torch.equal(found, expected))
assert torch.equal(found, expected)

# %% hidden
try:
    rms_norm(x.clone().requires_grad_(), Quantised(codes, 0.5)).sum().backward()
except NotImplementedError as error:
    assert "does not know extension_cpp.rms_norm_backward" in str(error)
else:
    raise AssertionError("the backward needed no rule")

# %%
# The rule runs beneath autograd, so the operator's own :term:`backward` still applies. That calls
# ``rms_norm_backward`` with the same weight, so for training, give that operator a rule too.
#
# The profiler
# ------------
# An operator appears in a profile under its own name, with nothing to register. The profiler
# records calls to the :term:`dispatcher`, and an :term:`Autograd <autograd>` kernel in Python, like
# this :term:`template's <template>`, calls the operator again. So one run can be two events, one
# inside the other. The inner one is the kernel, and the difference is what the Python costs.

with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
    results(block, x, weight, grad)

events = [event for event in profiler.events() if event.name.startswith("extension_cpp::")]
for event in events:
    times = f"CPU {event.cpu_time_total:5.0f} us"
    if x.is_cuda:
        times += f", GPU {event.device_time_total:5.0f} us"
    print(f"{event.name:33} {event.input_shapes[0]}  {times}")
assert {event.name.partition("::")[2] for event in events} == {"rms_norm", "rms_norm_backward"}

# %%
# Limits
# ------
# * ``register_sharding`` is experimental, and ``extension_cpp`` does not call it for you.
# * DTensor caches its decision for each set of shapes and placements, and registering a rule again
#   does not clear the cache. So restart the processes after you edit a rule.
# * Once a mesh has been used, gloo's threads outlive ``destroy_process_group``. On a busy machine,
#   one of them can abort the process while Python shuts down, with "terminate called without an
#   active exception". Our scripts avoid that with ``os._exit``, which skips all clean-up, so close
#   your files before it. Printed text is safe, since ``torchrun`` turns buffering off.
# * A rule holds placements, not devices, but this page has run it only on the CPU with gloo.
# * PyTorch's own formulas count matrix products, convolutions and attention, and no norms. Leave
#   yours out when you compare a count with that of a model made of built-in operators.
#
# What to read next
# -----------------
# :doc:`/course/ship/packaging_a_wheel` gets the operator onto the other machines.
