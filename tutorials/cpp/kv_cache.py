"""
Writing to a KV cache
=====================

Write in place to a paged, quantised cache. Keep the write alive through ``torch.compile`` with no
copy of the cache, and learn what a CUDA graph asks of it.

:You will build: A compiled decoding step that stores its keys in an int8 cache, with the operator
   ``kv_cache_write`` of the ``extension_cpp`` :term:`template`.
:You need: torch, matplotlib, opwright, extension_cpp, a C++ compiler
:Read first: :doc:`/course/cpp/indices_and_ragged_rows`. :doc:`/course/python/mutation` has the
   general rules for writing to an argument.

A language model keeps the keys and values of earlier tokens in a :term:`KV cache`. The cache can
fill most of a GPU, so the :term:`operator` that adds a token must write into it and never copy it.
"""

# %% hidden
import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # saves a search for vector instructions

try:
    import matplotlib.pyplot as plt

    import extension_cpp  # noqa: F401
    import opwright
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . ./extension_cpp matplotlib` in "
        "Opwright's source folder."
    ) from error

import torch
from torch.testing import assert_close

torch.manual_seed(0)

# %% setup: Imports

import torch
from extension_cpp.ops import kv_cache_write
from torch import Tensor

import opwright
from extension_cpp import kernel_device
from opwright.emulator import emulate

# %%
# Pages and slots
# ---------------
# The cache has the shape ``(pages, page_size, ...)``, so that a sequence can grow by one page at a
# time. A *slot* numbers one row across all the pages. The operator writes ``values[i]`` to the slot
# ``slots[i]``, and skips a slot of -1.

small = torch.zeros(3, 4, 1)
kv_cache_write(small, torch.tensor([[1.0], [2.0], [3.0], [4.0]]), torch.tensor([6, 7, -1, 0]))
print(small.squeeze(-1).tolist())
assert small.flatten().tolist() == [4, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0]

# %% hidden
fig, ax = plt.subplots(figsize=(7, 2.4), layout="constrained")
fig.set_label("Three pages of four slots. Three values are written, and the one for -1 is skipped")
ax.imshow(small.squeeze(-1) != 0, cmap="Oranges", vmax=3, aspect="auto")
for slot, value in enumerate(small.flatten().tolist()):
    text = f"slot {slot}" + f": {value}" * (value != 0)
    ax.text(slot % 4, slot // 4, text, ha="center", va="center", fontsize=12)
ax.set_yticks(range(3), [f"page {page}" for page in range(3)], fontsize=12)
ax.set(xticks=[], title="values 1, 2, 3, 4 written to slots 6, 7, -1, 0")
plt.show()

# %%
# Declare the write
# -----------------
# The compiler believes the :term:`schema`. An operator that returns nothing and declares no write
# does nothing, as far as it knows, so it drops the call. The next block makes that mistake. Eager
# mode writes, and compiled code does not.

if not hasattr(torch.ops.course, "undeclared"):
    # WRONG: the schema does not say that cache is written to.
    torch.library.define("course::undeclared", "(Tensor cache, Tensor values, Tensor slots) -> ()")
    torch.library.impl("course::undeclared", "cpu", kv_cache_write)
    torch.library.register_fake("course::undeclared", lambda cache, values, slots: None)


def careless_step(cache: Tensor) -> None:
    torch.ops.course.undeclared(cache, torch.ones(1, 1), torch.tensor([0]))


kept = {}
for name, run in [("eager", careless_step), ("compiled", torch.compile(careless_step))]:
    kept[name] = torch.zeros(1, 2, 1)
    run(kept[name])
    print(f"{name}: {kept[name].flatten().tolist()}")
assert kept["eager"].any() and not kept["compiled"].any()

# %%
# ``Tensor(a!)`` declares the write. Return nothing, and not the cache. An operator may return one
# of its inputs only in the special cases that :doc:`/course/python/mutation` describes.
#
# .. native:: extension_cpp/csrc/cpu/kv_cache_write.cpp register
#
# In Python, the :term:`fake kernel` returns ``None`` too. ``register_out_rules``, from the
# project's :source:`_derivatives.py <extension_cpp/src/extension_cpp/_derivatives.py>`, does three
# more things. It refuses tensors that need a gradient. It raises the cache's :term:`version
# counter`, so that a :term:`backward` which saved the old contents fails and does not go wrong
# silently. And it corrects the compiler, which can otherwise send a write to the wrong part of a
# larger tensor. ``_op`` is ``torch.ops.extension_cpp.kv_cache_write.default``, and the second line
# only improves the error for a device that has no kernel.
#
# .. native:: extension_cpp/src/extension_cpp/ops/kv_cache_write.py rules
#
# Follow the strides
# ------------------
# For an input, the cure for :term:`strides <stride>` was ``contiguous``. For a tensor that you
# write to, it is a mistake. A cache is often a :term:`view`, such as the keys' half of a tensor
# that holds keys and values. ``contiguous`` copies a view, and the write goes to the copy.

