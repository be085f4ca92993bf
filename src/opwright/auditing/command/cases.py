"""Read the cases that `MODULE:NAME` names."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

_CASE = "(op, samples), (op, samples, reference) or a dict of audit's arguments"


def load_cases(target: str) -> list[dict[str, Any]]:
    """Return the arguments of `audit` for each case, or raise ValueError."""
    module_name, _, name = target.rpartition(":")
    if not module_name or not name:
        raise ValueError(f"expected MODULE:NAME, such as my_cases:CASES, but got {target!r}")
    if module_name.endswith(".py") and not Path(module_name).is_file():
        raise ValueError(f"there is no file {module_name}")
    try:
        module = _import(module_name)
    except (Exception, SystemExit) as error:
        raise _explained(f"cannot import {module_name}", error) from error
    if not hasattr(module, name):
        where = getattr(module, "__file__", None)
        raise ValueError(f"module {module_name} has no name {name}" + f" ({where})" * bool(where))

    cases = getattr(module, name)
    try:
        if inspect.isfunction(cases):
            cases = cases()
        if inspect.isgenerator(cases):
            cases = list(cases)
    except (Exception, SystemExit) as error:
        raise _explained(f"cannot get the cases from {target}", error) from error
    if isinstance(cases, Mapping) or (isinstance(cases, tuple) and cases and callable(cases[0])):
        cases = [cases]
    if not isinstance(cases, list | tuple) or not cases:
        raise ValueError(f"{target} must be a list of cases, each {_CASE}, but is {cases!r}")
    return [_as_arguments(case) for case in cases]


def _import(name: str) -> ModuleType:
    if not name.endswith(".py"):
        return importlib.import_module(name)
    path = Path(name).resolve()
    # A file such as json.py must neither be taken for the module of that name, nor hide it.
    shadows = path.stem in sys.stdlib_module_names or not path.stem.isidentifier()
    if not shadows and (found := importlib.util.find_spec(path.stem)):
        shadows = not found.origin or Path(found.origin).resolve() != path
    sys.path.insert(len(sys.path) if shadows else 0, str(path.parent))
    spec = importlib.util.spec_from_file_location("audited_cases" if shadows else path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _explained(what: str, error: BaseException) -> ValueError:
    """Print the part of the traceback that lies in the caller's code, and name the error."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(
        ("opwright.", "importlib")
    ):
        entry = entry.tb_next
    if entry or isinstance(error, SyntaxError):
        traceback.print_exception(type(error), error, entry)
    return ValueError(f"{what}: {type(error).__name__}: {error}")


def _as_arguments(case: Any) -> dict[str, Any]:
    if isinstance(case, list | tuple) and len(case) in (2, 3):
        return dict(zip(("op", "samples", "reference"), case, strict=False))
    if not isinstance(case, Mapping):
        raise ValueError(f"a case must be {_CASE}, but got a {type(case).__name__}")
    return dict(case)
