"""One call's arguments, flattened so that the audit can swap any of them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal

import torch
from torch import Tensor

from opwright.internals import pytree

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
COMPLEX = (torch.complex128, torch.complex64)
INDICES = (torch.int64, torch.int32)

Outputs = dict[str, Tensor]
"""What a call produced, under the names that a report shows."""

Role = Literal["data", "index", "offsets", "lengths", "coordinates"]


class Change(Enum):
    """A way in which a derived call differs from its sample. A cast is named by its dtype."""

    VALUES = auto()
    SIZE = auto()
    EMPTY = auto()
    LAYOUT = auto()
    MIXED_DTYPES = auto()
    EDGE = auto()
    ARGUMENT = auto()
    FAR = auto()


Changed = Change | torch.dtype


@dataclass(frozen=True)
class Slot:
    """What is known about one flattened argument."""

    name: str
    type: str = "Tensor"
    written: bool = False
    aliased: bool = False
    role: Role = "data"
    no_grad: bool = False
    keeps_dtype: bool = False
    state: bool = False
    """Whether it is a module's parameter or buffer, which keeps its size, layout and values."""

    @property
    def argument(self) -> str:
        """The name without the position in a list."""
        return self.name.partition("[")[0]


@dataclass(frozen=True, eq=False)
class Call:
    values: tuple[Any, ...]
    slots: tuple[Slot, ...]
    spec: pytree.TreeSpec
    origin: str
    changes: tuple[Changed, ...] = ()
    guess: str = ""
    """What was assumed to derive it, if nothing confirms that. A failure is then only a note."""
    rival: "Call | None" = None
    """The call that follows from the opposite assumption. A failure counts if both show it."""

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.tree_unflatten(self.values[: self.spec.num_leaves], self.spec)

    @property
    def tensors(self) -> dict[int, Tensor]:
        return {i: value for i, value in enumerate(self.values) if isinstance(value, Tensor)}

    @property
    def operands(self) -> dict[int, Tensor]:
        """The tensors that a caller passes, and so may have in any size and layout."""
        return {i: t for i, t in self.tensors.items() if not self.slots[i].state}

    @property
    def floats(self) -> dict[int, Tensor]:
        return {i: t for i, t in self.tensors.items() if t.dtype in FLOATS}

    @property
    def inexact(self) -> dict[int, Tensor]:
        return {i: t for i, t in self.tensors.items() if t.dtype in FLOATS + COMPLEX}

    @property
    def differentiable(self) -> list[int]:
        return [i for i in self.inexact if not self.slots[i].no_grad]

    @property
    def written(self) -> dict[int, Tensor]:
        return {i: t for i, t in self.tensors.items() if self.slots[i].written}

    @property
    def numel(self) -> int:
        return sum(t.numel() for t in self.tensors.values())

    def names(self, indices: Iterable[int]) -> str:
        return ", ".join(self.slots[i].name for i in indices)

    def swap(
        self, values: Mapping[int, Any], note: str = "", *changes: Changed, guess: str = ""
    ) -> "Call":
        """Return this call with some values replaced, and `note` added to its origin."""
        return Call(
            tuple(values.get(i, value) for i, value in enumerate(self.values)),
            self.slots,
            self.spec,
            f"{self.origin}; {note}" if note else self.origin,
            (*self.changes, *changes),
            self.guess or guess,
        )

    def relabel(self, indices: Iterable[int], **facts: Any) -> "Call":
        """Return this call with these fields set in some of its slots."""
        chosen = set(indices)
        slots = (replace(s, **facts) if i in chosen else s for i, s in enumerate(self.slots))
        return replace(self, slots=tuple(slots))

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


def cloned(outputs: Outputs) -> Outputs:
    """Return results that the next call cannot change, even if it hands out the same memory."""
    return {name: t.detach().clone() for name, t in outputs.items()}


def memory_of(t: Tensor) -> Tensor:
    """Return the bytes of the tensor's whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=t.device).set_(t.untyped_storage())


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
    if 0 < value.numel() <= (12 if value.dtype in INDICES else 6):
        try:
            items = value.flatten().tolist()
            text += (
                " {" + ", ".join(f"{n:{'d' if isinstance(n, int) else '.4g'}}" for n in items) + "}"
            )
        except RuntimeError:  # A packed dtype has no values to show, and nor has a crashed GPU.
            return text
    return text
