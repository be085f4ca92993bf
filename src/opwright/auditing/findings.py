"""From what each check saw to what the report says: one finding for one cause, and the options."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from opwright.auditing.calls import Changed
from opwright.auditing.checks import CHECKS, Check
from opwright.auditing.checks.emulated import FAULT_HINTS, judge_warnings, kernel_fault
from opwright.auditing.options import Options
from opwright.auditing.oracles.known import known_departure
from opwright.auditing.report import Finding
from opwright.auditing.subject import Subject
from opwright.auditing.target import Target
from opwright.auditing.verdicts import Fault, Inapplicable, NotRun, Verdict, brief

_CRASH_HINT = (
    "Look for a read or write out of bounds, a pointer cast to the wrong dtype, a misaligned "
    "load or a division by zero. Memory that an earlier input corrupted can also crash a later one."
)
_HANG_HINT = (
    "Look for a loop that never ends at this size, or a barrier or lock that some thread never "
    "reaches. If it was only slow, as a first call that compiles can be, raise --timeout."
)
_REFERENCE_HINT = "Fix the reference, or have it raise an error for an input that it cannot take."
_INTERNAL_HINT = (
    "This says nothing about the operator, but the check proves nothing either. If the error is "
    "the audit's own, please report it, and until then accept it with ignore=."
)


@dataclass(frozen=True)
class Result:
    """What one check saw, before it is set against the others."""

    finding: Finding
    suspects: tuple[str, ...] = ()
    """The checks that would explain this result, if they failed."""
    is_fault: bool = False
    is_fatal: bool = False
    """Whether inputs of the check's kind must not be tried again."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Result":
        finding = Finding.from_json(fields["finding"])
        return cls(finding, tuple(fields["suspects"]), fields["is_fault"], fields["is_fatal"])


def owners(changes: tuple[Changed, ...]) -> list[Check]:
    """Return the checks that are about these changes, in the order in which those were made."""
    return [check for change in changes for check in CHECKS.values() if check.owns == change]


def of_verdict(check: Check, target: Target, verdict: Verdict, notes: tuple[str, ...]) -> Result:
    hint = "" if isinstance(verdict, NotRun) else verdict.hint or check.hint_for(target)
    if isinstance(verdict, Fault):
        hint = FAULT_HINTS[verdict.kind]
    call = "" if verdict.call is None else str(verdict.call)
    finding = Finding(
        check.name, verdict.outcome, verdict.message, hint, call, *verdict.mismatch, notes=notes
    )
    if verdict.outcome != "failed":
        unchecked = () if isinstance(verdict, Inapplicable) else (verdict.message,)
        return Result(replace(finding, unchecked=unchecked))
    suspects = owners(verdict.changes) if check.about_values or isinstance(verdict, Fault) else []
    suspects = suspects if isinstance(verdict, Fault) else [*check.follows, *suspects]
    names = tuple(suspect.name for suspect in suspects if suspect is not check)
    return Result(finding, names, is_fault=isinstance(verdict, Fault))


def of_error(check: Check, error: Exception) -> Result:
    message = f"the check itself stopped on {brief(error, 500)}"
    return Result(Finding(check.name, "failed", message, _INTERNAL_HINT, compared=False))


@dataclass(frozen=True)
class Crash:
    """A step after which the process could not go on."""

    check: str
    call: str
    ending: str
    by_reference: bool
    on_sample: bool
    hung: bool = False


def of_crash(crash: Crash) -> Result:
    who = "the reference" if crash.by_reference else "the kernel"
    message = f"{who} did not return" if crash.hung else f"{who} crashed the process"
    hint = _REFERENCE_HINT if crash.by_reference else _HANG_HINT if crash.hung else _CRASH_HINT
    expected = "a result, or an error"
    finding = Finding(crash.check, "failed", message, hint, crash.call, expected, crash.ending)
    return Result(finding, is_fatal=True)


class Judge:
    def __init__(self, subject: Subject, options: Options, result: Callable[[str], Result]) -> None:
        self.subject, self.target, self.options = subject, subject.target, options
        self.result = result
        """`result` runs a check, if it has not run."""

    def finding(self, name: str) -> Finding:
        own = self._own(name)
        finding = own.finding
        if cause := self._cause(name, own):
            message = f"it cannot be judged until the {cause} check passes"
            finding = Finding(name, "not run", message, cause=cause)
        elif own.suspects and finding.outcome == "not run":
            finding = replace(finding, cause=next(filter(self._stands, own.suspects), ""))
        return self._with_options(finding)

    def _own(self, name: str) -> Result:
        """A fault that the emulator found, in whichever check, is a finding of its own."""
        result = self.result(name)
        if name == kernel_fault.name and result.finding.outcome != "not run":
            seen = (self.result(other) for other in CHECKS if not self.options.left_out(other))
            faults = [fault for fault in (result, *seen) if fault.is_fault]
            unexplained = [fault for fault in faults if not self._explanation(fault)]
            if faults:
                fault = (unexplained or faults)[0]
                return replace(fault, finding=replace(fault.finding, check=name))
            failure, notes = judge_warnings(self.subject.warnings)
            if failure:
                return of_verdict(kernel_fault, self.target, failure, ())
            return replace(
                result, finding=replace(result.finding, notes=result.finding.notes + notes)
            )
        return result

    def _cause(self, name: str, result: Result) -> str:
        if result.finding.outcome != "failed" or result.is_fatal:
            return ""
        if explanation := self._explanation(result):
            return self.finding(explanation).cause or explanation
        if result.is_fault and name != kernel_fault.name and self._stands(kernel_fault.name):
            return kernel_fault.name
        return ""

    def _explanation(self, result: Result) -> str:
        """Return a suspect that failed for a reason of its own."""
        plain = (s for s in result.suspects if self._counts(s) and not self.result(s).is_fault)
        return next(filter(self._stands, plain), "")

    def _counts(self, name: str) -> bool:
        """A failure that is left out or accepted must not hide another."""
        hidden = self.options.left_out(name) or name in self.options.ignore
        return not hidden and not known_departure(self.target, name)

    def _stands(self, name: str) -> bool:
        own = self._own(name) if self._counts(name) else None
        return own is not None and own.finding.outcome == "failed"

    def _with_options(self, finding: Finding) -> Finding:
        name, require = finding.check, self.options.require
        is_theirs = finding.outcome == "failed" and finding.hint != _INTERNAL_HINT
        if is_theirs and (reason := known_departure(self.target, name)):
            message = f"{finding.message}; accepted in this PyTorch operator, as {reason}"
            finding = replace(finding, message=message, hint="", ignored=name not in require)
        in_part = finding.outcome == "passed" and finding.compared and finding.unchecked
        if name in require and (in_part or finding.outcome in ("unsupported", "not run")):
            message = f"required, but {finding.outcome}: {finding.message}"
            if in_part:
                message = f"required, but passed only in part: {finding.unchecked[0]}"
            hint = "" if finding.cause else CHECKS[name].hint_for(self.target)
            finding = replace(
                finding, outcome="failed", message=message, hint=hint, cause="", unchecked=()
            )
        if name in self.options.ignore and finding.outcome == "failed":
            finding = replace(finding, ignored=True)
        return finding
