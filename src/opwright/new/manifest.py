"""A template's files, with what its `template.toml` says about them."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opwright.new import project
from opwright.new.project import Files

MANIFEST = Path("template.toml")
# An operator's line in the index: `from .STEM import ...`, or in the ATen template `STEM: ...`.
_ENTRY = re.compile(rb"^(?:from \.(\w+) import |([a-z]\w*): ).*\n?", re.M)


@dataclass(frozen=True)
class Example:
    shows: str
    files: Files
    needs: list[Path]


class Template:
    """One template. If `package` is given, that replaces the template's name in all its files."""

    def __init__(self, name: str, package: str | None = None) -> None:
        self.name = name
        self.files = project.rename(project.read_plain(name), name, package or f"extension_{name}")
        manifest = tomllib.loads(self.files.pop(MANIFEST).decode())
        self.index = Path(manifest["index"])
        self.commands: list[str] = manifest["commands"]
        self.defines = {Path(p): set(names) for p, names in manifest.get("defines", {}).items()}
        self.examples = {
            stem: Example(
                example["shows"],
                {path: self.files[path] for path in map(Path, example["files"])},
                list(map(Path, example["needs"])),
            )
            for stem, example in manifest["examples"].items()
        }
        self.support = {path: text for path, text in self.files.items() if _is_support(path, text)}

    def example(self, stem: str) -> Example:
        if stem not in self.examples:
            known = ", ".join(sorted(self.examples))
            raise ValueError(f"the {self.name} template has no example {stem!r}. It has {known}.")
        return self.examples[stem]

    def entry(self, stem: str) -> bytes:
        """The example's line in the index."""
        return next(m[0] for m in _ENTRY.finditer(self.files[self.index]) if _stem(m) == stem)

    def select(self, stems: list[str]) -> Files:
        """Return the files of a project that has only these examples."""

        def paths(examples: Iterable[Example]) -> set[Path]:
            return {path for example in examples for path in (*example.files, *example.needs)}

        dropped = paths(self.examples.values()) - paths(map(self.example, stems))
        kept = {path: text for path, text in self.files.items() if path not in dropped}
        index = _ENTRY.sub(lambda match: match[0] * (_stem(match) in stems), kept[self.index])
        return kept | {self.index: index.rstrip(b"\n") + b"\n"}


def _is_support(path: Path, text: bytes) -> bool:
    """Whether `opwright update` looks after this file. The package's `__init__.py` is such a
    file, with or without the line that says so, because it has to match the modules it imports."""
    return b"Support file:" in text.partition(b"\n")[0] or (
        path.match("src/*/__init__.py") and len(path.parts) == 3
    )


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
