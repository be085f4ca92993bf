"""The `native` directive: shows part of a file that the build compiles, so nothing is pasted.

`.. native:: PATH MARKER` shows the lines between the comments `[MARKER]` and `[/MARKER]`.
Without a marker it shows the whole file.
"""

import re
import textwrap
from pathlib import PurePath

from docutils import nodes
from sphinx.directives.code import container_wrapper
from sphinx.util.docutils import SphinxDirective

from scripts.sources import ROOT

_MARKER = re.compile(r"\s*(?://|#) \[(/?\w[\w-]*)\]\s*")
_LANGUAGES = {
    ".cpp": "cpp",
    ".h": "cpp",
    ".cu": "cuda",
    ".cuh": "cuda",
    ".py": "python",
    ".toml": "toml",
    ".txt": "cmake",
    ".yml": "yaml",
}


def language(path: str) -> str:
    return _LANGUAGES.get(PurePath(path).suffix, "text")


def excerpt(path: str, marker: str | None = None) -> str:
    if not (ROOT / path).is_file():
        raise ValueError(f"{path} does not exist")
    lines = (ROOT / path).read_text().splitlines()
    markers = [match[1] if (match := _MARKER.fullmatch(line)) else None for line in lines]
    begin, end = 0, len(lines)
    if marker:
        for name in (marker, f"/{marker}"):
            if markers.count(name) != 1:
                raise ValueError(
                    f"{path} has the marker [{name}] {markers.count(name)} times, not once"
                )
        begin, end = markers.index(marker), markers.index(f"/{marker}")
    text = textwrap.dedent("\n".join(lines[i] for i in range(begin, end) if not markers[i]))
    if not text.strip():
        raise ValueError(f"{path} has nothing between [{marker}] and [/{marker}]")
    return text.strip("\n")


def expand_in_markdown(text: str) -> str:
    """Replace each directive with its code, for a notebook."""

    def fence(match: re.Match[str]) -> str:
        path, marker = match.groups()
        return f"`{path}`:\n\n```{language(path)}\n{excerpt(path, marker)}\n```"

    return re.sub(r"^ *\.\. native:: (\S+)(?: +(\S+))? *$", fence, text, flags=re.M)


class NativeDirective(SphinxDirective):
    required_arguments = 1
    optional_arguments = 1

    def run(self) -> list[nodes.Node]:
        path = self.arguments[0]
        self.env.note_dependency(str(ROOT / path))
        try:
            code = excerpt(*self.arguments)
        except ValueError as error:
            raise self.error(str(error)) from error
        block = nodes.literal_block(code, code, language=language(path), force=True)
        return [container_wrapper(self, block, path)]
