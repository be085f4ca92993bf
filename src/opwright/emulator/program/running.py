"""Runs a script or a module as `python` does."""

import builtins
import os
import pkgutil
import re
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType


def prepare(argv: list[str], is_module: bool) -> None:
    sys.argv = list(argv)
    if not is_module and pkgutil.get_importer(argv[0]):  # a folder or a zip file
        sys.path[: 0 if sys.flags.safe_path else 1] = [os.path.abspath(argv[0])]
    elif not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else str(Path(argv[0]).resolve().parent)


def run(target: str, is_module: bool) -> int:
    """Return the exit status, unless the program raises SystemExit."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    try:
        if is_module:
            run_module(target)
        elif pkgutil.get_importer(target):
            run_module("__main__", alter_argv=False)
        else:
            path = os.path.abspath(target)
            vars(main).update(__file__=path, __loader__=SourceFileLoader("__main__", path))
            exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    except (Exception, KeyboardInterrupt) as error:
        if re.search("CUDA driver version is insufficient|[Nn]o CUDA(-capable| GPUs)", str(error)):
            error.add_note("The last call above goes to CUDA itself, and is not emulated.")
        _hide_our_frames(error, set())
        sys.excepthook(type(error), error, error.__traceback__)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _hide_our_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    error.__traceback__ = _theirs(error.__traceback__)
    _hide_our_frames(error.__cause__, seen)
    _hide_our_frames(error.__context__, seen)


def _theirs(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        module = str(entry.tb_frame.f_globals.get("__name__"))
        if not f"{module}.".startswith(("opwright.emulator.", "runpy.")):
            entry.tb_next, kept = kept, entry
    return kept
