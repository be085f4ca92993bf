"""What the check.py of each exercise uses."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opwright import emulator
from opwright.auditing.runner import audit


class Wrong(Exception):
    """The reader's file is not right, for this reason."""


def passes(
    checks: list[str], op: Any, sample: tuple[Any, ...], reference: Any, **options: Any
) -> str:
    """Audit with these checks. Each must pass, and leave nothing unchecked or noted."""
    report = audit(op, [sample], reference, only=checks, require=checks, **options)
    failures = sorted(report.failures, key=lambda finding: bool(finding.cause))
    if doubts := failures or [finding for finding in report.findings if finding.notes]:
        # The reader has no options of the audit's to set, and no reference to change.
        sentences = re.split(r"(?<=\.) ", doubts[0].hint)
        hint = " ".join(each for each in sentences if not re.search(r"\w=|reference", each))
        message = doubts[0].message.removeprefix("required, but unsupported: ")
        raise Wrong(str(replace(doubts[0], message=message, hint=hint)))
    return f"It passes these checks of the audit: {', '.join(checks)}."


def unwritten(*shape: int) -> Tensor:
    """Room for a result, in which `expect` notices an element that the kernel has left out."""
    return torch.full(shape, math.nan)


@contextlib.contextmanager
def trying(case: str) -> Iterator[list[emulator.Launch]]:
    """Count the block's launches, and say in an error which case it was."""
    try:
        with emulator.count() as launches:
            yield launches
    except (Wrong, RuntimeError) as error:
        error.add_note(f"The check used {case}.")
        raise


def expect(name: str, actual: Tensor, expected: Tensor) -> None:
    wrong = (~torch.isclose(actual, expected.to(actual.dtype), rtol=1e-4, atol=1e-4)).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        found = "was never set, or is NaN" if actual[at].isnan() else f"is {actual[at]:.6g}"
        raise Wrong(
            f"{name}{list(at) or ''} {found}, but should be {expected[at]:.6g}."
            + f" Wrong elements: {len(wrong):,} of {actual.numel():,}." * (actual.numel() > 1)
        )


def shares_the_work(launch: emulator.Launch, most: int, space: str = "global") -> None:
    """A thread that does the work of many runs many requests, each with one lane."""
    requests = sum(line.requests for line in launch.lines if line.space == space)
    if requests > most:
        raise Wrong(
            f"The result is right, but the threads do not share the work: their warps make "
            f"{requests:,} requests to {space} memory, and the limit is {most:,}.\n\n{launch}"
        )


def reads_all_of(x: Tensor, launches: list[emulator.Launch]) -> None:
    if (loaded := sum(launch.loads.bytes for launch in launches)) < x.nbytes:
        raise Wrong(
            f"Triton kernels load {loaded:,} of the input's {x.nbytes:,} bytes, and not all."
        )
