"""Finds tensors that a kernel knows only by their addresses, as in a table of pointers."""

import gc

import torch

from opwright import internals


def tensors() -> list[torch.Tensor]:
    """All that Python holds and that have memory."""
    found = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    plain = (t for t in found if type(t).__torch_dispatch__ is torch.Tensor.__torch_dispatch__)
    ready = (t for t in plain if not torch.nn.parameter.is_lazy(t))
    return [t for t in ready if not (t.is_meta or t.is_nested) and _has_memory(t)]


def _has_memory(tensor: torch.Tensor) -> bool:
    """One that `torch.compile` has left behind may have a storage with no address."""
    try:
        return internals.has_storage(tensor) and tensor.untyped_storage().data_ptr() >= 0
    except RuntimeError:
        return False
