"""The process in which `opwright audit` runs operators. It logs each step before it takes it."""

import importlib
import inspect
import json
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opwright.auditing.report import Finding

if TYPE_CHECKING:
    from opwright.auditing.runner import Session

Emit = Callable[..., None]

_CASE = "(op, samples), (op, samples, reference) or a dict of audit's arguments"


def load_cases(target: str) -> list[Any]:
    module_name, _, name = target.rpartition(":")
    if not module_name or not name:
        raise ValueError(f"expected MODULE:NAME, such as my_cases:CASES, but got {target!r}")
    if module_name.endswith(".py"):
        path = Path(module_name).resolve()
        if not path.is_file():
            raise ValueError(f"there is no file {module_name}")
        sys.path.insert(0, str(path.parent))
        module_name = path.stem
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc()
        raise ValueError(f"cannot import {module_name}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise ValueError(f"module {module_name} has no name {name}")

    cases = getattr(module, name)
    if inspect.isfunction(cases) and not inspect.signature(cases).parameters:
        cases = cases()
    if inspect.isgenerator(cases):
        cases = list(cases)
    if isinstance(cases, Mapping) or (isinstance(cases, tuple) and cases and callable(cases[0])):
        return [cases]
    if not isinstance(cases, list | tuple) or not cases:
        raise ValueError(f"{target} must be a list of cases, each {_CASE}, but is {cases!r}")
    return list(cases)


def open_session(case: Any, options: dict[str, Any]) -> "Session":
    """Add the command line's options to the case's own."""
    from opwright.auditing.runner import Session, audit, check_names

    if isinstance(case, list | tuple) and len(case) in (2, 3):
        case = dict(zip(("op", "samples", "reference"), case, strict=False))
    if not isinstance(case, Mapping):
        raise ValueError(f"a case must be {_CASE}, but got a {type(case).__name__}")
    merged = {**case, **options}
    for name in {"require", "ignore"} & case.keys() & options.keys():
        merged[name] = check_names(name, case[name]) | set(options[name])
    inspect.signature(audit).bind(**merged)
    return Session(**merged)


def work(job: dict[str, Any], emit: Emit) -> None:
    # The cases come first: their module may set a variable that torch reads on import.
    try:
        cases = load_cases(job["target"])
        sessions = [open_session(case, job["options"]) for case in cases]
    except Exception as error:
        emit(error=str(error))
        return

    import torch

    from opwright.auditing.checks import CHECKS

    operators = [session.operator for session in sessions]
    emit(operators=operators, checks=list(CHECKS), torch=str(torch.__version__))
    for case, session in enumerate(sessions):
        found = job["found"].get(str(case), {})
        session.remember(Finding(**fields) for fields in found.values())
        for check in [name for name in CHECKS if name not in found]:
            announce = partial(_announce, emit, session, case, check)
            session.watch(announce)
            announce(session.subject.samples[0], None)
            try:
                emit(case=case, finding=asdict(session.finding(check)))
            except ValueError as error:
                emit(error=str(error))
                return
    emit(done=True)


def _announce(
    emit: Emit, session: "Session", case: int, running: str, call: object, blamed: str | None
) -> None:
    check = blamed or running
    ignored = session.started and check in session.ignore
    emit(case=case, check=check, input=str(call), on_sample=not session.started, ignored=ignored)


def main() -> None:
    job = json.load(sys.stdin)
    with open(sys.argv[1], "a", buffering=1, encoding="utf-8") as log:
        work(job, lambda **event: print(json.dumps(event), file=log))


if __name__ == "__main__":
    main()
