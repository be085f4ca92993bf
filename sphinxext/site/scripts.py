"""Makes the script that a reader downloads: the tutorial, with what only Sphinx reads spelt out."""

import re
import textwrap
from pathlib import Path

from sphinxext import cells, native, opening
from sphinxext.site import downloads, exercises, install
from sphinxext.site.addresses import Addresses

_NATIVE = re.compile(r"^# (?P<indent> *)\.\. native:: (?P<path>\S+)(?: +(?P<marker>\S+))? *$", re.M)
_ROLE = re.compile(r":(doc|ref|term|source|get):`(?:([^`<]+?)\s*<([^`]+)>|([^`]+))`")


def make(script: Path, titles: dict[str, str], addresses: Addresses) -> str:
    def spell_out(role: re.Match[str]) -> str:
        kind, text, _, target = role.groups()
        if kind == "doc" and not text:
            return f"the page '{titles.get(target.lstrip('/'), target)}'"
        return text or (downloads.FILES[target] if kind == "get" else target)

    needs = opening.read(cells.read(script)[0].source).needs
    files = " and ".join(downloads.FILES[key] for key in install.to_download(needs, addresses))
    how = f"Download {files} from the site's page 'Get Opwright', and run" if files else "Run"
    commands = install.commands(needs, addresses).replace("\\\n    ", "")
    setup = f"\n{how} this first::\n\n{textwrap.indent(commands, '    ')}\n"

    text = opening.PATTERN.sub(lambda fields: fields[0] + setup, script.read_text(), count=1)
    text = exercises.DIRECTIVE.sub(r"# Type ``opwright exercise \1`` to start this one.", text)
    return _NATIVE.sub(_excerpt, _ROLE.sub(spell_out, text))


def _excerpt(directive: re.Match[str]) -> str:
    code = textwrap.indent(native.excerpt(directive["path"], directive["marker"]), "    ")
    lines = [f"From {directive['path']}::", "", *code.splitlines()]
    return "\n".join(f"# {directive['indent']}{line}".rstrip() for line in lines)
