"""Every check that these modules declare, in the order of a report."""

from opwright.auditing.checks import (
    backward,
    batching,
    compilers,
    contracts,
    dtypes,
    edge_cases,
    emulated,
    fakes,
    forward_mode,
    results,
    sizes,
    tape,
)
from opwright.auditing.checks.declaring import PURPOSES, Check

__all__ = ["CHECKS", "PURPOSES", "Check"]

_RESULTS = (results, sizes, dtypes, contracts, edge_cases, fakes)
_TRANSFORMS = (backward, tape, forward_mode, batching, compilers)

CHECKS: dict[str, Check] = {
    value.name: value
    for module in (*_RESULTS, *_TRANSFORMS, emulated)
    for value in vars(module).values()
    if isinstance(value, Check)
}
