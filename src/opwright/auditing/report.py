"""What an audit found, as objects, text, HTML and JSON."""

import html
import json
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, Literal

Outcome = Literal["passed", "failed", "unsupported", "not run"]

_WIDTH = 100
_COLOURS = {
    "passed": "#2e8b57",
    "FAILED": "#d9363e",
    "unsupported": "#b8860b",
    "in part": "#b8860b",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    """The check's name, as `require=` and `ignore=` take it."""
    outcome: Outcome
    """`"passed"`, `"failed"`, `"unsupported"` or `"not run"`."""
    message: str
    """What was checked, what went wrong, or why the check did not run."""
    hint: str = ""
    """The usual fix."""
    input: str = ""
    """The smallest input tried that shows the finding."""
    expected: str = ""
    """What should have come."""
    actual: str = ""
    """What came."""
    ignored: bool = False
    """Whether this failure is accepted, so that it does not count against `Report.ok`."""
    cause: str = ""
    """The failed check that explains why this one could not pass. Fix that one first."""
    notes: tuple[str, ...] = ()
    """What looked wrong, but rests on a guess about the operator and so is no failure."""
    compared: bool = True
    """Whether the check compared a result with something. One can pass without doing so."""
    unchecked: tuple[str, ...] = ()
    """What the check is about, but could not judge. One that passed may have some too."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Finding":
        """Return the finding that `Report.to_json` wrote as these fields."""
        texts: dict[str, Any] = {name: tuple(fields[name]) for name in ("notes", "unchecked")}
        return cls(**fields | texts)

    def __post_init__(self) -> None:
        if self.outcome in ("unsupported", "not run"):
            object.__setattr__(self, "compared", False)

    def __str__(self) -> str:
        lines = _wrap(f"{self.check}: ", self.message, indent=2)
        for label, text in _details(self):
            first, *rest = text.splitlines()  # The emulator quotes lines of source.
            lines += _wrap(f"  {label + ':':<10}", first, indent=12)
            lines += [part for line in rest for part in _wrap(" " * 12, line, indent=16)]
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `audit`. `report["vmap"]` is the `Finding` of the check with that name."""

    operator: str
    """The operator's qualified name."""
    findings: list[Finding]
    """One finding for each check, whatever its outcome."""
    torch_version: str
    """The release of torch that ran the audit."""

    @property
    def failures(self) -> list[Finding]:
        """The findings that failed and are not ignored."""
        return [f for f in self.findings if f.outcome == "failed" and not f.ignored]

    @property
    def ok(self) -> bool:
        """Whether something was compared, and there are no failures."""
        return any(f.compared for f in self.findings) and not self.failures

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """The outcome of each check, by name."""
        return {f.check: f.outcome for f in self.findings}

    def to_json(self) -> str:
        """Return the whole report as a JSON object."""
        return json.dumps({"ok": self.ok, **asdict(self)}, indent=2)

    def __getitem__(self, check: str) -> Finding:
        for finding in self.findings:
            if finding.check == check:
                return finding
        raise KeyError(f"no check named {check!r}: the report has {', '.join(self.outcomes)}")

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [*self._headline(), ""]
        for f in self.failures:
            lines += [str(f), *self._consequences(f), ""]
        for f in self.findings:
            summary = f.message if f.outcome != "failed" else "see " + ("above", "below")[f.ignored]
            if not f.cause:
                lines += _wrap(f"  {_status(f):<12}{f.check:<18}", summary, indent=32)
            for label, text in _remarks(f) if f.outcome != "failed" else ():
                lines += _wrap(f"  {label:<12}{f.check:<18}", text, indent=32)
        for f in self.findings:
            if f.outcome == "failed" and f.ignored:
                lines += ["", str(f), *self._consequences(f)]
        return "\n".join(lines)

    def _consequences(self, cause: Finding) -> list[str]:
        checks = ", ".join(f.check for f in self.findings if f.cause == cause.check)
        return _wrap("  blocks:   ", checks, indent=12)

    def _repr_html_(self) -> str:
        rows = []
        for f in sorted(self.findings, key=lambda f: f not in self.failures):
            details = _details(f) if f.outcome == "failed" else _remarks(f)
            text = html.escape(f.message)
            text += "".join(f"<br><b>{k}:</b> {html.escape(v)}" for k, v in details)
            status = f'<b style="color:{_COLOURS.get(_status(f), "gray")}">{_status(f)}</b>'
            cells = (status, f"<code>{f.check}</code>", text)
            style = "text-align:left;vertical-align:top"
            rows.append("<tr>" + "".join(f'<td style="{style}">{c}</td>' for c in cells) + "</tr>")
        first, *rest = map(html.escape, self._headline())
        return f"<p>{'<br>'.join([f'<b>{first}</b>', *rest])}</p><table>{''.join(rows)}</table>"

    def _headline(self) -> list[str]:
        """The verdict, and under it the checks that it does not vouch for."""
        counts = Counter(_status(f).lower() for f in self.findings)
        counts["passed in part"] = counts["in part"]
        counts["noted"] = sum(bool(f.notes) for f in self.findings)
        order = "failed", "ignored", "passed", "passed in part", "unsupported", "not run", "noted"
        tally = ", ".join(f"{counts[status]} {status}" for status in order if counts[status])
        verdict = "ok" if self.ok else "NOT OK" + ", as nothing was compared" * (not self.failures)
        findings = [] if self.failures else self.findings  # A failure comes before all else.
        unchecked = ", ".join(f.check for f in findings if f.unchecked)
        noted = ", ".join(f.check for f in findings if f.notes)
        return [
            f"{self.operator}: {verdict} ({tally})",
            *_wrap("  unchecked: ", unchecked, indent=13),
            *_wrap("  noted:     ", noted, indent=13),
        ]


def _status(finding: Finding) -> str:
    if finding.outcome == "failed":
        return "ignored" if finding.ignored else "FAILED"
    return "in part" if finding.outcome == "passed" and finding.unchecked else finding.outcome


def _details(finding: Finding) -> list[tuple[str, str]]:
    labels = ("input", "expected", "actual", "hint")
    details = [(label, getattr(finding, label)) for label in labels if getattr(finding, label)]
    return details + [("note", note) for note in finding.notes]


def _remarks(finding: Finding) -> list[tuple[str, str]]:
    unchecked = [("unchecked", text) for text in finding.unchecked if text != finding.message]
    return unchecked + [("note", note) for note in finding.notes]


def _wrap(prefix: str, text: str, indent: int) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
