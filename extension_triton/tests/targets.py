"""Compile an operator's kernels for real GPUs, with no GPU and no driver.

Triton cannot compile in a process that interprets, so this happens in a second one. There the
operator is traced on meta tensors, forward and backward, as `torch.compile` would trace it, and
each launch in the graphs is compiled with the arguments that the launcher gave it.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


class Build(NamedTuple):
    name: str  # the kernel's, with its module
    kernel: str
    constants: dict  # the constexpr arguments
    written: list  # the arguments that PyTorch's analysis finds the kernel to write
    not_const: list  # the tensor arguments that are not marked tl.const
    assembly: str
    binary: bytes


class Compiler(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.facts = []
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            self.submit(int).result()  # the process starts here, and inherits the environment

    def build(self, op, specs, constants, target, every_config=False):
        """Return a Build for each launch of `op` on tensors of these (shape, dtype) pairs."""
        builds = self.submit(_build, op.name(), specs, constants, target, every_config).result()
        self.facts += {("compiled", (build.name, target)) for build in builds}
        return builds

    def call_on_cpu(self, op, specs, constants):
        self.submit(_call_on_cpu, op.name(), specs, constants).result()


def _prepare(name, specs, device):
    import torch

    import extension_triton

    assert extension_triton.kernel_mode() == "native"
    op = getattr(torch.ops.extension_triton, name.partition("::")[2])
    return op, [torch.empty(s, dtype=d, device=device, requires_grad=True) for s, d in specs]


def _call_on_cpu(name, specs, constants):
    op, inputs = _prepare(name, specs, "cpu")
    op(*inputs, *constants)


def _launches(op, inputs, constants):
    import torch
    from functorch.compile import aot_function, make_boxed_func

    nodes = []

    def collect(graph, example_inputs):
        nodes.extend(node for node in graph.graph.nodes if "kernel_idx" in node.kwargs)
        return make_boxed_func(graph)

    result = aot_function(lambda *tensors: op(*tensors, *constants), collect)(*inputs)
    result.backward(torch.empty_like(result))
    return nodes


def _build(name, specs, constants, target, every_config):
    import torch
    import triton
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
    from triton.backends.compiler import GPUTarget

    # All that Triton asks of a driver until it launches. It keeps one cache for each "device".
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    def real(node):
        fake = node.meta["val"]
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")

    builds = []
    for node in _launches(*_prepare(name, specs, "meta"), constants):
        kernel, options = kernel_side_table.get_kernel(node.kwargs["kernel_idx"]), [{}]
        if isinstance(kernel, triton.runtime.Autotuner):
            kernel, options = kernel.fn, [config.all_kwargs() for config in kernel.configs]
        arguments = {
            **torch.fx.node.map_arg(node.kwargs["kwargs"], real),
            **kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"]),
        }
        pointers = [p for p in kernel.params if torch.is_tensor(arguments.get(p.name))]
        for option in options if every_config else options[:1]:
            given = arguments | option
            code = kernel.run(**given, grid=(1,), warmup=True).asm
            text, binary = ("ptx", "cubin") if "ptx" in code else ("amdgcn", "hsaco")
            build = Build(
                f"{kernel.fn.__module__}.{kernel.__name__}",
                kernel.__name__,
                {p.name: given[p.name] for p in kernel.params if p.is_constexpr},
                sorted(node.kwargs["tensors_to_clone"]),
                sorted(p.name for p in pointers if not p.is_const),
                code[text],
                code[binary],
            )
            builds.append(build)
    return builds
