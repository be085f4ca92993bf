"""The command line. The program runs in this process, and what is patched for it stays patched."""

import argparse
import atexit
import contextlib
import importlib.util
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from opwright import events
from opwright.emulator.faults import BuildError
from opwright.emulator.news import Effort
from opwright.emulator.program import running


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "emulate",
        help="run a program that was written for a GPU, without one",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a program as `python` would, with its CUDA and Triton kernels on the CPU. "
        "Exit status: the program's, or 2 for bad use.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--csrc", metavar="DIR", type=Path, help="the CUDA sources of an installed package"
    )
    parser.add_argument(
        "--import",
        metavar="NAME",
        dest="imports",
        action="append",
        default=[],
        help="import this first: the package that defines the operators of --csrc (repeatable)",
    )
    parser.add_argument(
        "--pybind",
        metavar="NAME",
        help="the name by which the pybind11 module of --csrc is imported, such as my_ops._C",
    )
    parser.add_argument(
        "--flags", default="", help='what --csrc is compiled with, as in --flags="-DFAST -Iinclude"'
    )
    parser.add_argument(
        "--reverse", action="store_true", help="run blocks and threads from the last to the first"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, such as pytest"
    )
    parser.add_argument(
        "argv", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the program and its arguments"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    argv = arguments.argv[1:] if arguments.argv[:1] == ["--"] else arguments.argv
    if not argv:
        return _refuse("expected a script, or -m and a module")
    if not (arguments.is_module or os.path.exists(argv[0])):
        return _refuse(f"cannot open {argv[0]}: there is no such file")
    if arguments.csrc and not arguments.csrc.is_dir():
        return _refuse(f"--csrc expects a folder, but got {arguments.csrc}")
    if arguments.pybind and not arguments.csrc:
        return _refuse("--pybind needs --csrc DIR")

    pretend()
    launches: Counter[str] = Counter()
    events.listen(Effort, lambda effort: launches.update({effort.kind: effort.launches}))
    running.prepare(argv, arguments.is_module)
    for name in arguments.imports:
        try:
            importlib.import_module(name)
        except Exception as error:
            return _refuse(f"cannot import {name}: {error!r}")
    # It is closed when Python exits, after the program's own threads and exit handlers.
    stack = contextlib.ExitStack()
    try:
        start(stack, arguments.csrc, [arguments.flags], arguments.pybind, arguments.reverse)
    except BuildError as error:
        return _refuse(str(error))
    atexit.register(_say_what_ran, launches)
    atexit.register(stack.close)
    return running.run(argv[0], arguments.is_module)


def pretend() -> None:
    """Show the program a GPU, for the rest of the process."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that nothing runs on a GPU, even if there is one
    os.environ["TRITON_INTERPRET"] = "1"
    # This cache would file a graph that names "cuda" where a run on a real GPU could find it.
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    from opwright.emulator.program import compilers, gpu, operators, precision, tensors

    # `compilers` imports Dynamo, which lists torch's functions and defines operators of its own.
    for part in (tensors, gpu, precision, compilers, operators):
        part.pretend()


def start(
    stack: contextlib.ExitStack,
    csrc: Path | str | None,
    flags: list[str],
    module: str | None,
    reverse: bool = False,
) -> None:
    from opwright.emulator import emulate
    from opwright.emulator.program import operators

    before = operators.namespaces()
    with operators.keeping_cpu_kernels():
        stack.enter_context(emulate(csrc, reverse=reverse, flags=flags, module=module))
    # The package would define the same operators again, and that ends the process.
    for name in sorted(operators.namespaces() - before - sys.modules.keys()):
        if csrc and not module and importlib.util.find_spec(name):
            raise BuildError(f"the package {name} must be imported first: pass --import {name}")


def _refuse(reason: str) -> int:
    print(f"opwright emulate: error: {reason}", file=sys.stderr)
    return 2


def _say_what_ran(launches: Counter[str]) -> None:
    with contextlib.suppress(OSError, ValueError):  # the program may have closed it
        sys.stdout.flush()
    print(
        "opwright emulate: this program was emulated on the CPU, and nothing ran on a GPU. "
        f"Kernel launches: {launches['CUDA']} CUDA, {launches['Triton']} Triton. "
        "Any times that it measured are the CPU's, and mean nothing for a GPU.",
        file=sys.stderr,
    )
