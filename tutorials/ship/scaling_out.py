"""
Scaling out
===========

Shard an operator across two processes with DTensor, forward and backward. Then fit it into the
rest of a large training run: selective checkpointing, FLOP counts and the profiler.

:You will build: Two sharding rules with which ``rms_norm`` from ``extension_cpp`` runs on sharded
    tensors, with no communication of its own.
:You need: torch, matplotlib, cloudpickle, extension_cpp
:Read first: :doc:`/course/python/autograd`

On the way you will see one wrong word in a :term:`rule` give each process a different gradient,
with no error. The :term:`kernel` does not change.
"""

# %% hidden
import os
import sys

import torch
from torch.testing import assert_close

try:
    import cloudpickle
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs more: run `pip install cloudpickle matplotlib`.") from error
try:
    import extension_cpp
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs extension_cpp: run `pip install ./extension_cpp` in Opwright's source "
        "folder."
    ) from error

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def print_no_rule(error: Exception, operator: str) -> None:
    """Print the last line of a rank's traceback, which must say that the operator has no rule."""
    message = str(error).splitlines()[-1]
    assert f"{operator}.default does not have a sharding strategy" in message, error
    print(message)


# %% setup: Imports
import atexit
import math
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import register_sharding

import extension_cpp

rms_norm = extension_cpp.ops.rms_norm

# %%
# The reference
# -------------
# Sharding must not change the answer, so the :term:`reference` is the built-in :term:`operator` on
# whole tensors. Every process makes the same sample from the same seed.


