"""`opwright new`: a template, with the user's name, README, licence and choice of examples."""

import datetime
import re
from pathlib import Path

from opwright import __version__
from opwright.new import names, origin, record
from opwright.new.manifest import Template
from opwright.new.project import Files

README, LICENSE = Path("README.md"), Path("LICENSE")
# What only some projects' README has. The comment names the example that a project needs for it,
# or says `any`. It stands round a block, or in the first line of a table's row or a list's item.
_BLOCK = re.compile(rb"^<!-- if (?P<stem>\w+) -->\n(?P<text>.*?)^<!-- end \1 -->\n", re.M | re.S)
_ITEM = re.compile(rb"^(?P<text>.+) <!-- if (?P<stem>\w+) -->(?P<rest>.*\n(?:  .*\n)*)", re.M)


def plan(name: str, kind: str, wanted: list[str]) -> tuple[record.Record, Files]:
    """Return the new project's record, and all its files."""
    package = names.package_name(name, kind, Template(kind).files)
    template = Template(kind, package)
    stems = _chosen(template, wanted)
    files = template.select(stems)

    made = record.Record(kind, package, __version__, origin.source())
    made.others["examples"] = stems
    made.note({path: text for path, text in template.support.items() if path in files})
    files = origin.filled_in(files, made.source)
    files[README] = _readme(files[README], stems) + _where_opwright_is(made.source).encode()
    files[LICENSE] = _licence(files[LICENSE], package)
    return made, files | {record.PATH: made.encode()}


def _chosen(template: Template, wanted: list[str]) -> list[str]:
    stems = sorted(set(" ".join(wanted).replace(",", " ").split()))
    if stems in (["all"], ["none"]):
        return sorted(template.examples) if stems == ["all"] else []
    if not stems or {"all", "none"} & set(stems):
        raise ValueError("--examples takes either `all`, or `none`, or the stems of examples.")
    return stems


def _readme(text: bytes, stems: list[str]) -> bytes:
    def wanted(match: re.Match[bytes]) -> bool:
        return match["stem"].decode() in stems or (match["stem"] == b"any" and bool(stems))

    text = _BLOCK.sub(lambda match: match["text"] * wanted(match), text)
    text = _ITEM.sub(lambda match: (match["text"] + match["rest"]) * wanted(match), text)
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
