"""The pytest plugin: `pytest -p opwright.kernels.plugin --check-kernels my_ops`.

The watch starts once the tests are collected, since a conftest.py may have variables to set before
Triton or the compiler is imported.
"""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opwright.kernels import states
from opwright.kernels.record import Record

if TYPE_CHECKING:
    from opwright.kernels.observer import Observer


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opwright")
    group.addoption(
        "--check-kernels",
        metavar="PACKAGE",
        help="say where each kernel of this package ran, and fail if no test would catch it wrong",
    )
    group.addoption(
        "--kernel-ignore",
        metavar="NAME",
        action="append",
        default=[],
        help="an output or argument that need not be checked, such as scratch memory",
    )
    group.addoption("--kernel-record", metavar="FILE", type=Path, help="write the findings as JSON")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.check_kernels:
        from opwright.internals import remember_python_kernels

        remember_python_kernels()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kernel: compares a kernel with its reference")
    if config.option.check_kernels:
        config.pluginmanager.register(Check(config))
    elif config.option.kernel_record or config.option.kernel_ignore:
        raise pytest.UsageError("--kernel-record and --kernel-ignore need --check-kernels PACKAGE")


class Check:
    observer: "Observer"

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.record = config, Record()
        self.gaps: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        from opwright.kernels.observer import Observer

        package, ignored = self.config.option.check_kernels, set(self.config.option.kernel_ignore)
        self.observer = Observer(self.record, package, ignored, self.config.rootpath)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self.observer.reports.append(report)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        with self.observer.test(item, nextitem):
            return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """With pytest-xdist, each worker has seen a part of the tests."""
        if text := getattr(node, "workeroutput", {}).get("opwright"):
            self.record.add_json(text)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["opwright"] = self.record.to_json()
            return
        if path := self.config.option.kernel_record:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}")  # so that a reader never finds half of it
            partial.write_text(self.record.to_json())
            partial.replace(path)
        # After a failure, a kernel without a passing test is no news.
        finished = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if finished and not self.config.option.collectonly:
            self.gaps = self.record.gaps()
            if not self.record.kernels:
                package = self.config.option.check_kernels
                self.gaps = [f"there is no kernel under torch.ops.{package}: is that the name?"]
        if self.gaps:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section(f"kernels of {self.config.option.check_kernels}")
        for (name, kind), entry in sorted(self.record.kernels.items()):
            terminalreporter.write_line(f"{name} ({kind}): {states.describe(entry.states)}")
        for gap in self.gaps:
            terminalreporter.write_line(f"UNCHECKED {gap}", red=True)
