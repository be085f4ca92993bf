"""One call's arguments, flattened so that the audit can swap any of them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Outputs = dict[str, Tensor]
"""What a call produced, under the names that a report shows."""


@dataclass(frozen=True)
class Slot:
    """What the schema says about one flattened argument."""

    name: str
    type: str = "Tensor"
    written: bool = False
    aliased: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    values: tuple[Any, ...]
    slots: tuple[Slot, ...]
    spec: pytree.TreeSpec
    origin: str

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.tree_unflatten(self.values[: self.spec.num_leaves], self.spec)

    @property
    def tensors(self) -> dict[int, Tensor]:
        return {i: value for i, value in enumerate(self.values) if isinstance(value, Tensor)}

    @property
    def floats(self) -> dict[int, Tensor]:
        return {i: t for i, t in self.tensors.items() if t.dtype in FLOATS}

    @property
    def written(self) -> dict[int, Tensor]:
        return {i: t for i, t in self.tensors.items() if self.slots[i].written}

    @property
    def numel(self) -> int:
        return sum(t.numel() for t in self.tensors.values())

    def names(self, indices: Iterable[int]) -> str:
        return ", ".join(self.slots[i].name for i in indices)

    def swap(self, changes: Mapping[int, Any], note: str = "") -> "Call":
        """Return this call with some values replaced, and `note` added to its origin."""
        values = tuple(changes.get(i, value) for i, value in enumerate(self.values))
        return replace(
            self, values=values, origin=f"{self.origin}; {note}" if note else self.origin
        )

    def extend(self, extra: Outputs) -> "Call":
        """Return this call with further tensors, which the operator itself is not given."""
        slots = (*self.slots, *(Slot(name) for name in extra))
        return replace(self, values=(*self.values, *extra.values()), slots=slots)

    def copy(self) -> "Call":
        """Return a copy with the same strides, offsets, sharing and bytes between the elements."""
        storages: dict[int, torch.UntypedStorage] = {}
        copies = {}
        for i, t in self.tensors.items():
            key = t.untyped_storage().data_ptr() or -i
            if key not in storages:
                storages[key] = t.untyped_storage().clone()
            copies[i] = t.new_empty(0).set_(storages[key], t.storage_offset(), t.shape, t.stride())
        return self.swap(copies)

    def __str__(self) -> str:
        pairs = (f"{s.name}={show(v)}" for s, v in zip(self.slots, self.values, strict=True))
        return f"{', '.join(pairs) or 'no arguments'} ({self.origin})"


Function = Callable[[Call], Outputs]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def show(value: Any) -> str:
    """Describe an argument. A tensor of a few elements comes with its values."""
    if not isinstance(value, Tensor):
        return "Generator" if isinstance(value, torch.Generator) else repr(value)
    text = f"{dtype_name(value.dtype)}{list(value.shape)}"
    if value.device.type != "cpu":
        text += f" on {value.device}"
    if not value.is_contiguous():
        text += f" strides {value.stride()}"
    if value.storage_offset():
        text += f" offset {value.storage_offset()}"
    if 0 < value.numel() <= 6:
        text += " {" + ", ".join(f"{item:.4g}" for item in value.flatten().tolist()) + "}"
    return text
