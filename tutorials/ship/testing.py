"""
Testing an operator
===================

``opcheck`` compares an operator with itself, so a kernel that is wrong in the same way twice
passes. See what it catches and what it misses, then find the rest with one call.

:You will build: Three layers of tests: ``opcheck`` for the registration, a reference and
    ``gradcheck`` for the numbers, and ``opwright.audit`` for the inputs that you did not think of.
:You need: torch, numpy, matplotlib, opwright
:Read first: :doc:`/course/python/fake_kernels` and :doc:`/course/python/autograd`
"""

# %% hidden
import torch

try:
    from opwright import audit
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs opwright: run `pip install .` in Opwright's source folder."
    ) from error
try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

torch.manual_seed(0)

# %%
# The operator and the reference
# ------------------------------
# The :term:`operator` is SiLU, ``x * sigmoid(x)``, with a NumPy :term:`kernel`, and the
# :term:`reference` is ``F.silu``. Here are the sound parts: the kernel, the :term:`fake kernel` and
# the :term:`backward`. ``define`` registers an operator from them, so that each broken operator
# below can replace just one.

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"


def silu_kernel(x: Tensor) -> Tensor:
    values = x.numpy(force=True)
    return torch.from_numpy(np.array(values / (1 + np.exp(-values)), order="C")).to(x.device)


