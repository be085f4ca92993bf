"""Where each kernel ran: in full for the kernels page, and in short for the others."""

from collections import Counter

from benchmarks.tables import markdown
from opwright.kernels import states
from opwright.kernels.record import Entry, Record
from sphinxext.provenance import describe_tools
from sphinxext.template_tests import Records

NO_TRITON = states.describe([states.not_built("Triton is not installed")], "**")


def table(records: Records) -> str:
    parts = []
    for template, record in records.items():
        parts.append(f"### {template}\n")
        if record is None:
            parts.append(f"These kernels were {NO_TRITON}.\n")
            continue
        rows = [
            [f"`{short_name(e.name)}`", e.kind, states.describe(e.states, "**"), len(e.tests)]
            for e in _kernels(record)
        ]
        parts.append(markdown(["Kernel", "Kind", "State", "Tests passed"], rows))
    return "\n".join([*parts, describe_tools(), ""])


def summary(records: Records) -> str:
    rows = []
    for template, record in records.items():
        if record is None:
            rows.append([f"`{template}`", "Triton", NO_TRITON])
            continue
        groups = Counter((e.kind, states.describe(e.states, "**")) for e in _kernels(record))
        rows += [[f"`{template}`", f"{n} {kind}", state] for (kind, state), n in groups.items()]
    return markdown(["Template", "Kernels", "In this build"], rows)


def short_name(name: str) -> str:
    """An operator without its namespace, or a Triton function without its module."""
    return name.partition("::")[2] or name.rpartition(".")[2]


def _kernels(record: Record) -> list[Entry]:
    """All but the Python functions that only launch Triton kernels, which are listed themselves."""
    entries = sorted(record.kernels.values(), key=lambda entry: (entry.kind, entry.name))
    return [entry for entry in entries if not entry.launches]
