"""What a run of the tests showed about each kernel of a package. It needs no torch to read."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass
class Entry:
    name: str
    kind: str
    states: set[str] = field(default_factory=set)
    """Where it ran, and what it was compiled for. See states.py."""
    launches: set[str] = field(default_factory=set)
    """The Triton kernels that it launched."""
    tests: set[str] = field(default_factory=set)
    """The tests with the marker `kernel` that ran it and passed."""
    outputs: set[str] = field(default_factory=set)
    noticed: set[str] = field(default_factory=set)
    """The outputs for which one of those tests fails if the output is wrong."""
    numbers: set[str] = field(default_factory=set)
    values: set[str] = field(default_factory=set)
    """What those tests gave for the numbers, such as `mean=2.0`."""

    def gaps(self) -> list[str]:
        """The ways in which this kernel could be wrong with every test passing."""
        if not self.tests:
            return ["no test with the marker `kernel` runs it and passes"]
        gaps = [
            f"no test with the marker `kernel` fails when `{output}` is wrong"
            for output in sorted(self.outputs - self.noticed)
        ]
        for number in sorted(self.numbers):
            values = [value for value in self.values if value.startswith(f"{number}=")]
            if len(values) == 1:
                gaps.append(
                    f"every test with the marker `kernel` gives it {values[0]}, so it could ignore "
                    f"`{number}`"
                )
        return gaps


@dataclass
class Audit:
    operator: str
    device: str
    """The samples' device, "cpu" or "cuda", or "emulated" for CUDA sources on CPU samples."""
    findings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of each `Finding`, by the name of its check."""
    states: set[str] = field(default_factory=set)
    """Where the operator's kernels ran during the audit."""


@dataclass
class Record:
    kernels: dict[tuple[str, str], Entry] = field(default_factory=dict)
    audits: dict[tuple[str, str], Audit] = field(default_factory=dict)

    def gaps(self) -> list[str]:
        entries = sorted(self.kernels.items())
        return [f"{name} ({kind}): {gap}" for (name, kind), e in entries for gap in e.gaps()]

    def to_json(self) -> str:
        parts: dict[str, Any] = {"kernels": self.kernels, "audits": self.audits}
        lists = {name: [asdict(part[key]) for key in sorted(part)] for name, part in parts.items()}
        return json.dumps(lists, default=sorted, indent=1) + "\n"

    def add_json(self, text: str) -> "Record":
        """Take in the record of another process, and return this one."""
        data = json.loads(text)
        for item in data["kernels"]:
            key = item["name"], item["kind"]
            _merge(self.kernels.setdefault(key, Entry(*key)), item)
        for item in data["audits"]:
            key = item["operator"], item["device"]
            _merge(self.audits.setdefault(key, Audit(*key)), item)
        return self


def _merge(target: Entry | Audit, item: dict[str, Any]) -> None:
    for name in (f.name for f in fields(target)):
        if isinstance(collection := getattr(target, name), set | dict):
            collection.update(item[name])
