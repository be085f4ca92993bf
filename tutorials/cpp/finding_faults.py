"""
Races, overruns and overflows
=============================

Find the three faults that a GPU hides best, on a machine that has no GPU: a read past the end, two
threads on one address, and an index that wraps at 32 bits.

:You will build: ``histogram``, a CUDA operator that counts bytes. Its first draft passes a test and
   has all three faults.
:You need: torch, triton, numpy, opwright, extension_cpp, a C++ compiler
:Read first: :doc:`/course/cpp/first_cuda_operator`

On a GPU, each of these faults usually gives the right answer in a small test, and a wrong one in
production. Opwright's :term:`emulator` runs the :term:`kernel` on the CPU and watches every load
and store, so it stops at the fault itself and names the line.
"""

# %% hidden
try:
    import triton

    import extension_cpp
    import opwright
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . ./extension_cpp triton numpy` in "
        "Opwright's source folder."
    ) from error

# %%
# The operator
# ------------
# ``histogram`` takes a tensor of bytes, and returns how often each of the 256 values occurs. Each
# thread takes one byte. Only the kernel changes on this page, so ``build`` puts any version of it
# beside the same :term:`launcher`. The emulator's ``load_inline`` takes the same arguments as
# PyTorch's, but what it builds runs on CPU tensors.

from collections.abc import Callable

import torch
from torch import Tensor

from opwright.emulator import KernelFault, far_end, load_inline

LAUNCHER = """
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

static Tensor histogram(Tensor bytes) {
  const torch::stable::accelerator::DeviceGuard guard(bytes.get_device_index());
  bytes = torch::stable::contiguous(bytes);
  Tensor counts = torch::stable::new_zeros(bytes, {256}, torch::headeronly::ScalarType::Long);
  const int64_t n = bytes.numel();
  if (n == 0) return counts;
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(bytes.get_device_index(), &stream));
  auto* sums = static_cast<unsigned long long*>(counts.mutable_data_ptr());  // atomicAdd's type
  count<<<(n + 127) / 128, 128, 0, static_cast<cudaStream_t>(stream)>>>(
      bytes.const_data_ptr<uint8_t>(), sums, n);
  STD_CUDA_KERNEL_LAUNCH_CHECK();
  return counts;
}

STABLE_TORCH_LIBRARY(NAMESPACE, m) { m.def("histogram(Tensor bytes) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(NAMESPACE, CUDA, m) { m.impl("histogram", TORCH_BOX(&histogram)); }
"""


def build(namespace: str, kernel: str) -> Callable[[Tensor], Tensor]:
    """Each version needs a namespace of its own, since a process cannot define one twice."""
    source = kernel + LAUNCHER.replace("NAMESPACE", namespace)
    options = {"is_python_module": False, "no_implicit_headers": True}
    load_inline(namespace, [], source, extra_cuda_cflags=["-DUSE_CUDA"], **options)
    return getattr(torch.ops, namespace).histogram.default


def reference(values: Tensor) -> Tensor:
    return torch.bincount(values.flatten(), minlength=256)


# %%
# A draft that passes its test
# ----------------------------
# This kernel has three faults in two lines. But the test gives it each value once, and so
# exactly two blocks of 128 threads, and it gets the right answer.

first = build(
    "first",
    """
#include <cstdint>

__global__ void count(const uint8_t* bytes, unsigned long long* counts, int64_t n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  counts[bytes[i]] += 1;  // WRONG: see the next three sections
}
""",
)
each_once = torch.arange(256, dtype=torch.uint8)
print("equal to the reference:", torch.equal(first(each_once), reference(each_once)))
assert torch.equal(first(each_once), reference(each_once))

# %%
# An overrun
# ----------
# The emulator checks only the accesses that happen, so the input decides what it can find. **Use a
# size that is no multiple of the block's.** With 100 bytes, 28 threads have no byte of their own.

try:
    first(torch.arange(100, dtype=torch.uint8))
except KernelFault as fault:
    assert fault.kind == "out_of_bounds"
    print(f"KernelFault: {fault}")
    overrun = fault
else:
    raise AssertionError("the emulator missed the overrun")

# %% hidden
overrun.picture()

# %%
# The report names the thread, the tensor and the line, and the fault's method ``picture()`` draws
# it. A GPU would say nothing, because PyTorch hands out tensors from large pools of memory. The
# spare threads would read the tensor next door, and count whatever it holds. The fix is the line
# ``if (i >= n) return;``.
#
# A race
# ------
# **Use an input in which values repeat**, so that two threads go to one address. ``+=`` is a load,
# an addition and a store, and another thread can come between them. That is a :term:`race`.

second = build(
    "second",
    """
#include <cstdint>

__global__ void count(const uint8_t* bytes, unsigned long long* counts, int64_t n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  counts[bytes[i]] += 1;  // WRONG: two threads can have the same byte
}
""",
)
try:
    second(torch.tensor([7, 3, 7], dtype=torch.uint8))
except KernelFault as fault:
    assert fault.kind == "race"
    print(f"KernelFault: {fault}")
    race = fault
else:
    raise AssertionError("the emulator missed the race")

# %% hidden
race.picture()

# %%
# If both threads load 0 before either has stored, both store 1, and one count is lost. The emulator
# does not wait for that order to occur. It asks whether anything forces an order on the two
# accesses, and so it reports a race on every run. The fix is ``atomicAdd``, an
# :term:`atomic operation`, which does all three steps as one. A missing ``__syncthreads()`` is
# found in the same way, as :doc:`/course/cpp/cuda_kernel` shows.
#
# A 32-bit overflow
# -----------------
# An ``int`` holds values below 2\ :sup:`31`, and a tensor can have more elements than that. To fill
# such a tensor and emulate every thread would take far too long. But ``torch.empty`` takes no
# memory until it is touched. **Fill only the end of a huge tensor, and run only the last block**,
# which is what ``far_end`` does.

third = build(
    "third",
    """
#include <cstdint>

__global__ void count(const uint8_t* bytes, unsigned long long* counts, int64_t n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;  // WRONG: i wraps to a negative number
  if (i >= n) return;
  atomicAdd(&counts[bytes[i]], 1ull);
}
""",
)
huge = torch.empty(2**31 + 5, dtype=torch.uint8)
huge[-5:] = 9
try:
    with far_end():
        third(huge)
except KernelFault as fault:
    assert fault.kind == "out_of_bounds" and "32" in str(fault)
    print(f"KernelFault: {fault}")
else:
    raise AssertionError("the emulator missed the overflow")

# %% test
# Declaring ``i`` as ``int64_t`` is not enough. The product ``blockIdx.x * blockDim.x`` is computed
# in 32 unsigned bits first, and wraps at 2\ :sup:`32`. Such an index lands back inside the tensor,
# where no check of bounds can see it. So widen one factor, test beyond 2\ :sup:`32`, and compare
# the values too.
#
# Keep them as tests
# ------------------
# This is the right kernel, with one test for each fault.

fixed = build(
    "fixed",
    """
#include <cstdint>

__global__ void count(const uint8_t* bytes, unsigned long long* counts, int64_t n) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= n) return;
  atomicAdd(&counts[bytes[i]], 1ull);
}
""",
)

for name, values in [("odd size", torch.arange(100)), ("repeats", torch.tensor([7, 3, 7]))]:
    assert torch.equal(fixed(values.byte()), reference(values))
    print(f"{name}: equal to the reference")

vast = torch.empty(2**32 + 5, dtype=torch.uint8)
vast[:5], vast[-5:] = 1, 9  # an index that wraps would count ones
with far_end():
    counts = fixed(vast)
assert counts[9] == 5 and counts.sum() == 5
print(f"far end: the last block counted {counts[9]} nines, expected 5")

# %%
# Races in Triton
# ---------------
# A :term:`Triton` kernel can have all three faults too, and the emulator finds them in the same
# way. Two programs race as two threads do, and ``tl.atomic_add`` is the fix for a shared counter.
#
# Triton hides one more kind of race. A program reads like one thread, but its elements are divided
# among several :term:`warps <warp>`, and those do not run in step. This kernel reverses each row in
# place, and is wrong: one warp may store over elements that another has yet to load. Triton reads a
# kernel's source code, so run these blocks from a file or in a notebook.

import triton
import triton.language as tl

from opwright.emulator import emulate

# %%


@triton.jit
def hasty_reverse(x, WIDTH: tl.constexpr):
    row, i = x + tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, WIDTH)
    values = tl.load(row + i)
    tl.store(row + WIDTH - 1 - i, values)  # WRONG: other warps may still be loading


try:
    with emulate():
        hasty_reverse[(2,)](torch.arange(512.0), 256)
except KernelFault as fault:
    assert fault.kind == "race" and "two parts of program" in str(fault)
    script = hasty_reverse.fn.__code__.co_filename  # the fault gives the whole path
    print(f"KernelFault: {fault}".replace(script, "finding_faults.py"))
else:
    raise AssertionError("the emulator missed the race inside a program")

# %%
# The fix is ``tl.debug_barrier()``, which makes all warps of a program wait for each other. In
# spite of its name, it is Triton's ``__syncthreads()``, and it belongs in finished code.


@triton.jit
def reverse(x, WIDTH: tl.constexpr):
    row, i = x + tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, WIDTH)
    values = tl.load(row + i)
    tl.debug_barrier()
    tl.store(row + WIDTH - 1 - i, values)


rows = torch.arange(512.0).view(2, 256)
flipped = rows.flip(1)
with emulate():
    reverse[(2,)](rows, 256)
print("equal to the reference:", torch.equal(rows, flipped))
assert torch.equal(rows, flipped)

# %%
# .. list-table::
#    :header-rows: 1
#
#    * - One program
#      - Needs a barrier
#    * - Stores over elements that it loaded at other positions of a block, as when it shifts or
#        reorders them in place
#      - Yes, between the load and the store
#    * - Loads what it has stored at other positions, as when it uses a tensor as scratch space
#      - Yes, between the store and the load
#    * - Loads elements, changes them, and stores them through the same pointers
#      - No, because each thread keeps its own elements
#    * - Stores a sum, or another reduction, over the elements that went into it
#      - No, because the reduction has waited for all of those loads
#
# A barrier does nothing between two programs. If one program reads what another writes, write to a
# second tensor, or make two launches.

# %% finished
# Let the audit choose the inputs
# -------------------------------
# You need not think of these inputs yourself. Given ``emulate``, the :term:`audit` tries odd sizes,
# repeated indices and huge tensors from one plain sample. This block runs those checks on the CUDA
# kernel of the C++ :term:`template's <template>` ``scatter_add``. For your own package, import that
# and give its ``csrc`` folder. In a project from ``opwright new``, the ``audit`` test of
# :doc:`/course/cpp/first_cuda_operator` does this already.

