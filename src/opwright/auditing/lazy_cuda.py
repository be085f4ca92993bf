"""Keeps an audit of CPU tensors from starting CUDA.

Starting it takes seconds and memory on a GPU that others may be using, and a process that has done
so cannot use CUDA in a fork.
"""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch

# Wherever there is a GPU, these save its generator and ask for its stream, even for a CPU graph.
_EAGER_MODULES = (
    "torch._dynamo.convert_frame",
    "torch._dynamo.utils",
    "torch._dynamo.variables.streams",
    "torch.testing._utils",
)


class _Overlay:
    """A module with some of its names replaced, for one reader. The module is not changed."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextmanager
def without_starting_cuda() -> Iterator[None]:
    """Unless CUDA has started, tell those modules that there is no GPU.

    Everything else gets the true answer, since the kernel may want it and torch caches it.
    """
    with ExitStack() as stack:
        if not torch.cuda.is_initialized():
            no_gpu = _Overlay(
                torch,
                cuda=_Overlay(torch.cuda, is_available=lambda: False),
                accelerator=_Overlay(torch.accelerator, is_available=lambda: False),
            )
            for name in _EAGER_MODULES:
                with suppress(ImportError, AttributeError):  # another torch may lack one
                    module = importlib.import_module(name)
                    stack.enter_context(mock.patch.object(module, "torch", no_gpu))
        yield
