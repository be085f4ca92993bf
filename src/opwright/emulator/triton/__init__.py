"""Runs unchanged Triton kernels on the CPU, with each access checked.

routing.py takes a launch from Triton, and launch.py runs it. For that, compiler.py has Triton make
its intermediate representation, ttir.py reads it, and translation.py turns it into Python that
computes with arithmetic.py and blocks.py. Accesses go through run.py to bounds.py and races.py.
adapter.py, of which the Triton template has a copy, lets PyTorch compile and export the operator.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from opwright.emulator.triton import adapter, routing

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
                routing.take_compiled_kernels(_patches)
                _wrap_for_good()
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                _patches.close()


@functools.cache
def _wrap_for_good() -> None:
    """A package that is imported inside a block may wrap the same functions, so ours must stay."""
    adapter.install(lambda: _open_blocks)
    routing.install(lambda: _open_blocks)