import torch

import extension_cpp  # noqa: F401 (the import registers the operator)
import opwright

checks = ["sizes", "edge_cases", "large_offsets", "kernel_fault"]
report = opwright.audit(
    torch.ops.extension_cpp.scatter_add.default,
    [(torch.randn(5, 3), torch.tensor([2, 0, 3, 0, 1]), 4)],
    lambda src, index, size: src.new_zeros(size, src.shape[1]).index_add(0, index, src),
    emulate=opwright.template_path("cpp") / "csrc",
    only=checks,
)
for check in checks:
    print(f"{check} {report[check].outcome}: {report[check].message}")

# %% hidden
assert report.ok and {report[check].outcome for check in checks} == {"passed"}

# %%
# Your own program
# ----------------
# .. list-table::
#    :header-rows: 1
#
#    * - You have
#      - Type
#    * - A script that uses PyTorch's ``load_inline`` or ``load``, or Triton
#      - ``opwright emulate script.py``
#    * - A package with a ``setup.py``, and tests written for a GPU
#      - ``opwright emulate --package . -m pytest``
#    * - A project from one of our templates
#      - ``opwright emulate --csrc csrc --import my_ops -m pytest``
#
# Limits
# ------
# - The emulator does not run CUTLASS, cuBLAS or textures. :doc:`/docs/emulator`
#   lists what it runs, and the other faults that it finds.
# - It checks addresses, and not your arithmetic. Compare the results with a reference too.
#
# Exercise
# --------
# .. exercise:: histogram
#
# What to read next
# -----------------
# :doc:`/course/cpp/indices_and_ragged_rows` shows what an atomic operation costs you when the
# values are floating-point numbers.
