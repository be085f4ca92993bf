"""An audit as pytest tests, one for each check."""

from collections.abc import Callable, Iterable
from typing import Any

from opwright.auditing.checks import CHECKS
from opwright.auditing.runner import Session


def audit_tests(
    op: Any, samples: Iterable[Any], reference: Callable[..., Any] | None = None, **options: Any
) -> Callable[[str], None]:
    """Return a pytest test for each check: write `test_my_op = audit_tests(my_op, [(x,)])`.

    It takes the arguments of `audit`. A check that fails is a failed test, an ignored one is an
    expected failure, and one that is unsupported or not run is skipped with the reason. No kernel
    runs until a test does.
    """
    import pytest

    session = Session(op, samples, reference, **options)

    @pytest.mark.parametrize("check", [name for name in CHECKS if name in session.selected])
    def test(check: str) -> None:
        finding = session.finding(check)
        if finding.ignored:
            pytest.xfail(f"{session.operator} {check}: {finding.message}")
        if finding.outcome == "failed":
            pytest.fail(f"{session.operator} {finding}", pytrace=False)
        if finding.outcome != "passed":
            pytest.skip(f"{session.operator} {check} {finding.outcome}: {finding.message}")

    return test
