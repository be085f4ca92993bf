"""Run the checks on an operator, and apply the caller's options to what they find."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from opwright.auditing.binding import bind_all, resolve
from opwright.auditing.checks import CHECKS
from opwright.auditing.compare import Comparer
from opwright.auditing.known import known_departure
from opwright.auditing.report import CRASHED, Finding, Report
from opwright.auditing.state import isolated, quietly
from opwright.auditing.subject import Subject, Watcher
from opwright.auditing.verdicts import Failed, Mismatch, NotRun, Verdict, brief

Names = str | Iterable[str]


def audit(
    op: Any,
    samples: Iterable[Any],
    reference: Callable[..., Any] | None = None,
    *,
    require: Names = (),
    ignore: Names = (),
    only: Names | None = None,
    inductor: bool = False,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Check an operator for the faults that `torch.library.opcheck` passes.

    :param op: A `custom_op`, a `triton_op`, or an overload such as `torch.ops.aten.sin.default`.
    :param samples: A list of argument tuples. A tuple may end with a dict of keyword arguments.
        One plain sample is enough: other layouts, sizes and dtypes are derived from it.
    :param reference: A function of the same arguments that gives the right result.
    :param require: Checks that must pass: if unsupported or not run, they fail.
    :param ignore: Checks whose failure is shown, but accepted.
    :param only: Run just these checks. The report lists the others as not run.
    :param inductor: Also compile with Inductor, which is slow.
    :param seed: Seeds the derived inputs, and a random operator.
    :param rtol: Raises the relative tolerance on values to at least this.
    :param atol: Raises the absolute tolerance on values to at least this.
    :raises TypeError: If `op` is no operator, or `samples` is no list of tuples.
    :raises ValueError: If there is no sample, the operator or the reference refuses one, or an
        option names no check.
    """
    session = Session(
        op,
        samples,
        reference,
        require=require,
        ignore=ignore,
        only=only,
        inductor=inductor,
        seed=seed,
        rtol=rtol,
        atol=atol,
    )
    findings = [session.finding(name) for name in CHECKS]
    return Report(session.operator, findings, str(torch.__version__))


class Session:
    """One audit, whose checks run on demand. Making one runs no kernel."""

    def __init__(
        self,
        op: Any,
        samples: Iterable[Any],
        reference: Callable[..., Any] | None = None,
        *,
        require: Names = (),
        ignore: Names = (),
        only: Names | None = None,
        inductor: bool = False,
        seed: int = 0,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        overload = resolve(op)
        if reference is not None and not callable(reference):
            raise TypeError(f"reference must be a function, but got a {type(reference).__name__}")
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, but got {seed!r}")
        for option, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise ValueError(f"{option} must be a number, 0 or more, but got {value!r}")
        self.operator = overload.name()
        self.require = check_names("require", require)
        self.ignore = check_names("ignore", ignore)
        self.selected = set(CHECKS) - {"inductor"} if only is None else check_names("only", only)
        self.selected |= self.require | ({"inductor"} if inductor else set())
        with isolated():
            calls = bind_all(overload, samples)
        self.subject = Subject(overload, calls, reference, seed, Comparer(rtol, atol))
        self.started = False
        self._aliasing: Failed | None = None
        self._found: dict[str, Finding] = {}

    def watch(self, watcher: Watcher) -> None:
        self.subject.watcher = watcher

    def remember(self, findings: Iterable[Finding]) -> None:
        """Take over what an earlier process found."""
        self._found |= {finding.check: finding for finding in findings}
        self.subject.crashed = {k for k, f in self._found.items() if f.message == CRASHED}

    def start(self) -> None:
        """Run the samples as they were given. An error here is the caller's."""
        if self.started:
            return
        subject = self.subject
        with isolated():
            for sample in subject.samples:
                try:
                    subject.run(sample)
                except Exception as error:
                    if "may not alias any inputs" not in str(error):
                        raise ValueError(
                            f"{subject.op._schema} refuses {sample}: {brief(error, 500)}"
                        ) from error
                    mismatch = Mismatch("outputs in new memory", brief(error))
                    self._aliasing = Failed("an output aliases another tensor", sample, mismatch)
                try:
                    if subject.reference is not None:
                        subject.run_reference(sample)
                except Exception as error:
                    raise ValueError(
                        f"the reference refuses {sample}: {brief(error, 500)}"
                    ) from error
        self.started = True

    def finding(self, name: str) -> Finding:
        self.start()
        if name not in self.selected:
            reason = "slow: ask with inductor=True" if name == "inductor" else "not selected"
            if not (self._aliasing and name == "aliasing"):
                return Finding(name, "not run", reason)
        return self.judge(self._run(name))

    def judge(self, finding: Finding) -> Finding:
        """Apply `require=` and `ignore=`."""
        name = finding.check
        if finding.outcome == "failed" and (reason := known_departure(self.subject.op, name)):
            message = f"{finding.message}; accepted in this PyTorch operator, as {reason}"
            finding = replace(finding, message=message, hint="", ignored=name not in self.require)
        if name in self.require and finding.outcome in ("unsupported", "not run"):
            message = f"required, but {finding.outcome}: {finding.message}"
            finding = replace(finding, outcome="failed", message=message, hint=CHECKS[name].hint)
        if name in self.ignore and finding.outcome == "failed":
            finding = replace(finding, ignored=True)
        return finding

    def _run(self, name: str) -> Finding:
        if name not in self._found:
            check = CHECKS[name]
            try:
                if self._aliasing:
                    raise self._aliasing if name == "aliasing" else NotRun("every call raises")
                if check.needs and self._run(check.needs).outcome != "passed":
                    raise NotRun(f"it needs the {check.needs} check to pass")
                finding = Finding(name, "passed", quietly(lambda: check.run(self.subject)))
            except Verdict as verdict:
                hint = "" if isinstance(verdict, NotRun) else verdict.hint or check.hint
                call = "" if verdict.call is None else str(verdict.call)
                finding = Finding(
                    name, verdict.outcome, verdict.message, hint, call, *verdict.mismatch
                )
            except Exception as error:
                finding = Finding(name, "not run", f"the check itself stopped on {brief(error)}")
            self._found[name] = finding
        return self._found[name]


def check_names(option: str, names: Names) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := sorted(map(repr, chosen - CHECKS.keys())):
        raise ValueError(
            f"{option} names no check: {', '.join(unknown)}. The checks are {', '.join(CHECKS)}"
        )
    return chosen
