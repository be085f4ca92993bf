# Support file: `opwright update` replaces it, unless you have edited it.
"""Chooses where the Triton kernels run, and adds where they ran to the end of pytest's report."""

import contextlib
import dis
import functools
import importlib.util
import inspect
import itertools
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

if not (_PACKAGE := importlib.util.find_spec("extension_triton")):
    raise ModuleNotFoundError('extension_triton is not installed. Run `pip install -e ".[test]"`.')

# Triton reads TRITON_INTERPRET at import, and our package imports Triton, so run _gpu.py by path.
# Set the variable yourself to use the interpreter on a machine with a GPU.
_GPU = Path(_PACKAGE.origin).with_name("_gpu.py")
UNUSABLE_GPU = torch.cuda.is_available() and runpy.run_path(str(_GPU))["lacks_kernels"]()
if UNUSABLE_GPU or not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def note_launches(request):
    """Record the kernels that a test launches. An operator may have a branch that launches none."""
    if not importlib.util.find_spec("triton"):
        yield
        return
    from triton import JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    launched = set()

    def watched(run, place):
        @functools.wraps(run)
        def launch(kernel, /, *args, **kwargs):
            result = run(kernel, *args, **kwargs)
            if not kwargs.get("warmup"):  # a warmup call only compiles
                launched.add((_name(kernel.fn), place))
            return result

        return launch

    with contextlib.ExitStack() as stack:
        for kind, place in [(JITFunction, "cuda"), (InterpretedFunction, "cpu")]:
            stack.enter_context(mock.patch.object(kind, "run", watched(kind.run, place)))
        yield
    request.node.user_properties += [("ran", fact) for fact in launched]


def _name(function):
    return f"{function.__module__}.{function.__name__}"


def _names_used(function):
    """Yield the names of what `function` may call. `tl.sigmoid` does not count as `sigmoid`."""
    for one, following in itertools.pairwise(dis.get_instructions(function)):
        if one.opname == "LOAD_GLOBAL":
            yield one.argval
            owner = getattr(function.__globals__.get(one.argval), "__name__", "").split(".")[0]
            if following.opname in ("LOAD_ATTR", "LOAD_METHOD") and owner != "triton":
                yield following.argval


def _kernels():
    """Return the names of the package's Triton functions, except helpers that others call."""
    from triton.runtime import KernelInterface

    importlib.import_module("extension_triton")
    modules = [m for name, m in sys.modules.items() if name.split(".")[0] == "extension_triton"]
    functions = set()
    for value in (value for module in modules for value in vars(module).values()):
        if isinstance(value, KernelInterface):
            while not inspect.isfunction(value):
                value = value.fn
            functions.add(value)
    called = {name for function in functions for name in _names_used(function)}
    ours = (f for f in functions if f.__module__.split(".")[0] == "extension_triton")
    return {_name(f) for f in ours if f.__name__ not in {*called, "read_scalar"}}


def _facts(reporter, kind):
    """Return the values that passing tests recorded in `user_properties` under the name `kind`."""
    passed = {report.nodeid for report in reporter.stats.get("passed", [])}
    # Read the teardown reports: only they include what fixtures recorded during teardown.
    reports = [report for report in reporter.stats.get("", []) if report.nodeid in passed]
    return {tuple(value) for r in reports for name, value in r.user_properties if name == kind}


def pytest_terminal_summary(terminalreporter):
    if not importlib.util.find_spec("triton"):
        terminalreporter.write_line("Triton kernels: not built, because Triton is not installed")
        return
    ran, states = _facts(terminalreporter, "ran"), []
    places = {place for _, place in ran}
    if "cuda" in places:
        states.append(f"ran on a GPU ({torch.cuda.get_device_name()})")
    if "cpu" in places:
        states.append("ran on the CPU (interpreted)")
    if targets := {target for _, target in _facts(terminalreporter, "compiled")}:
        states.append(f"compiled for {', '.join(sorted(targets))}")

    if UNUSABLE_GPU:
        terminalreporter.write_line(f"The GPU was not used, because {UNUSABLE_GPU}")
    missed = sorted(name.rpartition(".")[2] for name in _kernels() - {name for name, _ in ran})
    # The workflow publishes only if this line says "none".
    terminalreporter.write_line(f"Not run by any test that passed: {', '.join(missed) or 'none'}")
    terminalreporter.write_line(f"Triton kernels: {'; '.join(states) or 'not run'}")
