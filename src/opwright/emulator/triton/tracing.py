"""Lets PyTorch compile and export a `triton_op` with no GPU. There is no public way to do this."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch._higher_order_ops.triton_kernel_wrap as kernel_wrap
import torch._library.triton as triton_ops
import torch.export._trace as export_trace
from torch._inductor.virtualized import NullHandler, V
from triton.runtime import JITFunction

from opwright.emulator.triton.patches import wrap
from opwright.emulator.triton.writes import written


def install(stack: ExitStack) -> None:
    wrap(stack, kernel_wrap, "get_mutated_tensors", _mutated)
    wrap(stack, export_trace, "custom_triton_ops_decomposition_disabled", _stays_whole)
    if hasattr(triton_ops, "_has_interpreted_triton_autotuner"):  # wrap_triton would not trace it
        wrap(stack, triton_ops, "_has_interpreted_triton_autotuner", lambda *args: False)


def _mutated(
    analyse: Callable[..., Any], index: int, constants: int, kwargs: dict[str, Any], *rest: Any
) -> Any:
    tensors = {name: t for name, t in kwargs.items() if isinstance(t, torch.Tensor)}
    if not all(t.is_cpu or t.is_meta for t in tensors.values()):
        return analyse(index, constants, kwargs, *rest)
    kernel: Any = kernel_wrap.kernel_side_table.get_kernel(index)
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return sorted(written(kernel) & tensors.keys())


def _stays_whole(export_keeps_it: Callable[[], bool]) -> bool:
    """Inductor cannot build an interpreted kernel, so it calls the operator as it would any."""
    return not isinstance(V.fake_mode, NullHandler) or export_keeps_it()
