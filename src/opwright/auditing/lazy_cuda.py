"""Keeps an audit of CPU tensors from starting CUDA.

Starting it takes seconds and memory on a GPU that others may be using, and a process that has done
so cannot use CUDA in a fork.
"""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch

from opwright.internals import MODULES_THAT_START_CUDA, QUESTIONS_THAT_START_CUDA


class _Overlay:
    """A module with some of its names replaced, for one reader. The module is not changed."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _guessing(name: str, ask: Callable[..., bool]) -> Callable[..., bool]:
    """Until CUDA starts, answer for an ordinary GPU. The guess stays out of torch's cache."""

    def answer(*args: Any, **kwargs: Any) -> bool:
        if torch.cuda.is_initialized():
            return ask(*args, **kwargs)
        return name == "has_triton" and importlib.util.find_spec("triton") is not None

    return answer


@contextmanager
def without_starting_cuda() -> Iterator[None]:
    """Unless CUDA has started, keep those parts of torch from asking the GPU.

    Everything else gets the true answer, since the kernel may want it and torch caches it.
    """
    with ExitStack() as stack:
        if torch.cuda.is_available() and not torch.cuda.is_initialized():
            no_gpu = _Overlay(
                torch,
                cuda=_Overlay(torch.cuda, is_available=lambda: False),
                accelerator=_Overlay(
                    torch.accelerator,
                    is_available=lambda: False,
                    current_accelerator=lambda check_available=False: None,
                ),
            )
            for name in MODULES_THAT_START_CUDA:
                with suppress(ImportError, AttributeError):  # another torch may lack one
                    module = importlib.import_module(name)
                    stack.enter_context(mock.patch.object(module, "torch", no_gpu))
            for name, question in QUESTIONS_THAT_START_CUDA:
                with suppress(ImportError, AttributeError):
                    module = importlib.import_module(name)
                    guess = _guessing(question, getattr(module, question))
                    stack.enter_context(mock.patch.object(module, question, guess))
        yield
