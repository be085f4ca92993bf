"""How a check ends when it does not pass: it raises one of these."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from opwright.auditing.calls import Call
from opwright.auditing.report import Outcome


class Mismatch(NamedTuple):
    expected: str
    actual: str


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


class Failed(Verdict):
    outcome = "failed"


class Unsupported(Verdict):
    outcome = "unsupported"


class NotRun(Verdict):
    outcome = "not run"


def brief(error: BaseException, width: int = 200) -> str:
    """Return an error on one line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", width, placeholder=" ...")


@contextmanager
def refusal(what: str, call: Call) -> Iterator[None]:
    """Report an error inside the block as the operator's refusal of `what`."""
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        raise Unsupported(f"{what} raises {brief(error)}", call) from error
