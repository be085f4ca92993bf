"""Changes to Triton and PyTorch, which last until an ExitStack is closed."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute. If someone else sets it afterwards, theirs stays."""
    previous = vars(owner).get(name)

    @stack.callback
    def undo() -> None:
        if vars(owner).get(name) is not value:
            return
        if previous is None:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)

    setattr(owner, name, value)


def wrap(stack: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make a function call `around(function, ...)`.

    A package that is imported meanwhile may wrap the same function, as the Triton template does.
    It then keeps our wrapper for good, which from the end of the stack on only passes calls along.
    """
    function, is_open = getattr(owner, name), [True]
    stack.callback(is_open.clear)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs) if is_open else function(*args, **kwargs)

    replace(stack, owner, name, wrapper)
