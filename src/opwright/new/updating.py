"""`opwright update`: today's support files, wherever the user's are as Opwright wrote them."""

import difflib
from dataclasses import dataclass, field
from pathlib import Path

from opwright import __version__
from opwright.new import origin, project, record, sources
from opwright.new.manifest import Template
from opwright.new.project import Files

_SOURCES = ["csrc", "src", "tests"]
_CONFTEST, _SUMMARY = Path("tests/conftest.py"), Path("tests/summary.py")


@dataclass
class Update:
    created: Files = field(default_factory=dict)
    replaced: Files = field(default_factory=dict)
    edited: dict[Path, str] = field(default_factory=dict)  # with the difference
    linked: list[Path] = field(default_factory=list)
    waiting: dict[Path, str] = field(default_factory=dict)  # with what for
    deleted: list[Path] = field(default_factory=list)
    lacks_summary: bool = False


def plan(root: Path, made: record.Record, sources_only: bool = False) -> Update:
    """Return what to write and what to report, and bring `made` up to date.

    `sources_only` leaves the build and the workflow as they are.
    """
    template = Template(made.template, made.package)
    bare = template.select([])
    source = origin.source() or made.source
    support = origin.filled_in(template.support, source)
    if sources_only:
        support = {path: text for path, text in support.items() if path.parts[0] in _SOURCES}

    update, present, missing = Update(), {}, {}
    for path, new in support.items():
        if (state := made.state(root, path, new)) == "missing":
            missing[path] = new
            continue
        text = present[path] = (root / path).read_bytes()
        value = origin.setting(text)
        if value and value not in (b'""', origin.quoted(made.source)):  # the user filled it in
            new = origin.with_setting(new, value)
        if b"\r\n" in text:
            new = new.replace(b"\n", b"\r\n")
        if state == "edited":
            update.edited[path] = _difference(path, text, new)
        elif state == "outdated":
            update.replaced[path] = new
        elif (wanted := origin.setting(new)) and wanted != value:
            update.replaced[path] = origin.with_setting(text, wanted)
        else:
            made.note({path: new})

    # A file that the user deleted stays away, unless something includes or imports it.
    fresh = {p: text for p, text in missing.items() if p in bare and p.as_posix() not in made.files}
    users = project.read_sources(root, _SOURCES) | present | update.replaced | fresh
    update.created = fresh | sources.needed(users, missing)
    update.deleted = [p for p in missing if p in bare and p not in update.created]
    if (root / _CONFTEST).is_file():
        text = (root / _CONFTEST).read_bytes()
        if record.is_old_conftest(text, made.template, made.package):
            update.replaced[_CONFTEST] = bare[_CONFTEST]
        elif _SUMMARY in support:
            update.lacks_summary = _SUMMARY not in sources.needed({_CONFTEST: text}, support)
    for planned in (update.created, update.replaced):
        for path in [path for path in planned if record.is_linked(root, path)]:
            update.linked.append(path)
            del planned[path]
    _hold_back(update, template, present)

    written = update.created | update.replaced
    made.note({path: support[path] for path in written if path in support})
    # A file that the template no longer has is the user's own from now on.
    made.files = {name: seen for name, seen in made.files.items() if Path(name) in template.support}
    made.opwright = __version__
    if not sources_only:
        made.source = source
    return update


def _hold_back(update: Update, template: Template, present: Files) -> None:
    """Do not write a file that needs something new from a file that stays as it is."""
    for planned in (update.created, update.replaced):
        for path, text in planned.items():
            for other in sources.needed({path: text}, template.support):
                if other not in (*update.edited, *update.linked, *update.waiting):
                    continue
                theirs = present.get(other, b"")
                if lacking := sources.lacking({path: text}, template, other, theirs):
                    update.waiting[path] = f"{', '.join(lacking)} from {other}"
                    del planned[path]
                    return _hold_back(update, template, present)


def _difference(path: Path, theirs: bytes, ours: bytes) -> str:
    """A patch, which turns the user's file into the template's."""
    old, new = (
        [line.decode(errors="replace") for line in text.splitlines(keepends=True)]
        for text in (theirs, ours)
    )
    lines = difflib.unified_diff(old, new, f"a/{path.as_posix()}", f"b/{path.as_posix()}")
    end = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + end for line in lines)