both = torch.zeros(3, 2, 4, 1)  # pages, keys or values, page_size, width
# WRONG: this writes to a temporary copy.
kv_cache_write(both[:, 0].contiguous(), torch.ones(1, 1), torch.tensor([5]))
print("elements written:", both.count_nonzero().item())
assert not both.any()

# %%
# So the kernel computes each address from the cache's own strides. This struct holds them, and is
# passed to the CUDA kernel by value. ``C10_HOST_DEVICE`` compiles a function for both processors.
#
# .. native:: extension_cpp/csrc/kv_cache_write.h layout
#
# .. native:: extension_cpp/csrc/cuda/kv_cache_write.cu kernel

pair = torch.zeros(3, 2, 4, 1)
with emulate(opwright.template_path("cpp") / "csrc") as calls:
    kv_cache_write(pair[:, 0], torch.ones(1, 1), torch.tensor([5]))
print(f"the CUDA kernel, emulated, wrote to {pair.nonzero().tolist()}, expected [[1, 0, 1, 0]]")
assert pair.nonzero().tolist() == [[1, 0, 1, 0]] and calls["kv_cache_write"] == 1

# %%
# If two rows have one slot, the later row stays. A GPU runs the blocks in any order, so two blocks
# that both wrote would :term:`race`. The kernel therefore asks ``last_like`` for the last row with
# the same slot, and only that row writes. :source:`The whole file
# <extension_cpp/csrc/cuda/kv_cache_write.cu>` shows how it is found.
#
# Quantise on the way in
# ----------------------
# A *quantised* cache stores ``value / scale`` in 8 bits. The scale is chosen beforehand, so sooner
# or later a value is too large for it. A plain cast then gives nonsense: here a large positive key
# becomes a negative one.

print((torch.tensor([1.0, 20.0]) / 0.1).round().int().to(torch.int8).tolist())  # WRONG: 200 wraps

# %%
# The kernel *saturates* instead, which means that it stores the nearest value that fits.
#
# .. native:: extension_cpp/csrc/kv_cache_write.h quantise

tiny = torch.zeros(1, 1, 2, dtype=torch.int8)
kv_cache_write(tiny, torch.tensor([[1.0, 20.0]]), torch.tensor([0]), torch.tensor(0.1))
print(f"{tiny.flatten().tolist()}, expected [10, 127]")
assert tiny.flatten().tolist() == [10, 127]

# %%
# Through torch.compile
# ---------------------
# The compiler first rewrites a write as "copy the tensor, and write to the copy", which is called
# :term:`functionalization`. :term:`Inductor` then removes the copy if nothing needs the old
# contents. The results are the same either way, so check the memory. This function does, with the
# profiler.


def allocated(step: torch.nn.Module, *args: Tensor) -> int:
    """Return the size of the largest allocation in a call, in bytes."""
    step(*args)  # the first call compiles
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        step(*args)
    return max(event.cpu_memory_usage for event in profile.events())


