"""Runs unchanged Triton kernels on CPU tensors, in Triton's interpreter, with their bounds checked.

routing.py takes a launch from Triton and launch.py runs it. language.py, builder.py, floats.py and
libdevice.py mend where the interpreter differs from a GPU, and bounds.py checks each access.
shortcuts.py makes it faster. tracing.py and writes.py let PyTorch compile and export an operator
that launches such a kernel.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime import Autotuner

from opwright import internals
from opwright.emulator.triton import routing, tracing

__all__ = ["interpret"]

_lock = threading.Lock()
_patches = contextlib.ExitStack()
_open_blocks = 0


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Inside the block, every thread's Triton launches on CPU tensors are interpreted and checked.

    It does not matter whether TRITON_INTERPRET is set, or when a kernel was decorated. Blocks may
    be nested, and after the last one Triton and PyTorch behave as they did before.
    """
    global _open_blocks
    try:
        with _lock:
            _open_blocks += 1
            if _open_blocks == 1:
                routing.install(_patches)
                _wrap_for_good()
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                _patches.close()


@functools.cache
def _wrap_for_good() -> None:
    """A package that is imported inside a block may wrap the same functions, as the Triton template
    does. Putting ours back would undo its change, so they stay, and do nothing outside a block."""
    Autotuner.run = _inside_blocks(Autotuner.run, routing.run_first_config)
    for (path, name), around in tracing.WRAPPERS.items():
        module = importlib.import_module(path)
        if hasattr(module, name) or (path, name) != internals.TRITON_TUNER_IS_INTERPRETED:
            setattr(module, name, _inside_blocks(getattr(module, name), around))


def _inside_blocks(function: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs) if _open_blocks else function(*args, **kwargs)

    return wrapper
