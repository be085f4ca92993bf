"""A project's record of what made it, and how it tells an edited file from an old one."""

import functools
import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from opwright.new import origin, project
from opwright.templates import TEMPLATES

PATH = Path(".opwright.json")
FORMAT = 2  # a project without a record has format 1
# The module that gives away the template of a project without a record.
_TELLTALES = {"cpp": "_native.py", "triton": "_launch.py", "aten": "_library.py"}

State = Literal["missing", "current", "outdated", "edited"]


def digest(text: bytes) -> str:
    """Neither git's line ends nor filling in OPWRIGHT_SOURCE count as an edit."""
    return hashlib.sha256(origin.with_setting(text.replace(b"\r\n", b"\n"), b'""')).hexdigest()


@dataclass
class Record:
    template: str
    package: str
    opwright: str | None = None  # its version
    source: str | None = None
    # The digest of each support file as it was written, or None if that was before the record.
    files: dict[str, str | None] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)

    def note(self, support: project.Files) -> None:
        self.files |= {path.as_posix(): digest(text) for path, text in support.items()}

    def encode(self) -> bytes:
        fields = {"format_version": FORMAT, **vars(self)}
        fields |= fields.pop("others") | {"files": dict(sorted(self.files.items()))}
        return json.dumps(fields, indent=2).encode() + b"\n"

    def state(self, root: Path, path: Path, new: bytes) -> State:
        """Compare the project's file with `new`, which is the template's."""
        file = root / path
        if not (file.exists() or file.is_symlink()):
            return "missing"
        if not file.is_file():
            raise ValueError(f"{file} should be a file, but is a folder or a broken link.")
        text = file.read_bytes()
        if digest(project.plain(text)) == digest(new):  # a plain copy has the site's markers
            return "current"
        if file.is_symlink():  # what it points to is not this project's
            return "edited"
        released = _first_release(self.template, self.package).get(path.as_posix())
        if digest(text) == self.files.get(path.as_posix()) or (
            released and _matches(text.replace(b"\r\n", b"\n"), released, self.package)
        ):
            return "outdated"
        return "edited"


def find(start: Path) -> Path:
    """Return the folder of the project that `start` is in."""
    if not start.is_dir():
        raise ValueError(f"{start} is not a folder.")
    for folder in (start.resolve(), *start.resolve().parents):
        if (folder / PATH).exists() or _recognised(folder):
            return folder
        if (folder / "pyproject.toml").exists():
            break
    raise ValueError(
        f"{start.resolve()} is not in a project made by `opwright new`. "
        "Run this in the project's folder, or name that with --dir."
    )


def _recognised(folder: Path) -> list[tuple[str, str]]:
    return [
        (template, path.parent.name)
        for template, name in _TELLTALES.items()
        for path in sorted(folder.glob(f"src/*/{name}"))
        if (path.parent / ("ops.py" if template == "aten" else "ops")).exists()
    ]


def load(root: Path) -> Record:
    if not (root / PATH).exists():
        (template, package), *others = _recognised(root)
        if others:
            raise ValueError(f"{root} has no {PATH}, and several packages that could be ours.")
        return Record(template, package, files=dict.fromkeys(_first_release(template, package)))

    def refuse(problem: str) -> ValueError:
        return ValueError(f"{root / PATH} {problem}. Correct it, or restore it from git.")

    try:
        fields = json.loads((root / PATH).read_bytes())
    except ValueError as error:
        raise refuse(f"is not valid JSON ({error})") from None
    version = fields.pop("format_version", None) if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{root / PATH} has format {version}, which needs a newer Opwright.")
    if version != FORMAT:
        raise refuse(f'does not have "format_version": {FORMAT}')
    template, package, files = (fields.pop(key, None) for key in ("template", "package", "files"))
    if template not in TEMPLATES:
        raise refuse(f'has the "template" {template!r}, not one of {", ".join(TEMPLATES)}')
    if not (str(package).isidentifier() and (root / "src" / str(package)).is_dir()):
        raise refuse(f'has the "package" {package!r}, which is not a package in src/')
    if not isinstance(files, dict):
        raise refuse('does not have "files", with a digest for each path')
    made_by = fields.pop("opwright", None), fields.pop("source", None)
    return Record(template, package, *made_by, files=files, others=fields)


@functools.cache
def _first_release(template: str, package: str) -> dict[str, str]:
    """The fingerprints of the support files in a project from before there was a record."""
    known = json.loads(Path(__file__).with_name("first_release.json").read_bytes())[template]
    return {path.format(package=package): value for path, value in known.items()}


def fingerprint(text: bytes, package: str) -> str:
    """Describe a template's file whatever name it is given: a hash of the text between the names,
    then the length of each piece, with the number of the spelling that follows it."""
    names = project.spellings(package)
    parts = re.split(b"(" + b"|".join(names) + b")", text)
    layout = [names.index(part) if i % 2 else len(part) for i, part in enumerate(parts)]
    return " ".join(map(str, [hashlib.sha256(b"".join(parts[::2])).hexdigest(), *layout]))


def _matches(text: bytes, fingerprint: str, package: str) -> bool:
    # Searching for the name would not do: a project called `check` has it in other places too.
    expected, *layout = fingerprint.split()
    names = project.spellings(package)
    pattern = [names[int(n)] if i % 2 else b"(.{%d})" % int(n) for i, n in enumerate(layout)]
    match = re.fullmatch(b"".join(pattern), text, re.S)
    return match is not None and hashlib.sha256(b"".join(match.groups())).hexdigest() == expected
