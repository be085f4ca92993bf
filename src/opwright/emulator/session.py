"""`emulate`, which turns on both sides of the emulator."""

import contextlib
import importlib.util
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

from opwright.emulator.cuda.project import serving
from opwright.emulator.state import STATE


@contextlib.contextmanager
def emulate(
    csrc: str | os.PathLike[str] | None = None,
    *,
    reverse: bool = False,
    flags: Sequence[str] = (),
    namespaces: Sequence[str] = (),
    module: str | None = None,
) -> Iterator[Counter[str]]:
    """Inside the block, Triton kernels and the CUDA kernels in the folder `csrc` serve CPU tensors.

    An operator beside those kernels that has none raises an error, and does not run its CPU kernel.
    The block gets the number of calls of each operator, by its name without the namespace.

    :param reverse: runs blocks, warps and lanes from the last to the first.
    :param flags: the `-D` and `-I` flags that the sources need.
    :param namespaces: more namespaces whose operators must not run their CPU kernels.
    :param module: the name by which the sources' pybind11 module is imported, such as `my_ops._C`.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(STATE, reverse=reverse, takes_cpu_tensors=True))
        stack.enter_context(interpreting())
        if csrc is None:
            yield Counter()
        else:
            sources = serving(Path(csrc).resolve(), flags, namespaces, module, on_cpu=True)
            yield stack.enter_context(sources)


def interpreting() -> contextlib.AbstractContextManager[None]:
    """Triton's side of the emulator, where there is a Triton."""
    if not all(map(importlib.util.find_spec, ["triton", "numpy"])):  # the interpreter needs NumPy
        return contextlib.nullcontext()
    from opwright.emulator.triton import interpret

    return interpret()
