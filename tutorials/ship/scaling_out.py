"""
Scaling out
===========

Shard an operator across two processes with DTensor, forward and backward. Then fit it into the
rest of a large training run: selective checkpointing, FLOP counts and the profiler.

At the end of this page ``rms_norm`` from ``extension_cpp`` will run on sharded tensors with no
communication of its own, and you will have seen one wrong word in a rule give each process a
different gradient, with no error. The kernel does not change.
"""

import math
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import register_sharding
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
        "This page needs extension_cpp: run `pip install ./extension_cpp` in the Opwright checkout."
    ) from error

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
rms_norm = extension_cpp.ops.rms_norm

# %%
# The reference
# -------------
# Sharding must not change the answer, so the reference is the built-in operator on whole tensors.
# Every process makes the same sample from the same seed.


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


assert_close(results(rms_norm, *sample(4)), results(reference, *sample(4)))

# %%
# Two processes
# -------------
# In your own job ``torchrun`` starts the processes, or *ranks*, and you can skip this section. A
# page or a notebook has no file for them to run, so this one starts two and sends them functions.
# They find each other through a file, and talk with gloo on the loopback interface, on the CPU.


def serve(rank: int, store: str, descriptor: int) -> None:
    """Be one rank: call each function that arrives, until the page hangs up or dies."""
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


def start(rank: int) -> tuple[subprocess.Popen, Connection]:
    ours, theirs = Pipe()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    process = subprocess.Popen(
        [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"],
        stdin=subprocess.PIPE,
        pass_fds=[theirs.fileno()],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
    )
    store = f"file://{Path(scratch.name, 'store')}"
    with process.stdin, theirs:
        cloudpickle.dump(partial(serve, rank, store, theirs.fileno()), process.stdin)
    return process, ours


def on_both_ranks(function: Callable[..., Any], **kwargs: Any) -> list[Any]:
    """Return each rank's result of ``function(mesh, **kwargs)``."""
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


scratch = tempfile.TemporaryDirectory()
ranks = [start(rank) for rank in range(2)]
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


def expect_no_rule(operator: str) -> None:
    try:
        on_both_ranks(weight_gradient, batch=4)
    except RuntimeError as error:
        message = str(error).splitlines()[-1]
        print(textwrap.fill(message, 88))
        assert f"{operator}.default does not have a sharding strategy" in message, error
    else:
        raise AssertionError("DTensor ran an operator that has no rule")


expect_no_rule("rms_norm")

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


on_both_ranks(register, name="rms_norm", rule=forward_rule)
expect_no_rule("rms_norm_backward")

# %%
# The backward rule, and the classic mistake
# ------------------------------------------
# The backward formula runs on DTensors too. One made of built-in operators needs nothing more.
# Ours calls a second operator, ``rms_norm_backward(grad, x, weight, eps)``, which needs a rule for
# its two outputs. The input's gradient is sharded like the input. It is natural to say that the
# weight's gradient is replicated like the weight.


def backward_rule(
    grad: Any, x: Any, weight: Any, eps: float, *, grad_weight: Placement
) -> list[tuple[list, list]]:
    allowed = [([Replicate(), Replicate()], [Replicate(), Replicate(), Replicate(), None])]
    for dim in range(x.ndim - 1):
        allowed.append(([Shard(dim), grad_weight], [Shard(dim), Shard(dim), Replicate(), None]))
    return allowed


wrong_rule = partial(backward_rule, grad_weight=Replicate())
on_both_ranks(register, name="rms_norm_backward", rule=wrong_rule)
wrong = on_both_ranks(weight_gradient, batch=8)
expected = results(reference, *sample(8))[2]

for label, values in [("expected", expected), ("rank 0", wrong[0]), ("rank 1", wrong[1])]:
    print(f"{label:9}", *(f"{value:7.2f}" for value in values[:6]), "...")
assert not torch.allclose(wrong[0], wrong[1])
assert_close(wrong[0] + wrong[1], expected)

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

right_rule = partial(backward_rule, grad_weight=Partial())
on_both_ranks(register, name="rms_norm_backward", rule=right_rule)
for found in on_both_ranks(weight_gradient, batch=6):
    assert_close(found, results(reference, *sample(6))[2])

# %%
# Check it
# --------
# Try every placement, with sizes that do not divide evenly, and more than one ``eps``. Count the
# collectives too: a rule that allows only ``Replicate()`` gives the right numbers, by gathering
# everything on every rank.


def check(mesh: DeviceMesh, placement: Placement) -> tuple[int, list[str]]:
    for options in ({}, {"eps": 0.1}, {"eps": 0.5}):
        inputs = distribute(mesh, 3, placement)
        with CommDebugMode() as communication:
            found = results(partial(rms_norm, **options), *inputs)
        expected = results(partial(reference, **options), *sample(3))
        assert_close([t.full_tensor() for t in found], expected)
    return communication.get_total_counts(), [repr(t.placements[0]) for t in found]


row = "{:14} {:14} {:14} {:14} {}".format
print(row("x", "output", "grad x", "grad weight", "collectives"))
for placement in (Replicate(), Shard(0), Shard(1), Shard(2)):
    (collectives, placements), _ = on_both_ranks(check, placement=placement)
    print(row(repr(placement), *placements, collectives))
    assert (collectives > 0) == (placement == Shard(2))

for _, pipe in ranks:
    pipe.close()
assert [process.wait(timeout=120) for process, _ in ranks] == [0, 0]
scratch.cleanup()

# %%
# Only the input that was split within its rows had to move. The partial gradient costs one
# all-reduce later, when something needs its value, as ``full_tensor`` did here.
#
# A FLOP formula
# --------------
# The rest needs only one process. ``FlopCounterMode`` counts an operator that it does not know as
# zero, which lowers the utilisation that you report. A formula receives shapes in place of tensors,
# and is registered for the operator's name, without ``.default``. For each element our forward
# kernel does three multiplications and an addition, and the backward eight and four.

from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

x, weight, grad = (t.to(extension_cpp.kernel_device()) for t in sample(64))
operator = torch.ops.extension_cpp.rms_norm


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


@register_flop_formula(torch.ops.extension_cpp.rms_norm_backward)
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
# about what the kernel does inside. Here the ``.default`` is needed: the policy receives an
# overload, which never equals the bare name, and nothing tells you. The FLOP count shows how often
# the kernel ran.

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


runs = []
for kept in (None, operator, operator.default):
    assert_close(results(keeping(kept), x, weight, grad), results(block, x, weight, grad))
    runs.append(count_flops(keeping(kept))[operator] / flops[operator])
    print(f"keep {str(kept):31} runs of the forward kernel: {runs[-1]:g}")
assert runs == [2, 2, 1]

# %%
# A norm is cheap to run again, so in a real model you would keep the matrix products and not this.
#
# The profiler
# ------------
# An operator appears in a profile under its own name, with nothing to register. The profiler
# records calls to the dispatcher, and an Autograd kernel in Python, like this template's, calls the
# operator again. So one run can be two events, one inside the other. The inner one is the kernel,
# and the difference is what the Python costs.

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
#   does not clear the cache. That is why the mistake above had a batch size of its own. Restart
#   the processes after you edit a rule.
# * A rule holds placements, not devices, but this page has run it only on the CPU with gloo.
# * PyTorch's own formulas count matrix products, convolutions and attention, and no norms. Leave
#   yours out when you compare a count with that of a model made of built-in operators.
#
# What to read next
# -----------------
# :doc:`/course/ship/packaging_a_wheel` gets the operator onto the other machines.
