"""Writes all of a command's files or none, whether an error or a signal gets in the way."""

import hashlib
import os
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


def write(folder: Path, created: dict[Path, bytes], replaced: dict[Path, bytes]) -> None:
    """Create the files `created`, which must not exist, and replace the files `replaced`."""
    with _signals_held() as arrived:
        with ExitStack() as undo:
            for name, content in created.items():
                _create(folder / name, content, undo)
            old = [_replace(folder / name, text, undo) for name, text in replaced.items()]
            if arrived:
                raise InterruptedError(f"stopped by {signal.Signals(arrived[0]).name}")
            undo.pop_all()
        for path in old:
            path.unlink()


def _create(path: Path, content: bytes, undo: ExitStack) -> None:
    for parent in reversed(path.parents):
        if not parent.is_dir():
            parent.mkdir()
            undo.callback(_remove_if_empty, parent)
    with path.open("xb") as file:
        undo.callback(path.unlink, missing_ok=True)
        file.write(content)


def _replace(path: Path, content: bytes, undo: ExitStack) -> Path:
    """Return where the old file now is. Putting it back needs no space, so a full disk is safe."""
    path = path.resolve()
    new, old = (path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{x}") for x in ("new", "old"))
    _create(new, content, undo)
    shutil.copymode(path, new)
    path.replace(old)
    undo.callback(old.replace, path)
    new.replace(path)
    return old


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _signals_held() -> Iterator[list[int]]:
    """Collect signals, and deliver the first after the block. An exception from a handler could
    fall between a step and the note of how to undo it, or into the undoing itself."""
    arrived: list[int] = []
    try:
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                        restore.callback(signal.signal, number, handler)
                        signal.signal(number, lambda number, _: arrived.append(number))
            yield arrived
    finally:
        if arrived:
            signal.raise_signal(arrived[0])


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Take turns with other commands in this project and with its builds, and add no file to it."""
    from filelock import FileLock  # which torch depends on

    name = hashlib.sha256(os.fsencode(f"{os.path.expanduser('~')} {folder}")).hexdigest()[:20]
    commands, builds = Path(tempfile.gettempdir(), f"opwright-{name}.lock"), folder / "build/lock"
    with FileLock(commands), FileLock(builds) if builds.exists() else nullcontext():
        yield
