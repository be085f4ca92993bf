"""Sorts a template's files into examples, support files and the rest."""

import re
from pathlib import Path

from opwright.new import sources
from opwright.new.project import Files

# An operator's line in the index: `from .STEM import ...`, or in the ATen template `STEM: ...`.
_ENTRY = re.compile(rb"^(?:from \.(\w+) import |([a-z]\w*): ).*\n?", re.M)


def index(files: Files) -> Path:
    """The module that has one line for each operator."""
    (path,) = (p for p in files if p.match("src/*/ops/__init__.py") or p.match("src/*/ops.py"))
    return path


def entries(files: Files) -> dict[str, bytes]:
    """Return each example's line in the index, by its stem."""
    return {_stem(match): match[0] for match in _ENTRY.finditer(files[index(files)])}


def _stem(entry: re.Match[bytes]) -> str:
    return (entry[1] or entry[2]).decode()


def with_entry(text: bytes, stem: str, entry: bytes) -> bytes:
    """Return the index `text` with one more line, in alphabetical order if it is in that order."""
    newline = b"\r\n" if b"\r\n" in text else b"\n"
    entry, present = entry.replace(b"\n", newline), list(_ENTRY.finditer(text))
    if later := [match.start() for match in present if _stem(match) > stem]:
        return text[: later[0]] + entry + text[later[0] :]
    if text and not text.endswith(b"\n"):
        text += newline
    return text + (newline if text.endswith(b'"""' + newline) else b"") + entry


def files_of(files: Files, stem: str) -> Files:
    stems = sorted(entries(files), key=len, reverse=True)

    def owner(path: Path) -> str | None:
        name = path.stem.removeprefix("test_") + "_"
        return next((stem for stem in stems if name.startswith(f"{stem}_")), None)

    return {path: text for path, text in files.items() if owner(path) == stem}


def support(files: Files) -> Files:
    return {path: text for path, text in files.items() if sources.is_support(path, text)}


def lessons(files: Files) -> dict[str, str]:
    """Return what each example shows, from the last column of the table in the README."""
    rows = re.findall(r"^\| `(\w+)\(.*\| (.+) \|$", files[Path("README.md")].decode(), re.M)
    shown: dict[str, str] = {}
    for stem, lesson in rows:
        shown[stem] = f"{shown[stem]}; {lesson}" if stem in shown else lesson
    return shown


def check_stem(files: Files, stem: str, template: str) -> None:
    if stem not in entries(files):
        known = ", ".join(entries(files))
        raise ValueError(f"the {template} template has no example {stem!r}. It has {known}.")


def select(files: Files, stems: list[str]) -> Files:
    """Return the template with only these examples. A support file that only some examples need
    stays only if one of these needs it."""
    own = {stem: files_of(files, stem) for stem in entries(files)}
    needs = [sources.needed(example, support(files)).keys() for example in own.values()]
    optional = {path for some in needs for path in some if not all(path in n for n in needs)}
    dropped = optional.union(*(own[stem] for stem in own if stem not in stems))
    kept = {path: text for path, text in files.items() if path not in dropped}
    kept |= sources.needed(kept, support(files))

    text = _ENTRY.sub(lambda match: match[0] * (_stem(match) in stems), files[index(files)])
    return kept | {index(files): text.rstrip(b"\n") + b"\n"}
