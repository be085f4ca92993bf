"""
Into a model that you do not own
================================

Get your kernel into someone else's model without editing it: swap its modules, replace a pattern
under ``torch.compile``, or override one of PyTorch's own kernels.

:You will build: Four ways to make a model call ``rms_norm`` or ``scatter_add`` from the
   ``extension_cpp`` :term:`template`, each with a check that it does.
:You need: torch, matplotlib, extension_cpp, a C++ compiler
:Read first: :doc:`/course/python/fake_kernels` and :doc:`/course/python/autograd`

All of them can fail in the same quiet way: the model gives the right answer, and never calls your
:term:`kernel`. So every step here counts the calls as well as comparing the results. Take the first
way that works for you, since each reaches further than the last and is harder to undo.
"""

# %% hidden
import logging
import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # saves a search for vector instructions

try:
    import matplotlib.pyplot as plt

    import extension_cpp  # noqa: F401
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install ./extension_cpp matplotlib` in Opwright's "
        "source folder."
    ) from error

import torch
from torch.testing import assert_close

torch.manual_seed(0)
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for a GPU

# %%
# Their model
# -----------
# This block stands in for a library's model. It has three norms: PyTorch's module, a module of its
# own, and one that is written out in ``forward``. ``check`` counts the calls with the profiler,
# which sees an :term:`operator` in compiled code too.

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from extension_cpp import ops


class TheirNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), 1e-5

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class TheirModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.RMSNorm(16), nn.Linear(16, 16), TheirNorm(16), nn.Linear(16, 16)
        self.layers, self.gain = nn.Sequential(*layers), nn.Parameter(torch.randn(16))

    def forward(self, x: Tensor) -> Tensor:
        x = self.layers(x)
        return x * torch.rsqrt((x**2).mean(-1, keepdim=True) + 1e-6) * self.gain


torch.manual_seed(0)
model, x = TheirModel(), 1e-3 * torch.randn(4, 16)  # small values, so that eps matters


def calls_of(name: str, function: Callable[..., Tensor], *args: Any) -> int:
    function(*args)  # the first call may compile
    with torch.profiler.profile(acc_events=True) as profile:
        function(*args)
    events = [event for event in profile.events() if event.name == f"extension_cpp::{name}"]
    return sum(event.cpu_parent not in events for event in events)  # one call can nest two events


@torch.no_grad()
def check(changed: Callable[[Tensor], Tensor]) -> tuple[int, float]:
    calls, error = calls_of("rms_norm", changed, x), (changed(x) - model(x)).abs().max().item()
    print(f"our kernel ran for {calls} of the 3 norms; largest difference {error:.1e}")
    return calls, error


# %%
# Swap the modules
# ----------------
# Walk the model, and put a module of yours in the place of each norm. Give it the *same* parameter
# under the same name, so that checkpoints still load and an optimizer still trains it.


class FastNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float | None, promotes: bool = False) -> None:
        super().__init__()
        self.weight, self.eps, self.promotes = weight, eps, promotes

    def forward(self, x: Tensor) -> Tensor:
        if self.promotes:  # TheirNorm's result has the wider dtype, and nn.RMSNorm's that of x
            x = x.to(torch.result_type(x, self.weight))
        return ops.rms_norm(x, self.weight, self.eps)


# %%
# Carry over every setting too. The next block is wrong, because it supplies our usual ``eps``.
# ``nn.RMSNorm`` has another default.

careless = copy.deepcopy(model)
careless.layers[0] = FastNorm(careless.layers[0].weight, 1e-6)  # WRONG: that is not its eps
calls, error = check(careless)
assert error > 1e-2

# %%
# Compare types exactly, since a subclass may compute something else, and leave alone whatever your
# kernel cannot do. Swap before you compile or shard the model. Hooks on an old module are lost.


def swap_norms(model: nn.Module) -> nn.Module:
    for name, old in list(model.named_modules(remove_duplicate=False)):
        if (
            type(old) in (nn.RMSNorm, TheirNorm)
            and old.weight is not None
            and old.weight.dim() == 1
        ):
            model.set_submodule(name, FastNorm(old.weight, old.eps, type(old) is TheirNorm))
    return model


swapped = swap_norms(copy.deepcopy(model))
reached = {"swapping modules": check(swapped)}
print("the same checkpoint keys:", list(swapped.state_dict()) == list(model.state_dict()))
assert reached["swapping modules"][0] == 2 and list(swapped.state_dict()) == list(
    model.state_dict()
)

# %%
# Replace a pattern under torch.compile
# -------------------------------------
# The third norm is no module, so there is nothing to swap. But ``torch.compile`` turns the model
# into a :term:`graph`, and hands that to a *backend*, which can be a function of yours. There
# ``replace_pattern`` finds a piece of graph that looks like one function, and puts in another.


def pattern(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x**2).mean(-1, keepdim=True) + eps) * weight


def replacement(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.ops.extension_cpp.rms_norm.default(x.to(torch.result_type(x, weight)), weight, eps)


def backend(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
    torch.fx.replace_pattern(graph, pattern, replacement)
    return graph  # or, to compile the rest, torch._inductor.compile(graph, example_inputs)


rewritten = torch.compile(model, backend=backend, fullgraph=True)
reached["a backend"] = check(rewritten)
assert reached["a backend"][0] == 1

# %%
# This happens before :term:`autograd`, so training uses your :term:`backward`. But the graph is
# still in the author's words. ``TheirNorm`` says ``x.pow(2)`` where the pattern says ``x**2``, and
# so it was missed. Nor does this match look at shapes, so it would also take a ``weight`` that your
# kernel refuses.
#
# :term:`Inductor` has a matcher that works later, when both spellings have become the same
# :term:`ATen` operators. You spell the pattern in those operators, and it asks you about each
# match. **Its names are private**, and may change in any release.

from torch._inductor import pattern_matcher
from torch._inductor.pattern_matcher import CallFunction, KeywordArg

aten = torch.ops.aten
squares = CallFunction(aten.pow.Tensor_Scalar, KeywordArg("x"), 2)
mean = CallFunction(aten.mean.dim, squares, [-1], True)
root = CallFunction(aten.rsqrt.default, CallFunction(aten.add.Tensor, mean, KeywordArg("eps")))
scaled = CallFunction(aten.mul.Tensor, KeywordArg("x"), root)
norm = CallFunction(aten.mul.Tensor, scaled, KeywordArg("weight"))


def fits_our_kernel(match: pattern_matcher.Match) -> bool:
    x, weight, eps = (match.kwargs[name] for name in ("x", "weight", "eps"))
    if not isinstance(eps, float) or not isinstance(weight, torch.fx.Node):  # a node is a tensor
        return False
    if any(node.kwargs for node in match.nodes):  # the pattern ignores a dtype= or an alpha=
        return False
    x, weight = x.meta["val"], weight.meta["val"]
    is_a_row = weight.dim() == 1 and weight.shape == x.shape[-1:]
    return is_a_row and weight.dtype == x.dtype and x.is_floating_point()


patterns = pattern_matcher.PatternMatcherPass()


@pattern_matcher.register_graph_pattern(norm, extra_check=fits_our_kernel, pass_dict=patterns)
def use_our_kernel(match: pattern_matcher.Match, x: Any, weight: Any, eps: float) -> None:
    match.replace_by_example(lambda x, weight: replacement(x, weight, eps), [x, weight])


options = {"post_grad_custom_pre_pass": patterns.apply}
lowered = torch.compile(model, fullgraph=True, options=options)
reached["Inductor's matcher"] = check(lowered)
assert reached["Inductor's matcher"][0] == 2

# %% hidden
assert max(error for _, error in reached.values()) < 1e-5
grads = [torch.autograd.grad(m(x).sum(), [*m.parameters()]) for m in (model, swapped, rewritten)]
assert_close(grads[1:], 2 * grads[:1])
assert calls_of("rms_norm", lowered, x) == 0  # with gradients

with torch.no_grad():
    assert_close(
        copy.deepcopy(swapped).double()(x.double()), copy.deepcopy(model).double()(x.double())
    )
    assert swapped.layers[2](x.half()).dtype == model.layers[2](x.half()).dtype
    assert (
        replacement(x.half(), model.gain, 1e-6).dtype == pattern(x.half(), model.gain, 1e-6).dtype
    )

    def with_alpha(x: Tensor, weight: Tensor) -> Tensor:
        return x * torch.rsqrt(torch.add((x**2).mean(-1, keepdim=True), 1e-6, alpha=16)) * weight

    assert_close(
        torch.compile(with_alpha, options=options)(x, model.gain), with_alpha(x, model.gain)
    )

# With dynamic shapes, on other shapes and strides.
for specialize, how, expected_calls in [
    (False, {"backend": backend}, 1),
    (False, {"options": options}, 1),
    (True, {"options": options}, 2),
]:
    torch.compiler.reset()
    with torch.no_grad(), torch._dynamo.config.patch(specialize_float=specialize):
        dynamic = torch.compile(model, fullgraph=True, dynamic=True, **how)
        for other in (1e-3 * torch.randn(16, 7).T, x):
            assert_close(dynamic(other), model(other))
        assert calls_of("rms_norm", dynamic, x) == expected_calls

fig, ax = plt.subplots(figsize=(7, 2.2), layout="constrained")
fig.set_label("How many of the model's three norms each way replaced")
ax.bar_label(ax.barh(list(reached), [calls for calls, _ in reached.values()]), padding=4)
ax.set(xlim=(0, 3.3), xticks=range(4), xlabel="norms that run our kernel, of 3")
ax.invert_yaxis()
plt.show()

# %% finished
# It found both written-out norms. It missed ``nn.RMSNorm``, which PyTorch breaks into slightly
# different steps, so swap that module as well. In training it matches nothing, because the backward
# graph needs values from the middle of each norm. Use it for inference.
#
# With ``dynamic=True``, the compiler makes a tensor of a module's float, such as ``self.eps``, and
# ``fits_our_kernel`` then leaves that norm alone. To keep it a number, set
# ``torch._dynamo.config.specialize_float = True``.
#
# Override an ATen kernel
# -----------------------
# The last way gives one of PyTorch's own operators a new kernel, for every caller in the process.
# This block sends ``index_add`` to our ``scatter_add``. The built-in's gradient and other rules
# stay, because only the CPU kernel changes. Your kernel now gets every case that anyone passes, so
# keep the original, and hand it all that yours cannot do.

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from extension_cpp import ops


@contextlib.contextmanager
def our_index_add() -> Iterator[None]:
    original = torch.library.get_kernel("aten::index_add", "CPU")

    def kernel(
        keys: Any, x: Tensor, dim: int, index: Tensor, src: Tensor, alpha: Any = 1
    ) -> Tensor:
        is_ours = dim == 0 and alpha == 1 and index.dim() == 1 and x.dim() == src.dim() > 0
        if is_ours and x.shape[1:] == src.shape[1:] and x.dtype == src.dtype == torch.float32:
            # Do not call index_add here: that would be this function again.
            return x + ops.scatter_add(src, index, x.shape[0])
        return original.call_boxed(keys, x, dim, index, src, alpha=alpha)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("index_add", kernel, "CPU", with_keyset=True)
    try:
        yield
    finally:
        del library  # the override lasts as long as this object


def their_pooling(rows: Tensor, groups: Tensor) -> Tensor:
    return rows.new_zeros(2, rows.shape[1]).index_add(0, groups, rows)


rows, groups = torch.tensor([[1.0], [10.0], [100.0]]), torch.tensor([1, 0, 1])
with our_index_add():
    pooled = their_pooling(rows, groups)
print(f"{pooled.tolist()}, expected {their_pooling(rows, groups).tolist()}")

# %%
# An override reaches less than it seems to. The in-place ``index_add_`` is another operator. And
# the compiler breaks ``index_add`` into simpler steps, so compiled code never calls its kernel.


def in_place(rows: Tensor, groups: Tensor) -> Tensor:
    return rows.new_zeros(2, rows.shape[1]).index_add_(0, groups, rows)


cases = {
    "index_add": (their_pooling, rows),
    "in float64, which is handed on": (their_pooling, rows.double()),
    "index_add_": (in_place, rows),
    "compiled": (torch.compile(their_pooling, fullgraph=True), rows),
}
with our_index_add():
    counts = [calls_of("scatter_add", function, data, groups) for function, data in cases.values()]
counts.append(calls_of("scatter_add", their_pooling, rows, groups))
for name, count in zip([*cases, "after the block"], counts, strict=True):
    print(f"{name}: {count} of our calls")
assert counts == [1, 0, 0, 0, 0] and pooled.tolist() == [[10], [101]]

# %% hidden
with our_index_add():
    assert torch.zeros(2).index_add(0, groups, torch.ones(3), alpha=2).tolist() == [2, 4]
    leaf = rows.clone().requires_grad_()
    assert_close(
        torch.autograd.grad(their_pooling(leaf, groups)[1].sum(), leaf)[0][:, 0], groups * 1.0
    )

# %%
# Which rest on private names
# ---------------------------
# .. list-table::
#    :header-rows: 1
#
#    * - Way
#      - Works in
#      - Private names
#    * - Swapping modules
#      - Eager mode, compiled code and export
#      - None
#    * - A backend with ``replace_pattern``
#      - Compiled code, training included
#      - None, until you pass the graph on to ``torch._inductor.compile``
#    * - Inductor's matcher
#      - Compiled inference
#      - All of ``torch._inductor.pattern_matcher``, and the option that installs the pass
#    * - Overriding an ATen kernel
#      - Eager mode, in the whole process
#      - None, but an ATen operator's arguments and callers can change between releases
#
# If you use a private name, pin your torch release, and keep the count of calls as a test.
#
# What to read next
# -----------------
# :doc:`/course/ship/testing` tests an operator before it goes into anyone's model.
