"""Every check, in the order of a report.

A check is a function of the `Subject`. It returns what it established, or raises a `Verdict`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from opwright.auditing.checks import (
    backward,
    batching,
    compilers,
    contracts,
    dtypes,
    fakes,
    forward_mode,
    results,
    sizes,
)
from opwright.auditing.subject import Subject


class Check(NamedTuple):
    run: Callable[[Subject], str]
    hint: str
    needs: str | None = None
    """A check that must pass for this one to mean anything."""


_DTYPE_HINT = (
    "Dispatch on the dtype, and accumulate half precision in float32. "
    "Raise an error for a dtype that the kernel does not handle."
)

CHECKS: dict[str, Check] = {
    "reference": Check(
        results.reference,
        "Fix the kernel, or the reference. If the kernel approximates on purpose, pass rtol= "
        "and atol=.",
    ),
    "layouts": Check(
        results.layouts,
        "Index with the strides and start from data_ptr(), or call .contiguous() on each input. "
        "Write a non-contiguous output through a temporary and copy_().",
    ),
    "sizes": Check(
        sizes.sizes,
        "Handle the elements after the last full vector or block (round the grid up, and mask), "
        "and give each thread its own range and scratch memory.",
    ),
    "empty": Check(sizes.empty, "Return early, with an output of the right shape."),
    "dtype_float64": Check(partial(dtypes.one_dtype, dtype=torch.float64), _DTYPE_HINT),
    "dtype_float32": Check(partial(dtypes.one_dtype, dtype=torch.float32), _DTYPE_HINT),
    "dtype_float16": Check(partial(dtypes.one_dtype, dtype=torch.float16), _DTYPE_HINT),
    "dtype_bfloat16": Check(partial(dtypes.one_dtype, dtype=torch.bfloat16), _DTYPE_HINT),
    "dtype_mixed": Check(dtypes.mixed, "Check the dtype of every tensor, not only the first."),
    "inference_mode": Check(
        results.inference_mode,
        "Register the kernel for the device, not only for Autograd, and compute the same result "
        "whether or not a gradient is needed.",
    ),
    "mutation": Check(
        contracts.mutation,
        "Name each argument that the kernel writes in mutates_args (Tensor(a!) in a schema), or "
        "work on a copy. Mind that .contiguous() and .numpy() may share the input's memory.",
    ),
    "version_counter": Check(
        contracts.version_counter,
        "Call torch.autograd.graph.increment_version on each written tensor from an "
        "ADInplaceOrView or Autograd kernel. custom_op does so for its mutates_args.",
    ),
    "aliasing": Check(
        contracts.aliasing,
        "Return new memory from every call: clone() a result that may be an input, a NumPy view "
        "of one, or a cached buffer.",
    ),
    "randomness": Check(
        contracts.randomness,
        "If it is random, define it with tags=(torch.Tag.nondeterministic_seeded,). If not, look "
        "for uninitialised memory, a race, or state kept between calls.",
    ),
    "fake": Check(
        fakes.fake,
        "Allocate in the fake kernel (register_fake) exactly as in the real one. empty_like keeps "
        "a transposed input's strides, and new_empty is contiguous. For a size that depends on "
        "the data use torch.library.get_ctx().new_dynamic_size().",
    ),
    "dynamic_shapes": Check(
        fakes.dynamic_shapes,
        "Keep sizes symbolic: x.shape[0] rather than len(x) or int(...), SymInt rather than int "
        "in the schema, and sym_sizes() rather than sizes() in a C++ Meta kernel.",
    ),
    "backward": Check(
        backward.backward,
        "Register a backward (register_autograd) that uses the gradient of every output and "
        "returns one for every floating-point input. If it is a surrogate on purpose, pass a "
        "reference that has the same gradient.",
    ),
    "backward_layouts": Check(
        backward.backward_layouts,
        "The incoming gradient and the saved tensors can have any strides (sum() sends an "
        "expanded gradient): call .contiguous() on them before a raw kernel reads them.",
        needs="backward",
    ),
    "backward_writes": Check(
        backward.backward_writes,
        "Do not write to the incoming gradient or to a saved tensor: other nodes of the graph "
        "read the same memory.",
    ),
    "saved_tensors": Check(
        backward.saved_tensors,
        "Keep tensors with ctx.save_for_backward, not as attributes of ctx, so that autograd "
        "notices an edit.",
    ),
    "double_backward": Check(
        backward.double_backward,
        "Save the inputs and compute the slope in backward, from differentiable operators: not "
        "in setup_context, and not under once_differentiable. A backward that is an operator of "
        "its own raises, rather than gives zero, until it has a backward too.",
        needs="backward",
    ),
    "mutation_grad": Check(
        backward.mutation_grad,
        "Autograd does not record the write. Raise an error when an argument requires grad, as "
        "out= operators do, or wrap the operator in an autograd.Function that calls "
        "ctx.mark_dirty, or return a new tensor instead.",
    ),
    "forward_ad": Check(
        forward_mode.forward_ad,
        "register_autograd covers reverse mode only. Register an Autograd kernel that has a jvp, "
        "as the Opwright templates do, or have callers go through an autograd.Function with a "
        'jvp. If nobody needs forward mode, accept this with ignore=["forward_ad"] '
        "(--ignore forward_ad on the command line).",
    ),
    "func_grad": Check(
        backward.func_grad,
        "torch.func refuses register_autograd. Register an Autograd kernel as the Opwright "
        "templates do, or have callers go through an autograd.Function with setup_context.",
        needs="backward",
    ),
    "vmap": Check(
        batching.vmap,
        "In the rule (register_vmap), move each batched argument with movedim(in_dim, 0), handle "
        "an in_dim of None, shift dim arguments, and return where the batch is in each output.",
    ),
    "autocast": Check(
        compilers.autocast,
        "Give it an autocast rule (torch.library.register_autocast), or run the kernel's body "
        "under torch.autocast(device_type, enabled=False).",
    ),
    "side_effects": Check(
        compilers.side_effects,
        "Make the effect visible: write to a tensor named in mutates_args, or return a value "
        "that the program goes on to use.",
    ),
    "opcheck": Check(
        compilers.opcheck, "Run torch.library.opcheck on this input for the whole traceback."
    ),
    "compile": Check(
        partial(compilers.compiled, backend="aot_eager"),
        "The schema and the fake kernel must describe the real kernel, and the backward must "
        "call only operators, not raw kernels.",
    ),
    "export": Check(
        compilers.export, "The schema and the fake kernel must describe the real kernel."
    ),
    "inductor": Check(
        partial(compilers.compiled, backend="inductor"),
        "Inductor trusts the fake kernel's shapes, strides and dtypes, and the schema's word on "
        "writes and aliases.",
    ),
}
