"""Replaces torch's functions with ones that know who calls them.

A TorchFunctionMode would not do: it is off in a backward pass, in an operator and in other threads.
"""

import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch

Function = Callable[..., Any]


def is_program(module: object) -> bool:
    """Whether the module of this name is shown a GPU. These three must go on seeing the CPU."""
    return str(module).partition(".")[0] not in ("torch", "triton", "opwright")


class Call(NamedTuple):
    original: Function
    frame: FrameType  # of the caller

    @property
    def by_program(self) -> bool:
        module = self.frame.f_globals.get("__name__")
        if module == "torch._dynamo.variables.torch" and (tracer := self.frame.f_locals.get("tx")):
            module = tracer.f_globals.get("__name__")  # Dynamo calls it for the code that it reads
        return is_program(module)

    @property
    def for_program(self) -> bool:
        """Also true inside `Module.to` and `Linear`, which pass on the device that they get."""
        module = str(self.frame.f_globals.get("__name__"))
        return is_program(module) or module.startswith("torch.nn.modules.")


def replace(owner: Any, names: str, handler: Function) -> None:
    """Send each call of these functions or properties to `handler(call, *args, **kwargs)`.

    A name that this version of torch lacks is left out.
    """
    for name in names.split():
        if (original := getattr(owner, name, None)) is None:
            continue
        if not callable(original):
            getter = _wrap(original.__get__, handler)
            setattr(owner, name, property(getter, original.__set__))
            continue
        wrapper = functools.wraps(original)(_wrap(original, handler))
        if isinstance(owner, ModuleType) and isinstance(original, BuiltinFunctionType):
            wrapper.__module__, wrapper.__name__ = owner.__name__, name  # for pickle and FX
            wrapper.__qualname__ = name
            if operator := torch.jit._builtins._find_builtin(original):  # for TorchScript
                torch.jit._builtins._register_builtin(wrapper, operator)
        setattr(owner, name, wrapper)


def _wrap(original: Function, handler: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True  # for pytest
        return handler(Call(original, sys._getframe(1)), *args, **kwargs)

    # After a graph break, Dynamo would compile the wrapper and what it calls.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(wrapper.__code__, skip)
    return wrapper


def answer(owner: Any, names: str, function: Function) -> None:
    """Give the program `function` under these names, and everyone else the original."""

    def handler(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return (function if call.by_program else call.original)(*args, **kwargs)

    replace(owner, names, handler)


def returning(value: Any) -> Function:
    return lambda *args, **kwargs: value
