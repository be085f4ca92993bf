"""What the audits in the templates' tests found, as tables."""

import re
from typing import Any

from benchmarks.tables import markdown
from opwright.kernels import states
from opwright.kernels.record import Audit
from sphinxext.provenance import describe_tools
from sphinxext.reports.kernels import NO_TRITON, short_name
from sphinxext.template_tests import Records


def table(records: Records) -> str:
    parts = []
    for template, record in records.items():
        parts.append(f"## {template}\n")
        if record is None:
            parts.append(f"No audit ran: the kernels were {NO_TRITON}.\n")
            continue
        devices = sorted({audit.device for audit in record.audits.values()})
        for device in devices:
            parts += _outcomes([a for a in record.audits.values() if a.device == device])
    return "\n".join([*parts, describe_tools(), ""])


def _status(finding: dict[str, Any] | None) -> str:
    if finding is None:
        return "not run"
    return (
        "in part" if finding["outcome"] == "passed" and finding["unchecked"] else finding["outcome"]
    )


def _outcomes(audits: list[Audit]) -> list[str]:
    where = states.describe((state for audit in audits for state in audit.states), "**")
    names = [f"`{short_name(audit.operator)}`" for audit in audits]
    checks = dict.fromkeys(check for audit in audits for check in audit.findings)
    rows = [[f"`{check}`", *(_status(a.findings.get(check)) for a in audits)] for check in checks]
    reasons = [
        f"- {name}, `{check}`: " + re.sub(r"([<*_\[`{])", r"\\\1", " ".join(reason.split()))
        for name, audit in zip(names, audits, strict=True)
        for check, finding in audit.findings.items()
        if _status(finding) != "passed"
        for reason in finding["unchecked"] or [finding["message"]]
    ]
    device = "CUDA" if audits[0].device == "cuda" else "CPU"  # the emulator takes CPU tensors
    return [
        f"The samples were {device} tensors, and the kernels {where}.\n",
        markdown(["Check", *names], rows),
        ":::{dropdown} Why a check did not pass in full\n",
        *reasons,
        ":::\n",
    ]
