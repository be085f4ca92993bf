"""`opwright new`: a template, with the user's name, README, licence and choice of examples."""

import datetime
import re
from pathlib import Path

from opwright import __version__
from opwright.new import examples, names, origin, project, record
from opwright.new.project import Files

README, LICENSE = Path("README.md"), Path("LICENSE")
# A block of code, a row of a table, or a paragraph or item of a list.
_PASSAGE = re.compile(rb"^```(?s:.*?)^```\n|^\|.*\n|^.+\n(?:(?!- |\||```).+\n)*", re.M)


def plan(name: str, template: str, wanted: list[str]) -> tuple[record.Record, Files]:
    """Return the new project's record, and all its files."""
    files = project.read_plain(template)
    package = names.package_name(name, template, files)
    stems = _chosen(files, wanted, template)
    left_out = examples.entries(files).keys() - stems
    files = examples.select(files, stems)
    files[README] = _readme(files[README], stems, left_out)
    files = project.rename(files, template, package)

    made = record.Record(template, package, __version__, origin.source())
    made.others["examples"] = stems
    made.note(examples.support(files))
    files = origin.filled_in(files, made.source)
    files[README] += _where_opwright_is(made.source).encode()
    files[LICENSE] = _licence(files[LICENSE], package)
    return made, files | {record.PATH: made.encode()}


def _chosen(files: Files, wanted: list[str], template: str) -> list[str]:
    stems = sorted(set(" ".join(wanted).replace(",", " ").split()))
    if stems in (["all"], ["none"]):
        return list(examples.entries(files)) if stems == ["all"] else []
    if not stems or {"all", "none"} & set(stems):
        raise ValueError("--examples takes either `all`, or `none`, or the stems of examples.")
    for stem in stems:
        examples.check_stem(files, stem, template)
    return stems


def _readme(text: bytes, stems: list[str], left_out: set[str]) -> bytes:
    """Drop each passage that names an example which the project lacks."""
    if not stems:
        text = re.sub(rb"(?ms)^## The operators\n.*?(?=^## )", b"", text)
    lacking = {stem.encode() for stem in left_out}
    text = _PASSAGE.sub(lambda m: b"" if lacking & set(re.findall(rb"\w+", m[0])) else m[0], text)
    return re.sub(rb"\n{3,}", b"\n\n", text)


def _where_opwright_is(source: str | None) -> str:
    if source is None:
        return (
            "\nThe copy of Opwright that made this project had no address that other machines can "
            "use. Install\nit from your own checkout or wheel. For CI to install it, fill in "
            "`OPWRIGHT_SOURCE` in\n`.github/workflows/ci.yml`.\n"
        )
    return (
        "\nThe copy of Opwright that made this project came from here, and CI installs it from "
        f'here too:\n\n```sh\npip install "opwright @ {source}"\n```\n'
    )


def _licence(text: bytes, package: str) -> bytes:
    """Put the user's line first. The MIT licence asks that ours stays with the copied code."""
    theirs = f"Copyright (c) {datetime.date.today().year} The {package} authors\n".encode()
    return re.sub(rb"(?m)^Copyright .*", theirs + rb"\g<0>, for the code from its template", text)
