"""
Testing an operator
===================

``opcheck`` compares an operator with itself, so a kernel that is wrong in the same way twice
passes. See what it catches and what it misses, then find the rest with one call.

At the end of this page you will have three layers of tests: ``opcheck`` for the registration, a
reference and ``gradcheck`` for the numbers, and ``opwright.audit`` for the inputs that you did
not think of.
"""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

try:
    from opwright import audit
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs opwright: run `pip install .` in the Opwright checkout."
    ) from error
try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# %%
# The operator and the reference
# ------------------------------
# The operator is SiLU, ``x * sigmoid(x)``, with a NumPy kernel, and the reference is ``F.silu``.
# Here are the sound parts. ``define`` registers an operator from them, so that each broken
# operator below can replace just one.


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
x = torch.randn(4, 8, device=device)
assert_close(silu(x), F.silu(x))

# %%
# What opcheck catches
# --------------------
# ``torch.library.opcheck`` runs the operator on your sample in several ways, and checks that they
# agree: the schema with what the kernel wrote and returned, the fake with the kernel, and traced
# code with eager mode. Give it a tensor that requires grad, or it never runs the backward.

sample = (x.clone().requires_grad_(),)
for test, outcome in torch.library.opcheck(silu, sample).items():
    print(f"{test:28}{outcome}")

# %%
# It is good at what it is for. This fake forgets a dimension:

flat_fake = define("flat_fake", fake=lambda x: x.new_empty(x.numel()))
try:
    torch.library.opcheck(flat_fake, sample)
except Exception as error:
    assert "test_faketensor failed" in str(error)
    print(textwrap.fill(str(error), 88))
else:
    raise AssertionError("opcheck passed a fake of the wrong shape")

# %%
# What it misses
# --------------
# The classic mistake is to take ``SUCCESS`` to mean that the operator is right. This kernel walks
# through memory from start to end, as a first C kernel does, and so ignores strides. ``opcheck``
# passes it even on a transposed sample, because every run that it compares is wrong alike.


def memory_order_kernel(x: Tensor) -> Tensor:
    in_memory_order = x.numpy(force=True).ravel(order="K").copy()
    return silu_kernel(torch.from_numpy(in_memory_order).view(x.shape)).to(x.device)


ignores_strides = define("ignores_strides", kernel=memory_order_kernel)
print(set(torch.library.opcheck(ignores_strides, (x.T,)).values()))

try:
    assert_close(ignores_strides(x.T), F.silu(x.T))
except AssertionError as error:
    print(error)
else:
    raise AssertionError("the kernel that ignores strides gave the right answer")

# %%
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

precise = (x.double().requires_grad_(),)
assert torch.autograd.gradcheck(silu, precise)
assert torch.autograd.gradgradcheck(silu, precise)
print("right on:", ", ".join(inputs))

# %%
# Let the audit derive the inputs
# -------------------------------
# That list is never complete, and it has to be written again for each operator. ``audit`` derives
# layouts, sizes and dtypes from one plain sample. It needs no reference to see that a result
# changes with the layout, and it shows the smallest input that it tried which fails.

report = audit(ignores_strides, [(x,)], only=["layouts"])
assert not report.ok
print(report.failures[0])

# %%
# Now the whole audit, on the operator that has passed every test so far.

report = audit(silu, [(x,)], reference=F.silu)
print(report)
assert [failure.check for failure in report.failures] == ["forward_ad"]

# %%
# There are four outcomes. *Unsupported* is a loud refusal, or a slow path: NumPy has no bfloat16,
# and we wrote no vmap rule. *Not run* comes with its reason, and never counts as passed. *Failed*
# is for what goes wrong in silence, and this failure is real:

tangent = torch.ones_like(x)
ours = torch.func.jvp(silu, (x,), (tangent,))[1]
expected = torch.func.jvp(F.silu, (x,), (tangent,))[1]
print(f"jvp: ours {ours[0, 0]:.4f}, F.silu {expected[0, 0]:.4f}")
assert not ours.any() and expected.all()

# %%
# :doc:`/course/python/forward_mode` fixes that. Until you do, state what you promise. ``ignore``
# accepts a failure and keeps showing it. ``require`` makes a failure of a feature that is
# unsupported, so that it cannot be lost unnoticed.

promises = {"only": ["forward_ad"], "ignore": ["forward_ad"], "require": ["vmap"]}
assert [failure.check for failure in audit(silu, [(x,)], **promises).failures] == ["vmap"]


@silu.register_vmap
def silu_vmap(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[Tensor, int]:
    return silu(x), in_dims[0]


report = audit(silu, [(x,)], **promises)
assert report.ok
print(report["vmap"].outcome, "-", report["vmap"].message)

# %%
# More faults that opcheck passes
# -------------------------------
# Each of these operators has one fault. Each is right on the sample, or wrong in a way that
# ``opcheck`` does not compare.


def drops_tail(x: Tensor) -> Tensor:
    out = silu_kernel(x)
    out.view(-1)[x.numel() // 8 * 8 :] = 0  # As if the loop stopped at the last full vector.
    return out


def keep_on_ctx(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.x = inputs[0]


def save_slope(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(slope(*inputs))


bad_rule = define("bad_rule")
bad_rule.register_vmap(lambda info, in_dims, x: (bad_rule(x), 0))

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
    assert set(torch.library.opcheck(op, sample).values()) == {"SUCCESS"}
    finding = audit(op, [(x,)], reference=F.silu, only=[check])[check]
    assert finding.outcome == "failed"
    print(f"{fault:24}{textwrap.shorten(finding.message, 64, placeholder=' ...')}")

# %%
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
# Keep it in your tests
# ---------------------
# One line in a pytest file gives a test for each check:
#
# .. code-block:: python
#
#    from opwright import audit_tests
#
#    test_silu = audit_tests(silu, [(x,)], F.silu, ignore=["forward_ad"], require=["vmap"])
#
# A native kernel can crash on an input that it never expected. For those, put
# ``CASES = [(silu, [(x,)], F.silu)]`` in a module and run ``opwright audit my_module:CASES``. The
# command runs the operator in another process, and reports a crash with the check and the input.
#
# Limits
# ------
# - Without a reference, the audit cannot see a formula that is wrong everywhere. Give one.
# - It keeps the sample's rank, flags and range of values. NaN, infinity, extreme values and your
#   own error messages still need tests of your own.
# - It tests the device that the sample is on. Run it once for each kernel that you ship.
# - Inductor is slow to compile, so it is checked only with ``inductor=True``.
#
# What to read next
# -----------------
# :doc:`/docs/audit` lists every check and option. :doc:`/course/ship/export_and_aotinductor` takes
# a tested operator out of Python.
