"""One audit, whose checks run on demand."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from opwright import events
from opwright.auditing import findings
from opwright.auditing.calls import Call
from opwright.auditing.checks import CHECKS, Check
from opwright.auditing.checks.contracts import aliasing, aliasing_failure
from opwright.auditing.checks.emulated import TF32_NOTE, kernel_fault
from opwright.auditing.discovery import discover
from opwright.auditing.findings import Crash, Judge, Result
from opwright.auditing.inputs.binding import bind_all
from opwright.auditing.messages import GPU_LOST
from opwright.auditing.options import Options, check_known
from opwright.auditing.oracles.compare import Comparer
from opwright.auditing.report import Finding, Report
from opwright.auditing.state import isolated, quietly
from opwright.auditing.subject import Run, Step, Subject
from opwright.auditing.target import resolve
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Crashed, Failed, Fault, Refused, Uncompared, Verdict, brief
from opwright.emulator.faults import BuildError
from opwright.emulator.news import Effort, Interpreted, Waived
from opwright.emulator.session import emulate
from opwright.emulator.state import tuning
from opwright.emulator.waiving import waive


class Working(NamedTuple):
    """An event: the session starts or stops calling its operator."""

    session: "Session"
    starts: bool


class Checked(NamedTuple):
    """An event: a check has ended. The options, and other checks, may yet change its finding."""

    session: "Session"
    result: Result


class Judged(NamedTuple):
    """An event: the user is given this finding."""

    session: "Session"
    finding: Finding


class Session:
    """Making one runs no kernel."""

    def __init__(
        self,
        op: Any,
        samples: Iterable[Any] | Callable[..., Any],
        reference: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        self.target = resolve(op)
        if reference is not None and not callable(reference):
            raise TypeError(f"reference must be a function, but got a {type(reference).__name__}")
        self.options = Options(**options)
        with isolated():
            bound = bind_all(self.target, samples, self.options.seed)
        self._makers = [maker for _, maker in bound]
        calls = _labelled([call for call, _ in bound], self.options, self.target.op is not None)
        self.subject = Subject(self.target, calls, reference, self.options.seed)
        self.operator = self.target.name
        self.selected = [name for name in CHECKS if not self.options.left_out(name)]

        self.results: dict[str, Result] = {}
        self.running: Check | None = None
        self.halted_by = ""
        """The check whose failure keeps all those that have not run from running."""
        self.crash: Crash | None = None
        """What made this process unable to go on. A new one can, with `resume_after`."""
        self.trial: Trial | None = None
        self._judge = Judge(self.subject, self.options, self._result)
        self._emulator = self.options.emulator()
        self._tuned: dict[Any, Any] = {}
        self._tf32_kernel = ""
        self._waived: set[Waived] = set()

    def report(self) -> Report:
        for name in self.selected:  # A later check's crash may be blamed on an earlier one.
            self._result(name)
        return Report(self.operator, list(map(self.finding, CHECKS)), str(torch.__version__))

    def finding(self, name: str) -> Finding:
        finding = self._finding(name)
        events.send(Judged(self, finding))
        return finding

    def _finding(self, name: str) -> Finding:
        self.start()
        reason = self.options.left_out(name)
        fatal = name == self.halted_by or (name in self.results and self.results[name].is_fatal)
        if reason and not fatal:
            return Finding(name, "not run", reason)
        finding = self._judge.finding(name)
        if name == kernel_fault.name:
            waived = sorted(
                f"a fault is waived: {each.kind} at {each.line}" for each in self._waived
            )
            finding = replace(finding, notes=(*finding.notes, *waived))
        # Accepting this failure would accept all the checks that it kept from running.
        return replace(finding, ignored=False) if name == self.halted_by else finding

    def remember(self, results: Iterable[Result]) -> None:
        """Take over what an earlier process found."""
        for result in results:
            self.results[result.finding.check] = result
            if result.is_fatal and (owned := CHECKS[result.finding.check].owns):
                self.subject.avoided.add(owned)

    def resume_after(self, crash: Crash) -> None:
        """Take over the crash that ended the last process, and go on where that is safe."""
        earlier = [result.finding for result in self.results.values() if result.is_fatal]
        # Later checks start from the same inputs, so each would only crash in the same way.
        if repeated := [
            f.check for f in earlier if crash.check == f.check or crash.call == f.input
        ]:
            self.halted_by = repeated[0]
            return
        result = findings.of_crash(crash)
        self.remember([result])
        (self._halt if crash.on_sample else self._keep)(result)

    def to_blame(self, call: Call, step: Step) -> str:
        """Return the check that fails if this step crashes."""
        blamed = findings.owners(call.changes) if step != "check" else []
        check = blamed[-1] if blamed else self.running
        return check.name if check else (self.selected or list(CHECKS))[0]

    def start(self) -> None:
        """Run the samples as they were given. A refusal here is the caller's error."""
        if self.trial or self.halted_by:
            return
        had_triton = self._interprets()
        try:
            self._within(self._first_calls)
        except Refused as refusal:
            if self._interprets() and not had_triton:  # The operator imported it only just now.
                return self.start()
            if not (failure := aliasing_failure(refusal)):
                who = self.target.schema or self.operator
                message = f"{who} refuses {refusal.call}: {brief(refusal.error, 500)}"
                raise ValueError(message) from refusal.error
            self._halt(findings.of_verdict(aliasing, self.target, failure, ()))
        except Fault as fault:
            self._halt(findings.of_verdict(kernel_fault, self.target, fault, ()))
        except Crashed as crash:
            self._crashed(crash)
        except BuildError as error:
            raise ValueError(f"the emulator cannot build {self.operator}: {error}") from error

    def _interprets(self) -> bool:
        """Whether a Triton kernel would need the emulator. Triton cannot launch on CPU tensors, and
        its plain interpreter checks nothing."""
        tensors = [t for sample in self.subject.samples for t in sample.tensors.values()]
        on_cpu = all(t.is_cpu for t in tensors) if tensors else not torch.cuda.is_available()
        return "triton" in sys.modules and (on_cpu or os.environ.get("TRITON_INTERPRET") == "1")

    def _first_calls(self) -> None:
        subject, options = self.subject, self.options
        runs: list[Run] = []
        emulated = False
        for number, sample in enumerate(subject.samples):
            subject.announce(sample)
            with events.collected(Effort) as efforts:
                run = subject.record(sample)
            emulated |= any(effort.launches for effort in efforts)
            try:
                run = run if self.target.op else discover(subject, run, options.mutates)
                if subject.reference is not None:
                    subject.run_reference(run.call)
            except Refused as refusal:
                message = f"the reference refuses {sample}: {brief(refusal.error, 500)}"
                raise ValueError(message) from refusal.error
            subject.samples[number] = run.call
            runs.append(run)
        if options.emulate and not emulated:
            raise ValueError(
                f"emulate was asked for, but {self.operator} launched no CUDA or Triton kernel in "
                "the emulator. Give it CPU tensors, see that they take no CPU branch, and name the "
                "folder of any CUDA sources"
            )
        compare, trains = Comparer(options.rtol, options.atol), options.purpose != "inference"
        compiles = not options.eager_only
        self.trial = Trial(subject, self._makers, compare, runs, trains, compiles, emulated)

    def _within(self, work: Callable[[], Any]) -> Any:
        def emulating() -> Any:
            with contextlib.ExitStack() as stack:
                if self._emulator is not None or self._interprets():
                    stack.enter_context(emulate(**self._emulator or {}))
                stack.enter_context(events.listening(Interpreted, self._note_tf32))
                for kind, line in self.options.waive:
                    stack.enter_context(waive(kind, line))  # type: ignore[arg-type]
                stack.enter_context(events.listening(Waived, self._waived.add))
                stack.enter_context(tuning(self._tuned))
                return work()

        events.send(Working(self, starts=True))
        try:
            return quietly(emulating)
        finally:
            events.send(Working(self, starts=False))

    def _note_tf32(self, launch: Interpreted) -> None:
        self._tf32_kernel = launch.function.__name__ if launch.rounds_to_tf32 else self._tf32_kernel

    def _result(self, name: str) -> Result:
        self.start()
        check = CHECKS[name]
        if check.operators_only and not self.target.op and name not in self.results:
            return Result(Finding(name, "not run", "it applies only to a registered operator"))
        if name not in self.results and not self.halted_by:
            if check.needs and self._result(check.needs.name).finding.outcome != "passed":
                reason = f"it needs the {check.needs.name} check to pass"
                self._keep(Result(Finding(name, "not run", reason), (check.needs.name,)))
            elif not self.halted_by:
                self._run(check)
        if name not in self.results:
            reason = f"it cannot run until the {self.halted_by} check passes"
            return Result(Finding(name, "not run", reason, cause=self.halted_by))
        return self.results[name]

    def _run(self, check: Check) -> None:
        trial = self.trial
        assert trial is not None
        self.running = check
        trial.begin(check.traces)
        self.subject.announce(trial.samples[0])

        def work() -> str:
            try:
                return check.run(trial)
            finally:
                self.subject.confirm_alive()

        try:
            message = self._within(work)
            notes, compared = tuple(trial.notes), not isinstance(message, Uncompared)
            finding = Finding(check.name, "passed", str(message), notes=notes, compared=compared)
            self._keep(Result(replace(finding, unchecked=tuple(trial.unchecked))))
        except Verdict as verdict:
            if self._tf32_kernel and type(verdict) is Failed and check.about_values:
                trial.note(TF32_NOTE.format(self._tf32_kernel))
            self._keep(findings.of_verdict(check, self.target, verdict, tuple(trial.notes)))
        except Crashed as crash:
            self._crashed(crash)
        except Exception as error:
            if GPU_LOST.search(str(error)):  # The audit's own code was the first to notice.
                self._crashed(Crashed(self.subject.current, error, False, False))
            else:
                self._keep(findings.of_error(check, error))

    def _crashed(self, error: Crashed) -> None:
        blamed = self.to_blame(error.call, "kernel" if error.in_forward else "check")
        self.crash = Crash(blamed, str(error.call), str(error), error.by_reference, not self.trial)
        self.results[blamed], self.halted_by = findings.of_crash(self.crash), blamed

    def _halt(self, result: Result) -> None:
        self.halted_by = result.finding.check
        self._keep(result)

    def _keep(self, result: Result) -> None:
        self.results[result.finding.check] = result
        events.send(Checked(self, result))


def _labelled(calls: list[Call], options: Options, is_operator: bool) -> list[Call]:
    """Mark the arguments that the options name."""
    if is_operator and options.mutates is not None:
        raise ValueError("mutates is for functions: an operator's schema says what it writes")
    tensors = dict.fromkeys(c.slots[i].argument for c in calls for i in c.tensors)
    check_known("mutates", options.mutates or (), tensors, "tensor argument")
    for option, field in (("no_grad", "no_grad"), ("keep_dtype", "keeps_dtype")):
        names = getattr(options, option)
        check_known(option, names, tensors, "tensor argument")
        calls = [
            call.relabel(
                (i for i in call.tensors if call.slots[i].argument in names), **{field: True}
            )
            for call in calls
        ]
    return calls
