"""What the fake kernel says of a call."""

from functools import cached_property
from typing import Any

from torch import Tensor

from opwright.auditing.calls import Call
from opwright.auditing.subject import Subject
from opwright.auditing.verdicts import Avoided, Refused
from opwright.internals import FakeTensorMode, OpOverload, fake_mode, pytree


class Fake:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def trace(self, call: Call) -> list[Any]:
        """Return what the fake kernel returns, flattened."""
        mode = self._mode
        fakes = {i: mode.from_tensor(t, static_shapes=True) for i, t in call.copy().tensors.items()}
        args, kwargs = self.subject.prepare(call).swap(fakes).arguments()
        with self.subject.trying("the fake kernel", call), mode:
            return pytree.tree_leaves(self.subject.target.function(*args, **kwargs))

    def trace_other(self, op: OpOverload, args: Any, kwargs: Any, call: Call) -> list[Any]:
        """The same for another operator, which got these arguments in the course of `call`."""
        mode = self._mode
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda t: mode.from_tensor(t.detach(), static_shapes=True), (args, kwargs)
        )
        with self.subject.trying(f"the fake kernel of {op.name()}", call), mode:
            return pytree.tree_leaves(op(*args, **kwargs))

    def takes(self, call: Call) -> bool:
        try:
            self.trace(call)
        except (Refused, Avoided):
            return False
        return True

    @cached_property
    def exists(self) -> bool:
        return self.subject.target.op is not None and all(map(self.takes, self.subject.samples))

    @cached_property
    def _mode(self) -> FakeTensorMode:
        return fake_mode()