class Store(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("cache", torch.zeros(1024, 16, 64, dtype=torch.int8))
        self.register_buffer("scale", torch.tensor(0.05))

    def forward(self, keys: Tensor, slots: Tensor) -> None:
        kv_cache_write(self.cache, keys, slots, self.scale)


torch.manual_seed(0)
keys, places, largest = torch.randn(4, 64), torch.tensor([3, 40, -1, 7]), {}
print(f"the cache has {Store().cache.nbytes:,} bytes")
for backend in ("aot_eager", "inductor"):
    largest[backend] = allocated(torch.compile(Store(), backend=backend), keys, places)
    print(f"{backend}: the largest allocation in a step has {largest[backend]:,} bytes")
assert largest["aot_eager"] >= 2**20 > 100 * largest["inductor"]

# %%
# The backend ``aot_eager`` copies the whole cache in every step, so use it only for tests.
#
# If keys and values share a tensor, pass that tensor to the compiled function, and make the two
# views inside it.


def store_both(layer_cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    kv_cache_write(layer_cache[:, 0], keys, slots)
    kv_cache_write(layer_cache[:, 1], values, slots)


kv = torch.zeros(2, 3, 2, 4, 1)  # layers, pages, keys or values, page_size, width
row, slot_5 = torch.ones(1, 1), torch.tensor([5])
for n in range(2):
    torch.compile(store_both)(kv[n], row * (10 * n + 1), row * (10 * n + 2), slot_5)
print(f"slot 5 of each layer: {kv[:, 1, :, 1, 0].tolist()}, expected [[1, 2], [11, 12]]")
assert kv[:, 1, :, 1, 0].tolist() == [[1, 2], [11, 12]] and kv.count_nonzero() == 4

# %%
# The next block makes the views outside, which is a mistake. The compiled code would remember where
# the first layer is, and send every later layer's write there too. So ``register_out_rules`` raises
# an error.


def store_views(k_cache: Tensor, v_cache: Tensor) -> None:
    kv_cache_write(k_cache, row, slot_5)
    kv_cache_write(v_cache, row, slot_5)


try:
    torch.compile(store_views)(kv[0, :, 0], kv[0, :, 1])  # WRONG: two interleaved views
except RuntimeError as error:
    assert "make the views inside" in str(error)
    print(str(error).splitlines()[1])
else:
    raise AssertionError("two interleaved views were accepted")

# %%
# What a CUDA graph asks
# ----------------------
# A decoding step is so short that launching its kernels takes longer than running them. Servers
# therefore record the step once as a :term:`CUDA graph`, and replay it. A replay runs no Python and
# no :term:`launcher`, only the same kernels with the same arguments. That shapes the operator:
#
# .. list-table::
#    :header-rows: 1
#
#    * - A replay
#      - So
#    * - Uses the recorded addresses
#      - The cache is written in place, and new inputs are copied into the same tensors.
#    * - Uses the recorded numbers
#      - The slots and the scale are tensors. A ``float`` or an ``int`` would keep its first value.
#    * - Uses the recorded shapes
#      - A smaller batch is padded, and a slot of -1 marks the rows to skip.
#    * - Cannot wait for the GPU
#      - The launcher never reads a tensor's values. The kernel checks the slots.
#    * - Has only the work of one :term:`stream`
#      - The launch uses PyTorch's current stream.
#
# ``torch.compile(mode="reduce-overhead")`` records graphs for you. It leaves out a function that
# writes to an input, unless that input is known to stay at one address. A module's buffer is, so
# keep the cache in one.
#
# Some operators cannot obey these rules. The next one reads a length from a tensor, which waits for
# the GPU. Give such an operator ``Tag.cudagraph_unsafe``. The compiler then calls it in the usual
# way, and records only the work before and after it.


@torch.library.custom_op("course::mean_so_far", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def mean_so_far(keys: Tensor, length: Tensor) -> Tensor:
    if length.dtype != torch.int64 or not 0 < (count := int(length)) <= keys.shape[0]:
        raise ValueError("mean_so_far: expected an int64 length, from 1 to the number of keys")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("mean_so_far has no forward-mode derivative")
    return keys[:count].mean(0)


mean_so_far.register_fake(lambda keys, length: keys.new_empty(keys.shape[1:]))

where = kernel_device()
summary = torch.compile(lambda keys, length: 2 * mean_so_far(keys, length), mode="reduce-overhead")
column = torch.tensor([[1.0], [3.0], [5.0], [7.0]], device=where)
means = [summary(column, torch.tensor(length, device=where)).item() for length in (1, 2, 3, 4)]
print(f"{means}, expected [2.0, 4.0, 6.0, 8.0]")
print("ran on a GPU" if where == "cuda" else "ran on the CPU, where no graph is recorded")
assert means == [2, 4, 6, 8]

# %% finished
# The finished step
# -----------------
# This step obeys every rule in the table. On a GPU it is recorded and replayed. Without one it is
# only compiled, and the last line says so.

import torch
from torch import Tensor

from extension_cpp import kernel_device, ops


class KeyCache(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = torch.nn.Linear(16, 8, bias=False)
        self.register_buffer("cache", torch.zeros(4, 4, 8, dtype=torch.int8))
        self.register_buffer("scale", torch.tensor(0.05))

    def forward(self, tokens: Tensor, slots: Tensor) -> None:
        ops.kv_cache_write(self.cache, self.project(tokens), slots, self.scale)


device = kernel_device()
torch.manual_seed(0)
layer = KeyCache().to(device).requires_grad_(False)
step = torch.compile(layer, fullgraph=True)
tokens = torch.zeros(2, 16, device=device)
slots = torch.full((2,), -1, device=device)

step(tokens, slots)  # compiles, and writes nothing, since every slot is -1
if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(tokens, slots)

wanted = torch.zeros(16, 8, device=device)
for batch in ([0, 4], [1, 5], [2, -1]):  # two sequences, of which one ends early
    tokens.copy_(torch.randn(2, 16))
    slots.copy_(torch.tensor(batch))
    if device == "cuda":
        graph.replay()
    else:
        step(tokens, slots)
    wanted[slots[slots >= 0]] = layer.project(tokens)[slots >= 0]

worst = (layer.cache.flatten(0, 1) * layer.scale - wanted).abs().max()
print(f"largest error {worst:.4f}, where rounding allows {layer.scale / 2:.4f}")
print("ran on a GPU, from a CUDA graph" if device == "cuda" else "ran on the CPU, with no graph")

# %% hidden
assert_close(layer.cache.flatten(0, 1) * layer.scale, wanted, rtol=0, atol=0.02501)
assert layer.cache.flatten(0, 1).any(1).nonzero().flatten().tolist() == [0, 1, 2, 4, 5]

# %%
# Start yours from this one
# -------------------------
# In a project from ``opwright new``, ``opwright add my_write --like kv_cache_write`` copies this
# operator's C++, CUDA, Python and tests under your name. The :term:`audit` checks that you write
# only where the schema says, and that the write survives compiling.
#
# Limits
# ------
# - There is one scale for the whole cache. For one in each head, index it in the kernel.
#
# What to read next
# -----------------
# - :doc:`/course/cpp/fast_cpu_kernel` and :doc:`/course/cpp/cuda_kernel` make a kernel fast.
# - :doc:`/course/ship/train_a_transformer` generates text through such a cache.
