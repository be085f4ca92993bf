"""Stands between a caller and a kernel, and sends a `Run` event after each run.

There are three ways into a kernel: PyTorch's dispatcher, the CUDA emulator, and a Triton
launch. A watch lasts as long as the process.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opwright import events, internals, overrides
from opwright.emulator.news import Called
from opwright.emulator.state import STATE
from opwright.internals import OpOverload, is_fake, overload, tensors_in
from opwright.kernels import states

DEVICE_KEYS = tuple(
    layout + device
    for layout in ("", "Sparse", "SparseCsr", "Quantized", "NestedTensor")
    for device in ("CPU", "CUDA")
)
# A kernel under one of these keys serves each device that has none of its own. A `triton_op` and a
# `custom_op` without `device_types` are registered so.
ANY_DEVICE_KEYS = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
ANY_DEVICE, TRITON = "any device", "Triton"


class Kernel(NamedTuple):
    name: str  # such as my_ops::add.out, or the module and name of a Triton function
    kind: str  # one of DEVICE_KEYS, ANY_DEVICE or TRITON


@dataclass
class Run:
    kernel: Kernel
    states: set[str]
    arguments: dict[str, Any] = field(default_factory=dict)
    result: Any = None  # the caller gets what this holds once the listeners have run
    launches: list["Run"] = field(default_factory=list)  # of Triton kernels, during this run


def overloads(namespace: str) -> list[OpOverload]:
    names = sorted(internals.operator_names())
    return [overload(name) for name in names if name.startswith(f"{namespace}::")]


class Watcher:
    """Each method starts a watch, and returns the kernels that it knows of."""

    def __init__(self) -> None:
        self._launchers: set[Kernel] = set()
        self._thread = threading.local()

    def dispatcher(
        self, namespace: str, keys: tuple[str, ...] = (*DEVICE_KEYS, *ANY_DEVICE_KEYS)
    ) -> list[Kernel]:
        kernels = []
        for op in overloads(namespace):
            for key in keys:
                if not internals.has_kernel(op.name(), key):
                    continue
                kernel = Kernel(op.name(), key if key in DEVICE_KEYS else ANY_DEVICE)
                overrides.watch(op.name(), key, functools.partial(self._dispatch, kernel))
                kernels.append(kernel)
        return kernels

    def emulator(self) -> None:
        def hear(called: Called) -> None:
            run = Run(Kernel(called.name, "CUDA"), {states.EMULATED}, result=called.result)
            called.result = self._finish(run, called.args, called.kwargs)

        events.listen(Called, hear)

    def triton(self, package: str = "") -> list[Kernel]:
        from triton.runtime import JITFunction, KernelInterface

        self._wrap_launch(JITFunction, lambda: states.on_gpu(torch.cuda.get_device_name()))
        with contextlib.suppress(ImportError):  # the interpreter needs NumPy
            from triton.runtime.interpreter import InterpretedFunction

            self._wrap_launch(InterpretedFunction, lambda: states.INTERPRETED)

        modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == package]
        values = [value for module in modules for value in vars(module).values()]
        functions = {_source(value) for value in values if isinstance(value, KernelInterface)}
        # A function that another one calls is a part of that kernel, and is never launched.
        called = {name for function in functions for name in _names_used(function)}
        return sorted(
            _triton_kernel(function)
            for function in functions
            if function.__module__.split(".")[0] == package and function.__name__ not in called
        )

    def _wrap_launch(self, launcher: Any, state: Callable[[], str]) -> None:
        launch = launcher.run

        @functools.wraps(launch)
        def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = launch(function, *args, **kwargs)
            if not kwargs.get("warmup"):  # which compiles, and launches nothing
                launched = Run(_triton_kernel(_source(function)), {state()})
                if (launches := getattr(self._thread, "launches", None)) is not None:
                    launches.append(launched)  # for the operator that this thread is in
                events.send(launched)
            return result

        launcher.run = run

    def _dispatch(self, kernel: Kernel, call: Any, keys: Any, /, *args: Any, **kw: Any) -> Any:
        outer = getattr(self._thread, "launches", None)
        self._thread.launches = launches = list[Run]()
        try:
            result = call(keys, *args, **kw)
        finally:
            self._thread.launches = outer
        tensors = tensors_in((result, args, kw))
        if any(t.is_meta or is_fake(t) for t in tensors):
            return result  # it was traced, which computes nothing
        if launches:
            self._launchers.add(kernel)
        # An operator that launches Triton kernels ran wherever they did. On an empty tensor it
        # may return before it shows that it is one.
        is_empty = not all(t.numel() for t in tensors)
        if kernel in self._launchers or (kernel.kind == ANY_DEVICE and is_empty):
            where = {state for launch in launches for state in launch.states}
        elif gpu := next((t.device for t in tensors if t.is_cuda), None):
            name = torch.cuda.get_device_name(gpu)
            where = {states.EMULATED if STATE.gpus else states.on_gpu(name)}
        else:
            where = {states.ON_THE_CPU}
        return self._finish(Run(kernel, where, result=result, launches=launches), args, kw)

    def _finish(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = internals.schema(overload(run.kernel.name)).arguments
        defaults = {argument.name: argument.default_value for argument in schema}
        run.arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        events.send(run)
        return run.result


def _source(function: Any) -> Any:
    """The Python function under Triton's decorators."""
    while not inspect.isfunction(function):
        function = function.fn
    return function


def _names_used(function: Any) -> Iterator[str]:
    """The names by which a function can reach another. `tl.sigmoid` is not our `sigmoid`."""
    for one, following in itertools.pairwise(dis.get_instructions(function)):
        if one.opname == "LOAD_GLOBAL":
            yield one.argval
            owner = getattr(function.__globals__.get(one.argval), "__name__", "").split(".")[0]
            if following.opname in ("LOAD_ATTR", "LOAD_METHOD") and owner != "triton":
                yield following.argval


def _triton_kernel(function: Any) -> Kernel:
    return Kernel(f"{function.__module__}.{function.__name__}", TRITON)
