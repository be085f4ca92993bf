"""Audit PyTorch custom operators, and start new ones from tested templates."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opwright.auditing.caveats import AuditWarning
from opwright.auditing.report import Finding, Report
from opwright.templates import template_path

if TYPE_CHECKING:
    from opwright.auditing.pytest_helper import audit_tests
    from opwright.auditing.runner import audit

__version__ = "0.2.6"
__all__ = ["AuditWarning", "Finding", "Report", "audit", "audit_tests", "template_path"]

# These need torch, which takes seconds to import, so they load on first use.
_LAZY = {"audit": "opwright.auditing.runner", "audit_tests": "opwright.auditing.pytest_helper"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'opwright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
