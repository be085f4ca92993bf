"""Runs a command so that nothing which it starts outlives it."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def group(
    command: Sequence[str], grace: float = 0, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the command as `Popen` does. However the block ends, it ends, with all that it started.

    If it is still running, it is first interrupted, and has `grace` seconds to tidy up.
    """
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        try:
            if grace and process.poll() is None:
                _signal(process.pid, signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace)
        finally:
            _signal(process.pid, signal.SIGKILL)
            process.wait()


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for an ended one
        os.killpg(group, number)
