"""The one owner of whatever the tool puts in front of an operator's kernel.

Each operator and dispatch key gets one registration, which runs the latest replacement, or else the
operator's own kernel inside its watchers. So they can come and go in any order. Every kernel here
takes a set of dispatch keys before the operator's arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from opwright import internals

Kernel = Callable[..., Any]


class _Chain:
    def __init__(self, name: str, key: str) -> None:
        self.name, self.key = name, key
        self.own: Any = None
        self.watchers: list[Kernel] = []
        self.replacements: list[Kernel] = []
        self._library: torch.library.Library | None = None

    # While PyTorch traces, it calls the Python kernel that was registered last, even one that has
    # been removed. So a chain with nothing in it still leads to the operator's own kernel.
    def run(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.replacements:
            return self.replacements[-1](keys, *args, **kwargs)
        kernel = self.own
        for watcher in self.watchers:
            kernel = functools.partial(watcher, kernel)
        return kernel(keys, *args, **kwargs)

    def step_aside(self) -> None:
        if self._library:
            internals.destroy(self._library)
        self._library = None

    def step_in(self) -> None:
        """Stand in front of all that is registered now."""
        was_in = self._library is not None
        self.step_aside()
        if not was_in and internals.has_kernel(self.name, self.key):
            self.own = internals.original(self.name, self.key)
        self._library = internals.override(self.name, self.key, self.run)


_chain = functools.cache(_Chain)


def watch(name: str, key: str, watcher: Kernel) -> None:
    """From now on, call `watcher` in place of the operator's own kernel, which it gets first."""
    chain = _chain(name, key)
    chain.step_in()
    chain.watchers.append(watcher)


def replace(name: str, key: str, kernel: Kernel) -> Callable[[], None]:
    """Run `kernel` in place of the operator's own. Return the function that undoes this."""
    chain = _chain(name, key)
    chain.step_in()
    chain.replacements.append(kernel)

    def undo() -> None:
        chain.replacements.remove(kernel)
        if not (chain.replacements or chain.watchers):
            chain.step_aside()

    return undo
