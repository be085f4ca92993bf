"""Gives this process, and those that it starts, their emulated GPUs and kernels, for good."""

import argparse
import atexit
import contextlib
import functools
import importlib.util
import inspect
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from opwright.emulator.cuda.given_flags import preprocessor_flags
from opwright.emulator.faults import BuildError
from opwright.emulator.package import description
from opwright.emulator.state import STATE

GPUS = "OPWRIGHT_EMULATED_GPUS"  # how many there are. The templates read it
_UNTIL_EXIT = contextlib.ExitStack()


def add_gpus(gpus: int, reverse: bool = False) -> None:
    STATE.reverse = reverse
    if STATE.gpus:  # `opwright emulate` has started this process, which emulates in its turn
        return
    os.environ[GPUS] = str(gpus)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that nothing runs on a GPU, even if there is one
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # or torch would ask the driver
    os.environ["TRITON_INTERPRET"] = "1"
    from opwright.emulator.device import gpu, native, operators
    from opwright.emulator.program import compilers
    from opwright.emulator.session import interpreting

    gpu.install(gpus)
    operators.install()
    compilers.install()
    atexit.register(_UNTIL_EXIT.close)  # after the program's own threads and exit handlers
    _UNTIL_EXIT.enter_context(interpreting())
    native.install()


def sources_from(given: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `add_kernels`. They have whole paths, since a child may run elsewhere."""
    return {
        "package": description.from_options(given),
        "csrc": given.csrc and str(Path(given.csrc).resolve()),
        "flags": [shlex.join(preprocessor_flags([given.flags]))],
        "module": given.pybind,
    }


def add_kernels(
    package: description.Package | None, csrc: str | None, flags: list[str], module: str | None
) -> None:
    from opwright import internals
    from opwright.emulator.cuda.project import serving
    from opwright.emulator.package import importing

    if package:
        # The project's own Python comes before an installed copy, and gets no __pycache__.
        sys.path[1:1] = package["path"]
        path = [*package["path"], os.environ.get("PYTHONPATH", "")]
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, path)))
        sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
        return importing.install(package)

    def namespaces() -> set[str]:
        return {name.partition("::")[0] for name in internals.operator_names()}

    before = namespaces()
    if csrc:
        _UNTIL_EXIT.enter_context(serving(Path(csrc).resolve(), flags, (), module, on_cpu=False))
    # The package would define the same operators again, and that ends the process.
    for name in sorted(namespaces() - before - sys.modules.keys()):
        if not module and importlib.util.find_spec(name):
            raise BuildError(f"the package {name} must be imported first: pass --import {name}")


def hand_down(**settings: Any) -> None:
    """Have each Python program that this one starts emulated too. See startup/sitecustomize.py."""
    ours, start = {"OPWRIGHT_EMULATE": json.dumps(settings)}, subprocess.Popen.__init__
    os.environ.update(_for_a_child({**os.environ, **ours}))

    @functools.wraps(start)  # for a child that is given an environment of its own
    def start_emulated(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(start).bind(*args, **kwargs)
        given = os.environ if call.arguments.get("env") is None else call.arguments["env"]
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        if (needed := _for_a_child(ours | given)) != given:
            call.arguments["env"] = needed
        start(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = start_emulated  # type: ignore[method-assign]


def _for_a_child(environment: dict[str, str]) -> dict[str, str]:
    startup, path = str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")
    others = [folder for folder in path.split(os.pathsep) if folder != startup] if path else []
    return environment | {"PYTHONPATH": os.pathsep.join([startup, *others])}
