"""Finds tensors that a kernel knows only by their addresses, as in a table of pointers."""

import gc

import torch

from opwright import internals


def tensors() -> list[torch.Tensor]:
    """All that Python holds and that have memory."""
    found = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return [t for t in found if internals.has_storage(t) and not (t.is_meta or t.is_nested)]
