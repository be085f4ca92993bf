"""Turns the arguments of a launch into the values that the kernel gets on a GPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from opwright.emulator.triton.bounds import Span
from opwright.emulator.triton.floats import encode
from opwright.emulator.triton.ttir import Value


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple):
        return [t for item in value for t in tensors_in(item)]
    if isinstance(value, TensorWrapper | TensorDescriptor):
        return tensors_in(value.base)
    return [value] if isinstance(value, torch.Tensor) else []


def flattened(name: str, value: Any, kind: Any) -> Iterator[tuple[str, Any]]:
    """What the compiled kernel is passed for this argument, whose type Triton calls `kind`."""
    if isinstance(kind, tuple):
        for i, item in enumerate(value):
            yield from flattened(f"{name}[{i}]", item, kind[i])
    elif isinstance(value, TensorDescriptor):
        layout = [*value.shape, *value.strides]
        rounds = [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []
        parts = [value.base, *layout, value.padding == "nan", *rounds, *layout]
        yield from ((name, part) for part in parts)
    elif kind != "constexpr":
        yield name, value


@np.errstate(over="ignore")
def converted(value: Any, parameter: Value) -> Any:
    if parameter.is_pointer:
        return np.int64(value.data_ptr() if hasattr(value, "data_ptr") else value)
    exact = np.uint64(int(value) % 2**64) if parameter.element[0] == "i" else np.float64(value)
    return encode(exact, parameter.element)


def span_of(name: str, value: Any) -> Span | None:
    return next((Span.of(name, tensor) for tensor in tensors_in(value)), None)
