"""A project's record of what made it, and how it tells an edited file from an old one."""

import functools
import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from opwright import __version__
from opwright.new import origin, project
from opwright.templates import TEMPLATES

PATH = Path(".opwright.json")
# A project without a record has format 1. Format 2 has the fields of format 3, but Opwright 0.1.0
# accepts it whatever version wrote it, and would put its own files over newer ones.
FORMAT = 3
# The module that gives away the template of a project without a record.
_TELLTALES = {"cpp": "_native.py", "triton": "_launch.py", "aten": "_library.py"}
_OLD_CONFTEST = {
    "cpp": "091e3cf9aa0fbc40d15351660e650f57f1213bbafc010c96a7ee924bea510f02 339 0 356 0 462",
    "triton": "3efeddcd11216de3950d390da418e5e52694c807b77500672cd1bae0bd49f4ea 1410",
    "aten": "a4f915bbecfed0bfd3fc8361db16ff091302ac8802527cc2587cea36b9932761 400",
}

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
        released = _first_release(self.template, self.package).get(path.as_posix())
        if digest(text) == self.files.get(path.as_posix()) or (
            released and _matches(text.replace(b"\r\n", b"\n"), released, self.package)
        ):
            return "outdated"
        return "edited"


def is_linked(root: Path, path: Path) -> bool:
    """Whether this is a link, or lies in a linked folder outside the project. Others may use it."""
    return (root / path).is_symlink() or not (root / path).resolve().is_relative_to(root.resolve())


def is_old_conftest(text: bytes, template: str, package: str) -> bool:
    """Whether this is the tests/conftest.py of Opwright 0.1.0, unedited. That file is the user's,
    but it holds a summary that claims too much, and which is now in a support file."""
    return _matches(project.plain(text), _OLD_CONFTEST[template], package)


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
    if version not in (2, FORMAT):
        raise refuse(f'does not have "format_version": {FORMAT}')
    template, package, files = (fields.pop(key, None) for key in ("template", "package", "files"))
    if template not in TEMPLATES:
        raise refuse(f'has the "template" {template!r}, not one of {", ".join(TEMPLATES)}')
    if not (str(package).isidentifier() and (root / "src" / str(package)).is_dir()):
        raise refuse(f'has the "package" {package!r}, which is not a package in src/')
    if not isinstance(files, dict):
        raise refuse('does not have "files", with a digest for each path')
    made_by, source = fields.pop("opwright", None), fields.pop("source", None)
    if _release(made_by) > _release(__version__):
        raise ValueError(
            f"{root} has the support files of Opwright {made_by}, but this is {__version__}, "
            "which would undo their fixes. Install the newer Opwright."
        )
    return Record(template, package, made_by, source, files=files, others=fields)


def _release(version: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(version))[:3]]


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
