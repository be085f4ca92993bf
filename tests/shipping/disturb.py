"""Runs a command in copy after copy of a folder, and disturbs it one step later each time.

    python disturb.py HOW FOLDER ARGUMENTS...

HOW is `error` or the name of a signal. The copies are 0, 1 and so on beside FOLDER. The last line
that is printed has each run's exit status, and ends with the run that was over before its turn.
"""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from opwright.cli import main

how, start, *arguments = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored


def disturb(step):
    """A signal comes again before each later step, as from a user who holds Ctrl-C down."""
    steps = itertools.count()

    def watch(event, given):
        changing = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        changing |= event == "open" and bool(given[2] & os.O_CREAT)
        if changing and str(given[0]).startswith(str(Path(start).parent)):  # the lock is elsewhere
            now = next(steps)
            if how == "error" and now == step and event != "os.remove":
                raise OSError(errno.ENOSPC, "No space left on device")
            if how != "error" and now >= step:
                signal.raise_signal(signal.Signals[how])

    sys.addaudithook(watch)


def run(name):
    return main([*arguments, "--dir", str(Path(start).with_name(name))])


shutil.copytree(start, Path(start).with_name("undisturbed"))
assert run("undisturbed") == 0
statuses = []
while 0 not in statuses:
    shutil.copytree(start, Path(start).with_name(str(len(statuses))))
    if (child := os.fork()) == 0:
        disturb(len(statuses) * (4 if arguments[0] == "new" else 1))  # its steps are all alike
        os._exit(run(str(len(statuses))))
    statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(*statuses)
