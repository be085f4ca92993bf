"""Remembers what the interpreter would work out again for every operation of every program.

Each value gets a new type and a new shape, which Triton builds and validates in Python. That takes
longer than the arithmetic, although a kernel has only a few different ones. Here Triton does it the
first time, and its answer is used from then on.
"""

from contextlib import ExitStack
from typing import Any
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter

_make_block_type, _make_tensor = tl.block_type.__init__, tl.tensor.__init__
_find_numpy_dtype = interpreter._get_np_dtype

# A type is looked up by its name, because not every type has a hash.
_numpy_dtypes: dict[str, Any] = {}
_block_types: dict[tuple[str | int, ...], dict[str, Any]] = {}
_tensors: dict[tuple[int, ...], dict[str, Any]] = {}  # by shape


def install(stack: ExitStack) -> None:
    stack.enter_context(mock.patch.object(interpreter, "_get_np_dtype", numpy_dtype))
    stack.enter_context(mock.patch.object(tl.block_type, "__init__", _block_type))
    stack.enter_context(mock.patch.object(tl.tensor, "__init__", _tensor))


def numpy_dtype(dtype: Any) -> Any:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _find_numpy_dtype(dtype)
    return _numpy_dtypes[dtype.name]


def _block_type(self: Any, element_ty: Any, shape: Any) -> None:
    sizes = getattr(shape, "values", shape)
    if not all(type(size) is int for size in sizes):  # Triton unwraps those, or refuses them
        return _make_block_type(self, element_ty, shape)
    if (key := (element_ty.name, *sizes)) not in _block_types:
        _make_block_type(self, element_ty, shape)
        _block_types[key] = vars(self).copy()
    # Two pointer types of one name may come from different tensors. See Pointer in bounds.py.
    vars(self).update(_block_types[key], element_ty=element_ty)


def _tensor(self: Any, handle: Any, type: Any) -> None:
    if (key := tuple(type.shape.values) if type.is_block() else ()) not in _tensors:
        _make_tensor(self, None, type)
        _tensors[key] = vars(self).copy()
    vars(self).update(_tensors[key], handle=handle, type=type, dtype=type.scalar)
