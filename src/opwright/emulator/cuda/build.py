"""Compiles source files side by side. All are preprocessed first, so that errors come early."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opwright.emulator.cuda import cache
from opwright.emulator.cuda.linking import runtime
from opwright.emulator.cuda.units import Object, Source, Unit
from opwright.emulator.faults import BuildError


class Build:
    """Making one preprocesses the sources. `errors` has each source that has failed so far."""

    def __init__(self, sources: Sequence[Source], root: Path) -> None:
        self.root, self._units = root, [Unit(source, root) for source in sources]
        self.errors: dict[Source, BuildError] = {}
        with _pool() as pool:
            list(pool.map(self._attempt(Unit.preprocess), self._unfinished()))

    def finish(self, stop_at_an_error: bool = True) -> list[Object]:
        """Return the objects of the sources that compile."""
        units, numbers = self._unfinished(), itertools.count(1)

        def compile_one(unit: Unit) -> None:
            if not (stop_at_an_error and self.errors):
                is_first = unit.prelude and not unit.prelude.folder.exists()
                name = os.path.relpath(unit.source.path, self.root)
                note = ", and torch's headers once for all later builds" * bool(is_first)
                _show(f"[{next(numbers)}/{len(units)}] compiling {name} for the emulator{note}")
                unit.known = unit.compile()

        if units and not (stop_at_an_error and self.errors):
            cache.tidy()
            with _pool() as pool:
                library = pool.submit(runtime)
                list(pool.map(self._attempt(compile_one), units))
                library.result()
            cache.tidy()
        if stop_at_an_error and self.errors:
            raise BuildError("\n".join(dict.fromkeys(map(str, self.errors.values()))))
        return [unit.known for unit in self._units if unit.known]

    def _unfinished(self) -> list[Unit]:
        return [unit for unit in self._units if not (unit.known or unit.source in self.errors)]

    def _attempt(self, step: Callable[[Unit], None]) -> Callable[[Unit], None]:
        def attempt(unit: Unit) -> None:
            try:
                step(unit)
            except BuildError as error:
                self.errors[unit.source] = error

        return attempt


@contextlib.contextmanager
def _pool() -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every file


def _show(progress: str) -> None:
    if sys.stderr.isatty():
        sys.stderr.write(f"opwright: {progress}\n")
