"""Runs each tutorial in a process of its own, and again whenever what it uses has changed.

Sphinx-Gallery runs all pages in one process, where operators and settings would leak between them,
and it notices a change to the script alone. It has no hook for either, so this module wraps the
function that makes one page.
"""

import atexit
import importlib.util
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import textwrap
import time
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.util.logging import getLogger
from sphinx_gallery import gen_rst, scrapers
from sphinx_gallery.sorting import ExplicitOrder

from scripts.sources import ROOT
from sphinxext import audits, cells, computed, opening, rules
from sphinxext.builds import fresh_builds
from sphinxext.freshness import fingerprint
from sphinxext.provenance import describe_run, watch_gpu_kernels
from sphinxext.template_tests import SIDE_BY_SIDE

_generate = gen_rst.generate_file_rst
_logger = getLogger(__name__)
_CLOCKS = re.compile(r"perf_counter|timeit|benchmark|timing\.compare")


def configure(app: Sphinx, config: Config) -> None:
    listed = {f"{part}/{name}" for part, names in config.course.items() for name in names}
    found = {f"{p.parent.name}/{p.stem}" for p in ROOT.glob("tutorials/*/*.py")}
    if listed != found:
        sys.exit(f"error: tutorials/ and `course` in conf.py differ in: {sorted(listed ^ found)}")
    names = [name for names in config.course.values() for name in names]
    config.page = Path(config.page).stem
    if config.page not in ("", *names, *computed.REPORTS):
        sys.exit(f"error: PAGE={config.page} is none of: {', '.join([*names, *computed.REPORTS])}")

    for script in ROOT.glob("course/*/*.py"):  # left by a tutorial that was removed
        if f"{script.parent.name}/{script.stem}" not in found:
            for leftover in script.parent.glob(f"{script.stem}.*"):
                leftover.unlink()

    config.sphinx_gallery_conf |= {
        "subsection_order": ExplicitOrder([f"tutorials/{part}" for part in config.course]),
        "within_subsection_order": ExplicitOrder([f"{name}.py" for name in names]),
    }
    order = [f"{part}/{name}.py" for part, names in config.course.items() for name in names]
    gen_rst.generate_file_rst = partial(_generate_page, config.page, order, {})


def missing_tool(script: Path) -> str:
    """Name what the page needs, of the tools that exist only for Linux, and this machine lacks."""
    needs = set(opening.read(cells.read(script)[0].source).needs)
    tools = [name for name in ("Triton", "auditwheel") if name.lower() in needs]
    return next((name for name in tools if not importlib.util.find_spec(name.lower())), "")


def _generate_page(
    only: str, order: list[str], results: dict[str, Any], name: str, target: Path, _: Any, conf: Any
) -> Any:
    """Stand in for Sphinx-Gallery's function. The first call makes every page of the course."""
    if not results:
        pages = {path: _Page(path, Path(target).parent, conf) for path in order}
        stale = [page for page in pages.values() if page.script.stem == only or not page.is_fresh()]
        for page in stale:
            page.prepare(only)
        # A page that measures time gets the machine to itself.
        _run_pages([page for page in stale if page.is_timed()], at_once=1)
        with mock.patch.dict(os.environ, SIDE_BY_SIDE):
            untimed = [page for page in stale if not page.is_timed()]
            if any(not page.skip for page in untimed):
                # Their forks share this import, during which OpenMP reads its settings.
                importlib.import_module("torch")
                importlib.import_module("sympy")
            _run_pages(untimed, at_once=2)
        # For a fresh page, this returns at once from Sphinx-Gallery's cache.
        results |= {path: page.result or _generate(*page.arguments) for path, page in pages.items()}
    return results[f"{Path(target).name}/{name}"]


class _Page:
    def __init__(self, path: str, gallery: Path, conf: Any) -> None:
        self.script, target = ROOT / "tutorials" / path, gallery / path
        target.parent.mkdir(exist_ok=True)
        self.arguments = (self.script.name, target.parent, self.script.parent, conf)
        self.stamp, self.gallery_stamp = Path(f"{target}.uses"), Path(f"{target}.md5")
        self.state = fingerprint(self.script)
        self.result: Any = None

    def is_fresh(self) -> bool:
        has_run = self.gallery_stamp.exists() and self.stamp.exists()
        return has_run and self.stamp.read_text() == self.state

    def is_timed(self) -> bool:
        code = (cell.source for cell in cells.read(self.script) if cell.kind != "text")
        return any(map(_CLOCKS.search, code))

    def prepare(self, only: str) -> None:
        self.stamp.unlink(missing_ok=True)
        self.gallery_stamp.unlink(missing_ok=True)
        try:
            problems = list(rules.broken_by(cells.read(self.script)))
        except SyntaxError as error:
            problems = [f"a cell is not whole Python: {error.msg} in {error.text!r}"]
        except ValueError as error:
            problems = [str(error)]
        if problems:
            heading = (
                f"\nerror: {self.script.relative_to(ROOT)} breaks the rules in docs/writing.md:"
            )
            sys.exit("\n  ".join([heading, *problems]))

        self.skip = ""
        if only and only != self.script.stem:
            self.skip = f"this build ran only the page {only}"
        elif missing := missing_tool(self.script):
            self.skip = f"{missing} is not installed"

    def start(self) -> None:
        # Sphinx has run no kernel and imported no template, so the fork starts without them.
        context = multiprocessing.get_context("fork")
        self.receiver, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_run, args=(sender, self.skip, self.arguments))
        self.process.start()
        sender.close()

    def finish(self) -> str:
        """Take the result of a process that has ended. Return an error message if it failed."""
        # Do not wait in recv(): a child of the page may hold the pipe open after a crash.
        has_sent = self.process.exitcode == 0 and self.receiver.poll()
        failure, self.result = self.receiver.recv() if has_sent else (None, None)
        if self.result is None:
            cause = failure or f"its process ended with status {self.process.exitcode}"
            return f"\nerror: {self.script.relative_to(ROOT)} failed:\n{cause}"
        if not self.skip:
            self.stamp.write_text(self.state)
        return ""


