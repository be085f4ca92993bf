"""Ways to watch or change what `kernel[grid](...)` does."""

import contextlib
from unittest import mock

from triton.runtime import Autotuner, KernelInterface


def jit_function(kernel):
    return kernel.fn if isinstance(kernel, Autotuner) else kernel


@contextlib.contextmanager
def intercepted(launch):
    """Call `launch(kernel, grid, arguments, run)` for each launch. `run(grid, arguments)` does
    the launch itself, and `arguments` is a dict by parameter name."""
    original = KernelInterface.__getitem__

    def getitem(kernel, grid):
        def run(grid, arguments):
            return original(kernel, grid)(**arguments)

        def call(*args, **kwargs):
            named = dict(zip(kernel.arg_names, args, strict=False))
            return launch(kernel, grid, named | kwargs, run)

        return call

    with mock.patch.object(KernelInterface, "__getitem__", getitem):
        yield


@contextlib.contextmanager
def recorded():
    """Collect the kernel and the arguments of each launch."""
    seen = []

    def launch(kernel, grid, arguments, run):
        seen.append((kernel, arguments))
        return run(grid, arguments)

    with intercepted(launch):
        yield seen
