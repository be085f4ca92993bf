"""Every check that these modules declare, in the order of a report."""

from opwright.auditing.checks import (
    arguments,
    backward,
    backward_fakes,
    batching,
    beyond_backward,
    compilers,
    contracts,
    dtypes,
    edge_cases,
    emulated,
    fakes,
    forward_mode,
    offsets,
    results,
    sizes,
    tape,
    tuning,
)
from opwright.auditing.checks.declaring import PURPOSES, Check

__all__ = ["CHECKS", "PURPOSES", "Check"]

_RESULTS = (results, sizes, dtypes, contracts, edge_cases, arguments, fakes)
_TRANSFORMS = (backward, tape, backward_fakes, beyond_backward, forward_mode, batching, compilers)

CHECKS: dict[str, Check] = {
    value.name: value
    for module in (*_RESULTS, *_TRANSFORMS, offsets, tuning, emulated)
    for value in vars(module).values()
    if isinstance(value, Check)
}
