"""Audits the operators that a page offers for copying, after the page has run and in its process.

This is apart from the page, so that its script and its notebook need no Opwright for it.
"""

import re
from pathlib import Path
from typing import Any

import opwright
from sphinxext import cells


class Variables:
    """A page's global variables as attributes. The page's functions see one that is set here."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables


def audit_page(script: Path, variables: dict[str, Any]) -> list[str]:
    """Return the names of what was audited. Raise if an audit fails, or is missing."""
    from sphinxext.audit_cases import CASES  # it imports torch, which Sphinx must not do too early

    if script.stem not in CASES:
        finished = "".join(cell.source for cell in cells.read(script) if cell.kind == "finished")
        if re.search(r"\b(custom|triton)_op\(", finished) and "audit(" not in finished:
            raise AssertionError("Add a case for the finished operator to sphinxext/audit_cases.py")
        return []
    audited = []
    for case in CASES[script.stem](Variables(variables)):
        report = opwright.audit(case.op, case.samples, case.reference, **case.options)
        if not report.ok:
            raise AssertionError(f"The page's {case.name} fails the audit.\n{report}")
        audited.append(case.name)
    return list(dict.fromkeys(audited))