def _run_pages(waiting: list[_Page], at_once: int) -> None:
    """Run the pages. After a failure, start no more, and exit when the others have ended."""
    running: list[_Page] = []
    errors = ""
    while running or waiting and not errors:
        if waiting and not errors and len(running) < at_once:
            running.append(waiting.pop(0))
            running[-1].start()
            if not running[-1].skip:
                _logger.info(f"running {running[-1].script.relative_to(ROOT)}")
        for page in [page for page in running if not page.process.is_alive()]:
            running.remove(page)
            errors += page.finish()
        time.sleep(0.02)
    if errors:
        sys.exit(errors)


def _run(sender: Connection, skip: str, arguments: tuple[Any, ...]) -> None:
    """Make one page. This is the page's own process, so what it patches stays here."""
    warnings: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("sphinx").addHandler(handler)
    logging.getLogger().setLevel(logging.WARNING)  # one of the theme's imports has lowered it

    arguments[-1]["plot_gallery"] = not skip
    script = Path(arguments[2], arguments[0])
    audited: list[str] = []
    gen_rst.execute_script = partial(_execute_and_audit, gen_rst.execute_script, audited)
    gen_rst.rst_blocks = partial(_write_page, script, skip, audited)
    gen_rst.identify_names = lambda *_: {}  # sphinxext/site/links.py links the names in code
    capture = gen_rst._LoggingTee.set_std_and_reset_position
    gen_rst._LoggingTee.set_std_and_reset_position = lambda tee: _capture_only_stdout(capture, tee)
    scrapers._matplotlib_fig_titles = _alt_text
    watch_gpu_kernels()
    builds = tempfile.TemporaryDirectory()
    os.environ["TORCH_EXTENSIONS_DIR"] = fresh_builds(Path(builds.name))
    try:
        result = _generate(*arguments)
        sender.send(("\n".join(warnings)[-8000:], None) if warnings else (None, result))
    except BaseException:
        # For an error in the page, Sphinx-Gallery has logged a traceback without its own frames.
        sender.send((("\n".join(warnings) or traceback.format_exc())[-8000:], None))
    finally:
        builds.cleanup()
        atexit._run_exitfuncs()  # a fork skips them, and they remove temporary files


def _execute_and_audit(execute: Any, audited: list[str], blocks: Any, run: Any, *rest: Any) -> Any:
    result = execute(blocks, run, *rest)
    if run.get("passing"):
        audited += audits.audit_page(Path(run["src_file"]), run["example_globals"])
    return result


def _write_page(
    script: Path, skip: str, audited: list[str], _: Any, outputs: list[str], *__: Any, **___: Any
) -> str:
    """Return the page in rST. sphinxext/site/lesson.py has the directives that it uses."""
    parts = []
    for number, (cell, output) in enumerate(zip(cells.read(script), outputs, strict=False)):
        code = f".. cell:: {number}\n\n{textwrap.indent(output, '   ')}"
        parts.append(cell.source if cell.kind == "text" else code)
    page = opening.PATTERN.sub(".. opening::\n", "\n\n".join(parts), count=1)
    if skip:
        notice = f".. warning:: This page was **not run**, because {skip}.\n"
        return re.sub(r"^=+\n", lambda rule: f"{rule[0]}\n{notice}", page, count=1, flags=re.M)
    footer = describe_run()
    if audited:
        footer += f" The :term:`audit` found no fault in ``{'`` or ``'.join(audited)}``."
    return f"{page}\n\n.. admonition:: How this page ran\n   :class: provenance\n\n   {footer}\n\n"


def _capture_only_stdout(capture: Any, tee: Any) -> Any:
    """Leave standard error alone, so that no warning or log line ends up in an output."""
    stderr = sys.stderr
    capture(tee)
    sys.stderr = stderr
    return tee


def _alt_text(figure: Any) -> str:
    if not figure.get_label():
        raise ValueError("a figure needs alt text: call fig.set_label('what it shows')")
    return figure.get_label()
