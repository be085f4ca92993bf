"""How a check is declared. All that the audit knows of one stands above its function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opwright.auditing.calls import Changed
from opwright.auditing.target import Target
from opwright.auditing.trial import Trial

PURPOSES = ("inference", "training")
TRAINING, ANY_USE = 1, 2


@dataclass(frozen=True, eq=False)
class Check:
    name: str
    run: Callable[[Trial], str]
    """Returns what it established, or raises a `Verdict`."""
    hint: str
    """The usual fix. A verdict that knows a better one carries its own."""
    function_hint: str = ""
    """The same for what is no registered operator, if it differs."""
    owns: Changed | None = None
    """The kind of input that it is about. A crash on such an input is this check's failure."""
    needs: "Check | None" = None
    """A check that must pass for this one to mean anything."""
    follows: tuple["Check", ...] = ()
    """Checks whose failure explains a failure of this one."""
    about_values: bool = True
    """Whether a wrong result at some size, layout or dtype also explains a failure there."""
    level: int = 0
    """0 if every operator needs it, or else `TRAINING` or `ANY_USE`."""
    operators_only: bool = False
    traces: bool = False
    """Whether it is about tracing alone. A registered operator must not refuse that."""
    compiles: bool = False
    """Whether a step may take long, so that the command gives it more time."""
    on_request: bool = False

    def hint_for(self, target: Target) -> str:
        return self.hint if target.op or not self.function_hint else self.function_hint


def check(name: str, hint: str, **facts: Any) -> Callable[[Callable[[Trial], str]], Check]:
    return lambda run: Check(name, run, hint, **facts)
