"""Lets PyTorch compile and export a `triton_op` with no GPU. There is no public way to do this."""

from collections.abc import Callable
from typing import Any

import torch
from triton.runtime import JITFunction

from opwright import internals
from opwright.emulator.state import STATE
from opwright.emulator.triton.writes import written


def _mutated(
    analyse: Callable[..., Any], index: int, constants: int, kwargs: dict[str, Any], *rest: Any
) -> Any:
    tensors = {name: t for name, t in kwargs.items() if isinstance(t, torch.Tensor)}
    if not (STATE.gpus or all(t.is_cpu or t.is_meta for t in tensors.values())):
        return analyse(index, constants, kwargs, *rest)
    kernel = internals.triton_kernel(index)
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return sorted(written(kernel) & tensors.keys())


def _stays_whole(export_keeps_it: Callable[[], bool]) -> bool:
    """Inductor cannot build an interpreted kernel, so it calls the operator as it would any."""
    return internals.is_inductor_tracing() or export_keeps_it()


# Functions of PyTorch, each with what is called in its place and gets it as the first argument.
WRAPPERS: dict[tuple[str, str], Callable[..., Any]] = {
    internals.TRITON_WRITES: _mutated,
    internals.TRITON_OP_STAYS_WHOLE: _stays_whole,
    internals.TRITON_TUNER_IS_INTERPRETED: lambda *args: False,  # or wrap_triton would not trace it
}
