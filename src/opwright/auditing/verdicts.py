"""How a check ends when it does not pass: it raises one of these.

Any other exception that leaves a check is a fault of the audit's own, and fails the check.
"""

import textwrap
from typing import NamedTuple

from opwright.auditing.calls import Call, Changed
from opwright.auditing.report import Outcome


class Mismatch(NamedTuple):
    expected: str
    actual: str


class Uncompared(str):
    """The message of a check that passed without comparing a result with anything."""


class Verdict(Exception):
    outcome: Outcome

    def __init__(
        self,
        message: str,
        call: Call | None = None,
        mismatch: Mismatch | None = None,
        hint: str = "",
    ) -> None:
        super().__init__(message)
        self.message = message
        self.call = call
        self.mismatch = mismatch or Mismatch("", "")
        self.hint = hint
        self.changes: tuple[Changed, ...] = call.changes if call else ()
        """How the first input to show this differs from its sample. `call` may be a smaller one."""


class Failed(Verdict):
    outcome = "failed"


class Unsupported(Verdict):
    outcome = "unsupported"


class NotRun(Verdict):
    outcome = "not run"


class Inapplicable(NotRun):
    """The check is about something that this operator lacks, so nothing is left unchecked."""


class Refused(Unsupported):
    """The operator, the reference or a transform of them raised an error."""

    def __init__(self, what: str, call: Call, error: Exception, by_rule: bool = True) -> None:
        super().__init__(f"{what} raises {brief(error)}", call)
        self.what, self.error = what, error
        self.by_rule = by_rule
        """False for the reference and for a plain call, which may refuse an input in any way."""


class Broken(Failed):
    """An error that refuses nothing on purpose. It makes a rule unusable."""

    def __init__(self, refusal: Refused, hint: str = "") -> None:
        mismatch = Mismatch("a result, as from a plain call", brief(refusal.error, 500))
        super().__init__(f"{refusal.what} raises an error", refusal.call, mismatch, hint)


class Avoided(NotRun):
    """An input of this kind crashed an earlier process, so it is not tried again."""


class Fault(Failed):
    """The emulator stopped a kernel."""

    def __init__(self, kind: str, kernel: str, detail: str, call: Call) -> None:
        place = f"kernel {kernel}" if kernel else "host code"
        message = f"the emulator found a fault of kind {kind} in {place}"
        super().__init__(message, call, Mismatch("a launch with no fault", detail))
        self.kind = kind


class Crashed(Exception):
    """A call has left the process unable to run the operator, so no check can go on in it."""

    def __init__(self, call: Call, error: Exception, by_reference: bool, in_forward: bool) -> None:
        super().__init__(brief(error))
        self.call, self.by_reference, self.in_forward = call, by_reference, in_forward


def brief(error: BaseException, width: int = 200) -> str:
    """Return an error on one line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", width, placeholder=" ...")
