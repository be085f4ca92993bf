"""Each judge returns its first objection to an operator, or "" if it has none."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from opwright.auditing.session import Session


def audit_objects(op: Any, sample: Any, reference: Any, emulate: Any = False) -> str:
    """This is `audit` with its defaults, except that it stops at the first failure."""
    session = Session(op, [sample], reference, emulate=emulate)
    for name in session.selected:
        finding = session.finding(name)
        if "the check itself stopped" in finding.message:
            raise RuntimeError(f"the audit has a fault of its own: {finding}")
        if finding.outcome == "failed" or finding.cause:
            return finding.cause or name
    return "" if session.report().ok else "nothing was compared"


def opcheck_objects(op: Any, sample: tuple[Any, ...]) -> str:
    """As its documentation asks, the inputs require grad where the operator has a gradient."""
    if not op._schema.is_mutable:
        sample = pytree.tree_map_only(
            Tensor, lambda t: t.requires_grad_(t.is_floating_point()), sample
        )
    outcomes = torch.library.opcheck(op, sample, raise_exception=False)
    return next((test for test, outcome in outcomes.items() if outcome != "SUCCESS"), "")
