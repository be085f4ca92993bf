"""Sends each launch that is not for a real GPU to launch.py, and leaves the others to Triton."""

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, JITFunction
from triton.runtime.interpreter import GridExecutor, InterpretedFunction

from opwright import events
from opwright.emulator.faults import KernelFault
from opwright.emulator.news import Tuned
from opwright.emulator.state import STATE
from opwright.emulator.triton import adapter
from opwright.emulator.triton.arguments import tensors_in
from opwright.emulator.triton.launch import MOST_WARPS, execute, launch
from opwright.internals import is_fake


def install(is_active: Callable[[], object]) -> None:
    adapter.wrap(InterpretedFunction, "__getattribute__", _attribute, is_active)
    adapter.wrap(GridExecutor, "__call__", execute, is_active)
    adapter.wrap(Autotuner, "run", _run_one_config, is_active)


def take_compiled_kernels(stack: ExitStack) -> None:
    """This is undone after the block, since it would slow down every launch on a real GPU."""
    stack.enter_context(mock.patch.object(JITFunction, "__getattribute__", _attribute_of_compiled))


def _attribute(get: Callable[..., Any], kernel: Any, name: str) -> Any:
    # The classes' own `run` stays. Whoever wraps it, as opwright.kernels does, can then rely on
    # JITFunction.run to mean a GPU, and on InterpretedFunction.run to mean the CPU.
    value = get(kernel, name)
    return functools.partial(_run, value, kernel) if name == "run" else value


@adapter.outside_the_graph
def _attribute_of_compiled(kernel: Any, name: str) -> Any:
    return _attribute(object.__getattribute__, kernel, name)


def _is_ours(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if STATE.gpus:
        return True
    tensors = tensors_in((*args, *kwargs.values()))
    if kwargs.get("warmup") and not tensors:  # it was given dtypes
        return not torch.cuda.is_available()
    return all(t.is_cpu for t in tensors)


@adapter.outside_the_graph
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


def _run_one_config(run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(args, kwargs) or len(tuner.configs) < 2:
        return run(tuner, *args, **kwargs)
    # A copy, so that nothing is cached that a GPU could take for the best config.
    single = copy.copy(tuner)
    single.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(single.prune_configs(kwargs))
    configs = [each for each in configs if each.num_warps <= MOST_WARPS] or configs
    first = STATE.config % len(configs)
    constants, unpruned = ([each.kwargs for each in some] for some in (configs, tuner.configs))
    for number in [*range(first, len(configs)), *range(first)]:
        config = tuner.best_config = configs[number]
        single.configs = [config]
        if STATE.tuned is not None and len(configs) > 1:
            key = tuner, _describe(config)
            single.configs, single.do_bench = [config, config], _benchmark_once()
            single.cache, single.cache_results = STATE.tuned.setdefault(key, {}), False
        events.send(Tuned(tuner.base_fn.__name__, _describe(config), constants, unpruned))
        try:
            return run(single, *args, **kwargs)
        except CompileTimeAssertionFailure as failure:  # an autotuner passes over such a config
            refusal = failure
        except KernelFault as fault:
            detail = f"{fault.detail}\nThe autotuner's config is {_describe(config)}."
            raise KernelFault(fault.kind, fault.kernel, detail) from fault.__cause__
    raise refusal


def _describe(config: Any) -> str:
    return f"Config({config.kwargs}, num_warps={config.num_warps}, num_stages={config.num_stages})"


def _benchmark_once() -> Callable[..., list[float]]:
    """One more launch shows whether the kernel updates an argument that nobody restores."""
    is_first = iter([True])

    def benchmark(launch: Callable[[], Any], **options: Any) -> list[float]:
        if next(is_first, False):
            launch()
        return [1.0, 1.0, 1.0]

    return benchmark
