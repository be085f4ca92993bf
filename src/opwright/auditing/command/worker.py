"""The process in which `opwright audit` runs operators. It logs each step before it takes it."""

import ctypes
import inspect
import json
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from opwright import events
from opwright.auditing.command.cases import load_cases
from opwright.emulator.faults import BuildError

if TYPE_CHECKING:
    from opwright.auditing.session import Session

Emit = Callable[..., None]


def open_session(case: dict[str, Any], options: dict[str, Any]) -> "Session":
    """Add the command line's options to the case's own."""
    from opwright.auditing.options import as_names
    from opwright.auditing.runner import audit
    from opwright.auditing.session import Session

    merged = {**case, **options}
    if "waive" in case and "waive" in options:
        merged["waive"] = [*case["waive"], *options["waive"]]
    for name in {"require", "ignore"} & case.keys() & options.keys():
        merged[name] = as_names(name, case[name]) | set(options[name])
    inspect.signature(audit).bind(**merged)
    return Session(**merged)


def work(job: dict[str, Any], emit: Emit) -> None:
    # The cases come first: their module may set a variable that torch reads on import.
    emulator = job["emulator"]
    if emulator is not None:
        from opwright.emulator.program import setting_up

        setting_up.add_gpus(1)
    # A pybind11 module must be there to be imported, and an operator must be defined to be served.
    built = emulator and (emulator["csrc"] or emulator["package"])
    is_imported = emulator and (emulator["module"] or (emulator["package"] or {}).get("path"))
    if emulator and (is_imported or not built):
        setting_up.add_kernels(**emulator)
    cases = load_cases(job["target"])
    if built and not is_imported:
        setting_up.add_kernels(**emulator)

    sessions = []
    for number, case in enumerate(cases):
        try:
            sessions.append(open_session(case, job["options"]))
        except (TypeError, ValueError) as error:
            raise ValueError(f"in case {number}: {error}" if len(cases) > 1 else error) from error
    samples = [sample for session in sessions for sample in session.subject.samples]
    devices = {t.device.type for sample in samples for t in sample.tensors.values()}
    if built and devices == {"cpu"}:  # a factory has no tensors
        raise ValueError('no sample is on the GPU, so no CUDA kernel would run. Pass device="cuda"')
    emit(cases=len(sessions))
    for session in sessions[job["done"] :]:
        if not _audit(session, job.pop("results", []), job.pop("crash", None), emit):
            return
    emit(done=True)


def _audit(
    session: "Session", earlier: list[Any], crash: dict[str, Any] | None, emit: Emit
) -> bool:
    """Emit the report. Return False if the audit has to go on in a new process."""
    from opwright.auditing import findings
    from opwright.auditing.session import Checked
    from opwright.auditing.subject import Stepping

    def keep(event: Checked) -> None:
        if event.session is session:
            emit(result=asdict(event.result))

    def announce(event: Stepping) -> None:
        if event.subject is not session.subject:
            return
        call, step, check = event.call, event.step, session.running
        emit(
            operator=session.operator,
            running=check.name if check else "samples",
            check=session.to_blame(call, step),
            call=str(call),
            by_reference=step == "reference",
            on_sample=session.trial is None,
            slow=bool(check and check.compiles and step == "check"),
        )

    session.remember(map(findings.Result.from_json, earlier))
    with events.listening(Checked, keep), events.listening(Stepping, announce):
        if crash is not None:
            session.resume_after(findings.Crash(**crash))
        report = session.report()
    if session.crash:
        emit(restart=asdict(session.crash))
        return False
    emit(report=asdict(report))
    return True


def main() -> None:
    job = json.load(sys.stdin)
    if sys.platform == "linux":  # Die with the command, even if that is killed outright.
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    with open(sys.argv[1], "a", buffering=1, encoding="utf-8") as log:

        def emit(**event: Any) -> None:
            log.write(json.dumps(event) + "\n")

        def watch(name: str, arguments: object) -> None:
            if name == "import" and not log.closed:
                emit(importing=True)

        # PyTorch imports much of itself in the middle of a first call, which can take seconds.
        sys.addaudithook(watch)
        try:
            work(job, emit)
        except (ValueError, BuildError) as error:
            emit(error=str(error))


if __name__ == "__main__":
    main()
