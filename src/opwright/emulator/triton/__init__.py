"""Runs unchanged Triton kernels on CPU tensors, in Triton's interpreter, with their bounds checked.

routing.py takes a launch from Triton and launch.py runs it. language.py, builder.py, floats.py and
libdevice.py mend where the interpreter differs from a GPU, and bounds.py checks each access.
tracing.py and writes.py let PyTorch compile and export an operator that launches such a kernel.
"""

import contextlib
import threading
from collections.abc import Iterator

from opwright.emulator.triton import routing, tracing

__all__ = ["interpret"]

_lock = threading.Lock()
_patches = contextlib.ExitStack()
_open_blocks = 0


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Inside the block, every thread's Triton launches on CPU tensors are interpreted and checked.

    It does not matter whether TRITON_INTERPRET is set, or when a kernel was decorated. Blocks may
    be nested, and the last one to end leaves Triton and PyTorch as they were.
    """
    global _open_blocks
    try:
        with _lock:
            _open_blocks += 1
            if _open_blocks == 1:
                routing.install(_patches)
                tracing.install(_patches)
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                _patches.close()
