"""The one stream on which a lower part of the tool tells the higher ones what has happened.

An event is any object, and its class is declared in the part that sends it. Listeners are called at
once, on the sender's thread, and they hear the events of every thread.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

E = TypeVar("E")

_listeners: dict[object, tuple[type, Callable[[Any], object]]] = {}


def send(event: object) -> None:
    for kind, listener in list(_listeners.values()):
        if isinstance(event, kind):
            listener(event)


def is_heard(kind: type) -> bool:
    """Whether anyone listens, for an event that is costly to make."""
    return any(issubclass(kind, wanted) for wanted, _ in list(_listeners.values()))


def listen(kind: type[E], listener: Callable[[E], object]) -> Callable[[], object]:
    """Call `listener` with each event of this class. Return the function that stops it."""
    _listeners[key := object()] = kind, listener
    return lambda: _listeners.pop(key)


@contextmanager
def listening(kind: type[E], listener: Callable[[E], object]) -> Iterator[None]:
    stop = listen(kind, listener)
    try:
        yield
    finally:
        stop()


@contextmanager
def collected(kind: type[E]) -> Iterator[list[E]]:
    """Give the block a list, to which each event of this class is added."""
    seen: list[E] = []
    with listening(kind, seen.append):
        yield seen
