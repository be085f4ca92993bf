"""An audit as pytest tests, one for each check."""

from collections.abc import Callable, Iterable
from typing import Any

from opwright.auditing.report import Finding, is_evidence
from opwright.auditing.session import Session


def audit_tests(
    op: Any,
    samples: Iterable[Any] | Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    **options: Any,
) -> Callable[[str], None]:
    """Return a pytest test for each check: write `test_my_op = audit_tests(my_op, [(x,)])`.

    It takes the arguments of `audit`. A check that fails is a failed test, an ignored one is an
    expected failure, and one that is unsupported or not run is skipped with the reason. If no check
    compares anything, the last test fails. No kernel runs until a test does.
    """
    import pytest

    session = Session(op, samples, reference, **options)
    if not session.selected:
        raise ValueError("the options select no check, so there would be no test")
    shown: set[Finding] = set()

    @pytest.mark.parametrize("check", session.selected)
    def test(check: str) -> None:
        finding = session.finding(check)
        # A crash may be blamed on a check whose test has passed already, or that has no test.
        crash = session.finding(session.halted_by) if session.halted_by else finding
        for failure in (finding,) if crash in shown else (finding, crash):
            if failure.outcome == "failed" and not failure.ignored:
                shown.add(failure)
                pytest.fail(f"{session.operator} {failure}", pytrace=False)
        is_last = check == session.selected[-1] and not shown
        if is_last and not any(is_evidence(session.finding(name)) for name in session.selected):
            pytest.fail(f"{session.operator}: nothing was compared. {finding}", pytrace=False)
        if finding.ignored:
            pytest.xfail(f"{session.operator} {check}: {finding.message}")
        if finding.outcome != "passed":
            pytest.skip(f"{session.operator} {check} {finding.outcome}: {finding.message}")

    return test
