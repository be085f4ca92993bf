"""Where a tensor is said to be. Every one is really on the CPU.

A storage is marked when it is made for a device or moved to one. What PyTorch computes has no mark,
and counts as on the GPU once the program has put anything there.
"""

import contextlib
from typing import Any

import torch

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_gpu_is_used = False


def named(device: Any) -> torch.device | None:
    """Return GPU or HOST if the argument `device` means one of them."""
    if type(device) is int:
        device = torch.device("cuda", device)
    if not isinstance(device, str | torch.device):
        return None
    device = torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError(f"invalid device ordinal: the emulator has cuda:0 only, not {device}")
    return {"cuda": GPU, "cpu": HOST}.get(device.type)


def real(device: Any) -> Any:
    """Return what to give torch for the argument `device`."""
    return "cpu" if named(device) is GPU else device


def known(tensor: Any) -> torch.device | None:
    return getattr(storage(tensor), "_opwright_place", None)


def assumed() -> torch.device:
    return GPU if _gpu_is_used else HOST


def said(tensor: Any) -> torch.device:
    return known(tensor) or assumed()


def mark(value: Any, place: torch.device | None) -> Any:
    """Mark a tensor or a storage, and return it."""
    global _gpu_is_used
    _gpu_is_used |= place is GPU
    if place and (memory := storage(value)) is not None:
        memory._opwright_place = place
    return value


def storage(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # Sparse tensors have none, nor have those inside vmap.
        with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
            return value.untyped_storage()
    return value if isinstance(value, torch.UntypedStorage) else None
