"""Runs a Python command in a fork of a process that has imported torch and nothing of ours.

That saves three seconds a command. It will not do for a command that acts before torch is imported.
"""

import atexit
import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "sympy", "pytest"])


def run(command, cwd=None, env=None):
    """As `subprocess.run` with `capture_output` and `text`, for `python -m`, `-c` or a script."""
    python, *arguments = map(str, command)
    assert python == sys.executable
    folders = [*filter(None, (env or os.environ).get("PYTHONPATH", "").split(os.pathsep))]
    if any(Path(folder, "sitecustomize.py").exists() for folder in folders):
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        job = (
            arguments,
            cwd or os.getcwd(),
            dict(env or os.environ),
            folders + _plain_path(),
            outputs,
        )
        process = CONTEXT.Process(target=_main, args=job)
        process.start()
        process.join()
        return subprocess.CompletedProcess(command, process.exitcode, *map(Path.read_text, outputs))


@functools.cache
def _plain_path():
    command = [sys.executable, "-I", "-c", "import sys; print(*sys.path, sep='\\n')"]
    return subprocess.check_output(command, text=True).splitlines()


def _main(arguments, cwd, env, path, outputs):
    for number, output in enumerate(outputs, 1):
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    first, *rest = arguments
    home = os.getcwd() if first in ("-m", "-c") else str(Path(first).resolve().parent)
    sys.path[:] = [home, *path]
    sys.argv = rest if first in ("-m", "-c") else arguments
    try:
        if first == "-m":
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            exec(rest[0], vars(sys.modules["__main__"]))
        else:
            runpy.run_path(first, run_name="__main__")
    finally:
        # What Python does at its exit, in its order. A fork would wait for idle pools of workers.
        threading._shutdown()
        atexit._run_exitfuncs()