def silu_fake(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def save_input(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def silu_backward(ctx: Any, grad: Tensor) -> Tensor:
    return grad * slope(*ctx.saved_tensors)


def define(
    name: str,
    kernel: Callable[[Tensor], Tensor] = silu_kernel,
    fake: Callable[[Tensor], Tensor] = silu_fake,
    backward: Callable[[Any, Tensor], Tensor] = silu_backward,
    setup_context: Callable[..., None] = save_input,
) -> torch.library.CustomOpDef:
    op = torch.library.custom_op(f"course::{name}", kernel, mutates_args=())
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=setup_context)
    return op


silu = define("silu")
torch.manual_seed(0)
x = torch.randn(4, 8, device=device)
print(f"first element {silu(x)[0, 0]:.4f}, expected {F.silu(x)[0, 0]:.4f}")
assert_close(silu(x), F.silu(x))

# %%
# What opcheck catches
# --------------------
# ``torch.library.opcheck`` runs the operator on your sample in several ways, and checks that they
# agree: the :term:`schema` with what the kernel wrote and returned, the fake with the kernel, and
# :term:`traced <tracing>` code with :term:`eager mode`. Give it a tensor that requires grad, or it
# never runs the backward.

sample = (x.clone().requires_grad_(),)
for test, outcome in torch.library.opcheck(silu, sample).items():
    print(f"{test:28}{outcome}")

# %%
# It is good at what it is for. The next operator is wrong, because its fake forgets a dimension:

# WRONG: the kernel's result has the shape of x, and is not flat.
flat_fake = define("flat_fake", fake=lambda x: x.new_empty(x.numel()))
try:
    torch.library.opcheck(flat_fake, sample)
except Exception as error:
    assert "test_faketensor failed" in str(error)
    print(f"{type(error).__name__}: {error}")
else:
    raise AssertionError("opcheck passed a fake of the wrong shape")

# %% test
# What it misses
# --------------
# The classic mistake is to take ``SUCCESS`` to mean that the operator is right. The next kernel is
# wrong: it walks through memory from start to end, as a first C kernel does, and so ignores
# :term:`strides <stride>`. ``opcheck`` passes it even on a transposed sample, because every run
# that it compares is wrong alike. A comparison with the reference does not pass it.


def memory_order_kernel(x: Tensor) -> Tensor:
    # WRONG: the order in memory is not the order of the elements in a transposed tensor.
    in_memory_order = x.numpy(force=True).ravel(order="K").copy()
    return silu_kernel(torch.from_numpy(in_memory_order).view(x.shape)).to(x.device)


ignores_strides = define("ignores_strides", kernel=memory_order_kernel)
print("opcheck:", *set(torch.library.opcheck(ignores_strides, (x.T,)).values()))

try:
    assert_close(ignores_strides(x.T), F.silu(x.T))
except AssertionError as error:
    print(f"AssertionError: {error}")
else:
    raise AssertionError("the kernel that ignores strides gave the right answer")

# %% test
# Add a reference and gradcheck
# -----------------------------
# Only something independent of the kernel can tell that its numbers are wrong. Compare it with the
# reference on inputs that take other paths through it: other layouts, and sizes that leave a tail
# after the last full vector. ``gradcheck`` and ``gradgradcheck`` do the same for the first and
# second derivatives, with finite differences. They need float64.

inputs = {
    "transposed": x.T,
    "gapped": x[:, ::2],
    "offset": x[1:],
    "expanded": x[:1].expand(4, 8),
    "odd size": torch.randn(3, 37, device=device),
    "empty": x[:0],
    "float64": x.double(),
}
for tensor in inputs.values():
    assert_close(silu(tensor), F.silu(tensor))
print("equal to the reference on:", ", ".join(inputs))

precise = (x.double().requires_grad_(),)
assert torch.autograd.gradcheck(silu, precise)
assert torch.autograd.gradgradcheck(silu, precise)
print("the first and second derivatives equal finite differences")

# %%
# Let the audit derive the inputs
# -------------------------------
# That list is never complete, and it has to be written again for each operator. The :term:`audit`
# derives layouts, sizes, dtypes and extreme values from one plain sample. Here is the whole audit,
# on the operator that has passed every test so far. ``print(report)`` would give a line to every
# check; this block gives one only to those that did not pass, with the failure first.

from opwright import audit

report = audit(silu, [(x,)], reference=F.silu)
for outcome in ("failed", "unsupported", "not run"):
    for finding in report.findings:
        if finding.outcome == outcome:
            print(f"{outcome:12}{finding.check:16}{finding.message}")
print(f"{'passed':12}{list(report.outcomes.values()).count('passed')} other checks")
assert [failure.check for failure in report.failures] == ["forward_ad"]

# %%
# There are four outcomes. *Unsupported* is a deliberate refusal, or a slow path: NumPy has no
# bfloat16, and we wrote no :term:`vmap` rule. *Not run* comes with its reason, and never counts as
# passed. *Failed* is for what goes wrong in silence, and for a rule that cannot be used, such as a
# missing fake kernel. A failure shows the smallest input that the audit tried which fails, and the
# usual fix:

print(report["forward_ad"])

# %%
# This failure is real. The next block asks our operator for a :term:`forward-mode <forward mode>`
# derivative, and gets a wrong answer with no error:

tangent = torch.ones_like(x)
ours = torch.func.jvp(silu, (x,), (tangent,))[1]  # WRONG: silu has no rule for forward mode.
expected = torch.func.jvp(F.silu, (x,), (tangent,))[1]
print(f"derivative {ours[0, 0]:.4f}, expected {expected[0, 0]:.4f}")
assert not ours.any() and expected.all()

# %%
# :doc:`/course/python/forward_mode` fixes that. Until you do, state what you promise.
# ``purpose="training"`` says that the operator needs only an ordinary backward, so the audit leaves
# forward mode out. ``require`` makes a failure of a feature that is unsupported, so that it cannot
# be lost unnoticed. ``only`` just keeps this example short.

promises = {"purpose": "training", "require": ["vmap"], "only": ["backward", "forward_ad"]}
without_rule = audit(silu, [(x,)], **promises)
print("failures:", [failure.check for failure in without_rule.failures])
assert [failure.check for failure in without_rule.failures] == ["vmap"]

# %% test
# The same operator with a vmap rule keeps those promises.

batched_silu = define("batched_silu")


@batched_silu.register_vmap
def silu_vmap(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[Tensor, int]:
    return batched_silu(x), in_dims[0]


with_rule = audit(batched_silu, [(x,)], **promises)
assert with_rule.ok
print(f"vmap {with_rule['vmap'].outcome}: {with_rule['vmap'].message}")

# %%
# More faults that opcheck passes
# -------------------------------
# The audit needs no reference to see that a result changes with the layout. Here it is given the
# wrong operator from above, the one that ignores strides.

layouts = audit(ignores_strides, [(x,)], only=["layouts"])  # WRONG: the kernel, not the audit.
print(layouts.failures[0])
assert not layouts.ok

# %%
# Every operator in the next block is wrong, with one fault each. Each is right on the sample, or
# wrong in a way that ``opcheck`` does not compare.


def drops_tail(x: Tensor) -> Tensor:
    out = silu_kernel(x)
    # WRONG: as if the loop stopped at the last full vector.
    out.view(-1)[x.numel() // 8 * 8 :] = 0
    return out


def keep_on_ctx(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.x = inputs[0]  # WRONG: autograd cannot notice a later edit of x.


def save_slope(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(slope(*inputs))  # WRONG: the second derivative takes it for a constant.


bad_rule = define("bad_rule")
bad_rule.register_vmap(lambda info, in_dims, x: (bad_rule(x), 0))  # WRONG: not always 0.

# WRONG: every one, in the way that its key says.
faults = {
    "kernel ignores strides": ignores_strides,
    "kernel drops the tail": define("drops_tail", kernel=drops_tail),
    "fake has wrong strides": define("like_fake", fake=torch.empty_like),
    "len(x) in the fake": define("len_fake", fake=lambda x: x.new_empty(len(x), *x.shape[1:])),
    "backward lacks a term": define(
        "short_backward", backward=lambda ctx, grad: grad * ctx.saved_tensors[0].sigmoid()
    ),
    "tensor kept on ctx": define(
        "on_ctx", backward=lambda ctx, grad: grad * slope(ctx.x), setup_context=keep_on_ctx
    ),
    "slope saved in forward": define(
        "saved_slope",
        backward=lambda ctx, grad: grad * ctx.saved_tensors[0],
        setup_context=save_slope,
    ),
    "vmap ignores in_dims": bad_rule,
}
catches = [
    "layouts",
    "sizes",
    "fake",
    "dynamic_shapes",
    "backward",
    "saved_tensors",
    "double_backward",
    "vmap",
]

for (fault, op), check in zip(faults.items(), catches, strict=True):
    outcomes = set(torch.library.opcheck(op, sample).values())
    finding = audit(op, [(x,)], reference=F.silu, only=[check])[check]
    print(f"{fault}: opcheck says", *outcomes)
    print(f"    {check} {finding.outcome}: {finding.message}")
    assert outcomes == {"SUCCESS"}
    assert finding.outcome == "failed"

# %% hidden
# The same results side by side, below the wrong fake that ``opcheck`` did catch:

assert not audit(flat_fake, [(x,)], only=["fake"]).ok
rows = [("fake has the wrong shape", "test_faketensor", "fake")]
rows += [(fault, None, check) for fault, check in zip(faults, catches, strict=True)]

fig, ax = plt.subplots(figsize=(7, 3.4), layout="constrained")
fig.set_label("A table of faults: opcheck catches only the wrong shape, and the audit catches all")
for row, (_, *caught_by) in enumerate(rows):
    for column, name in enumerate(caught_by):
        colour = "#1b7f5c" if name else "#c8442f"
        ax.barh(row, 0.96, left=column - 0.48, height=0.86, color=colour)
        label = f"caught: {name}" if name else "missed"
        ax.text(column, row, label, ha="center", va="center", color="white", weight="bold")
ax.set_yticks(range(len(rows)), [fault for fault, *_ in rows], fontsize=11)
ax.set_xticks([0, 1], ["opcheck", "audit"], fontsize=13, weight="bold")
ax.set(xlim=(-0.5, 1.5), ylim=(len(rows) - 0.5, -0.5), frame_on=False)
ax.tick_params(length=0, labeltop=True, labelbottom=False)
plt.show()

# %%
# Audit an autograd.Function
# --------------------------
# You need not register anything first. The audit also takes an ``autograd.Function``, a plain
# function or a module, so you can check the code that you have today. This one picks rows from a
# table. Its backward is wrong, and ``gradcheck`` passes it, because no index in the sample repeats.


class PickRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = table.shape
        return table.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad_table = grad.new_zeros(ctx.shape)
        grad_table[ctx.saved_tensors[0]] = grad  # WRONG: a row picked twice keeps one gradient
        return grad_table, None


picking = torch.randn(6, 3, dtype=torch.float64, requires_grad=True), torch.tensor([4, 0, 2, 5])
print("gradcheck passes:", torch.autograd.gradcheck(PickRows.apply, picking))
picked = audit(PickRows, [picking], lambda table, index: table[index], purpose="training")
for finding in picked.failures:
    print(f"{finding.check} {finding.outcome}: {finding.message}")
    print("for the input", finding.input)
assert [finding.check for finding in picked.failures] == ["backward"]

# %%
# With ``index_add`` in the backward, the same audit passes. The checks that are about a
# registration, such as that of the fake kernel, are not run until you make it an operator.


class PickRowsFixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = table.shape
        return table.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape).index_add(0, ctx.saved_tensors[0], grad), None


torch.manual_seed(0)
picks = [(torch.randn(6, 3), torch.tensor([4, 0, 2, 5]))]
mended = audit(PickRowsFixed, picks, lambda table, index: table[index], purpose="training")
print(str(mended).splitlines()[0])
assert mended.ok and mended["backward"].outcome == "passed"

# %%
# Keep it in your tests
# ---------------------
# One line in a pytest file gives a test for each check:
#
# .. code-block:: python
#
#    from opwright import audit_tests
#
#    test_silu = audit_tests(batched_silu, [(x,)], F.silu, purpose="training", require=["vmap"])
#
# A native kernel can crash on an input that it never expected. For those, put
# ``CASES = [(silu, [(x,)], F.silu)]`` in a module and run ``opwright audit my_module:CASES``. The
# command runs the operator in another process, and reports a crash or a hang with its input.
# With ``--emulate`` it runs CUDA and Triton kernels :doc:`without a GPU </docs/emulator>`.

# %% finished
# The finished operator and its tests
# -----------------------------------
# This is the sound operator with all three layers of tests. Save it as ``test_silu.py``, and run it
# with pytest or as a script.

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from opwright import audit

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


@torch.library.custom_op("my_ops::silu", mutates_args=())
def my_silu(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"silu: expected a floating-point tensor, got {x.dtype}")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("silu has no forward-mode derivative")
    values = x.double().numpy(force=True)  # in float16, exp(12) is already infinite
    return x.new_empty(x.shape).copy_(torch.as_tensor(values / (1 + np.exp(-values))))


@my_silu.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@my_silu.register_vmap
def _(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[Tensor, int]:
    return my_silu(x), in_dims[0]


def my_setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def my_backward(ctx: Any, grad: Tensor) -> Tensor:
    (x,) = ctx.saved_tensors
    return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


my_silu.register_autograd(my_backward, setup_context=my_setup_context)

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"


def test_registration() -> None:
    torch.library.opcheck(my_silu, (torch.randn(4, 8, device=device, requires_grad=True),))


def test_numbers() -> None:
    x = torch.randn(3, 7, device=device, dtype=torch.float64, requires_grad=True)
    for tensor in (x, x.T, x[:, ::2], x[:0]):
        torch.testing.assert_close(my_silu(tensor), F.silu(tensor))
    assert torch.autograd.gradcheck(my_silu, (x,))
    assert torch.autograd.gradgradcheck(my_silu, (x,))


def test_audit() -> None:
    samples = [(torch.randn(4, 8, device=device),)]
    report = audit(my_silu, samples, F.silu, require=["vmap"])
    assert report.ok, report


if __name__ == "__main__":
    for test in (test_registration, test_numbers, test_audit):
        test()
        print(test.__name__, "passed")
    one = torch.ones(1, device=device)
    print(f"silu(1) = {my_silu(one).item():.4f}, expected {F.silu(one).item():.4f}")

# %% hidden
for tensor in inputs.values():
    assert_close(my_silu(tensor), F.silu(tensor))

# %%
# Limits
# ------
# - Without a reference, the audit cannot see a formula that is wrong everywhere. Give one.
# - It keeps the sample's rank and flags. NaN, infinity and your own error messages still need tests
#   of your own.
# - It tests the device that the sample is on. Run it once for each kernel that you ship.
# - :term:`Inductor` is slow to compile, so it is checked only with ``inductor=True``.
#
# What to read next
# -----------------
# :doc:`/docs/audit` lists every check and option. :doc:`/course/ship/export_and_aotinductor` takes
# a tested operator out of Python.
