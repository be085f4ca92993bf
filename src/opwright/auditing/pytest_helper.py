"""An audit as pytest tests, one for each check."""

from collections.abc import Callable, Iterable
from typing import Any

from opwright.auditing.caveats import tell_pytest
from opwright.auditing.checks.emulated import kernel_fault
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
    compares anything, the last test fails. What is left unchecked or only noted is listed among
    pytest's warnings. No kernel runs until a test does.
    """
    import pytest

    session = Session(op, samples, reference, **options)
    if not session.selected:
        raise ValueError("the options select no check, so there would be no test")
    # What the emulator finds is the cause of other failures, so its test comes first.
    checks = sorted(session.selected, key=lambda name: name != kernel_fault.name)
    shown: set[str] = set()

    @pytest.mark.parametrize("check", checks)
    def test(check: str) -> None:
        finding = session.finding(check)
        # The test of what blocks this check may be deselected, or may have passed before a crash.
        blockers = [
            name for name in (finding.cause, session.halted_by) if name and name not in shown
        ]
        for failure in (finding, *map(session.finding, blockers)):
            if failure.outcome == "failed" and not failure.ignored:
                shown.add(failure.check)
                pytest.fail(f"{session.operator} {failure}", pytrace=False)
        is_last = check == checks[-1] and not shown
        if is_last and not any(session.finding(name).compared for name in reversed(checks)):
            pytest.fail(f"{session.operator}: nothing was compared. {finding}", pytrace=False)
        tell_pytest(session.operator, [finding])
        if finding.ignored:
            pytest.xfail(f"{session.operator} {check}: {finding.message}")
        if finding.outcome != "passed":
            pytest.skip(f"{session.operator} {check} {finding.outcome}: {finding.message}")

    return test