def sample(batch: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return an input, a weight and a gradient for the output."""
    torch.manual_seed(0)
    return torch.randn(batch, 5, 16), torch.randn(16), torch.randn(batch, 5, 16)


def reference(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def results(norm: Callable[..., Tensor], x: Tensor, weight: Tensor, grad: Tensor) -> list[Any]:
    """Return the output, and the gradients of the input and of the weight."""
    y = norm(x.requires_grad_(), weight.requires_grad_())
    return [y.detach(), *torch.autograd.grad(y, (x, weight), grad)]


ours, built_in = results(rms_norm, *sample(4)), results(reference, *sample(4))
print(f"first gradient of the weight {ours[2][0]:.4f}, expected {built_in[2][0]:.4f}")
assert_close(ours, built_in)

# %% setup: on_both_ranks, stop_ranks and forget_rules
# Two processes
# -------------
# In your own job ``torchrun`` starts the processes, or *ranks*, and you can skip this section. A
# page or a notebook has no file for them to run, so this one starts two and sends them functions.
# They find each other through a file, and talk with gloo on the loopback interface, on the CPU.
#
# ``on_both_ranks(function)`` calls ``function(mesh)`` on each rank, and returns the two results.
# The *mesh* is DTensor's description of the ranks. ``forget_rules`` takes our operators' rules away
# again, so that you can run the blocks below more than once.


def serve(rank: int, store: str, descriptor: int) -> None:
    """Be one rank: call each function that arrives, until the page hangs up or dies."""
    import extension_cpp  # noqa: F401  (this registers the operators on this rank)

    page = Connection(descriptor)
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    while True:
        try:
            function = pickle.loads(page.recv_bytes())
        except EOFError:
            return dist.destroy_process_group()
        try:
            page.send_bytes(pickle.dumps((function(mesh), None)))
        except Exception:
            page.send_bytes(pickle.dumps((None, traceback.format_exc())))


def start(rank: int, store: str) -> tuple[subprocess.Popen, Connection]:
    ours, theirs = Pipe()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    process = subprocess.Popen(
        [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"],
        stdin=subprocess.PIPE,
        pass_fds=[theirs.fileno()],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
    )
    with process.stdin, theirs:
        cloudpickle.dump(partial(serve, rank, store, theirs.fileno()), process.stdin)
    return process, ours


def on_both_ranks(function: Callable[..., Any], **kwargs: Any) -> list[Any]:
    """Return each rank's result of ``function(mesh, **kwargs)``."""
    if not ranks:
        store = f"file://{tempfile.mkdtemp(dir=scratch.name)}/store"
        ranks.extend(start(rank, store) for rank in range(2))
    for _, pipe in ranks:
        pipe.send_bytes(cloudpickle.dumps(partial(function, **kwargs)))
    if not all(pipe.poll(180) for _, pipe in ranks):
        for process, _ in ranks:
            process.kill()
        raise TimeoutError("a rank did not answer")
    values, failures = zip(*(pickle.loads(pipe.recv_bytes()) for _, pipe in ranks), strict=True)
    if any(failures):
        raise RuntimeError(failures[0] or failures[1])
    return list(values)


def stop_ranks() -> list[int]:
    """Hang up, and return the exit codes. The next call of on_both_ranks starts new ranks."""
    for _, pipe in ranks:
        pipe.close()
    codes = [process.wait(timeout=120) for process, _ in ranks]
    ranks.clear()
    return codes


def forget_rules(mesh: DeviceMesh) -> None:
    """PyTorch has no public way to take a rule back, and a real job does not need one."""
    rules = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
    for op in [op for op in rules if str(op).startswith("extension_cpp.")]:
        del rules[op]


if "ranks" not in globals():  # If this block runs again, the ranks stay.
    ranks: list[tuple[subprocess.Popen, Connection]] = []
    scratch = tempfile.TemporaryDirectory()
    atexit.register(scratch.cleanup)
    atexit.register(stop_ranks)

# %% hidden
assert len({os.getpid(), *on_both_ranks(lambda mesh: os.getpid())}) == 3

# %%
# Without a rule
# --------------
# A ``DTensor`` is a local tensor on each rank, and a *placement* that says how those make a whole:
#
# * ``Shard(dim)``: each rank has a slice along ``dim``.
# * ``Replicate()``: each rank has all of it.
# * ``Partial()``: each rank has one term of a sum.
#
# DTensor runs your kernel on the local tensors. It cannot guess for which placements that is right.


def distribute(mesh: DeviceMesh, batch: int, placement: Placement) -> list[Tensor]:
    """Return the sample as DTensors. Every rank has the whole weight."""
    pairs = zip(sample(batch), (placement, Replicate(), placement), strict=True)
    return [distribute_tensor(tensor, mesh, [where]) for tensor, where in pairs]


def weight_gradient(mesh: DeviceMesh, batch: int) -> Tensor:
    """Run forward and backward with the batch split in two."""
    return results(rms_norm, *distribute(mesh, batch, Shard(0)))[2].full_tensor()


# %%
# So the next block, which runs the operator with no rule, is wrong.

on_both_ranks(forget_rules)
try:
    on_both_ranks(weight_gradient, batch=2)  # WRONG: rms_norm has no sharding rule.
except Exception as error:
    print_no_rule(error, "rms_norm")
else:
    raise AssertionError("DTensor ran an operator that has no rule")

# %%
# The forward rule
# ----------------
# A rule takes the operator's arguments and lists what is allowed, as pairs of output placements
# and input placements. An argument that is not a tensor gets ``None``. RMSNorm treats each row by
# itself, so any dimension but the last can be split. DTensor picks the pair that is cheapest to
# reach, and moves the inputs if they fit none. Register the rule on every rank.


def forward_rule(x: Any, weight: Any, eps: float = 1e-6) -> list[tuple[list, list]]:
    allowed = [([Replicate()], [Replicate(), Replicate(), None])]
    for dim in range(x.ndim - 1):
        allowed.append(([Shard(dim)], [Shard(dim), Replicate(), None]))
    return allowed


def register(mesh: DeviceMesh, name: str, rule: Callable[..., list]) -> None:
    from torch import ops  # Imported on the rank, because torch.ops cannot be pickled.

    register_sharding(getattr(ops.extension_cpp, name).default)(rule)


# %%
# That rule is not enough, so the next block is still wrong. The forward now runs, and the error
# names another operator.

on_both_ranks(forget_rules)
on_both_ranks(register, name="rms_norm", rule=forward_rule)
try:
    on_both_ranks(weight_gradient, batch=4)  # WRONG: only the forward has a rule.
except Exception as error:
    print_no_rule(error, "rms_norm_backward")
else:
    raise AssertionError("DTensor ran an operator that has no rule")

# %%
# The backward rule, and the classic mistake
# ------------------------------------------
# The :term:`backward` formula runs on DTensors too. One made of built-in operators needs nothing
# more. Ours calls a second operator, ``rms_norm_backward(grad, x, weight, eps)``, which needs a
# rule for its two outputs. The input's gradient is sharded like the input. The placement of the
# weight's gradient is left as an argument here, so that we can try two.


def backward_rule(
    grad: Any, x: Any, weight: Any, eps: float, *, grad_weight: Placement
) -> list[tuple[list, list]]:
    allowed = [([Replicate(), Replicate()], [Replicate(), Replicate(), Replicate(), None])]
    for dim in range(x.ndim - 1):
        allowed.append(([Shard(dim), grad_weight], [Shard(dim), Shard(dim), Replicate(), None]))
    return allowed


def register_both(grad_weight: Placement) -> None:
    on_both_ranks(register, name="rms_norm", rule=forward_rule)
    rule = partial(backward_rule, grad_weight=grad_weight)
    on_both_ranks(register, name="rms_norm_backward", rule=rule)


def print_gradients(by_rank: list[Tensor], expected: Tensor) -> None:
    for label, values in [("expected", expected), ("rank 0", by_rank[0]), ("rank 1", by_rank[1])]:
        print(f"{label:9}", *(f"{value:7.2f}" for value in values[:6]), "...")


# %%
# It is natural to say that the weight's gradient is replicated like the weight. The next block says
# so, and it is wrong.

register_both(grad_weight=Replicate())  # WRONG: the ranks do not hold the same gradient.
wrong = on_both_ranks(weight_gradient, batch=8)
expected = results(reference, *sample(8))[2]
print_gradients(wrong, expected)
assert not torch.allclose(wrong[0], wrong[1])
assert_close(wrong[0] + wrong[1], expected)

# %% hidden
fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("Each rank's weight gradient differs from the true one, but the two add up to it")
columns = torch.arange(len(expected))
ax.bar(columns - 0.2, wrong[0], 0.4, color="tab:orange", label="rank 0")
ax.bar(columns + 0.2, wrong[1], 0.4, color="tab:blue", label="rank 1")
ax.hlines(expected, columns - 0.45, columns + 0.45, color="black", lw=3, label="true gradient")
ax.set(title="Each rank holds one term of a sum", xlabel="element of the weight", xticks=[])
fig.legend(loc="outside right center", frameon=False)
plt.show()

# %%
# The weight's gradient is a sum over rows, and each rank has summed only its own. DTensor believes
# the rule, so it never adds the two, and the copies of the weight drift apart in training. The
# right word is ``Partial()``.

register_both(grad_weight=Partial())
right = on_both_ranks(weight_gradient, batch=6)
print_gradients(right, results(reference, *sample(6))[2])
assert_close(right, 2 * [results(reference, *sample(6))[2]])

# %% test
# Check it
# --------
# Try every placement, with sizes that do not divide evenly, and more than one ``eps``. Count the
# collectives too: a rule that allows only ``Replicate()`` gives the right numbers, by gathering
# everything on every rank.

from torch.testing import assert_close


def check(mesh: DeviceMesh, placement: Placement) -> tuple[int, list[str]]:
    for options in ({}, {"eps": 0.1}, {"eps": 0.5}):
        inputs = distribute(mesh, 3, placement)
        with CommDebugMode() as communication:
            found = results(partial(rms_norm, **options), *inputs)
        expected = results(partial(reference, **options), *sample(3))
        assert_close([t.full_tensor() for t in found], expected)
    return communication.get_total_counts(), [repr(t.placements[0]) for t in found]


register_both(grad_weight=Partial())
row = "{:14} {:14} {:14} {:14} {}".format
print(row("x", "output", "grad x", "grad weight", "collectives"))
for placement in (Replicate(), Shard(0), Shard(1), Shard(2)):
    (collectives, placements), _ = on_both_ranks(check, placement=placement)
    print(row(repr(placement), *placements, collectives))
    assert (collectives > 0) == (placement == Shard(2))

# %% hidden
assert stop_ranks() in ([0, 0], [])  # There are none if this has run before.

# %%
# Only the input that was split within its rows had to move. The partial gradient costs one
# all-reduce later, when something needs its value, as ``full_tensor`` did here.
#
# A FLOP formula
# --------------
# The rest needs only one process. ``FlopCounterMode`` counts an operator that it does not know as
# zero, which lowers the utilisation that you report. A formula receives shapes in place of tensors,
# and is registered for the operator's name, without ``.default``. For each element our forward
# kernel does three multiplications and an addition, and the backward eight and four. A second
# formula for the same operator raises, so the block first removes those of an earlier run.

from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula

x, weight, grad = (t.to(extension_cpp.kernel_device()) for t in sample(64))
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

# %% finished
# The finished rules
# ------------------
# This script has both rules as you would write them in a real job. Save it as ``shard.py`` and run
# ``torchrun --standalone --nproc-per-node 2 shard.py``. Without ``torchrun``, as on this page, it
# runs as a single rank.

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import register_sharding

import extension_cpp


# Each pair is (placements of the outputs, placements of the arguments).
@register_sharding(torch.ops.extension_cpp.rms_norm.default)
def shard_forward(x: Any, weight: Any, eps: float = 1e-6) -> list[tuple[list, list]]:
    allowed = [([Replicate()], [Replicate(), Replicate(), None])]
    for dim in range(x.ndim - 1):
        allowed.append(([Shard(dim)], [Shard(dim), Replicate(), None]))
    return allowed


@register_sharding(torch.ops.extension_cpp.rms_norm_backward.default)
def shard_backward(grad: Any, x: Any, weight: Any, eps: float) -> list[tuple[list, list]]:
    allowed = [([Replicate(), Replicate()], [Replicate(), Replicate(), Replicate(), None])]
    for dim in range(x.ndim - 1):
        # Each rank sums the weight's gradient over its own rows only, so that is Partial.
        allowed.append(([Shard(dim), Partial()], [Shard(dim), Shard(dim), Replicate(), None]))
    return allowed


def main() -> None:
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    torch.manual_seed(0)
    x, weight = torch.randn(4, 5, 16), torch.randn(16, requires_grad=True)
    sharded_x = distribute_tensor(x, mesh, [Shard(0)])
    shared_weight = distribute_tensor(weight, mesh, [Replicate()])
    y = extension_cpp.ops.rms_norm(sharded_x, shared_weight)
    (found,) = torch.autograd.grad(y.square().sum(), shared_weight)
    (wanted,) = torch.autograd.grad(F.rms_norm(x, (16,), weight, 1e-6).square().sum(), weight)

    whole = found.full_tensor()  # This adds up the terms, so every rank must call it.
    torch.testing.assert_close(whole, wanted)
    if dist.get_rank() == 0:
        print(f"output {y.placements[0]!r}, gradient of the weight {found.placements[0]!r}")
        print(f"first gradient {whole[0]:.4f}, expected {wanted[0]:.4f}")
    dist.destroy_process_group()


main()

# %% hidden
assert shard_forward(x, weight) == forward_rule(x, weight)  # the rules that two ranks have checked
assert shard_backward(grad, x, weight, 0.1) == backward_rule(
    grad, x, weight, 0.1, grad_weight=Partial()
)

# %%
# Limits
# ------
# * ``register_sharding`` is experimental, and ``extension_cpp`` does not call it for you.
# * DTensor caches its decision for each set of shapes and placements, and registering a rule again
#   does not clear the cache. That is why each mistake above had a batch size of its own. Restart
#   the processes after you edit a rule: on this page, call ``stop_ranks()``.
# * A rule holds placements, not devices, but this page has run it only on the CPU with gloo.
# * PyTorch's own formulas count matrix products, convolutions and attention, and no norms. Leave
#   yours out when you compare a count with that of a model made of built-in operators.
#
# What to read next
# -----------------
# :doc:`/course/ship/packaging_a_wheel` gets the operator onto the other machines.
