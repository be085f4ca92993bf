"""The command line. The program runs in this process."""

import argparse
import atexit
import contextlib
import importlib
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from opwright.emulator.faults import BuildError
from opwright.emulator.program import running, setting_up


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
        "--gpus", type=int, choices=range(1, 9), default=1, metavar="N", help="how many, up to 8"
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

    try:
        setting_up.add_gpus(arguments.gpus, arguments.reverse)
        from opwright.emulator.cuda.loaders import preprocessor_flags

        running.prepare(argv, arguments.is_module)
        for name in arguments.imports:
            try:
                importlib.import_module(name)
            except Exception as error:
                return _refuse(f"cannot import {name}: {error!r}")
        # With whole paths, since a program that this one starts may run in another folder.
        flags = [shlex.join(preprocessor_flags([arguments.flags]))]
        csrc = arguments.csrc and str(arguments.csrc.resolve())
        setting_up.add_kernels(csrc, flags, arguments.pybind)
    except BuildError as error:
        return _refuse(str(error))
    with tempfile.NamedTemporaryFile(prefix="opwright-launches-", delete=False) as tally:
        setting_up.tally_launches(tally.name)
    atexit.register(_say_what_ran, Path(tally.name), os.getpid())
    settings = {name: getattr(arguments, name) for name in ("gpus", "reverse", "imports")}
    sources = {"csrc": csrc, "flags": flags, "module": arguments.pybind}
    setting_up.hand_down(**settings, sources=sources, tally=tally.name)
    return running.run(argv[0], arguments.is_module)


def _refuse(reason: str) -> int:
    print(f"opwright emulate: error: {reason}", file=sys.stderr)
    return 2


def _say_what_ran(tally: Path, process: int) -> None:
    if os.getpid() != process:  # a fork
        return
    launches = tally.read_text()
    tally.unlink()
    with contextlib.suppress(OSError, ValueError):  # the program may have closed it
        sys.stdout.flush()
    print(
        "opwright emulate: this program was emulated on the CPU, and nothing ran on a GPU. "
        f"Kernel launches: {launches.count('C')} CUDA, {launches.count('T')} Triton. "
        "Any times that it measured are the CPU's, and mean nothing for a GPU.",
        file=sys.stderr,
    )
