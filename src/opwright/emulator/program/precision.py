"""Autocast and GradScaler for "cuda" become the CPU's, with CUDA's default dtype."""

from typing import Any

import torch

from opwright.emulator.program import places
from opwright.emulator.program.patching import Call, answer, replace


def pretend() -> None:
    replace(torch.autocast, "__init__", _autocast)
    replace(torch.amp.GradScaler, "__init__", _scaler)
    replace(torch.amp, "custom_fwd custom_bwd", _decorator)
    replace(torch, "is_autocast_enabled get_autocast_dtype", _ask)
    answer(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype("cpu"))
    for module in (torch.library, torch._library.custom_ops):  # for register_autocast
        replace(module, "_cast", lambda call, x, on, to: call.original(x, places.real(on), to))


def _autocast(
    call: Call, context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    call.original(context, device_type, dtype, *args, **kwargs)


def _scaler(call: Call, scaler: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    call.original(scaler, places.real(device), *args, **kwargs)


def _decorator(call: Call, *args: Any, device_type: str, **kwargs: Any) -> Any:
    return call.original(*args, device_type=places.real(device_type), **kwargs)


def _ask(call: Call, device_type: str = "cuda") -> Any:
    is_active = call.by_program and torch._C.is_autocast_enabled("cpu")
    return call.original(places.real(device_type) if is_active else device_type)
