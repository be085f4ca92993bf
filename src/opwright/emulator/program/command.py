"""The command line. The program runs in this process."""

import argparse
import atexit
import contextlib
import importlib
import os
import shutil
import sys
import tempfile
from typing import Any

from opwright.emulator import counting, tables
from opwright.emulator.faults import BuildError
from opwright.emulator.package import description
from opwright.emulator.program import running, setting_up
from opwright.emulator.program.record import Record


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "emulate",
        help="run a program that was written for a GPU, without one",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a program as `python` would, with its CUDA and Triton kernels on the CPU. "
        "Exit status: the program's, or 2 for bad use.",
        allow_abbrev=False,
    )
    description.add_options(parser)
    parser.add_argument(
        "--import",
        metavar="NAME",
        dest="imports",
        action="append",
        default=[],
        help="import this first: the package that defines the operators (repeatable)",
    )
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="report each fault once and let the program go on. The exit status still fails",
    )
    parser.add_argument(
        "--count",
        action="store_true",
        help="end with a table of each kernel's memory transactions, line by line",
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

    try:
        sources = setting_up.sources_from(arguments)
        setting_up.add_gpus(arguments.gpus, arguments.reverse)
        running.prepare(argv, arguments.is_module)
        is_built_first = sources["package"] and sources["package"]["extensions"][0]["name"]
        if is_built_first:  # the imports may need it
            setting_up.add_kernels(**sources)
        for name in arguments.imports:
            try:
                importlib.import_module(name)
            except Exception as error:
                return _refuse(f"cannot import {name}: {error!r}")
        if not is_built_first:
            setting_up.add_kernels(**sources)
    except BuildError as error:
        return _refuse(str(error))
    record = Record(tempfile.mkdtemp(prefix="opwright-run-"), arguments.keep_going, arguments.count)
    record.keep(stderr=os.dup(2))  # pytest captures the original
    status: Any = None
    atexit.register(lambda process: _say_what_ran(record, process, status), os.getpid())
    imports = [] if is_built_first else arguments.imports
    setting_up.hand_down(
        gpus=arguments.gpus,
        reverse=arguments.reverse,
        imports=imports,
        sources=sources,
        record=record,
    )
    try:
        status = running.run(argv[0], arguments.is_module)
    except SystemExit as request:
        status = request.code
    sys.exit(status := status or int(bool(record.faults())))


def _refuse(reason: str) -> int:
    print(f"opwright emulate: error: {reason}", file=sys.stderr)
    return 2


def _say_what_ran(record: Record, process: int, status: Any) -> None:
    if os.getpid() != process:  # a fork
        return
    launches, faults, counts = record.launches(), record.faults(), record.counted()
    shutil.rmtree(record.folder)
    with contextlib.suppress(OSError, ValueError):  # the program may have closed it
        sys.stdout.flush()
    for same in counts:
        print(f"\n{tables.table(counting.together(same), len(same))}\n", file=sys.stderr)
    if faults:
        count = f"{len(faults)} fault{'s' * (len(faults) > 1)}"
        print(
            *faults,
            f"opwright emulate: the program went on after {count}.",
            sep="",
            file=sys.stderr,
        )
    print(
        "opwright emulate: this program was emulated on the CPU, and nothing ran on a GPU. "
        f"Kernel launches: {launches.count('C')} CUDA, {launches.count('T')} Triton. "
        "Any times that it measured are the CPU's, and mean nothing for a GPU.",
        file=sys.stderr,
    )
    if faults and not status:  # in a thread or an exit handler, after the status was set
        os._exit(1)
