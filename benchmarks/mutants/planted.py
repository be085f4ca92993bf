"""Crosses every fault with every kind of operator in every form, and judges each result."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from benchmarks.mutants.faults import FAULTS
from benchmarks.mutants.forms import FORMS, reference
from benchmarks.mutants.judges import audit_objects, opcheck_objects
from benchmarks.mutants.kinds import KINDS, sound


class Planted(NamedTuple):
    kind: str
    form: str
    fault: str
    """Empty for the original."""

    def __str__(self) -> str:
        return f"{self.kind} {self.form}: {self.fault or 'original'}"


def everything() -> Iterator[Planted]:
    for kind in KINDS:
        for form in FORMS:
            yield Planted(kind, form, "")
            for name, fault in FAULTS.items():
                if kind in fault.kinds and form in fault.forms:
                    yield Planted(kind, form, name)


def _build(case: Planted) -> tuple[Any, tuple[Any, ...], Any]:
    kind = KINDS[case.kind]
    rules = FAULTS[case.fault].plant(sound(kind)) if case.fault else sound(kind)
    op = FORMS[case.form](kind, rules)
    torch.manual_seed(0)
    return op, kind.sample(), reference(kind, op)


def by_audit(case: Planted) -> str:
    return audit_objects(*_build(case))


def judge(case: Planted) -> dict[str, str | None]:
    """Return what the audit and `opcheck` object to. `opcheck` takes no function or module."""
    opcheck = opcheck_objects(*_build(case)[:2]) if case.form == "operator" else None
    return {"audit": by_audit(case), "opcheck": opcheck}
