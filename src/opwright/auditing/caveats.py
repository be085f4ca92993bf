"""Puts what an ok audit does not vouch for into pytest's summary, where PASSED would hide it."""

import os
import sys
import warnings
from collections.abc import Iterable

from opwright.auditing.report import Finding


class AuditWarning(UserWarning):
    """An audit in a test found no failure, but left something unchecked, noted or ignored."""


def tell_pytest(operator: str, findings: Iterable[Finding]) -> None:
    """Warn, in the name of the caller's caller, if this is a test and there is something to say."""
    lines = []
    for f in findings:
        lines += [f"{f.check} is unchecked: {text}" for text in f.unchecked]
        lines += [f"{f.check} has a note: {text}" for text in f.notes]
        lines += [f"{f.check} failed, and is ignored: {f.message}"] * f.ignored
    if not (lines and "pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ):
        return
    text = "\n".join([f"the audit of {operator} does not vouch for everything:", *lines])
    try:
        warnings.warn(text, AuditWarning, stacklevel=3)
    except AuditWarning as warning:  # `-W error` must not change a verdict. `require=` does that.
        warnings.showwarning(warning, AuditWarning, __file__, 1, line="")
