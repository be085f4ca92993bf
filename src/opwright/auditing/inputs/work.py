"""What a call costs, in elements and not in seconds, so that every machine tries the same sizes."""

from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from opwright import events
from opwright.auditing.calls import Call
from opwright.auditing.subject import Subject
from opwright.auditing.verdicts import Verdict
from opwright.emulator.news import Effort
from opwright.internals import Spy, pytree

BUDGET = 2**24
"""No derived size is tried at which one call is expected to cost more."""

# What each of these costs, as the number of elements that take as long.
_PER_OPERATOR = 1500
_PER_EMULATED_ACCESS = 8
_PER_TRITON_PROGRAM = 15000


class Work(NamedTuple):
    total: int
    """The elements that the operator or the reference computes, whichever are more."""
    emulated: int
    """The part that the emulator has, where an element really takes that long."""


def work_of(subject: Subject, call: Call) -> Work:
    counts: list[int] = []

    def see(op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        made = [] if op.is_view else pytree.tree_leaves(result)
        counts[-1] += _PER_OPERATOR + sum(t.numel() for t in made if isinstance(t, Tensor))
        return result

    with events.collected(Effort) as efforts:
        for invoke in [subject.result] + [subject.reference_result] * bool(subject.reference):
            live = call.copy()
            counts.append(0)
            with suppress(Verdict), Spy(see):
                invoke(live)
    emulated = max(
        _PER_EMULATED_ACCESS * sum(effort.accesses for effort in efforts),
        _PER_TRITON_PROGRAM * sum(effort.programs for effort in efforts),
    )
    return Work(max(*counts, call.numel, emulated), emulated)
