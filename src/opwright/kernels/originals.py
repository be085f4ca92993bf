"""Gets hold of an operator's kernel, so that another can be registered in front of it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

_PYTHON_KERNELS: dict[tuple[str, str], Callable[..., Any]] = {}


@functools.cache
def remember_python_kernels() -> None:
    """Keep each kernel that is registered from Python from now on.

    PyTorch's own handle for such a kernel will not do. While a graph is traced, it calls whichever
    Python function was registered last, which would be the one in front.
    """
    register = torch.library.Library.impl

    @functools.wraps(register)
    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        register(library, op_name, fn, dispatch_key, **options)
        name = op_name if isinstance(op_name, str) else op_name.name()
        key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
        _PYTHON_KERNELS[f"{library.ns}::{name.rpartition('::')[2]}", key] = (
            fn if options.get("with_keyset") else lambda _, /, *args, **kw: fn(*args, **kw)
        )

    torch.library.Library.impl = impl  # type: ignore[method-assign, assignment]


def original(op: OpOverload, key: str) -> Callable[..., Any]:
    """Return the kernel under `key`, as a function of a set of dispatch keys and the arguments."""
    if kernel := _PYTHON_KERNELS.get((op.name(), key)):
        return kernel
    # A kernel for any device is what serves a device that nobody writes one for.
    return torch.library.get_kernel(op, "Lazy" if key.startswith("Composite") else key).call_boxed
