# Support file: `opwright update` replaces it, unless you have edited it.
"""Argument checks in Python, for fake kernels and wrappers."""

from typing import NoReturn

import torch
from torch import Tensor

FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def message(op: str, argument: str, expected: object, actual: object) -> str:
    return f"{op}: expected {argument} to have {expected}, but got {actual}"


def fail(op: str, argument: str, expected: object, actual: object) -> NoReturn:
    raise RuntimeError(message(op, argument, expected, actual))


def check_tensor(op: str, argument: str, t: Tensor) -> None:
    if not isinstance(t, Tensor):
        raise TypeError(message(op, argument, "type Tensor", type(t).__name__))
    if t.is_nested:
        raise NotImplementedError(message(op, argument, "a dense layout", "a nested tensor"))


def check_floating(op: str, argument: str, t: Tensor) -> None:
    check_tensor(op, argument, t)
    if t.dtype not in FLOATING:
        fail(op, argument, "dtype float32, float64, float16 or bfloat16", t.dtype)


def check_indices(op: str, argument: str, t: Tensor, like: Tensor) -> None:
    """A fake kernel cannot see the values of indices, so only the real kernel checks those."""
    check_tensor(op, argument, t)
    if t.dtype not in (torch.int32, torch.int64):
        fail(op, argument, "dtype int32 or int64", t.dtype)
    check_device(op, argument, t, like)
    if t.dim() != 1:
        fail(op, argument, "one dimension", f"shape {list(t.shape)}")


def check_has_rows(op: str, argument: str, t: Tensor) -> None:
    if t.dim() == 0:
        fail(op, argument, "at least one dimension", "shape []")


def check_number(op: str, argument: str, value: float | None) -> None:
    # The dispatcher would convert a tensor to a float, and so drop its derivative.
    if isinstance(value, Tensor):
        raise TypeError(message(op, argument, "type float", "Tensor"))


def check_device(op: str, argument: str, t: Tensor, like: Tensor) -> None:
    if t.device != like.device:
        fail(op, argument, f"device {like.device}", t.device)


def check_shape(op: str, argument: str, t: Tensor, shape: tuple[int, ...]) -> None:
    def text() -> str:
        return message(op, argument, f"shape {list(shape)}", list(t.shape))

    # torch._check also works on a size that depends on data, where `if` cannot.
    torch._check(t.dim() == len(shape), text)
    for actual, expected in zip(t.shape, shape, strict=True):
        torch._check(actual == expected, text)


def check_like(op: str, argument: str, t: Tensor, like: Tensor) -> None:
    check_device(op, argument, t, like)
    if t.dtype != like.dtype:
        fail(op, argument, f"dtype {like.dtype}", t.dtype)
    check_shape(op, argument, t, like.shape)
