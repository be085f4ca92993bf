"""Watches a package's kernels while its tests run, and fills in the record."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from opwright import events
from opwright.auditing.session import Judged, Session, Working
from opwright.emulator.cuda.project import registered_names
from opwright.emulator.state import STATE
from opwright.kernels import faults, states
from opwright.kernels.record import Audit, Entry, Record
from opwright.kernels.watch import ANY_DEVICE, TRITON, Kernel, Run, Watcher, overloads


class Observer:
    def __init__(self, record: Record, package: str, ignored: set[str], root: Path) -> None:
        self.record, self.package, self.ignored = record, package, ignored
        self.reports: list[pytest.TestReport] = []
        self._values: dict[Kernel, set[str]] = {}  # for each kernel that the current test ran
        self._audits: list[Audit] = []  # those that are calling their operators
        self._fault: tuple[Kernel, str] | None = None
        self._csrc: Path | None = None

        if not overloads(package) and importlib.util.find_spec(package):
            try:
                importlib.import_module(package)
            except Exception as error:
                raise pytest.UsageError(f"cannot import {package}: {error!r}") from error
        self._watcher = Watcher()
        kernels = self._watcher.dispatcher(package)
        self._watcher.emulator()
        # The C++ template can be built without its CUDA kernels. They count all the same.
        self._build_info = getattr(sys.modules.get(package), "build_info", None)
        if self._build_info and (root / "csrc").is_dir():
            self._csrc = root / "csrc"
            names = registered_names(self._csrc)
            kernels += [Kernel(f"{package}::{name}", "CUDA") for name in names]
        defined = {op.name() for op in overloads(package)}
        if unknown := {kernel.name for kernel in kernels} - defined:
            raise pytest.UsageError(
                f"a .cu file registers {min(unknown)}, which {package} does not define. If you "
                "have just added it, install the package again."
            )
        if "triton" in sys.modules:
            kernels += self._watcher.triton(package)
        # Beside kernels for devices, one for any device is often there only to raise a clear
        # error. It enters the record when it first returns.
        specific = {kernel.name for kernel in kernels if kernel.kind != ANY_DEVICE}
        for kernel in kernels:
            if kernel.kind != ANY_DEVICE or kernel.name not in specific:
                self._entry(kernel)
        events.listen(Run, self._saw)
        events.listen(Working, self._working)
        events.listen(Judged, self._judged)

    @contextlib.contextmanager
    def test(self, item: pytest.Item, following: pytest.Item | None) -> Iterator[None]:
        """Stand round one test. If it is a kernel test that passes, find out what that proves."""
        self.reports, self._values = [], {}
        yield
        seen, passed = self._values, all(report.passed for report in self.reports)
        for name, value in item.user_properties:
            # A test that compiles a Triton kernel for a GPU says so, since nothing is launched.
            if name == "compiled" and isinstance(value, tuple) and len(value) == 2:
                self._entry(Kernel(value[0], TRITON)).states.add(states.compiled_for(value[1]))
        if not (passed and item.get_closest_marker("kernel")):
            return
        self._values = {}
        for kernel, values in seen.items():
            entry = self._entry(kernel)
            entry.tests.add(item.nodeid)
            entry.values |= values
            for output in sorted(entry.outputs - entry.noticed):
                # The second run shows that the fault made the test fail, and not the repetition.
                if not self._passes(item, following, (kernel, output)) and self._passes(
                    item, following
                ):
                    entry.noticed.add(output)

    def _passes(
        self,
        item: pytest.Item,
        following: pytest.Item | None,
        fault: tuple[Kernel, str] | None = None,
    ) -> bool:
        """Run a test again, with new fixtures, and leave it out of pytest's report."""
        self._fault = fault
        try:
            reports = runtestprotocol(item, log=False, nextitem=following)
        finally:
            self._fault = None
        return not any(report.failed for report in reports)

    def _entry(self, kernel: Kernel) -> Entry:
        if kernel not in self.record.kernels:
            entry = self.record.kernels[kernel] = Entry(*kernel)
            if kernel.kind != TRITON:  # whose outputs are those of the operator that launches it
                entry.outputs = set(faults.outputs(kernel.name)) - self.ignored
                entry.numbers = set(faults.numbers(kernel.name)) - self.ignored
            if kernel.kind == "CUDA" and self._build_info:
                entry.states = states.of_cuda_build(self._build_info(), self._csrc)
        return self.record.kernels[kernel]

    def _saw(self, run: Run) -> None:
        if run.kernel.name.partition("." if run.kernel.kind == TRITON else "::")[0] != self.package:
            return
        entry = self._entry(run.kernel)
        entry.states |= run.states
        entry.launches |= {launch.kernel.name for launch in run.launches}
        values = {f"{name}={run.arguments[name]!r}" for name in entry.numbers}
        self._values.setdefault(run.kernel, set()).update(values)
        if self._audits:
            self._audits[-1].states |= run.states
        if self._fault and self._fault[0] == run.kernel:
            faults.spoil(run, self._fault[1])

    def _working(self, event: Working) -> None:
        if event.starts:
            self._audits.append(self._audit_of(event.session))
        else:
            self._audits.pop()

    def _judged(self, event: Judged) -> None:
        self._audit_of(event.session).findings[event.finding.check] = asdict(event.finding)

    def _audit_of(self, session: Session) -> Audit:
        tensors = session.subject.samples[0].tensors.values()
        device = "cuda" if any(t.is_cuda for t in tensors) else "cpu"
        emulates_cuda = (session.options.emulator() or {}).get("csrc")
        emulates_cuda = emulates_cuda or (device == "cuda" and STATE.gpus)
        key = session.operator, "emulated" if emulates_cuda else device
        return self.record.audits.setdefault(key, Audit(*key))
