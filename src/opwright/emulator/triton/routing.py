"""Sends each launch that is not for a real GPU to launch.py, and leaves the others to Triton."""

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from opwright.emulator.faults import KernelFault
from opwright.emulator.state import STATE
from opwright.emulator.triton.arguments import tensors_in
from opwright.emulator.triton.language import as_jit
from opwright.emulator.triton.launch import launch
from opwright.internals import is_fake

_outside_the_graph = functools.partial(
    torch.compiler.disable,
    reason="an interpreted Triton kernel can be part of a graph only inside a "
    "torch.library.triton_op. Put the launch in one, or compile without fullgraph=True.",
)


def install(stack: ExitStack) -> None:
    # The classes' own `run` stays. Whoever wraps it, as opwright.kernels does, can then rely on
    # JITFunction.run to mean a GPU, and on InterpretedFunction.run to mean the interpreter.
    for kind, get in ((JITFunction, _jit_attribute), (InterpretedFunction, _interpreted_attribute)):
        stack.enter_context(mock.patch.object(kind, "__getattribute__", get))


@_outside_the_graph
def _jit_attribute(kernel: Any, name: str) -> Any:
    value = object.__getattribute__(kernel, name)
    return functools.partial(_run, value, kernel) if name == "run" else value


def _interpreted_attribute(kernel: Any, name: str) -> Any:
    """PyTorch traces only a JITFunction, so a kernel made under TRITON_INTERPRET=1 passes for one.
    Triton's own functions do not, since people look at them to learn which mode it is in."""
    if name == "__class__" and not kernel.fn.__module__.startswith("triton."):
        return JITFunction
    if name in ("params", "constexprs", "src", "cache_key"):
        return getattr(as_jit(kernel), name)
    return _jit_attribute(kernel, name)


def _is_ours(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if STATE.gpus:
        return True
    tensors = tensors_in((*args, *kwargs.values()))
    if kwargs.get("warmup") and not tensors:  # it was given dtypes
        return not torch.cuda.is_available()
    return all(t.is_cpu for t in tensors)


@_outside_the_graph
def _run(native: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(args, kwargs):
        return native(*args, **kwargs)
    if kwargs.pop("warmup", False):
        return None
    if any(map(is_fake, tensors_in((*args, *kwargs.values())))):
        raise RuntimeError(
            f"{kernel.__name__} was launched on tensors that PyTorch is tracing, which have no "
            f"data. Launch it as torch.library.wrap_triton({kernel.__name__})[grid](...)."
        )
    if STATE.gpus:
        _check_devices(kernel, args, kwargs)
    return launch(kernel, kwargs.pop("grid"), args, kwargs)


def _check_devices(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for name, value in (dict(zip(kernel.arg_names, args, strict=False)) | kwargs).items():
        for t in filter(torch.Tensor.numel, tensors_in(value)):
            if not (t.is_cuda or STATE.takes_cpu_tensors or t.is_pinned()):
                raise ValueError(
                    f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)"
                )
            if t.is_cuda and t.device.index != (current := torch.cuda.current_device()):
                detail = (
                    f"{name} is on {t.device}, but Triton launches on the current GPU, which is "
                    f"cuda:{current}. Launch inside `with torch.cuda.device({name}.device):`."
                )
                raise KernelFault("wrong_device", kernel.__name__, detail)


@_outside_the_graph
def run_first_config(run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(args, kwargs):
        return run(tuner, *args, **kwargs)
    # With one config nothing is timed, and nothing is cached that a GPU could take for the best.
    single = copy.copy(tuner)
    if len(tuner.configs) > 1:
        single.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(single.prune_configs(kwargs))
        single.configs = configs[:1]
        if STATE.tuned is not None and len(configs) > 1:
            single.cache, single.cache_results = STATE.tuned.setdefault(tuner, {}), False
            single.do_bench = _run_once
            turn = len(single.cache)  # Any config may win on a GPU, so they take turns.
            single.configs = [configs[n % len(configs)] for n in (turn, turn + 1)]
    tuner.best_config = single.configs[0]
    return run(single, *args, **kwargs)


def _run_once(launch: Callable[[], Any], **options: Any) -> list[float]:
    """Stand in for a benchmark. All times are equal, so the first config wins."""
    launch()
    return [1.0, 1.0, 1.0]
