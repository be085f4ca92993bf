"""Turns the arguments of a launch into the values that the kernel gets on a GPU."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from opwright.emulator.triton.bounds import Pointer, Span


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple):
        return [t for item in value for t in tensors_in(item)]
    if isinstance(value, TensorWrapper | TensorDescriptor):
        return tensors_in(value.base)
    return [value] if isinstance(value, torch.Tensor) else []


def bind(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, without the compiler's options, such as `num_warps`."""
    bound = kernel.signature.bind(*args, **{k: kwargs[k] for k in kernel.arg_names if k in kwargs})
    bound.apply_defaults()
    return dict(bound.arguments)


def convert(parameter: Any, value: Any) -> Any:
    if parameter.is_constexpr:
        return value
    return _convert(parameter.name, value, parameter.annotation_type)


def _convert(name: str, value: Any, annotation: str = "") -> Any:
    if isinstance(value, tuple):
        make: Callable[[Iterable[Any]], Any] = getattr(value, "_make", tuple)
        return make(_convert(f"{name}[{i}]", item) for i, item in enumerate(value))
    if isinstance(value, int | float):
        # A float is a float32, and an int an int32 if it fits, unless the annotation says more.
        dtype = tl.str_to_ty(annotation or mangle_type(value), None)
        if dtype.is_floating():
            exact = interpreter.interpreter_builder.get_fp64(value)
            return tl.tensor(exact, tl.float64).to(dtype)
        data = np.array([value]).astype(interpreter._get_np_dtype(dtype))
        return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)
    converted = interpreter._implicit_cvt(value)
    for tensor in tensors_in(value):
        handle = getattr(converted.handle, "base", converted.handle)  # a descriptor has a base
        handle.dtype = Pointer(handle.dtype, (Span.of(name, tensor),))
    return converted
